//! The traits that a file system implements.

use std::fmt::Debug;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// The name by which a [`Directory`] refers to itself.
pub(crate) const CURRENT_DIRECTORY: &str = ".";

/// Holds a lock until it is dropped.
pub(crate) type LockGuard = Box<dyn Send + Sync>;

/// The unit that a disk writes whole or not at all.
pub const SECTOR: usize = 512;

/// The unit that a file system allocates, and the most [alignment](File::alignment) a file may ask.
pub const BLOCK: usize = 4096;

/// How a file is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Read an existing file.
    Read,
    /// Read and write an existing file through the page cache.
    Write,
    /// As `Write`, on a file that is created, or emptied, first.
    Create,
    /// Write an existing file past the page cache: each write is durable when it returns.
    /// Fails with [`io::ErrorKind::Unsupported`] where the file system cannot do that.
    Direct,
}

/// A file system, with the clock and the randomness of the machine that it is on.
pub trait Disk: Debug + Send + Sync + 'static {
    /// Creates one directory that only its owner can enter.
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    /// The names in a directory, in any order.
    fn list(&self, dir: &Path) -> io::Result<Vec<String>>;
    /// Opens a file.
    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn File>>;
    /// Renames a file or directory in one step, replacing a file at `to`.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes a file.
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Makes a directory's entries durable.
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    /// Takes the writer's lock, held until the guard drops. `None` if another writer has it.
    fn lock(&self, path: &Path) -> io::Result<Option<Box<dyn Send + Sync>>>;
    /// Whether a writer holds the lock. Needs no write access.
    fn is_locked(&self, path: &Path) -> io::Result<bool>;
    /// Fills `bytes` with random ones.
    fn random(&self, bytes: &mut [u8]) -> io::Result<()>;
    /// Milliseconds since the Unix epoch.
    fn now_ms(&self) -> u64;
    /// The time since some fixed moment.
    fn steady_clock(&self) -> Duration;
    /// Whether keelog may use threads of its own. A simulation says no, so that a seed repeats.
    fn allows_threads(&self) -> bool {
        true
    }
    /// Opens the directory `path`. By default its methods call those above with paths, so it does
    /// not follow the directory when that is renamed.
    fn open_directory(self: Arc<Self>, path: &Path) -> io::Result<Arc<dyn Directory>> {
        self.list(path)?;
        Ok(Arc::new(PathDirectory { disk: self, path: path.into() }))
    }
}

/// What a file system records about a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    /// The device and inode numbers.
    pub file_id: (u64, u64),
    /// The user and group that own it.
    pub owner: Owner,
    /// The size of its blocks on disk.
    pub allocated_bytes: u64,
}

/// The user and group that own a file, and who may use it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Owner {
    /// The numeric user id.
    pub user_id: u32,
    /// The numeric group id.
    pub group_id: u32,
    /// The read and write bits of its mode.
    pub permissions: u32,
}

/// An open directory. Each `name` is that of a file in it, or `.` for the directory itself.
pub trait Directory: Debug + Send + Sync {
    /// The names of its files, in any order.
    fn list(&self) -> io::Result<Vec<String>>;
    /// Opens a file.
    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>>;
    /// Opens a file that allows [`Access::Direct`], for writes that only [`File::sync`] makes durable.
    fn open_unsynced(&self, name: &str) -> io::Result<Box<dyn File>> {
        self.open(name, Access::Write)
    }
    /// Renames a file in one step, replacing a file at `to`.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// Removes a file.
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes its entries durable.
    fn sync(&self) -> io::Result<()>;
    /// Makes its own entry in its parent durable.
    fn sync_parent(&self) -> io::Result<()>;
    /// As [`Disk::lock`].
    fn lock(&self, name: &str) -> io::Result<Option<Box<dyn Send + Sync>>>;
    /// As [`Disk::is_locked`].
    fn is_locked(&self, name: &str) -> io::Result<bool>;
    /// Returns a file's metadata, or [`io::ErrorKind::NotFound`].
    fn get_metadata(&self, name: &str) -> io::Result<Metadata>;
    /// Changes a file's owner and permissions, as far as this process may. The directory itself
    /// keeps its permissions.
    fn set_owner(&self, name: &str, owner: Owner) -> io::Result<()>;
    /// Returns the free space that an ordinary user can allocate.
    fn get_available_bytes(&self) -> io::Result<u64>;
    /// Creates or resizes a file so that it occupies `len` bytes of disk space.
    fn allocate(&self, name: &str, len: u64) -> io::Result<()>;
    /// Returns a path of the machine's at which a Unix socket `name` can be. By default there is
    /// none, so only one process can write the log.
    fn get_socket_path(&self, _name: &str) -> Option<PathBuf> {
        None
    }
}

