//! Copies a log's segments as of one position, beside its writer and a vacuum.

use std::sync::Arc;

use super::cursor::Cursor;
use super::dir::LogDir;
use super::header::{Header, PreviousTailStatus, SEAL_LEN, SEAL_OFFSET};
use super::segment::{Sealed, Segments};
use crate::error::{AtPath, StorageResult as Result};
use crate::storage::position::{FIRST_OFFSET, Position};

/// Copies the records before `end` into `to`, and returns their bytes. With `has_gap`, the copy
/// says that it cannot know what came next. `None` if a vacuum has begun since `end`.
pub(crate) fn copy(
    from: &Arc<Segments>,
    end: Position,
    has_gap: bool,
    to: &LogDir,
    mut progress: impl FnMut(u64, u64),
) -> Result<Option<u64>> {
    let last = from.dir.open_segment(end.segment())?;
    // Newest first, for the reason that `Cursor::pin` gives.
    let (mut sealed, mut number) = (Vec::<Arc<Sealed>>::new(), end.segment() - 1);
    while number > 0 {
        let file = from.load_sealed(number)?;
        // A merged file replaces what is left of those that it was made from.
        while sealed.pop_if(|later| file.header.get_range().contains(later.header.number)).is_some()
        {
        }
        number = file.header.number - 1;
        sealed.push(file);
    }
    if last.header.compacted_in > 0
        || sealed.iter().any(|it| it.header.compacted_in > last.header.epoch)
    {
        return Ok(None);
    }
    let mut newest = vec![0; (end.offset() - FIRST_OFFSET) as usize];
    last.file.read_fully(FIRST_OFFSET.into(), &mut newest).at("read", &last.path)?;

    let mut bytes = 0;
    let segments = sealed
        .iter()
        .rev()
        .map(|it| (it.header, &it.mapping.bytes[..]))
        .chain([(last.header, &newest[..])]);
    for (header, records) in segments {
        let mut block = header.encode_sealed_block();
        if header.number == end.segment() {
            block[SEAL_OFFSET..][..SEAL_LEN].fill(0);
        }
        to.install(&header.get_range().format_name(), |file| {
            file.set_size(header.size.into())?;
            file.write_all(0, &block)?;
            // Only the kernel reads the mapping, so a bad page is an error and not a signal.
            file.write_all(FIRST_OFFSET.into(), records)
        })?;
        bytes += records.len() as u64;
        progress(header.get_range().last.into(), end.segment().into());
    }
    if has_gap {
        to.install_segment(&last.header.build_successor(
            to,
            end.offset(),
            PreviousTailStatus::Copied,
        )?)?;
    }
    verify_copy(to, &last.header, end).map(|()| Some(bytes))
}

/// Verifies every record of the copy.
fn verify_copy(copy: &LogDir, last: &Header, end: Position) -> Result<()> {
    let mut cursor = Cursor::new(&Segments::new(copy.clone(), last.log_id), Position::START, end);
    while cursor.next()?.is_some() {}
    Ok(())
}
