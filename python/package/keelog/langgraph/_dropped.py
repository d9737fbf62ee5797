"""Finds the calls whose results a graph has dropped.

New input after a crash drops the step that was running. Time travel, or a simultaneous invocation,
leaves calls on another branch of the checkpoints. A model knows nothing of either. A call that is
denied with a notice of such calls has the note `tells`, which lists their seqs.
"""

from __future__ import annotations

import itertools
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator

from .._actions import Attempt, ToolSpec
from .._guard import Policy, Turn
from .._io import Steps
from .._native import CallRecord
from .._outcome import Outcome
from ._context import NodeContext, ToolCallContext
from ._invocation import Invocation
from ._messages import find_reply, is_answered, list_result_indexes
from ._private_api import has_failed_task, has_handled_error
from ._results import get_recorded_content
from ._run_state import get_run_state

_MAX_UNSEEN_CALLS = 100
_MAX_NOTICES = 20
_MAX_CACHED_ANCESTRIES = 10_000

# Whether a task's writes reached a later checkpoint: by the task's id, and that checkpoint's id.
_ancestry_cache: OrderedDict[tuple[str, str], bool] = OrderedDict()
_ancestry_lock = threading.Lock()


def close_call(turn: Turn, policy: Policy, record: CallRecord) -> Steps[None]:
    """Only the graph can run a tool, so a dropped call is observed, but never retried."""
    observer = policy.observers.get(record.tool)
    tool = ToolSpec(_refuse_attempt, "reconcile", observer=observer) if observer else None
    yield from turn.close_call(record, tool)


def _refuse_attempt(attempt: Attempt) -> Steps[Outcome]:
    raise AssertionError("the core never retries a call whose mode is reconcile")


def close_dropped_calls(turn: Turn, policy: Policy, context: NodeContext) -> Steps[None]:
    for record in turn.guard.list_calls("unfinished"):
        if _get_earlier_step(record, context) is not None:
            yield from close_call(turn, policy, record)


def list_unseen_calls(invocation: Invocation, context: NodeContext) -> Steps[list[CallRecord]]:
    """Returns the dropped results of which this agent has had no notice, oldest first."""
    guard = invocation.guard
    seqs = yield from _find_newly_dropped(invocation, context)
    notices = [
        (notice, {invocation.legacy.seqs.get(key, key) for key in notice.notes.get("tells", ())})
        for notice in guard.list_calls("denied", None, _MAX_NOTICES)
    ]
    seqs.update(seq for _, told_seqs in notices for seq in told_seqs if isinstance(seq, int))
    records = [record for seq in sorted(seqs) for record in guard.list_calls("all", seq + 1, 1)]
    unseen = {it.seq: it for it in records if not context.is_active(it.notes)}
    for notice, told_seqs in reversed(notices):
        is_relevant = not told_seqs.isdisjoint(unseen) and _is_addressed(notice, context)
        if is_relevant and not (yield from _is_dropped(notice, context)):
            unseen = {seq: record for seq, record in unseen.items() if seq not in told_seqs}
    return list(unseen.values())


def _get_earlier_step(record: CallRecord, context: NodeContext) -> str | None:
    """Returns the checkpoint id of the record's step, unless the graph is still at that call."""
    notes = record.notes
    if not isinstance(notes, dict) or "steps" not in notes:
        raise context.build_refusal("another framework uses its session; set session_prefix")
    if context.is_active(notes):
        return None
    if context.is_other_attempt(notes):
        return str(notes["steps"][notes["graph"]][0])
    namespace = context.find_divergence(notes)
    return None if namespace is None else str(notes["steps"][namespace][0])


def _iterate_effects(invocation: Invocation) -> Iterator[CallRecord]:
    """Yields the completed calls with an effect, newest first."""
    before_seq, limit = None, 2
    while page := invocation.guard.list_calls("effects", before_seq, limit):
        completed = (record for record in reversed(page) if record.state == "completed")
        yield from (record for record in completed if "session" not in (record.notes or ()))
        before_seq, limit = page[0].seq, 2 * limit


def _find_newly_dropped(invocation: Invocation, context: NodeContext) -> Steps[set[int]]:
    """Stops at the last step that was kept, since its calls have checked the earlier ones."""
    steps = (
        (_get_earlier_step(record, context), record) for record in _iterate_effects(invocation)
    )
    seqs: set[int] = set()
    for _, step in itertools.groupby((it for it in steps if it[0]), key=lambda it: it[0]):
        earlier_count = len(seqs)
        for _, record in step:
            if (yield from _is_dropped(record, context)):
                seqs.add(record.seq)
        if len(seqs) == earlier_count or len(seqs) >= _MAX_UNSEEN_CALLS:
            break
    return seqs


