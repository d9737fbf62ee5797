//! The segment that takes appends, and how a commit reaches the disk.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use super::dir::LogDir;
use super::header::{Contents, Header, PreviousTailStatus};
use super::lock::WriterLock;
use super::record;
use super::reserve::Reserve;
use super::staging::{MAX_WRITE_BYTES, Staging};
use super::tail::TailScan;
use crate::error::{AtPath, StorageError, StorageResult as Result};
use crate::fs::{Access, BLOCK, File, if_found};
use crate::storage::position::{FIRST_OFFSET, Position};
use crate::storage::reports::Tail;

const FIRST_SEGMENT_BYTES: u32 = 128 << 10;
const SECOND_SEGMENT_BYTES: u32 = 1 << 20;
/// A larger commit gains less from zeroed space than zeroing it costs.
const MAX_COMMIT_BYTES_TO_ZERO_AHEAD: usize = 32 << 10;
const ZERO_AHEAD_BYTES: Range<usize> = 256 << 10..1 << 20;
/// Reading a segment back costs about as much as a commit.
const CONTENTS_CHECK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub(crate) struct WriteOptions {
    pub direct: bool,
    pub segment_bytes: u32,
}

impl WriteOptions {
    pub(crate) fn new(direct: bool, segment_bytes: usize) -> Self {
        let segment_bytes =
            segment_bytes.clamp(2 * BLOCK, 256 << 20).next_multiple_of(BLOCK) as u32;
        WriteOptions { direct, segment_bytes }
    }

    /// Segments grow by a quarter, so that the unused end of the newest is a small part of the log.
    pub(super) fn get_next_size(self, previous: u32, batch: usize) -> u32 {
        let size = (previous + previous / 4).max(SECOND_SEGMENT_BYTES).min(self.segment_bytes);
        size.max(FIRST_OFFSET + batch as u32).next_multiple_of(BLOCK as u32)
    }
}

/// What a new segment's header says that its predecessor's does not imply.
#[derive(Clone, Copy, Debug)]
pub(super) struct Successor {
    pub version: u32,
    pub size: u32,
    pub epoch: u32,
    pub previous_tail: PreviousTailStatus,
}

impl Header {
    pub(crate) fn first(dir: &LogDir, options: WriteOptions) -> Result<Header> {
        Ok(Header {
            version: 1,
            number: 1,
            log_id: dir.random()?,
            salt: u64::from_le_bytes(dir.random()?),
            size: FIRST_SEGMENT_BYTES.min(options.segment_bytes),
            previous_end: FIRST_OFFSET,
            previous_salt: 0,
            previous_tail: PreviousTailStatus::Clean,
            epoch: 0,
            compacted_in: 0,
            contents: Contents::Appended,
        })
    }

    /// The header of the segment that follows this one, whose good records stop at `end`.
    pub(crate) fn build_successor(
        &self,
        dir: &LogDir,
        end: u32,
        previous_tail: PreviousTailStatus,
    ) -> Result<Header> {
        Ok(Header {
            number: self.number + 1,
            salt: u64::from_le_bytes(dir.random()?),
            size: FIRST_SEGMENT_BYTES.min(self.size),
            previous_end: end,
            previous_salt: self.salt,
            previous_tail,
            ..*self
        })
    }
}

pub(super) struct ActiveSegment {
    dir: LogDir,
    pub header: Header,
    output: Output,
    /// A moving average of the size of commits.
    average_commit_bytes: usize,
    staging: Staging,
    contents_checked_at: Duration,
    /// `None` if the caller holds the lock, and after the log is closed.
    pub lock: Option<WriterLock>,
}

/// A segment's file, and how far it is written.
struct Output {
    name: String,
    path: PathBuf,
    file: Box<dyn File>,
    file_id: (u64, u64),
    is_direct: bool,
    /// If `file` syncs each write, a handle that does not. It is opened on first use.
    unsynced_file: Option<Box<dyn File>>,
    /// The end of the written records.
    offset: usize,
    /// How many bytes before `offset` are not durable.
    unsynced_bytes: usize,
    /// The file has blocks up to here, so that a write below changes no metadata.
    written_end: usize,
    /// The records' bytes in the block that they end in, which the next write repeats.
    last_block: Vec<u8>,
}

impl Output {
    fn open(dir: &LogDir, number: u32, direct: bool) -> Result<Output> {
        let name = LogDir::format_segment_name(number);
        let path = dir.path.join(&name);
        let (file, is_direct) = match direct.then(|| dir.handle.open(&name, Access::Direct)) {
            Some(Ok(file)) => (Ok(file), true),
            Some(Err(error)) if error.kind() != ErrorKind::Unsupported => (Err(error), true),
            _ => (dir.handle.open(&name, Access::Write), false),
        };
        let (file, offset) = (file.at("open", &path)?, FIRST_OFFSET as usize);
        let last_block = Vec::new();
        let file_id = dir.handle.get_metadata(&name).at("examine", &path)?.file_id;
        Ok(Output {
            name,
            path,
            file,
            file_id,
            is_direct,
            unsynced_file: None,
            offset,
            unsynced_bytes: 0,
            written_end: offset,
            last_block,
        })
    }
}

