//! `Session`: the one live writer of a conversation.

use std::sync::Arc;
use std::time::Duration;

use super::log::Log;
use super::reader::History;
use crate::engine::{LockedSession, SessionLease};
use crate::error::{Error, Result};
use crate::recovery::Plan;
use crate::runtime::{Blocking, Io, Scope};

/// A conversation, held for writing. While it, or a run or call from it, is alive, nothing else
/// can write the session, so a call that is still running cannot be settled from elsewhere.
#[derive(Clone)]
pub struct Session<I: Io = Blocking> {
    pub(crate) log: Log<I>,
    pub(crate) lease: Arc<SessionLease>,
}

impl<I: Io> Log<I> {
    /// Takes the lease of the session `name`, which exists from its first event on.
    ///
    /// # Errors
    ///
    /// [`Error::SessionBusy`] if it has a live writer, or [`Error::SessionHeld`] if that is in another
    /// process.
    pub fn session(&self, name: &str) -> I::Out<Session<I>> {
        let owned_name = name.to_owned();
        self.execute(Scope::Write(&[name]), move |log| {
            Ok(Session {
                lease: Arc::new(log.engine.acquire_session(&owned_name, Duration::ZERO)?),
                log: log.with_io(),
            })
        })
    }

    /// As [`session`](Self::session), but waits up to `timeout` for its holder to release it.
    pub fn session_within(&self, name: &str, timeout: Duration) -> I::Out<Session<I>> {
        let owned_name = name.to_owned();
        // Not a write, or the holder's own writes would wait for this.
        self.execute(Scope::Read(name), move |log| {
            let lease = Arc::new(log.engine.acquire_session(&owned_name, timeout)?);
            Ok(Session { lease, log: log.with_io() })
        })
    }
}

impl<I: Io> Session<I> {
    /// Its name.
    pub fn name(&self) -> &str {
        self.lease.get_name()
    }

    /// The same session, with methods that block or that return futures.
    pub fn with_io<J: Io>(&self) -> Session<J> {
        Session { log: self.log.with_io(), lease: self.lease.clone() }
    }

    /// The state of the session and of each of its calls.
    pub fn plan(&self) -> I::Out<Plan> {
        self.log.plan(self.name())
    }

    /// What the model is to be shown; empty for a new session.
    pub fn history(&self) -> I::Out<History> {
        let name = self.name().to_owned();
        self.log.read(Scope::Read(self.name()), move |reader| match reader.history(&name) {
            Err(Error::NoSuchSession(_)) => Ok(History::new()),
            other => other,
        })
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Result<LockedSession<'_>> {
        self.lease.lock(&self.log.engine)
    }

    /// See [`Log::execute`].
    pub(super) fn execute<T: Send + 'static>(
        &self,
        work: impl FnOnce(Session) -> Result<T> + Send + 'static,
    ) -> I::Out<T> {
        let lease = self.lease.clone();
        self.log.execute(Scope::Write(&[self.name()]), move |log| work(Session { log, lease }))
    }
}

impl<I: Io> std::fmt::Debug for Session<I> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Session").field(&self.name()).finish()
    }
}
