use std::path::Path;
use std::sync::Mutex;

use fjall::{Keyspace, KeyspaceCreateOptions, PersistMode};
use redb::{ReadableDatabase, ReadableTable, TableDefinition};
use rusqlite::Connection;
use serde_json::value::RawValue;

use super::{Appender, Store};
use crate::support::look_at;

/// A session, a position in it, and a payload.
type Row<'a> = (usize, usize, &'a RawValue);

trait Database: Sync {
    /// One durable transaction. `is_bulk` marks the load that will be killed and reopened.
    fn insert(&self, rows: &[Row<'_>], is_bulk: bool);
    fn payload_bytes(&self, session: Option<usize>) -> usize;
    fn compact(&mut self);
}

struct Keyed<D>(D);

impl<D: Database> Store for Keyed<D> {
    fn appender(&self, session: usize) -> Appender<'_> {
        let mut seqs = 0..;
        Box::new(move |payload| self.0.insert(&[(session, seqs.next().unwrap(), payload)], false))
    }

    fn round(&mut self, round: usize, payloads: &[Box<RawValue>]) {
        let rows: Vec<_> =
            payloads.iter().enumerate().map(|(session, it)| (session, round, &**it)).collect();
        self.0.insert(&rows, true);
    }

    fn read_all(&mut self) -> usize {
        self.0.payload_bytes(None)
    }

    fn read_session(&self, session: usize) -> Option<usize> {
        Some(self.0.payload_bytes(Some(session)))
    }

    fn compact(&mut self) {
        self.0.compact();
    }
}

fn key(session: usize, seq: usize) -> u64 {
    (session as u64) << 32 | seq as u64
}

struct Fjall(Keyspace, fjall::Database);

pub fn fjall(dir: &Path, _: u64) -> Box<dyn Store> {
    let database = fjall::Database::builder(dir).open().unwrap();
    Box::new(Keyed(Fjall(
        database.keyspace("events", KeyspaceCreateOptions::default).unwrap(),
        database,
    )))
}

impl Database for Fjall {
    fn insert(&self, rows: &[Row<'_>], _: bool) {
        let mut batch = self.1.batch().durability(Some(PersistMode::SyncData));
        rows.iter().for_each(|(session, seq, it)| {
            batch.insert(&self.0, key(*session, *seq).to_be_bytes(), it.get())
        });
        batch.commit().unwrap();
    }

    fn payload_bytes(&self, session: Option<usize>) -> usize {
        let rows = session
            .map_or_else(|| self.0.iter(), |session| self.0.prefix((session as u32).to_be_bytes()));
        rows.map(|row| look_at(&row.value().unwrap())).sum()
    }

    fn compact(&mut self) {
        self.0.rotate_memtable_and_wait().and_then(|()| self.0.major_compact()).unwrap();
    }
}

const EVENTS: TableDefinition<u64, &[u8]> = TableDefinition::new("events");

pub fn redb(dir: &Path, _: u64) -> Box<dyn Store> {
    Box::new(Keyed(redb::Database::create(dir.join("events.redb")).unwrap()))
}

impl Database for redb::Database {
    fn insert(&self, rows: &[Row<'_>], is_bulk: bool) {
        let mut transaction = self.begin_write().unwrap();
        transaction.set_quick_repair(is_bulk);
        let mut table = transaction.open_table(EVENTS).unwrap();
        rows.iter().for_each(|(session, seq, it)| {
            _ = table.insert(key(*session, *seq), it.get().as_bytes()).unwrap()
        });
        drop(table);
        transaction.commit().unwrap();
    }

    fn payload_bytes(&self, session: Option<usize>) -> usize {
        let table = self.begin_read().unwrap().open_table(EVENTS).unwrap();
        let keys = session.map_or(0..u64::MAX, |session| key(session, 0)..key(session + 1, 0));
        table.range(keys).unwrap().map(|row| look_at(row.unwrap().1.value())).sum()
    }

    fn compact(&mut self) {
        redb::Database::compact(self, redb::CompactionMode::Maximum).unwrap();
    }
}

const CREATE_INDEX: &str = "CREATE INDEX IF NOT EXISTS by_session ON events (session, seq);";

pub fn sqlite(dir: &Path, bytes: u64) -> Box<dyn Store> {
    let connection = Connection::open(dir.join("events.db")).unwrap();
    let setup =
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
        PRAGMA cache_size = -65536; PRAGMA mmap_size = 1000000000;
        CREATE TABLE IF NOT EXISTS events (session INTEGER, seq INTEGER, payload TEXT);";
    connection.execute_batch(setup).unwrap();
    // Large commits gain from rare checkpoints, and small ones from a short log that is overwritten.
    if bytes == super::BULK_BYTES {
        connection.execute_batch("PRAGMA wal_autocheckpoint = 30000").unwrap();
    }
    Box::new(Keyed(Mutex::new(connection)))
}

/// A connection to a database that other processes write too.
pub fn open_shared_sqlite(dir: &Path, session: usize) -> Appender<'static> {
    let connection = Connection::open(dir.join("events.db")).unwrap();
    let setup = "PRAGMA busy_timeout = 60000; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
        CREATE TABLE IF NOT EXISTS events (session INTEGER, seq INTEGER, payload TEXT);";
    connection.execute_batch(setup).unwrap();
    let mut seqs = 0_i64..;
    Box::new(move |event| {
        let mut insert = connection.prepare_cached("INSERT INTO events VALUES (?, ?, ?)").unwrap();
        insert.execute((session as i64, seqs.next(), event.get())).unwrap();
    })
}

impl Database for Mutex<Connection> {
    fn insert(&self, rows: &[Row<'_>], is_bulk: bool) {
        let mut connection = self.lock().unwrap();
        let transaction = connection.transaction().unwrap();
        // Only the bulk load has to find events by session.
        if is_bulk {
            transaction.execute_batch(CREATE_INDEX).unwrap();
        }
        let mut insert = transaction.prepare_cached("INSERT INTO events VALUES (?, ?, ?)").unwrap();
        rows.iter().for_each(|(session, seq, it)| {
            _ = insert.execute((*session as i64, *seq as i64, it.get())).unwrap()
        });
        drop(insert);
        transaction.commit().unwrap();
    }

    fn payload_bytes(&self, session: Option<usize>) -> usize {
        let connection = self.lock().unwrap();
        let filter = session.map_or("", |_| "WHERE session = ? ORDER BY seq");
        let mut select =
            connection.prepare_cached(&format!("SELECT payload FROM events {filter}")).unwrap();
        let parameters = rusqlite::params_from_iter(session.map(|it| it as i64));
        select
            .query_map(parameters, |row| Ok(look_at(row.get_ref(0)?.as_bytes()?)))
            .unwrap()
            .map(Result::unwrap)
            .sum()
    }

    fn compact(&mut self) {
        let sql = format!("{CREATE_INDEX} VACUUM; PRAGMA wal_checkpoint(TRUNCATE);");
        self.get_mut().unwrap().execute_batch(&sql).unwrap();
    }
}
