//! The ways out of a call that has no result.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::call::{Call, stage_settlement};
use super::dispatched::{Claim, Dispatched, build_response};
use super::operation::{CallDetails, Observed, Operation};
use super::run::Run;
use super::session::Session;
use crate::error::{Error, Result};
use crate::event::{Body, Disposition, Event, Json, Observation};
use crate::recovery::{CallStatus, Refusal, Unanswered};
use crate::runtime::{Blocking, Io, Pending};

/// A call with no result, and its ways out. Each is recorded, and each is refused, with nothing
/// written, where it would not be safe or true.
///
/// | State | Ways out |
/// |---|---|
/// | `definitely_not_dispatched` | [`into_call`](Self::into_call), then run or deny it |
/// | `indeterminate`, `replay_safe` or `idempotent` | [`retry`](Self::retry) |
/// | `indeterminate` | [`reconcile`](Self::reconcile) |
/// | `paused` | its framework resumes it |
/// | any | [`settle`](Self::settle), [`settle_error`](Self::settle_error), [`settle_unknown`](Self::settle_unknown) |
#[derive(Clone, Debug)]
pub struct OpenCall<I: Io = Blocking> {
    pub(crate) run: Run<I>,
    call: Unanswered,
    is_forced: bool,
}

impl<I: Io> Deref for OpenCall<I> {
    type Target = Unanswered;

    fn deref(&self) -> &Unanswered {
        &self.call
    }
}

impl<I: Io> Run<I> {
    /// This run's calls that have no result, less those that are running right now.
    pub fn open_calls(&self) -> I::Out<Vec<OpenCall<I>>> {
        let run = self.clone();
        self.session.execute(move |_| {
            let calls = run.list_unanswered()?.into_iter();
            let running = run.session.lease.running_calls.lock();
            Ok(calls.filter(|call| !running.contains(&*call.call_id)).collect())
        })
    }

    /// The open call `call_id`, or an error that says why there is none.
    pub fn open_call(&self, call_id: &str) -> I::Out<OpenCall<I>> {
        let (run, call_id) = (self.clone(), call_id.to_owned());
        self.session.execute(move |session| {
            if let Some(call) =
                run.list_unanswered()?.into_iter().find(|call| call.call_id == call_id)
            {
                return Ok(call);
            }
            let why = session.lock()?.resolver.expect(
                &call_id,
                None,
                CallStatus::Indeterminate,
                "settled",
            );
            Err(Error::refused(session.name(), why.err().unwrap_or(Refusal::UnknownCall(call_id))))
        })
    }

    fn list_unanswered(&self) -> Result<Vec<OpenCall<I>>> {
        let (reader, name) = (&self.session.log.engine.reader, self.session.name());
        let calls = reader
            .with_planner(name, &reader.get_session(name)?, |it| it.unanswered())?
            .into_iter();
        let own = calls.filter(|call| call.run == self.name());
        Ok(own.map(|call| OpenCall { run: self.clone(), call, is_forced: false }).collect())
    }
}

impl<I: Io> OpenCall<I> {
    fn to_call(&self) -> Call<I> {
        Call { run: self.run.clone(), details: self.to_details() }
    }

    pub(crate) fn to_details(&self) -> CallDetails {
        let Unanswered {
            call_id, seq, tool, args, operation_id, retries, evidence, hidden, ..
        } = self.call.clone();
        let operation_id = operation_id.unwrap_or_default();
        CallDetails { operation_id, call_id, seq, tool, args, evidence, hidden, retries }
    }

    fn build_status_error(&self, action: &'static str) -> Error {
        let refusal =
            Refusal::WrongStatus { call_id: self.call_id.clone(), status: self.status, action };
        Error::refused(self.run.session.name(), refusal)
    }

    /// The dispatch, for an observer to look up. `None` if there was none.
    pub fn operation(&self) -> Option<Operation> {
        self.operation_id.as_ref().map(|_| Operation(Arc::new(self.to_details())))
    }

    /// A call that was never dispatched, ready to be run or denied like a new one.
    pub fn into_call(self) -> Result<Call<I>> {
        match self.status {
            CallStatus::DefinitelyNotDispatched => Ok(self.to_call()),
            _ => Err(self.build_status_error("dispatched")),
        }
    }

    /// Makes it durable that the tool is about to run again, with the same operation id. Refused
    /// unless it was dispatched as `replay_safe` or `idempotent`, and has retries left.
    pub fn retry(&self) -> I::Out<Dispatched<I>> {
        let call = self.clone();
        I::out(self.run.submit(&mut [], move |run, _| {
            let operation_id =
                call.operation_id.as_deref().ok_or_else(|| call.build_status_error("retried"))?;
            let (claim, mut locked) = (Claim::new(run, &call.call_id)?, run.session.lock()?);
            // The log limits only attempts that crash, and a caller's loop must end either way.
            let limit = run.session.log.engine.max_retries;
            if locked.resolver.get_call_state(&call.call_id).is_some_and(|it| {
                it.retries >= limit && it.retries > it.crash_retries && it.status == call.status
            }) {
                let refusal = Refusal::RetriesExhausted { call_id: call.call_id.clone(), limit };
                return Err(Error::refused(run.session.name(), refusal));
            }
            let retried = run.event(Body::ToolRetried { operation_id: operation_id.into() });
            let commit = run.commit(&mut locked, &mut [retried])?;
            let details = CallDetails { retries: call.retries + 1, ..call.to_details() };
            Ok((commit, Dispatched { claim, operation: Operation(Arc::new(details)) }))
        }))
    }

