"""A tool call in each of its states: recorded, dispatched, or left open."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import _native
from ._dispatch import record_outcome
from ._errors import Refused, with_code
from ._io import Closing, Step, Steps, commit, invoke, io
from ._keyed import get_tool
from ._native import Operation
from ._outcome import Outcome
from ._reports import Mode, Unanswered
from ._tools import Observed, Origin, Tool
from ._values import encode_untyped


def check_tool(tool: Tool[..., Any], name: str) -> Steps[None]:
    if tool.name != name:
        raise with_code(
            "invalid_argument", ValueError(f"the call is to {name}, not to {tool.name}")
        )
    yield Step(tool._check_blocking, _nothing)


async def _nothing() -> None:
    pass


class Dispatched(Closing):
    """A call whose dispatch is durable, so that its tool may run. It keeps the session held.

    If it is closed without a response, as by an exception in its `with` block, the call is
    indeterminate.
    """

    def __init__(self, native: _native.Dispatched, session: str) -> None:
        self._native = native
        self._session = session
        self.operation = native.operation

    @io
    def respond(self, result: object) -> Steps[None]:
        """Records the result. Hand it on only once this has returned."""
        outcome = Outcome("returned", encode_untyped(result))
        yield from record_outcome(self._native, self._session, outcome)

    @io
    def fail(self, error: object) -> Steps[None]:
        """Records that the tool definitely failed."""
        yield from record_outcome(self._native, self._session, Outcome("failed", error))

    def close(self) -> None:
        self._native.abandon()


class Call:
    """A recorded call whose tool has not started. It can wait so, for an approval, for ever."""

    def __init__(self, native: _native.Call, origin: Origin) -> None:
        self._native = native
        self._origin = origin
        self.id = native.id
        self.tool = native.tool

    @property
    def args(self) -> Any:
        return self._native.args

    @io
    def execute(self, tool: Callable[..., Any]) -> Steps[Any]:
        """Runs the tool with the call's arguments, durably, and returns its result.

        A function that is neither a `Tool` nor keyed is never retried. Arguments that do not fit
        deny the call, and raise `ToolFailed`.
        """
        durable = get_tool(tool, default_name=self.tool)
        yield from check_tool(durable, self.tool)
        return (yield from durable._execute(self._native, self._origin))

    @io
    def dispatch(
        self, mode: Mode = "never_auto_retry", *, evidence: object = None
    ) -> Steps[Dispatched]:
        """Makes it durable that the tool is about to run, for a caller that runs it itself."""
        native = yield from commit(self._native.dispatch(mode, evidence))
        return Dispatched(native, self._origin.session)

    @io
    def deny(self, why: str = "") -> Steps[None]:
        """Answers the call without running it. The model is told that it never ran, and why."""
        yield from commit(self._native.deny(why))

    def __repr__(self) -> str:
        return f"<Call {self.id!r} to {self.tool}>"


@dataclass(frozen=True)
class OpenCall(Unanswered):
    """A call with no result, and its ways out. Each is refused where it is not safe or true."""

    _native: _native.OpenCall = field(repr=False, compare=False)
    _origin: Origin = field(repr=False)

    @property
    def operation(self) -> Operation | None:
        """Its dispatch, if it had one."""
        return self._native.operation()

    def as_call(self) -> Call:
        """A call that was never dispatched, ready to be run or denied like a new one."""
        return Call(self._native.as_call(), self._origin)

    @io
    def retry(self, tool: Callable[..., Any]) -> Steps[Any]:
        """Runs the tool again under the same operation id, and returns its result.

        If this attempt has no effect, an earlier one still may have: it raises `OutcomeUnknown`.
        """
        durable = get_tool(tool)
        yield from check_tool(durable, self.tool)
        return (yield from durable._retry(self._native, self._origin))

    @io
    def redispatch(self) -> Steps[Dispatched]:
        """As `retry`, for a caller that runs the tool itself."""
        return Dispatched((yield from commit(self._native.retry())), self._origin.session)

    @io
    def reconcile(self, observer: Observed | Callable[[Operation], Any]) -> Steps[str]:
        """Records what an observer sees. Returns the new state: `completed` or `parked`."""
        if not callable(observer):
            observed = observer
        elif (operation := self.operation) is not None:
            observed = yield from invoke(observer, operation)
        else:
            raise with_code(
                "wrong_status", Refused(f"{self}, with no dispatch to look up; settle it")
            )
        kind, result = Observed(*observed)
        return (yield from commit(self._native.reconcile(kind, encode_untyped(result))))

    @io
    def settle(self, result: object, note: str = "settled by the application") -> Steps[None]:
        """Closes the call with a result that came late, or that someone looked up."""
        yield from commit(self._native.settle(encode_untyped(result), False, note))

    @io
    def settle_error(
        self, error: object, note: str = "settled by the application", *, force: bool = False
    ) -> Steps[None]:
        """Closes the call as failed. It needs `force` if a paused worker may still run it."""
        yield from commit(self._native.settle(error, True, note, force))

    @io
    def settle_unknown(self, note: str = "settled by the application") -> Steps[None]:
        """Tells the model that it never ran if that is certain, or else that nobody knows."""
        yield from self.settle_error.steps(self._native.standard_text(), note)

    def __str__(self) -> str:
        return str(self._native)


def open_call_of(native: _native.OpenCall, origin: Origin) -> OpenCall:
    return OpenCall(**native.facts(), _native=native, _origin=origin)
