//! The Windows equivalents of the calls in `unix`.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::windows::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use crate::fs::disk::{Access, BLOCK};

pub fn create_private_dir(path: &Path) -> io::Result<()> {
    std::fs::create_dir(path)
}

/// Returns the file, and the alignment that its writes need.
pub fn open(path: &Path, access: Access) -> io::Result<(File, usize)> {
    let mut options = OpenOptions::new();
    match access {
        Access::Read => options.read(true),
        Access::Write => options.read(true).write(true),
        Access::Create => options.read(true).write(true).create(true).truncate(true),
        Access::Direct => return Err(io::ErrorKind::Unsupported.into()),
    };
    Ok((options.open(path)?, BLOCK))
}

pub fn open_or_create(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)
}

pub fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    file.seek_read(buffer, offset)
}

pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
    file.seek_write(bytes, offset)
}

pub fn sync_dir(path: &Path) -> io::Result<()> {
    const FILE_FLAG_BACKUP_SEMANTICS: u32 = 0x0200_0000;
    OpenOptions::new().write(true).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path)?.sync_all()
}

/// Windows has no `fork`.
pub fn register_fork_handlers(_: extern "C" fn(), _: extern "C" fn(), _: extern "C" fn()) {}
