//! The scan of one run: each event goes to its call's record, in constant time.

use std::num::NonZero;

use super::call::{Call, Dispatch, Record, Response, Symbol};
use super::collections::{Map, NAME_BYTES, Name, Set};
use super::{BlockReason, CallStatus, Reason};
use crate::event::{Body, Digest, Event, Mode, PROTOCOL, RunStatus};

/// The part of a run's state that is small enough to copy before each batch.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RunState {
    pub first_seq: u64,
    pub last_seq: u64,
    /// It began with a `run_started`.
    pub started: bool,
    /// That event promised to record every dispatch.
    pub has_protocol: bool,
    pub ended_at: Option<u64>,
    /// The last event that counts is `run_ended` / `completed`.
    pub completed: bool,
    /// This run has had only edits and custom events since a fork inherited it.
    pub inherited: bool,
    pub gap_open: bool,
    /// A `continues` here is not the history before it.
    pub mismatch_at: Option<u64>,
    /// The latest fault of the run itself.
    pub fault: Option<(u64, &'static str)>,
    /// How many records are in each `CallStatus`.
    pub status_counts: [u32; 6],
    pub has_visible_response_to_hidden_call: bool,
    /// Visible calls with no visible response.
    pub unanswered: u32,
    /// How many of those come after every other visible event.
    pub trailing: u32,
}

#[derive(Debug, Default)]
pub(super) struct Run {
    pub name: Name,
    pub state: RunState,
    pub records: Map<Name, Record>,
    pub symbols: Set<Name>,
    owners: Map<Symbol, usize>,
    ids: Set<Name>,
    /// Each record as it was before a change, while a batch may yet be refused.
    pub undo: Option<Vec<(usize, Record)>>,
}

#[derive(Clone, Copy)]
pub(super) struct RunMark {
    state: RunState,
    lengths: [usize; 4],
}

impl Run {
    pub(super) fn new(name: &str) -> Self {
        Run { name: name.into(), ..Run::default() }
    }

    pub(super) fn estimate_heap_bytes(&self) -> usize {
        let record_count = self.records.capacity() + self.undo.as_ref().map_or(0, Vec::capacity);
        let name_count = self.records.capacity()
            + self.symbols.capacity()
            + self.owners.capacity()
            + self.ids.capacity();
        record_count * size_of::<Record>() + name_count * NAME_BYTES
    }

    pub(super) fn count(&self, status: CallStatus) -> u32 {
        self.state.status_counts[status as usize]
    }

    pub(super) fn has_unsettled(&self) -> bool {
        self.count(CallStatus::Indeterminate) + self.count(CallStatus::Parked) > 0
    }

    pub(super) fn status(&self, record: &Record) -> CallStatus {
        record.decide(self.state.has_protocol).0
    }

    pub(super) fn index_of(&self, call_id: &str) -> Option<usize> {
        // Most events are about the latest call.
        match self.records.last() {
            Some((latest, _)) if latest == call_id => Some(self.records.len() - 1),
            _ => self.records.get_index_of(call_id),
        }
    }

    pub(super) fn record(&self, call_id: &str) -> Option<&Record> {
        self.index_of(call_id).map(|index| &self.records[index])
    }

    pub(super) fn owner(&self, operation_id: &str) -> Option<usize> {
        self.owners.get(&self.symbols.get_index_of(operation_id)?).copied()
    }

    /// The first row that matches wins.
    pub(super) fn block(&self) -> Option<BlockReason> {
        let state = &self.state;
        Some(if state.mismatch_at.is_some() {
            BlockReason::DigestMismatch
        } else if state.fault.is_some() || self.count(CallStatus::Corruption) > 0 {
            BlockReason::ToolRecoveryCorruption
        } else if state.gap_open {
            BlockReason::LogGap
        } else if self.has_unsettled() {
            BlockReason::ToolRecoveryUnsettled
        } else if state.has_visible_response_to_hidden_call {
            BlockReason::ProviderReplayUnsupported
        } else if state.unanswered > state.trailing {
            BlockReason::ProviderReplayNonSuffixGap
        } else {
            return None;
        })
    }

