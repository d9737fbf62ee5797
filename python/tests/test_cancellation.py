"""What is left when a task is cancelled in the middle of something."""

from __future__ import annotations

import asyncio
import threading
import time

import pytest

import keelog


async def cancelled(awaitable, after):
    task = asyncio.ensure_future(awaitable)
    await after()
    task.cancel()
    return (await asyncio.gather(task, return_exceptions=True))[0]


async def test_a_cancelled_read_loses_no_event(log):
    message = {"session": "s", "run": "r", "type": "user_message", "content": "x"}
    log.append([message] * 1000)
    stream, seen = log.events("s"), []
    while len(seen) < 1000:
        event = await cancelled(stream.next.aio(), lambda: asyncio.sleep(0))
        if not isinstance(event, dict):
            await asyncio.sleep(0.01)
            event = await stream.next.aio()
        seen.append(event["seq"])
    assert seen == list(range(1, 1001))


async def test_a_plain_tool_holds_its_call_until_its_thread_ends(log):
    started, may_end = threading.Event(), threading.Event()

    @keelog.tool
    def slow():
        started.set()
        may_end.wait(30)
        return "it went through"

    async with log.run("s") as run:
        await cancelled(run.execute.aio(slow), lambda: asyncio.to_thread(started.wait))
        assert run.open_calls() == []
        with pytest.raises(keelog.Busy):
            log.settle("s", log.plan("s").unanswered[0].call_id, unknown=True)
        may_end.set()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
    assert log.history("s")[-1]["result"] == "it went through"


def test_a_thread_that_outlives_its_run_and_its_event_loop_records_its_result(log):
    started = threading.Event()

    @keelog.tool
    def slow():
        started.set()
        time.sleep(0.1)
        return "it went through"

    async def run_turn():
        async with log.run("s") as run:
            await run.execute.aio(slow)

    asyncio.run(cancelled(run_turn(), lambda: asyncio.to_thread(started.wait)))
    assert log.history("s")[-1]["result"] == "it went through"


async def test_a_call_that_is_cancelled_before_it_starts_had_no_effect(log):
    @keelog.tool
    async def pay():
        pytest.fail("it ran")

    async with log.run("s"):
        await asyncio.sleep(0.01)  # After a pause, a commit always yields to the event loop.
        await cancelled(pay(), lambda: asyncio.sleep(0))
    assert log.history("s")[-1]["result"] == "It never started."


async def test_a_run_that_is_cancelled_as_it_starts_is_not_interrupted(log):
    async def enter():
        async with log.run("s"):
            pytest.fail("it was to be cancelled before")

    async def is_started():
        while log.end_position() == start:
            await asyncio.sleep(0)

    start = log.end_position()
    await cancelled(enter(), is_started)
    assert [event.get("status") for event in log.events("s")] == [None, "cancelled"]
