//! A call whose tool may run, and how its result is recorded.

use std::borrow::Cow;
use std::sync::Arc;

use compact_str::CompactString;
use serde::Serialize;

use super::operation::{CallDetails, Operation, ToolError};
use super::run::Run;
use crate::error::{Error, Result};
use crate::event::{Body, Event, Json};
use crate::runtime::{Async, Blocking, Io, Pending};

/// The rest of a longer cause is not recorded.
const MAX_CAUSE_BYTES: usize = 4 << 10;

/// What a tool returned, once that is durable. The error is always [`ToolError::Failed`].
pub(super) type Outcome<T> = Result<T, ToolError>;

/// A call whose dispatch is durable, so that its tool may run. It is `Send`, and keeps the
/// session's writer alive. Dropping it, or a panic, leaves the call `indeterminate`.
#[derive(Debug)]
#[must_use = "without a response the call is indeterminate"]
pub struct Dispatched<I: Io = Blocking> {
    pub(crate) claim: Claim<I>,
    pub(crate) operation: Operation,
}

/// Keeps other handles in this process from running or closing a call.
#[derive(Debug)]
pub(crate) struct Claim<I: Io> {
    pub run: Run<I>,
    call_id: CompactString,
}

impl<I: Io> Claim<I> {
    pub(crate) fn new(run: &Run<I>, call_id: &str) -> Result<Self> {
        if !run.session.lease.running_calls.lock().insert(call_id.into()) {
            return Err(Error::CallRunning(call_id.into()));
        }
        Ok(Claim { run: run.clone(), call_id: call_id.into() })
    }
}

impl<I: Io> Drop for Claim<I> {
    fn drop(&mut self) {
        if self.run.session.log.engine.check_process().is_ok() {
            self.run.session.lease.running_calls.lock().remove(&self.call_id);
        }
    }
}

pub(crate) fn build_response<'a, I: Io>(
    run: &'a Run<I>,
    details: &'a CallDetails,
    (result, is_error): (Json<'a>, bool),
    settled: Option<&str>,
) -> Event<'a> {
    let (call_id, tool) = (Cow::Borrowed(&*details.call_id), Cow::Borrowed(&*details.tool));
    let (operation_id, settled) = (None, settled.map(Json::string));
    let body = Body::ToolResponse { call_id, tool, operation_id, result, is_error, settled };
    Event { hidden: details.hidden, ..run.event(body) }
}

pub(crate) fn build_attempt_end(operation_id: &str, cause: &str) -> Body<'static> {
    let cause = Json::string(&cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)]);
    Body::ToolAttemptEnded { operation_id: operation_id.to_owned().into(), cause }
}

impl<I: Io> Dispatched<I> {
    /// `dispatch` is the call's `tool_dispatch`, as it was stored.
    pub(super) fn new(claim: Claim<I>, details: CallDetails, dispatch: &Event<'_>) -> Self {
        let Body::ToolDispatch { operation_id: Some(id), .. } = &dispatch.body else {
            unreachable!("an append fills in a dispatch's operation id")
        };
        let operation =
            Operation(Arc::new(CallDetails { operation_id: id.to_string(), ..details }));
        Dispatched { claim, operation }
    }

    /// What the tool needs: the operation id and the arguments.
    pub fn operation(&self) -> &Operation {
        &self.operation
    }

    /// The same call, with methods that block or that return futures.
    pub fn with_io<J: Io>(mut self) -> Dispatched<J> {
        // No call has an empty id, so dropping the old claim releases nothing.
        let claim = Claim {
            run: self.claim.run.with_io(),
            call_id: std::mem::take(&mut self.claim.call_id),
        };
        Dispatched { claim, operation: self.operation }
    }

    /// Records the tool's result. Hand the result on only once this has succeeded.
    pub fn respond(self, result: impl Serialize) -> I::Out<()> {
        I::out(Pending::try_start(|| Ok(self.submit_response(Json::encode(&result)?, false))))
    }

    /// Records that the tool definitely failed.
    pub fn fail(self, error: impl Serialize) -> I::Out<()> {
        I::out(Pending::try_start(|| Ok(self.submit_response(Json::encode(&error)?, true))))
    }

    /// Records whatever the tool returned, and hands it back.
    ///
    /// # Errors
    ///
    /// [`Error::OutcomeUnknown`] for a [`ToolError::Unknown`], once its cause is recorded.
    pub fn finish<T: Serialize>(self, outcome: Outcome<T>) -> I::Out<Outcome<T>> {
        I::out(Pending::try_start(|| {
            let response = match &outcome {
                Ok(result) => self.submit_response(Json::encode(result)?, false),
                Err(ToolError::Failed(error)) => self.submit_response(error.clone(), true),
                Err(ToolError::Unknown(message)) => {
                    let (call_id, message) =
                        (self.operation.call_id().into(), String::clone(message));
                    let recorded = self.submit_cause(message.clone());
                    let error = Error::OutcomeUnknown { call_id, message };
                    return Ok(Pending::after(recorded, Err(error)));
                }
            };
            Ok(Pending::after(response, Ok(outcome)))
        }))
    }

    fn submit_cause(self, cause: String) -> Pending<()> {
        self.claim.run.clone().submit(&mut [], move |run, _| {
            let Dispatched { claim: _claim, operation } = self;
            Ok((run.stage(&mut [run.event(build_attempt_end(operation.id(), &cause))])?, ()))
        })
    }

    fn submit_response(self, result: Json<'static>, is_error: bool) -> Pending<()> {
        // The closure owns the claim, which is released once the response is staged.
        self.claim.run.clone().submit(&mut [], move |run, _| {
            let Dispatched { claim: _claim, operation } = self;
            let mut events = [build_response(run, &operation.0, (result, is_error), None)];
            let commit = run.stage(&mut events)?;
            run.record_if_late(&commit, &operation.0, &events[0]);
            Ok((commit, ()))
        })
    }
}

impl Dispatched {
    /// Runs the tool, and [records](Self::finish) what it returns.
    pub fn run<T: Serialize>(
        self,
        tool: impl FnOnce(&Operation) -> Outcome<T>,
    ) -> Result<Outcome<T>> {
        let outcome = tool(&self.operation);
        self.finish(outcome)
    }
}

impl Dispatched<Async> {
    /// Runs the tool, and [records](Self::finish) what it returns.
    pub async fn run<T: Serialize, F: Future<Output = Outcome<T>>>(
        self,
        tool: impl FnOnce(Operation) -> F,
    ) -> Result<Outcome<T>> {
        let outcome = tool(self.operation.clone()).await;
        self.finish(outcome).await
    }
}
