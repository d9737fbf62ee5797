"""A model that repeats an effect whose result is not in its messages."""

from __future__ import annotations

import contextlib
import itertools
import json
import operator
import uuid
from typing import Annotated, TypedDict

import pytest
from langchain.agents.middleware import (
    ClearToolUsesEdit,
    ContextEditingMiddleware,
    HumanInTheLoopMiddleware,
    ShellToolMiddleware,
    wrap_model_call,
    wrap_tool_call,
)
from langchain.agents.middleware.shell_tool import HostExecutionPolicy
from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import InjectedToolCallId, ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

import keelog.langgraph
from graphs import (
    BUY,
    PAY,
    THREAD,
    Script,
    build_graph,
    build_guarded_agent,
    build_pay_tools,
    build_tool_node,
    invoke_graph,
    list_results,
    script_model,
    sync_and_async,
)


def build_payer(amounts=None):
    """A model that calls `pay` unless the last message is a result."""

    def respond(messages):
        if isinstance(messages[-1], ToolMessage):
            return AIMessage("done")
        return script_model([("pay", uuid.uuid4().hex, {"amount": next(amounts)})])([])

    amounts = amounts or itertools.repeat(1)
    return respond


def build_subgraph(log, pay, amounts=None, saver=None):
    guard = keelog.langgraph.guard(log)
    wrappers = {"wrap_tool_call": guard, "awrap_tool_call": guard.aio}
    return build_graph(build_payer(amounts), build_pay_tools(pay), saver, **wrappers)


def build_parent(node, saver=None, **options):
    builder = StateGraph(MessagesState).add_node("node", node, **options).add_edge(START, "node")
    return builder.compile(saver or InMemorySaver())


def assert_denied(state, pay, result="paid"):
    assert pay.call_count == 1
    notice = list_results(state)[-1]
    assert notice.startswith("This tool call never ran") and notice.endswith(result)


@sync_and_async
@pytest.mark.parametrize("retry", ["new_input", "goto", "feedback"])
def test_a_node_that_discards_a_finished_subgraph_repeats_no_effect(log, retry, is_async):
    pay, validate = Script("paid"), Script(ValueError(), None)
    subgraph = build_subgraph(log, pay)

    def run_subgraph(state):
        try:
            output = subgraph.invoke(state)
            return validate() or output
        except ValueError:
            if retry == "feedback":
                return subgraph.invoke({"messages": ["That was invalid. Try again."]})
            return Command(goto="node") if retry == "goto" else None

    graph = build_parent(run_subgraph)
    if retry == "new_input":
        invoke_graph(graph, BUY, is_async)
    assert_denied(invoke_graph(graph, BUY, is_async), pay)


@pytest.mark.parametrize("layer", ["with_retry", "loop", "error_handler"])
def test_a_retry_in_a_helper_repeats_no_effect_with_other_arguments(log, layer):
    pay, validate = Script("paid"), Script(ValueError(), None)
    subgraph = build_subgraph(log, pay, itertools.count())
    chain = subgraph | RunnableLambda(lambda state: validate() or state)

    def run_with_retry(state):
        return chain.with_retry(wait_exponential_jitter=False).invoke(state)

    def run_in_loop(state):
        while True:
            with contextlib.suppress(ValueError):
                return chain.invoke(state)

    helper = {"with_retry": run_with_retry, "loop": run_in_loop}.get(layer, chain.invoke)
    graph = build_parent(lambda it: helper(it), error_handler=lambda it: subgraph.invoke(it))
    assert_denied(graph.invoke(BUY, THREAD), pay)


def test_a_retry_of_a_task_in_an_entrypoint_repeats_no_effect(log):
    pay = Script("paid")
    subgraph = build_subgraph(log, pay)

    @task
    def run_subgraph(state):
        return subgraph.invoke(state)

    @entrypoint(checkpointer=InMemorySaver())
    def run_twice(state):
        run_subgraph(state).result()
        return run_subgraph(state).result()

    assert_denied(run_twice.invoke(BUY, THREAD), pay)


