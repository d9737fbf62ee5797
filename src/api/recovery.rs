//! What opening a log found.

use std::sync::Arc;

use crate::recovery::Plan;
use crate::storage::Tail;

/// What opening a log found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recovery {
    pub(super) tail: Tail,
    pub(super) has_gap: bool,
    pub(super) interrupted: Vec<Interrupted>,
}

impl Recovery {
    /// What lay after the last good batch.
    pub fn tail(&self) -> Tail {
        self.tail
    }

    /// Whether acknowledged events may be lost. No tool runs until the gap is
    /// [accepted](crate::Log::accept_gap).
    pub fn has_gap(&self) -> bool {
        self.has_gap
    }

    /// The sessions whose last run has not ended, or that have an open call or a block, by name.
    pub fn interrupted(&self) -> &[Interrupted] {
        &self.interrupted
    }
}

/// A session to [recover](crate::Log::recover), with its plan. Any plan converts to one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interrupted(Arc<Plan>);

impl Interrupted {
    /// The session's name.
    pub fn session(&self) -> &str {
        &self.0.session
    }

    /// Its state when it was planned.
    pub fn plan(&self) -> &Plan {
        &self.0
    }
}

impl From<Plan> for Interrupted {
    fn from(plan: Plan) -> Self {
        Interrupted(Arc::new(plan))
    }
}
