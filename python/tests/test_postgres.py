"""What is particular to a log on PostgreSQL."""

from __future__ import annotations

import asyncio
import ctypes
import multiprocessing
import time
import traceback

import pytest

import keelog
from harness import crash, die, in_child


def hold_the_gil(url: str, started) -> None:
    @keelog.tool
    def compute() -> str:
        started.set()
        # A call through PyDLL keeps the GIL.
        ctypes.PyDLL(None).sleep(5)
        return "done"

    with keelog.Log(url) as log, log.run("s"):
        compute()


def test_a_tool_keeps_its_lease_while_it_holds_the_gil(url):
    context = multiprocessing.get_context("fork")
    started = context.Event()
    worker = context.Process(target=hold_the_gil, args=(f"{url}&lease_timeout=2", started))
    worker.start()
    assert started.wait(60)
    with keelog.Log(url) as log:
        deadline = time.monotonic() + 4
        while time.monotonic() < deadline:
            with pytest.raises(keelog.Busy):
                log.session("s")
        worker.join()
        assert worker.exitcode == 0
        assert [event["type"] for event in log.history("s")] == ["tool_call", "tool_response"]


def test_settling_a_dead_workers_call_as_an_error_needs_force(url):
    with keelog.Log(url) as log:
        charge = log.tool(key=lambda order: order, name="charge")(lambda order: die())
        crash(lambda: charge("17"))
        with pytest.raises(keelog.OutcomeUnknown) as unknown:
            charge("17")
        call = unknown.value.session, unknown.value.call_id
        with pytest.raises(keelog.Refused) as refused:
            log.settle(*call, error="declined")
        assert refused.value.code == "settle_needs_force"
        log.settle(*call, error="declined", force=True)
        assert log.tool(key=lambda order: order, name="charge")(lambda order: "ok")("17") == "ok"


def test_no_message_shows_the_password(url):
    url = url.replace("agent@", "agent:s3cret@")
    with keelog.Log(url) as log:
        assert "s3cret" not in f"{log!r} {log.path} {keelog.Reader(url)!r}"
    with pytest.raises(keelog.StorageError) as failure:
        keelog.Log(url.replace("agent:", "nobody:"))
    assert failure.value.code == "login_failed"
    assert "s3cret" not in "".join(traceback.format_exception(failure.value))


def test_a_forked_child_has_its_own_connections_and_leaves_its_parents_lease(url):
    def use_the_log():
        with pytest.raises(keelog.Busy):
            log.session("parent")
        with log.run("child") as child_run:
            child_run.user_message("Hi")
        log.close()

    with keelog.Log(url) as log, log.run("parent") as run:
        assert in_child(use_the_log) == 0
        run.user_message("Still held")
        assert len(log.history("child")) == 1


def test_a_backup_moves_keys_to_postgres_and_back(url, tmp_path):
    calls = []

    def call_keyed_tool(location):
        with keelog.Log(location) as log:
            refund = log.tool(key=lambda order: order, name="refund")
            return refund(lambda order: calls.append(order) or "refunded")("17")

    async def copy(source, destination):
        steps = []
        await keelog.Reader(source).backup.aio(destination, progress=lambda *it: steps.append(it))
        assert steps[-1][0] == steps[-1][1] > 0

    call_keyed_tool(tmp_path / "first")
    asyncio.run(copy(tmp_path / "first", url))
    asyncio.run(copy(url, tmp_path / "last"))
    assert call_keyed_tool(url) == call_keyed_tool(tmp_path / "last") == "refunded"
    assert calls == ["17"]
