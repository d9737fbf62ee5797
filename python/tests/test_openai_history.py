"""Compaction, and the items of a session that was edited."""

from __future__ import annotations

import asyncio
from types import SimpleNamespace

import pytest
from agents import Agent, Runner, RunState, function_tool
from agents.memory import OpenAIResponsesCompactionSession
from agents.testing import ModelStep, ScriptedModel, assistant_message

import keelog
from keelog.openai_agents import Session
from scripted_agents import create_agent, get_outputs

COMPACTED = {"type": "compaction", "encrypted_content": "x"}
ITEMS = [
    {"role": "user", "content": "Is order 1 shipped?"},
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"},
    {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c1", "output": "shipped"},
    {"role": "assistant", "content": "Yes."},
]


def wrap_in_compaction(session, *, is_due=True, during_request=None):
    async def compact(**_):
        if during_request is not None:
            await during_request()
        return SimpleNamespace(output=[COMPACTED], usage=None)

    return OpenAIResponsesCompactionSession(
        session.session_id,
        session,
        client=SimpleNamespace(responses=SimpleNamespace(compact=compact)),
        compaction_mode="input",
        should_trigger_compaction=lambda _: is_due,
    )


async def run_chat_turn(session):
    model = ScriptedModel([ModelStep(output=[assistant_message("Hello.")], response_id="resp_1")])
    await Runner.run(Agent(name="a", model=model), "Hi", session=session)


@pytest.mark.parametrize("is_automatic", [False, True])
async def test_compaction_is_one_edit_that_keeps_the_call_records(log, is_automatic):
    charges = []

    @function_tool(needs_approval=True)
    def charge() -> None:
        charges.append(40)

    session = Session(log, "s")
    agent = session.guard(create_agent(charge))
    state = (await Runner.run(agent, "go", session=session)).to_state()
    state.approve(state.get_interruptions()[0])
    saved = state.to_json()
    await Runner.run(agent, await RunState.from_json(agent, saved), session=session)
    events = list(log.events("s"))
    if is_automatic:
        await run_chat_turn(wrap_in_compaction(session))
    else:
        await wrap_in_compaction(session).run_compaction({"force": True})
    assert await Session(log, "s").get_items() == [COMPACTED]
    assert list(log.events("s"))[: len(events)] == events
    last_types = [event["type"] for event in log.events("s")][-4:]
    assert last_types == ["run_started", "rewound", "assistant_message", "run_ended"]
    with pytest.raises(keelog.Refused, match="has run"):
        await Runner.run(agent, await RunState.from_json(agent, saved), session=session)
    assert charges == [40]


async def test_compaction_does_not_overwrite_a_concurrent_append(log):
    late = {"role": "user", "content": "late"}

    async def append():
        await Session(log, "s").add_items([late])

    await run_chat_turn(wrap_in_compaction(Session(log, "s"), during_request=append))
    items = await Session(log, "s").get_items()
    assert (len(items), items[-1]) == (3, late)


@pytest.mark.parametrize("through_index", [0, -1])
async def test_compaction_replaces_a_summary(log, through_index):
    session = Session(log, "s")
    await session.add_items(ITEMS)
    with log.session("s") as editor:
        editor.summarize(editor.history()[through_index]["seq"], "Order 1.")
    await wrap_in_compaction(session).run_compaction({"force": True})
    items = await session.get_items()
    assert items[-1] == COMPACTED
    assert "rder 1" not in str(items)


async def test_a_paused_call_survives_other_turns_and_compaction(log):
    @function_tool(needs_approval=True)
    def pay() -> str:
        return "paid"

    session = Session(log, "s")
    agent = session.guard(create_agent(create_agent(pay).as_tool("inner", ""), '{"input":"go"}'))
    state = (await Runner.run(agent, "go", session=session)).to_state()
    await run_chat_turn(wrap_in_compaction(session))
    with pytest.raises(keelog.Refused):
        await session.clear_session()
    state.approve(state.get_interruptions()[0])
    await Runner.run(agent, state, session=session)
    assert await get_outputs(session) == ["done"]
    await session.clear_session()


@pytest.mark.parametrize("edit", ["summarize", "replace", "rewind"])
async def test_items_after_an_edit_obey_the_rules_of_history_as(log, edit):
    session = Session(log, "s")
    await session.add_items(ITEMS)
    assert await session.get_items() == ITEMS
    with log.session("s") as editor:
        seq = next(event["seq"] for event in editor.history() if event["type"] == "thinking")
        getattr(editor, edit)(seq, *([] if edit == "rewind" else ["Removed."]))
    items = await session.get_items()
    assert items == log.history_as("s", "openai-responses")["input"]
    assert not any("id" in item for item in items)


async def test_a_pending_call_gets_no_result_after_an_edit(log):
    session = Session(log, "s")
    await session.add_items(ITEMS)
    with log.session("s") as editor:
        editor.replace(editor.history()[1]["seq"], "Removed.")
    pending = {"type": "function_call", "call_id": "c2", "name": "f", "arguments": "{}"}
    await session.add_items([pending])
    assert (await Session(log, "s").get_items())[-1] == pending


async def test_pop_leaves_the_other_items_exactly_as_they_were(log):
    await Session(log, "s").add_items(ITEMS)
    for count in reversed(range(len(ITEMS))):
        assert await Session(log, "s").pop_item() == ITEMS[count]
        assert await Session(log, "s").get_items() == ITEMS[:count]


async def test_a_long_read_leaves_the_event_loop_free(log):
    session, late = Session(log, "s"), {"role": "user", "content": "late"}
    items = [{"role": "user", "content": str(index)} for index in range(5000)]
    await session.add_items(items)
    read, tick_count = asyncio.create_task(session.get_items()), 0
    while not read.done():
        tick_count += 1
        await asyncio.sleep(0)
    assert tick_count > 20
    session = Session(log, "s")
    first, _ = await asyncio.gather(session.get_items(), session.add_items([late]))
    assert first in (items, [*items, late])
    assert await session.get_items() == [*items, late]


async def test_pop_stops_at_a_summary(log):
    session = Session(log, "s")
    await session.add_items([ITEMS[0], ITEMS[-1]])
    with log.session("s") as editor:
        editor.summarize(editor.history()[0]["seq"], "Order 1.")
    assert await session.pop_item() == ITEMS[-1]
    with pytest.raises(keelog.Refused, match="summary"):
        await session.pop_item()
    assert await session.get_items() == [{"role": "user", "content": "Order 1."}]
