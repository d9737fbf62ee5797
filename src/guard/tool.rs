//! A tool's code, and the loop that carries out a guard's actions with it.

use std::cell::RefCell;
use std::sync::Arc;

use futures_lite::future::{Boxed, FutureExt};
use serde::{Deserialize, Serialize};

use super::action::{Action, Attempt, CallResult, UnknownCall};
use super::handle::Guard;
use super::outcome::{AttemptOutcome, format_error};
use super::policy::{GuardOptions, ToolPolicy};
use super::request::CallRequest;
use crate::api::{Call, Log, Observed, Operation, ToolError, parse_args};
use crate::error::{Error, Result};
use crate::event::{Json, Mode};
use crate::recovery::CallStatus;
use crate::runtime::{Io, Pending, await_out, unblock};

pub(super) type Outcome = Result<Json<'static>, ToolError>;

/// A key, and the arguments that are recorded with it.
type KeyedArgs = (String, Json<'static>);

thread_local! {
    /// The operation ids of the blocking tools that this thread is inside.
    static ENCLOSING: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

struct Enclosing;

impl Enclosing {
    fn enter(operation: &Operation) -> Self {
        ENCLOSING.with_borrow_mut(|ids| ids.push(operation.id().into()));
        Enclosing
    }
}

impl Drop for Enclosing {
    fn drop(&mut self) {
        ENCLOSING.with_borrow_mut(Vec::pop);
    }
}

/// The application's code, plain or async.
#[derive(Clone)]
enum Function<A, T> {
    Plain(Arc<dyn Fn(&A) -> T + Send + Sync>),
    Async(Arc<dyn Fn(A) -> Boxed<T> + Send + Sync>),
}

impl<A: Send + 'static, T: Send + 'static> Function<A, T> {
    async fn call<I: Io>(&self, argument: A) -> T {
        match self {
            Function::Plain(function) if I::IS_ASYNC => {
                let function = function.clone();
                unblock(move || function(&argument)).await
            }
            Function::Plain(function) => function(&argument),
            Function::Async(function) => function(argument).await,
        }
    }
}

/// A result that cannot be stored says nothing about the effect, so `?` makes it unknown.
fn encode(outcome: Result<impl Serialize, ToolError>) -> Outcome {
    Ok(Json::encode(&outcome?)?)
}

/// A tool: its mode, its function and, if its effect can be looked up, its observer.
#[derive(Clone)]
pub struct Tool {
    mode: Mode,
    function: Function<Operation, AttemptOutcome>,
    observer: Option<Function<Operation, Observed>>,
    evidence: Option<Function<Json<'static>, Outcome>>,
    key: Option<Function<Json<'static>, Result<KeyedArgs, ToolError>>>,
}

impl Tool {
    /// A tool that blocks. With an async log it runs on a thread pool.
    pub fn new<T: Serialize>(
        mode: Mode,
        function: impl Fn(&Operation) -> Result<T, ToolError> + Send + Sync + 'static,
    ) -> Self {
        Tool::from_outcomes(mode, move |operation| encode(function(operation)).into())
    }

    /// As [`new`](Self::new), for a tool that can tell more about how an attempt ended.
    pub fn from_outcomes(
        mode: Mode,
        function: impl Fn(&Operation) -> AttemptOutcome + Send + Sync + 'static,
    ) -> Self {
        let function = Function::Plain(Arc::new(move |operation| {
            let _enclosing = Enclosing::enter(operation);
            function(operation)
        }));
        Tool { mode, function, observer: None, evidence: None, key: None }
    }

    /// An async tool.
    pub fn new_async<T: Serialize, F: Future<Output = Result<T, ToolError>> + Send + 'static>(
        mode: Mode,
        function: impl Fn(Operation) -> F + Send + Sync + 'static,
    ) -> Self {
        let function = Function::Async(Arc::new(move |operation| {
            let outcome = function(operation);
            async move { encode(outcome.await).into() }.boxed()
        }));
        Tool { mode, function, observer: None, evidence: None, key: None }
    }

    /// Adds the function that looks for the effect of a call that may have run.
    pub fn observer(
        self,
        observer: impl Fn(&Operation) -> Observed + Send + Sync + 'static,
    ) -> Self {
        Tool { observer: Some(Function::Plain(Arc::new(observer))), ..self }
    }

    /// As [`observer`](Self::observer), for an async one.
    pub fn observer_async<F: Future<Output = Observed> + Send + 'static>(
        self,
        observer: impl Fn(Operation) -> F + Send + Sync + 'static,
    ) -> Self {
        Tool { observer: Some(Function::Async(Arc::new(move |it| observer(it).boxed()))), ..self }
    }

    /// Adds a function of the arguments whose result is recorded before each dispatch, as
    /// [evidence](Operation::evidence) for the observer. If it fails, the call is denied.
    pub fn evidence<A: for<'de> Deserialize<'de>, T: Serialize>(
        self,
        gather: impl Fn(A) -> Result<T, ToolError> + Send + Sync + 'static,
    ) -> Self {
        let gather = move |args: &Json<'static>| encode(gather(parse_args(args)?));
        Tool { evidence: Some(Function::Plain(Arc::new(gather))), ..self }
    }

    /// Adds a function of the arguments that says which calls are the same effect. The tool then
    /// has at most one effect for each key, in any session and any process.
    ///
    /// ```
    /// use keelog::{Mode, Tool, Tools};
    ///
    /// # let dir = tempfile::tempdir()?;
    /// # let (log, _) = keelog::Log::open(dir.path().join("log"))?;
    /// let refund = Tool::new(Mode::NeverAutoRetry, |_| Ok(format!("{:?}", std::time::Instant::now())));
    /// let tools = Tools::new().with("refund", refund.with_key(|order: u32| format!("order-{order}")));
    /// let receipt = tools.call_keyed(&log, "refund", 17)??;
    /// assert_eq!(tools.call_keyed(&log, "refund", 17)??, receipt);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn with_key<A: for<'de> Deserialize<'de>>(
        self,
        get_key: impl Fn(A) -> String + Send + Sync + 'static,
    ) -> Self {
        self.with_key_and_args(move |args| Ok((get_key(parse_args(args)?), parse_args(args)?)))
    }

    /// As [`with_key`](Self::with_key), for a tool whose arguments can be spelt in several ways.
    /// `normalize` returns the key and the one spelling. If it fails, nothing runs.
    pub fn with_key_and_args(
        self,
        normalize: impl Fn(&Json<'static>) -> Result<(String, Json<'static>), ToolError>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Tool { key: Some(Function::Plain(Arc::new(normalize))), ..self }
    }

    /// Returns its policy in the session of a key, or else in any other.
    pub(super) fn get_policy(&self, is_in_key_session: bool) -> ToolPolicy {
        let is_keyed = self.key.is_some() && !is_in_key_session;
        ToolPolicy { mode: self.mode, has_observer: self.observer.is_some() && !is_keyed, is_keyed }
    }

    async fn gather_evidence<I: Io>(
        &self,
        args: &Json<'static>,
    ) -> Result<Option<Json<'static>>, String> {
        match &self.evidence {
            Some(gather) => {
                gather.call::<I>(args.clone()).await.map(Some).map_err(format_tool_error)
            }
            None => Ok(None),
        }
    }

    /// Dispatches `call` and makes one attempt.
    pub(super) async fn execute<I: Io>(&self, mut call: Call<I>) -> Result<Outcome> {
        let policy = self.get_policy(false);
        if !policy.is_keyed {
            match self.gather_evidence::<I>(call.args()).await {
                Ok(Some(evidence)) => call = call.with_evidence(evidence)?,
                Ok(None) => {}
                Err(why) => {
                    return await_out!(call.deny(&why)).map(|()| Err(ToolError::failed(why)));
                }
            }
        }
        let log = call.run.session.log.clone();
        let dispatched = await_out!(call.dispatch(policy.get_dispatch_mode()))?;
        let operation = dispatched.operation().clone();
        let outcome = match policy.is_keyed {
            true => {
                self.attempt_keyed(&log, &operation, |key| {
                    dispatched.link_key(operation.tool(), key)
                })
                .await
            }
            false => self.function.call::<I>(operation.clone()).await,
        };
        await_out!(dispatched.finish_attempt(outcome.clone()))?;
        convert_outcome(outcome, operation.call_id())
    }

    /// Returns the key's last action, or else why nothing ran. `link` is told the key first.
    pub(super) async fn call_keyed<I: Io>(
        &self,
        log: &Log<I>,
        mut request: CallRequest,
        link: impl FnOnce(&str) -> Result<()>,
    ) -> Result<Result<Action, String>> {
        request.enclosing = ENCLOSING.with_borrow(Vec::clone);
        let get_key = self.key.as_ref().ok_or_else(|| Error::ToolHasNoKey(request.tool.clone()))?;
        let key = get_key.call::<I>(request.args.clone()).await.map_err(format_tool_error);
        let key = match (key, self.gather_evidence::<I>(&request.args).await) {
            (Err(why), _) | (_, Err(why)) => return Ok(Err(why)),
            (Ok((key, args)), Ok(evidence)) => {
                (request.args, request.evidence) = (args, evidence);
                key
            }
        };
        link(&key)?;
        let guard = log.guard_key(&request.tool, &key, GuardOptions::default());
        let action = await_out!(guard.begin_call(request, self.get_policy(true)))?;
        let run_tool = |attempt: Attempt| async {
            let outcome = self.function.call::<I>(attempt.operation().clone()).await;
            (attempt, outcome)
        };
        self.run_actions(action, Some(&guard), run_tool).await.map(Ok)
    }

    /// The attempt of an outer call, whose outcome is its key's.
    async fn attempt_keyed<I: Io>(
        &self,
        log: &Log<I>,
        operation: &Operation,
        link: impl FnOnce(&str) -> Result<()>,
    ) -> AttemptOutcome {
        let request = CallRequest::new("", operation.tool(), operation.args().clone());
        let why = match self.call_keyed(log, request, link).await {
            Ok(Ok(action)) => return action.into(),
            Ok(Err(why)) => why,
            Err(error @ Error::KeyConflict { .. }) => error.to_string(),
            Err(error) => return AttemptOutcome::Unresolved(error.to_string()),
        };
        AttemptOutcome::from_key_refusal(operation, &why)
    }

    /// Carries out the actions of a call that recovery has claimed, and returns the last.
    pub(super) async fn recover<I: Io>(
        &self,
        log: &Log<I>,
        action: Action,
        is_keyed: bool,
    ) -> Result<Action> {
        let run_tool = |attempt: Attempt| async move {
            let operation = attempt.operation();
            let outcome = match is_keyed {
                true => {
                    self.attempt_keyed(log, operation, |key| {
                        attempt.link_key(operation.tool(), key)
                    })
                    .await
                }
                false => self.function.call::<I>(operation.clone()).await,
            };
            (attempt, outcome)
        };
        self.run_actions(action, None::<&Guard<I>>, run_tool).await
    }

    /// Only a `guard` waits for other holders.
    async fn run_actions<I: Io, F: Future<Output = (Attempt, AttemptOutcome)>>(
        &self,
        mut action: Action,
        guard: Option<&Guard<I>>,
        run_tool: impl Fn(Attempt) -> F,
    ) -> Result<Action> {
        loop {
            let step = match (action, guard) {
                (Action::Execute(attempt), _) => {
                    let (attempt, outcome) = run_tool(attempt).await;
                    attempt.call.finish_attempt(outcome)
                }
                (Action::Observe(probe), _) if let Some(observer) = &self.observer => {
                    let observed = observer.call::<I>(probe.operation).await;
                    probe.call.finish_observation(&observed)
                }
                (Action::Wait(delay), Some(guard)) => {
                    let sleep = Function::Plain(Arc::new(|duration| std::thread::sleep(*duration)));
                    sleep.call::<I>(delay.duration).await;
                    action = await_out!(guard.resume_after(delay))?;
                    continue;
                }
                (last, _) => return Ok(last),
            };
            action = await_out!(I::out(Pending::from_commit(step)))?;
        }
    }
}

