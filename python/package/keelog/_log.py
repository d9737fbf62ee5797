"""`Log`: the writer's handle."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import os
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, Literal, ParamSpec, TypeVar

from . import _native
from ._errors import Busy, Error, with_code
from ._formats import Format, plain
from ._handles import ProcessLocal, resolve_location
from ._io import SIGNAL_CHECK_SECONDS, Step, Steps, commit, io, work
from ._keyed import Key, KeyedTool, format_key, get_tool
from ._outcome import Exceptions
from ._reader import Reader, Stream, following, stream_plans
from ._recover import Recovered, Recovering, recover_all
from ._reports import (
    Ack,
    Event,
    Fork,
    Mode,
    Plan,
    Progress,
    Repaired,
    SideEffect,
    Vacuumed,
    recovery_of,
)
from ._session import NewRun, Run, Session

P = ParamSpec("P")
R = TypeVar("R")

_NOT_GIVEN: Any = object()
_SESSION_POLL_SECONDS = 0.01
# Unlike `Ack._make`, this runs no Python code, so no other thread sees the collector paused.
_make_ack = functools.partial(tuple.__new__, Ack)


class Log(Reader):
    """A log that is open for writing, in the directory `path` or at a `postgres://` URL.

    Threads and tasks can share it. Any number of processes can open it, and a forked child opens it
    again on its first use.

    `recovery` is what opening it found. `max_retries` bounds the retries of one call (default 3),
    and `leader_timeout` the seconds to wait for a stopped process that writes the files for this
    one, or for the database (default 30). The other options tune storage, and none weakens a
    promise.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        create: bool = True,
        max_retries: int | None = None,
        direct_io: bool = True,
        segment_bytes: int | None = None,
        checkpoint_bytes: int | None = None,
        leader_timeout: float | None = None,
    ) -> None:
        location, self.path = resolve_location(path)
        options = (max_retries, direct_io, segment_bytes, checkpoint_bytes, leader_timeout)
        native, found = _native.open_log(path, create, *options)
        handle = ProcessLocal(native, lambda: _native.open_log(location, False, *options)[0])
        self._handle = handle
        self._get_log: Callable[[], _native.Log] = handle.get
        self._get_reader = lambda: handle.get().reader()
        self.recovery = recovery_of(*found)

    @property
    def _log(self) -> _native.Log:
        return self._get_log()

    @classmethod
    async def aio(cls, path: str | os.PathLike[str], **options: Any) -> Log:
        """`Log(path, …)` for async code: it is opened, and recovered, on another thread."""
        return await asyncio.to_thread(cls, path, **options)

    def tool(
        self,
        *,
        key: Callable[..., Key],
        mode: Mode = "never_auto_retry",
        name: str | None = None,
        fails_on: Exceptions = (),
        observer: Callable[[_native.Operation], Any] | None = None,
        evidence: Callable[..., Any] | None = None,
        ignore: Iterable[str] = (),
        busy_timeout: float | None = None,
        retry_delay: float | None = None,
    ) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """A decorator: the function has at most one effect for each `key`, and needs no run.

        `key` takes any of the function's parameters by name. A later call with the same key gets
        the recorded result. `ignore` names parameters that are neither recorded nor compared.
        `busy_timeout` bounds the wait for a running call with the same key, and `retry_delay` is
        the first backoff, both in seconds. The other options are those of `keelog.tool`.
        """

        def decorate(function: Callable[P, R]) -> Callable[P, R]:
            return KeyedTool(
                function,
                get_log=self._get_log,
                log_path=self.path,
                key=key,
                ignore=ignore,
                busy_timeout=busy_timeout,
                retry_delay=retry_delay,
                mode=mode,
                name=name,
                fails_on=fails_on,
                observer=observer,
                evidence=evidence,
            ).build_wrapper()

        return decorate

    def run(self, session: str, *, environment: object = None, timeout: float = 0) -> NewRun:
        """For `with` or `async with`: holds the session, starts a run, and ends it afterwards.

        `timeout` is as for `session`.
        """

        def start() -> Steps[Run]:
            held = yield from self.session.steps(session, timeout=timeout)
            pending = None
            try:
                native = yield (pending := held._native.start_run(environment))
            except BaseException:
                # After a cancellation the start is queued, and would look like a crash.
                with contextlib.suppress(Error):
                    if pending is not None:
                        pending.wait().end("cancelled").close()
                held.close()
                raise
            return Run(native, self, holds_session=True)

        return NewRun(start())

    @io
    def session(self, name: str, *, timeout: float = 0) -> Steps[Session]:
        """Takes hold of a session, which exists from its first event on. Use it in a `with`.

        If it has a holder, this waits up to `timeout` seconds for it, and then raises `Busy`.
        """
        if not timeout >= 0:
            message = f"timeout must be a non-negative number of seconds, not {timeout!r}"
            raise with_code("invalid_argument", ValueError(message))
        log, deadline = self._log, time.monotonic() + timeout

        def wait() -> _native.Session:
            remaining = max(0.0, deadline - time.monotonic())
            return log.session(name, min(remaining, SIGNAL_CHECK_SECONDS))

        async def arrive() -> _native.Session:
            # Waiting on threads would exhaust the executor, which the holder may need.
            if is_retry:
                await asyncio.sleep(_SESSION_POLL_SECONDS)
            return await asyncio.to_thread(log.session, name, 0)

        is_retry = False
        while True:
            try:
                return Session((yield Step(wait, arrive)), name, self)
            except Busy:
                if time.monotonic() >= deadline:
                    raise
                is_retry = True

    @io
    def append(self, events: Iterable[Mapping[str, Any]]) -> Steps[list[Ack]]:
        """Appends events as one batch, all or none, to sessions that nobody holds."""
        return self._store(events, as_is=False)

    @io
    def import_events(self, events: Iterable[Mapping[str, Any]]) -> Steps[list[Ack]]:
        """Stores whole new sessions exactly as given, even broken ones."""
        return self._store(events, as_is=True)

    @io
    def import_as(
        self, session: str, conversation: object, format: Format | None = None
    ) -> Steps[None]:
        """Stores a provider's request, or a list of its messages, as a new session."""
        return work(self._log.import_as, session, plain(conversation), format)

    def _store(self, events: Iterable[Mapping[str, Any]], *, as_is: bool) -> Steps[list[Ack]]:
        if isinstance(events, Mapping):
            raise with_code(
                "invalid_argument", TypeError("a batch is a list of events; put this one in a list")
            )
        return (yield from work(self._log.append, list(events), as_is, _make_ack))

    def buffered(self) -> Log:
        """The same log, with appends that return before they are durable, until `sync`.

        Dispatches, retries and responses still wait.
        """
        log, handle = copy.copy(self), self._handle
        log._get_log = lambda: handle.get().buffered()
        return log

    @io
    def sync(self) -> Steps[None]:
        """Makes all that has been appended durable."""
        return commit(self._log.sync())

    @io
    def recover(
        self, session: str | Plan, *, environment: object = None, override: str | None = None
    ) -> Steps[Recovering]:
        """Takes hold of an interrupted session. Given a plan, checks that it still stands.

        `environment` must be the one that its last run recorded, unless `override` says why not.
        """
        plan = session if isinstance(session, Plan) else (yield from self.plan.steps(session))
        native = yield from work(self._log.recover, plan._native, environment, override)
        return Recovering(native, self)

    @io
    def recover_all(
        self,
        tools: Iterable[Callable[..., Any]],
        *,
        environment: object = None,
        undispatched: Literal["leave", "run", "deny"] = "leave",
    ) -> Steps[Recovered]:
        """Takes each interrupted session as far as is provably safe, and never guesses.

        It retries what modes allow, asks observers, and resumes each session with nothing open.
        """
        return (yield from recover_all(self._log, self, tools, undispatched, environment))

    @io
    def settle(
        self,
        session: str,
        call_id: str,
        *,
        result: object = _NOT_GIVEN,
        error: object = _NOT_GIVEN,
        unknown: bool = False,
        note: str = "settled by the application",
        force: bool = False,
    ) -> Steps[None]:
        """Closes an open call with a `result`, with an `error`, or as `unknown`.

        An `error` needs `force` if the call was taken from a PostgreSQL worker whose lease had
        expired. Make sure first that the worker has stopped.
        """
        if (result is not _NOT_GIVEN) + (error is not _NOT_GIVEN) + unknown != 1:
            raise with_code(
                "invalid_argument",
                TypeError("give exactly one of result=…, error=… and unknown=True"),
            )
        plan = yield from self.plan.steps(session)
        with (yield from self.recover.steps(plan, environment=plan.environment)) as recovering:
            call = yield from recovering.open_call.steps(call_id)
            if unknown:
                yield from call.settle_unknown.steps(note)
            elif result is _NOT_GIVEN:
                yield from call.settle_error.steps(error, note, force=force)
            else:
                yield from call.settle.steps(result, note)

    @io
    def accept_gap(self, note: str) -> Steps[None]:
        """Takes responsibility for what a gap may have swallowed, so that tools can run again."""
        return work(self._log.accept_gap, note)

    @io
    def fork(self, parent: str, name: str, at: int | None = None) -> Steps[Fork]:
        """Makes a session that refers to its parent's history: to `at`, or all that is safe."""
        fork = yield from work(self._log.fork, parent, name, at)
        return Fork(fork["at"], [SideEffect(**effect) for effect in fork["side_effects"]])

    @io
    def delete(self, session: str, force: bool = False) -> Steps[None]:
        """Deletes a session. Its bytes stay on disk until a `vacuum`.

        A session with an open or paused call is refused without `force`.
        """
        return work(self._log.delete, session, force)

    @io
    def delete_key(
        self, tool: str | Callable[..., Any], key: Key, force: bool = False
    ) -> Steps[None]:
        """Deletes a key of a keyed tool, or of the tool with that name, so that it can run again.

        A key whose call is open or paused is refused without `force`.
        """
        name = tool if isinstance(tool, str) else get_tool(tool).name
        return work(self._log.delete_key, name, format_key(name, key), force)

    @io
    def delete_keys_before(self, when: datetime) -> Steps[list[str]]:
        """Deletes each finished key that has no event since `when`. Returns their sessions."""
        return work(self._log.delete_keys_before, _to_unix_ms(when))

    @io
    def delete_ended_before(self, when: datetime) -> Steps[list[str]]:
        """Deletes each session that is at rest and has no event since. Returns their names."""
        return work(self._log.delete_ended_before, _to_unix_ms(when))

    @io
    def vacuum(self, progress: Progress = None) -> Steps[Vacuumed]:
        """Removes the bytes of deleted sessions. Appends go on meanwhile."""
        return Vacuumed(**(yield from work(self._log.vacuum, progress)))

    def follow(self, session: str, from_seq: int = 1) -> Stream[Event]:
        """A session's durable events as they come, until the log closes. It need not exist yet."""
        return following(self._log.follow(session, from_seq), lambda found: found[1])

    def follow_all(self, position: int = 0) -> Stream[tuple[int, Event]]:
        """The same for the whole log, each event with its position."""
        return following(self._log.follow(None, position), lambda found: found)

    def watch_interrupted(self) -> Stream[Plan]:
        """A plan for `recover` for each unfinished session whose holder dies, until the log closes.

        A run that was left on purpose is not yielded. Every watcher may get the same session, and
        `recover` admits one.
        """
        return stream_plans(self._log.watch_interrupted())

    @io
    def close(self) -> Steps[None]:
        """Syncs, and closes the log for this process. Other processes go on writing it."""
        return work(self._handle.close, _native.Log.close)

    def __enter__(self) -> Log:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Log:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close.aio()


def _to_unix_ms(when: datetime) -> int:
    return max(0, int(when.timestamp() * 1000))


def repair(
    source: str | os.PathLike[str], dest: str | os.PathLike[str], progress: Progress = None
) -> Repaired:
    """Salvages every intact record of a damaged log into a new one. The source is only read."""
    return Repaired(**_native.repair(source, dest, progress))
