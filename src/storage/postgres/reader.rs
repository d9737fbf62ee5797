//! PostgreSQL as a [`BackendReader`].

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use tokio_postgres::Row;

use super::database::{Database, OwnedParameter, parameters};
use super::queue::Queue;
use super::source::{PageSource, Pages, SeqList};
use crate::error::{Error, Result};
use crate::storage::events::Events;
use crate::storage::holders::{HolderSource, Holders};
use crate::storage::metadata::{SessionMetadata, SessionName};
use crate::storage::options::StorageOptions;
use crate::storage::position::Position;
use crate::storage::reader::{BackendReader, LogStatus, Selection, SessionFilter};
use crate::storage::reports::{Backup, Progress, Tail, Verified};

/// A generation's low 48 bits are the session's id.
const ID_MASK: u64 = (1 << 48) - 1;

pub(super) struct PostgresReader {
    pub database: Arc<Database>,
    /// That of the writer which this reader belongs to.
    pub queue: Option<Arc<Queue>>,
    pub options: StorageOptions,
}

/// A row of `session_states`.
pub(super) struct SessionRow {
    name: SessionName,
    metadata: SessionMetadata,
    pub holder_pid: Option<u32>,
}

impl SessionRow {
    /// Returns `None` if the row only holds a lease.
    pub(super) fn into_metadata(self) -> Option<SessionMetadata> {
        Some(self.metadata).filter(|metadata| metadata.last_seq > 0)
    }
}

pub(crate) fn open_reader(
    location: &Path,
    options: &StorageOptions,
) -> Result<(Arc<dyn BackendReader>, HolderSource)> {
    let database = Arc::new(Database::new(location, options.leader_timeout)?);
    database.open_schema(false)?;
    let reader = Arc::new(PostgresReader { database, queue: None, options: options.clone() });
    Ok((reader.clone(), Arc::new(move || reader.list_holders())))
}

impl PostgresReader {
    /// Runs a query that sees every commit that this process has accepted.
    fn query(&self, sql: &str, parameters: Vec<OwnedParameter>) -> Result<Vec<Row>> {
        self.database.check_process()?;
        self.queue.as_ref().map_or(Ok(()), |queue| queue.wait_until_applied())?;
        self.database.query(sql, parameters)
    }

    fn get_worker_id(&self) -> i64 {
        self.queue.as_ref().map_or(-1, |queue| queue.worker_id)
    }

    /// `source` gives rows of `session_states`. It may use `$2`, which is `parameter`.
    fn list_rows(
        &self,
        source: &str,
        mut parameter: Vec<OwnedParameter>,
    ) -> Result<Vec<SessionRow>> {
        let sql = format!(
            "select *, (select keelog.has_lost_commits($1)) as has_unmarked_gap from {source}"
        );
        let mut parameters = parameters![self.database.config.trusts_timeline => BOOL];
        parameters.append(&mut parameter);
        self.query(&sql, parameters)?.iter().map(|row| self.decode_row(row)).collect()
    }

    pub(super) fn find_row(&self, name: &str) -> Result<Option<SessionRow>> {
        // The server takes no text with a NUL, and no session has such a name.
        if name.contains('\0') {
            return Ok(None);
        }
        Ok(self.list_rows("keelog.find_session($2)", parameters![name.to_owned() => TEXT])?.pop())
    }

