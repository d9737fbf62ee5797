"""Opening, reading, following, editing and looking after a log."""

from __future__ import annotations

import asyncio
import json
import os
import signal
import threading
from datetime import datetime, timedelta
from pathlib import Path

import pytest

import keelog
from harness import crash, die, in_child

CONFORMANCE = Path(__file__).parents[2] / "tests" / "conformance"


def chat(log, name="s"):
    with log.run(name) as run:
        return run.user_message("question"), run.reply("answer")


def contents(log, name="s"):
    return [event["content"] for event in log.history(name)]


def test_plans_are_the_cores():
    def lines(name):
        return [json.loads(line) for line in (CONFORMANCE / name).read_bytes().splitlines()]

    events = lines("events.jsonl")
    for expected in lines("expected.jsonl")[:100]:
        plan = keelog.plan(it for it in events if it["session"] == expected["session"]).as_dict()
        assert {key: plan[key] for key in expected} == expected


def test_what_was_acknowledged_survives_a_kill(path):
    async def first():
        async with keelog.Log(path).run("s") as run:
            await asyncio.gather(*[run.user_message.aio(n) for n in range(100)])
            die()

    crash(lambda: asyncio.run(first()))
    with keelog.Log(path) as log:
        assert [plan.session for plan in log.recovery.interrupted] == ["s"]
        assert contents(log) == list(range(100))


def test_batches_are_whole_and_ids_make_them_safe_to_repeat(log):
    event = {"session": "s", "run": "r", "id": "m", "type": "user_message", "content": "hi"}
    orphan = {"session": "s", "run": "r", "type": "tool_response", "call_id": "c", "tool": "t"}
    with pytest.raises(keelog.Refused, match="no call"):
        log.append([event, {**orphan, "result": 1}])
    assert log.buffered().append([event]) + log.append([event]) == [
        (1, None, False),
        (1, None, True),
    ]
    log.import_events([{**orphan, "session": "broken", "result": 1}])
    assert log.plan("broken").needs_fork
    assert keelog.replay(log.events("s")) == log.history("s")


def test_errors_have_their_classes(log, tmp_path):
    with pytest.raises(keelog.StorageError):
        keelog.Log(tmp_path / "missing", create=False)
    with pytest.raises(keelog.NoSuchSession):
        log.history("nobody")
    with log.run("s") as run, pytest.raises(keelog.Busy):
        log.session("s")
    with pytest.raises(keelog.Refused, match="finished or closed"):
        run.reply("late")


def test_an_inherited_run_refuses_to_write_and_leaves_the_lease(log):
    def child():
        for use in (lambda: run.reply("child"), run.session.start_run, call.dispatch):
            with pytest.raises(keelog.StorageError, match="fork"):
                use()
        with pytest.raises(keelog.StorageError, match="fork"):
            asyncio.run(run.reply.aio("child"))
        run.leave()
        with pytest.raises(keelog.Busy):
            log.session("s")
        log.close()

    with log.run("s") as run:
        call = run.tool_call("c1", "refund", {})
        assert in_child(child) == 0
        assert list(log.holders()) == ["s"]
        call.deny("no")
        run.reply("parent")
    assert [event.get("content") for event in log.history("s")] == [None, None, "parent"]


def test_history_edits(log, path):
    question, answer = chat(log)
    chat(log)
    assert log.fork("s", "copy", answer) == keelog.Fork(answer, [])
    with log.session("s") as session:
        assert session.rewind(answer) == []
        session.replace(question, "shorter")
        assert contents(log) == ["shorter", "answer"]
        session.summarize(answer, "summary")
    assert (contents(log), contents(log, "copy")) == (["summary"], ["question", "answer"])
    chat(log, "private")
    log.delete("private")
    steps = []
    assert log.vacuum(lambda *step: steps.append(step)).bytes_removed > 0
    assert steps[-1][0] == steps[-1][1]
    assert not any(b"private" in it.read_bytes() for it in path.iterdir() if it.is_file())
    assert log.delete_ended_before(datetime.now() + timedelta(days=1)) == ["copy", "s"]


