"""Wraps each kind of local tool, below the SDK's handlers that turn exceptions into results."""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from agents import (
    Agent,
    ApplyPatchOperation,
    ApplyPatchResult,
    ApplyPatchTool,
    CustomTool,
    FunctionTool,
    LocalShellCommandRequest,
    LocalShellTool,
    RunContextWrapper,
    ShellCommandRequest,
    ShellTool,
    default_tool_error_function,
)
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall
from openai.types.responses.response_output_item import LocalShellCall
from pydantic import BaseModel

from .._actions import Attempt, Finished, ToolSpec
from .._errors import Error, ToolFailed
from .._guard import Policy
from .._io import Step, Steps, is_async
from .._outcome import Outcome
from . import _sdk
from ._errors import Refused, convert_error
from ._items import Item, format_output
from ._run import Run, SessionState


class GuardedTool:
    """`original` under the guard. `tool` is the copy that the SDK gets."""

    def __init__(
        self, original: Any, session: SessionState, policy: Policy, notes: dict[str, Any]
    ) -> None:
        self.original = original
        self.source = original
        """The application's own object. It differs from `original` for an agent that is a tool."""
        self.name = get_tool_name(original)
        self.session = session
        self.policy = policy
        self.notes = notes
        self.tool = copy.copy(original)
        self.initial_fields: dict[str, Any] = {}
        self.is_keyed = self.uses_thread = False

    def restore_source(self, tool: Any) -> Any:
        """The unguarded form of `tool`, which is `self.tool` with any fields changed since."""
        source = copy.copy(self.source)
        for key, value in vars(tool).items():
            if key != _get_hook_name(tool) and value is not self.initial_fields.get(key, value):
                setattr(source, key, value)
        return source

    def build_request(self, call: Item, context: RunContextWrapper[Any]) -> Any:
        """Rebuilds what the SDK passed to the tool, for a call that is retried in a later run."""
        raise NotImplementedError

    async def execute(self, request: Any) -> Outcome:
        raise NotImplementedError

    def is_argument_error(self, error: Exception) -> bool:
        return False

    def build_spec(self, run: Run, request: Any) -> ToolSpec:
        async def make_attempt(attempt: Attempt) -> Outcome:
            try:
                with run.enter_attempt(attempt):
                    outcome = await self.execute(request)
                is_masked = _sdk.is_masked_failure(self.original, outcome.payload)
                if is_masked and attempt.tool.mode != "replay_safe":
                    return Outcome("unknown", f"a failure or a timeout: {outcome.value}")
                return outcome
            except Exception as error:
                outcome = attempt.classify(error)
                if self.is_argument_error(error):
                    outcome = outcome._replace(kind="no_effect")
                # The SDK hides an exception's text from the model, which may be shown this record.
                is_harmless = outcome.kind == "timed_out" and attempt.tool.mode == "replay_safe"
                if (outcome.kind == "no_effect" or is_harmless) and not isinstance(error, Error):
                    message = default_tool_error_function(RunContextWrapper(None), error)
                    return outcome._replace(value=message)
                return outcome

        def run_steps(attempt: Attempt) -> Steps[Outcome]:
            start = functools.partial(make_attempt, attempt)
            outcome: Outcome = yield Step(start, start)
            return outcome

        return self.policy.build_tool(
            self.name, run_steps, is_keyed=self.is_keyed, uses_thread=self.uses_thread
        )


