//! The index in redb.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use foldhash::HashMap;
use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition};

use super::delta::Delta;
use super::pages::Pages;
use super::positions::Positions;
use super::row::{decode_row, encode_row};
use super::status::{GapState, InvalidIndex};
use crate::error::StorageError;
use crate::event::codec::{Decoder, Encoder, Undecodable};
use crate::storage::file::wal::{LogDir, Mark, Reserve};
use crate::storage::metadata::{SessionMetadata, SessionName};
use crate::storage::position::Position;

/// A session's row, then its newest positions. Names are keys as bytes, which compare faster.
const SESSIONS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("sessions");
/// Older positions, by block number and session: sessions that grow side by side then add to the
/// same few pages, and a checkpoint does not rewrite the whole table.
const BLOCKS: TableDefinition<(u64, &[u8]), &[u8]> = TableDefinition::new("blocks");
const INTERRUPTED: TableDefinition<&str, ()> = TableDefinition::new("interrupted");
const TOMBSTONES: TableDefinition<&str, u64> = TableDefinition::new("tombstones");

/// Positions accumulate in the row, which a checkpoint rewrites anyway, until they fill a block.
const SEQS_IN_BLOCK: u64 = 128;
const SESSIONS_PER_YIELD: usize = 32;
const CACHE_BYTES: usize = 8 << 20;

/// The state of the log that a stored index describes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Checkpoint {
    pub mark: Mark,
    pub epoch: u32,
    pub gap: GapState,
    pub tombstone_bytes: u64,
}

impl Checkpoint {
    fn encode(&self) -> Vec<u8> {
        let Checkpoint { mark: Mark { covers, at, nonce }, epoch, gap, tombstone_bytes } = *self;
        let mut bytes = Vec::new();
        Encoder(&mut bytes).put((
            u64::from(covers),
            u64::from(at),
            nonce,
            epoch,
            gap as u8,
            tombstone_bytes,
        ));
        bytes
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (covers, at, nonce, epoch, gap, tombstone_bytes): (u64, u64, _, _, u8, _) =
            Decoder(bytes).take().ok()?;
        let gap = *[GapState::None, GapState::Unmarked, GapState::Marked].get(usize::from(gap))?;
        Some(Checkpoint {
            mark: Mark { covers: covers.into(), at: at.into(), nonce },
            epoch,
            gap,
            tombstone_bytes,
        })
    }
}

pub(crate) struct Tables {
    database: Arc<Database>,
    pages: Pages,
}

impl Tables {
    /// The stored index, if there is a usable one. The caller checks that it is of this log.
    pub(crate) fn open(dir: &LogDir) -> Option<(Tables, Checkpoint)> {
        let (pages, checkpoint) = Pages::open(dir)?;
        Some((Tables::from_pages(pages).ok()?, Checkpoint::decode(&checkpoint)?))
    }

    /// An index that is in memory until it is published.
    pub(crate) fn new() -> Result<Tables, InvalidIndex> {
        Tables::from_pages(Pages::default())
    }

    fn from_pages(pages: Pages) -> Result<Tables, InvalidIndex> {
        let database =
            Database::builder().set_cache_size(CACHE_BYTES).create_with_backend(pages.clone())?;
        Ok(Tables { database: Arc::new(database), pages })
    }

    pub(super) fn take_snapshot(&self) -> Result<Arc<Snapshot>, InvalidIndex> {
        let transaction = self.database.begin_read()?;
        Ok(Arc::new(Snapshot {
            sessions: transaction.open_table(SESSIONS)?,
            blocks: transaction.open_table(BLOCKS)?,
            interrupted: transaction.open_table(INTERRUPTED)?,
            tombstones: transaction.open_table(TOMBSTONES)?,
            _database: self.database.clone(),
        }))
    }

    /// Commits the changes in memory.
    pub(crate) fn apply(&self, deltas: &[Arc<Delta>]) -> Result<(), InvalidIndex> {
        let mut transaction = self.database.begin_write()?;
        // The index is always opened as if after a crash, which must not mean walking all of it.
        transaction.set_quick_repair(true);
        let mut sessions = transaction.open_table(SESSIONS)?;
        let mut blocks = transaction.open_table(BLOCKS)?;
        let mut interrupted = transaction.open_table(INTERRUPTED)?;
        let mut tombstones = transaction.open_table(TOMBSTONES)?;
        let mut bytes = Vec::new();
        for delta in deltas {
            for (count, (name, change)) in sort_by_name(&delta.changes).into_iter().enumerate() {
                // A writer whose sync has just ended may be waiting for this very core.
                if count % SESSIONS_PER_YIELD == 0 {
                    std::thread::yield_now();
                }
                let key = name.as_bytes();
                let old =
                    sessions.get(key)?.map(|value| decode_session(value.value())).transpose()?;
                let (old_row, mut newest) =
                    old.map_or_else(Default::default, |it| (Some(it.0), it.1));
                let was_interrupted = old_row.as_ref().is_some_and(SessionMetadata::is_interrupted);
                if let Some(old_row) = old_row.as_ref().filter(|_| change.is_new_session) {
                    for number in get_full_blocks(old_row) {
                        let Some(_) = blocks.remove((number, key))? else { break };
                    }
                    newest = Positions::default();
                }
                let Some(row) = change.apply_to(old_row) else { continue };
                for (seq, position) in change.positions.iter() {
                    newest.push(seq, position);
                    let number = get_block_number(newest.first_seq);
                    if get_block_number(newest.next_seq()) > number {
                        bytes.clear();
                        std::mem::take(&mut newest).encode(&mut Encoder(&mut bytes));
                        blocks.insert((number, key), &bytes[..])?;
                    }
                }
                bytes.clear();
                encode_row(&row, &mut Encoder(&mut bytes));
                newest.encode(&mut Encoder(&mut bytes));
                sessions.insert(key, &bytes[..])?;
                match (was_interrupted, row.is_interrupted()) {
                    (false, true) => _ = interrupted.insert(name.as_str(), ())?,
                    (true, false) => _ = interrupted.remove(name.as_str())?,
                    _ => {}
                }
            }
            for (name, position) in sort_by_name(&delta.tombstones) {
                tombstones.insert(name.as_str(), u64::from(*position))?;
            }
        }
        drop((sessions, blocks, interrupted, tombstones));
        Ok(transaction.commit()?)
    }

