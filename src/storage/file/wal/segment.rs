//! Segments opened for reading: mapped, but for the end of the newest, which is read through a file.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::compressed::{BlockCache, CompressedFile};
use super::dir::{LogDir, SegmentFile};
use super::directory::SegmentIdentity;
use super::header::{Contents, Header, PreviousTailStatus, SEAL_LEN, SEAL_OFFSET};
use super::mapping::Mapping;
use super::record::u32_at;
use super::tail::find_data_end;
use crate::error::{AtPath, Damage, StorageError, StorageResult as Result};
use crate::fs::BLOCK;
use crate::storage::position::{FIRST_OFFSET, Position};

/// Well under the kernel's default limit of 65,530 mappings a process.
const MAX_CACHED_SEGMENTS: usize = 4096;
/// The newest segment is mapped again once it has grown by this much.
const MAX_UNMAPPED_BYTES: usize = 1 << 20;
pub(super) const EXTENT_LEN: usize = 8;

/// A run of records that lie together in a file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    /// The offset that the first was written at, which is what positions and checksums name.
    pub offset: u32,
    pub len: u32,
    /// Where they are now, counted from the first record. Only vacuum moves records.
    pub stored_at: u32,
}

pub(crate) struct Sealed {
    pub header: Header,
    /// What the successor says of this segment's end.
    pub next: Header,
    /// Empty if it is `compressed`.
    pub extents: Vec<Extent>,
    pub(super) compressed: Option<Arc<CompressedFile>>,
    /// From its first record on.
    pub(super) mapping: Arc<Mapping>,
}

impl Sealed {
    /// The extent that holds `offset`, or else the next one.
    pub(super) fn find_extent(&self, offset: u32) -> Option<Extent> {
        self.extents.get(self.extents.partition_point(|it| it.offset + it.len <= offset)).copied()
    }

    /// Returns what identifies each segment in the file.
    pub(super) fn list_identities(&self) -> Result<Vec<SegmentIdentity>> {
        Ok(match &self.compressed {
            Some(file) => file.get_directory()?.segments.clone(),
            None => vec![SegmentIdentity { salt: self.header.salt, end: self.next.previous_end }],
        })
    }

    pub(crate) fn map(dir: &LogDir, segment: &SegmentFile, next: Header) -> Result<Sealed> {
        let SegmentFile { file, path, header, .. } = segment;
        let damaged =
            |offset, damage| dir.build_damage_error(Position::new(header.number, offset), damage);
        let end = if header.compacted_in > 0 { header.size } else { next.previous_end };
        let size = file.size().at("examine", path)?;
        let len = end - FIRST_OFFSET;
        // A damaged tail may have been cut before its first record, and then has none to miss.
        if len > 0 && size < end.into() {
            return Err(damaged(size as u32, Damage::WrongLength));
        }
        let mapping = if len == 0 { Arc::default() } else { segment.map(len as usize)? };
        let mut compressed = None;
        let extents = match header.contents {
            Contents::Appended => vec![Extent { offset: FIRST_OFFSET, len, stored_at: 0 }],
            Contents::Blocks { directory_offset, .. } => {
                let file =
                    CompressedFile::new(*header, path.clone(), directory_offset, mapping.clone());
                compressed = Some(Arc::new(file));
                Vec::new()
            }
            Contents::Extents { count, crc } => {
                let table_len = u64::from(count) * EXTENT_LEN as u64;
                let records_len = u64::from(len).checked_sub(table_len);
                let records_len =
                    records_len.ok_or_else(|| damaged(0, Damage::BadHeader))? as usize;
                let table = mapping.read(records_len..len as usize).at("read", path)?;
                parse_extents(table, records_len, crc, next.previous_end)
                    .ok_or_else(|| damaged(0, Damage::BadHeader))?
            }
        };
        Ok(Sealed { header: *header, next, extents, compressed, mapping })
    }
}

/// The newest segment, which may still grow.
pub(super) struct Open {
    pub segment: SegmentFile,
    mapped: Mutex<Arc<Mapping>>,
}

impl Open {
    /// The mapping and the length of the records in it, if those reach `needed`. They stop short of the block of
    /// `end`, which must be durable, since the writer goes on writing that block.
    pub(super) fn map_durable(
        &self,
        needed: usize,
        end: u32,
    ) -> Result<Option<(Arc<Mapping>, usize)>> {
        let SegmentFile { file, path, .. } = &self.segment;
        let full = end.saturating_sub(FIRST_OFFSET) as usize / BLOCK * BLOCK;
        let mut mapped = self.mapped.lock();
        let len = if full >= mapped.bytes.len() + MAX_UNMAPPED_BYTES {
            full
        } else {
            full.min(mapped.bytes.len())
        };
        if needed > FIRST_OFFSET as usize + len || file.size().at("examine", path)? < end.into() {
            return Ok(None);
        }
        if len > mapped.bytes.len() {
            *mapped = self.segment.map(len)?;
        }
        Ok(Some((mapped.clone(), len)))
    }
}

