"""Keyed tools: at most one effect for each key."""

from __future__ import annotations

import asyncio
import functools
import inspect
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pytest

import keelog
from harness import crash, die


class Bank:
    """Raises `errors` one by one, each after it has noted the attempt."""

    def __init__(self, log, *errors, **options):
        self.operation_ids = []
        self.errors = list(errors)

        @log.tool(key=lambda order: order, retry_delay=0.001, **options)
        def refund(order: int, amount: int = 5) -> str:
            """Refunds an order."""
            self.operation_ids.append(keelog.operation().id)
            if self.errors:
                raise self.errors.pop(0)
            return f"refunded {amount}"

        self.refund = refund

    @property
    def attempt_count(self):
        return len(self.operation_ids)


def raise_unknown(function, *args):
    with pytest.raises(keelog.OutcomeUnknown) as raised:
        function(*args)
    return raised.value


def list_results(log, session="s"):
    responses = [event for event in log.history(session) if event["type"] == "tool_response"]
    return [(event["result"], event.get("is_error", False)) for event in responses]


def test_a_key_runs_once_however_it_is_called(path):
    with keelog.Log(path) as log:
        bank = Bank(log)
        results = {bank.refund(1), bank.refund(order=1), bank.refund(amount=5, order=1)}
        assert (results, bank.attempt_count) == ({"refunded 5"}, 1)
        bank.refund(2)
        assert len(set(bank.operation_ids)) == 2
        assert (log.sessions(), log.status().interrupted) == ([], [])
    with keelog.Log(path) as log:
        bank = Bank(log)
        assert (bank.refund(1), bank.attempt_count) == ("refunded 5", 0)


def test_the_wrapper_is_a_function_with_the_original_signature(log):
    async def pay(order: int, *, note: str = "") -> str:
        """Pays."""

    wrapper = log.tool(key=lambda order: order)(pay)
    assert inspect.isfunction(wrapper) and inspect.iscoroutinefunction(wrapper)
    assert (inspect.signature(wrapper), wrapper.__doc__) == (inspect.signature(pay), "Pays.")
    assert not inspect.iscoroutinefunction(Bank(log).refund)


def test_other_arguments_are_refused(log):
    bank = Bank(log)
    bank.refund(1)
    with pytest.raises(keelog.Refused) as raised:
        bank.refund(1, amount=6)
    assert (raised.value.code, bank.attempt_count) == ("key_conflict", 1)


@pytest.mark.parametrize("error", [keelog.ToolFailed("declined"), KeyError("declined")])
def test_a_definite_failure_frees_the_key_under_a_new_operation_id(log, error):
    bank = Bank(log, error, fails_on=KeyError)
    with pytest.raises(type(error)):
        bank.refund(1)
    assert bank.refund(1, amount=6) == "refunded 6"
    assert len(set(bank.operation_ids)) == 2


@pytest.mark.parametrize(
    ("settlement", "expected", "attempt_count"),
    [({"result": "found"}, "found", 1), ({"error": "not found"}, "refunded 5", 2)],
)
def test_an_unknown_key_waits_to_be_settled(log, settlement, expected, attempt_count):
    bank = Bank(log, TimeoutError("trace 4711"), fails_on=Exception)
    assert isinstance(raise_unknown(bank.refund, 1).__cause__, TimeoutError)
    unknown = raise_unknown(bank.refund, 1)
    [plan] = log.status().interrupted
    assert (plan.session, plan.unanswered[0].cause) == (unknown.session, "TimeoutError: trace 4711")
    log.settle(unknown.session, unknown.call_id, **settlement)
    assert (bank.refund(1), bank.attempt_count) == (expected, attempt_count)
    assert log.status().interrupted == []


def test_a_key_that_is_settled_as_unknown_never_runs_again(log):
    bank = Bank(log, OSError())
    unknown = raise_unknown(bank.refund, 1)
    log.settle(unknown.session, unknown.call_id, unknown=True)
    with log.run("s"):
        assert raise_unknown(bank.refund, 1).is_settled
    [(text, is_error)] = list_results(log)
    assert text.startswith("Tool call outcome unknown") and is_error
    assert bank.attempt_count == 1


