//! `Guard`: what a framework's adapter calls.

use std::marker::PhantomData;
use std::sync::Arc;

use super::action::{Action, Attempt, Continuation, Delay, Probe};
use super::duplicate::{Signature, Visibility};
use super::ledger::{CallFilter, DELIVERED, HistoryVersion};
use super::outcome::AttemptOutcome;
use super::policy::{Driver, GuardOptions, ToolPolicy};
use super::record::{CallRecord, RecordState};
use super::request::{CallRequest, Polling, Request};
use super::turn::{Turn, is_busy, is_running};
use super::writer::{commit_in_guard_run, select_run};
use crate::api::{Log, Observed};
use crate::engine::{SessionLease, make_call_ids_unique};
use crate::error::{Error, Result};
use crate::event::{Body, Event, Json, Mode};
use crate::recovery::format_key_session;
use crate::runtime::{self, Blocking, Io, Pending, PendingCommit, Workload};

/// Returns the name of the reserved session that stores a tool's idempotency `key`. It is settled,
/// read and deleted like any other, and stays out of ordinary listings and of retention.
pub fn get_key_session(tool: &str, key: &str) -> String {
    format_key_session(tool, key)
}

/// One turn of a session, such as one run of an agent. Clones are the same turn.
///
/// It records a framework's tool calls as `hidden` events, and holds the session's lease only while
/// a call is running.
#[derive(Clone)]
pub struct Guard<I: Io = Blocking> {
    turn: Arc<Turn>,
    io: PhantomData<I>,
}

impl<I: Io> Log<I> {
    /// Returns a guard for a new turn of `session`.
    pub fn guard(&self, session: &str, options: GuardOptions) -> Guard<I> {
        let turn =
            Turn::new(self.with_io(), session.into(), Driver::Turn(options.on_unknown), options);
        Guard { turn: Arc::new(turn), io: PhantomData }
    }

    /// Returns a guard for which every call is the one effect of `tool` with `key`.
    pub fn guard_key(&self, tool: &str, key: &str, options: GuardOptions) -> Guard<I> {
        let turn = Turn::new(self.with_io(), format_key_session(tool, key), Driver::Key, options);
        Guard { turn: Arc::new(turn), io: PhantomData }
    }
}

impl<I: Io> Guard<I> {
    /// Its session's name.
    pub fn session(&self) -> &str {
        &self.turn.session
    }

    /// The same turn, with other options.
    pub fn with_options(&self, options: GuardOptions) -> Self {
        let mut turn = Turn::clone(&self.turn);
        if let Driver::Turn(on_unknown) = &mut turn.driver {
            *on_unknown = options.on_unknown;
        }
        turn.options = options;
        Guard { turn: Arc::new(turn), io: PhantomData }
    }

    /// Waits until no other turn runs a call. Call it each time before the history is read: a later
    /// effect is refused with [`Error::StaleTurn`] if another turn has dispatched one since.
    pub fn begin_turn(&self) -> I::Out<()> {
        self.stage_when_free(false, |turn| turn.begin().map(|()| (PendingCommit::ACKNOWLEDGED, ())))
    }

    /// Runs, resumes, retries, observes or replays the latest call with the request's identity, or
    /// else records a new one.
    pub fn begin_call(&self, call: CallRequest, policy: ToolPolicy) -> I::Out<Action> {
        self.admit(Box::new(Request::Begin { call, policy }), Polling::default())
    }

    /// Gives a result to an unfinished call that the framework will not make again. With no `policy`
    /// it is neither retried nor observed. `enclosing` is as in a [`CallRequest`].
    pub fn close_call(
        &self,
        call: &CallRecord,
        policy: Option<ToolPolicy>,
        enclosing: Vec<String>,
    ) -> I::Out<Action> {
        self.admit(
            Box::new(Request::Close { seq: call.seq, policy, enclosing }),
            Polling::default(),
        )
    }