def _is_dropped(record: CallRecord, context: NodeContext) -> Steps[bool]:
    notes, seen_seqs = record.notes, get_run_state(context.runs[0]).seen_seqs
    if context.is_other_attempt(notes):
        return not _is_in_messages(record, context)
    if record.seq in seen_seqs or (namespace := context.find_divergence(notes)) is None:
        return False
    if (is_seen := _is_in_messages(record, context)) is None:
        is_seen = yield from _has_received_writes(context, namespace, *notes["steps"][namespace])
        if is_seen and record.parent is None:
            is_seen = not (yield from _has_subgraph_failed(record, context))
    if is_seen:
        seen_seqs.add(record.seq)
    return not is_seen


def _is_in_messages(record: CallRecord, context: NodeContext) -> bool | None:
    """Whether the state has the record's result. `None` if only the checkpoints can tell."""
    messages, notes = context.messages, record.notes
    if (index := find_reply(messages, notes["turn"].rpartition(":")[2])) is None:
        return None  # It is a subgraph's, was trimmed, is on another branch, or was never saved.
    if not is_answered(messages, index, notes["id"]):
        return False
    results = [messages[it] for it in list_result_indexes(messages, index, notes["id"])]
    content = get_recorded_content(record, context.saver)
    if content is None or any(result.content == content for result in results):
        return True
    # Middleware may have rewritten the result, or a handler may have reported an error instead.
    is_replaced = "replaceable" in notes or any(result.status == "error" for result in results)
    return False if is_replaced else None


def _has_received_writes(
    context: NodeContext, namespace: str, checkpoint_id: str, task_id: str
) -> Steps[bool]:
    """Follows the current checkpoint's ancestors to the one at which the task ran."""
    yield from context.wait_until_saved()
    current_id = child_id = context.steps[namespace][0]
    has_received = None
    while (
        has_received is None and (has_received := _ancestry_cache.get((task_id, child_id))) is None
    ):
        child = yield from context.load_checkpoint(namespace, child_id)
        parent = child.parent_config if child else None
        child_id = parent["configurable"]["checkpoint_id"] if parent else ""
        if child is None or child_id < checkpoint_id:  # Checkpoint ids increase with time.
            has_received = False
        elif child_id == checkpoint_id:
            # After new input, `update_state` or a fork, the step did not run to its end.
            has_received = child.metadata["source"] == "loop"
    with _ancestry_lock:
        _ancestry_cache[task_id, current_id] = has_received
        if len(_ancestry_cache) > _MAX_CACHED_ANCESTRIES:
            _ancestry_cache.popitem(last=False)
    return has_received


def _has_subgraph_failed(record: CallRecord, context: NodeContext) -> Steps[bool]:
    """A node or its error handler may have caught the exception, so that its own step ended."""
    failed_namespaces = get_run_state(context.runs[0]).failed_namespaces
    for namespace, (checkpoint_id, task_id) in record.notes["steps"].items():
        if namespace in failed_namespaces:
            return True
        if namespace != record.notes["graph"]:
            checkpoint = yield from context.load_checkpoint(namespace, checkpoint_id)
            if checkpoint is not None and has_handled_error(checkpoint, task_id):
                return True
        if namespace in context.steps:
            continue
        if (last := (yield from context.load_checkpoint(namespace, None))) is None:
            continue
        # `OutcomeUnknown` stops a subgraph at the call's step with no error. So does a handoff.
        is_last_step = namespace == record.notes["graph"] and last.checkpoint["id"] == checkpoint_id
        if has_failed_task(last) or (
            is_last_step and get_recorded_content(record, context.saver) is not None
        ):
            failed_namespaces.add(namespace)
            return True
    return False


def _is_addressed(notice: CallRecord, context: NodeContext) -> bool:
    """Whether a notice was for this agent, or for an earlier run of the same subgraph."""
    notes = notice.notes
    if isinstance(context, ToolCallContext) and notes["node"] != context.node:
        return False
    is_same_graph = _remove_task_ids(notes["graph"]) == _remove_task_ids(context.namespace)
    return is_same_graph and _get_earlier_step(notice, context) is not None


def _remove_task_ids(namespace: str) -> str:
    return re.sub(r":[^|]*|\|\d+(?=\||$)", "", namespace)
