//! The writer's lock.
//!
//! It is held on the directory, which cannot be unlinked while it holds the log, and on the file
//! `lock`, which has the writer's process id and is the only lock that release 0.1.0 knows.

use std::time::Duration;

use super::dir::{LOCK, LogDir};
use crate::error::{StorageError, StorageResult as Result};
use crate::fs::{Access, CURRENT_DIRECTORY, LockGuard, if_found};

/// Shorter than the time that another process needs to open the log and write to it.
const CHECK_INTERVAL: Duration = Duration::from_millis(1);

pub(crate) struct WriterLock {
    file: FileLock,
    _directory_guard: LockGuard,
    checked_at: Duration,
}

struct FileLock {
    file_id: (u64, u64),
    _guard: LockGuard,
}

impl FileLock {
    fn acquire(dir: &LogDir) -> Result<Self> {
        let guard = lock(dir, LOCK)?;
        dir.inherit_owner(LOCK)?;
        let metadata = dir.handle.get_metadata(LOCK).map_err(dir.wrap_error("examine", LOCK))?;
        Ok(FileLock { file_id: metadata.file_id, _guard: guard })
    }
}

impl WriterLock {
    pub(crate) fn acquire(dir: &LogDir) -> Result<Self> {
        let directory_guard = lock(dir, CURRENT_DIRECTORY)?;
        let (file, checked_at) = (FileLock::acquire(dir)?, dir.disk.steady_clock());
        Ok(WriterLock { file, _directory_guard: directory_guard, checked_at })
    }

    /// Locks `lock` again if it was removed or replaced. Returns true in that case, since a 0.1.0
    /// writer may then have written to the log.
    pub(super) fn reacquire_if_removed(&mut self, dir: &LogDir) -> Result<bool> {
        let now = dir.disk.steady_clock();
        if now.saturating_sub(self.checked_at) < CHECK_INTERVAL {
            return Ok(false);
        }
        self.checked_at = now;
        let metadata =
            if_found(dir.handle.get_metadata(LOCK)).map_err(dir.wrap_error("examine", LOCK))?;
        let is_removed = metadata.is_none_or(|it| it.file_id != self.file.file_id);
        if is_removed {
            self.file = FileLock::acquire(dir)?;
        }
        Ok(is_removed)
    }

    /// Whether any writer holds either lock. Needs no write access.
    pub(crate) fn is_held(dir: &LogDir) -> Result<bool> {
        let is_locked = |name| dir.handle.is_locked(name).map_err(dir.wrap_error("examine", name));
        Ok(is_locked(CURRENT_DIRECTORY)? || is_locked(LOCK)?)
    }

    /// Returns the process id of the current writer, or of the last.
    pub(crate) fn read_pid(dir: &LogDir) -> Option<u32> {
        let mut text = [0; 10];
        dir.handle.open(LOCK, Access::Read).and_then(|it| it.read_fully(0, &mut text)).ok()?;
        str::from_utf8(&text).ok()?.trim().parse().ok()
    }

    pub(crate) fn build_locked_error(dir: &LogDir) -> StorageError {
        StorageError::Locked { path: dir.path.to_path_buf(), pid: WriterLock::read_pid(dir) }
    }
}

fn lock(dir: &LogDir, name: &str) -> Result<LockGuard> {
    let guard = dir.handle.lock(name).map_err(dir.wrap_error("lock", name))?;
    guard.ok_or_else(|| WriterLock::build_locked_error(dir))
}
