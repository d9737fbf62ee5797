//! Finds every intact record of a damaged log, also past the damage.

use super::dir::{LogDir, SegmentFile};
use super::header::{Contents, Header, MAX_SEGMENT_BYTES, SEAL_LEN, SEAL_OFFSET};
use super::range::SegmentRange;
use super::record::Frame;
use super::salvage_blocks::{SalvagedBlocks, has_blocks, salvage_blocks};
use super::segment::{EXTENT_LEN, Extent, parse_extents};
use super::survey::{Candidate, Survey};
use super::tail::{TailScan, is_zero};
use crate::error::{AtPath, StorageError, StorageResult as Result};
use crate::fs::Access;
use crate::storage::metadata::SessionName;
use crate::storage::position::{FIRST_OFFSET, Position};
use crate::storage::reports::Tail;

pub(crate) enum Salvaged<'a> {
    /// A segment begins: its number, of how many.
    Segment(u32, u32),
    Data(Position, &'a [u8]),
    /// The file with this name does not hold those segments.
    ForeignFile(SegmentRange),
    /// The log had already recorded a gap here.
    Gap,
    /// Bad bytes, with how many data records they held if their headers are intact.
    Lost {
        at: Position,
        records: Option<u64>,
    },
    /// The bad blocks just reported held these sessions' records, from these positions on.
    LostRuns(Vec<(SessionName, Position)>),
    /// The bad blocks just reported held unknown records, from anywhere before this position.
    LostBefore(Position),
}

