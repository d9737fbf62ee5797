//! Builds a new log in a temporary directory, and moves it to its path in one step.

use std::path::Path;
use std::sync::Arc;

use super::dir::{LOCK, LogDir};
use super::lock::WriterLock;
use crate::error::{AtPath, StorageError};
use crate::fs::{CURRENT_DIRECTORY, Disk, if_found};

/// Calls `fill` to write a log derived from `source`, which then appears at `destination` whole or
/// not at all, with the owner of `source`.
pub(crate) fn build_log<T, E: From<StorageError>>(
    source: &LogDir,
    destination: &Path,
    fill: impl FnOnce(&LogDir) -> Result<T, E>,
) -> Result<T, E> {
    build_log_on(&source.disk, Some(source), destination, fill)
}

/// The same, with no `source` if that is not a directory.
pub(crate) fn build_log_on<T, E: From<StorageError>>(
    disk: &Arc<dyn Disk>,
    source: Option<&LogDir>,
    destination: &Path,
    fill: impl FnOnce(&LogDir) -> Result<T, E>,
) -> Result<T, E> {
    let destination = std::path::absolute(destination).at("resolve", destination)?;
    if source.is_some_and(|source| destination.parent() == Some(&source.path)) {
        return Err(StorageError::UnsafeDestination(destination).into());
    }
    if !if_found(disk.list(&destination)).is_ok_and(|names| names.iter().all(Vec::is_empty)) {
        return Err(StorageError::AlreadyExists(destination).into());
    }
    let mut name = destination.file_name().unwrap_or_default().to_owned();
    name.push(".keelog-partial");
    let partial = LogDir::open_or_create(disk, &destination.with_file_name(name))?;
    // The destination's file system may have no owners, as FAT does.
    if let Some(source) = source {
        _ = partial.handle.set_owner(CURRENT_DIRECTORY, source.get_owner()?);
    }
    let lock = WriterLock::acquire(&partial)?;
    // Any other file is from an attempt that crashed.
    let remove_files = || {
        let names = partial.list_names()?;
        names.iter().filter(|name| *name != LOCK).try_for_each(|name| partial.remove(name))
    };
    remove_files()?;
    let built = fill(&partial).inspect_err(|_| _ = remove_files())?;
    disk.rename(&partial.path, &destination).at("rename", &partial.path)?;
    drop(lock);
    partial.sync_parent()?;
    Ok(built)
}
