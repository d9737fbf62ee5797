//! Group commit. Appends join a queue in memory; the first thread to wait for one becomes the
//! leader, and writes the whole queue with one sync.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use event_listener::{Event, EventListener};
use parking_lot::{Mutex, MutexGuard};

use super::active::{ActiveSegment, WriteOptions};
use super::dir::LogDir;
use super::header::{Header, PreviousTailStatus};
use super::lock::WriterLock;
use super::queue::Queue;
use super::record::{Batch, Kind};
use super::reserve::{Purpose, Reserve};
use super::tail::TailScan;
use crate::error::{StorageError, StorageResult as Result};
use crate::fs;
use crate::storage::position::Position;

/// The longest that a leader waits for the writers of the round before.
const GATHER_TIMEOUT: Duration = Duration::from_micros(400);
/// About what it costs to wait for one more of them.
const WAKE_UP_COST: Duration = Duration::from_micros(4);
/// The longest that a follower yields its core before it goes to sleep.
const YIELD_TIMEOUT: Duration = Duration::from_micros(600);

/// Writing ahead syncs once this much is not durable, which bounds what followers have not seen.
const MAX_UNSYNCED_BYTES: usize = 1 << 20;

/// A record with a random number in it, written when all before `covers` was durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mark {
    pub covers: Position,
    pub at: Position,
    pub nonce: [u8; 8],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Waiter {
    Appender,
    /// A reader or a background thread. No leader waits for its next append.
    Passive,
}

/// What only the leader touches.
struct Leader {
    active: ActiveSegment,
    spare: Vec<u8>,
    /// How many threads were committing in the last round.
    group_size: u32,
    /// What the last write for a group took.
    write_time: Duration,
}

pub(crate) struct Writer {
    dir: LogDir,
    fork_count: u64,
    pub log_id: [u8; 16],
    pub reserve: Reserve,
    queue: Mutex<Queue>,
    leader: Mutex<Leader>,
    durable: AtomicU64,
    /// The end of the last write that was attempted.
    attempted_end: AtomicU64,
    failure: OnceLock<Arc<StorageError>>,
    /// Counts finished rounds. Followers sleep on it, so one system call wakes a whole group.
    round: AtomicU32,
    sleeper_count: AtomicU32,
    /// The threads that have begun to wait since the queue was last taken.
    arrival_count: AtomicU32,
    progress: Event,
    /// Notifying takes a lock, which a log that only blocks can do without.
    has_listeners: AtomicBool,
    /// Acts as the leader for async and buffered appends. `None` if there can be no such thread.
    committer: OnceLock<Option<Thread>>,
    /// The committer is to sync, and not only to write ahead.
    is_flush_due: AtomicBool,
    is_closed: AtomicBool,
}

impl Writer {
    /// Recovers a log, or with no `scan` begins one. With no `lock`, the caller holds it.
    pub(crate) fn open(
        dir: &LogDir,
        lock: Option<WriterLock>,
        scan: Option<&TailScan>,
        options: WriteOptions,
    ) -> Result<Arc<Self>> {
        let reserve = Reserve::new(dir);
        let mut active = match scan {
            Some(scan) => ActiveSegment::recover(dir, &reserve, scan, options)?,
            None => ActiveSegment::create(dir, Header::first(dir, options)?, options.direct)?,
        };
        dir.create_marker_file()?;
        active.lock = lock;
        let end = active.end();
        Ok(Arc::new(Writer {
            dir: dir.clone(),
            fork_count: fs::get_fork_count(),
            log_id: active.header.log_id,
            reserve,
            queue: Mutex::new(Queue::new(&active, options)),
            leader: Mutex::new(Leader {
                active,
                spare: Vec::new(),
                group_size: 0,
                write_time: Duration::ZERO,
            }),
            durable: AtomicU64::new(end.into()),
            attempted_end: AtomicU64::new(end.into()),
            failure: OnceLock::new(),
            round: AtomicU32::new(0),
            sleeper_count: AtomicU32::new(0),
            arrival_count: AtomicU32::new(0),
            progress: Event::new(),
            has_listeners: AtomicBool::new(false),
            committer: OnceLock::new(),
            is_flush_due: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        }))
    }

    /// Fails in a forked child, where other threads' locks may be held for ever.
    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.fork_count != fs::get_fork_count() {
            return Err(StorageError::Inherited);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn check_not_poisoned(&self) -> Result<()> {
        self.check_process()?;
        let Some(failure) = self.failure.get() else { return Ok(()) };
        Err(failure.to_repeated())
    }

    /// Nothing more is acknowledged after this.
    #[cold]
    pub(crate) fn poison(&self, failure: StorageError) -> StorageError {
        let failure = self.failure.get_or_init(|| Arc::new(failure)).clone();
        self.progress.notify(usize::MAX);
        failure.to_repeated()
    }

    #[inline(always)]
    fn lock_open_queue(&self) -> Result<MutexGuard<'_, Queue>> {
        self.check_not_poisoned()?;
        let queue = self.queue.lock();
        if queue.is_closed { Err(StorageError::Closed) } else { Ok(queue) }
    }

