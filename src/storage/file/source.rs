//! The record sources of a file log: a scan of all segments, and a read of one session.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;

use super::wal::{Cursor, ScanItem, Writer};
use crate::error::{Damage, Error, Result};
use crate::event::codec::{Encoder, Entry, EventHeader};
use crate::storage::events::RecordSource;
use crate::storage::metadata::SessionName;
use crate::storage::position::Position;

/// A session's records lie far apart, so this many are prefetched while one is decoded.
const PREFETCH_COUNT: usize = 8;

/// Consecutive events that one session stores.
pub(super) struct EventRange {
    pub owner: SessionName,
    pub first_seq: u64,
    pub positions: Vec<Position>,
}

impl EventRange {
    /// Returns a range of one event for each of `seqs` that this range has.
    pub(super) fn select(&self, seqs: &[u64]) -> impl Iterator<Item = EventRange> {
        seqs.iter().filter_map(|&seq| {
            let position = *self.positions.get(seq.checked_sub(self.first_seq)? as usize)?;
            Some(EventRange {
                owner: self.owner.clone(),
                first_seq: seq,
                positions: vec![position],
            })
        })
    }
}

/// Every event of the log, except those before their session's tombstone.
pub(super) struct ScanSource {
    pub cursor: Cursor,
    pub tombstones: HashMap<SessionName, Position>,
    pub writer: Option<Arc<Writer>>,
}

impl ScanSource {
    fn is_deleted(&self, position: Position) -> bool {
        let identity = EventHeader::peek_identity(self.cursor.get_payload()).ok();
        let tombstone =
            identity.and_then(|(session, _)| self.tombstones.get(str::from_utf8(session).ok()?));
        tombstone.is_some_and(|tombstone| position < *tombstone)
    }
}

impl RecordSource for ScanSource {
    fn advance(&mut self) -> Result<Option<Position>> {
        while let Some(item) = self.cursor.next()? {
            if let ScanItem::Record(position, kind) = item
                && kind.is_data()
                && Entry::is_event(self.cursor.get_payload())
                && (self.tombstones.is_empty() || !self.is_deleted(position))
            {
                return Ok(Some(position));
            }
        }
        Ok(None)
    }

    fn get_payload(&self) -> &[u8] {
        self.cursor.get_payload()
    }

    fn share_payload(&self) -> Bytes {
        self.cursor.share_payload()
    }

    fn get_position(&self) -> Position {
        self.cursor.get_position()
    }

    fn count_remaining(&self) -> usize {
        0
    }

    fn revalidate(&mut self) {
        self.cursor.discard_window();
    }

    fn extend(&mut self) {
        if let Some(writer) = &self.writer {
            self.cursor.extend(writer.get_durable_end());
        }
    }

    fn build_undecodable_error(&self, position: Position) -> Error {
        self.cursor.build_damage_error(position, Damage::Undecodable).into()
    }
}

/// The records of one session, at the positions that the index gave.
pub(super) struct SessionSource {
    cursor: Cursor,
    name: SessionName,
    ranges: VecDeque<EventRange>,
    /// How many records of the first range have been read, and how many prefetched.
    read_count: usize,
    prefetched_count: usize,
}

impl SessionSource {
    pub(super) fn new(cursor: Cursor, name: &str, ranges: Vec<EventRange>) -> Self {
        SessionSource {
            cursor,
            name: name.into(),
            ranges: ranges.into(),
            read_count: 0,
            prefetched_count: 0,
        }
    }
}

impl RecordSource for SessionSource {
    fn advance(&mut self) -> Result<Option<Position>> {
        let SessionSource { cursor, name, ranges, read_count, prefetched_count } = self;
        while ranges.pop_front_if(|range| range.positions.len() == *read_count).is_some() {
            (*read_count, *prefetched_count) = (0, 0);
        }
        let Some(range) = ranges.front() else { return Ok(None) };
        let (position, seq) = (range.positions[*read_count], range.first_seq + *read_count as u64);
        *read_count += 1;
        // Only a session that has been deleted can lose a record to a vacuum.
        cursor
            .read_at(&range.owner, position)?
            .ok_or_else(|| Error::NoSuchSession(name.to_string()))?;
        *prefetched_count = (*prefetched_count).max(*read_count);
        let ahead =
            range.positions.iter().take(*read_count + PREFETCH_COUNT).skip(*prefetched_count);
        *prefetched_count += ahead.take_while(|it| cursor.prefetch(**it)).count();
        match EventHeader::peek_identity(cursor.get_payload()) {
            Ok(identity) if identity == (range.owner.as_bytes(), seq) => Ok(Some(position)),
            Ok(_) => Err(cursor.build_damage_error(position, Damage::OutOfSequence).into()),
            Err(_) => Err(self.build_undecodable_error(position)),
        }
    }

    fn get_payload(&self) -> &[u8] {
        self.cursor.get_payload()
    }

    fn share_payload(&self) -> Bytes {
        self.cursor.share_payload()
    }

    fn get_position(&self) -> Position {
        self.cursor.get_position()
    }

    fn count_remaining(&self) -> usize {
        self.ranges.iter().map(|range| range.positions.len()).sum::<usize>() - self.read_count
    }

    fn revalidate(&mut self) {
        self.cursor.discard_window();
    }

    fn build_undecodable_error(&self, position: Position) -> Error {
        self.cursor.build_damage_error(position, Damage::Undecodable).into()
    }
}

/// A source followed by the `log_gap` events that a writer's open would add to it.
struct WithPendingGaps {
    stored: Box<dyn RecordSource>,
    gaps: std::vec::IntoIter<Bytes>,
    current_gap: Option<Bytes>,
}

pub(super) fn chain_pending_gaps(
    stored: Box<dyn RecordSource>,
    gaps: Vec<Entry<'_>>,
) -> Box<dyn RecordSource> {
    if gaps.is_empty() {
        return stored;
    }
    let encode = |gap| {
        let mut payload = Vec::new();
        Encoder(&mut payload).entry(gap);
        Bytes::from(payload)
    };
    let gaps = Vec::from_iter(gaps.iter().map(encode)).into_iter();
    Box::new(WithPendingGaps { stored, gaps, current_gap: None })
}

impl RecordSource for WithPendingGaps {
    fn advance(&mut self) -> Result<Option<Position>> {
        if let Some(position) = self.stored.advance()? {
            return Ok(Some(position));
        }
        self.current_gap = self.gaps.next();
        Ok(self.current_gap.as_ref().map(|_| self.get_position()))
    }

    fn get_payload(&self) -> &[u8] {
        self.current_gap.as_deref().unwrap_or_else(|| self.stored.get_payload())
    }

    fn share_payload(&self) -> Bytes {
        self.current_gap.clone().unwrap_or_else(|| self.stored.share_payload())
    }

    fn get_position(&self) -> Position {
        self.stored.get_position()
    }

    fn count_remaining(&self) -> usize {
        self.stored.count_remaining() + self.gaps.len()
    }

    fn revalidate(&mut self) {
        self.stored.revalidate();
    }

    fn build_undecodable_error(&self, position: Position) -> Error {
        self.stored.build_undecodable_error(position)
    }
}
