//! The leader's one thread for all its clients. Each round reads what has come, makes its commits
//! durable with one sync, and answers. No socket blocks, so no client can hold up another.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use bytes::{Buf, BytesMut};
use parking_lot::Mutex;
use slab::Slab;

use super::leader::{Leader, Peer};
use super::protocol::{
    FrameReader, MAX_REQUEST_BYTES, NO_REQUEST, PREAMBLE, Release, Request, Response, WireError,
    encode_frame, is_retryable,
};
use crate::error::{Error, Result, StorageError};
use crate::fs::socket::{self, CloseOnFork};
use crate::runtime::{CommitQueue, PendingCommit, unblock};
use crate::storage::backend::Backend;
use crate::storage::file::wal::SOCKET;
use crate::storage::position::Position;

const IDLE_INTERVAL: Duration = Duration::from_millis(500);
/// While a subscriber waits for commits, or a holder could die unseen.
const WATCH_INTERVAL: Duration = Duration::from_millis(5);
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest that a round waits for the clients of the round before.
const GATHER_TIMEOUT: Duration = Duration::from_micros(150);
const MAX_HELLO_BYTES: usize = 16 << 20;
/// A client that leaves this much unread, or has this many reads under way, is not served further.
const MAX_UNSENT_BYTES: usize = 512 << 20;
const MAX_JOB_COUNT: usize = 4096;

/// How other threads reach the server.
pub(super) struct Mailbox {
    waker: UnixStream,
    /// The index and the serial number of a connection, and a frame for it.
    frames: Mutex<Vec<(usize, u64, Vec<u8>)>>,
    is_stopping: AtomicBool,
}

impl Mailbox {
    pub(super) fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.wake();
    }

    fn wake(&self) {
        // If it is full, the server is awake already.
        _ = (&self.waker).write(&[0]);
    }
}

struct Connection {
    stream: CloseOnFork<UnixStream>,
    serial_number: u64,
    opened_at: Instant,
    input: FrameReader,
    output: BytesMut,
    peer: Option<Peer>,
    /// The requests to answer after the next sync, each with the lease that it releases.
    waiting: Vec<(u64, Option<Release>)>,
    /// Each of its jobs holds a clone.
    jobs: Arc<()>,
    /// For a subscriber, the durable end that it has been told of.
    notified_end: Option<Position>,
    is_broken: bool,
}

impl Connection {
    fn send(&mut self, id: u64, response: &Response) {
        self.output.extend_from_slice(&encode_frame(id, response));
    }

    fn reject(&mut self, why: impl ToString) {
        self.send(NO_REQUEST, &Response::Failed(WireError::Other(why.to_string())));
        self.is_broken = true;
    }

    fn flush(&mut self) {
        while !self.output.is_empty() {
            match (&*self.stream).write(&self.output) {
                Ok(len) => self.output.advance(len),
                Err(error) => {
                    return self.is_broken |=
                        !is_retryable(&error) || self.output.len() > MAX_UNSENT_BYTES;
                }
            }
        }
    }
}

pub(super) struct Server {
    leader: Arc<Leader>,
    commits: Arc<dyn CommitQueue>,
    listener: CloseOnFork<UnixListener>,
    listener_checked_at: Instant,
    wakeups: UnixStream,
    pub mailbox: Arc<Mailbox>,
    connections: Slab<Connection>,
    connection_count: u64,
    /// The commits of this round. Dropping one would start a sync of its own.
    unsynced: Vec<PendingCommit>,
    /// How many connections committed in the last round.
    group_size: usize,
    has_unwatched_holder: bool,
}

impl Server {
    pub(super) fn new(
        leader: Arc<Leader>,
        listener: CloseOnFork<UnixListener>,
    ) -> std::io::Result<Self> {
        let (waker, wakeups) = UnixStream::pair()?;
        waker.set_nonblocking(true).and(wakeups.set_nonblocking(true))?;
        Ok(Server {
            commits: leader.backend.subscribe(),
            leader,
            listener,
            listener_checked_at: Instant::now(),
            wakeups,
            mailbox: Arc::new(Mailbox {
                waker,
                frames: Mutex::default(),
                is_stopping: false.into(),
            }),
            connections: Slab::new(),
            connection_count: 0,
            unsynced: Vec::new(),
            group_size: 0,
            has_unwatched_holder: true,
        })
    }

    /// Serves until the log has failed while a client waits for it, or until it is stopped. It then
    /// returns itself, so that the connections stay open until the lock is free.
    pub(super) fn run(mut self) -> Option<Self> {
        while !self.mailbox.is_stopping.load(SeqCst) {
            let has_subscriber = self.connections.iter().any(|(_, it)| it.notified_end.is_some());
            self.receive(if has_subscriber || self.has_unwatched_holder {
                WATCH_INTERVAL
            } else {
                IDLE_INTERVAL
            });
            self.gather_group();
            self.sync();
            if self.commits.check_health().is_err() && !self.connections.is_empty() {
                // P11 allows only a reopening, which the next leader does.
                _ = self.leader.backend.close();
                return None;
            }
            self.finish_round();
        }
        Some(self)
    }

