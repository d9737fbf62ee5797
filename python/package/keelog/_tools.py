"""Durable tools: functions that run only between a durable dispatch and a durable response."""

from __future__ import annotations

import asyncio
import copy
import functools
import inspect
import os
from collections.abc import Callable
from contextvars import ContextVar
from types import MethodType
from typing import Any, Concatenate, Generic, Literal, NamedTuple, ParamSpec, TypeVar, overload

from . import _native
from ._actions import current_operation, shield, with_operation
from ._dispatch import await_dispatch, build_unknown_error, generate_call_id, record_outcome
from ._errors import Refused, ToolFailed, with_code
from ._io import Steps, block, call_steps, commit, drive, invoke, is_async
from ._native import Operation
from ._outcome import Exceptions, Outcome, classify_exception, describe_exception
from ._reports import Mode
from ._signature import Binder, Codecs

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class Origin(NamedTuple):
    """The log and the session in which a call is recorded."""

    log_path: str
    session: str


current_run: ContextVar[tuple[_native.Run, Origin] | None] = ContextVar("keelog.run", default=None)


def operation() -> Operation:
    """Inside a durable or guarded tool, its dispatch. Its `id` is the idempotency key."""
    found = current_operation.get()
    if found is None:
        raise with_code(
            "no_current_operation",
            Refused("keelog.operation() works only inside a durable or guarded tool"),
        )
    return found


class Observed(NamedTuple):
    """What an observer found when it looked for the effect of a call that may have run.

    `Observed("happened", result)` and `Observed("failed", error)` complete the call. The others
    park it for someone to settle: even `"unchanged"`, since the effect may be on its way.
    """

    kind: Literal["happened", "failed", "unchanged", "diverged", "unreadable"]
    result: Any = None


def file_evidence(path: str | os.PathLike[str], contents: str | bytes) -> dict[str, Any]:
    """Evidence for a tool that is about to write `contents` to a file: its digests."""
    return _native.file_evidence(path, contents.encode() if isinstance(contents, str) else contents)


def observe_file(operation: Operation) -> Observed:
    """The observer for a tool whose evidence is `file_evidence`."""
    return Observed(*_native.observe_file(operation))


