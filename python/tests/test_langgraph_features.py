"""The guard's options, and the features of LangGraph and LangChain that lead to a tool."""

from __future__ import annotations

import operator
import re
import subprocess
import sys
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_tool_call
from langchain_core.messages import AIMessage, RemoveMessage, SystemMessage, ToolMessage
from langchain_core.tools import ToolException, tool
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, create_react_agent, tools_condition
from langgraph.types import CachePolicy, Command, Send, interrupt

import keelog.langgraph
from graphs import (
    BUY,
    PAY,
    THREAD,
    Script,
    build_graph,
    build_guarded_agent,
    build_guarded_graph,
    build_model,
    build_pay_tools,
    build_tool_node,
    invoke_graph,
    list_results,
    script_model,
    sync_and_async,
)

PAY_ONCE = script_model([PAY])


def build_prepared_graph(guard, respond, tool_node, is_async=False, saver=None):
    """A graph whose model node calls `prepare_messages`."""

    def call_model(state):
        return {"messages": [respond(guard.prepare_messages(state["messages"]))]}

    async def call_model_async(state):
        return {"messages": [respond(await guard.prepare_messages.aio(state["messages"]))]}

    graph = StateGraph(MessagesState).add_node("tools", tool_node)
    graph.add_node("model", call_model_async if is_async else call_model)
    graph.add_edge(START, "model").add_edge("tools", "model")
    return graph.add_conditional_edges("model", tools_condition).compile(saver or InMemorySaver())


def find_tool_step(graph):
    return next(it for it in graph.get_state_history(THREAD) if "tools" in it.next).config


@sync_and_async
def test_prepare_messages_reports_dropped_calls(log, is_async):
    guard, prompts = keelog.langgraph.guard(log), []
    node = build_tool_node(guard, build_pay_tools(Script(ConnectionResetError())))
    graph = build_prepared_graph(
        guard, lambda it: prompts.append(it) or PAY_ONCE(it), node, is_async
    )
    for _ in range(2):
        with pytest.raises(keelog.OutcomeUnknown):
            invoke_graph(graph, BUY, is_async)
    assert len(prompts) == 1
    log.settle("order", "c1", result="paid")
    assert list_results(invoke_graph(graph, BUY, is_async)) == []
    assert [(it.type, it.content) for it in prompts[-1][1:3]] == [("ai", ""), ("tool", "paid")]


def test_a_call_on_an_abandoned_branch_is_reported_and_not_repeated(log):
    pay, prompts = Script("paid"), []
    respond = lambda it: prompts.append(it) or PAY_ONCE(it)  # noqa: E731
    guard = keelog.langgraph.guard(log)
    graph = build_prepared_graph(guard, respond, build_tool_node(guard, build_pay_tools(pay)))
    graph.invoke({"messages": [SystemMessage("Be brief."), ("user", "Pay")]}, THREAD)
    before_model = [it for it in graph.get_state_history(THREAD) if it.next == ("model",)][-1]
    [notice] = list_results(graph.invoke(None, before_model.config))
    assert "never ran" in notice
    assert prompts[2][0].content.startswith("Be brief.")
    assert prompts[2][0].content.endswith("pay({}): paid")
    assert pay.call_count == 1


def test_trimmed_messages_cause_no_notice_and_bounded_checkpoint_reads(log):
    class CountingSaver(InMemorySaver):
        read_count = 0

        def get_tuple(self, config):
            self.read_count += 1
            return super().get_tuple(config)

    def respond(messages):
        assert messages[0].type == "human"
        pay_next = script_model([("pay", "c1", {"amount": len(read_counts)})])
        return pay_next([]) if messages[-1].content == "pay" else AIMessage("done")

    guard, saver, read_counts = keelog.langgraph.guard(log), CountingSaver(), []
    node = build_tool_node(guard, build_pay_tools(Script("paid")))
    graph, messages = build_prepared_graph(guard, respond, node, saver=saver), []
    for text in ["pay", *["chat"] * 10, "pay"]:
        saver.read_count, removals = 0, [RemoveMessage(it.id) for it in messages]
        messages = graph.invoke({"messages": [*removals, ("user", text)]}, THREAD)["messages"]
        read_counts.append(saver.read_count)
    assert list_results({"messages": messages}) == ["paid"]
    assert read_counts[10] == read_counts[2]


