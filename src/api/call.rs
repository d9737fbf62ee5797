//! A recorded call whose tool has not started, and the methods of a run that record one.

use serde::Serialize;

use super::dispatched::{Claim, Dispatched, Outcome, build_response};
use super::operation::{CallDetails, Operation};
use super::run::Run;
use crate::engine::make_call_ids_unique;
use crate::error::{Error, Result};
use crate::event::{Body, Event, Json, Mode, RunStatus};
use crate::recovery::{CallStatus, EVIDENCE, is_key_session};
use crate::runtime::{Async, Blocking, Io, Pending, PendingCommit};

/// A recorded call whose tool has not started. Dropping it leaves it
/// `definitely_not_dispatched`, which is how it waits for an approval across a restart.
#[derive(Debug)]
#[must_use = "the tool runs only if the call is executed or dispatched"]
pub struct Call<I: Io = Blocking> {
    pub(crate) run: Run<I>,
    pub(super) details: CallDetails,
}

impl<I: Io> Run<I> {
    /// Records that the model asks for a tool. Nothing runs until the call is dispatched.
    ///
    /// If the run already has this `call_id`, the call gets a new one, and the given one is kept
    /// in the event's `provider`.
    pub fn tool_call(&self, call_id: &str, tool: &str, args: impl Serialize) -> I::Out<Call<I>> {
        I::out(Pending::try_start(|| {
            Ok(self.submit(&mut [self.build_call_event(call_id, tool, args)?], |run, events| {
                let mut locked = run.session.lock()?;
                make_call_ids_unique(&locked, events);
                let commit = run.commit(&mut locked, events)?;
                Ok((commit, Call::take_from(run, &mut events[0]).expect("it is a call")))
            }))
        }))
    }

    /// Records a call and its dispatch with one sync, for a tool that needs no approval.
    pub fn dispatch(
        &self,
        call_id: &str,
        tool: &str,
        args: impl Serialize,
        mode: Mode,
    ) -> I::Out<Dispatched<I>> {
        I::out(Pending::try_start(|| {
            let call = self.build_call_event(call_id, tool, args)?;
            Ok(self.submit(
                &mut [call, self.event(build_dispatch(call_id, tool, mode))],
                |run, events| {
                    let mut locked = run.session.lock()?;
                    make_call_ids_unique(&locked, events);
                    // The claim comes under the session's lock, before anyone else can learn of the call.
                    let claim = Claim::new(run, events[0].body.call_id().unwrap_or_default())?;
                    let commit = run.commit(&mut locked, events)?;
                    let details =
                        Call::take_from(run, &mut events[0]).expect("it is a call").details;
                    Ok((commit, Dispatched::new(claim, details, &events[1])))
                },
            ))
        }))
    }

    /// Appends events to this run as one batch, such as the blocks of one reply, and returns the
    /// new calls among them that the batch leaves undispatched and unanswered.
    pub fn append<'e>(&self, batch: impl IntoIterator<Item = Event<'e>>) -> I::Out<Vec<Call<I>>> {
        I::out(self.submit(&mut Vec::from_iter(batch), Run::stage_batch))
    }

    pub(crate) fn stage_batch(
        &self,
        batch: &mut [Event<'_>],
    ) -> Result<(PendingCommit, Vec<Call<I>>)> {
        let mut batch = Vec::from_iter(batch.iter_mut().map(|event| {
            let event = std::mem::replace(event, Event::new("", "", Body::LogGap {}));
            Event { session: self.session.name().into(), run: self.name().into(), ..event }
        }));
        let mut locked = self.session.lock()?;
        make_call_ids_unique(&locked, &mut batch);
        let mut last_seq = locked.resolver.last_seq();
        let commit = self.commit(&mut locked, &mut batch)?;
        // A duplicate has taken the `seq` of its original.
        batch.retain(|event| {
            let is_new = event.seq > last_seq;
            last_seq += u64::from(is_new);
            is_new
        });
        let calls = batch.iter_mut().filter_map(|event| Call::take_from(self, event));
        Ok((
            commit,
            calls.filter(|call| !locked.resolver.has_dispatch_or_response(call.id())).collect(),
        ))
    }

    fn build_call_event<'a>(
        &'a self,
        call_id: &'a str,
        tool: &'a str,
        args: impl Serialize,
    ) -> Result<Event<'a>> {
        let (call_id, tool, args) = (call_id.into(), tool.into(), Json::encode(&args)?);
        Ok(self.event(Body::ToolCall { call_id, tool, args }))
    }
}

fn build_dispatch<'a>(call_id: &'a str, tool: &'a str, mode: Mode) -> Body<'a> {
    let (call_id, tool, mode) = (call_id.into(), tool.into(), Some(mode));
    Body::ToolDispatch { call_id, tool, operation_id: None, args_digest: None, mode }
}

impl<I: Io> Call<I> {
    /// Moves the call out of a stored `tool_call` event.
    fn take_from(run: &Run<I>, event: &mut Event<'_>) -> Option<Self> {
        let Body::ToolCall { call_id, tool, args } =
            std::mem::replace(&mut event.body, Body::LogGap {})
        else {
            return None;
        };
        let details = CallDetails {
            operation_id: String::new(),
            call_id: call_id.into(),
            seq: event.seq,
            tool: tool.into(),
            args: args.into_owned(),
            evidence: None,
            hidden: event.hidden,
            retries: 0,
        };
        Some(Call { run: run.clone(), details })
    }

