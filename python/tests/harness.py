"""Child processes that really die, and a world that remembers what they did to it."""

from __future__ import annotations

import os
import signal
import traceback
from collections.abc import Callable
from pathlib import Path

import keelog
from postgres import expire_leases

HANG_SECONDS = 60


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def in_child(function: Callable[[], object]) -> int:
    """Runs it in a fork, which has the frameworks imported already. Returns the exit code."""
    pid = os.fork()
    if pid == 0:
        code = 1
        try:
            signal.alarm(HANG_SECONDS)
            function()
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)
    status = os.waitpid(pid, 0)[1]
    expire_leases(pid)
    return os.waitstatus_to_exitcode(status)


def crash(function: Callable[[], object]) -> None:
    assert in_child(function) == -signal.SIGKILL


class World:
    """A bank in a file. It honours an idempotency key, if it is given one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.fatal: tuple[str, str] | None = None
        """The point, and the item, at which the process dies."""
        path.touch()

    def charge(self, item: str, *, keyed: bool = False) -> str:
        self.reach("before_effect", item)
        line = f"{item} {keelog.operation().id if keyed else '-'}\n"
        if not (keyed and line in self.path.read_text()):
            with self.path.open("a") as file:
                file.write(line)
        self.reach("after_effect", item)
        return f"charged {item}"

    def reach(self, point: str, item: str) -> None:
        if self.fatal == (point, item):
            die()

    def crash_at(self, point: str, item: str, function: Callable[[], object]) -> None:
        self.fatal = point, item
        crash(function)
        self.fatal = None

    @property
    def charges(self) -> list[str]:
        return sorted(line.split()[0] for line in self.path.read_text().splitlines())

    def settle(self, log: keelog.Log, unknown: keelog.OutcomeUnknown, item: str) -> None:
        """What a person does: looks at the bank, and tells the log the truth."""
        if item in self.charges:
            log.settle(unknown.session, unknown.call_id, result=f"charged {item}")
        else:
            log.settle(unknown.session, unknown.call_id, error="not charged", force=True)


POINTS = ["before_dispatch", "before_effect", "after_effect", "after_response", "next_model_call"]
UNKNOWN_POINTS = ["before_effect", "after_effect"]


def wanted(results: dict[str, list[str]], *, parallel: bool) -> list[str]:
    """What a sensible model asks for next, given the results that it sees for each item."""
    missing = [
        item
        for item in ("a", "b")
        if not any(it.startswith(("charged", "Tool call outcome unknown")) for it in results[item])
    ]
    return missing if parallel else missing[:1]


def responses(path: Path) -> int:
    events = keelog.Reader(path).all_events()
    return sum(event["type"] == "tool_response" for _, event in events)