@pytest.mark.parametrize("shape", ["node", "subgraph", "async_wrapper_only"])
def test_an_unguarded_tool_node_is_refused_unless_its_tools_are_declared(log, shape):
    ship = Script("shipped")

    def invoke(**options):
        guard = keelog.langgraph.guard(log, session_prefix=str(options), **options)
        tools = build_pay_tools(ship, name="ship")
        other = {
            "node": ToolNode(tools).with_config(run_name="other"),
            "subgraph": build_graph(script_model(), tools, None),
            "async_wrapper_only": ToolNode(tools, awrap_tool_call=guard.aio),
        }[shape]
        graph = StateGraph(MessagesState).add_edge(START, "tools").add_node("other", other)
        graph.add_node("tools", build_tool_node(guard, build_pay_tools(Script("paid"))))
        return graph.compile(InMemorySaver()).invoke({"messages": [PAY_ONCE([])]}, THREAD)

    with pytest.raises(keelog.Refused, match=r"'ship' without the guard.*exempt"):
        invoke()
    assert list_results(invoke(exempt=["ship"])) == ["paid"]
    assert list_results(invoke(modes={"ship": "replay_safe"})) == ["paid"]


@pytest.mark.parametrize(
    ("status", "options", "is_refused"),
    [("success", {}, True), ("error", {}, False), ("success", {"exempt": ["pay"]}, False)],
)
def test_a_result_with_no_dispatch_is_refused(log, status, options, is_refused):
    def run_tools(state):
        return {"messages": [ToolMessage("paid", tool_call_id="c1", status=status)]}

    graph = build_prepared_graph(keelog.langgraph.guard(log, **options), PAY_ONCE, run_tools)
    if is_refused:
        with pytest.raises(keelog.Refused, match="'pay' got a result without the guard"):
            graph.invoke(BUY, THREAD)
    else:
        assert list_results(graph.invoke(BUY, THREAD)) == ["paid"]


def test_results_in_the_input_need_no_dispatch(log):
    guard = keelog.langgraph.guard(log)
    node = build_tool_node(guard, build_pay_tools(Script("paid")))
    graph = build_prepared_graph(guard, script_model([PAY], [("pay", "c2", {})]), node)
    history = [PAY_ONCE([]), ToolMessage("imported", tool_call_id="c1")]
    assert list_results(graph.invoke({"messages": history}, THREAD)) == ["imported", "paid"]


@sync_and_async
def test_an_exempt_tool_runs_with_no_record(log, is_async):
    graph = build_guarded_graph(log, PAY_ONCE, build_pay_tools(Script("paid")), exempt=["pay"])
    assert list_results(invoke_graph(graph, BUY, is_async)) == ["paid"]
    assert log.sessions() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modes": {"pay": "reconcile"}}, "observer"),
        ({"modes": {"pay": "idempotent"}, "exempt": ["pay"]}, "exempt"),
        ({"on_unknown": "ignore"}, "on_unknown"),
    ],
)
def test_contradictory_options_are_refused(log, options, message):
    with pytest.raises(ValueError, match=message):
        keelog.langgraph.guard(log, **options)


@sync_and_async
@pytest.mark.parametrize("graph_input", [None, BUY], ids=["resume", "new_input"])
def test_an_observer_resolves_an_unknown_call(log, graph_input, is_async):
    class Crash(BaseException):
        pass

    pay, prompts = Script(Crash()), []
    observe = Script(keelog.Observed("happened", "found"))
    options = {"modes": {"pay": "reconcile"}, "observers": {"pay": lambda operation: observe()}}
    respond = lambda it: prompts.append(it) or PAY_ONCE(it)  # noqa: E731
    agent = build_guarded_agent(log, respond, build_pay_tools(pay), **options)
    with pytest.raises(Crash):
        invoke_graph(agent, BUY, is_async)
    invoke_graph(agent, graph_input, is_async)
    assert list_results({"messages": prompts[-1]}) == ["found"]
    assert pay.call_count == 1


