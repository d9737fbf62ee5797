//! A segment's first block: its header, and the seal that says it has a successor.

use super::range::SegmentRange;
use super::record::u32_at;
use crate::fs::SECTOR;
use crate::storage::position::FIRST_OFFSET;

const MAGIC: &[u8; 8] = b"KEELOG\r\n";
/// The newest version. A log's segments stay at 1 until it stores a record that needs more.
const VERSION: u32 = 2;
/// Every version keeps the magic, the version and a checksum of this many bytes where they are.
const CHECKSUMMED_LEN: usize = 76;

pub(super) const SEAL_OFFSET: usize = SECTOR;
pub(super) const SEAL_LEN: usize = 12;
/// Bounds what a header can make a reader allocate.
pub(super) const MAX_SEGMENT_BYTES: u32 = 1 << 30;

/// What lay after the predecessor's good records when a segment was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PreviousTailStatus {
    Clean,
    Torn,
    Damaged,
    /// This log is a copy, and cannot know what the original recorded next.
    Copied,
}

impl PreviousTailStatus {
    pub(crate) fn is_gap(self) -> bool {
        matches!(self, PreviousTailStatus::Damaged | PreviousTailStatus::Copied)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub version: u32,
    pub number: u32,
    pub log_id: [u8; 16],
    pub salt: u64,
    /// The file's length.
    pub size: u32,
    pub previous_end: u32,
    pub previous_salt: u64,
    pub previous_tail: PreviousTailStatus,
    /// How many vacuums had begun when the segment was made.
    pub epoch: u32,
    /// The vacuum that last rewrote it, or 0.
    pub compacted_in: u32,
    pub contents: Contents,
}

/// What follows a file's first block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Contents {
    /// Records, where they were appended.
    Appended,
    /// What a vacuum left in format 1: records, and a table of `count` extents.
    Extents { count: u32, crc: u32 },
    /// The compressed records of all segments up to `last_number`, whose salt the header has.
    Blocks { last_number: u32, directory_offset: u32 },
}

pub(crate) enum BadHeader {
    Damaged,
    Newer(u32),
}

impl Header {
    pub(crate) fn get_range(&self) -> SegmentRange {
        match self.contents {
            Contents::Blocks { last_number, .. } => {
                SegmentRange { first: self.number, last: last_number }
            }
            _ => SegmentRange::single(self.number),
        }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let contents = match self.contents {
            Contents::Appended => [0, 0],
            Contents::Extents { count, crc } => [count, crc],
            Contents::Blocks { last_number, directory_offset } => [last_number, directory_offset],
        };
        let mut bytes = [
            &MAGIC[..],
            &self.version.to_le_bytes(),
            &self.number.to_le_bytes(),
            &self.log_id,
            &self.salt.to_le_bytes(),
            &self.size.to_le_bytes(),
            &self.previous_end.to_le_bytes(),
            &self.previous_salt.to_le_bytes(),
            &(self.previous_tail as u32).to_le_bytes(),
            &self.epoch.to_le_bytes(),
            &self.compacted_in.to_le_bytes(),
            contents.map(u32::to_le_bytes).as_flattened(),
        ]
        .concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Header, BadHeader> {
        if bytes.len() < CHECKSUMMED_LEN + 4
            || !bytes.starts_with(MAGIC)
            || u32_at(bytes, CHECKSUMMED_LEN) != crc32fast::hash(&bytes[..CHECKSUMMED_LEN])
        {
            return Err(BadHeader::Damaged);
        }
        let (u32_at, u64_at) = (|at| u32_at(bytes, at), |at| u64_at(bytes, at));
        if u32_at(8) > VERSION {
            return Err(BadHeader::Newer(u32_at(8)));
        }
        let statuses = [
            PreviousTailStatus::Clean,
            PreviousTailStatus::Torn,
            PreviousTailStatus::Damaged,
            PreviousTailStatus::Copied,
        ];
        let header = Header {
            version: u32_at(8),
            number: u32_at(12),
            log_id: std::array::from_fn(|index| bytes[16 + index]),
            salt: u64_at(32),
            size: u32_at(40),
            previous_end: u32_at(44),
            previous_salt: u64_at(48),
            previous_tail: *statuses.get(u32_at(56) as usize).ok_or(BadHeader::Damaged)?,
            epoch: u32_at(60),
            compacted_in: u32_at(64),
            contents: match (u32_at(64), u32_at(8)) {
                (0, _) => Contents::Appended,
                (_, 1) => Contents::Extents { count: u32_at(68), crc: u32_at(72) },
                _ => Contents::Blocks { last_number: u32_at(68), directory_offset: u32_at(72) },
            },
        };
        let is_offset = |offset| (FIRST_OFFSET..=MAX_SEGMENT_BYTES).contains(&offset);
        let is_sane = header.version > 0
            && is_offset(header.size)
            && is_offset(header.previous_end)
            && (header.compacted_in > 0 || header.size.is_multiple_of(FIRST_OFFSET))
            && Header::is_number(header.number)
            && header.epoch < u32::MAX / 2
            && match header.contents {
                Contents::Blocks { last_number, directory_offset } => {
                    (header.number..u32::MAX / 2).contains(&last_number)
                        && (FIRST_OFFSET..header.size).contains(&directory_offset)
                }
                _ => true,
            };
        if is_sane { Ok(header) } else { Err(BadHeader::Damaged) }
    }

    /// Whether a segment can have this number. The bound leaves room to count on.
    pub(super) fn is_number(number: u32) -> bool {
        (1..u32::MAX / 2).contains(&number)
    }

    /// The salts that a first block with a bad checksum may still hold, in its header and its seal.
    pub(super) fn read_unverified_salts(block: &[u8]) -> [u64; 2] {
        [32, SEAL_OFFSET + 4].map(|at| u64_at(block, at))
    }

    /// What stands at [`SEAL_OFFSET`] once the next segment is durable.
    pub(crate) fn seal(&self) -> [u8; SEAL_LEN] {
        seal(self.salt)
    }

    /// The header, the seal and the zeros up to the first record.
    pub(crate) fn encode_sealed_block(&self) -> Vec<u8> {
        let mut block = self.encode();
        block.resize(FIRST_OFFSET as usize, 0);
        block[SEAL_OFFSET..][..SEAL_LEN].copy_from_slice(&self.seal());
        block
    }
}

fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from(u32_at(bytes, at)) | u64::from(u32_at(bytes, at + 4)) << 32
}

pub(super) fn seal(salt: u64) -> [u8; SEAL_LEN] {
    let mut seal = *b"SEAL\0\0\0\0\0\0\0\0";
    seal[4..].copy_from_slice(&salt.to_le_bytes());
    seal
}
