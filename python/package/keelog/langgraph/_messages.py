"""Finds tool calls, and their results, in a graph's state."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall, ToolMessage
from langgraph.types import Send
from pydantic import BaseModel

_MAX_DEPTH = 6


def get_messages(state: Any) -> list[Any]:
    if isinstance(state, list):
        return state
    found = state.get("messages") if isinstance(state, Mapping) else getattr(state, "messages", [])
    return found if isinstance(found, list) else []


def list_message_lists(values: Iterable[Any]) -> list[list[Any]]:
    return [it for it in values if isinstance(it, list) and find_last_reply(it) is not None]


def find_last_reply(messages: list[Any]) -> int | None:
    """Returns the index of the last `AIMessage`."""
    indexes = reversed(range(len(messages)))
    return next((index for index in indexes if isinstance(messages[index], AIMessage)), None)


def find_last_prompt(messages: list[Any]) -> Any:
    """Returns the content of the last `HumanMessage`."""
    return next((it.content for it in reversed(messages) if isinstance(it, HumanMessage)), None)


def find_reply(messages: list[Any], message_id: str) -> int | None:
    for index in reversed(range(len(messages))):
        if isinstance(messages[index], AIMessage) and messages[index].id == message_id:
            return index
    return None


def list_calls_with_id(message: AIMessage, call_id: str | None) -> list[ToolCall]:
    return [call for call in message.tool_calls if call["id"] == call_id]


def find_call(state: Any, call_id: str | None) -> tuple[list[Any], int | None]:
    """Returns the state's message list whose last reply has the call, and that reply's index.

    A list in which the call is unanswered takes precedence.
    """
    answered = None
    for messages in (get_messages(state), *list_members(state)):
        index = find_last_reply(messages) if isinstance(messages, list) else None
        if index is not None and list_calls_with_id(messages[index], call_id):
            if not is_answered(messages, index, call_id):
                return messages, index
            answered = answered or (messages, index)
    return answered or (get_messages(state), None)


def list_result_indexes(messages: list[Any], index: int, call_id: str | None) -> list[int]:
    """Returns those with `call_id` between the reply at `index` and the next reply."""
    found = []
    for later in range(index + 1, len(messages)):
        if isinstance(message := messages[later], AIMessage):
            break
        if isinstance(message, ToolMessage) and message.tool_call_id == call_id:
            found.append(later)
    return found


def is_answered(messages: list[Any], index: int, call_id: str | None) -> bool:
    """Whether each call with `call_id` in the reply at `index` has a result."""
    call_count = len(list_calls_with_id(messages[index], call_id))
    return len(list_result_indexes(messages, index, call_id)) >= max(1, call_count)


def get_sent_call(payload: Any) -> Any:
    """Returns the call of a `Send` payload that is exactly one call."""
    if isinstance(payload, list) and len(payload) == 1 and isinstance(payload[0], dict):
        return payload[0]
    return payload.get("tool_call") if isinstance(payload, dict) else None


def contains_call(value: Any, call: ToolCall, reply: AIMessage | None, depth: int = 0) -> bool:
    """Whether `value` has the call: by itself, or unanswered in `reply`, if that is given."""
    if isinstance(value, AIMessage):
        value = [value]
    index = find_last_reply(value) if isinstance(value, list) else None
    if index is not None and list_calls_with_id(value[index], call["id"]):
        is_same_reply = reply is None or reply.id == value[index].id
        return is_same_reply and not is_answered(value, index, call["id"])
    if isinstance(value, dict) and all(value.get(key) == call.get(key) for key in ("id", "name")):
        return bool(value.get("args") == call["args"])
    return depth < _MAX_DEPTH and any(
        contains_call(member, call, reply, depth + 1) for member in list_members(value)
    )


def list_members(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return (member for member in value if not isinstance(member, BaseMessage))
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, Send):
        return [value.arg]
    if isinstance(value, BaseModel):
        return vars(value).values()
    if dataclasses.is_dataclass(value):
        return (getattr(value, field.name, None) for field in dataclasses.fields(value))
    return ()
