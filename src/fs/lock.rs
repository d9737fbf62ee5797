//! The writer's lock, which no child process inherits.
//!
//! It is a `flock`, since a POSIX record lock is lost when any code in the process closes the
//! file. A forked child shares a `flock`, and would keep it after its parent died, so the child
//! closes its copies in a fork handler.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

use super::disk::{LockGuard, if_found};
use super::platform;

type LockedFiles = BTreeMap<u64, File>;

static LOCKED_FILES: Mutex<LockedFiles> = Mutex::new(BTreeMap::new());
static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
static FORK_COUNT: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static FORK_GUARD: Cell<Option<MutexGuard<'static, LockedFiles>>> = const { Cell::new(None) };
}

/// Changes in a forked child, so that a log can tell that it was inherited.
pub(crate) fn get_fork_count() -> u64 {
    FORK_COUNT.load(Relaxed)
}

fn get_locked_files() -> MutexGuard<'static, LockedFiles> {
    LOCKED_FILES.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    FORK_GUARD.set(Some(get_locked_files()));
}

extern "C" fn in_parent() {
    FORK_GUARD.take();
}

extern "C" fn in_child() {
    FORK_COUNT.fetch_add(1, Relaxed);
    if let Some(mut locked_files) = FORK_GUARD.take() {
        locked_files.clear();
    }
}

/// From now on, a fork changes [`get_fork_count`] in the child.
pub(crate) fn register_fork_handlers() {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| platform::register_fork_handlers(before_fork, in_parent, in_child));
}

/// A descriptor that is closed when this is dropped, and at once in a forked child.
pub(super) struct Registered(u64);

impl Registered {
    /// No fork happens while `open` runs.
    #[cfg(unix)]
    pub(super) fn new(open: impl FnOnce() -> io::Result<File>) -> io::Result<Self> {
        register_fork_handlers();
        let (mut files, key) = (get_locked_files(), NEXT_KEY.fetch_add(1, Relaxed));
        files.insert(key, open()?);
        Ok(Registered(key))
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        get_locked_files().remove(&self.0);
    }
}

struct Lock(u64);

/// Locks the file or directory that `open` returns. `None` if another writer has locked it.
pub(super) fn acquire(open: impl Fn() -> io::Result<File>) -> io::Result<Option<LockGuard>> {
    register_fork_handlers();
    for _ in 0..1000 {
        let mut locked_files = get_locked_files();
        let mut file = open()?;
        if is_acquired(file.try_lock())? {
            // The process id only improves an error message, so a full disk is no failure here.
            _ = file.write_all(format!("{:<10}\n", std::process::id()).as_bytes());
            let key = NEXT_KEY.fetch_add(1, Relaxed);
            locked_files.insert(key, file);
            return Ok(Some(Box::new(Lock(key))));
        }
        if has_writer(&file)? {
            break;
        }
        // A reader holds a shared lock for an instant, to test for a writer.
        drop(locked_files);
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(None)
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some(file) = get_locked_files().remove(&self.0) {
            // Closing is not enough while a child that is about to `exec` has a copy.
            let _ = file.unlock();
        }
    }
}

pub(super) fn is_held(opened: io::Result<File>) -> io::Result<bool> {
    if_found(opened)?.map_or(Ok(false), |file| has_writer(&file))
}

fn has_writer(file: &File) -> io::Result<bool> {
    let is_free = is_acquired(file.try_lock_shared())?;
    if is_free {
        file.unlock()?;
    }
    Ok(!is_free)
}

fn is_acquired(attempt: Result<(), TryLockError>) -> io::Result<bool> {
    match attempt {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
