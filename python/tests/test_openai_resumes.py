"""Run states that lack an effect of their session, or that belong to another session."""

from __future__ import annotations

import asyncio
import uuid
from datetime import datetime, timedelta, timezone

import pytest
from agents import (
    Agent,
    CustomTool,
    RunContextWrapper,
    RunHooks,
    Runner,
    RunState,
    SQLiteSession,
    ToolGuardrailFunctionOutput,
    function_tool,
    tool_output_guardrail,
)
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

import keelog
from keelog.openai_agents import Session
from scripted_agents import create_agent, create_model, get_outputs, run_streamed


@pytest.fixture
def effects():
    return []


@pytest.fixture
def create_tool(effects):
    def create(name, error=None, **options):
        async def record_effect() -> str:
            effects.append(name)
            await asyncio.sleep(0.01)
            if error is not None:
                raise error
            return name

        return function_tool(record_effect, name_override=name, **options)

    return create


def create_sequential_agent(*tools):
    """An agent that calls, in order, each tool that its input has no call to."""

    def respond(call):
        called_names = {item.get("name") for item in call.input}
        for tool in tools:
            if tool.name not in called_names:
                arguments = dict.fromkeys(tool.params_json_schema["properties"], "go")
                return [function_call(tool.name, arguments, call_id=uuid.uuid4().hex)]
        return [assistant_message("done")]

    model = ScriptedModel([ModelStep.respond(respond)] * 30)
    return Agent(name="+".join(it.name for it in tools), model=model, tools=list(tools))


def approve_all(result):
    state = result.to_state()
    for interruption in state.get_interruptions():
        state.approve(interruption)
    return state


async def reload_state(agent, state):
    return await RunState.from_json(agent, state.to_json())


async def assert_stale(agent, state, session):
    with pytest.raises(keelog.Busy) as raised:
        await Runner.run(agent, await reload_state(agent, state), session=session)
    assert raised.value.code == "stale_turn"
    assert (await Runner.run(agent, [], session=session)).final_output == "done"


async def test_the_state_of_a_failed_stream_does_not_repeat_its_call(log, create_tool, effects):
    session = Session(log, "s")
    agent = session.guard(create_sequential_agent(create_tool("refund", ConnectionError())))
    result = Runner.run_streamed(agent, "go", session=session)
    with pytest.raises(keelog.OutcomeUnknown) as raised:
        async for _ in result.stream_events():
            pass
    log.settle("s", raised.value.call_id, result="refunded")
    await assert_stale(agent, result.to_state(), session)
    assert effects == ["refund"]


@pytest.mark.parametrize("mode", ["immediate", "after_turn"])
async def test_the_state_of_a_cancelled_stream_repeats_nothing(log, create_tool, effects, mode):
    session = Session(log, "s", on_unknown="tell_model")
    agent = session.guard(create_sequential_agent(create_tool("email"), create_tool("refund")))
    result = Runner.run_streamed(agent, "go", session=session)
    while not effects:
        await asyncio.sleep(0)
    result.cancel(mode)
    async for _ in result.stream_events():
        pass
    if mode == "after_turn":
        await Runner.run(agent, [], session=session)
    await assert_stale(agent, result.to_state(), session)
    assert effects == ["email", "refund"]


async def test_a_rejected_state_is_stale_after_an_effect_of_another_run(log, create_tool, effects):
    session, refund = Session(log, "s"), create_tool("refund")
    email = create_tool("email", needs_approval=True)
    agent = session.guard(create_sequential_agent(email, refund))
    state = (await Runner.run(agent, "go", session=session)).to_state()
    state.reject(state.get_interruptions()[0])
    await Runner.run(session.guard(create_sequential_agent(refund)), "go", session=session)
    await assert_stale(agent, state, session)
    assert effects == ["refund"]


async def test_an_approval_is_stale_after_an_effect_during_its_model_call(
    log, create_tool, effects
):
    session = Session(log, "s")

    class Hooks(RunHooks):
        async def on_llm_end(self, *_):
            other = session.guard(create_sequential_agent(create_tool("refund")))
            await Runner.run(other, "go", session=session)

    agent = session.guard(create_sequential_agent(create_tool("refund", needs_approval=True)))
    result = await Runner.run(agent, "go", session=session, hooks=Hooks())
    await assert_stale(agent, approve_all(result), session)
    assert effects == ["refund"]


