"""The guard in a process that lives: exceptions, timeouts, and the rest of the SDK."""

from __future__ import annotations

import asyncio

import pytest
from agents import (
    Agent,
    AgentHooks,
    FunctionTool,
    RunContextWrapper,
    RunHooks,
    Runner,
    ToolGuardrailFunctionOutput,
    function_tool,
    handoff,
    tool_output_guardrail,
)
from agents.mcp import MCPServer
from agents.testing import ScriptedModel, assistant_message, function_call
from mcp.types import CallToolResult, TextContent
from mcp.types import Tool as McpTool

import keelog
from harness import crash, die
from keelog.openai_agents import Session
from scripted_agents import create_agent, get_outputs, run_guarded


def create_raising_tool(error, attempts=None, **options):
    async def pay() -> str:
        if attempts is not None:
            attempts.append(keelog.operation().id)
        if error is None:
            await asyncio.Event().wait()
        raise error

    return function_tool(pay, **options)


@pytest.mark.parametrize(
    "tool",
    [
        create_raising_tool(ConnectionResetError()),
        create_raising_tool(TimeoutError()),
        create_raising_tool(None, timeout=0.01),
    ],
    ids=["exception", "timeout", "sdk_timeout"],
)
async def test_an_exception_is_not_taken_for_a_failure(log, tool):
    with pytest.raises(keelog.OutcomeUnknown) as raised:
        await run_guarded(Session(log, "s"), create_agent(tool))
    assert (raised.value.session, raised.value.call_id, raised.value.tool) == ("s", "c1", "pay")
    assert [call.status for call in log.plan("s").unanswered] == ["indeterminate"]
    [told] = await run_guarded(Session(log, "t", on_unknown="tell_model"), create_agent(tool))
    assert "outcome unknown" in told


async def test_a_tool_that_cancels_itself_is_not_reported_as_failed(log):
    with pytest.raises(keelog.OutcomeUnknown):
        await run_guarded(
            Session(log, "s"), create_agent(create_raising_tool(asyncio.CancelledError()))
        )


async def test_cancelling_the_run_leaves_the_call_indeterminate(log):
    attempts = []
    task = asyncio.create_task(
        run_guarded(Session(log, "s"), create_agent(create_raising_tool(None, attempts)))
    )
    while not attempts:
        await asyncio.sleep(0.001)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert [call.status for call in log.plan("s").unanswered] == ["indeterminate"]


async def test_a_definite_failure_goes_to_the_model(log):
    declined = create_agent(create_raising_tool(keelog.ToolFailed("declined")))
    assert await run_guarded(Session(log, "a"), declined) == ["declined"]
    tool = create_raising_tool(KeyError("k"), failure_error_function=lambda _, error: f"no {error}")
    assert await run_guarded(Session(log, "b"), create_agent(tool), fails_on=KeyError) == ["no 'k'"]
    assert await run_guarded(Session(log, "c"), create_agent(tool), {"pay": "replay_safe"}) == [
        "no 'k'"
    ]
    assert (
        len(
            await run_guarded(
                Session(log, "d"), create_agent(create_raising_tool(KeyError()), "{broken")
            )
        )
        == 1
    )
    assert log.status().interrupted == []


async def test_an_idempotent_tool_is_retried_under_one_key(log):
    attempts = []
    with pytest.raises(keelog.OutcomeUnknown):
        await run_guarded(
            Session(log, "s", retry_delay=0.001),
            create_agent(create_raising_tool(OSError(), attempts)),
            {"pay": "idempotent"},
        )
    assert attempts == attempts[:1] * 4


async def test_a_hand_made_tool_and_a_second_guard(log):
    async def invoke(context: RunContextWrapper, arguments):
        return keelog.operation().tool

    tool = FunctionTool("made", "", {"type": "object", "properties": {}}, invoke)
    session = Session(log, "s")
    assert await run_guarded(session, session.guard(create_agent(tool))) == ["made"]
    assert sum(event["type"] == "tool_dispatch" for event in log.events("s")) == 1


@pytest.mark.parametrize("wrap", [lambda agent: agent, handoff], ids=["agent", "handoff"])
async def test_handoffs_are_guarded_too(log, wrap):
    @function_tool
    def pay() -> str:
        return keelog.operation().call_id

    target = create_agent(pay)
    model = ScriptedModel([[function_call("transfer_to_a", {}, call_id="h")]])
    first = Agent(name="first", model=model, handoffs=[wrap(target)])
    target.handoffs.append(first)
    assert (await run_guarded(Session(log, "s"), first))[-1] == "c1"
    assert target.tools == [pay]


async def test_an_approval_inside_an_agent_that_is_a_tool(log):
    @function_tool(needs_approval=True)
    def pay() -> str:
        return "paid"

    session = Session(log, "s")
    agent = session.guard(
        create_agent(create_agent(pay).as_tool("inner", "Pays."), '{"input":"go"}')
    )
    result = await Runner.run(agent, "go", session=session)
    assert await get_outputs(session) == []
    state = result.to_state()
    state.approve(result.interruptions[0])
    await Runner.run(agent, state, session=session)
    assert await get_outputs(session) == ["done"]


