//! `Run`: one attempt at a turn.

use std::borrow::Cow;
use std::sync::Arc;

use serde::Serialize;

use super::reader::History;
use super::session::Session;
use crate::engine::{LockedSession, ValidationMode, may_need_reading};
use crate::error::{Error, Result};
use crate::event::{Body, Event, Json, RunStatus};
use crate::runtime::{Blocking, Io, Pending, PendingCommit, Scope};

/// One attempt at a turn: messages, tool calls, and an end. Clones can write from many threads.
///
/// A run that is dropped before it ends is interrupted, exactly as if the process had died.
/// Methods that append one event return its `seq`.
#[derive(Clone, Debug)]
pub struct Run<I: Io = Blocking> {
    pub(crate) session: Session<I>,
    name: Arc<str>,
}

impl<I: Io> Session<I> {
    /// Starts the next run.
    ///
    /// # Errors
    ///
    /// [`Error::Interrupted`] if the last one has not ended, or has an open call: that one has
    /// to be [recovered](crate::Log::recover).
    pub fn start_run(&self) -> I::Out<Run<I>> {
        I::out(self.submit_start(None))
    }

    /// As [`start_run`](Self::start_run), and records the application's fingerprint of its
    /// workspace and tools, which recovery compares before any tool can run again.
    pub fn start_run_in(&self, environment: impl Serialize) -> I::Out<Run<I>> {
        I::out(Pending::try_start(|| Ok(self.submit_start(Some(Json::encode(&environment)?)))))
    }

    fn submit_start(&self, environment: Option<Json<'static>>) -> Pending<Run<I>> {
        self.log.submit(self, Scope::Write(&[self.name()]), &mut [], false, |session, _| {
            let mut locked = session.lock()?;
            if !locked.resolver.is_at_rest() {
                return Err(Error::Interrupted(session.name().into()));
            }
            let run = Run::new(session, &locked.get_next_run_name());
            let commit =
                run.commit(&mut locked, &mut [run.event(Body::start_run(environment, None))])?;
            Ok((commit, run))
        })
    }
}

impl<I: Io> Run<I> {
    pub(crate) fn new(session: &Session<I>, name: &str) -> Self {
        Run { session: session.clone(), name: name.into() }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its session.
    pub fn session(&self) -> &Session<I> {
        &self.session
    }

    /// The same run, with methods that block or that return futures.
    pub fn with_io<J: Io>(&self) -> Run<J> {
        Run { session: self.session.with_io(), name: self.name.clone() }
    }

    /// Records instructions to the model.
    pub fn system_message(&self, content: impl Serialize) -> I::Out<u64> {
        self.record(content, |content| self.submit_one(Body::SystemMessage { content }))
    }

    /// Records what the user said.
    pub fn user_message(&self, content: impl Serialize) -> I::Out<u64> {
        self.record(content, |content| self.submit_one(Body::UserMessage { content }))
    }

    /// Records what the model said on its way to an answer. A crash right after it trims it.
    pub fn assistant_message(&self, content: impl Serialize) -> I::Out<u64> {
        self.record(content, |content| {
            self.submit_one(Body::AssistantMessage { content, is_final: false })
        })
    }

    /// Records the model's finished answer to the user, which is never trimmed.
    pub fn reply(&self, content: impl Serialize) -> I::Out<u64> {
        self.record(content, |content| {
            self.submit_one(Body::AssistantMessage { content, is_final: true })
        })
    }

    /// Records the model's reasoning.
    pub fn thinking(&self, content: impl Serialize) -> I::Out<u64> {
        self.record(content, |content| self.submit_one(Body::Thinking { content }))
    }

    /// Records an event of the application's own, which the model never sees.
    pub fn custom(&self, kind: &str, data: impl Serialize) -> I::Out<u64> {
        self.record(data, |data| self.submit_one(Body::Custom { kind: Cow::Borrowed(kind), data }))
    }

    /// An event of this run, to fill in further and [`append`](Self::append).
    pub fn event<'a>(&'a self, body: Body<'a>) -> Event<'a> {
        Event::new(self.session.name(), &*self.name, body)
    }

    /// The id and the tool of each call that has no response, in order. It reads nothing.
    pub(crate) fn list_calls_without_result(&self) -> Result<Vec<(String, String)>> {
        let locked = self.session.lock()?;
        let calls = locked.resolver.calls_without_result();
        let mut calls: Vec<_> = calls.map(|(id, tool)| (id.into(), tool.into())).collect();
        calls.reverse();
        Ok(calls)
    }

    /// What the model is to be shown now.
    pub fn history(&self) -> I::Out<History> {
        self.session.history()
    }

    /// Ends the run as `completed`, which is refused while a call is open.
    pub fn finish(self) -> I::Out<u64> {
        self.end(RunStatus::Completed)
    }

    /// Ends the run.
    pub fn end(self, status: RunStatus) -> I::Out<u64> {
        I::out(self.submit_one(Body::RunEnded { status }))
    }

    fn record(
        &self,
        value: impl Serialize,
        submit: impl FnOnce(Json<'_>) -> Pending<u64>,
    ) -> I::Out<u64> {
        I::out(Pending::try_start(|| Json::with_encoded(&value, |json| Ok(submit(json)))))
    }

    /// Appends an event that is about no call, and yields its `seq`.
    #[inline(always)]
    fn submit_one(&self, body: Body<'_>) -> Pending<u64> {
        self.submit(&mut [self.event(body)], |run, events| Ok((run.stage(events)?, events[0].seq)))
    }

    /// See [`Log::submit`](super::log::Log::submit).
    #[inline(always)]
    pub(crate) fn submit<T: Send + 'static>(
        &self,
        events: &mut [Event<'_>],
        stage: impl FnOnce(&Self, &mut [Event<'_>]) -> Result<(PendingCommit, T)> + Send + 'static,
    ) -> Pending<T> {
        let may_read = I::IS_ASYNC && events.iter().any(may_need_reading);
        self.session.log.submit(self, Scope::Write(&[self.session.name()]), events, may_read, stage)
    }

    /// Validates `events` and hands them to the back end.
    #[inline(always)]
    pub(super) fn stage(&self, events: &mut [Event<'_>]) -> Result<PendingCommit> {
        self.commit(&mut self.session.lock()?, events)
    }

    /// The same, for a caller that has looked at the session under its lock.
    #[inline(always)]
    pub(super) fn commit(
        &self,
        locked: &mut LockedSession<'_>,
        events: &mut [Event<'_>],
    ) -> Result<PendingCommit> {
        locked.commit(events, ValidationMode::Strict, self.session.log.durability)
    }
}
