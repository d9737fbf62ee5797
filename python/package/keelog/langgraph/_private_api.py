"""Every use of a private API of LangGraph or LangChain. Importing it checks that they exist."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial, wraps
from importlib.metadata import version
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig, RunnableWithFallbacks
from langchain_core.tools import BaseTool
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel


def _build_import_error(missing: object) -> ImportError:
    installed = ", ".join(f"{name} {version(name)}" for name in ("langgraph", "langchain-core"))
    return ImportError(
        f"keelog.langgraph does not support {installed}: it needs {missing}. "
        "Upgrade keelog, or install langgraph 1.3 and langchain-core 1.9"
    )


try:
    from langgraph._internal._constants import (
        CONFIG_KEY_CALL,
        CONFIG_KEY_RUNTIME,
        CONFIG_KEY_SCRATCHPAD,
        ERROR,
        ERROR_SOURCE_NODE,
        NO_WRITES,
        PUSH,
        TASKS,
    )
    from langgraph._internal._scratchpad import PregelScratchpad
    from langgraph.pregel._loop import AsyncPregelLoop, PregelLoop
    from langgraph.pregel._read import PregelNode
    from langgraph.pregel._runner import _call
except ImportError as error:
    raise _build_import_error(f"a private name ({error})") from error

COUNTER_NAMES = ("interrupt_counter", "subgraph_counter", "call_counter")
RETRY_TAG_PREFIX = "retry:attempt:"
"""`Runnable.with_retry` tags each attempt after the first with it."""
IGNORED_CHANNEL = NO_WRITES
"""A pending write to it changes no state."""
_FAILURE_TASK_ID = "6b65656c-6f67-0000-0000-000000000000"


def _check_private_names() -> None:
    def list_names(owner: type, method: str) -> tuple[str, ...]:
        function = inspect.unwrap(getattr(owner, method, lambda: None))
        return tuple(function.__code__.co_names)

    loop_names = ("channels", "checkpointer", "config", "durability", "nodes", "status")
    for owner, expected, actual in (
        ("PregelLoop", loop_names, PregelLoop.__annotations__),
        ("PregelLoop", ["_put_checkpoint_fut"], list_names(PregelLoop, "_put_checkpoint")),
        ("PregelLoop", ["checkpoint_pending_writes", "tasks"], PregelLoop.__annotations__),
        ("PregelLoop", ["put_writes"], vars(PregelLoop)),
        ("AsyncPregelLoop", ["stack"], list_names(AsyncPregelLoop, "__init__")),
        ("PregelNode", ["bound", "error_handler_node", "subgraphs"], PregelNode.__annotations__),
        ("PregelScratchpad", COUNTER_NAMES, PregelScratchpad.__annotations__),
        ("pregel._runner._call", ["schedule_task"], inspect.signature(_call).parameters),
        ("ToolNode", ["_wrap_tool_call", "_awrap_tool_call"], list_names(ToolNode, "__init__")),
        ("ToolNode", ["_execute_tool_sync", "_execute_tool_async"], vars(ToolNode)),
        ("BaseTool", ["_run", "_to_args_and_kwargs"], list_names(BaseTool, "run")),
        ("BaseTool", ["_arun", "_to_args_and_kwargs"], list_names(BaseTool, "arun")),
    ):
        for name in expected:
            if name not in actual:
                raise _build_import_error(f"{owner}.{name}")


_check_private_names()


class GraphRun:
    """One invocation of a graph or a subgraph."""

    def __init__(self, loop: PregelLoop) -> None:
        self.key: object = loop
        """Lives as long as the invocation, and can be weakly referenced."""
        self.saver = loop.checkpointer
        self.durability = loop.durability
        self.channels: Mapping[str, Any] = loop.channels
        self.is_async = isinstance(loop, AsyncPregelLoop)
        self.namespace: str = loop.config["configurable"].get("checkpoint_ns", "")
        self.caller = get_execution_info(loop.config)
        """The `ExecutionInfo` of the node that invoked this subgraph."""
        self._loop = loop

    def add_exit_callback(self, callback: Callable[[bool], None]) -> None:
        """`callback` takes whether the run has failed. It is not called for an interrupt."""

        def handle_exit(error_class: Any, error: BaseException | None, traceback: Any) -> None:
            if not isinstance(error, GraphInterrupt):
                has_raised = error is not None and not isinstance(error, ParentCommand)
                callback(has_raised or self._loop.status == "out_of_steps")

        vars(self._loop)["stack"].push(handle_exit)

    def save_failure(self) -> None:
        """For `has_failed_task`. LangGraph saves none for a recursion limit or a cancellation."""
        self._loop.put_writes(_FAILURE_TASK_ID, [(ERROR, "the output of the subgraph may be lost")])

    def get_node_runnable(self, node_name: str) -> object:
        return getattr(self._loop.nodes.get(node_name), "bound", None)

    def get_checkpoint_future(self) -> Any:
        """Returns the latest write of a checkpoint, or `None` if the graph has only loaded one."""
        return getattr(self._loop, "_put_checkpoint_fut", None)

    def has_parallel_tasks(self) -> bool:
        return len(self._loop.tasks) > 1

    def is_called_task(self, task_id: str) -> bool:
        """Whether another task of this step has called it, with the functional API."""
        path: Any = getattr(self._loop.tasks.get(task_id), "path", ())
        return len(path) > 1 and path[0] == PUSH and isinstance(path[1], tuple)

    def list_handled_task_ids(self) -> list[str]:
        """Returns those of this step's tasks that have raised, and have an `error_handler`."""
        return [it[0] for it in self._loop.checkpoint_pending_writes if it[1] == ERROR_SOURCE_NODE]

    def list_send_payloads(self, config: RunnableConfig) -> list[Any]:
        """Returns those of this step, up to that of the running task, if a `Send` started it."""
        path = config.get("metadata", {}).get("langgraph_path", ())
        if len(path) < 2 or path[0] != PUSH or type(path[1]) is not int:
            return []
        return [send.arg for send in self.channels[TASKS].get()[: path[1] + 1]]

    def has_error_handler(self, node_name: str) -> bool:
        """Whether a fallback or a handler can replace the node's results after an exception."""
        if (node := self._loop.nodes.get(node_name)) is None:
            return False
        return bool(node.error_handler_node) or isinstance(node.bound, RunnableWithFallbacks)

    def list_unwrapped_nodes(self) -> Iterator[tuple[str, ToolNode]]:
        """Yields each `ToolNode`, in subgraphs too, that would call no wrapper."""
        pending: list[tuple[str, Any]] = list(self._loop.nodes.items())
        visited_ids = set()
        while pending:
            name, part = pending.pop()
            if id(part) in visited_ids:
                continue
            visited_ids.add(id(part))
            if isinstance(part, Pregel):
                pending += part.nodes.items()
            elif isinstance(part, PregelNode):
                pending += [(name, it) for it in (part.bound, *part.subgraphs)]
            elif not isinstance(part, ToolNode):
                pending += [(name, it) for it in _list_inner_runnables(part)]
            elif not (part._wrap_tool_call or (self.is_async and part._awrap_tool_call)):
                yield name, part