    #[cold]
    pub(super) fn set_fault(&mut self, seq: u64, description: &'static str) {
        self.state.fault = Some((seq, description));
    }

    /// Applies `event`, and returns the index of its call record.
    #[inline(always)]
    pub(super) fn scan(&mut self, event: &Event<'_>, seq: u64) -> Option<usize> {
        let is_first = self.state.first_seq == 0;
        if is_first {
            std::hint::cold_path();
            self.state.first_seq = seq;
        }
        self.state.last_seq = seq;
        if event.id.as_ref().is_some_and(|id| !self.ids.insert((**id).into())) {
            self.set_fault(seq, "its id was already used in the run");
            return None;
        }
        if !event.body.is_edit() && !matches!(event.body, Body::Custom { .. }) {
            self.state.completed =
                matches!(event.body, Body::RunEnded { status: RunStatus::Completed });
            self.state.inherited = false;
        }
        match &event.body {
            Body::RunStarted { protocol, .. } => {
                self.scan_run_started(protocol.as_deref(), is_first, seq)
            }
            Body::RunEnded { .. } => self.state.ended_at = Some(seq),
            Body::LogGap {} => {
                self.state.gap_open = true;
                self.update_undispatched(|record| record.before_gap = !record.dropped);
                // Its `tool_resumed` may be among the lost events.
                self.update_paused(|record| record.is_paused = false);
            }
            Body::GapAccepted { .. } => self.state.gap_open = false,
            Body::UserMessage { .. } | Body::AssistantMessage { .. } | Body::Custom { .. } => {}
            _ => return self.scan_tool_event(event, seq),
        }
        None
    }

    #[cold]
    fn scan_run_started(&mut self, protocol: Option<&str>, is_first: bool, seq: u64) {
        self.state.started |= is_first;
        match protocol {
            None => {}
            Some(PROTOCOL) if is_first => self.state.has_protocol = true,
            Some(PROTOCOL) => self.set_fault(seq, "only a run's first event may name a protocol"),
            Some(_) => self.set_fault(seq, "its protocol is unknown"),
        }
    }

    #[inline(never)]
    fn scan_tool_event(&mut self, event: &Event<'_>, seq: u64) -> Option<usize> {
        match &event.body {
            Body::ToolCall { call_id, tool, args } => {
                let call = Call { seq, digest: Digest::of_call(tool, args), hidden: event.hidden };
                Some(self.scan_call(call_id, tool, call))
            }
            Body::ToolDispatch {
                call_id,
                tool,
                operation_id: Some(operation_id),
                args_digest: Some(args_digest),
                mode: Some(mode),
            } => Some(self.scan_dispatch(call_id, tool, operation_id, args_digest, *mode)),
            Body::ToolDispatch { .. } => {
                self.set_fault(seq, "a dispatch needs operation_id, args_digest and mode");
                None
            }
            Body::ToolResponse { call_id, tool, operation_id, settled, .. } => {
                let latest = self.symbols.len().checked_sub(1);
                let operation = operation_id.as_ref().map(|id| self.intern_symbol(id, latest));
                let response = Response { seq, operation, settled: settled.is_some() };
                Some(self.scan_response(call_id, tool, response))
            }
            Body::ToolRetried { operation_id } => {
                let index = self.owner(operation_id)?;
                self.update_current_record(index, |record| {
                    record.retries = record.retries.saturating_add(1);
                    (record.attempt_ended_at, record.is_paused) = (None, false);
                });
                Some(index)
            }
            Body::ToolPaused { operation_id } => {
                self.update_by_operation(operation_id, |it| it.is_paused = true)
            }
            Body::ToolResumed { operation_id } => {
                self.update_by_operation(operation_id, |it| it.is_paused = false)
            }
            Body::ToolAttemptEnded { operation_id, .. } => {
                self.update_by_operation(operation_id, |it| {
                    let is_first = it.attempt_ended_at.is_none();
                    it.ended_attempt_count = it.ended_attempt_count.saturating_add(is_first.into());
                    it.attempt_ended_at = NonZero::new(seq);
                })
            }
            Body::ToolKeyed { operation_id, key_session } => {
                let symbol = self.intern_symbol(key_session, None);
                self.update_by_operation(operation_id, |it| it.key_session = Some(symbol))
            }
            Body::ToolReconciled { operation_id, observation } => {
                self.update_by_operation(operation_id, |it| {
                    it.has_duplicate_recovery_event |=
                        it.reconciled.replace((seq, *observation)).is_some();
                })
            }
            Body::RecoveryDecided { operation_id, disposition } => {
                self.update_by_operation(operation_id, |it| {
                    it.has_duplicate_recovery_event |=
                        it.decided.replace((seq, *disposition)).is_some();
                })
            }
            _ => None,
        }
    }

