//! A commit that a back end has accepted, and how it ends.

use std::sync::Arc;

use event_listener::EventListener;

use crate::error::{Error, Result};

/// How a commit ended.
pub(crate) enum CommitOutcome {
    /// It is durable.
    Stored,
    /// None of it was stored, and none will be.
    Refused(Error),
    /// It is stored whole or not at all. No tool may run on a dispatch in it.
    Unknown(Error),
}

impl CommitOutcome {
    pub(crate) fn into_result(self) -> Result<()> {
        match self {
            CommitOutcome::Stored => Ok(()),
            CommitOutcome::Refused(error) | CommitOutcome::Unknown(error) => Err(error),
        }
    }
}

/// The part of a back end that makes accepted commits durable.
pub(crate) trait CommitQueue: Send + Sync {
    /// Returns `None` while the commit is in progress.
    fn poll_outcome(&self, commit_id: u64) -> Option<CommitOutcome>;
    /// Blocks until the commit ends. The calling thread may do its I/O.
    fn wait_for_outcome(&self, commit_id: u64) -> CommitOutcome;
    /// Makes sure that the accepted commits end, although no thread waits for them.
    fn flush_in_background(self: Arc<Self>);
    /// Resolves when a commit ends or the log closes. Check the state again after calling this.
    fn listen(&self) -> EventListener;
    /// Whether no further commit will be stored.
    fn is_closed(&self) -> bool;
    /// Fails if the back end has stopped accepting commits because of an error.
    fn check_health(&self) -> Result<()>;
    /// Whether its commits wait for another process.
    fn is_remote(&self) -> bool {
        false
    }
    /// See [`PendingCommit::set_fallback`].
    fn set_fallback(self: Arc<Self>, _build_fallback: &dyn Fn() -> Fallback) {}
}

/// Stores a commit's content in another way. It may block.
pub(crate) type Fallback = Box<dyn FnOnce() -> Result<()> + Send>;

/// A commit that is accepted and ordered. It proceeds even if this is dropped.
pub(crate) struct PendingCommit {
    /// `None` once it needs no waiting for.
    queue: Option<Arc<dyn CommitQueue>>,
    commit_id: u64,
}

impl PendingCommit {
    /// A commit that is acknowledged already, because it is buffered.
    pub(crate) const ACKNOWLEDGED: PendingCommit = PendingCommit { queue: None, commit_id: 0 };

    pub(crate) fn new(queue: Arc<dyn CommitQueue>, commit_id: u64) -> Self {
        PendingCommit { queue: Some(queue), commit_id }
    }

    #[inline]
    pub(crate) fn wait(&self) -> Result<()> {
        self.queue
            .as_ref()
            .map_or(Ok(()), |queue| queue.wait_for_outcome(self.commit_id).into_result())
    }

    /// If the commit is refused with `LeaseLost`, the fallback runs, and its success is the commit's.
    #[inline]
    pub(crate) fn set_fallback(&self, build_fallback: &dyn Fn() -> Fallback) {
        if let Some(queue) = self.queue.as_ref().filter(|queue| queue.is_remote()) {
            queue.clone().set_fallback(build_fallback);
        }
    }

    pub(super) fn is_remote(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| queue.is_remote())
    }

    /// Returns the commit's queue, unless the commit has ended.
    #[inline]
    pub(super) fn get_queue_if_in_progress(&self) -> Option<&Arc<dyn CommitQueue>> {
        self.queue.as_ref().filter(|queue| queue.poll_outcome(self.commit_id).is_none())
    }
}

impl Drop for PendingCommit {
    #[inline]
    fn drop(&mut self) {
        if let Some(queue) = self.get_queue_if_in_progress() {
            queue.clone().flush_in_background();
        }
    }
}