class GuardedFunction(GuardedTool):
    def __init__(
        self, original: FunctionTool, session: SessionState, policy: Policy, notes: dict[str, Any]
    ) -> None:
        super().__init__(original, session, policy, notes)
        if policy.get_mode(self.name) != "replay_safe":
            _check_no_retry_layer(original)
        if (function := getattr(original, "__wrapped__", None)) is not None:
            unbound = getattr(function, "__func__", function)
            self.is_keyed = getattr(unbound, "__keelog_wrapper__", None) is unbound
            self.uses_thread = not is_async(function)
        self._is_agent = _sdk.get_nested_agent(original) is not None
        self._raising = _sdk.set_failure_function(copy.copy(original), None)
        self._raising.timeout_behavior = "raise_exception"
        self.tool.timeout_seconds = None
        self.tool.on_invoke_tool = _Invoker(self)
        _sdk.set_failure_function(self.tool, self._handle_cancellation)

    def build_request(self, call: Item, context: RunContextWrapper[Any]) -> ToolContext[Any]:
        tool_call = ResponseFunctionToolCall(**call)
        return ToolContext.from_agent_context(context, call["call_id"], tool_call=tool_call)

    async def execute(self, request: ToolContext[Any]) -> Outcome:
        result = await _sdk.invoke_tool(self._raising, request)
        if self._is_agent and _sdk.is_nested_run_interrupted(request):
            return Outcome("paused", payload=result)
        try:
            return Outcome(
                "returned", _sdk.serialize_output(self.original, request, result), result
            )
        except Exception as error:
            return Outcome("unresolved", "an output that cannot be serialized", error=error)

    def is_argument_error(self, error: Exception) -> bool:
        return _sdk.is_argument_error(self.original, error)

    async def invoke(self, context: ToolContext[Any], arguments: str) -> Any:
        if context.agent is not None and not isinstance(context.agent, Agent):
            raise Refused(
                f"tool {self.name!r} is guarded, but a realtime session does not use keelog's "
                "history; give it the unguarded tool, with @log.tool(key=…) on its function"
            )
        if context.tool_call is None or context.tool_arguments != arguments:
            call = {
                "type": "function_call",
                "call_id": context.tool_call_id,
                "arguments": arguments,
            }
            context = self.build_request({**call, "name": self.original.name}, context)
        run, notes = self.session.get_run(), self.notes
        config, behavior = context.run_config, getattr(context.agent, "tool_use_behavior", None)
        if config and config.output_guardrails and behavior not in (None, "run_llm_again"):
            notes = {**notes, "is_checked": True, "may_be_final": True}
        call, spec = _dump_call(context.tool_call), self.build_spec(run, context)
        try:
            is_paused = self._is_agent and _sdk.is_nested_run_pending(context)
            finished = await run.run_call(self.name, call, notes, spec, is_paused=is_paused)
        except Error as error:
            raise convert_error(error) from error.__cause__
        return await self._deliver(finished, context)

    async def _deliver(self, finished: Finished, context: ToolContext[Any]) -> Any:
        outcome = finished.outcome
        if outcome is not None and outcome.error is None:
            return outcome.payload
        if outcome is not None and outcome.error is not None and outcome.kind != "failed":
            # A keyed tool of another log is an error for the application, and not for the model.
            if isinstance(outcome.error, Error) and outcome.error.code == "invalid_argument":
                raise convert_error(outcome.error)
            return await _sdk.format_error(self.original, context, outcome.error)
        if finished.is_error:
            _sdk.skip_output_schema(context)
        if outcome is not None:
            return finished.result
        output = format_output(finished.result)
        if isinstance(output, str):
            return output
        return [{**part, "type": part["type"].removeprefix("input_")} for part in output]

    async def _handle_cancellation(self, context: Any, error: Exception) -> Any:
        """The SDK calls this for a tool that raised `CancelledError` in a run that goes on."""
        run = self.session.get_run()
        if (record := run.find_record(context.tool_call_id)) is None:
            raise asyncio.CancelledError
        spec = self.build_spec(run, context)
        return await self._deliver(await run.close_call(record, spec), context)


class _Invoker(_sdk.ProxyInvoker):
    def __init__(self, guarded: GuardedFunction) -> None:
        super().__init__(guarded.original)
        self.guarded = guarded

    async def __call__(self, ctx: ToolContext[Any], input: str) -> Any:
        return await self.guarded.invoke(ctx, input)


def _check_no_retry_layer(tool: FunctionTool) -> None:
    name = tool.qualified_name
    if getattr(_sdk.get_mcp_server(tool), "max_retry_attempts", 0):
        problem = "its MCP server has max_retry_attempts, which would repeat it; set that to 0"
    elif not isinstance(_sdk.get_invoker(tool), _sdk.Invoker) and _wraps_invoker(tool):
        problem = (
            "its on_invoke_tool wraps another tool's, which hides exceptions and may be retried; "
            "wrap the Python function and pass the result to function_tool"
        )
    else:
        return
    message = f'cannot guard tool {name!r}: {problem}, or declare it "replay_safe" or exempt'
    error = Refused(message)
    error.code = "retry_below_guard"
    raise error


def _wraps_invoker(tool: FunctionTool) -> bool:
    values: list[Any] = [tool.on_invoke_tool]
    for _ in range(4):
        values = [referent for value in values for referent in _list_referents(value)]
        if any(isinstance(value, _sdk.Invoker) for value in values):
            return True
    return False


def _list_referents(value: Any) -> Iterator[Any]:
    if isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif inspect.isfunction(value) or inspect.ismethod(value):
        function: Any = getattr(value, "__func__", value)
        names = function.__code__.co_names
        referents: list[Any] = [function.__globals__.get(name) for name in names]
        referents += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            try:
                referents.append(cell.cell_contents)
            except ValueError:
                continue
        referents += getattr(getattr(value, "__self__", None), "__dict__", {}).values()
        for referent in referents:
            is_invoked = isinstance(referent, FunctionTool) and "on_invoke_tool" in names
            yield referent.on_invoke_tool if is_invoked else referent
    elif callable(value) and not isinstance(value, type):
        yield value.__call__


