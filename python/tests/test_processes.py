"""Several real processes on one log."""

from __future__ import annotations

import asyncio
import contextlib
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from agents import Agent, Runner, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

import keelog
import keelog.langgraph
from harness import in_child
from keelog.openai_agents import Session
from processes import TIMEOUT_SECONDS, get_leader_pid, wait_until

CONTEXT = multiprocessing.get_context("fork")


@pytest.fixture
def start_process():
    processes = []

    def start(function):
        processes.append(CONTEXT.Process(target=function))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


def join_process(process):
    process.join(TIMEOUT_SECONDS)
    assert process.exitcode == 0


def build_keyed_turn(log, function):
    refund = log.tool(key=lambda order: order)(function)
    return lambda: refund(1)


def build_openai_turn(log, function):
    session = Session(log, "s")

    def run_turn():
        call = function_call("refund", {"order": 1}, call_id="c1")
        model = ScriptedModel([[call], [assistant_message("Done.")]])
        agent = session.guard(Agent(name="shop", model=model, tools=[function_tool(function)]))
        result = asyncio.run(Runner.run(agent, "Refund", session=session))
        return next(it.output for it in result.new_items if it.type == "tool_call_output_item")

    return run_turn


def build_langgraph_turn(log, function):
    node = ToolNode([tool(function)], wrap_tool_call=keelog.langgraph.guard(log))
    graph = StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools")

    def run_turn():
        call = {"name": "refund", "args": {"order": 1}, "id": "c1"}
        state = graph.compile(InMemorySaver()).invoke(
            {"messages": [AIMessage("", id="m1", tool_calls=[call])]},
            {"configurable": {"thread_id": "s"}},
        )
        return state["messages"][-1].content

    return run_turn


@pytest.fixture(params=[build_keyed_turn, build_openai_turn, build_langgraph_turn])
def build_turn(request):
    return request.param


def define_refund(world, release_path):
    def refund(order: int) -> str:
        """Refunds an order, and returns once `release_path` exists."""
        result = world.charge(str(order))
        wait_until(release_path.exists)
        return result

    return refund


def hold_session(log, start_process):
    """Starts a process that holds session "s", in the middle of a run."""

    def hold():
        with log.run("s") as run:
            run.user_message("Hi")
            time.sleep(TIMEOUT_SECONDS)

    process = start_process(hold)
    wait_until(lambda: log.session_info("s") and log.history("s"))
    return process


def test_processes_create_a_log_at_once(tmp_path, start_process):
    barrier = CONTEXT.Barrier(4, timeout=10)

    def create_logs():
        for index in range(20):
            barrier.wait()
            keelog.Log(tmp_path / str(index)).close()

    for process in [start_process(create_logs) for _ in range(4)]:
        join_process(process)


def test_a_key_has_one_effect_in_all_processes(log, world, start_process):
    @log.tool(key=lambda order: order)
    def refund(order: int) -> str:
        return world.charge(str(order))

    def refund_all():
        # Four threads make the first use after the fork at once.
        with ThreadPoolExecutor(4) as executor:
            assert [*executor.map(refund, range(10))] == [f"charged {it}" for it in range(10)]

    for process in [start_process(refund_all) for _ in range(4)]:
        join_process(process)
    assert world.charges == [str(it) for it in range(10)]


@pytest.mark.parametrize("build", [build_keyed_turn, build_langgraph_turn])
def test_a_call_that_runs_in_another_process_is_waited_for(
    log, world, tmp_path, start_process, build
):
    run_turn = build(log, define_refund(world, tmp_path / "release"))
    process = start_process(run_turn)
    wait_until(lambda: world.charges)
    assert [*log.holders().values()] == [process.pid]
    assert log.status().interrupted == []
    threading.Timer(0.3, (tmp_path / "release").touch).start()
    assert run_turn() == "charged 1"
    join_process(process)
    assert world.charges == ["1"]


def test_an_openai_turn_waits_for_a_call_in_another_process(log, world, tmp_path, start_process):
    start_process(build_openai_turn(log, define_refund(world, tmp_path / "release")))
    wait_until(lambda: world.charges)
    with pytest.raises(keelog.Busy):
        asyncio.run(Session(log, "s", busy_timeout=0.05).get_items())
    threading.Timer(0.3, (tmp_path / "release").touch).start()
    items = asyncio.run(Session(log, "s").get_items())
    assert [it["output"] for it in items if "output" in it] == ["charged 1"]


@pytest.mark.parametrize("role", ["leader", "client"])
def test_a_kill_in_a_tool_is_reported_and_not_repeated(
    path, world, tmp_path, start_process, build_turn, role
):
    refund = define_refund(world, tmp_path / "release")
    with contextlib.ExitStack() as stack:
        if role == "client":
            stack.enter_context(keelog.Log(path))
        process = start_process(lambda: build_turn(keelog.Log(path), refund)())
        wait_until(lambda: world.charges)
        log = stack.enter_context(keelog.Log(path))
        assert (get_leader_pid(path) == process.pid) == (role == "leader")
        watch = log.watch_interrupted()
        assert watch.next(timeout=0) is None
        process.kill()
        plan = watch.next(timeout=1)
        (call,) = plan.unanswered
        assert log.holders() == {}
        with pytest.raises(keelog.OutcomeUnknown) as raised:
            build_turn(log, refund)()
        assert (raised.value.session, raised.value.call_id) == (plan.session, call.call_id)
        log.settle(plan.session, call.call_id, result="found")
        assert log.plan(plan.session).unanswered == []
    assert world.charges == ["1"]


