//! A holder's file. Its process locks it, so the kernel says whether that is alive, and the leader
//! lists its leases in it, so the next leader knows them. Nothing in it has to survive a power cut.

use std::io;

use slab::Slab;

use crate::error::StorageResult as Result;
use crate::fs::{Access, File, LockGuard};
use crate::storage::file::wal::{HOLDER_PREFIX, LogDir};
use crate::storage::metadata::SessionName;
use crate::storage::position::Position;

/// A kind, a `u16` length and a name. No slot crosses a page, so a kill cannot tear one. The first
/// holds the process id as text.
const SLOT_BYTES: usize = 2 << 10;
/// Where the first slot of a leader's own file has the end of the durable records, and its complement.
const DURABLE_END_OFFSET: u64 = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SlotKind {
    Lease = 1,
    /// In a leader's own file: a session whose holder has died.
    Orphan = 2,
}

/// Shows that this process is alive, until it is dropped.
pub(super) struct HolderLock {
    pub name: String,
    _guard: Option<LockGuard>,
}

impl HolderLock {
    pub(super) fn create(dir: &LogDir) -> Result<Self> {
        dir.check_not_removed()?;
        let name = format!(
            "{HOLDER_PREFIX}{}-{:016x}",
            std::process::id(),
            u64::from_le_bytes(dir.random()?)
        );
        let mut lock = HolderLock { name, _guard: None };
        lock.relock(dir).map(|()| lock)
    }

    /// Creates the file again, if it has been removed.
    pub(super) fn relock(&mut self, dir: &LogDir) -> Result<()> {
        if !is_alive(dir, &self.name) {
            self._guard =
                dir.handle.lock(&self.name).map_err(dir.wrap_error("lock", &self.name))?;
            // A leader may have removed it before it was locked. The next `Hello` finds that out.
            _ = dir.inherit_owner(&self.name);
        }
        Ok(())
    }
}

pub(super) fn parse_pid(holder: &str) -> Option<u32> {
    let (pid, random) = holder.strip_prefix(HOLDER_PREFIX)?.split_once('-')?;
    u64::from_str_radix(random, 16).ok().and(pid.parse().ok())
}

/// A holder that cannot be examined counts as alive, so that its leases are never granted twice.
pub(super) fn is_alive(dir: &LogDir, holder: &str) -> bool {
    dir.handle.is_locked(holder).unwrap_or(true)
}

pub(super) fn list_holders(dir: &LogDir) -> Result<Vec<(String, u32)>> {
    Ok(dir
        .list_names()?
        .into_iter()
        .filter_map(|name| parse_pid(&name).map(|pid| (name, pid)))
        .collect())
}

/// Returns each used slot of a holder's file. A file that is gone has none.
pub(super) fn read_slots(
    dir: &LogDir,
    holder: &str,
) -> Result<Vec<(usize, SlotKind, SessionName)>> {
    let read = || -> io::Result<_> {
        let (file, mut slot, mut slots) =
            (dir.handle.open(holder, Access::Read)?, [0; SLOT_BYTES], Vec::new());
        for index in 1.. {
            let len = file.read_fully((index * SLOT_BYTES) as u64, &mut slot)?;
            let [kind, low, high, rest @ ..] = &slot[..len] else { break };
            let kind =
                [SlotKind::Lease, SlotKind::Orphan].into_iter().find(|it| *it as u8 == *kind);
            let name = rest
                .get(..u16::from_le_bytes([*low, *high]).into())
                .and_then(|it| str::from_utf8(it).ok());
            slots.extend(kind.zip(name).map(|(kind, name)| (index, kind, name.into())));
        }
        Ok(slots)
    };
    Ok(crate::fs::if_found(read()).map_err(dir.wrap_error("read", holder))?.unwrap_or_default())
}

/// Returns the position up to which earlier leaders have acknowledged records to their clients.
pub(super) fn read_durable_end(dir: &LogDir) -> Result<Position> {
    let mut end = Position::START;
    for (holder, _) in list_holders(dir)? {
        let mut words = [[0; 8]; 2];
        let file = dir.handle.open(&holder, Access::Read);
        let read = file.and_then(|it| it.read_fully(DURABLE_END_OFFSET, words.as_flattened_mut()));
        crate::fs::if_found(read).map_err(dir.wrap_error("read", &holder))?;
        // The file is never synced, so a power cut can leave anything in it.
        let [position, complement] = words.map(u64::from_le_bytes);
        if position == !complement {
            end = end.max(position.into());
        }
    }
    Ok(end)
}

/// The leader's handle to the slots of a holder's file.
pub(super) struct SlotFile {
    file: Box<dyn File>,
    /// The bytes that each slot takes, at most.
    used: Slab<usize>,
    durable_end: Position,
}

impl SlotFile {
    pub(super) fn open(
        dir: &LogDir,
        holder: &str,
        used: impl Iterator<Item = usize>,
    ) -> Result<Self> {
        let used = used.chain([0]).map(|index| (index, SLOT_BYTES)).collect();
        Ok(SlotFile {
            file: dir.open_file(holder, Access::Write)?,
            used,
            durable_end: Position::START,
        })
    }

    pub(super) fn insert(&mut self, kind: SlotKind, name: &str) -> io::Result<usize> {
        let slot =
            [&[kind as u8][..], &(name.len() as u16).to_le_bytes(), name.as_bytes()].concat();
        self.file.write_all((self.used.vacant_key() * SLOT_BYTES) as u64, &slot)?;
        Ok(self.used.insert(slot.len()))
    }

    /// The name goes too, since its session may be deleted and vacuumed. If this fails, the next
    /// leader keeps the lease until its holder connects or dies.
    pub(super) fn remove(&mut self, index: usize) {
        let len = self.used.try_remove(index).unwrap_or(SLOT_BYTES);
        _ = self.file.write_all((index * SLOT_BYTES) as u64, &[0; SLOT_BYTES][..len]);
    }

    /// A failed write leaves an earlier position, which proves less and nothing false.
    pub(super) fn write_durable_end(&mut self, end: Position) {
        if std::mem::replace(&mut self.durable_end, end) != end {
            let words = [u64::from(end), !u64::from(end)].map(u64::to_le_bytes);
            _ = self.file.write_all(DURABLE_END_OFFSET, words.as_flattened());
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.used.len() == 1
    }
}
