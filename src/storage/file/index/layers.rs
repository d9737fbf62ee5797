//! The whole index: a stored snapshot, and the layers of changes in memory on top of it.

use std::sync::Arc;

use super::delta::Delta;
use super::status::{GapState, InvalidIndex};
use super::tables::{self, Checkpoint, Tables};
use super::view::View;
use crate::error::{Damage, StorageError};
use crate::event::Event;
use crate::event::codec::{Entry, SessionSnapshot, Undecodable};
use crate::storage::file::wal::{Cursor, ScanItem, record};
use crate::storage::position::Position;

/// A tombstone is a record with a tag, a length of up to 3 bytes, and the name.
fn get_tombstone_len(session: &str) -> u64 {
    (record::HEADER_LEN + 4 + session.len() + record::FOOTER_LEN) as u64
}

/// Returns what `event` adds to [`Index::tombstone_bytes`]: nothing unless it begins a session.
pub(crate) fn get_added_tombstone_bytes(event: &Event<'_>, snapshot: &SessionSnapshot) -> u64 {
    if snapshot.is_first_record(event) { get_tombstone_len(&event.session) } else { 0 }
}

/// The whole index, up to `end`.
pub(crate) struct Index {
    stored: Option<Arc<tables::Snapshot>>,
    /// Changes that no longer grow, oldest first. A checkpoint is storing them, or will.
    frozen: Vec<Arc<Delta>>,
    active_delta: Delta,
    pub end: Position,
    pub gap: GapState,
    /// How many vacuums had begun at `end`.
    pub epoch: u32,
    /// The bytes of records that the next open would have to scan.
    pub unstored_bytes: usize,
    /// What deleting every session would append.
    pub tombstone_bytes: u64,
}

impl Index {
    pub(crate) fn empty(epoch: u32) -> Self {
        let (frozen, active_delta, gap) = Default::default();
        Index {
            stored: None,
            frozen,
            active_delta,
            end: Position::START,
            gap,
            epoch,
            unstored_bytes: 0,
            tombstone_bytes: 0,
        }
    }

    pub(crate) fn stored(tables: &Tables, checkpoint: &Checkpoint) -> Result<Self, InvalidIndex> {
        let (stored, end) = (Some(tables.take_snapshot()?), checkpoint.mark.covers);
        let Checkpoint { gap, epoch, tombstone_bytes, .. } = *checkpoint;
        Ok(Index { stored, end, gap, tombstone_bytes, ..Index::empty(epoch) })
    }

    /// Whether any of it is read from redb.
    pub(crate) fn is_stored(&self) -> bool {
        self.stored.is_some()
    }

    /// The unstored bytes, discounted when they are spread over many sessions: a checkpoint rewrites
    /// a row for each, and would otherwise take a large share of the disk.
    pub(crate) fn get_backlog(&self) -> usize {
        self.unstored_bytes >> (self.active_delta.changes.len() / 256).min(2)
    }

    #[inline(always)]
    pub(crate) fn apply_event(
        &mut self,
        position: Position,
        event: &Event<'_>,
        snapshot: &SessionSnapshot,
    ) {
        self.tombstone_bytes += get_added_tombstone_bytes(event, snapshot);
        self.active_delta.add_event(position, event, snapshot);
    }

    pub(crate) fn apply(&mut self, position: Position, entry: &Entry<'_>) {
        match entry {
            Entry::Event(event, snapshot) => self.apply_event(position, event, snapshot),
            Entry::Deleted { session } => {
                self.tombstone_bytes =
                    self.tombstone_bytes.saturating_sub(get_tombstone_len(session));
                self.active_delta.delete(position, session);
            }
            Entry::GapMarked => self.gap = GapState::Marked,
            Entry::GapAccepted { .. } => self.gap = GapState::None,
        }
    }

    /// Indexes the rest of `cursor`, which must be at `end`.
    pub(crate) fn catch_up(&mut self, cursor: &mut Cursor) -> Result<(), StorageError> {
        while let Some(found) = cursor.next()? {
            match found {
                ScanItem::Gap => self.gap = GapState::Unmarked,
                ScanItem::Record(position, kind) if kind.is_data() => {
                    let undecodable =
                        |Undecodable| cursor.build_damage_error(position, Damage::Undecodable);
                    self.apply(
                        position,
                        &Entry::decode(cursor.get_payload()).map_err(undecodable)?,
                    );
                    self.unstored_bytes += cursor.get_payload().len();
                }
                ScanItem::Record(..) => {}
            }
            self.end = cursor.get_position();
        }
        self.end = cursor.get_position();
        Ok(())
    }

    /// Stops the changes so far from growing, so that they can be read with no lock held.
    pub(crate) fn freeze(&mut self) -> Vec<Arc<Delta>> {
        if !self.active_delta.is_empty() {
            self.frozen.push(Arc::new(std::mem::take(&mut self.active_delta)));
        }
        self.frozen.clone()
    }

    /// Replaces the stored and frozen layers by a checkpoint that has them.
    pub(crate) fn replace_frozen(&mut self, tables: &Tables) -> Result<(), InvalidIndex> {
        self.stored = Some(tables.take_snapshot()?);
        self.frozen.clear();
        Ok(())
    }

    /// Replaces the stored and frozen layers by a new scan of the same records.
    pub(crate) fn replace_stored(&mut self, mut scanned: Index) {
        (self.stored, self.frozen) = (None, scanned.freeze());
        self.unstored_bytes += scanned.unstored_bytes;
    }

    /// Replaces the stored and frozen layers by a copy of them.
    pub(crate) fn replace_stored_by_delta(&mut self, copy: Delta) {
        (self.stored, self.frozen) = (None, vec![Arc::new(copy)]);
    }

    /// Returns a view that is correct for `session`, or for all if that is `None`.
    pub(crate) fn get_view(&self, session: Option<&str>) -> View {
        let active_delta = session.map_or_else(
            || Some(self.active_delta.clone()),
            |name| self.active_delta.select_session(name),
        );
        let deltas = self.frozen.iter().cloned().chain(active_delta.map(Arc::new)).collect();
        View {
            stored: self.stored.clone(),
            deltas,
            end: self.end,
            gap: self.gap,
            epoch: self.epoch,
        }
    }
}
