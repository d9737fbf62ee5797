"""Carries out the actions that the core's guard asks for. It decides nothing."""

from __future__ import annotations

import asyncio
import contextlib
import shlex
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from . import _native
from ._errors import Error, OutcomeUnknown, StorageError
from ._guard_types import ToolPolicy
from ._io import Step, Steps, block, commit, drive, invoke, sleep
from ._outcome import Exceptions, Outcome, classify_exception
from ._reports import Mode

T = TypeVar("T")

current_operation: ContextVar[_native.Operation | None] = ContextVar(
    "keelog.operation", default=None
)
current_attempt: ContextVar[Attempt | None] = ContextVar("keelog.attempt", default=None)


@dataclass(frozen=True)
class ToolSpec:
    """A tool, as the guard needs it."""

    run: Callable[[Attempt], Steps[Outcome]]
    """Makes one attempt. An exception that escapes is classified with `fails_on`."""
    mode: Mode = "never_auto_retry"
    fails_on: Exceptions = ()
    observer: Callable[[_native.Operation], Any] | None = None
    is_keyed: bool = False
    """`run` only calls a keyed tool, whose key decides whether the effect runs."""
    uses_thread: bool = False
    """In async code `run` waits for a thread, which a cancellation does not stop."""
    unsynced: list[object] | None = None
    """For a key inside an outer call. It keeps the key's last commit for that call's sync."""

    def get_policy(self) -> ToolPolicy:
        return self.mode, self.observer is not None, self.is_keyed


class Attempt:
    """One run of a tool, after its dispatch is durable."""

    def __init__(
        self, native: _native.Attempt, guard: _native.Guard, tool: ToolSpec, log_path: str
    ) -> None:
        self.log_path = log_path
        self.native = native
        self.guard = guard
        self.tool = tool
        self.operation = native.operation
        self.parent = current_attempt.get()
        """The attempt inside which this one runs."""
        self.keyed_outcome: Outcome | None = None
        """Set by a keyed tool that raises, since it has classified the exception already."""
        self.unsynced: list[object] = []
        """The commits of its keyed tool that share the sync of its own result."""

    def enter(self) -> None:
        """Call it where the tool's own code starts. A second entry raises `Refused`."""
        self.native.enter()

    def classify(self, error: BaseException, *also_fails_on: Exceptions) -> Outcome:
        if self.keyed_outcome is not None and isinstance(error, Exception):
            return self.keyed_outcome._replace(error=error)
        return classify_exception(error, self.tool.mode, self.tool.fails_on, *also_fails_on)


class Finished(NamedTuple):
    """A call that has a result, or has paused."""

    result: Any
    is_error: bool
    outcome: Outcome | None
    """That of the attempt that ended the call just now. `None` if `result` is from elsewhere."""


def list_enclosing_operations() -> list[str]:
    operation_ids, attempt = [], current_attempt.get()
    while attempt is not None:
        operation_ids.append(attempt.operation.id)
        attempt = attempt.parent
    return operation_ids


def run_actions(
    guard: _native.Guard,
    pending: _native.Pending[_native._Action],
    tool: ToolSpec | None,
    log_path: str,
    unknown_class: type[OutcomeUnknown] = OutcomeUnknown,
) -> Steps[Finished]:
    """Follows a call from its first action to its last. With no `tool`, none executes one."""
    outcome: Outcome | None = None
    # A key decides whether its effect runs, so an outer dispatch shares the sync of the key's.
    if tool is not None and tool.is_keyed and (staged := pending.take_staged()):
        if not isinstance(action := staged[0], _native.Attempt):
            yield from commit(pending)
    else:
        action = yield from _await_action(guard, pending)
    while True:
        if isinstance(action, _native.Attempt):
            assert tool is not None
            steps = _execute(Attempt(action, guard, tool, log_path))
            action, outcome = yield from (shield(steps, _release) if tool.uses_thread else steps)
        elif isinstance(action, _native.Probe):
            assert tool is not None and tool.observer is not None
            with contextlib.closing(action):
                try:
                    observed = yield from invoke(tool.observer, action.operation)
                    pending = guard.finish_observation(action, *observed)
                except StorageError:
                    raise
                except Exception:
                    pending = guard.finish_observation(action, "unreadable", None)
            action = yield from _await_action(guard, pending)
        elif isinstance(action, _native.Delay):
            with contextlib.closing(action):
                yield sleep(action.seconds)
                pending = guard.resume_after(action)
            action = yield from _await_action(guard, pending)
        elif isinstance(action, _native.CallResult):
            if action.is_from_attempt and outcome is not None:
                return Finished(outcome.value, action.is_error, outcome)
            return Finished(action.result, action.is_error, None)
        elif isinstance(action, _native.UnknownCall):
            cause = outcome.error if outcome else None
            raise _build_unknown_error(action, log_path, unknown_class) from cause
        else:
            return Finished(None, False, outcome)


