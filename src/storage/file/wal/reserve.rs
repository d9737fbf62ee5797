//! Keeps disk space in reserve, so that `delete` and `vacuum` work on a full disk.
//!
//! The file `reserve` occupies enough to rewrite the largest segment and to write a tombstone for
//! every session. An append is refused, before it is queued, unless the reserve is whole and the
//! append fits in the remaining free space. Maintenance shrinks the reserve by what it lacks.

use parking_lot::Mutex;

use super::dir::{LogDir, RESERVE};
use crate::error::{StorageError, StorageResult as Result};
use crate::fs::{BLOCK, if_found};

/// What a write may take beyond its records: a segment's header, padding, file system metadata.
const WRITE_OVERHEAD_BYTES: u64 = 4 * BLOCK as u64;
/// With less free space than this, the writer zeroes nothing ahead and the index is not stored.
const LOW_SPACE_BYTES: u64 = 2 << 20;

/// If a crash leaves it, the next open removes it like any temporary segment.
const PROBE: &str = "probe.seg.tmp";

/// What a write is for, which decides whether it may use the reserve.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// New events. `tombstone_bytes` is what deleting every session would then write.
    Append { tombstone_bytes: u64 },
    /// Tombstones, marks, new segments of a recovery or a vacuum, and the records of a gap.
    Maintenance,
}

