"""How an event loop waits for the core."""

from __future__ import annotations

import asyncio
import itertools
import os
import weakref
from time import monotonic
from typing import Protocol, TypeVar

from . import _native

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

# On a fast disk, waking another thread and being woken by it costs as much as the commit. So the
# loop commits by itself while commits, and its own turns, take less than this.
QUICK_SECONDS = 0.001
# A commit that holds the loop up for longer than a thread may hold the GIL is a stall. After one,
# the loop makes no other for this many times as long.
_STALL_SECONDS = 0.005
_STALL_PENALTY = 100


class Pollable(Protocol[T_co]):
    def poll(self, bell: _native.Bell, token: int) -> tuple[T_co] | None: ...


class _Waiters:
    """The tasks of one event loop that wait for the core."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.bell = _native.Bell()
        self.futures: dict[int, asyncio.Future[None]] = {}
        self.is_quick = False
        self.wary_until = 0.0
        # How many tasks have yielded before a commit, and how many of them have gone on.
        self.yielded = self.resumed = 0
        self.alone_until = 0.0
        loop.add_reader(self.bell.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self.bell.take():
            future = self.futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


# By the id of each live loop, which is quicker to look up than a weak key.
_waiters: dict[int, _Waiters] = {}
_tokens = itertools.count()
# An inherited bell shares its socket with the parent.
os.register_at_fork(after_in_child=_waiters.clear)


def _of_running_loop() -> _Waiters:
    loop = asyncio.get_running_loop()
    if (waiters := _waiters.get(id(loop))) is None:
        waiters = _waiters[id(loop)] = _Waiters(loop)
        weakref.finalize(loop, _waiters.pop, id(loop), None)
    return waiters


async def ready(pollable: Pollable[T]) -> T:
    """Waits with no thread of Python's: the core rings the loop's bell."""
    waiters, token = _of_running_loop(), next(_tokens)
    while (done := pollable.poll(waiters.bell, token)) is None:
        future = waiters.futures[token] = asyncio.Future()
        try:
            await future
        finally:
            del waiters.futures[token]
    return done[0]


async def durable(pending: _native.Pending[T]) -> T:
    if pending.is_in_background():
        # It may be waiting for a stopped leader, or for a call that needs this loop.
        return await ready(pending)
    waiters, now = _of_running_loop(), monotonic()
    is_quick = waiters.is_quick and now >= waiters.wary_until
    if now >= waiters.alone_until:
        # Other tasks queue their batches meanwhile, and share the sync. If none does, the loop gets
        # its next turn only after a while, since each costs a third of a commit.
        queued_at, resumed = now, waiters.resumed
        waiters.yielded += 1
        try:
            await asyncio.sleep(0)
        finally:
            waiters.resumed += 1
        now = monotonic()
        is_quick = is_quick and now - queued_at < QUICK_SECONDS
        if is_quick and waiters.yielded == resumed + 1:
            waiters.alone_until = now + _STALL_SECONDS / 2
    if is_quick:
        value = pending.wait()
        took = monotonic() - now
        waiters.is_quick = took < QUICK_SECONDS
        if took >= _STALL_SECONDS:
            waiters.wary_until = now + _STALL_PENALTY * took
        return value
    value = await ready(pending)
    waiters.is_quick = monotonic() - now < QUICK_SECONDS
    return value
