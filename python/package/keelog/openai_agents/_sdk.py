"""Every use of the SDK's private APIs. The import fails if the installed SDK lacks one."""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import functools
import inspect
import re
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

import agents
from agents import Agent, FunctionTool, Handoff, ItemHelpers, RunContextWrapper
from agents.tool_context import ToolContext

try:
    from agents import agent_tool_state as _nested_state
    from agents import tool as _tool
    from agents.handoffs.history import _flatten_nested_history_messages
    from agents.lazy import Lazy
    from agents.mcp.util import _MCPPolicyInvoker
    from agents.memory.session import SessionABC, _CompactionSnapshot
    from agents.memory.session_settings import coerce_session_settings as coerce_session_settings
    from agents.memory.session_settings import resolve_session_limit as resolve_session_limit
    from agents.run_context import _ToolInvocationRecord
    from agents.run_internal import agent_tool_configuration as _configuration
    from agents.run_internal import interrupted_turn, model_turn, turn_input
    from agents.run_internal.tool_payloads import coerce_shell_call as coerce_shell_call
    from agents.run_internal.tool_payloads import normalize_apply_patch_result
    from agents.run_internal.tool_payloads import normalize_shell_output as _normalize_shell_output
    from agents.run_internal.tool_payloads import render_shell_outputs as _render_shell_outputs
    from agents.sandbox.capabilities.tools.apply_patch_tool import SandboxApplyPatchTool
    from agents.sandbox.capabilities.tools.shell_tool import ExecCommandTool
    from agents.sandbox.errors import ApplyPatchError, ApplyPatchFileNotFoundError
    from agents.tool_internal import computer_lifecycle as _computer_lifecycle

    Invoker = _tool._FailureHandlingFunctionToolInvoker
    _REQUIRED = (
        (_configuration, "_current_run"),
        (_configuration._ToolConfigurationRun(), "resolutions closed"),
        (_nested_state, "get_agent_tool_state_scope has_pending_agent_tool_run"),
        (_nested_state, "peek_agent_tool_run_result _questions_to_offer"),
        (_computer_lifecycle, "_computer_run"),
        (_tool, "_DEFAULT_FAILURE_HANDLED_ATTR default_tool_timeout_error_message"),
        (_tool, "invoke_function_tool set_function_tool_failure_error_function"),
        (_tool, "maybe_invoke_function_tool_failure_error_function"),
        (FunctionTool, "_agent_instance _mcp_server_ref _output_type_adapter"),
        (Handoff, "_agent_ref target_agents"),
        (Agent, "_build_skill_plan _configured_tools _lazy_config"),
        (interrupted_turn, "get_all_tools"),
        (turn_input, "get_all_tools"),
        (model_turn, "maybe_filter_model_input"),
        (Invoker(asyncio.sleep, print), "_invoke_tool_impl __agents_bind_function_tool__"),  # type: ignore[arg-type]
        (RunContextWrapper(None), "_tool_invocations"),
        (SessionABC, "_take_history_window _windowed_get_items"),
    )
    for _owner, _names in _REQUIRED:
        for _name in _names.split():
            getattr(_owner, _name)
except (ImportError, AttributeError, TypeError) as error:
    raise ImportError(
        f"keelog cannot guard openai-agents {agents.__version__}: {error}. "
        'Upgrade keelog, or install "openai-agents==0.32.*"'
    ) from error

set_failure_function = _tool.set_function_tool_failure_error_function
normalize_patch_result = normalize_apply_patch_result
_MARKER_PREFIX = "keelog:"
_HIDDEN_PREFIX = "keelog.hidden:"
_original_markers: weakref.WeakSet[object] = weakref.WeakSet()
_BAD_MCP_ARGUMENTS = re.compile(r"Failed to call tool '.*': missing required parameters: ")
_SCRIPT_FAILURES = ("Skill script failed.", "Skill script timed out.")
_COMMAND_TIMEOUT = re.compile(r"\nCommand timed out after [\d.]+ seconds\.\Z")