pub(crate) struct Reserve {
    dir: LogDir,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` until it is needed.
    largest_segment_bytes: Option<u64>,
    /// Free space that files being written are about to take.
    claimed_bytes: u64,
}

/// Keeps appends out of the space that a file being written needs, until it is dropped.
pub(crate) struct Claim<'a> {
    reserve: &'a Reserve,
    bytes: u64,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.reserve.state.lock().claimed_bytes -= self.bytes;
    }
}

/// How many bytes may be appended between two checks, in a log of which a segment has `bytes`.
fn get_check_interval(bytes: u64) -> u64 {
    (bytes / 4).next_power_of_two().clamp(16 << 10, 128 << 10)
}

impl Reserve {
    pub(super) fn new(dir: &LogDir) -> Self {
        Reserve { dir: dir.clone(), state: Mutex::default() }
    }

    /// Makes room to write `write_bytes`, after which the active segment holds `segment_bytes`.
    /// Returns how many more bytes may follow without a check; 0 if free space is low.
    pub(super) fn make_room(
        &self,
        purpose: Purpose,
        write_bytes: u64,
        segment_bytes: u64,
    ) -> Result<u64> {
        let (mut state, write_bytes) = (self.state.lock(), write_bytes + WRITE_OVERHEAD_BYTES);
        let remaining_bytes = match purpose {
            Purpose::Maintenance => self.release_shortfall(&state, write_bytes)?,
            Purpose::Append { tombstone_bytes } => {
                let target = self.compute_target(&mut state, segment_bytes, tombstone_bytes)?;
                let growth = target.saturating_sub(self.get_allocated_bytes(RESERVE)?);
                let remaining_bytes = self.subtract_from_free(&state, growth + write_bytes)?;
                if growth > 0 {
                    self.resize(target)?;
                }
                remaining_bytes
            }
        };
        let largest = state.largest_segment_bytes.unwrap_or(segment_bytes);
        Ok(if remaining_bytes < LOW_SPACE_BYTES { 0 } else { get_check_interval(largest) })
    }

    /// Claims `bytes` for maintenance, from the reserve if they are not free.
    pub(crate) fn claim(&self, bytes: u64) -> Result<Claim<'_>> {
        let (mut state, bytes) = (self.state.lock(), bytes + WRITE_OVERHEAD_BYTES);
        self.release_shortfall(&state, bytes)?;
        state.claimed_bytes += bytes;
        Ok(Claim { reserve: self, bytes })
    }

    /// Returns the most that maintenance could claim now.
    pub(crate) fn get_claimable_bytes(&self) -> Result<u64> {
        let free_bytes = self.get_free_bytes(&self.state.lock())?;
        Ok(free_bytes
            .saturating_add(self.get_allocated_bytes(RESERVE)?)
            .saturating_sub(2 * WRITE_OVERHEAD_BYTES))
    }

    /// Claims `bytes` for a file that the log can do without. `None` if free space is low.
    pub(crate) fn claim_if_free(&self, bytes: u64) -> Result<Option<Claim<'_>>> {
        let mut state = self.state.lock();
        if self.get_free_bytes(&state)? < bytes + LOW_SPACE_BYTES {
            return Ok(None);
        }
        state.claimed_bytes += bytes;
        Ok(Some(Claim { reserve: self, bytes }))
    }

    /// Whether the mark of a close leaves enough to delete every session and to vacuum. Each takes a
    /// sector or more, so a command for each deletion would otherwise use up the reserve.
    pub(crate) fn has_room_for_mark(&self, tombstone_bytes: u64) -> Result<bool> {
        let mut state = self.state.lock();
        let free_bytes = self.get_free_bytes(&state)?;
        if free_bytes >= LOW_SPACE_BYTES {
            return Ok(true);
        }
        let target = self.compute_target(&mut state, 0, tombstone_bytes)?;
        Ok(free_bytes + self.get_allocated_bytes(RESERVE)? + 2 * BLOCK as u64 > target)
    }

    /// Fails if not even an empty segment can be created, as when no inode is free.
    pub(crate) fn probe_segment_creation(&self) -> Result<()> {
        let _claim = self.claim(0)?;
        self.dir.check_not_removed()?;
        let allocated = self.dir.handle.allocate(PROBE, 2 * BLOCK as u64);
        if self.dir.handle.get_metadata(PROBE).is_ok() {
            self.dir.remove(PROBE)?;
        }
        allocated.map_err(self.dir.wrap_error("allocate", PROBE))
    }

    /// Moves the reserve towards its target after maintenance, as far as free space allows, and
    /// without letting the log's files occupy more than `max_log_bytes`.
    pub(crate) fn refill(&self, tombstone_bytes: u64, max_log_bytes: Option<u64>) -> Result<()> {
        let mut state = self.state.lock();
        let current = self.get_allocated_bytes(RESERVE)?;
        let mut limit = current.saturating_add(self.get_free_bytes(&state)?);
        if let Some(max_log_bytes) = max_log_bytes {
            // A vacuum has rewritten segments.
            state.largest_segment_bytes = None;
            limit = limit.min((max_log_bytes + current).saturating_sub(self.get_log_bytes()?));
        }
        let len = self.compute_target(&mut state, 0, tombstone_bytes)?.min(limit);
        let len = len - len % BLOCK as u64;
        if len == current { Ok(()) } else { self.resize(len) }
    }

    /// Returns the disk space that all of the log's files occupy.
    pub(crate) fn get_log_bytes(&self) -> Result<u64> {
        self.dir.list_names()?.iter().map(|name| self.get_allocated_bytes(name)).sum()
    }

    fn compute_target(
        &self,
        state: &mut State,
        segment_bytes: u64,
        tombstone_bytes: u64,
    ) -> Result<u64> {
        let largest = match state.largest_segment_bytes {
            Some(bytes) => bytes,
            None => self.find_largest_segment()?,
        };
        let largest = *state.largest_segment_bytes.insert(largest.max(segment_bytes));
        // Twice the interval covers the records appended until the next check, their tombstones,
        // and the marks and headers that maintenance adds.
        let interval = get_check_interval(largest);
        Ok((largest + tombstone_bytes + 2 * interval).next_multiple_of(interval))
    }

    fn find_largest_segment(&self) -> Result<u64> {
        self.dir.list_files()?.into_iter().try_fold(0, |largest, file| {
            Ok(self.get_allocated_bytes(&file.format_name())?.max(largest))
        })
    }

    /// Shrinks the reserve until `bytes` are free, and returns the free space beyond them.
    fn release_shortfall(&self, state: &State, bytes: u64) -> Result<u64> {
        let free_bytes = self.get_free_bytes(state)?;
        if free_bytes >= bytes {
            return Ok(free_bytes - bytes);
        }
        let reserved_bytes = self.get_allocated_bytes(RESERVE)?;
        let shortfall = (bytes - free_bytes).next_multiple_of(BLOCK as u64);
        // The overhead is an upper bound, and the write may fit without it.
        if shortfall > reserved_bytes + WRITE_OVERHEAD_BYTES {
            return Err(self.build_no_space_error(shortfall - reserved_bytes));
        }
        self.resize(reserved_bytes.saturating_sub(shortfall)).map(|()| 0)
    }

    fn subtract_from_free(&self, state: &State, bytes: u64) -> Result<u64> {
        let free_bytes = self.get_free_bytes(state)?;
        free_bytes.checked_sub(bytes).ok_or_else(|| self.build_no_space_error(bytes - free_bytes))
    }

    fn build_no_space_error(&self, missing_bytes: u64) -> StorageError {
        StorageError::NoSpace { path: self.dir.path.to_path_buf(), missing_bytes }
    }

    fn get_free_bytes(&self, state: &State) -> Result<u64> {
        let available = self.dir.handle.get_available_bytes();
        let available =
            available.map_err(self.dir.wrap_error("measure free space for", RESERVE))?;
        Ok(available.saturating_sub(state.claimed_bytes))
    }

    fn get_allocated_bytes(&self, name: &str) -> Result<u64> {
        let metadata = if_found(self.dir.handle.get_metadata(name));
        Ok(metadata
            .map_err(self.dir.wrap_error("examine", name))?
            .map_or(0, |it| it.allocated_bytes))
    }

    fn resize(&self, len: u64) -> Result<()> {
        // In a directory whose log was removed, a new file would keep a new log from being made.
        self.dir.check_not_removed()?;
        let allocated = self.dir.handle.allocate(RESERVE, len);
        self.dir.inherit_owner(RESERVE)?;
        allocated.map_err(self.dir.wrap_error("allocate", RESERVE))
    }
}
