"""A model that repeats an effect whose result is not in its input."""

from __future__ import annotations

import asyncio

import pytest
from agents import (
    Agent,
    RunConfig,
    Runner,
    RunState,
    ToolGuardrailFunctionOutput,
    function_tool,
    handoff,
    tool_output_guardrail,
)
from agents.extensions.handoff_filters import remove_all_tools
from agents.run_config import ModelInputData
from agents.testing import function_call

import keelog
from harness import crash, die
from keelog.openai_agents import Session
from scripted_agents import create_model, get_outputs, list_dispatches, run_streamed


@pytest.fixture
def charge(world):
    @function_tool
    def charge(item: str, count: int = 1) -> str:
        return world.charge(item)

    return charge


def create_caller(tool, *call_ids, arguments='{"item": "a", "count": 1}', **options):
    calls = [function_call(tool.name, arguments, call_id=it) for it in call_ids]
    return Agent(name=call_ids[0], model=create_model(*calls), tools=[tool], **options)


def assert_denial(output):
    assert output.startswith("This tool call never ran") and output.endswith("): charged a")


def remove_first_call(data):
    items = [it for it in data.model_data.input if it.get("call_id") != "c1"]
    return ModelInputData(items, data.model_data.instructions)


@pytest.mark.parametrize("run", [Runner.run, run_streamed])
@pytest.mark.parametrize("cause", ["limit", "session_input_callback", "input_filter", "pop_item"])
async def test_a_hidden_effect_is_repeated_only_after_a_denial(log, world, charge, cause, run):
    session = Session(log, "s")
    await run(session.guard(create_caller(charge, "c1")), "Buy", session=session)
    options = {
        "limit": {"session_settings": {"limit": 1}},
        "session_input_callback": {"session_input_callback": lambda _, new_items: new_items},
        "input_filter": {"call_model_input_filter": remove_first_call},
    }
    for _ in range(3 * (cause == "pop_item")):
        await session.pop_item()
    agent = create_caller(charge, "c2", "c3", "c4", arguments='{"count":1,"item":"a"}')
    config = RunConfig(**options.get(cause, {}))
    await run(session.guard(agent), "Buy", session=session, run_config=config)
    denial, *results = (await get_outputs(session))[-3:]
    assert_denial(denial)
    assert results == ["charged a"] * 2
    assert world.charges == ["a"] * 3


@pytest.mark.parametrize(("limit", "charge_count"), [(1, 1), (None, 2)])
def test_a_recovered_call_counts_as_seen_unless_a_limit_hides_it(
    path, world, charge, limit, charge_count
):
    def run_agent(call_id):
        with keelog.Log(path) as log:
            session = Session(log, "s", session_settings={"limit": limit})
            Runner.run_sync(session.guard(create_caller(charge, call_id)), "Buy", session=session)

    charge.custom_data_extractor = lambda _: die()
    crash(lambda: run_agent("c1"))
    charge.custom_data_extractor = None
    run_agent("c2")
    assert len(world.charges) == charge_count


@pytest.mark.parametrize(("input_filter", "charge_count"), [(remove_all_tools, 1), (None, 2)])
async def test_a_handoff_filter_repeats_no_effect(log, world, charge, input_filter, charge_count):
    link = handoff(create_caller(charge, "c2"), input_filter=input_filter)
    first = function_call("charge", {"item": "a", "count": 1}, call_id="c1")
    model = create_model(first, function_call(link.tool_name, {}, call_id="h1"))
    session = Session(log, "s")
    agent = session.guard(Agent(name="a", model=model, tools=[charge], handoffs=[link]))
    await Runner.run(agent, "Buy", session=session)
    assert len(world.charges) == charge_count


def wrap_outputs(data):
    items = [
        {**it, "output": f"<r>{it['output']}</r>"} if "output" in it else it
        for it in data.model_data.input
    ]
    return ModelInputData(items, data.model_data.instructions)


@pytest.mark.parametrize(
    "options", [{"nest_handoff_history": True}, {"call_model_input_filter": wrap_outputs}]
)
async def test_an_output_inside_other_text_is_seen(log, world, charge, options):
    first = function_call("charge", {"item": "a", "count": 1}, call_id="c1")
    model = create_model(first, function_call("transfer_to_c2", {}, call_id="h1"))
    agent = Agent(name="a", model=model, tools=[charge], handoffs=[create_caller(charge, "c2")])
    session = Session(log, "s")
    await Runner.run(session.guard(agent), "Buy", session=session, run_config=RunConfig(**options))
    assert world.charges == ["a"] * 2


def create_delegate(agent, run=Runner.run):
    """An agent whose tool runs `agent`, with no session."""

    @function_tool
    async def delegate() -> str:
        if run == Runner.run_sync:
            return (await asyncio.to_thread(run, agent, "Buy")).final_output
        return (await run(agent, "Buy")).final_output

    return create_caller(delegate, "d1", arguments="{}")


@pytest.mark.parametrize("run", [Runner.run, Runner.run_sync, run_streamed])
@pytest.mark.parametrize("depth", [1, 2])
async def test_an_unguarded_agent_that_a_tool_runs_is_guarded(log, world, run, depth):
    @function_tool
    def charge(item: str, count: int) -> str:
        world.charge(item)
        raise TimeoutError

    agent, session = create_caller(charge, "c1", "c2"), Session(log, "s")
    for _ in range(depth):
        agent = create_delegate(agent, run)
    with pytest.raises(keelog.OutcomeUnknown):
        await Runner.run(session.guard(agent), "Buy", session=session)
    assert world.charges == ["a"]


