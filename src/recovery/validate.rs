//! Validates an event against the resolver's state before it is stored.

use std::borrow::Cow;

use super::call::Record;
use super::run::Run;
use super::{BlockReason, CallStatus, Reason, Refusal, Resolver};
use crate::event::{Body, Event, RunStatus};

/// What the log as a whole allows.
#[derive(Clone, Copy)]
pub(crate) struct ValidationLimits {
    pub max_retries: u32,
    pub has_open_gap: bool,
}

impl Resolver {
    /// Fills in the fields of a dispatch or a response that earlier events determine.
    #[inline(always)]
    pub(crate) fn complete(&self, event: &mut Event<'_>) {
        let Some(run) = self.runs.last() else { return };
        match &mut event.body {
            Body::ToolDispatch { call_id, args_digest, mode, .. } => {
                mode.get_or_insert_default();
                if args_digest.is_none() {
                    let call = run.record(call_id).and_then(|record| record.call);
                    *args_digest = call.map(|call| Cow::Owned(call.digest.into()));
                }
            }
            Body::ToolResponse { call_id, operation_id: id @ None, .. } => {
                let dispatch = run.record(call_id).and_then(|record| record.dispatch);
                *id = dispatch.map(|it| Cow::Owned(run.symbols[it.operation].as_str().into()));
            }
            _ => {}
        }
    }

    /// Whether `event` may come next.
    #[inline(always)]
    pub(crate) fn validate_event(
        &self,
        event: &Event<'_>,
        rules: ValidationLimits,
    ) -> Result<(), Refusal> {
        let run = self.runs.last().filter(|_| self.is_last_run(&event.run));
        if run.is_none() {
            self.check_new_run(&event.run)?;
        }
        match &event.body {
            Body::ToolDispatch { call_id, .. } => {
                let (run, record) = find_call(run, call_id)?;
                if !run.state.has_protocol
                    && record.decide(false).1 == Reason::LegacyDispatchUnknown
                {
                    return Err(Refusal::NoProtocol(call_id.to_string()));
                }
                expect_status(
                    run,
                    call_id,
                    record,
                    CallStatus::DefinitelyNotDispatched,
                    "dispatched",
                )?;
                self.check_can_execute(rules)
            }
            Body::ToolRetried { operation_id } => {
                check_retry(run, operation_id, rules.max_retries)?;
                self.check_can_execute(rules)
            }
            Body::ToolResumed { operation_id } => {
                expect_operation(run, operation_id, CallStatus::Paused, "resumed")?;
                self.check_can_execute(rules)
            }
            Body::ToolPaused { operation_id } => {
                expect_operation(run, operation_id, CallStatus::Indeterminate, "paused")
            }
            Body::ToolKeyed { operation_id, key_session } => {
                let (run, call_id, record) = find_operation(run, operation_id)?;
                if let Some(recorded) = record.key_session.map(|it| &run.symbols[it])
                    && recorded != key_session
                {
                    return Err(Refusal::KeyChanged {
                        call_id: call_id.into(),
                        recorded: recorded.to_string(),
                    });
                }
                expect_status(run, call_id, record, CallStatus::Indeterminate, "attempted")
            }
            Body::ToolAttemptEnded { operation_id, .. } => {
                expect_operation(run, operation_id, CallStatus::Indeterminate, "attempted")
            }
            Body::ToolResponse { call_id, .. } => {
                let (run, record) = find_call(run, call_id)?;
                if record.response.is_some() {
                    expect_status(
                        run,
                        call_id,
                        record,
                        CallStatus::Indeterminate,
                        "answered again",
                    )?;
                }
                if record.call.is_some_and(|call| call.hidden != event.hidden) {
                    return Err(Refusal::HiddenMismatch(call_id.to_string()));
                }
                Ok(())
            }
            Body::ToolReconciled { operation_id, .. } => {
                expect_operation(run, operation_id, CallStatus::Indeterminate, "reconciled")
            }
            Body::RunEnded { status: RunStatus::Completed } => run.map_or(Ok(()), check_completion),
            Body::Forked { .. } => Err(Refusal::ForkByAppend),
            edit if edit.is_edit() => self.check_edit(edit),
            _ => Ok(()),
        }
    }

    #[cold]
    fn check_new_run(&self, name: &str) -> Result<(), Refusal> {
        match self.last_run() {
            Some(last) if self.has_run(name) => {
                Err(Refusal::NotLastRun { run: name.into(), last: last.into() })
            }
            _ if let Some(block) = self.block() => Err(Refusal::Blocked(block)),
            _ => {
                let paused = self.runs.last().and_then(|it| it.find_call_in(&[CallStatus::Paused]));
                paused.map_or(Ok(()), |call_id| Err(Refusal::CallPaused(call_id.into())))
            }
        }
    }

    /// Whether the last run's call is still in the state that the caller saw.
    pub(crate) fn expect(
        &self,
        call_id: &str,
        seq: Option<u64>,
        expected: CallStatus,
        action: &'static str,
    ) -> Result<(), Refusal> {
        let (run, record) = find_call(self.runs.last(), call_id)?;
        if seq.is_some_and(|seq| seq != record.first_seq) {
            return Err(Refusal::CallDropped(call_id.into()));
        }
        expect_status(run, call_id, record, expected, action)
    }