def test_a_tool_that_discards_its_subgraph_repeats_no_effect(log):
    pay, outputs = Script("paid"), []
    subgraph = build_subgraph(log, pay)

    @tool
    def delegate() -> str:
        """Asks another agent."""
        outputs.append(subgraph.invoke(BUY))
        return "It failed."

    model = script_model([("delegate", "d1", {})], [("delegate", "d2", {})])
    build_guarded_agent(log, model, [delegate]).invoke(BUY, THREAD)
    assert_denied(outputs[1], pay)


@sync_and_async
@pytest.mark.parametrize("case", ["timeout", "replay_safe", "failure", "other_arguments"])
def test_an_unguarded_graph_in_a_tool_repeats_no_unknown_call(log, case, is_async):
    pay = Script(ToolException("declined") if case == "failure" else TimeoutError(), "paid")
    second = "pay", "c2", {"amount": 1} if case == "other_arguments" else {}
    inner_model = script_model([PAY], [second])
    subgraph = build_graph(inner_model, build_pay_tools(pay), None, handle_tool_errors=True)

    @tool
    def delegate() -> str:
        """Asks another agent."""
        return list_results(subgraph.invoke(BUY))[-1]

    modes = {"pay": "replay_safe"} if case == "replay_safe" else {}
    model = script_model([("delegate", "d1", {})])
    agent = build_guarded_agent(log, model, [delegate], modes=modes)
    if case == "timeout":
        with pytest.raises(keelog.OutcomeUnknown, match="guard that graph"):
            invoke_graph(agent, BUY, is_async)
        assert pay.call_count == 1
    else:
        assert list_results(invoke_graph(agent, BUY, is_async)) == ["paid"]


@pytest.mark.parametrize(("template", "expected"), [("un{}", [1, 1, 2, 2]), ("Error.", [1] * 4)])
def test_a_rewritten_denial_is_seen_only_if_its_text_is_left(log, template, expected):
    @wrap_tool_call
    def replace_result(request, handler):
        arguments = {**request.tool_call["args"], "token": uuid.uuid4().hex}
        result = handler(request.override(tool_call={**request.tool_call, "args": arguments}))
        call_counts.append(pay.call_count)
        return ToolMessage(template.format(result.content), tool_call_id=request.tool_call["id"])

    pay, call_counts = Script("paid"), []
    model = script_model(*([("pay", f"c{index}", {})] for index in range(4)))
    build_guarded_agent(log, model, build_pay_tools(pay), above=[replace_result]).invoke(
        BUY, THREAD
    )
    assert call_counts == expected


@pytest.mark.parametrize(("mode", "call_count"), [("idempotent", 1), ("replay_safe", 2)])
def test_a_trimmed_effect_is_not_repeated(log, mode, call_count):
    pay = Script("paid")
    agent = build_guarded_agent(log, build_payer(), build_pay_tools(pay), modes={"pay": mode})
    removals = [RemoveMessage(it.id) for it in agent.invoke(BUY, THREAD)["messages"]]
    agent.invoke({"messages": [*removals, "Buy"]}, THREAD)
    assert pay.call_count == call_count


def test_an_effect_that_middleware_hides_from_the_model_is_not_repeated(log):
    @wrap_model_call
    def keep_last_message(request, handler):
        return handler(request.override(messages=request.messages[-1:]))

    pay = Script("paid")
    agent = build_guarded_agent(log, build_payer(), build_pay_tools(pay), above=[keep_last_message])
    agent.invoke(BUY, THREAD)
    assert_denied(agent.invoke(BUY, THREAD), pay)


@sync_and_async
@pytest.mark.parametrize("position", ["above", "below"])
@pytest.mark.parametrize("needs_approval", [False, True])
@pytest.mark.parametrize("keep_count", [0, 5])
def test_a_cleared_effect_is_not_repeated(log, keep_count, needs_approval, position, is_async):
    pay, layers = Script("paid"), {"above": [], "below": []}
    edit = ClearToolUsesEdit(trigger=1, keep=keep_count)
    layers[position].append(ContextEditingMiddleware(edits=[edit]))
    if needs_approval:
        layers["above"].append(HumanInTheLoopMiddleware({"pay": True}))
    agent = build_guarded_agent(log, build_payer(), build_pay_tools(pay), **layers)
    approval = Command(resume={"decisions": [{"type": "approve"}]})
    for graph_input in [BUY, approval][: 1 + needs_approval] * 2:
        state = invoke_graph(agent, graph_input, is_async)
    if keep_count:
        assert list_results(state) == ["paid", "paid"]
    else:
        assert_denied(state, pay)


