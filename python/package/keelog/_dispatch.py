"""Waits for the dispatch of a call in a run, and records how its attempt ended."""

from __future__ import annotations

import contextlib
import os

from . import _native
from ._errors import Error, OutcomeUnknown, UnstorableResult
from ._io import Steps, commit
from ._outcome import Outcome


def generate_call_id() -> str:
    return f"call_{os.urandom(8).hex()}"


def await_dispatch(pending: _native.Pending[_native.Dispatched]) -> Steps[_native.Dispatched]:
    try:
        dispatched: _native.Dispatched = yield pending
        return dispatched
    except BaseException as error:
        # After a cancellation the dispatch is queued, and would look like a crash in the tool.
        if not isinstance(error, Exception):
            with contextlib.suppress(Error):
                pending.wait().finish("no_effect", "It never started.").wait()
        raise
    finally:
        pending.close()


def record_outcome(dispatched: _native.Dispatched, session: str, outcome: Outcome) -> Steps[bool]:
    """Releases the call. Returns whether it is complete; if not, its cause has been recorded."""
    try:
        if outcome.kind == "cancelled":
            with contextlib.suppress(Error):
                dispatched.finish(outcome.kind, outcome.value).wait()
            return False
        try:
            pending = dispatched.finish(outcome.kind, outcome.value)
        except (TypeError, ValueError) as error:
            cause = f"its result cannot be stored: {error}"
            with contextlib.suppress(Error):
                yield from commit(dispatched.finish("unresolved", cause))
            operation = dispatched.operation
            raise build_unknown_error(
                operation, session, f"ran, but {cause}", UnstorableResult
            ) from error
        return (yield from commit(pending))
    finally:
        dispatched.abandon()


def build_unknown_error(
    operation: _native.Operation,
    session: str,
    reason: str,
    error_class: type[OutcomeUnknown] = OutcomeUnknown,
) -> OutcomeUnknown:
    call_id = operation.call_id
    message = (
        f"call {call_id!r} to {operation.tool} {reason}. The call is indeterminate; close it with "
        f"log.settle({session!r}, {call_id!r}, result=…), error=… or unknown=True"
    )
    return error_class(message, session, call_id, operation.tool, operation.args)
