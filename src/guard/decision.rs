//! The one table that says what happens next to a call with no result. Pure.

use super::obstacle::Obstacle;
use super::policy::{Driver, OnUnknown, ToolPolicy};
use crate::event::Mode;
use crate::recovery::{CallState, CallStatus};

/// What is known beside the call's own state.
#[derive(Clone, Copy, Debug)]
pub(super) struct Context {
    pub driver: Driver,
    /// `None` if the driver has no tool for the call.
    pub policy: Option<ToolPolicy>,
    /// The framework is making this call now, and will take its result.
    pub is_requested: bool,
    /// How often this driver may still retry it.
    pub retries_left: u32,
    /// The limit on retries after attempts that killed their process.
    pub max_crash_retries: u32,
    /// A call inside it may have had an effect, which a retry would repeat under a new identity.
    pub has_nested_effect: bool,
    pub has_attempted: bool,
    pub has_observed: bool,
}

pub(super) enum Decision {
    Dispatch,
    Resume,
    Retry,
    Observe,
    /// Completes it with the standard text for its state.
    Settle,
    Leave(fn(String) -> Obstacle),
}

/// The first row that matches wins.
pub(super) fn decide(call: &CallState<'_>, context: &Context) -> Decision {
    use CallStatus::{DefinitelyNotDispatched, Indeterminate, Parked, Paused};
    let is_recovery = context.driver == Driver::Recovery;
    let has_observer = context.policy.is_some_and(|policy| policy.has_observer);
    // Recovery makes one attempt or one observation, and then reports.
    let may_observe =
        has_observer && !context.has_observed && !(is_recovery && context.has_attempted);
    match call.status {
        DefinitelyNotDispatched if context.is_requested => Decision::Dispatch,
        DefinitelyNotDispatched if is_recovery => Decision::Leave(Obstacle::Undispatched),
        Paused if context.is_requested => Decision::Resume,
        Paused if is_recovery => Decision::Leave(Obstacle::Paused),
        DefinitelyNotDispatched | Paused if call.retries == 0 => Decision::Settle,
        Indeterminate if is_retryable(call, context) && context.retries_left > 0 => Decision::Retry,
        Indeterminate if call.dispatch.is_some() && may_observe => Decision::Observe,
        _ if may_tell_model(call, context) => Decision::Settle,
        Parked => Decision::Leave(Obstacle::Parked),
        _ if do_modes_allow_retry(call, context) => Decision::Leave(Obstacle::RetriesExhausted),
        _ => Decision::Leave(Obstacle::MayHaveRun),
    }
}

/// Whether this driver or a later one may run the tool again.
pub(super) fn is_retryable(call: &CallState<'_>, context: &Context) -> bool {
    do_modes_allow_retry(call, context) && call.crash_retries < context.max_crash_retries
}

/// Both must agree: the promise made at the time, and the code that would run now.
fn do_modes_allow_retry(call: &CallState<'_>, context: &Context) -> bool {
    let declared = context.policy.map(ToolPolicy::get_dispatch_mode);
    !context.has_nested_effect
        && call.dispatch.is_some_and(|(_, mode)| mode.allows_retry() && Some(mode) == declared)
}

fn may_tell_model(call: &CallState<'_>, context: &Context) -> bool {
    // A tool with no effect is a danger only if it kills the process each time that it is tried.
    let is_harmless = matches!(call.dispatch, Some((_, Mode::ReplaySafe)))
        && !context.has_nested_effect
        && (context.has_attempted || context.policy.is_none());
    matches!(context.driver, Driver::Turn(on_unknown) if is_harmless || on_unknown == OnUnknown::TellModel)
}
