//! A worker's operations, in the order of their calls, and the task that sends them in groups.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use event_listener::Event;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::database::RETRY_DELAY;
use super::fault::Fault;
use super::group::{Group, Operation, OperationKind};
use super::lease::LeaseState;
use super::pool::Pool;
use super::reply::{Answer, Failure, Reply};
use crate::error::{Result, StorageError};

/// Sessions share this many epochs. A collision only costs a reload.
const EPOCH_COUNT: usize = 4096;
const SEND_AT_BYTES: usize = 256 << 10;

pub(super) struct Queue {
    pub worker_id: i64,
    /// As of the last answer that told. The server checks it again for each dispatch.
    pub has_gap: AtomicBool,
    /// Notified after each group.
    pub progress: Event,
    state: Mutex<State>,
    has_work: Notify,
    epochs: Box<[AtomicU64]>,
    timeout: Duration,
}

#[derive(Default)]
struct State {
    operations: VecDeque<Operation>,
    /// Of `operations` and of the group that is being sent, as is `unfinished_bytes`.
    unfinished_count: usize,
    unfinished_bytes: usize,
    /// The failure of a buffered commit, for the next `sync` to report.
    unreported: Option<Failure>,
    /// Whether `operations` has to be sent. Buffered commits alone wait until they are large.
    is_due: bool,
    is_closed: bool,
}

impl Queue {
    pub(super) fn new(worker_id: i64, timeout: Duration) -> Self {
        let (has_gap, progress, state, has_work) = Default::default();
        let epochs = std::iter::repeat_with(AtomicU64::default).take(EPOCH_COUNT).collect();
        Queue { worker_id, has_gap, progress, state, has_work, epochs, timeout }
    }

    pub(super) fn push(&self, kind: OperationKind) -> Result<Arc<Reply>> {
        let (mut state, reply) = (self.state.lock(), Reply::new());
        if state.is_closed {
            return Err(StorageError::Closed.into());
        }
        let mut is_urgent = true;
        match &kind {
            OperationKind::Commit(rows) => {
                state.unfinished_bytes += rows.bytes;
                is_urgent = !rows.is_buffered || state.unfinished_bytes >= SEND_AT_BYTES;
            }
            OperationKind::Close => state.is_closed = true,
            _ => {}
        }
        state.unfinished_count += 1;
        state.operations.push_back(Operation {
            kind,
            reply: reply.clone(),
            queued_at: Instant::now(),
        });
        state.is_due |= is_urgent;
        drop(state);
        if is_urgent {
            self.has_work.notify_one();
        }
        Ok(reply)
    }

    /// Waits until a query sees every accepted operation, unless the log is closing.
    pub(super) fn wait_until_applied(&self) -> Result<()> {
        if self.state.lock().unfinished_count > 0
            && let Ok(reply) = self.push(OperationKind::Barrier)
        {
            reply.wait()?;
        }
        Ok(())
    }

    pub(super) fn get_unfinished_bytes(&self) -> usize {
        self.state.lock().unfinished_bytes
    }

    pub(super) fn get_epoch(&self, session: &str) -> &AtomicU64 {
        let hash = foldhash::fast::FixedState::default().hash_one(session);
        &self.epochs[hash as usize % EPOCH_COUNT]
    }

    /// Ends `lease` although its handle is alive.
    pub(super) fn abandon(&self, lease: &Arc<LeaseState>) {
        if lease.mark_lost() {
            _ = self.push(OperationKind::Release(lease.clone()));
        }
    }

    /// Sends one group at a time, so that the operations that come meanwhile form the next.
    pub(super) async fn send_groups(self: Arc<Self>, pool: Pool) {
        for group_id in 1..i64::MAX {
            while !self.state.lock().is_due {
                self.has_work.notified().await;
            }
            // Connecting first means that the commits that time out meanwhile are surely not stored.
            let needs_server = !self.state.lock().operations[0].kind.is_barrier();
            let connected =
                if needs_server { pool.check_connection(self.timeout).await } else { Ok(()) };
            let sent = match connected.inspect_err(|fault| self.expire(&[], fault)) {
                Ok(()) => self.send_group(&pool, group_id).await,
                failed => failed,
            };
            self.progress.notify(usize::MAX);
            if let Err(fault) = sent {
                tokio::time::sleep(RETRY_DELAY * if fault.is_transient { 1 } else { 10 }).await;
            }
        }
    }