    fn decode_row(&self, row: &Row) -> Result<SessionRow> {
        let database = &self.database;
        let name: &str = database.get(row, "name")?;
        let get_number =
            |column| database.get(row, column).map(|it: Option<i64>| it.map(i64::cast_unsigned));
        let live = database.get::<Option<&str>>(row, "live_seqs")?.map(serde_json::from_str);
        let base_name = database.get::<Option<&str>>(row, "base_name")?.map(SessionName::from);
        let mut metadata = SessionMetadata {
            generation: database.get_u64(row, "generation")?.into(),
            last_seq: database.get_u64(row, "last_seq")?,
            last_ts: get_number("last_ts")?,
            run_count: database.get_u64(row, "run_count")?,
            is_at_rest: database.get(row, "is_at_rest")?,
            base: base_name.zip(get_number("base_seq")?),
            live: live.transpose().map_err(|_| {
                database.build_damage_error(format!("session {name:?} has invalid live_seqs"))
            })?,
            is_deleted: database.get(row, "is_deleted")?,
            has_forks: database.get(row, "has_forks")?,
        };
        // Counts the `log_gap` that the next writer will append.
        if metadata.is_interrupted() && database.get(row, "has_unmarked_gap")? {
            (metadata.last_seq, metadata.last_ts) = (metadata.last_seq + 1, None);
        }
        let holder_pid = get_number("holder_pid")?.map(|pid| pid as u32);
        Ok(SessionRow { name: name.into(), metadata, holder_pid })
    }

    pub(super) fn list_holders(&self) -> Result<Holders> {
        let sql =
            "select name, pid from keelog.live_workers w join keelog.sessions on worker_id = w.id";
        let decode = |row: &Row| {
            let name: &str = self.database.get(row, "name")?;
            Ok((name.into(), self.database.get_u64(row, "pid")? as u32))
        };
        let pids = self.query(sql, Vec::new())?.iter().map(decode).collect::<Result<_>>()?;
        Ok(Holders { pids, ..Holders::default() })
    }

    fn query_orphans(&self) -> Result<BTreeMap<SessionName, u64>> {
        let sql = "select name, worker_id # lease_token as loss_id from keelog.sessions
            where not is_at_rest and worker_id = any(array(
                select id from keelog.workers where id <> $1 except select id from keelog.live_workers))";
        let decode = |row: &Row| {
            Ok((
                self.database.get::<&str>(row, "name")?.into(),
                self.database.get_u64(row, "loss_id")?,
            ))
        };
        self.database
            .query(sql, parameters![self.get_worker_id() => INT8])?
            .iter()
            .map(decode)
            .collect()
    }

    /// Splits `seqs`, which are in order, by the session that stores them: `name` or an ancestor.
    fn locate(
        &self,
        name: &str,
        session: &SessionMetadata,
        mut seqs: Vec<u64>,
    ) -> Result<VecDeque<SeqList>> {
        let (mut lists, mut owner, mut metadata) = (VecDeque::new(), name.into(), session.clone());
        loop {
            let inherited = metadata.base.as_ref().map_or(0, |(_, seq)| *seq);
            let own_seqs = seqs.split_off(seqs.partition_point(|seq| *seq <= inherited));
            let session_id = (u64::from(metadata.generation) & ID_MASK).cast_signed();
            if !own_seqs.is_empty() {
                lists.push_front(SeqList { owner, session_id, seqs: own_seqs.into() });
            }
            let Some((parent, _)) = metadata.base.filter(|_| !seqs.is_empty()) else {
                return Ok(lists);
            };
            // A parent is older than its fork. A newer one has taken the name after a vacuum.
            let found = self.get_session_including_deleted(&parent)?;
            let found =
                found.filter(|it| u64::from(it.generation) & ID_MASK < session_id.cast_unsigned());
            (owner, metadata) = (parent, found.ok_or_else(|| Error::NoSuchSession(name.into()))?);
        }
    }
}

impl BackendReader for PostgresReader {
    fn get_location(&self) -> &Path {
        &self.database.config.location
    }

    fn get_status(&self) -> Result<LogStatus> {
        let sql = "select has_gap or keelog.has_lost_commits($1) as has_gap,
            keelog.get_stable_end($2) as end from keelog.metadata";
        let trusts_timeline = self.database.config.trusts_timeline;
        let start = u64::from(Position::START).cast_signed();
        let rows = self.query(sql, parameters![trusts_timeline => BOOL, start => INT8])?;
        let row = self.database.get_first(&rows)?;
        let (has_gap, end) =
            (self.database.get(row, "has_gap")?, self.database.get_u64(row, "end")?);
        Ok(LogStatus { tail: Tail::Clean, has_gap, end: end.into() })
    }