def test_retries_share_an_operation_id_and_a_failed_retry_proves_nothing(log):
    errors = [TimeoutError(), *[ConnectionRefusedError()] * 3]
    bank = Bank(log, *errors, mode="idempotent", fails_on=ConnectionRefusedError)
    raise_unknown(bank.refund, 1)
    assert bank.refund(1) == "refunded 5"
    assert (bank.attempt_count, len(set(bank.operation_ids))) == (5, 1)


@pytest.mark.parametrize("is_async", [False, True], ids=["plain", "async"])
def test_an_observer_gets_the_evidence_and_returns_a_typed_result(log, is_async):
    def observe(operation):
        return keelog.Observed("happened", Decimal(operation.evidence))

    async def observe_async(operation):
        return observe(operation)

    options = {
        "observer": observe_async if is_async else observe,
        "evidence": lambda amount: amount,
    }

    @log.tool(key=lambda order: order, mode="reconcile", **options)
    def refund(order: int, amount: str) -> Decimal:
        raise TimeoutError

    assert refund(1, "2.50") == Decimal("2.50")


async def test_simultaneous_calls_share_one_attempt(log):
    effects = []

    @log.tool(key=lambda order: order)
    async def refund(order: int) -> int:
        effects.append(order)
        await asyncio.sleep(0.02)
        return len(effects)

    assert await asyncio.gather(*[refund(1) for _ in range(20)]) == [1] * 20
    bank = Bank(log, name="threaded")
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(bank.refund, [1, 2, 3] * 20)) == {"refunded 5"}
    assert bank.attempt_count == 3


def test_a_running_key_is_busy_after_the_timeout_or_at_once_from_inside(log):
    started, may_end = threading.Event(), threading.Event()

    @log.tool(key=lambda: "k", busy_timeout=0.02)
    def wait():
        started.set()
        return may_end.wait(30)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(wait)
        started.wait()
        with pytest.raises(keelog.Busy):
            wait()
        may_end.set()
        assert first.result()

    @log.tool(key=lambda: "k", busy_timeout=3600)
    def recurse():
        with pytest.raises(keelog.Busy):
            recurse()

    recurse()


async def test_a_cancelled_call_is_unknown_but_a_thread_records_its_result(log):
    started, may_end = threading.Event(), threading.Event()

    @log.tool(key=lambda: "k")
    async def hang():
        started.set()
        await asyncio.Event().wait()

    @log.tool(key=lambda: "k")
    def wait():
        started.set()
        return may_end.wait(30)

    async def cancel(awaitable):
        started.clear()
        task = asyncio.ensure_future(awaitable)
        await asyncio.to_thread(started.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    await cancel(hang())
    with pytest.raises(keelog.OutcomeUnknown):
        await hang()
    with log.session("s") as session:
        await cancel(session.start_run().execute.aio(wait))
    may_end.set()
    assert await asyncio.to_thread(wait) is True
    [(run, history)] = log.recover_all([wait]).resumed
    run.end()
    assert history[-1]["result"] is True


def test_a_result_that_cannot_be_stored_leaves_the_key_unknown(log):
    tool = log.tool(key=lambda: "k", name="pay", mode="idempotent")(lambda: object())
    assert "cannot be stored" in str(raise_unknown(tool))


@pytest.mark.parametrize(
    ("key", "error"), [("", ValueError), (None, TypeError), (True, TypeError), (1.0, TypeError)]
)
def test_a_bad_key_is_refused_before_the_effect(log, key, error):
    tool = log.tool(key=lambda: key, name="pay")(lambda: pytest.fail("it ran"))
    with pytest.raises(error, match="non-empty str"):
        tool()
    assert list(log.all_events()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": lambda order_id: order_id}, "key of tool pay names order_id"),
        ({"key": "order"}, "must be a function"),
        ({"key": lambda *args: args[0]}, "by name"),
        ({"key": lambda: "k", "ignore": ["client"]}, "ignore of tool pay names client"),
        ({"key": lambda: "k", "name": None}, "needs name"),
    ],
)
def test_a_bad_definition_is_refused(log, options, message):
    with pytest.raises(TypeError, match=message):
        log.tool(**{"name": "pay", **options})(lambda order: None)


def test_any_text_and_a_uuid_can_be_a_key(log):
    effects = []
    tool = log.tool(key=lambda index: keys[index], name="pay")(lambda index: effects.append(index))
    keys = ["a\nb", "a:b", "é" * 5000, "é" * 5001, UUID(int=1), 0]
    for index in [*range(len(keys))] * 2:
        tool(index)
    assert effects == list(range(len(keys)))


