//! A simulated disk, and a crash explorer that tests an agent on it. Needs the feature `testkit`.
//!
//! [`Explorer`] runs an agent with a crash at every I/O operation and around every tool effect,
//! and again inside each recovery. This one charges twice, since it calls a charge `replay_safe`:
//!
//! ```
//! use std::cell::Cell;
//! use keelog::{Mode, testkit::{Explorer, Outcome, SimDisk}};
//!
//! let agent = |disk: &SimDisk, charges: &Cell<u32>| -> Outcome {
//!     let (log, recovery) = disk.options().open("/log")?;
//!     let charge = |_: &_| Ok(disk.effect(|| charges.set(charges.get() + 1))?);
//!     if log.reader().session("order")?.is_none() {
//!         let run = log.session("order")?.start_run()?;
//!         run.dispatch("c1", "charge", 5, Mode::ReplaySafe)?.run(charge)??;
//!     }
//!     for interrupted in recovery.interrupted() {
//!         for call in log.recover(interrupted, ())?.open_calls()? {
//!             call.retry()?.run(charge)??;
//!         }
//!     }
//!     Ok(())
//! };
//! let explorer = Explorer::new(Cell::default, agent, |_, charges| match charges.get() {
//!     0 | 1 => Ok(()),
//!     count => Err(format!("charged {count} times").into()),
//! });
//! let failure = explorer.explore().unwrap_err();
//! assert_eq!(failure.message, "charged 2 times");
//! assert_eq!(explorer.replay(&failure.point), Err(failure));
//! ```
//!
//! [`SimDisk`] also works alone, for tests of failed writes and of damage.

mod damage;
mod disk;
mod explorer;
mod fault;
mod image;
#[doc(hidden)]
pub mod internals;
mod machine;
mod node;
mod syscalls;

pub use disk::SimDisk;
pub use explorer::{BadCrashPoint, CrashPoint, Explorer, Failure, Outcome};
pub use fault::{Crash, Fault};
