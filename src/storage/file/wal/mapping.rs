//! A memory-mapped segment whose read errors are returned, not raised as `SIGBUS`.
//!
//! Pages are faulted in with a system call before they are read. One call for each record would
//! make a session's scattered reads five times slower, so a chunk's result is kept for a second.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;

use crate::fs;

/// As much as the kernel maps for one page fault.
const CHUNK_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Mapping {
    /// Only a range that was just populated may be read.
    pub bytes: Bytes,
    /// For each chunk, one more than the second in which it was last populated.
    populated_at: Box<[AtomicU64]>,
}

impl Mapping {
    pub(super) fn new(map: Box<dyn AsRef<[u8]> + Send + Sync>) -> Self {
        struct Owner(Box<dyn AsRef<[u8]> + Send + Sync>);
        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                (*self.0).as_ref()
            }
        }
        let bytes = Bytes::from_owner(Owner(map));
        let populated_at = (0..bytes.len().div_ceil(CHUNK_BYTES)).map(|_| 0.into()).collect();
        Mapping { bytes, populated_at }
    }

    /// Returns the bytes in `range`, once their pages are in memory.
    pub(super) fn read(&self, range: Range<usize>) -> io::Result<&[u8]> {
        let bytes = &self.bytes[range];
        if !bytes.is_empty() {
            fs::populate(bytes)?;
        }
        Ok(bytes)
    }

    /// Fails if the file has been truncated since it was mapped.
    pub(super) fn check_length(&self) -> io::Result<()> {
        self.read(self.bytes.len().saturating_sub(1)..self.bytes.len()).map(drop)
    }

    /// Populates the chunks that `range` touches, unless that was done in the second `now`, and
    /// returns their range.
    #[inline]
    pub(super) fn populate(&self, range: Range<usize>, now: u64) -> io::Result<Range<usize>> {
        let chunks = range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES);
        let range = chunks.start * CHUNK_BYTES..(chunks.end * CHUNK_BYTES).min(self.bytes.len());
        let times = &self.populated_at[chunks];
        if times.iter().any(|time| time.load(Relaxed) != now + 1) {
            self.read(range.clone())?;
            times.iter().for_each(|time| time.store(now + 1, Relaxed));
        }
        Ok(range)
    }
}
