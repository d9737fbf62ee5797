//! The aligned memory that a direct write is made from.
//!
//! A disk pays for each physically separate piece of it. So every write starts on a page, and a log
//! that makes many long ones moves to huge pages.

use std::io;

use memmap2::MmapMut;

use crate::fs::{self, BLOCK};

/// Bounds the aligned copy of a large commit.
pub(super) const MAX_WRITE_BYTES: usize = BUSY_BYTES - BLOCK;
/// Two huge pages.
const BUSY_BYTES: usize = 4 << 20;
/// Too small for a huge page, so that a process can hold many quiet logs open.
const QUIET_BYTES: usize = 1280 << 10;
/// A log is busy once it has written this much in long commits.
const BUSY_AFTER_BYTES: usize = 1 << 20;
const LONG_COMMIT_BYTES: usize = 1 << 10;

pub(super) struct Staging {
    memory: MmapMut,
    /// All the rest of `memory` is zeros.
    used: usize,
    long_bytes: usize,
}

impl Staging {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Staging { memory: MmapMut::map_anon(QUIET_BYTES)?, used: 0, long_bytes: 0 })
    }

    /// The bytes `repeated`, then `records`, then zeros: `len` bytes in all.
    pub(super) fn fill(
        &mut self,
        repeated: &[u8],
        records: &[u8],
        len: usize,
    ) -> io::Result<&[u8]> {
        if self.memory.len() < BUSY_BYTES {
            self.long_bytes += if records.len() > LONG_COMMIT_BYTES { records.len() } else { 0 };
            if len > self.memory.len() || self.long_bytes >= BUSY_AFTER_BYTES {
                self.memory = MmapMut::map_anon(BUSY_BYTES)?;
                fs::prefer_huge_pages(&self.memory);
            }
        }
        let end = repeated.len() + records.len();
        self.memory[..repeated.len()].copy_from_slice(repeated);
        self.memory[repeated.len()..end].copy_from_slice(records);
        if end < self.used {
            self.memory[end..self.used].fill(0);
        }
        self.used = end;
        Ok(&self.memory[..len])
    }
}
