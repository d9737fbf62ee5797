//! Checks every event, every digest, and each session's row against its events.

use super::database::Database;
use crate::error::{Error, Result};
use crate::storage::metadata::SessionMetadata;
use crate::storage::reader::{BackendReader, SessionFilter};
use crate::storage::reports::{Progress, Verified};

pub(super) fn verify(
    reader: &(dyn BackendReader + 'static),
    database: &Database,
    progress: Progress<'_>,
) -> Result<Verified> {
    let (status, sessions) = (reader.get_status()?, reader.list_sessions(SessionFilter::All)?);
    let (tail, has_gap, blocked) = (status.tail, status.has_gap, Default::default());
    let mut verified = Verified { tail, has_gap, segments: 0, sessions: 0, events: 0, blocked };
    for (index, (name, session)) in sessions.iter().enumerate() {
        progress(index as u64, sessions.len() as u64);
        // With no `live`, the digests behind its summaries are checked too.
        let whole = SessionMetadata { live: None, ..session.clone() };
        let resolver = match reader.with_planner(name, &whole, |planner| planner.into_resolver()) {
            Err(Error::NoSuchSession(_))
                if reader.find_session(name)?.as_ref() != Some(session) =>
            {
                continue;
            }
            Err(Error::NoSuchSession(_)) => {
                return Err(
                    database.build_damage_error(format!("session {name:?} lacks inherited events"))
                );
            }
            resolver => resolver?,
        };
        if resolver.is_at_rest() != session.is_at_rest && !resolver.is_blocked() {
            return Err(
                database.build_damage_error(format!("session {name:?} disagrees with its events"))
            );
        }
        verified.sessions += 1;
        verified.events += session.last_seq - session.base.as_ref().map_or(0, |(_, seq)| *seq);
        verified.blocked.extend(resolver.block().map(|block| (name.to_string(), block.reason)));
    }
    progress(sessions.len() as u64, sessions.len() as u64);
    Ok(verified)
}
