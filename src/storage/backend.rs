//! What the engine needs from a store in order to write it.

use std::sync::Arc;

use super::metadata::{Generation, SessionVersion};
use super::reader::BackendReader;
use super::reports::{Progress, Vacuumed};
use crate::error::Result;
use crate::event::codec::SessionSnapshot;
use crate::event::{Event, Json};
use crate::runtime::{CommitQueue, PendingCommit};

/// A store that is open for writing. Dropping it closes it.
///
/// It knows no rule about events. It guarantees that a session has at most one lease holder, and
/// that a commit is stored only on the very versions of its sessions that it was validated against.
pub(crate) trait Backend: Send + Sync {
    /// Returns a reader that sees every accepted commit, and does not keep the store open.
    fn get_reader(&self) -> Arc<dyn BackendReader>;

    /// Returns the queue on which to listen for commits.
    fn subscribe(&self) -> Arc<dyn CommitQueue>;

    /// Whether every other method may wait for another process. An `append` then may be refused
    /// only in its outcome.
    fn is_remote(&self) -> bool {
        false
    }

    /// Changes before the caller can learn that an accepted commit of `session` has failed. What was
    /// cached of the session until then may include that commit.
    fn get_epoch(&self, _session: &str) -> u64 {
        0
    }

    /// Takes the lease of `session`, which need not exist, and returns its version at that moment.
    /// Fails with `SessionBusy` or `SessionHeld` if it is held.
    fn acquire_lease(&self, session: &str) -> Result<(Lease, SessionVersion)>;

    /// Returns what this process knows of a lease, with no round trip.
    fn get_lease_status(&self, _session: &str, _token: u64) -> LeaseStatus {
        LeaseStatus::default()
    }

    /// Where a lease can be lost, ends it as its holder's death would.
    fn abandon_lease(&self, _session: &str, _token: u64) {}

    /// Returns the version of `session`, or `SessionBusy` unless `lease` is satisfied.
    fn get_version(&self, session: &str, lease: LeaseCondition) -> Result<SessionVersion>;

    /// Accepts a commit, which is atomic and ordered by this call. `writes` are sorted by name, and
    /// each gets the `version` that the commit leaves. An error means that the commit is refused:
    /// `SessionBusy` or `Conflict` if a write's condition does not hold.
    fn append(&self, writes: &mut [SessionWrite<'_>], commit: &Commit<'_>)
    -> Result<PendingCommit>;

    /// Returns a commit that is stored once all accepted ones are.
    fn sync(&self) -> Result<PendingCommit>;

    /// Removes the data of deleted sessions.
    fn vacuum(&self, progress: Progress<'_>) -> Result<Vacuumed>;

    /// Stores the accepted commits, and refuses later ones.
    fn close(&self) -> Result<()>;
}

/// The exclusive right to write a session, until it is dropped.
pub(crate) struct Lease {
    /// What the back end checks a write against. Where a lease can be lost, it is a fencing token.
    pub token: u64,
    pub(super) _guard: Box<dyn Send + Sync>,
}

/// Both fields keep their defaults where a lease ends only with its holder.
#[derive(Clone, Copy, Default)]
pub(crate) struct LeaseStatus {
    /// Every further commit under it is refused with `LeaseLost`.
    pub is_lost: bool,
    /// The session's last `seq` when it was last taken from a holder that may still be running.
    pub takeover_seq: u64,
}

/// Who must hold a session's lease for a write to be stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LeaseCondition {
    /// The lease with this token.
    Held(u64),
    /// Nobody.
    Free,
    /// Anybody, or nobody. The holder's next write then has a conflict, unless it has read this one.
    Any,
}

/// One session's part in a commit.
pub(crate) struct SessionWrite<'a> {
    pub name: &'a str,
    pub lease: LeaseCondition,
    /// The generation and the last `seq` that the session must have.
    pub version: SessionVersion,
    /// Its last `seq` after the commit.
    pub last_seq: u64,
}

pub(crate) struct Commit<'a> {
    pub kind: CommitKind<'a>,
    /// In the order of the log, each with the state of its session after it.
    pub events: &'a [(&'a Event<'a>, &'a SessionSnapshot)],
    pub durability: Durability,
}

#[derive(Clone, Copy)]
pub(crate) enum CommitKind<'a> {
    Append,
    /// An append whose dispatches are history, and run no tool.
    Import,
    /// Also refused, with `NoSuchSession`, if this generation of `parent` has been deleted.
    Fork {
        parent: &'a str,
        generation: Generation,
    },
    /// Deletes the session of each write.
    Delete,
    /// Also accepts the log's gap.
    AcceptGap {
        note: &'a Json<'a>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Durability {
    /// The commit is acknowledged once it is durable.
    Immediate,
    /// The back end may acknowledge it earlier.
    Buffered,
}
