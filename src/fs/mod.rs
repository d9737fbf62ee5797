//! The interface between keelog and the machine. All I/O, the index's too, passes through it.

mod disk;
mod lock;
mod platform;
mod real;
#[cfg(unix)]
mod real_directory;
mod real_file;
#[cfg(unix)]
pub(crate) mod socket;

use std::io;

pub(crate) use disk::CURRENT_DIRECTORY;
pub use disk::{Access, BLOCK, Directory, Disk, File, Metadata, Owner, SECTOR};
pub(crate) use disk::{LockGuard, if_found};
pub(crate) use lock::get_fork_count;
pub use real::RealDisk;

pub(crate) fn generate_random<const N: usize>(disk: &dyn Disk) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    disk.random(&mut bytes)?;
    Ok(bytes)
}

/// Faults in the pages of `bytes`, and returns an error where reading them would raise `SIGBUS`.
pub(crate) fn populate(bytes: &[u8]) -> io::Result<()> {
    platform::populate(bytes)
}

/// Starts reading just the pages of `bytes`, which are mapped.
pub(crate) fn read_ahead(bytes: &[u8]) {
    platform::read_ahead(bytes);
}

pub(crate) fn prefer_huge_pages(memory: &memmap2::MmapMut) {
    platform::prefer_huge_pages(memory);
}

/// For the command line: lets a pipe on standard input hold more, where the system allows that.
#[doc(hidden)]
pub fn enlarge_stdin_pipe() {
    platform::enlarge_stdin_pipe();
}
