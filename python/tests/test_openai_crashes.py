"""The real SDK, killed at each point around a side effect, and then run again."""

from __future__ import annotations

import asyncio
import json
import time
import uuid
from collections import defaultdict

import pytest
from agents import Agent, RunHooks, Runner, RunState, SQLiteSession, UserError, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

import keelog
from harness import POINTS, UNKNOWN_POINTS, responses, wanted
from keelog.openai_agents import Session


def results_of(items):
    """Also checks that the history is legal: each call once, and then its output once."""
    results, waiting, seen = defaultdict(list), {}, set()
    for item in items:
        if item.get("type") == "function_call":
            assert item["call_id"] not in seen
            seen.add(item["call_id"])
            waiting[item["call_id"]] = json.loads(item["arguments"])["item"]
        elif item.get("type") == "function_call_output":
            results[waiting.pop(item["call_id"])].append(item["output"])
        else:
            assert not waiting
    assert not waiting
    return results


class Shop:
    def __init__(self, world, path, *, parallel=False, is_async=True, keyed=False, **tool_options):
        self.world, self.path, self.parallel, self.keyed = world, path, parallel, keyed

        def is_turn_of(item):
            # In parallel, b dies only once a has finished.
            return item == "a" or not world.fatal or not path.exists() or responses(path) > 0

        def charge(item: str) -> str:
            while not is_turn_of(item):
                time.sleep(0.002)
            return world.charge(item, keyed=keyed)

        async def charge_async(item: str) -> str:
            while not is_turn_of(item):
                await asyncio.sleep(0.002)
            return world.charge(item, keyed=keyed)

        class Hooks(RunHooks):
            async def on_tool_start(self, context, agent, tool):
                item = json.loads(context.tool_arguments)["item"]
                while world.fatal == ("before_dispatch", item) and not is_turn_of(item):
                    await asyncio.sleep(0.002)
                world.reach("before_dispatch", item)

            async def on_tool_end(self, context, agent, tool, result):
                world.reach("after_response", json.loads(context.tool_arguments)["item"])

        self.hooks = Hooks()
        function = charge_async if is_async else charge
        self.tool = function_tool(function, name_override="charge", **tool_options)

    def agent(self):
        def respond(call):
            items = wanted(results_of(call.input), parallel=self.parallel)
            if not items:
                self.world.reach("next_model_call", "b")
            calls = [
                function_call("charge", {"item": it}, call_id=uuid.uuid4().hex) for it in items
            ]
            return calls or [assistant_message("done")]

        model = ScriptedModel([ModelStep.respond(respond)] * 6)
        return Agent(name="shop", model=model, tools=[self.tool])

    async def run(self, log, text, *, streamed=False, **options):
        session = Session(log, "order", retry_delay=0.001, **options)
        agent = session.guard(self.agent(), {"charge": "idempotent"} if self.keyed else {})
        if streamed:
            result = Runner.run_streamed(agent, text, session=session, hooks=self.hooks)
            async for _ in result.stream_events():
                pass
        else:
            result = await Runner.run(agent, text, session=session, hooks=self.hooks)
        assert result.final_output == "done"
        return await session.get_items()

    def crash_at(self, point, **options):
        def first():
            asyncio.run(self.run(keelog.Log(self.path), "Buy a and b", **options))

        self.world.crash_at(point, "b", first)


def check_finished(log, world, items):
    assert world.charges == ["a", "b"]
    assert items[0] == {"content": "Buy a and b", "role": "user"}
    results = results_of(items)
    assert [results[item].count(f"charged {item}") for item in "ab"] == [1, 1]
    assert asyncio.run(Session(log, "order").get_items()) == items
    request = log.history_as("order", "openai-responses")
    assert (request["input"], request.changes) == (items, [])
    assert log.status().interrupted == []


@pytest.mark.parametrize("is_async", [False, True], ids=["plain", "async"])
@pytest.mark.parametrize("parallel", [False, True], ids=["sequential", "parallel"])
@pytest.mark.parametrize("keyed", [False, True], ids=["default", "idempotent"])
@pytest.mark.parametrize("point", POINTS)
def test_no_effect_is_repeated_or_forgotten(world, path, point, keyed, parallel, is_async):
    shop = Shop(world, path, parallel=parallel, is_async=is_async, keyed=keyed)
    shop.crash_at(point)
    with keelog.Log(path) as log:
        if point in UNKNOWN_POINTS and not keyed:
            before = world.charges
            for _ in range(2):
                with pytest.raises(keelog.OutcomeUnknown, match="keelog settle") as raised:
                    asyncio.run(shop.run(log, []))
            assert world.charges == before
            world.settle(log, raised.value, "b")
        check_finished(log, world, asyncio.run(shop.run(log, [])))


@pytest.mark.parametrize("point", POINTS)
def test_a_streamed_run_and_new_input_are_as_safe(world, path, point):
    shop = Shop(world, path, parallel=True, keyed=True)
    shop.crash_at(point, streamed=True)
    with keelog.Log(path) as log:
        check_finished(log, world, asyncio.run(shop.run(log, "Well?", streamed=True)))


@pytest.mark.parametrize("point", UNKNOWN_POINTS)
def test_tell_model_says_that_the_outcome_is_unknown(world, path, point):
    shop = Shop(world, path, parallel=True)
    shop.crash_at(point)
    before = world.charges
    with keelog.Log(path) as log:
        results = results_of(asyncio.run(shop.run(log, [], on_unknown="tell_model")))
    assert results["a"] == ["charged a"]
    assert ["outcome unknown" in text for text in results["b"]] == [True]
    assert world.charges == before


def test_a_tool_that_kills_its_process_is_not_retried_for_ever(world, path):
    shop = Shop(world, path, keyed=True)
    for _ in range(4):
        shop.crash_at("before_effect")
    with keelog.Log(path) as log, pytest.raises(keelog.OutcomeUnknown):
        asyncio.run(shop.run(log, []))
    assert world.charges == ["a"]


def test_without_keelog_the_same_crash_charges_twice(world, path, tmp_path):
    shop = Shop(world, path)

    def run(text):
        session = SQLiteSession("order", tmp_path / "db")
        asyncio.run(Runner.run(shop.agent(), text, session=session))

    world.crash_at("after_effect", "b", lambda: run("Buy a and b"))
    run([])
    assert world.charges == ["a", "b", "b"]


@pytest.mark.parametrize("point", ["after_effect", "after_response", "next_model_call"])
def test_an_approved_run_state_can_be_resumed_again_after_a_crash(world, path, point):
    shop = Shop(world, path, parallel=True, keyed=point == "after_effect", needs_approval=True)

    async def run(saved):
        with keelog.Log(path) as log:
            session = Session(log, "order")
            agent = session.guard(shop.agent(), {"charge": "idempotent"} if shop.keyed else {})
            if saved is None:
                return (
                    (await Runner.run(agent, "Buy a and b", session=session)).to_state().to_json()
                )
            state = await RunState.from_json(agent, saved)
            for question in state.get_interruptions():
                state.approve(question)
            await Runner.run(agent, state, session=session, hooks=shop.hooks)
            return await session.get_items()

    saved = asyncio.run(run(None))
    world.crash_at(point, "b", lambda: asyncio.run(run(saved)))
    if point == "next_model_call":
        with pytest.raises(UserError, match="has gone on since"):
            asyncio.run(run(saved))
    else:
        assert results_of(asyncio.run(run(saved))) == {"a": ["charged a"], "b": ["charged b"]}
    assert world.charges == ["a", "b"]
