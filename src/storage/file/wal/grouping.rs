//! Groups records into compressed blocks, so that reading a session decompresses little else.

use std::io;
use std::ops::Range;

use indexmap::IndexMap;

use super::block::{BlockEncoder, DIRECTORY_MAGIC, RECORDS_MAGIC, push_record};
use super::directory::{BlockEntry, Directory, Run, SegmentIdentity};
use crate::storage::metadata::SessionName;
use crate::storage::position::{FIRST_OFFSET, Position};

/// Sessions share a block up to this size.
const SHARED_BLOCK_BYTES: usize = 32 << 10;
/// A longer session is split, so that its end can be read alone.
const SESSION_BLOCK_BYTES: usize = 256 << 10;
/// Such records are often one image or document in many sessions. They are grouped by length, which
/// puts the copies in one block, where zstd stores them once.
const LARGE_RECORD_BYTES: usize = 16 << 10;
const LARGE_RECORDS_PER_BLOCK: usize = 8;
const LARGE_BLOCK_BYTES: usize = 1 << 20;

struct Record {
    session_index: usize,
    position: Position,
    payload: Range<usize>,
    block_index: u32,
}

/// Takes the records of a compressed file, in the order of the log.
#[derive(Default)]
pub(super) struct FileBuilder {
    payloads: Vec<u8>,
    records: Vec<Record>,
    /// Oldest first, each with the bytes of its records that are not large.
    sessions: IndexMap<SessionName, usize, foldhash::fast::RandomState>,
}

impl FileBuilder {
    pub(super) fn add_record(&mut self, session: &str, position: Position, payload: &[u8]) {
        let session_index = match self.sessions.get_index_of(session) {
            Some(index) => index,
            None => self.sessions.insert_full(session.into(), 0).0,
        };
        if payload.len() < LARGE_RECORD_BYTES {
            self.sessions[session_index] += payload.len();
        }
        let start = self.payloads.len();
        self.payloads.extend_from_slice(payload);
        let payload = start..self.payloads.len();
        self.records.push(Record { session_index, position, payload, block_index: 0 });
    }

    /// Returns the file's bytes from its first block on, and the offset of its directory.
    pub(super) fn finish(mut self, segments: Vec<SegmentIdentity>) -> io::Result<(Vec<u8>, u32)> {
        self.assign_blocks();
        let (mut encoder, mut output, mut plain) = (BlockEncoder::new()?, Vec::new(), Vec::new());
        let mut directory = Directory { segments, ..Directory::default() };
        for records in self.records.chunk_by(|a, b| a.block_index == b.block_index) {
            let mut previous = 0;
            plain.clear();
            for Record { position, payload, .. } in records {
                push_record(&mut plain, &mut previous, *position, &self.payloads[payload.clone()]);
            }
            let offset = FIRST_OFFSET + output.len() as u32;
            let crc = encoder.encode(RECORDS_MAGIC, &plain, &mut output)?;
            directory.blocks.push(BlockEntry { offset, plain_len: plain.len() as u32, crc });
        }
        directory.runs = self.list_runs();
        let directory_offset = FIRST_OFFSET + output.len() as u32;
        let plain = postcard::to_vec(&directory).expect("a Vec takes any write");
        encoder.encode(DIRECTORY_MAGIC, &plain, &mut output)?;
        Ok((output, directory_offset))
    }

    /// Sorts the records into the order of the file, and numbers their blocks.
    fn assign_blocks(&mut self) {
        let get_large_len =
            |it: &Record| Some(it.payload.len()).filter(|len| *len >= LARGE_RECORD_BYTES);
        self.records.sort_unstable_by_key(|it| (get_large_len(it), it.session_index, it.position));
        let (mut block_index, mut block_bytes, mut previous) = (0, 0, None);
        for record in &mut self.records {
            let len = record.payload.len();
            let current = (get_large_len(record).is_some(), record.session_index);
            let is_block_full = match (previous.replace(current), current) {
                (None, _) => false,
                (Some((false, _)), (true, _)) => true,
                (_, (true, _)) => {
                    block_bytes + len > LARGE_BLOCK_BYTES.min(len * LARGE_RECORDS_PER_BLOCK)
                }
                (Some(previous), _) if previous == current => {
                    block_bytes + len > SESSION_BLOCK_BYTES
                }
                _ => block_bytes + self.sessions[record.session_index] > SHARED_BLOCK_BYTES,
            };
            if is_block_full {
                (block_index, block_bytes) = (block_index + 1, 0);
            }
            (record.block_index, block_bytes) = (block_index, block_bytes + len);
        }
    }

    fn list_runs(mut self) -> Vec<Run> {
        self.records.sort_unstable_by_key(|it| (it.session_index, it.position));
        self.records.dedup_by_key(|it| (it.session_index, it.block_index));
        let mut runs = Vec::from_iter(self.records.iter().map(|record| {
            let (session, _) = self.sessions.get_index(record.session_index).expect("it was added");
            Run {
                session: session.clone(),
                start: record.position,
                block_index: record.block_index,
            }
        }));
        runs.sort_by(|a, b| a.session.cmp(&b.session));
        runs
    }
}
