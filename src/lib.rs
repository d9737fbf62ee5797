//! An embedded, append-only event log for agents, which never repeats a side effect.
//!
//! An agent records what it is about to do, does it, and records what happened. After any crash,
//! [`Log::open`] finds the end of the intact log, classifies every tool call, and returns either
//! a verified history to continue from or the exact reason why continuing is unsafe.
//!
//! ```
//! use keelog::{Log, Mode, Tool, Tools};
//!
//! # let dir = tempfile::tempdir()?;
//! # let path = dir.path().join("agent.keelog");
//! let tools = Tools::new().with("refund", Tool::new(Mode::Idempotent, |op| Ok(op.id().to_owned())));
//!
//! let (log, _) = Log::open(&path)?;
//! let recovered = log.recover_all(&tools, ())?;
//! for left in recovered.left {
//!     println!("{}", left.interrupted.plan());
//! }
//! for resumed in recovered.resumed {
//!     resumed.run.reply("Sorry for the wait.")?; // here a model goes on from `resumed.history`
//!     resumed.run.finish()?;
//! }
//!
//! if log.reader().session("order-17")?.is_none() {
//!     let run = log.session("order-17")?.start_run()?;
//!     run.user_message("Refund order 17")?;
//!     run.reply(tools.execute(run.tool_call("c1", "refund", 17)?)??)?;
//!     run.finish()?;
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | write | [`Log`], [`Session`], [`Run`], [`Call`] |
//! | recover | [`Log::recover_all`], or by hand [`Recovering`] and [`OpenCall`] |
//! | run a tool once for each key | [`Tool::with_key`], [`Tools::call_keyed`] |
//! | guard a framework's tool calls | [`guard`] |
//! | read | [`Reader`], [`Log::follow`] |
//! | plan a slice of events, with no log | [`plan`], [`replay`] |
//!
//! A method that returns `I::Out<T>` returns a [`Result<T>`] on a blocking handle, and a future of
//! one on an [`Async`] handle. Either way its work starts when it is called: see [`Pending`].

#![warn(missing_docs)]

mod api;
mod engine;
mod error;
mod event;
pub mod formats;
pub mod fs;
pub mod guard;
mod recovery;
mod runtime;
mod storage;
#[cfg(feature = "testkit")]
pub mod testkit;

pub use api::*;
pub use engine::{Ack, Fork};
pub use error::{Damage, Error, Result, StorageError};
pub use event::{
    Body, Continues, Digest, Disposition, Event, EventError, Json, MAX_BATCH_BYTES, MAX_DEPTH,
    MAX_EVENT_BYTES, MAX_NAME_BYTES, Mode, Observation, PROTOCOL, RunStatus,
};
pub use guard::{Left, Obstacle, Recovered, Resumed, Tool, Tools, Undispatched, get_key_session};
pub use recovery::{
    Block, BlockReason, Boundary, CallStatus, Decision, Plan, Reason, Refusal, Replay, RunDigest,
    SideEffect, Unanswered, plan, replay,
};
pub use runtime::{Async, Blocking, Io, Pending};
pub use storage::{
    Backup, BadPlace, Events, Holders, Loss, OwnedEvents, Position, Repaired, Tail, Vacuumed,
    Verified, is_database_url, redact_location,
};
