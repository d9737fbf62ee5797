//! Compresses and merges segments, and removes the bytes of deleted sessions.
//!
//! Files are replaced oldest first. A tombstone comes after all that it deletes, so it goes last,
//! and a crash at any point leaves the session deleted.

use std::sync::Arc;

use foldhash::HashMap;

use super::appender::Appender;
use super::garbage::Garbage;
use super::index::GapState;
use super::merging::{Group, MergeLimits, plan_groups};
use super::wal::{self, FileSummary, Kind, PreviousTailStatus, SegmentRange, Segments};
use crate::error::{Error, Result, StorageError};
use crate::storage::metadata::SessionName;
use crate::storage::position::{FIRST_OFFSET, Position};
use crate::storage::reports::{Progress, Vacuumed};

/// Compressing less than this gains less than the new segment and the index take.
const MIN_BYTES_TO_COMPRESS: u64 = 128 << 10;

pub(super) fn vacuum(appender: &Appender, progress: Progress<'_>) -> Result<Vacuumed> {
    appender.writer.check_not_poisoned()?;
    let (reserve, _lock) = (&appender.writer.reserve, appender.vacuum_lock.lock());
    let log_bytes = appender.run_while_open(|| Ok(reserve.get_log_bytes()?))?;
    let vacuumed = appender.remove_garbage(progress);
    let refilled = appender.run_while_open(|| {
        let tombstone_bytes = appender.store.lock_state()?.index.tombstone_bytes;
        Ok(reserve.refill(tombstone_bytes, Some(log_bytes))?)
    });
    match refilled {
        // The last call to `progress` may have closed the log.
        Ok(()) | Err(Error::Storage(StorageError::Closed)) => vacuumed,
        Err(error) => vacuumed.and(Err(error)),
    }
}

impl Appender {
    /// `progress` runs between the steps, so it may close the log or vacuum it.
    fn remove_garbage(&self, progress: Progress<'_>) -> Result<Vacuumed> {
        // Before the rotation, so that each of these tombstones is in a segment that it seals.
        let (garbage, end, gap) = self.store.query_index(None, |view| {
            Ok((Garbage::find(&self.store.dir, view)?, view.end, view.gap))
        })?;
        if gap != GapState::None {
            return Err(Error::GapNotAccepted);
        }
        self.run_while_open(|| self.remove_superseded())?;
        let (mut bytes_removed, step_count) = (0, u64::from(end.segment()) + 1);
        if self.run_while_open(|| self.is_worthwhile(&garbage, end))? {
            let epoch = self.run_while_open(|| self.begin_epoch())?;
            // Only the second pass knows which files the first has left small.
            for is_first_pass in [true, false] {
                for group in self.run_while_open(|| self.plan(&garbage, end, is_first_pass))? {
                    bytes_removed +=
                        self.run_while_open(|| self.rewrite(&group, epoch, &garbage))?;
                    let number = if is_first_pass { group.get_range().last } else { end.segment() };
                    progress(number.into(), step_count);
                    if self.store.lock_state()?.index.epoch != epoch {
                        let rest = self.remove_garbage(progress)?;
                        return Ok(Vacuumed {
                            bytes_removed: bytes_removed + rest.bytes_removed,
                            ..rest
                        });
                    }
                }
            }
        }
        // An interrupted vacuum may have left deleted names in the index, or its last rename unsynced.
        let tombstones = garbage.list_removed_tombstones();
        if !tombstones.is_empty() {
            self.run_while_open(|| self.replace_index(&tombstones))?;
        }
        self.run_while_open(|| self.sync_directory())?;
        progress(step_count, step_count);
        Ok(Vacuumed { bytes_removed, kept_for_forks: garbage.list_kept_for_forks() })
    }

    fn get_segments(&self) -> Result<Arc<Segments>> {
        Ok(self.store.lock_state()?.segments.clone())
    }

    /// Describes each file before the segment `end_number`.
    fn summarize_files(&self, end_number: u32) -> Result<Vec<FileSummary>> {
        let (segments, mut files, mut number) = (self.get_segments()?, Vec::new(), 1);
        while number < end_number {
            let file = FileSummary::read(&segments, number)?;
            number = file.range.last + 1;
            files.push(file);
        }
        Ok(files)
    }

