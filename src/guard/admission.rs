//! Matches a request to a recorded call, or records a new one.

use super::action::{Action, CallResult, ClaimedCall, Continuation, Delay, UnknownCall};
use super::decision::Context;
use super::ledger::{Ledger, SharedSession};
use super::machine::{SETTLED_BY_GUARD, Step};
use super::obstacle::Obstacle;
use super::policy::{Driver, ToolPolicy};
use super::record::{CallRecord, RecordState, encode_provider};
use super::request::{CallRequest, Polling, Request};
use super::turn::{Turn, is_busy, is_running};
use super::writer::{commit_in_guard_run, select_run};
use crate::api::{Claim, Run};
use crate::engine::{LockedSession, make_call_ids_unique};
use crate::error::{Error, Result};
use crate::event::{Body, Event, Json, Mode, excerpt};
use crate::recovery::{EVIDENCE, Refusal, derive_operation_id};
use crate::runtime::PendingCommit;

/// What the ledger has for a request.
enum Match {
    /// The operation id is derived from a key, or is that of a pause that release 0.1.0 recorded.
    New {
        operation_id: Option<String>,
    },
    Finished(Box<CallRecord>),
    Unfinished(Box<CallRecord>),
}

impl Turn {
    /// Takes the first step of a call, or asks to wait if the call or the session is busy.
    pub(super) fn admit(&self, request: Box<Request>, mut polling: Polling) -> Result<Step> {
        let mut may_wait = true;
        match self.try_admit(&request, &mut may_wait) {
            Err(busy) if may_wait && is_busy(&busy) => {
                let duration = polling.get_next_delay(self.options.busy_timeout).ok_or(busy)?;
                let next = Continuation::Poll(request, polling);
                Ok((PendingCommit::ACKNOWLEDGED, Action::Wait(Delay { duration, next })))
            }
            step => step,
        }
    }

    fn try_admit(&self, request: &Request, may_wait: &mut bool) -> Result<Step> {
        let shared = self.get_shared()?;
        let session = self.acquire_session(&shared)?;
        let mut locked = session.lock()?;
        let mut ledger = self.lock_ledger(&shared, &locked)?;
        let (found, enclosing) = match request {
            Request::Begin { call, .. } if self.driver == Driver::Key => {
                (self.match_key(&ledger, call)?, &call.enclosing)
            }
            Request::Begin { call, .. } => (match_identity(&ledger, call), &call.enclosing),
            Request::Close { seq, enclosing, .. } => {
                let record = ledger
                    .find_by_seq(*seq)
                    .ok_or_else(|| Error::Conflict(self.session.clone()))?;
                (match_record(record), enclosing)
            }
        };
        match (&found, request) {
            (Match::Unfinished(record), _) if is_running(record, &session.lease) => {
                *may_wait = record.operation_id.as_ref().is_none_or(|id| !enclosing.contains(id));
                return Err(Error::CallRunning(record.call_id.clone()));
            }
            (Match::New { .. }, Request::Begin { policy, .. }) if self.driver != Driver::Key => {
                if self.seen_effect_count.lock().is_none() {
                    self.mark_history_read(&ledger, &session.lease)?;
                }
                if self.is_stale(&ledger) && policy.mode != Mode::ReplaySafe && !policy.is_keyed {
                    return Err(Error::StaleTurn(self.session.clone()));
                }
            }
            _ => {}
        }
        let effect_count = ledger.effect_count;
        drop(ledger);

        let run = select_run(&session, &locked);
        let step = match (found, request) {
            (Match::New { operation_id }, Request::Begin { call, policy }) => {
                self.dispatch(&run, &mut locked, &shared, call, *policy, operation_id)
            }
            (Match::Unfinished(record), Request::Begin { policy, .. }) => {
                let call = self.claim(&run, &shared, &record, Some(*policy), true)?;
                call.advance(&run, &mut locked, PendingCommit::ACKNOWLEDGED)
            }
            (Match::Unfinished(record), Request::Close { policy, .. }) => {
                let call = self.claim(&run, &shared, &record, *policy, false)?;
                call.advance(&run, &mut locked, PendingCommit::ACKNOWLEDGED)
            }
            (Match::Finished(record), _) => {
                Ok((commit_in_guard_run(&run, &mut locked, &mut Vec::new())?, self.replay(*record)))
            }
            (Match::New { .. }, Request::Close { .. }) => unreachable!("a record is never new"),
        };
        let own_effect_count =
            self.lock_ledger(&shared, &locked)?.effect_count.saturating_sub(effect_count);
        self.seen_effect_count.lock().iter_mut().for_each(|count| *count += own_effect_count);
        step
    }

    /// Every call in a key's session but the last has failed.
    fn match_key(&self, ledger: &Ledger, call: &CallRequest) -> Result<Match> {
        match ledger.records.last().filter(|it| !it.is_error || it.is_settled_as_unknown()) {
            None => {
                let operation_id = derive_operation_id(&self.session, ledger.records.len());
                Ok(Match::New { operation_id: Some(operation_id) })
            }
            Some(record) if record.args.canonical() == call.args.canonical() => {
                Ok(match_record(record))
            }
            Some(record) => Err(Error::KeyConflict {
                session: self.session.clone(),
                recorded: excerpt(record.args.text()),
                given: excerpt(call.args.text()),
            }),
        }
    }

