//! The [`Backend`] trait, the types that cross it, and its implementations.

mod backend;
#[cfg(feature = "postgres")]
mod copy;
mod events;
pub(crate) mod file;
mod history;
mod holders;
#[cfg(unix)]
mod ipc;
mod location;
mod metadata;
mod open;
mod options;
mod position;
#[cfg(feature = "postgres")]
mod postgres;
mod reader;
mod reports;

pub(crate) use backend::{
    Backend, Commit, CommitKind, Durability, Lease, LeaseCondition, LeaseStatus, SessionWrite,
};
pub use events::{Events, OwnedEvents};
pub(crate) use history::LiveEvents;
pub(crate) use holders::HolderSource;
pub use holders::Holders;
pub use location::{is_database_url, redact_location};
pub(crate) use metadata::{
    Generation, SessionMetadata, SessionName, SessionVersion, has_ended_before,
};
pub(crate) use open::{backup, open, open_reader, repair};
pub(crate) use options::StorageOptions;
pub use position::Position;
pub(crate) use reader::{BackendReader, Selection, SessionFilter};
pub use reports::{Backup, BadPlace, Loss, Repaired, Tail, Vacuumed, Verified};
