//! The queued operations that share one round trip and one transaction.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;

use super::fault::Fault;
use super::lease::{Grant, LeaseState};
use super::pool::{Parameter, Pool};
use super::reply::{Answer, Failure, Reply};
use super::rows::{CommitRows, EventRow, Write};
use crate::storage::metadata::SessionName;

/// A group takes no further commit once it is this large.
const MAX_GROUP_BYTES: usize = 4 << 20;

pub(super) struct Operation {
    pub kind: OperationKind,
    pub reply: Arc<Reply>,
    pub queued_at: Instant,
}

pub(super) enum OperationKind {
    Commit(CommitRows),
    Acquire(Arc<LeaseState>),
    Release(Arc<LeaseState>),
    /// Is answered once the earlier operations are.
    Barrier,
    /// A barrier that fails if a buffered commit has failed since the last one.
    Sync,
    /// The same, after which the queue takes no operation.
    Close,
}

impl OperationKind {
    pub(super) fn is_barrier(&self) -> bool {
        matches!(self, OperationKind::Barrier | OperationKind::Sync | OperationKind::Close)
    }
}

/// The argument of `commit_group`, which skips the statements for an absent field.
#[derive(Default, Serialize)]
struct Request {
    /// The sessions to take from a holder whose heartbeat has expired.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    claims: Vec<SessionName>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    creations: Vec<SessionName>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    writes: Vec<Write>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    has_edits: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    gap_note: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    releases: Vec<LeaseRequest>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    acquisitions: Vec<LeaseRequest>,
}

#[derive(Serialize)]
struct LeaseRequest {
    name: SessionName,
    token: u64,
    /// For a release: watchers are told of the session, as if its worker had died.
    is_abandoned: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Response {
    pub has_gap: Option<bool>,
    refusals: Vec<WriteRefusal>,
    grants: BTreeMap<SessionName, Grant>,
}

#[derive(Deserialize)]
struct WriteRefusal {
    commit_index: usize,
    name: SessionName,
    reason: String,
    holder_pid: Option<u32>,
}

/// The last thing that a group does to a session. The server applies them in this order.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// `is_alone`: the commit has no other write, so a later commit can be merged into it.
    Write {
        index: usize,
        is_alone: bool,
    },
    Release,
    Acquire,
}

#[derive(Default)]
pub(super) struct Group {
    pub operations: Vec<Operation>,
    /// For each operation, the index in `request.writes` of its first write.
    write_indexes: Vec<usize>,
    phases: BTreeMap<SessionName, Phase>,
    request: Request,
    bytes: usize,
}

impl Group {
    /// Whether the server would apply `operation` after all that the group does to its sessions.
    pub(super) fn can_add(&self, operation: &Operation) -> bool {
        match &operation.kind {
            _ if self.operations.is_empty() => true,
            _ if self.request.gap_note.is_some() => false,
            OperationKind::Commit(rows) => {
                let is_disjoint =
                    || rows.writes.iter().all(|it| !self.phases.contains_key(&it.name));
                self.bytes + rows.bytes <= MAX_GROUP_BYTES
                    && rows.gap_note.is_none()
                    && (self.find_merge_target(rows).is_some() || is_disjoint())
            }
            OperationKind::Acquire(lease) | OperationKind::Release(lease) => {
                // The row of a deleted session is removed only at the end of the transaction.
                match self.phases.get(&lease.name) {
                    Some(Phase::Write { index, .. }) => !self.request.writes[*index].is_edit(),
                    phase => phase != Some(&Phase::Acquire),
                }
            }
            _ => true,
        }
    }

    fn find_merge_target(&self, rows: &CommitRows) -> Option<usize> {
        let [write @ Write { lease_token: Some(_), .. }] = &rows.writes[..] else { return None };
        let Phase::Write { index, is_alone: true } = *self.phases.get(&write.name)? else {
            return None;
        };
        (self.request.writes[index].lease_token == write.lease_token).then_some(index)
    }

    pub(super) fn add(&mut self, operation: Operation) {
        let mut write_index = self.request.writes.len();
        let build_request = |lease: &LeaseState| LeaseRequest {
            name: lease.name.clone(),
            token: lease.token,
            is_abandoned: lease.is_lost(),
        };
        match &operation.kind {
            OperationKind::Commit(rows) => {
                self.bytes += rows.bytes;
                match self.find_merge_target(rows) {
                    Some(index) => {
                        self.request.writes[index].merge(&rows.writes[0]);
                        write_index = index;
                    }
                    None => self.add_writes(rows),
                }
            }
            OperationKind::Acquire(lease) => {
                self.request.claims.push(lease.name.clone());
                self.request.acquisitions.push(build_request(lease));
                self.phases.insert(lease.name.clone(), Phase::Acquire);
            }
            OperationKind::Release(lease) => {
                self.request.releases.push(build_request(lease));
                self.phases.insert(lease.name.clone(), Phase::Release);
            }
            _ => {}
        }
        self.write_indexes.push(write_index);
        self.operations.push(operation);
    }

