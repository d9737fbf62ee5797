//! The scan of the newest segment: where the good records end, and what lies after them.

use std::ops::Range;

use super::dir::{LogDir, SegmentFile};
use super::header::Header;
use super::record::{FOOTER_LEN, Frame, HEADER_LEN, Kind};
use crate::error::{AtPath, Damage, StorageResult as Result};
use crate::fs::{File, SECTOR};
use crate::storage::position::{FIRST_OFFSET, Position};
use crate::storage::reports::Tail;

const READ_BUFFER_BYTES: u32 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TailScan {
    pub header: Header,
    pub verdict: Tail,
    /// The end of the last good batch.
    pub end: Position,
    /// The good bytes from this offset on are not proven durable.
    pub proven_durable: u32,
    /// The last good record is the mark of a clean close.
    pub is_closed: bool,
    /// The file has no blocks past this offset.
    pub data_end: u32,
}

impl TailScan {
    /// Whether nothing has been appended to `segment`, or after it, since this scan.
    pub(crate) fn is_end_of(&self, segment: &SegmentFile) -> bool {
        let mut next_byte = [0];
        segment.header.number == self.header.number
            && segment.file.read_fully(self.end.offset().into(), &mut next_byte).is_ok()
            && next_byte == [0]
    }

    /// Scans from `from`, which must be the end of a batch, or else from the segment's start.
    pub(crate) fn of(dir: &LogDir, segment: &SegmentFile, from: Position) -> Result<TailScan> {
        let SegmentFile { file, path, header, .. } = segment;
        let base = if from.segment() == header.number { from.offset() } else { FIRST_OFFSET };
        let size = file.size().at("examine", path)?;
        let data_end =
            find_data_end(&**file, base).at("read", path)?.min(header.size.into()) as u32;
        let used_end = find_nonzero_end(&**file, base..data_end).at("read", path)?;
        let mut bytes = vec![0; used_end.saturating_sub(base) as usize];
        file.read_fully(base.into(), &mut bytes).at("read", path)?;
        let region = Region { bytes: &bytes, base: base as usize, salt: header.salt };

        let (mut bad, mut end, mut proven_durable, mut is_closed) =
            (region.base, region.base, base, false);
        while let Some(frame) = Frame::parse(region.from(bad), header.salt, bad as u32) {
            bad += frame.len;
            if frame.kind.ends_batch() {
                proven_durable = frame.durable.clamp(proven_durable, bad as u32);
                (end, is_closed) = (bad, frame.kind == Kind::Close);
            }
        }

        let is_rest_unwritten = region.is_zero(bad..usize::MAX);
        if !is_rest_unwritten && region.is_proven_durable(bad) {
            return Err(
                dir.build_damage_error(Position::new(header.number, bad as u32), Damage::BadRecord)
            );
        }
        let verdict = match () {
            () if size != u64::from(header.size) => Tail::DamagedTail,
            () if is_rest_unwritten && bad == end => Tail::Clean,
            () if is_rest_unwritten || region.is_torn(bad) => Tail::Torn,
            () => Tail::DamagedTail,
        };
        let end = Position::new(header.number, end as u32);
        Ok(TailScan { header: *header, verdict, end, proven_durable, is_closed, data_end })
    }
}

/// Returns an offset, at least `from`, past which `file` holds only zeros.
///
/// A file system may report a hole where there is data. No record holds a sector of zeros, so
/// reading the start of the hole shows whether it cuts records off.
pub(super) fn find_data_end(file: &dyn File, from: u32) -> std::io::Result<u64> {
    let mut buffer = vec![0; READ_BUFFER_BYTES as usize];
    let mut end = file.data_end()?.max(from.into());
    loop {
        let len = file.read_fully(end, &mut buffer)?;
        if is_zero(&buffer[..len]) {
            return Ok(end);
        }
        match file.data_end()? {
            // A writer has appended meanwhile.
            later_end if later_end > end => end = later_end,
            _ => return file.size(),
        }
    }
}

/// A little past the last byte in `range` that is not zero, so that the zeros written ahead of the
/// records need not be held in memory.
fn find_nonzero_end(file: &dyn File, range: Range<u32>) -> std::io::Result<u32> {
    let (mut end, mut buffer) = (range.end, Vec::new());
    while end.saturating_sub(range.start) > READ_BUFFER_BYTES {
        buffer.resize(READ_BUFFER_BYTES as usize, 0);
        file.read_fully((end - READ_BUFFER_BYTES).into(), &mut buffer)?;
        if !is_zero(&buffer) {
            break;
        }
        end -= READ_BUFFER_BYTES;
    }
    // A valid header may end in zeros.
    Ok((end + HEADER_LEN as u32).min(range.end))
}

pub(super) fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(SECTOR).all(|sector| sector == &[0; SECTOR][..sector.len()])
}

/// A segment's bytes from offset `base` on. Whatever lies past them is zero.
struct Region<'a> {
    bytes: &'a [u8],
    base: usize,
    salt: u64,
}

impl Region<'_> {
    fn from(&self, offset: usize) -> &[u8] {
        self.bytes.get(offset - self.base..).unwrap_or_default()
    }

    fn is_zero(&self, range: Range<usize>) -> bool {
        let bytes = self.from(range.start);
        is_zero(&bytes[..bytes.len().min(range.len())])
    }

    /// Whether a later record was written when `bad` was already durable.
    fn is_proven_durable(&self, bad: usize) -> bool {
        (bad + 1..self.base + self.bytes.len()).any(|at| {
            Frame::parse_header(self.from(at), self.salt, at as u32)
                .is_some_and(|it| it.durable as usize > bad)
        })
    }

    /// Whether the bad record at `at` has zeros where only a torn write leaves them: from a byte
    /// that is never zero to the end of its sector, or in a whole sector.
    fn is_torn(&self, at: usize) -> bool {
        let sector_end = |offset: usize| (offset + 1).next_multiple_of(SECTOR);
        let Some(frame) = Frame::parse_header(self.from(at), self.salt, at as u32) else {
            let begins_well = self.from(at).first().copied().and_then(Kind::from_byte).is_some();
            // The header's last byte may be zero by chance, but not all up to the shortest footer.
            return self.is_zero(at..sector_end(at))
                || begins_well
                    && self.is_zero(
                        at + HEADER_LEN - 1..sector_end(at + HEADER_LEN + FOOTER_LEN - 1),
                    );
        };
        let last = at + frame.len - 1;
        self.is_zero(last..sector_end(last))
            || (sector_end(at)..last)
                .step_by(SECTOR)
                .any(|start| self.is_zero(start..start + SECTOR))
    }
}
