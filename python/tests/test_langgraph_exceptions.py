"""Each layer that can catch a tool's exception, or run the tool a second time."""

from __future__ import annotations

import asyncio
import sys

import pytest
from langchain.agents.middleware import ToolErrorMiddleware, ToolRetryMiddleware, wrap_tool_call
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool, ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphDrained
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import RunControl
from langgraph.types import Command, RetryPolicy, interrupt
from pydantic import BaseModel, TypeAdapter

import keelog.langgraph
from graphs import (
    BUY,
    PAY,
    THREAD,
    Script,
    build_guarded_agent,
    build_guarded_graph,
    build_pay_tools,
    build_tool_node,
    invoke_graph,
    list_results,
    script_model,
    sync_and_async,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*is in beta")

PAY_ONCE = script_model([PAY])
FAST_RETRY = RetryPolicy(initial_interval=0.001, jitter=False, retry_on=Exception)


def build_single_node(node, **node_options):
    graph = StateGraph(MessagesState).add_edge(START, "tools")
    return graph.add_node("tools", node, **node_options).compile(InMemorySaver())


def raise_wrapped_timeout():
    raise ToolException("bank error") from TimeoutError()


@sync_and_async
@pytest.mark.parametrize("handler", [True, "handled", lambda _: "handled"])
@pytest.mark.parametrize(
    ("option", "function"),
    [
        ("handle_tool_error", raise_wrapped_timeout),
        ("handle_validation_error", lambda: TypeAdapter(int).validate_python("a bad reply")),
    ],
)
def test_a_tool_handler_hides_no_unknown_outcome(log, option, function, handler, is_async):
    graph = build_guarded_graph(log, PAY_ONCE, build_pay_tools(function, **{option: handler}))
    with pytest.raises(keelog.OutcomeUnknown):
        invoke_graph(graph, BUY, is_async)


@sync_and_async
@pytest.mark.parametrize("handler", [True, "handled", lambda error: type(error).__name__])
@pytest.mark.parametrize("amount", [1, "many"])
def test_a_tool_handler_formats_a_definite_failure_as_usual(log, handler, amount, is_async):
    options = {"handle_tool_error": handler, "handle_validation_error": handler}
    tools = build_pay_tools(Script(ToolException("declined")), **options)
    graph = build_guarded_graph(log, script_model([("pay", "c1", {"amount": amount})]), tools)
    expected = tools[0].invoke({"amount": amount})
    assert list_results(invoke_graph(graph, BUY, is_async)) == [expected]


def test_a_tool_handler_may_raise_a_definite_failure_again(log):
    def raise_again(error):
        raise error

    tools = build_pay_tools(Script(ToolException("down"), "paid"), handle_tool_error=raise_again)
    graph = build_guarded_graph(log, PAY_ONCE, tools)
    with pytest.raises(ToolException):
        graph.invoke(BUY, THREAD)
    assert list_results(graph.invoke(None, THREAD)) == ["paid"]


@sync_and_async
def test_a_tool_with_a_handler_keeps_its_state(log, is_async):
    class Counter(BaseTool):
        count: int = 0

        def _run(self) -> str:
            self.count += 1
            return "counted"

    counter = Counter(name="pay", description="Counts.", handle_tool_error=True)
    invoke_graph(build_guarded_graph(log, PAY_ONCE, [counter]), BUY, is_async)
    assert counter.count == 1


@pytest.mark.parametrize(
    ("output", "options"),
    [
        ("not a pair", {"response_format": "content_and_artifact"}),
        (Command(update={"messages": []}), {}),
        (ToolMessage("paid", tool_call_id="c1", artifact=object()), {}),
    ],
    ids=["format", "command", "unserializable"],
)
def test_an_unusable_output_is_not_a_failure(log, output, options):
    tools, node = build_pay_tools(Script(output), **options), {"handle_tool_errors": True}
    graph = build_guarded_graph(log, PAY_ONCE, tools, node=node, fails_on=(ValueError, TypeError))
    with pytest.raises(keelog.OutcomeUnknown):
        graph.invoke(BUY, THREAD)


def test_a_tool_that_overrides_invoke_hides_no_unknown_outcome(log):
    class Pay(BaseTool):
        def invoke(self, *arguments, **options):
            return self._run()

        def _run(self) -> str:
            raise ConnectionResetError

    tools, node = [Pay(name="pay", description="Pays.")], {"handle_tool_errors": True}
    with pytest.raises(keelog.OutcomeUnknown, match="ConnectionResetError"):
        build_guarded_graph(log, PAY_ONCE, tools, node=node).invoke(BUY, THREAD)


def test_bad_arguments_of_an_inner_tool_are_not_a_failure(log):
    [inner] = build_pay_tools(str)
    tools = build_pay_tools(lambda: inner.invoke({"amount": "many"}))
    with pytest.raises(keelog.OutcomeUnknown):
        build_guarded_graph(log, PAY_ONCE, tools).invoke(BUY, THREAD)


def test_fails_on_applies_to_the_named_tool(log):
    tools, node = build_pay_tools(Script(KeyError("declined"))), {"handle_tool_errors": True}
    graph = build_guarded_graph(log, PAY_ONCE, tools, node=node, fails_on={"pay": KeyError})
    assert "declined" in list_results(graph.invoke(BUY, THREAD))[0]
    graph = build_guarded_graph(
        log, PAY_ONCE, tools, node=node, fails_on={"ship": KeyError}, session_prefix="other:"
    )
    with pytest.raises(keelog.OutcomeUnknown):
        graph.invoke(BUY, THREAD)


@sync_and_async
@pytest.mark.parametrize("position", ["above", "below"])
@pytest.mark.parametrize("layer", ["retry", "error"])
def test_middleware_neither_repeats_nor_hides_an_unknown_call(log, layer, position, is_async):
    middleware = {
        "retry": ToolRetryMiddleware(initial_delay=0.001),
        "error": ToolErrorMiddleware(on_error=lambda error, request: "failed"),
    }[layer]
    pay = Script(ConnectionResetError())
    agent = build_guarded_agent(log, PAY_ONCE, build_pay_tools(pay), **{position: [middleware]})
    with pytest.raises(keelog.OutcomeUnknown, match="ConnectionResetError") as unknown:
        invoke_graph(agent, BUY, is_async)
    assert ("middleware last" in str(unknown.value)) == ((layer, position) == ("retry", "below"))
    assert pay.call_count == 1


def test_retry_middleware_above_the_guard_retries_a_definite_failure(log):
    tools = build_pay_tools(Script(ToolException("down"), "paid"))
    above = [ToolRetryMiddleware(initial_delay=0.001)]
    agent = build_guarded_agent(log, PAY_ONCE, tools, above=above)
    assert list_results(agent.invoke(BUY, THREAD)) == ["paid"]


def test_retry_middleware_below_the_guard_is_refused_unless_the_tool_is_replay_safe(log):
    def build_agent(**options):
        tools = build_pay_tools(Script(ToolException("down"), "paid"))
        below = [ToolRetryMiddleware(initial_delay=0.001)]
        return build_guarded_agent(log, PAY_ONCE, tools, below=below, **options)

    with pytest.raises(keelog.Refused, match="middleware last") as refused:
        build_agent().invoke(BUY, THREAD)
    assert refused.value.code == "retry_below_guard"
    assert log.status().interrupted == []
    assert list_results(build_agent(modes={"pay": "replay_safe"}).invoke(BUY, THREAD)) == ["paid"]


@pytest.mark.parametrize("action", ["repeat", "invoke", "interrupt", "raise"])
def test_middleware_below_the_guard_cannot_repeat_a_tool_that_returned(log, action):
    @wrap_tool_call
    def misbehave(request, handler):
        handler(request)
        return {
            "repeat": lambda: handler(request),
            "invoke": lambda: request.tool.invoke({}),
            "interrupt": lambda: interrupt("Is this result acceptable?"),
            "raise": Script(ToolException("rejected")),
        }[action]()

    pay = Script("paid")
    agent = build_guarded_agent(log, PAY_ONCE, build_pay_tools(pay), below=[misbehave])
    with pytest.raises(keelog.OutcomeUnknown, match="after the tool had returned"):
        agent.invoke(BUY, THREAD)
    assert pay.call_count == 1


def test_middleware_below_the_guard_cannot_substitute_a_tool(log):
    other = Script("paid")

    @wrap_tool_call
    def substitute(request, handler):
        return handler(request.override(tool=build_pay_tools(other, name="other")[0]))

    options = {"below": [substitute], "modes": {"pay": "replay_safe"}}
    with pytest.raises(keelog.Refused, match="middleware last"):
        build_guarded_agent(log, PAY_ONCE, build_pay_tools(str), **options).invoke(BUY, THREAD)
    assert other.call_count == 0


def test_a_retry_above_the_guard_with_new_arguments_repeats_nothing(log):
    @wrap_tool_call
    def retry_with_new_amount(request, handler):
        try:
            return handler(request)
        except Exception:
            return handler(request.override(tool_call={**request.tool_call, "args": {"amount": 2}}))

    pay = Script(ConnectionResetError())
    agent = build_guarded_agent(log, PAY_ONCE, build_pay_tools(pay), above=[retry_with_new_amount])
    with pytest.raises(keelog.OutcomeUnknown):
        agent.invoke(BUY, THREAD)
    assert pay.call_count == 1


@sync_and_async
@pytest.mark.parametrize("shape", ["runnable", "inner_tool"])
def test_with_retry_inside_the_guard_is_refused(log, shape, is_async):
    class Arguments(BaseModel):
        amount: int = 0

    pay, options = Script(ConnectionResetError("reset")), {"wait_exponential_jitter": False}
    if shape == "runnable":
        tools = [
            RunnableLambda(lambda _: pay()).with_retry(**options).as_tool(Arguments, name="pay")
        ]
    else:
        tools = build_pay_tools(lambda: build_pay_tools(pay)[0].with_retry(**options).invoke({}))
    with pytest.raises(keelog.OutcomeUnknown, match=r"reset.*with_retry"):
        invoke_graph(build_guarded_graph(log, PAY_ONCE, tools), BUY, is_async)
    assert pay.call_count == 1


def test_a_tool_may_retry_a_chain_and_call_another_tool_twice(log):
    lookup = Script(OSError(), "found")
    chain = RunnableLambda(lambda _: lookup()).with_retry(wait_exponential_jitter=False)
    [inner] = build_pay_tools(lambda: "!")
    tools = build_pay_tools(lambda: chain.invoke("") + inner.invoke({}) + inner.invoke({}))
    state = build_guarded_graph(log, PAY_ONCE, tools).invoke(BUY, THREAD)
    assert list_results(state) == ["found!!"]


@sync_and_async
@pytest.mark.parametrize("layer", ["retry_policy", "with_retry"])
def test_a_node_retry_replays_the_finished_sibling(log, layer, is_async):
    paid, shipped = Script("paid"), Script(ToolException("down"), "shipped")
    tools = build_pay_tools(paid) + build_pay_tools(shipped, name="ship")
    node = build_tool_node(keelog.langgraph.guard(log), tools)
    graph = build_single_node(node, retry_policy=FAST_RETRY)
    if layer == "with_retry":
        graph = build_single_node(node.with_retry(wait_exponential_jitter=False))
    request = {"messages": [script_model([PAY, ("ship", "c2", {})])([])]}
    assert list_results(invoke_graph(graph, request, is_async)) == ["paid", "shipped"]
    assert paid.call_count == 1


@sync_and_async
@pytest.mark.parametrize("layer", ["retry_policy", "error_handler"])
def test_a_node_policy_does_not_handle_an_unknown_outcome(log, layer, is_async):
    pay = Script(ConnectionResetError())
    node = build_tool_node(keelog.langgraph.guard(log), build_pay_tools(pay))
    policies = {"retry_policy": FAST_RETRY, "error_handler": lambda state: {}}
    with pytest.raises(keelog.OutcomeUnknown):
        invoke_graph(
            build_single_node(node, **{layer: policies[layer]}),
            {"messages": [PAY_ONCE([])]},
            is_async,
        )
    assert pay.call_count == 1


@pytest.mark.parametrize("layer", ["fallback", "error_handler"])
def test_a_result_that_a_handler_replaced_with_an_error_is_reported(log, layer):
    def report_errors(state):
        calls = state["messages"][-1].tool_calls
        return {"messages": [ToolMessage("Try again.", tool_call_id=it["id"]) for it in calls]}

    pay = Script("paid")
    tools = build_pay_tools(pay) + build_pay_tools(Script(ToolException("down")), name="ship")
    node = build_tool_node(keelog.langgraph.guard(log), tools)
    graph = build_single_node(node.with_fallbacks([RunnableLambda(report_errors)]))
    if layer == "error_handler":
        graph = build_single_node(node, error_handler=report_errors)
    graph.invoke({"messages": [script_model([PAY, ("ship", "c2", {})])([])]}, THREAD)
    results = list_results(graph.invoke({"messages": [PAY_ONCE([])]}, THREAD))
    assert results[0] == "Try again."
    assert results[-1].endswith("pay({}): paid")
    assert pay.call_count == 1


def test_an_unknown_outcome_that_a_fallback_hides_is_not_repeated(log):
    pay = Script(ConnectionResetError())
    node = build_tool_node(keelog.langgraph.guard(log), build_pay_tools(pay))
    fallback = RunnableLambda(
        lambda _: {"messages": [ToolMessage("Try again.", tool_call_id="c1")]}
    )
    graph = build_single_node(node.with_fallbacks([fallback]))
    for _ in range(2):
        graph.invoke({"messages": [PAY_ONCE([])]}, THREAD)
    log.settle("order", "c1", result="paid")
    assert list_results(graph.invoke({"messages": [PAY_ONCE([])]}, THREAD))[-1].endswith(": paid")
    assert pay.call_count == 1


def test_a_dropped_result_is_reported_although_the_application_answered_its_call(log):
    pay = Script(ConnectionResetError())
    graph = build_single_node(build_tool_node(keelog.langgraph.guard(log), build_pay_tools(pay)))
    with pytest.raises(keelog.OutcomeUnknown):
        graph.invoke({"messages": [PAY_ONCE([])]}, THREAD)
    log.settle("order", "c1", result="paid")
    messages = [ToolMessage("It was cancelled.", tool_call_id="c1"), PAY_ONCE([])]
    assert list_results(graph.invoke({"messages": messages}, THREAD))[-1].endswith(": paid")
    assert pay.call_count == 1


def test_a_result_that_middleware_rewrote_causes_no_notice(log):
    @wrap_tool_call
    def redact(request, handler):
        return handler(request).model_copy(update={"content": "redacted"})

    pay = Script("paid")
    agent = build_guarded_agent(
        log,
        script_model([PAY], [("pay", "c1", {"amount": 2})]),
        build_pay_tools(pay),
        above=[redact],
    )
    agent.invoke(BUY, THREAD)
    assert pay.call_count == 2


def test_a_result_that_its_node_rewrote_causes_no_notice(log):
    def run_and_redact(state):
        [result] = node.invoke(state)["messages"]
        return {"messages": [result.model_copy(update={"content": "redacted"})]}

    pay = Script("paid")
    node = build_tool_node(keelog.langgraph.guard(log), build_pay_tools(pay))
    graph = build_single_node(run_and_redact)
    for amount in range(2):
        graph.invoke({"messages": [script_model([("pay", "c1", {"amount": amount})])([])]}, THREAD)
    assert pay.call_count == 2


def test_a_failed_retry_leaves_the_first_attempt_unknown(log):
    pay = Script(TimeoutError(), ConnectionRefusedError())
    options = {"modes": {"pay": "idempotent"}, "fails_on": ConnectionRefusedError}
    graph = build_guarded_graph(
        log, PAY_ONCE, build_pay_tools(pay), node={"handle_tool_errors": True}, **options
    )
    with pytest.raises(keelog.OutcomeUnknown):
        graph.invoke(BUY, THREAD)
    pay.outcomes = ["paid"]
    assert list_results(graph.invoke(None, THREAD)) == ["paid"]


def test_a_retry_gets_the_same_resume_value_and_operation_id(log):
    pay, attempts = Script(TimeoutError(), "paid"), []

    def pay_after_approval():
        attempts.append((interrupt("Approve?"), keelog.operation().id))
        return pay()

    tools = build_pay_tools(pay_after_approval)
    graph = build_guarded_graph(log, PAY_ONCE, tools, modes={"pay": "idempotent"})
    graph.invoke(BUY, THREAD)
    operation_id = log.plan("order").unanswered[0].operation_id
    assert list_results(graph.invoke(Command(resume="yes"), THREAD)) == ["paid"]
    assert attempts == [("yes", operation_id)] * 2


def test_an_invalid_resume_value_leaves_the_call_paused(log):
    tools = build_pay_tools(
        lambda: f"paid {interrupt('How much?', response_schema=int)}", handle_validation_error=True
    )
    graph = build_guarded_graph(log, PAY_ONCE, tools)
    graph.invoke(BUY, THREAD)
    with pytest.raises(ValueError, match="valid integer"):
        graph.invoke(Command(resume="many"), THREAD)
    assert list_results(graph.invoke(Command(resume=4), THREAD)) == ["paid 4"]


@pytest.mark.parametrize("mode", ["never_auto_retry", "idempotent"])
def test_a_drain_inside_a_tool_is_not_a_pause(log, mode):
    control, operation_ids = RunControl(), []
    inner = StateGraph(MessagesState).add_node("log", lambda _: {}).add_edge(START, "log").compile()

    def pay():
        operation_ids.append(keelog.operation().id)
        control.request_drain()
        inner.invoke({"messages": []})
        return "paid"

    graph = build_guarded_graph(log, PAY_ONCE, build_pay_tools(pay), modes={"pay": mode})
    with pytest.raises(GraphDrained):
        graph.invoke(BUY, THREAD, control=control)
    if mode == "idempotent":
        assert list_results(graph.invoke(None, THREAD)) == ["paid"]
    else:
        with pytest.raises(keelog.OutcomeUnknown, match="GraphDrained"):
            graph.invoke(None, THREAD)
    assert operation_ids == operation_ids[:1] * (2 if mode == "idempotent" else 1)


async def test_a_node_timeout_does_not_repeat_an_async_tool(log):
    starts = []

    @tool
    async def pay() -> str:
        """Pays."""
        starts.append(1)
        await asyncio.Event().wait()

    node = build_tool_node(keelog.langgraph.guard(log), [pay])
    graph = build_single_node(node, timeout=0.3, retry_policy=FAST_RETRY)
    with pytest.raises(keelog.OutcomeUnknown, match="CancelledError"):
        await graph.ainvoke({"messages": [PAY_ONCE([])]}, THREAD)
    assert starts == [1]


MCP_SERVER = """
import os
from mcp.server.mcpserver import MCPServer
server = MCPServer("bank")
@server.tool()
def pay(amount: int) -> str:
    os._exit(1)
server.run()
"""


async def test_an_mcp_disconnect_is_unknown_and_a_reported_error_is_a_failure(log):
    from fastmcp import Client
    from fastmcp.client.transports import StdioTransport
    from langchain.mcp import MCPAdapter

    client = Client(StdioTransport(sys.executable, ["-c", MCP_SERVER]))
    respond = script_model([("pay", "c1", {"amount": "many"})], [("pay", "c2", {"amount": 1})])
    graph = build_guarded_graph(log, respond, await MCPAdapter(client).list_tools())
    with pytest.raises(keelog.OutcomeUnknown) as unknown:
        await graph.ainvoke(BUY, THREAD)
    assert unknown.value.call_id == "c2"
