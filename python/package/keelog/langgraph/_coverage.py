"""Refuses a graph in which a tool that could have an effect runs outside the guard."""

from __future__ import annotations

from collections.abc import Callable

from langgraph.prebuilt.tool_node import ToolCallRequest

from ._attempt import is_keyed
from ._context import NodeContext
from ._errors import Refused
from ._invocation import Invocation
from ._messages import find_last_reply, list_result_indexes
from ._private_api import install_tool_hook, list_graph_runs
from ._run_state import get_run_state

_GUARDED_KEY = "__keelog_guarded"
_REMEDY = (
    "run it in a ToolNode with wrap_tool_call=guard and awrap_tool_call=guard.aio, or in an agent "
    'with guard.middleware(); or declare it "replay_safe" in modes, or name it in exempt'
)


def check_tool_nodes(context: NodeContext, is_allowed: Callable[[str], bool]) -> None:
    """Checks each graph once in an invocation, with the first guard that it reaches."""
    for run in context.runs:
        if (state := get_run_state(run)).keyed_names is not None:
            continue
        keyed_names = set()
        for node_name, node in run.list_unwrapped_nodes():
            for name, tool in node.tools_by_name.items():
                if is_keyed(tool):
                    keyed_names.add(name)
                elif not is_allowed(name):
                    reason = f"node {node_name!r} would run tool {name!r} without the guard"
                    raise context.build_refusal(f"{reason}; {_REMEDY}")
        state.keyed_names = keyed_names


def mark_guarded(request: ToolCallRequest) -> None:
    """A `ToolNode` builds one config for each call. A nested graph inherits its keys."""
    config = request.runtime.config
    configurable = config.get("configurable", {})
    config["configurable"] = {**configurable, _GUARDED_KEY: configurable.get("checkpoint_ns")}


def _check_request(request: ToolCallRequest) -> None:
    """Only a call shows whether its `ToolNode`'s wrapper passes it to the guard."""
    config, tool = request.runtime.config, request.tool
    configurable = config.get("configurable", {})
    if tool is None or configurable.get(_GUARDED_KEY) == configurable.get("checkpoint_ns"):
        return
    for run in list_graph_runs(config)[:1]:
        is_allowed = get_run_state(run).is_allowed
        if is_allowed and not (is_allowed(tool.name) or is_keyed(tool)):
            raise Refused(f"tool {tool.name!r} would run without the guard; {_REMEDY}")


install_tool_hook(_check_request)


def check_new_results(
    context: NodeContext, invocation: Invocation, is_allowed: Callable[[str], bool]
) -> None:
    """Checks the results since this invocation's last model call. Earlier ones may be its input."""
    state, messages = get_run_state(context.runs[0]), context.messages
    index = find_last_reply(messages)
    state.is_allowed, previous_key = is_allowed, state.last_reply_key
    state.last_reply_key = "" if index is None else messages[index].id or index
    if index is None or previous_key in (None, state.last_reply_key):
        return
    for call in messages[index].tool_calls:
        name = call["name"]
        if (
            call["id"] in invocation.call_ids
            or is_allowed(name)
            or name in (state.keyed_names or ())
        ):
            continue
        result_indexes = list_result_indexes(messages, index, call["id"])
        if any(messages[it].status == "success" for it in result_indexes):
            raise context.build_refusal(
                f"call {call['id']!r} to tool {name!r} got a result without the guard; "
                f'{_REMEDY}. To answer a call without running it, use status="error"'
            )
