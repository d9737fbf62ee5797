//! Finds a session's records through the index, for a writer and a reader alike.

use std::io::ErrorKind;
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};

use super::index::{GapState, Index, InvalidIndex, Tables, View};
use super::source::{EventRange, SessionSource};
use super::state::{LogState, Role};
use super::wal::{Cursor, INDEX, LogDir, Writer};
use crate::error::{AtPath, Damage, Error, Result};
use crate::event::codec::{Entry, EventHeader, SessionSnapshot, Undecodable};
use crate::event::{Body, Event};
use crate::storage::events::RecordSource;
use crate::storage::metadata::{SessionMetadata, SessionName};
use crate::storage::position::Position;

pub(crate) struct Store {
    pub(super) dir: LogDir,
    writer: Option<Arc<Writer>>,
    /// An append holds this, so that the index and the log take batches in one order.
    state: Mutex<LogState>,
    /// The writer's stored index. A checkpoint, a rebuild or a reload holds this throughout.
    pub(super) tables: Mutex<Option<Tables>>,
}

impl Store {
    pub(super) fn new(
        dir: LogDir,
        writer: Option<Arc<Writer>>,
        mut state: LogState,
        tables: Option<Tables>,
    ) -> Self {
        state.index.freeze();
        Store { dir, writer, state: Mutex::new(state), tables: Mutex::new(tables) }
    }

    pub(crate) fn open_to_read(dir: LogDir) -> Result<Self> {
        let (state, _) = LogState::load(&dir, Role::Reader, true)?;
        Ok(Store::new(dir, None, state, None))
    }

