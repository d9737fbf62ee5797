//! The file log: a directory of write-ahead segments, and an index derived from them.

mod appender;
mod backend;
mod backup;
mod checkpoint;
mod garbage;
mod index;
mod merging;
mod reader;
mod repair;
#[cfg(feature = "postgres")]
mod restore;
mod session_table;
mod source;
mod state;
mod store;
mod vacuum;
mod verify;
pub(crate) mod wal;

pub(super) use backend::{FileBackend, open_directory};
pub(super) use repair::repair;
#[cfg(feature = "postgres")]
pub(super) use restore::restore;
pub(super) use store::Store;
