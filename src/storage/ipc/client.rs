//! Sends requests to whichever process is the leader, and becomes that if there is none.
//!
//! A thread that waits for an answer reads the socket itself, for all, while the others sleep. A
//! background thread does so for requests that no thread waits for.

use std::hash::BuildHasher;
use std::io::Write;
use std::net::Shutdown;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use event_listener::{Event, Listener};
use parking_lot::Mutex;

use super::connection::{Connection, Received, Stream};
use super::holder::HolderLock;
use super::host::Host;
use super::outbox::{FailedCommit, Outbox, Reply};
use super::protocol::{NO_REQUEST, Request, Response, WireError, encode_frame};
use crate::error::{Error, Result, StorageError};
use crate::fs;
use crate::storage::backend::Backend;
use crate::storage::file::wal::{LogDir, WriterLock};
use crate::storage::options::StorageOptions;

const RETRY_INTERVAL: Duration = Duration::from_micros(500);
/// How long an answer that nobody needs may stay unread.
const DRAIN_DELAY: Duration = Duration::from_millis(10);
const EPOCH_COUNT: usize = 256;

#[derive(Default)]
pub(super) struct State {
    pub outbox: Outbox,
    /// `None` between two leaders.
    stream: Option<Stream>,
}

/// What only the thread that reads touches.
#[derive(Default)]
struct Receiver {
    connection: Option<Connection>,
    holder: Option<HolderLock>,
    /// The leader, after a takeover. This process stays its client.
    host: Option<Host>,
}

pub(super) struct Client {
    pub dir: LogDir,
    options: StorageOptions,
    fork_count: u64,
    /// Held while a frame is written, so that requests arrive in the order of their ids.
    pub state: Mutex<State>,
    receiver: Mutex<Receiver>,
    /// Notified after each read.
    pub progress: Event,
    /// Notified when the leader tells a subscriber of a commit, and at a failure or a close.
    pub commits: Event,
    /// By the hash of a session's name: how many of its commits have failed.
    epochs: [AtomicU64; EPOCH_COUNT],
    /// False once the current leader has said so. Only the next can bring a gap.
    pub may_have_gap: AtomicBool,
    failure: OnceLock<Arc<StorageError>>,
    is_closed: AtomicBool,
    background: OnceLock<Option<Thread>>,
    is_drain_due: AtomicBool,
    is_drain_urgent: AtomicBool,
}

impl Client {
    pub(super) fn new(dir: &LogDir, options: &StorageOptions) -> Arc<Self> {
        Arc::new(Client {
            dir: dir.clone(),
            options: options.clone(),
            fork_count: fs::get_fork_count(),
            state: Mutex::default(),
            receiver: Mutex::default(),
            progress: Event::new(),
            commits: Event::new(),
            epochs: [const { AtomicU64::new(0) }; EPOCH_COUNT],
            may_have_gap: true.into(),
            failure: OnceLock::new(),
            is_closed: false.into(),
            background: OnceLock::new(),
            is_drain_due: false.into(),
            is_drain_urgent: false.into(),
        })
    }

    pub(super) fn check_process(&self) -> Result<()> {
        if self.fork_count == fs::get_fork_count() {
            Ok(())
        } else {
            Err(StorageError::Inherited.into())
        }
    }

