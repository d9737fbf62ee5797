//! Checks that a database can hold a log, and creates its tables.

use super::database::Database;
use crate::error::{Result, StorageError};

const SCHEMA_VERSION: i32 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SchemaState {
    Absent,
    /// A backup into it has begun, and has not finished.
    Incomplete,
    Complete,
}

impl Database {
    /// Fails unless this release can use the server, and the tables if they exist.
    pub(super) fn get_schema_state(&self) -> Result<SchemaState> {
        let sql =
            "select getdatabaseencoding()::text as encoding, pg_is_in_recovery() as is_standby,
            to_regclass('keelog.metadata') is not null as has_tables";
        let (rows, location) = (self.query_once(sql, Vec::new())?, &self.config.location);
        let server = self.get_first(&rows)?;
        let (encoding, shown): (&str, _) = (self.get(server, "encoding")?, location.display());
        if encoding != "UTF8" {
            return Err(StorageError::WrongEncoding(format!("{shown} uses {encoding}")).into());
        }
        if self.get(server, "is_standby")? {
            return Err(StorageError::ReadOnlyDatabase(format!("{shown} is a replica")).into());
        }
        if !self.get::<bool>(server, "has_tables")? {
            return Ok(SchemaState::Absent);
        }

        let rows = self.query_once("select * from keelog.metadata", Vec::new())?;
        let metadata = self.get_first(&rows)?;
        let version: i32 = (self.get(metadata, "schema_version"))
            .map_err(|_| self.build_not_a_log_error("its table named metadata is not keelog's"))?;
        if version > SCHEMA_VERSION {
            let (path, version) = (location.clone(), version.cast_unsigned());
            return Err(StorageError::NewerFormat { path, version }.into());
        }
        let sql = "select where keelog.get_metadata_oid() = 'keelog.metadata'::regclass";
        if self.query_once(sql, Vec::new())?.is_empty() {
            return Err(self.build_not_a_log_error("its schema was renamed; restore the old name"));
        }
        let is_complete = self.get(metadata, "is_complete")?;
        Ok(if is_complete { SchemaState::Complete } else { SchemaState::Incomplete })
    }

    /// Fails unless the schema holds a whole log. With `may_create`, an absent one is created.
    pub(super) fn open_schema(&self, may_create: bool) -> Result<()> {
        let mut state = self.get_schema_state()?;
        if may_create && state == SchemaState::Absent {
            state = self.create_schema(SchemaState::Complete)?;
        }
        Err(self.build_not_a_log_error(match state {
            SchemaState::Complete => return Ok(()),
            SchemaState::Incomplete => "a backup into it has not finished",
            SchemaState::Absent => "the schema has no keelog tables",
        }))
    }

    /// Creates the tables in one transaction, unless another worker does. Returns their state.
    pub(super) fn create_schema(&self, state: SchemaState) -> Result<SchemaState> {
        let (schema, is_complete) = (&self.config.schema, state == SchemaState::Complete);
        // CREATE SCHEMA IF NOT EXISTS needs a privilege on the database even if it does exist.
        let script = format!(
            "select pg_advisory_xact_lock(hashtext('keelog'), hashtext('{schema}'));
            do $$ begin
                if not exists (select from pg_namespace where nspname = '{schema}') then
                    create schema \"{schema}\";
                end if;
            end $$;
            {}\n{}
            update keelog.metadata set is_complete = {is_complete};",
            include_str!("tables.sql"),
            include_str!("functions.sql"),
        );
        let created = self.execute_script(script)?;
        match self.get_schema_state()? {
            SchemaState::Absent => Ok(created.map(|()| SchemaState::Absent)?),
            state => Ok(state),
        }
    }

    /// Fails if the role lacks a privilege that a later commit would need.
    pub(super) fn check_write_privileges(&self) -> Result<()> {
        let sql = "select format('%s on %s', privilege, name) as missing
            from unnest(array['keelog.metadata', 'keelog.workers', 'keelog.receipts',
                    'keelog.sessions', 'keelog.events', 'keelog.tombstones']) name,
                unnest(array['SELECT', 'INSERT', 'UPDATE', 'DELETE']) privilege
            where not has_table_privilege(name, privilege) limit 1";
        let Some(row) = self.query_once(sql, Vec::new())?.pop() else { return Ok(()) };
        let (location, missing) =
            (self.config.location.display(), self.get::<&str>(&row, "missing")?);
        Err(StorageError::MissingPrivilege(format!("{location}: the role needs {missing}")).into())
    }
}
