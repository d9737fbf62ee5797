"""Histories as provider requests."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from . import _native

Format: TypeAlias = Literal[
    "openai-chat", "openai-responses", "anthropic", "gemini", "bedrock", "ai-sdk"
]


class Request(dict[str, Any]):
    """Keywords for the provider's client: its messages, and its system prompt if there is one.

    `changes` lists each way in which it had to differ from the stored history.
    """

    def __init__(self, request: dict[str, Any], changes: list[dict[str, Any]]) -> None:
        super().__init__(request)
        if _has_bedrock_blocks(request.get("messages")):
            self["messages"] = _convert_binary_fields(request["messages"], _decode_base64)
        self.changes = changes


@dataclass(frozen=True)
class Diagnosis:
    """What a provider would refuse in a conversation, and the conversation repaired."""

    findings: list[dict[str, Any]]
    mended: Any


def request(history: Iterable[Mapping[str, Any]], format: Format) -> Request:
    """A history, such as the one that `resume` returns, as a request that the provider accepts."""
    return Request(*_native.request(list(history), format))


def doctor(conversation: object, format: Format | None = None) -> Diagnosis:
    """Examines a provider's request, or a list of its messages, with no log."""
    findings, mended = _native.doctor(plain(conversation), format)
    # boto3 would encode a base64 string again, so binary fields keep the type that they came in.
    if _convert_binary_fields(conversation, _encode_base64) != conversation:
        mended = _convert_binary_fields(mended, _decode_base64)
    return Diagnosis(findings, mended)


# The keys that lead from a Converse response or request to its binary fields.
_BEDROCK_PARENT_KEYS = frozenset(
    [
        "output",
        "message",
        "messages",
        "content",
        "toolResult",
        "image",
        "document",
        "video",
        "audio",
        "source",
        "reasoningContent",
    ]
)


def _convert_binary_fields(value: Any, convert: Callable[[object], object]) -> Any:
    """Converts the fields that are `bytes` in boto3 and base64 in Bedrock's JSON."""
    if isinstance(value, list):
        return [_convert_binary_fields(item, convert) for item in value]
    # The other formats' blocks have a `type`; of Bedrock's objects, only a result can.
    if not isinstance(value, dict) or ("type" in value and "toolUseId" not in value):
        return value
    converted = dict(value)
    for key, item in value.items():
        if key in ("bytes", "redactedContent"):
            converted[key] = convert(item)
        elif key in _BEDROCK_PARENT_KEYS:
            converted[key] = _convert_binary_fields(item, convert)
    return converted


def _has_bedrock_blocks(messages: list[dict[str, Any]] | None) -> bool:
    content = messages[0].get("content") if messages else None
    return isinstance(content, list) and any("type" not in block for block in content)


def _encode_base64(value: object) -> object:
    return base64.b64encode(value).decode() if isinstance(value, bytes | bytearray) else value


def _decode_base64(value: object) -> object:
    return base64.b64decode(value) if isinstance(value, str) else value


def plain(messages: object) -> object:
    """The providers' clients return pydantic models, which know the JSON that they came from."""
    if isinstance(messages, dict):
        return _convert_binary_fields(messages, _encode_base64)
    if isinstance(messages, list):
        return [item if isinstance(item, list) else plain(item) for item in messages]
    dump = getattr(messages, "model_dump", None)
    return dump(mode="json", by_alias=True, exclude_unset=True) if dump else messages
