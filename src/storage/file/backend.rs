//! The file log as a [`Backend`].

use std::path::Path;
use std::sync::Arc;

use event_listener::EventListener;

use super::appender::{Appender, QueuedBatch};
use super::index::InvalidIndex;
use super::state::{LogState, Role, open_newest_segment};
use super::store::Store;
use super::vacuum;
use super::wal::{LogDir, Writer, WriterLock};
use crate::error::{Error, Result};
use crate::event::codec::Entry;
use crate::runtime::{CommitOutcome, CommitQueue, PendingCommit};
use crate::storage::backend::{
    Backend, Commit, CommitKind, Durability, Lease, LeaseCondition, SessionWrite,
};
use crate::storage::metadata::{SessionName, SessionVersion};
use crate::storage::options::StorageOptions;
use crate::storage::position::Position;
use crate::storage::reader::BackendReader;
use crate::storage::reports::{Progress, Vacuumed};

/// Buffered appends start to be written at this size, so that the disk works while the caller does.
const WRITE_AT_BYTES: usize = 64 << 10;
/// A buffered append waits for the disk once this much is in memory.
const WAIT_AT_BYTES: usize = 16 << 20;

pub(crate) struct FileBackend {
    appender: Appender,
    write_at_bytes: usize,
}

struct LeaseGuard {
    store: Arc<Store>,
    name: SessionName,
    token: u64,
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        // In a forked child this fails, and there is nothing to release.
        if let Ok(mut state) = self.store.lock_state() {
            state.sessions.remove_lease(&self.name, self.token);
        }
    }
}

/// Opens the directory of a log, or of a new one. It is looked at before anything is locked, so that
/// no lock file appears in an unrelated directory.
pub(crate) fn open_directory(path: &Path, options: &StorageOptions) -> Result<LogDir> {
    let (dir, role) = match options.create {
        true => (LogDir::open_or_create(&options.disk, path)?, Role::Writer),
        false => (LogDir::open(&options.disk, path)?, Role::Reader),
    };
    open_newest_segment(&dir, role)?;
    Ok(dir)
}

impl FileBackend {
    /// A log that ends before `durable_end` has lost acknowledged records, and gets a gap.
    pub(crate) fn open(
        dir: LogDir,
        lock: WriterLock,
        durable_end: Position,
        options: &StorageOptions,
    ) -> Result<Self> {
        let write_at_bytes = WRITE_AT_BYTES.min(options.segment_bytes / 8);
        Ok(FileBackend {
            appender: Appender::open(dir, Some(lock), durable_end, options)?,
            write_at_bytes,
        })
    }

    /// See [`Appender::close_with`].
    pub(crate) fn close_with(&self, before_unlock: impl FnOnce()) -> Result<()> {
        self.appender.close_with(before_unlock)
    }

    pub(crate) fn get_durable_end(&self) -> Position {
        self.appender.writer.get_durable_end()
    }

    /// Skips the durability wait for a buffered batch, unless too much is in memory.
    fn get_commit(&self, batch: &QueuedBatch, durability: Durability) -> PendingCommit {
        if durability == Durability::Immediate || batch.queued_bytes >= WAIT_AT_BYTES {
            return self.appender.get_commit(batch.end);
        }
        if batch.queued_bytes >= self.write_at_bytes {
            self.appender.writer.start_write();
        }
        PendingCommit::ACKNOWLEDGED
    }
}

impl Backend for FileBackend {
    fn get_reader(&self) -> Arc<dyn BackendReader> {
        self.appender.store.clone()
    }

    fn subscribe(&self) -> Arc<dyn CommitQueue> {
        self.appender.writer.clone()
    }

    fn acquire_lease(&self, session: &str) -> Result<(Lease, SessionVersion)> {
        let store = &self.appender.store;
        let (mut state, version) = store
            .lock_after(|it| it.sessions.get_version(&it.index, session, LeaseCondition::Free))?;
        let version = version.ok_or_else(|| Error::SessionBusy(session.into()))?;
        let token = state.sessions.insert_lease(session, version);
        let guard = LeaseGuard { store: store.clone(), name: session.into(), token };
        Ok((Lease { token, _guard: Box::new(guard) }, version))
    }

    fn get_version(&self, session: &str, lease: LeaseCondition) -> Result<SessionVersion> {
        let (_, version) = self
            .appender
            .store
            .lock_after(|it| it.sessions.get_version(&it.index, session, lease))?;
        version.ok_or_else(|| Error::SessionBusy(session.into()))
    }

