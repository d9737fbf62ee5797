"""Simultaneous runs, cancellations, retries, observers and keyed tools."""

from __future__ import annotations

import asyncio
import contextlib
import threading

import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    InputGuardrailTripwireTriggered,
    RunContextWrapper,
    RunHooks,
    Runner,
    ToolTimeoutError,
    function_tool,
    input_guardrail,
)
from agents.memory import OpenAIResponsesCompactionSession
from agents.testing import function_call
from pydantic import BaseModel

import keelog
from keelog.openai_agents import Session
from scripted_agents import (
    create_agent,
    create_model,
    get_outputs,
    list_dispatches,
    list_outputs,
    run_guarded,
)

ERROR_TEXT = "An error occurred while running the tool."


class Gate:
    """A plain tool that blocks its thread until it is released."""

    def __init__(self):
        self.started, self.released, self.entry_count = threading.Event(), threading.Event(), 0
        self.tool = function_tool(self.refund)

    def refund(self) -> str:
        self.entry_count += 1
        self.started.set()
        assert self.released.wait(10)
        return "refunded"

    async def start_run(self, session, *modes):
        task = asyncio.create_task(run_guarded(session, create_agent(self.tool), *modes))
        assert await asyncio.to_thread(self.started.wait, 10)
        return task


@pytest.mark.parametrize("shares_object", [False, True])
async def test_a_second_run_waits_for_a_running_call_and_sees_it(log, shares_object):
    gate, session = Gate(), Session(log, "s")
    first = await gate.start_run(session)
    agent = Agent(name="a", model=create_model(), tools=[gate.tool])
    second = asyncio.create_task(
        run_guarded(session if shares_object else Session(log, "s"), agent)
    )
    await asyncio.sleep(0.05)
    assert not agent.model.calls
    gate.released.set()
    await asyncio.gather(first, second)
    assert list_outputs(agent.model.calls[0].input) == ["refunded"]
    assert await get_outputs(session) == ["refunded"]


async def test_the_wait_ends_at_busy_timeout(log):
    gate = Gate()
    first = await gate.start_run(Session(log, "s"))
    with pytest.raises(keelog.Busy):
        await run_guarded(Session(log, "s", busy_timeout=0.02), create_agent(gate.tool))
    gate.released.set()
    assert (await first, gate.entry_count) == (["refunded"], 1)


@pytest.mark.parametrize("shares_object", [False, True])
async def test_a_run_with_a_stale_history_has_no_effect(log, shares_object):
    gate, session = Gate(), Session(log, "s")
    gate.released.set()
    has_read, may_continue = asyncio.Event(), asyncio.Event()

    class SlowModel(RunHooks):
        async def on_llm_start(self, *_):
            has_read.set()
            await may_continue.wait()
            # A read that the model does not see must not make the run current again.
            await session.get_items()

    agent = session.guard(create_agent(gate.tool))
    stale = asyncio.create_task(Runner.run(agent, "go", session=session, hooks=SlowModel()))
    await has_read.wait()
    await run_guarded(session if shares_object else Session(log, "s"), create_agent(gate.tool))
    may_continue.set()
    with pytest.raises(keelog.Busy) as raised:
        await stale
    assert (raised.value.code, gate.entry_count) == ("stale_turn", 1)


async def test_a_call_that_its_run_has_yet_to_store_is_shown_and_stored_once(log):
    gate, session, seen = Gate(), Session(log, "s"), []
    gate.released.set()
    has_ended, may_store = asyncio.Event(), asyncio.Event()

    class SlowHook(RunHooks):
        async def on_tool_end(self, *_):
            has_ended.set()
            await may_store.wait()

    agent = session.guard(create_agent(gate.tool))
    first = asyncio.create_task(Runner.run(agent, "go", session=session, hooks=SlowHook()))
    await has_ended.wait()
    seen += await run_guarded(session, Agent(name="a", model=create_model()))
    may_store.set()
    await first
    assert seen == await get_outputs(session) == ["refunded"]


@pytest.mark.parametrize("mode", ["idempotent", "never_auto_retry"])
async def test_a_cancelled_thread_keeps_its_claim_and_its_result_is_recorded(log, mode):
    gate = Gate()
    task = await gate.start_run(Session(log, "s"), {"refund": mode})
    task.cancel()
    await asyncio.wait([task])
    with pytest.raises(keelog.Busy):
        await log.settle.aio("s", "c1", error="not in the ledger")
    agent = Agent(name="a", model=create_model(), tools=[gate.tool])
    second = asyncio.create_task(run_guarded(Session(log, "s"), agent, {"refund": mode}))
    await asyncio.sleep(0.05)
    gate.released.set()
    assert (await second, gate.entry_count) == (["refunded"], 1)