/// A directory on a [`Disk`] that has only paths: no descriptors, owners or limit on space.
#[derive(Debug)]
struct PathDirectory<D: ?Sized> {
    disk: Arc<D>,
    path: PathBuf,
}

impl<D: Disk + ?Sized> Directory for PathDirectory<D> {
    fn list(&self) -> io::Result<Vec<String>> {
        self.disk.list(&self.path)
    }

    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>> {
        self.disk.open(&self.path.join(name), access)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.disk.rename(&self.path.join(from), &self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.disk.remove(&self.path.join(name))
    }

    fn sync(&self) -> io::Result<()> {
        self.disk.sync_dir(&self.path)
    }

    fn sync_parent(&self) -> io::Result<()> {
        self.path.parent().map_or(Ok(()), |parent| self.disk.sync_dir(parent))
    }

    fn lock(&self, name: &str) -> io::Result<Option<LockGuard>> {
        match name {
            CURRENT_DIRECTORY => Ok(Some(Box::new(()))),
            _ => self.disk.lock(&self.path.join(name)),
        }
    }

    fn is_locked(&self, name: &str) -> io::Result<bool> {
        Ok(name != CURRENT_DIRECTORY && self.disk.is_locked(&self.path.join(name))?)
    }

    fn get_metadata(&self, name: &str) -> io::Result<Metadata> {
        if name != CURRENT_DIRECTORY {
            self.open(name, Access::Read)?;
        }
        Ok(Metadata::default())
    }

    fn set_owner(&self, _: &str, _: Owner) -> io::Result<()> {
        Ok(())
    }

    fn get_available_bytes(&self) -> io::Result<u64> {
        Ok(u64::MAX)
    }

    fn allocate(&self, _: &str, _: u64) -> io::Result<()> {
        Ok(())
    }
}

/// An open file.
pub trait File: Debug + Send + Sync {
    /// The file's length.
    fn size(&self) -> io::Result<u64>;
    /// An offset past which the file system reports only a hole. keelog checks it before relying on it.
    fn data_end(&self) -> io::Result<u64> {
        self.size()
    }
    /// What the offset, length and memory of a direct write must be multiples of: a power of two
    /// from [`SECTOR`] to [`BLOCK`].
    fn alignment(&self) -> usize {
        BLOCK
    }
    /// Reads some bytes; 0 means the end of the file.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize>;
    /// Writes some bytes, perhaps not all.
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<usize>;
    /// Cuts the file, or extends it with zeros.
    fn set_size(&self, size: u64) -> io::Result<()>;
    /// Makes the file's data and length durable.
    fn sync(&self) -> io::Result<()>;
    /// Maps `len` bytes from `offset`. They must exist, and never change while they are mapped.
    fn map(&self, offset: u64, len: usize) -> io::Result<Box<dyn AsRef<[u8]> + Send + Sync>>;

    /// Fills as much of `buffer` as the file has, and says how much that was.
    fn read_fully(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        transfer(buffer.len(), |done| self.read_at(offset + done as u64, &mut buffer[done..]))
    }

    /// Writes all of `bytes`.
    fn write_all(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let done =
            transfer(bytes.len(), |done| self.write_at(offset + done as u64, &bytes[done..]))?;
        if done == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
    }
}

fn transfer(len: usize, mut step: impl FnMut(usize) -> io::Result<usize>) -> io::Result<usize> {
    let mut done = 0;
    while done < len {
        match step(done) {
            Ok(0) => break,
            Ok(count) => done += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(done)
}

/// Turns "not found" into `None`.
pub(crate) fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
