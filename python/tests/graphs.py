"""Graphs, scripted models and tools for the tests of the LangGraph guard."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections import defaultdict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import keelog.langgraph
from harness import responses, wanted

THREAD = {"configurable": {"thread_id": "order"}}
BUY = {"messages": [("user", "Buy a and b")]}
PAY = ("pay", "c1", {})

sync_and_async = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


def build_graph(respond, tools, saver, **node_options):
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [respond(state["messages"])]})
    graph.add_node("tools", ToolNode(tools, **node_options))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_edge("tools", "model")
    return graph.compile(checkpointer=saver)


def build_model(respond):
    class Model(BaseChatModel):
        _llm_type = "scripted"

        def bind_tools(self, tools, **_):
            return self

        def _generate(self, messages, *_, **__):
            return ChatResult(generations=[ChatGeneration(message=respond(messages))])

    return Model()


def script_model(*turns):
    """A model that makes each turn's calls, each a name, an id and arguments, and then stops."""

    def respond(messages):
        turn = sum(isinstance(message, AIMessage) for message in messages)
        calls = turns[turn] if turn < len(turns) else []
        return AIMessage("", tool_calls=[{"name": n, "id": i, "args": a} for n, i, a in calls])

    return respond


def build_tool_node(guard, tools, **options):
    return ToolNode(tools, wrap_tool_call=guard, awrap_tool_call=guard.aio, **options)


def build_guarded_graph(log, respond, tools, *, node=None, **options):
    guard = keelog.langgraph.guard(log, retry_delay=0.001, **options)
    wrappers = {"wrap_tool_call": guard, "awrap_tool_call": guard.aio}
    return build_graph(respond, tools, InMemorySaver(), **wrappers, **(node or {}))


def build_guarded_agent(log, respond, tools, *, above=(), below=(), **options):
    middleware = [*above, keelog.langgraph.middleware(log, retry_delay=0.001, **options), *below]
    model = build_model(respond)
    return create_agent(model, tools, middleware=middleware, checkpointer=InMemorySaver())


def invoke_graph(graph, graph_input, is_async):
    if is_async:
        return asyncio.run(graph.ainvoke(graph_input, THREAD))
    return graph.invoke(graph_input, THREAD)


def list_results(state):
    return [it.content for it in state["messages"] if isinstance(it, ToolMessage)]


def build_pay_tools(function, **options):
    def pay(amount: int = 0) -> str:
        """Pays."""
        return function()

    return [StructuredTool.from_function(pay, **options)]


def build_raising_tools(error):
    return build_pay_tools(Script(error))


class Script:
    """A function that returns or raises each of `outcomes` in turn, and then repeats the last."""

    def __init__(self, *outcomes):
        self.outcomes, self.call_count = outcomes, 0

    def __call__(self):
        outcome = self.outcomes[min(self.call_count, len(self.outcomes) - 1)]
        self.call_count += 1
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome


def collect_results(messages):
    results, asked = defaultdict(list), {}
    for message in messages:
        if isinstance(message, AIMessage):
            asked.update({call["id"]: call["args"]["item"] for call in message.tool_calls})
        elif isinstance(message, ToolMessage):
            results[asked.pop(message.tool_call_id)].append(message.content)
            # The guard's notice of calls whose results the graph has dropped.
            for line in message.content.split("\n- ")[1:]:
                results[line.split('"')[3]].append(line.partition("}): ")[2])
    return results, asked


class SlowSaver(SqliteSaver):
    """Makes sure that a tool would start before the checkpoint that holds its call is saved."""

    def put(self, *args):
        time.sleep(0.05)
        return super().put(*args)


class SlowAsyncSaver(AsyncSqliteSaver):
    async def aput(self, *args):
        await asyncio.sleep(0.05)
        return await super().aput(*args)


class Shop:
    def __init__(self, world, path, *, shape="node", parallel=False, is_async=False, keyed=False):
        self.world, self.path, self.shape = world, path, shape
        self.parallel, self.is_async, self.keyed = parallel, is_async, keyed
        self.savers = SqliteSaver, AsyncSqliteSaver

    def respond(self, messages):
        items = wanted(collect_results(messages)[0], parallel=self.parallel)
        if not items:
            self.world.reach("next_model_call", "b")
        calls = [{"name": "charge", "args": {"item": it}, "id": uuid.uuid4().hex} for it in items]
        return AIMessage("" if calls else "done", tool_calls=calls)

    def must_wait(self, request):
        """In parallel, b dies only once a has finished."""
        is_last = request.tool_call["args"]["item"] == "b"
        return is_last and self.world.fatal and self.path.exists() and not responses(self.path)

    def build(self, log, saver, **options):
        shop, world = self, self.world
        modes = {"charge": "idempotent"} if self.keyed else {}
        guard = log and keelog.langgraph.guard(log, modes, **options)

        def charge(item: str) -> str:
            return world.charge(item, keyed=self.keyed)

        async def charge_async(item: str) -> str:
            return charge(item)

        class CrashInjector(AgentMiddleware):
            def wrap_tool_call(self, request, handler):
                while shop.must_wait(request):
                    time.sleep(0.002)
                world.reach("before_dispatch", request.tool_call["args"]["item"])
                result = handler(request)
                world.reach("after_response", request.tool_call["args"]["item"])
                return result

            async def awrap_tool_call(self, request, handler):
                while shop.must_wait(request):
                    await asyncio.sleep(0.002)
                world.reach("before_dispatch", request.tool_call["args"]["item"])
                result = await handler(request)
                world.reach("after_response", request.tool_call["args"]["item"])
                return result

        tools = [StructuredTool.from_function(charge, charge_async, description="Charges.")]
        if guard is None:
            return build_graph(self.respond, tools, saver)
        if self.shape == "agent":
            middleware = [CrashInjector(), guard.middleware()]
            return create_agent(
                build_model(self.respond), tools, middleware=middleware, checkpointer=saver
            )
        wrappers = {
            "wrap_tool_call": lambda request, execute: CrashInjector().wrap_tool_call(
                request, lambda request: guard(request, execute)
            ),
            "awrap_tool_call": lambda request, execute: CrashInjector().awrap_tool_call(
                request, lambda request: guard.aio(request, execute)
            ),
        }
        if self.shape == "node":
            return build_graph(self.respond, tools, saver, **wrappers)
        outer = StateGraph(MessagesState)
        outer.add_node("shop", build_graph(self.respond, tools, None, **wrappers))
        outer.add_edge(START, "shop")
        return outer.compile(checkpointer=saver)

    def run(self, log, graph_input, **options):
        database = str(self.path.with_name("checkpoints.db"))

        async def run_async():
            async with self.savers[1].from_conn_string(database) as saver:
                return await self.build(log, saver, **options).ainvoke(graph_input, THREAD)

        if self.is_async:
            return asyncio.run(run_async())["messages"]
        with self.savers[0].from_conn_string(database) as saver:
            return self.build(log, saver, **options).invoke(graph_input, THREAD)["messages"]

    def crash_at(self, point, item="b"):
        self.world.crash_at(point, item, lambda: self.run(keelog.Log(self.path), BUY))
