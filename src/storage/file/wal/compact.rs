//! Replaces sealed segments by one compressed file, without some of their records.
//!
//! The others keep their positions, so nothing else has to change in step with the file.

use std::borrow::Cow;
use std::sync::Arc;

use super::cursor::{Cursor, ScanItem};
use super::dir::TEMPORARY;
use super::grouping::FileBuilder;
use super::header::{Contents, Header, PreviousTailStatus};
use super::range::SegmentRange;
use super::reserve::Reserve;
use super::segment::Segments;
use crate::error::{AtPath, StorageResult as Result};
use crate::storage::position::{FIRST_OFFSET, Position};

/// Fewer zeros than this after a segment's records are not worth a rewrite.
const MIN_RECLAIMED_ZERO_BYTES: u64 = 16 << 10;

/// Decides which records a rewrite keeps.
pub(crate) trait RecordFilter {
    /// Returns `None` to drop the record, or else its session, which is empty if it has none.
    fn classify<'a>(&self, position: Position, payload: &'a [u8]) -> Result<Option<Cow<'a, str>>>;
    /// Lists the only sessions of which a record may be dropped.
    fn list_sessions(&self) -> impl Iterator<Item = &str>;
}

/// What a vacuum has to know of a sealed file.
pub(crate) struct FileSummary {
    pub range: SegmentRange,
    pub plain_bytes: u64,
    pub stored_bytes: u64,
    pub is_compressed: bool,
    /// It has a bad tail, or many zeros that were written ahead.
    pub has_unused_bytes: bool,
}

impl FileSummary {
    pub(crate) fn read(segments: &Segments, number: u32) -> Result<Self> {
        let sealed = segments.load_sealed(number)?;
        let range = sealed.header.get_range();
        let stored_bytes = sealed.mapping.bytes.len() as u64;
        let plain_bytes = match &sealed.compressed {
            Some(file) => file.get_directory()?.get_plain_bytes(),
            None => stored_bytes,
        };
        let has_unused_bytes = sealed.header.contents == Contents::Appended && {
            let segment = segments.dir.open_segment(range.first)?;
            let data_end = segment.file.data_end().at("examine", &segment.path)?;
            let zero_bytes = data_end.saturating_sub(sealed.next.previous_end.into());
            sealed.next.previous_tail != PreviousTailStatus::Clean
                || zero_bytes > MIN_RECLAIMED_ZERO_BYTES.max(data_end / 8)
        };
        let is_compressed = sealed.compressed.is_some();
        Ok(FileSummary { range, plain_bytes, stored_bytes, is_compressed, has_unused_bytes })
    }
}

/// Whether `filter` drops a record of the file `range`, before the position `end`. Of a compressed
/// file it reads only the blocks of the filter's sessions.
pub(crate) fn has_garbage(
    segments: &Arc<Segments>,
    range: SegmentRange,
    end: Position,
    filter: &impl RecordFilter,
) -> Result<bool> {
    if filter.list_sessions().next().is_none() {
        return Ok(false);
    }
    if range.last < end.segment()
        && let Some(file) = &segments.load_sealed(range.first)?.compressed
    {
        let directory = file.get_directory()?;
        let indexes = filter.list_sessions().flat_map(|session| directory.list_blocks(session));
        for index in std::collections::BTreeSet::from_iter(indexes) {
            let records = file.read_blocks([index].into_iter())?;
            for (position, payload) in &records.entries {
                let payload = &records.bytes[payload.start as usize..payload.end as usize];
                if filter.classify(*position, payload)?.is_none() {
                    return Ok(true);
                }
            }
        }
        return Ok(false);
    }
    let end = end.min(Position::start_of(range.last + 1));
    let mut cursor = Cursor::new(segments, Position::start_of(range.first), end);
    while let Some(ScanItem::Record(position, kind)) = cursor.next()? {
        if kind.is_data() && filter.classify(position, cursor.get_payload())?.is_none() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Writes the compressed file `range` from the files that hold its segments now, and returns the
/// bytes of the records that `filter` dropped. A failure leaves the log as it was. The caller syncs
/// the directory, and then removes the files that a merged one covers.
pub(crate) fn compress(
    segments: &Arc<Segments>,
    reserve: &Reserve,
    range: SegmentRange,
    epoch: u32,
    filter: &impl RecordFilter,
) -> Result<u64> {
    segments.clear_cache();
    let (mut builder, mut dropped_bytes) = (FileBuilder::default(), 0);
    let mut cursor =
        Cursor::new(segments, Position::start_of(range.first), Position::start_of(range.last + 1));
    while let Some(item) = cursor.next()? {
        // No index of the new epoch refers to an older mark, and each gap has been accepted.
        let ScanItem::Record(position, kind) = item else { continue };
        if kind.is_data() {
            match filter.classify(position, cursor.get_payload())? {
                Some(session) => builder.add_record(&session, position, cursor.get_payload()),
                None => {
                    dropped_bytes += u64::from(cursor.get_position().offset() - position.offset())
                }
            }
        }
    }
    drop(cursor);

    let (first, mut identities) = (segments.load_sealed(range.first)?.header, Vec::new());
    while let number = range.first + identities.len() as u32
        && number <= range.last
    {
        identities.extend(segments.load_sealed(number)?.list_identities()?);
    }
    let (dir, name) = (&segments.dir, range.format_name());
    let salt = identities.last().map_or(first.salt, |last| last.salt);
    let (blocks, directory_offset) =
        builder.finish(identities).map_err(dir.wrap_error("compress", &name))?;
    let header = Header {
        version: 2,
        salt,
        size: FIRST_OFFSET + blocks.len() as u32,
        compacted_in: epoch,
        contents: Contents::Blocks { last_number: range.last, directory_offset },
        ..first
    };
    let _claim = reserve.claim(header.size.into())?;
    let replaced = dir.replace(&name, |file| {
        file.write_all(0, &header.encode_sealed_block())?;
        file.write_all(FIRST_OFFSET.into(), &blocks)
    });
    // If the removal fails too, the next writer removes the file.
    replaced.inspect_err(|_| _ = dir.remove(&(name + TEMPORARY)))?;
    segments.clear_cache();
    Ok(dropped_bytes)
}