    fn scan_call(&mut self, call_id: &str, tool: &str, call: Call) -> usize {
        let (index, tool, _) = self.get_or_insert_record(call_id, tool);
        self.update_current_record(index, |record| {
            if record.call.is_some() {
                return record.add_fault(Reason::DuplicateCall);
            }
            record.call = Some(call);
            if tool != record.tool {
                record.add_fault(Reason::IdentityConflict);
            }
        });
        index
    }

    fn scan_dispatch(
        &mut self,
        call_id: &str,
        tool: &str,
        id: &str,
        digest: &str,
        mode: Mode,
    ) -> usize {
        let (index, tool, is_new) = self.get_or_insert_record(call_id, tool);
        if self.records[index].dispatch.is_some() {
            self.update_current_record(index, |record| record.add_fault(Reason::DuplicateDispatch));
            return index;
        }
        let operation = self.symbols.insert_full(id.into()).0;
        let dispatch = Some(Dispatch { seq: self.state.last_seq, operation, mode });
        let owner = *self.owners.entry(operation).or_insert(index);
        if owner != index {
            self.update_current_record(owner, |record| {
                record.add_fault(Reason::DuplicateOperation)
            });
        }
        self.update_current_record(index, |record| {
            if is_new || std::mem::take(&mut record.dropped) {
                record.dispatch = dispatch;
                record.add_fault(Reason::EventOrderConflict);
            }
            if owner != index {
                return record.add_fault(Reason::DuplicateOperation);
            }
            record.dispatch = dispatch;
            if tool != record.tool {
                record.add_fault(Reason::IdentityConflict);
            }
            if record.call.is_some_and(|call| !call.digest.matches(digest)) {
                record.add_fault(Reason::CanonicalArgsHashConflict);
            }
            if let Some(response) = record.response {
                record.add_fault(Reason::EventOrderConflict);
                if response.operation != Some(operation) {
                    record.add_fault(Reason::IdentityConflict);
                }
            }
        });
        index
    }

    fn scan_response(&mut self, call_id: &str, tool: &str, response: Response) -> usize {
        let (index, tool, is_new) = self.get_or_insert_record(call_id, tool);
        self.update_current_record(index, |record| {
            if record.response.is_some() {
                return record.add_fault(Reason::DuplicateResponse);
            }
            record.response = Some(response);
            if is_new || std::mem::take(&mut record.dropped) {
                return record.add_fault(Reason::OrphanResponse);
            }
            let is_of_other_operation = record
                .dispatch
                .is_some_and(|existing| response.operation != Some(existing.operation));
            if tool != record.tool || record.call.is_none() || is_of_other_operation {
                record.add_fault(Reason::IdentityConflict);
            }
        });
        index
    }

    fn update_by_operation(
        &mut self,
        operation_id: &str,
        add: impl FnOnce(&mut Record),
    ) -> Option<usize> {
        let owner = self.owner(operation_id);
        match owner {
            Some(index) => self.update_current_record(index, add),
            None => self.set_fault(self.state.last_seq, "no dispatch has its operation_id"),
        }
        owner
    }