def test_self_and_ignored_arguments_reach_the_key_but_not_the_log(log):
    class Shop:
        def __init__(self, tenant, *errors):
            self.tenant, self.errors = tenant, list(errors)

        @log.tool(key=lambda self, order: f"{self.tenant}:{order}", ignore=["client"])
        def refund(self, order: int, client: object = log) -> str:
            if self.errors:
                raise self.errors.pop()
            return self.tenant

    assert Shop("a").refund(1, object()) == Shop("a", OSError()).refund(1, object()) == "a"
    with log.run("s") as run:
        assert run.execute(Shop("b").refund, 1) == "b"
        assert run.tool_call("c", "refund", {"order": 1}).execute(Shop("c").refund) == "c"
    assert log.history("s")[0]["args"] == {"order": 1}


def test_in_a_run_it_is_one_call_of_the_history(log):
    bank = Bank(log, KeyError("no"), fails_on=KeyError)
    with log.run("s") as run:
        with pytest.raises(KeyError):
            bank.refund(1)
        bank.refund(1)
        run.execute(bank.refund, order=1)
        run.tool_call("c1", "refund", '{"order": 1}').execute(bank.refund)
        with pytest.raises(keelog.Refused):
            bank.refund(1, 6)
        with pytest.raises(keelog.ToolFailed, match="bad arguments"):
            run.tool_call("c2", "refund", {}).execute(bank.refund)
    assert [is_error for _, is_error in list_results(log)] == [
        True,
        False,
        False,
        False,
        True,
        True,
    ]
    assert bank.attempt_count == 2


@pytest.mark.parametrize(
    ("settlement", "attempt_count"), [({"result": "refunded 5"}, 1), ({"error": "no"}, 2)]
)
def test_one_settle_closes_the_outer_call_and_the_key(log, settlement, attempt_count):
    bank = Bank(log, OSError())
    with pytest.raises(keelog.OutcomeUnknown) as raised, log.run("s"):
        bank.refund(1)
    [call] = log.plan("s").unanswered
    assert (raised.value.session, raised.value.call_id) == ("s", call.call_id)
    assert log.plan(call.key_session).unanswered[0].tool == "refund"
    log.settle("s", call.call_id, **settlement)
    assert log.plan(call.key_session).unanswered == []
    assert (bank.refund(1), bank.attempt_count) == ("refunded 5", attempt_count)


def test_a_run_of_another_log_is_refused(log, tmp_path):
    bank = Bank(log)
    refusal = pytest.raises(keelog.Refused, match="belongs to the log")
    with keelog.Log(tmp_path / "other") as other, other.run("s"), refusal:
        bank.refund(1)
    assert bank.attempt_count == 0


def test_a_decorator_around_a_keyed_tool_is_not_skipped(log):
    refund = Bank(log).refund
    decorated = functools.wraps(refund)(lambda order: refund(order).upper())
    with log.run("s") as run:
        assert run.tool_call("c", "refund", {"order": 1}).execute(decorated) == "REFUNDED 5"
    with pytest.raises(TypeError, match="not a tool"):
        log.recover_all([decorated])


@pytest.mark.parametrize("caller", ["alone", "run", "model"])
@pytest.mark.parametrize("recovery", ["recover_all", "retry", "call"])
@pytest.mark.parametrize("mode", ["idempotent", "never_auto_retry"])
def test_a_crash_after_the_effect_charges_once(world, path, mode, recovery, caller):
    def define_tool(log):
        @log.tool(key=lambda item: item, mode=mode)
        def charge(item: str, amount: Decimal = Decimal(5)) -> str:
            assert isinstance(amount, Decimal)
            return world.charge(item, keyed=mode == "idempotent")

        return charge

    def run_first_process():
        charge = define_tool(log := keelog.Log(path))
        if caller == "alone":
            charge("a")
        with log.run("s") as run:
            if caller == "model":
                run.tool_call("c", "charge", '{"item": "a"}').execute(charge)
            charge("a")

    def recover(log, charge):
        if recovery == "recover_all":
            recovered = log.recover_all([charge])
            assert bool(recovered.left) == (mode != "idempotent")
            for run, history in recovered.resumed:
                assert (run.session.name, history[-1]["result"]) == ("s", "charged a")
                run.end()
        elif recovery == "retry":
            session = log.recovery.interrupted[0].session if caller == "alone" else "s"
            with log.recover(session) as recovering:
                recovering.open_calls()[0].retry(charge)
        return charge("a")

    world.crash_at("after_effect", "a", run_first_process)
    with keelog.Log(path) as log:
        if mode == "idempotent":
            assert recover(log, define_tool(log)) == "charged a"
        else:
            with pytest.raises((keelog.OutcomeUnknown, keelog.Refused), match="settle"):
                recover(log, define_tool(log))
    assert world.charges == ["a"]


