//! Takes every interrupted session as far as is provably safe.

use std::time::Duration;

use serde::Serialize;

use super::action::{Action, ClaimedCall};
use super::decision::Context;
use super::obstacle::Obstacle;
use super::policy::Driver;
use super::tools::{Tools, Undispatched};
use crate::api::{Claim, History, Interrupted, Log, OpenCall, Run};
use crate::error::{Error, Result};
use crate::event::{Json, RunStatus};
use crate::recovery::{CallStatus, is_key_session};
use crate::runtime::{Async, Blocking, Io, Pending, await_out};

/// What [`Log::recover_all`] did.
#[derive(Debug)]
#[non_exhaustive]
pub struct Recovered<I: Io = Blocking> {
    /// The sessions that are running again.
    pub resumed: Vec<Resumed<I>>,
    /// Those that need a decision.
    pub left: Vec<Left>,
}

/// A session that is running again.
#[derive(Debug)]
pub struct Resumed<I: Io = Blocking> {
    /// Its new run.
    pub run: Run<I>,
    /// What to show the model.
    pub history: History,
}

/// A session that could not safely be taken further.
#[derive(Clone, Debug)]
pub struct Left {
    /// A fresh plan, ready for [`Log::recover`].
    pub interrupted: Interrupted,
    /// What stands in the way.
    pub obstacles: Vec<Obstacle>,
}

impl Log {
    /// Takes each interrupted session as far as is provably safe: retries what its mode allows,
    /// asks observers, and resumes the session if nothing is left open. It never guesses an
    /// outcome, and runs an undispatched call only if [told to](Tools::on_undispatched).
    ///
    /// ```
    /// use keelog::{Log, Mode, Obstacle, Tool, Tools};
    ///
    /// # let dir = tempfile::tempdir()?;
    /// # let path = dir.path().join("agent.keelog");
    /// # {
    /// #     let log = Log::open(&path)?.0;
    /// #     let _lost = log.session("a")?.start_run()?.dispatch("c1", "search", "", Mode::ReplaySafe)?;
    /// #     let _lost = log.session("b")?.start_run()?.dispatch("c1", "email", "", Mode::default())?;
    /// # }
    /// let tools = Tools::new()
    ///     .with("search", Tool::new(Mode::ReplaySafe, |_| Ok("3 hits")))
    ///     .with("email", Tool::new(Mode::NeverAutoRetry, |_| Ok("sent")));
    /// let (log, _) = Log::open(&path)?;
    /// let recovered = log.recover_all(&tools, ())?;
    /// assert_eq!(recovered.resumed[0].run.session().name(), "a");
    /// assert_eq!(recovered.left[0].obstacles, [Obstacle::MayHaveRun("c1".into())]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn recover_all(&self, tools: &Tools, environment: impl Serialize) -> Result<Recovered> {
        futures_lite::future::block_on(recover_all(self, tools, &Json::encode(&environment)?))
    }
}

impl Log<Async> {
    /// As the blocking [`Log::recover_all`].
    pub async fn recover_all(
        &self,
        tools: &Tools,
        environment: impl Serialize,
    ) -> Result<Recovered<Async>> {
        let environment = Json::encode(&environment)?;
        recover_all(self, tools, &environment).await
    }
}

async fn recover_all<I: Io>(
    log: &Log<I>,
    tools: &Tools,
    environment: &Json<'_>,
) -> Result<Recovered<I>> {
    let (mut resumed, mut left) = (Vec::new(), Vec::new());
    let recovery = await_out!(log.recovery())?;
    for interrupted in recovery.interrupted() {
        let outcome = match interrupted.plan() {
            plan if plan.needs_fork() => Err(vec![Obstacle::NeedsFork]),
            plan if recovery.has_gap() || plan.has_open_gap() => Err(vec![Obstacle::Gap]),
            plan if plan.ended == Some(RunStatus::Cancelled) => Err(vec![Obstacle::Cancelled]),
            _ => match recover_one(log, interrupted, tools, environment).await {
                // Another worker has taken over, or a watcher will.
                Err(Error::LeaseLost(_)) => continue,
                outcome => outcome?,
            },
        };
        match outcome {
            Ok(session) => resumed.extend(session),
            Err(obstacles) => {
                let interrupted = await_out!(log.plan(interrupted.session()))?.into();
                left.push(Left { interrupted, obstacles });
            }
        }
    }
    Ok(Recovered { resumed, left })
}

