"""Tells the session of an outer call about an effect that its tool has in another session."""

from __future__ import annotations

from .._actions import Attempt, ToolSpec
from .._guard import Turn
from .._guard_types import CallRequest
from .._io import Steps
from .._outcome import Outcome
from ._context import ToolCallContext

_TOOL = "keelog.nested"


def record_in_enclosing_sessions(context: ToolCallContext, turn: Turn) -> Steps[None]:
    """Nests one call, with the note `session`, in each outer call, so the core never retries it."""
    outer = context
    while outer.enclosing is not None:
        outer = outer.enclosing
        if outer.turn is None or (parent := outer.operation_id) is None:
            continue
        if (outer.turn.log, outer.turn.session) != (turn.log, turn.session):
            arguments = {"session": turn.session, "tool": context.tool_name}
            notes = {**outer.notes, "session": turn.session}
            request = CallRequest("nested", _TOOL, arguments, f"{parent}:nested", notes, parent)
            yield from outer.turn.run_call(request, ToolSpec(_return_nothing, "idempotent"))


def _return_nothing(attempt: Attempt) -> Steps[Outcome]:
    yield from ()
    return Outcome("returned")
