//! The commits of this module, which keep a session's ledger current without reading it back.

use std::borrow::Cow;

use super::ledger::SharedSession;
use crate::api::{Run, Session};
use crate::engine::{LockedSession, ValidationMode};
use crate::error::{Error, Result};
use crate::event::{Body, Event, RunStatus};
use crate::recovery::{CallState, Refusal, format_key_session};
use crate::runtime::{Io, PendingCommit};
use crate::storage::Durability;

pub(super) fn commit<I: Io>(
    run: &Run<I>,
    locked: &mut LockedSession<'_>,
    events: &mut [Event<'_>],
    durability: Durability,
) -> Result<PendingCommit> {
    let version = locked.get_version();
    let commit = locked.commit(events, ValidationMode::Strict, durability)?;
    if let Some(shared) = run.session.lease.find_attachment::<SharedSession>()
        && let mut ledger = shared.ledger.lock()
        && ledger.version == version
    {
        events.iter().for_each(|event| ledger.apply(event));
        ledger.version = locked.get_version();
    }
    Ok(commit)
}

/// Returns the run that a guard writes to: the last one, or a new one if the session is at rest.
pub(super) fn select_run(session: &Session, locked: &LockedSession<'_>) -> Run {
    match locked.resolver.last_run().filter(|_| !locked.resolver.is_at_rest()) {
        Some(name) => Run::new(session, name),
        None => Run::new(session, &locked.get_next_run_name()),
    }
}

/// Commits `events`, with the start of `run` if it is new, and its end if no call stays open.
/// Even with no events, the commit is stored only after all earlier ones.
pub(super) fn commit_in_guard_run<'a>(
    run: &'a Run,
    locked: &mut LockedSession<'_>,
    events: &mut Vec<Event<'a>>,
) -> Result<PendingCommit> {
    let resolver = &locked.resolver;
    let is_new_run = !resolver.is_last_run(run.name());
    let count =
        |is_counted: fn(&Body<'_>) -> bool| events.iter().filter(|it| is_counted(&it.body)).count();
    let call_count = resolver.count_open_calls() + count(|it| matches!(it, Body::ToolCall { .. }));
    let is_idle = call_count == count(|it| matches!(it, Body::ToolResponse { .. }));
    let is_active = if is_new_run { !events.is_empty() } else { !resolver.has_ended() };
    if is_active && is_new_run {
        events.insert(0, run.event(Body::start_run(None, None)));
    }
    if is_active && is_idle {
        events.push(run.event(Body::RunEnded { status: RunStatus::Completed }));
    }
    // A remote store can refuse an earlier commit, and then refuses an empty one on this session too.
    if events.is_empty() && !run.session.log.engine.is_remote {
        return run.session.log.engine.backend.sync();
    }
    commit(run, locked, events, Durability::Immediate)
}

pub(super) fn get_call_state<'a, I: Io>(
    run: &Run<I>,
    locked: &'a LockedSession<'_>,
    call_id: &str,
) -> Result<CallState<'a>> {
    let state =
        locked.resolver.get_call_state(call_id).filter(|_| locked.resolver.is_last_run(run.name()));
    state.ok_or_else(|| Error::refused(run.session.name(), Refusal::CallDropped(call_id.into())))
}

/// Returns the operation id in the log's events, or an empty one if the call has no dispatch.
pub(super) fn get_operation_id(state: &CallState<'_>) -> Cow<'static, str> {
    state.dispatch.map_or("", |(id, _)| id).to_owned().into()
}

/// The link needs no sync of its own: the key's dispatch comes after it in the log.
pub(super) fn link_key<I: Io>(run: &Run<I>, call_id: &str, tool: &str, key: &str) -> Result<()> {
    let mut locked = run.session.lock()?;
    let operation_id = get_operation_id(&get_call_state(run, &locked, call_id)?);
    let link = Body::ToolKeyed { operation_id, key_session: format_key_session(tool, key).into() };
    commit(run, &mut locked, &mut [run.event(link)], Durability::Buffered).map(drop)
}
