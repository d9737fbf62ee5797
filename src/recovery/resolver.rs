//! The state of a session: its runs, and the events that a model is shown.

use super::call::CallState;
use super::collections::{NAME_BYTES, Name, Set};
use super::run::{Run, RunMark};
use super::{Block, BlockReason, CallStatus};
use crate::event::{Body, Event};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// An anchor that a summary retains.
    System,
    /// A point that a model can continue from.
    Anchor,
    /// Replayed only if an anchor follows, or the run completed.
    Reply,
    /// The same, and only if its record is answered.
    Call(usize),
    Summary,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct VisibleEvent {
    pub seq: u64,
    /// Its position in the replay: `seq`, or the last event that a summary covers.
    pub position: u64,
    pub run: usize,
    pub role: Role,
    pub replaced_by: Option<u64>,
}

/// Decides what a session's events mean, one event at a time.
#[derive(Debug, Default)]
pub(crate) struct Resolver {
    pub(super) runs: Vec<Run>,
    run_names: Set<Name>,
    /// In the order of the replay.
    pub(super) visible: Vec<VisibleEvent>,
    /// The first run that blocks, of those that are no longer the last.
    closed_block: Option<usize>,
    pub(super) has_gap: bool,
}

/// A state to go back to if a batch is refused. It cannot undo an edit.
pub(crate) struct Mark {
    runs: usize,
    run_names: usize,
    visible: usize,
    last_run: Option<RunMark>,
    closed_block: Option<usize>,
    has_gap: bool,
}

impl Resolver {
    #[inline]
    pub(crate) fn last_seq(&self) -> u64 {
        self.runs.last().map_or(0, |run| run.state.last_seq)
    }

    #[inline]
    pub(crate) fn last_run(&self) -> Option<&str> {
        self.runs.last().map(|run| &*run.name)
    }

    #[inline]
    pub(crate) fn is_last_run(&self, name: &str) -> bool {
        self.last_run() == Some(name)
    }

    pub(crate) fn estimate_heap_bytes(&self) -> usize {
        let runs = self.runs.capacity() * size_of::<Run>() + self.run_names.capacity() * NAME_BYTES;
        let calls: usize = self.runs.iter().map(Run::estimate_heap_bytes).sum();
        runs + calls + self.visible.capacity() * size_of::<VisibleEvent>()
    }

    pub(crate) fn has_run(&self, name: &str) -> bool {
        self.run_names.contains(name)
    }

    /// Whether the last run has a call with this id.
    pub(crate) fn has_call(&self, call_id: &str) -> bool {
        self.runs.last().is_some_and(|run| run.records.contains_key(call_id))
    }

    pub(crate) fn has_operation(&self, operation_id: &str) -> bool {
        self.runs.last().is_some_and(|run| run.owner(operation_id).is_some())
    }

    /// Whether that call has a dispatch or a response.
    pub(crate) fn has_dispatch_or_response(&self, call_id: &str) -> bool {
        let record = self.runs.last().and_then(|run| run.record(call_id));
        record.is_some_and(|record| record.dispatch.is_some() || record.response.is_some())
    }

    /// The id and the tool of each call in the last run that has no response, latest first.
    pub(crate) fn calls_without_result(&self) -> impl Iterator<Item = (&str, &str)> {
        self.runs.last().into_iter().flat_map(|run| {
            let records = run.records.iter().rev();
            let records = records.filter(|(_, it)| it.response.is_none() && !it.dropped);
            let records = records.take(self.count_open_calls());
            records.map(|(call_id, record)| (&**call_id, &*run.symbols[record.tool]))
        })
    }

    /// How many calls of the last run still need a result.
    pub(crate) fn count_open_calls(&self) -> usize {
        let count = |run: &Run| CallStatus::OPEN.iter().map(|it| run.count(*it) as usize).sum();
        self.runs.last().map_or(0, count)
    }

    /// Returns a call of the last run that has no result, and may have had an effect.
    pub(crate) fn find_call_in_progress(&self) -> Option<&str> {
        use CallStatus::{Indeterminate, Parked, Paused};
        self.runs.last()?.find_call_in(&[Indeterminate, Parked, Paused])
    }