impl ActiveSegment {
    /// Makes what the scan found durable, and starts a new segment after a bad tail.
    pub(super) fn recover(
        dir: &LogDir,
        reserve: &Reserve,
        scan: &TailScan,
        options: WriteOptions,
    ) -> Result<ActiveSegment> {
        let TailScan { header, end, proven_durable, .. } = *scan;
        let block_start = end.offset() - end.offset() % BLOCK as u32;
        let from = proven_durable.min(block_start);
        let mut bytes = vec![0; (end.offset() - from) as usize];
        let segment = dir.open_segment(header.number)?;
        segment.file.read_fully(from.into(), &mut bytes).at("read", &segment.path)?;

        // Pages that only looked clean may have been evicted since the scan.
        let unproven = &bytes[(proven_durable - from) as usize..];
        if !record::are_valid(unproven, header.salt, proven_durable) {
            let changed = std::io::Error::other("it changed while it was read; open the log again");
            return Err(changed).at("recover", &segment.path);
        }

        if end.offset() == FIRST_OFFSET {
            // The last writer may have died before it finished installing this segment.
            dir.sync()?;
            // A vacuum writes its files sealed, and may have given them other names.
            if !dir.open_segment(header.number - 1).is_ok_and(|it| it.header.compacted_in > 0) {
                dir.seal_predecessor(&header)?;
            }
        } else {
            // A sync alone would not do: a failed one leaves pages that look clean and are not.
            dir.overwrite(header.number, proven_durable.into(), unproven)?;
        }

        let previous_tail = match scan.verdict {
            Tail::Clean => {
                let mut active = ActiveSegment::open(dir, header, options.direct)?;
                let output = &mut active.output;
                output.last_block = bytes.split_off((block_start - from) as usize);
                (output.offset, output.written_end) =
                    (end.offset() as usize, scan.data_end as usize);
                return Ok(active);
            }
            Tail::Torn | Tail::Live => PreviousTailStatus::Torn,
            Tail::DamagedTail => PreviousTailStatus::Damaged,
        };
        let _claim = reserve.claim(0)?;
        ActiveSegment::create(
            dir,
            header.build_successor(dir, end.offset(), previous_tail)?,
            options.direct,
        )
    }

    pub(super) fn create(dir: &LogDir, header: Header, direct: bool) -> Result<ActiveSegment> {
        dir.install_segment(&header)?;
        ActiveSegment::open(dir, header, direct)
    }

    fn open(dir: &LogDir, header: Header, direct: bool) -> Result<ActiveSegment> {
        let output = Output::open(dir, header.number, direct)?;
        let staging = Staging::new().at("get memory for", &output.path)?;
        Ok(ActiveSegment {
            dir: dir.clone(),
            header,
            output,
            average_commit_bytes: 0,
            staging,
            contents_checked_at: dir.disk.steady_clock(),
            lock: None,
        })
    }

    pub(super) fn end(&self) -> Position {
        Position::new(self.header.number, self.output.offset as u32)
    }

    pub(super) fn get_durable_end(&self) -> Position {
        Position::new(self.header.number, (self.output.offset - self.output.unsynced_bytes) as u32)
    }

    pub(super) fn get_unsynced_bytes(&self) -> usize {
        self.output.unsynced_bytes
    }

    /// Returns the position up to which the segment has blocks on disk.
    pub(super) fn get_allocated_end(&self) -> Position {
        Position::new(self.header.number, self.output.written_end as u32)
    }

    /// Fails if a write would be lost: the segment is no longer in the log's directory, or another
    /// writer has appended to it.
    pub(super) fn check_ownership(&mut self) -> Result<()> {
        let (dir, Output { name, path, file_id, offset, .. }) = (&self.dir, &self.output);
        match if_found(dir.handle.get_metadata(name)).at("examine", path)? {
            None => return Err(StorageError::Removed(dir.path.to_path_buf())),
            Some(it) if it.file_id != *file_id => {
                return Err(StorageError::Replaced(dir.path.to_path_buf()));
            }
            Some(_) => {}
        }
        let now = dir.disk.steady_clock();
        if now.saturating_sub(self.contents_checked_at) >= CONTENTS_CHECK_INTERVAL {
            self.contents_checked_at = now;
            self.check_contents()?;
        }
        if self.lock.as_mut().map_or(Ok(false), |lock| lock.reacquire_if_removed(dir))? {
            let (segment, mut next_byte) = (dir.open_segment(self.header.number)?, [0]);
            segment.file.read_fully(*offset as u64, &mut next_byte).at("read", path)?;
            if segment.is_sealed || next_byte != [0] {
                return Err(StorageError::LockLost(dir.path.to_path_buf()));
            }
        }
        Ok(())
    }