def test_a_retry_gets_the_context_of_the_new_run(path):
    @function_tool
    def pay(context: RunContextWrapper) -> str:
        return context.context()

    def go(context, steps):
        session = Session(keelog.Log(path), "s")
        agent = session.guard(create_agent(pay).clone(**steps), {"pay": "idempotent"})
        asyncio.run(Runner.run(agent, "go", session=session, context=context))
        return asyncio.run(get_outputs(session))

    crash(lambda: go(die, {}))
    assert go(lambda: "paid", {"model": ScriptedModel([[assistant_message("done")]])}) == ["paid"]


def test_a_crash_does_not_get_an_output_past_its_guardrail(path):
    @tool_output_guardrail
    def redact(data):
        return ToolGuardrailFunctionOutput.reject_content("redacted")

    @function_tool(tool_output_guardrails=[redact])
    def pay() -> str:
        return "secret"

    class Fatal(RunHooks):
        async def on_tool_end(self, *_):
            die()

    def first():
        session = Session(keelog.Log(path), "s")
        Runner.run_sync(session.guard(create_agent(pay)), "go", session=session, hooks=Fatal())

    crash(first)
    with keelog.Log(path) as log:
        # The model then reuses the id, and both calls are kept.
        withheld, second = asyncio.run(run_guarded(Session(log, "s"), create_agent(pay)))
    assert withheld.startswith("The tool ran. Its output is withheld")
    assert second == "redacted"


def test_bad_options_are_refused(log):
    agent = create_agent(create_raising_tool(KeyError()))
    with pytest.raises(ValueError, match="on_unknown"):
        Session(log, "s", on_unknown="retry")
    with pytest.raises(ValueError, match="unknown mode"):
        Session(log, "s").guard(agent, {"pay": "safe"})
    with pytest.raises(ValueError, match="pya"):
        Session(log, "s").guard(agent, {"pya": "idempotent"})


class Bank(MCPServer):
    """An MCP server in this process, whose connection drops after the second payment."""

    name = "bank"
    connect = cleanup = list_prompts = get_prompt = None
    payments = 0

    async def list_tools(self, *_, **__):
        return [McpTool(name="pay", inputSchema={"type": "object", "properties": {}})]

    async def call_tool(self, *_, **__):
        self.payments += 1
        if self.payments == 2:
            raise ConnectionResetError
        return CallToolResult(content=[TextContent(type="text", text="paid")])


async def test_mcp_tools_are_guarded_too(log):
    bank = Bank()

    def agent():
        return create_agent(create_raising_tool(KeyError())).clone(tools=[], mcp_servers=[bank])

    assert "paid" in str(await run_guarded(Session(log, "s"), agent()))
    with pytest.raises(keelog.OutcomeUnknown):
        await run_guarded(Session(log, "t"), agent())
    assert bank.payments == 2


def create_pay_tool(function):
    return function_tool(lambda: function(), name_override="pay")


def create_idle_model():
    return ScriptedModel([[assistant_message("done")]])


@pytest.mark.parametrize(("other", "expected"), [("b", "ordered"), ("a", "outcome unknown")])
def test_a_retry_never_runs_another_tool_of_the_same_name(path, other, expected):
    def go(order, **options):
        target = Agent(name=other, tools=[create_pay_tool(lambda: "refunded")])
        agent = create_agent(create_pay_tool(order), handoffs=[target]).clone(**options)
        session = Session(keelog.Log(path), "s", on_unknown="tell_model")
        return asyncio.run(run_guarded(session, agent, {"pay": "idempotent"}))

    crash(lambda: go(die))
    [output] = go(lambda: "ordered", model=create_idle_model())
    assert expected in output


def test_a_model_that_reuses_an_id_still_sees_the_recovered_calls(path):
    def go(function):
        agent = create_agent(create_pay_tool(function))
        asyncio.run(run_guarded(Session(keelog.Log(path), "s", on_unknown="tell_model"), agent))
        return [item["output"] for item in agent.model.calls[-1].input if "output" in item]

    for _ in range(2):
        crash(lambda: go(die))
    *recovered, last = go(lambda: "paid")
    assert (["outcome unknown" in it for it in recovered], last) == ([True, True], "paid")


def create_outer_agent(session, inner):
    return create_agent(session.guard(inner).as_tool("inner", "Pays."), '{"input":"go"}')


async def test_a_guarded_agent_that_is_a_tool_is_one_call(log):
    session = Session(log, "s")
    assert await run_guarded(
        session, create_outer_agent(session, create_agent(create_pay_tool(lambda: "paid")))
    ) == ["done"]
    assert [it["tool"] for it in log.events("s") if it["type"] == "tool_dispatch"] == [
        "inner",
        "pay",
    ]
    assert log.status().interrupted == []


def test_the_calls_of_an_agent_that_is_a_tool_are_shown_if_it_dies(path):
    class Fatal(AgentHooks):
        async def on_tool_end(self, *_):
            die()

    def go(**options):
        session = Session(keelog.Log(path), "s", on_unknown="tell_model")
        agent = create_outer_agent(
            session, create_agent(create_pay_tool(lambda: "paid"), **options)
        )
        guarded = session.guard(agent, {"inner": "idempotent"})
        if options:
            Runner.run_sync(guarded, "go", session=session)
        return asyncio.run(get_outputs(session))

    crash(lambda: go(hooks=Fatal()))
    outer, inner = go()
    assert ("outcome unknown" in outer, inner) == (True, "paid")
