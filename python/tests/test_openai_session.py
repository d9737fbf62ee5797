"""The same behaviour tests for keelog's session and the SDK's `SQLiteSession`."""

from __future__ import annotations

import asyncio
import random

import pytest
from agents import Agent, RunConfig, Runner, SessionSettings, SQLiteSession, function_tool
from agents.memory import Session as Protocol
from agents.testing import ScriptedModel, assistant_message, function_call

import keelog
from keelog.openai_agents import Session


def said(text, role="user"):
    return {"role": role, "content": text}


def call(call_id):
    return {"type": "function_call", "call_id": call_id, "name": "f", "arguments": '{"a": 1}'}


def output(call_id):
    return {"call_id": call_id, "output": "ok", "type": "function_call_output"}


ODD_ITEMS = [
    said("plain"),
    said("", "assistant"),
    said("rules", "developer"),
    said("é \U0001f600 \x00 \u2028 \ud83d '; DROP TABLE"),
    said([{"type": "input_text", "text": "see"}, {"type": "input_image", "image_url": "data:,"}]),
    said([]),
    said(7),
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"},
    {"type": "web_search_call", "id": "ws_1", "status": "completed"},
    {"type": "from_the_future", "n": [1.0, 10**30, None, True]},
    {"content": "no role"},
    {},
    {"type": "function_call", "call_id": "a\nb", "name": "", "arguments": ""},
    {"type": "function_call_output", "call_id": "a\nb", "output": []},
    *[make(call_id) for make in (call, output) for call_id in ("c1", "c2")] * 2,
]


@pytest.fixture(params=["keelog", "sqlite"])
def make(request, log, tmp_path):
    if request.param == "keelog":
        return lambda name="s", **options: Session(log, name, **options)
    return lambda name="s", **options: SQLiteSession(name, tmp_path / "db", **options)


async def test_a_new_session_is_empty(make):
    session = make()
    assert isinstance(session, Protocol)
    await session.add_items([])
    await session.clear_session()
    assert (session.session_id, await session.get_items(), await session.pop_item()) == (
        "s",
        [],
        None,
    )


@pytest.mark.parametrize(("limit", "count"), [(None, 5), (0, 0), (2, 2), (9, 5), (-1, 5)])
async def test_a_limit_gives_the_latest(make, limit, count):
    items = [said(str(number)) for number in range(5)]
    await make().add_items(items)
    assert await make().get_items(limit) == items[5 - count :]
    limited = make(session_settings=SessionSettings(limit=limit))
    assert await limited.get_items() == items[5 - count :]
    assert await limited.get_items(1) == items[-1:]


async def test_pop_takes_one_item_even_from_a_pair(make):
    session, items = make(), [said("hi"), call("a"), call("b"), output("a"), output("b")]
    await session.add_items(items)
    while items:
        assert await session.pop_item() == items.pop()
        assert await session.get_items() == items


async def test_sessions_are_apart_and_objects_share(make):
    one, same, other = make("one"), make("one"), make("other")
    await one.add_items([said("1")])
    await other.add_items([said("2")])
    assert await same.get_items() == [said("1")]
    await same.clear_session()
    assert (await one.get_items(), await other.get_items()) == ([], [said("2")])
    await one.add_items([said("3")])
    assert await same.get_items() == [said("3")]


async def test_items_are_copied_both_ways(make):
    session, item = make(), said([{"type": "input_text", "text": "hi"}])
    await session.get_items()
    await session.add_items([item])
    item["content"][0]["text"] = "changed"
    (await session.get_items())[0]["content"][0]["text"] = "changed"
    assert await session.get_items() == [said([{"type": "input_text", "text": "hi"}])]


async def test_a_batch_with_a_bad_item_stores_nothing(make):
    session = make()
    with pytest.raises(TypeError):
        await session.add_items([said("good"), said(object())])
    assert await session.get_items() == []