    /// Copying a file over the segment keeps its inode, so only its bytes show that.
    #[cold]
    fn check_contents(&self) -> Result<()> {
        let Output { name, path, offset, last_block, .. } = &self.output;
        let file = self.dir.open_file(name, Access::Read)?;
        let is_stored = |start: usize, expected: &[u8]| {
            let mut bytes = vec![0; expected.len()];
            let len = file.read_fully(start as u64, &mut bytes).at("read", path)?;
            Ok::<_, StorageError>(bytes[..len] == *expected)
        };
        let is_intact = file.size().at("examine", path)? == u64::from(self.header.size)
            && is_stored(0, &self.header.encode())?
            && is_stored(offset - last_block.len(), last_block)?;
        if is_intact { Ok(()) } else { Err(StorageError::Replaced(self.dir.path.to_path_buf())) }
    }

    #[cold]
    pub(super) fn rotate(
        &mut self,
        Successor { version, size, epoch, previous_tail }: Successor,
    ) -> Result<()> {
        self.sync()?;
        let header = Header {
            version,
            size,
            epoch,
            ..self.header.build_successor(&self.dir, self.end().offset(), previous_tail)?
        };
        self.dir.install_segment(&header)?;
        self.output = Output::open(&self.dir, header.number, self.output.is_direct)?;
        self.header = header;
        Ok(())
    }

    /// Appends whole batches, which are durable after [`sync`](Self::sync). If that comes next
    /// (`is_sync_due`), the write may do it. With `may_zero_ahead` it can allocate space for later ones.
    pub(super) fn append(
        &mut self,
        records: &mut [u8],
        is_sync_due: bool,
        may_zero_ahead: bool,
    ) -> Result<()> {
        let (offset, durable) = (self.end().offset(), self.get_durable_end().offset());
        record::write_checksums(records, self.header.salt, offset, durable);
        let output = &mut self.output;
        // A synced write proves nothing about earlier ones, so it cannot follow an unsynced one.
        if !(output.is_direct && is_sync_due && output.unsynced_bytes == 0) {
            if output.is_direct && output.unsynced_file.is_none() {
                output.unsynced_file =
                    Some(self.dir.handle.open_unsynced(&output.name).at("open", &output.path)?);
            }
            output.unsynced_bytes += records.len();
        }
        for piece in records.chunks(MAX_WRITE_BYTES) {
            self.write(piece, may_zero_ahead).at("write", &self.output.path)?;
        }
        Ok(())
    }

    pub(super) fn sync(&mut self) -> Result<()> {
        let Output { path, file, unsynced_file, unsynced_bytes, .. } = &mut self.output;
        if *unsynced_bytes > 0 {
            unsynced_file.as_ref().unwrap_or(file).sync().at("sync", path)?;
            *unsynced_bytes = 0;
        }
        Ok(())
    }

    fn write(&mut self, records: &[u8], may_zero_ahead: bool) -> std::io::Result<()> {
        let Output { offset, written_end, .. } = self.output;
        let end = offset + records.len();
        let (start, mut padded_end) = (offset - offset % BLOCK, end.next_multiple_of(BLOCK));
        // A small commit that runs out of written space is padded with zeros, so that the next
        // ones overwrite and allocate nothing. It is one longer write, and never a second sync.
        self.average_commit_bytes = (self.average_commit_bytes * 7 + records.len()) / 8;
        if padded_end > written_end && may_zero_ahead {
            let ahead = self.get_zero_ahead_bytes(records.len().max(self.average_commit_bytes));
            padded_end =
                (padded_end + ahead.next_multiple_of(BLOCK)).min(self.header.size as usize);
        }
        let Output { file, unsynced_file, unsynced_bytes, last_block, .. } = &mut self.output;
        let file = unsynced_file.as_ref().filter(|_| *unsynced_bytes > 0).unwrap_or(file);
        file.write_all(start as u64, self.staging.fill(last_block, records, padded_end - start)?)?;
        if last_block.len() + records.len() >= BLOCK {
            last_block.clear();
        }
        last_block.extend_from_slice(&records[records.len().saturating_sub(end % BLOCK)..]);
        (self.output.offset, self.output.written_end) = (end, written_end.max(padded_end));
        Ok(())
    }

    /// Enough for a thousand commits like this one, which keeps the long write out of the p99.
    #[cold]
    fn get_zero_ahead_bytes(&self, commit_bytes: usize) -> usize {
        match self.header.number {
            _ if commit_bytes > MAX_COMMIT_BYTES_TO_ZERO_AHEAD => 0,
            // A new log is to take little space.
            1 => (4 * self.output.offset).min(ZERO_AHEAD_BYTES.start),
            _ => (1000 * commit_bytes).clamp(ZERO_AHEAD_BYTES.start, ZERO_AHEAD_BYTES.end),
        }
    }
}
