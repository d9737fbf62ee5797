//! The back end of a process that writes through the leader.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use event_listener::EventListener;

use super::client::Client;
use super::outbox::Reply;
use super::protocol::{Append, AppendKind, Condition, Request, Response, WireError, Write};
use super::remote_reader::RemoteReader;
use crate::error::{Error, Result};
use crate::event::codec::Encoder;
use crate::runtime::{CommitOutcome, CommitQueue, PendingCommit};
use crate::storage::backend::{
    Backend, Commit, CommitKind, Durability, Lease, LeaseCondition, SessionWrite,
};
use crate::storage::metadata::{Generation, SessionName, SessionVersion};
use crate::storage::reader::BackendReader;
use crate::storage::reports::{Progress, Vacuumed};

/// A buffered append waits for the leader once this much is unanswered.
const WAIT_AT_BYTES: usize = 16 << 20;

pub(super) struct RemoteBackend {
    pub client: Arc<Client>,
    pub reader: Arc<RemoteReader>,
}

struct LeaseGuard {
    client: Arc<Client>,
    session: SessionName,
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        // In a forked child, the lock may be held for ever.
        if self.client.check_process().is_err() {
            return;
        }
        let release = self.client.state.lock().outbox.build_release(self.session.clone());
        if self.client.send(release, false).is_ok() {
            // If the leader has died, the next one has to be told.
            self.client.drain_in_background(false);
        }
    }
}

fn convert_condition(lease: LeaseCondition) -> Condition {
    match lease {
        LeaseCondition::Held(_) => Condition::Held,
        LeaseCondition::Free => Condition::Free,
        LeaseCondition::Any => Condition::Any,
    }
}

