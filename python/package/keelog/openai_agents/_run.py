"""One run of the SDK as one turn of a session: which call is which, and what the model has seen."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from agents import Agent

from .. import _native
from .._actions import Attempt, Finished, ToolSpec
from .._errors import Blocked, Busy, Error, with_code
from .._guard import DENIAL_HEADING, Turn, TurnOptions, format_notice
from .._guard_types import CallRequest, Visibility
from .._io import drive
from .._log import Log
from .._native import CallRecord
from . import _sdk
from ._errors import Refused
from ._history import History, Snapshot
from ._items import (
    ARGUMENT_KEYS,
    Item,
    build_recovered_items,
    compute_digest,
    compute_recovered_id,
    find_call_state,
    format_recorded_output,
    get_call_item,
    is_same_call,
    match_records,
)
from ._visibility import ModelInput

T = TypeVar("T")

_UNFINISHED = ("running", "open", "paused")
_ANY_RUN = 0
_CONTINUE = "continue with Runner.run(agent, [], session=session)"

_enclosing_call: ContextVar[tuple[Run, Attempt] | None] = ContextVar("keelog.call", default=None)
# By a call's log, session and identity, the run that is expected to store its output.
_owners: weakref.WeakValueDictionary[tuple[object, str | None], Run] = weakref.WeakValueDictionary()


class SessionState:
    """What a `Session` shares with its guarded tools."""

    def __init__(
        self,
        log: Log,
        name: str,
        options: TurnOptions,
        find_tool: Callable[[Run, CallRecord], Awaitable[ToolSpec | None]],
        is_store_only: bool,
    ) -> None:
        self.is_store_only = is_store_only
        self.key = log, name
        self.name = name
        self.options = options
        self.find_tool = find_tool
        self.history = History(log, name)
        self.agents_by_name: dict[str, list[Agent[Any]]] = {}
        self.is_closed = False
        self._standalone_run: Run | None = None

    def get_run(self, *, is_new_turn: bool = False) -> Run:
        """The current run. Outside the SDK's `Runner`, each read of the history starts one."""
        if self.is_closed:
            raise with_code("handle_closed", RuntimeError(f"session {self.name!r} is closed"))
        if (scope := _sdk.get_run_scope()) is None:
            run = self._standalone_run
            if run is None or is_new_turn or run.root is not run:
                run = self._standalone_run = Run(self, None)
            return run
        runs = get_runs(scope)
        if self.key not in runs:
            runs[self.key] = Run(self, scope, is_first_in_scope=not runs)
        return runs[self.key]


