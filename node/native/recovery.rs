//! JavaScript tools in the crate's registry, so that the crate's `recover_all` decides what runs.

use std::panic::resume_unwind;
use std::sync::{Arc, mpsc};

use keelog::guard::AttemptOutcome;
use keelog::{Json, Observed, Recovered, Tool, ToolError, Tools, Undispatched};
use napi::threadsafe_function::ThreadsafeFunctionCallMode;
use napi_derive::napi;

use crate::failure::{Failure, Fallible};
use crate::guard::Policy;
use crate::outcome::{Operation, Outcome};
use crate::queue::Queue;
use crate::run::Run;
use crate::stream::{encode_events, encode_plan};
use crate::task::Callback;

/// The union `Invocation` in `src/native.ts` has the fields of each kind.
#[napi(object, object_from_js = false)]
pub struct Invocation {
    pub kind: &'static str,
    pub tool: String,
    pub operation: Option<Operation>,
    pub args: Option<String>,
    pub responder: Responder,
}

#[napi]
pub struct Responder(mpsc::Sender<Outcome>);

#[napi]
impl Responder {
    #[napi]
    pub fn respond(&self, outcome: Outcome) {
        _ = self.0.send(outcome);
    }
}

#[derive(Clone)]
struct Invoker {
    callback: Arc<Callback<Invocation>>,
    tool: String,
}

impl Invoker {
    /// Blocks until the event loop responds. If that has ended, it unwinds to stop the recovery.
    fn invoke(
        &self,
        kind: &'static str,
        operation: Option<&keelog::Operation>,
        args: Option<&Json<'_>>,
    ) -> Outcome {
        let (sender, receiver) = mpsc::channel();
        let invocation = Invocation {
            kind,
            tool: self.tool.clone(),
            operation: operation.map(Into::into),
            args: args.map(|args| args.text().into()),
            responder: Responder(sender),
        };
        self.callback.call(invocation, ThreadsafeFunctionCallMode::NonBlocking);
        receiver.recv().unwrap_or_else(|error| resume_unwind(Box::new(error)))
    }

    fn run_tool(&self, operation: &keelog::Operation) -> AttemptOutcome {
        self.invoke("execute", Some(operation), None).to_attempt_outcome(operation)
    }

    fn run_observer(&self, operation: &keelog::Operation) -> Observed {
        self.invoke("observe", Some(operation), None).to_observed()
    }

    fn compute_key(&self, args: &Json<'_>) -> Result<(String, Json<'static>), ToolError> {
        let Outcome { kind, json } = self.invoke("identify", None, Some(args));
        let value = Json::parse(&json)?.into_owned();
        if kind == "returned" { Ok(value.decode()?) } else { Err(ToolError::Failed(value)) }
    }
}

pub fn build_registry(
    policies: Vec<(String, Policy)>,
    undispatched: &str,
    callback: Callback<Invocation>,
) -> Fallible<Tools> {
    let mut tools = Tools::new().on_undispatched(match undispatched {
        "leave" => Undispatched::Leave,
        "run" => Undispatched::Run,
        "deny" => Undispatched::Deny,
        other => {
            let message =
                format!(r#"undispatched must be "leave", "run" or "deny", not {other:?}"#);
            return Err(Failure::from_argument(message));
        }
    });
    let callback = Arc::new(callback);
    for (name, policy) in policies {
        let invoker = Invoker { callback: callback.clone(), tool: name.clone() };
        let (runner, observer) = (invoker.clone(), invoker.clone());
        let mut tool = Tool::from_outcomes(policy.parse()?.mode, move |it| runner.run_tool(it));
        if policy.has_observer {
            tool = tool.observer(move |it| observer.run_observer(it));
        }
        if policy.is_keyed {
            tool = tool.with_key_and_args(move |args| invoker.compute_key(args));
        }
        tools = tools.with(&name, tool);
    }
    Ok(tools)
}

/// Each resumed run with its history, and each other session's plan with its obstacles.
pub type Report = (Vec<(Run, String)>, Vec<(String, Vec<String>)>);

pub fn build_report(queue: &Queue, recovered: Recovered) -> Fallible<Report> {
    let left = recovered.left.iter().map(|left| {
        let obstacles = left.obstacles.iter().map(ToString::to_string).collect();
        Ok((encode_plan(left.interrupted.plan())?, obstacles))
    });
    let resumed = recovered.resumed.into_iter();
    let resumed = resumed.map(|it| (Run::new(queue, it.run.with_io()), encode_events(&it.history)));
    Ok((resumed.collect(), left.collect::<Fallible<_>>()?))
}
