//! What the leader does with a client's leases and commits. It knows no socket.

use std::sync::Arc;

use foldhash::HashSet;
use parking_lot::Mutex;

use super::holder;
use super::protocol::{Append, AppendKind, Condition, Release, Write};
use super::registry::{HolderId, Registry};
use crate::error::{Error, Result, StorageError};
use crate::event::codec::{Entry, SessionSnapshot};
use crate::event::{Event, Json, check_name};
use crate::recovery::Refusal;
use crate::runtime::PendingCommit;
use crate::storage::backend::{
    Backend, Commit, CommitKind, Durability, LeaseCondition, SessionWrite,
};
use crate::storage::file::FileBackend;
use crate::storage::file::wal::{LogDir, WriterLock};
use crate::storage::metadata::{SessionName, SessionVersion};
use crate::storage::options::StorageOptions;
use crate::storage::reader::BackendReader;

pub(super) struct Leader {
    pub dir: LogDir,
    pub backend: FileBackend,
    pub reader: Arc<dyn BackendReader>,
    /// A lease may outlive the leader, and must not keep the log open.
    pub registry: Arc<Mutex<Registry>>,
}

/// What the leader knows of one connection.
pub(super) struct Peer {
    pub holder: HolderId,
    /// The requests before this may have reached an earlier leader.
    first_new_id: u64,
    /// Sessions whose further commits build on a refused one, until the client reads them again.
    refused: HashSet<SessionName>,
}

type Record<'a> = (Event<'a>, SessionSnapshot);

impl Leader {
    pub(super) fn open(dir: &LogDir, lock: WriterLock, options: &StorageOptions) -> Result<Self> {
        let backend =
            FileBackend::open(dir.clone(), lock, holder::read_durable_end(dir)?, options)?;
        let registry = Arc::new(Mutex::new(Registry::load(dir, &backend)?));
        Ok(Leader { dir: dir.clone(), reader: backend.get_reader(), backend, registry })
    }

    pub(super) fn connect(
        &self,
        holder: &str,
        leases: &[SessionName],
        first_new_id: u64,
    ) -> Result<Option<Peer>> {
        leases.iter().try_for_each(|name| check_name("session", name))?;
        let holder = self.registry.lock().connect(&self.backend, holder, leases)?;
        Ok(holder.map(|holder| Peer { holder, first_new_id, refused: HashSet::default() }))
    }

    pub(super) fn acquire(&self, peer: &mut Peer, session: &str) -> Result<SessionVersion> {
        check_name("session", session)?;
        let (_, version) = self.registry.lock().acquire(&self.backend, peer.holder, session)?;
        peer.refused.remove(session);
        Ok(version)
    }

    pub(super) fn release(&self, peer: &Peer, Release { session, is_orphan }: Release) {
        let mut registry = self.registry.lock();
        if is_orphan {
            registry.orphan(peer.holder, session)
        } else {
            registry.release(peer.holder, &session)
        }
    }

    /// P15: tells the next leader how much of the log it must find. Call it before acknowledging.
    pub(super) fn record_durable_end(&self) {
        self.registry.lock().record_durable_end(self.backend.get_durable_end());
    }

    pub(super) fn get_version(
        &self,
        peer: &mut Peer,
        session: &str,
        condition: Condition,
    ) -> Result<SessionVersion> {
        let version = self.backend.get_version(session, self.get_lease(peer, session, condition)?);
        let version =
            version.map_err(|error| self.registry.lock().name_holder(error, peer.holder))?;
        peer.refused.remove(session);
        Ok(version)
    }

    /// P12: a write under a lease that the client does not hold is refused.
    fn get_lease(
        &self,
        peer: &Peer,
        session: &str,
        condition: Condition,
    ) -> Result<LeaseCondition> {
        match condition {
            Condition::Free => Ok(LeaseCondition::Free),
            Condition::Any => Ok(LeaseCondition::Any),
            Condition::Held => {
                let token = self.registry.lock().get_token(peer.holder, session);
                token.map(LeaseCondition::Held).ok_or_else(|| Error::SessionBusy(session.into()))
            }
        }
    }

