//! Calls that only Linux has. `portable` has the equivalents for other systems.

use std::fs::File;
use std::io;
use std::num::NonZero;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{
    Advice, AtFlags, FallocateFlags, Mode, OFlags, SeekFrom, StatxFlags, fadvise, fallocate,
    fstatfs, makedev, openat, seek, statx, syncfs,
};
use rustix::io::Errno;

use crate::fs::disk::{BLOCK, Metadata, Owner, SECTOR};

const ZFS_SUPER_MAGIC: u64 = 0x2FC1_2FC1;

/// Returns the file, and the alignment that its writes need.
pub fn open_direct(
    directory: impl AsFd,
    path: &Path,
    is_synced: bool,
) -> io::Result<(File, usize)> {
    // Not `OFlags::DSYNC`, which rustix defines as `O_SYNC`.
    let dsync = OFlags::from_bits_retain(if is_synced { libc::O_DSYNC as u32 } else { 0 });
    let flags = OFlags::WRONLY | OFlags::DIRECT | OFlags::CLOEXEC | dsync;
    let file = match openat(directory, path, flags, Mode::empty()) {
        Err(Errno::INVAL) => return Err(io::ErrorKind::Unsupported.into()),
        other => File::from(other?),
    };
    // While any page of a file is cached, each direct write pays to look for it. In a new
    // segment that is only the header's.
    _ = fadvise(&file, 0, NonZero::new(BLOCK as u64), Advice::DontNeed);
    // Since 6.1 the kernel states the alignment that it needs; 0 means no direct I/O.
    let stated = statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
    let stated = stated.filter(|it| it.stx_mask & StatxFlags::DIOALIGN.bits() != 0);
    match stated.map_or(BLOCK, |it| it.stx_dio_offset_align.max(it.stx_dio_mem_align) as usize) {
        alignment @ 1..=BLOCK => Ok((file, alignment.max(SECTOR))),
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}

/// Requests no timestamps: since 6.13, reading one makes the file's next write update its inode.
pub fn get_metadata(directory: &File, name: &str) -> io::Result<Metadata> {
    let mask =
        StatxFlags::INO | StatxFlags::UID | StatxFlags::GID | StatxFlags::MODE | StatxFlags::BLOCKS;
    let status = statx(directory, name, AtFlags::empty(), mask)?;
    Ok(Metadata {
        file_id: (makedev(status.stx_dev_major, status.stx_dev_minor), status.stx_ino),
        owner: Owner {
            user_id: status.stx_uid,
            group_id: status.stx_gid,
            permissions: u32::from(status.stx_mode) & 0o666,
        },
        allocated_bytes: status.stx_blocks * 512,
    })
}

/// Allocates the first `len` bytes of `file`, unless its file system has no such operation.
pub fn allocate(file: &File, len: u64) -> io::Result<()> {
    match fallocate(file, FallocateFlags::empty(), 0, len) {
        Err(Errno::OPNOTSUPP) => Ok(()),
        other => Ok(other?),
    }
}

pub fn sync_file_system(file: &File) -> io::Result<()> {
    Ok(syncfs(file)?)
}

pub fn get_data_end(file: &File) -> io::Result<u64> {
    // OpenZFS before 2.2.2 can report a hole where a file has unflushed data.
    if fstatfs(file)?.f_type as u64 == ZFS_SUPER_MAGIC {
        return Ok(file.metadata()?.len());
    }
    let mut end = 0;
    loop {
        match seek(file, SeekFrom::Data(end)) {
            Ok(data) => end = seek(file, SeekFrom::Hole(data))?,
            Err(Errno::NXIO) => return Ok(end),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Tells the kernel that `bytes` will be read: at once if `is_blocking`, and otherwise soon.
fn advise_read(bytes: &[u8], is_blocking: bool) -> rustix::io::Result<()> {
    use rustix::mm::Advice::{LinuxPopulateRead, WillNeed};
    let page_offset = bytes.as_ptr().addr() % rustix::param::page_size();
    let start = bytes.as_ptr().wrapping_sub(page_offset).cast_mut().cast();
    let advice = if is_blocking { LinuxPopulateRead } else { WillNeed };
    // SAFETY: the range is the pages that `bytes` occupies, and either advice only reads them.
    unsafe { rustix::mm::madvise(start, page_offset + bytes.len(), advice) }
}

/// Starts reading just the pages of `bytes`. A page fault would read megabytes around them.
pub fn read_ahead(bytes: &[u8]) {
    _ = advise_read(bytes, false);
}

/// Faults in the pages of `bytes`, and returns an error where reading them would raise `SIGBUS`.
pub fn populate(bytes: &[u8]) -> io::Result<()> {
    match advise_read(bytes, true) {
        // Kernels before 5.14 do not know the advice.
        Ok(()) | Err(Errno::INVAL) => Ok(()),
        // The kernel reports a page that it cannot read as a bad address.
        Err(Errno::FAULT) => Err(Errno::IO.into()),
        Err(error) => Err(error.into()),
    }
}

pub fn enlarge_stdin_pipe() {
    // The most that an ordinary user may ask for by default. It fails if this is no pipe.
    _ = rustix::pipe::fcntl_setpipe_size(io::stdin(), 1 << 20);
}

pub fn prefer_huge_pages(memory: &memmap2::MmapMut) {
    // Only advice: a kernel that has none refuses it, and small pages work too.
    _ = memory.advise(memmap2::Advice::HugePage);
}

/// Returns a path to `directory` that fits in a socket's 107 bytes, and follows a rename.
pub fn get_short_path(directory: &File) -> Option<std::path::PathBuf> {
    let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(directory));
    Some(std::path::PathBuf::from(path)).filter(|path| path.is_dir())
}
