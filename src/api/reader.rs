//! Reading a log, from its own process or any other.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use serde::Serialize;

use super::options::Options;
use super::recovery::{Interrupted, Recovery};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::recovery::{Plan, is_key_session};
use crate::storage::{
    self, BackendReader, Backup, Events, HolderSource, Holders, Position, SessionFilter,
    SessionMetadata, Tail, Verified, has_ended_before,
};

/// What a model is shown of a session, in order.
pub type History = Vec<Event<'static>>;

/// Reads a log. It writes nothing, needs no write access, and answers as a writer's
/// [`open`](crate::Log::open) would.
///
/// One from [`Reader::open`] sees the log as it was then, or later, until it is
/// [refreshed](Self::refresh). One from [`Log::reader`](crate::Log::reader) is always current.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let path = dir.path().join("agent.keelog");
/// # keelog::Log::open(&path)?.0.session("order-17")?.start_run()?.user_message("Hi")?;
/// let reader = keelog::Reader::open(&path)?;
/// for session in reader.sessions()? {
///     println!("{}", reader.plan(&session.name)?);
/// }
/// assert_eq!(reader.history("order-17")?.len(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Reader(pub(super) Arc<dyn BackendReader>, pub(super) HolderSource);

/// What is known of a session without reading its events.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SessionInfo {
    /// Its name.
    pub name: String,
    /// How many events it has, inherited ones too.
    pub events: u64,
    /// How many runs.
    pub runs: u64,
    /// The `ts` of its last event.
    pub last_ts: Option<u64>,
    /// Its last run has not ended, or it has an open call or a block.
    pub is_interrupted: bool,
}

impl SessionInfo {
    /// Whether it is finished, and its last event has a `ts` before `unix_ms`.
    pub fn ended_before(&self, unix_ms: u64) -> bool {
        has_ended_before(!self.is_interrupted, self.last_ts, unix_ms)
    }

    fn new(name: &str, session: &SessionMetadata) -> Self {
        SessionInfo {
            name: name.into(),
            events: session.last_seq,
            runs: session.run_count,
            last_ts: session.last_ts,
            is_interrupted: session.is_interrupted(),
        }
    }
}

impl Options {
    /// Opens the log at `path` for reading.
    pub fn open_reader(&self, path: impl AsRef<Path>) -> Result<Reader> {
        storage::open_reader(path.as_ref(), &self.storage)
            .map(|(reader, holders)| Reader(reader, holders))
    }
}

impl Reader {
    /// Opens the log at `path`, whether or not a process is writing it.
    pub fn open(path: impl AsRef<Path>) -> Result<Reader> {
        Options::new().open_reader(path)
    }

    /// Catches up with what another process has appended.
    ///
    /// # Errors
    ///
    /// [`Removed`](crate::StorageError::Removed) or [`Replaced`](crate::StorageError::Replaced) if
    /// the log that was opened is gone, or another is at its path.
    pub fn refresh(&self) -> Result<()> {
        self.0.refresh()
    }

    /// Unmaps the files that have been read, which otherwise stay mapped for the next read.
    /// A pass over every session can call this now and then to keep its resident size flat.
    pub fn unmap(&self) -> Result<()> {
        self.0.clear_cache()
    }

    /// Whether some process has the log open for writing, so that its open calls may be in flight.
    pub fn has_writer(&self) -> Result<bool> {
        self.0.has_writer()
    }

    /// Which process holds each session now. A call in a session with no holder is not running.
    pub fn holders(&self) -> Result<Holders> {
        self.1()
    }

    /// What lay after the last good batch when the log was opened or refreshed.
    pub fn tail(&self) -> Result<Tail> {
        Ok(self.0.get_status()?.tail)
    }

    /// Whether the log has a gap that nobody has accepted.
    pub fn has_gap(&self) -> Result<bool> {
        Ok(self.0.get_status()?.has_gap)
    }

    /// The position after the last event.
    pub fn end(&self) -> Result<Position> {
        Ok(self.0.get_status()?.end)
    }

    /// The tail verdict, and a plan for each session that is interrupted now: unfinished, and with
    /// no live holder.
    pub fn recovery(&self) -> Result<Recovery> {
        let mut sessions = self.0.list_sessions(SessionFilter::Interrupted)?;
        if !sessions.is_empty() {
            let holders = self.holders()?;
            sessions.retain(|(name, _)| holders.get_pid(name).is_none());
        }
        sessions.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let mut interrupted = Vec::<Interrupted>::new();
        for (name, _) in sessions {
            // Meanwhile a session may have ended, been deleted, or lost its name to another.
            let Some(session) = self.0.find_session(&name)?.filter(|it| it.is_interrupted()) else {
                continue;
            };
            match self.0.with_planner(&name, &session, |mut planner| planner.finish()) {
                Err(Error::NoSuchSession(_)) => {}
                plan => interrupted.push(plan?.into()),
            }
        }
        // A key is listed only for an open call that no other session lists already.
        let calls = interrupted.iter().flat_map(|it| &it.plan().unanswered);
        let listed_keys = HashSet::<_>::from_iter(calls.filter_map(|it| it.key_session.clone()));
        interrupted.retain(|it| {
            !is_key_session(it.session())
                || (!it.plan().unanswered.is_empty() && !listed_keys.contains(it.session()))
        });
        let status = self.0.get_status()?;
        Ok(Recovery { tail: status.tail, has_gap: status.has_gap, interrupted })
    }

