"""How an attempt ended. Python describes an exception, and the core classifies it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from . import _native
from ._errors import OutcomeUnknown, ToolFailed
from ._reports import Mode

Exceptions: TypeAlias = type[Exception] | tuple[type[Exception], ...]
OutcomeKind: TypeAlias = Literal[
    "returned", "failed", "no_effect", "paused", "unknown", "timed_out", "unresolved", "cancelled"
]

# MCP has one exception class, and tells its failures apart by these codes.
_MCP_TYPE_NAMES = {
    -32000: "ConnectionClosed",
    -32001: "RequestTimeout",
    -32603: "ServerError",
    408: "RequestTimeout",
}


class Outcome(NamedTuple):
    """`value` is recorded: the result, or the cause. `payload` and `error` go to the caller."""

    kind: OutcomeKind
    value: Any = None
    payload: Any = None
    error: BaseException | None = None


def describe_exception(error: BaseException) -> Any:
    return error.result if isinstance(error, ToolFailed) else f"{type(error).__name__}: {error}"


def classify_exception(error: BaseException, mode: Mode, *fails_on: Exceptions) -> Outcome:
    """`fails_on` are the classes that prove that the attempt had no effect."""
    chain = list(_walk_chain(error, set()))
    kind: OutcomeKind
    if isinstance(error, ToolFailed):
        kind = "failed"
    elif not isinstance(error, Exception):
        kind = "cancelled"
    elif any(isinstance(link, OutcomeUnknown) for link in chain):
        kind = "unresolved"
    else:
        kind = _native.classify_exception([_list_types(link, fails_on) for link in chain], mode)
    return Outcome(kind, describe_exception(error), error=error)


def _walk_chain(error: BaseException | None, seen_ids: set[int]) -> Iterator[BaseException]:
    while error is not None and id(error) not in seen_ids:
        seen_ids.add(id(error))
        yield error
        if any(base.__name__ == "BaseExceptionGroup" for base in type(error).__mro__):
            for member in getattr(error, "exceptions", ()):
                yield from _walk_chain(member, seen_ids)
        error = error.__cause__ or error.__context__


def _list_types(error: BaseException, fails_on: tuple[Exceptions, ...]) -> list[tuple[str, bool]]:
    types = [(base.__name__, issubclass(base, fails_on)) for base in type(error).__mro__]
    if any(name.lower() == "mcperror" for name, _ in types):
        code = getattr(getattr(error, "error", None), "code", 0)
        if code in _MCP_TYPE_NAMES:
            types.insert(0, (_MCP_TYPE_NAMES[code], False))
    status_code = getattr(getattr(error, "response", error), "status_code", None)
    if isinstance(status_code, int) and status_code >= 500:
        types.insert(0, ("ServerError", False))
    return types