class Run:
    def __init__(
        self, session: SessionState, scope: _sdk.RunScope | None, *, is_first_in_scope: bool = False
    ) -> None:
        self.session = session
        self.scope = scope
        self.is_first_in_scope = is_first_in_scope
        self.context = _sdk.get_run_context() if scope else None
        self._deferred_error: Error | None = None
        self._identities: list[tuple[str, str]] = []
        """The `call_id` and the identity of each call that this run has made."""
        self._batch: tuple[object, set[str | None]] = None, set()
        """The model's last input, and the identities of the calls in its response."""
        self._attempts: set[Attempt] = set()
        self._has_begun = False
        self._begin_lock = asyncio.Lock()
        # A run inside a tool shares the turn of that tool's call.
        enclosing = get_enclosing_call()
        is_nested = enclosing is not None and enclosing[0].session.key == session.key
        self.root: Run = enclosing[0].root if enclosing and is_nested else self
        self.turn: Turn = self.root.turn if is_nested else Turn(*session.key, session.options)
        self._restored_calls = _sdk.get_call_states(self.context) if self.context else {}
        """The calls of the `RunState` that this run resumes."""
        self._marker: _sdk.RunMarker | None = None
        """`None` until this run, or the one that it resumes, has read the history."""
        if self.context and not is_nested:
            self._marker = _sdk.get_restored_marker(self.context, session.name)
        self._may_be_stale = self._marker is not None or (is_nested and bool(self._restored_calls))
        if self._marker is not None and self._marker.has_failed:
            self._deferred_error = Refused(
                f"this RunState has keelog's error in place of a call's result; {_CONTINUE}"
            )
        session_ts = self._marker.session_ts if self._marker else 0
        if session_ts and session.history.is_deleted_since(session_ts):
            self._deferred_error = Refused(
                f"session {session.name!r} has been deleted since this RunState was saved, so "
                "the effects of an earlier resume are unknown; start a new run"
            )

    def is_active(self) -> bool:
        return self.scope is None or not self.scope.is_closed()

    @contextlib.contextmanager
    def enter_attempt(self, attempt: Attempt) -> Iterator[None]:
        token = _enclosing_call.set((self, attempt))
        self._attempts.add(attempt)
        try:
            yield
        finally:
            self._attempts.discard(attempt)
            _enclosing_call.reset(token)

    def defer_error(self, error: Error) -> None:
        """The SDK makes an output of `error`, so the next hook raises it, as does any resume."""
        self.root._deferred_error = error
        if self.root.context:
            _sdk.mark_failed(self.root.context, self.session.name)

    def raise_deferred_error(self) -> None:
        if self.root._deferred_error is not None:
            raise self.root._deferred_error

    async def begin(self) -> None:
        """Waits for the calls of other turns, once: the model sees only the first read."""
        if self.root is not self or self._has_begun:
            return
        async with self._begin_lock:
            if self._has_begun:
                return
            await drive(self.turn.begin())
            await self._close_open_calls()
            if self._restored_calls:
                await self._infer_marker()
                # The history cannot be loaded later, while one of the restored calls is running.
                await self.read_stored()
            self._has_begun = True

    async def _infer_marker(self) -> None:
        """For a state from release 0.1.0, or from the session that this one is a fork of."""
        if self.context and not _sdk.has_marker(self.context, self.session.name):
            seqs = await self._read_when_unblocked(self.session.history.load_call_seqs)
            if stored_ids := self._restored_calls.keys() & seqs.keys():
                self._marker = _sdk.RunMarker(_ANY_RUN, min(seqs[it] for it in stored_ids))
                self._may_be_stale = True

    def _create_marker(self) -> None:
        effects = self.turn.guard.list_calls("effects", None, 1)
        run_id = 1 + int.from_bytes(os.urandom(6), "big")
        requires_guard = self.is_first_in_scope and not self.session.is_store_only
        effect_seq = effects[0].seq if effects else 0
        self._marker = _sdk.RunMarker(run_id, effect_seq, requires_guard=requires_guard)
        self._save_marker()

    def _save_marker(self) -> None:
        """A new session has no `ts` until its first items are stored."""
        if self.context and self._marker and not self._marker.session_ts:
            self._marker = self._marker._replace(session_ts=self.session.history.get_last_ts())
            _sdk.set_marker(self.context, self.session.name, self._marker)

    async def _close_open_calls(self) -> None:
        for record in self.turn.guard.list_calls("unfinished"):
            if record.state == "open":
                await self.close_call(record, await self.session.find_tool(self, record))

    async def close_call(self, record: CallRecord, tool: ToolSpec | None) -> Finished:
        return await drive(self.turn.close_call(record, tool))

    def find_record(self, call_id: str) -> CallRecord | None:
        identity = dict(self._identities).get(call_id)
        return self.turn.guard.find_call(identity) if identity else None

    async def run_call(
        self, name: str, call: Item, notes: dict[str, Any], tool: ToolSpec, *, is_paused: bool
    ) -> Finished:
        """`is_paused` says that the SDK is about to continue the call's nested run."""
        self.raise_deferred_error()
        if self._marker or self._restored_calls or not self.scope:
            await self.begin()
        marker = self.root._marker
        if marker is None and self.root.scope is not None:
            raise Refused(
                f"tool {name!r} is guarded by session {self.session.name!r}, which this run "
                "does not use; pass that session to Runner.run, or guard the agent with its own"
            )
        # A tool may have caught the `OutcomeUnknown` of a call inside it.
        await self._close_open_calls()
        enclosing = get_enclosing_call()
        parent = enclosing[1].operation.id if enclosing and enclosing[0].root is self.root else None
        if call["call_id"] in self._restored_calls:
            may_be_unstored = notes.get("may_be_final", False)
            identity = await self._identify_restored_call(call, parent, may_be_unstored, is_paused)
        else:
            identity = os.urandom(12).hex()
        if marker is not None:
            notes = {**notes, "run_id": marker.run_id}
            if self._may_be_stale and tool.mode != "replay_safe" and not tool.is_keyed:
                self._check_not_stale(marker, call["call_id"], identity, parent)
        self._identities.append((call["call_id"], identity))
        if self.scope is not None:
            _owners[self.session.key, identity] = self.root
        item = dict(call)
        args = item.pop(ARGUMENT_KEYS[call["type"]])
        request = CallRequest(
            call["call_id"] or "call", name, args, identity, {"item": item, **notes}, parent
        )
        if self.scope is not None:
            await self._deny_unseen_duplicate(request, tool, self.scope.get_model_input())
        return await drive(self.turn.run_call(request, tool))

    async def _deny_unseen_duplicate(
        self, request: CallRequest, tool: ToolSpec, model_input: list[Item] | None
    ) -> None:
        """`model_input` is `None` until a resumed run calls its model."""
        if self._batch[0] is not model_input:
            self._batch = model_input, set()
        batch, marker = self._batch[1], self.root._marker
        batch.add(request.identity)

        def get_visibility(record: CallRecord) -> Visibility:
            if record.identity in batch:
                return "concurrent"
            items = model_input
            if items is None:
                call_id = get_call_item(record)["call_id"]
                if any(map(self._is_hidden, (call_id, compute_recovered_id(record)))):
                    return "unseen"
                is_own = marker and marker.run_id in (_ANY_RUN, record.notes.get("run_id"))
                is_answered = self._restored_calls.get(call_id)
                if is_own and is_answered is not None:
                    return "seen" if is_answered else "concurrent"
                items = self.context.turn_input if self.context else []
            return "seen" if ModelInput(items).has_result(record) else "unseen"

        found = self.turn.guard.find_unseen_duplicate(request, tool.get_policy(), get_visibility)
        if found is not None:
            calls = [(found.tool, found.args, format_recorded_output(found))]
            await drive(self.turn.deny_call(request, format_notice(DENIAL_HEADING, calls)))

    def save_hidden_ids(self, model_input: list[Item], unfiltered: list[Item]) -> None:
        """A `RunState` lacks the model's input, so it carries the calls that were not in it."""
        if self.context:
            records = self.root._iterate_own_calls()
            call_ids = ModelInput(model_input).list_hidden_ids(unfiltered, records)
            _sdk.set_hidden_ids(self.context, self._get_hidden_owner(), call_ids)

    def _is_hidden(self, call_id: str) -> bool:
        context = self.context
        return context is not None and _sdk.is_hidden_id(context, self._get_hidden_owner(), call_id)

    def _get_hidden_owner(self) -> str:
        """A tool may pass its own context to a nested run, or to that of another session."""
        return compute_digest(self.session.name, self.root is self)

    async def _identify_restored_call(
        self, call: Item, parent: str | None, may_be_unstored: bool, is_paused: bool
    ) -> str:
        """A `RunState` can be resumed more than once, and then makes its pending calls again."""
        guard, args = self.turn.guard, call[ARGUMENT_KEYS[call["type"]]]
        refusal = Refused(
            f"call {call['call_id']!r} has run, and session {self.session.name!r} has gone on "
            f"since this RunState was saved; {_CONTINUE}"
        )

        def is_match(record: CallRecord) -> bool:
            is_same_patch = call["type"] != "apply_patch_call" or record.args == args
            return is_same_patch and is_same_call(get_call_item(record), call)

        for record in reversed(guard.list_calls("undelivered")):
            if record.identity is not None and record.parent == parent and is_match(record):
                # The SDK would continue the nested run, whatever this call returned.
                if is_paused and record.state != "paused":
                    raise refusal
                return record.identity
        # A model may repeat a call's id and arguments, so each occurrence has an index.
        digest = compute_digest(call["call_id"], call.get("name"), call.get("operation"), parent)
        digest = compute_digest(digest, call.get("arguments"), call.get("input"))
        index = next(it for it in itertools.count() if not guard.find_call(f"{digest}:{it}"))
        # After `pop_item`, or a later call with its id, a finished call appears unanswered.
        completed = (it for it in self._iterate_own_calls() if it.state == "completed")
        if any(it.parent == parent and is_match(it) for it in completed):
            raise refusal
        items = [] if parent else (await self.read_stored()).items
        state = find_call_state(items, call)
        if state == "answered":
            raise refusal
        if state == "absent":
            if index > 0 or is_paused or any(map(is_match, guard.list_calls("legacy"))):
                raise refusal
            if parent is None and not (may_be_unstored and items):
                raise Refused(
                    f"session {self.session.name!r} does not have call {call['call_id']!r} of this "
                    f"RunState; resume it with its own session and guarded agent, or {_CONTINUE}"
                )
        return f"{digest}:{index}"

    def _iterate_own_calls(self) -> Iterator[CallRecord]:
        """Those of the run that this one resumes, and of its earlier resumes, newest first."""
        marker, before_seq = self._marker, None
        while marker and (page := self.turn.guard.list_calls("all", before_seq, 16)):
            for record in reversed(page):
                if record.seq <= marker.effect_seq:
                    return
                if (record.notes or {}).get("run_id") == marker.run_id:
                    yield record
            before_seq = page[0].seq

    def _check_not_stale(
        self, marker: _sdk.RunMarker, call_id: str, identity: str, parent: str | None
    ) -> None:
        """A resumed run read its history before this turn began, so the core cannot check it."""
        guard, is_restored = self.turn.guard, call_id in self._restored_calls
        record = guard.find_call(identity)
        if record is not None and record.state not in ("paused", "no_effect"):
            return
        identities = {it for _, it in self._identities}

        def is_known(effect: CallRecord) -> bool:
            is_own = marker.run_id in (_ANY_RUN, effect.notes.get("run_id"))
            if effect.parent != parent:
                return is_own or parent is not None
            is_answered = self._restored_calls.get(get_call_item(effect)["call_id"])
            # The restored calls of one batch have no outputs until all of them have run.
            is_seen = is_answered is not None if is_restored else bool(is_answered)
            return effect.identity in identities or (is_own and is_seen)

        effects = guard.list_calls("effects", None, 1)
        while effects and effects[0].seq > marker.effect_seq:
            if not is_known(effects[0]):
                message = (
                    f"session {self.session.name!r} has a call to {effects[0].tool!r} that this "
                    "RunState has no result for: it is from another run, or the state was "
                    f"interrupted or resumed before; {_CONTINUE}"
                )
                raise with_code("stale_turn", Busy(message))
            effects = guard.list_calls("effects", effects[0].seq, 1)
        # The core finds any later effect of another turn.
        self._may_be_stale = is_restored

    def _get_owner(self, record: CallRecord) -> Run | None:
        owner = _owners.get((self.session.key, record.identity))
        return owner if owner is not None and owner.is_active() else None

    def read_stored(self) -> Awaitable[Snapshot]:
        return self._read_when_unblocked(self.session.history.read)

    async def _read_when_unblocked(self, read: Callable[[_native.Guard], Awaitable[T]]) -> T:
        while True:
            try:
                return await read(self.turn.guard)
            except Blocked:
                records = list(filter(_is_blocking, self.turn.guard.list_calls("unfinished")))
                owners = [self._get_owner(record) for record in records]
                if not records or self.root is not self or self in owners:
                    raise
            # Another turn has dispatched a call. Waiting for it as this turn would hide that.
            await Run(self.session, None).begin()

    async def read_items(self) -> list[Item]:
        """The stored items, and then the calls that the SDK has not stored."""
        guard = self.turn.guard
        await self.begin()
        if self._marker is None and self.scope and self.root is self:
            self._create_marker()
        while True:
            version, items = await self.read_stored()
            records = guard.list_calls("undelivered")
            if version == guard.get_history_version():
                break
        shown = _select_shown(records, lambda it: self._get_owner(it) is not self.root)
        return items + build_recovered_items(shown, items) if shown else items

    async def store_items(self, items: list[Item]) -> None:
        """Stores `items`, after the calls that no run is going to store."""
        guard, encoded = self.turn.guard, _native.Encoded(items)
        delivered: list[CallRecord] = []
        if records := guard.list_calls("undelivered"):
            delivered = match_records(self._select_storable(records), items)
            delivered += _select_subsumed(records, delivered)
            delivered_seqs = {record.seq for record in delivered}
            rest = [record for record in records if record.seq not in delivered_seqs]
            lost = _select_shown(rest, lambda it: self._get_owner(it) is None)
            if lost and not any(map(_is_blocking, records)):
                recovered = build_recovered_items(lost, (await self.read_stored()).items)
                encoded = _native.Encoded(recovered + items)
                delivered += lost + _select_subsumed(rest, lost)
        if items or delivered:
            await self.session.history.append(guard, encoded, delivered)
            if self._deferred_error is None:
                self._save_marker()

    def _select_storable(self, records: list[CallRecord]) -> list[CallRecord]:
        return [
            record
            for record in records
            if record.state not in _UNFINISHED
            and self._get_owner(record) in (None, self.root)
            and (record.parent is None or self.root is not self)
        ]


