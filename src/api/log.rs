//! `Log`: the writer's handle.

use std::marker::PhantomData;
use std::path::Path;
use std::sync::Arc;

use smallvec::SmallVec;

use super::options::Options;
use super::reader::{History, Reader};
use super::recovery::Recovery;
use crate::engine::{Ack, Engine, ValidationMode};
use crate::error::Result;
use crate::event::Event;
use crate::recovery::Plan;
use crate::runtime::{Async, Blocking, Io, Pending, PendingCommit, Scope, Turn, Workload};
use crate::storage::{self, Durability, LeaseCondition, SessionName};

/// A log that is open for writing. Clones share it, across threads too; it closes when the last
/// handle to it is dropped.
///
/// `Log` blocks; `Log<Async>` has the same methods, and returns futures. Sessions, runs and calls
/// follow the log that they came from.
///
/// ```
/// use keelog::{Log, Mode};
///
/// # let dir = tempfile::tempdir()?;
/// # let path = dir.path().join("agent.keelog");
/// let (log, recovery) = Log::open(&path)?;
/// assert!(recovery.interrupted().is_empty());
///
/// let run = log.session("order-17")?.start_run()?;
/// run.user_message("Refund order 17")?;
/// let call = run.tool_call("c1", "refund", 17)?;
/// let receipt = call.execute(Mode::Idempotent, |op| Ok(format!("receipt for {}", op.id())))?;
/// run.reply("Refunded.")?;
/// run.finish()?;
/// assert_eq!(log.history("order-17")?.len(), 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Log<I: Io = Blocking> {
    pub(crate) engine: Arc<Engine>,
    pub(super) durability: Durability,
    pub(super) io: PhantomData<I>,
}

impl Options {
    /// [`Log::open`], with these options.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<(Log, Recovery)> {
        let backend = storage::open(path.as_ref(), &self.storage)?;
        let engine = Arc::new(Engine::new(
            backend,
            self.storage.disk.clone(),
            self.max_retries,
            self.cache_bytes,
        ));
        let log = Log { engine, durability: Durability::Immediate, io: PhantomData };
        let recovery = log.reader().recovery()?;
        Ok((log, recovery))
    }

    /// [`Log::open_async`], with these options.
    pub fn open_async(&self, path: impl AsRef<Path>) -> Pending<(Log<Async>, Recovery)> {
        let (options, path) = (self.clone(), path.as_ref().to_owned());
        let open = move || options.open(path).map(|(log, recovery)| (log.with_io(), recovery));
        Pending::spawn(Workload::Blocking, Turn::default(), || Pending::ready(open()))
    }
}

impl Log {
    /// Opens the log in the directory `path`, or creates it. The tail has been checked, and each
    /// interrupted session planned, when this returns; all that it reports is durable. Any number
    /// of processes can open one log. With a `postgres://` URL as `path`, they can be on any machine.
    ///
    /// # Errors
    ///
    /// A [`StorageError`](crate::StorageError): `NotALog`, `NewerFormat`, `Locked` and `Damaged`
    /// each leave the directory as it was.
    pub fn open(path: impl AsRef<Path>) -> Result<(Log, Recovery)> {
        Options::new().open(path)
    }

    /// As [`open`](Self::open), for async code.
    pub fn open_async(path: impl AsRef<Path>) -> Pending<(Log<Async>, Recovery)> {
        Options::new().open_async(path)
    }

    /// Validates and queues a batch as [`append`](Self::append) does, and leaves the wait for the disk
    /// to the caller, who can queue more meanwhile. Batches are stored in the order of these calls.
    pub fn queue(&self, batch: &mut [Event<'_>]) -> Result<Pending<Vec<Ack>>> {
        let sessions = list_sessions(batch);
        self.wait_for_predecessors(Scope::Write(&sessions))?;
        drop(sessions);
        Pending::from_commit(self.engine.queue(batch, |_| LeaseCondition::Free)).accepted()
    }
}

impl<I: Io> Log<I> {
    /// The same log, with methods that block or that return futures.
    pub fn with_io<J: Io>(&self) -> Log<J> {
        Log { engine: self.engine.clone(), durability: self.durability, io: PhantomData }
    }

    /// The same log, with appends that return before they are durable: a crash may lose those
    /// since the last [`sync`](Self::sync). Dispatches, retries and responses still wait.
    pub fn buffered(&self) -> Self {
        Log { durability: Durability::Buffered, ..self.with_io() }
    }

    /// Makes all that has been appended durable.
    pub fn sync(&self) -> I::Out<()> {
        let sync = |log: &Self, _: &mut [Event<'_>]| Ok((log.engine.backend.sync()?, ()));
        I::out(self.submit(self, Scope::Log, &mut [], false, sync))
    }

    /// Appends events as one batch: all of them or none. They may be of any sessions that have no
    /// live [`Session`](crate::Session) handle.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// # let (log, _) = keelog::Log::open(dir.path().join("log"))?;
    /// let line = r#"{"session":"s","run":"r1","id":"m1","type":"user_message","content":"Hi"}"#;
    /// assert!(!log.append([keelog::Event::parse(line)?])?[0].duplicate);
    /// assert!(log.append([keelog::Event::parse(line)?])?[0].duplicate);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn append<'e>(&self, batch: impl AsMut<[Event<'e>]>) -> I::Out<Vec<Ack>> {
        self.store_batch(batch, ValidationMode::Strict)
    }

