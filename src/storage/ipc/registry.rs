//! Which process holds each lease, and which sessions have lost their holder.

use foldhash::HashMap;
use slab::Slab;

use super::holder::{self, HolderLock, SlotFile, SlotKind};
use crate::error::{Error, Result};
use crate::storage::backend::{Backend, Lease};
use crate::storage::file::wal::LogDir;
use crate::storage::holders::Holders;
use crate::storage::metadata::{SessionName, SessionVersion};
use crate::storage::position::Position;
use crate::storage::reader::BackendReader;

/// An index of `Registry::holders`.
pub(super) type HolderId = usize;
/// The leader's own process.
pub(super) const LOCAL: HolderId = 0;

struct Holder {
    name: String,
    pid: u32,
    /// `None` in a leader that has always been alone, and so pays for no file.
    slots: Option<SlotFile>,
    is_connected: bool,
}

struct Grant {
    holder: HolderId,
    lease: Lease,
    slot: Option<usize>,
}

struct Orphan {
    /// Tells one loss of a session from the next.
    id: u64,
    slot: Option<usize>,
}

pub(super) struct Registry {
    dir: LogDir,
    holders: Slab<Holder>,
    grants: HashMap<SessionName, Grant>,
    orphans: HashMap<SessionName, Orphan>,
    local_lock: Option<HolderLock>,
}

impl Registry {
    /// Takes over the leases that earlier leaders granted.
    pub(super) fn load(dir: &LogDir, backend: &dyn Backend) -> Result<Self> {
        let local = Holder {
            name: String::new(),
            pid: std::process::id(),
            slots: None,
            is_connected: true,
        };
        let mut registry = Registry {
            dir: dir.clone(),
            holders: Slab::from_iter([(LOCAL, local)]),
            grants: HashMap::default(),
            orphans: HashMap::default(),
            local_lock: None,
        };
        let (live, dead): (Vec<_>, Vec<_>) = holder::list_holders(dir)?
            .into_iter()
            .partition(|(name, _)| holder::is_alive(dir, name));
        for (name, pid) in live {
            let slots = holder::read_slots(dir, &name)?;
            let holder = match registry.add_holder(&name, pid, slots.iter().map(|it| it.0)) {
                // It has closed the log meanwhile.
                Err(_) if !holder::is_alive(dir, &name) => continue,
                holder => holder?,
            };
            for (slot, kind, session) in slots {
                if kind == SlotKind::Orphan {
                    registry.add_orphan(session)?;
                    registry.remove_slot(holder, Some(slot));
                } else if let Ok((lease, _)) = backend.acquire_lease(&session) {
                    registry.grants.insert(session, Grant { holder, lease, slot: Some(slot) });
                }
            }
        }
        for (name, _) in dead {
            holder::read_slots(dir, &name)?
                .into_iter()
                .try_for_each(|it| registry.add_orphan(it.2))?;
            dir.remove(&name)?;
        }
        Ok(registry)
    }

    fn add_holder(
        &mut self,
        name: &str,
        pid: u32,
        used: impl Iterator<Item = usize>,
    ) -> Result<HolderId> {
        self.record_local_leases()?;
        let slots = Some(SlotFile::open(&self.dir, name, used)?);
        Ok(self.holders.insert(Holder { name: name.into(), pid, slots, is_connected: false }))
    }

    /// From now on another process may survive this one, and has to learn what it held.
    fn record_local_leases(&mut self) -> Result<()> {
        if self.local_lock.is_some() {
            return Ok(());
        }
        let lock = HolderLock::create(&self.dir)?;
        let mut slots = SlotFile::open(&self.dir, &lock.name, [].into_iter())?;
        // On a full disk an operator must still get in. These slots only tell of a dead leader.
        self.grants
            .iter_mut()
            .for_each(|(name, it)| it.slot = slots.insert(SlotKind::Lease, name).ok());
        self.orphans
            .iter_mut()
            .for_each(|(name, it)| it.slot = slots.insert(SlotKind::Orphan, name).ok());
        (self.holders[LOCAL].slots, self.local_lock) = (Some(slots), Some(lock));
        Ok(())
    }

    fn add_orphan(&mut self, session: SessionName) -> Result<()> {
        if !self.grants.contains_key(&session) && !self.orphans.contains_key(&session) {
            let id = u64::from_le_bytes(self.dir.random()?);
            let slot = self.insert_slot(LOCAL, SlotKind::Orphan, &session).unwrap_or_default();
            self.orphans.insert(session, Orphan { id, slot });
        }
        Ok(())
    }

    fn insert_slot(
        &mut self,
        holder: HolderId,
        kind: SlotKind,
        session: &str,
    ) -> Result<Option<usize>> {
        let Holder { name, slots, .. } = &mut self.holders[holder];
        let slot = slots.as_mut().map(|slots| slots.insert(kind, session)).transpose();
        Ok(slot.map_err(self.dir.wrap_error("write", name))?)
    }

    fn remove_slot(&mut self, holder: HolderId, slot: Option<usize>) {
        if let Some((slots, slot)) = self.holders[holder].slots.as_mut().zip(slot) {
            slots.remove(slot);
        }
    }

