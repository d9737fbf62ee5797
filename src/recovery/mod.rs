//! The resolver, the planner and the digests. Pure: no I/O and no clock.
//!
//! The write path, `open`, the command line and the bindings all decide through [`Resolver`].

mod call;
mod collections;
mod digests;
mod edits;
mod fork;
mod keys;
mod plan;
mod planner;
mod refusal;
mod resolver;
mod run;
mod validate;

pub(crate) use call::CallState;
pub use call::{CallStatus, Reason};
pub(crate) use digests::Digests;
pub use fork::SideEffect;
pub(crate) use fork::{find_fork_point, side_effects};
pub(crate) use keys::{derive_operation_id, format_key_session, is_key_session};
pub(crate) use plan::EVIDENCE;
pub use plan::{Block, BlockReason, Boundary, Decision, Plan, Replay, RunDigest, Unanswered};
pub(crate) use planner::Planner;
pub use planner::{plan, replay};
pub use refusal::Refusal;
pub(crate) use resolver::{Mark, Resolver};
pub(crate) use validate::ValidationLimits;
