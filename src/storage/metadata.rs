//! What a back end knows of a session without reading its events.

use serde::{Deserialize, Serialize};

use super::position::Position;
use crate::event::codec::LiveSeqs;
use crate::event::normalize_timestamp;

pub(crate) type SessionName = compact_str::CompactString;

/// Tells apart the sessions that have had one name: it is the position of a session's first record.
pub(crate) type Generation = Position;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SessionMetadata {
    pub generation: Generation,
    pub last_seq: u64,
    pub last_ts: Option<u64>,
    pub run_count: u64,
    pub is_at_rest: bool,
    /// For a fork: the session that stores its events up to that `seq`.
    pub base: Option<(SessionName, u64)>,
    pub live: Option<LiveSeqs>,
    pub is_deleted: bool,
    /// A fork has been made that reads from it.
    pub has_forks: bool,
}

impl SessionMetadata {
    pub(crate) fn is_interrupted(&self) -> bool {
        !self.is_at_rest && !self.is_deleted
    }

    /// Whether retention with the limit `unix_ms` deletes it.
    pub(crate) fn has_ended_before(&self, unix_ms: u64) -> bool {
        !self.is_deleted && has_ended_before(self.is_at_rest, self.last_ts, unix_ms)
    }
}

pub(crate) fn has_ended_before(is_at_rest: bool, last_ts: Option<u64>, unix_ms: u64) -> bool {
    is_at_rest && last_ts.is_some_and(|ts| normalize_timestamp(ts) < unix_ms)
}

/// The state of a session's name. What was read of a session is current while this is unchanged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum SessionVersion {
    /// No session has the name.
    #[default]
    Absent,
    /// Its session is deleted, and forks may still read from it, so it cannot be used again.
    Reserved,
    Live {
        generation: Generation,
        last_seq: u64,
    },
}

impl SessionVersion {
    pub(crate) fn get_last_seq(self) -> u64 {
        if let SessionVersion::Live { last_seq, .. } = self { last_seq } else { 0 }
    }

    pub(crate) fn from_metadata(metadata: Option<&SessionMetadata>) -> Self {
        match metadata {
            Some(&SessionMetadata { is_deleted: false, generation, last_seq, .. }) => {
                SessionVersion::Live { generation, last_seq }
            }
            Some(SessionMetadata { has_forks: true, .. }) => SessionVersion::Reserved,
            _ => SessionVersion::Absent,
        }
    }
}