def build_windowed_graph(log, respond, pay, window_sizes, **options):
    """Each model call gets the last `next(window_sizes)` messages."""
    guard = keelog.langgraph.guard(log)

    def call_model(messages):
        return respond(guard.prepare_messages(messages[-next(window_sizes) :]))

    return build_graph(
        call_model, build_pay_tools(pay), InMemorySaver(), wrap_tool_call=guard, **options
    )


@pytest.mark.parametrize(("window_size", "call_count"), [(1, 1), (9, 2)])
def test_a_breakpoint_keeps_the_input_of_the_last_model_call(log, window_size, call_count):
    pay = Script("paid")
    graph = build_windowed_graph(log, build_payer(), pay, iter([1, 1, 1, window_size, 1]))
    graph.invoke(BUY, THREAD)
    for _ in range(2):  # New input replaces the first of these calls.
        graph.invoke(BUY, THREAD, interrupt_before=["tools"])
    graph.invoke(None, THREAD)
    assert pay.call_count == call_count


@pytest.mark.parametrize(("window_size", "call_count"), [(1, 1), (9, 2)])
def test_a_model_that_reviews_a_reply_does_not_stand_for_its_author(log, window_size, call_count):
    def call_models(messages):
        reply = build_payer()(guard.prepare_messages(messages[-window_size:]))
        guard.prepare_messages([*messages, reply])
        return reply

    pay, guard = Script("paid"), keelog.langgraph.guard(log)
    graph = build_graph(call_models, build_pay_tools(pay), InMemorySaver(), wrap_tool_call=guard)
    for _ in range(2):
        graph.invoke(BUY, THREAD)
    assert pay.call_count == call_count


def test_the_result_of_another_call_with_the_same_id_is_not_its_own(log):
    def respond(messages):
        if isinstance(messages[-1], ToolMessage):
            return AIMessage("done")
        return script_model([("pay", "c1", {"amount": next(amounts)})])([])

    pay, amounts = Script("paid"), iter([1, 2, 1])
    graph = build_windowed_graph(log, respond, pay, itertools.repeat(4))
    for _ in range(3):
        state = graph.invoke(BUY, THREAD)
    assert pay.call_count == 2
    assert list_results(state)[-1].startswith("This tool call never ran")


def test_an_integral_float_equals_its_integer(log):
    pay = Script("paid")
    graph = build_windowed_graph(log, build_payer(iter([40, 40.0])), pay, itertools.repeat(1))
    graph.invoke(BUY, THREAD)
    assert_denied(graph.invoke(BUY, THREAD), pay)


@pytest.mark.parametrize(
    "wrap_content",
    [
        "<r>{}</r>".format,
        lambda it: json.dumps({"r": it}),
        lambda it: [{"type": "text", "text": it}],
    ],
    ids=["text", "json", "blocks"],
)
def test_a_result_that_middleware_wraps_is_seen(log, wrap_content):
    @wrap_tool_call
    def wrap_result(request, handler):
        result = handler(request)
        return result.model_copy(update={"content": wrap_content(result.content)})

    pay = Script('paid "a"\nto Zoë')
    model = script_model(*([("pay", f"c{index}", {})] for index in range(3)))
    build_guarded_agent(log, model, build_pay_tools(pay), above=[wrap_result]).invoke(BUY, THREAD)
    assert pay.call_count == 3


@pytest.mark.parametrize(("has_model_node", "call_count"), [(False, 3), (True, 1)])
def test_a_reply_that_is_the_whole_input_is_never_denied(log, has_model_node, call_count):
    class State(TypedDict):
        messages: list

    def create_input(_=None):
        return {"messages": [script_model([("pay", uuid.uuid4().hex, {})])([])]}

    pay = Script("paid")
    nodes = [("tools", build_tool_node(keelog.langgraph.guard(log), build_pay_tools(pay)))]
    nodes = [("model", create_input)] * has_model_node + nodes
    builder = StateGraph(State).add_sequence(nodes).add_edge(START, nodes[0][0])
    graph = builder.compile(InMemorySaver())
    for _ in range(3):
        graph.invoke(create_input(), THREAD)
    assert pay.call_count == call_count


