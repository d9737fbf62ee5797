//! A compressed block, and the records in it.
//!
//! ```text
//! magic [u8; 4] | compressed length u32 | plain length u32 | crc u32 | zstd frame
//! ```

use std::io;
use std::ops::Range;

use bytes::Bytes;

use super::header::MAX_SEGMENT_BYTES;
use super::record::{u32_at, unshift_crc};
use crate::storage::position::Position;

pub(super) const BLOCK_HEADER_LEN: usize = 16;
/// The first byte of each magic occurs neither in UTF-8 nor at the start of a record.
pub(crate) const RECORDS_MAGIC: [u8; 4] = *b"\xF8REC";
pub(crate) const DIRECTORY_MAGIC: [u8; 4] = *b"\xF8DIR";
/// More than the largest batch, and than the directory of the largest segment.
const MAX_PLAIN_BYTES: usize = 288 << 20;
/// zstd needs 4 bytes or more for each 128 KiB.
const MAX_COMPRESSION_RATIO: usize = 32 << 10;
const COMPRESSION_LEVEL: i32 = 3;

fn compute_crc(header: &[u8], frame: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(crc32fast::hash(&header[..12]));
    hasher.update(frame);
    hasher.finalize()
}

pub(crate) struct BlockEncoder(zstd::bulk::Compressor<'static>);

impl BlockEncoder {
    pub(crate) fn new() -> io::Result<Self> {
        let mut compressor = zstd::bulk::Compressor::new(COMPRESSION_LEVEL)?;
        // A second checksum is what makes `correct_flipped_bit` safe.
        compressor.include_checksum(true).map(|()| BlockEncoder(compressor))
    }

    /// Appends a block that holds `plain` to `output`, and returns its checksum.
    pub(crate) fn encode(
        &mut self,
        magic: [u8; 4],
        plain: &[u8],
        output: &mut Vec<u8>,
    ) -> io::Result<u32> {
        if plain.len() > MAX_PLAIN_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let frame = self.0.compress(plain)?;
        let header =
            [magic, (frame.len() as u32).to_le_bytes(), (plain.len() as u32).to_le_bytes()];
        let crc = compute_crc(header.as_flattened(), &frame);
        output.extend([header.as_flattened(), &crc.to_le_bytes(), &frame].concat());
        Ok(crc)
    }
}

/// A block whose checksum is good.
pub(crate) struct Block<'a> {
    pub crc: u32,
    pub plain_len: usize,
    frame: &'a [u8],
}

impl<'a> Block<'a> {
    /// Returns the block at the start of `bytes`. It allocates nothing.
    pub(super) fn parse(magic: [u8; 4], bytes: &'a [u8]) -> Option<Self> {
        let (header, rest) = bytes.split_first_chunk::<BLOCK_HEADER_LEN>()?;
        let frame = rest.get(..u32_at(header, 4) as usize)?;
        let (plain_len, crc) = (u32_at(header, 8) as usize, u32_at(header, 12));
        let is_valid = header.starts_with(&magic)
            && plain_len <= MAX_PLAIN_BYTES.min(frame.len().saturating_mul(MAX_COMPRESSION_RATIO))
            && compute_crc(header, frame) == crc
            && zstd::zstd_safe::get_frame_content_size(frame).ok()? == Some(plain_len as u64);
        is_valid.then_some(Block { crc, plain_len, frame })
    }

    pub(super) fn get_stored_len(&self) -> usize {
        BLOCK_HEADER_LEN + self.frame.len()
    }

    /// Appends the block's contents to `output`.
    pub(crate) fn decompress(&self, output: &mut Vec<u8>) -> Option<()> {
        let start = output.len() as u64;
        output.reserve(self.plain_len);
        let mut end = io::Cursor::new(output);
        end.set_position(start);
        let len = zstd::zstd_safe::decompress(&mut end, self.frame).ok()?;
        (len == self.plain_len).then_some(())
    }
}

