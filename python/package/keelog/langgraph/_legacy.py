"""Finds the records of release 0.1.0, which have notes but no identity that can be computed."""

from __future__ import annotations

from collections import defaultdict

from langchain_core.messages import ToolCall

from .. import _native


class LegacyRecords:
    def __init__(self, guard: _native.Guard) -> None:
        self._guard = guard
        self._by_call: defaultdict[object, list[_native.CallRecord]] = defaultdict(list)
        self.seqs: dict[str, int] = {}
        """By the key that a denial's `tells` note had for the record."""
        for record in guard.list_calls("legacy"):
            reply_key = record.notes.get("turn", "").rpartition(":")[2]
            self._by_call[reply_key, record.notes.get("id")].append(record)
            self.seqs[f"{record.run} {record.call_id}"] = record.seq

    def list_records(
        self, reply_key: str, calls: list[ToolCall], twin: int, send_index: int
    ) -> list[_native.CallRecord]:
        """Returns the latest record of each legacy identity of `calls[twin]`, oldest first."""
        call = calls[twin]
        records = self._by_call.get((reply_key, call["id"]), [])
        if len(calls) > 1:
            records = [it for it in records if (it.tool, it.args) == (call["name"], call["args"])]
        if calls.count(call) > 1:
            twins = twin, f"send {send_index}"
            records = [it for it in records if it.notes.get("twin", twin) in twins]
        return [self._guard.find_call(record.identity or "") or record for record in records]