@sync_and_async
def test_a_keyed_tool_is_one_call_and_has_one_effect(log, is_async):
    effect = Script(ConnectionResetError())

    @tool
    @log.tool(key=lambda amount: f"pay:{amount}")
    def pay(amount: int) -> str:
        """Pays."""
        return effect()

    respond = script_model(*([("pay", call_id, {"amount": 1})] for call_id in ("c1", "c2")))
    graph = build_guarded_graph(log, respond, [pay], node={"handle_tool_errors": True})
    with pytest.raises(keelog.OutcomeUnknown) as unknown:
        invoke_graph(graph, BUY, is_async)
    log.settle(unknown.value.session, unknown.value.call_id, result="paid")
    assert list_results(invoke_graph(graph, None, is_async)) == ["paid", "paid"]
    assert effect.call_count == 1
    assert log.status().interrupted == []


def test_a_keyed_tool_of_another_log_is_refused(log, tmp_path):
    with keelog.Log(tmp_path / "other") as other:

        @tool
        @other.tool(key=lambda: "pay")
        def pay() -> str:
            """Pays."""
            return "paid"

        graph = build_guarded_graph(log, PAY_ONCE, [pay], node={"handle_tool_errors": True})
        with pytest.raises(keelog.Refused, match="log"):
            graph.invoke(BUY, THREAD)


@pytest.mark.parametrize("position", ["above", "below"])
@pytest.mark.parametrize("interrupt_mode", ["batch", "per_call"])
@pytest.mark.parametrize("decision", ["approve", "reject", "edit"])
def test_a_human_decision_runs_the_tool_at_most_once(log, decision, interrupt_mode, position):
    amounts = []

    @tool
    def pay(amount: int = 1) -> str:
        """Pays."""
        amounts.append(amount)
        return "paid"

    options = {"interrupt_mode": interrupt_mode} if interrupt_mode == "per_call" else {}
    review = HumanInTheLoopMiddleware({"pay": True}, **options)
    agent = build_guarded_agent(log, PAY_ONCE, [pay], **{position: [review]})
    assert "__interrupt__" in agent.invoke(BUY, THREAD)
    answer = {"type": decision}
    if decision == "edit":
        answer["edited_action"] = {"name": "pay", "args": {"amount": 2}}
    agent.invoke(Command(resume=answer if options else {"decisions": [answer]}), THREAD)
    assert amounts == {"approve": [1], "reject": [], "edit": [2]}[decision]
    assert log.status().interrupted == []


def test_a_tool_that_middleware_supplies_is_guarded(log):
    @wrap_tool_call
    def supply_tool(request, handler):
        return handler(request.override(tool=build_pay_tools(pay, handle_tool_error=True)[0]))

    def pay():
        raise ToolException("bank error") from TimeoutError()

    for position in ("above", "below"):
        options = {position: [supply_tool], "session_prefix": position}
        with pytest.raises(keelog.OutcomeUnknown):
            build_guarded_agent(log, PAY_ONCE, [], **options).invoke(BUY, THREAD)


def test_a_return_direct_result_is_replayed_and_seen(log):
    pay = Script("paid", "paid again")
    agent = build_guarded_agent(
        log, script_model([PAY], [PAY]), build_pay_tools(pay, return_direct=True)
    )
    agent.invoke(BUY, THREAD)
    assert agent.invoke(None, find_tool_step(agent))["messages"][-1].content == "paid"
    assert agent.invoke(BUY, THREAD)["messages"][-1].content == "paid again"


@pytest.mark.parametrize("stream_mode", ["messages", "updates", "events"])
async def test_a_streamed_graph_is_guarded(log, stream_mode):
    pay = Script(ConnectionResetError())
    agent = build_guarded_agent(log, PAY_ONCE, build_pay_tools(pay))
    for graph_input in (BUY, None):
        stream = agent.astream(graph_input, THREAD, stream_mode=stream_mode, subgraphs=True)
        if stream_mode == "events":
            stream = agent.astream_events(graph_input, THREAD)
        with pytest.raises(keelog.OutcomeUnknown):
            [chunk async for chunk in stream]
    assert pay.call_count == 1


