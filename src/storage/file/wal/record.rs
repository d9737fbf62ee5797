//! The frame around a payload.
//!
//! ```text
//! kind u8 | payload length u32 | durable u32 | head crc u32 | payload | crc u32 | 0xFE
//! ```
//!
//! Both checksums are seeded with the segment's salt and the record's offset, so bytes that are
//! stale or misplaced never validate.

use std::ops::Range;

use crate::fs::SECTOR;

pub(crate) const HEADER_LEN: usize = 13;
pub(crate) const FOOTER_LEN: usize = 5;
const LAST_BYTE: u8 = 0xFE;

/// A record's first byte. None is near zero, and none occurs in UTF-8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Data, with more of its batch to come.
    Data = 0xF9,
    /// The data that ends a batch.
    LastData = 0xFA,
    /// Pushes the mark after it into a sector of its own, so that no one sector's loss takes
    /// both data and the mark that proves it durable.
    Filler = 0xFB,
    /// A random number that ties an index to this very log.
    Mark = 0xFC,
    /// The mark of a clean close.
    Close = 0xFD,
}

impl Kind {
    #[inline]
    pub(super) fn from_byte(byte: u8) -> Option<Kind> {
        use Kind::{Close, Data, Filler, LastData, Mark};
        [Data, LastData, Filler, Mark, Close]
            .get(usize::from(byte.wrapping_sub(Data as u8)))
            .copied()
    }

    pub(super) fn ends_batch(self) -> bool {
        !matches!(self, Kind::Data | Kind::Filler)
    }