impl SegmentFile {
    fn map(&self, len: usize) -> Result<Arc<Mapping>> {
        let map = self.file.map(FIRST_OFFSET.into(), len).at("map", &self.path)?;
        Ok(Arc::new(Mapping::new(map)))
    }
}

/// Parses the `table` that follows `records_len` bytes of records in a compacted segment.
pub(super) fn parse_extents(
    table: &[u8],
    records_len: usize,
    crc: u32,
    end: u32,
) -> Option<Vec<Extent>> {
    let (mut stored_at, mut previous_end) = (0, FIRST_OFFSET);
    let extents = table.chunks(EXTENT_LEN).map(|entry| {
        let extent = Extent { offset: u32_at(entry, 0), len: u32_at(entry, 4), stored_at };
        let extent_end = extent.offset.checked_add(extent.len)?;
        (previous_end <= extent.offset && extent_end <= end).then(|| {
            (stored_at, previous_end) = (stored_at + extent.len, extent_end);
            extent
        })
    });
    let extents = extents.collect::<Option<_>>()?;
    (crc32fast::hash(table) == crc && stored_at as usize == records_len).then_some(extents)
}

#[derive(Clone)]
pub(super) enum Segment {
    Sealed(Arc<Sealed>),
    Open(Arc<Open>),
}

impl Segment {
    pub(super) fn get_header(&self) -> &Header {
        match self {
            Segment::Sealed(sealed) => &sealed.header,
            Segment::Open(open) => &open.segment.header,
        }
    }

    pub(super) fn as_compressed(&self) -> Option<&Arc<CompressedFile>> {
        match self {
            Segment::Sealed(sealed) => sealed.compressed.as_ref(),
            Segment::Open(_) => None,
        }
    }
}

/// Returns the file that has the segment `number`. `files` has each by its first segment.
pub(super) fn find_in(files: &BTreeMap<u32, Segment>, number: u32) -> Option<&Segment> {
    let (_, file) = files.range(..=number).next_back()?;
    file.get_header().get_range().contains(number).then_some(file)
}

/// The segments of one log, with the mappings that have been made so far.
pub(crate) struct Segments {
    pub dir: LogDir,
    log_id: [u8; 16],
    /// By the number of each file's first segment.
    cache: Mutex<BTreeMap<u32, Segment>>,
    pub(super) blocks: BlockCache,
}

impl Segments {
    pub(crate) fn new(dir: LogDir, log_id: [u8; 16]) -> Arc<Self> {
        Arc::new(Segments { dir, log_id, cache: Mutex::default(), blocks: BlockCache::default() })
    }

    /// `last` is the newest segment that the caller knows of.
    pub(super) fn get(&self, number: u32, last: u32) -> Result<Segment> {
        let is_current = |it: &&Segment| number == last || matches!(it, Segment::Sealed(_));
        if let Some(segment) = find_in(&self.cache.lock(), number).filter(is_current) {
            return Ok(segment.clone());
        }
        let segment = self.load(number, last)?;
        let mut cache = self.cache.lock();
        if cache.len() >= MAX_CACHED_SEGMENTS {
            cache.clear();
        }
        // One open file is enough, and the process has few descriptors to spare.
        if let Segment::Open(_) = segment {
            cache.retain(|_, it| matches!(it, Segment::Sealed(_)));
        }
        let range = segment.get_header().get_range();
        cache.extract_if(range.first..=range.last, |_, _| true).for_each(drop);
        cache.insert(range.first, segment.clone());
        Ok(segment)
    }

    /// The file as it is now, bypassing the cache.
    pub(super) fn load(&self, number: u32, last: u32) -> Result<Segment> {
        self.open_segment(number, last).map_err(|error| self.diagnose(error))
    }

    /// Replaces an error about damage if its cause is that the whole log was removed or replaced.
    #[cold]
    pub(super) fn diagnose(&self, error: StorageError) -> StorageError {
        let (StorageError::Damaged { .. }, Ok(files)) = (&error, self.dir.list_files()) else {
            return error;
        };
        match files.last().map(|it| self.dir.open_segment(it.first)) {
            None => StorageError::Removed(self.dir.path.to_path_buf()),
            Some(Ok(newest)) if newest.header.log_id != self.log_id => {
                StorageError::Replaced(self.dir.path.to_path_buf())
            }
            _ => error,
        }
    }

