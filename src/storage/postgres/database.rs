//! Blocking queries, run by a thread that has its own tokio runtime, so that the caller needs none.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::task::coop::unconstrained;
use tokio_postgres::Row;
use tokio_postgres::types::{FromSql, ToSql, Type};

use super::config::Config;
use super::fault::Fault;
use super::pool::{Parameter, Pool};
use crate::error::{AtPath, Error, Result, StorageError};

const READ_CONNECTION_COUNT: usize = 4;
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(50);

pub(super) type OwnedParameter = (Box<dyn ToSql + Send + Sync>, Type);

/// Builds the parameters of [`Database::query`] from `value => TYPE` pairs.
macro_rules! parameters {
    ($($value:expr => $type:ident),* $(,)?) => {
        vec![$((Box::new($value) as _, tokio_postgres::types::Type::$type)),*]
    };
}
pub(super) use parameters;

pub(super) struct Database {
    pub config: Arc<Config>,
    /// How long a call waits for a server that does not answer.
    pub timeout: Duration,
    pid: u32,
    /// `None` only while this is dropped.
    thread: Option<RuntimeThread>,
}

struct RuntimeThread {
    pool: Arc<Pool>,
    runtime: Handle,
    /// The thread ends when this is dropped.
    _stop_signal: oneshot::Sender<()>,
}

impl Database {
    pub(super) fn new(location: &Path, timeout: Duration) -> Result<Self> {
        let config = Arc::new(Config::parse(location)?);
        let start_thread = || {
            let (runtime, (sender, receiver)) =
                (Builder::new_current_thread().enable_all().build()?, oneshot::channel());
            let (handle, pool) =
                (runtime.handle().clone(), Pool::new(&config, READ_CONNECTION_COUNT));
            let builder = std::thread::Builder::new().name("keelog-postgres".into());
            builder.spawn(move || _ = runtime.block_on(receiver))?;
            std::io::Result::Ok(RuntimeThread {
                pool: pool.into(),
                runtime: handle,
                _stop_signal: sender,
            })
        };
        let thread = Some(start_thread().at("start a thread for", &config.location)?);
        Ok(Database { config, timeout, pid: std::process::id(), thread })
    }

    /// Fails in a forked child, which has the connections' sockets and not their thread.
    pub(super) fn check_process(&self) -> Result<()> {
        self.get_thread().map(drop)
    }

    fn get_thread(&self) -> Result<&RuntimeThread> {
        let thread = self.thread.as_ref().filter(|_| self.pid == std::process::id());
        Ok(thread.ok_or(StorageError::Inherited)?)
    }

    pub(super) fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> Result<JoinHandle<T>> {
        Ok(self.get_thread()?.runtime.spawn(task))
    }

    /// Runs `task` on the runtime's thread, and waits for it.
    pub(super) fn run<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> Result<T> {
        // Within a task of the caller's runtime, its exhausted budget would make this wait for ever.
        Ok(block_on(unconstrained(self.spawn(task)?)).map_err(|_| StorageError::Closed)?)
    }

    /// Runs a statement that is safe to repeat, and repeats it until the timeout while that may help.
    pub(super) fn query(&self, sql: &str, parameters: Vec<OwnedParameter>) -> Result<Vec<Row>> {
        self.query_with_retries(sql, parameters, self.timeout)
    }

    /// Runs a statement with no retry, so that opening a log fails quickly.
    pub(super) fn query_once(
        &self,
        sql: &str,
        parameters: Vec<OwnedParameter>,
    ) -> Result<Vec<Row>> {
        self.query_with_retries(sql, parameters, Duration::ZERO)
    }

    fn query_with_retries(
        &self,
        sql: &str,
        parameters: Vec<OwnedParameter>,
        retry_timeout: Duration,
    ) -> Result<Vec<Row>> {
        let (pool, sql, timeout) = (self.get_thread()?.pool.clone(), sql.to_owned(), self.timeout);
        Ok(self.run(async move {
            let parameters: Vec<Parameter<'_>> =
                parameters.iter().map(|(value, kind)| (&**value as _, kind.clone())).collect();
            let start = Instant::now();
            loop {
                match pool.query(&sql, &parameters, timeout).await {
                    Err(fault) if fault.is_transient && start.elapsed() < retry_timeout => {
                        tokio::time::sleep(RETRY_DELAY).await;
                    }
                    result => return result,
                }
            }
        })??)
    }

    /// See [`Pool::execute_script`].
    pub(super) fn execute_script(&self, sql: String) -> Result<Result<(), Fault>> {
        let (pool, timeout) = (self.get_thread()?.pool.clone(), self.timeout);
        self.run(async move { pool.execute_script(&sql, timeout).await })
    }

    /// Returns a column of `row`. A table that was altered by hand gives an error.
    pub(super) fn get<'a, T: FromSql<'a>>(&self, row: &'a Row, column: &str) -> Result<T> {
        let location = self.config.location.display();
        let build_error = |error| StorageError::DatabaseFailed(format!("{location}: {error}"));
        Ok(row.try_get(column).map_err(build_error)?)
    }

    /// As [`get`](Self::get), for a `bigint` that is not negative.
    pub(super) fn get_u64(&self, row: &Row, column: &str) -> Result<u64> {
        self.get(row, column).map(i64::cast_unsigned)
    }

    /// Returns the first row, which a table of metadata always has.
    pub(super) fn get_first<'a>(&self, rows: &'a [Row]) -> Result<&'a Row> {
        rows.first().ok_or_else(|| self.build_not_a_log_error("its metadata table is empty"))
    }

    pub(super) fn build_not_a_log_error(&self, why: &'static str) -> Error {
        StorageError::NotALog { path: self.config.location.clone(), why }.into()
    }

    pub(super) fn build_damage_error(&self, what: impl std::fmt::Display) -> Error {
        StorageError::DamagedRow(format!("{}: {what}", self.config.location.display())).into()
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        if self.check_process().is_err() {
            // Dropping it would lock and wake the parent's runtime.
            std::mem::forget(self.thread.take());
        }
    }
}
