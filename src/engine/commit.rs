//! The engine, and the one path by which a batch is validated and committed.

use std::any::Any;
use std::sync::Arc;

use smallvec::SmallVec;

use super::batch::{Ack, BatchItem};
use super::cache::{SessionCache, SessionState, build_name_in_use_error};
use super::contention::retry_append;
use super::validator::{ValidationMode, Validator, may_need_reading};
use crate::error::{Error, Result, StorageError};
use crate::event::{Body, Event, EventError, MAX_BATCH_BYTES};
use crate::fs::{self, Disk};
use crate::recovery::ValidationLimits;
use crate::runtime::{CommitQueue, PendingCommit, Sequencer};
use crate::storage::{
    Backend, BackendReader, Commit, CommitKind, Durability, HolderSource, LeaseCondition,
    SessionVersion, SessionWrite,
};

/// About what a record's frame and an event's fixed fields add.
const EVENT_OVERHEAD_BYTES: usize = 48;

pub(crate) struct Engine {
    pub backend: Arc<dyn Backend>,
    pub reader: Arc<dyn BackendReader>,
    pub holders: HolderSource,
    /// See [`Backend::is_remote`].
    pub is_remote: bool,
    pub sequencer: Arc<Sequencer>,
    /// The source of timestamps and operation ids.
    pub disk: Arc<dyn Disk>,
    pub(super) cache: SessionCache,
    commit_queue: Arc<dyn CommitQueue>,
    pub max_retries: u32,
    fork_count: u64,
}

/// A session of a batch, locked and loaded.
pub(super) struct Target<'a> {
    pub name: &'a str,
    pub state: &'a mut SessionState,
    pub lease: LeaseCondition,
}

impl Engine {
    pub(crate) fn new(
        (backend, holders): (Arc<dyn Backend>, HolderSource),
        disk: Arc<dyn Disk>,
        max_retries: u32,
        cache_bytes: usize,
    ) -> Self {
        Engine {
            reader: backend.get_reader(),
            commit_queue: backend.subscribe(),
            holders,
            is_remote: backend.is_remote(),
            backend,
            sequencer: Arc::default(),
            disk,
            cache: SessionCache::new(cache_bytes),
            max_retries,
            fork_count: fs::get_fork_count(),
        }
    }

