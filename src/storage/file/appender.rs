//! The writing side of a file log: it queues records, and keeps the index in step with them.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard, ReentrantMutex};
use smallvec::SmallVec;

use super::checkpoint::Checkpointer;
use super::index::{GapState, Index, View, get_added_tombstone_bytes};
use super::state::{LogState, Role};
use super::store::Store;
use super::wal::{LogDir, Purpose, Segments, WriteOptions, Writer, WriterLock};
use crate::error::{Result, StorageError};
use crate::event::Event;
use crate::event::codec::{Encoder, Entry, SessionSnapshot};
use crate::runtime::PendingCommit;
use crate::storage::options::StorageOptions;
use crate::storage::position::Position;
use crate::storage::reports::Tail;

pub(super) struct Appender {
    pub store: Arc<Store>,
    pub writer: Arc<Writer>,
    pub checkpointer: Arc<Checkpointer>,
    pub segment_bytes: u32,
    /// Held throughout a vacuum, whose plan another would make wrong. A progress callback may
    /// start a second one.
    pub vacuum_lock: ReentrantMutex<()>,
    is_open: Mutex<bool>,
    /// The end of the log, if it was found with a clean close's mark there.
    closed_at: Option<Position>,
}

/// A batch that is queued.
pub(super) struct QueuedBatch {
    /// The position of its first record, and each record's offset from there.
    pub start: Position,
    pub offsets: SmallVec<usize, 4>,
    /// It is durable once all before this position is.
    pub end: Position,
    /// How much now waits in memory, earlier batches included.
    pub queued_bytes: usize,
    /// For [`Checkpointer::start_if_due`], once the index is unlocked.
    pub backlog: usize,
}

impl Appender {
    /// Recovers the log in `dir`, or begins one. With no `lock`, the caller holds it.
    pub(super) fn open(
        dir: LogDir,
        lock: Option<WriterLock>,
        durable_end: Position,
        options: &StorageOptions,
    ) -> Result<Self> {
        let (mut state, tables) = LogState::load(&dir, Role::Writer, true)?;
        if let Some(scan) = state.scan.as_mut().filter(|scan| scan.end < durable_end) {
            (scan.verdict, state.index.gap) = (Tail::DamagedTail, GapState::Unmarked);
        }
        dir.remove_temporaries()?;
        let write_options = WriteOptions::new(options.direct_io, options.segment_bytes);
        let writer = Writer::open(&dir, lock, state.scan.as_ref(), write_options)?;
        state.segments = Segments::new(dir.clone(), writer.log_id);
        state.index.end = writer.get_end();
        let closed_at = state.scan.filter(|scan| scan.is_closed).map(|scan| scan.end);
        let store = Arc::new(Store::new(dir, Some(writer.clone()), state, tables));
        let checkpointer = Checkpointer::new(&store, &writer, options.checkpoint_bytes);
        let appender = Appender {
            store,
            writer,
            checkpointer,
            segment_bytes: write_options.segment_bytes,
            vacuum_lock: ReentrantMutex::default(),
            is_open: Mutex::new(true),
            closed_at,
        };
        appender.mark_gap()?;
        let backlog = appender.store.lock_state()?.index.get_backlog();
        appender.checkpointer.start_if_due(backlog);
        Ok(appender)
    }

    /// Gives each unfinished run its `log_gap`, in one batch.
    fn mark_gap(&self) -> Result<()> {
        if self.store.lock_state()?.index.gap != GapState::Unmarked {
            return Ok(());
        }
        let mut entries = Vec::new();
        for name in self.store.query_index(None, View::list_interrupted)? {
            entries.extend(self.store.get_pending_gap(&name)?);
        }
        entries.push(Entry::GapMarked);
        self.get_commit(self.append_entries(&entries)?.end).wait()
    }

    pub(super) fn append_entries(&self, entries: &[Entry<'_>]) -> Result<QueuedBatch> {
        let batch = self.append(&mut self.store.lock_state()?.index, &[], entries)?;
        self.checkpointer.start_if_due(batch.backlog);
        Ok(batch)
    }

    /// Queues `events` and then `entries` as one batch. A batch with `entries` is maintenance, and
    /// may use the reserved disk space.
    #[inline(always)]
    pub(super) fn append(
        &self,
        index: &mut Index,
        events: &[(&Event<'_>, &SessionSnapshot)],
        entries: &[Entry<'_>],
    ) -> Result<QueuedBatch> {
        let added =
            events.iter().map(|(event, snapshot)| get_added_tombstone_bytes(event, snapshot));
        let tombstone_bytes = index.tombstone_bytes + added.sum::<u64>();
        let purpose = if entries.is_empty() {
            Purpose::Append { tombstone_bytes }
        } else {
            Purpose::Maintenance
        };
        let entry_events = entries.iter().filter_map(|entry| match entry {
            Entry::Event(event, _) => Some(event),
            _ => None,
        });
        let all_events = events.iter().map(|(event, _)| *event).chain(entry_events);
        if let Some(version @ 2..) = all_events.map(Event::get_format_version).max() {
            self.writer.require_version(version)?;
        }
        let mut offsets = SmallVec::<usize, 4>::new();
        let (range, queued_bytes) = self.writer.append(purpose, |mut batch| {
            for (event, snapshot) in events {
                offsets.push(batch.push(|out| Encoder(out).event(event, snapshot)));
            }
            for entry in entries {
                offsets.push(batch.push(|out| Encoder(out).entry(entry)));
            }
        })?;
        for ((event, snapshot), offset) in events.iter().zip(&offsets) {
            index.apply_event(range.start.plus(*offset), event, snapshot);
        }
        for (entry, offset) in entries.iter().zip(&offsets[events.len()..]) {
            index.apply(range.start.plus(*offset), entry);
        }
        // An empty batch still waits for the earlier ones: it may consist of their duplicates.
        if !range.is_empty() {
            index.end = range.end;
            index.unstored_bytes += (range.end.offset() - range.start.offset()) as usize;
        }
        let (end, backlog) = (index.end, index.get_backlog());
        Ok(QueuedBatch { start: range.start, offsets, end, queued_bytes, backlog })
    }

    /// Returns a commit that is stored once all before `end` is durable.
    pub(super) fn get_commit(&self, end: Position) -> PendingCommit {
        PendingCommit::new(self.writer.clone(), end.into())
    }

    /// Runs `step` while the log cannot close.
    pub(super) fn run_while_open<T>(&self, step: impl FnOnce() -> Result<T>) -> Result<T> {
        let is_open = self.is_open.lock();
        let result = if *is_open { step() } else { Err(StorageError::Closed.into()) };
        // A close that is waiting must not lose the lock to the caller's next step.
        MutexGuard::unlock_fair(is_open);
        result
    }

    /// Calls `before_unlock` once all is written, unless the log is closed already.
    pub(super) fn close_with(&self, before_unlock: impl FnOnce()) -> Result<()> {
        self.writer.check_process()?;
        let mut is_open = self.is_open.lock();
        if !std::mem::take(&mut *is_open) {
            return Ok(());
        }
        let closed = self.checkpointer.close(self.closed_at);
        before_unlock();
        self.writer.release_lock();
        closed
    }
}

impl Drop for Appender {
    fn drop(&mut self) {
        if self.writer.check_process().is_err() {
            // In a forked child, dropping the index could wait for a thread that is not there.
            std::mem::forget(self.store.clone());
        }
        // All that was acknowledged is durable already; an explicit close reports on the rest.
        _ = self.close_with(|| {});
    }
}
