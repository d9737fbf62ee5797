//! Random operations on an open log, each mirrored in the model.

use std::sync::Arc;

use keelog::testkit::{Crash, SimDisk};
use keelog::{Body, Error, Event, Log, StorageError};

use super::choices::ChoiceSource;
use super::events::EventGenerator;
use super::model::{State, Timeline, with_batch};
use super::{LOG, check};

const SESSIONS: [&str; 4] = ["a", "b", "c", "d"];

pub struct Workload<'w, 'd> {
    pub disk: &'w SimDisk,
    pub log: &'w Log,
    pub source: &'w mut ChoiceSource<'d>,
    pub generator: &'w mut EventGenerator,
    pub timeline: &'w mut Timeline,
    /// Whether a fault has been injected.
    pub may_fail: bool,
}

impl Workload<'_, '_> {
    /// Runs one random operation. Returns `Ok(false)` if the log refused it, and an error if the
    /// disk failed.
    pub fn operate(&mut self) -> Result<bool, StorageError> {
        let done = match self.source.index_below(24) {
            0..11 => self.append(self.log.clone(), true),
            11..16 => self.append(self.log.buffered(), false),
            16..19 => self.append_as_group(),
            19 => self.log.sync().map(|()| self.acknowledge()),
            // The model reads a fork's own events from the log, which is impossible after a fault.
            20 | 21 if !self.may_fail => self.fork(),
            20..23 => self.delete(),
            _ => self.vacuum(),
        };
        match done {
            Ok(()) => Ok(true),
            Err(Error::Storage(error)) => Err(error),
            Err(Error::Refused { .. } | Error::NameInUse { .. } | Error::NoSuchSession(_)) => {
                Ok(false)
            }
            Err(other) => panic!("unexpected error: {other}"),
        }
    }

    fn acknowledge(&mut self) {
        self.timeline.acknowledge(self.disk.steps());
    }

    /// Runs `change`, and records the state that it leads to unless it was refused.
    fn apply_change<T>(
        &mut self,
        change: impl FnOnce(&State) -> (keelog::Result<T>, State),
    ) -> keelog::Result<T> {
        let start_step = self.disk.steps();
        let (result, state) = change(self.timeline.latest_state());
        if matches!(result, Ok(_) | Err(Error::Storage(_))) {
            self.timeline.push(state, start_step);
        }
        result
    }

    fn generate_batch(&mut self) -> Vec<Event<'static>> {
        let mut batch = Vec::new();
        for _ in 0..self.source.choose(&[1, 1, 1, 2, 3]) {
            let (name, state) = (self.source.choose(&SESSIONS), self.timeline.latest_state());
            let history = with_batch(state, &batch).remove(name).unwrap_or_default();
            batch.extend(self.generator.generate_batch(self.source, name, &history));
        }
        batch
    }

    fn append(&mut self, log: Log, is_durable: bool) -> keelog::Result<()> {
        let mut batch = self.generate_batch();
        // The log fills in timestamps, operation ids and digests.
        self.apply_change(|state| (log.append(&mut batch), with_batch(state, &batch)))?;
        let is_tool_event = |event: &Event| {
            use Body::{ToolDispatch, ToolResponse, ToolRetried};
            matches!(event.body, ToolDispatch { .. } | ToolResponse { .. } | ToolRetried { .. })
        };
        if is_durable || batch.iter().any(is_tool_event) {
            self.acknowledge();
        }
        Ok(())
    }

    /// Queues several batches before it waits for any, so that they share a commit.
    fn append_as_group(&mut self) -> keelog::Result<()> {
        let (log, mut pending_commits) = (self.log, Vec::new());
        for _ in 0..2 + self.source.index_below(3) {
            let mut batch = self.generate_batch();
            pending_commits.push(
                self.apply_change(|state| (log.queue(&mut batch), with_batch(state, &batch)))?,
            );
        }
        pending_commits.into_iter().try_for_each(|pending| pending.wait().map(drop))?;
        self.acknowledge();
        Ok(())
    }

    fn fork(&mut self) -> keelog::Result<()> {
        let (parent, name) = (self.source.choose(&SESSIONS), self.source.choose(&SESSIONS));
        let (mut state, start_step) = (self.timeline.latest_state().clone(), self.disk.steps());
        let history = state.get(parent).cloned().unwrap_or_default();
        let at = self.source.one_in(2).then(|| self.source.index_below(history.len() + 2) as u64);
        let at = self.log.fork(parent, name, at)?.at;
        let mut events = history[..at as usize].to_vec();
        events.iter_mut().for_each(|event| event.session = name.into());
        events.extend(self.log.reader().events(name, at + 1)?.to_vec()?);
        assert!(state.insert(name.into(), Arc::new(events)).is_none(), "forked over a session");
        self.timeline.push(state, start_step);
        self.acknowledge();
        Ok(())
    }

    fn delete(&mut self) -> keelog::Result<()> {
        let (log, name) = (self.log, self.source.choose(&SESSIONS));
        self.apply_change(|state| {
            let others = state.clone().into_iter().filter(|(other, _)| other != name);
            (log.force_delete(name), others.collect())
        })?;
        self.acknowledge();
        Ok(())
    }

    fn vacuum(&mut self) -> keelog::Result<()> {
        self.log.vacuum()?;
        self.acknowledge();
        let after = self.disk.after(Crash::PowerCut, 0);
        check::assert_no_other_payloads(&after, LOG, self.timeline.latest_state());
        Ok(())
    }
}
