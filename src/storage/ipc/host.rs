//! A leader in this process, and the thread that serves its clients.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;

use super::leader::Leader;
use super::server::{Mailbox, Server};
use crate::error::{AtPath, Result, StorageError};
use crate::fs;
use crate::storage::file::wal::{LogDir, SOCKET, WriterLock};
use crate::storage::options::StorageOptions;

type ServerThread = (Arc<Mailbox>, JoinHandle<Option<Server>>);

pub(super) struct Host {
    pub leader: Arc<Leader>,
    /// `None` where there are no sockets, and after a close.
    server: Mutex<Option<ServerThread>>,
    fork_count: u64,
}

impl Host {
    /// Fails with `Locked` if the log has a writer.
    pub(super) fn start(dir: &LogDir, options: &StorageOptions) -> Result<Self> {
        let lock = WriterLock::acquire(dir)?;
        // Before the recovery, so that a client can tell a slow leader from one that serves nobody.
        let listener = dir.disk.allows_threads().then(|| dir.listen().ok()).flatten();
        let leader = Arc::new(Leader::open(dir, lock, options)?);
        let start_server = |listener| {
            let server = Server::new(leader.clone(), listener)?;
            let (mailbox, builder) =
                (server.mailbox.clone(), thread::Builder::new().name("keelog-server".into()));
            builder.spawn(move || server.run()).map(|thread| (mailbox, thread))
        };
        let server = listener.map(start_server).transpose().at("serve", &dir.path)?;
        Ok(Host { leader, server: Mutex::new(server), fork_count: fs::get_fork_count() })
    }

    pub(super) fn is_serving(&self) -> bool {
        self.server.lock().is_some()
    }

    pub(super) fn close(&self) -> Result<()> {
        if self.fork_count != fs::get_fork_count() {
            return Err(StorageError::Inherited.into());
        }
        // While clients are still served, since a step of a vacuum is long.
        self.leader.backend.stop_maintenance();
        let mut server = self.server.lock();
        let stopped = server.take().and_then(|(mailbox, thread)| {
            mailbox.stop();
            thread.join().ok().flatten()
        });
        self.leader.registry.lock().close();
        // Until then a new client connects, and so waits for the lock. Later the socket is another's.
        self.leader
            .backend
            .close_with(|| stopped.iter().for_each(|_| _ = self.leader.dir.remove(SOCKET)))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if self.fork_count == fs::get_fork_count() {
            _ = self.close();
        } else {
            // The server's thread is not in this process.
            std::mem::forget((self.leader.clone(), self.server.get_mut().take()));
        }
    }
}
