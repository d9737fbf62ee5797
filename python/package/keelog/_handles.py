"""The core's handles to a log. A forked child opens its own, since inherited ones fail."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from . import _native
from ._errors import StorageError, with_code

T = TypeVar("T")


def resolve_location(location: str | os.PathLike[str]) -> tuple[str, str]:
    """Returns a log's URL or absolute path, and the same with no password."""
    if (redacted := _native.redact_url(location)) is not None:
        return os.fspath(location), redacted
    path = os.path.abspath(location)
    return path, path


class ProcessLocal(Generic[T]):
    """A handle that each process opens with `reopen`, on its first use there."""

    def __init__(self, handle: T, reopen: Callable[[], T]) -> None:
        self._handle = handle
        self._reopen = reopen
        self._pid = os.getpid()
        self._is_closed = False
        # By process id, since a lock that another thread holds during a fork is never released.
        self._locks: dict[int, threading.Lock] = {}

    def get(self) -> T:
        if self._pid != (pid := os.getpid()):
            with self._locks.setdefault(pid, threading.Lock()):
                if self._pid != pid:
                    if self._is_closed:
                        raise with_code("closed", StorageError("the log is closed"))
                    self._handle = self._reopen()
                    self._pid = pid
        return self._handle

    def close(self, close_handle: Callable[[T], None]) -> None:
        """Prevents any reopening, and calls `close_handle` if this process opened the handle."""
        pid = os.getpid()
        with self._locks.setdefault(pid, threading.Lock()):
            self._is_closed = True
        if self._pid == pid:
            close_handle(self._handle)
