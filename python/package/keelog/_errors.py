"""The exceptions. A value that is not JSON is a `TypeError`, and a bad event a `ValueError`."""

from __future__ import annotations

from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)


def with_code(code: str, error: E) -> E:
    """Sets the `code` attribute of `error`, and returns it."""
    vars(error)["code"] = code
    return error


class Error(Exception):
    """The base of keelog's own exceptions. `code` is a stable identifier, for programs."""

    code = "internal"


class StorageError(Error):
    """The log's files cannot be read or written, the log is closed, or a handle is inherited."""

    code = "io"


class Locked(StorageError):
    """A writer that serves no other process has the log open, such as release 0.1.0."""

    code = "locked"


class Damaged(StorageError):
    """Acknowledged data is damaged. The message names the file and the offset."""

    code = "damaged"


class NoSuchSession(Error, LookupError):
    """The log has no session of that name."""

    code = "no_such_session"


class Refused(Error):
    """That would not be safe or legal. Nothing was written, and the log stays usable."""

    code = "refused"


class Blocked(Refused):
    """The session cannot go on until it is recovered. Its plan says how."""

    code = "blocked"


class Busy(Refused):
    """The session has a live holder, or the call is still running."""

    code = "session_busy"


class OutcomeUnknown(Error):
    """A call may have taken effect, and has no result. The message says how to settle it."""

    code = "outcome_unknown"
    is_settled = False
    """It is a key that was settled as unknown, so there is nothing left to settle."""

    def __init__(
        self, message: str, session: str = "", call_id: str = "", tool: str = "", args: Any = None
    ) -> None:
        super().__init__(message)
        self.session = session
        self.call_id = call_id
        self.tool = tool
        self.arguments = args


class UnstorableResult(OutcomeUnknown, TypeError):
    """The tool ran, but what it returned cannot be stored, so its call is indeterminate."""

    code = "unstorable_result"


class ToolFailed(Error):
    """Raise it in a tool that has definitely failed. `result`, any JSON, is recorded as the error.

    Most other exceptions do not prove that nothing happened, so they leave the call indeterminate.
    """

    code = "tool_failed"

    def __init__(self, result: Any) -> None:
        super().__init__(result)
        self.result = result