    /// Records a call with `message` as its error, and does not run it. A stale turn is refused.
    pub fn deny_call(&self, call: CallRequest, message: &str) -> I::Out<()> {
        let message = message.to_owned();
        self.stage_when_free(false, move |turn| Ok((turn.deny(&call, &message)?, ())))
    }

    /// Records how an attempt ended.
    pub fn finish_attempt(&self, attempt: Attempt, outcome: AttemptOutcome) -> I::Out<Action> {
        I::out(Pending::from_commit(attempt.call.finish_attempt(outcome)))
    }

    /// Records what an observer saw.
    pub fn finish_observation(&self, probe: Probe, observed: Observed) -> I::Out<Action> {
        I::out(Pending::from_commit(probe.call.finish_observation(&observed)))
    }

    /// Goes on after the caller has slept for the delay's duration.
    pub fn resume_after(&self, delay: Delay) -> I::Out<Action> {
        match delay.next {
            Continuation::Retry(call) => I::out(Pending::from_commit(call.resume())),
            Continuation::Poll(request, polling) => self.admit(request, polling),
        }
    }

    /// Appends `events` as one batch, whatever their session and run, and marks the `delivered`
    /// calls in it. Yields the version of the history before and after.
    ///
    /// # Errors
    ///
    /// [`Error::Conflict`] if the history is not at the `expected` version.
    pub fn append_history(
        &self,
        events: Vec<Event<'static>>,
        delivered: &[&CallRecord],
        expected: Option<HistoryVersion>,
    ) -> I::Out<(HistoryVersion, HistoryVersion)> {
        let delivered =
            Vec::from_iter(delivered.iter().map(|it| (it.run.clone(), it.call_id.clone())));
        let (may_read, mut events) = (events.iter().any(|it| it.body.needs_history()), events);
        self.stage_when_free(may_read, move |turn| {
            let shared = turn.get_shared()?;
            let session = turn.acquire_session(&shared)?;
            let mut locked = session.lock()?;
            let before = turn.lock_ledger(&shared, &locked)?.get_history_version();
            if expected.is_some_and(|expected| expected != before) {
                return Err(Error::Conflict(turn.session.clone()));
            }
            let run = select_run(&session, &locked);
            let mut batch = Vec::from_iter(events.drain(..).map(|event| Event {
                session: session.name().into(),
                run: run.name().into(),
                ..event
            }));
            if locked.resolver.is_last_run(run.name()) {
                make_call_ids_unique(&locked, &mut batch);
            } else {
                make_call_ids_unique(&Default::default(), &mut batch);
            }
            if !delivered.is_empty() {
                batch.push(run.event(Body::Custom {
                    kind: DELIVERED.into(),
                    data: Json::encode(&delivered)?,
                }));
            }
            let commit = commit_in_guard_run(&run, &mut locked, &mut batch)?;
            Ok((commit, (before, turn.lock_ledger(&shared, &locked)?.get_history_version())))
        })
    }

    /// This and the next three methods block, but read only what others have written to the session.
    pub fn get_history_version(&self) -> Result<HistoryVersion> {
        Ok(self.turn.read_ledger(&*self.turn.get_shared()?)?.get_history_version())
    }

    /// Returns the latest call with this identity.
    pub fn find_call(&self, identity: &str) -> Result<Option<CallRecord>> {
        self.turn.inspect_calls(|ledger, lease| {
            ledger.find_by_identity(identity).map(|record| copy_record(record, lease))
        })
    }

    /// Returns the last `limit` calls before `before_seq` that match `filter`, oldest first.
    pub fn list_calls(
        &self,
        filter: CallFilter,
        before_seq: u64,
        limit: usize,
    ) -> Result<Vec<CallRecord>> {
        let mut records = self.turn.inspect_calls(|ledger, lease| {
            Vec::from_iter(
                ledger
                    .list(filter, before_seq)
                    .take(limit)
                    .map(|record| copy_record(record, lease)),
            )
        })?;
        records.reverse();
        Ok(records)
    }

