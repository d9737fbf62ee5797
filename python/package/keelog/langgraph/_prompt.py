"""What a model is told about calls whose results the graph has dropped."""

from __future__ import annotations

from typing import Any

from langchain_core.messages import AIMessage, SystemMessage, ToolMessage

from .._guard import DENIAL_HEADING, UNSEEN_HEADING, format_notice
from .._native import CallRecord
from ._context import NodeContext
from ._errors import Busy
from ._identity import list_reply_records
from ._invocation import Invocation
from ._messages import is_answered, list_result_indexes
from ._results import build_message, build_recorded_message, is_restored

_NO_RECORD = "There is no record that this tool call ran."


def build_denial(unseen: list[CallRecord], context: NodeContext) -> str:
    """Returns the result of a call that is not run, because its model must read this first."""
    return _format_calls(DENIAL_HEADING, unseen, context)


def repair_messages(
    messages: list[Any], unseen: list[CallRecord], invocation: Invocation, context: NodeContext
) -> list[Any]:
    """Gives each call its result, and lists the rest of `unseen` in the system message."""
    repaired: list[Any] = []
    replaced_indexes: set[int] = set()
    shown_seqs: set[int] = set()
    for index, message in enumerate(messages):
        if index not in replaced_indexes:
            repaired.append(message)
        calls = message.tool_calls if isinstance(message, AIMessage) else []
        for call_index, call in enumerate(calls):
            if not is_answered(messages, index, call["id"]):
                # If several calls share an id, a result could be that of any of them.
                replaced_indexes.update(list_result_indexes(messages, index, call["id"]))
                records = list_reply_records(invocation, message, call_index)
                shown_seqs.update(record.seq for record in records)
                missing = build_message(call["name"], call["id"], _NO_RECORD, True)
                repaired.append(_build_result(records[-1], context) if records else missing)
    if remaining := [record for record in unseen if record.seq not in shown_seqs]:
        heading = f"{UNSEEN_HEADING} Do not repeat them unless that is needed:"
        _extend_system_message(repaired, _format_calls(heading, remaining, context))
    return repaired


def _build_result(record: CallRecord, context: NodeContext) -> ToolMessage:
    if record.state in ("running", "open") or (record.state == "paused" and not record.result):
        raise Busy(f"call {record.call_id!r} has no result yet; call the model after it has one")
    return build_recorded_message(record, context.saver)


def _extend_system_message(messages: list[Any], text: str) -> None:
    if not (messages and isinstance(messages[0], SystemMessage)):
        messages.insert(0, SystemMessage(text))
        return
    content = messages[0].content
    block = {"type": "text", "text": text}
    extended = f"{content}\n\n{text}".lstrip() if isinstance(content, str) else [*content, block]
    messages[0] = messages[0].model_copy(update={"content": extended})


def _format_calls(heading: str, records: list[CallRecord], context: NodeContext) -> str:
    calls = (
        (
            it.tool,
            "…" if is_restored(it) else it.args,
            build_recorded_message(it, context.saver).content,
        )
        for it in records
    )
    return format_notice(heading, calls)
