"""Decides whether a model's input has the result of a call. A filter may remove or replace it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._guard import DENIAL_PREFIX, contains_result
from .._native import CallRecord
from . import _sdk
from ._items import (
    Item,
    compute_recovered_id,
    find_call_state,
    format_output,
    format_recorded_output,
    get_call_item,
    has_call_id,
)


class ModelInput:
    def __init__(self, items: list[Item]) -> None:
        self._items_by_id: dict[str, list[Item]] = {}
        for item in filter(has_call_id, _sdk.flatten_history(items)):
            self._items_by_id.setdefault(item["call_id"], []).append(item)

    def has_result(self, record: CallRecord) -> bool:
        call = get_call_item(record)
        for call_id, result in (
            (call["call_id"], format_output(record.result)),
            (compute_recovered_id(record), format_recorded_output(record)),
        ):
            items = self._items_by_id.get(call_id, [])
            is_answered = find_call_state(items, {**call, "call_id": call_id}) == "answered"
            # The SDK replaces an empty result of a shell or a patch with other output.
            is_empty = call["type"] != "function_call" and not str(result).strip()
            if is_answered and (is_empty or self._has_output(call_id, result)):
                return True
        return False

    def list_hidden_ids(self, unfiltered: list[Item], records: Iterable[CallRecord]) -> set[str]:
        """The `call_id` of each of `records`, and of each output in `unfiltered`, that it lacks."""
        # Of two calls with one id, the SDK sends only the later.
        items = filter(_is_output, _sdk.flatten_history(unfiltered))
        outputs = {item["call_id"]: _read_output(item) for item in items}
        return {
            *(key for key, output in outputs.items() if not self._has_output(key, output)),
            *(get_call_item(it)["call_id"] for it in records if not self.has_result(it)),
        }

    def _has_output(self, call_id: str, result: Any) -> bool:
        outputs = map(_read_output, filter(_is_output, self._items_by_id.get(call_id, [])))
        if isinstance(result, str) and result.startswith(DENIAL_PREFIX):
            return any(DENIAL_PREFIX in str(it) for it in outputs)
        # Rendering strips a shell's output.
        expected = result.strip() if isinstance(result, str) else result
        return any(it == result or contains_result(it, expected) for it in outputs)


def _is_output(item: Item) -> bool:
    return has_call_id(item) and "output" in item


def _read_output(item: Item) -> Any:
    output = item["output"]
    is_shell = item.get("type") == "shell_call_output" and isinstance(output, list)
    return _sdk.render_shell_entries(output) if is_shell else output
