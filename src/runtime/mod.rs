//! How operations wait: on the calling thread, or as futures that work on any async runtime.

mod commit;
mod io;
pub(crate) mod parallel;
mod pending;
mod pool;
mod sequencer;

#[cfg(feature = "postgres")]
pub(crate) use commit::Fallback;
pub(crate) use commit::{CommitOutcome, CommitQueue, PendingCommit};
pub(crate) use io::await_out;
pub use io::{Async, Blocking, Io};
pub use pending::Pending;
pub(crate) use pool::{Workload, unblock};
pub(crate) use sequencer::{Scope, Sequencer, Turn};
