"""Keyed tools. The core's guard decides whether a key runs; this file converts calls for it."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import cached_property
from types import MethodType
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar
from uuid import UUID

from . import _native
from ._actions import Attempt, ToolSpec, current_attempt, list_enclosing_operations, run_actions
from ._annotations import is_context_annotation, is_subclass_by_name
from ._dispatch import await_dispatch, build_unknown_error, generate_call_id, record_outcome
from ._errors import Busy, OutcomeUnknown, Refused, StorageError, ToolFailed, with_code
from ._guard_types import CallRequest
from ._io import Steps, block, commit, drive, invoke, is_async
from ._outcome import Outcome, OutcomeKind, describe_exception
from ._tools import Observed, Origin, Tool, current_run, has_running_loop

P = ParamSpec("P")
R = TypeVar("R")

Key: TypeAlias = str | int | UUID
_OuterCall: TypeAlias = _native.Attempt | _native.Dispatched

_KEY_SESSION_PREFIX = "keelog.key:"
# A tool raises or returns one of these to ask for input, and its framework then calls it again.
_INTERRUPT_CLASSES = frozenset(
    {
        ("langgraph", "GraphInterrupt"),
        ("mcp_types", "InputRequiredResult"),
        ("pydantic_ai", "ApprovalRequired"),
    }
)
# The base of `ToolMessage` and `Command`, which hold the id and the state of one call.
_CALL_OUTPUT_CLASSES = frozenset({("langchain_core", "ToolOutputMixin")})
_CALL_OUTPUT_REMEDY = "a ToolMessage or a Command belongs to one call; return a value instead"

guarded_functions: ContextVar[tuple[Attempt, list[Any]] | None] = ContextVar(
    "keelog.guarded_functions", default=None
)
"""The functions of an attempt's tool. Middleware and callbacks may call other keyed tools."""

_is_call_output_class: Callable[[type], bool] = functools.lru_cache(256)(
    functools.partial(is_subclass_by_name, classes=_CALL_OUTPUT_CLASSES)
)
_is_context_class: Callable[[type], bool] = functools.lru_cache(256)(is_context_annotation)
_is_interrupt_class: Callable[[type], bool] = functools.lru_cache(256)(
    functools.partial(is_subclass_by_name, classes=_INTERRUPT_CLASSES)
)


class _KeyedCall(NamedTuple):
    key: str
    guard: _native.Guard
    arguments: dict[str, Any]
    recorded: dict[str, Any]


