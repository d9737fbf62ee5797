//! What a guard asks for next, and the claim on a call that comes with it.

use keelog::Async;
use keelog::guard::{self, AttemptOutcome, Guard};
use napi_derive::napi;

use crate::failure::require_open;
use crate::outcome::{Operation, Outcome};
use crate::queue::{Handle, Queue};
use crate::task::Task;

/// The union `Action` in `src/native.ts` has the fields of each kind.
#[napi(object, object_from_js = false)]
#[derive(Default)]
pub struct Action {
    pub kind: &'static str,
    pub claim: Option<Claim>,
    pub operation: Option<Operation>,
    pub duration: Option<f64>,
    pub is_error: Option<bool>,
    pub is_from_attempt: Option<bool>,
    pub call: Option<UnknownCall>,
    /// Of a last action: what a call that encloses this key has to record.
    pub outcome: Option<Outcome>,
}

#[napi(object, object_from_js = false)]
pub struct UnknownCall {
    pub session: String,
    pub call_id: String,
    pub tool: String,
    pub args: String,
    pub cause: Option<String>,
    pub is_settled: bool,
}

pub fn convert_action(queue: &Queue, guard: Guard<Async>, action: guard::Action) -> Action {
    let mut converted = Action::default();
    converted.kind = match &action {
        guard::Action::Execute(attempt) => {
            converted.operation = Some(attempt.operation().into());
            "execute"
        }
        guard::Action::Observe(probe) => {
            converted.operation = Some(probe.operation().into());
            "observe"
        }
        guard::Action::Wait(delay) => {
            converted.duration = Some(delay.duration.as_secs_f64() * 1000.0);
            "wait"
        }
        guard::Action::ReturnResult(result) => {
            converted.is_error = Some(result.is_error);
            converted.is_from_attempt = Some(result.is_from_attempt);
            "return"
        }
        guard::Action::RaiseUnknown(call) => {
            converted.call = Some(UnknownCall {
                session: call.session.clone(),
                call_id: call.call_id.clone(),
                tool: call.tool.clone(),
                args: call.args.text().into(),
                cause: call.cause.clone(),
                is_settled: call.is_settled,
            });
            "unknown"
        }
        guard::Action::Pause => "pause",
    };
    match converted.kind {
        "execute" | "observe" | "wait" => {
            converted.claim = Some(Claim { guard, action: Handle::new(queue, action) });
        }
        _ => converted.outcome = Some(AttemptOutcome::from(action).into()),
    }
    converted
}

#[napi]
pub struct Claim {
    guard: Guard<Async>,
    action: Handle<guard::Action>,
}

#[napi]
impl Claim {
    /// Reports the `outcome` of an attempt or an observation, or with none the end of a wait.
    #[napi]
    pub fn finish(&self, outcome: Option<Outcome>) -> Task {
        let (guard, next_guard) = (self.guard.clone(), self.guard.clone());
        let start = move |action| match (action, outcome) {
            (guard::Action::Execute(attempt), Some(outcome)) => {
                let outcome = outcome.to_attempt_outcome(attempt.operation());
                Ok(guard.finish_attempt(attempt, outcome))
            }
            (guard::Action::Observe(probe), Some(outcome)) => {
                Ok(guard.finish_observation(probe, outcome.to_observed()))
            }
            (guard::Action::Wait(delay), None) => Ok(guard.resume_after(delay)),
            _ => require_open(None),
        };
        self.action.consume(start, |queue, action| convert_action(queue, next_guard, action))
    }

    #[napi]
    pub fn link_key(&self, tool: String, key: String) -> Task {
        self.action.run(move |action| match action {
            guard::Action::Execute(attempt) => Ok(attempt.link_key(&tool, &key)?),
            _ => require_open(None),
        })
    }

    #[napi]
    pub fn close(&self) -> Task {
        self.action.close()
    }
}