    fn append(
        &self,
        writes: &mut [SessionWrite<'_>],
        commit: &Commit<'_>,
    ) -> Result<PendingCommit> {
        let entries = match commit.kind {
            CommitKind::Append | CommitKind::Import | CommitKind::Fork { .. } => Vec::new(),
            CommitKind::Delete => {
                writes.iter().map(|it| Entry::Deleted { session: it.name }).collect()
            }
            CommitKind::AcceptGap { note } => vec![Entry::GapAccepted { note: note.borrowed() }],
        };
        let (mut state, checked) =
            self.appender.store.lock_after(|it| check_conditions(it, writes, commit.kind))?;
        checked?;
        let batch = self.appender.append(&mut state.index, commit.events, &entries)?;
        update_versions(writes, commit, &batch);
        writes.iter().for_each(|write| state.sessions.set_version(write));
        drop(state);
        self.appender.checkpointer.start_if_due(batch.backlog);

        let pending = self.get_commit(&batch, commit.durability);
        if let CommitKind::Delete = commit.kind {
            // The tombstones may have used reserved space, which is returned once they are written.
            // Either failure is reported anyway: by `pending`, or by the next append.
            let tombstone_bytes = self.appender.store.lock_state()?.index.tombstone_bytes;
            _ = pending.wait().map(|()| self.appender.writer.reserve.refill(tombstone_bytes, None));
        }
        Ok(pending)
    }

    fn sync(&self) -> Result<PendingCommit> {
        self.appender.writer.check_not_poisoned()?;
        Ok(self.appender.get_commit(self.appender.writer.get_end()))
    }

    fn vacuum(&self, progress: Progress<'_>) -> Result<Vacuumed> {
        vacuum::vacuum(&self.appender, progress)
    }

    fn close(&self) -> Result<()> {
        self.close_with(|| {})
    }
}

/// The inner error refuses the commit.
#[inline(always)]
fn check_conditions(
    state: &mut LogState,
    writes: &[SessionWrite<'_>],
    kind: CommitKind<'_>,
) -> Result<Result<()>, InvalidIndex> {
    let LogState { sessions, index, .. } = state;
    for write in writes {
        match sessions.get_version(index, write.name, write.lease)? {
            Some(version) if version == write.version => {}
            Some(_) => return Ok(Err(Error::Conflict(write.name.into()))),
            None => return Ok(Err(Error::SessionBusy(write.name.into()))),
        }
    }
    let CommitKind::Fork { parent, generation: expected } = kind else { return Ok(Ok(())) };
    Ok(match sessions.get_version(index, parent, LeaseCondition::Any)? {
        Some(SessionVersion::Live { generation, .. }) if generation == expected => Ok(()),
        _ => Err(Error::NoSuchSession(parent.into())),
    })
}

/// Sets each write's version to the one after `commit`, which was queued as `batch`.
#[inline(always)]
fn update_versions(writes: &mut [SessionWrite<'_>], commit: &Commit<'_>, batch: &QueuedBatch) {
    for ((event, snapshot), offset) in commit.events.iter().zip(&batch.offsets) {
        if snapshot.is_first_record(event)
            && let Ok(index) = writes.binary_search_by_key(&&*event.session, |write| write.name)
        {
            writes[index].version =
                SessionVersion::Live { generation: batch.start.plus(*offset), last_seq: 0 };
        }
    }
    for write in writes {
        match &mut write.version {
            // The next lookup finds out whether the name is free.
            version if matches!(commit.kind, CommitKind::Delete) => {
                *version = SessionVersion::Reserved
            }
            SessionVersion::Live { last_seq, .. } => *last_seq = write.last_seq,
            _ => {}
        }
    }
}

/// A commit's id is the position at which it ends.
impl CommitQueue for Writer {
    fn poll_outcome(&self, commit_id: u64) -> Option<CommitOutcome> {
        match self.is_durable(commit_id.into()) {
            Ok(is_durable) => is_durable.then_some(CommitOutcome::Stored),
            Err(error) if self.may_be_written(commit_id.into()) => {
                Some(CommitOutcome::Unknown(error.into()))
            }
            Err(error) => Some(CommitOutcome::Refused(error.into())),
        }
    }

    fn wait_for_outcome(&self, commit_id: u64) -> CommitOutcome {
        match self.wait_as_appender(commit_id.into()) {
            Ok(()) => CommitOutcome::Stored,
            Err(error) => {
                self.poll_outcome(commit_id).unwrap_or(CommitOutcome::Unknown(error.into()))
            }
        }
    }

    fn flush_in_background(self: Arc<Self>) {
        self.start_flush();
    }

    fn listen(&self) -> EventListener {
        self.listen_for_round()
    }

    fn is_closed(&self) -> bool {
        self.has_closed()
    }

    fn check_health(&self) -> Result<()> {
        Ok(self.check_not_poisoned()?)
    }
}
