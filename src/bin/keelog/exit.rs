//! Exit statuses. The greater wins.

use keelog::{Error, Refusal};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Fine = 0,
    Failed = 1,
    Usage = 2,
    Blocked = 3,
    /// Damage, or a gap that is not yet accepted.
    Damaged = 4,
}

impl Exit {
    pub fn of_error(error: &anyhow::Error) -> Exit {
        match error.chain().find_map(|cause| cause.downcast_ref::<Error>()) {
            Some(error) if error.is_damage() => Exit::Damaged,
            Some(
                Error::GapNotAccepted | Error::Refused { refusal: Refusal::GapNotAccepted, .. },
            ) => Exit::Damaged,
            Some(Error::Blocked { .. }) => Exit::Blocked,
            _ => Exit::Failed,
        }
    }

    pub fn of_gap(has_gap: bool) -> Exit {
        if has_gap { Exit::Damaged } else { Exit::Fine }
    }
}