class Tool(Generic[P, R]):
    """A function that is recorded in the current run whenever it is called. See `tool`."""

    def __init__(
        self,
        function: Callable[P, R],
        *,
        mode: Mode = "never_auto_retry",
        name: str | None = None,
        fails_on: Exceptions = (),
        observer: Callable[[Operation], Any] | None = None,
        evidence: Callable[..., Any] | None = None,
    ) -> None:
        _native.check_mode(mode)
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name: str = name or function.__name__
        self.mode = mode
        self.fails_on = fails_on
        self.observer = observer
        self.evidence = evidence
        self._is_async = is_async(function)
        self._wraps_async = is_async(inspect.unwrap(function))
        self._binder = Binder(function)
        self._codecs = Codecs(self.name, function, self._binder.signature)
        for parameter in self._binder.signature.parameters.values():
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise with_code(
                    "invalid_argument",
                    TypeError(f"tool {self.name}: {parameter.name} must be passable by name"),
                )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise with_code(
                "invalid_argument",
                TypeError(f"tool {self.name} is a generator; a tool must return its result"),
            )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        run = current_run.get()
        if run is None:
            raise with_code(
                "no_current_run",
                Refused(
                    f"tool {self.name} was called outside a run; call it inside `with log.run(…)`, "
                    "or, from another thread, through run.execute(tool, …)"
                ),
            )
        steps = self._call(*run, args, kwargs)
        is_awaited = self._is_async or (self._wraps_async and has_running_loop())
        return drive(steps) if is_awaited else block(steps)  # type: ignore[return-value]

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Tool[P, R]: ...
    @overload
    def __get__(
        self: Tool[Concatenate[Any, Q], R], instance: object, owner: type | None = None
    ) -> Tool[Q, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Tool[..., R]:
        """Binds as its function would. The instance is not one of the recorded arguments."""
        if instance is None or not inspect.isfunction(self.function):
            return self
        bound: Tool[..., R] = copy.copy(self)
        bound.function = vars(bound)["__wrapped__"] = MethodType(self.function, instance)
        bound._binder = Binder(bound.function)
        return bound

    def __repr__(self) -> str:
        return f"<Tool {self.name}, {self.mode}>"

    def _call(
        self, run: _native.Run, origin: Origin, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Steps[Any]:
        """Records a new call in `run`, and executes it."""
        arguments = self._binder.bind_arguments(args, kwargs)
        self._codecs.check_result(is_replayed=False)
        recorded = self._codecs.encode_arguments(arguments)
        try:
            if self.evidence is not None:
                call = yield from commit(run.tool_call(generate_call_id(), self.name, recorded))
            else:
                pending = run.dispatch(generate_call_id(), self.name, recorded, self.mode)
        except TypeError:
            self._codecs.check_json(recorded)
            raise
        if self.evidence is not None:
            return (yield from self._execute(call, origin, arguments))
        return (yield from self._attempt((yield from await_dispatch(pending)), origin, arguments))

    def _execute(
        self, call: _native.Call, origin: Origin, arguments: dict[str, Any] | None = None
    ) -> Steps[Any]:
        """Executes a recorded call, by default with its recorded arguments."""
        try:
            self._codecs.check_result(is_replayed=False)
            if arguments is None:
                arguments = self._decode_arguments(call.args)
            pending = call.dispatch(self.mode, (yield from self._gather_evidence(arguments)))
        except Exception as error:
            yield from commit(call.deny(str(describe_exception(error))))
            raise
        return (yield from self._attempt((yield from await_dispatch(pending)), origin, arguments))

    def _retry(self, call: _native.OpenCall, origin: Origin) -> Steps[Any]:
        self._check_retry(call, self.mode)
        arguments = self._decode_retry_arguments(call)
        return (
            yield from self._attempt((yield from await_dispatch(call.retry())), origin, arguments)
        )

    def _check_retry(self, call: _native.OpenCall, mode: Mode) -> None:
        if not call.may_retry_as(mode):
            message = (
                f"{call} and cannot be retried: its mode was {call.facts()['mode']}, and the "
                f"tool's is {self.mode}; settle it"
            )
            raise with_code("retry_forbidden", Refused(message))

    def _decode_retry_arguments(self, call: _native.OpenCall) -> dict[str, Any]:
        """`ToolFailed` would say that the call is complete, and an earlier attempt may have run."""
        try:
            return self._decode_arguments(call.facts()["args"])
        except ToolFailed as error:
            message = f"{call} and cannot be retried: {error.result}"
            raise with_code("invalid_argument", Refused(message)) from None

    def _attempt(
        self, dispatched: _native.Dispatched, origin: Origin, arguments: dict[str, Any]
    ) -> Steps[Any]:
        steps = self._run_and_record(dispatched, origin, arguments)
        # A cancellation does not stop a thread, so the call stays claimed and gets its result.
        return steps if self._is_async else shield(steps)

    def _run_and_record(
        self, dispatched: _native.Dispatched, origin: Origin, arguments: dict[str, Any]
    ) -> Steps[Any]:
        operation = dispatched.operation
        outcome = yield from with_operation(operation, self._run_function(arguments))
        is_completed = yield from record_outcome(dispatched, origin.session, outcome)
        if outcome.error is None:
            return outcome.payload
        if outcome.kind == "no_effect" and not is_completed:
            reason = "may have taken effect in an earlier attempt, although this one had no effect"
            raise build_unknown_error(operation, origin.session, reason) from outcome.error
        raise outcome.error

    def _run_function(self, arguments: dict[str, Any]) -> Steps[Outcome]:
        try:
            call = functools.partial(self.function, **arguments)
            result = yield from call_steps(call, self._is_async)
        except GeneratorExit:
            raise
        except BaseException as error:
            return classify_exception(error, self.mode, self.fails_on)
        return Outcome("returned", self._codecs.result.encode(result), result)

    def _gather_evidence(self, arguments: dict[str, Any]) -> Steps[Any]:
        return (yield from invoke(self.evidence, **arguments)) if self.evidence else None

    def _decode_arguments(self, recorded: Any) -> dict[str, Any]:
        """Restores recorded arguments as keywords. Raises `ToolFailed` if they do not fit."""
        try:
            arguments = self._complete_arguments(self._codecs.decode_arguments(recorded))
            self._binder.signature.bind(**arguments)
        except Exception as error:
            raise ToolFailed(f"bad arguments: {error}") from None
        return arguments

    def _complete_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments

    def _check_blocking(self) -> None:
        """Found out after the dispatch, this would leave a call indeterminate for nothing."""
        if (self._is_async or self._wraps_async) and has_running_loop():
            raise with_code(
                "invalid_argument",
                TypeError(f"tool {self.name} is async; await this method's `aio` instead"),
            )


def has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@overload
def tool(function: Callable[P, R], /) -> Tool[P, R]: ...
@overload
def tool(
    *,
    mode: Mode = ...,
    name: str | None = ...,
    fails_on: Exceptions = ...,
    observer: Callable[[Operation], Any] | None = ...,
    evidence: Callable[..., Any] | None = ...,
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Makes a function, plain or async, durable. Its arguments and result are stored as JSON.

    `mode` is what it promises about a second attempt; by default, nothing. `fails_on` names the
    exceptions, besides `ToolFailed`, that prove that it had no effect. `observer` looks for the
    effect of a call that may have run, and returns an `Observed`. `evidence` takes the tool's
    arguments, and what it returns is recorded for the observer before each dispatch.
    """
    return functools.partial(Tool, **options) if function is None else Tool(function, **options)