@pytest.mark.parametrize("mode", ["immediate", "after_turn"])
async def test_a_cancelled_stream_keeps_the_result(log, mode):
    gate, session = Gate(), Session(log, "s")
    result = Runner.run_streamed(session.guard(create_agent(gate.tool)), "go", session=session)
    assert await asyncio.to_thread(gate.started.wait, 10)
    result.cancel(mode)
    asyncio.get_running_loop().call_later(0.02, gate.released.set)
    async for _ in result.stream_events():
        pass
    assert await get_outputs(session) == ["refunded"]


async def test_a_tripped_input_guardrail_does_not_lose_the_call(log):
    gate, session = Gate(), Session(log, "s")

    @input_guardrail
    async def trip_late(*_):
        await asyncio.to_thread(gate.started.wait, 10)
        asyncio.get_running_loop().call_later(0.02, gate.released.set)
        return GuardrailFunctionOutput(None, tripwire_triggered=True)

    with pytest.raises(InputGuardrailTripwireTriggered):
        await run_guarded(session, create_agent(gate.tool, input_guardrails=[trip_late]))
    assert await get_outputs(session) == ["refunded"]


async def test_a_sibling_of_an_unknown_call_is_kept(log):
    gate, session = Gate(), Session(log, "s")

    @function_tool
    async def email() -> str:
        await asyncio.to_thread(gate.started.wait, 10)
        asyncio.get_running_loop().call_later(0.02, gate.released.set)
        raise ConnectionResetError

    calls = [function_call(name, {}, call_id=name) for name in ("refund", "email")]
    agent = Agent(name="a", model=create_model(calls), tools=[gate.tool, email])
    for _ in range(2):
        with pytest.raises(keelog.OutcomeUnknown, match="email"):
            await run_guarded(session, agent)
    log.settle("s", "email", result="sent")
    assert await get_outputs(session) == ["refunded", "sent"]


def create_flaky_tool(*outcomes, **options):
    """Raises or returns each of the outcomes in turn."""
    remaining = list(outcomes)

    async def pay() -> str:
        if isinstance(outcome := remaining.pop(0), BaseException):
            raise outcome
        return outcome

    return function_tool(pay, **options)


async def test_a_failed_retry_does_not_hide_the_first_attempt(log):
    session = Session(log, "s", retry_delay=0.001)
    tool = create_flaky_tool(TimeoutError(), *[ConnectionRefusedError()] * 3, "paid")
    options = {"modes": {"pay": "idempotent"}, "fails_on": ConnectionRefusedError}
    with pytest.raises(keelog.OutcomeUnknown):
        await run_guarded(session, create_agent(tool), **options)
    # A later turn has its own retries.
    agent = Agent(name="a", model=create_model(), tools=[tool])
    assert await run_guarded(session, agent, **options) == ["paid"]
    assert list_dispatches(log, "s") == ["pay"]


async def test_retries_back_off(log):
    loop, agent = asyncio.get_running_loop(), create_agent(create_flaky_tool(OSError(), "paid"))
    start = loop.time()
    outputs = await run_guarded(Session(log, "s", retry_delay=0.2), agent, {"pay": "idempotent"})
    assert outputs == ["paid"]
    assert loop.time() - start >= 0.1


async def test_a_tool_that_cancels_itself_is_retried_if_idempotent(log):
    agent = create_agent(create_flaky_tool(asyncio.CancelledError(), "paid"))
    session = Session(log, "s", retry_delay=0.001)
    assert await run_guarded(session, agent, {"pay": "idempotent"}) == ["paid"]


async def test_fails_on_can_name_a_tool(log):
    def create_failing_agent():
        other = function_tool(lambda: "", name_override="other")
        agent = create_agent(create_flaky_tool(KeyError("secret")))
        return agent.clone(tools=[*agent.tools, other])

    outputs = await run_guarded(
        Session(log, "s"), create_failing_agent(), fails_on={"pay": KeyError}
    )
    assert outputs == [ERROR_TEXT]
    assert "secret" not in str(list(log.events("s")))
    with pytest.raises(keelog.OutcomeUnknown):
        await run_guarded(Session(log, "t"), create_failing_agent(), fails_on={"other": KeyError})


async def test_reconcile_asks_the_observer(log):
    agent, modes = create_agent(create_flaky_tool(TimeoutError())), {"pay": "reconcile"}
    with pytest.raises(ValueError, match="observer"):
        Session(log, "s").guard(agent, modes)
    observers = {"pay": lambda operation: keelog.Observed("happened", f"found {operation.call_id}")}
    assert await run_guarded(Session(log, "s"), agent, modes, observers=observers) == ["found c1"]


