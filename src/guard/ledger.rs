//! The guarded calls of one session, folded from its events and cached with it.

use std::collections::BTreeSet;
use std::sync::Weak;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::duplicate::{Signature, SignatureIndex};
use super::record::{CallRecord, RecordState};
use crate::engine::SessionLease;
use crate::error::Result;
use crate::event::{Body, Event, Json, Mode};
use crate::recovery::{CallStatus, EVIDENCE};
use crate::storage::{BackendReader, SessionMetadata, SessionVersion};

/// The `kind` of the custom event that lists delivered calls, each as its run and its `call_id`.
pub(super) const DELIVERED: &str = "keelog.forget";
/// The `provider` of a `run_ended` with which release 0.1.0 marked every call as delivered.
const ALL_DELIVERED: &str = r#"{"guard":"all_stored"}"#;

/// Which of a session's guarded calls to list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum CallFilter {
    /// Every one.
    All,
    /// Those that are running, open or paused.
    Unfinished,
    /// Those that no [`append_history`](super::Guard::append_history) has named.
    Undelivered,
    /// Those that were dispatched in any mode but `replay_safe`.
    Effects,
    /// Those that never ran.
    Denied,
    /// Those that release 0.1.0 recorded.
    Legacy,
}

/// Changes with each event that changes what a model is shown of a session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HistoryVersion(pub u64, pub u64);

/// What the guards of one session share in a process.
#[derive(Default)]
pub(super) struct SharedSession {
    /// Locked after the session, if that is.
    pub ledger: Mutex<Ledger>,
    /// Alive while a call is claimed. Locked before the session.
    pub lease: Mutex<Weak<SessionLease>>,
}

/// Each set holds indexes of `records`.
#[derive(Default)]
pub(super) struct Ledger {
    pub version: SessionVersion,
    /// The back end's epoch when this was read.
    pub epoch: u64,
    pub records: Vec<CallRecord>,
    /// How often a tool that could have an effect was dispatched or resumed.
    pub effect_count: u64,
    last_visible_seq: u64,
    by_identity: HashMap<String, usize>,
    by_signature: SignatureIndex,
    /// By operation id, of the unfinished calls.
    by_operation: HashMap<String, usize>,
    /// By `call_id`, of the unfinished calls, which are all in the last run.
    by_call_id: HashMap<String, usize>,
    undelivered: BTreeSet<usize>,
    effects: BTreeSet<usize>,
    denied: BTreeSet<usize>,
    legacy: BTreeSet<usize>,
}