    /// Writes what was committed to disk.
    pub(crate) fn publish(
        &self,
        dir: &LogDir,
        reserve: &Reserve,
        checkpoint: &Checkpoint,
    ) -> Result<(), StorageError> {
        self.pages.publish(dir, reserve, &checkpoint.encode())
    }
}

fn get_block_number(seq: u64) -> u64 {
    seq.saturating_sub(1) / SEQS_IN_BLOCK
}

/// The numbers of a session's rows in `BLOCKS`.
fn get_full_blocks(row: &SessionMetadata) -> Range<u64> {
    let inherited = row.base.as_ref().map_or(0, |(_, seq)| *seq);
    get_block_number(inherited + 1)..get_block_number(row.last_seq + 1)
}

/// Key order suits the tree, and makes a simulated run repeat.
fn sort_by_name<V>(map: &HashMap<SessionName, V>) -> Vec<(&SessionName, &V)> {
    let mut entries: Vec<_> = map.iter().collect();
    entries.sort_unstable_by_key(|(name, _)| *name);
    entries
}

fn decode_session(bytes: &[u8]) -> Result<(SessionMetadata, Positions), InvalidIndex> {
    let mut decoder = Decoder(bytes);
    let row = decode_row(&mut decoder).map_err(|Undecodable| InvalidIndex)?;
    Ok((row, Positions::decode(&mut decoder).map_err(|Undecodable| InvalidIndex)?))
}

fn parse_row(bytes: &[u8]) -> Result<SessionMetadata, InvalidIndex> {
    decode_row(&mut Decoder(bytes)).map_err(|Undecodable| InvalidIndex)
}

/// The tables as of one commit.
pub(super) struct Snapshot {
    sessions: ReadOnlyTable<&'static [u8], &'static [u8]>,
    blocks: ReadOnlyTable<(u64, &'static [u8]), &'static [u8]>,
    interrupted: ReadOnlyTable<&'static str, ()>,
    tombstones: ReadOnlyTable<&'static str, u64>,
    /// Dropping the database would close it under the tables.
    _database: Arc<Database>,
}

impl Snapshot {
    pub(super) fn get_row(&self, name: &str) -> Result<Option<SessionMetadata>, InvalidIndex> {
        self.sessions.get(name.as_bytes())?.map(|value| parse_row(value.value())).transpose()
    }

    pub(super) fn for_each_row(
        &self,
        mut take: impl FnMut(&str, SessionMetadata),
    ) -> Result<(), InvalidIndex> {
        for entry in self.sessions.iter()? {
            let (name, value) = entry?;
            take(
                str::from_utf8(name.value()).map_err(|_| InvalidIndex)?,
                parse_row(value.value())?,
            );
        }
        Ok(())
    }

    pub(super) fn list_interrupted(&self) -> Result<BTreeSet<SessionName>, InvalidIndex> {
        self.interrupted.iter()?.map(|entry| Ok(entry?.0.value().into())).collect()
    }

    pub(super) fn get_tombstones(&self) -> Result<HashMap<SessionName, Position>, InvalidIndex> {
        let tombstones = self.tombstones.iter()?;
        tombstones
            .map(|entry| Ok(entry.map(|(name, at)| (name.value().into(), at.value().into()))?))
            .collect()
    }

    pub(super) fn get_positions(
        &self,
        name: &str,
        seqs: &RangeInclusive<u64>,
    ) -> Result<(Option<SessionMetadata>, Vec<Position>), InvalidIndex> {
        let (key, mut positions) = (name.as_bytes(), Vec::new());
        let Some(value) = self.sessions.get(key)? else { return Ok((None, positions)) };
        let (row, newest) = decode_session(value.value())?;
        let Range { start, end } = get_full_blocks(&row);
        for number in
            start.max(get_block_number(*seqs.start()))..end.min(get_block_number(*seqs.end()) + 1)
        {
            let Some(block) = self.blocks.get((number, key))? else { break };
            let block = Positions::decode(&mut Decoder(block.value()));
            block.map_err(|Undecodable| InvalidIndex)?.collect(seqs, &mut positions);
        }
        newest.collect(seqs, &mut positions);
        Ok((Some(row), positions))
    }
}
