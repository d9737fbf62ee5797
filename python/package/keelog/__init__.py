"""A crash-safe event log for agents, which never repeats a side effect.

Start at `Log.tool`, at `Log.run` and `tool`, or at `keelog.openai_agents` or `keelog.langgraph`.
A method that may wait for the disk blocks, with the GIL released; in async code, await its `aio`
instead: `await run.reply.aio("Done.")`.
"""

from ._calls import Call, Dispatched, OpenCall
from ._errors import (
    Blocked,
    Busy,
    Damaged,
    Error,
    Locked,
    NoSuchSession,
    OutcomeUnknown,
    Refused,
    StorageError,
    ToolFailed,
    UnstorableResult,
)
from ._formats import Diagnosis, Format, Request, doctor, request
from ._log import Log, repair
from ._native import Operation
from ._reader import Reader, Stream
from ._recover import Left, Recovered, Recovering, Resumed
from ._reports import (
    Ack,
    Backup,
    Event,
    Fork,
    Mode,
    Plan,
    Recovery,
    Repaired,
    SessionInfo,
    SideEffect,
    Unanswered,
    Vacuumed,
    Verified,
    plan,
    replay,
)
from ._session import Run, Session
from ._tools import Observed, Tool, file_evidence, observe_file, operation, tool

__all__ = [
    "Ack",
    "Backup",
    "Blocked",
    "Busy",
    "Call",
    "Damaged",
    "Diagnosis",
    "Dispatched",
    "Error",
    "Event",
    "Fork",
    "Format",
    "Left",
    "Locked",
    "Log",
    "Mode",
    "NoSuchSession",
    "Observed",
    "OpenCall",
    "Operation",
    "OutcomeUnknown",
    "Plan",
    "Reader",
    "Recovered",
    "Recovering",
    "Recovery",
    "Refused",
    "Repaired",
    "Request",
    "Resumed",
    "Run",
    "Session",
    "SessionInfo",
    "SideEffect",
    "StorageError",
    "Stream",
    "Tool",
    "ToolFailed",
    "Unanswered",
    "UnstorableResult",
    "Vacuumed",
    "Verified",
    "doctor",
    "file_evidence",
    "observe_file",
    "operation",
    "plan",
    "repair",
    "replay",
    "request",
    "tool",
]