def _await_action(
    guard: _native.Guard, pending: _native.Pending[_native._Action]
) -> Steps[_native._Action]:
    try:
        action: _native._Action = yield pending
        return action
    except BaseException as error:
        # After a cancellation the dispatch is queued, and would look like a crash in the tool.
        with contextlib.suppress(Error):
            if not isinstance(error, Exception):
                if isinstance(action := pending.wait(), _native.Attempt):
                    action = guard.finish_attempt(action, "no_effect", "It never started.").wait()
                _release((action,))
        raise
    finally:
        pending.close()


def _release(step: tuple[Any, ...]) -> None:
    """Gives up the claim that an action holds, if nobody will carry it out."""
    if isinstance(step[0], _native.Attempt | _native.Probe | _native.Delay):
        step[0].close()


def _execute(attempt: Attempt) -> Steps[tuple[_native._Action, Outcome]]:
    guard, native = attempt.guard, attempt.native
    with contextlib.closing(native):
        current_attempt.set(attempt)
        try:
            outcome = yield from with_operation(attempt.operation, attempt.tool.run(attempt))
        except GeneratorExit:
            raise
        except BaseException as error:
            outcome = attempt.classify(error)
        finally:
            current_attempt.set(attempt.parent)
        if outcome.kind == "cancelled" and outcome.error is not None:
            with contextlib.suppress(Error):
                guard.finish_attempt(native, outcome.kind, outcome.value).wait()
            raise outcome.error
        try:
            pending = guard.finish_attempt(native, outcome.kind, outcome.value)
        except (TypeError, ValueError) as error:
            outcome = Outcome("unresolved", f"its result cannot be stored: {error}", error=error)
            pending = guard.finish_attempt(native, outcome.kind, outcome.value)
    unsynced = attempt.tool.unsynced
    if unsynced is not None and outcome.kind == "returned" and (staged := pending.take_staged()):
        unsynced.append(pending)
        return staged[0], outcome
    return (yield from commit(pending)), outcome


def with_operation(operation: _native.Operation, steps: Steps[T]) -> Steps[T]:
    outer = current_operation.get()
    current_operation.set(operation)
    try:
        return (yield from steps)
    finally:
        current_operation.set(outer)


class _UncancellableTask(asyncio.Task[Any]):
    """`asyncio.run` cancels every task as it ends, shielded or not, and then waits for them."""

    def cancel(self, msg: Any = None) -> bool:
        return False


# An event loop keeps only weak references to its tasks.
_shielded_tasks: set[asyncio.Task[Any]] = set()


def shield(steps: Steps[T], discard: Callable[[T], None] | None = None) -> Steps[T]:
    """Runs `steps` to their end even if the caller is cancelled; `discard` gets that value."""

    def discard_result(task: asyncio.Task[T]) -> None:
        if not task.cancelled() and task.exception() is None and discard is not None:
            discard(task.result())

    async def run_shielded() -> T:
        task: asyncio.Task[T] = _UncancellableTask(drive(steps))
        _shielded_tasks.add(task)
        task.add_done_callback(_shielded_tasks.discard)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(discard_result)
            raise

    value: T = yield Step(lambda: block(steps), run_shielded)
    return value


def _build_unknown_error(
    call: _native.UnknownCall, log_path: str, unknown_class: type[OutcomeUnknown]
) -> OutcomeUnknown:
    session, call_id = call.session, call.call_id
    subject = f"call {call_id!r} to {call.tool}({str(call.args)[:200]}) in session {session!r}"
    why = "was interrupted" if call.cause is None else f"ended in {call.cause}"
    # With `=`, a value that begins with a dash is not taken for an option.
    command = shlex.join(
        ["keelog", "settle", log_path, f"--session={session}", f"--call={call_id}"]
    )
    message = (
        f"{subject} {why}, so it may or may not have taken effect. Find out, then close it with "
        f"log.settle({session!r}, {call_id!r}, result=…), error=… or unknown=True; or with "
        f"`{command} --result JSON`"
    )
    if call.is_settled:
        message = f"{subject} was settled as unknown, so its key never runs again; use another key"
    error = unknown_class(message, session, call_id, call.tool, call.args)
    error.is_settled = call.is_settled
    return error