    /// Skips the hash lookup if `hint` is the symbol of `name`.
    fn intern_symbol(&mut self, name: &str, hint: Option<Symbol>) -> Symbol {
        let known = hint.filter(|it| self.symbols[*it] == name);
        let known = known.or_else(|| self.symbols.get_index_of(name));
        known.unwrap_or_else(|| self.symbols.insert_full(name.into()).0)
    }

    /// The record of `call_id`, the symbol of `tool`, and whether the record is new.
    fn get_or_insert_record(&mut self, call_id: &str, tool: &str) -> (usize, Symbol, bool) {
        let tool = self.intern_symbol(tool, self.records.last().map(|(_, latest)| latest.tool));
        if let Some(index) = self.index_of(call_id) {
            return (index, tool, false);
        }
        let record = Record { tool, first_seq: self.state.last_seq, ..Record::default() };
        self.state.status_counts[self.status(&record) as usize] += 1;
        // Many runs have one call, and a record is large.
        self.records.reserve_exact(usize::from(self.records.is_empty()));
        (self.records.insert_full(call_id.into(), record).0, tool, true)
    }

    /// A change that the current event makes to its own record.
    fn update_current_record(&mut self, index: usize, change: impl FnOnce(&mut Record)) {
        let seq = self.state.last_seq;
        self.update_record(index, |record| {
            record.last_seq = seq;
            change(record);
            record.dropped &= record.fault.is_none();
        });
    }

    /// Every change to a record comes through here, which keeps `status_counts` and `undo` consistent.
    pub(super) fn update_record(&mut self, index: usize, change: impl FnOnce(&mut Record)) {
        let Run { state, records, undo, .. } = self;
        let record = &mut records[index];
        if let Some(undo) = undo {
            undo.push((index, *record));
        }
        state.status_counts[record.decide(state.has_protocol).0 as usize] -=
            u32::from(!record.dropped);
        change(record);
        state.status_counts[record.decide(state.has_protocol).0 as usize] +=
            u32::from(!record.dropped);
    }

    /// Changes each call that has neither a dispatch nor a response.
    #[cold]
    pub(super) fn update_undispatched(&mut self, change: impl Fn(&mut Record)) {
        for index in 0..self.records.len() {
            if let Record { call: Some(_), dispatch: None, response: None, .. } =
                self.records[index]
            {
                self.update_record(index, &change);
            }
        }
    }

    #[cold]
    pub(super) fn update_paused(&mut self, change: impl Fn(&mut Record)) {
        for index in 0..self.records.len() {
            if self.status(&self.records[index]) == CallStatus::Paused {
                self.update_record(index, &change);
            }
        }
    }

    /// Returns the first call that is in one of `statuses`.
    pub(super) fn find_call_in(&self, statuses: &[CallStatus]) -> Option<&str> {
        if statuses.iter().all(|status| self.count(*status) == 0) {
            return None;
        }
        let mut records = self.records.iter();
        let found = records.find(|(_, it)| !it.dropped && statuses.contains(&self.status(it)));
        found.map(|(call_id, _)| &**call_id)
    }

    #[inline(always)]
    pub(super) fn mark(&mut self) -> RunMark {
        self.undo.get_or_insert_default().clear();
        let lengths = [self.records.len(), self.symbols.len(), self.owners.len(), self.ids.len()];
        RunMark { state: self.state, lengths }
    }

    pub(super) fn roll_back(&mut self, mark: RunMark) {
        for (index, record) in self.undo.take().into_iter().flatten().rev() {
            self.records[index] = record;
        }
        let [records, symbols, owners, ids] = mark.lengths;
        self.records.truncate(records);
        self.symbols.truncate(symbols);
        self.owners.truncate(owners);
        self.ids.truncate(ids);
        self.state = mark.state;
    }
}