def test_a_retry_under_a_changed_key_function_is_refused(path):
    def run_first_process():
        with (log := keelog.Log(path)).run("s"):
            log.tool(key=lambda order: f"v1:{order}", name="refund")(lambda order: die())(1)

    crash(run_first_process)
    with keelog.Log(path) as log:
        bank = Bank(log)
        with log.recover("s") as recovering, pytest.raises(keelog.Refused, match="its key was not"):
            recovering.open_calls()[0].retry(bank.refund)
        assert "s" in [left.plan.session for left in log.recover_all([bank.refund]).left]
    assert bank.attempt_count == 0


def test_keys_outlive_their_sessions_until_they_are_deleted(log):
    bank, tomorrow = Bank(log), datetime.now() + timedelta(days=1)
    with log.run("s"):
        bank.refund(1)
    assert log.delete_ended_before(tomorrow) == ["s"]
    bank.refund(1)
    assert bank.attempt_count == 1
    log.delete_key(bank.refund, 1)
    bank.refund(1)
    assert bank.attempt_count == 2

    bank.errors = [OSError()]
    raise_unknown(bank.refund, 2)
    assert len(log.delete_keys_before(tomorrow)) == 1
    with pytest.raises(keelog.Refused) as raised:
        log.delete_key("refund", "2")
    assert raised.value.code == "delete_needs_force"
    log.delete_key("refund", "2", force=True)
    assert bank.refund(2) == "refunded 5"


def test_a_recorded_result_needs_no_evidence(log, tmp_path):
    @log.tool(key=lambda name: name, evidence=lambda name: (tmp_path / name).read_text())
    def remove(name: str) -> str:
        (tmp_path / name).unlink()
        return "removed"

    with pytest.raises(FileNotFoundError):
        remove("a")
    (tmp_path / "a").touch()
    assert [remove("a"), remove("a")] == ["removed"] * 2


def test_recovery_leaves_a_call_whose_ignored_argument_it_lacks(log):
    @log.tool(key=lambda order: order, ignore=["client"])
    def refund(order: int, client: object) -> str:
        raise ConnectionResetError

    with pytest.raises(keelog.OutcomeUnknown), log.run("s"):
        refund(1, object())
    assert log.recover_all([refund]).resumed == []
    assert [call.status for call in log.plan("s").unanswered] == ["indeterminate"]


@pytest.mark.parametrize(("status_code", "effect_count"), [(402, 2), (502, 1)])
def test_a_wrapped_server_error_does_not_prove_that_nothing_happened(
    log, status_code, effect_count
):
    effects = []

    @log.tool(key=lambda order: order, fails_on=ValueError)
    def charge(order: int) -> None:
        effects.append(order)
        cause = Exception("an HTTP error")
        cause.response = types.SimpleNamespace(status_code=status_code)
        raise ValueError("the request failed") from cause

    for _ in range(2):
        with pytest.raises((ValueError, keelog.OutcomeUnknown)):
            charge(1)
    assert len(effects) == effect_count


def test_an_observer_that_returns_an_unknown_kind_leaves_the_outcome_unknown(log):
    @log.tool(key=lambda order: order, mode="reconcile", observer=lambda _: ("matches", None))
    def charge(order: int) -> None:
        raise ConnectionResetError

    with pytest.raises(keelog.OutcomeUnknown):
        charge(1)


def test_a_retry_gets_the_arguments_that_an_earlier_attempt_mutated(log):
    received = []

    @log.tool(key=lambda: 1, mode="idempotent", retry_delay=0.001)
    def ship(items: list[str]) -> None:
        received.append(items.pop())
        if len(received) == 1:
            raise ConnectionResetError

    ship(["a", "b"])
    assert received == ["b", "b"]
