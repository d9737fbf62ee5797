"""Threads whose checkpoints outlive their sessions."""

from __future__ import annotations

from datetime import datetime, timedelta

import pytest
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.memory import InMemorySaver

import keelog.langgraph
from graphs import (
    BUY,
    PAY,
    THREAD,
    Script,
    build_graph,
    build_guarded_graph,
    build_pay_tools,
    invoke_graph,
    list_results,
    script_model,
    sync_and_async,
)


def run_retention(log):
    return log.delete_ended_before(datetime.now() + timedelta(days=1))


@pytest.mark.parametrize("resume", ["latest", "update_state", "time_travel"])
def test_a_completed_call_is_refused_after_retention(log, resume):
    pay, fail_once, guard = Script("paid"), Script(ValueError(), None), keelog.langgraph.guard(log)

    def fail_after_call(request, execute):
        output = guard(request, execute)
        return fail_once() or output

    options = {"wrap_tool_call": fail_after_call, "handle_tool_errors": False}
    graph = build_graph(script_model([PAY]), build_pay_tools(pay), InMemorySaver(), **options)
    with pytest.raises(ValueError):
        graph.invoke(BUY, THREAD)
    assert run_retention(log) == ["order"]
    state = graph.get_state(THREAD)
    assert state.next == ("tools",)
    if resume == "update_state":
        graph.update_state(THREAD, {"messages": []}, as_node="model")
    with pytest.raises(keelog.Refused, match="no longer has its record"):
        graph.invoke(None, state.config if resume == "time_travel" else THREAD)
    answer = ToolMessage("checked", tool_call_id="c1")
    graph.update_state(THREAD, {"messages": [answer]}, as_node="tools")
    assert list_results(graph.invoke(None, THREAD)) == ["checked"]
    assert pay.call_count == 1


@sync_and_async
def test_an_open_call_is_refused_after_a_forced_delete(log, is_async):
    pay = Script(ConnectionResetError(), "paid")
    graph = build_guarded_graph(log, script_model([PAY]), build_pay_tools(pay))
    with pytest.raises(keelog.OutcomeUnknown):
        invoke_graph(graph, BUY, is_async)
    log.delete("order", force=True)
    for _ in range(2):
        with pytest.raises(keelog.Refused, match="no longer has its record"):
            invoke_graph(graph, None, is_async)
    assert pay.call_count == 1


def test_a_call_that_was_never_dispatched_runs_after_retention(log):
    pay = Script("paid")
    graph = build_guarded_graph(log, script_model([PAY], [("pay", "c2", {})]), build_pay_tools(pay))
    for graph_input in (BUY, None):
        graph.invoke(graph_input, THREAD, interrupt_before=["tools"])
    assert run_retention(log) == ["order"]
    assert list_results(graph.invoke(None, THREAD)) == ["paid", "paid"]
    assert pay.call_count == 2


def test_a_call_whose_marker_is_not_saved_runs_only_on_resume(log):
    pay, fail_once, guard = Script("paid"), Script(OSError(), None), keelog.langgraph.guard(log)

    class FailingSaver(InMemorySaver):
        def put_writes(self, config, writes, *args):
            if "keelog.dispatched" in str(writes[0][1]):
                fail_once()
            super().put_writes(config, writes, *args)

    tools = build_pay_tools(pay)
    graph = build_graph(script_model([PAY]), tools, FailingSaver(), wrap_tool_call=guard)
    with pytest.raises(keelog.Refused, match="the checkpointer failed"):
        graph.invoke(BUY, THREAD)
    assert pay.call_count == 0
    assert list_results(graph.invoke(None, THREAD)) == ["paid"]
