"""Converts between a tool's output and the JSON that is recorded."""

from __future__ import annotations

import base64
import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

from langchain_core.messages import ToolMessage, convert_to_messages
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.types import Command

from .. import _native
from ._messages import list_members

# An output that is more than a successful message with JSON content is an object with this key.
_KEY = "keelog.langgraph"


def build_message(tool: str, call_id: str | None, content: Any, is_error: bool) -> ToolMessage:
    """`content` can be any JSON, since whoever settles a call chooses it."""
    is_blocks = isinstance(content, list) and all(
        isinstance(it, str) or (isinstance(it, dict) and "type" in it) for it in content
    )
    return ToolMessage(
        content if is_blocks or isinstance(content, str) else json.dumps(content),
        name=tool,
        tool_call_id=call_id,
        status="error" if is_error else "success",
    )


def has_only_json_content(output: Any, tool: str, call_id: str | None) -> bool:
    """Whether `build_message` can rebuild `output` from its recorded content."""
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        content = _native.Encoded(output.content).decode()
        return bool(output == build_message(tool, call_id, content, False))
    return False


def serialize_output(output: Any, saver: BaseCheckpointSaver[Any], **metadata: Any) -> Any:
    kind, data = saver.serde.dumps_typed(output)
    return {_KEY: {"type": kind, "data": base64.b64encode(data).decode(), **metadata}}


def get_envelope(result: Any) -> dict[str, Any]:
    return result.get(_KEY, {}) if isinstance(result, dict) else {}


def deserialize_output(envelope: dict[str, Any], saver: BaseCheckpointSaver[Any]) -> Any:
    return saver.serde.loads_typed((envelope["type"], base64.b64decode(envelope["data"])))


def is_restored(record: _native.CallRecord) -> bool:
    """Whether it stands in for a record that was deleted with its session."""
    return "is_restored" in (record.notes or ())


def get_recorded_content(record: _native.CallRecord, saver: BaseCheckpointSaver[Any]) -> Any:
    """Returns the content of a completed call's message, or `None` if the record has none."""
    if is_restored(record):
        return None
    if "data" in (envelope := get_envelope(record.result)):
        return getattr(deserialize_output(envelope, saver), "content", None)
    return build_message(record.tool, "", record.result, False).content


def find_recorded_message(
    record: _native.CallRecord, saver: BaseCheckpointSaver[Any]
) -> ToolMessage | None:
    """Returns the call's own message in a serialized output, such as a `Command` or a list."""
    if "data" not in (envelope := get_envelope(record.result)):
        return None
    output = deserialize_output(envelope, saver)
    if isinstance(output, ToolMessage):
        return output
    messages = (it for it in _iterate_messages(output) if it.tool_call_id == record.notes["id"])
    return next(messages, None)


def _list_parts(value: Any) -> Iterable[Any]:
    if isinstance(value, Command):
        return [value.update]
    return value if isinstance(value, list | tuple) else list_members(value)


def _iterate_messages(value: Any) -> Iterator[ToolMessage]:
    if isinstance(value, dict) and "tool_call_id" in value:
        with contextlib.suppress(KeyError, ValueError):
            value = convert_to_messages([value])[0]
    if isinstance(value, ToolMessage):
        yield value
    else:
        for member in _list_parts(value):
            yield from _iterate_messages(member)


def build_recorded_message(
    record: _native.CallRecord, saver: BaseCheckpointSaver[Any]
) -> ToolMessage:
    """Returns a finished call's result, for a model whose graph has dropped it."""
    content, is_error = record.result, record.is_error
    if "data" in (envelope := get_envelope(content)):
        content = "It finished."
        if (output := find_recorded_message(record, saver)) is not None:
            content, is_error = output.content, output.status == "error"
    elif envelope:  # Release 0.1.0 recorded a failure or a pause like this.
        content = envelope.get("content", "It paused for an answer, and was never resumed.")
    return build_message(record.tool, record.notes["id"], content, is_error)
