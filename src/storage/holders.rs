//! Which processes hold a log's sessions.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::metadata::SessionName;
use crate::error::Result;

/// Lists the holders as they are now. It does not keep the log open.
pub(crate) type HolderSource = Arc<dyn Fn() -> Result<Holders> + Send + Sync>;

/// The live holders of a log's sessions, at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Holders {
    pub(super) pids: BTreeMap<SessionName, u32>,
    /// The unfinished sessions whose holder has died, each with an id of that loss.
    pub(crate) orphans: BTreeMap<SessionName, u64>,
    pub(super) unlisted_writer: bool,
}

impl Holders {
    /// The id of the process that holds `session`, in that process's namespace.
    pub fn get_pid(&self, session: &str) -> Option<u32> {
        self.pids.get(session).copied()
    }

    /// The names of the sessions that are held, in order.
    pub fn sessions(&self) -> impl Iterator<Item = &str> {
        self.pids.keys().map(|name| &**name)
    }

    /// Whether a writer could not be asked, and so may hold any session: release 0.1.0, a stopped
    /// process, or one of another user.
    pub fn has_unlisted_writer(&self) -> bool {
        self.unlisted_writer
    }
}
