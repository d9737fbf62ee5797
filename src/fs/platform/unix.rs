//! Calls that every Unix has.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, openat};

use crate::fs::disk::Access;

pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)
}

pub fn open(path: &Path, access: Access) -> io::Result<(File, usize)> {
    open_at(CWD, path, access)
}

/// Returns the file, and the alignment that its writes need.
pub fn open_at(directory: impl AsFd, path: &Path, access: Access) -> io::Result<(File, usize)> {
    let flags = match access {
        Access::Read => OFlags::RDONLY,
        Access::Write => OFlags::RDWR,
        Access::Create => OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC | OFlags::NOFOLLOW,
        Access::Direct => return super::open_direct(directory, path, true),
    };
    Ok((open_with_flags(directory, path, flags)?, crate::fs::disk::BLOCK))
}

pub fn open_or_create(path: &Path) -> io::Result<File> {
    open_or_create_at(CWD, path)
}

/// Does not follow a symbolic link, since root may be writing in another user's directory.
pub fn open_or_create_at(directory: impl AsFd, path: &Path) -> io::Result<File> {
    open_with_flags(directory, path, OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW)
}

pub fn open_with_flags(directory: impl AsFd, path: &Path, flags: OFlags) -> io::Result<File> {
    Ok(openat(directory, path, flags | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR)?.into())
}

pub fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    file.read_at(buffer, offset)
}

pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
    file.write_at(bytes, offset)
}

pub fn sync_dir(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

pub fn register_fork_handlers(
    before: extern "C" fn(),
    parent: extern "C" fn(),
    child: extern "C" fn(),
) {
    // SAFETY: the handlers are functions with no arguments that live as long as the process.
    unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) };
}
