"""A refund service whose workers share one log, and refund each order at most once.

pip install ./python fastapi uvicorn
uvicorn --app-dir python/examples fastapi_refunds:app --workers 4
curl -X POST 'localhost:8000/refunds/17?amount=40'

Add `&delay=30` for a slow bank, and kill the worker whose process id is in bank.txt.
"""

import asyncio
import contextlib
import logging
import os
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import JSONResponse

import keelog

logger = logging.getLogger("uvicorn.error")
log = keelog.Log("refunds.keelog")


@log.tool(key=lambda order: order, ignore=["delay"])
async def refund(order: int, amount: int, delay: float = 0) -> str:
    """This bank does not deduplicate, so an interrupted refund waits for `keelog settle`."""
    with open("bank.txt", "a") as bank:
        bank.write(f"{order} {amount} {os.getpid()}\n")
    await asyncio.sleep(delay)
    return f"refunded {amount}"


@log.tool(key=lambda order: order, mode="idempotent", ignore=["delay"])
async def write_receipt(order: int, delay: float = 0) -> str:
    """A second attempt writes the same file, so a surviving worker retries it."""
    await asyncio.sleep(delay)
    path = Path(f"receipt-{order}.txt")
    path.write_text(f"Order {order} was refunded.\n")
    return path.name


async def recover_calls():
    recovered = await log.recover_all.aio([refund, write_receipt])
    for left in recovered.left:
        logger.warning("needs `keelog settle`: %s", left.plan)


async def watch_workers():
    async for _ in log.watch_interrupted():
        await recover_calls()


@contextlib.asynccontextmanager
async def lifespan(app):
    await recover_calls()
    watcher = asyncio.create_task(watch_workers())
    yield
    await log.close.aio()  # This ends the watch.
    await watcher


app = FastAPI(lifespan=lifespan)


@app.post("/refunds/{order}")
async def post_refund(order: int, amount: int, delay: float = 0):
    return {"result": await refund(order, amount, delay)}


@app.post("/receipts/{order}")
async def post_receipt(order: int, delay: float = 0):
    return {"result": await write_receipt(order, delay)}


@app.exception_handler(keelog.OutcomeUnknown)
async def report_unknown_outcome(request, error):
    body = {"code": error.code, "session": error.session, "call_id": error.call_id}
    return JSONResponse(body, status_code=409)


@app.exception_handler(keelog.Refused)
async def report_refusal(request, error):
    return JSONResponse({"code": error.code}, status_code=409)