    /// It makes no round trip unless the writer has seen a gap, since each dispatch calls it.
    fn has_gap(&self) -> Result<bool> {
        let may_have_gap = self.queue.as_ref().is_none_or(|queue| queue.has_gap.load(SeqCst));
        Ok(may_have_gap && self.get_status()?.has_gap)
    }

    fn has_writer(&self) -> Result<bool> {
        Ok(!self.query("select from keelog.live_workers limit 1", Vec::new())?.is_empty())
    }

    fn list_orphans(&self) -> Option<Result<BTreeMap<SessionName, u64>>> {
        Some(self.query_orphans())
    }

    fn refresh(&self) -> Result<()> {
        self.database.check_process()
    }

    fn clear_cache(&self) -> Result<()> {
        Ok(())
    }

    fn get_session_including_deleted(&self, name: &str) -> Result<Option<SessionMetadata>> {
        Ok(self.find_row(name)?.and_then(SessionRow::into_metadata))
    }

    fn list_sessions(&self, filter: SessionFilter) -> Result<Vec<(SessionName, SessionMetadata)>> {
        let (condition, unix_ms) = match filter {
            SessionFilter::All => ("last_seq > 0", None),
            SessionFilter::Interrupted => ("not is_at_rest", None),
            SessionFilter::EndedBefore(unix_ms) => ("is_at_rest and last_ts < $2", Some(unix_ms)),
        };
        let source = format!("keelog.session_states where not is_deleted and {condition}");
        let limit = unix_ms.map(|it| i64::try_from(it).unwrap_or(i64::MAX));
        let mut rows = self.list_rows(&source, parameters![limit => INT8])?;
        // An imported `ts` may be in seconds.
        rows.retain(|row| unix_ms.is_none_or(|it| row.metadata.has_ended_before(it)));
        Ok(rows.into_iter().map(|row| (row.name, row.metadata)).collect())
    }

    fn read_events(
        &self,
        name: &str,
        session: &SessionMetadata,
        selection: Selection<'_>,
    ) -> Result<Events> {
        let seqs = selection.seqs.iter().copied().chain(selection.range).collect();
        let pages = Pages::Session { name: name.into(), lists: self.locate(name, session, seqs)? };
        Ok(Events::new(
            Box::new(PageSource::new(&self.database, pages, Position::START)),
            Some(name),
        ))
    }

    fn locate_event(
        &self,
        name: &str,
        session: &SessionMetadata,
        seq: u64,
    ) -> Result<(SessionName, u64)> {
        let build_error = || Error::NoSuchSession(name.into());
        let list = self.locate(name, session, vec![seq])?.pop_front().ok_or_else(build_error)?;
        let mut events = self.read_events(name, session, (seq..=seq).into())?;
        let (_, snapshot) = events.copy_next_entry()?.ok_or_else(build_error)?;
        Ok((list.owner, snapshot.runs))
    }

    fn scan_events(&self, from: Position) -> Result<Events> {
        let pages = Pages::Log { end: self.get_status()?.end, may_extend: false };
        Ok(Events::new(Box::new(PageSource::new(&self.database, pages, from)), None))
    }

    fn find_latest(&self, count: usize) -> Result<Position> {
        let sql = "select coalesce(min(position), $1) as first from (
            select position from keelog.events e
            where position < $1 and not exists (select from keelog.tombstones where session_id = e.session_id)
            order by position desc limit $2) latest";
        let end = u64::from(self.get_status()?.end).cast_signed();
        let limit = i64::try_from(count).unwrap_or(i64::MAX);
        let rows = self.query(sql, parameters![end => INT8, limit => INT8])?;
        Ok(self.database.get_u64(self.database.get_first(&rows)?, "first")?.into())
    }

    fn verify(&self, progress: Progress<'_>) -> Result<Verified> {
        super::verify::verify(self, &self.database, progress)
    }

    fn backup(&self, destination: &Path, progress: Progress<'_>) -> Result<Backup> {
        crate::storage::file::restore(self, destination, &self.options, progress)
    }
}