/// If `bytes` are one block with one flipped bit, which CRC-32 locates, flips it back. Worse damage
/// can look like that by chance, and then still fails to decompress.
pub(super) fn correct_flipped_bit(bytes: &mut [u8]) -> bool {
    let Some((header, frame)) = bytes.split_first_chunk_mut::<BLOCK_HEADER_LEN>() else {
        return false;
    };
    let crc = compute_crc(header, frame);
    let mut difference = crc ^ u32_at(header, 12);
    if difference.is_power_of_two() {
        header[12..].copy_from_slice(&crc.to_le_bytes());
        return true;
    }
    for byte in header[..12].iter_mut().chain(frame).rev() {
        difference = unshift_crc(difference);
        if let Ok(mask) = u8::try_from(difference)
            && mask.is_power_of_two()
        {
            *byte ^= mask;
            return true;
        }
    }
    false
}

/// Returns each good block in `bytes`, with its offset.
pub(crate) fn find_blocks(
    magic: [u8; 4],
    bytes: &[u8],
) -> impl Iterator<Item = (usize, Block<'_>)> {
    let offsets = memchr::memmem::find_iter(bytes, &magic).into_owned();
    offsets.filter_map(move |offset| Some((offset, Block::parse(magic, &bytes[offset..])?)))
}

/// Appends a record to the plain bytes of a block, in which `previous` is the last record's position.
pub(super) fn push_record(
    plain: &mut Vec<u8>,
    previous: &mut u64,
    position: Position,
    payload: &[u8],
) {
    let step = u64::from(position).wrapping_sub(std::mem::replace(previous, position.into()));
    postcard::to_extend(&(step as i64, payload.len() as u32), &mut *plain)
        .expect("a Vec takes any write");
    plain.extend_from_slice(payload);
}

/// The records of one or more blocks, in the order of the log.
#[derive(Default)]
pub(super) struct Records {
    pub bytes: Bytes,
    /// Each record's position, and the range of its payload in `bytes`.
    pub entries: Vec<(Position, Range<u32>)>,
}

impl Records {
    /// Returns the index of the first record at or after `position`, which is likely to be `hint`.
    #[inline]
    pub(super) fn seek(&self, position: Position, hint: usize) -> usize {
        let is_before = |index: usize| self.entries.get(index).is_some_and(|it| it.0 < position);
        if hint > 0 && is_before(hint - 1) && !is_before(hint) {
            return hint;
        }
        self.entries.partition_point(|entry| entry.0 < position)
    }
}

pub(super) struct RecordsBuilder {
    plain: Vec<u8>,
    entries: Vec<(Position, Range<u32>)>,
    /// A record anywhere else is damage.
    positions: Range<Position>,
}

impl RecordsBuilder {
    pub(super) fn new(positions: Range<Position>, capacity: usize) -> Self {
        RecordsBuilder { plain: Vec::with_capacity(capacity), entries: Vec::new(), positions }
    }

    /// Adds all of the block's records, or else none.
    pub(super) fn add_block(&mut self, block: &Block<'_>) -> Option<()> {
        let (plain_len, entry_count) = (self.plain.len(), self.entries.len());
        self.try_add_block(block).or_else(|| {
            self.plain.truncate(plain_len);
            self.entries.truncate(entry_count);
            None
        })
    }

    fn try_add_block(&mut self, block: &Block<'_>) -> Option<()> {
        let (mut offset, mut position) = (self.plain.len(), 0_u64);
        if offset + block.plain_len > MAX_SEGMENT_BYTES as usize {
            return None;
        }
        block.decompress(&mut self.plain)?;
        while offset < self.plain.len() {
            let ((step, len), rest): ((i64, u32), _) =
                postcard::take_from_bytes(&self.plain[offset..]).ok()?;
            position = position.wrapping_add_signed(step);
            if len as usize > rest.len() || !self.positions.contains(&position.into()) {
                return None;
            }
            let start = (self.plain.len() - rest.len()) as u32;
            self.entries.push((position.into(), start..start + len));
            offset = (start + len) as usize;
        }
        Some(())
    }

    pub(super) fn finish(mut self) -> Records {
        self.entries.sort_unstable_by_key(|entry| entry.0);
        Records { bytes: self.plain.into(), entries: self.entries }
    }
}
