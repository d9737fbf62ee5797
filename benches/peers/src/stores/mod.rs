//! The contenders, each set up for its best durable speed.

mod databases;
mod keelog;
mod logs;

use std::path::Path;

use serde_json::value::RawValue;

pub use self::databases::open_shared_sqlite;

pub const EVENT_BYTES: usize = 256;
pub const SESSIONS: usize = 1000;
/// What a store is told to expect of the bulk load, and of nothing else.
pub const BULK_BYTES: u64 = 288 << 20;

/// Appends one event to one session, durably.
pub type Appender<'a> = Box<dyn FnMut(&RawValue) + Send + 'a>;

pub trait Store: Sync {
    fn appender(&self, session: usize) -> Appender<'_>;

    /// Gives each of `SESSIONS` sessions its event number `round`, durably at the end.
    fn round(&mut self, round: usize, payloads: &[Box<RawValue>]);

    /// Appends some more, in a process that is about to be killed.
    fn work_until_killed(&mut self, next_round: usize, payloads: &[Box<RawValue>]) {
        (next_round..next_round + 5).for_each(|round| self.round(round, payloads));
    }

    /// The bytes of payload in the store.
    fn read_all(&mut self) -> usize;

    /// The bytes of payload in one session, if the store can find them.
    fn read_session(&self, _session: usize) -> Option<usize> {
        None
    }

    /// Runs the store's own compaction, if it has one.
    fn compact(&mut self) {}
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Log,
    IndexedLog,
    /// It checks no checksum when it reads.
    UncheckedDatabase,
    Database,
}

#[derive(Clone, Copy)]
pub struct Contender {
    pub name: &'static str,
    pub kind: Kind,
    /// Takes a directory, and about how many bytes will be written.
    pub open: fn(&Path, u64) -> Box<dyn Store>,
}

pub const ALL: [Contender; 8] = [
    Contender { name: "keelog", kind: Kind::IndexedLog, open: keelog::open },
    Contender { name: "okaywal", kind: Kind::Log, open: logs::okaywal },
    Contender { name: "raft-engine", kind: Kind::IndexedLog, open: logs::raft_engine::<true> },
    Contender {
        name: "raft-engine without LZ4",
        kind: Kind::IndexedLog,
        open: logs::raft_engine::<false>,
    },
    Contender { name: "writeahead", kind: Kind::Log, open: logs::writeahead },
    Contender { name: "fjall", kind: Kind::Database, open: databases::fjall },
    Contender { name: "redb", kind: Kind::UncheckedDatabase, open: databases::redb },
    Contender { name: "SQLite", kind: Kind::UncheckedDatabase, open: databases::sqlite },
];
