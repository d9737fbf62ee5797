"""Graphs inside tools, and middleware that changes a call."""

from __future__ import annotations

import time
import uuid

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command, interrupt

import keelog.langgraph
from graphs import BUY, THREAD, build_graph, build_model


def call_once(name, *items):
    """Calls the tool for each item, by default the user's text, and then repeats the results."""

    def respond(messages):
        if results := [it.content for it in messages if isinstance(it, ToolMessage)]:
            return AIMessage(", ".join(results))
        requested_items = items or [messages[0].content]
        calls = [
            {"name": name, "args": {"item": it}, "id": uuid.uuid4().hex} for it in requested_items
        ]
        return AIMessage("", tool_calls=calls)

    return respond


def get_reply(state):
    return state["messages"][-1].content


@pytest.mark.parametrize("slow", "ab")
def test_a_paused_subgraph_does_not_get_the_state_of_a_finished_one(log, world, slow):
    guard = keelog.langgraph.guard(log)

    @tool
    def charge(item: str) -> str:
        """Charges."""
        if item == "b":
            interrupt("May I?")
        return world.charge(item)

    inner = build_graph(call_once("charge"), [charge], None, wrap_tool_call=guard)

    @tool
    def delegate(item: str) -> str:
        """Asks another agent."""
        time.sleep(0.1 * (item == slow))
        return get_reply(inner.invoke({"messages": [("user", item)]}))

    graph = build_graph(
        call_once("delegate", "a", "b"), [delegate], InMemorySaver(), wrap_tool_call=guard
    )
    assert "__interrupt__" in graph.invoke(BUY, THREAD)
    assert get_reply(graph.invoke(Command(resume=True), THREAD)) == "charged a, charged b"
    assert world.charges == ["a", "b"]


def test_a_tool_that_an_inner_guard_stops_has_not_paused(log, world):
    guard = keelog.langgraph.guard(log)

    @tool
    def email(item: str) -> str:
        """Mails."""
        raise ConnectionError

    inner = build_graph(call_once("email"), [email], None, wrap_tool_call=guard)

    @tool
    def checkout(item: str) -> str:
        """Charges, and mails a receipt."""
        return get_reply(inner.invoke({"messages": [("user", world.charge(item))]}))

    graph = build_graph(
        call_once("checkout", "a"), [checkout], InMemorySaver(), wrap_tool_call=guard
    )
    with pytest.raises(keelog.OutcomeUnknown, match="checkout"):
        graph.invoke(BUY, THREAD)
    for call in log.plan("order").unanswered:
        log.settle("order", call.call_id, result=f"{call.tool} went through")
    assert get_reply(graph.invoke(None, THREAD)) == "checkout went through"
    assert world.charges == ["a"]


@pytest.mark.parametrize("thread", [None, "inner"], ids=["subgraph", "own_thread"])
def test_a_nested_call_has_its_own_operation_id(log, thread):
    guard = keelog.langgraph.guard(log)

    @tool
    def charge(item: str) -> str:
        """Charges."""
        return keelog.operation().id

    saver, config = (
        (InMemorySaver(), {"configurable": {"thread_id": thread}}) if thread else (None, None)
    )
    inner = build_graph(call_once("charge"), [charge], saver, wrap_tool_call=guard)

    @tool
    def delegate(item: str) -> str:
        """Asks another agent."""
        return f"{get_reply(inner.invoke(BUY, config))} {keelog.operation().id}"

    graph = build_graph(call_once("delegate"), [delegate], InMemorySaver(), wrap_tool_call=guard)
    operation_ids = get_reply(graph.invoke(BUY, THREAD)).split()
    dispatches = [it for _, it in log.all_events() if it["type"] == "tool_dispatch"]
    if thread:
        assert dispatches.pop(1)["call_id"] == "nested"
    assert [it["operation_id"] for it in dispatches] == operation_ids[::-1]
    assert len(set(operation_ids)) == 2


@pytest.mark.parametrize("thread", [None, "order", "inner"])
def test_a_retry_of_an_outer_call_does_not_repeat_an_inner_effect(log, world, thread):
    guard = keelog.langgraph.guard(log, {"delegate": "idempotent"}, retry_delay=0.001)

    @tool
    def charge(item: str) -> str:
        """Charges."""
        return world.charge(item)

    def respond(messages):
        is_done = isinstance(messages[-1], ToolMessage)
        return AIMessage("done") if is_done else call_once("charge", "a")([])

    @tool
    def delegate(item: str) -> str:
        """Asks another agent, and loses its connection."""
        inner = build_graph(respond, [charge], thread and InMemorySaver(), wrap_tool_call=guard)
        inner.invoke(BUY, thread and {"configurable": {"thread_id": thread}})
        raise ConnectionResetError

    graph = build_graph(call_once("delegate"), [delegate], InMemorySaver(), wrap_tool_call=guard)
    with pytest.raises(keelog.OutcomeUnknown, match="delegate"):
        graph.invoke(BUY, THREAD)
    assert world.charges == ["a"]


@pytest.mark.parametrize("point", ["after_effect", "after_response"])
def test_middleware_may_change_the_arguments_and_call_twice(world, path, point):
    @tool
    def charge(item: str, token: str = "") -> str:
        """Charges."""
        return world.charge(item)

    @wrap_tool_call
    def with_token_and_fee(request, handler):
        for item in ("a", "fee"):
            arguments = {"item": item, "token": uuid.uuid4().hex}
            result = handler(request.override(tool_call={**request.tool_call, "args": arguments}))
            world.reach("after_response", item)
        return result

    def run(graph_input):
        database = str(path.with_name("checkpoints.db"))
        with keelog.Log(path) as log, SqliteSaver.from_conn_string(database) as saver:
            middleware = [with_token_and_fee, keelog.langgraph.middleware(log)]
            model = build_model(call_once("charge", "a"))
            agent = create_agent(model, [charge], middleware=middleware, checkpointer=saver)
            return get_reply(agent.invoke(graph_input, THREAD))

    world.crash_at(point, "a", lambda: run(BUY))
    if point == "after_effect":
        with pytest.raises(keelog.OutcomeUnknown) as unknown:
            run(None)
        with keelog.Log(path) as log:
            world.settle(log, unknown.value, "a")
    assert run(None) == "charged fee"
    assert world.charges == ["a", "fee"]
