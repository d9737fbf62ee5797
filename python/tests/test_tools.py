"""Durable tools, and the ways out of an open call."""

from __future__ import annotations

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

import keelog
from harness import crash, die


def states(log):
    return [decision["status"] for decision in log.plan("s").as_dict()["decisions"]]


def raising(error, **options):
    @keelog.tool(**options)
    def pay():
        raise error

    return pay


def test_a_tool_runs_after_its_dispatch_is_on_disk(log, path):
    @keelog.tool(mode="idempotent")
    def pay(amount, note="none", **more):
        """Pays."""
        [call] = keelog.Reader(path).plan("s").unanswered
        assert (call.operation_id, call.mode) == (keelog.operation().id, "idempotent")
        return [amount, note, more]

    with log.run("s"):
        assert pay(5, tip=1) == [5, "none", {"tip": 1}]
    call, response = log.history("s")
    assert (call["args"], response["result"]) == ({"amount": 5, "tip": 1}, [5, "none", {"tip": 1}])
    assert pay.__doc__ == "Pays."
    for outside in (lambda: pay(5), keelog.operation):
        with pytest.raises(keelog.Refused):
            outside()


@pytest.mark.parametrize(
    ("error", "options", "state"),
    [
        (keelog.ToolFailed({"code": 1}), {}, "completed"),
        (KeyError(), {"fails_on": KeyError}, "completed"),
        (KeyError(), {"mode": "replay_safe"}, "completed"),
        (KeyError(), {}, "indeterminate"),
        (TimeoutError(), {"fails_on": Exception}, "indeterminate"),
        (KeyboardInterrupt(), {"fails_on": Exception}, "indeterminate"),
    ],
)
def test_only_a_definite_failure_is_recorded_as_one(log, error, options, state):
    with pytest.raises(type(error)), log.run("s"):
        raising(error, **options)()
    assert states(log) == [state]
    # The traceback still holds the run, and yet the session is free.
    log.session("s").close()


async def test_a_cancelled_tool_is_indeterminate(log):
    started = asyncio.Event()

    @keelog.tool
    async def hang():
        started.set()
        await asyncio.Event().wait()

    async def turn():
        async with log.run("s"):
            await hang()

    task = asyncio.create_task(turn())
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert states(log) == ["indeterminate"]
    assert list(log.events("s"))[-1]["status"] == "cancelled"


def test_a_result_that_cannot_be_stored_leaves_the_call_open(log):
    with pytest.raises(keelog.UnstorableResult, match="its type is set") as raised, log.run("s"):
        keelog.tool(lambda: {1})()
    assert states(log) == ["indeterminate"]
    with pytest.raises(keelog.Blocked), log.run("s"):
        pass
    log.settle("s", raised.value.call_id, result=[1])
    assert log.history("s")[-1]["result"] == [1]


async def test_threads_and_tasks_share_a_run(log):
    @keelog.tool
    def double(n):
        return 2 * n

    @keelog.tool
    async def triple(n):
        return 3 * n

    async with log.run("s") as run:
        with ThreadPoolExecutor(8) as pool:
            assert sum(pool.map(lambda n: run.execute(double, n), range(50))) == 2450
        assert sum(await asyncio.gather(*map(triple, range(50)))) == 3675
        assert await run.execute.aio(double, 1) == 2
        with pytest.raises(TypeError, match="aio"):
            run.execute(triple, 1)
    assert states(log) == ["completed"] * 101


def test_a_models_call_can_be_executed_denied_or_dispatched_by_hand(log):
    with log.run("s") as run:
        assert run.tool_call("c", "add", '{"a": 1}').execute(lambda a: a + 1) == 2
        with pytest.raises(keelog.ToolFailed, match="bad arguments"):
            run.tool_call("c", "add", '{"b": 1}').execute(lambda a: a + 1)
        call = run.tool_call("c", "add", {})
        call.deny("Not allowed.")
        with pytest.raises(keelog.Refused):
            call.dispatch()
        with run.dispatch("d", "add", {}) as dispatched:
            assert run.open_calls() == []
            dispatched.fail("no")
    results = [event["result"] for event in log.history("s") if "result" in event]
    assert results[::2] == [2, "This tool call never ran. Not allowed."]
    assert results[1].startswith("This tool call never ran. bad arguments")


def test_a_running_tool_keeps_its_session(log):
    with log.session("s") as session:
        dispatched = session.start_run().dispatch("c", "pay", {})
    with pytest.raises(keelog.Busy):
        log.settle("s", "c", unknown=True)
    dispatched.respond("late")
    assert states(log) == ["completed"]


def test_an_approval_outlives_a_restart(path):
    with keelog.Log(path) as log, log.run("s") as run:
        run.user_message("Pay")
        run.tool_call("c", "pay", {"amount": 5})
        run.leave()
    with keelog.Log(path) as log, log.recover(log.recovery.interrupted[0]) as recovering:
        with pytest.raises(keelog.Refused, match="approval"):
            recovering.resume()
        assert recovering.open_call("c").as_call().execute(lambda amount: amount) == 5
        run, history = recovering.resume()
        with run:
            assert [event["type"] for event in history][-1] == "tool_response"


