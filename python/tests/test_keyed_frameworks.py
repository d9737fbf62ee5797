"""Keyed tools in frameworks, with no guard: schemas, contexts and interrupts."""

from __future__ import annotations

from decimal import Decimal
from typing import Annotated

import agents
import pydantic_ai
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.types import Command, interrupt
from mcp import Client
from mcp.server.mcpserver import Context, MCPServer
from mcp_types import InputRequiredResult
from pydantic import BaseModel
from pydantic_ai.models.test import TestModel as PydanticTestModel

import keelog


class Receipt(BaseModel):
    amount: Decimal


def list_recorded_arguments(log):
    return [event["args"] for _, event in log.all_events() if event["type"] == "tool_call"]


def build_graph(function):
    graph = StateGraph(MessagesState).add_node("tools", ToolNode([tool(function)]))
    return graph.add_edge(START, "tools").compile(InMemorySaver())


def request_refund(call_id):
    call = {"name": "refund", "args": {"order": 1}, "id": call_id}
    return {"messages": [AIMessage("", tool_calls=[call])]}


async def test_pydantic_ai_keys_by_its_context(log):
    agent, effects = pydantic_ai.Agent(PydanticTestModel(), deps_type=str), []

    @agent.tool
    @log.tool(key=lambda context, order: f"{context.deps}:{order}")
    async def refund(context: pydantic_ai.RunContext[str], order: int) -> Receipt:
        effects.append(context.deps)
        return Receipt(amount=5)

    outputs = {(await agent.run("Refund", deps=tenant)).output for tenant in "aab"}
    assert (outputs, effects) == ({'{"refund":{"amount":"5"}}'}, ["a", "b"])
    assert list_recorded_arguments(log) == [{"order": 0}] * 2


async def test_a_pydantic_ai_approval_pauses_the_key(log):
    output_types = [str, pydantic_ai.DeferredToolRequests]
    agent, operation_ids = pydantic_ai.Agent(PydanticTestModel(), output_type=output_types), []

    @agent.tool
    @log.tool(key=lambda order: order)
    def refund(context: pydantic_ai.RunContext, order: int) -> str:
        operation_ids.append(keelog.operation().id)
        if not context.tool_call_approved:
            raise pydantic_ai.ApprovalRequired
        return "refunded"

    paused = await agent.run("Refund")
    approvals = {call.tool_call_id: True for call in paused.output.approvals}
    results = pydantic_ai.DeferredToolResults(approvals=approvals)
    for _ in range(2):
        resumed = await agent.run(
            message_history=paused.all_messages(), deferred_tool_results=results
        )
        assert "refunded" in resumed.output
    assert (len(operation_ids), len(set(operation_ids))) == (2, 1)


async def test_an_mcp_server_keeps_its_schemas(log):
    server, effects = MCPServer("shop"), []

    @server.tool()
    @log.tool(key=lambda order: order)
    def refund(order: int, amount: Decimal, context: Context) -> Receipt:
        effects.append(context.request_id)
        return Receipt(amount=amount)

    async with Client(server) as client:
        [listed] = (await client.list_tools()).tools
        assert list(listed.input_schema["properties"]) == ["order", "amount"]
        for _ in range(2):
            result = await client.call_tool("refund", {"order": 1, "amount": "2.50"})
            assert result.structured_content == {"amount": "2.50"}
    assert len(effects) == 1


def test_an_mcp_request_for_input_is_not_the_keys_result(log):
    results = ["refunded", InputRequiredResult(request_state="approval")]

    @log.tool(key=lambda order: order)
    def refund(order: int) -> str | InputRequiredResult:
        return results.pop()

    assert refund(1).request_state == "approval"
    assert refund(1) == refund(1) == "refunded"


async def test_an_openai_model_that_asks_twice_gets_one_effect(log):
    effects = []

    @agents.function_tool
    @log.tool(key=lambda order: order)
    def refund(context: agents.RunContextWrapper[object], order: int) -> str:
        effects.append(order)
        return "refunded"

    calls = [[function_call("refund", {"order": 1}, call_id=call_id)] for call_id in "ab"]
    model = ScriptedModel([*calls, [assistant_message("Done.")]])
    result = await agents.Runner.run(agents.Agent(name="a", model=model, tools=[refund]), "Refund")
    outputs = [item.output for item in result.new_items if item.type == "tool_call_output_item"]
    assert (outputs, effects) == (["refunded"] * 2, [1])


def test_langchain_injected_arguments_are_not_recorded(log):
    @log.tool(key=lambda order: order)
    def refund(
        order: int,
        runtime: ToolRuntime,
        config: RunnableConfig,
        call_id: Annotated[str, InjectedToolCallId],
    ) -> str:
        """Refunds an order."""
        return f"{call_id} {config['configurable']['thread_id']}"

    for name in "ab":
        config = {"configurable": {"thread_id": name}}
        state = build_graph(refund).invoke(request_refund(name), config)
        assert state["messages"][-1].content == "a a"
    assert list_recorded_arguments(log) == [{"order": 1}]


def test_a_langgraph_interrupt_pauses_the_key(log):
    operation_ids = []

    @log.tool(key=lambda order: order)
    def refund(order: int) -> str:
        """Refunds an order."""
        operation_ids.append(keelog.operation().id)
        return interrupt("Approve?")

    graph, config = build_graph(refund), {"configurable": {"thread_id": "t"}}
    assert "__interrupt__" in graph.invoke(request_refund("a"), config)
    assert graph.invoke(Command(resume="approved"), config)["messages"][-1].content == "approved"
    assert refund(1) == "approved"
    assert (len(operation_ids), len(set(operation_ids))) == (2, 1)