/// Skips torn tails and old bad tails, which the log had already left out.
pub(crate) fn salvage<E: From<StorageError>>(
    dir: &LogDir,
    mut visit: impl FnMut(Salvaged<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let Survey { segments, foreign_files } = Survey::of(dir)?;
    let Some(last) = segments.values().last().map(|it| it.get_range().last) else {
        let why = "it has no segments to salvage";
        return Err(StorageError::NotALog { path: dir.path.to_path_buf(), why }.into());
    };
    foreign_files.into_iter().try_for_each(|file| visit(Salvaged::ForeignFile(file)))?;
    let missing = |number| Salvaged::Lost { at: Position::new(number, 0), records: None };

    let mut expected = 1;
    for (&number, &candidate) in &segments {
        visit(Salvaged::Segment(number, last))?;
        if expected < number {
            visit(missing(expected))?;
        }
        expected = candidate.get_range().last + 1;
        if candidate.file != candidate.get_range() {
            visit(Salvaged::ForeignFile(candidate.file))?;
        }
        if candidate.header.is_some_and(|header| header.previous_tail.is_gap()) {
            visit(Salvaged::Gap)?;
        }
        let next = segments.get(&expected).and_then(|next| next.header);
        if salvage_segment(dir, number, candidate, next, &mut visit)? && expected > last {
            visit(missing(last + 1))?;
        }
    }
    Ok(())
}

/// Returns whether the segment is sealed.
fn salvage_segment<E: From<StorageError>>(
    dir: &LogDir,
    number: u32,
    candidate: Candidate,
    next: Option<Header>,
    visit: &mut impl FnMut(Salvaged<'_>) -> Result<(), E>,
) -> Result<bool, E> {
    let (name, header) = (candidate.file.format_name(), candidate.header);
    let (path, open) = (dir.path.join(&name), || dir.open_file(&name, Access::Read));
    let file = open()?;
    let len =
        file.size().at("examine", &path)?.clamp(FIRST_OFFSET.into(), MAX_SEGMENT_BYTES.into());
    let mut bytes = vec![0; len as usize];
    file.read_fully(0, &mut bytes).at("read", &path)?;
    let lost = |offset: usize, records| Salvaged::Lost {
        at: Position::new(number, offset as u32),
        records,
    };

    let is_sealed = bytes[SEAL_OFFSET..][..SEAL_LEN] != [0; SEAL_LEN];
    let scan = |header| {
        let segment = SegmentFile { file: open()?, path: path.clone(), header, is_sealed };
        TailScan::of(dir, &segment, Position::START)
    };
    let is_linked =
        header.zip(next).is_some_and(|(header, next)| next.previous_salt == header.salt);
    if !is_linked && (header.is_none() || next.is_some()) {
        visit(lost(0, None))?;
    }
    if header
        .map_or_else(|| has_blocks(&bytes), |it| matches!(it.contents, Contents::Blocks { .. }))
    {
        let range = candidate.get_range();
        return visit_blocks(salvage_blocks(&mut bytes, range, header), range, visit)
            .map(|()| true);
    }
    // Where the good records should end, if anything intact says so.
    let end = match (header, next) {
        (Some(Header { size, contents: Contents::Extents { count, .. }, .. }), _) => {
            Some((size as usize).saturating_sub(count as usize * EXTENT_LEN))
        }
        (Some(_), Some(next)) if is_linked => Some(next.previous_end as usize),
        (Some(header), None) => match scan(header) {
            Ok(TailScan { verdict: Tail::Clean | Tail::Torn, end, .. }) => {
                Some(end.offset() as usize)
            }
            Ok(_) | Err(StorageError::Damaged { .. }) => None,
            Err(other) => return Err(other.into()),
        },
        _ => None,
    };
    let salt =
        header.map(|it| it.salt).or(next.map(|it| it.previous_salt)).or_else(|| guess_salt(&bytes));
    let Some(salt) = salt else { return Ok(is_sealed) };
    let extents = header.zip(end).and_then(|(header, end)| {
        let Contents::Extents { crc, .. } = header.contents else { return None };
        let table = bytes.get(end..header.size as usize)?;
        parse_extents(table, end.checked_sub(FIRST_OFFSET as usize)?, crc, MAX_SEGMENT_BYTES)
    });
    bytes.truncate(end.unwrap_or(usize::MAX));
    let may_have_moved = header.is_none_or(|header| header.compacted_in > 0);

    let (mut at, mut good_end, mut least_offset) =
        (FIRST_OFFSET as usize, FIRST_OFFSET as usize, 0);
    while at < bytes.len() {
        let offset = match &extents {
            Some(extents) => find_original_offset(extents, at as u32),
            // A last resort: a damaged header gives a wrong offset, with which both checksums pass.
            None if may_have_moved => Frame::recover_header_seed(&bytes[at..])
                .map_or(0, |seed| seed ^ (salt >> 32) as u32),
            None => at as u32,
        };
        let is_plausible = (least_offset.max(at as u32)..MAX_SEGMENT_BYTES).contains(&offset);
        let head = Frame::parse_header(&bytes[at..], salt, offset).filter(|_| is_plausible);
        let Some(frame) = head.and_then(|_| Frame::parse(&bytes[at..], salt, offset)) else {
            at += 1;
            continue;
        };
        if good_end < at {
            visit(lost(good_end, count_data(&bytes[good_end..at], salt, good_end)))?;
        }
        if frame.kind.is_data() {
            visit(Salvaged::Data(
                Position::new(number, offset),
                &bytes[at..][frame.get_payload_range()],
            ))?;
        }
        at += frame.len;
        (good_end, least_offset) = (at, offset + frame.len as u32);
    }
    match end {
        Some(end) if good_end >= end => {}
        Some(end) if end == bytes.len() => {
            visit(lost(good_end, count_data(&bytes[good_end..], salt, good_end)))?
        }
        None if next.is_some_and(|next| next.previous_end == least_offset) => {}
        None if header
            .is_some_and(|it| file.size().is_ok_and(|size| size == u64::from(it.size)))
            && is_zero(&bytes[good_end..]) => {}
        _ => visit(lost(good_end, None))?,
    }
    Ok(is_sealed)
}

/// Reports the losses first, since any of the records may come after one of them.
fn visit_blocks<E>(
    SalvagedBlocks { records, bad_offsets, harmless_offsets, lost_runs }: SalvagedBlocks,
    range: SegmentRange,
    visit: &mut impl FnMut(Salvaged<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let lost = |offset, records| Salvaged::Lost { at: Position::new(range.first, offset), records };
    harmless_offsets.iter().try_for_each(|offset| visit(lost(*offset, Some(0))))?;
    bad_offsets.iter().try_for_each(|offset| visit(lost(*offset, None)))?;
    if !bad_offsets.is_empty() {
        let end = Position::new(range.last + 1, 0);
        visit(lost_runs.map_or(Salvaged::LostBefore(end), Salvaged::LostRuns))?;
    }
    records.entries.iter().try_for_each(|(position, payload)| {
        visit(Salvaged::Data(
            *position,
            &records.bytes[payload.start as usize..payload.end as usize],
        ))
    })
}

/// Returns the offset at which the byte at `file_offset` of a compacted segment was first written.
fn find_original_offset(extents: &[Extent], file_offset: u32) -> u32 {
    let stored_at = file_offset - FIRST_OFFSET;
    let extent = extents.get(extents.partition_point(|it| it.stored_at + it.len <= stored_at));
    extent.map_or(0, |it| it.offset + (stored_at - it.stored_at))
}

/// How many data records these bad bytes held, if valid headers account for all of them.
fn count_data(mut bytes: &[u8], salt: u64, mut offset: usize) -> Option<u64> {
    let mut count = 0;
    while !bytes.is_empty() {
        let frame = Frame::parse_header(bytes, salt, offset as u32)?;
        (bytes, offset) = (bytes.get(frame.len..)?, offset + frame.len);
        count += u64::from(frame.kind.is_data());
    }
    Some(count)
}

/// With the header gone, derives the salt from the records. A damaged one gives a salt too, but
/// none that anything else confirms.
fn guess_salt(bytes: &[u8]) -> Option<u64> {
    const MAX_GUESSES: usize = 64;
    let guess = |at: u32| {
        let (head, whole) = Frame::recover_seeds(&bytes[at as usize..])?;
        Some(u64::from(head ^ at) << 32 | u64::from(whole ^ at))
    };
    let guesses = (FIRST_OFFSET..bytes.len() as u32).filter_map(guess).take(MAX_GUESSES);
    let guesses: Vec<u64> = guesses.collect();
    // A record that a vacuum has moved gives both halves wrong by the same bits.
    let fold = |salt: u64| (salt >> 32) as u32 ^ salt as u32;
    let mut claimed = Header::read_unverified_salts(bytes).into_iter();
    let is_repeated = |guess: &u64| guesses.iter().filter(|other| *other == guess).count() > 1;
    claimed
        .find(|salt| guesses.iter().any(|guess| fold(*guess) == fold(*salt)))
        .or(guesses.iter().copied().find(is_repeated))
        .or(guesses.first().copied())
}