pub(super) fn encode_commit(writes: &[SessionWrite<'_>], commit: &Commit<'_>) -> Append {
    let kind = match commit.kind {
        CommitKind::Append => AppendKind::Append,
        CommitKind::Import => AppendKind::Import,
        CommitKind::Fork { parent, generation } => {
            AppendKind::Fork { parent: parent.into(), generation }
        }
        CommitKind::Delete => AppendKind::Delete,
        CommitKind::AcceptGap { note } => AppendKind::AcceptGap { note: note.text().into() },
    };
    let writes = writes.iter().map(|&SessionWrite { name, lease, version, last_seq }| Write {
        name: name.into(),
        condition: convert_condition(lease),
        version,
        last_seq,
    });
    let records = commit.events.iter().map(|(event, snapshot)| {
        let mut record = Vec::with_capacity(512);
        Encoder(&mut record).event(event, snapshot);
        Bytes::from(record)
    });
    Append { kind, writes: writes.collect(), records: records.collect() }
}

impl RemoteBackend {
    fn request_version(&self, request: Request) -> Result<SessionVersion> {
        match self.client.call(request)? {
            Response::Version(version) => Ok(version),
            _ => Err(self.client.build_unexpected_error()),
        }
    }

    fn get_commit(&self, reply: Arc<Reply>) -> PendingCommit {
        PendingCommit::new(
            Arc::new(RemoteCommits { client: self.client.clone(), reply: Some(reply) }),
            0,
        )
    }
}

impl Backend for RemoteBackend {
    fn get_reader(&self) -> Arc<dyn BackendReader> {
        self.reader.clone()
    }

    fn subscribe(&self) -> Arc<dyn CommitQueue> {
        Arc::new(RemoteCommits { client: self.client.clone(), reply: None })
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn get_epoch(&self, session: &str) -> u64 {
        self.client.get_epoch(session).load(SeqCst)
    }

    fn acquire_lease(&self, session: &str) -> Result<(Lease, SessionVersion)> {
        let version =
            self.request_version(Request::Acquire(session.into())).inspect_err(|error| {
                // A stopped leader may yet grant it. The next hello gives it back.
                if matches!(error, Error::Storage(_))
                    && self.client.send(Request::Ping, false).is_ok()
                {
                    self.client.drain_in_background(false);
                }
            })?;
        let guard = LeaseGuard { client: self.client.clone(), session: session.into() };
        Ok((Lease { token: 0, _guard: Box::new(guard) }, version))
    }

    fn get_version(&self, session: &str, lease: LeaseCondition) -> Result<SessionVersion> {
        self.request_version(Request::GetVersion(session.into(), convert_condition(lease)))
    }

    /// It waits for no answer, so a refusal is the commit's outcome.
    fn append(
        &self,
        writes: &mut [SessionWrite<'_>],
        commit: &Commit<'_>,
    ) -> Result<PendingCommit> {
        self.client.check_process()?;
        let is_buffered = commit.durability == Durability::Buffered
            && self.client.state.lock().outbox.bytes < WAIT_AT_BYTES;
        let reply =
            self.client.send(Request::Append(encode_commit(writes, commit)), is_buffered)?;
        for write in writes {
            write.version = match (commit.kind, write.version) {
                (CommitKind::Delete, _) => SessionVersion::Reserved,
                (_, SessionVersion::Live { generation, .. }) => {
                    SessionVersion::Live { generation, last_seq: write.last_seq }
                }
                (_, version) if write.last_seq == 0 => version,
                // No session has this generation, so the next lease reads the real one.
                _ => SessionVersion::Live {
                    generation: Generation::from(0),
                    last_seq: write.last_seq,
                },
            };
        }
        if is_buffered {
            self.client.drain_in_background(false);
            return Ok(PendingCommit::ACKNOWLEDGED);
        }
        Ok(self.get_commit(reply))
    }

    fn sync(&self) -> Result<PendingCommit> {
        let empty = Append { kind: AppendKind::Append, writes: Vec::new(), records: Vec::new() };
        Ok(self.get_commit(self.client.send(Request::Append(empty), false)?))
    }

    fn vacuum(&self, progress: Progress<'_>) -> Result<Vacuumed> {
        let reply = self.client.send(Request::Vacuum, false)?;
        loop {
            match self.client.receive(&reply)? {
                Response::Progress(done, total) => progress(done, total),
                Response::Vacuumed { bytes_removed, kept_for_forks } => {
                    return Ok(Vacuumed { bytes_removed, kept_for_forks });
                }
                _ => return Err(self.client.build_unexpected_error()),
            }
        }
    }

    fn close(&self) -> Result<()> {
        self.client.close()
    }
}

impl Drop for RemoteBackend {
    fn drop(&mut self) {
        if self.client.check_process().is_err() {
            // In a forked child, dropping the client could wait for a thread that is not there.
            std::mem::forget(self.client.clone());
        }
        _ = self.close();
    }
}

/// One commit or, with no `reply`, those of every process.
struct RemoteCommits {
    client: Arc<Client>,
    reply: Option<Arc<Reply>>,
}

impl CommitQueue for RemoteCommits {
    fn poll_outcome(&self, _: u64) -> Option<CommitOutcome> {
        if let Err(inherited) = self.client.check_process() {
            return Some(CommitOutcome::Unknown(inherited));
        }
        Some(match self.reply.as_ref()?.0.lock().front()? {
            Response::Failed(error @ (WireError::Unresponsive { .. } | WireError::Other(_))) => {
                CommitOutcome::Unknown(self.client.convert_error(error.clone()))
            }
            Response::Failed(error) => {
                CommitOutcome::Refused(self.client.convert_error(error.clone()))
            }
            // An earlier, buffered commit may have been lost.
            _ => self
                .client
                .check_health()
                .map_or_else(CommitOutcome::Unknown, |()| CommitOutcome::Stored),
        })
    }

    fn wait_for_outcome(&self, commit_id: u64) -> CommitOutcome {
        self.client.wait_until(|| self.poll_outcome(commit_id).is_some());
        self.poll_outcome(commit_id).expect("it has an outcome")
    }

    fn flush_in_background(self: Arc<Self>) {
        self.client.drain_in_background(true);
    }

    fn listen(&self) -> EventListener {
        if self.reply.is_some() {
            return self.client.progress.listen();
        }
        let listener = self.client.commits.listen();
        if self.client.check_process().is_ok() && !self.client.state.lock().outbox.is_subscribed {
            // The subscription's next read reports a failure.
            _ = self.client.send(Request::Subscribe, false);
            self.client.drain_in_background(true);
        }
        listener
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    fn check_health(&self) -> Result<()> {
        self.client.check_health()
    }
}