    /// Records what an observer saw of the call's [`operation`](Self::operation), in one batch,
    /// and returns the call's new state: completed or parked. If the call was taken from a worker
    /// that may still be running it, only [`Observed::Happened`] is recorded.
    pub fn reconcile(&self, observed: Observed) -> I::Out<CallStatus> {
        if self.status == CallStatus::Indeterminate && !self.run.can_trust(&observed, self.seq) {
            return I::out(Pending::ready(Ok(self.status)));
        }
        let status = if observed.get_result().is_some() {
            CallStatus::Completed
        } else {
            CallStatus::Parked
        };
        let call = self.clone();
        I::out(self.run.submit(&mut [], move |run, _| {
            let id = call
                .operation_id
                .as_deref()
                .ok_or_else(|| call.build_status_error("reconciled"))?;
            let (details, _claim) = (call.to_details(), Claim::new(run, &call.call_id)?);
            Ok((run.stage(&mut build_observation(run, &details, id, &observed))?, status))
        }))
    }

    /// Closes the call with a result that came late, or that someone looked up. `note` says who
    /// or why. For a call to a keyed tool, this and the two methods below close its key too.
    pub fn settle(&self, result: impl Serialize, note: &str) -> I::Out<()> {
        self.settle_as(result, false, note)
    }

    /// Closes the call as failed.
    ///
    /// # Errors
    ///
    /// [`Error::SettleNeedsForce`] if the call was taken from a PostgreSQL worker whose lease had
    /// expired. That worker may only be paused, and its tool may yet take effect.
    pub fn settle_error(&self, error: impl Serialize, note: &str) -> I::Out<()> {
        self.settle_as(error, true, note)
    }

    /// Lets [`settle_error`](Self::settle_error) close a call that was taken from another worker.
    /// Make sure first that the worker has stopped.
    pub fn force(self) -> Self {
        OpenCall { is_forced: true, ..self }
    }

    fn check_not_taken_over(&self) -> Result<()> {
        let may_be_running = self.operation_id.is_some() && self.status != CallStatus::Paused;
        if may_be_running && self.run.is_taken_over(self.seq) {
            let (session, call_id) = (self.run.session.name().into(), self.call_id.clone());
            return Err(Error::SettleNeedsForce { session, call_id });
        }
        Ok(())
    }

    /// Closes the call with the [standard text](Unanswered::standard_text) for its state: that it
    /// never ran if that is certain, and otherwise that its outcome is unknown.
    pub fn settle_unknown(&self, note: &str) -> I::Out<()> {
        self.settle_as(self.standard_text(), true, note)
    }

    fn settle_as(&self, result: impl Serialize, is_error: bool, note: &str) -> I::Out<()> {
        let result = match Json::encode(&result) {
            Ok(result) => (result, is_error),
            Err(error) => return I::out(Pending::ready(Err(error.into()))),
        };
        // The standard text says only that the outcome is unknown.
        let checks_takeover =
            is_error && !self.is_forced && result.0 != Json::string(self.standard_text());
        if checks_takeover && let Err(error) = self.check_not_taken_over() {
            return I::out(Pending::ready(Err(error)));
        }
        let Some(key_session) = self.key_session.clone() else {
            return I::out(self.to_call().settle(self.status, result, note));
        };
        let (run, details) = (self.run.with_io::<Blocking>(), self.to_details());
        let (status, note) = (self.status, note.to_owned());
        self.run.session.execute(move |Session { log, .. }| {
            let _claim = Claim::new(&run, &details.call_id)?;
            let checked = run.session.lock()?.resolver.expect(
                &details.call_id,
                Some(details.seq),
                status,
                "settled",
            );
            checked.map_err(|refusal| Error::refused(run.session.name(), refusal))?;
            // The key comes first: after a crash in between, a retry finds the result there.
            let key = Session {
                lease: Arc::new(log.engine.acquire_session(&key_session, Duration::ZERO)?),
                log,
            };
            let last_run = key.lock()?.resolver.last_run().map(|name| Run::new(&key, name));
            for call in last_run.map_or(Ok(Vec::new()), |run| run.list_unanswered())? {
                if checks_takeover {
                    call.check_not_taken_over()?;
                }
                stage_settlement(
                    &call.run,
                    &call.to_details(),
                    call.status,
                    result.clone(),
                    &note,
                )?
                .wait()?;
            }
            stage_settlement(&run, &details, status, result, &note)?.wait()
        })
    }
}

/// Builds the events that record what an observer saw of the operation `id`.
pub(crate) fn build_observation<'a, I: Io>(
    run: &'a Run<I>,
    details: &'a CallDetails,
    id: &'a str,
    observed: &'a Observed,
) -> Vec<Event<'a>> {
    let observation = match observed {
        Observed::Happened(_) | Observed::Failed(_) => Observation::MatchesExpectedState,
        Observed::Unchanged => Observation::MatchesPriorState,
        Observed::Diverged => Observation::Diverged,
        Observed::Unreadable => Observation::Unreadable,
    };
    let response = observed.get_result().map(|it| build_response(run, details, it, None));
    let disposition = if response.is_some() { Disposition::Completed } else { Disposition::Parked };
    let mut events = vec![run.event(Body::ToolReconciled { operation_id: id.into(), observation })];
    events.extend(response);
    events.push(run.event(Body::RecoveryDecided { operation_id: id.into(), disposition }));
    events
}
