//! The storage under redb, which returns only bytes that redb wrote.
//!
//! redb trusts its file, and may panic or return wrong data on one that is damaged, copied while in
//! use, or changed by another process. So its writes stay in memory until a checkpoint publishes
//! them: the pages go to `index.redb`, and then one rename installs `index.sums`, which holds
//! redb's header and a checksum of every other page. A page that differs fails the read. Readers
//! never publish, so they need neither locks nor write access.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

use crate::error::{AtPath, StorageError};
use crate::fs::{Access, File, if_found};
use crate::storage::file::wal::{INDEX, INDEX_SUMS, LogDir, Reserve};

const PAGE: usize = 4096;
/// Changes whenever the tables do: an index is never migrated, only rebuilt.
const MAGIC: &[u8; 8] = b"KEELIDX3";
/// The sum of a page that is all zeros, and is not in the file. Other sums are odd.
const UNWRITTEN: u32 = 0;
const MAX_SUMS_FILE_BYTES: u64 = 64 << 20;
const WRITE_BUFFER_BYTES: usize = 1 << 20;

type Page = Arc<[u8; PAGE]>;

#[derive(Clone, Debug, Default)]
pub(super) struct Pages(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    file: Option<Arc<dyn File>>,
    sums: Vec<u32>,
    /// Pages that are not published. The first, redb's header, always stays here.
    dirty_pages: BTreeMap<usize, Page>,
}

fn compute_checksum(page: &[u8]) -> u32 {
    crc32fast::hash(page) | 1
}

impl State {
    fn read(&self, number: usize, out: &mut [u8; PAGE]) -> io::Result<()> {
        match (self.dirty_pages.get(&number), self.sums.get(number), &self.file) {
            (Some(page), _, _) => *out = **page,
            (None, Some(&UNWRITTEN), _) => out.fill(0),
            (None, Some(&expected), Some(file))
                if file.read_fully((number * PAGE) as u64, out)? == PAGE
                    && compute_checksum(out) == expected => {}
            _ => return Err(ErrorKind::InvalidData.into()),
        }
        Ok(())
    }
}

/// Splits `len` bytes at `offset` by page: its number, the part of it, and the part of the bytes.
fn split_by_page(
    offset: u64,
    len: usize,
) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
    let (start, end) = (offset as usize, offset as usize + len);
    (start / PAGE..end.div_ceil(PAGE)).map(move |number| {
        let base = number * PAGE;
        let (from, to) = (start.max(base), end.min(base + PAGE));
        (number, from - base..to - base, from - start..to - start)
    })
}

impl StorageBackend for Pages {
    fn len(&self) -> Result<u64, BackendError> {
        Ok((self.0.lock().sums.len() * PAGE) as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let (state, mut page) = (self.0.lock(), [0; PAGE]);
        for (number, in_page, in_out) in split_by_page(offset, out.len()) {
            state.read(number, &mut page)?;
            out[in_out].copy_from_slice(&page[in_page]);
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let (mut state, count) = (self.0.lock(), (len as usize).div_ceil(PAGE));
        state.sums.resize(count, UNWRITTEN);
        state.dirty_pages.split_off(&count);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let mut state = self.0.lock();
        for (number, in_page, in_data) in split_by_page(offset, data.len()) {
            let mut page = [0; PAGE];
            if in_page.len() < PAGE {
                state.read(number, &mut page)?;
            }
            page[in_page].copy_from_slice(&data[in_data]);
            state.dirty_pages.insert(number, Arc::new(page));
        }
        Ok(())
    }
}

impl Pages {
    /// The published pages, and the metadata that was published with them.
    pub(super) fn open(dir: &LogDir) -> Option<(Pages, Vec<u8>)> {
        let sums_file = dir.open_file(INDEX_SUMS, Access::Read).ok()?;
        let mut bytes =
            vec![0; sums_file.size().ok().filter(|it| *it <= MAX_SUMS_FILE_BYTES)? as usize];
        sums_file.read_fully(0, &mut bytes).ok()?;
        let (covered, crc) = bytes.split_last_chunk()?;
        let rest = covered
            .strip_prefix(MAGIC)
            .filter(|_| crc32fast::hash(covered).to_le_bytes() == *crc)?;
        let (header, rest) = rest.split_first_chunk::<PAGE>()?;
        let (metadata_len, rest) = rest.split_first()?;
        let (metadata, sums) = rest.split_at_checked(usize::from(*metadata_len))?;
        let state = State {
            file: Some(dir.open_file(INDEX, Access::Read).ok()?.into()),
            sums: sums.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect(),
            dirty_pages: [(0, Arc::new(*header))].into(),
        };
        Some((Pages(Arc::new(Mutex::new(state))), metadata.into()))
    }

    /// No write may run beside this; reads may. On a full disk the pages stay in memory.
    pub(super) fn publish(
        &self,
        dir: &LogDir,
        reserve: &Reserve,
        metadata: &[u8],
    ) -> Result<(), StorageError> {
        let path = dir.path.join(INDEX);
        let (is_new, dirty_pages, mut sums) = {
            let state = self.0.lock();
            (state.file.is_none(), state.dirty_pages.clone(), state.sums.clone())
        };
        if is_new {
            // A new file, not an emptied one: readers keep the old, and its bytes are freed when they close it.
            dir.remove(INDEX)?;
        }
        let bytes = (dirty_pages.len() + 2) * PAGE + size_of_val(&sums[..]);
        let Some(_claim) = reserve.claim_if_free(bytes as u64)? else { return Ok(()) };
        let file = match if_found(dir.handle.open(INDEX, Access::Write)).at("open", &path)? {
            Some(file) => file,
            None => dir.open_file(INDEX, Access::Create)?,
        };
        write_pages(&*file, &dirty_pages).at("write", &path)?;
        file.sync().at("sync", &path)?;

        dirty_pages.iter().for_each(|(number, page)| sums[*number] = compute_checksum(&**page));
        let mut bytes = [&MAGIC[..], &*dirty_pages[&0], &[metadata.len() as u8], metadata].concat();
        bytes.extend(sums.iter().flat_map(|sum| sum.to_le_bytes()));
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        dir.install(INDEX_SUMS, |file| file.write_all(0, &bytes))?;

        let mut state = self.0.lock();
        state.dirty_pages.split_off(&1);
        (state.file, state.sums) = (Some(file.into()), sums);
        Ok(())
    }
}

fn write_pages(file: &dyn File, pages: &BTreeMap<usize, Page>) -> io::Result<()> {
    let (mut start, mut run) = (0, Vec::new());
    for (number, page) in pages {
        if number * PAGE != start + run.len() || run.len() >= WRITE_BUFFER_BYTES {
            file.write_all(start as u64, &run)?;
            run.clear();
            start = number * PAGE;
        }
        run.extend_from_slice(&**page);
    }
    file.write_all(start as u64, &run)
}
