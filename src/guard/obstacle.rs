//! Why a session or a call cannot be taken further.

/// Why recovery left a session. Each that is about one call holds its `call_id`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the documentation")]
pub enum Obstacle {
    #[error("it has a live writer in this process")]
    Busy,
    #[error("its environment has changed; restore it, or override the check")]
    EnvironmentChanged,
    #[error("acknowledged events may be missing; accept the gap")]
    Gap,
    #[error("no event can lift its block; fork it")]
    NeedsFork,
    #[error("its run was cancelled with calls open; settle or deny them")]
    Cancelled,
    #[error("call {0:?} was never dispatched; run, deny or drop it")]
    Undispatched(String),
    #[error("call {0:?} is to a tool that is not registered")]
    UnknownTool(String),
    #[error("call {0:?} may have run, and can be neither retried nor looked up; settle it")]
    MayHaveRun(String),
    #[error("call {0:?} has had all its retries; settle it")]
    RetriesExhausted(String),
    #[error("call {0:?} is parked: its observer could not confirm the effect; settle it")]
    Parked(String),
    #[error("call {0:?} is paused; resume it in its framework, or settle it")]
    Paused(String),
    #[error("call {0:?} was run, and its outcome is unknown: {1}")]
    OutcomeUnknown(String, String),
}
