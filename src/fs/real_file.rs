//! An open file of the machine's own file system.

use std::{fs, io};

use super::disk::File;
use super::platform;

#[derive(Debug)]
pub(super) struct RealFile {
    file: fs::File,
    alignment: usize,
}

impl RealFile {
    pub(super) fn boxed((file, alignment): (fs::File, usize)) -> Box<dyn File> {
        Box::new(RealFile { file, alignment })
    }
}

impl File for RealFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn data_end(&self) -> io::Result<u64> {
        platform::get_data_end(&self.file)
    }

    fn alignment(&self) -> usize {
        self.alignment
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        platform::read_at(&self.file, buffer, offset)
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<usize> {
        platform::write_at(&self.file, bytes, offset)
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        self.file.set_len(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn map(&self, offset: u64, len: usize) -> io::Result<Box<dyn AsRef<[u8]> + Send + Sync>> {
        // SAFETY: only durable records are mapped, after a check of the file's length. keelog
        // never changes those or shortens their file: vacuum replaces the whole of it.
        let map = unsafe { memmap2::MmapOptions::new().offset(offset).len(len).map(&self.file)? };
        Ok(Box::new(map))
    }
}
