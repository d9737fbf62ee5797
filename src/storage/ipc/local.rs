//! The back end of the process that opened the log as its leader. Its commits take no socket.

use std::sync::Arc;

use parking_lot::Mutex;

use super::host::Host;
use super::registry::{LOCAL, Registry};
use crate::error::{Error, Result, StorageError};
use crate::fs;
use crate::runtime::{CommitQueue, PendingCommit};
use crate::storage::backend::{Backend, Commit, Lease, LeaseCondition, SessionWrite};
use crate::storage::metadata::{SessionName, SessionVersion};
use crate::storage::reader::BackendReader;
use crate::storage::reports::{Progress, Vacuumed};

pub(super) struct LocalBackend {
    pub host: Host,
    pub fork_count: u64,
}

struct LeaseGuard {
    registry: Arc<Mutex<Registry>>,
    session: SessionName,
    fork_count: u64,
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        if self.fork_count == fs::get_fork_count() {
            self.registry.lock().release(LOCAL, &self.session);
        }
    }
}

impl LocalBackend {
    #[cold]
    fn name_holder(&self, error: Error) -> Error {
        match error {
            Error::SessionBusy(_) => self.host.leader.registry.lock().name_holder(error, LOCAL),
            error => error,
        }
    }
}

impl Backend for LocalBackend {
    fn get_reader(&self) -> Arc<dyn BackendReader> {
        self.host.leader.reader.clone()
    }

    fn subscribe(&self) -> Arc<dyn CommitQueue> {
        self.host.leader.backend.subscribe()
    }

    fn acquire_lease(&self, session: &str) -> Result<(Lease, SessionVersion)> {
        if self.fork_count != fs::get_fork_count() {
            return Err(StorageError::Inherited.into());
        }
        let (leader, fork_count) = (&self.host.leader, self.fork_count);
        let (token, version) = leader.registry.lock().acquire(&leader.backend, LOCAL, session)?;
        let guard =
            LeaseGuard { registry: leader.registry.clone(), session: session.into(), fork_count };
        Ok((Lease { token, _guard: Box::new(guard) }, version))
    }

    fn get_version(&self, session: &str, lease: LeaseCondition) -> Result<SessionVersion> {
        self.host
            .leader
            .backend
            .get_version(session, lease)
            .map_err(|error| self.name_holder(error))
    }

    fn append(
        &self,
        writes: &mut [SessionWrite<'_>],
        commit: &Commit<'_>,
    ) -> Result<PendingCommit> {
        self.host.leader.backend.append(writes, commit).map_err(|error| self.name_holder(error))
    }

    fn sync(&self) -> Result<PendingCommit> {
        self.host.leader.backend.sync()
    }

    fn vacuum(&self, progress: Progress<'_>) -> Result<Vacuumed> {
        self.host.leader.backend.vacuum(progress)
    }

    fn close(&self) -> Result<()> {
        self.host.close()
    }
}