@pytest.mark.filterwarnings("ignore:create_react_agent")
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_the_prebuilt_react_agent_is_guarded(log, version):
    pay = Script("paid", ConnectionResetError())
    node = build_tool_node(keelog.langgraph.guard(log), build_pay_tools(pay))
    model = build_model(script_model([PAY, PAY]))
    agent = create_react_agent(model, node, checkpointer=InMemorySaver(), version=version)
    for graph_input in (BUY, None):
        with pytest.raises(keelog.OutcomeUnknown):
            agent.invoke(graph_input, {**THREAD, "max_concurrency": 1})
    assert pay.call_count == 2


def test_calls_in_a_send_need_no_message(log):
    pay, guard = Script("paid"), keelog.langgraph.guard(log)
    tools = build_pay_tools(pay) + build_pay_tools(lambda: interrupt("Ship?"), name="ship")
    calls = [{"name": it, "args": {}, "id": "c1", "type": "tool_call"} for it in ("pay", "ship")]
    graph = StateGraph(MessagesState).add_node("tools", build_tool_node(guard, tools))
    graph = graph.add_conditional_edges(START, lambda _: [Send("tools", calls)])
    graph = graph.compile(InMemorySaver())
    graph.invoke(BUY, THREAD)
    assert list_results(graph.invoke(Command(resume="yes"), THREAD)) == ["paid", "yes"]
    assert pay.call_count == 1


def test_a_cached_tool_node_is_refused_for_a_result_with_no_dispatch(log):
    pay, guard = Script("paid"), keelog.langgraph.guard(log)
    node = build_tool_node(guard, build_pay_tools(pay))
    graph = build_prepared_graph(guard, PAY_ONCE, node).builder
    graph.nodes["tools"].cache_policy = CachePolicy(key_func=lambda _: "constant")
    graph = graph.compile(InMemorySaver(), cache=InMemoryCache())
    assert list_results(graph.invoke(BUY, THREAD)) == ["paid"]
    with pytest.raises(keelog.Refused, match="got a result without the guard"):
        graph.invoke(BUY, {"configurable": {"thread_id": "other"}})
    assert pay.call_count == 1


@pytest.mark.parametrize("action", ["replay", "update_state"])
def test_time_travel_to_before_a_subgraph_repeats_nothing(log, action):
    pay, guard = Script("paid"), keelog.langgraph.guard(log)
    inner = build_graph(PAY_ONCE, build_pay_tools(pay), None, wrap_tool_call=guard)
    graph = StateGraph(MessagesState).add_node("tools", inner).add_edge(START, "tools")
    graph = graph.compile(InMemorySaver())
    graph.invoke(BUY, THREAD)
    config = find_tool_step(graph)
    if action == "update_state":
        config = graph.update_state(config, {"messages": [("user", "Hurry")]})
    assert list_results(graph.invoke(None, config))[0].endswith("paid")
    assert pay.call_count == 1


def test_the_functional_api_is_refused(log):
    node = build_tool_node(keelog.langgraph.guard(log), build_pay_tools(Script(AssertionError())))

    @entrypoint(checkpointer=InMemorySaver())
    def workflow(text):
        return node.invoke({"messages": [PAY_ONCE([])]})

    with pytest.raises(keelog.Refused, match="no checkpoint holds the call"):
        workflow.invoke("pay", THREAD)


@sync_and_async
def test_no_tool_runs_after_a_failed_checkpoint_write(log, is_async):
    class FailingSaver(InMemorySaver):
        def put(self, config, checkpoint, metadata, versions):
            if metadata["step"] == 1:
                raise OSError("disk full")
            return super().put(config, checkpoint, metadata, versions)

    pay, guard = Script("paid"), keelog.langgraph.guard(log)
    wrappers = {"wrap_tool_call": guard, "awrap_tool_call": guard.aio}
    graph = build_graph(PAY_ONCE, build_pay_tools(pay), FailingSaver(), **wrappers)
    with pytest.raises((keelog.Refused, OSError), match="disk full"):
        invoke_graph(graph, BUY, is_async)
    assert pay.call_count == 0