    /// Returns `None` unless `name` is a live holder's file. The holder then has exactly `leases`,
    /// less any that another has taken.
    pub(super) fn connect(
        &mut self,
        backend: &dyn Backend,
        name: &str,
        leases: &[SessionName],
    ) -> Result<Option<HolderId>> {
        let Some(pid) = holder::parse_pid(name).filter(|_| holder::is_alive(&self.dir, name))
        else {
            return Ok(None);
        };
        let holder = match self.holders.iter().find(|(_, holder)| holder.name == name) {
            Some((holder, _)) => holder,
            None => self.add_holder(name, pid, [].into_iter())?,
        };
        self.holders[holder].is_connected = true;
        let kept = foldhash::HashSet::from_iter(leases);
        let released = self.list_sessions(holder).into_iter().filter(|it| !kept.contains(it));
        // Only a failed request leaves the leader with a lease that its holder does not know of.
        released.for_each(|session| self.orphan(holder, session));
        leases.iter().for_each(|session| _ = self.acquire(backend, holder, session));
        Ok(Some(holder))
    }

    /// Its leases stay until it connects again or [dies](Self::remove_dead_holders).
    pub(super) fn disconnect(&mut self, holder: HolderId) {
        self.holders[holder].is_connected = false;
    }

    fn list_sessions(&self, holder: HolderId) -> Vec<SessionName> {
        self.grants
            .iter()
            .filter(|(_, grant)| grant.holder == holder)
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// Returns whether a holder that may die unseen still has a lease.
    pub(super) fn remove_dead_holders(&mut self) -> bool {
        let disconnected = self.holders.iter().filter(|(_, holder)| !holder.is_connected);
        let dead = Vec::from_iter(
            disconnected.filter(|(_, it)| !holder::is_alive(&self.dir, &it.name)).map(|it| it.0),
        );
        for holder in dead {
            for session in self.list_sessions(holder) {
                self.grants.remove(&session);
                _ = self.add_orphan(session);
            }
            // A file that stays is removed by the next leader.
            _ = self.dir.remove(&self.holders.remove(holder).name);
        }
        self.holders.iter().any(|(_, it)| {
            !it.is_connected && it.slots.as_ref().is_some_and(|slots| !slots.is_empty())
        })
    }

    /// Returns the lease's token, and the session's version.
    pub(super) fn acquire(
        &mut self,
        backend: &dyn Backend,
        holder: HolderId,
        session: &str,
    ) -> Result<(u64, SessionVersion)> {
        let acquired = backend.acquire_lease(session);
        let (lease, version) = acquired.map_err(|error| self.name_holder(error, holder))?;
        let (token, slot) = (lease.token, self.insert_slot(holder, SlotKind::Lease, session)?);
        self.grants.insert(session.into(), Grant { holder, lease, slot });
        if let Some(orphan) = self.orphans.remove(session) {
            self.remove_slot(LOCAL, orphan.slot);
        }
        Ok((token, version))
    }

    pub(super) fn release(&mut self, holder: HolderId, session: &str) {
        if self.get_token(holder, session).is_some() {
            let slot = self.grants.remove(session).and_then(|grant| grant.slot);
            self.remove_slot(holder, slot);
        }
    }

    /// Releases the lease as its holder's death would.
    pub(super) fn orphan(&mut self, holder: HolderId, session: SessionName) {
        self.release(holder, &session);
        _ = self.add_orphan(session);
    }

    pub(super) fn record_durable_end(&mut self, end: Position) {
        self.holders[LOCAL].slots.iter_mut().for_each(|slots| slots.write_durable_end(end));
    }

    pub(super) fn get_token(&self, holder: HolderId, session: &str) -> Option<u64> {
        self.grants
            .get(session)
            .filter(|grant| grant.holder == holder)
            .map(|grant| grant.lease.token)
    }

    /// Turns a `SessionBusy` for `asker` into one that names another holder.
    pub(super) fn name_holder(&self, error: Error, asker: HolderId) -> Error {
        let Error::SessionBusy(session) = error else { return error };
        match self.grants.get(&*session).map(|grant| grant.holder) {
            Some(holder) if holder == asker => Error::SessionBusy(session),
            Some(holder) => Error::SessionHeld { session, pid: self.holders[holder].pid },
            // It has been released since.
            None => Error::Conflict(session),
        }
    }

    /// Also forgets the orphans that need no recovery.
    pub(super) fn list_holders(&mut self, reader: &(dyn BackendReader + 'static)) -> Holders {
        let is_finished = |name: &str| {
            reader.find_session(name).is_ok_and(|it| it.is_none_or(|it| it.is_at_rest))
        };
        for (_, orphan) in Vec::from_iter(self.orphans.extract_if(|name, _| is_finished(name))) {
            self.remove_slot(LOCAL, orphan.slot);
        }
        Holders {
            pids: self
                .grants
                .iter()
                .map(|(name, grant)| (name.clone(), self.holders[grant.holder].pid))
                .collect(),
            orphans: self.orphans.iter().map(|(name, orphan)| (name.clone(), orphan.id)).collect(),
            unlisted_writer: false,
        }
    }

    /// Ends this process's leases, as its death would, and writes to no holder's file afterwards.
    pub(super) fn close(&mut self) {
        let is_empty = self.holders[LOCAL].slots.as_ref().is_some_and(SlotFile::is_empty);
        self.holders.iter_mut().for_each(|(_, holder)| holder.slots = None);
        if let Some(lock) = self.local_lock.take().filter(|_| is_empty) {
            _ = self.dir.remove(&lock.name);
        }
    }
}
