//! Connections, each of which runs one statement at a time.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{AsyncMessage, Client, Row};

use super::config::Config;
use super::fault::Fault;

pub(super) type Parameter<'a> = (&'a (dyn ToSql + Sync), Type);

pub(super) struct Pool {
    pub config: Arc<Config>,
    idle_clients: Mutex<Vec<Connection>>,
    permits: Semaphore,
}

/// Dropping it closes the socket, even while a statement is unanswered.
struct Connection {
    client: Client,
    task: tokio::task::AbortHandle,
    is_idle: bool,
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !self.is_idle {
            self.task.abort();
        }
    }
}

impl Pool {
    pub(super) fn new(config: &Arc<Config>, size: usize) -> Self {
        Pool {
            config: config.clone(),
            idle_clients: Mutex::default(),
            permits: Semaphore::new(size),
        }
    }

    /// Runs one statement as one transaction. `keelog.` in `sql` stands for the log's schema. It
    /// names no prepared statement, which PgBouncer's transaction mode would lose.
    pub(super) async fn query(
        &self,
        sql: &str,
        parameters: &[Parameter<'_>],
        timeout: Duration,
    ) -> Result<Vec<Row>, Fault> {
        let sql = self.qualify(sql);
        self.with_client(timeout, async |client| client.query_typed(&sql, parameters).await).await
    }

    /// Runs several statements as one transaction.
    pub(super) async fn execute_script(&self, sql: &str, timeout: Duration) -> Result<(), Fault> {
        let sql = self.qualify(sql);
        self.with_client(timeout, async |client| client.batch_execute(&sql).await).await
    }

    /// Fails unless a connection is open, or can be opened.
    pub(super) async fn check_connection(&self, timeout: Duration) -> Result<(), Fault> {
        self.with_client(timeout, async |_| Ok(())).await
    }

    fn qualify(&self, sql: &str) -> String {
        sql.replace("keelog.", &format!("\"{}\".", self.config.schema))
    }

    async fn with_client<T>(
        &self,
        timeout: Duration,
        operation: impl AsyncFnOnce(&Client) -> Result<T, tokio_postgres::Error>,
    ) -> Result<T, Fault> {
        let location = &self.config.location;
        let attempt = async {
            let _permit = self.permits.acquire().await;
            let idle = std::iter::from_fn(|| self.idle_clients.lock().pop())
                .find(|connection| !connection.client.is_closed());
            let mut connection = match idle {
                Some(connection) => connection,
                None => Box::pin(self.connect()).await?,
            };
            connection.is_idle = false;
            let result = operation(&connection.client).await;
            let value = result.map_err(|error| Fault::from_error(location, &error))?;
            connection.is_idle = true;
            self.idle_clients.lock().push(connection);
            Ok(value)
        };
        let result = tokio::time::timeout(timeout, attempt).await;
        result.unwrap_or_else(|_| Err(Fault::from_timeout(location, timeout)))
    }

    async fn connect(&self) -> Result<Connection, Fault> {
        let Config { connection: settings, fallback_ssl_mode, .. } = &*self.config;
        match (self.connect_with(settings).await, fallback_ssl_mode) {
            (Err(fault), Some(mode)) if fault.may_depend_on_tls() => {
                let fallback = self.connect_with(settings.clone().ssl_mode(*mode)).await;
                fallback.map_err(|second| if second.may_depend_on_tls() { fault } else { second })
            }
            (result, _) => result,
        }
    }

    async fn connect_with(&self, settings: &tokio_postgres::Config) -> Result<Connection, Fault> {
        let Config { location, tls, .. } = &*self.config;
        // tokio-postgres limits only the TCP handshake, and libpq the whole login.
        let timeout = settings.get_connect_timeout().map_or(Duration::MAX, |timeout| {
            timeout.saturating_mul(settings.get_hosts().len() as u32)
        });
        let (client, mut socket) = tokio::time::timeout(timeout, settings.connect(tls.clone()))
            .await
            .map_err(|_| Fault::from_timeout(location, timeout))?
            .map_err(|error| Fault::from_error(location, &error))?;
        let task = tokio::spawn(async move {
            while let Some(Ok(message)) = poll_fn(|context| socket.poll_message(context)).await {
                // A cancelled wait for a synchronous standby succeeds with only this warning. Closing
                // the connection makes the commit's outcome unknown, so that it is resolved.
                if matches!(message, AsyncMessage::Notice(it) if it.file() == Some("syncrep.c")) {
                    break;
                }
            }
        });
        Ok(Connection { client, task: task.abort_handle(), is_idle: false })
    }
}
