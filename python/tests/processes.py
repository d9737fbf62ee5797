"""Helpers for tests that run several processes on one log."""

from __future__ import annotations

import time
from pathlib import Path

TIMEOUT_SECONDS = 60


def wait_until(predicate):
    """Returns the first true value of `predicate`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"timeout after {TIMEOUT_SECONDS} s"
        time.sleep(0.01)
    return value


def get_leader_pid(log_path: Path) -> int:
    return int((log_path / "lock").read_text())
