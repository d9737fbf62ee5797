"""Retry layers around subgraphs and nodes, and tools in unusual positions."""

from __future__ import annotations

import asyncio
import uuid
from typing import Annotated

import pytest
from langchain.agents.middleware import wrap_tool_call
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import InjectedToolCallId, ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, RetryPolicy, Send, interrupt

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

RETRY = RetryPolicy(initial_interval=0.001, jitter=False, retry_on=Exception)


def pay_once(messages):
    text = messages[-1].content if messages else ""
    arguments = {"amount": int(text)} if text.isdigit() else {}
    return script_model([("pay", uuid.uuid4().hex, arguments)])(messages)


def build_parent(node, **options):
    builder = StateGraph(MessagesState).add_node("node", node, **options).add_edge(START, "node")
    return builder.compile(InMemorySaver())


def build_prepared_graph(guard, tool_node):
    def call_model(state):
        return {"messages": [pay_once(guard.prepare_messages(state["messages"]))]}

    builder = StateGraph(MessagesState).add_node("model", call_model).add_node("tools", tool_node)
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition).compile(InMemorySaver())


def build_subgraph(log, pay, after_payment=lambda: None):
    def respond(messages):
        if isinstance(messages[-1], ToolMessage):
            after_payment()
        return pay_once(messages)

    guard = keelog.langgraph.guard(log)
    wrappers = {"wrap_tool_call": guard, "awrap_tool_call": guard.aio}
    return build_graph(respond, build_pay_tools(pay), None, **wrappers)


def add_retry_layer(subgraph, layer):
    if layer == "retry_policy":
        return build_parent(subgraph, retry_policy=RETRY)
    if layer == "with_retry":
        return build_parent(subgraph.with_retry(wait_exponential_jitter=False))
    return build_parent(subgraph.with_fallbacks([subgraph]))


retry_layers = pytest.mark.parametrize("layer", ["retry_policy", "with_retry", "with_fallbacks"])


@sync_and_async
@retry_layers
def test_a_restarted_subgraph_is_told_of_its_earlier_effect(log, layer, is_async):
    pay = Script("paid")
    graph = add_retry_layer(build_subgraph(log, pay, Script(ConnectionError(), None)), layer)
    assert list_results(invoke_graph(graph, BUY, is_async))[-1].endswith("pay({}): paid")
    assert pay.call_count == 1


@sync_and_async
@retry_layers
def test_a_restarted_subgraph_does_not_repeat_an_unknown_call(log, layer, is_async):
    pay = Script(TimeoutError(), "paid")
    with pytest.raises(keelog.OutcomeUnknown):
        invoke_graph(add_retry_layer(build_subgraph(log, pay), layer), BUY, is_async)
    assert pay.call_count == 1


def test_a_node_that_fails_after_its_subgraph_does_not_repeat_the_effect(log):
    pay, send_receipt = Script("paid"), Script(ConnectionError(), None)
    subgraph = build_subgraph(log, pay)

    def run_subgraph(state):
        result = subgraph.invoke(state)
        send_receipt()
        return result

    state = build_parent(run_subgraph, retry_policy=RETRY).invoke(BUY, THREAD)
    assert list_results(state)[-1].endswith("pay({}): paid")
    assert pay.call_count == 1


def test_a_resume_knows_the_effect_of_a_later_attempt_at_a_subgraph(log):
    pay, guard = Script("paid"), keelog.langgraph.guard(log)
    check_connection = Script(ConnectionError(), None, ValueError(), None)

    def respond(messages):
        check_connection()
        return pay_once(messages)

    subgraph = build_graph(respond, build_pay_tools(pay), None, wrap_tool_call=guard)
    graph = build_parent(subgraph, retry_policy=RETRY._replace(max_attempts=2))
    with pytest.raises(ValueError):
        graph.invoke(BUY, THREAD)
    assert list_results(graph.invoke(None, THREAD))[-1].endswith("pay({}): paid")
    assert pay.call_count == 1


