"""The real LangGraph, killed at each point around a side effect, and then run again."""

from __future__ import annotations

import pytest

import keelog
from graphs import BUY, Shop, SlowAsyncSaver, SlowSaver, collect_results, sync_and_async
from harness import POINTS, UNKNOWN_POINTS


def finish_order(shop, point, graph_input):
    with keelog.Log(shop.path) as log:
        if point in UNKNOWN_POINTS and not (shop.keyed and graph_input is None):
            before = shop.world.charges
            for _ in range(2):
                with pytest.raises(keelog.OutcomeUnknown, match="keelog settle") as raised:
                    shop.run(log, graph_input)
            assert shop.world.charges == before
            shop.world.settle(log, raised.value, "b")
        messages = shop.run(log, graph_input)
        assert log.verify().blocked == {}
    assert shop.world.charges == ["a", "b"]
    assert messages[-1].content == "done"
    return collect_results(messages)


@sync_and_async
@pytest.mark.parametrize("parallel", [False, True], ids=["sequential", "parallel"])
@pytest.mark.parametrize("keyed", [False, True], ids=["default", "idempotent"])
@pytest.mark.parametrize("shape", ["node", "agent"])
@pytest.mark.parametrize("point", POINTS)
def test_no_effect_is_repeated_or_forgotten(world, path, point, shape, keyed, parallel, is_async):
    shop = Shop(world, path, shape=shape, parallel=parallel, is_async=is_async, keyed=keyed)
    shop.crash_at(point)
    results, unanswered = finish_order(shop, point, None)
    assert [results[item].count(f"charged {item}") for item in "ab"] == [1, 1]
    assert unanswered == {}


@sync_and_async
@pytest.mark.parametrize("shape", ["node", "agent", "subgraph"])
@pytest.mark.parametrize("point", ["after_effect", "after_response"])
def test_a_slow_checkpointer_cannot_lose_a_call(world, path, point, shape, is_async):
    shop = Shop(world, path, shape=shape, parallel=True, is_async=is_async)
    shop.savers = SlowSaver, SlowAsyncSaver
    shop.crash_at(point)
    results, _ = finish_order(shop, point, None)
    assert results == {"a": ["charged a"], "b": ["charged b"]}


@pytest.mark.parametrize("parallel", [False, True], ids=["sequential", "parallel"])
@pytest.mark.parametrize("shape", ["node", "agent", "subgraph"])
@pytest.mark.parametrize("point", POINTS)
def test_new_input_in_place_of_a_resume_repeats_nothing(world, path, point, shape, parallel):
    shop = Shop(world, path, shape=shape, parallel=parallel)
    shop.crash_at(point)
    finish_order(shop, point, BUY)


def test_a_checkpointer_that_lost_everything_repeats_nothing(world, path):
    shop = Shop(world, path)
    shop.crash_at("next_model_call")
    for file in path.parent.glob("checkpoints.db*"):
        file.unlink()
    finish_order(shop, "next_model_call", BUY)


@sync_and_async
@pytest.mark.parametrize("point", UNKNOWN_POINTS)
def test_tell_model_says_that_the_outcome_is_unknown(world, path, point, is_async):
    shop = Shop(world, path, parallel=True, is_async=is_async)
    shop.crash_at(point)
    before = world.charges
    with keelog.Log(path) as log:
        results, _ = collect_results(shop.run(log, None, on_unknown="tell_model"))
    assert results["a"] == ["charged a"]
    assert ["outcome unknown" in text for text in results["b"]] == [True]
    assert world.charges == before


def test_without_keelog_the_same_crash_charges_twice(world, path):
    shop = Shop(world, path)
    world.crash_at("after_effect", "b", lambda: shop.run(None, BUY))
    shop.run(None, BUY)
    assert world.charges.count("b") == 2