class CompactableSession(SessionABC):
    """The hooks with which the SDK compacts atomically, in place of a clear and an append."""

    def __init_subclass__(cls) -> None:
        if "_windowed_get_items" not in vars(cls) and cls._windowed_get_items is None:
            cls._windowed_get_items = cls.get_items

    def _report_limit(self, limit: int | None) -> None:
        if (window := self._take_history_window()) is not None:
            window.limit = limit

    async def _take_snapshot(self) -> tuple[list[Any], Callable[[int, list[Any]], Awaitable[bool]]]:
        """The stored items, and a function that replaces those from an index on."""
        raise NotImplementedError

    async def _replace_items(self, items: list[Any]) -> None:
        raise NotImplementedError

    async def _get_compaction_snapshot(self, limit: int, **_: object) -> _CompactionSnapshot:
        items, replace = await self._take_snapshot()
        offset = max(len(items) - limit, 0)
        return _CompactionSnapshot(
            items[offset:], offset == 0, lambda start, output: replace(offset + start, output)
        )

    async def _atomic_replace_items(self, items: list[Any]) -> bool:
        await self._replace_items(items)
        return True


class RunScope(NamedTuple):
    """One call of `Runner.run` or `Runner.run_streamed`."""

    owner: Any

    def get_attributes(self) -> dict[str, Any]:
        attributes: dict[str, Any] = vars(self.owner)
        return attributes

    def is_closed(self) -> bool:
        return bool(self.owner.closed)

    def list_agents(self) -> list[Agent[Any]]:
        """The agents that have had a turn, and the one that is about to."""
        return [resolution.agent for resolution in self.owner.resolutions.values()]

    def get_model_input(self) -> list[Any] | None:
        """That of the last model call, after every filter. Each call has a new list."""
        return self.get_attributes().get("keelog_model_input")


def install_hooks(
    cover_tools: Callable[[Agent[Any], RunContextWrapper[Any], Any], Any],
    prepare_approval: Callable[[RunScope, list[Any]], None],
) -> None:
    """Wraps the SDK's steps that resolve a turn's tools, and that finish a model's input.

    A resumed run calls no public hook before an approved tool, unless its agent has one.
    `prepare_approval` gets the unfiltered input of a model whose calls may need an approval.
    """

    def wrap_tools(original: Callable[..., Awaitable[Any]]) -> Callable[..., Any]:
        @functools.wraps(original)
        async def get_all_tools(agent: Agent[Any], context: RunContextWrapper[Any]) -> Any:
            tools = await original(agent, context)
            if (scope := get_run_scope()) and any(getattr(it, "needs_approval", 0) for it in tools):
                scope.get_attributes()["keelog_may_pause"] = True
            return cover_tools(agent, context, tools)

        return get_all_tools

    for module in (interrupted_turn, turn_input):
        vars(module)["get_all_tools"] = wrap_tools(module.get_all_tools)
    original_filter = vars(model_turn)["maybe_filter_model_input"]

    @functools.wraps(original_filter)
    async def filter_model_input(*args: Any, **kwargs: Any) -> Any:
        if (scope := get_run_scope()) is None:
            return await original_filter(*args, **kwargs)
        may_pause = "keelog_may_pause" in scope.get_attributes()
        # A filter may mutate the items.
        unfiltered = list(map(copy.copy, kwargs["input_items"])) if may_pause else []
        filtered = await original_filter(*args, **kwargs)
        scope.get_attributes()["keelog_model_input"] = list(filtered.input)
        if may_pause:
            prepare_approval(scope, unfiltered)
        return filtered

    vars(model_turn)["maybe_filter_model_input"] = filter_model_input


def flatten_history(items: list[Any]) -> Iterator[Any]:
    """Replaces each message that `nest_handoff_history` has built with the items in its text."""
    for item in items:
        is_message = isinstance(item, dict) and item.get("role") == "assistant"
        yield from _flatten_nested_history_messages([item]) if is_message else [item]


def get_run_scope() -> RunScope | None:
    owner = _configuration._current_run.get()
    return None if owner is None or owner.closed else RunScope(owner)