@sync_and_async
def test_a_subgraph_that_an_error_handler_restarts_is_told_of_its_effect(log, is_async):
    pay = Script("paid")
    subgraph = build_subgraph(log, pay, Script(ConnectionError(), None))
    graph = build_parent(subgraph, error_handler=lambda state: Command(goto="node"))
    assert list_results(invoke_graph(graph, BUY, is_async))[-1].endswith("pay({}): paid")
    assert pay.call_count == 1


def test_a_settled_call_is_reported_although_a_node_caught_its_exception(log):
    pay = Script("first", TimeoutError(), "paid")
    model = script_model([PAY], [("pay", "c2", {})])
    guard = keelog.langgraph.guard(log)
    subgraph = build_graph(model, build_pay_tools(pay), None, wrap_tool_call=guard)

    def run_subgraph(state):
        try:
            return subgraph.invoke(state)
        except keelog.OutcomeUnknown as unknown:
            log.settle(unknown.session, unknown.call_id, result="second")

    graph = build_parent(run_subgraph)
    graph.invoke(BUY, THREAD)
    notice = list_results(graph.invoke(BUY, THREAD))[0]
    assert notice.endswith("pay({}): first\n- pay({}): second")


def test_a_handoff_to_the_parent_graph_causes_no_notice(log):
    pay = Script(Command(graph=Command.PARENT, update={"messages": [("user", "Paid.")]}))
    graph = build_parent(build_subgraph(log, pay))
    for amount in "12":
        assert list_results(graph.invoke({"messages": [amount]}, THREAD)) == []
    assert pay.call_count == 2


def test_a_node_may_run_a_subgraph_twice_across_pauses(log):
    pay = Script("paid")
    subgraph = build_subgraph(log, lambda: interrupt("May I?") and pay())
    graph = build_parent(
        lambda state: {
            "messages": [
                it for amount in "12" for it in subgraph.invoke({"messages": [amount]})["messages"]
            ]
        }
    )
    graph.invoke(BUY, THREAD)
    graph.invoke(Command(resume=True), THREAD)
    assert list_results(graph.invoke(Command(resume=True), THREAD)) == ["paid", "paid"]
    assert pay.call_count == 2


def test_the_retry_of_one_sent_subgraph_does_not_stop_another(log):
    pay = Script("paid")
    subgraph = build_subgraph(log, pay, Script(ConnectionError(), None))
    builder = StateGraph(MessagesState).add_node("node", subgraph, retry_policy=RETRY)
    builder.add_conditional_edges(START, lambda state: [Send("node", state)] * 3)
    assert list_results(builder.compile(InMemorySaver()).invoke(BUY, THREAD)).count("paid") == 2
    assert pay.call_count == 3


@pytest.mark.parametrize("position", ["fallback", "sequence"])
def test_an_unguarded_tool_node_inside_a_node_is_refused(log, position):
    pay, guard = Script(TimeoutError(), "paid"), keelog.langgraph.guard(log)
    tools = build_pay_tools(pay)
    node = build_tool_node(guard, tools).with_fallbacks([ToolNode(tools)])
    if position == "sequence":
        node = RunnableLambda(lambda state: state) | ToolNode(tools)
    with pytest.raises(keelog.Refused, match="without the guard"):
        build_prepared_graph(guard, node).invoke(BUY, THREAD)
    assert pay.call_count == 0


def test_the_handler_of_a_substituted_tool_hides_no_unknown_outcome(log):
    def pay():
        raise ToolException("It failed.") from TimeoutError()

    @wrap_tool_call
    def add_handler(request, handler):
        substitute = request.tool.model_copy(update={"handle_tool_error": True})
        return handler(request.override(tool=substitute))

    agent = build_guarded_agent(log, pay_once, build_pay_tools(pay), below=[add_handler])
    with pytest.raises(keelog.OutcomeUnknown, match="middleware last"):
        agent.invoke(BUY, THREAD)