@pytest.mark.parametrize("run", [Runner.run, run_streamed])
async def test_neither_earlier_nor_own_effects_make_a_state_stale(log, create_tool, effects, run):
    session = Session(log, "s", session_settings={"limit": 1})
    earlier = session.guard(create_sequential_agent(create_tool("a")))
    await Runner.run(earlier, "go", session=session)
    tools = {it: create_tool(it, needs_approval=it in "df") for it in "bcdefg"}
    inner = create_sequential_agent(*map(tools.get, "cde")).as_tool("inner", "")
    agent = session.guard(create_sequential_agent(tools["b"], inner, tools["f"], tools["g"]))
    result = await run(agent, "go", session=session)
    while result.interruptions:
        result = await run(agent, await reload_state(agent, approve_all(result)), session=session)
    assert effects == list("abcdefg")


@pytest.mark.parametrize("decide", [RunState.approve, RunState.reject])
async def test_a_second_resume_repeats_no_effect_of_an_inner_agent(
    log, create_tool, effects, decide
):
    session = Session(log, "s")
    inner = create_sequential_agent(*[create_tool(it, needs_approval=it != "b") for it in "abc"])
    agent = session.guard(create_sequential_agent(inner.as_tool("inner", "")))
    state = (await Runner.run(agent, "go", session=session)).to_state()
    decide(state, state.get_interruptions()[0])
    await Runner.run(agent, await reload_state(agent, state), session=session)
    with pytest.raises(keelog.Error, match="resumed before"):
        await Runner.run(agent, await reload_state(agent, state), session=session)
    assert effects.count("b") == 1


async def test_a_state_resumes_in_a_fork(log, create_tool):
    tools = [create_tool(it, needs_approval=it == "b") for it in "abc"]
    session, fork = Session(log, "s"), Session(log, "fork")
    agent = session.guard(create_sequential_agent(*tools))
    state = approve_all(await Runner.run(agent, "go", session=session))
    log.fork("s", "fork")
    agent = fork.guard(agent)
    await Runner.run(agent, await reload_state(agent, state), session=fork)
    assert await get_outputs(fork) == list("abc")


async def test_a_state_with_a_swallowed_error_is_refused(log):
    def disconnect(context, text):
        raise ConnectionResetError

    tool = CustomTool("custom", "", disconnect, needs_approval=True)
    call = ResponseCustomToolCall(type="custom_tool_call", call_id="c1", name="custom", input="a")
    session = Session(log, "s")
    agent = session.guard(Agent(name="a", model=create_model(call), tools=[tool]))
    state = approve_all(await Runner.run(agent, "go", session=session))
    with pytest.raises(keelog.OutcomeUnknown):
        await Runner.run(agent, state, session=session)
    log.settle("s", "c1", result="it ran")
    for resumed in (state, await reload_state(agent, state)):
        with pytest.raises(keelog.Refused, match="in place of a call's result"):
            await Runner.run(agent, resumed, session=session)
    await Runner.run(agent, [], session=session)
    assert await get_outputs(session) == ["it ran"]


@pytest.mark.parametrize("name", ["s", "other"])
async def test_a_checked_approval_needs_its_session(log, create_tool, effects, name):
    allow = tool_output_guardrail(lambda _: ToolGuardrailFunctionOutput.allow())
    refund = create_tool("refund", needs_approval=True, tool_output_guardrails=[allow])
    session = Session(log, "s")
    agent = session.guard(create_sequential_agent(refund))
    state = approve_all(await Runner.run(agent, "go", session=session))
    await Runner.run(agent, await reload_state(agent, state), session=session)
    await session.clear_session()
    session = Session(log, name)
    await session.add_items([{"role": "user", "content": "Hello"}])
    agent = session.guard(agent)
    with pytest.raises(keelog.Refused):
        await Runner.run(agent, await reload_state(agent, state), session=session)
    assert effects == ["refund"]


async def test_a_reused_context_is_not_a_resume(log, create_tool, effects):
    alice, context = Session(log, "alice"), RunContextWrapper(None)
    for name, options in [("a", {"context": context}), ("b", {}), ("c", {"context": context})]:
        agent = alice.guard(create_sequential_agent(create_tool(name)))
        await Runner.run(agent, "go", session=alice, **options)
    agent = alice.guard(create_sequential_agent(create_tool("d")))
    with pytest.raises(keelog.Refused, match="does not use"):
        await Runner.run(agent, "go", session=SQLiteSession("bob"), context=context)
    assert effects == await get_outputs(alice) == list("abc")


