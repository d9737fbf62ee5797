//! Moves the index's recent changes to disk, off the commit path.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;

use super::index::{Checkpoint, InvalidIndex, Tables};
use super::store::Store;
use super::wal::{INDEX, Kind, Writer};
use crate::error::{AtPath, Error, Result, StorageError};
use crate::storage::position::Position;

/// Scanning this much at the next open costs less than a checkpoint at close.
const MIN_BYTES_TO_CHECKPOINT_AT_CLOSE: usize = 64 << 10;

pub(super) struct Checkpointer {
    store: Arc<Store>,
    writer: Arc<Writer>,
    interval_bytes: usize,
    is_running: AtomicBool,
}

impl Checkpointer {
    pub(super) fn new(
        store: &Arc<Store>,
        writer: &Arc<Writer>,
        interval_bytes: usize,
    ) -> Arc<Self> {
        let (store, writer) = (store.clone(), writer.clone());
        Arc::new(Checkpointer { store, writer, interval_bytes, is_running: false.into() })
    }

    /// Starts a checkpoint if one is due and none is running.
    #[inline]
    pub(super) fn start_if_due(self: &Arc<Self>, backlog: usize) {
        if backlog >= self.interval_bytes.max(1)
            && !self.is_running.load(Relaxed)
            && !self.is_running.swap(true, Acquire)
        {
            self.start();
        }
    }

    #[cold]
    fn start(self: &Arc<Self>) {
        let this = self.clone();
        let spawn = || thread::Builder::new().name("keelog-index".into()).spawn(move || this.run());
        if !(self.store.dir.disk.allows_threads() && spawn().is_ok()) {
            self.run();
        }
    }

    fn run(&self) {
        let mut tables = self.store.tables.lock();
        if !self.writer.has_closed() {
            // A failure has poisoned the log, which is how callers learn of it.
            let _ = self.checkpoint(&mut tables, Kind::Mark);
        }
        self.is_running.store(false, Release);
    }

    /// Stores the index as it is now. A failure poisons the log, as that of any write does.
    pub(super) fn checkpoint(&self, tables: &mut Option<Tables>, kind: Kind) -> Result<()> {
        let stored = match self.try_checkpoint(tables, kind) {
            Ok(Err(InvalidIndex)) => {
                self.store.rebuild_index(tables).and_then(|()| self.try_checkpoint(tables, kind))
            }
            other => other,
        };
        let index = self.store.dir.path.join(INDEX);
        match stored.and_then(|it| {
            Ok(it.map_err(|InvalidIndex| ErrorKind::InvalidData.into()).at("write", &index)?)
        }) {
            Err(Error::Storage(error))
                if !matches!(error, StorageError::Closed | StorageError::NoSpace { .. }) =>
            {
                Err(self.writer.poison(error).into())
            }
            other => other,
        }
    }

    fn try_checkpoint(
        &self,
        tables: &mut Option<Tables>,
        kind: Kind,
    ) -> Result<Result<(), InvalidIndex>> {
        let (deltas, end, epoch, gap, tombstone_bytes) = {
            let index = &mut self.store.lock_state()?.index;
            index.unstored_bytes = 0;
            (index.freeze(), index.end, index.epoch, index.gap, index.tombstone_bytes)
        };
        let applied = tables
            .take()
            .map_or_else(Tables::new, Ok)
            .and_then(|it| it.apply(&deltas).map(|()| it));
        let Ok(applied) = applied else { return Ok(Err(InvalidIndex)) };
        let tables = tables.insert(applied);
        if let Err(InvalidIndex) = self.store.lock_state()?.index.replace_frozen(tables) {
            return Ok(Err(InvalidIndex));
        }
        let mark = self.writer.mark(end, kind)?;
        tables.publish(
            &self.store.dir,
            &self.writer.reserve,
            &Checkpoint { mark, epoch, gap, tombstone_bytes },
        )?;
        Ok(Ok(()))
    }

    /// Ends all writing, and leaves the mark of a clean close unless the log ends in one.
    pub(super) fn close(&self, closed_at: Option<Position>) -> Result<()> {
        let mut tables = self.store.tables.lock();
        self.writer.close()?;
        let (unstored_bytes, tombstone_bytes) = {
            let index = &self.store.lock_state()?.index;
            (index.unstored_bytes, index.tombstone_bytes)
        };
        if !self.writer.reserve.has_room_for_mark(tombstone_bytes)? {
            return Ok(());
        }
        if unstored_bytes >= MIN_BYTES_TO_CHECKPOINT_AT_CLOSE.min(self.interval_bytes.max(1))
            || tables.is_none()
        {
            self.checkpoint(&mut tables, Kind::Close)?;
        } else if closed_at != Some(self.writer.get_end()) {
            self.writer.mark(self.writer.get_end(), Kind::Close)?;
        }
        Ok(())
    }
}
