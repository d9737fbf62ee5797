//! Loads a log without changing it: finds its end, and brings the index up to there.
//! A writer and a reader both begin here, which is why they agree.

use std::sync::Arc;

use super::index::{Checkpoint, GapState, Index, Tables};
use super::session_table::SessionTable;
use super::wal::{Cursor, Fingerprint, LogDir, SegmentFile, Segments, TailScan, WriterLock};
use crate::error::{AtPath, StorageError, StorageResult as Result};
use crate::storage::position::Position;
use crate::storage::reports::Tail;

/// A newest segment this short is checked whole, so that a small log's damage shows at open.
const ALWAYS_SCANNED_BYTES: u32 = 256 << 10;

/// How far a reader indexes past its checkpoint before it looks for a newer one.
const MAX_UNSTORED_BYTES: u64 = 4 << 20;

/// A log as of one moment.
pub(super) struct LogState {
    pub segments: Arc<Segments>,
    pub index: Index,
    /// Empty in a reader. It shares the lock of `index`, so that a commit takes only one.
    pub sessions: SessionTable,
    /// `None` for a log that has no segment yet.
    pub scan: Option<TailScan>,
    /// Of the records up to the end of `scan`.
    fingerprint: Option<Fingerprint>,
    /// Where the stored index ends.
    checkpoint_end: Position,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// It holds the lock, so nothing changes under it.
    Writer,
    Reader,
}

impl LogState {
    fn from_index(segments: Arc<Segments>, index: Index) -> Self {
        LogState {
            segments,
            checkpoint_end: index.end,
            index,
            sessions: SessionTable::default(),
            scan: None,
            fingerprint: None,
        }
    }

    /// Takes a newer state of the log. Leases that outlive a close stay.
    pub(super) fn replace(&mut self, newer: LogState) {
        *self = LogState { sessions: std::mem::take(&mut self.sessions), ..newer };
    }

    /// Fails if the records that were loaded are no longer the log's.
    pub(super) fn check_not_replaced(&self) -> Result<()> {
        self.fingerprint.map_or(Ok(()), |it| it.check(&self.segments))
    }

    /// Whether to load the writer's newer checkpoint, and not to index more changes in memory.
    fn has_outdated_checkpoint(&self, last: &SegmentFile) -> Result<bool> {
        let data_end = last.file.data_end().at("examine", &last.path)?;
        let is_far_behind = last.header.number > self.checkpoint_end.segment()
            || data_end > u64::from(self.checkpoint_end.offset()) + MAX_UNSTORED_BYTES;
        let stored = is_far_behind.then(|| Tables::open(&self.segments.dir)).flatten();
        Ok(stored.is_some_and(|(_, checkpoint)| checkpoint.mark.covers > self.checkpoint_end))
    }

    /// Starts from the stored index, if `use_index` is set and it is of this log.
    pub(super) fn load(
        dir: &LogDir,
        role: Role,
        use_index: bool,
    ) -> Result<(LogState, Option<Tables>)> {
        loop {
            // The index first: then its checkpoint cannot be ahead of the segment that is found.
            let stored = use_index.then(|| Tables::open(dir)).flatten();
            let Some(last) = open_newest_segment(dir, role)? else {
                let segments = Segments::new(dir.clone(), Default::default());
                return Ok((LogState::from_index(segments, Index::empty(0)), None));
            };
            let segments = Segments::new(dir.clone(), last.header.log_id);
            let stored =
                stored.filter(|(_, checkpoint)| is_of_this_log(checkpoint, &segments, &last));
            let stored =
                stored.and_then(|(it, at)| Some((Index::stored(&it, &at).ok()?, Some(it))));
            let (index, tables) = stored.unwrap_or_else(|| (Index::empty(last.header.epoch), None));
            let mut loaded = LogState::from_index(segments, index);
            if loaded.catch_up(&last, role)? {
                return Ok((loaded, tables));
            }
        }
    }

