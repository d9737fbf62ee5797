//! Chooses the back end for a log's location.

use std::path::Path;
use std::sync::Arc;

use super::backend::Backend;
use super::file::{self, wal::LogDir};
use super::holders::HolderSource;
use super::location::is_database_url;
use super::options::StorageOptions;
use super::reader::BackendReader;
use super::reports::{Backup, Progress, Repaired};
use crate::error::{Result, StorageError};

cfg_select! {
    unix => {
        use super::ipc::{open as open_directory, open_holder_source};
    }
    _ => {
        fn open_directory(location: &Path, options: &StorageOptions) -> Result<(Arc<dyn Backend>, HolderSource)> {
            let dir = file::open_directory(location, options)?;
            let backend = file::FileBackend::open(dir.clone(), file::wal::WriterLock::acquire(&dir)?, super::position::Position::START, options)?;
            Ok((Arc::new(backend), open_holder_source(dir)))
        }

        fn open_holder_source(dir: LogDir) -> HolderSource {
            Arc::new(move || {
                let unlisted_writer = file::wal::WriterLock::is_held(&dir)?;
                Ok(super::holders::Holders { unlisted_writer, ..Default::default() })
            })
        }
    }
}

/// Returns `$result` if `$location` is a database's URL.
macro_rules! return_if_database {
    ($location:expr, $result:expr) => {
        if is_database_url($location) {
            return cfg_select! {
                feature = "postgres" => $result,
                _ => Err(StorageError::Unsupported("this build lacks the feature `postgres`").into()),
            };
        }
    };
}

pub(crate) fn open(
    location: &Path,
    options: &StorageOptions,
) -> Result<(Arc<dyn Backend>, HolderSource)> {
    return_if_database!(location, super::postgres::open(location, options));
    open_directory(location, options)
}

pub(crate) fn open_reader(
    location: &Path,
    options: &StorageOptions,
) -> Result<(Arc<dyn BackendReader>, HolderSource)> {
    return_if_database!(location, super::postgres::open_reader(location, options));
    let dir = LogDir::open(&options.disk, location)?;
    Ok((Arc::new(file::Store::open_to_read(dir.clone())?), open_holder_source(dir)))
}

pub(crate) fn backup(
    source: &(dyn BackendReader + 'static),
    destination: &Path,
    progress: Progress<'_>,
) -> Result<Backup> {
    return_if_database!(destination, super::postgres::restore(source, destination, progress));
    source.backup(destination, progress)
}

pub(crate) fn repair(
    source: &Path,
    destination: &Path,
    options: &StorageOptions,
    progress: Progress<'_>,
) -> Result<Repaired> {
    if is_database_url(source) {
        let why = "repair reads only log files; for PostgreSQL, restore a backup of the database and accept the gap";
        return Err(StorageError::Unsupported(why).into());
    }
    if is_database_url(destination) {
        let why =
            "repair writes only log files; repair into a directory, then copy that with backup";
        return Err(StorageError::Unsupported(why).into());
    }
    file::repair(source, destination, options, progress)
}