def get_runs(scope: _sdk.RunScope) -> dict[object, Run]:
    """By the key of each session that `scope` has used."""
    runs: dict[object, Run] = scope.get_attributes().setdefault("keelog_runs", {})
    return runs


def get_enclosing_call() -> tuple[Run, Attempt] | None:
    """A task that a tool started keeps the tool's context after the attempt has ended."""
    enclosing = _enclosing_call.get()
    return enclosing if enclosing and enclosing[1] in enclosing[0]._attempts else None


def _is_blocking(record: CallRecord) -> bool:
    return record.state in ("running", "open")


def _select_subsumed(records: list[CallRecord], calls: list[CallRecord]) -> list[CallRecord]:
    """The finished records inside the successful `calls`, whose results replace theirs."""
    successes = [call for call in calls if call.state == "completed" and not call.is_error]
    identities = {call.identity for call in successes}
    operation_ids = {call.operation_id for call in successes}
    subsumed = []
    for record in records:
        # Release 0.1.0 ended a record at a pause, so the call continues in another.
        is_continued = record.state == "paused" and record.identity in identities
        if is_continued or (record.parent is not None and record.parent in operation_ids):
            operation_ids.add(record.operation_id)
            if is_continued or record.state not in _UNFINISHED:
                subsumed.append(record)
    return subsumed


def _select_shown(
    records: list[CallRecord], is_eligible: Callable[[CallRecord], bool]
) -> list[CallRecord]:
    """The finished calls that the model must be told of."""
    hidden = {record.seq for record in _select_subsumed(records, records)}
    excluded_ids, shown = set(), []
    for record in records:
        if not is_eligible(record) or (record.parent and record.parent in excluded_ids):
            excluded_ids.add(record.operation_id)
        elif record.state not in _UNFINISHED and record.seq not in hidden:
            shown.append(record)
    return shown
