//! Reads rows of `events` a page at a time.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use tokio_postgres::Row;

use super::database::{Database, OwnedParameter, parameters};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::event::codec::{Encoder, SessionSnapshot};
use crate::storage::events::RecordSource;
use crate::storage::metadata::SessionName;
use crate::storage::position::Position;

const MAX_PAGE_ROWS: usize = 2000;
/// A page ends with the event that takes it past this size.
const MAX_PAGE_BYTES: usize = 4 << 20;

/// Events that one session stores.
pub(super) struct SeqList {
    pub owner: SessionName,
    pub session_id: i64,
    pub seqs: VecDeque<u64>,
}

pub(super) enum Pages {
    Session {
        name: SessionName,
        lists: VecDeque<SeqList>,
    },
    /// No event can appear before `end` any more.
    Log {
        end: Position,
        may_extend: bool,
    },
}

pub(super) struct PageSource {
    database: Arc<Database>,
    pages: Pages,
    rows: VecDeque<Row>,
    payload: Bytes,
    next_position: Position,
}

impl PageSource {
    pub(super) fn new(database: &Arc<Database>, pages: Pages, from: Position) -> Self {
        let (database, rows, payload) = (database.clone(), VecDeque::new(), Bytes::new());
        PageSource { database, pages, rows, payload, next_position: from }
    }

    fn fetch_page(&mut self) -> Result<Vec<Row>> {
        let (database, from) = (&*self.database, self.next_position);
        match &mut self.pages {
            Pages::Session { name, lists } => {
                lists.pop_front_if(|list| list.seqs.is_empty());
                lists.front_mut().map_or(Ok(Vec::new()), |list| list.fetch_page(database, name))
            }
            Pages::Log { end, may_extend } => {
                let mut rows = scan_page(database, from, *end)?;
                if rows.is_empty() && std::mem::take(may_extend) {
                    let sql = "select keelog.get_stable_end($1) as end";
                    let found = database.query(sql, parameters![to_bigint(*end) => INT8])?;
                    let new_end = database.get_u64(database.get_first(&found)?, "end")?.into();
                    rows = scan_page(database, from.max(*end), new_end)?;
                    *end = new_end;
                }
                if rows.is_empty() {
                    self.next_position = from.max(*end);
                }
                Ok(rows)
            }
        }
    }

    /// Converts a row to the binary encoding, which is what [`Events`](crate::Events) decodes.
    fn encode_row(&self, row: &Row, position: Position) -> Result<Bytes> {
        let (database, build_error) = (&self.database, || self.build_undecodable_error(position));
        let (text, edits): (&str, Option<&str>) =
            (database.get(row, "event")?, database.get(row, "edits")?);
        let (live, base) =
            edits.map_or(Ok((None, None)), serde_json::from_str).map_err(|_| build_error())?;
        let (is_at_rest, runs) =
            (database.get(row, "is_at_rest")?, database.get_u64(row, "run_count")?);
        let seq = database.get_u64(row, "seq")?;
        let event = Event::parse(text).ok().filter(|it| it.seq == seq).ok_or_else(build_error)?;
        let mut payload = Vec::with_capacity(text.len());
        Encoder(&mut payload).event(&event, &SessionSnapshot { is_at_rest, runs, live, base });
        Ok(payload.into())
    }
}

fn to_bigint(position: Position) -> i64 {
    i64::try_from(u64::from(position)).unwrap_or(i64::MAX)
}

fn query_page(
    database: &Database,
    condition: &str,
    order: &str,
    parameters: Vec<OwnedParameter>,
) -> Result<Vec<Row>> {
    let sql = format!(
        "select * from (
            select position, seq, run_count, is_at_rest, edits, event,
                sum(octet_length(event)) over (order by {order} rows unbounded preceding)
                    - octet_length(event) as bytes_before
            from keelog.events e where {condition} order by {order} limit {MAX_PAGE_ROWS}) page
        where bytes_before < {MAX_PAGE_BYTES} order by {order}"
    );
    database.query(&sql, parameters)
}

fn scan_page(database: &Database, from: Position, end: Position) -> Result<Vec<Row>> {
    if from >= end {
        return Ok(Vec::new());
    }
    let condition = "position >= $1 and position < $2
        and not exists (select from keelog.tombstones where session_id = e.session_id)";
    query_page(
        database,
        condition,
        "position",
        parameters![to_bigint(from) => INT8, to_bigint(end) => INT8],
    )
}

impl SeqList {
    /// Returns at least the next event. `name` is the session that is being read.
    fn fetch_page(&mut self, database: &Database, name: &str) -> Result<Vec<Row>> {
        let seqs =
            Vec::from_iter(self.seqs.iter().take(MAX_PAGE_ROWS).map(|seq| seq.cast_signed()));
        let (id, owner) = (self.session_id, &self.owner);
        let build_parameters =
            || parameters![id => INT8, owner.to_string() => TEXT, seqs.clone() => INT8_ARRAY];
        // After a failover, another session can have the id of one that was lost.
        let condition = "session_id = $1 and session = $2 and seq = any($3)";
        let mut rows = query_page(database, condition, "seq", build_parameters())?;
        if rows.is_empty() {
            let sql = format!(
                "select *, null::text as edits, (select max(position) + 1 from keelog.events) as position
                from keelog.gap_events where {condition}"
            );
            rows = database.query(&sql, build_parameters())?;
        }
        let is_expected = |(row, seq): &(&Row, &i64)| row.try_get("seq").ok() == Some(**seq);
        rows.truncate(rows.iter().zip(&seqs).take_while(is_expected).count());
        if rows.is_empty() {
            // Only a vacuum removes events, and only those of a deleted session.
            let sql = "select from keelog.sessions where (id, name) = ($1, $2) and not is_deleted and last_seq >= $3[1]";
            return Err(match database.query(sql, build_parameters())?.is_empty() {
                true => Error::NoSuchSession(name.into()),
                false => database
                    .build_damage_error(format!("session {owner:?} lacks event {}", seqs[0])),
            });
        }
        self.seqs.drain(..rows.len());
        Ok(rows)
    }
}

impl RecordSource for PageSource {
    fn advance(&mut self) -> Result<Option<Position>> {
        if self.rows.is_empty() {
            self.rows = self.fetch_page()?.into();
        }
        let Some(row) = self.rows.pop_front() else { return Ok(None) };
        let position = Position::from(self.database.get_u64(&row, "position")?);
        (self.payload, self.next_position) = (self.encode_row(&row, position)?, position.plus(1));
        Ok(Some(position))
    }

    fn get_payload(&self) -> &[u8] {
        &self.payload
    }

    fn share_payload(&self) -> Bytes {
        self.payload.clone()
    }

    fn get_position(&self) -> Position {
        self.next_position
    }

    fn count_remaining(&self) -> usize {
        self.rows.len()
    }

    fn revalidate(&mut self) {}

    fn extend(&mut self) {
        if let Pages::Log { may_extend, .. } = &mut self.pages {
            *may_extend = true;
        }
    }

    fn build_undecodable_error(&self, position: Position) -> Error {
        let position = u64::from(position);
        self.database.build_damage_error(format!("the event at position {position} is not valid"))
    }
}
