"""The guard in a process that lives: identity, interrupts, exceptions and refusals."""

from __future__ import annotations

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from pydantic import TypeAdapter

import keelog.langgraph
from graphs import (
    BUY,
    PAY,
    THREAD,
    build_graph,
    build_guarded_graph,
    build_pay_tools,
    build_raising_tools,
    list_results,
    script_model,
)


@pytest.mark.parametrize("turns", [[[PAY], [PAY]], [[PAY, PAY]]], ids=["later", "same_message"])
def test_a_new_call_that_reuses_an_id_runs(log, turns):
    numbers = iter("12")
    state = build_guarded_graph(
        log, script_model(*turns), build_pay_tools(lambda: next(numbers))
    ).invoke(BUY, THREAD)
    assert sorted(list_results(state)) == ["1", "2"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: "text",
        lambda: {"a": [1]},
        lambda: [{"type": "image", "image": {"source": {"bytes": b"\x89PNG"}}}],
        lambda: ToolMessage("declined", tool_call_id="c1", name="pay", status="error"),
        lambda: ToolMessage("x", tool_call_id="c1", artifact={"bytes": b"\0"}),
        lambda: Command(update={"messages": [ToolMessage("x", tool_call_id="c1")]}),
    ],
    ids=["text", "dict", "bytes", "error", "artifact", "command"],
)
def test_going_back_to_a_finished_call_gives_its_recorded_result(log, make):
    runs = []
    graph = build_guarded_graph(
        log, script_model([PAY]), build_pay_tools(lambda: runs.append(1) or make())
    )
    first = graph.invoke(BUY, THREAD)["messages"][2]
    before = next(it for it in graph.get_state_history(THREAD) if it.next == ("tools",))
    log.session("order").close()  # So that the result comes from the disk.
    again = graph.invoke(None, before.config)["messages"][2]
    assert runs == [1]
    assert again.model_dump(exclude={"id"}) == first.model_dump(exclude={"id"})


def test_interrupt_works_and_keeps_the_idempotency_key(log):
    keys = []

    def pay():
        keys.append(keelog.operation().id)
        return interrupt("first?") + interrupt("second?")

    graph = build_guarded_graph(log, script_model([PAY]), build_pay_tools(pay))
    assert graph.invoke(BUY, THREAD)["__interrupt__"][0].value == "first?"
    [paused] = log.plan("order").unanswered
    assert (paused.status, paused.operation_id) == ("paused", keys[0])
    assert graph.invoke(Command(resume="a"), THREAD)["__interrupt__"][0].value == "second?"
    assert list_results(graph.invoke(Command(resume="b"), THREAD)) == ["ab"]
    assert keys == keys[:1] * 3
    assert log.status().interrupted == []


def test_each_parallel_tool_gets_its_own_answer_and_runs_once(log):
    paid = []

    @tool
    def pay(item: str) -> str:
        """Pays."""
        paid.append(item + interrupt(item))
        return "paid"

    graph = build_guarded_graph(
        log, script_model([("pay", it, {"item": it}) for it in "abc"]), [pay]
    )
    config = {**THREAD, "max_concurrency": 1}
    state = graph.invoke(BUY, config)
    while "__interrupt__" in state:
        state = graph.invoke(Command(resume=state["__interrupt__"][0].value.upper()), config)
    assert paid == ["aA", "bB", "cC"]


@pytest.mark.parametrize("handle", [False, True])
@pytest.mark.parametrize(
    "tools",
    [
        build_raising_tools(TimeoutError()),
        build_raising_tools(ConnectionResetError()),
        build_pay_tools(lambda: TypeAdapter(int).validate_python("a bad reply")),
    ],
    ids=["timeout", "exception", "validation"],
)
async def test_an_exception_is_not_taken_for_a_failure(log, tools, handle):
    options = {"node": {"handle_tool_errors": handle}}
    with pytest.raises(keelog.OutcomeUnknown) as raised:
        await build_guarded_graph(log, script_model([PAY]), tools, **options).ainvoke(BUY, THREAD)
    assert (raised.value.session, raised.value.call_id) == ("order", "c1")
    assert [call.status for call in log.plan("order").unanswered] == ["indeterminate"]
    options.update(on_unknown="tell_model", session_prefix="other:")
    [told] = list_results(
        await build_guarded_graph(log, script_model([PAY]), tools, **options).ainvoke(BUY, THREAD)
    )
    assert "outcome unknown" in told