def test_a_reader_catches_up_and_positions_resume(log, path):
    chat(log)
    reader, position = keelog.Reader(path), log.end_position()
    chat(log, "t")
    reader.refresh()
    assert reader.has_writer()
    assert [(info.name, info.events) for info in reader.sessions()] == [("s", 4), ("t", 4)]
    assert [event for _, event in reader.all_events(position)] == list(reader.events("t"))


def test_a_thread_follows_until_the_log_closes(log):
    seen, stream = [], log.follow("s")
    assert stream.next(timeout=0.01) is None
    follower = threading.Thread(target=lambda: seen.extend(stream))
    follower.start()
    with log.buffered().run("s") as run:
        for n in range(600):
            run.user_message(n)
    log.close()
    follower.join()
    assert [event["seq"] for event in seen] == list(range(1, 603))


async def test_a_task_follows(log):
    stream = log.follow_all()
    assert await stream.next.aio(timeout=0.01) is None

    async def follow():
        return [event["seq"] async for _, event in stream]

    follower = asyncio.create_task(follow())
    async with log.run("s") as run:
        await run.reply.aio("hi")
    await log.close.aio()
    assert await follower == [1, 2, 3]


def test_a_signal_interrupts_a_follower(path):
    def child():
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with keelog.Log(path) as log, pytest.raises(KeyboardInterrupt):
            next(log.follow("s"))

    assert in_child(child) == 0


def test_provider_messages_in_and_out(log):
    use = {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {"a": 1}}
    with log.run("s") as run:
        run.user_message("Add")
        [call] = run.append_as("anthropic", {"role": "assistant", "content": [use]})
        call.execute(lambda a: str(a + 1))
        request = run.history_as("anthropic")
    assert request["messages"][2]["content"][0]["tool_use_id"] == "toolu_1"
    assert keelog.request(log.history("s"), "openai-chat")["messages"][2]["content"] == "2"
    log.import_as("copy", request)
    assert log.history_as("copy", "anthropic") == request
    findings = keelog.doctor(request["messages"][:2]).findings
    assert [finding["kind"] for finding in findings] == ["missing_result"]


def test_a_live_backup_has_a_gap_that_stops_tools(log, tmp_path):
    chat(log)
    assert log.backup(tmp_path / "copy").has_gap
    tool = keelog.tool(lambda: "ran")
    with keelog.Log(tmp_path / "copy") as copy, copy.run("t"):
        assert copy.recovery.has_gap
        with pytest.raises(keelog.Refused, match="gap"):
            tool()
        copy.accept_gap("checked")
        assert tool() == "ran"


def test_damage_is_reported_and_repaired(path, tmp_path):
    with keelog.Log(path) as log:
        chat(log)
        assert log.verify().events == 4
    [segment] = path.glob("*.seg")
    segment.write_bytes(segment.read_bytes().replace(b"question", b"questiXn"))
    with pytest.raises(keelog.Damaged, match="offset"):
        keelog.Reader(path).verify()
    assert keelog.repair(path, tmp_path / "new").events == 3


@pytest.mark.parametrize("quick_seconds", [0, 1e9], ids=["background", "inline"])
async def test_an_awaited_append_is_on_disk_whichever_thread_commits(
    log, path, monkeypatch, quick_seconds
):
    async def write(name):
        async with log.run(name) as run:
            for number in range(5):
                await run.user_message.aio(number)
                assert contents(keelog.Reader(path), name)[-1] == number

    monkeypatch.setattr("keelog._loop.QUICK_SECONDS", quick_seconds)
    await asyncio.gather(*map(write, "abcd"))


async def test_a_lone_writer_leaves_the_loop_to_others_now_and_then(log):
    async with log.run("s") as run:
        await run.user_message.aio("quick")
        await run.user_message.aio("alone")
        other = asyncio.create_task(asyncio.sleep(0))
        for number in range(10_000):
            await run.user_message.aio(number)
            if other.done():
                break
        assert other.done()


def test_wild_numbers_are_errors_or_empty(log):
    chat(log)
    for number in (2**32 + 4097, 2**63, 2**64 - 1):
        assert list(log.events("s", number)) == []
        assert log.follow("s", number).next(timeout=0) is None
        assert len(list(log.all_events(number))) < 4
        with pytest.raises(keelog.Refused):
            log.fork("s", "t", number)
        with log.session("s") as session, pytest.raises(keelog.Refused):
            session.rewind(number)