    /// Fails in a forked child, where other threads' locks may be held for ever.
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.fork_count == fs::get_fork_count() {
            Ok(())
        } else {
            Err(StorageError::Inherited.into())
        }
    }

    /// Fails in a forked child, and once the back end has failed.
    pub(crate) fn check_health(&self) -> Result<()> {
        self.check_process().and_then(|()| self.commit_queue.check_health())
    }

    /// Whether [`append`](Self::append) would read none of the sessions' events.
    pub(crate) fn can_validate_from_memory(&self, events: &[Event<'_>]) -> bool {
        !self.is_remote
            && events
                .iter()
                .all(|event| !may_need_reading(event) && self.cache.is_loaded(&event.session))
    }

    /// Returns the value that a higher layer keeps with the cached session `name`, if it is a `T`.
    pub(crate) fn get_attachment<T: Any + Default + Send + Sync>(&self, name: &str) -> Arc<T> {
        let attachment =
            self.cache.get(name).attachment.get_or_init(|| Arc::<T>::default()).clone();
        attachment.downcast().unwrap_or_default()
    }

    /// Whether taking the lease of the session `name`, at `version`, would read none of its events.
    pub(crate) fn is_cached(&self, name: &str, version: SessionVersion) -> bool {
        self.cache.get(name).state.try_lock().is_some_and(|state| state.version == Some(version))
    }

    /// Drops the cached session `name`, unless it is in use.
    pub(crate) fn evict(&self, name: &str) {
        self.cache.remove_if_idle(name);
    }

    /// Loads the session `name`, unless `state` describes the `version` that was just read.
    pub(super) fn update_state(
        &self,
        state: &mut SessionState,
        name: &str,
        version: SessionVersion,
    ) -> Result<()> {
        let epoch = self.get_epoch(name);
        state.version.take_if(|_| state.epoch != epoch);
        self.cache.count_events(state.update(&*self.reader, name, version)?);
        state.epoch = epoch;
        Ok(())
    }

    /// See [`Backend::get_epoch`].
    #[inline]
    pub(crate) fn get_epoch(&self, name: &str) -> u64 {
        if self.is_remote { self.backend.get_epoch(name) } else { 0 }
    }

    /// Appends events of any sessions that have no lease holder, and validates them again if another
    /// process has written first. A remote back end tells that only in the commit's outcome.
    pub(crate) fn append(
        &self,
        events: &mut [Event<'_>],
        mode: ValidationMode<'_>,
        durability: Durability,
    ) -> Result<(PendingCommit, Vec<Ack>)> {
        let durability = if self.is_remote { Durability::Immediate } else { durability };
        retry_append(events, |events| {
            let (commit, acks) =
                self.try_append(events, mode, durability, |_| LeaseCondition::Free)?;
            if self.is_remote {
                commit.wait()?;
            }
            Ok((commit, acks))
        })
    }

    /// The same, with no wait for the outcome. The sessions may be ones that the caller holds.
    pub(crate) fn queue(
        &self,
        events: &mut [Event<'_>],
        get_lease: impl Fn(&str) -> LeaseCondition,
    ) -> Result<(PendingCommit, Vec<Ack>)> {
        retry_append(events, |events| {
            self.try_append(events, ValidationMode::Strict, Durability::Immediate, &get_lease)
        })
    }

    fn try_append(
        &self,
        events: &mut [Event<'_>],
        mode: ValidationMode<'_>,
        durability: Durability,
        get_lease: impl Fn(&str) -> LeaseCondition,
    ) -> Result<(PendingCommit, Vec<Ack>)> {
        self.check_health()?;
        let is_import = matches!(mode, ValidationMode::Import);
        let mut items = BatchItem::from_events(events);
        // One order for all callers, so that two batches cannot wait for each other's sessions.
        items.sort_by(|a, b| a.event.session.cmp(&b.event.session));
        let sessions = items.chunk_by(BatchItem::is_same_session);
        let entries: SmallVec<_, 1> =
            sessions.map(|it| self.cache.get(&it[0].event.session)).collect();
        let mut states: SmallVec<_, 1> = entries.iter().map(|entry| entry.state.lock()).collect();
        let mut targets = SmallVec::<_, 1>::new();
        for (entry, state) in entries.iter().zip(&mut states) {
            let (name, lease) = (&*entry.name, get_lease(&entry.name));
            let version = self.backend.get_version(name, lease)?;
            if is_import && matches!(version, SessionVersion::Live { .. }) {
                return Err(build_name_in_use_error(&*self.reader, name, false));
            }
            self.update_state(state, name, version)?;
            targets.push(Target { name, state, lease });
        }
        let kind = if is_import { CommitKind::Import } else { CommitKind::Append };
        let commit = self.commit(&mut targets, &mut items, mode, kind, durability)?;
        if is_import {
            // An import's memory must not grow with all that it has imported.
            targets.iter_mut().for_each(|target| *target.state = SessionState::default());
        }
        Ok((commit, items.iter().map(BatchItem::to_ack).collect()))
    }

    /// Validates a batch and hands it to the back end. If that fails, each state is as it was.
    /// `items` come grouped in the order of `targets`, and are left in the batch's own order.
    #[inline(always)]
    pub(super) fn commit(
        &self,
        targets: &mut [Target<'_>],
        items: &mut [BatchItem<'_, '_>],
        mode: ValidationMode<'_>,
        kind: CommitKind<'_>,
        durability: Durability,
    ) -> Result<PendingCommit> {
        let validator = self.build_validator(items, mode)?;
        let mut undos = SmallVec::new();
        let sessions = items.chunk_by_mut(BatchItem::is_same_session);
        let validated = targets.iter_mut().zip(sessions).try_for_each(|(target, items)| {
            validator.validate_batch(target.state, items, &mut undos)
        });
        if targets.len() > 1 {
            items.sort_unstable_by_key(|item| item.index);
        }
        // No tool depends on history that is imported.
        let is_for_a_tool =
            !matches!(mode, ValidationMode::Import) && items.iter().any(is_tool_step);
        let durability = if is_for_a_tool { Durability::Immediate } else { durability };
        let commit = validated.and_then(|()| self.write(targets, items, kind, durability));
        if let Err(error) = &commit {
            for (undo, target) in undos.into_iter().zip(targets) {
                undo.apply(target.state);
                target.state.version.take_if(|_| matches!(error, Error::Conflict(_)));
            }
        }
        commit
    }

    /// Checks a batch against the limits, and gathers what its sessions are validated with.
    #[inline(always)]
    fn build_validator<'a>(
        &'a self,
        items: &[BatchItem<'_, '_>],
        mode: ValidationMode<'a>,
    ) -> Result<Validator<'a>> {
        let (mut bytes, mut runs_a_tool) = (0, false);
        for BatchItem { event, .. } in items {
            bytes += event.check()? + EVENT_OVERHEAD_BYTES;
            if !matches!(mode, ValidationMode::Import) {
                event.check_timestamp_unit()?;
            }
            runs_a_tool |= event.body.starts_attempt();
        }
        if bytes > MAX_BATCH_BYTES {
            return Err(EventError::BatchTooLarge.into());
        }
        let has_open_gap = runs_a_tool && self.reader.has_gap()?;
        let rules = ValidationLimits { max_retries: self.max_retries, has_open_gap };
        Ok(Validator {
            reader: &*self.reader,
            disk: &*self.disk,
            mode,
            rules,
            now_ms: self.disk.now_ms(),
        })
    }

    #[inline(always)]
    fn write(
        &self,
        targets: &mut [Target<'_>],
        items: &[BatchItem<'_, '_>],
        kind: CommitKind<'_>,
        durability: Durability,
    ) -> Result<PendingCommit> {
        // Loops, since collecting into a `SmallVec` is a call that a bulk load notices.
        let (mut writes, mut events) = (SmallVec::<_, 1>::new(), SmallVec::<_, 4>::new());
        for target in targets.iter() {
            writes.push(target.to_write());
        }
        for item in items.iter().filter(|item| !item.is_duplicate) {
            events.push((&*item.event, &item.snapshot));
        }
        let commit =
            self.backend.append(&mut writes, &Commit { kind, events: &events, durability })?;
        for (target, write) in targets.iter_mut().zip(&writes) {
            target.state.version = Some(write.version);
        }
        self.cache.count_events(items.len());
        Ok(commit)
    }
}

impl<'a> Target<'a> {
    fn to_write(&self) -> SessionWrite<'a> {
        let (version, last_seq) =
            (self.state.version.unwrap_or_default(), self.state.resolver.last_seq());
        SessionWrite { name: self.name, lease: self.lease, version, last_seq }
    }
}

/// Whether a tool, or its caller, acts on the event once it is acknowledged.
fn is_tool_step(item: &BatchItem<'_, '_>) -> bool {
    item.event.body.starts_attempt() || matches!(item.event.body, Body::ToolResponse { .. })
}