    /// Fails in a forked child, where the lock may be held for ever.
    pub(super) fn lock_state(&self) -> Result<MutexGuard<'_, LogState>> {
        self.writer.as_ref().map_or(Ok(()), |writer| writer.check_process())?;
        Ok(self.state.lock())
    }

    /// Locks the state with the result of `query`, which is run again if the index was invalid.
    #[inline(always)]
    pub(super) fn lock_after<T>(
        &self,
        mut query: impl FnMut(&mut LogState) -> Result<T, InvalidIndex>,
    ) -> Result<(MutexGuard<'_, LogState>, T)> {
        loop {
            let mut state = self.lock_state()?;
            if let Ok(result) = query(&mut state) {
                return Ok((state, result));
            }
            drop(state);
            self.replace_index(&mut self.tables.lock(), false)?;
        }
    }

    /// Returns this process's writer, until it closes.
    pub(super) fn get_open_writer(&self) -> Option<&Arc<Writer>> {
        self.writer.as_ref().filter(|writer| !writer.has_closed())
    }

    /// Catches up with what another process has appended.
    pub(super) fn refresh_state(&self) -> Result<()> {
        if self.get_open_writer().is_none() {
            self.lock_state()?.refresh()?;
        }
        Ok(())
    }

    /// Runs `query` about `session`, or about all. An invalid index is replaced and queried again.
    pub(super) fn query_index<T>(
        &self,
        session: Option<&str>,
        query: impl Fn(&View) -> Result<T, InvalidIndex>,
    ) -> Result<T> {
        // One thread replaces the index at a time, or each would undo the others' work.
        let mut tables = None;
        for attempts_left in (0..5).rev() {
            let view = self.lock_state()?.index.get_view(session);
            match (query(&view), &mut tables) {
                (Ok(result), _) => return Ok(result),
                (Err(InvalidIndex), None) => tables = Some(self.tables.lock()),
                (Err(InvalidIndex), Some(tables)) => {
                    self.replace_index(tables, attempts_left > 1)?
                }
            }
        }
        Ok(Err(ErrorKind::InvalidData.into()).at("read", &self.dir.path.join(INDEX))?)
    }

    /// With `use_index`, a reader tries the stored one: most likely a writer has checkpointed since.
    fn replace_index(&self, tables: &mut Option<Tables>, use_index: bool) -> Result<()> {
        if self.get_open_writer().is_some() {
            let is_stored = self.lock_state()?.index.is_stored();
            return if is_stored { self.rebuild_index(tables) } else { Ok(()) };
        }
        self.lock_state()?.check_not_replaced()?;
        let (mut state, _) = LogState::load(&self.dir, Role::Reader, use_index)?;
        state.index.freeze();
        self.lock_state()?.replace(state);
        Ok(())
    }

    /// Builds the writer's index again from the segments, while appends go on.
    pub(super) fn rebuild_index(&self, tables: &mut Option<Tables>) -> Result<()> {
        let (end, mut index) = {
            let index = &mut self.lock_state()?.index;
            index.freeze();
            (index.end, Index::empty(index.epoch))
        };
        let mut cursor = self.open_cursor(Position::START, end)?;
        cursor.pin();
        index.catch_up(&mut cursor)?;
        self.lock_state()?.index.replace_stored(index);
        *tables = None;
        Ok(())
    }

    /// Moves the writer's index into memory, without `removed_tombstones` and what they delete.
    pub(super) fn copy_index(
        &self,
        tables: &mut Option<Tables>,
        removed_tombstones: &HashMap<SessionName, Position>,
    ) -> Result<()> {
        let view = {
            let index = &mut self.lock_state()?.index;
            index.freeze();
            index.get_view(None)
        };
        let Ok(copy) = view.copy_without(removed_tombstones) else {
            return self.rebuild_index(tables);
        };
        self.lock_state()?.index.replace_stored_by_delta(copy);
        *tables = None;
        Ok(())
    }

    /// Returns a cursor over the records up to `end`, once they are durable.
    pub(super) fn open_cursor(&self, from: Position, end: Position) -> Result<Cursor> {
        self.get_open_writer().map_or(Ok(()), |writer| writer.wait(end))?;
        Ok(Cursor::new(&self.lock_state()?.segments, from, end))
    }

    /// Returns a cursor that no vacuum can disturb, its end, and the result of `query` at that end.
    pub(super) fn open_pinned_cursor<T>(
        &self,
        from: Position,
        query: impl Fn(&View) -> Result<T, InvalidIndex>,
    ) -> Result<(Cursor, Position, T)> {
        loop {
            let (result, end, epoch) =
                self.query_index(None, |view| Ok((query(view)?, view.end, view.epoch)))?;
            let mut cursor = self.open_cursor(from, end)?;
            if cursor.pin() > epoch {
                self.refresh_state()?;
                if self.lock_state()?.index.epoch > epoch {
                    continue;
                }
            }
            return Ok((cursor, end, result));
        }
    }

    /// Returns the end of what can be read without waiting.
    pub(super) fn get_durable_end(&self) -> Result<Position> {
        let end = self.lock_state()?.index.end;
        Ok(self.get_open_writer().map_or(end, |writer| writer.get_durable_end().min(end)))
    }

    pub(super) fn get_row_including_deleted(&self, name: &str) -> Result<Option<SessionMetadata>> {
        self.query_index(Some(name), |view| view.get_row(name))
    }

    pub(super) fn get_row(&self, name: &str) -> Result<SessionMetadata> {
        let row = self.get_row_including_deleted(name)?.filter(|row| !row.is_deleted);
        row.ok_or_else(|| Error::NoSuchSession(name.into()))
    }

    /// Returns where the events `seqs` of a session are, in its own records and inherited ones.
    /// [`Error::NoSuchSession`] if the generation of `row` is gone, whoever has its name now.
    pub(super) fn locate(
        &self,
        name: &str,
        row: &SessionMetadata,
        seqs: RangeInclusive<u64>,
    ) -> Result<Vec<EventRange>> {
        let (mut owner, mut generation, mut base) =
            (SessionName::from(name), row.generation, row.base.clone());
        let (mut ranges, mut last_seq) = (Vec::new(), *seqs.end());
        let build_error = || match self.get_row(name) {
            Ok(now) if now.generation == row.generation => {
                self.dir.build_damage_error(row.generation, Damage::OutOfSequence).into()
            }
            Ok(_) => Error::NoSuchSession(name.into()),
            Err(error) => error,
        };
        while *seqs.start() <= last_seq {
            let first_seq =
                base.as_ref().map_or(1, |(_, inherited)| inherited + 1).max(*seqs.start());
            if first_seq <= last_seq {
                let positions = self.query_index(Some(&owner), |view| {
                    view.get_positions(&owner, generation, first_seq..=last_seq)
                })?;
                if positions.len() as u64 != last_seq - first_seq + 1 {
                    return Err(build_error());
                }
                ranges.push(EventRange { owner, first_seq, positions });
                last_seq = first_seq - 1;
            }
            let Some((parent, inherited)) = base.filter(|_| *seqs.start() <= last_seq) else {
                break;
            };
            // A parent is older than its fork, and inherits less.
            let is_parent = |it: &SessionMetadata| {
                it.generation < generation && it.base.as_ref().is_none_or(|base| base.1 < inherited)
            };
            let parent_row = self.get_row_including_deleted(&parent)?.filter(is_parent);
            SessionMetadata { generation, base, .. } = parent_row.ok_or_else(build_error)?;
            owner = parent;
        }
        ranges.reverse();
        Ok(ranges)
    }

    /// Opens the located records of the session `name`, once they are durable.
    pub(super) fn open_source(&self, name: &str, ranges: Vec<EventRange>) -> Result<SessionSource> {
        let last = ranges.iter().filter_map(|it| it.positions.last()).max();
        if let (Some(writer), Some(last)) = (self.get_open_writer(), last) {
            writer.wait(last.plus(1))?;
        }
        Ok(SessionSource::new(
            self.open_cursor(Position::START, self.get_durable_end()?)?,
            name,
            ranges,
        ))
    }

    /// Returns the event at `seq` under the name of the session that stores it, with its snapshot.
    pub(super) fn read_record(
        &self,
        name: &str,
        row: &SessionMetadata,
        seq: u64,
    ) -> Result<(Event<'static>, SessionSnapshot)> {
        let mut source = self.open_source(name, self.locate(name, row, seq..=seq)?)?;
        let position = source.advance()?.ok_or_else(|| Error::NoSuchSession(name.into()))?;
        let decoded = EventHeader::decode(source.get_payload())
            .and_then(|(header, snapshot)| Ok((header.into_event()?.into_owned(), snapshot)));
        decoded.map_err(|Undecodable| source.build_undecodable_error(position))
    }

    /// Returns the `log_gap` that a writer's open is to add to the session `name`, if any.
    pub(super) fn get_pending_gap(&self, name: &str) -> Result<Option<Entry<'static>>> {
        if self.lock_state()?.index.gap != GapState::Unmarked {
            return Ok(None);
        }
        let row = self.get_row(name)?;
        if row.is_at_rest {
            return Ok(None);
        }
        let (Event { run, seq, .. }, _) = self.read_record(name, &row, row.last_seq)?;
        let event = Event { seq: seq + 1, ..Event::new(name.to_owned(), run, Body::LogGap {}) };
        Ok(Some(Entry::Event(event, SessionSnapshot { runs: row.run_count, ..Default::default() })))
    }
}
