//! The transitions of a claimed call: each records what happened, and asks the table what is next.

use std::sync::Arc;
use std::time::Duration;

use super::action::{
    Action, Attempt, CallResult, ClaimedCall, Continuation, Delay, Probe, UnknownCall,
};
use super::decision::{Decision, decide, is_retryable};
use super::ledger::SharedSession;
use super::obstacle::Obstacle;
use super::outcome::{AttemptOutcome, Conclusion, format_error};
use super::policy::Driver;
use super::record::NO_EFFECT;
use super::writer::{commit, commit_in_guard_run, get_call_state, get_operation_id, link_key};
use crate::api::{
    CallDetails, Dispatched, Observed, Operation, Run, build_attempt_end, build_observation,
    build_response,
};
use crate::engine::LockedSession;
use crate::error::{Error, Result};
use crate::event::{Body, Event, Json, Mode};
use crate::fs;
use crate::recovery::{CallState, CallStatus};
use crate::runtime::{Io, PendingCommit};
use crate::storage::Durability;

/// The `settled` of a response that a guard has made up.
pub(super) const SETTLED_BY_GUARD: &str = "keelog guard";
const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// An action, which may be carried out once the commit is stored.
pub(super) type Step = (PendingCommit, Action);

fn build_event<'a, I: Io>(
    run: &'a Run<I>,
    details: &'a CallDetails,
    state: &CallState<'_>,
    conclusion: &'a Conclusion,
) -> Event<'a> {
    match conclusion {
        Conclusion::Completed { result, is_error, had_no_effect } => {
            let mut response = build_response(run, details, (result.borrowed(), *is_error), None);
            response.provider =
                (*had_no_effect && details.hidden).then(|| Json::trusted(NO_EFFECT));
            response
        }
        Conclusion::Paused => run.event(Body::ToolPaused { operation_id: get_operation_id(state) }),
        Conclusion::Unknown(cause) => run.event(build_attempt_end(&get_operation_id(state), cause)),
    }
}

impl<I: Io> Dispatched<I> {
    /// Records how the attempt ended, by the rules of a guard. Yields whether the call is complete.
    pub fn finish_attempt(self, outcome: AttemptOutcome) -> I::Out<bool> {
        I::out(self.claim.run.clone().submit(&mut [], move |run, _| {
            let (mut locked, Dispatched { claim: _claim, operation }) = (run.session.lock()?, self);
            let state = get_call_state(run, &locked, operation.call_id())?;
            let conclusion = outcome.conclude(&state);
            let events = &mut [build_event(run, &operation.0, &state, &conclusion)];
            let commit = commit(run, &mut locked, events, Durability::Immediate)?;
            run.record_if_late(&commit, &operation.0, &events[0]);
            Ok((commit, matches!(conclusion, Conclusion::Completed { .. })))
        }))
    }

    /// See [`Attempt::link_key`].
    pub fn link_key(&self, tool: &str, key: &str) -> Result<()> {
        link_key(&self.claim.run, self.operation.call_id(), tool, key)
    }
}