    /// Indexes what another process has appended since.
    pub(super) fn refresh(&mut self) -> Result<()> {
        let dir = self.segments.dir.clone();
        dir.check_path()?;
        self.check_not_replaced()?;
        let known = self.scan.map(|scan| (scan.header.log_id, scan.header.epoch));
        match open_newest_segment(&dir, Role::Reader)? {
            Some(last)
                if known == Some((last.header.log_id, last.header.epoch))
                    && (self.scan.is_some_and(|it| it.is_end_of(&last))
                        || !self.has_outdated_checkpoint(&last)?)
                    && self.catch_up(&last, Role::Reader)? => {}
            _ => self.replace(LogState::load(&dir, Role::Reader, true)?.0),
        }
        Ok(())
    }

    /// False if a vacuum began meanwhile.
    fn catch_up(&mut self, last: &SegmentFile, role: Role) -> Result<bool> {
        let is_cheap = self.scan.is_none() && self.index.end.offset() <= ALWAYS_SCANNED_BYTES;
        let from = if is_cheap { Position::START } else { self.index.end };
        let mut scan = match role {
            Role::Writer => TailScan::of(&self.segments.dir, last, from)?,
            Role::Reader => scan_beside_a_writer(&self.segments.dir, last, from)?,
        };
        let mut cursor = Cursor::new(&self.segments, self.index.end, scan.end);
        if cursor.pin() > last.header.epoch
            && open_newest_segment(&self.segments.dir, role)?
                .is_some_and(|newest| newest.header.epoch > last.header.epoch)
        {
            return Ok(false);
        }
        self.index.catch_up(&mut cursor)?;
        if scan.verdict == Tail::DamagedTail {
            self.index.gap = GapState::Unmarked;
        }
        scan.is_closed |= self.scan.is_some_and(|old| old.is_closed && old.end == scan.end);
        self.fingerprint = Some(Fingerprint::read(last, scan.end)?);
        self.scan = Some(scan);
        Ok(true)
    }
}

pub(super) fn open_newest_segment(dir: &LogDir, role: Role) -> Result<Option<SegmentFile>> {
    let Some(number) = dir.find_last_segment(role == Role::Writer)? else { return Ok(None) };
    let mut segment = dir.open_segment(number)?;
    // A seal implies a successor: a writer has just rotated, or the segment is lost.
    while segment.is_sealed || segment.header.compacted_in > 0 {
        segment = dir.open_segment(segment.header.get_range().last + 1)?;
    }
    Ok(Some(segment))
}

/// Only this log, or a copy made after the checkpoint, has the mark's random number.
fn is_of_this_log(checkpoint: &Checkpoint, segments: &Arc<Segments>, last: &SegmentFile) -> bool {
    let mark = checkpoint.mark;
    let mut cursor = Cursor::new(segments, mark.at, Position::new(last.header.number, u32::MAX));
    checkpoint.epoch == last.header.epoch
        && matches!(cursor.read_at("", mark.at), Ok(Some(kind)) if !kind.is_data())
        && cursor.get_payload() == mark.nonce
}

/// A read can overlap a write, so bad bytes count only if a second scan finds them too.
fn scan_beside_a_writer(dir: &LogDir, last: &SegmentFile, from: Position) -> Result<TailScan> {
    let mut seen = None;
    loop {
        let scan = TailScan::of(dir, last, from);
        let bad_offset = match &scan {
            Ok(TailScan { verdict: Tail::Clean, .. }) => return scan,
            Ok(scan) if WriterLock::is_held(dir)? => {
                return Ok(TailScan { verdict: Tail::Live, ..*scan });
            }
            Ok(scan) => (scan.end.offset().into(), Some(scan.verdict)),
            Err(StorageError::Damaged { offset, .. }) => (*offset, None),
            Err(_) => return scan,
        };
        if seen.replace(bad_offset) == Some(bad_offset) {
            return scan;
        }
    }
}