    fn receive(&mut self, timeout: Duration) {
        let mut sockets =
            vec![socket::watch(&self.wakeups, false), socket::watch(&*self.listener, false)];
        sockets.extend(
            self.connections
                .iter()
                .map(|(_, it)| socket::watch(&*it.stream, !it.output.is_empty())),
        );
        let are_ready = socket::wait_until_ready(sockets, timeout);
        let indexes = self.connections.iter().map(|(index, _)| index).zip(&are_ready[2..]);
        for index in Vec::from_iter(indexes.filter(|it| *it.1).map(|it| it.0)) {
            self.read_requests(index);
        }
        if are_ready[0] {
            _ = (&self.wakeups).read(&mut [0; 256]);
            for (index, serial_number, frame) in std::mem::take(&mut *self.mailbox.frames.lock()) {
                let connection =
                    self.connections.get_mut(index).filter(|it| it.serial_number == serial_number);
                connection.into_iter().for_each(|it| it.output.extend_from_slice(&frame));
            }
        }
        if are_ready[1] {
            self.accept();
        }
        // What is answered already must not wait for the sync.
        self.connections.iter_mut().for_each(|(_, connection)| connection.flush());
    }

    fn accept(&mut self) {
        let stream = match socket::accept(&self.listener) {
            Ok(stream) => stream,
            // Out of descriptors, the listener stays ready.
            Err(_) => return std::thread::sleep(Duration::from_millis(1)),
        };
        self.connection_count += 1;
        self.connections.insert(Connection {
            stream,
            serial_number: self.connection_count,
            opened_at: Instant::now(),
            input: FrameReader::default(),
            output: PREAMBLE[..].into(),
            peer: None,
            waiting: Vec::new(),
            jobs: Arc::default(),
            notified_end: None,
            is_broken: false,
        });
    }

    fn count_waiting(&self) -> usize {
        self.connections.iter().filter(|(_, connection)| !connection.waiting.is_empty()).count()
    }

    /// The clients of the last round are about to commit again, so one sync can include them.
    fn gather_group(&mut self) {
        let start = Instant::now();
        while (1..self.group_size).contains(&self.count_waiting())
            && start.elapsed() < GATHER_TIMEOUT
        {
            std::thread::yield_now();
            self.receive(Duration::ZERO);
        }
    }

    /// Answers the waiting requests. If the sync fails, their clients ask the next leader.
    fn sync(&mut self) {
        let Some(last) = self.unsynced.pop() else { return };
        self.group_size = self.count_waiting();
        let is_durable = last.wait().is_ok();
        self.unsynced.clear();
        self.leader.record_durable_end();
        for (_, connection) in self.connections.iter_mut().filter(|_| is_durable) {
            for (id, released) in std::mem::take(&mut connection.waiting) {
                if let Some((peer, release)) = connection.peer.as_ref().zip(released) {
                    self.leader.release(peer, release);
                }
                connection.send(id, &Response::Done);
            }
        }
    }

    fn finish_round(&mut self) {
        let (end, now) = (self.leader.backend.get_durable_end(), Instant::now());
        self.leader.record_durable_end();
        let mut is_sweep_due = self.has_unwatched_holder;
        self.connections.retain(|_, connection| {
            if connection.notified_end.is_some_and(|it| it != end) && connection.output.is_empty() {
                connection.notified_end = Some(end);
                connection.send(NO_REQUEST, &Response::Done);
            }
            if connection.peer.is_none() && now - connection.opened_at > HELLO_TIMEOUT {
                connection.reject("no hello came in time");
            }
            connection.flush();
            if let Some(peer) = connection.peer.as_ref().filter(|_| connection.is_broken) {
                self.leader.registry.lock().disconnect(peer.holder);
                is_sweep_due = true;
            }
            !connection.is_broken
        });
        if now - self.listener_checked_at >= IDLE_INTERVAL {
            (self.listener_checked_at, is_sweep_due) = (now, true);
            let dir = &self.leader.dir;
            if dir.handle.get_metadata(SOCKET).is_err()
                && let Ok(listener) = dir.listen()
            {
                self.listener = listener;
            }
        }
        if is_sweep_due {
            self.has_unwatched_holder = self.leader.registry.lock().remove_dead_holders();
        }
    }

    fn read_requests(&mut self, index: usize) {
        let connection = &mut self.connections[index];
        if let Err(error) = connection.input.fill(&*connection.stream) {
            return connection.is_broken |= !is_retryable(&error);
        }
        while let connection = &mut self.connections[index]
            && !connection.is_broken
        {
            let max_bytes =
                if connection.peer.is_some() { MAX_REQUEST_BYTES } else { MAX_HELLO_BYTES };
            let (id, request) = match connection.input.next(max_bytes) {
                Ok(Some(message)) => message,
                Ok(None) => return,
                Err(error) => return connection.reject(error),
            };
            // A request that no real client sends must not end the thread that serves the others.
            match catch_unwind(AssertUnwindSafe(|| self.handle(index, id, request))) {
                Ok(handled) => handled
                    .transpose()
                    .and_then(convert_result)
                    .iter()
                    .for_each(|it| self.connections[index].send(id, it)),
                Err(_) => self.connections[index].reject("the request is malformed"),
            }
        }
    }

