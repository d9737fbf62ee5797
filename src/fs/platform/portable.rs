//! The equivalents of the calls in `linux`, for other systems.

use std::fs::File;
use std::io;

#[cfg(unix)]
pub fn open_direct(
    _: impl std::os::fd::AsFd,
    _: &std::path::Path,
    _: bool,
) -> io::Result<(File, usize)> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(unix)]
pub fn get_metadata(directory: &File, name: &str) -> io::Result<crate::fs::disk::Metadata> {
    let status = rustix::fs::statat(directory, name, rustix::fs::AtFlags::empty())?;
    Ok(crate::fs::disk::Metadata {
        file_id: (status.st_dev as u64, status.st_ino as u64),
        owner: crate::fs::disk::Owner {
            user_id: status.st_uid,
            group_id: status.st_gid,
            permissions: u32::from(status.st_mode) & 0o666,
        },
        allocated_bytes: status.st_blocks as u64 * 512,
    })
}

/// Allocates nothing: APFS copies on write, so an allocation there guarantees no later write.
#[cfg(unix)]
pub fn allocate(_: &File, _: u64) -> io::Result<()> {
    Ok(())
}

#[cfg(unix)]
pub fn sync_file_system(file: &File) -> io::Result<()> {
    rustix::fs::sync();
    file.sync_all()
}

pub fn get_data_end(file: &File) -> io::Result<u64> {
    Ok(file.metadata()?.len())
}

pub fn read_ahead(_: &[u8]) {}

pub fn populate(_: &[u8]) -> io::Result<()> {
    Ok(())
}

pub fn enlarge_stdin_pipe() {}

pub fn prefer_huge_pages(_: &memmap2::MmapMut) {}

#[cfg(unix)]
pub fn get_short_path(_: &File) -> Option<std::path::PathBuf> {
    None
}
