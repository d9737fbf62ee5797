"""Between call records and Responses items.

The SDK stores a call and its output only after its whole batch of tools. After a crash it never
does, and the call's record stands in for both.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

from .._native import CallRecord

Item: TypeAlias = Any

# By the type of a call item, the key that is recorded as the call's `args`.
ARGUMENT_KEYS = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "shell_call": "action",
    "local_shell_call": "action",
    "apply_patch_call": "operation",
}
_WITHHELD = "The tool ran. Its output is withheld, because a guardrail may not have checked it."


def get_call_item(record: CallRecord) -> Item:
    item = record.notes["item"]
    return {**item, ARGUMENT_KEYS[item["type"]]: record.args}


def compute_digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def is_same_call(item: Item, call: Item) -> bool:
    """The SDK normalizes a shell's or a patch's arguments, so only text is compared."""
    keys = ("call_id", "type", "name", "arguments", "input")
    return all(item.get(key) == call.get(key) for key in keys)


def find_call_state(items: list[Item], call: Item) -> Literal["answered", "unanswered", "absent"]:
    """The state of the last item with the call's id, if that is the same call."""
    is_answered = False
    for item in reversed(items):
        if isinstance(item, dict) and item.get("call_id") == call["call_id"]:
            if item.get("type") == f"{call['type']}_output":
                is_answered = True
            elif not is_same_call(item, call):
                break
            else:
                return "answered" if is_answered else "unanswered"
    return "absent"


def match_records(records: list[CallRecord], items: list[Item]) -> list[CallRecord]:
    """The records whose outputs are in `items`. Of two with one id, the older is from a crash."""
    by_key = {(it.get("type"), it.get("call_id")): it for it in items if has_call_id(it)}
    matches = []
    for record in reversed(records):
        call = get_call_item(record)
        output_key = f"{call['type']}_output", call["call_id"]
        item = by_key.get((call["type"], call["call_id"]), call)
        if output_key in by_key and is_same_call(item, call):
            matches.append(record)
            # Each operation of a patch has a record, and they share one output.
            if call["type"] != "apply_patch_call":
                del by_key[output_key]
    return matches


def build_recovered_items(records: Iterable[CallRecord], stored: list[Item]) -> list[Item]:
    """The items that tell the model of `records`, to follow the `stored` ones."""
    items: list[Item] = []
    for record in records:
        call = get_call_item(record)
        if find_call_state(stored + items, call) != "unanswered":
            # Of two calls with one id the SDK sends only the later, and a model may reuse an id.
            call["call_id"] = compute_recovered_id(record)
            if call["type"] == "local_shell_call":
                call["id"] = call["call_id"]
            program = {"type": "program", "call_id": (call.get("caller") or {}).get("caller_id")}
            if "caller" in call and find_call_state(stored, program) != "unanswered":
                del call["caller"]
            items.append(call)
        items.append(_build_output_item(record, call))
    return items


def compute_recovered_id(record: CallRecord) -> str:
    return "call_" + compute_digest(record.run, record.call_id)


def format_recorded_output(record: CallRecord) -> str | list[Item]:
    is_withheld = record.notes.get("is_checked") and not record.is_error
    return _WITHHELD if is_withheld else format_output(record.result)


def _build_output_item(record: CallRecord, call: Item) -> Item:
    output = format_recorded_output(record)
    item = {"call_id": call["call_id"], "output": output, "type": f"{call['type']}_output"}
    if call["type"] == "shell_call":
        outcome = {"type": "exit", "exit_code": int(record.is_error)}
        item["output"] = [{"stdout": output, "stderr": "", "outcome": outcome}]
    elif call["type"] == "apply_patch_call":
        item["status"] = "failed" if record.is_error else "completed"
    return {**item, "caller": call["caller"]} if "caller" in call else item


def format_output(result: Any) -> str | list[Item]:
    """Text, or content parts. A call can be settled with any JSON."""
    part_types = ("input_text", "input_image", "input_file")
    is_parts = isinstance(result, list) and all(
        isinstance(part, dict) and part.get("type") in part_types for part in result
    )
    return result if isinstance(result, str) or (is_parts and result) else json.dumps(result)


def has_call_id(item: Item) -> bool:
    return isinstance(item, dict) and isinstance(item.get("call_id"), str)
