//! Why the write path refuses a batch.

use super::{Block, CallStatus, Reason};
use crate::event::Mode;

/// Why a batch was refused. Nothing of it was written, and the log stays usable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, strum::IntoStaticStr)]
#[cfg_attr(feature = "testkit", derive(strum::VariantNames))]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the documentation")]
pub enum Refusal {
    #[error("it would corrupt call {call_id:?} ({reason})")]
    CorruptsCall { call_id: String, reason: Reason },
    #[error("it would corrupt the run: {0}")]
    CorruptsRun(&'static str),
    #[error("the last run has no call {0:?}")]
    UnknownCall(String),
    #[error("no dispatch in the last run has the operation_id {0:?}")]
    UnknownOperation(String),
    #[error(
        "call {0:?} was left behind by a rewind, a fork, a summary or a later run; make a new call"
    )]
    CallDropped(String),
    #[error("call {call_id:?} is {status}, so it cannot be {action}")]
    WrongStatus { call_id: String, status: CallStatus, action: &'static str },
    #[error(
        "call {0:?} may have run unrecorded, since its run did not begin with a run_started that \
         has \"protocol\":\"dispatch_v1\"; settle it, and begin the next run with one"
    )]
    NoProtocol(String),
    #[error(
        "call {call_id:?} may have run, and its mode is {mode}, so it cannot be retried; settle it"
    )]
    RetryForbidden { call_id: String, mode: Mode },
    #[error("call {call_id:?} has had its {limit} retries; settle it")]
    RetriesExhausted { call_id: String, limit: u32 },
    #[error("the response to call {0:?} must be hidden if, and only if, the call is")]
    HiddenMismatch(String),
    #[error("the session is {0}")]
    Blocked(Block),
    #[error("call {0:?} is still open, so the run cannot be completed; answer it first")]
    CallOpen(String),
    #[error("call {0:?} was never dispatched and may await an approval; run, deny or drop it")]
    Undispatched(String),
    #[error(
        "call {0:?} is paused, so no new run can start; resume it in its framework, or settle it"
    )]
    CallPaused(String),
    #[error(
        "call {call_id:?} may have run under the key {recorded:?}, and now has another; restore its key function, or settle it"
    )]
    KeyChanged { call_id: String, recorded: String },
    #[error("only the last run, {last:?}, takes events; {run:?} is over")]
    NotLastRun { run: String, last: String },
    #[error("its seq is {given}, but the session's next is {next}")]
    WrongSeq { given: u64, next: u64 },
    #[error("the id {id:?} is that of a different event, at seq {seq}")]
    IdConflict { id: String, seq: u64 },
    #[error(
        "the log has a gap that may hide a dispatch; no tool can run until the gap is accepted"
    )]
    GapNotAccepted,
    #[error("seq {seq} will not do: {why}; {}", match nearest {
        Some(nearest) => format!("the nearest legal seq is {nearest}"),
        None => "there is no legal one".into(),
    })]
    IllegalSeq { seq: u64, why: &'static str, nearest: Option<u64> },
    #[error("its `continues` is not the history before it; plan again")]
    StaleContinuation,
    #[error("a `forked` event cannot be appended; fork the session")]
    ForkByAppend,
}

impl Refusal {
    /// A stable identifier of the error, for programs. `docs/errors.md` lists them.
    pub fn code(&self) -> &'static str {
        self.into()
    }
}