    /// A commit is identified by the index of its first write.
    fn add_writes(&mut self, rows: &CommitRows) {
        let (request, is_alone) = (&mut self.request, rows.writes.len() == 1);
        let commit_index = request.writes.len();
        request.gap_note = rows.gap_note.clone();
        request.creations.extend(rows.creations.iter().cloned());
        for write in &rows.writes {
            if write.lease_token.is_none() && write.expected_seq.is_some() {
                request.claims.push(write.name.clone());
            }
            request.has_edits |= write.is_edit();
            self.phases
                .insert(write.name.clone(), Phase::Write { index: request.writes.len(), is_alone });
            request.writes.push_mut(write.clone()).commit_index = commit_index;
        }
    }

    /// Sends the group. With the same `group_id`, it is applied once however often it is sent.
    pub(super) async fn send(
        &self,
        pool: &Pool,
        (worker_id, group_id): (i64, i64),
        timeout: Duration,
    ) -> Result<Response, Fault> {
        if self.phases.is_empty() && self.request.gap_note.is_none() {
            return Ok(Response::default());
        }
        let mut events = Vec::<(usize, &EventRow)>::new();
        for (operation, first_index) in self.operations.iter().zip(&self.write_indexes) {
            if let OperationKind::Commit(rows) = &operation.kind {
                events.extend(rows.events.iter().map(|row| (first_index + row.write_index, row)));
            }
        }
        macro_rules! column {
            ($type:ident, $get_value:expr) => {
                (&Vec::from_iter(events.iter().map($get_value)), Type::$type)
            };
        }
        let sql = "select keelog.commit_group($1, $2, $3, $4::jsonb, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16)";
        let parameters: [Parameter<'_>; _] = [
            (&worker_id, Type::INT8),
            (&group_id, Type::INT8),
            (&pool.config.trusts_timeline, Type::BOOL),
            (&serde_json::to_string(&self.request).unwrap_or_default(), Type::TEXT),
            (&Vec::from_iter(self.phases.keys().map(|name| &**name)), Type::TEXT_ARRAY),
            column!(INT4_ARRAY, |(index, _)| *index as i32 + 1),
            column!(INT8_ARRAY, |(_, row)| row.seq),
            column!(INT8_ARRAY, |(_, row)| row.unix_ms),
            column!(INT8_ARRAY, |(_, row)| row.run_count),
            column!(BOOL_ARRAY, |(_, row)| row.is_at_rest),
            column!(TEXT_ARRAY, |(index, _)| &*self.request.writes[*index].name),
            column!(TEXT_ARRAY, |(_, row)| &*row.run),
            column!(TEXT_ARRAY, |(_, row)| row.type_name),
            column!(TEXT_ARRAY, |(_, row)| row.tool.as_deref()),
            column!(TEXT_ARRAY, |(_, row)| row.edits.as_deref()),
            column!(TEXT_ARRAY, |(_, row)| &*row.text),
        ];
        // A second more for each MiB, so that a large commit on a slow link can finish.
        let timeout = timeout.saturating_add(Duration::from_secs(self.bytes as u64 >> 20));
        let rows = pool.query(sql, &parameters, timeout).await?;
        let response = match rows.first().map(|row| row.try_get::<_, Option<&str>>(0)) {
            Some(Ok(None)) => Some(Response::default()),
            Some(Ok(Some(text))) => serde_json::from_str(text).ok(),
            _ => None,
        };
        response.ok_or_else(|| Fault::from_bad_response(&pool.config.location))
    }

    /// Returns each operation with its answer.
    pub(super) fn into_answers(
        self,
        response: &Response,
    ) -> impl Iterator<Item = (Operation, Answer)> {
        self.operations.into_iter().zip(self.write_indexes).map(|(operation, commit_index)| {
            let answer = match &operation.kind {
                OperationKind::Commit(rows) => {
                    let refusal =
                        response.refusals.iter().find(|it| it.commit_index == commit_index);
                    refusal.map_or(Ok(Grant::default()), |refusal| Err(refusal.to_failure(rows)))
                }
                OperationKind::Acquire(lease) => {
                    let grant = response.grants.get(&lease.name).copied().unwrap_or_default();
                    let failure = Failure::Held(lease.name.clone(), grant.holder_pid);
                    if grant.is_granted { Ok(grant) } else { Err(failure) }
                }
                _ => Ok(Grant::default()),
            };
            (operation, answer)
        })
    }
}

impl WriteRefusal {
    fn to_failure(&self, rows: &CommitRows) -> Failure {
        let name = self.name.clone();
        match (&*self.reason, rows.writes.iter().find(|write| write.name == name)) {
            ("gap", _) => Failure::Gap(name),
            ("held", _) => Failure::Held(name, self.holder_pid),
            (_, Some(Write { lease_token: Some(_), .. })) => Failure::LeaseLost(name),
            (_, Some(Write { expected_seq: None, .. })) => Failure::NoSuchSession(name),
            _ => Failure::Conflict(name),
        }
    }
}