async def test_a_replay_safe_timeout_goes_to_the_handler_of_the_tool(log):
    async def run_search(**options):
        async def search() -> str:
            return await asyncio.sleep(10, "found")

        agent = create_agent(function_tool(search, timeout=0.01, **options))
        return (await run_guarded(Session(log, "s"), agent, {"search": "replay_safe"}))[-1]

    assert await run_search(timeout_error_function=lambda *_: "Narrow it.") == "Narrow it."
    assert await run_search() == "Tool 'search' timed out after 0.01 seconds."
    with pytest.raises(ToolTimeoutError):
        await run_search(timeout_behavior="raise_exception")


async def test_an_output_schema_does_not_apply_to_an_unknown_outcome(log):
    class Receipt(BaseModel):
        order: int

    agent = create_agent(create_flaky_tool(OSError(), output_type=Receipt))
    [output] = await run_guarded(Session(log, "s", on_unknown="tell_model"), agent)
    assert "outcome unknown" in output


async def test_a_retry_under_a_wrapping_session_gets_the_context(log):
    @function_tool
    async def pay(context: RunContextWrapper) -> str:
        return context.context["result"]

    session = Session(log, "s", retry_delay=0.001)
    wrapper = OpenAIResponsesCompactionSession(
        "s", session, should_trigger_compaction=lambda _: False
    )
    agent = session.guard(create_agent(pay), {"pay": "idempotent"})
    with pytest.raises(keelog.OutcomeUnknown):
        await Runner.run(agent, "go", session=wrapper, context={})
    await Runner.run(agent, [], session=wrapper, context={"result": "paid"})
    assert await get_outputs(session) == ["paid"]


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_keyed_tool_is_one_call(log, is_async):
    orders = []

    def refund(order: int) -> str:
        orders.append(order)
        raise ConnectionResetError

    async def refund_async(order: int) -> str:
        return refund(order)

    keyed = log.tool(key=lambda order: str(order), name="refund")(
        refund_async if is_async else refund
    )
    tool, session = function_tool(keyed, name_override="refund"), Session(log, "s")
    with pytest.raises(keelog.OutcomeUnknown) as raised:
        await run_guarded(session, create_agent(tool, {"order": 1}))
    log.settle(raised.value.session, raised.value.call_id, result="refunded")
    assert await run_guarded(session, create_agent(tool, {"order": 1})) == ["refunded"] * 2
    assert await run_guarded(Session(log, "t"), create_agent(tool, {"order": 1})) == ["refunded"]
    assert (orders, log.status().interrupted) == ([1], [])


async def test_a_tool_can_read_its_own_session(log):
    @function_tool
    async def count_items() -> int:
        return len(await session.get_items())

    session = Session(log, "s")
    assert await run_guarded(session, create_agent(count_items)) == ["1"]


async def test_a_tool_that_catches_an_unknown_outcome_cannot_repeat_it(log):
    session, attempts = Session(log, "s"), []

    @function_tool
    async def pay() -> str:
        attempts.append("pay")
        raise ConnectionResetError

    @function_tool
    async def delegate() -> str:
        with contextlib.suppress(keelog.OutcomeUnknown):
            await Runner.run(session.guard(create_agent(pay)), "go")
        return "That failed. Try again."

    calls = [function_call("delegate", {}, call_id=it) for it in ("d1", "d2")]
    with pytest.raises(keelog.OutcomeUnknown, match="pay"):
        await run_guarded(
            session, Agent(name="outer", model=create_model(*calls), tools=[delegate])
        )
    assert attempts == ["pay"]


async def test_a_run_that_outlives_the_tool_that_started_it_is_another_turn(log):
    session, gate, tasks = Session(log, "s", busy_timeout=0.01), Gate(), []

    async def run_second_turn():
        assert await asyncio.to_thread(gate.started.wait, 10)
        try:
            refund = function_tool(lambda: "refunded again", name_override="refund")
            await Runner.run(session.guard(create_agent(refund)), "go", session=session)
        finally:
            gate.released.set()

    @function_tool
    async def schedule() -> None:
        tasks.append(asyncio.create_task(run_second_turn()))

    model = create_model(*[function_call(it, {}, call_id=it) for it in ("schedule", "refund")])
    await run_guarded(session, Agent(name="a", model=model, tools=[schedule, gate.tool]))
    with pytest.raises(keelog.Busy):
        await tasks[0]
    assert list_dispatches(log, "s") == ["schedule", "refund"]
