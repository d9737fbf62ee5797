//! The state machine behind every guard, every keyed tool and [`recover_all`](crate::Log::recover_all).
//!
//! A framework's adapter translates its hooks into this loop, and decides nothing:
//!
//! ```
//! use keelog::guard::{Action, AttemptOutcome, CallRequest, GuardOptions, ToolPolicy};
//! use keelog::{Json, Observed};
//!
//! # let dir = tempfile::tempdir()?;
//! # let (log, _) = keelog::Log::open(dir.path().join("log"))?;
//! let guard = log.guard("thread-17", GuardOptions::default());
//! guard.begin_turn()?;
//! let mut request = CallRequest::new("c1", "refund", Json::encode(&17)?);
//! request.identity = Some("message 4, call c1".into());
//!
//! let mut action = guard.begin_call(request, ToolPolicy::default())?;
//! let result = loop {
//!     action = match action {
//!         Action::Execute(attempt) => {
//!             guard.finish_attempt(attempt, AttemptOutcome::Returned(Json::string("refunded")))?
//!         }
//!         Action::Observe(probe) => guard.finish_observation(probe, Observed::Unreadable)?,
//!         Action::Wait(delay) => {
//!             std::thread::sleep(delay.duration);
//!             guard.resume_after(delay)?
//!         }
//!         Action::ReturnResult(result) => break Some(result.result),
//!         Action::Pause | Action::RaiseUnknown(_) => break None,
//!     };
//! };
//! assert_eq!(result, Some(Json::string("refunded")));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod action;
mod admission;
mod decision;
mod duplicate;
mod handle;
mod ledger;
mod machine;
mod obstacle;
mod outcome;
mod policy;
mod record;
mod recover_all;
mod request;
mod tool;
mod tools;
mod turn;
mod writer;

pub use action::{Action, Attempt, CallResult, Delay, Probe, UnknownCall};
pub use duplicate::Visibility;
pub use handle::{Guard, get_key_session};
pub use ledger::{CallFilter, HistoryVersion};
pub use obstacle::Obstacle;
pub use outcome::{AttemptOutcome, ExceptionType};
pub use policy::{GuardOptions, OnUnknown, ToolPolicy};
pub use record::{CallRecord, RecordState};
pub use recover_all::{Left, Recovered, Resumed};
pub use request::CallRequest;
pub use tool::Tool;
pub use tools::{Tools, Undispatched};
