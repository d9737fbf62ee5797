//! A provider's messages into a live run, and a session's history out as a request.

use foldhash::HashSet;
use serde::Serialize;

use super::calls::strip_id_suffix;
use super::{Format, Request};
use crate::api::{Call, Log, Reader, Run};
use crate::error::{Error, Result};
use crate::event::{Body, Event, Json};
use crate::recovery::{CallStatus, plan, replay};
use crate::runtime::{Io, Pending, Scope};

impl<I: Io> Run<I> {
    /// Records a provider's reply as it came, in one batch, and returns the calls to run.
    ///
    /// It returns no call that the provider runs, that waits for approval, or that is part of a
    /// truncated or refused reply. The last kind is recorded as never having run.
    ///
    /// It also takes just the reply's message, items or content, and any messages that go to the
    /// provider. A result among those answers this run's open call with that id. Pass a
    /// [`Json`] to keep the text byte for byte.
    pub fn append_as(&self, format: Format, messages: impl Serialize) -> I::Out<Vec<Call<I>>> {
        I::out(Pending::try_start(|| {
            let messages = Json::encode(&messages)?;
            Ok(self.submit(&mut [], move |run, _| {
                let open = run.list_calls_without_result()?;
                let open = open.iter().map(|(call_id, tool)| (&**call_id, &**tool));
                let mut events = format.events(&messages, open)?;
                let unapproved = list_flagged_call_ids(&events, "approval");
                let (commit, mut calls) = run.stage_batch(&mut events)?;
                calls.retain(|call| !unapproved.contains(strip_id_suffix(call.id())));
                Ok((commit, calls))
            }))
        }))
    }

    /// What the model is to be shown now, as a request. See [`Reader::history_as`].
    ///
    /// An asynchronous call does not block it while this run is executing that call, or has not
    /// yet dispatched it.
    pub fn history_as(&self, format: Format) -> I::Out<Request> {
        let (session, name) = (self.session(), self.session().name().to_owned());
        let running_calls =
            session.lease.running_calls.lock().iter().map(|id| id.to_string()).collect();
        session.log.read(Scope::Read(session.name()), move |reader| {
            match reader.history_as(&name, format) {
                Err(blocked @ Error::Blocked { .. }) => {
                    let events = reader.events(&name, 1)?.to_vec()?;
                    replay_with_open_calls(events, &running_calls)
                        .map(|it| format.request(&it))
                        .ok_or(blocked)
                }
                other => other,
            }
        })
    }
}

/// The ids, without suffixes, of the calls whose `provider` has the member `flag`.
fn list_flagged_call_ids(events: &[Event<'_>], flag: &str) -> HashSet<String> {
    let is_flagged =
        |event: &&Event<'_>| event.provider.as_ref().is_some_and(|it| it.get(flag).is_some());
    let ids = events.iter().filter(is_flagged).filter_map(|event| event.body.call_id());
    ids.map(|id| strip_id_suffix(id).into()).collect()
}

/// The history of a session, with its open asynchronous calls. `None` if anything else blocks it,
/// including a dispatched call that is not in `running_calls`, whose outcome is unknown.
fn replay_with_open_calls(
    mut events: Vec<Event<'static>>,
    running_calls: &HashSet<String>,
) -> Option<Vec<Event<'static>>> {
    let (plan, last_seq) = (plan(&events), events.len() as u64);
    let get_member = |event: &Event<'_>, key| Some(event.provider.as_ref()?.get(key)?.into_owned());
    let last_run = events.iter().filter(|event| event.run == plan.last_run);
    let progress_ids: HashSet<_> = last_run
        .filter_map(|event| Some(get_member(event, "progress_of")?.as_str()?.into_owned()))
        .collect();
    for call in plan.unanswered.into_iter().filter(|call| call.run == plan.last_run) {
        let event = events.get(call.seq as usize - 1)?;
        let is_async = progress_ids.contains(&call.call_id)
            || get_member(event, "async").or(get_member(event, "approval")).is_some();
        let is_known = call.status == CallStatus::DefinitelyNotDispatched
            || running_calls.contains(&call.call_id) && call.cause.is_none();
        if !is_async || !is_known {
            return None;
        }
        // A temporary response makes the planner replay the call.
        let body = Body::ToolResponse {
            call_id: call.call_id.into(),
            tool: call.tool.into(),
            operation_id: call.operation_id.map(Into::into),
            result: Json::trusted("null"),
            is_error: false,
            settled: None,
        };
        events.push(Event::new(event.session.clone(), call.run, body));
    }
    let mut history = replay(&events).ok()?;
    history.retain(|event| event.seq <= last_seq);
    insert_request_template(events.swap_remove(0), &mut history);
    Some(history)
}

/// An import keeps the other keys of its request in the session's first event.
fn insert_request_template(first: Event<'static>, history: &mut Vec<Event<'static>>) {
    if matches!(first.body, Body::RunStarted { .. }) && first.provider.is_some() {
        history.insert(0, first);
    }
}

impl<I: Io> Log<I> {
    /// See [`Reader::history_as`].
    pub fn history_as(&self, session: &str, format: Format) -> I::Out<Request> {
        let name = session.to_owned();
        self.read(Scope::Read(session), move |reader| reader.history_as(&name, format))
    }
}

impl Reader {
    /// A session's [history](Self::history) as a [request](Format::request) that the provider
    /// accepts; [`Error::Blocked`](crate::Error::Blocked) if it is not safe to go on from it.
    pub fn history_as(&self, session: &str, format: Format) -> Result<Request> {
        let (first, mut history) = self.read_first_event_and_history(session)?;
        insert_request_template(first, &mut history);
        Ok(format.request(&history))
    }
}
