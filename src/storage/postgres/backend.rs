//! PostgreSQL as a [`Backend`].

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::database::Database;
use super::group::OperationKind;
use super::lease::{Grant, LeaseState};
use super::reader::PostgresReader;
use super::rows::{CommitRows, UNKNOWN_GENERATION};
use super::worker::Worker;
use crate::error::{Error, Result};
use crate::event::EventError;
use crate::runtime::{CommitQueue, PendingCommit};
use crate::storage::backend::{
    Backend, Commit, CommitKind, Durability, Lease, LeaseCondition, LeaseStatus, SessionWrite,
};
use crate::storage::holders::HolderSource;
use crate::storage::metadata::{SessionName, SessionVersion};
use crate::storage::options::StorageOptions;
use crate::storage::reader::BackendReader;
use crate::storage::reports::{Progress, Vacuumed};

/// A buffered append waits for the server once this much is unanswered.
const WAIT_AT_BYTES: usize = 16 << 20;
/// The server ends a connection that sends it a message of 1 GiB.
const MAX_COMMIT_BYTES: usize = 768 << 20;

/// The leases that have a handle in this process.
type Leases = Arc<Mutex<HashMap<SessionName, (Arc<LeaseState>, Grant)>>>;

pub(super) struct PostgresBackend {
    worker: Arc<Worker>,
    pub reader: Arc<PostgresReader>,
    leases: Leases,
    next_token: AtomicU64,
}

struct LeaseGuard {
    worker: Arc<Worker>,
    leases: Leases,
    lease: Arc<LeaseState>,
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        if self.worker.database.check_process().is_ok() {
            // Queued under the lock, so that it comes before the next request for this lease.
            let (mut leases, name) = (self.leases.lock(), &self.lease.name);
            if leases.get(name).is_some_and(|(lease, _)| lease.token == self.lease.token) {
                leases.remove(name);
            }
            _ = self.worker.queue.push(OperationKind::Release(self.lease.clone()));
        }
    }
}

pub(crate) fn open(
    location: &Path,
    options: &StorageOptions,
) -> Result<(Arc<dyn Backend>, HolderSource)> {
    let database = Database::new(location, options.leader_timeout)?;
    database.open_schema(options.create)?;
    let backend = PostgresBackend::start(database, options)?;
    let reader = backend.reader.clone();
    Ok((Arc::new(backend), Arc::new(move || reader.list_holders())))
}

impl PostgresBackend {
    pub(super) fn start(database: Database, options: &StorageOptions) -> Result<Self> {
        database.check_write_privileges()?;
        let worker = Arc::new(Worker::start(database, &*options.disk)?);
        let (database, queue) = (worker.database.clone(), Some(worker.queue.clone()));
        let reader = Arc::new(PostgresReader { database, queue, options: options.clone() });
        Ok(PostgresBackend { worker, reader, leases: Leases::default(), next_token: 1.into() })
    }

    /// Returns the lease of `session`, unless it is known to be lost.
    fn find_lease(&self, session: &str) -> Option<(Arc<LeaseState>, Grant)> {
        self.leases.lock().get(session).filter(|(lease, _)| !lease.is_lost()).cloned()
    }

    fn find_lease_by_token(&self, session: &str, token: u64) -> Option<(Arc<LeaseState>, Grant)> {
        self.find_lease(session).filter(|(lease, _)| lease.token == token)
    }

    /// Adds the lease of `write` to `rows`, and sets the version that the commit leaves.
    fn prepare_write(
        &self,
        write: &mut SessionWrite<'_>,
        kind: CommitKind<'_>,
        rows: &mut CommitRows,
    ) {
        let mut generation = UNKNOWN_GENERATION.into();
        if let LeaseCondition::Held(token) = write.lease {
            let (lease, grant) = self.find_lease_by_token(write.name, token).unwrap_or_else(|| {
                // The caller's cache has this commit, which is sure to be refused.
                self.worker.queue.get_epoch(write.name).fetch_add(1, SeqCst);
                (LeaseState::new_lost(write.name, token).into(), Grant::default())
            });
            generation = grant.generation.into();
            rows.leases.push(lease);
        }
        let last_seq = write.last_seq;
        write.version = match (kind, write.version) {
            (CommitKind::Delete, _) => SessionVersion::Reserved,
            (_, SessionVersion::Live { generation, .. }) => {
                SessionVersion::Live { generation, last_seq }
            }
            (_, version) if last_seq == 0 => version,
            _ => SessionVersion::Live { generation, last_seq },
        };
    }
}