class KeyedTool(Tool[P, R]):
    """The state behind the function that `Log.tool` returns."""

    def __init__(
        self,
        function: Callable[P, R],
        *,
        get_log: Callable[[], _native.Log],
        log_path: str,
        key: Callable[..., Key],
        ignore: Iterable[str],
        busy_timeout: float | None,
        retry_delay: float | None,
        **options: Any,
    ) -> None:
        super().__init__(function, **options)
        self._get_log = get_log
        self._log_path = log_path
        self._timing = (busy_timeout, retry_delay)
        self._policy = (self.mode, self.observer is not None, False)
        _native.check_policy(self.name, self._policy)
        if self.name == "<lambda>":
            raise _build_definition_error("a keyed lambda needs name=…, which scopes its keys")
        parameters = self._binder.signature.parameters
        self._defaults = {
            name: it.default for name, it in parameters.items() if it.default is not it.empty
        }
        self._ignored_names = {ignore} if isinstance(ignore, str) else set(ignore)
        self._check_names("ignore", self._ignored_names)
        self._ignored_names.update(name for name in [*parameters][:1] if name in ("self", "cls"))
        returned = self._codecs.resolve_annotation("return")
        if isinstance(returned, type) and _is_call_output_class(returned):
            raise _build_definition_error(f"keyed tool {self.name}: {_CALL_OUTPUT_REMEDY}")
        self._key = self._adapt_callback("key", key)
        self._evidence = self.evidence and self._adapt_callback("evidence", self.evidence)
        self._observer = self.observer and self._adapt_observer(self.observer)
        self.instance: object = None
        """The first argument, if this tool was taken from a bound method."""

    def build_wrapper(self) -> Callable[P, R]:
        """Frameworks inspect a tool's function, so the result is a real one."""

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await drive(self._route_call(args, kwargs))

        def call(*args: Any, **kwargs: Any) -> Any:
            steps = self._route_call(args, kwargs)
            return drive(steps) if self._wraps_async and has_running_loop() else block(steps)

        wrapper = call_async if self._is_async else call
        functools.update_wrapper(wrapper, self.function)
        vars(wrapper).update(
            __keelog_keyed__=True, __keelog_wrapper__=wrapper, __keelog_tool__=self
        )
        self._wrapper = wrapper
        return wrapper  # type: ignore[return-value]

    def identify_call(self, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Returns the call's key, and the arguments that are recorded and compared under it."""
        unrecorded_names, untyped_names = self._unrecorded_names, self._untyped_names
        recorded = {
            name: value
            for name, value in arguments.items()
            if name not in unrecorded_names
            and not (name in untyped_names and _is_context_class(type(value)))
        }
        recorded = self._codecs.encode_arguments(recorded)
        self._codecs.check_json(recorded)
        return format_key(self.name, self._key(arguments)), recorded

    def _check_names(self, option: str, names: Iterable[str]) -> None:
        parameters = self._binder.signature.parameters
        unknown_names = sorted(set(names) - set(parameters))
        if unknown_names and not self._binder.has_var_keyword:
            raise _build_definition_error(
                f"{option} of tool {self.name} names {', '.join(unknown_names)}, but the tool's "
                f"parameters are ({', '.join(parameters)})"
            )

    def _adapt_callback(
        self, option: str, callback: Callable[..., Any]
    ) -> Callable[[dict[str, Any]], Any]:
        """Returns a function that passes `callback` the arguments that it names."""
        if not callable(callback):
            raise _build_definition_error(
                f"{option} of tool {self.name} must be a function, not {callback!r}"
            )
        parameters = inspect.signature(callback).parameters.values()
        named = [it for it in parameters if it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL)]
        self._check_names(option, (it.name for it in named if it.default is it.empty))
        if any(it.kind is it.VAR_KEYWORD for it in parameters):
            return lambda arguments: callback(**arguments)
        if any(it.kind in (it.VAR_POSITIONAL, it.POSITIONAL_ONLY) for it in parameters):
            raise _build_definition_error(
                f"{option} of tool {self.name} must take arguments by name"
            )
        names = [it.name for it in named]
        return lambda arguments: callback(**{it: arguments[it] for it in names if it in arguments})

    def _adapt_observer(self, observer: Callable[..., Any]) -> Callable[..., Any]:
        """Returns an observer whose result is JSON."""

        def encode(observed: Any) -> tuple[str, Any]:
            kind, result = Observed(*observed)
            return kind, self._codecs.result.encode(result)

        async def encode_awaited(observed: Any) -> tuple[str, Any]:
            return encode(await observed)

        async def observe_async(operation: _native.Operation) -> Any:
            return encode(await observer(operation))

        def observe(operation: _native.Operation) -> Any:
            observed = observer(operation)
            return encode_awaited(observed) if inspect.isawaitable(observed) else encode(observed)

        return observe_async if is_async(observer) else observe

    @cached_property
    def _unrecorded_names(self) -> set[str]:
        names = self._binder.signature.parameters
        return self._ignored_names | set(filter(self._codecs.is_context, names))

    @cached_property
    def _untyped_names(self) -> set[str]:
        names = self._binder.signature.parameters
        return {name for name in names if self._codecs.resolve_annotation(name) is Any}

    def _complete_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if self.instance is not None:
            arguments = {**arguments, next(iter(self._binder.signature.parameters)): self.instance}
        return {**self._defaults, **arguments}

    def _gather_evidence(self, arguments: dict[str, Any]) -> Steps[Any]:
        if self._evidence is None:
            return None
        return (yield from invoke(self._evidence, arguments))

    def _bind_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _KeyedCall:
        if self.instance is not None:
            args = (self.instance, *args)
        arguments = self._binder.bind_arguments(args, kwargs)
        return self._prepare_call({**self._defaults, **arguments} if self._defaults else arguments)

    def _prepare_call(self, arguments: dict[str, Any]) -> _KeyedCall:
        """Makes every check that can refuse a call before anything is written."""
        self._codecs.check_result(is_replayed=True)
        key, recorded = self.identify_call(arguments)
        guard = self._get_log().guard_key(self.name, key, *self._timing)
        return _KeyedCall(key, guard, arguments, recorded)

    def _route_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps[Any]:
        attempt = current_attempt.get()
        if attempt is not None and attempt.tool.is_keyed:
            guarded = guarded_functions.get()
            if guarded is None or guarded[0] is not attempt or self._wrapper in guarded[1]:
                return self._call_under_guard(attempt, args, kwargs)
        if (run := current_run.get()) is not None:
            return self._call(*run, args, kwargs)
        return self._call_alone(args, kwargs)

    def _call_alone(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps[Any]:
        return _deliver((yield from self._run_key(self._bind_call(args, kwargs))))

    def _call_under_guard(
        self, attempt: Attempt, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Steps[Any]:
        attempt.keyed_outcome = None
        try:
            self._check_log(attempt.log_path)
            call = self._bind_call(args, kwargs)
        except Exception as error:
            outcome = _build_refusal_outcome(error, attempt.native)
        else:
            outcome = yield from self._run_key(call, attempt.native, attempt.unsynced)
        if outcome.error is not None:
            attempt.keyed_outcome = outcome
        return _deliver(outcome)

    def _call(
        self, run: _native.Run, origin: Origin, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Steps[Any]:
        self._check_log(origin.log_path)
        call = self._bind_call(args, kwargs)
        pending = run.dispatch(generate_call_id(), self.name, call.recorded, "idempotent")
        return (yield from self._run_linked(pending, origin, call))

    def _execute(
        self, call: _native.Call, origin: Origin, arguments: dict[str, Any] | None = None
    ) -> Steps[Any]:
        self._check_log(origin.log_path)
        try:
            keyed_call = self._prepare_call(self._decode_arguments(call.args))
        except Exception as error:
            yield from commit(call.deny(str(describe_exception(error))))
            raise
        return (yield from self._run_linked(call.dispatch("idempotent", None), origin, keyed_call))

    def _retry(self, call: _native.OpenCall, origin: Origin) -> Steps[Any]:
        self._check_log(origin.log_path)
        if origin.session.startswith(_KEY_SESSION_PREFIX):
            return (yield from super()._retry(call, origin))
        keyed_call = self._prepare_call(self._decode_retry_arguments(call))
        if call.facts().get("key_session") not in (None, keyed_call.guard.session):
            message = f"{call} and cannot be retried: its key was not {keyed_call.key!r}; settle it"
            raise with_code("key_changed", Refused(message))
        self._check_retry(call, "idempotent")
        return (yield from self._run_linked(call.retry(), origin, keyed_call))

    def _check_log(self, log_path: str) -> None:
        """An outer call is resolved from its key, which has to be in the same log."""
        if log_path != self._log_path:
            message = (
                f"keyed tool {self.name} belongs to the log {self._log_path}, but was called in a "
                f"session of {log_path}; define it with that log's `tool`"
            )
            raise with_code("invalid_argument", Refused(message))

    def _run_linked(
        self, pending: _native.Pending[_native.Dispatched], origin: Origin, call: _KeyedCall
    ) -> Steps[Any]:
        """Runs the key as one call of a run, so that one `settle` closes both."""
        # The key decides whether the effect runs, so this call shares the key's two syncs.
        staged, unsynced = pending.take_staged(), list[object]()
        dispatched = staged[0] if staged else (yield from await_dispatch(pending))
        try:
            outcome = yield from self._run_key(call, dispatched, unsynced)
        except GeneratorExit:
            dispatched.abandon()
            raise
        except BaseException as error:
            outcome = _build_outcome("cancelled", error)
        # The key keeps the pause. The run gets a new call when the framework resumes.
        is_paused = outcome.kind == "paused"
        outer = Outcome("no_effect", "It paused for input.") if is_paused else outcome
        yield from record_outcome(dispatched, origin.session, outer)
        if isinstance(outcome.error, OutcomeUnknown) and not outcome.error.is_settled:
            reason = f"may or may not have taken effect under key {call.key!r}"
            unknown = build_unknown_error(dispatched.operation, origin.session, reason)
            raise unknown from outcome.error.__cause__
        return _deliver(outcome)

    def _run_key(
        self,
        call: _KeyedCall,
        outer: _OuterCall | None = None,
        unsynced: list[object] | None = None,
    ) -> Steps[Outcome]:
        """Runs or replays the key. Returns the outcome that the `outer` call has to record."""
        attempt_count = 0

        def run_attempt(attempt: Attempt) -> Steps[Outcome]:
            nonlocal attempt_count
            attempt_count += 1
            if attempt_count == 1:
                return self._run_function(call.arguments)
            # An earlier attempt may have mutated its arguments.
            restored = self._codecs.decode_arguments(attempt.operation.args)
            return self._run_function({**call.arguments, **restored})

        guard, uses_thread = call.guard, not self._is_async
        spec = ToolSpec(
            run_attempt, self.mode, self.fails_on, self._observer, False, uses_thread, unsynced
        )
        try:
            if outer is not None:
                outer.link_key(self.name, call.key)
        except Exception as error:
            return _build_outcome("unresolved", error)
        try:
            evidence = (yield from self._gather_evidence(call.arguments)) if self.evidence else None
        except Exception as error:
            # Only a new call needs evidence, and the effect may have removed its source.
            records = guard.list_calls("all", limit=1)
            if not records or records[0].is_error or records[0].state == "running":
                return _build_refusal_outcome(error, outer)
            evidence = None
        try:
            request = CallRequest("call", self.name, call.recorded, evidence=evidence)
            pending = guard.begin_call(request, self._policy, list_enclosing_operations())
            result, is_error, outcome = yield from run_actions(guard, pending, spec, self._log_path)
        except OutcomeUnknown as error:
            if not error.is_settled:
                return _build_outcome("unresolved", error)
            return Outcome("failed", guard.list_calls("all", limit=1)[0].result, error=error)
        except Exception as error:
            if attempt_count > 0 or isinstance(error, Busy | StorageError):
                return _build_outcome("unresolved", error)
            return _build_refusal_outcome(error, outer)
        if outcome is not None:
            return outcome._replace(kind="no_effect") if outcome.kind == "timed_out" else outcome
        if is_error:
            return Outcome("failed", result, error=ToolFailed(result))
        return Outcome("returned", result, self._decode_result(result))

    def _run_function(self, arguments: dict[str, Any]) -> Steps[Outcome]:
        outcome = yield from super()._run_function(arguments)
        if _is_interrupt_class(type(outcome.payload if outcome.error is None else outcome.error)):
            return outcome._replace(kind="paused", value=None)
        if _is_call_output_class(type(outcome.payload)):
            return Outcome("unresolved", f"a result that cannot be stored: {_CALL_OUTPUT_REMEDY}")
        return outcome

    def _decode_result(self, recorded: Any) -> Any:
        try:
            return self._codecs.result.decode(recorded)
        except Exception:
            # It was settled with another type, or the annotation changed. The effect still counts.
            return recorded


def get_tool(function: Callable[..., Any], default_name: str | None = None) -> Tool[..., Any]:
    """Returns the tool behind `function`. With a `default_name`, any function is accepted."""
    if isinstance(function, Tool):
        return function
    wrapper = function.__func__ if isinstance(function, MethodType) else function
    # `functools.wraps` copies the attributes to other decorators, which must not be skipped.
    if getattr(wrapper, "__keelog_wrapper__", None) is wrapper:
        tool: KeyedTool[..., Any] = vars(wrapper)["__keelog_tool__"]
        if isinstance(function, MethodType):
            tool = copy.copy(tool)
            tool.instance = function.__self__
        return tool
    if default_name is None:
        raise _build_definition_error(
            f"{function!r} is not a tool; its outermost decorator must be keelog.tool or log.tool"
        )
    return Tool(function, name=default_name)


def format_key(tool: str, key: object) -> str:
    if isinstance(key, str) and key:
        return key
    if isinstance(key, int | UUID) and not isinstance(key, bool):
        return str(int(key) if isinstance(key, int) else key)
    message = f"a key of tool {tool} must be a non-empty str, an int or a UUID, not {key!r}"
    raise with_code("invalid_argument", (ValueError if key == "" else TypeError)(message))


def _build_definition_error(message: str) -> TypeError:
    return with_code("invalid_argument", TypeError(message))


def _build_outcome(kind: OutcomeKind, error: BaseException) -> Outcome:
    return Outcome(kind, describe_exception(error), error=error)


def _build_refusal_outcome(error: Exception, outer: _OuterCall | None) -> Outcome:
    """For an error that kept the key from running. It says nothing about an earlier attempt."""
    is_retry = outer is not None and outer.operation.attempt > 1
    return _build_outcome("unresolved" if is_retry else "no_effect", error)


def _deliver(outcome: Outcome) -> Any:
    if outcome.error is not None:
        raise outcome.error
    return outcome.payload
