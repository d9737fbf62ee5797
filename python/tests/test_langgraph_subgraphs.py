"""Subgraphs whose results the parent graph loses, although the parent's step ends."""

from __future__ import annotations

import asyncio
import contextlib
import uuid

import pytest
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command

import keelog.langgraph
from graphs import (
    BUY,
    THREAD,
    Script,
    build_graph,
    build_pay_tools,
    build_tool_node,
    invoke_graph,
    list_results,
    script_model,
    sync_and_async,
)


def call_model(state):
    text = state["messages"][-1].content
    call = "pay", uuid.uuid4().hex, {"amount": int(text)} if text.isdigit() else {}
    return {"messages": [script_model([call])(state["messages"])]}


def build_subgraph(log, pay, last_node=lambda state: None, checkpointer=None):
    """Runs model, tools, model and `last_node`."""
    builder = StateGraph(MessagesState).add_node("model", call_model).add_node("last", last_node)
    builder.add_node("tools", build_tool_node(keelog.langgraph.guard(log), build_pay_tools(pay)))
    builder.add_conditional_edges("model", tools_condition, {"tools": "tools", "__end__": "last"})
    return builder.add_edge(START, "model").add_edge("tools", "model").compile(checkpointer)


def build_parent(node, **options):
    builder = StateGraph(MessagesState).add_node("node", node, **options).add_edge(START, "node")
    return builder.compile(InMemorySaver())


def assert_notified(state, pay):
    assert pay.call_count == 1
    assert list_results(state)[-1].endswith("pay({}): paid")


@pytest.mark.parametrize("is_same_invocation", [True, False])
@pytest.mark.parametrize("first_limit", [2, 3, 4])
def test_a_caught_recursion_error_repeats_no_effect(log, first_limit, is_same_invocation):
    pay, get_limit = Script("paid"), Script(first_limit, 25)
    subgraph = build_subgraph(log, pay)

    def run_subgraph(state):
        try:
            return subgraph.invoke(state, {"recursion_limit": get_limit()})
        except GraphRecursionError:
            return Command(goto="node") if is_same_invocation else None

    graph = build_parent(run_subgraph)
    if not is_same_invocation:
        graph.invoke(BUY, THREAD)
    assert_notified(graph.invoke(BUY, THREAD), pay)


def test_a_subgraph_that_its_node_cancels_repeats_no_effect(log):
    pay, has_paid = Script("paid"), asyncio.Event()

    async def block_once(state):
        if not has_paid.is_set():
            has_paid.set()
            await asyncio.Event().wait()

    subgraph = build_subgraph(log, pay, block_once)

    async def run_subgraph(state):
        if has_paid.is_set():
            return await subgraph.ainvoke(state)
        task = asyncio.create_task(subgraph.ainvoke(state))
        await has_paid.wait()
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        return Command(goto="node")

    assert_notified(invoke_graph(build_parent(run_subgraph), BUY, True), pay)


def test_a_subgraph_whose_stream_is_closed_repeats_no_effect(log):
    pay, is_first_run = Script("paid"), Script(True, False)
    subgraph = build_subgraph(log, pay)

    def run_subgraph(state):
        if not is_first_run():
            return subgraph.invoke(state)
        with contextlib.closing(subgraph.stream(state, stream_mode="values")) as stream:
            next(it for it in stream if isinstance(it["messages"][-1], ToolMessage))
        return Command(goto="node")

    assert_notified(build_parent(run_subgraph).invoke(BUY, THREAD), pay)


@sync_and_async
@pytest.mark.parametrize("layer", ["error_handler", "with_retry", "with_fallbacks"])
def test_a_failure_after_a_finished_subgraph_repeats_no_effect(log, layer, is_async):
    pay, validate = Script("paid"), Script(ValueError(), None)
    chain = build_subgraph(log, pay) | RunnableLambda(lambda state: validate() or state)
    if layer == "error_handler":
        graph = build_parent(chain, error_handler=lambda state: Command(goto="node"))
    elif layer == "with_retry":
        graph = build_parent(chain.with_retry(wait_exponential_jitter=False))
    else:
        graph = build_parent(chain.with_fallbacks([chain]))
    assert_notified(invoke_graph(graph, BUY, is_async), pay)


@sync_and_async
def test_a_retry_inside_a_node_function_repeats_no_effect(log, is_async):
    pay, validate = Script("paid"), Script(ValueError(), None)
    chain = build_subgraph(log, pay) | RunnableLambda(lambda state: validate() or state)

    def run_chain(state):
        return chain.with_retry(wait_exponential_jitter=False).invoke(state)

    assert_notified(invoke_graph(build_parent(run_chain), BUY, is_async), pay)


def test_a_subgraph_that_has_the_results_of_the_previous_one_gets_no_notice(log):
    pay, guard = Script("paid"), keelog.langgraph.guard(log)
    model = script_model([], [], [("pay", "c2", {})])
    second = build_graph(model, build_pay_tools(pay), None, wrap_tool_call=guard)
    graph = build_parent((build_subgraph(log, pay) | second).with_retry())
    assert list_results(graph.invoke(BUY, THREAD)) == ["paid", "paid"]


def test_a_subgraph_with_its_own_state_repeats_no_effect_in_a_retry(log):
    pay, fail_once = Script("paid"), Script(ValueError(), None)
    subgraph = build_subgraph(log, pay, lambda state: fail_once(), checkpointer=True)
    build_parent(subgraph.with_retry(wait_exponential_jitter=False)).invoke(BUY, THREAD)
    assert pay.call_count == 1


@pytest.mark.parametrize("last_output", [None, Command(graph=Command.PARENT)])
def test_a_subgraph_that_ends_normally_causes_no_notice(log, last_output):
    pay = Script("paid")
    subgraph = build_subgraph(log, pay, lambda state: last_output)
    graph = build_parent(lambda state: subgraph.invoke(state) and None)
    for amount in "12":
        graph.invoke({"messages": [amount]}, THREAD)
    assert pay.call_count == 2


@sync_and_async
@pytest.mark.parametrize("is_in_function", [False, True])
def test_a_fallback_that_is_not_a_graph_repeats_no_effect(log, is_in_function, is_async):
    pay, validate = Script("paid"), Script(ValueError(), None)
    chain = build_subgraph(log, pay) | RunnableLambda(lambda state: validate() or state)
    fallbacks = [RunnableLambda(lambda state: {})]

    def run_chain(state):
        return chain.with_fallbacks(fallbacks).invoke(state)

    graph = build_parent(run_chain if is_in_function else chain.with_fallbacks(fallbacks))
    invoke_graph(graph, BUY, is_async)
    assert_notified(invoke_graph(graph, BUY, is_async), pay)


@pytest.mark.parametrize("has_later_step", [False, True])
def test_an_unused_fallback_causes_no_notice(log, has_later_step):
    pay, guard = Script("paid"), keelog.langgraph.guard(log)
    model = script_model([("pay", "c1", {})], [], [("pay", "c2", {})])
    subgraph = build_graph(model, build_pay_tools(pay), None, wrap_tool_call=guard)
    step = RunnableLambda(lambda state: state)
    chain = subgraph | step if has_later_step else step | subgraph
    graph = build_parent(chain.with_fallbacks([step]))
    graph.invoke(BUY, THREAD)
    assert list_results(graph.invoke(BUY, THREAD)) == ["paid", "paid"]
