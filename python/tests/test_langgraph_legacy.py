"""Threads that the guard of release 0.1.0 left unfinished.

To record the fixture again, run this file with keelog 0.1.0 installed.
"""

from __future__ import annotations

import contextlib
import gzip
import json
import sqlite3
import tempfile
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import ToolException, tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command, interrupt

import keelog.langgraph
from graphs import build_graph, build_model, list_results

FIXTURE = Path(__file__).with_name("fixtures") / "langgraph_0_1_0.json.gz"


class Crash(BaseException):
    pass


class Application:
    """The user's text lists the calls to make, each as `tool:item`. `is_failing` stops `b`."""

    def __init__(self, log, connection, *, is_failing=False):
        self.log, self.saver, self.is_failing = log, SqliteSaver(connection), is_failing
        self.effects = []

    def perform_effect(self, item, error=None):
        self.effects.append([item, keelog.operation().id])
        if error and self.is_failing and item == "b":
            raise error
        return f"done {item}"

    def invoke(self, thread, graph_input):
        guard = keelog.langgraph.guard(self.log, {"idempotent": "idempotent"})
        inner = None

        def define_tool(name, function):
            return tool(name, description=name)(lambda item: function(item))

        def delegate(item):
            return inner.invoke({"messages": [("user", f"ask:{item}")]})["messages"][-1].content

        def duplicate(item):
            return self.perform_effect("b" if self.effects else "a", Crash())

        tools = [
            define_tool("unsafe", lambda item: self.perform_effect(item, Crash())),
            define_tool("idempotent", lambda item: self.perform_effect(item, Crash())),
            define_tool("fail", lambda item: self.perform_effect(item, ToolException("down"))),
            define_tool("ask", lambda item: self.perform_effect(interrupt(1) + interrupt(2))),
            define_tool("delegate", delegate),
            define_tool("duplicate", duplicate),
        ]
        inner = build_graph(respond, tools, None, wrap_tool_call=guard)
        graph = build_graph(respond, tools, self.saver, wrap_tool_call=guard)
        if thread.startswith("agent"):
            options = {"middleware": [guard.middleware()], "checkpointer": self.saver}
            graph = create_agent(build_model(respond), tools, **options)
        if isinstance(graph_input, str):
            graph_input = {"messages": [("user", graph_input)]}
        config = {"configurable": {"thread_id": thread}, "max_concurrency": 1}
        return graph.invoke(graph_input, config)


def respond(messages):
    if isinstance(messages[-1], ToolMessage):
        return AIMessage(messages[-1].content)
    calls = [
        {"name": text.split(":")[0], "args": {"item": text.split(":")[1]}, "id": text}
        for text in messages[-1].content.split()
    ]
    return AIMessage("", tool_calls=calls)


def record_fixture(directory):
    threads = {
        "open": ["unsafe:a unsafe:b"],
        "idempotent": ["unsafe:a idempotent:b"],
        "failed": ["unsafe:a fail:b"],
        "paused": ["unsafe:a ask:b", Command(resume="x")],
        "nested": ["unsafe:a delegate:b", Command(resume="x")],
        "duplicates": ["duplicate:x duplicate:x"],
        "agent_duplicates": ["duplicate:x duplicate:x"],
        "told": ["unsafe:a fail:b", "unsafe:c"],
    }
    connection, effects = sqlite3.connect(":memory:", check_same_thread=False), {}
    with keelog.Log(Path(directory, "log")) as log:
        for thread, graph_inputs in threads.items():
            application = Application(log, connection, is_failing=True)
            for graph_input in graph_inputs:
                with contextlib.suppress(Crash, ToolException):
                    application.invoke(thread, graph_input)
            effects[thread] = application.effects
        events = [event for _, event in log.all_events()]
    fixture = {"events": events, "effects": effects, "sql": "\n".join(connection.iterdump())}
    FIXTURE.write_bytes(gzip.compress(json.dumps(fixture).encode(), mtime=0))


@pytest.fixture
def application(log):
    fixture = json.loads(gzip.decompress(FIXTURE.read_bytes()))
    log.import_events(fixture["events"])
    with contextlib.closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        connection.executescript(fixture["sql"])
        application = Application(log, connection)
        application.recorded_effects = fixture["effects"]
        yield application


@pytest.mark.parametrize("thread", ["open", "duplicates", "agent_duplicates"])
def test_an_open_call_waits_to_be_settled(application, log, thread):
    with pytest.raises(keelog.OutcomeUnknown) as unknown:
        application.invoke(thread, None)
    log.settle(thread, unknown.value.call_id, result="settled")
    assert list_results(application.invoke(thread, None)) == ["done a", "settled"]
    assert application.effects == []


def test_an_idempotent_call_is_retried_under_its_operation_id(application):
    assert list_results(application.invoke("idempotent", None)) == ["done a", "done b"]
    assert application.effects == application.recorded_effects["idempotent"][1:]


def test_a_failed_call_runs_again_once(application):
    assert list_results(application.invoke("failed", None)) == ["done a", "done b"]
    assert [item for item, _ in application.effects] == ["b"]


@pytest.mark.parametrize("thread", ["paused", "nested"])
def test_a_paused_call_resumes_under_its_first_operation_id(application, log, thread):
    dispatches = (it for it in log.events(thread) if it["type"] == "tool_dispatch")
    operation_id = next(it["operation_id"] for it in dispatches if it["tool"] == "ask")
    assert list_results(application.invoke(thread, Command(resume="y"))) == ["done a", "done xy"]
    assert application.effects == [["xy", operation_id]]


def test_new_input_gets_a_notice_of_dropped_results(application):
    assert list_results(application.invoke("failed", "unsafe:a"))[-1].endswith("): done a")
    assert application.effects == []


def test_a_recorded_notice_is_not_repeated(application):
    assert list_results(application.invoke("told", "unsafe:c"))[-1] == "done c"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        record_fixture(directory)
