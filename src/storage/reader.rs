//! What the engine and the API need from a store in order to read it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::events::Events;
use super::metadata::{SessionMetadata, SessionName};
use super::position::Position;
use super::reports::{Backup, Progress, Tail, Verified};
use crate::error::Result;

/// A store that is open for reading. It answers as a writer would after recovering it.
pub(crate) trait BackendReader: Send + Sync {
    /// Returns where the log was opened, for messages.
    fn get_location(&self) -> &Path;

    fn get_status(&self) -> Result<LogStatus>;

    fn has_gap(&self) -> Result<bool> {
        Ok(self.get_status()?.has_gap)
    }

    /// Whether any process has the log open for writing.
    fn has_writer(&self) -> Result<bool>;

    /// Returns [`Holders::orphans`](super::Holders), if that costs less than listing the holders.
    fn list_orphans(&self) -> Option<Result<BTreeMap<SessionName, u64>>> {
        None
    }

    /// Catches up with what other processes have committed.
    fn refresh(&self) -> Result<()>;

    /// Releases what was cached to speed up later reads.
    fn clear_cache(&self) -> Result<()>;

    /// Returns the latest session of that name, deleted or not.
    fn get_session_including_deleted(&self, name: &str) -> Result<Option<SessionMetadata>>;

    /// Returns the sessions that are not deleted and match `filter`, in no particular order.
    fn list_sessions(&self, filter: SessionFilter) -> Result<Vec<(SessionName, SessionMetadata)>>;

    /// Reads events of the generation that `session` describes, inherited ones too. If it has been
    /// deleted, this or the stream gives its events or `NoSuchSession`, never another's.
    fn read_events(
        &self,
        name: &str,
        session: &SessionMetadata,
        selection: Selection<'_>,
    ) -> Result<Events>;

    /// Returns the session that stores the event at `seq`, and the number of runs up to there.
    fn locate_event(
        &self,
        name: &str,
        session: &SessionMetadata,
        seq: u64,
    ) -> Result<(SessionName, u64)>;

    /// Reads the events of all sessions at or after `from`, in the order of the log.
    fn scan_events(&self, from: Position) -> Result<Events>;

    /// Returns the position of the first of the last `count` events, or the end if there is none.
    fn find_latest(&self, count: usize) -> Result<Position>;

    fn verify(&self, progress: Progress<'_>) -> Result<Verified>;

    fn backup(&self, destination: &Path, progress: Progress<'_>) -> Result<Backup>;
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct LogStatus {
    pub tail: Tail,
    /// The log has a gap that nobody has accepted.
    pub has_gap: bool,
    /// The position after the last event.
    pub end: Position,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum SessionFilter {
    All,
    Interrupted,
    /// See [`SessionMetadata::has_ended_before`].
    EndedBefore(u64),
}

/// Which events of a session to read: those at `seqs`, in order, and then those in `range`.
pub(crate) struct Selection<'a> {
    pub seqs: &'a [u64],
    pub range: RangeInclusive<u64>,
    /// Leaves out the events that are not durable yet, which a read otherwise waits for.
    pub is_durable_only: bool,
}

impl From<RangeInclusive<u64>> for Selection<'_> {
    fn from(range: RangeInclusive<u64>) -> Self {
        Selection { seqs: &[], range, is_durable_only: false }
    }
}