async def test_an_async_watch_yields_a_plan_to_recover_and_ends_with_the_log(log, start_process):
    hold_session(log, start_process).kill()
    sessions = []
    async for plan in log.watch_interrupted():
        with await log.recover.aio(plan) as recovering:
            run, _ = await recovering.resume.aio()
        await run.end.aio()
        sessions.append(plan.session)
        await log.close.aio()
    assert sessions == ["s"]


def test_a_left_run_is_not_yielded(log):
    def leave_run():
        with log.run("s") as run:
            run.tool_call("c1", "refund", {})
            run.leave()
        log.sync()

    watch = log.watch_interrupted()
    assert in_child(leave_run) == 0
    assert watch.next(timeout=0.4) is None
    assert [plan.session for plan in log.status().interrupted] == ["s"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_held_session_names_its_holder_or_is_waited_for(log, start_process, is_async):
    def take_session(timeout):
        if is_async:
            return asyncio.run(log.session.aio("s", timeout=timeout))
        return log.session("s", timeout=timeout)

    process = hold_session(log, start_process)
    for timeout in 0, 0.25:
        start = time.monotonic()
        with pytest.raises(keelog.Busy, match=str(process.pid)) as raised:
            take_session(timeout)
        assert raised.value.code == "session_busy"
        assert time.monotonic() - start >= timeout
    assert keelog.Reader(log.path).holders() == {"s": process.pid}
    threading.Timer(0.2, process.kill).start()
    with take_session(TIMEOUT_SECONDS):
        assert log.holders() == {"s": os.getpid()}


def test_runs_with_a_timeout_take_turns(log, start_process):
    def reply_repeatedly():
        for _ in range(5):
            with log.run("s", timeout=TIMEOUT_SECONDS) as run:
                run.reply(len(run.history()))

    for process in [start_process(reply_repeatedly) for _ in range(3)]:
        join_process(process)
    assert [event["content"] for event in log.history("s")] == [*range(15)]


@pytest.mark.parametrize(
    "wait", [lambda log: log.session("s", timeout=30), lambda log: log.watch_interrupted().next(30)]
)
def test_sigint_interrupts_a_wait(log, wait):
    def wait_for_sigint():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            wait(log)

    with log.session("s"):
        start = time.monotonic()
        assert in_child(wait_for_sigint) == 0
        assert time.monotonic() - start < 10


@pytest.mark.parametrize("timeout", [-1, float("nan")])
def test_an_invalid_timeout_is_refused(log, timeout):
    with pytest.raises(ValueError, match="timeout"):
        log.session("s", timeout=timeout)
    with pytest.raises(ValueError, match="leader_timeout"):
        keelog.Log(log.path, leader_timeout=timeout)


def test_a_stopped_leader_is_named_after_leader_timeout(path, tmp_path, start_process):
    def lead():
        with keelog.Log(path):
            (tmp_path / "opened").touch()
            time.sleep(TIMEOUT_SECONDS)

    process = start_process(lead)
    wait_until((tmp_path / "opened").exists)
    with keelog.Log(path, leader_timeout=0.5) as log:
        os.kill(process.pid, signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        with pytest.raises(keelog.StorageError, match=str(process.pid)) as raised:
            log.session("s")
        assert raised.value.code == "leader_unresponsive"
        os.kill(process.pid, signal.SIGCONT)
        with log.run("t") as run:
            run.reply("Resumed.")


def test_a_child_reopens_readers_and_buffered_logs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    async def reply(log, text):
        async with log.run("s") as run:
            await run.reply.aio(text)
        await log.sync.aio()

    def use_handles():
        os.chdir("/")
        asyncio.run(reply(buffered, "child"))
        assert in_child(lambda: asyncio.run(reply(log, "grandchild"))) == 0
        assert len(reader.history("s")) == 3
        log.close()
        with pytest.raises(keelog.StorageError, match="closed"):
            buffered.session("s")

    with keelog.Log(path.name) as log:
        buffered, reader = log.buffered(), keelog.Reader(path.name)
        asyncio.run(reply(log, "parent"))
        assert in_child(use_handles) == 0
        asyncio.run(reply(log, "parent"))
        contents = [event["content"] for event in log.history("s")]
    assert contents == ["parent", "child", "grandchild", "parent"]


def test_a_child_sees_changes_behind_an_inherited_history_cache(log):
    def create_item(text):
        return {"role": "user", "content": text}

    async def replace_history():
        other = Session(log, "s")
        await other.clear_session()
        await other.add_items([create_item("new")])

    def read_history():
        assert asyncio.run(session.get_items()) == [create_item("new")]

    session = Session(log, "s")
    asyncio.run(session.add_items([create_item("old")]))
    asyncio.run(session.get_items())
    asyncio.run(replace_history())
    assert in_child(read_history) == 0


@pytest.mark.parametrize("closer", ["parent", "child"])
def test_a_closed_log_stays_closed_in_a_child(log, closer):
    def use_log():
        if closer == "child":
            log.close()
        with pytest.raises(keelog.StorageError) as raised:
            log.session("s")
        assert raised.value.code == "closed"

    if closer == "parent":
        log.close()
    assert in_child(use_log) == 0