    /// No tool runs on a history that cannot be trusted.
    fn check_can_execute(&self, rules: ValidationLimits) -> Result<(), Refusal> {
        use BlockReason::{DigestMismatch, LogGap, ToolRecoveryCorruption};
        if rules.has_open_gap {
            return Err(Refusal::GapNotAccepted);
        }
        match self.blocking_run() {
            Some((run, reason))
                if run + 1 < self.runs.len()
                    || matches!(reason, DigestMismatch | LogGap | ToolRecoveryCorruption) =>
            {
                self.block().map_or(Ok(()), |block| Err(Refusal::Blocked(block)))
            }
            _ => Ok(()),
        }
    }

    /// Applies an event that needs no history: one that is neither an edit nor a continuation.
    #[inline(always)]
    pub(crate) fn push(&mut self, event: &Event<'_>) -> Option<usize> {
        self.apply(event, event.seq)
    }

    /// Fails if the last applied event irreversibly corrupted its run or `record`.
    #[inline(always)]
    pub(crate) fn check_applied(&self, record: Option<usize>) -> Result<(), Refusal> {
        let Some(run) = self.runs.last() else { return Ok(()) };
        match run.state.fault {
            Some((seq, what)) if seq == run.state.last_seq => Err(Refusal::CorruptsRun(what)),
            _ if run.state.mismatch_at == Some(run.state.last_seq) => {
                Err(Refusal::StaleContinuation)
            }
            _ => record.map_or(Ok(()), |record| check_record(run, record, false)),
        }
    }

    /// At the end of a batch, each recovery bundle that it touched must be complete.
    pub(crate) fn check_bundle(&self, event: &Event<'_>) -> Result<(), Refusal> {
        let Some(run) = self.runs.last() else { return Ok(()) };
        let record = match &event.body {
            Body::ToolReconciled { operation_id, .. }
            | Body::RecoveryDecided { operation_id, .. } => run.owner(operation_id),
            Body::ToolResponse { call_id, .. } => run.index_of(call_id),
            _ => None,
        };
        let record = record.filter(|_| run.name == event.run);
        record.map_or(Ok(()), |record| check_record(run, record, true))
    }
}

fn check_record(run: &Run, index: usize, is_batch_end: bool) -> Result<(), Refusal> {
    let (call_id, record) = run.records.get_index(index).expect("an index from this run");
    match record.decide(run.state.has_protocol) {
        (_, Reason::RecoveryFactCorruption) if !is_batch_end => Ok(()),
        (CallStatus::Corruption, reason) => {
            Err(Refusal::CorruptsCall { call_id: call_id.to_string(), reason })
        }
        _ => Ok(()),
    }
}

#[cold]
fn check_retry(run: Option<&Run>, operation_id: &str, limit: u32) -> Result<(), Refusal> {
    let (run, call_id, record) = find_operation(run, operation_id)?;
    expect_status(run, call_id, record, CallStatus::Indeterminate, "retried")?;
    let mode = record.dispatch.map(|dispatch| dispatch.mode).unwrap_or_default();
    if !mode.allows_retry() {
        Err(Refusal::RetryForbidden { call_id: call_id.into(), mode })
    } else if record.count_crash_retries() >= limit {
        Err(Refusal::RetriesExhausted { call_id: call_id.into(), limit })
    } else {
        Ok(())
    }
}

#[cold]
fn check_completion(run: &Run) -> Result<(), Refusal> {
    let open = run.find_call_in(&CallStatus::OPEN);
    open.map_or(Ok(()), |call_id| Err(Refusal::CallOpen(call_id.into())))
}

fn find_call<'r>(run: Option<&'r Run>, call_id: &str) -> Result<(&'r Run, &'r Record), Refusal> {
    match run.and_then(|run| Some((run, run.record(call_id)?))) {
        Some((_, record)) if record.dropped => Err(Refusal::CallDropped(call_id.into())),
        found => found.ok_or_else(|| Refusal::UnknownCall(call_id.into())),
    }
}

fn find_operation<'r>(
    run: Option<&'r Run>,
    operation_id: &str,
) -> Result<(&'r Run, &'r str, &'r Record), Refusal> {
    let found = run.and_then(|run| {
        let (call_id, record) = run.records.get_index(run.owner(operation_id)?)?;
        Some((run, &**call_id, record))
    });
    match found {
        Some((_, call_id, record)) if record.dropped => Err(Refusal::CallDropped(call_id.into())),
        found => found.ok_or_else(|| Refusal::UnknownOperation(operation_id.into())),
    }
}

#[cold]
fn expect_operation(
    run: Option<&Run>,
    operation_id: &str,
    expected: CallStatus,
    action: &'static str,
) -> Result<(), Refusal> {
    let (run, call_id, record) = find_operation(run, operation_id)?;
    expect_status(run, call_id, record, expected, action)
}

fn expect_status(
    run: &Run,
    call_id: &str,
    record: &Record,
    expected: CallStatus,
    action: &'static str,
) -> Result<(), Refusal> {
    match run.status(record) {
        status if status == expected => Ok(()),
        status => Err(Refusal::WrongStatus { call_id: call_id.into(), status, action }),
    }
}
