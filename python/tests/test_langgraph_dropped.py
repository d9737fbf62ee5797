"""Calls that are hard to recognise after a crash, and results that the graph has dropped."""

from __future__ import annotations

import asyncio
import time
import uuid

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic import BaseModel

import keelog.langgraph
from graphs import BUY, THREAD, build_graph, build_model, collect_results, sync_and_async
from harness import crash, die, responses


@pytest.fixture
def charge(world):
    @tool
    def charge(item: str) -> str:
        """Charges."""
        return world.charge(item)

    return charge


def build_reply(*items, call_id=None):
    calls = [
        {"name": "charge", "args": {"item": it}, "id": call_id or uuid.uuid4().hex} for it in items
    ]
    return AIMessage("", id=uuid.uuid4().hex, tool_calls=calls)


def run_graph(path, build, graph_input, *, is_async=False, **options):
    """`build` takes a guard and a checkpointer."""
    database = str(path.with_name("checkpoints.db"))

    async def run_async(guard):
        async with AsyncSqliteSaver.from_conn_string(database) as saver:
            return await build(guard, saver).ainvoke(graph_input, THREAD)

    with keelog.Log(path) as log:
        guard = keelog.langgraph.guard(log, **options)
        if is_async:
            return asyncio.run(run_async(guard))["messages"]
        with SqliteSaver.from_conn_string(database) as saver:
            return build(guard, saver).invoke(graph_input, THREAD)["messages"]


def define_agent(respond, tools):
    return lambda guard, saver: create_agent(
        build_model(respond), tools, middleware=[guard.middleware()], checkpointer=saver
    )


@sync_and_async
@pytest.mark.parametrize("shape", ["node", "agent"])
@pytest.mark.parametrize("items", ["ab", "aa"])
def test_calls_that_share_an_id_run_once_each(world, path, items, shape, is_async):
    arrivals = iter([False, True])

    @tool
    def charge(item: str) -> str:
        """Charges."""
        is_last = next(arrivals)
        result = world.charge(item)
        while is_last and not responses(path):
            time.sleep(0.002)
        return die() if is_last else result

    def respond(messages):
        return build_reply(*items, call_id="c") if len(messages) == 1 else AIMessage("done")

    def node(guard, saver):
        return build_graph(
            respond, [charge], saver, wrap_tool_call=guard, awrap_tool_call=guard.aio
        )

    build = node if shape == "node" else define_agent(respond, [charge])
    crash(lambda: run_graph(path, build, BUY, is_async=is_async))
    with pytest.raises(keelog.OutcomeUnknown):
        run_graph(path, build, None, is_async=is_async)
    messages = run_graph(path, build, None, is_async=is_async, on_unknown="tell_model")
    assert sorted(it.content[:7] for it in messages[2:-1]) == ["Tool ca", "charged"]
    assert world.charges == list(items)


@pytest.mark.parametrize(
    "earlier", [[], [build_reply("a", call_id="c")]], ids=["new_id", "reused_id"]
)
def test_a_call_that_no_checkpoint_holds_is_refused(world, path, charge, earlier):
    def build(guard, saver):
        tools = ToolNode([charge], wrap_tool_call=guard)
        graph = StateGraph(MessagesState).add_edge(START, "both")
        graph.add_node(
            "both", lambda _: tools.invoke({"messages": [build_reply("a", call_id="c")]})
        )
        return graph.compile(saver)

    with pytest.raises(keelog.Refused, match="no checkpoint holds the call"):
        run_graph(path, build, {"messages": earlier})
    assert world.charges == []
    run_graph(path, build, None, modes={"charge": "replay_safe"})
    assert world.charges == ["a"]


@pytest.mark.parametrize("layout", ["parallel", "one_finished", "sequence", "one_node_twice"])
def test_each_agent_is_told_what_was_dropped(world, path, charge, layout):
    def shopper(guard, item):
        def respond(messages):
            if not isinstance(messages[-1], ToolMessage):
                return build_reply(item or messages[-1].content)
            while layout == "parallel" and world.fatal and responses(path) < 2:
                time.sleep(0.002)
            if layout == "one_finished" and item == "b" and world.fatal:
                time.sleep(0.3)  # For a to finish, and its writes to be saved.
            if layout == "parallel" or (item != "a" and "b" in world.charges):
                world.reach("next_model_call", "b")
            return AIMessage("done")

        return build_graph(respond, [charge], None, wrap_tool_call=guard)

    def build(guard, saver):
        graph = StateGraph(MessagesState).add_edge(START, "a")
        if layout == "one_node_twice":
            inner = shopper(guard, None)

            def shop(_):
                for item in "ab":
                    inner.invoke({"messages": [("user", item)]})

            return graph.add_node("a", shop).compile(saver)
        for item in "ab":
            graph.add_node(item, shopper(guard, item))
        return graph.add_edge("a" if layout == "sequence" else START, "b").compile(saver)

    world.crash_at("next_model_call", "b", lambda: run_graph(path, build, BUY))
    run_graph(path, build, BUY)
    assert world.charges == ["a", "b"]


