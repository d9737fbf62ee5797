//! Validates batches against their sessions, and commits them. It knows only the
//! [`Backend`](crate::storage::Backend) trait.

mod batch;
mod cache;
mod call_ids;
mod commit;
mod contention;
mod edit;
mod gap;
mod lease;
#[cfg(test)]
mod tests;
mod validator;

pub use batch::Ack;
pub(crate) use call_ids::make_call_ids_unique;
pub(crate) use commit::Engine;
pub use edit::Fork;
pub(crate) use lease::{LockedSession, SessionLease};
pub(crate) use validator::{ValidationMode, may_need_reading};