    /// Stores whole new sessions as one batch, exactly as given: nothing is filled in, and a
    /// broken history is kept so that it can be examined. An existing session is never touched.
    pub fn import<'e>(&self, sessions: impl AsMut<[Event<'e>]>) -> I::Out<Vec<Ack>> {
        self.store_batch(sessions, ValidationMode::Import)
    }

    fn store_batch<'e>(
        &self,
        mut batch: impl AsMut<[Event<'e>]>,
        mode: ValidationMode<'static>,
    ) -> I::Out<Vec<Ack>> {
        let batch = batch.as_mut();
        // Usually one session, so the names are copied: `batch` is borrowed mutably below.
        let names: SmallVec<SessionName, 1> =
            list_sessions(batch).into_iter().map(Into::into).collect();
        let names: SmallVec<&str, 1> = names.iter().map(|name| &**name).collect();
        let may_read = I::IS_ASYNC
            && self.engine.check_process().is_ok()
            && !self.engine.can_validate_from_memory(batch);
        let append = move |log: &Self, batch: &mut [Event<'_>]| {
            log.engine.append(batch, mode, log.durability)
        };
        I::out(self.submit(self, Scope::Write(&names), batch, may_read, append))
    }

    /// A reader that always sees all that this log has appended. Its methods block.
    pub fn reader(&self) -> Reader {
        Reader(self.engine.reader.clone(), self.engine.holders.clone())
    }

    /// See [`Reader::plan`].
    pub fn plan(&self, session: &str) -> I::Out<Plan> {
        let name = session.to_owned();
        self.read(Scope::Read(session), move |reader| reader.plan(&name))
    }

    /// See [`Reader::history`].
    pub fn history(&self, session: &str) -> I::Out<History> {
        let name = session.to_owned();
        self.read(Scope::Read(session), move |reader| reader.history(&name))
    }

    /// The interrupted sessions as they are now, with fresh plans.
    pub fn recovery(&self) -> I::Out<Recovery> {
        self.read(Scope::Log, Reader::recovery)
    }

    /// Takes responsibility for whatever a gap may have lost, so that tools can run again.
    /// Calls that the gap made `indeterminate` stay so. Earlier plans are stale afterwards.
    pub fn accept_gap(&self, note: &str) -> I::Out<()> {
        let note = note.to_owned();
        self.execute(Scope::Log, move |log| log.engine.accept_gap(&note))
    }

    /// Syncs, marks a clean close and releases the lock, for every handle to this log. Dropping
    /// the last handle does the same, but blocks, and cannot report an error. A change that is
    /// still under way on another thread, its future dropped or not, counts as a handle.
    pub fn close(&self) -> I::Out<()> {
        self.execute(Scope::Log, |log| log.engine.backend.close())
    }

    /// Calls `stage`, which must not wait for its commit, with `handle` and `events`. That happens
    /// at once, unless this is an async handle and it `may_read` or must follow another operation.
    #[inline(always)]
    pub(super) fn submit<H: Clone + Send + 'static, T: Send + 'static>(
        &self,
        handle: &H,
        scope: Scope<'_>,
        events: &mut [Event<'_>],
        may_read: bool,
        stage: impl FnOnce(&H, &mut [Event<'_>]) -> Result<(PendingCommit, T)> + Send + 'static,
    ) -> Pending<T> {
        Pending::try_start(|| {
            if !I::IS_ASYNC {
                self.wait_for_predecessors(scope)?;
            } else if may_read || self.find_predecessors(scope)?.is_some() {
                let handle = handle.clone();
                let mut events = Vec::from_iter(events.iter().cloned().map(Event::into_owned));
                return Ok(self.start(scope, Workload::Blocking, move || {
                    Pending::from_commit(stage(&handle, &mut events))
                }));
            }
            Ok(Pending::from_commit(stage(handle, events)))
        })
    }

    /// Runs `work`, which may block. It must call no public method on the sessions that it writes,
    /// since that would wait for `work` itself.
    pub(super) fn execute<T: Send + 'static>(
        &self,
        scope: Scope<'_>,
        work: impl FnOnce(Log) -> Result<T> + Send + 'static,
    ) -> I::Out<T> {
        let log = self.with_io();
        I::out(self.start(scope, Workload::Blocking, move || Pending::ready(work(log))))
    }

    /// Runs `work`, which only reads, and so does not keep the log open.
    pub(crate) fn read<T: Send + 'static>(
        &self,
        scope: Scope<'_>,
        work: impl FnOnce(&Reader) -> Result<T> + Send + 'static,
    ) -> I::Out<T> {
        let reader = self.reader();
        I::out(self.start(scope, Workload::Reading, move || Pending::ready(work(&reader))))
    }

    /// Runs `work` after the earlier operations in `scope`: for an async handle, on the thread pool.
    fn start<T: Send + 'static>(
        &self,
        scope: Scope<'_>,
        workload: Workload,
        work: impl FnOnce() -> Pending<T> + Send + 'static,
    ) -> Pending<T> {
        Pending::try_start(|| {
            if !I::IS_ASYNC {
                return self.wait_for_predecessors(scope).map(|()| work());
            }
            self.engine.check_process()?;
            Ok(Pending::spawn(workload, self.engine.sequencer.enqueue(scope), work))
        })
    }

    fn find_predecessors(&self, scope: Scope<'_>) -> Result<Option<Turn>> {
        self.engine.check_process().map(|()| self.engine.sequencer.find_predecessors(scope))
    }

    fn wait_for_predecessors(&self, scope: Scope<'_>) -> Result<()> {
        if let Some(turn) = self.find_predecessors(scope)? {
            futures_lite::future::block_on(turn.wait());
        }
        Ok(())
    }
}

/// Returns the session of each event, without consecutive repeats.
fn list_sessions<'a>(batch: &'a [Event<'_>]) -> SmallVec<&'a str, 1> {
    batch.chunk_by(|a, b| a.session == b.session).map(|events| &*events[0].session).collect()
}

impl<I: Io> std::fmt::Debug for Log<I> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Log").field(&self.engine.reader.get_location()).finish()
    }
}