impl Backend for PostgresBackend {
    fn get_reader(&self) -> Arc<dyn BackendReader> {
        self.reader.clone()
    }

    fn subscribe(&self) -> Arc<dyn CommitQueue> {
        self.worker.clone()
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn get_epoch(&self, session: &str) -> u64 {
        self.worker.queue.get_epoch(session).load(SeqCst)
    }

    fn acquire_lease(&self, session: &str) -> Result<(Lease, SessionVersion)> {
        self.worker.database.check_process()?;
        if session.contains('\0') {
            return Err(Error::NoSuchSession(session.into()));
        }
        // The engine's lock of the session keeps other threads from passing this check meanwhile.
        if self.find_lease(session).is_some() {
            return Err(Error::SessionBusy(session.into()));
        }
        let (token, queue) = (self.next_token.fetch_add(1, SeqCst), &self.worker.queue);
        let lease = Arc::new(LeaseState::new(session, token));
        let grant =
            queue.push(OperationKind::Acquire(lease.clone()))?.wait().inspect_err(|error| {
                // The server may yet grant it.
                if !error.is_session_busy() {
                    queue.abandon(&lease);
                }
            })?;
        self.leases.lock().insert(session.into(), (lease.clone(), grant));
        let guard = LeaseGuard { worker: self.worker.clone(), leases: self.leases.clone(), lease };
        Ok((Lease { token, _guard: Box::new(guard) }, grant.get_version()))
    }

    fn get_lease_status(&self, session: &str, token: u64) -> LeaseStatus {
        let takeover_seq = self.find_lease_by_token(session, token).map(|(_, it)| it.takeover_seq);
        LeaseStatus { is_lost: takeover_seq.is_none(), takeover_seq: takeover_seq.unwrap_or(0) }
    }

    fn abandon_lease(&self, session: &str, token: u64) {
        if let Some((lease, _)) = self.find_lease_by_token(session, token) {
            self.worker.queue.abandon(&lease);
        }
    }

    fn get_version(&self, session: &str, lease: LeaseCondition) -> Result<SessionVersion> {
        let row = self.reader.find_row(session)?;
        match row.as_ref().and_then(|row| row.holder_pid).filter(|_| lease == LeaseCondition::Free)
        {
            Some(_) if self.find_lease(session).is_some() => {
                Err(Error::SessionBusy(session.into()))
            }
            Some(pid) => Err(Error::SessionHeld { session: session.into(), pid }),
            None => {
                Ok(SessionVersion::from_metadata(row.and_then(|it| it.into_metadata()).as_ref()))
            }
        }
    }

    /// It waits for no answer, so a refusal is the commit's outcome.
    fn append(
        &self,
        writes: &mut [SessionWrite<'_>],
        commit: &Commit<'_>,
    ) -> Result<PendingCommit> {
        self.worker.database.check_process()?;
        let (mut rows, queue) = (CommitRows::new(writes, commit), &self.worker.queue);
        if rows.bytes > MAX_COMMIT_BYTES {
            return Err(EventError::BatchTooLarge.into());
        }
        writes.iter_mut().for_each(|write| self.prepare_write(write, commit.kind, &mut rows));
        let is_buffered = commit.durability == Durability::Buffered
            && queue.get_unfinished_bytes() < WAIT_AT_BYTES
            && !rows.leases.iter().any(|lease| lease.is_lost());
        let reply = queue.push(OperationKind::Commit(CommitRows { is_buffered, ..rows }))?;
        Ok(if is_buffered { PendingCommit::ACKNOWLEDGED } else { PendingCommit::new(reply, 0) })
    }

    fn sync(&self) -> Result<PendingCommit> {
        self.worker.database.check_process()?;
        Ok(PendingCommit::new(self.worker.queue.push(OperationKind::Sync)?, 0))
    }

    fn vacuum(&self, progress: Progress<'_>) -> Result<Vacuumed> {
        super::vacuum::vacuum(&self.worker, &*self.reader, progress)
    }

    fn close(&self) -> Result<()> {
        self.worker.close()
    }
}

impl Drop for PostgresBackend {
    fn drop(&mut self) {
        if self.worker.database.check_process().is_err() {
            // In a forked child, dropping the tasks' handles would wake the parent's runtime.
            std::mem::forget(self.worker.clone());
        }
        _ = self.close();
    }
}
