"""Decides which record, if any, is that of a tool call.

Middleware above the guard may change a call's arguments each time (a fresh token), or make several
calls of one. So an identity is a digest of the model's call, and an ordinal.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, ToolCall

from .. import _native
from .._native import CallRecord
from ._context import ToolCallContext, compute_digest
from ._invocation import Invocation
from ._messages import list_calls_with_id

_CLAIMS_KEY = "__keelog_claims"


class Match(NamedTuple):
    identity: str
    record: CallRecord | None
    others: list[CallRecord]
    """The records that middleware has made of the same call of the model."""


def match_call(invocation: Invocation, context: ToolCallContext) -> Match:
    turn, twin = context.notes["turn"], context.notes.get("twin", 0)
    reply_key, asked = turn.rpartition(":")[2], context.notes.get("asked")
    request = context.tool_name, _native.Encoded(context.call["args"]).decode()
    prefix = compute_digest([reply_key, context.call["id"], twin if asked else request])
    current = _list_records(invocation, prefix)
    legacy = [
        record
        for key in {reply_key, context.task_id}
        for record in invocation.legacy.list_records(
            key, context.calls_with_id, twin, context.send_index
        )
    ]
    records = [
        record
        for record in legacy + current
        # Trimming may have changed the index of an answered call's message.
        if context.is_rerouted
        or record.notes["turn"] == turn
        or record.notes["turn"].endswith(context.task_id)
    ]

    def count_equal_arguments(record: CallRecord) -> tuple[int, bool, int]:
        equal_count = sum(item in request[1].items() for item in record.args.items())
        is_finished = record.state not in ("no_effect", "paused")
        return equal_count, is_finished, -record.seq if is_finished else record.seq

    equal = [record for record in reversed(records) if (record.tool, record.args) == request]
    # The digest of release 0.1.0 tells `1.0` from `1`.
    original = context.calls_with_id[twin]
    digests = asked, compute_digest([original["name"], original["args"]])
    changed = [record for record in records if asked and record.notes.get("asked") in digests]
    claims = _get_claims(context)
    for record in equal + sorted(changed, key=count_equal_arguments, reverse=True):
        identity = record.identity or ""
        if claims.setdefault(identity, request) == request or equal:
            return Match(identity, record, [it for it in records if it is not record])
    identities = (f"{prefix}:{ordinal}" for ordinal in itertools.count(len(current)))
    identity = next(it for it in identities if claims.setdefault(it, request) == request)
    return Match(identity, None, records)


def list_reply_records(
    invocation: Invocation, reply: AIMessage, call_index: int
) -> list[CallRecord]:
    """Returns the records of `reply.tool_calls[call_index]`, oldest first."""
    call: ToolCall = reply.tool_calls[call_index]
    twin = sum(other["id"] == call["id"] for other in reply.tool_calls[:call_index])
    calls = list_calls_with_id(reply, call["id"])
    records = invocation.legacy.list_records(reply.id or "", calls, twin, call_index)
    records += _list_records(invocation, compute_digest([reply.id, call["id"], twin]))
    return sorted(records, key=lambda record: record.seq)


def _list_records(invocation: Invocation, prefix: str) -> list[CallRecord]:
    records: list[CallRecord] = []
    while (record := invocation.guard.find_call(f"{prefix}:{len(records)}")) is not None:
        records.append(record)
    return records


def _get_claims(context: ToolCallContext) -> dict[str, Any]:
    """Returns the request of each identity that this run of the node has used for the call."""
    # A ToolNode builds one config for each call in each run. A nested graph inherits its keys.
    config = context.config
    claims: dict[str, Any]
    owner_id, claims = config["configurable"].get(_CLAIMS_KEY, (None, {}))
    if owner_id != id(config):
        claims = {}
        config["configurable"] = {**config["configurable"], _CLAIMS_KEY: (id(config), claims)}
    return claims
