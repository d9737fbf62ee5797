//! A consistent copy of a log that may be in use.

use std::io::ErrorKind;
use std::path::Path;

use super::store::Store;
use super::wal::{self, LogDir, WriterLock};
use crate::error::{AtPath, Error, Result, StorageError};
use crate::storage::reports::{Backup, Progress, Tail};

pub(super) fn backup(store: &Store, destination: &Path, progress: Progress<'_>) -> Result<Backup> {
    wal::build_log(&store.dir, destination, |copy| {
        // An attempt fails only if a vacuum begins in the instant before the files are open.
        for _ in 0..100 {
            let attempt = try_backup(store, copy, progress);
            if let Some(backup) = attempt.map_err(|it| attribute_to_source(it, &store.dir, copy))? {
                return Ok(backup);
            }
        }
        Ok(Err(ErrorKind::ResourceBusy.into()).at("copy", &store.dir.path)?)
    })
}

fn try_backup(store: &Store, copy: &LogDir, progress: Progress<'_>) -> Result<Option<Backup>> {
    store.refresh_state()?;
    let (segments, scan, end) = {
        let state = store.lock_state()?;
        (state.segments.clone(), state.scan, state.index.end)
    };
    match store.get_open_writer() {
        Some(writer) => writer.wait(end)?,
        None if scan.is_none() => return Ok(Some(Backup { bytes: 0, has_gap: false })),
        None => {}
    }
    let is_closed = scan.is_some_and(|scan| scan.is_closed && scan.verdict == Tail::Clean);
    let has_gap = !is_closed || WriterLock::is_held(&store.dir)?;
    Ok(wal::copy(&segments, end, has_gap, copy, progress)?.map(|bytes| Backup { bytes, has_gap }))
}

/// Damage is detected in the copy, but it is the source's.
fn attribute_to_source(mut error: Error, source: &LogDir, copy: &LogDir) -> Error {
    if let Error::Storage(StorageError::Damaged { path, .. }) = &mut error
        && let Ok(name) = path.strip_prefix(&copy.path)
    {
        *path = source.path.join(name);
    }
    error
}