    /// Every session, oldest first, except those of [keys](Self::key_sessions).
    pub fn sessions(&self) -> Result<Vec<SessionInfo>> {
        self.list_sessions(false)
    }

    /// The [session of each idempotency key](crate::get_key_session), oldest first.
    pub fn key_sessions(&self) -> Result<Vec<SessionInfo>> {
        self.list_sessions(true)
    }

    fn list_sessions(&self, are_keys: bool) -> Result<Vec<SessionInfo>> {
        let mut sessions = self.0.list_sessions(SessionFilter::All)?;
        sessions.retain(|(name, _)| is_key_session(name) == are_keys);
        sessions.sort_by_cached_key(|(_, session)| session.generation);
        Ok(sessions.into_iter().map(|(name, session)| SessionInfo::new(&name, &session)).collect())
    }

    /// One session, if it exists.
    pub fn session(&self, name: &str) -> Result<Option<SessionInfo>> {
        Ok(self.0.find_session(name)?.map(|session| SessionInfo::new(name, &session)))
    }

    /// The state of a session and of each of its calls, with all digests.
    pub fn plan(&self, session: &str) -> Result<Plan> {
        self.0.with_planner(session, &self.0.get_session(session)?, |mut planner| planner.finish())
    }

    /// What a model is to be shown of a session; [`Error::Blocked`] if that is not safe.
    pub fn history(&self, session: &str) -> Result<History> {
        self.0.read_live_events(session, &self.0.get_session(session)?)?.into_history(session)
    }

    pub(crate) fn read_first_event_and_history(
        &self,
        name: &str,
    ) -> Result<(Event<'static>, History)> {
        let session = self.0.get_session(name)?;
        let live = self.0.read_live_events(name, &session)?;
        let first = live.events.first().filter(|event| event.seq == 1).cloned();
        Ok((
            first.map_or_else(|| self.0.read_event(name, &session, 1), Ok)?,
            live.into_history(name)?,
        ))
    }

    /// A session's events from `from_seq` on, inherited ones too.
    pub fn events(&self, session: &str, from_seq: u64) -> Result<Events> {
        let metadata = self.0.get_session(session)?;
        self.0.read_events(session, &metadata, (from_seq.max(1)..=metadata.last_seq).into())
    }

    /// The log's events at or after `from`, in the order that they were appended. Each comes
    /// once: a fork's begin with its `forked` event.
    pub fn all_events(&self, from: Position) -> Result<Events> {
        self.0.scan_events(from)
    }

    /// The position from which [`all_events`](Self::all_events) gives the last `count` events.
    pub fn find_latest(&self, count: usize) -> Result<Position> {
        self.0.find_latest(count)
    }

    /// Reads everything: each stored byte, each digest of each session, even behind a summary, and
    /// the index against the records.
    ///
    /// # Errors
    ///
    /// [`StorageError::Damaged`](crate::StorageError::Damaged), with the first damage.
    pub fn verify(&self) -> Result<Verified> {
        self.verify_with_progress(|_, _| {})
    }

    /// As [`verify`](Self::verify). `progress` is told how many steps are done, of how many.
    pub fn verify_with_progress(&self, mut progress: impl FnMut(u64, u64)) -> Result<Verified> {
        self.0.verify(&mut progress)
    }

    /// Copies the log as it is now to `dest`, which must not exist, and appears whole or not at all.
    /// Each of the two may be a directory or a `postgres://` URL.
    ///
    /// A copy cannot know what the source records later, a dispatch perhaps. So it opens with a
    /// gap, unless the source was closed.
    pub fn backup(&self, dest: impl AsRef<Path>) -> Result<Backup> {
        self.backup_with_progress(dest, |_, _| {})
    }

    /// As [`backup`](Self::backup). `progress` is told how many steps are done, of how many.
    pub fn backup_with_progress(
        &self,
        dest: impl AsRef<Path>,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Backup> {
        storage::backup(&*self.0, dest.as_ref(), &mut progress)
    }
}

impl std::fmt::Debug for Reader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Reader").field(&self.0.get_location()).finish()
    }
}
