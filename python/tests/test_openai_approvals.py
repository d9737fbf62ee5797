"""Saved run states that are resumed more than once."""

from __future__ import annotations

import asyncio
import json
import uuid
from pathlib import Path

import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    OutputGuardrail,
    RunConfig,
    Runner,
    RunState,
    UserError,
    function_tool,
)
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

import keelog
from keelog.openai_agents import Session
from scripted_agents import create_agent, create_model, list_outputs


def create_calling_agent(tool, *arguments):
    """An agent that calls the tool with each of the arguments in turn."""

    def respond(call):
        done = len(list_outputs(call.input))
        if done >= len(arguments):
            return [assistant_message("done")]
        return [function_call(tool.name, arguments[done], call_id=f"{tool.name}{done}")]

    return Agent(
        name=tool.name, model=ScriptedModel([ModelStep.respond(respond)] * 9), tools=[tool]
    )


class Shop:
    def __init__(self, world, path, *, is_nested, items="a", name="s", modes=None):
        self.name, self.modes = name, modes
        self.world, self.path, self.is_nested, self.items = world, path, is_nested, items

    def run(self, given):
        """Takes input, or a saved state. Returns the next state, approved, or else the outputs."""

        @function_tool(needs_approval=True)
        def charge(item: str) -> str:
            return self.world.charge(item)

        async def run():
            with keelog.Log(self.path) as log:
                session = Session(log, self.name, on_unknown="tell_model", retry_delay=0.001)
                agent = session.guard(
                    create_calling_agent(charge, *[{"item": it} for it in self.items]), self.modes
                )
                if self.is_nested:
                    agent = session.guard(
                        create_calling_agent(agent.as_tool("buy", "Buys."), {"input": "go"})
                    )
                is_state = isinstance(given, dict)
                start = await RunState.from_json(agent, given) if is_state else given
                result = await Runner.run(agent, start, session=session)
                if not result.interruptions:
                    return list_outputs(await session.get_items())
                state = result.to_state()
                state.approve(result.interruptions[0])
                return state.to_json()

        return asyncio.run(run())


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_old_approval_is_refused_in_a_later_turn(world, path, is_nested):
    shop = Shop(world, path, is_nested=is_nested)
    saved = shop.run("Buy")
    first = shop.run(saved)
    assert shop.run("Thanks") == first
    with pytest.raises(UserError, match="has run"):
        shop.run(saved)
    assert world.charges == ["a"]


def test_an_inner_approval_is_not_used_again_after_a_crash(world, path):
    shop = Shop(world, path, is_nested=True)
    saved = shop.run("Buy")
    world.crash_at("after_effect", "a", lambda: shop.run(saved))
    with pytest.raises(UserError, match="has run"):
        shop.run(saved)
    assert ["unknown" in output for output in shop.run([])] == [True, True]
    assert world.charges == ["a"]


def test_an_inner_agent_can_pause_twice(world, path):
    shop = Shop(world, path, is_nested=True, items="ab")
    assert shop.run(shop.run(shop.run("Buy"))) == ["done"]
    assert world.charges == ["a", "b"]


def test_an_inner_agent_keeps_its_operation_through_pauses(world, path):
    shop = Shop(world, path, is_nested=True, items="ab")
    shop.run(shop.run(shop.run("Buy")))
    events = keelog.Reader(path).events("s")
    assert [it["tool"] for it in events if it["type"] == "tool_dispatch"] == [
        "buy",
        *["charge"] * 2,
    ]


def test_a_new_turn_sees_the_effects_inside_a_paused_agent(world, path):
    shop = Shop(world, path, is_nested=True, items="ab")
    shop.run(shop.run("Buy"))
    assert shop.run("Never mind") == ["charged a"]


def test_an_approved_call_can_reuse_the_id_of_an_earlier_one(world, path):
    shop = Shop(world, path, is_nested=False)
    shop.run(shop.run("Buy"))
    with keelog.Log(path) as log, log.session("s") as editor:
        editor.rewind(1)
    shop.items = "aa"
    notice, result = shop.run(shop.run(shop.run("Buy again")))
    assert notice.startswith("This tool call never ran") and result == "charged a"
    assert world.charges == ["a", "a"]


async def test_a_state_with_a_rejection_has_its_later_effects_once(log):
    emails = []

    @function_tool(needs_approval=True)
    def charge() -> str:
        return "charged"

    @function_tool
    def email() -> None:
        emails.append("declined")

    def respond(call):
        name = ["charge", "email", None][len(list_outputs(call.input))]
        return [
            function_call(name, {}, call_id=uuid.uuid4().hex) if name else assistant_message("")
        ]

    session, model = Session(log, "s"), ScriptedModel([ModelStep.respond(respond)] * 9)
    agent = session.guard(Agent(name="a", model=model, tools=[charge, email]))
    state = (await Runner.run(agent, "Buy", session=session)).to_state()
    state.reject(state.get_interruptions()[0])
    saved = state.to_json()
    await Runner.run(agent, state, session=session)
    with pytest.raises(keelog.Refused, match="resumed before"):
        await Runner.run(agent, await RunState.from_json(agent, saved), session=session)
    assert emails == ["declined"]