    /// Returns the latest effect that `call` would repeat, if the model has seen neither its result
    /// nor a later denial of an equal call. Pass that result to [`deny_call`](Self::deny_call).
    ///
    /// Calls are equal if their tools and arguments are, or else the `asked` members of their notes.
    pub fn find_unseen_duplicate(
        &self,
        call: &CallRequest,
        policy: ToolPolicy,
        mut get_visibility: impl FnMut(&CallRecord) -> Visibility,
    ) -> Result<Option<CallRecord>> {
        let shared = self.turn.get_shared()?;
        let is_recorded = |identity: &String| -> Result<bool> {
            let ledger = self.turn.read_ledger(&shared)?;
            Ok(ledger
                .find_by_identity(identity)
                .is_some_and(|it| it.state != RecordState::NoEffect))
        };
        if policy.mode == Mode::ReplaySafe
            || policy.is_keyed
            || call.identity.as_ref().map_or(Ok(false), is_recorded)?
        {
            return Ok(None);
        }
        let signature = Signature::new(&call.tool, &call.args, call.notes.as_ref());
        let mut before_seq = u64::MAX;
        loop {
            // The ledger is not locked during the callback, which may use this guard.
            let found =
                self.turn.read_ledger(&shared)?.find_by_signature(&signature, before_seq).cloned();
            let Some(record) = found else { return Ok(None) };
            match get_visibility(&record) {
                Visibility::Seen => return Ok(None),
                Visibility::Unseen if record.state != RecordState::Denied => {
                    return Ok(Some(record));
                }
                _ => before_seq = record.seq,
            }
        }
    }

    fn admit(&self, request: Box<Request>, polling: Polling) -> I::Out<Action> {
        I::out(Pending::try_start(|| {
            if I::IS_ASYNC && self.turn.may_read()? {
                let turn = self.turn.clone();
                return Ok(spawn(move || turn.admit(request, polling)));
            }
            Ok(Pending::from_commit(self.turn.admit(request, polling)))
        }))
    }

    /// Calls `stage` until the session is not busy. An async handle reads and waits on the pool.
    fn stage_when_free<T: Send + 'static>(
        &self,
        may_read: bool,
        mut stage: impl FnMut(&Turn) -> Result<(PendingCommit, T)> + Send + 'static,
    ) -> I::Out<T> {
        let has_to_wait = |staged: &Result<_>| staged.as_ref().is_err_and(is_busy);
        I::out(Pending::try_start(|| {
            if I::IS_ASYNC && !may_read && !self.turn.may_read()? {
                let staged = stage(&self.turn);
                if !has_to_wait(&staged) {
                    return Ok(Pending::from_commit(staged));
                }
            }
            let (turn, mut polling) = (self.turn.clone(), Polling::default());
            let mut poll = move || loop {
                let staged = stage(&turn);
                match has_to_wait(&staged)
                    .then(|| polling.get_next_delay(turn.options.busy_timeout))
                {
                    Some(Some(delay)) => std::thread::sleep(delay),
                    _ => return staged,
                }
            };
            Ok(if I::IS_ASYNC { spawn(poll) } else { Pending::from_commit(poll()) })
        }))
    }
}

fn spawn<T: Send + 'static>(
    stage: impl FnOnce() -> Result<(PendingCommit, T)> + Send + 'static,
) -> Pending<T> {
    Pending::spawn(Workload::Blocking, runtime::Turn::default(), || Pending::from_commit(stage()))
}

fn copy_record(record: &CallRecord, lease: Option<&SessionLease>) -> CallRecord {
    let is_running = lease.is_some_and(|lease| is_running(record, lease));
    CallRecord {
        state: if is_running { RecordState::Running } else { record.state },
        ..record.clone()
    }
}

impl<I: Io> std::fmt::Debug for Guard<I> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Guard").field(&self.session()).finish()
    }
}
