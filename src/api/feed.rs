//! Appends on behalf of a program that runs its tools elsewhere.

use std::time::Duration;

use foldhash::HashMap;

use super::log::Log;
use crate::engine::{Ack, SessionLease};
use crate::error::Result;
use crate::event::Event;
use crate::runtime::Pending;
use crate::storage::LeaseCondition;

/// As [`Log::queue`], but it holds a session from a dispatch to its response. So no other process
/// recovers or settles a call that is still running.
pub struct Feed {
    log: Log,
    leases: HashMap<String, SessionLease>,
}

impl Log {
    /// Returns a feed that holds no session yet.
    pub fn feed(&self) -> Feed {
        Feed { log: self.clone(), leases: HashMap::default() }
    }
}

impl Feed {
    /// See [`Log::queue`].
    pub fn queue(&mut self, batch: &mut [Event<'_>]) -> Result<Pending<Vec<Ack>>> {
        let Feed { log: Log { engine, .. }, leases } = self;
        let queued = (|| {
            for event in batch.iter().filter(|event| event.body.starts_attempt()) {
                if !leases.contains_key(&*event.session) {
                    let lease = engine.acquire_session(&event.session, Duration::ZERO)?;
                    leases.insert(event.session.to_string(), lease);
                }
            }
            engine.queue(batch, |name| {
                leases.get(name).map_or(LeaseCondition::Free, SessionLease::get_condition)
            })
        })();
        for event in &*batch {
            if leases.get(&*event.session).is_some_and(|lease| !lease.has_call_in_progress()) {
                leases.remove(&*event.session);
            }
        }
        Pending::from_commit(queued).accepted()
    }
}
