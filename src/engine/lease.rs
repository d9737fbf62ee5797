//! A session that is held for writing.

use std::any::Any;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use foldhash::HashSet;
use parking_lot::{Mutex, MutexGuard};

use super::batch::BatchItem;
use super::cache::{CachedSession, SessionState};
use super::commit::{Engine, Target};
use super::contention::retry;
use super::validator::ValidationMode;
use crate::error::{Error, Result};
use crate::event::{Event, check_name};
use crate::recovery::Plan;
use crate::runtime::PendingCommit;
use crate::storage::{CommitKind, Durability, Lease, LeaseCondition, LeaseStatus, LiveEvents};

/// The right to write a session. Its runs and calls share it; it ends when the last is dropped.
pub(crate) struct SessionLease {
    entry: Arc<CachedSession>,
    lease: Lease,
    /// The calls that a handle in this process is running or closing.
    pub running_calls: Mutex<HashSet<CompactString>>,
}

/// A leased session whose state cannot change meanwhile.
pub(crate) struct LockedSession<'a> {
    engine: &'a Engine,
    lease: &'a SessionLease,
    state: MutexGuard<'a, SessionState>,
}

impl Engine {
    /// Waits up to `timeout` for a holder to release the session.
    pub(crate) fn acquire_session(&self, name: &str, timeout: Duration) -> Result<SessionLease> {
        retry(timeout, || self.try_acquire_session(name))
    }

    pub(crate) fn try_acquire_session(&self, name: &str) -> Result<SessionLease> {
        check_name("session", name)?;
        let entry = self.cache.get(name);
        // Locked first, so that a delete or a fork in this process is waited for and not reported.
        let mut state = entry.state.lock();
        let (lease, version) = self.backend.acquire_lease(name)?;
        self.update_state(&mut state, name, version)?;
        drop(state);
        Ok(SessionLease { entry, lease, running_calls: Mutex::default() })
    }

    /// As [`acquire_session`](Self::acquire_session), if the session still has this very `plan`.
    pub(crate) fn acquire_planned_session(&self, plan: &Plan) -> Result<SessionLease> {
        let (name, entry) = (&plan.session, self.cache.get(&plan.session));
        let mut state = entry.state.lock();
        let (lease, _) = retry(Duration::ZERO, || self.backend.acquire_lease(name))?;
        let epoch = self.get_epoch(name);
        let session = self.reader.get_session(name)?;
        let live = self.reader.read_live_events(name, &session)?;
        let mut planner = live.build_planner();
        if planner.finish() != *plan {
            return Err(Error::StalePlan(name.clone()));
        }
        *state = SessionState::new(&session, &live, planner.into_resolver());
        self.cache.count_events(live.events.len());
        state.epoch = epoch;
        drop(state);
        Ok(SessionLease { entry, lease, running_calls: Mutex::default() })
    }
}

impl SessionLease {
    pub(crate) fn get_name(&self) -> &str {
        &self.entry.name
    }

    /// Whether the session's last run has a call that may have run, and has no result.
    pub(crate) fn has_call_in_progress(&self) -> bool {
        self.entry.state.lock().resolver.find_call_in_progress().is_some()
    }

    /// See [`Engine::get_attachment`]. This creates none.
    pub(crate) fn find_attachment<T: Any>(&self) -> Option<&T> {
        self.entry.attachment.get()?.downcast_ref()
    }

    pub(crate) fn get_condition(&self) -> LeaseCondition {
        LeaseCondition::Held(self.lease.token)
    }

    pub(crate) fn get_status(&self, engine: &Engine) -> LeaseStatus {
        engine.backend.get_lease_status(self.get_name(), self.lease.token)
    }

    /// See [`Backend::abandon_lease`](crate::storage::Backend::abandon_lease).
    pub(crate) fn abandon(self, engine: &Engine) {
        engine.backend.abandon_lease(self.get_name(), self.lease.token);
    }

    #[inline(always)]
    pub(crate) fn lock<'a>(&'a self, engine: &'a Engine) -> Result<LockedSession<'a>> {
        engine.check_health()?;
        let mut state = self.entry.state.lock();
        let is_stale = state.version.is_none() || state.epoch != engine.get_epoch(self.get_name());
        // Under a lost lease every commit is refused, so the store need not be reached.
        if is_stale && !self.get_status(engine).is_lost {
            let version = engine.backend.get_version(self.get_name(), self.get_condition())?;
            engine.update_state(&mut state, self.get_name(), version)?;
        }
        Ok(LockedSession { engine, lease: self, state })
    }

    /// Returns the session, locked, and its live events. They are read before the lock is taken, so
    /// that an append by another handle does not wait for the disk meanwhile.
    pub(crate) fn lock_with_history<'a>(
        &'a self,
        engine: &'a Engine,
    ) -> Result<(LockedSession<'a>, LiveEvents)> {
        let (reader, name) = (&engine.reader, self.get_name());
        let read_history = || reader.read_live_events(name, &reader.get_session(name)?);
        for _ in 0..8 {
            let (history, session) = (read_history()?, self.lock(engine)?);
            if history.events.last().is_some_and(|last| last.seq == session.resolver.last_seq()) {
                return Ok((session, history));
            }
        }
        // The appends never pause, so they have to wait after all.
        let session = self.lock(engine)?;
        Ok((session, read_history()?))
    }
}

impl LockedSession<'_> {
    pub(crate) fn commit(
        &mut self,
        events: &mut [Event<'_>],
        mode: ValidationMode<'_>,
        durability: Durability,
    ) -> Result<PendingCommit> {
        let (name, lease) = (self.lease.get_name(), self.lease.get_condition());
        let (targets, items) = (
            &mut [Target { name, state: &mut self.state, lease }],
            &mut BatchItem::from_events(events),
        );
        self.engine.commit(targets, items, mode, CommitKind::Append, durability)
    }
}

impl Deref for LockedSession<'_> {
    type Target = SessionState;

    fn deref(&self) -> &SessionState {
        &self.state
    }
}
