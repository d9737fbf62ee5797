//! Reads the index as of one moment, with no lock held.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::delta::{Change, Delta};
use super::positions::Positions;
use super::status::{GapState, InvalidIndex};
use super::tables::Snapshot;
use crate::storage::metadata::{SessionMetadata, SessionName};
use crate::storage::position::Position;

pub(crate) struct View {
    pub(super) stored: Option<Arc<Snapshot>>,
    /// Oldest first.
    pub(super) deltas: Vec<Arc<Delta>>,
    pub end: Position,
    pub gap: GapState,
    pub epoch: u32,
}

impl View {
    fn stored<T: Default>(
        &self,
        read: impl FnOnce(&Snapshot) -> Result<T, InvalidIndex>,
    ) -> Result<T, InvalidIndex> {
        self.stored.as_deref().map_or_else(|| Ok(T::default()), read)
    }

    /// The row of a session, deleted or not.
    pub(crate) fn get_row(&self, name: &str) -> Result<Option<SessionMetadata>, InvalidIndex> {
        Ok(self.apply_changes(name, self.stored(|it| it.get_row(name))?))
    }

    /// Applies `select` to every row, deleted or not, in no particular order.
    pub(crate) fn filter_map_rows<T>(
        &self,
        mut select: impl FnMut(&str, SessionMetadata) -> Option<T>,
    ) -> Result<Vec<T>, InvalidIndex> {
        let changed = self.deltas.iter().flat_map(|delta| delta.changes.keys());
        let (mut unstored, mut selected) =
            (HashSet::from_iter(changed.map(SessionName::as_str)), vec![]);
        let mut visit = |name: &str, stored| {
            selected.extend(self.apply_changes(name, stored).and_then(|row| select(name, row)));
        };
        self.stored(|stored| {
            stored.for_each_row(|name, row| {
                unstored.remove(name);
                visit(name, Some(row));
            })
        })?;
        unstored.into_iter().for_each(|name| visit(name, None));
        Ok(selected)
    }

    fn apply_changes(
        &self,
        name: &str,
        stored: Option<SessionMetadata>,
    ) -> Option<SessionMetadata> {
        let changes = self.deltas.iter().filter_map(|delta| delta.changes.get(name));
        changes.fold(stored, |row, change| change.apply_to(row))
    }

    pub(crate) fn list_interrupted(&self) -> Result<Vec<SessionName>, InvalidIndex> {
        let mut names: BTreeSet<SessionName> = self.stored(Snapshot::list_interrupted)?;
        for (name, change) in self.deltas.iter().flat_map(|delta| &delta.changes) {
            match change.is_interrupted() {
                Some(true) => _ = names.insert(name.clone()),
                Some(false) => _ = names.remove(name),
                None => {}
            }
        }
        Ok(names.into_iter().collect())
    }

    /// For each name that was ever deleted, the position before which its events are deleted.
    pub(crate) fn get_tombstones(&self) -> Result<HashMap<SessionName, Position>, InvalidIndex> {
        let mut tombstones = self.stored(Snapshot::get_tombstones)?;
        tombstones.extend(self.deltas.iter().flat_map(|delta| delta.tombstones.clone()));
        Ok(tombstones)
    }

    /// Returns the whole index as one change, without `removed_tombstones` and what they delete.
    pub(crate) fn copy_without(
        &self,
        removed_tombstones: &HashMap<SessionName, Position>,
    ) -> Result<Delta, InvalidIndex> {
        let rows = self.filter_map_rows(|name, row| {
            let is_removed = removed_tombstones.get(name).is_some_and(|it| row.generation < *it);
            (!is_removed).then(|| (SessionName::from(name), row))
        })?;
        let parents =
            HashSet::from_iter(rows.iter().filter_map(|(_, row)| Some(row.base.clone()?.0)));
        let mut copy = Delta { tombstones: self.get_tombstones()?, ..Delta::default() };
        copy.tombstones.retain(|name, position| removed_tombstones.get(name) != Some(position));
        for (name, mut row) in rows {
            let seqs = row.base.as_ref().map_or(1, |(_, inherited)| inherited + 1)..=row.last_seq;
            let mut positions = Positions::default();
            let found = self.get_positions(&name, row.generation, seqs.clone())?;
            seqs.zip(found).for_each(|(seq, position)| positions.push(seq, position));
            row.has_forks = parents.contains(&name);
            copy.changes.insert(name, Change::from_row(row, positions));
        }
        Ok(copy)
    }

    /// The positions of the events in `seqs` that the session stores itself. Empty unless `generation`
    /// is the position of its first record, since another session may have taken its name.
    pub(crate) fn get_positions(
        &self,
        name: &str,
        generation: Position,
        seqs: RangeInclusive<u64>,
    ) -> Result<Vec<Position>, InvalidIndex> {
        let (row, mut positions) = self.stored(|stored| stored.get_positions(name, &seqs))?;
        if self.apply_changes(name, row).is_none_or(|row| row.generation != generation) {
            return Ok(Vec::new());
        }
        for change in self.deltas.iter().filter_map(|delta| delta.changes.get(name)) {
            if change.is_new_session {
                positions.clear();
            }
            change.positions.collect(&seqs, &mut positions);
        }
        Ok(positions)
    }
}