    /// Explains why a mapping of the segment `number` cannot be read.
    #[cold]
    pub(super) fn diagnose_mapping(&self, number: u32, error: std::io::Error) -> StorageError {
        let truncated =
            self.dir.open_segment(number).map(|SegmentFile { file, header, .. }| {
                file.size().ok().filter(|size| *size < header.size.into())
            });
        self.diagnose(match truncated {
            Ok(Some(size)) => {
                self.dir.build_damage_error(Position::new(number, size as u32), Damage::WrongLength)
            }
            Ok(None) => self.dir.wrap_error("read", &LogDir::format_segment_name(number))(error),
            Err(error) => error,
        })
    }

    fn open_segment(&self, number: u32, last: u32) -> Result<Segment> {
        let foreign =
            |number| self.dir.build_damage_error(Position::new(number, 0), Damage::ForeignSegment);
        let segment = self.dir.open_segment(number)?;
        if segment.header.log_id != self.log_id {
            return Err(foreign(number));
        }
        if number == last && segment.header.compacted_in == 0 {
            return Ok(Segment::Open(Arc::new(Open { segment, mapped: Mutex::default() })));
        }
        let next_number = segment.header.get_range().last + 1;
        let next = self.dir.open_segment(next_number)?.header;
        if next.number <= number
            && next.compacted_in > 0
            && self.dir.open_segment(number)?.header != segment.header
        {
            // A vacuum has merged the two since the first was opened.
            return self.open_segment(number, last);
        }
        if next.previous_salt != segment.header.salt {
            return Err(foreign(if next.log_id == self.log_id { number } else { next_number }));
        }
        Ok(Segment::Sealed(Arc::new(Sealed::map(&self.dir, &segment, next)?)))
    }

    /// A segment that has a successor, as it is now.
    pub(crate) fn load_sealed(&self, number: u32) -> Result<Arc<Sealed>> {
        match self.load(number, number + 1)? {
            Segment::Sealed(sealed) => Ok(sealed),
            Segment::Open(_) => unreachable!("only the last segment is open"),
        }
    }

    /// Checks the bytes that belong to no record in the file of the segment `number`, and returns
    /// that file's last segment. `last` is the newest one known.
    pub(crate) fn check_unused(&self, number: u32, last: u32) -> Result<u32> {
        let SegmentFile { file, path, header, is_sealed } = self.dir.open_segment(number)?;
        let number = header.get_range().last;
        let damaged = |offset: usize, damage| {
            self.dir.build_damage_error(Position::new(number, offset as u32), damage)
        };
        let read = |from: u64, to: u64| {
            let mut bytes = vec![0; to.saturating_sub(from) as usize];
            file.read_fully(from, &mut bytes).at("read", &path).map(|_| bytes)
        };
        let (block, mut expected) = (read(0, FIRST_OFFSET.into())?, header.encode_sealed_block());
        if !is_sealed && number + 1 >= last {
            // The seal comes just after the successor, and a crash may have cut it short.
            expected[SEAL_OFFSET..][..SEAL_LEN].copy_from_slice(&block[SEAL_OFFSET..][..SEAL_LEN]);
        }
        if let Some(offset) = block.iter().zip(&expected).position(|(a, b)| a != b) {
            return Err(damaged(offset, Damage::BadHeader));
        }
        // The tail scan checks the newest segment, and has checked the end of one with a bad tail.
        let Some(next) = (number < last).then(|| self.dir.open_segment(number + 1)).transpose()?
        else {
            return Ok(number);
        };
        let size = file.size().at("examine", &path)?;
        if size != u64::from(header.size)
            && (header.compacted_in > 0
                || next.header.number > number
                    && next.header.previous_tail != PreviousTailStatus::Damaged)
        {
            return Err(damaged(size.min(header.size.into()) as usize, Damage::WrongLength));
        }
        // The successor is no longer one if a vacuum has just merged the two.
        if header.compacted_in == 0
            && next.header.number > number
            && next.header.previous_tail == PreviousTailStatus::Clean
        {
            let end = next.header.previous_end;
            let unused = read(end.into(), find_data_end(&*file, end).at("read", &path)?.min(size))?;
            if let Some(index) = unused.iter().position(|byte| *byte != 0) {
                return Err(damaged(end as usize + index, Damage::StrayBytes));
            }
        }
        Ok(number)
    }

    /// Closes the files, so that the space of any that were replaced is returned.
    pub(crate) fn clear_cache(&self) {
        self.cache.lock().clear();
        self.blocks.clear();
    }
}