    /// Accepts the request `id`, unless an earlier leader has stored it (P14).
    pub(super) fn append(
        &self,
        peer: &mut Peer,
        id: u64,
        append: &Append,
    ) -> Result<PendingCommit> {
        let records = decode_records(append).ok_or_else(|| StorageError::LeaderFailed {
            path: self.dir.path.to_path_buf(),
            message: "the commit is malformed".into(),
        })?;
        if id < peer.first_new_id && self.is_stored(append, &records)? {
            return self.backend.sync();
        }
        self.try_append(peer, append, &records).map_err(|error| {
            let held = append.writes.iter().filter(|write| write.condition == Condition::Held);
            peer.refused.extend(held.map(|write| write.name.clone()));
            self.registry.lock().name_holder(error, peer.holder)
        })
    }

    /// A commit is atomic, so its last event tells.
    fn is_stored(&self, append: &Append, records: &[Record<'_>]) -> Result<bool> {
        if let Some((event, _)) = records.last() {
            let session =
                self.reader.find_session(&event.session)?.filter(|it| it.last_seq >= event.seq);
            let stored = session.map(|it| self.reader.read_event(&event.session, &it, event.seq));
            return Ok(stored.transpose()?.is_some_and(|stored| stored == *event));
        }
        match (&append.kind, append.writes.first()) {
            // It has nothing to store, and its lease may have been released since.
            (AppendKind::Append, _) => Ok(true),
            (AppendKind::AcceptGap { .. }, _) => Ok(!self.reader.has_gap()?),
            (
                AppendKind::Delete,
                Some(Write { name, version: SessionVersion::Live { generation, .. }, .. }),
            ) => Ok(self.reader.find_session(name)?.is_none_or(|it| it.generation != *generation)),
            _ => Ok(false),
        }
    }

    fn try_append(
        &self,
        peer: &Peer,
        append: &Append,
        records: &[Record<'_>],
    ) -> Result<PendingCommit> {
        if let Some((event, _)) = records.iter().find(|(event, _)| event.body.starts_attempt())
            && !matches!(append.kind, AppendKind::Import)
            && self.reader.has_gap()?
        {
            return Err(Error::refused(&event.session, Refusal::GapNotAccepted));
        }
        let mut writes = Vec::with_capacity(append.writes.len());
        for Write { name, condition, version, last_seq } in &append.writes {
            let (lease, mut version) = (self.get_lease(peer, name, *condition)?, *version);
            if *condition == Condition::Held {
                // A client does not know the generation of a session that it has just created, and
                // under its lease there is no other.
                let current = self.backend.get_version(name, lease)?;
                if peer.refused.contains(name) || current.get_last_seq() != version.get_last_seq() {
                    return Err(Error::Conflict(name.to_string()));
                }
                version = current;
            }
            writes.push(SessionWrite { name, lease, version, last_seq: *last_seq });
        }
        let note;
        let kind = match &append.kind {
            AppendKind::Append => CommitKind::Append,
            AppendKind::Import => CommitKind::Import,
            AppendKind::Fork { parent, generation } => {
                CommitKind::Fork { parent, generation: *generation }
            }
            AppendKind::Delete => CommitKind::Delete,
            AppendKind::AcceptGap { note: text } => {
                note = Json::parse(text)?;
                CommitKind::AcceptGap { note: &note }
            }
        };
        let events = Vec::from_iter(records.iter().map(|(event, snapshot)| (event, snapshot)));
        self.backend.append(
            &mut writes,
            &Commit { kind, events: &events, durability: Durability::Immediate },
        )
    }
}

/// Returns `None` unless each record is the next event of one of the commit's sessions. Anything
/// else would be damage in the log.
fn decode_records(append: &Append) -> Option<Vec<Record<'_>>> {
    let Append { kind, writes, records } = append;
    let mut last_seqs = Vec::from_iter(writes.iter().map(|write| write.version.get_last_seq()));
    let mut decoded = Vec::with_capacity(records.len());
    for record in records {
        let Entry::Event(event, snapshot) = Entry::decode(record).ok()? else { return None };
        let index = writes.binary_search_by_key(&&*event.session, |write| &write.name).ok()?;
        let begins_fork = matches!(kind, AppendKind::Fork { .. }) && last_seqs[index] == 0;
        if event.check().is_err()
            || !(begins_fork || (event.seq - 1 == last_seqs[index] && snapshot.base.is_none()))
        {
            return None;
        }
        last_seqs[index] = event.seq;
        decoded.push((event, snapshot));
    }
    let is_complete =
        matches!(kind, AppendKind::Delete) || writes.iter().map(|it| it.last_seq).eq(last_seqs);
    (is_complete && writes.is_sorted_by(|a, b| a.name < b.name)).then_some(decoded)
}