@pytest.mark.parametrize("run", [Runner.run, Runner.run_sync, run_streamed])
@pytest.mark.parametrize(("mode", "inner_count"), [("never_auto_retry", 2), ("replay_safe", 0)])
async def test_the_calls_of_an_agent_that_a_tool_runs_are_nested(
    log, world, charge, mode, inner_count, run
):
    agent, session = create_delegate(create_caller(charge, "c1", "c2"), run), Session(log, "s")
    await Runner.run(session.guard(agent, {"delegate": mode}), "Buy", session=session)
    assert await get_outputs(session) == ["done"]
    assert list_dispatches(log, "s") == ["delegate", *["charge"] * inner_count]
    assert world.charges == ["a"] * 2


async def test_an_output_that_a_guardrail_replaces_is_unseen_and_withheld(log, world, charge):
    @tool_output_guardrail
    def reject_result(data):
        outputs.append(data.output)
        return ToolGuardrailFunctionOutput.reject_content("It failed.")

    charge.tool_output_guardrails, session, outputs = [reject_result], Session(log, "s"), []
    await Runner.run(session.guard(create_caller(charge, "c1", "c2", "c3")), "Buy", session=session)
    assert ["withheld" in it and "charged" not in it for it in outputs] == [False, True, True]
    assert world.charges == ["a"]


async def test_a_tool_that_runs_its_agent_again_repeats_no_effect(log, world, charge):
    session = Session(log, "s")

    @function_tool
    async def delegate() -> str:
        for call_id in ("c1", "c2"):
            result = await Runner.run(session.guard(create_caller(charge, call_id)), "Buy")
        return result.new_items[1].output

    agent = session.guard(create_caller(delegate, "d1", arguments="{}"))
    await Runner.run(agent, "Buy", session=session)
    assert_denial((await get_outputs(session))[-1])
    assert world.charges == ["a"]


@pytest.mark.parametrize("needs_approval", [False, True])
async def test_equal_calls_that_the_model_knows_of_all_run(log, world, charge, needs_approval):
    charge.needs_approval = needs_approval
    calls = [function_call("charge", {"item": "a"}, call_id=f"c{index}") for index in range(4)]
    session = Session(log, "s")
    models = create_model(calls[:2], calls[2]), create_model(calls[3])
    for model in models:
        agent = session.guard(Agent(name="a", model=model, tools=[charge]))
        result = await Runner.run(agent, "Buy", session=session)
        while result.interruptions:
            state = result.to_state()
            state.approve(state.get_interruptions()[0])
            result = await Runner.run(agent, state, session=session)
    assert world.charges == ["a"] * 4


def clear_outputs(data):
    items = [{**it, "output": "cleared"} if "output" in it else it for it in data.model_data.input]
    return ModelInputData(items, data.model_data.instructions)


def clear_outputs_in_place(data):
    for item in data.model_data.input:
        if "output" in item:
            item["output"] = "cleared"
    return data.model_data


async def run_approving(agent, session, input_filter=None):
    options = {"session": session, "run_config": RunConfig(call_model_input_filter=input_filter)}
    result = await Runner.run(agent, "Buy", **options)
    while result.interruptions:
        state = await RunState.from_json(agent, result.to_state().to_json())
        state.approve(state.get_interruptions()[0])
        result = await Runner.run(agent, state, **options)


@pytest.mark.parametrize("runs", [[["c1", "c2"]], [["c1"], ["c2"]]], ids=["one_run", "two_runs"])
@pytest.mark.parametrize("input_filter", [None, remove_first_call, clear_outputs])
async def test_an_approval_does_not_make_a_hidden_effect_seen(
    log, world, charge, input_filter, runs
):
    session, charge.needs_approval = Session(log, "s"), True
    for call_ids in runs:
        await run_approving(session.guard(create_caller(charge, *call_ids)), session, input_filter)
    assert len(world.charges) == (1 if input_filter else 2)


async def test_an_approval_does_not_undo_a_filter_that_mutates_the_history(log, world, charge):
    session, charge.needs_approval = Session(log, "s"), True
    for call_id in ("c1", "c2"):
        agent = session.guard(create_caller(charge, call_id))
        await run_approving(agent, session, clear_outputs_in_place)
    assert world.charges == ["a"]


async def test_an_approved_call_runs_after_the_denial_for_a_handoff_filter(log, world, charge):
    session, charge.needs_approval = Session(log, "s"), True
    link = handoff(create_caller(charge, "c2", "c3"), input_filter=remove_all_tools)
    first = function_call("charge", {"item": "a", "count": 1}, call_id="c1")
    model = create_model(first, function_call(link.tool_name, {}, call_id="h"))
    agent = Agent(name="a", model=model, tools=[charge], handoffs=[link])
    await run_approving(session.guard(agent), session)
    denial, result = (await get_outputs(session))[-2:]
    assert_denial(denial)
    assert (result, world.charges) == ("charged a", ["a", "a"])


@pytest.mark.parametrize(("input_filter", "call_count"), [(clear_outputs, 1), (None, 2)])
async def test_a_cleared_unknown_outcome_is_unseen(log, input_filter, call_count):
    calls = []

    @function_tool
    def charge(item: str, count: int) -> str:
        calls.append(item)
        raise TimeoutError

    session = Session(log, "s", on_unknown="tell_model")
    await run_approving(session.guard(create_caller(charge, "c1", "c2")), session, input_filter)
    assert len(calls) == call_count
