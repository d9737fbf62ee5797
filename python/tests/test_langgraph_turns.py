"""Simultaneous and cancelled invocations of one thread, and the session that they leave."""

from __future__ import annotations

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import RunControl
from langgraph.types import Command, RetryPolicy, interrupt

import keelog.langgraph
from graphs import (
    BUY,
    PAY,
    THREAD,
    Script,
    build_graph,
    build_guarded_agent,
    build_guarded_graph,
    build_pay_tools,
    build_tool_node,
    invoke_graph,
    list_results,
    script_model,
    sync_and_async,
)

TIMEOUT_SECONDS = 20
PAY_ONCE = script_model([PAY])


class BlockingCall:
    """A function whose first call blocks until `release` is set."""

    def __init__(self):
        self.started, self.release, self.call_count = threading.Event(), threading.Event(), 0

    def __call__(self):
        self.call_count += 1
        if self.call_count == 1:
            self.started.set()
            assert self.release.wait(TIMEOUT_SECONDS)
        return "paid"

    def wait_until_started(self):
        assert self.started.wait(TIMEOUT_SECONDS)


def pay_unless_paid(messages):
    is_paid = any(message.text.endswith("paid") for message in messages)
    return AIMessage("done") if is_paid else PAY_ONCE([])


@pytest.mark.parametrize("graph_input", [None, BUY], ids=["resume", "new_input"])
@pytest.mark.parametrize("build", [build_guarded_graph, build_guarded_agent])
def test_a_second_invocation_waits_for_the_running_call_and_sees_it(log, build, graph_input):
    pay = BlockingCall()
    graph = build(log, pay_unless_paid, build_pay_tools(pay))
    with ThreadPoolExecutor() as executor:
        first = executor.submit(graph.invoke, BUY, THREAD)
        pay.wait_until_started()
        second = executor.submit(graph.invoke, graph_input, THREAD)
        with pytest.raises(TimeoutError):
            second.result(0.2)
        pay.release.set()
        assert [it.result()["messages"][-1].content for it in (first, second)] == ["done"] * 2
    assert pay.call_count == 1


def test_a_second_invocation_is_busy_after_busy_timeout(log):
    pay, node = BlockingCall(), {"handle_tool_errors": True}
    graph = build_guarded_graph(log, PAY_ONCE, build_pay_tools(pay), node=node, busy_timeout=0.01)
    with ThreadPoolExecutor() as executor:
        executor.submit(graph.invoke, BUY, THREAD)
        pay.wait_until_started()
        with pytest.raises(keelog.Busy):
            graph.invoke(None, THREAD)
        pay.release.set()


@pytest.mark.parametrize("control", [None, RunControl()], ids=["own_control", "shared_control"])
@pytest.mark.parametrize("build", [build_guarded_graph, build_guarded_agent])
def test_a_stale_decision_has_no_effect(log, build, control):
    pay, model = Script("paid"), BlockingCall()
    graph = build(log, lambda it: model() and pay_unless_paid(it), build_pay_tools(pay))
    with ThreadPoolExecutor() as executor:
        stale = executor.submit(graph.invoke, BUY, THREAD, control=control)
        model.wait_until_started()
        graph.invoke(BUY, THREAD, control=control)
        model.release.set()
        if build is build_guarded_agent:
            assert stale.exception().code == "stale_turn"
            assert isinstance(stale.exception(), keelog.Busy)
        else:
            assert "never ran" in list_results(stale.result())[0]
    assert graph.invoke(None, THREAD, control=control)["messages"][-1].content == "done"
    assert pay.call_count == 1


