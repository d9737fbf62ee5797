//! What opening, verifying, copying, vacuuming and repairing a log report.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use crate::recovery::BlockReason;

/// Receives how many steps are done, of how many.
pub(crate) type Progress<'a> = &'a mut dyn FnMut(u64, u64);

/// What opening a log found after its last good batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tail {
    /// Nothing but unwritten space.
    Clean,
    /// A write that was cut short. It was never acknowledged, and is left out.
    Torn,
    /// Bad bytes that may have been acknowledged. They are left out, and the log has a gap.
    DamagedTail,
    /// A write that another process is making right now. Only a reader sees this.
    Live,
}

impl std::fmt::Display for Tail {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Serialize::serialize(self, f)
    }
}

/// What [`Reader::verify`](crate::Reader::verify) found in a log that has no damage before its tail.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Verified {
    /// What lies after the last good batch.
    pub tail: Tail,
    /// The log has a gap that nobody has accepted.
    pub has_gap: bool,
    /// How many segments were read.
    pub segments: u32,
    /// How many sessions.
    pub sessions: u64,
    /// How many of their events, each counted once.
    pub events: u64,
    /// The sessions that are blocked, a wrong digest among the reasons.
    pub blocked: BTreeMap<String, BlockReason>,
}

/// What a backup holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Backup {
    /// The bytes of records copied, as they are stored.
    pub bytes: u64,
    /// The source was not closed, so the copy opens with a gap.
    pub has_gap: bool,
}

/// What a vacuum did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Vacuumed {
    /// The bytes of records that it removed.
    pub bytes_removed: u64,
    /// Deleted sessions that keep their name, and the events that a surviving fork inherits.
    pub kept_for_forks: Vec<String>,
}

/// What [`Options::repair`](crate::Options::repair) salvaged, and what it could not.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Repaired {
    /// How many events were salvaged.
    pub events: u64,
    /// Where the source is bad.
    pub bad_places: Vec<BadPlace>,
    /// The sessions that lost events, or may have.
    pub losses: Vec<Loss>,
    /// Some damage belongs to no known session. So any session may lack later runs, whole
    /// sessions may be missing, and a deleted one may be back.
    pub has_unknown_losses: bool,
    /// The names that were used again with no tombstone in between. It is taken to be lost, so
    /// only the later session is kept.
    pub presumed_deleted: Vec<String>,
    /// The new log has a gap: the source had one, or it has unknown losses.
    pub has_gap: bool,
}

/// Where bad bytes begin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct BadPlace {
    /// The segment, which may be missing, misnamed, or of another log.
    pub path: PathBuf,
    /// The offset in it.
    pub offset: u64,
}

/// What one session lost.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Loss {
    /// The session.
    pub session: String,
    /// The first and last `seq` of each range that is missing, inherited ones too. They are now
    /// `log_gap` events.
    pub missing: Vec<(u64, u64)>,
    /// Its salvaged events stop before damage that nothing accounts for.
    pub may_have_lost_its_end: bool,
}
