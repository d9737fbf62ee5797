"""Runs a tool in its `ToolNode`, and translates how it ended into an outcome."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool, Tool, ToolException
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand, is_invalid_resume
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from .._actions import Attempt, Finished
from .._errors import Error, with_code
from .._io import Step, Steps
from .._keyed import guarded_functions
from .._outcome import Outcome, describe_exception
from ._context import ToolCallContext, current_call
from ._errors import Refused
from ._monitor import ORDER_REMEDY, ToolMonitor, current_monitor
from ._private_api import (
    COUNTER_NAMES,
    get_counter,
    has_async_method,
    is_tool_node_executor,
    replace_counters,
)
from ._results import (
    build_message,
    deserialize_output,
    get_envelope,
    has_only_json_content,
    serialize_output,
)


def _list_functions(tool: BaseTool | None) -> list[Any]:
    if not isinstance(tool, StructuredTool | Tool):
        return []
    return [getattr(it, "__func__", it) for it in (tool.func, tool.coroutine) if it is not None]


def is_keyed(tool: BaseTool | None) -> bool:
    functions = _list_functions(tool)
    return bool(functions) and all(getattr(it, "__keelog_wrapper__", 0) is it for it in functions)


def _wraps_runnable(tool: BaseTool | None) -> bool:
    modules = (getattr(function, "__module__", None) or "" for function in _list_functions(tool))
    return any(module.startswith("langchain_core.") for module in modules)


def _may_skip_callbacks(tool: BaseTool | None) -> bool:
    return tool is not None and any(
        not getattr(type(tool), name).__module__.startswith("langchain_core.")
        for name in ("invoke", "ainvoke", "run", "arun")
    )


def uses_thread(tool: BaseTool | None) -> bool:
    """Whether the tool may run on another thread when it is awaited."""
    if isinstance(tool, StructuredTool | Tool):
        return tool.coroutine is None or _wraps_runnable(tool)
    return tool is None or not has_async_method(tool)


class ToolRunner:
    """Makes the attempts of one call, and returns its output to the graph."""

    def __init__(
        self,
        request: ToolCallRequest,
        execute: Callable[[ToolCallRequest], Any],
        context: ToolCallContext,
        is_repeatable: Callable[[str], bool],
    ) -> None:
        self._request, self._execute = request, execute
        self._context, self._is_repeatable = context, is_repeatable
        self._refusal: Exception | None = None
        self._counters = {name: get_counter(context.config, name) for name in COUNTER_NAMES}
        self._numbers: dict[str, dict[int, int]] = {name: {} for name in COUNTER_NAMES}

    def _take_number(self, name: str, indexes: itertools.count[int]) -> int:
        """A retry gets the first attempt's numbers, and so its resume values and checkpoints."""
        context, numbers, index = self._context, self._numbers[name], next(indexes)
        if name != "interrupt_counter" and not context.has_own_task:
            # A node numbers its subgraphs and tasks as they start, and finds their checkpoints by
            # number. A number that a replayed call does not take must not pass to its sibling.
            key = ascii((context.notes["id"], context.notes.get("twin")))
            return (zlib.crc32(key.encode()) + 1) * 1_000_000 + index
        if index not in numbers:
            numbers[index] = self._counters[name]()
        return numbers[index]

    def run_attempt(self, attempt: Attempt) -> Steps[Outcome]:
        context, request = self._context, self._request
        is_runnable = _wraps_runnable(request.tool)
        monitor = ToolMonitor(
            attempt, context.tool_name, context.call["id"], is_runnable, self._is_repeatable
        )
        if request.tool is not None:
            request = request.override(tool=monitor.instrument_tool(request.tool))
        # `execute` passes this very dict to the tool.
        config, outer_monitor = context.config, current_monitor.get()
        configurable = config["configurable"]
        counters = {it: partial(self._take_number, it, itertools.count()) for it in COUNTER_NAMES}
        config["configurable"] = replace_counters(configurable, counters)
        current_monitor.set(monitor)
        current_call.set(context)
        context.operation_id, outer_functions = attempt.operation.id, guarded_functions.get()
        guarded_functions.set((attempt, _list_functions(request.tool)))
        output: Any = None
        raised = None
        try:
            execute = partial(self._execute, request)
            output = yield Step(execute, execute)
        except Exception as error:
            raised = error
        finally:
            config["configurable"] = configurable
            current_monitor.set(outer_monitor)
            current_call.set(context.enclosing)
            guarded_functions.set(outer_functions)
            context.operation_id = None
        outcome = self._build_outcome(attempt, monitor, output, raised)
        if attempt.tool.is_keyed and getattr(monitor.error, "code", None) == "invalid_argument":
            self._refusal = with_code("invalid_argument", Refused(str(monitor.error)))
        if monitor.refusal is not None:
            self._refusal = monitor.refusal
            if outcome.kind in ("unknown", "timed_out", "unresolved"):
                return outcome._replace(value=f"{outcome.value} ({monitor.refusal})")
        return outcome

    def _build_outcome(
        self, attempt: Attempt, monitor: ToolMonitor, output: Any, raised: Exception | None
    ) -> Outcome:
        """`output` or `raised` is what came out of the handlers and middleware above the tool."""
        error = monitor.error or raised
        if monitor.is_running:
            cause = f"a return while the tool still ran; {ORDER_REMEDY}"
            return Outcome("unresolved", cause, error=error)
        if isinstance(error, ParentCommand):
            return self._build_returned(error.args[0], error)
        # Middleware below the guard may have supplied a tool whose handlers are not intercepted.
        is_own_error = _is_error(monitor.output) and is_tool_node_executor(self._execute)
        has_failed = raised is not None or (_is_error(output) and not is_own_error)
        is_repeatable = attempt.tool.mode == "replay_safe" or attempt.tool.is_keyed
        if monitor.has_returned and has_failed and not is_repeatable:
            # An error or a pause after the effect would make the model or the graph repeat it.
            cause = describe_exception(raised) if raised else output.text
            remedy = "" if is_tool_node_executor(self._execute) else f" ({ORDER_REMEDY})"
            cause = f"{cause}, after the tool had returned{remedy}"
            return Outcome("unresolved", cause, error=raised)
        is_unobserved = not monitor.has_returned and _may_skip_callbacks(self._request.tool)
        if error is None and is_unobserved and has_failed and not is_repeatable:
            # A handler may have built this output from an exception that no callback reported.
            return Outcome("unresolved", output.text)
        if error is None and _is_shell_timeout(output) and not is_repeatable:
            return Outcome("timed_out", output.text)
        if error is None:
            return self._build_returned(output)
        if isinstance(error, GraphInterrupt) or is_invalid_resume(error):
            return Outcome("paused", error=error)
        is_before_effect = monitor.has_bad_arguments or error is monitor.refusal
        outcome = attempt.classify(error, type(error) if is_before_effect else ToolException)  # type: ignore[arg-type]
        if outcome.kind == "failed":
            return outcome._replace(payload=self._build_message(outcome.value, True))
        if outcome.kind == "unknown" and isinstance(error, GraphBubbleUp):
            # Such as `GraphDrained`: the graph stops, and the call stays open.
            return outcome if isinstance(error, Error) else outcome._replace(kind="cancelled")
        return outcome._replace(payload=output, error=raised or error)

    def _build_returned(self, output: Any, command: ParentCommand | None = None) -> Outcome:
        context, interrupt_count = self._context, len(self._numbers["interrupt_counter"])
        if not interrupt_count and has_only_json_content(
            output, context.call["name"], context.call["id"]
        ):
            return Outcome("returned", output.content, output)
        try:
            result = serialize_output(
                output, context.saver, raised=command is not None, interrupts=interrupt_count
            )
        except Exception as error:
            return Outcome("unresolved", f"a result that cannot be stored: {error}", error=error)
        return Outcome("returned", result, None if command else output, command)

    def _build_message(self, content: Any, is_error: bool) -> ToolMessage:
        call = self._context.call
        return build_message(call["name"], call["id"], content, is_error)

    def deliver_output(self, finished: Finished) -> Any:
        if self._refusal is not None:
            raise self._refusal
        if (outcome := finished.outcome) is not None:
            if outcome.payload is None and outcome.error is not None:
                raise outcome.error
            return outcome.payload
        envelope = get_envelope(finished.result)
        if "data" not in envelope:
            return self._build_message(finished.result, finished.is_error)
        # Resume values go to a node's `interrupt` calls by index. A sibling must not get these.
        for _ in range(envelope["interrupts"]):
            self._counters["interrupt_counter"]()
        output = deserialize_output(envelope, self._context.saver)
        if envelope["raised"] and isinstance(output, Command):
            raise ParentCommand(output)
        return output


def _is_error(output: Any) -> bool:
    return isinstance(output, ToolMessage) and output.status == "error"


def _is_shell_timeout(output: Any) -> bool:
    """`ShellToolMiddleware` turns a timeout into an error message with this artifact."""
    artifact = output.artifact if _is_error(output) else None
    return isinstance(artifact, dict) and artifact.get("timed_out") is True
