//! The choices that can be made when a log is opened.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crate::error::Result;
use crate::fs::Disk;
use crate::storage::{self, Repaired, StorageOptions};

/// How to open a log. The defaults are right for production; no option weakens a promise.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let path = dir.path().join("agent.keelog");
/// let (log, recovery) = keelog::Options::new().max_retries(1).open(path)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Options {
    pub(super) storage: StorageOptions,
    pub(super) max_retries: u32,
    pub(super) cache_bytes: usize,
}

impl Default for Options {
    fn default() -> Self {
        Options { storage: StorageOptions::default(), max_retries: 3, cache_bytes: 64 << 20 }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Options::default()
    }

    /// Whether to create the log if it does not exist. Default: yes.
    pub fn create(mut self, create: bool) -> Self {
        self.storage.create = create;
        self
    }

    /// How often one call may be retried, so that a tool that kills its process cannot loop.
    /// Default: 3.
    pub fn max_retries(self, max_retries: u32) -> Self {
        Options { max_retries, ..self }
    }

    /// About how much memory a writer keeps of sessions that nobody holds. One that is evicted is read
    /// again at its next append. Default: 64 MiB.
    pub fn cache_bytes(self, cache_bytes: usize) -> Self {
        Options { cache_bytes, ..self }
    }

    /// Whether to write past the page cache where the file system can. Default: yes.
    pub fn direct_io(mut self, direct: bool) -> Self {
        self.storage.direct_io = direct;
        self
    }

    /// The size that segments grow to, kept between 8 KiB and 256 MiB. Default: 32 MiB.
    pub fn segment_bytes(mut self, bytes: usize) -> Self {
        self.storage.segment_bytes = bytes;
        self
    }

    /// How much is appended between index checkpoints, which is about what an open after a crash
    /// has to scan; up to four times that while hundreds of sessions are active. Default: 2 MiB.
    pub fn checkpoint_bytes(mut self, checkpoint_bytes: usize) -> Self {
        self.storage.checkpoint_bytes = checkpoint_bytes;
        self
    }

    /// How long to wait for the process that writes the files for this one, if that is stopped,
    /// or for a PostgreSQL server that does not answer. Default: 30 s.
    pub fn leader_timeout(mut self, timeout: Duration) -> Self {
        self.storage.leader_timeout = timeout;
        self
    }

    /// The file system to use, such as a simulated one. Default: the machine's.
    pub fn disk(mut self, disk: impl Disk) -> Self {
        self.storage.disk = Arc::new(disk);
        self
    }

    /// Salvages every intact record of the log at `source` into a new log at `dest`, which
    /// appears whole or not at all. The source is only read.
    pub fn repair(&self, source: impl AsRef<Path>, dest: impl AsRef<Path>) -> Result<Repaired> {
        self.repair_with_progress(source, dest, |_, _| {})
    }

    /// As [`repair`](Self::repair). `progress` is told how many steps are done, of how many.
    pub fn repair_with_progress(
        &self,
        source: impl AsRef<Path>,
        dest: impl AsRef<Path>,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Repaired> {
        storage::repair(source.as_ref(), dest.as_ref(), &self.storage, &mut progress)
    }
}
