//! What a worker knows of one of its leases.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use serde::Deserialize;

use crate::storage::metadata::{SessionName, SessionVersion};

pub(super) struct LeaseState {
    pub name: SessionName,
    /// With the worker's id, the fencing token.
    pub token: u64,
    /// A commit under it has failed. Later ones depend on that one, so they are refused too.
    is_lost: AtomicBool,
}

impl LeaseState {
    pub(super) fn new(name: &str, token: u64) -> Self {
        LeaseState { name: name.into(), token, is_lost: false.into() }
    }

    pub(super) fn new_lost(name: &str, token: u64) -> Self {
        LeaseState { is_lost: true.into(), ..LeaseState::new(name, token) }
    }

    pub(super) fn is_lost(&self) -> bool {
        self.is_lost.load(SeqCst)
    }

    /// Returns whether it was held until now.
    pub(super) fn mark_lost(&self) -> bool {
        !self.is_lost.swap(true, SeqCst)
    }
}

/// A session's row after a request for its lease.
#[derive(Clone, Copy, Default, Deserialize)]
pub(super) struct Grant {
    pub is_granted: bool,
    pub holder_pid: Option<u32>,
    /// Also that of a session that has no event yet.
    pub generation: u64,
    pub takeover_seq: u64,
    last_seq: u64,
    is_deleted: bool,
}

impl Grant {
    pub(super) fn get_version(&self) -> SessionVersion {
        match self.last_seq {
            _ if self.is_deleted => SessionVersion::Reserved,
            0 => SessionVersion::Absent,
            last_seq => SessionVersion::Live { generation: self.generation.into(), last_seq },
        }
    }
}