impl Ledger {
    /// Reads the events that it has not seen of the session `name`.
    pub(super) fn update(
        &mut self,
        reader: &(dyn BackendReader + 'static),
        name: &str,
        session: Option<&SessionMetadata>,
        epoch: u64,
    ) -> Result<()> {
        let last_seq = match (self.version, session) {
            (SessionVersion::Live { generation, last_seq }, Some(it))
                if generation == it.generation && epoch == self.epoch =>
            {
                last_seq
            }
            _ => 0,
        };
        if session.is_some_and(|it| last_seq >= it.last_seq) {
            return Ok(());
        }
        // If the read fails halfway, the next one starts from the beginning.
        let cached = std::mem::take(self);
        let claimed = cached.list(CallFilter::Unfinished, u64::MAX);
        let turn_ids = Vec::from_iter(claimed.map(|record| (record.seq, record.turn_id)));
        let mut ledger = if last_seq > 0 { cached } else { Ledger::default() };
        if let Some(session) = session {
            let mut events =
                reader.read_events(name, session, (last_seq + 1..=session.last_seq).into())?;
            while let Some((_, event)) = events.next_event()? {
                ledger.apply(&event);
            }
        }
        for (seq, turn_id) in turn_ids {
            ledger.find_by_seq(seq).into_iter().for_each(|record| record.turn_id = turn_id);
        }
        *self = Ledger { version: SessionVersion::from_metadata(session), epoch, ..ledger };
        Ok(())
    }

    pub(super) fn apply(&mut self, event: &Event<'_>) {
        let is_message =
            event.body.content().is_some() || matches!(event.body, Body::ToolCall { .. });
        if event.body.is_edit() || (is_message && !event.hidden) {
            self.last_visible_seq = event.seq;
        }
        let open_run = self.by_call_id.values().next().map(|index| &self.records[*index].run);
        if open_run.is_some_and(|run| *run != event.run)
            || matches!(event.body, Body::Forked { .. })
        {
            self.drop_unfinished();
        }
        match &event.body {
            Body::ToolCall { .. } => {
                CallRecord::from_event(event).into_iter().for_each(|it| self.insert(it))
            }
            Body::ToolDispatch { call_id, operation_id: Some(operation_id), mode, .. } => {
                let Some(&index) = self.by_call_id.get(&**call_id) else { return };
                self.by_operation.insert(operation_id.to_string(), index);
                self.records[index].operation_id.get_or_insert_with(|| operation_id.to_string());
                self.records[index].mode = *mode;
                self.count_effect(index);
            }
            Body::ToolResponse { call_id, operation_id, .. } => {
                let Some(index) = self.by_call_id.remove(&**call_id) else { return };
                self.by_operation.remove(operation_id.as_deref().unwrap_or_default());
                self.records[index].complete(event);
                if self.records[index].state == RecordState::Denied {
                    self.denied.insert(index);
                }
            }
            Body::ToolPaused { operation_id } => {
                self.update_operation(operation_id, |it| it.state = RecordState::Paused);
            }
            Body::ToolResumed { operation_id } => {
                let index = self.update_operation(operation_id, |it| it.state = RecordState::Open);
                index.into_iter().for_each(|index| self.count_effect(index));
            }
            Body::ToolRetried { operation_id } => {
                _ = self.update_operation(operation_id, |it| it.cause = None)
            }
            Body::ToolAttemptEnded { operation_id, cause } => {
                self.update_operation(operation_id, |it| {
                    it.cause = cause.as_str().map(String::from)
                });
            }
            Body::LogGap {} => {
                self.by_call_id.values().for_each(|it| self.records[*it].state = RecordState::Open);
            }
            Body::Custom { kind, data } if kind == EVIDENCE => {
                let call = self.records.last_mut().filter(|it| it.seq + 1 == event.seq);
                call.into_iter().for_each(|it| it.evidence = Some(data.clone().into_owned()));
            }
            Body::Custom { kind, data } if kind == DELIVERED => {
                let calls: BTreeSet<(String, String)> = data.decode().unwrap_or_default();
                self.deliver(|it| calls.contains(&(it.run.clone(), it.call_id.clone())));
            }
            Body::RunEnded { .. }
                if event.provider.as_ref().is_some_and(|it| it.text() == ALL_DELIVERED) =>
            {
                self.deliver(|_| true);
            }
            _ => {}
        }
    }

    fn insert(&mut self, record: CallRecord) {
        let index = self.records.len();
        self.by_identity.extend(record.identity.clone().map(|identity| (identity, index)));
        self.by_call_id.insert(record.call_id.clone(), index);
        self.undelivered.insert(index);
        self.legacy.extend(record.is_legacy.then_some(index));
        self.records.push(record);
    }

    fn update_operation(
        &mut self,
        id: &str,
        change: impl FnOnce(&mut CallRecord),
    ) -> Option<usize> {
        let index = *self.by_operation.get(id)?;
        change(&mut self.records[index]);
        Some(index)
    }

    fn count_effect(&mut self, mut index: usize) {
        if self.records[index].mode == Some(Mode::ReplaySafe) {
            return;
        }
        self.effect_count += 1;
        self.effects.insert(index);
        while let Some(&parent) =
            self.records[index].parent.as_ref().and_then(|id| self.by_operation.get(id))
            && parent < index
        {
            (self.records[parent].has_nested_effect, index) = (true, parent);
        }
    }

    /// A fork or a later run has left these calls behind, so they can get no response here.
    fn drop_unfinished(&mut self) {
        self.by_operation.clear();
        for (_, index) in self.by_call_id.drain() {
            let record = &mut self.records[index];
            record.state =
                if record.mode.is_none() { RecordState::NoEffect } else { RecordState::Completed };
            record.result = Some(Json::string(CallStatus::Indeterminate.standard_text()));
            (record.is_error, record.is_settled) = (true, true);
        }
    }

    fn deliver(&mut self, is_delivered: impl Fn(&CallRecord) -> bool) {
        self.undelivered.retain(|index| {
            let record = &mut self.records[*index];
            record.is_delivered = is_delivered(record);
            !record.is_delivered
        });
    }

    pub(super) fn get_history_version(&self) -> HistoryVersion {
        match self.version {
            SessionVersion::Live { generation, .. } if self.last_visible_seq > 0 => {
                HistoryVersion(generation.into(), self.last_visible_seq)
            }
            _ => HistoryVersion::default(),
        }
    }

    pub(super) fn find_by_identity(&self, identity: &str) -> Option<&CallRecord> {
        self.by_identity.get(identity).map(|index| &self.records[*index])
    }

    pub(super) fn find_by_signature(
        &mut self,
        signature: &Signature,
        before_seq: u64,
    ) -> Option<&CallRecord> {
        self.by_signature.find_latest(&self.records, signature, before_seq)
    }

    pub(super) fn find_by_seq(&mut self, seq: u64) -> Option<&mut CallRecord> {
        let index = self.records.binary_search_by_key(&seq, |record| record.seq).ok()?;
        Some(&mut self.records[index])
    }

    /// Returns the records before `before_seq` that match `filter`, latest first.
    pub(super) fn list(
        &self,
        filter: CallFilter,
        before_seq: u64,
    ) -> impl Iterator<Item = &CallRecord> {
        let end = self.records.partition_point(|record| record.seq < before_seq);
        let indexes: Box<dyn DoubleEndedIterator<Item = usize>> = match filter {
            CallFilter::All => Box::new(0..end),
            CallFilter::Unfinished => {
                let indexes = self.by_call_id.values().copied().filter(|index| *index < end);
                Box::new(BTreeSet::from_iter(indexes).into_iter())
            }
            CallFilter::Undelivered => Box::new(self.undelivered.range(..end).copied()),
            CallFilter::Effects => Box::new(self.effects.range(..end).copied()),
            CallFilter::Denied => Box::new(self.denied.range(..end).copied()),
            CallFilter::Legacy => Box::new(self.legacy.range(..end).copied()),
        };
        indexes.rev().map(|index| &self.records[index])
    }
}
