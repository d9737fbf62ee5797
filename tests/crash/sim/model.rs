//! The model of a log: a list of events for each session, and the step at which each version was
//! acknowledged.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelog::{Event, Reader};

/// Each session's events.
pub type State = BTreeMap<String, Arc<Vec<Event<'static>>>>;

pub fn read_state(reader: &Reader) -> keelog::Result<State> {
    let events = |name: &str| reader.events(name, 1)?.to_vec().map(Arc::new);
    reader.sessions()?.into_iter().map(|it| Ok((it.name.clone(), events(&it.name)?))).collect()
}

/// Returns `state` with `batch` appended.
pub fn with_batch(state: &State, batch: &[Event<'static>]) -> State {
    let mut state = state.clone();
    for event in batch {
        let events = Arc::make_mut(state.entry(event.session.to_string()).or_default());
        events.push(event.clone());
        events.last_mut().unwrap().seq = events.len() as u64;
    }
    state
}

/// Returns each session's event count, for failure messages.
pub fn count_events(state: &State) -> BTreeMap<&str, usize> {
    state.iter().map(|(name, events)| (&**name, events.len())).collect()
}

#[derive(Clone)]
pub struct Version {
    pub state: State,
    /// The first step that may have written it.
    start_step: u64,
    /// The first step after its acknowledgement.
    acknowledged_step: u64,
}

/// The state after each batch of one incarnation: one process, from open to crash.
#[derive(Clone)]
pub struct Timeline(Vec<Version>);

impl Default for Timeline {
    fn default() -> Timeline {
        Timeline(vec![Version { state: State::new(), start_step: 0, acknowledged_step: 0 }])
    }
}

impl Timeline {
    pub fn latest_state(&self) -> &State {
        &self.0.last().unwrap().state
    }

    pub fn push(&mut self, state: State, start_step: u64) {
        self.0.push(Version { state, start_step, acknowledged_step: u64::MAX });
    }

    /// From `step` on, no crash may lose anything that has been pushed.
    pub fn acknowledge(&mut self, step: u64) {
        let last = self.0.last_mut().unwrap();
        last.acknowledged_step = last.acknowledged_step.min(step);
    }

    /// Returns the versions that a crash in `step` may leave: all acknowledged batches, and a
    /// prefix of the rest.
    pub fn get_allowed_versions(&self, step: u64) -> &[Version] {
        let first = self.0.iter().rposition(|it| it.acknowledged_step <= step).unwrap();
        &self.0[first..self.0.partition_point(|it| it.start_step <= step)]
    }

    /// Returns the timeline of the next incarnation, which recovers `found` after a crash in
    /// `step`. Until it has opened the log, a second crash may still lose unacknowledged batches.
    pub fn next_incarnation(&self, step: u64, found: &State) -> Timeline {
        let allowed = self.get_allowed_versions(step);
        let kept = &allowed[..=allowed.iter().rposition(|it| it.state == *found).unwrap()];
        let mut next = Timeline(Vec::new());
        kept.iter().for_each(|version| next.push(version.state.clone(), 0));
        next.0[0].acknowledged_step = 0;
        next
    }
}