    /// Finishes or undoes the merge of a vacuum that was interrupted.
    fn remove_superseded(&self) -> Result<()> {
        let (_, superseded) = SegmentRange::partition_superseded(self.store.dir.list_files()?);
        if superseded.is_empty() {
            return Ok(());
        }
        // No file goes unless the others are a whole log.
        self.summarize_files(self.writer.get_durable_end().segment())?;
        self.sync_directory()?;
        self.remove_merged(&superseded)
    }

    fn is_worthwhile(&self, garbage: &Garbage<'_>, end: Position) -> Result<bool> {
        self.writer.wait(end)?;
        let (segments, files) = (self.get_segments()?, self.summarize_files(end.segment())?);
        let uncompressed =
            files.iter().filter(|file| !file.is_compressed).map(|file| file.plain_bytes);
        let uncompressed_bytes = uncompressed.sum::<u64>() + u64::from(end.offset() - FIRST_OFFSET);
        if uncompressed_bytes >= MIN_BYTES_TO_COMPRESS
            || files.iter().any(|file| file.has_unused_bytes)
        {
            return Ok(true);
        }
        for range in
            files.iter().map(|file| file.range).chain([SegmentRange::single(end.segment())])
        {
            if wal::has_garbage(&segments, range, end, garbage)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns the groups to rewrite, among the files that were there at `end` and are now sealed.
    fn plan(
        &self,
        garbage: &Garbage<'_>,
        end: Position,
        may_have_garbage: bool,
    ) -> Result<Vec<Group>> {
        let (segments, end) = (self.get_segments()?, Position::start_of(end.segment() + 1));
        let mut files = Vec::new();
        for file in self.summarize_files(end.segment())? {
            let needs_rewrite = !file.is_compressed
                || may_have_garbage && wal::has_garbage(&segments, file.range, end, garbage)?;
            files.push(Group::new(&file, needs_rewrite));
        }
        let stored_bytes = self.writer.reserve.get_claimable_bytes()?;
        Ok(plan_groups(files, MergeLimits { plain_bytes: self.segment_bytes.into(), stored_bytes }))
    }

    /// Seals the active segment, and returns the new epoch, which tells every index and reader
    /// from before that records may be gone.
    fn begin_epoch(&self) -> Result<u32> {
        // A rotation that fails stops all appends.
        self.writer.reserve.probe_segment_creation()?;
        let epoch = {
            let index = &mut self.store.lock_state()?.index;
            (index.end, index.epoch) = self.writer.rotate(PreviousTailStatus::Clean, true)?;
            index.epoch
        };
        self.checkpointer.checkpoint(&mut self.store.tables.lock(), Kind::Mark)?;
        Ok(epoch)
    }

    /// redb keeps old bytes in its free pages, so the index starts again in a new file.
    fn replace_index(&self, removed_tombstones: &HashMap<SessionName, Position>) -> Result<()> {
        let mut tables = self.store.tables.lock();
        self.store.copy_index(&mut tables, removed_tombstones)?;
        self.checkpointer.checkpoint(&mut tables, Kind::Mark)
    }

    /// Returns the bytes of records removed.
    fn rewrite(&self, group: &Group, epoch: u32, garbage: &Garbage<'_>) -> Result<u64> {
        self.writer.check_not_poisoned()?;
        let (segments, range) = (self.get_segments()?, group.get_range());
        let bytes_removed = wal::compress(&segments, &self.writer.reserve, range, epoch, garbage)?;
        self.sync_directory()?;
        if group.files != [range] {
            self.remove_merged(&group.files)?;
        }
        Ok(bytes_removed)
    }

    fn remove_merged(&self, files: &[SegmentRange]) -> Result<()> {
        for file in files {
            self.store.dir.remove(&file.format_name())?;
            // Oldest first, each durably: those that a reader or a crash finds are then still a
            // chain, with the tombstone of each deleted session in them.
            self.sync_directory()?;
        }
        self.get_segments().map(|segments| segments.clear_cache())
    }

    fn sync_directory(&self) -> Result<()> {
        Ok(self.store.dir.sync().map_err(|error| self.writer.poison(error))?)
    }
}