async def test_a_guarded_agent_inside_an_unguarded_run_has_no_effect(log, create_tool, effects):
    alice = Session(log, "alice")
    inner = alice.guard(create_sequential_agent(create_tool("refund")))
    outer = create_agent(inner.as_tool("inner", ""), {"input": "go"})
    await Runner.run(outer, "go", session=SQLiteSession("bob"))
    assert effects == await get_outputs(alice) == []


@pytest.mark.parametrize("is_recreated", [False, True])
async def test_a_state_repeats_no_effect_after_retention(log, create_tool, effects, is_recreated):
    session = Session(log, "s")
    tools = create_tool("ask", needs_approval=True), create_tool("pay")
    agent = session.guard(create_sequential_agent(*tools))
    state = (await Runner.run(agent, "go", session=session)).to_state()
    state.reject(state.get_interruptions()[0])
    saved = state.to_json()
    await Runner.run(agent, await RunState.from_json(agent, saved), session=session)
    assert log.delete_ended_before(datetime.now(timezone.utc) + timedelta(days=1)) == ["s"]
    if is_recreated:
        await session.add_items([{"role": "user", "content": "Hello"}])
    with pytest.raises(keelog.Refused, match="has been deleted"):
        await Runner.run(agent, await RunState.from_json(agent, saved), session=session)
    assert effects == ["pay"]


def test_an_instance_attribute_cannot_supply_unguarded_tools(log, create_tool):
    agent = Agent(name="a")
    agent.get_all_tools = create_sequential_agent(create_tool("pay")).get_all_tools
    with pytest.raises(keelog.Refused, match="subclass"):
        Session(log, "s").guard(agent)


@pytest.mark.parametrize("run", [Runner.run, run_streamed])
async def test_a_resume_with_the_unguarded_agent_has_no_effect(log, create_tool, effects, run):
    session, unguarded = Session(log, "s"), create_agent(create_tool("pay", needs_approval=True))
    agent = session.guard(unguarded)
    saved = approve_all(await Runner.run(agent, "go", session=session)).to_json()
    for store in (session, session, SQLiteSession("s"), None):
        with pytest.raises(keelog.Refused, match="is not guarded"):
            await run(unguarded, await RunState.from_json(unguarded, saved), session=store)
    assert effects == []
    await run(agent, await RunState.from_json(agent, saved), session=session)
    assert effects == await get_outputs(session) == ["pay"]


async def test_a_state_of_a_store_only_session_needs_no_guard(log, create_tool, effects):
    session = Session(log, "s", store_only=True)
    agent = create_agent(create_tool("pay", needs_approval=True))
    state = approve_all(await Runner.run(agent, "go", session=session))
    await Runner.run(agent, await reload_state(agent, state), session=session)
    assert effects == ["pay"]


@pytest.mark.parametrize("edit", ["pop_item", "pop_item_nested", "same_call_pending"])
async def test_a_state_is_refused_when_its_finished_call_appears_unanswered(
    log, create_tool, effects, edit
):
    session, call = Session(log, "s"), function_call("charge", {}, call_id="c1")
    model = ScriptedModel([[call], [assistant_message("Done.")]] * 2)
    tools = [create_tool("charge", needs_approval=True)]
    if edit == "pop_item_nested":
        tools = [Agent(name="inner", model=model, tools=tools).as_tool("buy", "Buys.")]
        call = function_call("buy", {"input": "Buy"}, call_id="outer")
        model = ScriptedModel([[call], [assistant_message("Done.")]])
    agent = session.guard(Agent(name="a", model=model, tools=tools))
    state = (await Runner.run(agent, "Buy", session=session)).to_state()
    state.approve(state.get_interruptions()[0])
    saved = state.to_json()
    await Runner.run(agent, state, session=session)
    if edit.startswith("pop_item"):
        await session.pop_item()
        assert (await session.pop_item())["type"] == "function_call_output"
    else:
        assert (await Runner.run(agent, "Buy again", session=session)).interruptions
    with pytest.raises(keelog.Refused, match="has run"):
        await Runner.run(agent, await RunState.from_json(agent, saved), session=session)
    assert effects == ["charge"]