def get_run_context() -> RunContextWrapper[Any] | None:
    """The SDK passes no context through a session that wraps another."""
    run = _computer_lifecycle._computer_run.get()
    return None if run is None else run.context()


def get_call_states(context: RunContextWrapper[Any]) -> dict[str, bool]:
    """By the id of each call that the run has seen, whether it has the output."""
    records, prefixes = context._tool_invocations.items(), (_MARKER_PREFIX, _HIDDEN_PREFIX)
    return {key: it.completed for key, it in records if not key.startswith(prefixes)}


def set_hidden_ids(context: RunContextWrapper[Any], owner: str, call_ids: set[str]) -> None:
    """Replaces the ids that a `RunState` carries for `owner`, in the SDK's table of calls."""
    table, prefix = context._tool_invocations, f"{_HIDDEN_PREFIX}{owner}:"
    for key in [key for key in table if key.startswith(prefix)]:
        del table[key]
    for call_id in sorted(call_ids):
        table[prefix + call_id] = _ToolInvocationRecord("function_call", "0" * 64, "0" * 64)


def is_hidden_id(context: RunContextWrapper[Any], owner: str, call_id: str) -> bool:
    return f"{_HIDDEN_PREFIX}{owner}:{call_id}" in context._tool_invocations


class RunMarker(NamedTuple):
    """What a `RunState` carries for one session. It is an entry in the SDK's table of calls."""

    run_id: int
    effect_seq: int
    """The `seq` of the last effect in the history that the model was given."""
    has_failed: bool = False
    session_ts: int = 0
    """The `ts` of an event of the session, or 0. One that starts later has been deleted since."""
    requires_guard: bool = False


def set_marker(context: RunContextWrapper[Any], session: str, marker: RunMarker) -> None:
    scope = f"{marker.requires_guard:032x}{marker.run_id:032x}"
    fingerprint = f"{marker.session_ts:032x}{marker.effect_seq:032x}"
    record = _ToolInvocationRecord("function_call", scope, fingerprint)
    context._tool_invocations[_MARKER_PREFIX + session] = record
    _original_markers.add(record)


def mark_failed(context: RunContextWrapper[Any], session: str) -> None:
    empty = _ToolInvocationRecord("function_call", "0" * 64, "0" * 64)
    context._tool_invocations.setdefault(_MARKER_PREFIX + session, empty).executed = True


def get_restored_marker(context: RunContextWrapper[Any], session: str) -> RunMarker | None:
    """A `RunState` has a copy of the marker. The original means that a new run reuses `context`."""
    record = context._tool_invocations.get(_MARKER_PREFIX + session)
    if record is None or record in _original_markers:
        return None
    session_ts, effect_seq = divmod(int(record.fingerprint, 16), 16**32)
    requires_guard, run_id = divmod(int(record.approval_scope, 16), 16**32)
    return RunMarker(run_id, effect_seq, record.executed, session_ts, bool(requires_guard))


def find_restored_session(context: RunContextWrapper[Any]) -> str | None:
    """The session whose guard the run of a resumed `RunState` had to use."""
    for key in context._tool_invocations:
        session = key.removeprefix(_MARKER_PREFIX)
        marker = get_restored_marker(context, session) if session != key else None
        if marker is not None and marker.requires_guard:
            return session
    return None


def has_marker(context: RunContextWrapper[Any], session: str) -> bool:
    return _MARKER_PREFIX + session in context._tool_invocations


def is_encrypted(item: object) -> bool:
    return isinstance(item, dict) and "__enc__" in item


def list_declared_tools(agent: Agent[Any]) -> list[Any]:
    """`agent.tools`, which raises while one of its entries is lazy."""
    return agent._configured_tools()


def has_deferred_tools(agent: Agent[Any]) -> bool:
    """Whether a loader, a skill or a plugin can add to its declared tools."""
    lazy_names = agent._lazy_config.fields.keys() if agent._lazy_config else set[str]()
    return bool(lazy_names - {"instructions"} or agent.skills or agent.plugins)