    /// Sends the next group until the server answers, however long its callers have stopped waiting.
    async fn send_group(&self, pool: &Pool, group_id: i64) -> Result<(), Fault> {
        let (group, mut may_be_applied) = (self.take_group(), false);
        loop {
            match group.send(pool, (self.worker_id, group_id), self.timeout).await {
                Ok(response) => {
                    response.has_gap.inspect(|has_gap| self.has_gap.store(*has_gap, SeqCst));
                    group.into_answers(&response).for_each(|(it, answer)| self.finish(it, answer));
                    return Ok(());
                }
                Err(fault) if fault.is_transient => {
                    may_be_applied = true;
                    self.expire(&group.operations, &fault);
                    tokio::time::sleep(RETRY_DELAY).await;
                }
                Err(fault) => {
                    group
                        .operations
                        .into_iter()
                        .for_each(|it| self.fail(it, &fault, may_be_applied));
                    return Err(fault);
                }
            }
        }
    }

    fn take_group(&self) -> Group {
        let mut group = Group::default();
        loop {
            let mut state = self.state.lock();
            let next = state.operations.pop_front_if(|it| group.can_add(it));
            state.is_due &= !state.operations.is_empty();
            drop(state);
            let Some(operation) = next else { return group };
            let OperationKind::Commit(rows) = &operation.kind else {
                group.add(operation);
                continue;
            };
            let lost = rows.leases.iter().find(|lease| lease.is_lost()).map(|it| it.name.clone());
            // A commit that has timed out unsent was reported as refused.
            match lost.or_else(|| operation.reply.is_answered().then(Default::default)) {
                Some(name) => self.finish(operation, Err(Failure::LeaseLost(name))),
                None => group.add(operation),
            }
        }
    }

    /// Fails the callers that have waited for the timeout, or all of them if a retry cannot help.
    fn expire(&self, sent: &[Operation], fault: &Fault) {
        let is_due = |operation: &Operation| {
            (!fault.is_transient || operation.queued_at.elapsed() >= self.timeout)
                && !operation.reply.is_answered()
        };
        // Only this task removes operations, so they can be answered with the lock released.
        let unsent = std::mem::take(&mut self.state.lock().operations);
        let operations =
            sent.iter().map(|it| (it, true)).chain(unsent.iter().map(|it| (it, false)));
        for (operation, is_sent) in operations.filter(|(operation, _)| is_due(operation)) {
            self.answer(operation, Err(build_failure(operation, fault, is_sent)));
        }
        let mut state = self.state.lock();
        let newer = std::mem::replace(&mut state.operations, unsent);
        state.operations.extend(newer);
    }

    /// A release is queued again, or else its session would stay held while this worker lives.
    fn fail(&self, operation: Operation, fault: &Fault, may_be_applied: bool) {
        if let OperationKind::Release(_) = operation.kind {
            let mut state = self.state.lock();
            state.is_due = true;
            return state.operations.push_front(operation);
        }
        let failure = build_failure(&operation, fault, may_be_applied);
        self.finish(operation, Err(failure));
    }

    fn finish(&self, operation: Operation, mut answer: Answer) {
        let mut state = self.state.lock();
        state.unfinished_count -= 1;
        match &operation.kind {
            OperationKind::Commit(rows) => {
                state.unfinished_bytes -= rows.bytes;
                if rows.is_buffered && state.unreported.is_none() {
                    state.unreported = answer.clone().err();
                }
            }
            OperationKind::Sync | OperationKind::Close if !operation.reply.is_answered() => {
                answer = state.unreported.take().map_or(answer, Err);
            }
            _ => {}
        }
        drop(state);
        self.answer(&operation, answer);
    }

    fn answer(&self, operation: &Operation, answer: Answer) {
        if let (OperationKind::Commit(rows), Err(_)) = (&operation.kind, &answer) {
            rows.leases.iter().for_each(|lease| self.abandon(lease));
            rows.writes
                .iter()
                .for_each(|write| _ = self.get_epoch(&write.name).fetch_add(1, SeqCst));
        }
        operation.reply.answer(answer);
    }
}

fn build_failure(operation: &Operation, fault: &Fault, may_be_applied: bool) -> Failure {
    let is_unknown = matches!(operation.kind, OperationKind::Commit(_))
        && (may_be_applied || operation.reply.has_fallback());
    Failure::Database(if is_unknown { fault.to_unknown() } else { fault.clone() })
}
