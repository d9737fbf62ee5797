//! What is recorded when someone accepts that acknowledged events may be lost.

use std::time::Duration;

use super::batch::BatchItem;
use super::commit::{Engine, Target};
use super::contention::retry;
use super::validator::ValidationMode;
use crate::error::{Error, Result};
use crate::event::{Body, Event, Json};
use crate::storage::{CommitKind, Durability, LeaseCondition, SessionFilter};

impl Engine {
    /// Accepts the log's gap, and that of each interrupted session, whoever holds its lease.
    pub(crate) fn accept_gap(&self, note: &str) -> Result<()> {
        retry(Duration::ZERO, || self.try_accept_gap(note))
    }

    fn try_accept_gap(&self, note: &str) -> Result<()> {
        self.check_health()?;
        let (note, lease) = (Json::string(note), LeaseCondition::Any);
        let mut sessions = self.reader.list_sessions(SessionFilter::Interrupted)?;
        sessions.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let entries = Vec::from_iter(sessions.iter().map(|(name, _)| self.cache.get(name)));
        let mut states = Vec::from_iter(entries.iter().map(|entry| entry.state.lock()));
        let (mut targets, mut events) = (Vec::new(), Vec::new());
        for (entry, state) in entries.iter().zip(&mut states) {
            let name = &*entry.name;
            self.update_state(state, name, self.backend.get_version(name, lease)?)?;
            if let Some(run) = state.resolver.last_run().filter(|_| state.resolver.has_open_gap()) {
                let body = Body::GapAccepted { note: Some(note.borrowed()) };
                events.push(Event::new(name, run.to_owned(), body));
                targets.push(Target { name, state, lease });
            }
        }
        if events.is_empty() && !self.reader.get_status()?.has_gap {
            return Err(Error::NoGap);
        }
        let (items, kind) =
            (&mut BatchItem::from_events(&mut events), CommitKind::AcceptGap { note: &note });
        self.commit(&mut targets, items, ValidationMode::Strict, kind, Durability::Immediate)?
            .wait()
    }
}
