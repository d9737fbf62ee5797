"""One session's stored items, cached for as long as the version of its history is unchanged."""

from __future__ import annotations

import asyncio
from typing import NamedTuple

from .. import _native
from .._errors import NoSuchSession, Refused, with_code
from .._guard_types import HistoryVersion
from .._log import Log
from .._loop import durable
from .._reports import Event
from ._items import Item, has_call_id

# Reading this many events takes about a millisecond, of which a thread would hold the GIL for half.
_MAX_INLINE_EVENTS = 512
# Marks the SDK's own edits, after which the items still come back exactly as they were stored.
_EDIT_PROVIDER = {"keelog": {"exact": True}}


class Snapshot(NamedTuple):
    """The cache owns `items`, so copy them before they leave the package."""

    version: HistoryVersion
    items: list[Item]


class History:
    def __init__(self, log: Log, session: str) -> None:
        self.log = log
        self.session = session
        # The cached snapshot, and the batches that were appended since, which `read` decodes.
        self._cache: tuple[Snapshot, tuple[_native.Encoded, ...]] | None = None

    def get_cached_version(self) -> HistoryVersion | None:
        return self._cache and self._cache[0].version

    async def read(self, guard: _native.Guard) -> Snapshot:
        cache = self._cache
        if cache is None or cache[0].version != guard.get_history_version():
            version, rows = await self._load(guard)
            snapshot = Snapshot(version, [item for _, item in rows])
        elif cache[1]:
            appended = [item for batch in cache[1] for item in batch.decode()]
            snapshot = Snapshot(cache[0].version, cache[0].items + appended)
        else:
            return cache[0]
        self._cache = snapshot, ()
        return snapshot

    async def _load(self, guard: _native.Guard) -> tuple[HistoryVersion, list[tuple[int, Item]]]:
        reader = self.log._reader
        while True:
            version = guard.get_history_version()
            try:
                if self._count_events() <= _MAX_INLINE_EVENTS:
                    rows = reader.items(self.session)
                else:
                    rows = await asyncio.to_thread(reader.items, self.session)
            except NoSuchSession:
                rows = []
            if version == guard.get_history_version():
                return version, rows

    async def load_call_seqs(self, guard: _native.Guard) -> dict[str, int]:
        """By `call_id`, the `seq` of the last item that has it."""
        _, rows = await self._load(guard)
        return {item["call_id"]: seq for seq, item in rows if has_call_id(item)}

    def get_last_ts(self) -> int:
        info = self.log._reader.session(self.session)
        return 0 if info is None else int(info["last_ts"])

    def is_deleted_since(self, ts: int) -> bool:
        """Whether the session that had an event at `ts` is gone. Another may have its name."""
        try:
            return int(next(iter(self.log.events(self.session)))["ts"]) > ts
        except NoSuchSession:
            return True

    def _count_events(self) -> int:
        info = self.log._reader.session(self.session)
        return 0 if info is None else int(info["events"])

    async def append(
        self, guard: _native.Guard, items: _native.Encoded, delivered: list[_native.CallRecord]
    ) -> None:
        pending = guard.append_items((), items, delivered, None)
        try:
            before, after = await durable(pending)
        finally:
            pending.close()
        cache, self._cache = self._cache, None
        # A long run of appends with no read drops the cache, and does not grow it.
        if cache is not None and cache[0].version == before and len(cache[1]) < 256:
            self._cache = Snapshot(after, cache[0].items), (*cache[1], items)

    async def replace_suffix(
        self, guard: _native.Guard, expected: HistoryVersion, start: int, items: list[Item]
    ) -> None:
        """Replaces the items from index `start` on in one batch, or fails with code `conflict`."""
        version, rows = await self._load(guard)
        if version != expected:
            message = f"another writer changed session {self.session!r} during the edit; try again"
            raise with_code("conflict", Refused(message))
        if not rows:
            return await self._edit(guard, None, items, expected)
        events = await asyncio.to_thread(self.log._reader.history, self.session)
        summary_seqs = {event["seq"] for event in events if event["type"] == "summary"}
        first_index = 1 + max(
            (i for i, row in enumerate(rows) if row[0] in summary_seqs), default=-1
        )
        # A rewind cannot separate a call from its output, so it may have to go further back. The
        # items that it removes in excess are stored again.
        for index in reversed(range(first_index, start + 1)):
            edit = {"type": "rewound", "to": rows[index][0] - 1}
            kept = [item for _, item in rows[index:start]]
            try:
                return await self._edit(guard, edit, kept + items, expected)
            except Refused as error:
                if error.code != "illegal_seq" or index == first_index:
                    raise
        # No rewind removes a summary, but a later summary replaces it.
        if not items:
            message = (
                f"session {self.session!r} ends in a summary, which cannot be removed; fork it"
            )
            raise with_code("illegal_seq", Refused(message))
        content = "The earlier conversation was compacted."
        summary = {"type": "summary", "through": self._count_events(), "content": content}
        await self._edit(guard, summary, items, expected)

    async def _edit(
        self, guard: _native.Guard, edit: Event | None, items: list[Item], expected: HistoryVersion
    ) -> None:
        edits = [{**edit, "provider": _EDIT_PROVIDER}] if edit else []
        pending = guard.append_items(edits, _native.Encoded(items), [], expected)
        try:
            await durable(pending)
        finally:
            pending.close()