def map_tools(agent: Agent[Any], convert: Callable[[Any], Any]) -> None:
    """Replaces each tool of a copied agent. A lazy one is converted when it is loaded."""

    async def load(entry: Lazy[Any]) -> list[Any]:
        loaded = await entry.resolve()
        return list(map(convert, loaded if isinstance(loaded, Sequence) else [loaded]))

    config = agent._lazy_config = copy.copy(agent._lazy_config)
    if config is None or "tools" in vars(agent):
        agent.tools = list(map(convert, agent.tools))
        return
    entries: list[Any] = [
        Lazy[Any](functools.partial(load, it)) if isinstance(it, Lazy) else convert(it)
        for it in config.fields["tools"]
    ]
    config.fields = {**config.fields, "tools": tuple(entries)}


def build_skill_methods(base: type[Any]) -> dict[str, Any]:
    """For a subclass of `base`. The SDK gives local scripts only to its own class."""

    def _build_skill_plan(agent: Agent[Any]) -> None:
        subclass, agent.__class__ = type(agent), base
        try:
            agent._build_skill_plan()
        finally:
            agent.__class__ = subclass

    return {"_build_skill_plan": _build_skill_plan}


def _get_function_module(tool: object) -> str | None:
    return getattr(getattr(tool, "__wrapped__", None), "__module__", None)


def is_skill_reader(tool: object) -> bool:
    return _get_function_module(tool) == "agents.skills._binding"


def is_masked_failure(tool: object, result: Any) -> bool:
    """Whether `result` stands for an exception or a timeout after which the effect is unknown."""
    if isinstance(result, agents.ShellResult):
        return any(_normalize_shell_output(it).status == "timeout" for it in result.output)
    if isinstance(tool, ExecCommandTool) and isinstance(result, str):
        return "\nProcess " not in result and _COMMAND_TIMEOUT.search(result) is not None
    return _get_function_module(tool) == "agents.skills._scripts" and result in _SCRIPT_FAILURES


def get_handoff_target(handoff: Agent[Any] | Handoff[Any, Any]) -> Agent[Any] | None:
    if isinstance(handoff, Agent):
        return handoff
    target = handoff._agent_ref and handoff._agent_ref()
    return target if isinstance(target, Agent) else None


def set_handoff_target(handoff: Handoff[Any, Any], target: Agent[Any]) -> None:
    handoff._agent_ref = weakref.ref(target)


def get_invoker(tool: FunctionTool) -> Any:
    invoker = tool.on_invoke_tool
    return invoker._invoke if isinstance(invoker, _MCPPolicyInvoker) else invoker


def invoke_tool(tool: FunctionTool, context: ToolContext[Any]) -> Awaitable[Any]:
    arguments = context.tool_arguments
    # The general path inspects the invoker's signature in each call.
    if tool.timeout_seconds is None and isinstance(tool.on_invoke_tool, Invoker):
        return tool.on_invoke_tool(context, arguments)
    return _tool.invoke_function_tool(function_tool=tool, context=context, arguments=arguments)


class ProxyInvoker(Invoker):
    """Of the SDK's class, so that it still validates arguments for an approval policy."""

    def __init__(self, tool: FunctionTool) -> None:
        self._invoke_tool_impl = getattr(tool.on_invoke_tool, "_invoke_tool_impl", None)  # type: ignore[assignment]

    def __agents_bind_function_tool__(self, function_tool: FunctionTool) -> ProxyInvoker:
        return self


def get_mcp_server(tool: FunctionTool) -> object | None:
    return tool._mcp_server_ref and tool._mcp_server_ref()


def get_nested_agent(tool: object) -> Agent[Any] | None:
    """The agent of a tool that `as_tool` made."""
    return tool._agent_instance if isinstance(tool, FunctionTool) else None


def _get_closure(tool: FunctionTool) -> dict[str, CellType]:
    function = getattr(tool.on_invoke_tool, "_invoke_tool_impl", None)
    if not isinstance(function, FunctionType):
        return {}
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def get_nested_session(tool: FunctionTool) -> object | None:
    """The `session` that was passed to `as_tool`."""
    cell = _get_closure(tool).get("session")
    return None if cell is None else cell.cell_contents