@pytest.mark.parametrize("is_async", [False, True], ids=["plain", "async"])
@pytest.mark.parametrize("point", ["before_effect", "after_effect"])
@pytest.mark.parametrize("mode", ["idempotent", "reconcile", "never_auto_retry"])
def test_recover_all_goes_as_far_as_is_safe(world, path, mode, point, is_async):
    def look(operation):
        has_happened = operation.args["item"] in world.charges
        return keelog.Observed("happened", "charged a") if has_happened else ("unchanged",)

    def charge(item):
        return world.charge(item, keyed=mode == "idempotent")

    async def charge_async(item):
        return charge(item)

    observer = look if mode == "reconcile" else None
    function = charge_async if is_async else charge
    tool = keelog.Tool(function, name="charge", mode=mode, observer=observer)

    def first():
        with keelog.Log(path).run("s") as run:
            run.execute(tool, "a")

    world.crash_at(point, "a", first)
    with keelog.Log(path) as log:
        assert log.recovery.interrupted[0].blocked == "tool_recovery_unsettled"
        found = asyncio.run(log.recover_all.aio([tool])) if is_async else log.recover_all([tool])
        if mode == "idempotent" or (mode, point) == ("reconcile", "after_effect"):
            [(run, history)] = found.resumed
            with run:
                assert history[-1]["result"] == "charged a"
            assert (world.charges, log.status().interrupted) == (["a"], [])
        else:
            assert "settle it" in found.left[0].obstacles[0]
            assert world.charges == ["a"] * (point == "after_effect")


def test_a_keyboard_interrupt_stops_recover_all(log):
    for name in "st":
        with log.session(name) as session:
            session.start_run().dispatch("c", "pay", {}, "idempotent").close()
    with pytest.raises(KeyboardInterrupt):
        log.recover_all([raising(KeyboardInterrupt(), mode="idempotent")])
    assert [plan.unanswered[0].retries for plan in log.status().interrupted] == [1, 0]
    left = log.recover_all([keelog.Tool(lambda: {1}, name="pay", mode="idempotent")]).left
    assert ["cannot be stored" in it.obstacles[0] for it in left] == [True, True]


def test_recovery_by_hand_checks_the_environment_and_the_mode(log):
    with log.session("s") as session:
        session.start_run("v1").dispatch("c", "pay", {}, "idempotent").close()
    with pytest.raises(keelog.Refused, match="environment"):
        log.recover("s", environment="v2")
    with log.recover("s", environment="v2", override="checked") as recovering:
        [call] = recovering.open_calls()
        with pytest.raises(keelog.Refused, match="cannot be retried"):
            call.retry(keelog.Tool(lambda: 0, name="pay"))
        tool = keelog.Tool(lambda: keelog.operation().attempt, name="pay", mode="idempotent")
        assert call.retry(tool) == 2
        with pytest.raises(keelog.Refused):
            call.settle_unknown()


def test_a_file_write_is_reconciled_from_its_evidence(path, tmp_path):
    file = tmp_path / "notes"

    @keelog.tool(
        mode="reconcile",
        evidence=lambda text: keelog.file_evidence(file, text),
        observer=keelog.observe_file,
    )
    def write(text):
        file.write_text(text)
        die()

    def first():
        with keelog.Log(path).run("s"):
            write("hello")

    crash(first)
    with keelog.Log(path) as log, log.recover("s") as recovering:
        assert recovering.open_calls()[0].reconcile(keelog.observe_file) == "completed"


class Till:
    def __init__(self, name):
        self.name = name

    @keelog.tool(mode="idempotent")
    def pay(self, amount):
        return die() if self.name is None else f"{self.name} {amount}"

    @keelog.tool
    async def ring(self):
        return self.name


async def test_a_method_can_be_a_tool(path):
    async with await keelog.Log.aio(path, max_retries=1) as log, log.run("s"):
        assert [Till("a").pay(1), await Till("b").ring()] == ["a 1", "b"]
        assert log.history("s")[0]["args"] == {"amount": 1}


def test_recovery_takes_a_bound_method_and_no_two_tools_of_one_name(path):
    def first():
        with keelog.Log(path).run("s"):
            Till(None).pay(1)

    crash(first)
    with keelog.Log(path) as log:
        with pytest.raises(ValueError, match="two tools are named pay"):
            log.recover_all([Till("a").pay, Till("b").pay])
        [(_, history)] = log.recover_all([Till("a").pay]).resumed
    assert history[-1]["result"] == "a 1"


async def test_an_async_tool_under_a_plain_decorator(log):
    async def pay(amount):
        return amount

    tool = keelog.tool(functools.wraps(pay)(lambda **named: pay(**named)))
    async with log.run("s"):
        assert await tool(5) == 5
    assert states(log) == ["completed"]


def test_the_cause_of_an_unknown_outcome_is_recorded(log):
    with pytest.raises(ConnectionResetError), log.run("s"):
        raising(ConnectionResetError("trace 4711"))()
    assert log.plan("s").unanswered[0].cause == "ConnectionResetError: trace 4711"


@pytest.mark.parametrize(
    ("function", "error"),
    [(lambda: {}["down"], keelog.OutcomeUnknown), (lambda renamed: None, keelog.Refused)],
    ids=["fails_on", "bad_arguments"],
)
def test_a_retry_with_no_effect_leaves_the_call_unknown(log, function, error):
    tool = keelog.Tool(function, name="pay", mode="idempotent", fails_on=KeyError)
    with log.session("s") as session:
        session.start_run().dispatch("c", "pay", {}, "idempotent").close()
    with log.recover("s") as recovering, pytest.raises(error):
        recovering.open_call("c").retry(tool)
    assert (log.recover_all([tool]).resumed, states(log)) == ([], ["indeterminate"])
    [(run, history)] = log.recover_all(
        [raising(keelog.ToolFailed("no"), mode="idempotent")]
    ).resumed
    run.end()
    assert (history[-1]["result"], history[-1]["is_error"]) == ("no", True)


def test_a_session_with_an_open_call_is_deleted_only_by_force(log):
    with pytest.raises(OSError), log.run("s"):
        raising(OSError())()
    with pytest.raises(keelog.Refused) as raised:
        log.delete("s")
    assert raised.value.code == "delete_needs_force"
    log.delete("s", force=True)
    assert log.sessions() == []