fn format_tool_error(error: ToolError) -> String {
    match error {
        ToolError::Failed(error) => format_error(&error),
        ToolError::Unknown(cause) => cause,
    }
}

/// A key's last action, as the outcome of whoever called it.
impl From<Action> for AttemptOutcome {
    fn from(action: Action) -> Self {
        match action {
            Action::ReturnResult(CallResult { result, is_error: false, .. }) => {
                Self::Returned(result)
            }
            Action::ReturnResult(CallResult { result, .. }) => Self::NoEffect(result),
            Action::RaiseUnknown(UnknownCall { is_settled: true, .. }) => {
                Self::Failed(Json::string(CallStatus::Indeterminate.standard_text()))
            }
            Action::RaiseUnknown(UnknownCall { session, cause, .. }) => Self::Unresolved(format!(
                "{}, in {session:?}",
                cause.as_deref().unwrap_or("a crash")
            )),
            _ => Self::Paused,
        }
    }
}

/// Returns the outcome of a call's first attempt as its caller gets it.
pub(super) fn convert_outcome(outcome: AttemptOutcome, call_id: &str) -> Result<Outcome> {
    use AttemptOutcome::*;
    let message = match outcome {
        Returned(result) => return Ok(Ok(result)),
        Failed(error) | NoEffect(error) => return Ok(Err(ToolError::Failed(error))),
        Paused => "it is paused".into(),
        Unknown(cause) | TimedOut(cause) | Unresolved(cause) | Cancelled(cause) => cause,
    };
    Err(Error::OutcomeUnknown { call_id: call_id.into(), message })
}