def test_an_unsupported_langgraph_fails_at_import():
    program = (
        "from langgraph.pregel._loop import PregelLoop\n"
        "del PregelLoop._put_checkpoint\n"
        "import keelog.langgraph"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: keelog.langgraph does not support langgraph" in result.stderr
    assert "_put_checkpoint_fut" in result.stderr


def test_the_manual_runs(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "langgraph.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    subprocess.run([sys.executable, "-c", "\n".join(blocks)], cwd=tmp_path, check=True)


@pytest.mark.parametrize("route", ["edge", "send", "copied_calls"])
def test_a_second_route_to_an_answered_call_replays_its_result(log, route):
    class State(MessagesState):
        calls: list

    call = {"name": "pay", "args": {}, "id": "c1", "type": "tool_call"}
    pay, guard = Script("paid", "paid again"), keelog.langgraph.guard(log)

    def call_model(state):
        calls = [call] if route == "copied_calls" else []
        return {"messages": [AIMessage("", tool_calls=[call])], "calls": calls}

    def select_route(state):
        if len(state["messages"]) > 3:
            return []
        return [Send("tools", [call])] if route == "send" else "tools"

    graph = StateGraph(State).add_node("model", call_model).add_edge(START, "model")
    graph.add_node("tools", build_tool_node(guard, build_pay_tools(pay)))
    graph.add_conditional_edges("model", select_route).add_conditional_edges("tools", select_route)
    assert list_results(graph.compile(InMemorySaver()).invoke(BUY, THREAD)) == ["paid", "paid"]
    assert pay.call_count == 1


@pytest.mark.parametrize("has_id", [True, False])
def test_a_call_that_is_sent_again_runs_once_after_trimming_or_with_no_message_id(log, has_id):
    call = {"name": "pay", "args": {}, "id": "c1", "type": "tool_call"}
    pay, guard = Script("paid", "paid again"), keelog.langgraph.guard(log)
    routes = iter([[Send("tools", [call])]] * 2 + [[]])

    def trim_messages(state):
        first = state["messages"][0]
        return {"messages": [RemoveMessage(first.id)] if has_id and first.type == "human" else []}

    fields = {"messages": Annotated[list, operator.add]}
    graph = StateGraph(MessagesState if has_id else TypedDict("State", fields))
    graph.add_node("model", lambda _: {"messages": [AIMessage("", tool_calls=[call], id=None)]})
    graph.add_node("tools", build_tool_node(guard, build_pay_tools(pay)))
    graph.add_node("trim", trim_messages).add_edge(START, "model").add_edge("tools", "trim")
    for node in ("model", "trim"):
        graph.add_conditional_edges(node, lambda _: next(routes))
    graph = graph.compile(InMemorySaver())
    if has_id:
        assert list_results(graph.invoke(BUY, THREAD)) == ["paid", "paid"]
    else:
        with pytest.raises(keelog.Refused, match="already have the call's result"):
            graph.invoke({"messages": []}, THREAD)
    assert pay.call_count == 1


@sync_and_async
@pytest.mark.parametrize("options", [{}, {"exempt": ["pay"]}, {"modes": {"pay": "replay_safe"}}])
def test_a_wrapper_that_skips_the_guard_is_refused_before_its_tool(log, options, is_async):
    guard, pay = keelog.langgraph.guard(log, **options), Script("paid")
    wrappers = {"wrap_tool_call": guard, "awrap_tool_call": guard.aio}
    wrappers["awrap_tool_call" if is_async else "wrap_tool_call"] = lambda it, execute: execute(it)
    node = ToolNode(build_pay_tools(pay), handle_tool_errors=True, **wrappers)
    graph = build_prepared_graph(guard, PAY_ONCE, node, is_async)
    if options:
        assert list_results(invoke_graph(graph, BUY, is_async)) == ["paid"]
    else:
        with pytest.raises(keelog.Refused, match="'pay' would run without the guard"):
            invoke_graph(graph, BUY, is_async)
        assert pay.call_count == 0
