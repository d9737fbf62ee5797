"""Maps one invocation of a graph, with its subgraphs, to one turn of its thread's session."""

from __future__ import annotations

import threading
from weakref import WeakKeyDictionary

from .._guard import Turn, TurnOptions
from .._io import Steps
from .._log import Log
from ._context import NodeContext
from ._legacy import LegacyRecords


class Invocation:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._legacy: LegacyRecords | None = None
        self._has_begun = False
        self.guard = turn.guard
        self.call_ids: set[str | None] = set()
        """Those of the calls that have passed through a guard."""

    @property
    def legacy(self) -> LegacyRecords:
        if self._legacy is None:
            self._legacy = LegacyRecords(self.guard)
        return self._legacy

    def begin_turn(self, options: TurnOptions, *, reads_history: bool) -> Steps[Turn]:
        """Two guards in one graph share the turn, each with its own `options`."""
        turn = self._turn if options == self._turn.options else self._turn.with_options(options)
        if reads_history or not self._has_begun:
            yield from turn.begin()
            self._has_begun = True
        return turn


_lock = threading.Lock()
_invocations: WeakKeyDictionary[object, dict[tuple[Log, str], Invocation]] = WeakKeyDictionary()


def get_invocation(
    context: NodeContext, log: Log, session: str, options: TurnOptions
) -> Invocation:
    with _lock:
        invocations = _invocations.setdefault(context.root_key, {})
        if (log, session) not in invocations:
            invocations[log, session] = Invocation(Turn(log, session, options))
        return invocations[log, session]