class GuardedExecutor(GuardedTool):
    """A shell, patch or custom tool. The SDK reports its exceptions to the model as failures."""

    def __init__(
        self, original: Any, session: SessionState, policy: Policy, notes: dict[str, Any]
    ) -> None:
        super().__init__(original, session, policy, notes)
        self.tool.__dict__[_get_hook_name(original)] = self

    async def run_call(self, call: Item, request: Any) -> Any:
        run = self.session.get_run()
        try:
            spec = self.build_spec(run, request)
            finished = await run.run_call(self.name, call, self.notes, spec, is_paused=False)
        except Error as error:
            converted = convert_error(error)
            run.defer_error(converted)
            raise converted from error.__cause__
        outcome = finished.outcome
        if outcome is not None and outcome.error is None:
            return outcome.payload
        if outcome is not None and outcome.error is not None and outcome.kind != "failed":
            raise outcome.error
        output = format_output(finished.result)
        if finished.is_error and not isinstance(self.original, LocalShellTool):
            raise ToolFailed(output)
        return output


class GuardedShell(GuardedExecutor):
    def __call__(self, request: ShellCommandRequest | LocalShellCommandRequest) -> Awaitable[Any]:
        is_local = isinstance(request, LocalShellCommandRequest)
        call = _dump_call(request.data if is_local else request.data.raw)  # type: ignore[union-attr]
        call["type"] = "local_shell_call" if is_local else "shell_call"
        return self.run_call({**call, "call_id": request.data.call_id}, request)

    def build_request(self, call: Item, context: RunContextWrapper[Any]) -> Any:
        if isinstance(self.original, LocalShellTool):
            return LocalShellCommandRequest(context, LocalShellCall(id=call["call_id"], **call))
        return ShellCommandRequest(context, _sdk.coerce_shell_call(call))

    async def execute(self, request: Any) -> Outcome:
        result = await _resolve(self.original.executor(request))
        return Outcome("returned", _sdk.render_shell_result(result), result)


class GuardedCustom(GuardedExecutor):
    def __call__(self, context: ToolContext[Any], text: str) -> Awaitable[Any]:
        call = {"type": "custom_tool_call", "call_id": context.tool_call_id, "name": self.name}
        return self.run_call({**call, "input": text}, context)

    def build_request(self, call: Item, context: RunContextWrapper[Any]) -> ToolContext[Any]:
        return ToolContext.from_agent_context(
            context, call["call_id"], tool_name=self.name, tool_arguments=call["input"]
        )

    async def execute(self, request: ToolContext[Any]) -> Outcome:
        try:
            result = await _resolve(self.original.on_invoke_tool(request, request.tool_arguments))
        except Exception as error:
            if not _sdk.is_rejected_patch(self.original, request.tool_arguments, error):
                raise
            return Outcome("failed", str(error), error=error)
        return Outcome("returned", str(result), result)


class GuardedEditor(GuardedExecutor):
    """Each operation of a patch is one call."""

    def apply_operation(self, operation: ApplyPatchOperation) -> Awaitable[Any]:
        fields = {key: getattr(operation, key) for key in ("type", "path", "diff", "move_to")}
        call = {"type": "apply_patch_call", "call_id": operation.call_id, "status": "completed"}
        fields = {key: value for key, value in fields.items() if value is not None}
        return self.run_call({**call, "operation": fields}, operation)

    create_file = update_file = delete_file = apply_operation

    def build_request(self, call: Item, context: RunContextWrapper[Any]) -> ApplyPatchOperation:
        operation = ApplyPatchOperation(**call["operation"], ctx_wrapper=context)
        return dataclasses.replace(operation, call_id=call["call_id"])

    async def execute(self, request: ApplyPatchOperation) -> Outcome:
        payload = await _resolve(getattr(self.original.editor, request.type)(request))
        result = _sdk.normalize_patch_result(payload) or ApplyPatchResult()
        return Outcome(
            "failed" if result.status == "failed" else "returned", result.output or "", payload
        )


_KINDS: tuple[tuple[type[Any], str, Callable[..., GuardedTool]], ...] = (
    (FunctionTool, "on_invoke_tool", GuardedFunction),
    (CustomTool, "on_invoke_tool", GuardedCustom),
    (ShellTool, "executor", GuardedShell),
    (LocalShellTool, "executor", GuardedShell),
    (ApplyPatchTool, "editor", GuardedEditor),
)


def _get_hook_name(tool: object) -> str:
    return next((name for kind, name, _ in _KINDS if isinstance(tool, kind)), "")


def get_wrapper_class(tool: object) -> Callable[..., GuardedTool] | None:
    return next((wrapper for kind, _, wrapper in _KINDS if isinstance(tool, kind)), None)


def get_guarded_tool(tool: object) -> GuardedTool | None:
    if isinstance(tool, FunctionTool):
        invoker = _sdk.get_invoker(tool)
        return invoker.guarded if isinstance(invoker, _Invoker) else None
    hook = getattr(tool, _get_hook_name(tool), None)
    return hook if isinstance(hook, GuardedTool) else None


def get_tool_name(tool: Any) -> str:
    return str(tool.qualified_name if isinstance(tool, FunctionTool) else tool.name)


def _dump_call(call: Any) -> Item:
    if isinstance(call, BaseModel):
        call = call.model_dump(mode="json", by_alias=True, exclude_unset=True)
    # With its `id`, the API would also require the reasoning that preceded it.
    return {"type": "function_call", **{key: value for key, value in call.items() if key != "id"}}


async def _resolve(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
