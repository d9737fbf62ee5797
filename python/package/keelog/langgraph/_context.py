"""The position of a running node or tool call in its graph's checkpoints."""

from __future__ import annotations

import hashlib
import itertools
import json
import time
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from langchain_core.messages import AIMessage, ToolCall
from langchain_core.runnables import RunnableConfig
from langgraph.channels import UntrackedValue
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.prebuilt.tool_node import ToolCallRequest

from .._guard import Turn
from .._io import Step, Steps, sleep
from ._errors import Refused
from ._messages import (
    contains_call,
    find_call,
    find_last_prompt,
    get_sent_call,
    is_answered,
    list_calls_with_id,
    list_result_indexes,
)
from ._private_api import get_execution_info, list_graph_runs
from ._run_state import get_subgraph_attempt

_CHECKPOINT_TIMEOUT_SECONDS = 30.0

current_call: ContextVar[ToolCallContext | None] = ContextVar("keelog.langgraph", default=None)


def compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def compute_call_digest(call: ToolCall) -> str:
    """Equal for `1` and `1.0`, since providers differ in which of them they send."""

    def parse_float(text: str) -> float:
        return int(number) if (number := float(text)).is_integer() else number

    args = json.loads(json.dumps(call["args"], default=str), parse_float=parse_float)
    return compute_digest([call["name"], args])


class NodeContext:
    """That of a node that is about to run `subject`."""

    def __init__(self, subject: str, config: RunnableConfig, messages: list[Any]) -> None:
        self._subject = subject
        self.messages = messages
        self.runs = list_graph_runs(config)
        info, saver = get_execution_info(config), self.runs and self.runs[0].saver
        if info is None or info.thread_id is None or not isinstance(saver, BaseCheckpointSaver):
            raise self.build_refusal("the graph has no checkpointer; compile it with one")
        if any(run.durability == "exit" for run in self.runs):
            reason = 'durability="exit" loses calls in a crash; use "sync" or "async"'
            raise self.build_refusal(reason)
        self.saver: BaseCheckpointSaver[Any] = saver
        self.thread = str(info.thread_id)
        # LangGraph saves a thread under its id as a str, unless the id is 0.
        self._thread_id = self.thread if info.thread_id else info.thread_id
        self.task_id: str = info.task_id
        self.node: str = info.checkpoint_ns.rpartition("|")[2].partition(":")[0]
        self.namespace: str = info.checkpoint_ns.rpartition("|")[0]
        self.steps: dict[str, list[str]] = {}
        """The checkpoint id and the task id in each namespace, outermost first."""
        for namespace, checkpoint_id in sorted(config["configurable"]["checkpoint_map"].items()):
            node = info.checkpoint_ns.removeprefix(namespace).lstrip("|").partition("|")[0]
            self.steps[namespace] = [checkpoint_id, node.rpartition(":")[2]]
        self.enclosing = enclosing = current_call.get()
        """The call in whose tool this graph runs."""
        is_nested = enclosing is not None and enclosing.thread == self.thread
        self.root_key: object = enclosing.root_key if enclosing and is_nested else self.runs[-1].key
        self.active_calls: set[object] = set(enclosing.active_calls if enclosing else ())
        """The `turn` and `id` notes of this call, the enclosing ones, and their siblings."""
        self.attempts: dict[str, list[Any]] = {}
        """The namespace and the attempt of each subgraph, by the task or call that invoked it."""
        for run, parent in itertools.pairwise(self.runs):
            caller = run.caller.task_id
            if enclosing is not None and enclosing.task_id == caller:
                caller += f":{enclosing.call['id']}:{enclosing.notes.get('twin', 0)}"
            self.attempts[caller] = [run.namespace, *get_subgraph_attempt(run, parent, caller)]
        self.prompt = compute_digest(find_last_prompt(messages)) if self.attempts else None
        self._handled_task_ids = {it for run in self.runs for it in run.list_handled_task_ids()}

    def is_active(self, notes: Mapping[str, Any]) -> bool:
        return (notes["turn"], notes.get("id")) in self.active_calls

    def is_other_attempt(self, notes: Mapping[str, Any]) -> bool:
        """Whether this graph runs in place of a recorded call's graph, within the same step.

        A subgraph does if its caller has failed since, or has given it the same prompt again.
        """
        for caller, (namespace, *counts) in notes.get("attempts", {}).items():
            own_namespace, *own_counts = self.attempts.get(caller, (namespace,))
            compared_count = 2 if notes.get("prompt") == self.prompt else 1
            if (
                namespace != own_namespace
                and counts[:compared_count] != own_counts[:compared_count]
            ):
                return True
        return any(task_id in self._handled_task_ids for _, task_id in notes["steps"].values())

    def is_parallel(self, notes: Mapping[str, Any]) -> bool:
        """Whether a recorded call belongs to another task of a step that is still running."""
        for namespace, step in self.steps.items():
            if (other_step := notes["steps"].get(namespace, step)) != step:
                task_ids = step[1], other_step[1]
                is_called = any(run.is_called_task(it) for run in self.runs for it in task_ids)
                return other_step[0] == step[0] and not (is_called or self.is_other_attempt(notes))
        return False

    def build_refusal(self, reason: str) -> Refused:
        return Refused(f"keelog will not run {self._subject}, because {reason}")

    def find_divergence(self, notes: Mapping[str, Any]) -> str | None:
        """Returns the outermost namespace that is at another step than a recorded call was."""
        for namespace, (checkpoint_id, _) in self.steps.items():
            if namespace in notes["steps"] and notes["steps"][namespace][0] != checkpoint_id:
                return namespace
        return None

    def wait_until_saved(self) -> Steps[None]:
        """By default a checkpoint is saved while the next step runs. If a crash lost the one that
        has a call, the model would make the call again under a new id."""
        deadline, delay = time.monotonic() + _CHECKPOINT_TIMEOUT_SECONDS, 0.0001
        for future in filter(None, (run.get_checkpoint_future() for run in self.runs)):
            # Polled, since the future may belong to an event loop on another thread.
            while not future.done() and time.monotonic() < deadline:
                yield sleep(delay)
                delay = min(2 * delay, 0.05)
            if not future.done() or future.cancelled():
                raise self.build_refusal("the checkpointer has not saved the current checkpoint")
            if error := future.exception():
                raise self.build_refusal(f"the checkpointer failed with {error!r}") from error

    def build_config(self, namespace: str | None, checkpoint_id: str | None) -> RunnableConfig:
        keys = {"thread_id": self._thread_id, "checkpoint_ns": namespace}
        return {"configurable": {**keys, "checkpoint_id": checkpoint_id}}

    def load_checkpoint(
        self, namespace: str, checkpoint_id: str | None
    ) -> Steps[CheckpointTuple | None]:
        """With no `checkpoint_id`, returns the latest one."""
        config = self.build_config(namespace, checkpoint_id)
        found: CheckpointTuple | None = yield Step(
            lambda: self.saver.get_tuple(config), lambda: self.saver.aget_tuple(config)
        )
        return found