    pub(super) fn check_health(&self) -> Result<()> {
        self.check_process()?;
        self.failure.get().map_or(Ok(()), |failure| Err(failure.to_repeated().into()))
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    pub(super) fn get_epoch(&self, session: &str) -> &AtomicU64 {
        &self.epochs[foldhash::fast::FixedState::default().hash_one(session) as usize % EPOCH_COUNT]
    }

    /// Queues `request` after all earlier ones.
    pub(super) fn send(&self, request: Request, is_buffered: bool) -> Result<Arc<Reply>> {
        self.check_process()?;
        let mut state = self.state.lock();
        if !matches!(request, Request::Release(_) | Request::Read(_) | Request::ListHolders) {
            self.check_health()?;
        }
        if self.is_closed() {
            return Err(StorageError::Closed.into());
        }
        let (frame, reply) = state.outbox.push(request, is_buffered);
        state.write(&frame);
        Ok(reply)
    }

    /// Blocks for the next answer in `reply`.
    pub(super) fn receive(&self, reply: &Reply) -> Result<Response> {
        self.wait_until(|| !reply.0.lock().is_empty());
        match reply.0.lock().pop_front().expect("it has an answer") {
            Response::Failed(error) => Err(self.convert_error(error)),
            response => Ok(response),
        }
    }

    pub(super) fn call(&self, request: Request) -> Result<Response> {
        self.receive(&*self.send(request, false)?)
    }

    pub(super) fn convert_error(&self, error: WireError) -> Error {
        match (&error, self.check_health()) {
            (WireError::Other(_), Err(failure)) => failure,
            (WireError::Other(_), _) if self.is_closed() => StorageError::Closed.into(),
            _ => error.into_error(&self.dir.path),
        }
    }

    pub(super) fn build_unexpected_error(&self) -> Error {
        WireError::Other("its answer does not fit the request".into()).into_error(&self.dir.path)
    }

    pub(super) fn wait_until(&self, is_done: impl Fn() -> bool) {
        let mut listener = None;
        while !is_done() {
            if let Some(mut receiver) = self.receiver.try_lock() {
                if !is_done() {
                    self.read_answers(&mut receiver);
                }
                drop(receiver);
                self.progress.notify(usize::MAX);
            } else if let Some(listener) = listener.take() {
                Listener::wait(listener);
            } else {
                listener = Some(self.progress.listen());
            }
        }
    }

    fn read_answers(&self, receiver: &mut Receiver) {
        let Err(error) = self.try_read_answers(receiver) else { return };
        self.disconnect(receiver);
        let error = match error {
            Error::Storage(StorageError::LeaderUnresponsive { pid, .. }) => {
                WireError::Unresponsive { pid }
            }
            _ if self.is_closed() => WireError::Other("the log is closed".into()),
            Error::Storage(StorageError::Poisoned(cause)) => self.poison(cause),
            Error::Storage(error) => self.poison(Arc::new(error)),
            other => WireError::from(&other),
        };
        let mut state = self.state.lock();
        state.outbox.orphan_leases();
        for id in Vec::from_iter(state.outbox.list_unanswered().map(|(id, _)| id)) {
            self.answer(&mut state, id, Response::Failed(error.clone()));
        }
    }

    fn poison(&self, failure: Arc<StorageError>) -> WireError {
        let message = self.failure.get_or_init(|| failure).to_string();
        self.commits.notify(usize::MAX);
        WireError::Other(message)
    }

    fn answer(&self, state: &mut State, id: u64, response: Response) {
        state.outbox.answer(id, response, |FailedCommit { sessions, unreported }| {
            sessions.iter().for_each(|session| _ = self.get_epoch(session).fetch_add(1, SeqCst));
            // Later commits must not be acknowledged as if this one were stored.
            if let Some(error) = unreported {
                let message =
                    format!("a buffered append was lost: {}", error.into_error(&self.dir.path));
                self.poison(Arc::new(StorageError::LeaderFailed {
                    path: self.dir.path.to_path_buf(),
                    message,
                }));
            }
        });
    }

    fn try_read_answers(&self, receiver: &mut Receiver) -> Result<()> {
        let Some(connection) = &mut receiver.connection else { return self.reconnect(receiver) };
        let mut may_wait = true;
        loop {
            match connection.receive(&self.dir, std::mem::take(&mut may_wait))? {
                Received::Message(NO_REQUEST, Response::Failed(error)) => {
                    return Err(error.into_error(&self.dir.path));
                }
                Received::Message(NO_REQUEST, _) => _ = self.commits.notify(usize::MAX),
                Received::Message(id, response) => {
                    self.answer(&mut self.state.lock(), id, response)
                }
                Received::Nothing if connection.silence.is_zero() => return Ok(()),
                Received::Nothing => return self.check_silence(connection),
                Received::End => {
                    self.disconnect(receiver);
                    return Ok(());
                }
            }
        }
    }

    /// A long request is no sign of a stopped leader, as long as that answers a ping.
    fn check_silence(&self, connection: &mut Connection) -> Result<()> {
        let mut state = self.state.lock();
        if state.outbox.is_answered_through(u64::MAX) {
            connection.silence = Duration::ZERO;
        } else if connection.silence > self.options.leader_timeout {
            return Err(self.build_unresponsive_error());
        } else {
            let (frame, _) = state.outbox.push(Request::Ping, false);
            state.write(&frame);
        }
        Ok(())
    }

    fn build_unresponsive_error(&self) -> Error {
        WireError::Unresponsive { pid: WriterLock::read_pid(&self.dir) }.into_error(&self.dir.path)
    }

    fn disconnect(&self, receiver: &mut Receiver) {
        receiver
            .connection
            .take()
            .into_iter()
            .for_each(|it| _ = it.stream.shutdown(Shutdown::Both));
        self.state.lock().stream = None;
        self.may_have_gap.store(true, SeqCst);
    }

    /// Uses `connection` if its leader accepts this client.
    pub(super) fn try_connect(&self, connection: Connection) -> Result<bool> {
        self.greet(&mut self.receiver.lock(), connection)
    }

    fn greet(&self, receiver: &mut Receiver, mut connection: Connection) -> Result<bool> {
        let holder = match &mut receiver.holder {
            Some(holder) => holder.relock(&self.dir).map(|()| holder)?,
            none => none.insert(HolderLock::create(&self.dir)?),
        };
        let hello = self.state.lock().outbox.build_hello(&holder.name);
        match connection.greet(&self.dir, &hello, self.options.leader_timeout)? {
            None | Some(Response::Failed(WireError::UnknownHolder)) => return Ok(false),
            Some(Response::Failed(error)) => return Err(error.into_error(&self.dir.path)),
            Some(_) => {}
        }
        let mut state = self.state.lock();
        let frames =
            state.outbox.list_unanswered().flat_map(|(id, request)| encode_frame(id, request));
        let frames = Vec::from_iter(frames);
        state.stream = Some(connection.stream.clone());
        state.write(&frames);
        receiver.connection = Some(connection);
        Ok(true)
    }

    fn reconnect(&self, receiver: &mut Receiver) -> Result<()> {
        let start = Instant::now();
        while !self.is_closed() {
            // A process whose own write has failed stops, as a lone one does.
            receiver
                .host
                .as_ref()
                .map_or(Ok(()), |host| host.leader.backend.subscribe().check_health())
                .inspect_err(|_| receiver.host = None)?;
            let connection = Connection::open(&self.dir, self.options.leader_timeout);
            if connection.map_or(Ok(false), |connection| self.greet(receiver, connection))? {
                return Ok(());
            }
            if receiver.host.is_none() {
                self.check_health()?;
                self.dir.check_not_removed()?;
                match Host::start(&self.dir, &self.options) {
                    Err(Error::Storage(StorageError::Locked { .. })) => {}
                    host => receiver.host = Some(host?).filter(Host::is_serving),
                }
            }
            if start.elapsed() > self.options.leader_timeout {
                return Err(self.build_unresponsive_error());
            }
            thread::sleep(RETRY_INTERVAL);
        }
        Err(StorageError::Closed.into())
    }

    /// Has the answers to all requests so far read: at once if `is_urgent`, and otherwise soon.
    pub(super) fn drain_in_background(self: &Arc<Self>, is_urgent: bool) {
        if self.check_process().is_err() || self.is_closed() {
            return;
        }
        let background = self.background.get_or_init(|| {
            let (client, builder) =
                (self.clone(), thread::Builder::new().name("keelog-client".into()));
            builder.spawn(move || client.drain_until_closed()).ok().map(|it| it.thread().clone())
        });
        self.is_drain_urgent.fetch_or(is_urgent, SeqCst);
        match background {
            Some(thread) if !self.is_drain_due.swap(true, SeqCst) || is_urgent => thread.unpark(),
            Some(_) => {}
            None => self.wait_for_all(),
        }
    }

    pub(super) fn wait_for_all(&self) {
        let last_id = self.state.lock().outbox.get_last_id();
        self.wait_until(|| self.state.lock().outbox.is_answered_through(last_id));
    }

    fn drain_until_closed(&self) {
        while !self.is_closed() {
            if !self.is_drain_due.load(SeqCst) {
                thread::park();
                continue;
            }
            if !self.is_drain_urgent.load(SeqCst) {
                thread::park_timeout(DRAIN_DELAY);
            }
            self.is_drain_due.store(false, SeqCst);
            self.is_drain_urgent.store(false, SeqCst);
            self.wait_for_all();
            let is_following =
                || self.state.lock().outbox.is_subscribed && self.check_health().is_ok();
            self.wait_until(|| self.is_closed() || !is_following());
        }
    }

    /// Waits for what has been sent. Leases that are still held end as if the process had died.
    pub(super) fn close(&self) -> Result<()> {
        self.check_process()?;
        self.wait_until(|| !self.state.lock().outbox.has_writes());
        let state = self.state.lock();
        if self.is_closed.swap(true, SeqCst) {
            return Ok(());
        }
        state.stream.iter().for_each(|stream| _ = stream.shutdown(Shutdown::Read));
        let has_leases = state.outbox.has_leases();
        drop(state);
        self.background.get().into_iter().flatten().for_each(Thread::unpark);

        let mut receiver = self.receiver.lock();
        if let Some(holder) = receiver.holder.take().filter(|_| !has_leases) {
            _ = self.dir.remove(&holder.name);
        }
        self.disconnect(&mut receiver);
        let closed = receiver.host.take().map_or(Ok(()), |host| host.close());
        drop(receiver);
        self.progress.notify(usize::MAX);
        self.commits.notify(usize::MAX);
        self.check_health().and(closed)
    }
}

impl State {
    /// After a failed write, the next read finds the connection closed and sends everything again.
    fn write(&mut self, bytes: &[u8]) {
        if let Some(stream) = self.stream.take_if(|stream| (&***stream).write_all(bytes).is_err()) {
            _ = stream.shutdown(Shutdown::Both);
        }
    }
}
