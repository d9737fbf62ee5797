//! The answer to one queued operation, which a thread or a task can wait for.

use std::sync::Arc;

use event_listener::{Event, EventListener, Listener};
use parking_lot::Mutex;

use super::fault::Fault;
use super::lease::Grant;
use crate::error::{Error, Result, StorageError};
use crate::recovery::Refusal;
use crate::runtime::{CommitOutcome, CommitQueue, Fallback, unblock};
use crate::storage::metadata::SessionName;

#[derive(Clone)]
pub(super) enum Failure {
    Database(Fault),
    LeaseLost(SessionName),
    /// The holder's process id, unless it is this worker.
    Held(SessionName, Option<u32>),
    Conflict(SessionName),
    NoSuchSession(SessionName),
    Gap(SessionName),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Database(fault) => fault.into(),
            Failure::LeaseLost(name) => Error::LeaseLost(name.into()),
            Failure::Held(name, Some(pid)) => Error::SessionHeld { session: name.into(), pid },
            Failure::Held(name, None) => Error::SessionBusy(name.into()),
            Failure::Conflict(name) => Error::Conflict(name.into()),
            Failure::NoSuchSession(name) => Error::NoSuchSession(name.into()),
            Failure::Gap(name) => Error::refused(&name, Refusal::GapNotAccepted),
        }
    }
}

/// The grant is meaningful only for a request for a lease.
pub(super) type Answer = Result<Grant, Failure>;

pub(super) struct Reply {
    state: Mutex<State>,
    answered: Event,
    pid: u32,
}

#[derive(Default)]
struct State {
    answer: Option<Answer>,
    fallback: Option<Fallback>,
}

impl Reply {
    pub(super) fn new() -> Arc<Self> {
        let pid = std::process::id();
        Arc::new(Reply { state: Mutex::default(), answered: Event::new(), pid })
    }

    pub(super) fn is_answered(&self) -> bool {
        self.state.lock().answer.is_some()
    }

    pub(super) fn has_fallback(&self) -> bool {
        self.state.lock().fallback.is_some()
    }

    /// Only the first answer counts. A lost lease starts the fallback even after a timeout.
    pub(super) fn answer(self: &Arc<Self>, answer: Answer) {
        let mut state = self.state.lock();
        let is_lease_lost = matches!(answer, Err(Failure::LeaseLost(_)));
        if let Some(fallback) = state.fallback.take_if(|_| is_lease_lost) {
            let reply = self.clone();
            let run = move || reply.answer(fallback().map(|()| Grant::default()).or(answer));
            return unblock(run).detach();
        }
        state.answer.get_or_insert(answer);
        drop(state);
        self.answered.notify(usize::MAX);
    }

    pub(super) fn wait(&self) -> Result<Grant> {
        loop {
            let listener = self.answered.listen();
            match self.poll() {
                Some(result) => return result,
                None => listener.wait(),
            }
        }
    }

    fn poll(&self) -> Option<Result<Grant>> {
        if self.pid != std::process::id() {
            return Some(Err(StorageError::Inherited.into()));
        }
        Some(self.state.lock().answer.clone()?.map_err(Error::from))
    }
}

fn to_outcome(result: Result<Grant>) -> CommitOutcome {
    match result {
        Ok(_) => CommitOutcome::Stored,
        Err(error @ Error::Storage(StorageError::CommitUnknown(_) | StorageError::Inherited)) => {
            CommitOutcome::Unknown(error)
        }
        Err(error) => CommitOutcome::Refused(error),
    }
}

impl CommitQueue for Reply {
    fn poll_outcome(&self, _: u64) -> Option<CommitOutcome> {
        self.poll().map(to_outcome)
    }

    fn wait_for_outcome(&self, _: u64) -> CommitOutcome {
        to_outcome(self.wait())
    }

    fn flush_in_background(self: Arc<Self>) {}

    fn listen(&self) -> EventListener {
        self.answered.listen()
    }

    fn is_closed(&self) -> bool {
        self.is_answered()
    }

    fn check_health(&self) -> Result<()> {
        Ok(())
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn set_fallback(self: Arc<Self>, build_fallback: &dyn Fn() -> Fallback) {
        let mut state = self.state.lock();
        state.fallback = Some(build_fallback());
        if let Some(lost) = state.answer.take_if(|it| matches!(it, Err(Failure::LeaseLost(_)))) {
            drop(state);
            self.answer(lost);
        }
    }
}
