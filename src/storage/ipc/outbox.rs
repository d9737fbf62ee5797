//! A client's unanswered requests, and the leases that it holds. It knows no socket.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::protocol::{Release, Request, Response, WireError, encode_frame};
use crate::storage::metadata::SessionName;

/// Where the answers to one request go.
#[derive(Default)]
pub(super) struct Reply(pub Mutex<VecDeque<Response>>);

struct Entry {
    request: Request,
    bytes: usize,
    reply: Arc<Reply>,
    /// Its caller was told that it succeeded.
    is_buffered: bool,
}

#[derive(Default)]
pub(super) struct Outbox {
    entries: BTreeMap<u64, Entry>,
    last_id: u64,
    pub bytes: usize,
    /// From a grant until its release is answered, each with [`Release::is_orphan`].
    leases: HashMap<SessionName, bool>,
    pub is_subscribed: bool,
}

/// A commit that is not stored, or may not be.
pub(super) struct FailedCommit {
    pub sessions: Vec<SessionName>,
    /// The error, if nobody waits to be told.
    pub unreported: Option<WireError>,
}

impl Outbox {
    /// Returns the request's frame, and where its answers will be.
    pub(super) fn push(&mut self, request: Request, is_buffered: bool) -> (Vec<u8>, Arc<Reply>) {
        self.last_id += 1;
        self.is_subscribed |= matches!(request, Request::Subscribe);
        let (frame, reply) = (encode_frame(self.last_id, &request), Arc::<Reply>::default());
        self.bytes += frame.len();
        self.entries.insert(
            self.last_id,
            Entry { request, bytes: frame.len(), reply: reply.clone(), is_buffered },
        );
        (frame, reply)
    }

    pub(super) fn get_last_id(&self) -> u64 {
        self.last_id
    }

    /// Whether every request up to `id` is answered.
    pub(super) fn is_answered_through(&self, id: u64) -> bool {
        self.entries.first_key_value().is_none_or(|(first, _)| *first > id)
    }

    pub(super) fn has_leases(&self) -> bool {
        !self.leases.is_empty()
    }

    pub(super) fn has_writes(&self) -> bool {
        self.entries
            .values()
            .any(|entry| matches!(entry.request, Request::Append(_) | Request::Release(_)))
    }

    /// Makes each lease that is held now end as if its holder had died.
    pub(super) fn orphan_leases(&mut self) {
        self.leases.values_mut().for_each(|is_orphan| *is_orphan = true);
    }

    pub(super) fn build_release(&self, session: SessionName) -> Request {
        Request::Release(Release { is_orphan: self.leases.get(&session) == Some(&true), session })
    }

    pub(super) fn build_hello(&self, holder: &str) -> Request {
        let (leases, is_subscribed) = (self.leases.keys().cloned().collect(), self.is_subscribed);
        Request::Hello {
            holder: holder.into(),
            leases,
            first_new_id: self.last_id + 1,
            is_subscribed,
        }
    }

    /// Returns what a new leader has to be sent, in order.
    pub(super) fn list_unanswered(&self) -> impl Iterator<Item = (u64, &Request)> {
        self.entries.iter().map(|(id, entry)| (*id, &entry.request))
    }

    /// Calls `on_failure` before the request's caller can see that its commit has failed.
    pub(super) fn answer(
        &mut self,
        id: u64,
        response: Response,
        on_failure: impl FnOnce(FailedCommit),
    ) {
        if let (Response::Progress(..), Some(entry)) = (&response, self.entries.get(&id)) {
            return entry.reply.0.lock().push_back(response);
        }
        let Some(Entry { request, bytes, reply, is_buffered }) = self.entries.remove(&id) else {
            return;
        };
        self.bytes -= bytes;
        match (request, &response) {
            (Request::Acquire(session), Response::Version(_)) => {
                _ = self.leases.insert(session, false)
            }
            (Request::Release(release), _) => _ = self.leases.remove(&release.session),
            (Request::Append(append), Response::Failed(error)) => on_failure(FailedCommit {
                sessions: append.writes.into_iter().map(|write| write.name).collect(),
                unreported: is_buffered.then(|| error.clone()),
            }),
            _ => {}
        }
        reply.0.lock().push_back(response);
    }
}
