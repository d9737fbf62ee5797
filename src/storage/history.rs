//! Reads of a session's history, for any back end.

use super::events::Events;
use super::metadata::SessionMetadata;
use super::reader::{BackendReader, Selection};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::event::codec::LiveSeqs;
use crate::recovery::Planner;

/// The events that a session's plan depends on: those that no summary has replaced.
#[derive(Clone, Default)]
pub(crate) struct LiveEvents {
    pub events: Vec<Event<'static>>,
    pub live: Option<LiveSeqs>,
}

impl LiveEvents {
    pub(crate) fn build_planner(&self) -> Planner<'_> {
        Planner::from_events(&self.events, self.live.as_ref())
    }

    /// Returns what a model is to be shown of the session `name`.
    pub(crate) fn into_history(self, name: &str) -> Result<Vec<Event<'static>>> {
        let order = self.build_planner().replay_order();
        Ok(order.map_err(|block| Error::Blocked { session: name.into(), block })?.take(self.events))
    }
}

impl dyn BackendReader {
    pub(crate) fn find_session(&self, name: &str) -> Result<Option<SessionMetadata>> {
        Ok(self.get_session_including_deleted(name)?.filter(|session| !session.is_deleted))
    }

    pub(crate) fn get_session(&self, name: &str) -> Result<SessionMetadata> {
        self.find_session(name)?.ok_or_else(|| Error::NoSuchSession(name.into()))
    }

    pub(crate) fn read_event(
        &self,
        name: &str,
        session: &SessionMetadata,
        seq: u64,
    ) -> Result<Event<'static>> {
        let event = self.read_events(name, session, (seq..=seq).into())?.to_vec()?.pop();
        event.ok_or_else(|| Error::NoSuchSession(name.into()))
    }

    pub(crate) fn stream_live_events(
        &self,
        name: &str,
        session: &SessionMetadata,
    ) -> Result<Events> {
        let (seqs, through) =
            session.live.as_ref().map_or((&[][..], 0), |it| (&it.keeps, it.through));
        let range = through + 1..=session.last_seq;
        self.read_events(name, session, Selection { seqs, range, is_durable_only: false })
    }

    pub(crate) fn read_live_events(
        &self,
        name: &str,
        session: &SessionMetadata,
    ) -> Result<LiveEvents> {
        let events = self.stream_live_events(name, session)?.to_vec()?;
        Ok(LiveEvents { events, live: session.live.clone() })
    }

    /// Calls `callback` with a planner built from the session's live events, without copying them.
    pub(crate) fn with_planner<T>(
        &self,
        name: &str,
        session: &SessionMetadata,
        callback: impl FnOnce(Planner<'_>) -> T,
    ) -> Result<T> {
        let events = self.stream_live_events(name, session)?;
        events.with_all(|events| callback(Planner::from_events(events, session.live.as_ref())))
    }
}