    /// Queues the batch that `fill` frames. Returns its range, and how many bytes now wait in memory.
    #[inline(always)]
    pub(crate) fn append(
        &self,
        purpose: Purpose,
        fill: impl FnOnce(Batch<'_>),
    ) -> Result<(Range<Position>, usize)> {
        let mut queue = self.lock_open_queue()?;
        match queue.push((&self.dir, &self.reserve), purpose, self.get_durable_end(), fill) {
            Ok(range) => Ok((range, queue.bytes)),
            Err(removed @ StorageError::Removed(_)) => Err(self.poison(removed)),
            Err(refusal) => Err(refusal),
        }
    }

    /// Queues the start of a new segment, and returns its position and its epoch.
    pub(crate) fn rotate(
        &self,
        previous_tail: PreviousTailStatus,
        is_vacuum: bool,
    ) -> Result<(Position, u32)> {
        let mut queue = self.lock_open_queue()?;
        queue.check_space(&self.reserve, Purpose::Maintenance, self.get_durable_end(), 0)?;
        let epoch = queue.rotate_early(previous_tail, is_vacuum);
        Ok((queue.end, epoch))
    }

    /// Queues the start of a new segment if the last one's format version is below `version`.
    #[cold]
    pub(crate) fn require_version(&self, version: u32) -> Result<()> {
        let mut queue = self.lock_open_queue()?;
        if queue.version < version {
            queue.check_space(&self.reserve, Purpose::Maintenance, self.get_durable_end(), 0)?;
            queue.version = version;
            queue.rotate_early(PreviousTailStatus::Clean, false);
        }
        Ok(())
    }

    /// The end of all that was appended, durable or not.
    pub(crate) fn get_end(&self) -> Position {
        self.queue.lock().end
    }

    #[inline]
    pub(crate) fn get_durable_end(&self) -> Position {
        self.durable.load(SeqCst).into()
    }

    /// Whether all before `end` is durable; an error if it is not and never will be.
    #[inline]
    pub(crate) fn is_durable(&self, end: Position) -> Result<bool> {
        self.check_process()?;
        if self.get_durable_end() >= end {
            Ok(true)
        } else {
            self.check_not_poisoned().map(|()| false)
        }
    }

    /// After a failure: whether the batch that ends at `end` was part of a write.
    pub(crate) fn may_be_written(&self, end: Position) -> bool {
        u64::from(end) <= self.attempted_end.load(SeqCst)
    }

    /// Blocks until all before `end` is durable.
    pub(crate) fn wait(&self, end: Position) -> Result<()> {
        self.wait_as(Waiter::Passive, end)
    }

    /// The same, for a thread that is likely to append again as soon as this returns.
    pub(crate) fn wait_as_appender(&self, end: Position) -> Result<()> {
        self.wait_as(Waiter::Appender, end)
    }

    #[inline]
    fn wait_as(&self, waiter: Waiter, end: Position) -> Result<()> {
        let mut is_uncounted = waiter == Waiter::Appender;
        loop {
            let round = self.round.load(SeqCst);
            if self.is_durable(end)? {
                return Ok(());
            }
            if std::mem::take(&mut is_uncounted) {
                self.arrival_count.fetch_add(1, Relaxed);
            }
            match self.leader.try_lock() {
                Some(leader) => self.lead_round(leader, waiter, end),
                None => self.wait_for_round(round),
            }
        }
    }

    fn lead_round(&self, mut leader: MutexGuard<'_, Leader>, waiter: Waiter, needed: Position) {
        if self.is_durable(needed).is_ok_and(|is_durable| !is_durable) {
            if waiter == Waiter::Appender && leader.group_size > 1 {
                self.wait_for_group(&leader);
            }
            let served_count = self.arrival_count.swap(0, Relaxed);
            let start = (leader.group_size > 1).then(Instant::now);
            self.write_queue(&mut leader, true);
            leader.write_time = start.map_or(leader.write_time, |start| start.elapsed());
            leader.group_size = served_count + self.arrival_count.load(Relaxed);
        }
        self.finish_round(leader);
    }

    fn finish_round(&self, leader: MutexGuard<'_, Leader>) {
        drop(leader);
        self.round.fetch_add(1, SeqCst);
        if self.sleeper_count.load(SeqCst) > 0 {
            atomic_wait::wake_all(&self.round);
        }
        if self.has_listeners.load(SeqCst) {
            self.progress.notify(usize::MAX);
        }
    }

    /// The threads of the last group are about to append again, so one sync can include them.
    /// Waiting for more than wake up in the time of one write is slower than writing at once.
    #[cold]
    fn wait_for_group(&self, leader: &Leader) {
        let target = leader.group_size.min(leader.write_time.div_duration_f32(WAKE_UP_COST) as u32);
        yield_until(GATHER_TIMEOUT, || self.arrival_count.load(Relaxed) >= target);
    }

    fn write_queue(&self, leader: &mut Leader, is_sync_due: bool) {
        let mut queue = self.queue.lock();
        let chunks =
            queue.take(std::mem::take(&mut leader.spare), leader.active.get_allocated_end());
        self.attempted_end.store(queue.end.into(), SeqCst);
        drop(queue);
        match chunks.write(&mut leader.active, is_sync_due) {
            Ok(spare) => {
                leader.spare = spare;
                self.durable.store(leader.active.get_durable_end().into(), SeqCst);
            }
            Err(failure) => _ = self.poison(failure),
        }
    }

    #[cold]
    fn wait_for_round(&self, round: u32) {
        // Waking a sleeper costs more than the rest of its append, and a round is short.
        if !yield_until(YIELD_TIMEOUT, || self.round.load(SeqCst) != round) {
            self.sleeper_count.fetch_add(1, SeqCst);
            atomic_wait::wait(&self.round, round);
            self.sleeper_count.fetch_sub(1, SeqCst);
        }
    }

    /// Starts making the queue durable, without waiting for it.
    pub(crate) fn start_flush(self: &Arc<Self>) {
        self.is_flush_due.store(true, SeqCst);
        self.start_write();
    }

    /// Starts writing the queue with no sync, so that the next sync has less to do.
    pub(crate) fn start_write(self: &Arc<Self>) {
        if self.check_not_poisoned().is_err() || self.has_closed() {
            return;
        }
        let committer = self.committer.get_or_init(|| {
            let writer = self.clone();
            let builder = thread::Builder::new().name("keelog-commit".into());
            let spawn = || builder.spawn(move || writer.commit_until_closed()).ok();
            self.dir.disk.allows_threads().then(spawn)?.map(|handle| handle.thread().clone())
        });
        match committer {
            Some(committer) => committer.unpark(),
            None => self.write_in_background(),
        }
    }

    fn commit_until_closed(&self) {
        while !self.has_closed() && self.failure.get().is_none() {
            self.write_in_background();
            thread::park();
        }
    }

    /// A failure poisons the log, which is how its waiters learn of it.
    fn write_in_background(&self) {
        if self.is_flush_due.swap(false, SeqCst) {
            _ = self.wait(self.get_end());
        } else if let Some(mut leader) = self.leader.try_lock() {
            if self.failure.get().is_none() && self.get_end() > leader.active.end() {
                let is_sync_due = leader.active.get_unsynced_bytes() >= MAX_UNSYNCED_BYTES;
                self.write_queue(&mut leader, is_sync_due);
            }
            self.finish_round(leader);
        }
    }

    /// Resolves at the next round, failure or close. Look at the state again after calling this.
    pub(crate) fn listen_for_round(&self) -> EventListener {
        self.has_listeners.store(true, SeqCst);
        self.progress.listen()
    }

    /// Appends a mark that proves all before `covers` durable, and waits for it.
    pub(crate) fn mark(&self, covers: Position, kind: Kind) -> Result<Mark> {
        self.wait(covers)?;
        self.check_not_poisoned()?;
        let nonce = self.dir.random()?;
        // The mark of a close is the one thing that a closed queue takes.
        let mut queue =
            if kind == Kind::Close { self.queue.lock() } else { self.lock_open_queue()? };
        let mut offset = 0;
        let range = queue.push(
            (&self.dir, &self.reserve),
            Purpose::Maintenance,
            self.get_durable_end(),
            |mut batch| offset = batch.mark(kind, nonce),
        )?;
        drop(queue);
        self.wait(range.end)?;
        Ok(Mark { covers, at: range.start.plus(offset), nonce })
    }

    /// Refuses further appends, and makes the earlier ones durable.
    pub(crate) fn close(&self) -> Result<()> {
        self.queue.lock().is_closed = true;
        let flushed = self.wait(self.get_end());
        self.is_closed.store(true, SeqCst);
        self.committer.get().into_iter().flatten().for_each(Thread::unpark);
        self.progress.notify(usize::MAX);
        flushed.and_then(|()| self.check_not_poisoned())
    }

    /// Lets another writer in. Call it after [`close`](Self::close) and the last mark.
    pub(crate) fn release_lock(&self) {
        self.leader.lock().active.lock = None;
    }

    pub(crate) fn has_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }
}

/// Yields the core until `is_done`. Returns false if `timeout` passes first.
fn yield_until(timeout: Duration, is_done: impl Fn() -> bool) -> bool {
    if is_done() {
        return true;
    }
    let start = Instant::now();
    while start.elapsed() < timeout {
        thread::yield_now();
        if is_done() {
            return true;
        }
    }
    false
}