def test_a_subgraph_that_was_told_is_stopped_again_only_for_the_same_call(world, path, charge):
    def respond(messages):
        if isinstance(messages[-1], ToolMessage):
            world.reach("next_model_call", "a")
            return AIMessage("done")
        return build_reply(messages[-1].content)

    def buy(item):
        def build(guard, saver):
            graph = StateGraph(MessagesState).add_edge(START, "shop")
            graph.add_node("shop", build_graph(respond, [charge], None, wrap_tool_call=guard))
            return graph.compile(saver)

        return run_graph(path, build, {"messages": [("user", item)]})[-2].content

    world.crash_at("next_model_call", "a", lambda: buy("a"))
    assert [buy(item).endswith("): charged a") for item in "bba"] == [True, False, True]
    assert world.charges == ["a", "b"]


@sync_and_async
def test_a_model_that_calls_no_tool_learns_of_dropped_calls(world, path, charge, is_async):
    seen = []
    buys = define_agent(lambda _: build_reply("a"), [charge])
    chats = define_agent(lambda messages: seen.append(messages) or AIMessage("hello"), [charge])
    world.crash_at("after_effect", "a", lambda: run_graph(path, buys, BUY, is_async=is_async))
    with pytest.raises(keelog.OutcomeUnknown) as raised:
        run_graph(path, chats, BUY, is_async=is_async)
    assert seen == []
    with keelog.Log(path) as log:
        world.settle(log, raised.value, "a")
    for _ in range(2):
        run_graph(path, chats, BUY, is_async=is_async)
        assert [it.type for it in seen[-1][:4]] == ["human", "ai", "tool", "human"]
        assert collect_results(seen[-1]) == ({"a": ["charged a"]}, {})


def test_a_model_learns_of_calls_whose_messages_are_gone(world, path, charge):
    buys = define_agent(
        lambda messages: build_reply("a") if len(messages) == 1 else die(), [charge]
    )
    crash(lambda: run_graph(path, buys, BUY))
    for file in path.parent.glob("checkpoints.db*"):
        file.unlink()
    echoes = define_agent(lambda messages: AIMessage(messages[0].content), [charge])
    assert run_graph(path, echoes, BUY)[-1].content.endswith('- charge({"item": "a"}): charged a')


@sync_and_async
@pytest.mark.parametrize("own_checkpointer", [None, True])
def test_with_no_crash_agents_are_told_nothing(world, path, charge, own_checkpointer, is_async):
    def respond(messages):
        assert messages[0].type == "human"
        return (
            AIMessage("done") if messages[-1].type == "tool" else build_reply(messages[-1].content)
        )

    def build(guard, saver):
        graph = StateGraph(MessagesState).add_edge(START, "a").add_edge("a", "b")
        for item in "ab":
            inner = define_agent(respond, [charge])(guard, own_checkpointer)
            graph_input = RunnableLambda(
                lambda state, item=item: {"messages": [item + state["messages"][-1].content]}
            )
            graph.add_node(item, graph_input | inner | (lambda _: {}))
        return graph.compile(saver)

    for text in "12":
        run_graph(path, build, {"messages": [text]}, is_async=is_async)
    assert world.charges == ["a1", "a2", "b1", "b2"]


def test_a_call_is_found_in_any_state(world, path, charge):
    class State(BaseModel):
        chat: list = []
        messages: list = []

    def build(guard, saver):
        graph = StateGraph(State).add_edge(START, "model").add_edge("model", "tools")
        graph.add_node("model", lambda _: {"chat": [build_reply("a")], "messages": []})
        graph.add_node("tools", ToolNode([charge], messages_key="chat", wrap_tool_call=guard))
        return graph.compile(saver)

    run_graph(path, build, {})
    assert world.charges == ["a"]