    fn replay(&self, record: CallRecord) -> Action {
        if self.driver == Driver::Key && record.is_settled_as_unknown() {
            let CallRecord { call_id, tool, args, cause, .. } = record;
            let (session, obstacle) = (self.session.clone(), Obstacle::MayHaveRun(call_id.clone()));
            return Action::RaiseUnknown(UnknownCall {
                session,
                call_id,
                tool,
                args,
                cause,
                obstacle,
                is_settled: true,
            });
        }
        let result = record.result.unwrap_or(Json::NULL);
        Action::ReturnResult(CallResult {
            result,
            is_error: record.is_error,
            is_from_attempt: false,
        })
    }

    fn claim(
        &self,
        run: &Run,
        shared: &SharedSession,
        record: &CallRecord,
        policy: Option<ToolPolicy>,
        is_requested: bool,
    ) -> Result<Box<ClaimedCall>> {
        let max_retries = self.log.engine.max_retries;
        let call = ClaimedCall {
            claim: Claim::new(run, &record.call_id)?,
            details: record.to_details(),
            context: Context {
                driver: self.driver,
                policy,
                is_requested,
                retries_left: max_retries,
                max_crash_retries: max_retries,
                has_nested_effect: false,
                has_attempted: false,
                has_observed: false,
            },
            retry_delay: self.options.retry_delay,
            cause: record.cause.clone(),
        };
        shared
            .ledger
            .lock()
            .find_by_seq(record.seq)
            .into_iter()
            .for_each(|it| it.turn_id = Some(self.id));
        Ok(Box::new(call))
    }

    fn dispatch(
        &self,
        run: &Run,
        locked: &mut LockedSession<'_>,
        shared: &SharedSession,
        call: &CallRequest,
        policy: ToolPolicy,
        operation_id: Option<String>,
    ) -> Result<Step> {
        // A run cannot hold one operation id twice.
        let is_last_run = locked.resolver.is_last_run(run.name());
        let operation_id =
            operation_id.filter(|id| !(is_last_run && locked.resolver.has_operation(id)));
        let dispatch = Body::ToolDispatch {
            call_id: (&call.call_id).into(),
            tool: (&call.tool).into(),
            operation_id: operation_id.map(Into::into),
            args_digest: None,
            mode: Some(policy.get_dispatch_mode()),
        };
        let evidence = call
            .evidence
            .as_ref()
            .map(|data| Body::Custom { kind: EVIDENCE.into(), data: data.borrowed() });
        let rest = evidence.into_iter().chain([dispatch]).map(|body| run.event(body));
        let (commit, seq) = commit_call(run, locked, call, rest)?;
        let record = self.lock_ledger(shared, locked)?.find_by_seq(seq).cloned();
        let record = record.ok_or_else(|| {
            Error::refused(&self.session, Refusal::UnknownCall(call.call_id.clone()))
        })?;
        Ok((commit, self.claim(run, shared, &record, Some(policy), true)?.into_attempt()))
    }

    /// Records a call with `message` as its error, and no dispatch.
    pub(super) fn deny(&self, call: &CallRequest, message: &str) -> Result<PendingCommit> {
        let shared = self.get_shared()?;
        let session = self.acquire_session(&shared)?;
        let mut locked = session.lock()?;
        if self.is_stale(&*self.lock_ledger(&shared, &locked)?) {
            return Err(Error::StaleTurn(self.session.clone()));
        }
        let run = select_run(&session, &locked);
        let response = Body::ToolResponse {
            call_id: (&call.call_id).into(),
            tool: (&call.tool).into(),
            operation_id: None,
            result: Json::string(message),
            is_error: true,
            settled: Some(Json::string(SETTLED_BY_GUARD)),
        };
        let response = Event { hidden: true, ..run.event(response) };
        Ok(commit_call(&run, &mut locked, call, [response])?.0)
    }
}

fn match_identity(ledger: &Ledger, call: &CallRequest) -> Match {
    match call.identity.as_ref().and_then(|identity| ledger.find_by_identity(identity)) {
        Some(record) if record.state == RecordState::Paused && record.result.is_some() => {
            Match::New { operation_id: record.operation_id.clone() }
        }
        Some(record) if record.state != RecordState::NoEffect => match_record(record),
        _ => Match::New { operation_id: None },
    }
}

fn match_record(record: &CallRecord) -> Match {
    match record.result {
        Some(_) => Match::Finished(Box::new(record.clone())),
        None => Match::Unfinished(Box::new(record.clone())),
    }
}

/// Commits a new call and `rest` as one batch, and returns the call's `seq`.
fn commit_call<'a>(
    run: &'a Run,
    locked: &mut LockedSession<'_>,
    call: &'a CallRequest,
    rest: impl IntoIterator<Item = Event<'a>>,
) -> Result<(PendingCommit, u64)> {
    let body = Body::ToolCall {
        call_id: (&call.call_id).into(),
        tool: (&call.tool).into(),
        args: call.args.borrowed(),
    };
    let mut events =
        vec![Event { hidden: true, provider: Some(encode_provider(call)?), ..run.event(body) }];
    events.extend(rest);
    let is_new_run = !locked.resolver.is_last_run(run.name());
    if !is_new_run {
        make_call_ids_unique(locked, &mut events);
    }
    let commit = commit_in_guard_run(run, locked, &mut events)?;
    Ok((commit, events[usize::from(is_new_run)].seq))
}
