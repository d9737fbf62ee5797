//! Copies a log of any back end into a new schema.

use std::collections::BTreeMap;
use std::path::Path;

use super::backend::PostgresBackend;
use super::database::Database;
use super::rows::UNKNOWN_GENERATION;
use super::schema::SchemaState;
use crate::error::{Result, StorageError};
use crate::event::Event;
use crate::event::codec::SessionSnapshot;
use crate::storage::backend::{
    Backend, Commit, CommitKind, Durability, LeaseCondition, SessionWrite,
};
use crate::storage::copy::{Destination, copy_log};
use crate::storage::metadata::{SessionName, SessionVersion};
use crate::storage::options::StorageOptions;
use crate::storage::reader::BackendReader;
use crate::storage::reports::{Backup, Progress};

/// The copy cannot be opened until it is complete. One that was interrupted is replaced.
pub(crate) fn restore(
    source: &(dyn BackendReader + 'static),
    destination: &Path,
    progress: Progress<'_>,
) -> Result<Backup> {
    let options = &StorageOptions::default();
    let database = Database::new(destination, options.leader_timeout)?;
    let state = match database.get_schema_state()? {
        SchemaState::Absent => database.create_schema(SchemaState::Incomplete)?,
        state => state,
    };
    let build_exists_error = |location: &Path| StorageError::AlreadyExists(location.into()).into();
    if state == SchemaState::Complete {
        return Err(build_exists_error(&database.config.location));
    }
    let mut backend = PostgresBackend::start(database, options)?;
    let database = backend.reader.database.clone();
    // Of two backups that start together, at least one sees the other's worker.
    let sql = "select from keelog.metadata where not is_complete and (select count(*) from keelog.live_workers) = 1";
    if database.query(sql, Vec::new())?.is_empty() {
        return Err(build_exists_error(&database.config.location));
    }
    database.execute_script(
        "delete from keelog.events; delete from keelog.sessions; delete from keelog.tombstones"
            .into(),
    )??;

    let backup = copy_log(source, &mut backend, progress)?;
    let mark_gap = if backup.has_gap { "select keelog.mark_gap();" } else { "" };
    database.execute_script(format!(
        "set local synchronous_commit = on; {mark_gap} update keelog.metadata set is_complete = true"
    ))??;
    backend.close().map(|()| backup)
}

impl PostgresBackend {
    fn commit(
        &self,
        mut writes: Vec<SessionWrite<'_>>,
        kind: CommitKind<'_>,
        events: &[(&Event<'_>, &SessionSnapshot)],
    ) -> Result<()> {
        self.append(&mut writes, &Commit { kind, events, durability: Durability::Immediate })?
            .wait()
    }
}

fn build_write(name: &str, last_seq: u64) -> SessionWrite<'_> {
    let version = SessionVersion::Live { generation: UNKNOWN_GENERATION.into(), last_seq };
    SessionWrite { name, lease: LeaseCondition::Free, version, last_seq }
}

impl Destination for PostgresBackend {
    fn write_events(&mut self, events: Vec<(Event<'static>, SessionSnapshot)>) -> Result<()> {
        let events = Vec::from_iter(events.iter().map(|(event, snapshot)| (event, snapshot)));
        let mut writes = BTreeMap::new();
        for (event, snapshot) in &events {
            let stored_seq = if snapshot.is_first_record(event) { 0 } else { event.seq - 1 };
            writes
                .entry(&*event.session)
                .or_insert_with(|| build_write(&event.session, stored_seq));
        }
        self.commit(writes.into_values().collect(), CommitKind::Import, &events)
    }

    fn delete_session(&mut self, name: &SessionName, last_seq: u64) -> Result<()> {
        self.commit(vec![build_write(name, last_seq)], CommitKind::Delete, &[])
    }
}
