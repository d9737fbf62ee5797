//! The file log as a [`BackendReader`].

use std::collections::VecDeque;
use std::path::Path;

use super::index::{GapState, View};
use super::source::{ScanSource, chain_pending_gaps};
use super::store::Store;
use super::wal::WriterLock;
use super::{backup, verify};
use crate::error::Result;
use crate::event::codec::Entry;
use crate::storage::events::{Events, RecordSource};
use crate::storage::metadata::{SessionMetadata, SessionName};
use crate::storage::position::Position;
use crate::storage::reader::{BackendReader, LogStatus, Selection, SessionFilter};
use crate::storage::reports::{Backup, Progress, Tail, Verified};

/// Selected `seq`s that are at most this far apart are located with one lookup.
const MAX_SEQ_DISTANCE: u64 = 256;

/// Counts the `log_gap` that a writer's open would add to the session.
fn include_pending_gap(mut row: SessionMetadata, gap: GapState) -> SessionMetadata {
    if gap == GapState::Unmarked && row.is_interrupted() {
        (row.last_seq, row.last_ts) = (row.last_seq + 1, None);
    }
    row
}

impl BackendReader for Store {
    fn get_location(&self) -> &Path {
        &self.dir.path
    }

    fn get_status(&self) -> Result<LogStatus> {
        let state = self.lock_state()?;
        let tail = state.scan.map_or(Tail::Clean, |scan| scan.verdict);
        Ok(LogStatus { tail, has_gap: state.index.gap != GapState::None, end: state.index.end })
    }

    fn has_writer(&self) -> Result<bool> {
        Ok(WriterLock::is_held(&self.dir)?)
    }

    fn refresh(&self) -> Result<()> {
        self.refresh_state()
    }

    fn clear_cache(&self) -> Result<()> {
        self.lock_state()?.segments.clear_cache();
        Ok(())
    }

    fn get_session_including_deleted(&self, name: &str) -> Result<Option<SessionMetadata>> {
        self.query_index(Some(name), |view| {
            Ok(view.get_row(name)?.map(|row| include_pending_gap(row, view.gap)))
        })
    }

    fn list_sessions(&self, filter: SessionFilter) -> Result<Vec<(SessionName, SessionMetadata)>> {
        self.query_index(None, |view| {
            let build_item = |name: &str, row| (name.into(), include_pending_gap(row, view.gap));
            match filter {
                SessionFilter::All => view
                    .filter_map_rows(|name, row| (!row.is_deleted).then(|| build_item(name, row))),
                SessionFilter::EndedBefore(unix_ms) => view.filter_map_rows(|name, row| {
                    row.has_ended_before(unix_ms).then(|| build_item(name, row))
                }),
                SessionFilter::Interrupted => {
                    let get_item = |name: SessionName| {
                        Ok(view.get_row(&name)?.map(|row| build_item(&name, row)))
                    };
                    view.list_interrupted()?
                        .into_iter()
                        .map(get_item)
                        .filter_map(Result::transpose)
                        .collect()
                }
            }
        })
    }

    fn read_events(
        &self,
        name: &str,
        session: &SessionMetadata,
        selection: Selection<'_>,
    ) -> Result<Events> {
        let Selection { seqs, range, is_durable_only } = selection;
        let mut ranges = Vec::new();
        for chunk in seqs.chunk_by(|a, b| b - a <= MAX_SEQ_DISTANCE) {
            let located = self.locate(name, session, chunk[0]..=chunk[chunk.len() - 1])?;
            ranges.extend(located.iter().flat_map(|range| range.select(chunk)));
        }
        let is_selected =
            |gap: &Entry<'_>| matches!(gap, Entry::Event(it, _) if range.contains(&it.seq));
        let gaps = Vec::from_iter(self.get_pending_gap(name)?.filter(is_selected));
        ranges.extend(self.locate(
            name,
            session,
            *range.start()..=range.end() - gaps.len() as u64,
        )?);
        if is_durable_only {
            let durable_end = self.get_durable_end()?;
            ranges.iter_mut().for_each(|range| range.positions.retain(|it| *it < durable_end));
        }
        let source = Box::new(self.open_source(name, ranges)?);
        Ok(Events::new(chain_pending_gaps(source, gaps), Some(name)))
    }

    fn locate_event(
        &self,
        name: &str,
        session: &SessionMetadata,
        seq: u64,
    ) -> Result<(SessionName, u64)> {
        let (event, snapshot) = self.read_record(name, session, seq)?;
        Ok((event.session.into(), snapshot.runs))
    }

    fn scan_events(&self, from: Position) -> Result<Events> {
        let (mut cursor, _, (tombstones, gap)) =
            self.open_pinned_cursor(from, |view| Ok((view.get_tombstones()?, view.gap)))?;
        cursor.align()?;
        let mut gaps = Vec::new();
        if gap == GapState::Unmarked {
            for name in self.query_index(None, View::list_interrupted)? {
                gaps.extend(self.get_pending_gap(&name)?);
            }
        }
        let source = ScanSource { cursor, tombstones, writer: self.get_open_writer().cloned() };
        Ok(Events::new(chain_pending_gaps(Box::new(source), gaps), None))
    }

    fn find_latest(&self, count: usize) -> Result<Position> {
        let (tombstones, end) =
            self.query_index(None, |view| Ok((view.get_tombstones()?, view.end)))?;
        let (mut tombstones, mut start, mut remaining_count) = (tombstones, end, count);
        // Records can only be read forwards, so this reads whole files, newest first.
        let (mut number, mut file_end) = (end.segment(), end);
        while remaining_count > 0 && number > 0 && end > Position::START {
            let file_start = Position::start_of(self.dir.open_segment(number)?.header.number);
            let mut source = ScanSource {
                cursor: self.open_cursor(file_start, file_end)?,
                tombstones,
                writer: None,
            };
            let mut latest = VecDeque::new();
            while let Some(position) = source.advance()? {
                latest.push_back(position);
                latest.retain_back(remaining_count);
            }
            (start, remaining_count) =
                (latest.front().copied().unwrap_or(start), remaining_count - latest.len());
            (tombstones, number, file_end) =
                (source.tombstones, file_start.segment() - 1, file_start);
        }
        Ok(start)
    }

    fn verify(&self, progress: Progress<'_>) -> Result<Verified> {
        verify::verify(self, progress)
    }

    fn backup(&self, destination: &Path, progress: Progress<'_>) -> Result<Backup> {
        backup::backup(self, destination, progress)
    }
}
