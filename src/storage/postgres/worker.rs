//! A writer's row in `workers`, and the tasks that send its heartbeats and its commits.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use event_listener::EventListener;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio_postgres::types::Type;

use super::database::Database;
use super::fault::Fault;
use super::group::OperationKind;
use super::pool::{Parameter, Pool};
use super::queue::Queue;
use crate::error::{AtPath, Result};
use crate::fs::{self, Disk};
use crate::runtime::{CommitOutcome, CommitQueue};

const HEARTBEATS_PER_TIMEOUT: u32 = 5;
const MIN_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);
/// How soon a subscription sees another worker's commit.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct Worker {
    pub database: Arc<Database>,
    pub queue: Arc<Queue>,
    /// `None` once the log is closed.
    tasks: Mutex<Option<Tasks>>,
    is_poll_timer_set: Arc<AtomicBool>,
}

struct Tasks {
    commits: JoinHandle<()>,
    heartbeats: JoinHandle<()>,
    /// Dropping it makes `heartbeats` close the worker's row, and end.
    stop_signal: oneshot::Sender<()>,
}

impl Worker {
    pub(super) fn start(database: Database, disk: &dyn Disk) -> Result<Self> {
        let config = database.config.clone();
        let random = fs::generate_random(disk).at("get random bytes for", &config.location)?;
        let queue =
            Arc::new(Queue::new(i64::from_le_bytes(random).saturating_abs(), database.timeout));
        // Its own connection, so that no commit or read delays a heartbeat.
        let heartbeat = Heartbeat { pool: Pool::new(&config, 1), queue: queue.clone() };
        let heartbeat = database.run(heartbeat.register(database.timeout))??;
        let (stop_signal, stopped) = oneshot::channel();
        let tasks = Tasks {
            commits: database.spawn(queue.clone().send_groups(Pool::new(&config, 1)))?,
            heartbeats: database.spawn(heartbeat.repeat_until(stopped))?,
            stop_signal,
        };
        let (database, tasks) = (database.into(), Some(tasks).into());
        Ok(Worker { database, queue, tasks, is_poll_timer_set: Arc::default() })
    }

    /// Stores the accepted commits, and ends the worker's leases.
    pub(super) fn close(&self) -> Result<()> {
        self.database.check_process()?;
        let mut tasks = self.tasks.lock();
        let Some(Tasks { commits, heartbeats, stop_signal }) = tasks.take() else { return Ok(()) };
        let applied = self.queue.push(OperationKind::Close)?.wait();
        commits.abort();
        drop(stop_signal);
        _ = self.database.run(heartbeats)?;
        self.queue.progress.notify(usize::MAX);
        applied.map(drop)
    }
}

struct Heartbeat {
    pool: Pool,
    queue: Arc<Queue>,
}

impl Heartbeat {
    async fn register(self, timeout: Duration) -> Result<Self, Fault> {
        self.pool.query("select keelog.remove_workers(null)", &[], timeout).await?;
        self.send(timeout).await.map(|()| self)
    }

    async fn send(&self, timeout: Duration) -> Result<(), Fault> {
        let config = &self.pool.config;
        let parameters: [Parameter<'_>; _] = [
            (&self.queue.worker_id, Type::INT8),
            (&whoami::hostname().unwrap_or_default(), Type::TEXT),
            (&i64::from(std::process::id()), Type::INT8),
            (&config.lease_timeout.as_secs_f64(), Type::FLOAT8),
            (&config.trusts_timeline, Type::BOOL),
        ];
        let sql = "select where keelog.send_heartbeat($1, $2, $3, $4, $5)";
        let has_gap = !self.pool.query(sql, &parameters, timeout).await?.is_empty();
        self.queue.has_gap.store(has_gap, SeqCst);
        Ok(())
    }

    /// A failure is ignored: if it lasts, the leases expire, and a commit reports that.
    async fn repeat_until(self, mut stopped: oneshot::Receiver<()>) {
        let interval = self.pool.config.lease_timeout / HEARTBEATS_PER_TIMEOUT;
        let timeout = interval.max(MIN_HEARTBEAT_TIMEOUT);
        while tokio::time::timeout(interval, &mut stopped).await.is_err() {
            _ = self.send(timeout).await;
        }
        let parameters: [Parameter<'_>; _] = [(&self.queue.worker_id, Type::INT8)];
        _ = self.pool.query("select keelog.remove_workers($1)", &parameters, timeout).await;
    }
}

/// For subscriptions. Each commit has a queue of its own, its [`Reply`](super::reply::Reply).
impl CommitQueue for Worker {
    fn poll_outcome(&self, _: u64) -> Option<CommitOutcome> {
        None
    }

    fn wait_for_outcome(&self, _: u64) -> CommitOutcome {
        unreachable!("no commit names this queue")
    }

    fn flush_in_background(self: Arc<Self>) {}

    fn listen(&self) -> EventListener {
        let listener = self.queue.progress.listen();
        let (queue, is_timer_set) = (self.queue.clone(), self.is_poll_timer_set.clone());
        if !is_timer_set.swap(true, SeqCst) {
            _ = self.database.spawn(async move {
                tokio::time::sleep(POLL_INTERVAL).await;
                is_timer_set.store(false, SeqCst);
                queue.progress.notify(usize::MAX);
            });
        }
        listener
    }

    fn is_closed(&self) -> bool {
        self.database.check_process().is_ok() && self.tasks.lock().is_none()
    }

    fn check_health(&self) -> Result<()> {
        self.database.check_process()
    }
}
