//! Tells a reader when the records that it has indexed are no longer the log's.

use super::dir::SegmentFile;
use super::record::FOOTER_LEN;
use super::segment::Segments;
use crate::error::{AtPath, Damage, StorageError, StorageResult as Result};
use crate::storage::position::Position;

/// Identifies the records before one position.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Fingerprint {
    end: Position,
    salt: u64,
    /// The checksum of the record before `end`.
    footer: [u8; FOOTER_LEN],
}

impl Fingerprint {
    pub(crate) fn read(segment: &SegmentFile, end: Position) -> Result<Self> {
        let (mut footer, offset) = ([0; FOOTER_LEN], u64::from(end.offset()) - FOOTER_LEN as u64);
        segment.file.read_fully(offset, &mut footer).at("read", &segment.path)?;
        Ok(Fingerprint { end, salt: segment.header.salt, footer })
    }

    /// Fails unless the log still has those records, or a vacuum has rewritten them.
    pub(crate) fn check(&self, segments: &Segments) -> Result<()> {
        let (dir, number) = (&segments.dir, self.end.segment());
        let is_same = match dir.open_segment(number) {
            Err(StorageError::Damaged { damage: Damage::MissingSegment, .. }) => {
                dir.check_not_removed().map(|()| false)?
            }
            Err(error) => return Err(error),
            Ok(segment) if segment.header.compacted_in > 0 => {
                let sealed = segments.load_sealed(number)?;
                let identity = sealed.list_identities()?[(number - sealed.header.number) as usize];
                identity.salt == self.salt && identity.end >= self.end.offset()
            }
            Ok(segment) => Fingerprint::read(&segment, self.end)? == *self,
        };
        if is_same { Ok(()) } else { Err(StorageError::Replaced(dir.path.to_path_buf())) }
    }
}
