"""Reading a log, and following it."""

from __future__ import annotations

import asyncio
import functools
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from . import _native
from ._formats import Format, Request
from ._handles import ProcessLocal, resolve_location
from ._io import SIGNAL_CHECK_SECONDS, Step, Steps, block, drive, io, sleep, work
from ._loop import ready
from ._reports import Backup, Event, Plan, Progress, Recovery, SessionInfo, Verified, recovery_of

T = TypeVar("T")
Chunk = list[tuple[int, Event]]

_WATCH_POLL_SECONDS = 0.1
_READ_SECONDS = 0.02


class Stream(Generic[T]):
    """Events or plans in order, for `for` or `async for`."""

    def __init__(
        self, read: Callable[[float | None], Steps[list[Any]]], pick: Callable[[Any], T]
    ) -> None:
        self._read = read
        self._pick = pick
        self._ready: deque[T] = deque()

    @io
    def next(self, timeout: float | None = None) -> Steps[T | None]:
        """The next item; `None` at the end, or if none comes within `timeout` seconds.

        In async code, a follower's timeout is 20 ms at least.
        """
        if not self._ready:
            self._ready.extend(map(self._pick, (yield from self._read(timeout))))
        return self._ready.popleft() if self._ready else None

    def __iter__(self) -> Stream[T]:
        return self

    def __next__(self) -> T:
        found = self._ready.popleft() if self._ready else block(self.next.steps())
        if found is None:
            raise StopIteration
        return found

    def __aiter__(self) -> Stream[T]:
        return self

    async def __anext__(self) -> T:
        found = self._ready.popleft() if self._ready else await drive(self.next.steps())
        if found is None:
            raise StopAsyncIteration
        return found


def _reading(events: _native.Events, pick: Callable[[tuple[int, Event]], T]) -> Stream[T]:
    # A chunk waits here, in case the task that asked for it is cancelled meanwhile.
    fetched: list[Chunk] = []
    lock = threading.Lock()

    def fetch() -> None:
        with lock:
            if not fetched:
                fetched.append(events.read())

    def read(timeout: float | None) -> Steps[Chunk]:
        while not fetched:
            yield from work(fetch)
        return fetched.pop()

    return Stream(read, pick)


def following(
    subscription: _native.Subscription, pick: Callable[[tuple[int, Event]], T]
) -> Stream[T]:
    def wait(timeout: float | None) -> Chunk:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            left = deadline - time.monotonic()
            chunk = subscription.read(min(left, SIGNAL_CHECK_SECONDS))
            if chunk is not None or left <= SIGNAL_CHECK_SECONDS:
                return chunk or []

    async def arrive(timeout: float | None) -> Chunk:
        try:
            # Events that are already there are read on another thread, which takes a moment.
            limit = None if timeout is None else max(timeout, _READ_SECONDS)
            return await asyncio.wait_for(ready(subscription), limit)
        except asyncio.TimeoutError:
            return []

    def read(timeout: float | None) -> Steps[Chunk]:
        chunk: Chunk = yield Step(lambda: wait(timeout), lambda: arrive(timeout))
        return chunk

    return Stream(read, pick)


def stream_plans(watch: _native.Watch) -> Stream[Plan]:
    # A plan waits here, in case the task that asked for it is cancelled meanwhile.
    fetched: deque[list[_native.Plan]] = deque()

    def fetch() -> None:
        if (plans := watch.read()) is not None:
            fetched.append(plans)

    def read(timeout: float | None) -> Steps[list[_native.Plan]]:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            yield from work(fetch)
            if fetched:
                return fetched.popleft()
            if (remaining := deadline - time.monotonic()) <= 0:
                return []
            yield sleep(min(remaining, _WATCH_POLL_SECONDS))

    return Stream(read, Plan)


class Reader:
    """Reads a log, whether or not a process is writing it. It needs no write access.

    It sees the log as it was when it was opened, or later, until it is refreshed.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        location, self.path = resolve_location(path)
        reopen = functools.partial(_native.Reader, location)
        self._get_reader: Callable[[], _native.Reader]
        self._get_reader = ProcessLocal(_native.Reader(path), reopen).get

    @property
    def _reader(self) -> _native.Reader:
        return self._get_reader()

    @io
    def refresh(self) -> Steps[None]:
        """Catches up with what another process has appended."""
        return work(self._reader.refresh)

    @io
    def has_writer(self) -> Steps[bool]:
        """Whether some process is writing the log, so that its open calls may be in flight."""
        return work(self._reader.has_writer)

    @io
    def holders(self) -> Steps[dict[str, int]]:
        """The id of the process that holds each session now, by session."""
        return work(self._reader.holders)

    @io
    def status(self) -> Steps[Recovery]:
        """The tail's verdict, and a plan for each interrupted session that nobody holds."""
        return recovery_of(*(yield from work(self._reader.recovery)))

    @io
    def sessions(self) -> Steps[list[SessionInfo]]:
        """Every session, oldest first."""
        return [SessionInfo(**info) for info in (yield from work(self._reader.sessions))]

    @io
    def session_info(self, session: str) -> Steps[SessionInfo | None]:
        """One session, if it exists."""
        info = yield from work(self._reader.session, session)
        return None if info is None else SessionInfo(**info)

    @io
    def plan(self, session: str) -> Steps[Plan]:
        """The state of a session and of each of its calls."""
        return Plan((yield from work(self._reader.plan, session)))

    @io
    def history(self, session: str) -> Steps[list[Event]]:
        """The events that a model is to be shown; `Blocked` if that is not safe."""
        return work(self._reader.history, session)

    @io
    def history_as(self, session: str, format: Format) -> Steps[Request]:
        """That history as a request that the provider accepts."""
        return Request(*(yield from work(self._reader.history_as, session, format)))

    @io
    def verify(self, progress: Progress = None) -> Steps[Verified]:
        """Checks every byte and every digest; `Damaged` names the first bad place."""
        return Verified(**(yield from work(self._reader.verify, progress)))

    @io
    def backup(self, dest: str | os.PathLike[str], progress: Progress = None) -> Steps[Backup]:
        """Copies the log as it is now to `dest`, which must not exist."""
        return Backup(**(yield from work(self._reader.backup, dest, progress)))

    @io
    def end_position(self) -> Steps[int]:
        """The position after the last event."""
        return work(self._reader.end)

    def events(self, session: str, from_seq: int = 1) -> Stream[Event]:
        """A session's events, inherited ones too."""
        return _reading(self._reader.events(session, from_seq), lambda found: found[1])

    def all_events(self, position: int = 0) -> Stream[tuple[int, Event]]:
        """The log's events from `position` on, each with its own, which never changes."""
        return _reading(self._reader.events(None, position), lambda found: found)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.path!r}>"
