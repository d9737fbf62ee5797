//! The last block of a compressed file, which says where each session's records are.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::block::{Block, DIRECTORY_MAGIC};
use super::header::{Contents, Header};
use crate::storage::metadata::SessionName;
use crate::storage::position::{FIRST_OFFSET, Position};

/// What a segment's header and its successor's said before they were merged.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct SegmentIdentity {
    pub salt: u64,
    pub end: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct BlockEntry {
    /// Its offset in the file. It ends where the next begins.
    pub offset: u32,
    pub plain_len: u32,
    pub crc: u32,
}

/// The session's records are in one block, from `start` up to its next run.
#[derive(Serialize, Deserialize)]
pub(crate) struct Run {
    pub session: SessionName,
    pub start: Position,
    pub block_index: u32,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Directory {
    pub segments: Vec<SegmentIdentity>,
    pub blocks: Vec<BlockEntry>,
    /// Sorted by session and position.
    pub runs: Vec<Run>,
}

impl Directory {
    /// Parses `bytes`, which are all from the directory's offset to the end of the file.
    pub(crate) fn parse(bytes: &[u8], header: &Header) -> Option<Self> {
        let Contents::Blocks { last_number, directory_offset } = header.contents else {
            return None;
        };
        let (block, mut plain) = (Block::parse(DIRECTORY_MAGIC, bytes)?, Vec::new());
        block.decompress(&mut plain)?;
        let directory: Directory = postcard::from_bytes_exact(&plain).ok()?;
        let Directory { segments, blocks, runs } = &directory;
        let offsets = || blocks.iter().map(|it| it.offset).chain([directory_offset]);
        let is_valid = block.get_stored_len() == bytes.len()
            && segments.len() as u32 == last_number - header.number + 1
            && segments.last()?.salt == header.salt
            && offsets().next() == Some(FIRST_OFFSET)
            && offsets().is_sorted()
            && runs.iter().all(|run| (run.block_index as usize) < blocks.len());
        is_valid.then_some(directory)
    }

    /// Returns the bytes of records in the file, before compression.
    pub(super) fn get_plain_bytes(&self) -> u64 {
        self.blocks.iter().map(|block| u64::from(block.plain_len)).sum()
    }

    /// Returns the indexes of the session's runs.
    fn find_runs(&self, session: &str) -> Range<usize> {
        let start = self.runs.partition_point(|run| *run.session < *session);
        start..start + self.runs[start..].partition_point(|run| run.session == session)
    }

    /// Returns the only block that can hold the session's record at `position`.
    pub(super) fn find_block(&self, session: &str, position: Position) -> Option<usize> {
        let runs = &self.runs[self.find_runs(session)];
        let run = runs[..runs.partition_point(|run| run.start <= position)].last()?;
        Some(run.block_index as usize)
    }

    pub(super) fn list_blocks(&self, session: &str) -> impl Iterator<Item = usize> {
        self.runs[self.find_runs(session)].iter().map(|run| run.block_index as usize)
    }

    pub(super) fn list_runs(&self, block_index: usize) -> impl Iterator<Item = &Run> {
        // The records of no session have an empty name.
        self.runs
            .iter()
            .filter(move |run| run.block_index as usize == block_index && !run.session.is_empty())
    }
}
