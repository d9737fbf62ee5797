"""The plain values that the core's guard takes."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeAlias

ToolPolicy: TypeAlias = tuple[str, bool, bool]
"""A tool's mode, whether it has an observer, and whether it only calls a keyed tool."""

HistoryVersion: TypeAlias = tuple[int, int]
"""Changes whenever what a model is shown of a session may have changed."""

Visibility: TypeAlias = Literal["seen", "unseen", "concurrent"]
"""What the model that has made a call knows of an equal, recorded one."""


class CallRequest(NamedTuple):
    """A call that a framework is about to make."""

    call_id: str
    tool: str
    args: Any
    identity: str | None = None
    """Equal for requests that are the same call. With `None`, the call is always a new one."""
    notes: Any = None
    """The adapter's own JSON, which is recorded with a new call."""
    parent: str | None = None
    """The operation id of an enclosing call whose retry would make this one anew."""
    evidence: Any = None