def _list_inner_runnables(runnable: object) -> Iterator[Runnable[Any, Any]]:
    """Yields the steps of a sequence, the fallbacks, or what `with_retry` has wrapped."""
    for field in getattr(runnable, "__dict__", {}).values():
        members = field if isinstance(field, list | tuple) else [field]
        yield from (member for member in members if isinstance(member, Runnable))


def list_graph_runs(config: RunnableConfig) -> list[GraphRun]:
    """Returns that of the running node, and then each enclosing one."""
    runs = []
    while (call := config.get("configurable", {}).get(CONFIG_KEY_CALL)) is not None:
        while not isinstance(call, partial):  # A node's timeout wraps it.
            call = inspect.getclosurevars(call).nonlocals["call"]
        loop = call.keywords["schedule_task"].__self__
        runs.append(GraphRun(loop))
        config = loop.config
    return runs


def get_execution_info(config: RunnableConfig) -> Any:
    return getattr(config.get("configurable", {}).get(CONFIG_KEY_RUNTIME), "execution_info", None)


def has_failed_task(checkpoint: CheckpointTuple) -> bool:
    return any(write[1] == ERROR for write in checkpoint.pending_writes or ())


def has_handled_error(checkpoint: CheckpointTuple, task_id: str) -> bool:
    """Whether the task raised, and its node's `error_handler` ran in its place."""
    writes = checkpoint.pending_writes or ()
    return any(tuple(write[:2]) == (task_id, ERROR_SOURCE_NODE) for write in writes)


def get_counter(config: RunnableConfig, name: str) -> Callable[[], int]:
    counter: Callable[[], int] = getattr(config["configurable"][CONFIG_KEY_SCRATCHPAD], name)
    return counter


def replace_counters(configurable: dict[str, Any], counters: dict[str, Any]) -> dict[str, Any]:
    scratchpad = dataclasses.replace(configurable[CONFIG_KEY_SCRATCHPAD], **counters)
    return {**configurable, CONFIG_KEY_SCRATCHPAD: scratchpad}


def copy_tool(tool: BaseTool, fields: dict[str, Any]) -> BaseTool:
    """The copy runs the original's methods, so a tool with state keeps that state."""
    return tool.model_copy(update={**fields, "_run": tool._run, "_arun": tool._arun})


def is_tool_node_executor(execute: Callable[..., Any]) -> bool:
    """Whether no middleware is between `execute` and the tool."""
    return getattr(execute, "__module__", None) == ToolNode.__module__


def install_tool_hook(check_request: Callable[[Any], None]) -> None:
    """Makes every `ToolNode` call `check_request` below its wrappers, before it runs a tool."""

    def wrap_method(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def execute(node: ToolNode, request: Any, *args: Any, **kwargs: Any) -> Any:
            check_request(request)
            return original(node, request, *args, **kwargs)

        return execute

    for name in ("_execute_tool_sync", "_execute_tool_async"):
        setattr(ToolNode, name, wrap_method(getattr(ToolNode, name)))


def has_async_method(tool: BaseTool) -> bool:
    return type(tool)._arun is not BaseTool._arun


def is_argument_error(error: BaseException) -> bool:
    """Call it while `BaseTool.run` has the error. The tool's own code can fail validation too."""
    callee = error.__traceback__ and error.__traceback__.tb_next
    return callee is not None and callee.tb_frame.f_code.co_name == "_to_args_and_kwargs"
