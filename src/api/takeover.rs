//! Calls whose worker has lost its lease, and may still be running them.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::operation::{CallDetails, Observed};
use super::run::Run;
use crate::engine::{Engine, ValidationMode};
use crate::error::{Error, Result};
use crate::event::{Body, Event, Json, RunStatus};
use crate::recovery::{CallStatus, is_key_session};
use crate::runtime::{Io, PendingCommit};
use crate::storage::Durability;

/// The `settled` of a result that was recorded under a new lease.
const LATE_RESULT: &str = "late result";
/// How long a late result waits for the session's new holder.
const LEASE_TIMEOUT: Duration = Duration::from_secs(30);

impl<I: Io> Run<I> {
    /// Whether a worker that lost the session may still be running the call that begins at `call_seq`.
    pub(super) fn is_taken_over(&self, call_seq: u64) -> bool {
        call_seq <= self.session.lease.get_status(&self.session.log.engine).takeover_seq
    }

    /// While the tool may be running, only an effect that is already there proves anything.
    pub(crate) fn can_trust(&self, observed: &Observed, call_seq: u64) -> bool {
        matches!(observed, Observed::Happened(_)) || !self.is_taken_over(call_seq)
    }

    /// If `commit` is refused because the lease is lost, records its `response` under a new lease.
    #[inline]
    pub(crate) fn record_if_late(
        &self,
        commit: &PendingCommit,
        details: &CallDetails,
        response: &Event<'_>,
    ) {
        if !matches!(response.body, Body::ToolResponse { .. }) {
            return;
        }
        commit.set_fallback(&|| {
            // Weak, or the log would be closed by the thread that has to finish the close.
            let engine = Arc::downgrade(&self.session.log.engine);
            let (response, retries) = (response.clone().into_owned(), details.retries);
            Box::new(move || record_late_result(&engine, response, retries))
        });
    }
}

fn record_late_result(
    engine: &Weak<Engine>,
    mut response: Event<'static>,
    retries: u32,
) -> Result<()> {
    let name = response.session.to_string();
    let lost = || Error::LeaseLost(name.clone());
    let Body::ToolResponse { call_id, operation_id, is_error, settled, .. } = &mut response.body
    else {
        return Err(lost());
    };
    let engine = engine.upgrade().ok_or_else(lost)?;
    // A new holder that has closed the call may keep the session for long.
    let reader = &engine.reader;
    let open_calls =
        reader.with_planner(&name, &reader.get_session(&name)?, |it| it.unanswered())?;
    if !open_calls.iter().any(|call| call.call_id == *call_id && call.run == response.run) {
        return Err(lost());
    }

    let lease = engine.acquire_session(&name, LEASE_TIMEOUT)?;
    let mut locked = lease.lock(&engine)?;
    let is_still_open = locked.resolver.get_call_state(call_id).is_some_and(|call| {
        matches!(call.status, CallStatus::Indeterminate | CallStatus::Parked)
            && call.dispatch.map(|(id, _)| id) == operation_id.as_deref()
            // The failure of one attempt says nothing about another worker's.
            && (!*is_error || call.retries == retries)
    });
    let mut events = Vec::new();
    if is_still_open && locked.resolver.is_last_run(&response.run) {
        *settled = Some(Json::string(LATE_RESULT));
        // Nobody resumes the run of a guard or of a key.
        let ends_run = (response.hidden || is_key_session(&name))
            && locked.resolver.count_open_calls() == 1
            && !locked.resolver.has_ended();
        let ended = Body::RunEnded { status: RunStatus::Completed };
        let ended = ends_run.then(|| Event::new(name.clone(), response.run.clone(), ended));
        events.extend([Event { seq: 0, ..response }].into_iter().chain(ended));
    }
    let commit = match events.is_empty() {
        true => Err(lost()),
        false => locked.commit(&mut events, ValidationMode::Strict, Durability::Immediate),
    };
    drop(locked);
    let recorded = commit.and_then(|commit| commit.wait());
    // The caller's run cannot go on, so a watcher has to resume the session.
    lease.abandon(&engine);
    recorded
}
