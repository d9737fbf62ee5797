//! Where a session can be forked, and which side effects a cut leaves behind.

use std::fmt;

use serde::Serialize;

use super::collections::Map;
use super::{Planner, Refusal};
use crate::event::codec::LiveSeqs;
use crate::event::{Body, Event, Json, Mode, PROTOCOL, excerpt};

/// A call that ran, or may have, in a part of the history that the model no longer sees.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SideEffect {
    /// Its run.
    pub run: String,
    /// Its name in that run.
    pub call_id: String,
    /// The tool's name.
    pub tool: String,
    /// The arguments; `null` if the call itself is missing.
    pub args: Json<'static>,
    /// Whether a result was recorded.
    pub has_result: bool,
}

impl fmt::Display for SideEffect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let args = excerpt(self.args.text()).replace(char::is_control, "\u{fffd}");
        let outcome = if self.has_result { "has a recorded result" } else { "outcome unknown" };
        write!(f, "{}({args}), call {:?}: {outcome}", self.tool.escape_debug(), self.call_id)
    }
}

/// What the events after a cut say of one `call_id` of one run.
#[derive(Default)]
struct Evidence {
    /// More than one in a corrupt run, where the other events are ambiguous.
    calls: Vec<SideEffect>,
    may_have_run: bool,
    has_result: bool,
}

/// The calls with an event after `cut`, less those that provably had no side effect.
pub(crate) fn side_effects(events: &[Event<'_>], cut: u64) -> Vec<SideEffect> {
    let mut by_id: Map<(&str, &str), Evidence> = Map::default();
    for run in events.chunk_by(|a, b| a.run == b.run) {
        let has_protocol =
            matches!(&run[0].body, Body::RunStarted { protocol: Some(it), .. } if it == PROTOCOL);
        let last_gap = run.iter().rfind(|event| event.body == Body::LogGap {}).map(|gap| gap.seq);
        for event in run.iter().filter(|event| event.seq > cut) {
            let (Body::ToolCall { call_id, tool, .. }
            | Body::ToolDispatch { call_id, tool, .. }
            | Body::ToolResponse { call_id, tool, .. }) = &event.body
            else {
                continue;
            };
            let evidence = by_id.entry((&event.run, call_id)).or_default();
            let mut args =
                evidence.calls.last().is_none_or(|it| it.tool != *tool).then_some(Json::NULL);
            evidence.may_have_run |= match &event.body {
                Body::ToolCall { args: given, .. } => {
                    args = Some(given.clone().into_owned());
                    !has_protocol || last_gap > Some(event.seq)
                }
                Body::ToolResponse { operation_id, settled, is_error, .. } => {
                    evidence.has_result = !(*is_error && settled.is_some());
                    // With no dispatch, only a denial says that the tool did not run.
                    args.is_some() || operation_id.is_none() && evidence.has_result
                }
                dispatch => {
                    !matches!(dispatch, Body::ToolDispatch { mode: Some(Mode::ReplaySafe), .. })
                }
            };
            evidence.calls.extend(args.map(|args| {
                let (run, call_id, tool) =
                    (event.run.to_string(), call_id.to_string(), tool.to_string());
                SideEffect { run, call_id, tool, args, has_result: false }
            }));
        }
    }
    let effects =
        by_id.into_values().filter(|it| it.may_have_run || it.calls.len() > 1).flat_map(|it| {
            let has_result = it.has_result && it.calls.len() == 1;
            it.calls.into_iter().map(move |call| SideEffect { has_result, ..call })
        });
    effects.collect()
}

/// The last `seq` that a fork inherits: `at` if that is legal, or else the latest that is.
///
/// With `live`, only positions from its summary on are considered, and `None` means that the whole
/// history is needed to tell.
pub(crate) fn find_fork_point(
    events: &[Event<'_>],
    live: Option<&LiveSeqs>,
    at: Option<u64>,
) -> Option<Result<u64, Refusal>> {
    let from = live.map_or(0, |live| live.summary_seq);
    let mut planner = Planner::with_forks_of(events, live);
    let mut legal = Vec::new();
    for (index, event) in events.iter().enumerate() {
        planner.push(event);
        // A call that looks undispatched here may be dispatched by the very next event.
        let is_end_of_run = events.get(index + 1).is_none_or(|next| next.run != event.run);
        let resolver = planner.resolver();
        if event.seq >= from
            && !resolver.is_blocked()
            && (is_end_of_run || !(resolver.has_undispatched() || resolver.has_paused()))
        {
            legal.push(event.seq);
        }
    }
    if live.is_some() && legal.first().is_none_or(|first| at.is_some_and(|at| at < *first)) {
        return None;
    }
    let Some(seq) = at else { return Some(Ok(legal.last().copied().unwrap_or(0))) };
    let nearest = legal.into_iter().min_by_key(|other| other.abs_diff(seq));
    let why = if (1..=planner.resolver().last_seq()).contains(&seq) {
        "a call is open there, or the history up to there is blocked"
    } else {
        "the session has no such event"
    };
    Some(if nearest == at { Ok(seq) } else { Err(Refusal::IllegalSeq { seq, why, nearest }) })
}