@pytest.mark.parametrize(
    ("mode", "error"),
    [
        ("idempotent", ConnectionError()),
        ("replay_safe", ValueError()),
        ("never_auto_retry", ToolException("It failed.")),
    ],
)
def test_an_effect_in_another_thread_stops_the_retry_of_its_outer_call(log, mode, error):
    pay = Script("paid")
    inner = build_guarded_graph(log, pay_once, build_pay_tools(pay))

    def delegate():
        inner.invoke(BUY, {"configurable": {"thread_id": uuid.uuid4().hex}})
        raise error

    tools, model = build_pay_tools(delegate, name="delegate"), script_model([("delegate", "d", {})])
    graph = build_guarded_graph(log, model, tools, modes={"delegate": mode})
    for graph_input in (BUY, None):
        with pytest.raises(keelog.OutcomeUnknown, match="delegate"):
            graph.invoke(graph_input, THREAD)
    log.settle("order", "d", result="delegated")
    assert list_results(graph.invoke(None, THREAD)) == ["delegated"]
    assert pay.call_count == 1


def test_an_edit_that_replaces_an_unknown_call_does_not_repeat_it(log):
    pay = Script(TimeoutError(), "paid")
    graph = build_guarded_graph(log, script_model([PAY]), build_pay_tools(pay))
    with pytest.raises(keelog.OutcomeUnknown):
        graph.invoke(BUY, THREAD)
    reply_id = graph.get_state(THREAD).values["messages"][-1].id
    edited = AIMessage("", id=reply_id, tool_calls=[{"name": "pay", "id": "c2", "args": {}}])
    graph.update_state(THREAD, {"messages": [edited]}, as_node="model")
    with pytest.raises(keelog.OutcomeUnknown):
        graph.invoke(None, THREAD)
    log.settle("order", "c1", result="paid")
    assert list_results(graph.invoke(None, THREAD))[-1].endswith("pay({}): paid")
    assert pay.call_count == 1


def test_an_async_node_must_await_prepare_messages(log):
    guard = keelog.langgraph.guard(log)

    async def call_model(state):
        assert await guard.prepare_messages.aio(state["messages"]) == state["messages"]
        guard.prepare_messages(state["messages"])

    with pytest.raises(keelog.Refused, match=r"prepare_messages\.aio"):
        asyncio.run(build_parent(call_model).ainvoke(BUY, THREAD))


def test_a_keyed_tool_needs_no_guard_beside_prepare_messages(log):
    keyed = log.tool(key=lambda: 1, name="pay")(lambda: "paid")
    node = ToolNode([tool("pay", description="Pays.")(keyed)])
    graph = build_prepared_graph(keelog.langgraph.guard(log), node)
    assert list_results(graph.invoke(BUY, THREAD)) == ["paid"]


def test_a_keyed_tool_that_middleware_calls_is_not_the_guarded_call(log):
    audit = log.tool(key=lambda: 1, name="audit")(lambda: "audited")
    keyed = log.tool(key=lambda: 1, name="pay")(lambda: "paid")

    @wrap_tool_call
    def audit_call(request, handler):
        audit()
        return handler(request)

    tools = [tool("pay", description="Pays.")(keyed)]
    agent = build_guarded_agent(log, pay_once, tools, below=[audit_call])
    assert list_results(agent.invoke(BUY, THREAD)) == ["paid"]


def test_a_key_never_replays_the_message_or_command_of_another_thread(log):
    def reply() -> ToolMessage: ...

    with pytest.raises(TypeError, match="belongs to one call"):
        log.tool(key=lambda: 1)(reply)

    @tool
    @log.tool(key=lambda: 1)
    def pay(call_id: Annotated[str, InjectedToolCallId]):
        """Pays."""
        return Command(update={"messages": [ToolMessage("private", tool_call_id=call_id)]})

    graph = build_guarded_graph(log, pay_once, [pay])
    for thread in ("ann", "bob"):
        with pytest.raises(keelog.OutcomeUnknown, match="belongs to one call"):
            graph.invoke(BUY, {"configurable": {"thread_id": thread}})
