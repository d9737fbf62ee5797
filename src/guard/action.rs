//! What a guard asks its adapter to do next.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::decision::Context;
use super::obstacle::Obstacle;
use super::request::{Polling, Request};
use super::writer::link_key;
use crate::api::{CallDetails, Claim, Operation};
use crate::error::{Error, Result};
use crate::event::{Json, Mode};
use crate::runtime::Blocking;

/// The next step of a call. Dropping one leaves the call as a crash would.
#[derive(Debug)]
pub enum Action {
    /// Run the tool, and pass what happened to [`finish_attempt`](super::Guard::finish_attempt).
    Execute(Attempt),
    /// Run the observer, and pass what it saw to
    /// [`finish_observation`](super::Guard::finish_observation).
    Observe(Probe),
    /// Sleep, and call [`resume_after`](super::Guard::resume_after).
    Wait(Delay),
    /// The call is complete, and its result durable.
    ReturnResult(CallResult),
    /// The pause is durable. The same identity resumes the call.
    Pause,
    /// The call may have run, and needs a person.
    RaiseUnknown(UnknownCall),
}

/// A call that nothing else can run or settle while this lives.
#[derive(Debug)]
pub(super) struct ClaimedCall {
    pub claim: Claim<Blocking>,
    pub details: CallDetails,
    pub context: Context,
    /// The longest backoff before the next retry.
    pub retry_delay: Duration,
    pub cause: Option<String>,
}

/// The permission to run a tool once.
#[derive(Debug)]
pub struct Attempt {
    pub(super) call: Box<ClaimedCall>,
    pub(super) operation: Operation,
    pub(super) is_entered: AtomicBool,
}

impl Attempt {
    /// What the tool needs: the operation id and the arguments.
    pub fn operation(&self) -> &Operation {
        &self.operation
    }

    /// Call this where the tool's own code starts.
    ///
    /// # Errors
    ///
    /// [`Error::RetryBelowGuard`] the second time, unless the tool is `replay_safe`.
    pub fn enter(&self) -> Result<()> {
        let is_replay_safe = self.call.context.policy.is_some_and(|it| it.mode == Mode::ReplaySafe);
        match self.is_entered.swap(true, Relaxed) && !is_replay_safe {
            true => Err(Error::RetryBelowGuard(self.operation.tool().into())),
            false => Ok(()),
        }
    }

    /// Records that this attempt calls the keyed `tool` with `key`, so that one settle closes both.
    pub fn link_key(&self, tool: &str, key: &str) -> Result<()> {
        link_key(&self.call.claim.run, self.operation.call_id(), tool, key)
    }
}

/// The request to look for a call's effect.
#[derive(Debug)]
pub struct Probe {
    pub(super) call: Box<ClaimedCall>,
    pub(super) operation: Operation,
}

impl Probe {
    /// What the observer needs.
    pub fn operation(&self) -> &Operation {
        &self.operation
    }
}

/// A backoff, or the wait for another holder's attempt.
#[derive(Debug)]
pub struct Delay {
    /// How long to sleep.
    pub duration: Duration,
    pub(super) next: Continuation,
}

#[derive(Debug)]
pub(super) enum Continuation {
    Retry(Box<ClaimedCall>),
    Poll(Box<Request>, Polling),
}

/// The result of a call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallResult {
    /// What is recorded.
    pub result: Json<'static>,
    /// Whether it reports a failure.
    pub is_error: bool,
    /// It is the outcome of the attempt that has just finished.
    pub is_from_attempt: bool,
}

/// A call whose outcome is unknown.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnknownCall {
    /// The session to settle it in.
    pub session: String,
    /// Its id there.
    pub call_id: String,
    /// The tool's name.
    pub tool: String,
    /// The arguments.
    pub args: Json<'static>,
    /// How its last attempt ended, unless that killed its process.
    pub cause: Option<String>,
    /// Why it cannot be taken further.
    pub obstacle: Obstacle,
    /// It is a key that was settled as unknown, and never runs again.
    pub is_settled: bool,
}
