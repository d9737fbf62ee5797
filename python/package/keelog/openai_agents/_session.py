"""The SDK's session protocol."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

from agents import Agent, RunContextWrapper, SessionSettings, TResponseInputItem

from .. import _errors, _native
from .._guard import FailsOn, Observer, OnUnknown, Policy, TurnOptions
from .._log import Log
from .._reports import Mode
from . import _sdk
from ._agents import AgentGuard, check_coverage, find_tool, has_guarded_tools
from ._errors import OutcomeUnknown, Refused
from ._run import Run, SessionState

A = TypeVar("A", bound=Agent[Any])


class Session(_sdk.CompactableSession):
    """A session in a keelog log. Pass it to `Runner.run`, with the agent that `guard` returns.

    `on_unknown` is what happens to a call that may have run and cannot be retried. `busy_timeout`
    limits the wait for another run's call, and `retry_delay` is the first backoff, both in seconds.
    With `store_only`, it accepts an agent whose tools it does not guard. Any number of these
    objects can share a log, and a `session_id`.
    """

    def __init__(
        self,
        log: Log,
        session_id: str,
        *,
        on_unknown: OnUnknown = "raise",
        busy_timeout: float | None = None,
        retry_delay: float | None = None,
        store_only: bool = False,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        self.session_id = session_id
        self.session_settings = _sdk.coerce_session_settings(session_settings or SessionSettings())
        options = TurnOptions(on_unknown, busy_timeout, retry_delay, OutcomeUnknown)
        self._log = log
        self._state = SessionState(log, session_id, options, find_tool, store_only)

    def guard(
        self,
        agent: A,
        modes: Mapping[str, Mode] | None = None,
        *,
        fails_on: FailsOn = (),
        observers: Mapping[str, Observer] | None = None,
        exempt: Iterable[str] = (),
    ) -> A:
        """A copy of the agent, and of those that it hands off to or calls, with crash-safe tools.

        `modes` has what tools promise about a second attempt; any other is never run twice.
        `fails_on` has the exceptions that prove that an attempt had no effect, for all tools or by
        name. `observers` look up whether a call took effect. The tools in `exempt` run unguarded.
        """
        policy = Policy(dict(modes or {}), fails_on, dict(observers or {}))
        exempt_names = frozenset([exempt] if isinstance(exempt, str) else exempt)
        return AgentGuard(self._state, policy, exempt_names).guard_root(agent)

    def _check_run(self, run: Run, wrapper: object, items: list[Any]) -> None:
        # A tool or a hook may use other sessions, but only after the SDK has used the run's own.
        if run.scope is None or not (run.is_first_in_scope or wrapper is not None):
            return
        if not self._state.is_store_only:
            check_coverage(run.scope, self._state)
        if items and _sdk.is_encrypted(items[-1]) and has_guarded_tools(run.scope):
            raise Refused(
                "a guard records calls in plaintext, so it cannot run under EncryptedSession; "
                "encrypt the log's volume, or use store_only=True with an unguarded agent"
            )

    # The SDK passes `wrapper` only if all four methods take it.
    async def get_items(
        self, limit: int | None = None, *, wrapper: RunContextWrapper[Any] | None = None
    ) -> list[TResponseInputItem]:
        """The last `limit` items, or all. A call that a crash left open is closed first."""
        count = _sdk.resolve_session_limit(limit, self.session_settings)
        self._report_limit(count)
        run = self._state.get_run(is_new_turn=True)
        run.raise_deferred_error()
        self._check_run(run, wrapper, [])
        items = await run.read_items()
        if items and _sdk.is_encrypted(items[-1]):
            self._check_run(run, wrapper, items)
        if count is not None and count >= 0:
            items = items[-count:] if count else []
        return _native.copy(items)

    async def add_items(
        self, items: list[TResponseInputItem], *, wrapper: RunContextWrapper[Any] | None = None
    ) -> None:
        """Stores the items, all or none, and returns once they are durable."""
        run, items = self._state.get_run(), list(items)
        run.raise_deferred_error()
        self._check_run(run, wrapper, items)
        if items:
            await run.store_items(items)

    async def pop_item(
        self, *, wrapper: RunContextWrapper[Any] | None = None
    ) -> TResponseInputItem | None:
        """Takes the last item out of the history, and returns it. It stays in the log."""
        run = self._state.get_run(is_new_turn=True)
        await run.begin()
        await run.store_items([])
        while True:
            version, items = await run.read_stored()
            if not items:
                return None
            try:
                await run.session.history.replace_suffix(
                    run.turn.guard, version, len(items) - 1, []
                )
            except _errors.Error as error:
                if error.code != "conflict":
                    raise
            else:
                return _native.copy(items[-1])  # type: ignore[no-any-return]

    async def _take_snapshot(self) -> tuple[list[Any], Callable[[int, list[Any]], Awaitable[bool]]]:
        run = self._state.get_run()
        version, items = await run.read_stored()

        async def replace_suffix(start: int, replacement: list[Any]) -> bool:
            # If another turn has changed the session or has a call open, a later turn compacts.
            with contextlib.suppress(_errors.Refused):
                await run.session.history.replace_suffix(
                    run.turn.guard, version, start, replacement
                )
                return True
            return False

        return _native.copy(items), replace_suffix

    async def _replace_items(self, items: list[Any]) -> None:
        run = self._state.get_run()
        history, guard = run.session.history, run.turn.guard
        # The SDK has just read the history, so the cache has the version that it compacted.
        version = history.get_cached_version() or guard.get_history_version()
        await history.replace_suffix(guard, version, 0, items)

    async def clear_session(self, *, wrapper: RunContextWrapper[Any] | None = None) -> None:
        """Deletes the session from the log. It is refused while a call is open or paused."""
        self._state.get_run()
        with contextlib.suppress(_errors.NoSuchSession):
            await self._log.delete.aio(self.session_id)

    def close(self) -> None:
        """Makes this object unusable. The log stays open."""
        self._state.is_closed = True