@pytest.mark.parametrize(
    ("call", "error", "expected"),
    [
        (PAY, keelog.ToolFailed("declined"), "declined"),
        (PAY, ToolException("declined"), "declined"),
        (PAY, KeyError("declared"), "declared"),
        (("pay", "c1", {"amount": "many"}), OSError(), "valid integer"),
        (("missing", "c1", {}), OSError(), "not a valid tool"),
    ],
)
def test_a_definite_failure_goes_to_the_model(log, call, error, expected):
    node = {"handle_tool_errors": True}
    graph = build_guarded_graph(
        log, script_model([call]), build_raising_tools(error), node=node, fails_on=KeyError
    )
    assert expected in list_results(graph.invoke(BUY, THREAD))[0]
    assert log.status().interrupted == []


def test_a_failure_that_stops_the_graph_runs_again_on_resume(log):
    answers = [ToolException("down"), "paid"]

    def pay():
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    graph = build_guarded_graph(log, script_model([PAY]), build_pay_tools(pay))
    with pytest.raises(ToolException):
        graph.invoke(BUY, THREAD)
    assert list_results(graph.invoke(None, THREAD)) == ["paid"]


def test_it_refuses_to_run_where_it_cannot_be_safe(log):
    tools, guard = build_raising_tools(AssertionError("it ran")), keelog.langgraph.guard(log)
    options = {"wrap_tool_call": guard, "handle_tool_errors": True}
    with pytest.raises(keelog.Refused, match="no checkpointer"):
        build_graph(script_model([PAY]), tools, None, **options).invoke(BUY, THREAD)
    with pytest.raises(keelog.Refused, match="durability"):
        build_guarded_graph(log, script_model([PAY]), tools).invoke(BUY, THREAD, durability="exit")
    assert log.sessions() == []


async def test_the_plain_guard_refuses_an_async_graph(log):
    guard = keelog.langgraph.guard(log)
    graph = build_graph(
        script_model([PAY]), build_pay_tools(str), InMemorySaver(), wrap_tool_call=guard
    )
    with pytest.raises(keelog.Refused, match="awrap_tool_call"):
        await graph.ainvoke(BUY, THREAD)


@pytest.mark.parametrize("own_checkpointer", [None, True])
def test_a_tool_in_a_subgraph_can_command_its_parent(log, own_checkpointer):
    message = ToolMessage("handed off", tool_call_id="c1")
    tools = build_pay_tools(
        lambda: Command(graph=Command.PARENT, goto="next", update={"messages": [message]})
    )
    guard = keelog.langgraph.guard(log)
    outer = StateGraph(MessagesState).add_edge(START, "inner")
    outer.add_node(
        "inner", build_graph(script_model([PAY]), tools, own_checkpointer, wrap_tool_call=guard)
    )
    outer.add_node("next", lambda _: {"messages": [AIMessage("next")]})
    state = outer.compile(InMemorySaver()).invoke(BUY, THREAD)
    assert [it.content for it in state["messages"][-2:]] == ["handed off", "next"]


def test_a_log_that_fails_stops_the_graph(log):
    tools = build_pay_tools(lambda: log.close() or "paid")
    with pytest.raises(keelog.StorageError, match="closed"):
        build_guarded_graph(
            log, script_model([PAY]), tools, node={"handle_tool_errors": True}
        ).invoke(BUY, THREAD)


async def test_the_shorthands_are_the_same_guard(log):
    wrappers = keelog.langgraph.aguard(log), keelog.langgraph.middleware(log).awrap_tool_call
    tools = build_pay_tools(lambda: keelog.operation().tool)
    for thread, wrapper in enumerate(wrappers):
        graph = build_graph(script_model([PAY]), tools, InMemorySaver(), awrap_tool_call=wrapper)
        assert list_results(await graph.ainvoke(BUY, {"configurable": {"thread_id": thread}})) == [
            "pay"
        ]