    pub(crate) fn is_data(self) -> bool {
        matches!(self, Kind::Data | Kind::LastData)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Frame {
    pub kind: Kind,
    /// The whole record's length.
    pub len: usize,
    /// The offset up to which the segment was durable when this was written.
    pub durable: u32,
}

impl Frame {
    /// Reads the header without verifying it.
    #[inline]
    fn parse_unverified(bytes: &[u8]) -> Option<Frame> {
        let head: &[u8; HEADER_LEN] = bytes.first_chunk()?;
        let len = (u32_at(head, 1) as usize).checked_add(HEADER_LEN + FOOTER_LEN)?;
        Some(Frame { kind: Kind::from_byte(head[0])?, len, durable: u32_at(head, 5) })
    }

    /// The record at the start of `bytes`, if its header is valid. The rest need not be there.
    pub(crate) fn parse_header(bytes: &[u8], salt: u64, offset: u32) -> Option<Frame> {
        Frame::parse_unverified(bytes).filter(|frame| {
            frame.durable <= offset
                && u32_at(bytes, 9) == crc((salt >> 32) as u32 ^ offset, &bytes[..9])
        })
    }

    /// The record at the start of `bytes`, if all of it is there and valid. The last checksum
    /// covers the header too, and the length serves only to slice bytes that are already in memory.
    #[inline]
    pub(crate) fn parse(bytes: &[u8], salt: u64, offset: u32) -> Option<Frame> {
        let frame = Frame::parse_unverified(bytes)?;
        let (covered, foot) = bytes.get(..frame.len)?.split_last_chunk::<FOOTER_LEN>()?;
        (foot[4] == LAST_BYTE && u32_at(foot, 0) == crc(salt as u32 ^ offset, covered))
            .then_some(frame)
    }

    /// The two seeds that the record at the start of `bytes` must have been checksummed with,
    /// if it is intact: each is half of the salt, XOR the offset.
    pub(super) fn recover_seeds(bytes: &[u8]) -> Option<(u32, u32)> {
        let (covered, foot) =
            bytes.get(..Frame::parse_unverified(bytes)?.len)?.split_last_chunk::<FOOTER_LEN>()?;
        let head_seed = Frame::recover_header_seed(bytes).filter(|_| foot[4] == LAST_BYTE)?;
        Some((head_seed, seed_of(u32_at(foot, 0), covered)))
    }

    pub(super) fn recover_header_seed(bytes: &[u8]) -> Option<u32> {
        Frame::parse_unverified(bytes).map(|_| seed_of(u32_at(bytes, 9), &bytes[..9]))
    }

    pub(crate) fn get_payload_range(&self) -> Range<usize> {
        HEADER_LEN..self.len - FOOTER_LEN
    }
}

#[inline]
pub(super) fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

#[inline]
fn crc(seed: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(seed);
    hasher.update(bytes);
    hasher.finalize()
}

/// Undoes what one byte does to the state of CRC-32, but for the XOR of that byte.
pub(super) fn unshift_crc(state: u32) -> u32 {
    const POLYNOMIAL: u32 = 0xEDB8_8320;
    let unshift =
        |state: u32, _| if state >> 31 == 1 { (state ^ POLYNOMIAL) << 1 | 1 } else { state << 1 };
    (0..8).fold(state, unshift)
}

/// Runs CRC-32 backwards.
fn seed_of(crc: u32, bytes: &[u8]) -> u32 {
    !bytes.iter().rfold(!crc, |state, byte| unshift_crc(state) ^ u32::from(*byte))
}

/// Whether `records`, the first of which is at `offset`, are all good.
pub(super) fn are_valid(mut records: &[u8], salt: u64, mut offset: u32) -> bool {
    while let Some(Frame { len, .. }) = Frame::parse(records, salt, offset) {
        (records, offset) = (&records[len..], offset + len as u32);
    }
    records.is_empty()
}

/// Fills in the fields that depend on where the records are written: `offset` is the first's.
pub(crate) fn write_checksums(mut records: &mut [u8], salt: u64, mut offset: u32, durable: u32) {
    while let Some(Frame { len, .. }) = Frame::parse_unverified(records) {
        let (record, rest) = records.split_at_mut(len);
        record[5..9].copy_from_slice(&durable.to_le_bytes());
        let head_crc = crc((salt >> 32) as u32 ^ offset, &record[..9]);
        record[9..HEADER_LEN].copy_from_slice(&head_crc.to_le_bytes());
        let (covered, foot) = record.split_at_mut(len - FOOTER_LEN);
        foot[..4].copy_from_slice(&crc(salt as u32 ^ offset, covered).to_le_bytes());
        (records, offset) = (rest, offset + len as u32);
    }
}

/// Frames records that survive together or not at all, at the end of a buffer.
pub(crate) struct Batch<'a> {
    bytes: &'a mut Vec<u8>,
    start: usize,
    last: usize,
}

impl<'a> Batch<'a> {
    pub(crate) fn after(bytes: &'a mut Vec<u8>) -> Self {
        Batch { start: bytes.len(), last: bytes.len(), bytes }
    }

    /// Adds a record, and returns its offset in the batch. The payload must not hold a sector's
    /// worth of zeros, which would look like a torn write.
    #[inline(always)]
    pub(crate) fn push(&mut self, write_payload: impl FnOnce(&mut Vec<u8>)) -> usize {
        if let Some(previous) = self.bytes.get_mut(self.last) {
            *previous = Kind::Data as u8;
        }
        self.frame(Kind::LastData, write_payload)
    }

    /// Adds a mark, and returns its offset in the batch.
    pub(super) fn mark(&mut self, kind: Kind, nonce: [u8; 8]) -> usize {
        self.frame(Kind::Filler, |out| out.extend([b'.'; SECTOR]));
        self.frame(kind, |out| out.extend(nonce))
    }

    #[inline(always)]
    fn frame(&mut self, kind: Kind, write_payload: impl FnOnce(&mut Vec<u8>)) -> usize {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(&[kind as u8; HEADER_LEN]);
        write_payload(self.bytes);
        let len = (self.bytes.len() - start - HEADER_LEN) as u32;
        self.bytes[start + 1..start + 5].copy_from_slice(&len.to_le_bytes());
        self.bytes.extend_from_slice(&[LAST_BYTE; FOOTER_LEN]);
        self.last = start;
        start - self.start
    }
}
