//! A commit as the rows that it changes.

use std::sync::Arc;

use compact_str::CompactString;
use serde::Serialize;

use super::lease::LeaseState;
use crate::event::codec::SessionSnapshot;
use crate::event::{Body, Event, normalize_timestamp};
use crate::storage::backend::{Commit, CommitKind, LeaseCondition, SessionWrite};
use crate::storage::metadata::{SessionName, SessionVersion};

/// The generation of a session that was created without a lease, until it is read from the server.
pub(super) const UNKNOWN_GENERATION: u64 = 0;

/// One session's part in a commit: `session_write` in `functions.sql`.
#[derive(Clone, Default, Serialize)]
pub(super) struct Write {
    pub commit_index: usize,
    pub name: SessionName,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lease_token: Option<u64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub requires_free: bool,
    generation: Option<u64>,
    /// `None` for the parent of a fork, which only has to exist.
    pub expected_seq: Option<u64>,
    starts_attempt: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_deletion: bool,
    #[serde(flatten)]
    state: Option<SessionState>,
}

/// The columns of `sessions` after a write that has events.
#[derive(Clone, Default, Serialize)]
struct SessionState {
    last_seq: u64,
    last_ts: Option<u64>,
    run_count: u64,
    is_at_rest: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    base_name: Option<SessionName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    base_seq: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    live_seqs: Option<String>,
}

impl Write {
    fn new(write: &SessionWrite<'_>, is_deletion: bool) -> Self {
        Write {
            name: write.name.into(),
            lease_token: match write.lease {
                LeaseCondition::Held(token) => Some(token),
                _ => None,
            },
            requires_free: write.lease == LeaseCondition::Free,
            generation: match write.version {
                SessionVersion::Live { generation, .. } => {
                    Some(generation.into()).filter(|it| *it != UNKNOWN_GENERATION)
                }
                _ => None,
            },
            expected_seq: Some(write.version.get_last_seq()),
            is_deletion,
            ..Write::default()
        }
    }

    fn add_event(&mut self, event: &Event<'_>, snapshot: &SessionSnapshot) {
        let state = self.state.get_or_insert_default();
        (state.last_seq, state.last_ts) = (event.seq, event.ts);
        (state.run_count, state.is_at_rest) = (snapshot.runs, snapshot.is_at_rest);
        if let Some(base) = &snapshot.base {
            (state.base_name, state.base_seq) = (Some((**base).into()), Some(event.seq - 1));
        }
        if let Some(live) = &snapshot.live {
            state.live_seqs = serde_json::to_string(live).ok();
        }
    }

    /// Makes this write include `next`, the following one under the same lease.
    pub(super) fn merge(&mut self, next: &Write) {
        self.starts_attempt |= next.starts_attempt;
        if let Some(mut state) = next.state.clone() {
            state.live_seqs = state.live_seqs.or_else(|| self.state.take()?.live_seqs);
            self.state = Some(state);
        }
    }

    /// Whether it forks or deletes a session.
    pub(super) fn is_edit(&self) -> bool {
        self.is_deletion || self.state.as_ref().is_some_and(|state| state.base_name.is_some())
    }
}

pub(super) struct EventRow {
    /// The index of its session among the commit's writes.
    pub write_index: usize,
    pub seq: i64,
    pub unix_ms: Option<i64>,
    pub run_count: i64,
    pub is_at_rest: bool,
    pub run: CompactString,
    pub type_name: &'static str,
    pub tool: Option<CompactString>,
    /// The snapshot's `live` and `base` as JSON, if it has either.
    pub edits: Option<String>,
    pub text: String,
}

impl EventRow {
    fn new(write_index: usize, event: &Event<'_>, snapshot: &SessionSnapshot) -> Self {
        let SessionSnapshot { is_at_rest, runs, live, base } = snapshot;
        let mut text = String::with_capacity(256);
        event.write_json(&mut text);
        EventRow {
            write_index,
            seq: event.seq.cast_signed(),
            unix_ms: event.ts.map(|ts| normalize_timestamp(ts).cast_signed()),
            run_count: runs.cast_signed(),
            is_at_rest: *is_at_rest,
            run: (*event.run).into(),
            type_name: event.body.type_name(),
            tool: match &event.body {
                Body::ToolCall { tool, .. }
                | Body::ToolDispatch { tool, .. }
                | Body::ToolResponse { tool, .. } => Some((**tool).into()),
                _ => None,
            },
            edits: (live.is_some() || base.is_some())
                .then(|| serde_json::to_string(&(live, base)).unwrap_or_default()),
            text,
        }
    }
}

#[derive(Default)]
pub(super) struct CommitRows {
    pub writes: Vec<Write>,
    pub events: Vec<EventRow>,
    /// The sessions that it creates without a lease, in the order of their first events.
    pub creations: Vec<SessionName>,
    pub gap_note: Option<String>,
    /// About how much it adds to a request.
    pub bytes: usize,
    /// The leases that its writes name.
    pub leases: Vec<Arc<LeaseState>>,
    /// Its caller was told that it succeeded.
    pub is_buffered: bool,
}

impl CommitRows {
    pub(super) fn new(writes: &[SessionWrite<'_>], commit: &Commit<'_>) -> Self {
        let is_deletion = matches!(commit.kind, CommitKind::Delete);
        let mut rows = CommitRows::default();
        rows.writes.extend(writes.iter().map(|write| Write::new(write, is_deletion)));
        for (event, snapshot) in commit.events {
            let index = writes.partition_point(|write| write.name < &*event.session);
            let (write, row) = (&mut rows.writes[index], EventRow::new(index, event, snapshot));
            write.add_event(event, snapshot);
            if snapshot.is_first_record(event) && write.lease_token.is_none() {
                rows.creations.push(write.name.clone());
            }
            write.starts_attempt |=
                event.body.starts_attempt() && !matches!(commit.kind, CommitKind::Import);
            rows.bytes += row.text.len() + event.session.len() + event.run.len() + 128;
            rows.events.push(row);
        }
        match commit.kind {
            CommitKind::Fork { parent, generation } => {
                let (name, generation) = (parent.into(), Some(generation.into()));
                rows.writes.push(Write { name, generation, ..Write::default() });
            }
            CommitKind::AcceptGap { note } => rows.gap_note = Some(note.text().into()),
            _ => {}
        }
        rows
    }
}