async def test_concurrent_batches_stay_whole(make):
    session = make()
    await asyncio.gather(*[session.add_items([said(str(n))] * 2) for n in range(40)])
    texts = [item["content"] for item in await session.get_items()]
    assert texts[::2] == texts[1::2]
    assert sorted(map(int, texts[::2])) == list(range(40))


async def test_concurrent_pops_each_get_their_own(make):
    session = make()
    await session.add_items([said(str(n)) for n in range(10)])
    popped = await asyncio.gather(*[session.pop_item() for _ in range(10)])
    assert sorted(int(item["content"]) for item in popped) == list(range(10))


async def test_a_closed_session_refuses(make):
    session = make()
    session.close()
    for use in (session.get_items, session.pop_item, lambda: session.add_items([])):
        with pytest.raises(RuntimeError, match="closed"):
            await use()


@pytest.mark.parametrize("limit", [None, 2])
async def test_the_runner_stores_and_sends_the_same(log, tmp_path, limit):
    @function_tool
    def add(a: int) -> dict:
        return {"sum": a + 1}

    seen = []
    for session in (Session(log, "s"), SQLiteSession("s", tmp_path / "db")):
        # The same id and arguments in a later turn are a new call, if its model sees the first.
        calls = [function_call("add", {"a": a}, call_id="c1") for a in (1, limit or 1)]
        steps = [[item] for call in calls for item in (call, assistant_message("2"))]
        agent = Agent(name="a", model=(model := ScriptedModel(steps)), tools=[add])
        agent = session.guard(agent) if isinstance(session, Session) else agent
        config = RunConfig(session_settings=SessionSettings(limit=limit))
        for text in ("one", "two"):
            await Runner.run(agent, text, session=session, run_config=config)
        seen.append(([it.input for it in model.calls], await session.get_items()))
    assert seen[0] == seen[1]
    assert sum(event["type"] == "tool_dispatch" for event in log.events("s")) == 2


@pytest.mark.parametrize("seed", range(8))
async def test_random_use_gives_the_same_answers_across_reopening(path, tmp_path, seed):
    chance, log = random.Random(seed), keelog.Log(path)
    ours, theirs = Session(log, "s"), SQLiteSession("s", tmp_path / "db")
    for _ in range(120):
        step = chance.choices(["add", "pair", "pop", "clear", "reopen"], [8, 3, 6, 0.3, 3])[0]
        if step in ("add", "pair"):
            items = chance.choices(ODD_ITEMS, k=chance.randint(1, 3))
            items = [call("c1"), *items, output("c1")] if step == "pair" else items
            await ours.add_items(items)
            await theirs.add_items(items)
        elif step == "pop":
            assert await ours.pop_item() == await theirs.pop_item()
        elif step == "clear":
            await ours.clear_session()
            await theirs.clear_session()
        else:
            log.close()
            log = keelog.Log(path)
            ours = Session(log, "s")
        assert repr(await ours.get_items()) == repr(await theirs.get_items())
    assert log.verify().blocked == {}
    log.close()


async def test_the_log_can_edit_a_session_that_is_in_use(log):
    session = Session(log, "s", busy_timeout=0.01)
    await session.add_items([said("a huge image"), said("nice", "assistant")])
    assert len(await session.get_items()) == 2
    with log.session("s") as held:
        held.replace(held.history()[0]["seq"], "[removed]")
        with pytest.raises(keelog.Busy):
            await session.add_items([said("not now")])
    assert [item["content"] for item in await session.get_items()] == ["[removed]", "nice"]
    with log.session("s") as held:
        held.summarize(held.history()[-1]["seq"], "They talked.")
    await session.add_items([said("more")])
    assert [item["content"] for item in await session.get_items()] == ["They talked.", "more"]


async def test_a_closed_log_is_an_error(log):
    session = Session(log, "s")
    await session.add_items([said("kept")])
    log.close()
    with pytest.raises(keelog.StorageError, match="closed"):
        await session.add_items([said("lost")])