impl ClaimedCall {
    fn commit<'a>(
        &self,
        run: &'a Run,
        locked: &mut LockedSession<'_>,
        events: &mut Vec<Event<'a>>,
    ) -> Result<PendingCommit> {
        match self.context.driver {
            Driver::Recovery => commit(run, locked, events, Durability::Immediate),
            Driver::Turn(_) | Driver::Key => commit_in_guard_run(run, locked, events),
        }
    }

    pub(super) fn into_attempt(mut self: Box<Self>) -> Action {
        (self.context.has_attempted, self.cause) = (true, None);
        let operation = Operation(Arc::new(self.details.clone()));
        Action::Execute(Attempt { call: self, operation, is_entered: false.into() })
    }

    /// Takes the next step. `previous` is the last commit about the call.
    pub(super) fn advance(
        mut self: Box<Self>,
        run: &Run,
        locked: &mut LockedSession<'_>,
        previous: PendingCommit,
    ) -> Result<Step> {
        let state = get_call_state(run, locked, &self.details.call_id)?;
        let (operation_id, status) = (get_operation_id(&state), state.status);
        self.details.retries = state.retries;
        if self.has_nested_effect(run) {
            self.context.has_nested_effect = true;
        }
        let body = match decide(&state, &self.context) {
            Decision::Retry if self.context.has_attempted => return self.back_off(run, previous),
            Decision::Retry => {
                self.context.retries_left -= 1;
                self.details.retries += 1;
                Body::ToolRetried { operation_id }
            }
            Decision::Resume => Body::ToolResumed { operation_id },
            Decision::Dispatch => Body::ToolDispatch {
                call_id: self.details.call_id.clone().into(),
                tool: self.details.tool.clone().into(),
                operation_id: None,
                args_digest: None,
                mode: self.context.policy.map(|policy| policy.get_dispatch_mode()),
            },
            Decision::Observe => {
                let operation = Operation(Arc::new(self.details.clone()));
                return Ok((previous, Action::Observe(Probe { call: self, operation })));
            }
            Decision::Settle => return self.settle(run, locked, status),
            Decision::Leave(obstacle) => return Ok((previous, self.into_unknown(obstacle))),
        };
        let commit = self.commit(run, locked, &mut vec![run.event(body)])?;
        if self.details.operation_id.is_empty() {
            let state = get_call_state(run, locked, &self.details.call_id)?;
            self.details.operation_id = get_operation_id(&state).into();
        }
        Ok((commit, self.into_attempt()))
    }

    fn has_nested_effect(&self, run: &Run) -> bool {
        run.session.lease.find_attachment::<SharedSession>().is_some_and(|shared| {
            shared
                .ledger
                .lock()
                .find_by_seq(self.details.seq)
                .is_some_and(|it| it.has_nested_effect)
        })
    }

    fn back_off(mut self: Box<Self>, run: &Run, previous: PendingCommit) -> Result<Step> {
        // Without random bytes there is no jitter, which harms no promise.
        let [jitter] = fs::generate_random(&*run.session.log.engine.disk).unwrap_or_default();
        let longest = self.retry_delay.min(MAX_BACKOFF);
        let duration = longest.mul_f32(1.0 - f32::from(jitter) / 512.0);
        (self.retry_delay, self.context.has_attempted) = (longest * 2, false);
        Ok((previous, Action::Wait(Delay { duration, next: Continuation::Retry(self) })))
    }

    fn settle(
        &self,
        run: &Run,
        locked: &mut LockedSession<'_>,
        status: CallStatus,
    ) -> Result<Step> {
        let result = Json::string(status.get_standard_text_after(self.details.retries));
        let mut response =
            build_response(run, &self.details, (result.borrowed(), true), Some(SETTLED_BY_GUARD));
        response.provider =
            (status == CallStatus::DefinitelyNotDispatched).then(|| Json::trusted(NO_EFFECT));
        let commit = self.commit(run, locked, &mut vec![response])?;
        Ok((
            commit,
            Action::ReturnResult(CallResult { result, is_error: true, is_from_attempt: false }),
        ))
    }

    fn into_unknown(self: Box<Self>, obstacle: fn(String) -> Obstacle) -> Action {
        let ClaimedCall {
            claim,
            details: CallDetails { call_id, tool, args, .. },
            context,
            cause,
            ..
        } = *self;
        let obstacle = match &cause {
            Some(cause) if context.has_attempted => {
                Obstacle::OutcomeUnknown(call_id.clone(), cause.clone())
            }
            _ => obstacle(call_id.clone()),
        };
        let session = claim.run.session.name().into();
        Action::RaiseUnknown(UnknownCall {
            session,
            call_id,
            tool,
            args,
            cause,
            obstacle,
            is_settled: false,
        })
    }

    /// As [`advance`](Self::advance), for a caller that has not locked the session.
    pub(super) fn resume(self: Box<Self>) -> Result<Step> {
        let run = self.claim.run.clone();
        self.advance(&run, &mut run.session.lock()?, PendingCommit::ACKNOWLEDGED)
    }

    pub(super) fn finish_attempt(mut self: Box<Self>, mut outcome: AttemptOutcome) -> Result<Step> {
        let run = self.claim.run.clone();
        let mut locked = run.session.lock()?;
        let state = get_call_state(&run, &locked, &self.details.call_id)?;
        let has_nested_effect = self.has_nested_effect(&run);
        let is_harmless = !has_nested_effect
            && matches!(state.dispatch, Some((_, Mode::ReplaySafe)))
            && self.context.driver != Driver::Recovery;
        let is_cancelled = matches!(outcome, AttemptOutcome::Cancelled(_));
        match &outcome {
            AttemptOutcome::NoEffect(error) if has_nested_effect => {
                outcome = AttemptOutcome::Unknown(format_error(error));
            }
            AttemptOutcome::TimedOut(cause) if is_harmless => {
                outcome = AttemptOutcome::NoEffect(Json::string(cause))
            }
            AttemptOutcome::Unresolved(_) => self.context.retries_left = 0,
            _ => {}
        }
        let conclusion = outcome.conclude(&state);
        let mut events = vec![build_event(&run, &self.details, &state, &conclusion)];
        let commit = match self.commit(&run, &mut locked, &mut events) {
            Err(Error::Event(error)) if matches!(conclusion, Conclusion::Completed { .. }) => {
                drop(locked);
                let cause = format!("its result cannot be stored: {error}");
                return self.finish_attempt(AttemptOutcome::Unresolved(cause));
            }
            commit => commit?,
        };
        run.record_if_late(&commit, &self.details, &events[0]);
        drop(events);
        let action = match conclusion {
            Conclusion::Completed { result, is_error, .. } => {
                Action::ReturnResult(CallResult { result, is_error, is_from_attempt: true })
            }
            Conclusion::Paused => Action::Pause,
            Conclusion::Unknown(cause) => {
                self.cause = Some(cause);
                return match is_cancelled {
                    true => Ok((commit, self.into_unknown(Obstacle::MayHaveRun))),
                    false => self.advance(&run, &mut locked, commit),
                };
            }
        };
        // Nobody may see the call's new state while it still counts as running.
        drop(self);
        Ok((commit, action))
    }

    pub(super) fn finish_observation(mut self: Box<Self>, observed: &Observed) -> Result<Step> {
        let run = self.claim.run.clone();
        let mut locked = run.session.lock()?;
        let state = get_call_state(&run, &locked, &self.details.call_id)?;
        self.context.has_observed = true;
        // Parking is final, and would keep a later turn from retrying.
        let is_premature = observed.get_result().is_none() && is_retryable(&state, &self.context);
        if is_premature || !run.can_trust(observed, self.details.seq) {
            return self.advance(&run, &mut locked, PendingCommit::ACKNOWLEDGED);
        }
        let operation_id = get_operation_id(&state);
        let mut events = build_observation(&run, &self.details, &operation_id, observed);
        let commit = self.commit(&run, &mut locked, &mut events)?;
        drop(events);
        let Some((result, is_error)) = observed.get_result() else {
            return self.advance(&run, &mut locked, commit);
        };
        drop(self);
        let result = CallResult { result: result.into_owned(), is_error, is_from_attempt: false };
        Ok((commit, Action::ReturnResult(result)))
    }
}