/// There is no run for a key, whose session is only ended.
async fn recover_one<I: Io>(
    log: &Log<I>,
    interrupted: &Interrupted,
    tools: &Tools,
    environment: &Json<'_>,
) -> Result<Result<Option<Resumed<I>>, Vec<Obstacle>>> {
    let session = match await_out!(log.recover(interrupted, environment)) {
        // Another worker has come first (P13).
        Err(Error::SessionHeld { .. } | Error::StalePlan(_) | Error::NoSuchSession(_)) => {
            return Ok(Ok(None));
        }
        Err(Error::SessionBusy(_)) => return Ok(Err(vec![Obstacle::Busy])),
        Err(Error::EnvironmentChanged { .. }) => {
            return Ok(Err(vec![Obstacle::EnvironmentChanged]));
        }
        other => other?,
    };
    let mut obstacles = Vec::new();
    if !interrupted.plan().unanswered.is_empty() {
        for call in await_out!(session.open_calls())? {
            let id = call.call_id.clone();
            obstacles.extend(match close_call(call, tools).await {
                Err(Error::UnknownTool(_)) => Some(Obstacle::UnknownTool(id)),
                Err(Error::OutcomeUnknown { message, .. }) => {
                    Some(Obstacle::OutcomeUnknown(id, message))
                }
                Err(Error::Event(unstorable)) => {
                    Some(Obstacle::OutcomeUnknown(id, unstorable.to_string()))
                }
                other => other?,
            });
        }
    }
    if !obstacles.is_empty() {
        return Ok(Err(obstacles));
    }
    if is_key_session(interrupted.session()) {
        return await_out!(session.run().clone().finish()).map(|_| Ok(None));
    }
    match await_out!(session.resume()) {
        Err(Error::Blocked { .. }) => Ok(Err(vec![Obstacle::NeedsFork])),
        other => other.map(|(run, history)| Ok(Some(Resumed { run, history }))),
    }
}

/// Gives one call its result, or says what prevents that.
async fn close_call<I: Io>(call: OpenCall<I>, tools: &Tools) -> Result<Option<Obstacle>> {
    match (call.status, tools.undispatched) {
        (CallStatus::DefinitelyNotDispatched, Undispatched::Deny) => {
            return await_out!(call.settle_unknown("recovery policy")).map(|()| None);
        }
        (CallStatus::DefinitelyNotDispatched, Undispatched::Run) => {
            return tools.get(&call.tool)?.execute(call.into_call()?).await.map(|_| None);
        }
        _ => {}
    }
    let needs_tool = call.status == CallStatus::Indeterminate && call.operation_id.is_some();
    let tool = needs_tool.then(|| tools.get(&call.tool)).transpose()?;
    let (session, log) = (call.run.session(), &call.run.session().log);
    let policy = tool.map(|tool| tool.get_policy(is_key_session(session.name())));
    let claimed = Box::new(ClaimedCall {
        claim: Claim::new(&call.run.with_io(), &call.call_id)?,
        details: call.to_details(),
        context: Context {
            driver: Driver::Recovery,
            policy,
            is_requested: false,
            retries_left: 1,
            max_crash_retries: log.engine.max_retries,
            has_nested_effect: false,
            has_attempted: false,
            has_observed: false,
        },
        retry_delay: Duration::ZERO,
        cause: None,
    });
    let mut action = await_out!(I::out(Pending::from_commit(claimed.resume())))?;
    if let Some((tool, policy)) = tool.zip(policy) {
        action = tool.recover(log, action, policy.is_keyed).await?;
    }
    Ok(match action {
        Action::RaiseUnknown(call) => Some(call.obstacle),
        Action::Pause => Some(Obstacle::Paused(call.call_id.clone())),
        _ => None,
    })
}