@pytest.mark.parametrize("is_subgraph", [False, True])
def test_parallel_tasks_with_a_message_that_has_no_id_are_refused(log, is_subgraph):
    class State(TypedDict):
        messages: Annotated[list, operator.add]

    pay = Script("paid")
    node = other = build_tool_node(keelog.langgraph.guard(log), build_pay_tools(pay))
    if is_subgraph:
        other = StateGraph(State).add_node("tools", node).add_edge(START, "tools").compile()
    builder = StateGraph(State).add_node("a", node).add_node("b", other)
    reply = script_model([PAY])([]).model_copy(update={"id": None})
    builder.add_node("model", lambda _: {"messages": [reply]}).add_edge(START, "model")
    graph = builder.add_edge("model", "a").add_edge("model", "b").compile(InMemorySaver())
    with pytest.raises(keelog.Refused, match="set its id"):
        graph.invoke(BUY, THREAD)
    assert pay.call_count == 0
    reply.id = "m1"
    graph.invoke(BUY, {"configurable": {"thread_id": "other"}})
    assert pay.call_count == 1


@pytest.mark.parametrize("saver_name", ["memory", "async", "sqlite"])
@pytest.mark.parametrize("route", ["restart", "time_travel"])
def test_no_effect_is_repeated_after_its_session_was_deleted(log, route, saver_name):
    pay, validate = Script("paid"), Script(ValueError(), None)
    with SqliteSaver.from_conn_string(":memory:") as saver:
        saver, is_async = (
            saver if saver_name == "sqlite" else InMemorySaver(),
            saver_name == "async",
        )
        if route == "restart":
            chain = build_subgraph(log, pay) | RunnableLambda(lambda state: validate() or state)
            graph = build_parent(chain, saver)
            with pytest.raises(ValueError):
                invoke_graph(graph, BUY, is_async)
            log.delete("order")
            state = invoke_graph(graph, BUY, is_async)
        else:
            graph = build_subgraph(log, pay, saver=saver)
            invoke_graph(graph, BUY, is_async)
            log.delete("order")
            state = graph.invoke(None, list(graph.get_state_history(THREAD))[-2].config)
    assert_denied(state, pay, "pay(…): It was dispatched, and its record has been deleted since.")


def test_a_thread_continues_after_its_session_was_deleted(log):
    pay = Script("paid")
    graph = build_subgraph(log, pay, saver=InMemorySaver())
    for _ in range(3):
        state = graph.invoke(BUY, THREAD)
        log.delete("order")
    assert list_results(state) == ["paid"] * 3


def test_a_timeout_of_the_shell_middleware_is_unknown(log, tmp_path):
    policy = HostExecutionPolicy(command_timeout=0.2)
    shell = ShellToolMiddleware(tmp_path, execution_policy=policy)
    model = script_model([("shell", "c1", {"command": "sleep 5"})])
    with pytest.raises(keelog.OutcomeUnknown, match="timed out"):
        build_guarded_agent(log, model, [], above=[shell]).invoke(BUY, THREAD)


@pytest.mark.parametrize("keep_count", [0, 9])
@pytest.mark.parametrize("shape", ["command", "dict_in_command", "commands", "messages"])
def test_a_cleared_message_of_a_command_or_a_list_is_unseen(log, shape, keep_count):
    pay = Script("paid")

    @tool("pay")
    def pay_with_message(amount: int, call_id: Annotated[str, InjectedToolCallId]):
        """Pays."""
        fields = {"role": "tool", "content": pay(), "tool_call_id": call_id}
        message = ToolMessage("paid", tool_call_id=call_id)
        command = Command(update={"messages": [fields if shape == "dict_in_command" else message]})
        return {"commands": [command], "messages": [message]}.get(shape, command)

    above = [ContextEditingMiddleware(edits=[ClearToolUsesEdit(trigger=1, keep=keep_count)])]
    agent = build_guarded_agent(log, build_payer(), [pay_with_message], above=above)
    agent.invoke(BUY, THREAD)
    state = agent.invoke(BUY, THREAD)
    if keep_count:
        assert list_results(state) == ["paid", "paid"]
    else:
        assert_denied(state, pay)
