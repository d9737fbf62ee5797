//! The one error type of the API.

mod storage;

pub(crate) use storage::{AtPath, StorageResult};
pub use storage::{Damage, StorageError};

use crate::event::{EventError, Json};
use crate::recovery::{Block, Refusal};

/// The result of a call to keelog.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Only after [`Error::Storage`] can part of a write be in the log.
#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
#[cfg_attr(feature = "testkit", derive(strum::VariantNames))]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the documentation")]
pub enum Error {
    /// The log's files or database cannot be read or written.
    #[error(transparent)]
    Storage(#[from] StorageError),
    /// A value is not JSON, or a name or payload is past a limit.
    #[error(transparent)]
    Event(#[from] EventError),
    /// The event at `index` of its batch cannot come next in its session.
    #[error("session {session:?} refuses the event: {refusal}")]
    Refused { session: String, index: usize, refusal: Refusal },
    #[error("session {session:?} is {block}")]
    Blocked { session: String, block: Block },
    #[error("there is no session {0:?}")]
    NoSuchSession(String),
    #[error("the session name {name:?} is in use{}; {free:?} is free", match is_deleted {
        true => " by a deleted session whose forks have not been deleted and vacuumed",
        false => "",
    })]
    NameInUse { name: String, is_deleted: bool, free: String },
    #[error("session {0:?} already has a live writer; drop its runs and calls first")]
    SessionBusy(String),
    #[error("session {session:?} is held by process {pid}; wait until that releases it")]
    #[strum(serialize = "session_busy")]
    SessionHeld { session: String, pid: u32 },
    #[error(
        "the lease of session {0:?} is lost, so the write was refused; drop its runs and calls, and recover it"
    )]
    LeaseLost(String),
    #[error("session {0:?} was changed by another writer meanwhile; try again")]
    Conflict(String),
    #[error("the last run of session {0:?} is unfinished; end it, or recover and resume it")]
    Interrupted(String),
    #[error("the plan of session {0:?} is stale, or was already used; plan again")]
    StalePlan(String),
    #[error(
        "session {session:?} ran in the environment {recorded}, not {given}; restore that, or override the check"
    )]
    EnvironmentChanged { session: String, recorded: Json<'static>, given: Json<'static> },
    #[error("call {0:?} is still running; wait for its result")]
    CallRunning(String),
    #[error("the outcome of call {call_id:?} is unknown: {message}; retry, reconcile or settle it")]
    OutcomeUnknown { call_id: String, message: String },
    #[error(
        "another turn has called a tool in session {0:?} since this one read its history; start the turn again"
    )]
    StaleTurn(String),
    #[error(
        "tool {0:?} was entered twice in one attempt, so a retry layer lies below its guard; remove that layer, or put it outside the guard"
    )]
    RetryBelowGuard(String),
    #[error(
        "tool {0:?} has the mode reconcile, and no observer; give it one, or use never_auto_retry"
    )]
    MissingObserver(String),
    #[error(
        "the key in {session:?} was used with the arguments {recorded}, not {given}; use another key"
    )]
    KeyConflict { session: String, recorded: String, given: String },
    #[error("tool {0:?} has no key, so it can only run in a run; add one with `with_key`")]
    ToolHasNoKey(String),
    #[error(
        "session {session:?} has the open or paused call {call_id:?}, which could run again without its record; settle it, or force the deletion"
    )]
    DeleteNeedsForce { session: String, call_id: String },
    #[error(
        "call {call_id:?} of session {session:?} was taken from a worker that may still be running it; make sure that the worker has stopped, then force the settlement"
    )]
    SettleNeedsForce { session: String, call_id: String },
    #[error("no tool named {0:?} is registered")]
    UnknownTool(String),
    #[error("the log has no gap to accept")]
    NoGap,
    #[error("the log has a gap, and vacuum would destroy the evidence; accept the gap first")]
    GapNotAccepted,
}

impl Error {
    /// A stable identifier of the error, for programs. `docs/errors.md` lists them.
    pub fn code(&self) -> &'static str {
        match self {
            Error::Storage(error) => error.code(),
            Error::Event(error) => error.code(),
            Error::Refused { refusal, .. } => refusal.code(),
            _ => self.into(),
        }
    }

    pub(crate) fn refused(session: &str, refusal: Refusal) -> Error {
        Error::Refused { session: session.into(), index: 0, refusal }
    }

    /// Whether the session has a live holder, through this handle to the log or through another.
    pub fn is_session_busy(&self) -> bool {
        matches!(self, Error::SessionBusy(_) | Error::SessionHeld { .. })
    }

    /// Whether this reports damage to the log's files or rows.
    pub fn is_damage(&self) -> bool {
        matches!(
            self,
            Error::Storage(
                StorageError::Damaged { .. }
                    | StorageError::DamagedBlock { .. }
                    | StorageError::DamagedRow(_)
            )
        )
    }
}
