//! Removes the rows of deleted sessions, in short transactions.

use super::database::parameters;
use super::worker::Worker;
use crate::error::{Error, Result, StorageError};
use crate::runtime::CommitQueue;
use crate::storage::reader::BackendReader;
use crate::storage::reports::{Progress, Vacuumed};

const SESSIONS_PER_STEP: usize = 200;

pub(super) fn vacuum(
    worker: &Worker,
    reader: &dyn BackendReader,
    progress: Progress<'_>,
) -> Result<Vacuumed> {
    let database = &worker.database;
    let check_open = || if worker.is_closed() { Err(StorageError::Closed) } else { Ok(()) };
    check_open()?;
    if reader.get_status()?.has_gap {
        return Err(Error::GapNotAccepted);
    }
    let garbage = database.query("select * from keelog.list_garbage()", Vec::new())?;
    let (mut vacuumed, steps) = (Vacuumed::default(), garbage.chunks(SESSIONS_PER_STEP));
    let step_count = steps.len() as u64;
    for (index, rows) in steps.enumerate() {
        progress(index as u64, step_count + 1);
        let (mut ids, mut names, mut kept_seqs) =
            (Vec::<i64>::new(), Vec::new(), Vec::<i64>::new());
        for row in rows {
            let (name, kept_seq): (Option<String>, _) =
                (database.get(row, "name")?, database.get(row, "kept_seq")?);
            vacuumed.kept_for_forks.extend(name.clone().filter(|_| kept_seq > 0));
            ids.push(database.get(row, "session_id")?);
            names.push(name);
            kept_seqs.push(kept_seq);
        }
        loop {
            check_open()?;
            let parameters = parameters![ids.clone() => INT8_ARRAY, names.clone() => TEXT_ARRAY, kept_seqs.clone() => INT8_ARRAY];
            let removed =
                database.query("select keelog.remove_garbage($1, $2, $3) as bytes", parameters)?;
            let Some(bytes) =
                database.get::<Option<i64>>(database.get_first(&removed)?, "bytes")?
            else {
                break;
            };
            vacuumed.bytes_removed += bytes.cast_unsigned();
        }
    }
    progress(step_count + 1, step_count + 1);
    vacuumed.kept_for_forks.sort_unstable();
    Ok(vacuumed)
}
