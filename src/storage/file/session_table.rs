//! The leases of a file log's sessions, and a cache of their versions.

use foldhash::HashMap;
use slab::Slab;

use super::index::{Index, InvalidIndex};
use crate::storage::backend::{LeaseCondition, SessionWrite};
use crate::storage::metadata::{SessionName, SessionVersion};

/// How many sessions without a lease may be cached before they are all evicted.
const MAX_IDLE_SESSIONS: usize = 7 << 10;

#[derive(Default)]
pub(super) struct SessionTable {
    entries: HashMap<SessionName, Entry>,
    /// By lease token, so that a holder's commit needs no lookup by name.
    leased: Slab<SessionVersion>,
}

#[derive(Clone, Copy)]
enum Entry {
    Idle(SessionVersion),
    Leased { token: usize },
}

impl SessionTable {
    /// Returns the version of the session `name`, or `None` unless `lease` is satisfied.
    #[inline]
    pub(super) fn get_version(
        &mut self,
        index: &Index,
        name: &str,
        lease: LeaseCondition,
    ) -> Result<Option<SessionVersion>, InvalidIndex> {
        if let LeaseCondition::Held(token) = lease {
            return Ok(self.leased.get(token as usize).copied());
        }
        match self.entries.get(name) {
            Some(Entry::Leased { token }) => {
                Ok((lease == LeaseCondition::Any).then(|| self.leased[*token]))
            }
            // A vacuum frees a reserved name, so only the index knows whether it still is.
            Some(Entry::Idle(SessionVersion::Reserved)) | None => self.load(index, name).map(Some),
            Some(Entry::Idle(version)) => Ok(Some(*version)),
        }
    }

    fn load(&mut self, index: &Index, name: &str) -> Result<SessionVersion, InvalidIndex> {
        let version =
            SessionVersion::from_metadata(index.get_view(Some(name)).get_row(name)?.as_ref());
        if self.entries.len() >= self.leased.len() + MAX_IDLE_SESSIONS {
            self.entries.retain(|_, entry| matches!(entry, Entry::Leased { .. }));
        }
        self.entries.insert(name.into(), Entry::Idle(version));
        Ok(version)
    }

    #[inline]
    pub(super) fn set_version(&mut self, write: &SessionWrite<'_>) {
        let version = match write.lease {
            LeaseCondition::Held(token) => &mut self.leased[token as usize],
            _ => match self.entries.get_mut(write.name) {
                Some(Entry::Leased { token }) => &mut self.leased[*token],
                Some(Entry::Idle(version)) => version,
                None => return,
            },
        };
        *version = write.version;
    }

    /// Leases the session `name`, which is free and has `version`. Returns the token.
    pub(super) fn insert_lease(&mut self, name: &str, version: SessionVersion) -> u64 {
        let token = self.leased.insert(version);
        self.entries.insert(name.into(), Entry::Leased { token });
        token as u64
    }

    pub(super) fn remove_lease(&mut self, name: &str, token: u64) {
        if let Some(version) = self.leased.try_remove(token as usize) {
            self.entries.insert(name.into(), Entry::Idle(version));
        }
    }
}