    /// Returns `None` if the answer comes later.
    fn handle(&mut self, index: usize, id: u64, request: Request) -> Result<Option<Response>> {
        if matches!(request, Request::Acquire(_) | Request::GetVersion(..))
            && self.connections[index].waiting.iter().any(|(_, released)| released.is_some())
        {
            // The client must see its own release.
            self.sync();
        }
        let (leader, connection) = (&self.leader, &mut self.connections[index]);
        Ok(Some(match (request, &mut connection.peer) {
            (Request::ListHolders, _) => {
                Response::Holders(leader.registry.lock().list_holders(&*leader.reader))
            }
            (Request::Hello { holder, leases, first_new_id, is_subscribed }, None) => {
                let Some(peer) = leader.connect(&holder, &leases, first_new_id)? else {
                    return Ok(Some(Response::Failed(WireError::UnknownHolder)));
                };
                // What the client sent on an earlier connection, it now sends again.
                for (_, earlier) in &mut self.connections {
                    earlier.is_broken |=
                        earlier.peer.take_if(|it| it.holder == peer.holder).is_some();
                }
                let connection = &mut self.connections[index];
                (connection.peer, connection.notified_end) =
                    (Some(peer), is_subscribed.then_some(Position::START));
                Response::Done
            }
            (Request::Hello { .. }, Some(_)) | (_, None) => {
                connection.reject("a hello must come first, and once");
                return Ok(None);
            }
            (Request::Ping, _) => Response::Done,
            (Request::Subscribe, _) => {
                connection.notified_end = Some(Position::START);
                Response::Done
            }
            (Request::Acquire(session), Some(peer)) => {
                Response::Version(leader.acquire(peer, &session)?)
            }
            (Request::GetVersion(session, condition), Some(peer)) => {
                Response::Version(leader.get_version(peer, &session, condition)?)
            }
            (Request::Release(release), Some(peer)) if connection.waiting.is_empty() => {
                leader.release(peer, release);
                Response::Done
            }
            // Until its commits are durable, the client may have to send them again under this lease.
            (Request::Release(release), _) => {
                connection.waiting.push((id, Some(release)));
                return Ok(None);
            }
            (Request::Append(append), Some(peer)) => {
                self.unsynced.push(leader.append(peer, id, &append)?);
                connection.waiting.push((id, None));
                return Ok(None);
            }
            (Request::Read(read), _) if read.is_quick() => read.execute(&*leader.reader)?,
            (Request::Read(read), _) => {
                return Ok(self.start_job(index, id, |leader, _| read.execute(&*leader.reader)));
            }
            (Request::Vacuum, _) => {
                return Ok(self.start_job(index, id, |leader, send| {
                    let vacuumed = leader
                        .backend
                        .vacuum(&mut |done, total| send(Response::Progress(done, total)))?;
                    Ok(Response::Vacuumed {
                        bytes_removed: vacuumed.bytes_removed,
                        kept_for_forks: vacuumed.kept_for_forks,
                    })
                }));
            }
        }))
    }

    /// Runs `job` on the thread pool. Returns an answer only if it is refused.
    fn start_job(
        &self,
        index: usize,
        id: u64,
        job: impl FnOnce(&Leader, &dyn Fn(Response)) -> Result<Response> + Send + 'static,
    ) -> Option<Response> {
        let Connection { serial_number, ref jobs, .. } = self.connections[index];
        if Arc::strong_count(jobs) > MAX_JOB_COUNT {
            return Some(Response::Failed(WireError::Other("too many reads are under way".into())));
        }
        let (leader, mailbox, running) = (self.leader.clone(), self.mailbox.clone(), jobs.clone());
        let run = move || {
            let send = |response| {
                mailbox.frames.lock().push((index, serial_number, encode_frame(id, &response)));
                mailbox.wake();
            };
            let malformed =
                || Ok(Response::Failed(WireError::Other("the request is malformed".into())));
            let result = catch_unwind(AssertUnwindSafe(|| job(&leader, &send)))
                .unwrap_or_else(|_| malformed());
            convert_result(result).into_iter().for_each(send);
            drop(running);
        };
        unblock(run).detach();
        None
    }
}

/// An error that ends this leader gets no answer, so that the client asks the next one.
fn convert_result(result: Result<Response>) -> Option<Response> {
    use StorageError::{Closed, LockLost, Locked, Poisoned, Removed, Replaced};
    match result {
        Err(Error::Storage(
            Closed | Poisoned(_) | Removed(_) | Replaced(_) | LockLost(_) | Locked { .. },
        )) => None,
        result => Some(result.unwrap_or_else(|error| Response::Failed((&error).into()))),
    }
}
