"""What the log reports: plans, receipts and the like."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from . import _native

Event: TypeAlias = dict[str, Any]
"""An event in its JSON form."""

Mode: TypeAlias = Literal["replay_safe", "idempotent", "reconcile", "never_auto_retry"]
"""What a tool promises about a second attempt."""

Progress: TypeAlias = Callable[[int, int], object] | None
"""Is told how many steps are done, and of how many."""


class Ack(NamedTuple):
    """The receipt for one event. A duplicate dispatch is no leave to run the tool."""

    seq: int
    operation_id: str | None
    duplicate: bool


@dataclass(frozen=True)
class Unanswered:
    """A call that has no result."""

    run: str
    call_id: str
    seq: int
    tool: str
    args: Any
    status: Literal["definitely_not_dispatched", "indeterminate", "parked", "paused"]
    reason: str
    operation_id: str | None
    mode: Mode | None
    retries: int
    evidence: Any
    hidden: bool
    cause: str | None = field(default=None, kw_only=True)
    """The exception that ended its last attempt; `None` if it is running or its process died."""
    key_session: str | None = field(default=None, kw_only=True)
    """For a call to a keyed tool, the session that holds its key."""


@dataclass(frozen=True)
class SideEffect:
    """A call that ran, or may have, in a part of the history that the model no longer sees."""

    run: str
    call_id: str
    tool: str
    args: Any
    has_result: bool


@dataclass(frozen=True)
class Fork:
    """`at` is the last `seq` inherited; `side_effects` are the parent's later calls."""

    at: int
    side_effects: list[SideEffect]


@dataclass(frozen=True)
class Vacuumed:
    """`kept_for_forks` are deleted sessions whose events a surviving fork inherits."""

    bytes_removed: int
    kept_for_forks: list[str]
    bytes_freed: int = 0


@dataclass(frozen=True)
class SessionInfo:
    """What the index knows of a session. `last_ts` is Unix time in milliseconds."""

    name: str
    events: int
    runs: int
    last_ts: int | None
    is_interrupted: bool


@dataclass(frozen=True)
class Verified:
    """What `verify` read. `blocked` has the reason of each session that cannot be resumed."""

    tail: str
    has_gap: bool
    segments: int
    sessions: int
    events: int
    blocked: dict[str, str]


@dataclass(frozen=True)
class Backup:
    """With `has_gap`, the source was not closed, so the copy opens with a gap."""

    bytes: int
    has_gap: bool


@dataclass(frozen=True)
class Repaired:
    """How many events were salvaged, where the source is bad, and what each session lost."""

    events: int
    bad_places: list[dict[str, Any]]
    losses: list[dict[str, Any]]
    has_unknown_losses: bool
    presumed_deleted: list[str]
    has_gap: bool


class Plan:
    """A session's state. `str(plan)` tells a person what blocks it, and what to do."""

    def __init__(self, native: _native.Plan) -> None:
        self._native = native
        self.session = native.session
        self.last_seq = native.last_seq
        self.blocked = native.blocked
        """Why the session cannot be resumed as it is, or `None` if it can."""
        self.needs_fork = native.needs_fork
        """Whether no event can lift the block."""

    @cached_property
    def environment(self) -> Any:
        """What its last run recorded."""
        return self._native.environment()

    @cached_property
    def unanswered(self) -> list[Unanswered]:
        """The calls that need a result."""
        return [Unanswered(**call) for call in self._native.unanswered()]

    def as_dict(self) -> dict[str, Any]:
        """What `keelog plan --json` prints: every decision, the replay and the digests."""
        return self._native.as_dict()

    def __str__(self) -> str:
        return str(self._native)

    def __repr__(self) -> str:
        return f"<Plan of {self.session!r}: {self.blocked or 'replayable'}>"


@dataclass(frozen=True)
class Recovery:
    """`tail` is `clean`, `torn`, `damaged_tail` or `live`. With a gap, no tool can run."""

    tail: str
    has_gap: bool
    interrupted: list[Plan]


def recovery_of(tail: str, has_gap: bool, plans: list[_native.Plan]) -> Recovery:
    return Recovery(tail, has_gap, [Plan(plan) for plan in plans])


def plan(events: Iterable[Mapping[str, Any]]) -> Plan:
    """Plans one session from all of its events, with no log."""
    return Plan(_native.plan(list(events)))


def replay(events: Iterable[Mapping[str, Any]]) -> list[Event]:
    """What a model is to be shown of one session, given all of its events."""
    return _native.replay(list(events))
