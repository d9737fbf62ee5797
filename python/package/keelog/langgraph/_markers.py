"""Marks each dispatched call in its checkpoint, which may outlive the session that records it.

A marker is saved after the call's record and before its tool starts. So a marker with no record
means that the session was deleted, and a crash cannot produce one.
"""

from __future__ import annotations

import uuid
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from .._actions import Attempt, ToolSpec
from .._guard import Turn
from .._guard_types import CallRequest
from .._io import Step, Steps
from .._outcome import Outcome
from ._attempt import ToolRunner
from ._context import ToolCallContext, compute_digest
from ._private_api import IGNORED_CHANNEL
from ._results import is_restored

_KEY = "keelog.dispatched"


def run_marked_attempt(
    context: ToolCallContext, runner: ToolRunner, identity: str, attempt: Attempt
) -> Steps[Outcome]:
    checkpoint_id = context.steps[context.namespace][0]
    config = context.build_config(context.namespace, checkpoint_id)
    marker = {_KEY: [checkpoint_id, identity, context.tool_name, context.notes]}
    task_id = str(uuid.UUID(compute_digest(["keelog", identity])))
    arguments = config, [(IGNORED_CHANNEL, marker)], task_id
    try:
        yield Step(
            lambda: context.saver.put_writes(*arguments),
            lambda: context.saver.aput_writes(*arguments),
        )
    except Exception as error:
        refusal = context.build_refusal(f"the checkpointer failed with {error!r}")
        refusal.__cause__ = error
        return Outcome("no_effect", str(refusal), error=refusal)
    return (yield from runner.run_attempt(attempt))


def restore_deleted_calls(context: ToolCallContext, turn: Turn) -> Steps[None]:
    """Before a session's first call, records each call that its thread has a marker for.

    Such a record has no arguments and no result, and every rule about earlier calls applies to it.
    """
    if not all(map(is_restored, turn.guard.list_calls("all", None, 1))):
        return
    saver, config = context.saver, context.build_config(None, None)

    async def load_async() -> list[Any]:
        return [it async for saved in saver.alist(config) for it in _list_markers(saved)]

    try:
        markers = yield Step(
            lambda: [it for saved in saver.list(config) for it in _list_markers(saved)], load_async
        )
    except Exception as error:
        raise context.build_refusal(f"the checkpointer's list failed with {error!r}") from error
    for _, identity, tool_name, notes in sorted(markers, key=lambda marker: marker[:2]):
        if (record := turn.guard.find_call(identity)) is None or is_restored(record):
            notes = {**notes, "is_restored": True}
            request = CallRequest(notes["id"] or "call", tool_name, {}, identity, notes)
            yield from turn.run_call(request, ToolSpec(_report_deletion, "idempotent"))


def _list_markers(checkpoint: CheckpointTuple) -> list[Any]:
    values = (it[2] for it in checkpoint.pending_writes or () if it[1] == IGNORED_CHANNEL)
    return [value[_KEY] for value in values if isinstance(value, dict) and _KEY in value]


def _report_deletion(attempt: Attempt) -> Steps[Outcome]:
    yield from ()
    return Outcome("returned", "It was dispatched, and its record has been deleted since.")
