"""Decides whether the model that has made a call was given the result of an equal, earlier call.

An approval or a crash can fall between a model call and its tools. So a model call whose input
lacks some of the state's results lists them in a marker in its checkpoint's writes.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

from .._actions import ToolSpec
from .._guard import DENIAL_PREFIX, Turn, contains_result
from .._guard_types import CallRequest, Visibility
from .._io import Step, Steps
from .._native import CallRecord
from ._context import NodeContext, ToolCallContext, compute_call_digest, compute_digest
from ._messages import find_last_reply, list_calls_with_id, list_message_lists
from ._private_api import IGNORED_CHANNEL
from ._results import find_recorded_message, get_recorded_content
from ._run_state import get_run_state

_KEY = "keelog.hidden"
# Each middleware hook between a model and its tools is a step.
_MAX_STEPS_TO_MODEL = 32

_current_observer: ContextVar[ModelObserver | None] = ContextVar("keelog.model", default=None)
register_configure_hook(_current_observer, inheritable=False)


class ModelObserver(BaseCallbackHandler):
    """Inside its `with`, captures a model's input below every middleware."""

    run_inline = True

    def __init__(self, messages: list[Any]) -> None:
        self.messages = messages
        """The input of the last model call whose reply had tool calls."""
        self._inputs: dict[UUID, list[BaseMessage]] = {}

    def __enter__(self) -> None:
        self._token = _current_observer.set(self)

    def __exit__(self, *exception: object) -> None:
        _current_observer.reset(self._token)

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **options: Any
    ) -> None:
        self._inputs[run_id] = messages[0]

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **options: Any) -> None:
        replies = (getattr(it, "message", None) for batch in response.generations for it in batch)
        if any(getattr(reply, "tool_calls", None) for reply in replies):
            self.messages = self._inputs.get(run_id, self.messages)


def record_model_input(context: NodeContext, model_input: list[Any]) -> Steps[None]:
    state = get_run_state(context.runs[0])
    # A model that is given a pending reply may review it or replace it, so both inputs count.
    is_review = any(getattr(it, "tool_calls", None) for it in context.messages[-1:])
    state.model_inputs = [*(state.model_inputs if is_review else ()), list(model_input)]
    shown_ids = set(map(id, model_input))
    shown: dict[str, list[tuple[AIMessage | None, ToolMessage]]] = {}
    for reply, result in _iterate_results(model_input):
        shown.setdefault(result.tool_call_id, []).append((reply, result))

    def is_shown(reply: AIMessage | None, result: ToolMessage) -> bool:
        return id(result) in shown_ids or any(
            _may_be_same_call(reply, other_reply, result.tool_call_id)
            and contains_result(other.content, result.content)
            for other_reply, other in shown.get(result.tool_call_id, ())
        )

    channels = context.runs[0].channels.values()
    for messages in list_message_lists([it.get() for it in channels if it.is_available()]):
        hidden = [_get_key(it[1]) for it in _iterate_results(messages) if not is_shown(*it)]
        if hidden:
            marker = [_get_last_reply_key(messages), hidden]
            config = context.build_config(context.namespace, context.steps[context.namespace][0])
            task_id = str(uuid.UUID(compute_digest([_KEY, marker])))
            arguments = config, [(IGNORED_CHANNEL, {_KEY: marker})], task_id
            yield Step(
                partial(context.saver.put_writes, *arguments),
                partial(context.saver.aput_writes, *arguments),
            )


def find_unseen_duplicate(
    context: ToolCallContext, turn: Turn, request: CallRequest, tool: ToolSpec
) -> Steps[CallRecord | None]:
    if context.reply is None:
        return None  # The call is the application's own, and no model would read a denial.
    find = partial(turn.guard.find_unseen_duplicate, request, tool.get_policy())
    if not (model_inputs := get_run_state(context.runs[0]).model_inputs):
        if find(lambda record: "unseen") is None or (yield from _is_whole_input(context)):
            return None
        hidden = yield from _load_hidden_keys(context)
        model_input = [
            it
            for it in context.messages
            if not (isinstance(it, ToolMessage) and _get_key(it) in hidden)
        ]
        model_inputs = [model_input]
    return find(partial(_get_visibility, context, model_inputs))