    /// Its `call_id`, which is unique in its run.
    pub fn id(&self) -> &str {
        &self.details.call_id
    }

    /// The tool's name.
    pub fn tool(&self) -> &str {
        &self.details.tool
    }

    /// The arguments.
    pub fn args(&self) -> &Json<'static> {
        &self.details.args
    }

    /// Records `evidence` with the dispatch, for an observer to compare the world with later.
    pub fn with_evidence(mut self, evidence: impl Serialize) -> Result<Self> {
        self.details.evidence = Some(Json::encode(&evidence)?);
        Ok(self)
    }

    /// Makes it durable that the tool is about to run. Run it only once this has succeeded.
    pub fn dispatch(self, mode: Mode) -> I::Out<Dispatched<I>> {
        let Call { run, details } = self;
        I::out(run.submit(&mut [], move |run, _| {
            let claim = Claim::new(run, &details.call_id)?;
            let evidence = details.evidence.as_ref().map(Json::borrowed);
            let evidence = evidence.map(|data| Body::Custom { kind: EVIDENCE.into(), data });
            let bodies =
                evidence.into_iter().chain([build_dispatch(&details.call_id, &details.tool, mode)]);
            let mut events = Vec::from_iter(bodies.map(|body| run.event(body)));
            let commit = stage_if_unchanged(
                run,
                &details,
                &mut events,
                CallStatus::DefinitelyNotDispatched,
                "dispatched",
            )?;
            let dispatch = events.pop().expect("the dispatch").into_owned();
            drop(events);
            Ok((commit, Dispatched::new(claim, details, &dispatch)))
        }))
    }

    /// Answers the call without running it. The model is told that it never ran, and `why`.
    pub fn deny(self, why: &str) -> I::Out<()> {
        let status = CallStatus::DefinitelyNotDispatched;
        let text = Json::string(format!("{} {why}", status.standard_text()).trim_end());
        I::out(self.settle(status, (text, true), "denied"))
    }

    /// Closes the call, if it is still in the `status` that the caller's answer assumes.
    pub(super) fn settle(
        self,
        status: CallStatus,
        result: (Json<'static>, bool),
        note: &str,
    ) -> Pending<()> {
        let (Call { run, details }, note) = (self, note.to_owned());
        run.submit(&mut [], move |run, _| {
            let _claim = Claim::new(run, &details.call_id)?;
            Ok((stage_settlement(run, &details, status, result, &note)?, ()))
        })
    }
}

/// Stages the response of a call that the caller has claimed, if it is still in `status`.
pub(super) fn stage_settlement<I: Io>(
    run: &Run<I>,
    details: &CallDetails,
    status: CallStatus,
    result: (Json<'_>, bool),
    note: &str,
) -> Result<PendingCommit> {
    let mut events = vec![build_response(run, details, result, Some(note))];
    // A key's run holds one call, and nobody resumes it.
    if is_key_session(run.session.name()) {
        events.push(run.event(Body::RunEnded { status: RunStatus::Completed }));
    }
    stage_if_unchanged(run, details, &mut events, status, "settled")
}

/// Stages events about the very call of `details`, if it is still in `status`.
fn stage_if_unchanged<I: Io>(
    run: &Run<I>,
    details: &CallDetails,
    events: &mut [Event<'_>],
    status: CallStatus,
    action: &'static str,
) -> Result<PendingCommit> {
    let mut locked = run.session.lock()?;
    let checked = locked.resolver.expect(&details.call_id, Some(details.seq), status, action);
    checked.map_err(|refusal| Error::refused(run.session.name(), refusal))?;
    run.commit(&mut locked, events)
}

impl Call {
    /// Runs `tool` between a durable dispatch and a durable response.
    ///
    /// The inner result is the tool's own: a failure there is recorded, and the run can go on.
    ///
    /// ```
    /// use keelog::{Error, Mode, ToolError};
    ///
    /// # let dir = tempfile::tempdir()?;
    /// # let (log, _) = keelog::Log::open(dir.path().join("log"))?;
    /// # let run = log.session("s")?.start_run()?;
    /// let declined = run.tool_call("c1", "charge", 5)?.execute(Mode::NeverAutoRetry, |_| {
    ///     Err::<(), _>(ToolError::failed("card declined"))
    /// })?;
    /// assert!(declined.is_err());
    ///
    /// let timed_out = run.tool_call("c2", "charge", 5)?.execute(Mode::NeverAutoRetry, |_| {
    ///     Err::<(), _>(ToolError::unknown("timeout"))
    /// });
    /// assert!(matches!(timed_out, Err(Error::OutcomeUnknown { .. })));
    /// assert_eq!(run.open_calls()?.len(), 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn execute<T: Serialize>(
        self,
        mode: Mode,
        tool: impl FnOnce(&Operation) -> Outcome<T>,
    ) -> Result<Outcome<T>> {
        self.dispatch(mode)?.run(tool)
    }
}

impl Call<Async> {
    /// Runs `tool` between a durable dispatch and a durable response. If this future is dropped
    /// once it has begun, the call is `indeterminate`.
    pub async fn execute<T: Serialize, F: Future<Output = Outcome<T>>>(
        self,
        mode: Mode,
        tool: impl FnOnce(Operation) -> F,
    ) -> Result<Outcome<T>> {
        self.dispatch(mode).await?.run(tool).await
    }
}