async def test_a_state_that_is_resumed_twice_at_once_has_one_effect(log):
    charges = []

    @function_tool(needs_approval=True)
    async def charge() -> str:
        charges.append(40)
        return await asyncio.sleep(0.02, "charged")

    session = Session(log, "s")
    agent = session.guard(create_calling_agent(charge, {}))
    state = (await Runner.run(agent, "Buy", session=session)).to_state()
    state.approve(state.get_interruptions()[0])
    states = [await RunState.from_json(agent, state.to_json()) for _ in range(2)]
    runs = [Runner.run(agent, it, session=session) for it in states]
    results = await asyncio.gather(*runs, return_exceptions=True)
    assert charges == [40]
    assert all(isinstance(it, keelog.Refused) or it.final_output == "done" for it in results)
    assert any(not isinstance(it, Exception) for it in results)


async def test_an_approval_that_the_sdk_has_not_stored_runs_once(log):
    """With an output guardrail and a tool that can end the run, the SDK defers its write."""
    charges = []

    @function_tool(needs_approval=True)
    def charge() -> str:
        charges.append(40)
        return "charged"

    session = Session(log, "s")
    agent = session.guard(
        create_calling_agent(charge, {}).clone(tool_use_behavior="stop_on_first_tool")
    )
    allow = OutputGuardrail(lambda *_: GuardrailFunctionOutput(None, False))
    options = {"session": session, "run_config": RunConfig(output_guardrails=[allow])}
    state = (await Runner.run(agent, "Buy", **options)).to_state()
    state.approve(state.get_interruptions()[0])
    saved = state.to_json()
    await Runner.run(agent, state, **options)
    with pytest.raises(keelog.Refused, match="has run"):
        await Runner.run(agent, await RunState.from_json(agent, saved), **options)
    assert (charges, list_outputs(await session.get_items())) == ([40], ["charged"])


FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def legacy_states(path):
    """Imports sessions that release 0.1.0 wrote, and returns the approved states that it saved."""
    with keelog.Log(path) as log, (FIXTURES / "openai_agents_0_1_0.jsonl").open() as lines:
        log.import_events([json.loads(line) for line in lines])
    return json.loads((FIXTURES / "openai_agents_0_1_0_states.json").read_text())


@pytest.mark.parametrize(
    ("name", "expected", "charges"),
    [
        ("open", "outcome unknown", []),
        ("open_idempotent", "charged a", ["a"]),
        ("undelivered", "charged a", []),
        ("delivered", "charged a", []),
    ],
)
def test_a_session_of_0_1_0_continues(world, path, legacy_states, name, expected, charges):
    modes = {"charge": "idempotent"} if name == "open_idempotent" else {}
    shop = Shop(world, path, is_nested=False, name=name, modes=modes)
    for _ in range(2):
        [output] = shop.run([])
        assert (expected in output, world.charges) == (True, charges)


@pytest.mark.parametrize(
    ("name", "expected", "charges"),
    [
        ("approved", "charged a", []),
        ("paused_once", "done", ["a", "b"]),
        ("paused_twice", "done", ["b"]),
    ],
)
def test_a_state_of_0_1_0_resumes_once(world, path, legacy_states, name, expected, charges):
    is_nested = name != "approved"
    shop = Shop(world, path, is_nested=is_nested, items="ab" if is_nested else "a", name=name)
    result = legacy_states[name]
    while isinstance(result, dict):
        result = shop.run(result)
    assert result == shop.run("Thanks") == [expected]
    with pytest.raises(UserError, match="has run"):
        shop.run(legacy_states[name])
    assert world.charges == charges


async def test_an_approval_is_stale_after_an_effect_of_another_run(log):
    charges = []

    @function_tool(needs_approval=True)
    async def charge() -> None:
        charges.append(40)

    session, agent, states = Session(log, "s"), create_calling_agent(charge), []
    for call_ids in (["a1", "a2"], ["b1"]):
        calls = [function_call("charge", {}, call_id=it) for it in call_ids]
        guarded = session.guard(agent.clone(model=create_model(calls)))
        state = (await Runner.run(guarded, "Buy", session=session)).to_state()
        for interruption in state.get_interruptions():
            state.approve(interruption)
        states.append((guarded, state))
    await Runner.run(*states[0], session=session)
    with pytest.raises(keelog.Busy, match="another run") as raised:
        await Runner.run(*states[1], session=session)
    assert (raised.value.code, charges) == ("stale_turn", [40, 40])


async def test_the_approvals_of_one_batch_can_come_one_at_a_time(log):
    charge = function_tool(lambda: "charged", name_override="charge", needs_approval=True)
    email = function_tool(lambda: "sent", name_override="email")
    names = ["charge", "email", "charge"]
    calls = [function_call(name, {}, call_id=f"c{index}") for index, name in enumerate(names)]
    session = Session(log, "s")
    agent = session.guard(Agent(name="a", model=create_model(calls), tools=[charge, email]))
    result = await Runner.run(agent, "Buy", session=session)
    for _ in range(2):
        state = result.to_state()
        state.approve(result.interruptions[0])
        state = await RunState.from_json(agent, state.to_json())
        result = await Runner.run(agent, state, session=session)
    assert list_outputs(await session.get_items()) == ["sent", "charged", "charged"]


async def test_settling_a_paused_call_ends_its_approval(log):
    charge = function_tool(lambda: "charged", name_override="charge", needs_approval=True)
    session = Session(log, "s")
    agent = session.guard(create_agent(create_agent(charge).as_tool("buy", ""), {"input": "go"}))
    state = (await Runner.run(agent, "Buy", session=session)).to_state()
    log.settle("s", "c1", error="abandoned")
    state.approve(state.get_interruptions()[0])
    with pytest.raises(keelog.Refused):
        await Runner.run(agent, state, session=session)
    assert list_outputs(await session.get_items()) == ["abandoned"]
    await session.clear_session()
