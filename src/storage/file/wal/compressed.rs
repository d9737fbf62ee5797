//! Reads a file that a vacuum has compressed.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::block::{Block, RECORDS_MAGIC, Records, RecordsBuilder};
use super::directory::Directory;
use super::header::{Header, MAX_SEGMENT_BYTES};
use super::mapping::Mapping;
use crate::error::{AtPath, Damage, StorageError, StorageResult as Result};
use crate::fs;
use crate::storage::position::{FIRST_OFFSET, Position};

/// Enough for a reader that goes from session to session, or back and forth to large records.
const MAX_CACHED_BYTES: usize = 4 << 20;
const MAX_CACHED_BLOCKS: usize = 64;

pub(super) struct CompressedFile {
    pub header: Header,
    path: PathBuf,
    directory_offset: u32,
    /// From its first block on.
    mapping: Arc<Mapping>,
    directory: OnceLock<Directory>,
}

impl CompressedFile {
    pub(super) fn new(
        header: Header,
        path: PathBuf,
        directory_offset: u32,
        mapping: Arc<Mapping>,
    ) -> Self {
        CompressedFile { header, path, directory_offset, mapping, directory: OnceLock::new() }
    }

    fn read_ahead(&self, range: Range<usize>) {
        fs::read_ahead(&self.mapping.bytes[range]);
    }

    /// Returns where a block is in the mapping.
    fn get_block_range(&self, directory: &Directory, index: usize) -> Range<usize> {
        let end = directory.blocks.get(index + 1).map_or(self.directory_offset, |next| next.offset);
        (directory.blocks[index].offset - FIRST_OFFSET) as usize..(end - FIRST_OFFSET) as usize
    }

    pub(super) fn get_directory(&self) -> Result<&Directory> {
        if let Some(directory) = self.directory.get() {
            return Ok(directory);
        }
        let range = (self.directory_offset - FIRST_OFFSET) as usize..self.mapping.bytes.len();
        self.read_ahead(range.clone());
        let bytes = self.mapping.read(range).at("read", &self.path)?;
        let directory = Directory::parse(bytes, &self.header)
            .filter(|it| it.get_plain_bytes() <= MAX_SEGMENT_BYTES.into())
            .ok_or_else(|| StorageError::Damaged {
                path: self.path.clone(),
                offset: self.directory_offset.into(),
                damage: Damage::BadDirectory,
            })?;
        Ok(self.directory.get_or_init(|| directory))
    }

    /// Verifies and decompresses the blocks with these indexes.
    pub(super) fn read_blocks(
        &self,
        indexes: impl Iterator<Item = usize> + Clone,
    ) -> Result<Records> {
        let directory = self.get_directory()?;
        let blocks = indexes.clone().map(|index| self.read_block(directory, index));
        let blocks = blocks.collect::<Result<Vec<_>>>()?;
        let range = self.header.get_range();
        let positions = Position::start_of(range.first)..Position::new(range.last + 1, 0);
        let mut builder =
            RecordsBuilder::new(positions, blocks.iter().map(|it| it.plain_len).sum());
        for (index, block) in indexes.zip(&blocks) {
            builder.add_block(block).ok_or_else(|| self.build_block_error(directory, index))?;
        }
        Ok(builder.finish())
    }

    pub(super) fn read_all(&self) -> Result<Records> {
        self.read_blocks(0..self.get_directory()?.blocks.len())
    }

    fn read_block(&self, directory: &Directory, index: usize) -> Result<Block<'_>> {
        let entry = directory.blocks[index];
        let bytes =
            self.mapping.read(self.get_block_range(directory, index)).at("read", &self.path)?;
        let expected = (bytes.len(), entry.plain_len as usize, entry.crc);
        Block::parse(RECORDS_MAGIC, bytes)
            .filter(|it| (it.get_stored_len(), it.plain_len, it.crc) == expected)
            .ok_or_else(|| self.build_block_error(directory, index))
    }

    #[cold]
    fn build_block_error(&self, directory: &Directory, index: usize) -> StorageError {
        let mut sessions =
            Vec::from_iter(directory.list_runs(index).map(|run| run.session.to_string()));
        sessions.dedup();
        let (path, offset) = (self.path.clone(), directory.blocks[index].offset.into());
        StorageError::DamagedBlock { path, offset, sessions }
    }
}

struct CachedBlock {
    file: Weak<CompressedFile>,
    index: usize,
    records: Arc<Records>,
}

/// The blocks that were decompressed last, newest first.
#[derive(Default)]
pub(super) struct BlockCache(Mutex<VecDeque<CachedBlock>>);

impl BlockCache {
    pub(super) fn get(&self, file: &Arc<CompressedFile>, index: usize) -> Result<Arc<Records>> {
        let is_match =
            |it: &&CachedBlock| it.index == index && it.file.as_ptr() == Arc::as_ptr(file);
        if let Some(cached) = self.0.lock().iter().find(is_match) {
            return Ok(cached.records.clone());
        }
        file.read_ahead(file.get_block_range(file.get_directory()?, index));
        let records = Arc::new(file.read_blocks([index].into_iter())?);
        if records.bytes.len() <= MAX_CACHED_BYTES / 2 {
            let mut blocks = self.0.lock();
            blocks.push_front(CachedBlock {
                file: Arc::downgrade(file),
                index,
                records: records.clone(),
            });
            let mut cached_bytes = 0;
            let fitting = blocks.iter().take(MAX_CACHED_BLOCKS).take_while(|block| {
                cached_bytes += block.records.bytes.len();
                cached_bytes <= MAX_CACHED_BYTES
            });
            let block_count = fitting.count();
            blocks.truncate(block_count);
        }
        Ok(records)
    }

    pub(super) fn clear(&self) {
        self.0.lock().clear();
    }
}
