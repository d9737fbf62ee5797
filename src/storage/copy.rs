//! Copies a log between two back ends, event by event and in the order of the log.

use foldhash::HashMap;

use super::metadata::{SessionMetadata, SessionName};
use super::position::Position;
use super::reader::{BackendReader, SessionFilter};
use super::reports::{Backup, Progress, Tail};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::event::codec::SessionSnapshot;

const BATCH_BYTES: usize = 2 << 20;

/// A new log, which stores what it is given with no validation.
pub(super) trait Destination {
    fn write_events(&mut self, events: Vec<(Event<'static>, SessionSnapshot)>) -> Result<()>;
    fn delete_session(&mut self, name: &SessionName, last_seq: u64) -> Result<()>;
}

struct SourceSession {
    /// For a deleted session, `last_seq` is the last event that a fork inherits.
    metadata: SessionMetadata,
    /// The last event that is copied or inherited.
    copied_seq: u64,
}

struct Copier<'a> {
    source: &'a (dyn BackendReader + 'static),
    destination: &'a mut dyn Destination,
    sessions: HashMap<SessionName, SourceSession>,
    batch: Vec<(Event<'static>, SessionSnapshot)>,
    batch_bytes: usize,
    copied_bytes: u64,
    copied_count: u64,
    total_count: u64,
    progress: Progress<'a>,
}

/// Copies the sessions as they are at the start. If `has_gap` is returned, the caller marks it.
pub(super) fn copy_log(
    source: &(dyn BackendReader + 'static),
    destination: &mut dyn Destination,
    progress: Progress<'_>,
) -> Result<Backup> {
    source.refresh()?;
    let (had_writer, status) = (source.has_writer()?, source.get_status()?);
    let sessions = list_sessions(source)?;
    let total_count = sessions.values().map(|it| it.metadata.last_seq - it.copied_seq).sum();
    let (batch, batch_bytes, copied_bytes, copied_count) = Default::default();
    let mut copier = Copier {
        source,
        destination,
        sessions,
        batch,
        batch_bytes,
        copied_bytes,
        copied_count,
        total_count,
        progress,
    };
    copier.copy_sessions()?;

    source.refresh()?;
    // A worker whose heartbeat has expired may only be paused.
    let has_orphans = source.list_orphans().transpose()?.is_some_and(|it| !it.is_empty());
    let was_in_use =
        had_writer || has_orphans || source.has_writer()? || source.get_status()?.end != status.end;
    Ok(Backup {
        bytes: copier.copied_bytes,
        has_gap: was_in_use || status.has_gap || status.tail != Tail::Clean,
    })
}

/// Returns the live sessions, and the deleted ones that they inherit from.
fn list_sessions(source: &dyn BackendReader) -> Result<HashMap<SessionName, SourceSession>> {
    let build_session = |metadata: SessionMetadata| SourceSession {
        copied_seq: metadata.base.as_ref().map_or(0, |(_, seq)| *seq),
        metadata,
    };
    let live = source.list_sessions(SessionFilter::All)?;
    let mut bases = Vec::from_iter(live.iter().filter_map(|(_, session)| session.base.clone()));
    let mut sessions =
        HashMap::from_iter(live.into_iter().map(|(name, it)| (name, build_session(it))));
    while let Some((name, last_seq)) = bases.pop() {
        if let Some(SourceSession { metadata, .. }) = sessions.get_mut(&name) {
            metadata.last_seq = metadata.last_seq.max(last_seq);
            continue;
        }
        let found = source.get_session_including_deleted(&name)?;
        let metadata = found.ok_or_else(|| Error::Conflict(name.to_string()))?;
        bases.extend(metadata.base.clone());
        sessions.insert(name, build_session(SessionMetadata { last_seq, ..metadata }));
    }
    Ok(sessions)
}

impl Copier<'_> {
    fn copy_sessions(&mut self) -> Result<()> {
        let mut events = self.source.scan_events(Position::START)?;
        while let Some((event, snapshot)) = events.copy_next_entry()? {
            // The others were appended after the start.
            if self.sessions.get(&*event.session).is_some_and(|it| {
                event.seq == it.copied_seq + 1 && event.seq <= it.metadata.last_seq
            }) {
                self.add_event(event, snapshot)?;
            }
        }
        // The scan lacks a `log_gap` that is not written yet, and a session that was deleted meanwhile.
        let mut deleted = Vec::new();
        for name in Vec::from_iter(self.sessions.keys().cloned()) {
            let SessionMetadata { last_seq, is_deleted, .. } = self.sessions[&name].metadata;
            match self.copy_events_through(&name, last_seq) {
                Ok(()) if !is_deleted => {}
                Ok(()) | Err(Error::NoSuchSession(_)) => deleted.push(name),
                Err(error) => return Err(error),
            }
        }
        self.flush()?;
        for name in deleted {
            let SourceSession { metadata, copied_seq } = &self.sessions[&name];
            if *copied_seq > metadata.base.as_ref().map_or(0, |(_, seq)| *seq) {
                self.destination.delete_session(&name, *copied_seq)?;
            }
        }
        (self.progress)(self.total_count, self.total_count);
        Ok(())
    }

    /// Copies what the scan has not given of the session `name`, and of its ancestors before that.
    fn copy_events_through(&mut self, name: &SessionName, last_seq: u64) -> Result<()> {
        let (mut lineage, mut next) = (Vec::new(), Some((name.clone(), last_seq)));
        while let Some((name, last_seq)) =
            next.filter(|(name, seq)| self.sessions[name].copied_seq < *seq)
        {
            next = self.sessions[&name].metadata.base.clone();
            lineage.push((name, last_seq));
        }
        for (name, last_seq) in lineage.into_iter().rev() {
            let SourceSession { metadata, copied_seq } = &self.sessions[&name];
            let mut events =
                self.source.read_events(&name, metadata, (copied_seq + 1..=last_seq).into())?;
            while let Some((event, snapshot)) = events.copy_next_entry()? {
                self.add_event(event, snapshot)?;
            }
        }
        Ok(())
    }

    fn add_event(&mut self, event: Event<'static>, snapshot: SessionSnapshot) -> Result<()> {
        if snapshot.base.is_some()
            && let Some((base, last_seq)) = self.sessions[&*event.session].metadata.base.clone()
        {
            self.copy_events_through(&base, last_seq)?;
        }
        self.sessions.get_mut(&*event.session).into_iter().for_each(|it| it.copied_seq = event.seq);
        let bytes = event.check()?;
        self.batch_bytes += bytes + size_of::<Event<'_>>();
        self.copied_bytes += bytes as u64;
        self.batch.push((event, snapshot));
        if self.batch_bytes >= BATCH_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        (self.copied_count, self.batch_bytes) = (self.copied_count + self.batch.len() as u64, 0);
        self.destination.write_events(std::mem::take(&mut self.batch))?;
        (self.progress)(self.copied_count, self.total_count);
        Ok(())
    }
}