    /// Returns the state of a call of the last run.
    pub(crate) fn get_call_state(&self, call_id: &str) -> Option<CallState<'_>> {
        let run = self.runs.last()?;
        let record = run.record(call_id).filter(|record| !record.dropped)?;
        Some(CallState {
            status: run.status(record),
            dispatch: record.dispatch.map(|it| (&*run.symbols[it.operation], it.mode)),
            retries: record.retries,
            crash_retries: record.count_crash_retries(),
            key_session: record.key_session.map(|it| &*run.symbols[it]),
        })
    }

    /// How many calls the last run has.
    pub(crate) fn calls(&self) -> usize {
        self.runs.last().map_or(0, |run| run.records.len())
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.runs.last().is_none_or(|run| run.state.ended_at.is_some())
    }

    pub(crate) fn has_open_gap(&self) -> bool {
        self.runs.last().is_some_and(|run| run.state.gap_open)
    }

    pub(crate) fn has_undispatched(&self) -> bool {
        self.runs.last().is_some_and(|run| run.count(CallStatus::DefinitelyNotDispatched) > 0)
    }

    pub(super) fn has_paused(&self) -> bool {
        self.runs.last().is_some_and(|run| run.count(CallStatus::Paused) > 0)
    }

    pub(super) fn has_unsettled(&self) -> bool {
        self.runs.last().is_some_and(Run::has_unsettled)
    }

    /// The opposite of interrupted: the last run is over, and nothing is open or blocked.
    #[inline(always)]
    pub(crate) fn is_at_rest(&self) -> bool {
        (self.has_ended() || self.runs.last().is_some_and(|run| run.state.inherited))
            && !self.has_undispatched()
            && !self.has_paused()
            && !self.is_blocked()
    }

    pub(crate) fn is_blocked(&self) -> bool {
        self.blocking_run().is_some()
    }

    pub(super) fn blocking_run(&self) -> Option<(usize, BlockReason)> {
        let index = self.closed_block.unwrap_or(self.runs.len().checked_sub(1)?);
        Some((index, self.runs[index].block()?))
    }

    pub(crate) fn block(&self) -> Option<Block> {
        let (segment, reason) = self.blocking_run()?;
        Some(Block { reason, run: self.runs[segment].name.to_string(), segment })
    }

    /// Applies the event at `seq`, and returns the index of its call record in the last run.
    #[inline(always)]
    pub(super) fn apply(&mut self, event: &Event<'_>, seq: u64) -> Option<usize> {
        if !self.is_last_run(&event.run) {
            self.open_run(&event.run, seq);
        }
        let run = self.last_run_mut();
        if event.seq != 0 && event.seq != seq {
            run.set_fault(seq, "its seq is not its position in the session");
        }
        let record = run.scan(event, seq);
        let role = match (&event.body, record) {
            (Body::LogGap {}, _) => {
                self.has_gap = true;
                None
            }
            _ if event.hidden => None,
            (Body::SystemMessage { .. }, _) => Some(Role::System),
            (Body::UserMessage { .. } | Body::AssistantMessage { is_final: true, .. }, _) => {
                Some(Role::Anchor)
            }
            (Body::AssistantMessage { .. } | Body::Thinking { .. }, _) => Some(Role::Reply),
            (Body::ToolCall { .. }, Some(record)) => Some(Role::Call(record)),
            (Body::ToolResponse { .. }, Some(record)) => {
                mark_answered(run, record);
                Some(Role::Anchor)
            }
            _ => None,
        };
        if let Some(role) = role {
            self.push_visible(seq, role);
        }
        record
    }

    pub(super) fn last_run_mut(&mut self) -> &mut Run {
        self.runs.last_mut().expect("an event opens a run")
    }

    #[cold]
    fn open_run(&mut self, name: &str, seq: u64) {
        if self.closed_block.is_none() && self.is_blocked() {
            self.closed_block = Some(self.runs.len() - 1);
        }
        let mut run = Run::new(name);
        if !self.run_names.insert(name.into()) {
            run.set_fault(seq, "it goes back to a run that a later one had followed");
        }
        // Most sessions have one run, and `push` alone would allocate four.
        self.runs.reserve_exact(usize::from(self.runs.is_empty()));
        self.runs.push(run);
    }

    fn push_visible(&mut self, seq: u64, role: Role) {
        let state = &mut self.last_run_mut().state;
        if let Role::Call(_) = role {
            state.unanswered += 1;
            state.trailing += 1;
        } else {
            state.trailing = 0;
        }
        let run = self.runs.len() - 1;
        self.visible.push(VisibleEvent { seq, position: seq, run, role, replaced_by: None });
    }

    /// The visible events from index `from` on, each with whether it is replayed or trimmed.
    pub(super) fn replay(&self, from: usize) -> impl Iterator<Item = (&VisibleEvent, bool)> {
        let runs = self.visible[from..].chunk_by(|a, b| a.run == b.run && b.role != Role::Summary);
        runs.flat_map(move |visible| {
            let is_anchor = |it: &VisibleEvent| matches!(it.role, Role::System | Role::Anchor);
            let anchored = visible.iter().rposition(is_anchor).map_or(0, |anchor| anchor + 1);
            visible.iter().enumerate().map(move |(index, it)| {
                let run = &self.runs[it.run];
                let is_replayed = match it.role {
                    Role::Summary => true,
                    Role::Call(record) if !run.records[record].answered => false,
                    _ => index < anchored || run.state.completed,
                };
                (it, is_replayed)
            })
        })
    }

    #[inline(always)]
    pub(crate) fn mark(&mut self) -> Mark {
        // A run that is no longer the last will not change again, so its undo buffer is reused.
        if let [.., before, last] = &mut self.runs[..]
            && last.undo.is_none()
        {
            std::hint::cold_path();
            last.undo = before.undo.take();
        }
        Mark {
            runs: self.runs.len(),
            run_names: self.run_names.len(),
            visible: self.visible.len(),
            last_run: self.runs.last_mut().map(Run::mark),
            closed_block: self.closed_block,
            has_gap: self.has_gap,
        }
    }

    #[cold]
    pub(crate) fn roll_back(&mut self, mark: Mark) {
        self.runs.truncate(mark.runs);
        self.run_names.truncate(mark.run_names);
        self.visible.truncate(mark.visible);
        if let Some(run_mark) = mark.last_run {
            self.last_run_mut().roll_back(run_mark);
        }
        (self.closed_block, self.has_gap) = (mark.closed_block, mark.has_gap);
    }
}

fn mark_answered(run: &mut Run, index: usize) {
    let record = run.records[index];
    match record.call {
        Some(call) if call.hidden => run.state.has_visible_response_to_hidden_call = true,
        Some(_) if !record.answered => {
            run.state.unanswered = run.state.unanswered.saturating_sub(1)
        }
        _ => {}
    }
    run.update_record(index, |record| record.answered = true);
}