def replace_nested_agent(tool: FunctionTool, agent: Agent[Any]) -> FunctionTool | None:
    """A copy of `tool` that runs `agent`, or `None` if its invoker is not that of `as_tool`."""
    cells = _get_closure(tool)
    if "self" not in cells or cells["self"].cell_contents is not tool._agent_instance:
        return None
    cells["self"] = CellType(agent)
    copied: Any = copy.copy(tool)
    copied._agent_instance = agent
    function = copied.on_invoke_tool._invoke_tool_impl
    copied.on_invoke_tool._invoke_tool_impl = FunctionType(
        function.__code__, function.__globals__, closure=tuple(cells.values())
    )
    return copied  # type: ignore[no-any-return]


def _peek_nested_result(context: ToolContext[Any]) -> Any:
    assert context.tool_call is not None
    scope_id = _nested_state.get_agent_tool_state_scope(context)
    return _nested_state.peek_agent_tool_run_result(context.tool_call, scope_id=scope_id)


def is_nested_run_pending(context: ToolContext[Any]) -> bool:
    """Before a call to an agent: whether it continues a run that stopped for an approval."""
    return _nested_state.has_pending_agent_tool_run(_peek_nested_result(context))


def is_nested_run_interrupted(context: ToolContext[Any]) -> bool:
    """After a call to an agent: whether its run has stopped for an approval."""
    return bool(_nested_state._questions_to_offer(_peek_nested_result(context)))


def is_argument_error(tool: FunctionTool, error: BaseException) -> bool:
    """Whether the SDK rejected the arguments before it ran the tool."""
    if isinstance(error, agents.ModelBehaviorError):
        return str(error).partition(":")[0] == f"Invalid JSON input for tool {tool.name}"
    is_mcp_error = isinstance(error, agents.UserError) and tool._mcp_server_ref is not None
    return is_mcp_error and _BAD_MCP_ARGUMENTS.match(str(error)) is not None


def is_rejected_patch(tool: object, text: str, error: Exception) -> bool:
    """Whether a sandbox's patch tool found `text` malformed, or inapplicable to the files."""
    if not isinstance(tool, SandboxApplyPatchTool):
        return False
    try:
        tool.parse_custom_input(text)
    except ValueError:
        return True
    return isinstance(error, ApplyPatchError | ApplyPatchFileNotFoundError)


def serialize_output(tool: FunctionTool, context: ToolContext[Any], result: object) -> Any:
    assert context.tool_call is not None
    return ItemHelpers.tool_call_output_item(
        context.tool_call,
        result,
        output_json_schema=tool.output_json_schema,
        output_type_adapter=tool._output_type_adapter,
    )["output"]


def skip_output_schema(context: ToolContext[Any]) -> None:
    """Marks the call's output as an error message, which no output schema applies to."""
    setattr(context, _tool._DEFAULT_FAILURE_HANDLED_ATTR, True)


async def format_error(tool: FunctionTool, context: ToolContext[Any], error: BaseException) -> Any:
    """What the SDK tells the model of `error`. It raises `error` if the tool has no handler."""
    if isinstance(error, agents.ToolTimeoutError) and tool.timeout_seconds is not None:
        if tool.timeout_behavior == "raise_exception":
            raise error
        if tool.timeout_error_function is not None:
            message = tool.timeout_error_function(context, error)
            return await message if inspect.isawaitable(message) else message
        skip_output_schema(context)
        return _tool.default_tool_timeout_error_message(
            tool_name=tool.name, timeout_seconds=tool.timeout_seconds
        )
    formatted = await _tool.maybe_invoke_function_tool_failure_error_function(
        function_tool=tool, context=context, error=error
    )
    if formatted is None:
        raise error
    return formatted


def render_shell_result(result: object) -> str:
    if isinstance(result, agents.ShellResult):
        return render_shell_entries(result.output)[: result.max_output_length]
    return str(result)


def render_shell_entries(entries: Iterable[Any]) -> str:
    """The text omits the commands, as a `shell_call_output` item does."""
    outputs = map(_normalize_shell_output, entries)
    return _render_shell_outputs([dataclasses.replace(it, command=None) for it in outputs])