class ToolCallContext(NodeContext):
    """That of a tool call. Its `notes` are recorded with the call:

    - `id`, `graph`, `node`, `steps`, `attempts`: the call's id, and its position.
    - `prompt`: in a subgraph, a digest of the last user message.
    - `turn`: the index and id of its `AIMessage`, which survive `update_state`; else the task id.
    - `twin`: its index among the calls with that id in the message, if there are several.
    - `asked`: a digest of the call as the model made it, before any middleware changed it.
    - `replaceable`: a fallback or an error handler may answer it in place of its result.
    """

    def __init__(self, request: ToolCallRequest, tool_name: str) -> None:
        self.call, self.tool_name, self.config = (
            request.tool_call,
            tool_name,
            request.runtime.config,
        )
        call_id = self.call["id"]
        messages, index = find_call(request.state, call_id)
        super().__init__(tool_name, self.config, messages)
        self._payloads = self.runs[0].list_send_payloads(self.config)
        self.send_index = len(self._payloads) - 1
        self.has_own_task = bool(self._payloads and get_sent_call(self._payloads[-1]))
        self.reply: AIMessage | None = None if index is None else messages[index]
        self.calls_with_id = [self.call]
        self._has_succeeded = self.is_rerouted = False
        """Whether an edge or a `Send` has routed an answered call to its tool again."""
        notes: dict[str, Any] = {"id": call_id, "graph": self.namespace, "node": self.node}
        notes.update(steps=self.steps, turn=self.task_id)
        if index is not None and self.reply is not None:
            self.calls_with_id = calls = list_calls_with_id(self.reply, call_id)
            has_result = is_answered(messages, index, call_id)
            is_same_call = (tool_name, self.call["args"]) in [(c["name"], c["args"]) for c in calls]
            self.is_rerouted = has_result and is_same_call
            self._has_succeeded = self.is_rerouted and any(
                messages[it].status == "success"
                for it in list_result_indexes(messages, index, call_id)
            )
            if self.reply.id and (self.is_rerouted or not has_result):
                notes["turn"] = f"{index}:{self.reply.id}"
            if len(calls) > 1:
                notes["twin"] = self._find_duplicate_index(calls)
            notes["asked"] = compute_call_digest(calls[notes.get("twin", 0)])
        if self.runs[0].has_error_handler(self.node):
            notes["replaceable"] = True
        if self.attempts:
            notes.update(attempts=self.attempts, prompt=self.prompt)
        self.notes: dict[str, Any] = notes
        siblings = self.reply.tool_calls if self.reply else [self.call]
        self.active_calls.update((notes["turn"], call["id"]) for call in siblings)
        self.turn: Turn | None = None
        self.operation_id: str | None = None
        """Set while an attempt runs."""

    def _find_duplicate_index(self, calls: list[ToolCall]) -> int:
        call = get_sent_call(self._payloads[-1]) if self.has_own_task else self.call
        indexes = [index for index, other in enumerate(calls) if other == call]
        if len(indexes) == 1:
            return indexes[0]
        if self.has_own_task:
            # A payload is the message's own object only until it is loaded from a checkpoint.
            earlier_count = [get_sent_call(it) for it in self._payloads[:-1]].count(call)
            indexes = indexes[earlier_count:]
        else:
            indexes = [index for index in indexes if calls[index] is call]
        if not indexes:
            reason = "another call in its message has the same id; give each call a unique id"
            raise self.build_refusal(reason)
        return indexes[0]

    def check_checkpointed(self) -> None:
        """A call that its own node has created is created again on resume, under another id."""
        if self._has_succeeded:
            raise self.build_refusal(
                "the messages already have the call's result; route only unanswered calls to it"
            )
        if self.reply and not self.reply.id and any(run.has_parallel_tasks() for run in self.runs):
            raise self.build_refusal(
                "its AIMessage has no id, so a parallel task could run the same call; set its id"
            )
        for channel in self.runs[0].channels.values():
            is_saved = channel.is_available() and not isinstance(channel, UntrackedValue)
            if is_saved and contains_call(channel.get(), self.call, self.reply):
                return
        raise self.build_refusal(
            "no checkpoint holds the call, so after a crash the model would ask for it again; "
            "call the model in one node, and run its tools in the next"
        )
