//! Finds every intact block of a damaged compressed file. It needs neither header nor directory.

use super::block::{
    Block, DIRECTORY_MAGIC, RECORDS_MAGIC, Records, RecordsBuilder, correct_flipped_bit,
    find_blocks,
};
use super::directory::Directory;
use super::header::{Contents, Header};
use super::range::SegmentRange;
use crate::storage::metadata::SessionName;
use crate::storage::position::{FIRST_OFFSET, Position};

pub(super) struct SalvagedBlocks {
    pub records: Records,
    /// The offset of each range of bytes that held records, or may have.
    pub bad_offsets: Vec<u32>,
    /// The offsets of damage that lost no record: a bad directory, and blocks that were corrected.
    pub harmless_offsets: Vec<u32>,
    /// Where the lost records of each session begin, if the directory tells.
    pub lost_runs: Option<Vec<(SessionName, Position)>>,
}

/// Whether the file `bytes`, whose header is bad, is a compressed one.
pub(super) fn has_blocks(bytes: &[u8]) -> bool {
    [RECORDS_MAGIC, DIRECTORY_MAGIC]
        .into_iter()
        .any(|magic| find_blocks(magic, bytes).next().is_some())
}

/// Corrects each block that is alone between good ones and has one flipped bit. Returns their offsets.
fn correct_blocks(bytes: &mut [u8]) -> Vec<u32> {
    let good = find_blocks(RECORDS_MAGIC, bytes)
        .map(|(offset, it)| (offset, offset + it.get_stored_len()));
    let (mut good_end, mut offsets) = (FIRST_OFFSET as usize, Vec::new());
    for (start, end) in Vec::from_iter(good.chain([(bytes.len(), bytes.len())])) {
        if good_end < start && correct_flipped_bit(&mut bytes[good_end..start]) {
            offsets.push(good_end as u32);
        }
        good_end = good_end.max(end);
    }
    offsets
}

pub(super) fn salvage_blocks(
    bytes: &mut [u8],
    range: SegmentRange,
    header: Option<Header>,
) -> SalvagedBlocks {
    let (end, directory) = match header {
        Some(header @ Header { contents: Contents::Blocks { directory_offset, .. }, .. }) => {
            let directory = bytes.get(directory_offset as usize..header.size as usize);
            (directory_offset as usize, directory.and_then(|it| Directory::parse(it, &header)))
        }
        _ => (find_blocks(DIRECTORY_MAGIC, bytes).last().map_or(bytes.len(), |it| it.0), None),
    };
    let records_len = end.min(bytes.len());
    let mut harmless_offsets = correct_blocks(&mut bytes[..records_len]);
    // The directory also tells a block of this file from one that has strayed into it.
    let find_index = |offset: usize, block: &Block<'_>| {
        let blocks = &directory.as_ref()?.blocks;
        let index = blocks.binary_search_by_key(&offset, |it| it.offset as usize).ok()?;
        (blocks[index].crc == block.crc).then_some(index)
    };
    let positions = Position::start_of(range.first)..Position::new(range.last + 1, 0);
    let (mut builder, mut good_end) = (RecordsBuilder::new(positions, 0), FIRST_OFFSET as usize);
    let mut bad_offsets = Vec::new();
    let mut are_salvaged = vec![false; directory.as_ref().map_or(0, |it| it.blocks.len())];
    for (offset, block) in find_blocks(RECORDS_MAGIC, &bytes[..records_len]) {
        let index = find_index(offset, &block);
        if offset >= good_end
            && index.is_some() == directory.is_some()
            && builder.add_block(&block).is_some()
        {
            bad_offsets.extend((good_end < offset).then_some(good_end as u32));
            good_end = offset + block.get_stored_len();
            index.into_iter().for_each(|index| are_salvaged[index] = true);
        }
    }
    bad_offsets.extend((good_end < end).then_some(good_end as u32));
    harmless_offsets.extend((header.is_some() && directory.is_none()).then_some(end as u32));
    let lost_runs = directory.map(|directory| {
        let runs = directory.runs.into_iter();
        let lost =
            runs.filter(|run| !are_salvaged[run.block_index as usize] && !run.session.is_empty());
        lost.map(|run| (run.session, run.start)).collect()
    });
    SalvagedBlocks { records: builder.finish(), bad_offsets, harmless_offsets, lost_runs }
}
