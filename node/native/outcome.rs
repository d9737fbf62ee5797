//! What passes between the crate and a tool or its observer.

use keelog::guard::{AttemptOutcome, ExceptionType};
use keelog::{CallStatus, Json, Observed};
use napi_derive::napi;

use crate::failure::Failure;
use crate::task::Task;

#[napi(object, object_from_js = false)]
pub struct Operation {
    pub id: String,
    pub call_id: String,
    pub tool: String,
    pub args: String,
    pub attempt: u32,
}

impl From<&keelog::Operation> for Operation {
    fn from(operation: &keelog::Operation) -> Self {
        Operation {
            id: operation.id().into(),
            call_id: operation.call_id().into(),
            tool: operation.tool().into(),
            args: operation.args().text().into(),
            attempt: operation.attempt(),
        }
    }
}

/// How an attempt ended, or what an observer saw. `json` is the result, the error or the cause.
#[napi(object)]
pub struct Outcome {
    pub kind: String,
    pub json: String,
}

impl Outcome {
    pub fn to_attempt_outcome(&self, operation: &keelog::Operation) -> AttemptOutcome {
        let value = match Json::parse(&self.json) {
            Ok(value) => value,
            Err(error) => {
                return AttemptOutcome::Unresolved(format!("its result cannot be stored: {error}"));
            }
        };
        let get_cause = || value.as_str().unwrap_or(value.text().into()).into_owned();
        match &*self.kind {
            "returned" => AttemptOutcome::Returned(value.into_owned()),
            "failed" => AttemptOutcome::Failed(value.into_owned()),
            "no_effect" => AttemptOutcome::NoEffect(value.into_owned()),
            "not_started" => AttemptOutcome::from_key_refusal(operation, &get_cause()),
            "paused" => AttemptOutcome::Paused,
            "timed_out" => AttemptOutcome::TimedOut(get_cause()),
            "unresolved" => AttemptOutcome::Unresolved(get_cause()),
            "cancelled" => AttemptOutcome::Cancelled(get_cause()),
            _ => AttemptOutcome::Unknown(get_cause()),
        }
    }

    pub fn to_observed(&self) -> Observed {
        match (&*self.kind, Json::parse(&self.json).map(Json::into_owned)) {
            ("happened", Ok(result)) => Observed::Happened(result),
            ("failed", Ok(error)) => Observed::Failed(error),
            ("unchanged", _) => Observed::Unchanged,
            ("diverged", _) => Observed::Diverged,
            _ => Observed::Unreadable,
        }
    }
}

impl From<AttemptOutcome> for Outcome {
    fn from(outcome: AttemptOutcome) -> Self {
        let (kind, json) = match outcome {
            AttemptOutcome::Returned(result) => ("returned", result),
            AttemptOutcome::Failed(error) => ("failed", error),
            AttemptOutcome::NoEffect(error) => ("no_effect", error),
            AttemptOutcome::Paused => ("paused", Json::NULL),
            AttemptOutcome::Unknown(cause) => ("unknown", Json::string(&cause)),
            AttemptOutcome::TimedOut(cause) => ("timed_out", Json::string(&cause)),
            AttemptOutcome::Unresolved(cause) => ("unresolved", Json::string(&cause)),
            AttemptOutcome::Cancelled(cause) => ("cancelled", Json::string(&cause)),
        };
        Outcome { kind: kind.into(), json: json.text().into() }
    }
}

#[napi(object)]
pub struct ErrorType {
    pub name: String,
    pub is_declared: bool,
}

#[napi]
pub fn classify_error(chain: Vec<Vec<ErrorType>>, mode: String) -> Task {
    let convert = |it: ErrorType| ExceptionType { name: it.name, is_declared: it.is_declared };
    let chain = Vec::from_iter(chain.into_iter().map(|it| it.into_iter().map(convert).collect()));
    let outcome = mode.parse().map(|mode| AttemptOutcome::from_exception(&chain, mode, ""));
    Task::from_result(outcome.map(Outcome::from).map_err(Failure::from))
}

/// What a model is told of a call that will get no result.
#[napi]
pub fn get_standard_text(may_have_run: bool) -> &'static str {
    match may_have_run {
        true => CallStatus::Indeterminate.standard_text(),
        false => CallStatus::DefinitelyNotDispatched.standard_text(),
    }
}
