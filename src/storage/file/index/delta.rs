//! Changes to the index, in memory. Recording one never reads what came before it.

use foldhash::HashMap;

use super::positions::Positions;
use crate::event::Event;
use crate::event::codec::SessionSnapshot;
use crate::storage::metadata::{SessionMetadata, SessionName};
use crate::storage::position::Position;

#[derive(Clone, Debug, Default)]
pub(super) struct Change {
    /// The session begins here, so earlier rows under its name no longer apply.
    pub is_new_session: bool,
    /// The fields of the row that these events determine.
    row: Option<SessionMetadata>,
    pub positions: Positions,
    is_deleted: bool,
    has_forks: bool,
}

impl Change {
    /// Returns the change that creates a whole session.
    pub(super) fn from_row(row: SessionMetadata, positions: Positions) -> Self {
        Change { is_new_session: true, row: Some(row), positions, ..Change::default() }
    }

    /// `None` if this change does not affect it.
    pub(super) fn is_interrupted(&self) -> Option<bool> {
        if self.is_deleted {
            Some(false)
        } else {
            self.row.as_ref().map(SessionMetadata::is_interrupted)
        }
    }

    pub(super) fn apply_to(&self, older: Option<SessionMetadata>) -> Option<SessionMetadata> {
        let mut row = match (older.filter(|_| !self.is_new_session), self.row.clone()) {
            (Some(SessionMetadata { generation, base, live, has_forks, .. }), Some(row)) => {
                SessionMetadata { generation, base, has_forks, live: row.live.or(live), ..row }
            }
            (older, newer) => older.or(newer)?,
        };
        row.is_deleted |= self.is_deleted;
        row.has_forks |= self.has_forks;
        Some(row)
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Delta {
    pub(super) changes: HashMap<SessionName, Change>,
    /// The latest tombstone of each name.
    pub(super) tombstones: HashMap<SessionName, Position>,
}

impl Delta {
    pub(super) fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub(super) fn select_session(&self, name: &str) -> Option<Delta> {
        let changes = [(name.into(), self.changes.get(name)?.clone())].into_iter().collect();
        Some(Delta { changes, tombstones: HashMap::default() })
    }

    #[inline(always)]
    pub(crate) fn add_event(
        &mut self,
        position: Position,
        event: &Event<'_>,
        snapshot: &SessionSnapshot,
    ) {
        if let Some(base) = &snapshot.base {
            self.changes.entry((**base).into()).or_default().has_forks = true;
        }
        let change = match self.changes.get_mut(&*event.session) {
            Some(change) => change,
            None => self.changes.entry((*event.session).into()).or_default(),
        };
        if snapshot.is_first_record(event) {
            *change = Change { is_new_session: true, ..Change::default() };
        }
        change.positions.push(event.seq, position);
        let row = match &mut change.row {
            Some(row) => row,
            none => none.insert(build_first_row(position, event, snapshot)),
        };
        (row.last_seq, row.last_ts) = (event.seq, event.ts);
        (row.run_count, row.is_at_rest) = (snapshot.runs, snapshot.is_at_rest);
        if let Some(live) = &snapshot.live {
            row.live = Some((**live).clone());
        }
    }

    pub(super) fn delete(&mut self, position: Position, session: &str) {
        self.changes.entry(session.into()).or_default().is_deleted = true;
        self.tombstones.insert(session.into(), position);
    }
}

#[cold]
fn build_first_row(
    position: Position,
    event: &Event<'_>,
    snapshot: &SessionSnapshot,
) -> SessionMetadata {
    SessionMetadata {
        generation: position,
        last_seq: 0,
        last_ts: None,
        run_count: 0,
        is_at_rest: false,
        base: snapshot.base.as_ref().map(|base| ((**base).into(), event.seq - 1)),
        live: None,
        is_deleted: false,
        has_forks: false,
    }
}
