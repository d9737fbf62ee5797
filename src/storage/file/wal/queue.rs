//! Records that have their positions in the log, and wait in memory to be written.

use std::mem;
use std::ops::Range;

use super::active::{ActiveSegment, Successor, WriteOptions};
use super::dir::LogDir;
use super::header::{MAX_SEGMENT_BYTES, PreviousTailStatus};
use super::record::{Batch, Kind};
use super::reserve::{Purpose, Reserve};
use crate::error::{AtPath, StorageResult as Result};
use crate::storage::position::{FIRST_OFFSET, Position};

/// A buffer that a huge batch has enlarged is not reused.
const MAX_REUSED_BUFFER_BYTES: usize = 8 << 20;

/// Records for one segment.
#[derive(Default)]
struct Chunk {
    opens: Option<Successor>,
    records: Vec<u8>,
}

impl Chunk {
    fn write(
        &mut self,
        active: &mut ActiveSegment,
        is_sync_due: bool,
        is_space_low: bool,
    ) -> Result<()> {
        self.opens.map_or(Ok(()), |successor| active.rotate(successor))?;
        // A mark is no sign that more commits will follow.
        let Some(&kind) = self.records.first() else { return Ok(()) };
        active.append(&mut self.records, is_sync_due, !is_space_low && kind != Kind::Filler as u8)
    }
}

#[derive(Default)]
pub(super) struct Chunks {
    /// Those for segments that are already full.
    earlier: Vec<Chunk>,
    last: Chunk,
    is_space_low: bool,
}

impl Chunks {
    /// Writes them, durably if `is_sync_due`, and returns an empty buffer to use again.
    pub(super) fn write(self, active: &mut ActiveSegment, is_sync_due: bool) -> Result<Vec<u8>> {
        let Chunks { earlier, mut last, is_space_low } = self;
        active.check_ownership()?;
        if !earlier.is_empty() {
            earlier
                .into_iter()
                .try_for_each(|mut chunk| chunk.write(active, true, is_space_low))?;
        }
        last.write(active, is_sync_due, is_space_low)?;
        if is_sync_due {
            active.sync()?;
        }
        last.records.clear();
        Ok(if last.records.capacity() <= MAX_REUSED_BUFFER_BYTES {
            last.records
        } else {
            Vec::new()
        })
    }
}

pub(super) struct Queue {
    chunks: Chunks,
    pub bytes: usize,
    pub end: Position,
    pub is_closed: bool,
    /// A batch that ends here or before needs no check of free space.
    checked_end: Position,
    /// The end and the size of the last commit that was taken.
    last_commit: (Position, usize),
    segment_size: u32,
    epoch: u32,
    pub version: u32,
    options: WriteOptions,
}

impl Queue {
    pub(super) fn new(active: &ActiveSegment, options: WriteOptions) -> Self {
        Queue {
            chunks: Chunks::default(),
            bytes: 0,
            end: active.end(),
            is_closed: false,
            checked_end: active.end(),
            last_commit: (active.end(), 0),
            segment_size: active.header.size,
            epoch: active.header.epoch,
            version: active.header.version,
            options,
        }
    }

    /// Adds the batch that `fill` frames, and returns its range.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        (dir, reserve): (&LogDir, &Reserve),
        purpose: Purpose,
        durable: Position,
        fill: impl FnOnce(Batch<'_>),
    ) -> Result<Range<Position>> {
        let records = &mut self.chunks.last.records;
        let start = records.len();
        fill(Batch::after(records));
        let len = records.len() - start;
        if len > 0 && self.end.plus(len) > self.checked_end {
            self.check_space(reserve, purpose, durable, len)
                .inspect_err(|_| self.chunks.last.records.truncate(start))?;
        }
        if self.end.offset() as usize + len > self.segment_size as usize {
            self.overflow(dir, start)?;
        }
        let range = self.end..self.end.plus(len);
        (self.end, self.bytes) = (range.end, self.bytes + len);
        Ok(range)
    }

    /// Makes room for a batch of `len` bytes, after all that is queued or not yet `durable`.
    #[cold]
    pub(super) fn check_space(
        &mut self,
        reserve: &Reserve,
        purpose: Purpose,
        durable: Position,
        len: usize,
    ) -> Result<()> {
        let in_flight_bytes = if durable < self.last_commit.0 { self.last_commit.1 } else { 0 };
        let write_bytes = (in_flight_bytes + self.bytes + len) as u64;
        let segment_bytes = (self.end.offset() as usize + len).min(self.segment_size as usize);
        let segment_bytes = segment_bytes.max(FIRST_OFFSET as usize + len) as u64;
        let unchecked_bytes = reserve.make_room(purpose, write_bytes, segment_bytes)?;
        self.checked_end = self.end.plus(len + unchecked_bytes as usize);
        self.chunks.is_space_low = unchecked_bytes == 0;
        Ok(())
    }

    /// Moves the last records, from `start` on, to a new segment.
    #[cold]
    fn overflow(&mut self, dir: &LogDir, start: usize) -> Result<()> {
        // Either side may be huge, so the larger keeps the buffer.
        let queued = &mut self.chunks.last.records;
        let records = if start > queued.len() / 2 {
            queued.split_off(start)
        } else {
            let before = queued.drain(..start).collect();
            mem::replace(queued, before)
        };
        if records.len() > (MAX_SEGMENT_BYTES - FIRST_OFFSET) as usize {
            return Err(std::io::ErrorKind::FileTooLarge.into()).at("append to", &dir.path);
        }
        let size = self.options.get_next_size(self.segment_size, records.len());
        let (version, epoch, previous_tail) = (self.version, self.epoch, PreviousTailStatus::Clean);
        self.rotate(Successor { version, size, epoch, previous_tail }, records);
        Ok(())
    }

    /// Begins a new segment although the last is not full, and returns its epoch.
    pub(super) fn rotate_early(
        &mut self,
        previous_tail: PreviousTailStatus,
        is_vacuum: bool,
    ) -> u32 {
        if is_vacuum {
            // A reader of format 1 must refuse the log before it finds a compressed file.
            self.version = self.version.max(2);
        }
        let (size, epoch) = (self.options.get_next_size(0, 0), self.epoch + u32::from(is_vacuum));
        self.rotate(Successor { version: self.version, size, epoch, previous_tail }, Vec::new());
        epoch
    }

    fn rotate(&mut self, successor: Successor, records: Vec<u8>) {
        let Chunks { earlier, last, .. } = &mut self.chunks;
        earlier.push(mem::replace(last, Chunk { opens: Some(successor), records }));
        (self.segment_size, self.epoch) = (successor.size, successor.epoch);
        self.end = Position::start_of(self.end.segment() + 1);
    }

    /// Takes all that is queued. What comes next goes into `spare`.
    pub(super) fn take(&mut self, spare: Vec<u8>, allocated_end: Position) -> Chunks {
        self.last_commit = (self.end, mem::take(&mut self.bytes));
        // The next commit may come much later, when only space that is allocated is still certain.
        self.checked_end = self.checked_end.min(allocated_end);
        let last = Chunk { opens: None, records: spare };
        let is_space_low = self.chunks.is_space_low;
        mem::replace(&mut self.chunks, Chunks { earlier: Vec::new(), last, is_space_low })
    }
}