def _get_visibility(
    context: NodeContext, model_inputs: list[list[Any]], record: CallRecord
) -> Visibility:
    """Only the messages count: a node can discard a result, and no hook reports that."""
    if context.is_active(record.notes) or context.is_parallel(record.notes):
        return "concurrent"
    # The last model input may be another agent's, which would never have this agent's denial.
    if record.state == "denied":
        results = _list_results(context.messages, record)
        is_seen = any(DENIAL_PREFIX in str(it.content) for it in results)
    else:
        message = find_recorded_message(record, context.saver)
        content = message.content if message else get_recorded_content(record, context.saver)

        def has_content(result: ToolMessage) -> bool:
            is_wrapped = result.status == "success" and contains_result(result.content, content)
            return content in (None, result.content) or is_wrapped

        is_seen = all(any(map(has_content, _list_results(it, record))) for it in model_inputs)
    return "seen" if is_seen else "unseen"


def _list_results(messages: list[Any], record: CallRecord) -> list[ToolMessage]:
    """A model may give one id to different calls, so the reply of each result must match too."""
    notes = record.notes

    def is_own(reply: AIMessage | None) -> bool:
        if reply is None or "asked" not in notes or notes["turn"].endswith(f":{reply.id}"):
            return True
        return notes["asked"] in map(compute_call_digest, list_calls_with_id(reply, notes["id"]))

    results = _iterate_results(messages)
    return [it for reply, it in results if it.tool_call_id == notes["id"] and is_own(reply)]


def _may_be_same_call(reply: AIMessage | None, other: AIMessage | None, call_id: str) -> bool:
    if reply is None or other is None or (reply.id and reply.id == other.id):
        return True
    return list_calls_with_id(reply, call_id) == list_calls_with_id(other, call_id)


def _iterate_results(messages: list[Any]) -> Iterator[tuple[AIMessage | None, ToolMessage]]:
    """Yields each result with the last reply before it."""
    reply = None
    for message in messages:
        if isinstance(message, AIMessage):
            reply = message
        elif isinstance(message, ToolMessage):
            yield reply, message


def _get_key(result: ToolMessage) -> str:
    return result.id or result.tool_call_id


def _get_last_reply_key(messages: list[Any]) -> str | None:
    """`None` if the reply has no id, which any other such reply matches."""
    index = find_last_reply(messages)
    return None if index is None else messages[index].id


def _is_whole_input(context: ToolCallContext) -> Steps[bool]:
    """Whether the application has invoked the graph with the reply as its only message."""
    if len(context.messages) > 1 or len(context.runs) > 1:
        return False
    checkpoint = yield from context.load_checkpoint("", context.steps[""][0])
    parent_id = _get_parent_id(checkpoint)
    parent = (yield from context.load_checkpoint("", parent_id)) if parent_id else None
    return parent is not None and parent.metadata["source"] == "input"


def _load_hidden_keys(context: ToolCallContext) -> Steps[set[str]]:
    """Returns the results that were absent from the model call that made `context.reply`."""
    reply_key = _get_last_reply_key(context.messages[: find_last_reply(context.messages)])
    checkpoint_id: str | None = context.steps[context.namespace][0]
    for _ in range(_MAX_STEPS_TO_MODEL):
        if (
            saved := (yield from context.load_checkpoint(context.namespace, checkpoint_id))
        ) is None:
            break
        values = (it[2] for it in saved.pending_writes or () if it[1] == IGNORED_CHANNEL)
        markers = [it[_KEY] for it in values if isinstance(it, dict) and _KEY in it]
        if hidden := {key for marker in markers if marker[0] == reply_key for key in marker[1]}:
            return hidden
        if (checkpoint_id := _get_parent_id(saved)) is None:
            break
    return set()


def _get_parent_id(checkpoint: Any) -> str | None:
    parent = checkpoint.parent_config if checkpoint else None
    return parent["configurable"]["checkpoint_id"] if parent else None
