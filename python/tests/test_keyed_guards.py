"""A keyed tool under a guard is one call, whose outcome is its key's."""

from __future__ import annotations

import asyncio
import contextlib
import itertools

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
from keelog.openai_agents import Session

CALL_IDS = map("call_{}".format, itertools.count())


def run_openai_turn(log, session_name, function, arguments):
    call = function_call("refund", arguments, call_id=next(CALL_IDS))
    model = ScriptedModel([[call], [assistant_message("Done.")]])
    session = Session(log, session_name)
    agent = session.guard(Agent(name="shop", model=model, tools=[function_tool(function)]))
    result = asyncio.run(Runner.run(agent, "Refund", session=session))
    return next(item.output for item in result.new_items if item.type == "tool_call_output_item")


def run_langgraph_turn(log, session_name, function, arguments):
    guard = keelog.langgraph.guard(log)
    node = ToolNode([tool(function)], wrap_tool_call=guard, handle_tool_errors=True)
    graph = StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools")
    call = {"name": "refund", "args": arguments, "id": next(CALL_IDS)}
    state = graph.compile(InMemorySaver()).invoke(
        {"messages": [AIMessage("", tool_calls=[call])]},
        {"configurable": {"thread_id": session_name}},
    )
    return state["messages"][-1].content


@pytest.fixture(params=[run_openai_turn, run_langgraph_turn], ids=["openai", "langgraph"])
def run_turn(request):
    return request.param


def define_refund(log, attempts, *errors):
    @log.tool(key=lambda order: order, fails_on=KeyError)
    def refund(order: int, amount: int) -> str:
        """Refunds an order."""
        attempts.append(keelog.operation().id)
        if len(attempts) <= len(errors):
            raise errors[len(attempts) - 1]
        return "refunded"

    return refund


def test_definite_failures_and_conflicts_leave_nothing_open(log, run_turn):
    attempts = []
    refund = define_refund(log, attempts, KeyError("declined"))
    outputs = [
        run_turn(log, name, refund, {"order": 1, "amount": amount})
        for name, amount in zip("abcd", [5, 5, 5, 6], strict=True)
    ]
    assert [output == "refunded" for output in outputs] == [False, True, True, False]
    assert len(attempts) == 2
    assert [call for name in "abcd" for call in log.plan(name).unanswered] == []


@pytest.mark.parametrize(
    ("settlement", "expected"),
    [({"result": "found"}, "found"), ({"unknown": True}, "unknown")],
    ids=["result", "unknown"],
)
def test_one_settle_closes_the_guarded_call_and_its_key(log, run_turn, settlement, expected):
    attempts, arguments = [], {"order": 1, "amount": 5}
    refund = define_refund(log, attempts, TimeoutError())
    with pytest.raises(keelog.OutcomeUnknown) as raised:
        run_turn(log, "a", refund, arguments)
    assert raised.value.session == "a"
    log.settle("a", raised.value.call_id, **settlement)
    assert expected in run_turn(log, "b", refund, arguments)
    assert (len(attempts), log.plan("b").unanswered) == (1, [])


def test_a_guard_of_another_log_is_refused(log, run_turn, tmp_path):
    attempts = []
    with keelog.Log(tmp_path / "other") as other:
        refund = define_refund(other, attempts)
        with contextlib.suppress(keelog.Refused):
            run_turn(log, "a", refund, {"order": 1, "amount": 5})
    assert (attempts, log.plan("a").unanswered) == ([], [])
    assert "belongs to the log" in str(list(log.events("a")))