@sync_and_async
def test_parallel_subgraphs_with_different_guards_are_one_turn(log, is_async):
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    tools = build_pay_tools(lambda: f"paid {barrier.wait()}")
    graph = StateGraph(MessagesState)
    for name in ("raise", "tell_model"):
        respond = script_model([PAY], [PAY])
        guard = keelog.langgraph.guard(log, on_unknown=name, busy_timeout=0.01)
        inner = build_graph(respond, tools, None, wrap_tool_call=guard, awrap_tool_call=guard.aio)
        graph.add_node(name, inner).add_edge(START, name)
    state = invoke_graph(graph.compile(InMemorySaver()), BUY, is_async)
    assert sorted(list_results(state)) == ["paid 0", "paid 0", "paid 1", "paid 1"]


@pytest.mark.parametrize("mode", ["idempotent", "never_auto_retry"])
async def test_a_cancelled_sync_tool_keeps_its_claim_and_its_result(log, mode):
    pay = BlockingCall()
    graph = build_guarded_graph(log, PAY_ONCE, build_pay_tools(pay), modes={"pay": mode})
    cancelled = asyncio.create_task(graph.ainvoke(BUY, THREAD))
    await asyncio.to_thread(pay.wait_until_started)
    cancelled.cancel()
    await asyncio.wait([cancelled])
    with pytest.raises(keelog.Busy):
        await log.settle.aio("order", "c1", error="not paid")
    asyncio.get_running_loop().call_later(0.1, pay.release.set)
    assert list_results(await graph.ainvoke(None, THREAD)) == ["paid"]
    assert pay.call_count == 1


async def test_a_retry_after_a_node_timeout_waits_for_a_sync_tool(log):
    pay = BlockingCall()

    def release_and_retry(error):
        pay.release.set()
        return True

    policy = RetryPolicy(initial_interval=0.001, jitter=False, retry_on=release_and_retry)
    node = build_tool_node(keelog.langgraph.guard(log), build_pay_tools(pay))
    graph = StateGraph(MessagesState).add_edge(START, "tools")
    graph = graph.add_node("tools", node, timeout=0.3, retry_policy=policy).compile(InMemorySaver())
    assert list_results(await graph.ainvoke({"messages": [PAY_ONCE([])]}, THREAD)) == ["paid"]
    assert pay.call_count == 1


def run_retention(log):
    return log.delete_ended_before(datetime.now() + timedelta(days=1))


def test_an_open_call_keeps_its_session_until_it_is_settled(log):
    graph = build_guarded_graph(log, PAY_ONCE, build_pay_tools(Script(ConnectionResetError())))
    with pytest.raises(keelog.OutcomeUnknown):
        graph.invoke(BUY, THREAD)
    assert run_retention(log) == []
    with pytest.raises(keelog.Refused):
        log.delete("order")
    log.settle("order", "c1", result="paid")
    assert list_results(graph.invoke(None, THREAD)) == ["paid"]
    assert run_retention(log) == ["order"]


@pytest.mark.parametrize("graph_input", [Command(resume="yes"), BUY], ids=["resume", "new_input"])
def test_a_paused_call_keeps_its_session_until_the_graph_goes_on(log, graph_input):
    @tool
    def confirm() -> str:
        """Asks for approval."""
        return interrupt("Approve?")

    pay, prompts = Script("paid"), []
    respond = script_model([PAY, ("confirm", "c2", {})])
    agent = build_guarded_agent(
        log, lambda it: prompts.append(it) or respond(it), [*build_pay_tools(pay), confirm]
    )
    agent.invoke(BUY, THREAD)
    assert run_retention(log) == []
    agent.invoke(graph_input, THREAD)
    paid, confirmed = list_results({"messages": prompts[-1]})
    assert (paid, pay.call_count) == ("paid", 1)
    assert ("never resumed" if graph_input is BUY else "yes") in confirmed
    assert run_retention(log) == ["order"]


def test_a_finished_invocation_keeps_no_reference_to_the_log(path):
    log = keelog.Log(path)
    build_guarded_agent(log, PAY_ONCE, build_pay_tools(str)).invoke(BUY, THREAD)
    reference = weakref.ref(log)
    log.close()
    del log
    for _ in range(2):  # The first collection frees the invocation, which holds the turn.
        gc.collect()
    assert reference() is None
