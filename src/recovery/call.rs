//! What a run holds about one `call_id`, and the table that decides its state.

use std::num::NonZero;

use crate::event::{Digest, Disposition, Mode, Observation, string_enum};

string_enum! {
    /// The state of a tool call.
    CallStatus {
        /// Its result is in the log.
        Completed = "completed",
        /// It did not run.
        DefinitelyNotDispatched = "definitely_not_dispatched",
        /// It may have run.
        Indeterminate = "indeterminate",
        /// It may have run, and its observer could not confirm that it did.
        Parked = "parked",
        /// Its events contradict each other.
        Corruption = "corruption",
        /// Its tool has stopped to wait for an answer, and may be resumed.
        Paused = "paused",
    }
}

string_enum! {
    /// The evidence for a call's state.
    Reason {
        /// Two calls share a `call_id`.
        DuplicateCall = "duplicate_call",
        /// Two dispatches share an `operation_id`.
        DuplicateOperation = "duplicate_operation",
        /// The call has two dispatches.
        DuplicateDispatch = "duplicate_dispatch",
        /// The call has two responses.
        DuplicateResponse = "duplicate_response",
        /// A response has no call before it.
        OrphanResponse = "orphan_response",
        /// The dispatch's `args_digest` is not that of the call.
        CanonicalArgsHashConflict = "canonical_args_hash_conflict",
        /// The events disagree on the tool or the `operation_id`.
        IdentityConflict = "identity_conflict",
        /// The events are out of order.
        EventOrderConflict = "event_order_conflict",
        /// A dispatch has no call.
        OrphanDispatch = "orphan_dispatch",
        /// The observation and the decision about it do not fit together.
        RecoveryFactCorruption = "recovery_fact_corruption",
        /// A person, a policy or a late result closed the call.
        Settled = "settled",
        /// An observer found the effect.
        RecoveryBundleCompleted = "recovery_bundle_completed",
        /// An observer found the world as it was before the call.
        ReconcileMatchesPriorState = "reconcile_matches_prior_state",
        /// An observer found the world changed in some other way.
        ReconcileDiverged = "reconcile_diverged",
        /// An observer could not look.
        ReconcileUnreadable = "reconcile_unreadable",
        /// The response is there.
        MatchingResponse = "matching_response",
        /// The tool was started, and no result was recorded.
        DispatchWithoutResponse = "dispatch_without_response",
        /// Its dispatch may be among lost events.
        LogGap = "log_gap",
        /// The run records every dispatch, and has none for this call.
        NewProtocolBeforeDispatch = "new_protocol_before_dispatch",
        /// The run was recorded without dispatches.
        LegacyDispatchUnknown = "legacy_dispatch_unknown",
        /// The tool's last attempt ended in a pause.
        ToolPaused = "tool_paused",
    }
}

impl CallStatus {
    /// The states of a call that still needs a result.
    pub(super) const OPEN: [CallStatus; 4] =
        [Self::DefinitelyNotDispatched, Self::Indeterminate, Self::Parked, Self::Paused];
}

/// What decides whether a call's tool may run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CallState<'a> {
    pub status: CallStatus,
    /// Its operation id and its mode.
    pub dispatch: Option<(&'a str, Mode)>,
    pub retries: u32,
    /// See [`Record::count_crash_retries`].
    pub crash_retries: u32,
    pub key_session: Option<&'a str>,
}

/// A tool name or operation id, as its index in the run's symbol table.
pub(super) type Symbol = usize;

#[derive(Clone, Copy, Debug)]
pub(super) struct Call {
    pub seq: u64,
    pub digest: Digest,
    pub hidden: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Dispatch {
    pub seq: u64,
    pub operation: Symbol,
    pub mode: Mode,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Response {
    pub seq: u64,
    pub operation: Option<Symbol>,
    pub settled: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Record {
    pub tool: Symbol,
    pub first_seq: u64,
    pub last_seq: u64,
    pub call: Option<Call>,
    pub dispatch: Option<Dispatch>,
    pub response: Option<Response>,
    pub reconciled: Option<(u64, Observation)>,
    pub decided: Option<(u64, Disposition)>,
    /// A second observation or decision was attached.
    pub has_duplicate_recovery_event: bool,
    /// The most severe fault so far: `Reason` lists them in that order.
    pub fault: Option<Reason>,
    pub retries: u32,
    /// How many attempts have a `tool_attempt_ended`.
    pub ended_attempt_count: u32,
    /// The `seq` of the last attempt's `tool_attempt_ended`.
    pub attempt_ended_at: Option<NonZero<u64>>,
    /// The session that its `tool_keyed` names.
    pub key_session: Option<Symbol>,
    pub is_paused: bool,
    pub before_gap: bool,
    /// A visible response names this call.
    pub answered: bool,
    /// It was undispatched when a rewind or a fork dropped it, or paused when a fork did.
    pub dropped: bool,
}

impl Record {
    pub(super) fn add_fault(&mut self, fault: Reason) {
        self.fault = Some(self.fault.map_or(fault, |existing| existing.min(fault)));
    }

    /// Returns the retries, less the attempts that are known not to have killed their process.
    pub(super) fn count_crash_retries(&self) -> u32 {
        self.retries.saturating_sub(self.ended_attempt_count)
    }

    /// The first row that matches wins.
    pub(super) fn decide(&self, run_has_protocol: bool) -> (CallStatus, Reason) {
        use CallStatus::{Completed, Corruption, DefinitelyNotDispatched, Indeterminate};
        match self {
            Record { call: None, dispatch: Some(_), .. } => (Corruption, Reason::OrphanDispatch),
            Record { call: None, .. } => (Corruption, Reason::OrphanResponse),
            Record { fault: Some(fault), .. } => (Corruption, *fault),
            Record { response: Some(Response { settled: true, .. }), .. } => {
                (Completed, Reason::Settled)
            }
            Record { reconciled: Some(_), .. } | Record { decided: Some(_), .. } => {
                self.decide_bundle().unwrap_or((Corruption, Reason::RecoveryFactCorruption))
            }
            Record { response: Some(_), .. } => (Completed, Reason::MatchingResponse),
            Record { is_paused: true, .. } => (CallStatus::Paused, Reason::ToolPaused),
            Record { dispatch: Some(_), .. } => (Indeterminate, Reason::DispatchWithoutResponse),
            Record { before_gap: true, .. } => (Indeterminate, Reason::LogGap),
            _ if run_has_protocol => (DefinitelyNotDispatched, Reason::NewProtocolBeforeDispatch),
            _ => (Indeterminate, Reason::LegacyDispatchUnknown),
        }
    }

    fn decide_bundle(&self) -> Option<(CallStatus, Reason)> {
        use {CallStatus::Parked as Park, Disposition::*, Observation::*};
        let ((observed_at, observation), (decided_at, disposition)) =
            (self.reconciled?, self.decided?);
        if self.has_duplicate_recovery_event || decided_at < observed_at {
            return None;
        }
        match (disposition, observation, self.response) {
            (Completed, MatchesExpectedState, Some(response))
                if (observed_at..decided_at).contains(&response.seq) =>
            {
                Some((CallStatus::Completed, Reason::RecoveryBundleCompleted))
            }
            (Parked, MatchesPriorState, None) => Some((Park, Reason::ReconcileMatchesPriorState)),
            (Parked, Diverged, None) => Some((Park, Reason::ReconcileDiverged)),
            (Parked, Unreadable, None) => Some((Park, Reason::ReconcileUnreadable)),
            _ => None,
        }
    }
}
