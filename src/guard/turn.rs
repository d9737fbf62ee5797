//! One turn of a session: how it takes the lease, and when it has to wait for other turns.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, MutexGuard};

use super::ledger::{CallFilter, Ledger, SharedSession};
use super::policy::{Driver, GuardOptions};
use super::record::CallRecord;
use crate::api::{Log, Session};
use crate::engine::{LockedSession, SessionLease};
use crate::error::{Error, Result};
use crate::storage::{SessionMetadata, SessionVersion};

static NEXT_TURN_ID: AtomicU64 = AtomicU64::new(0);

#[derive(Clone)]
pub(super) struct Turn {
    pub log: Log,
    pub session: String,
    pub id: u64,
    pub driver: Driver,
    pub options: GuardOptions,
    /// The ledger's `effect_count` when the turn read its history, plus its own effects since.
    pub seen_effect_count: Arc<Mutex<Option<u64>>>,
}

impl Turn {
    pub(super) fn new(log: Log, session: String, driver: Driver, options: GuardOptions) -> Self {
        let (id, seen_effect_count) = (NEXT_TURN_ID.fetch_add(1, Relaxed), Arc::default());
        Turn { log, session, id, driver, options, seen_effect_count }
    }

    pub(super) fn get_shared(&self) -> Result<Arc<SharedSession>> {
        self.log.engine.check_health()?;
        Ok(self.log.engine.get_attachment(&self.session))
    }

    pub(super) fn find_session(&self) -> Result<Option<SessionMetadata>> {
        self.log.engine.reader.find_session(&self.session)
    }

    /// Whether the next operation may have to read the session's events.
    pub(super) fn may_read(&self) -> Result<bool> {
        if self.log.engine.is_remote {
            return Ok(true);
        }
        let (shared, session) = (self.get_shared()?, self.find_session()?);
        let version = SessionVersion::from_metadata(session.as_ref());
        let is_cached = || {
            shared.ledger.try_lock().is_some_and(|ledger| ledger.version == version)
                && self.log.engine.is_cached(&self.session, version)
        };
        Ok(session.is_some() && !is_cached())
    }

    /// Returns the ledger as the log has it now.
    pub(super) fn read_ledger<'a>(
        &self,
        shared: &'a SharedSession,
    ) -> Result<MutexGuard<'a, Ledger>> {
        let mut ledger = shared.ledger.lock();
        let (engine, session) = (&self.log.engine, self.find_session()?);
        ledger.update(
            &*engine.reader,
            &self.session,
            session.as_ref(),
            engine.get_epoch(&self.session),
        )?;
        Ok(ledger)
    }

    /// The same, with no lookup if it is current.
    pub(super) fn lock_ledger<'a>(
        &self,
        shared: &'a SharedSession,
        locked: &LockedSession<'_>,
    ) -> Result<MutexGuard<'a, Ledger>> {
        let ledger = Some(shared.ledger.lock()).filter(|it| {
            (it.version, it.epoch)
                == (locked.get_version(), self.log.engine.get_epoch(&self.session))
        });
        ledger.map_or_else(|| self.read_ledger(shared), Ok)
    }

    /// Calls `inspect` with the ledger, and the lease if a guard in this process holds it. No call is
    /// between its dispatch and its claim meanwhile, where it would look open.
    pub(super) fn inspect_calls<T>(
        &self,
        inspect: impl FnOnce(&Ledger, Option<&SessionLease>) -> T,
    ) -> Result<T> {
        let shared = self.get_shared()?;
        let shared_lease = shared.lease.lock();
        let lease = shared_lease.upgrade();
        // A lease that is lost cannot be locked, and dispatches nothing.
        let _locked = lease.as_ref().and_then(|lease| lease.lock(&self.log.engine).ok());
        let ledger = self.read_ledger(&shared)?;
        Ok(inspect(&ledger, lease.as_deref()))
    }

    /// Shares the lease that another guard in this process holds, or else takes it.
    pub(super) fn acquire_session(&self, shared: &SharedSession) -> Result<Session> {
        let mut shared_lease = shared.lease.lock();
        let lease = match shared_lease.upgrade() {
            Some(lease) => lease,
            None => Arc::new(self.log.engine.try_acquire_session(&self.session)?),
        };
        *shared_lease = Arc::downgrade(&lease);
        Ok(Session { log: self.log.clone(), lease })
    }

    /// Marks the history as read. Fails with `CallRunning` while another turn runs a call.
    pub(super) fn mark_history_read(&self, ledger: &Ledger, lease: &SessionLease) -> Result<()> {
        let mut unfinished = ledger.list(CallFilter::Unfinished, u64::MAX);
        if let Some(call) =
            unfinished.find(|it| it.turn_id != Some(self.id) && is_running(it, lease))
        {
            return Err(Error::CallRunning(call.call_id.clone()));
        }
        *self.seen_effect_count.lock() = Some(ledger.effect_count);
        Ok(())
    }

    /// Whether another turn has dispatched an effect since this one read its history.
    pub(super) fn is_stale(&self, ledger: &Ledger) -> bool {
        self.seen_effect_count.lock().is_some_and(|count| count != ledger.effect_count)
    }

    pub(super) fn begin(&self) -> Result<()> {
        let shared = self.get_shared()?;
        let ledger = self.read_ledger(&shared)?;
        if ledger.list(CallFilter::Unfinished, u64::MAX).next().is_none() {
            *self.seen_effect_count.lock() = Some(ledger.effect_count);
            return Ok(());
        }
        drop(ledger);
        // Only the lease tells whether such a call runs in another process.
        let session = self.acquire_session(&shared)?;
        let locked = session.lock()?;
        self.mark_history_read(&*self.lock_ledger(&shared, &locked)?, &session.lease)
    }
}

pub(super) fn is_busy(error: &Error) -> bool {
    error.is_session_busy() || matches!(error, Error::CallRunning(_))
}

pub(super) fn is_running(record: &CallRecord, lease: &SessionLease) -> bool {
    record.result.is_none() && lease.running_calls.lock().contains(&*record.call_id)
}

impl Drop for Turn {
    fn drop(&mut self) {
        // Most keys are used once, and there may be millions.
        if self.driver == Driver::Key && self.log.engine.check_process().is_ok() {
            self.log.engine.evict(&self.session);
        }
    }
}
