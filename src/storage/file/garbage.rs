//! Which records a vacuum removes.

use std::borrow::Cow;
use std::collections::BTreeMap;

use foldhash::HashMap;

use super::index::{InvalidIndex, View};
use super::wal::{LogDir, RecordFilter};
use crate::error::{Damage, StorageResult as Result};
use crate::event::codec::{Entry, Undecodable};
use crate::storage::metadata::{SessionMetadata, SessionName};
use crate::storage::position::Position;

pub(super) struct Garbage<'a> {
    dir: &'a LogDir,
    tombstones: HashMap<SessionName, Position>,
    inherited: HashMap<SessionName, (Position, u64)>,
}

impl<'a> Garbage<'a> {
    pub(super) fn find(dir: &'a LogDir, view: &View) -> Result<Self, InvalidIndex> {
        let (tombstones, mut inherited) = (view.get_tombstones()?, HashMap::default());
        if !tombstones.is_empty() {
            let is_relevant = |row: &SessionMetadata| row.is_deleted || row.base.is_some();
            let rows =
                view.filter_map_rows(|name, row| is_relevant(&row).then(|| (name.into(), row)))?;
            inherited = find_inherited_from_deleted(&rows.into_iter().collect());
        }
        Ok(Garbage { dir, tombstones, inherited })
    }

    /// Returns the tombstones that are removed, with all that they delete.
    pub(super) fn list_removed_tombstones(&self) -> HashMap<SessionName, Position> {
        let removed =
            self.tombstones.iter().filter(|(name, _)| !self.inherited.contains_key(*name));
        removed.map(|(name, position)| (name.clone(), *position)).collect()
    }

    pub(super) fn list_kept_for_forks(&self) -> Vec<String> {
        let mut names = Vec::from_iter(self.inherited.keys().map(SessionName::to_string));
        names.sort_unstable();
        names
    }
}

impl RecordFilter for Garbage<'_> {
    fn classify<'a>(&self, position: Position, payload: &'a [u8]) -> Result<Option<Cow<'a, str>>> {
        let undecodable = |Undecodable| self.dir.build_damage_error(position, Damage::Undecodable);
        let (name, seq) = match Entry::decode(payload).map_err(undecodable)? {
            Entry::Event(event, _) => (event.session, Some(event.seq)),
            Entry::Deleted { session } => (session.into(), None),
            Entry::GapMarked | Entry::GapAccepted { .. } => return Ok(Some("".into())),
        };
        let is_inherited = |&(first, last_seq): &(Position, u64)| {
            position >= first && seq.is_none_or(|seq| seq <= last_seq)
        };
        let is_live = self.tombstones.get(&*name).is_none_or(|tombstone| position > *tombstone)
            || self.inherited.get(&*name).is_some_and(is_inherited);
        Ok(is_live.then_some(name))
    }

    fn list_sessions(&self) -> impl Iterator<Item = &str> {
        self.tombstones.keys().map(SessionName::as_str)
    }
}

/// For each deleted session that a live one reads from: its first record, and the last `seq` needed.
fn find_inherited_from_deleted(
    rows: &BTreeMap<SessionName, SessionMetadata>,
) -> HashMap<SessionName, (Position, u64)> {
    let mut needed = HashMap::<SessionName, (Position, u64)>::default();
    for fork in rows.values().filter(|row| !row.is_deleted) {
        let mut base = fork.base.as_ref();
        while let Some((name, seq)) = base
            && let Some(parent) = rows.get(name).filter(|row| row.is_deleted)
        {
            let (_, last_seq) = needed.entry(name.clone()).or_insert((parent.generation, 0));
            // Its ancestors were added when it was first visited.
            base = parent.base.as_ref().filter(|_| *last_seq == 0);
            *last_seq = (*last_seq).max(*seq).max(1);
        }
    }
    needed
}
