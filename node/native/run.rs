//! A session, a run, and a call in it before and after its dispatch.

use keelog::{Async, Pending};
use napi_derive::napi;

use crate::failure::{Failure, Fallible, parse_json};
use crate::outcome::{Operation, Outcome};
use crate::queue::{Handle, Queue};
use crate::stream::encode_request;
use crate::task::Task;

#[napi]
pub struct Session(pub(crate) Handle<keelog::Session<Async>>);

#[napi]
impl Session {
    /// The run takes over the lease.
    #[napi]
    pub fn start_run(&self, environment: Option<String>) -> Task {
        let start = |session: keelog::Session<Async>| {
            Ok(match environment {
                Some(environment) => session.start_run_in(parse_json(&environment)?),
                None => session.start_run(),
            })
        };
        self.0.consume(start, Run::new)
    }
}

#[napi]
pub struct Run {
    #[napi(readonly)]
    pub name: String,
    #[napi(readonly)]
    pub session: String,
    run: Handle<keelog::Run<Async>>,
}

impl Run {
    pub fn new(queue: &Queue, run: keelog::Run<Async>) -> Self {
        let (name, session) = (run.name().into(), run.session().name().into());
        Run { name, session, run: Handle::new(queue, run) }
    }

    fn append_event(
        &self,
        append: impl FnOnce(&keelog::Run<Async>) -> Fallible<Pending<u64>> + Send + 'static,
    ) -> Task {
        self.run.submit(append, |_, seq| seq.cast_signed())
    }
}

#[napi]
impl Run {
    #[napi]
    pub fn append_message(&self, kind: String, content: String) -> Task {
        self.append_event(move |run| {
            let content = parse_json(&content)?;
            Ok(match &*kind {
                "system" => run.system_message(content),
                "user" => run.user_message(content),
                "assistant" => run.assistant_message(content),
                "reply" => run.reply(content),
                "thinking" => run.thinking(content),
                _ => return Err(Failure::from_argument(format!("unknown message kind {kind:?}"))),
            })
        })
    }

    #[napi]
    pub fn append_custom(&self, kind: String, data: String) -> Task {
        self.append_event(move |run| Ok(run.custom(&kind, parse_json(&data)?)))
    }

    #[napi]
    pub fn append_as(&self, format: String, messages: String) -> Task {
        self.run.submit(
            move |run| Ok(run.append_as(format.parse()?, parse_json(&messages)?)),
            |queue, calls| Vec::from_iter(calls.into_iter().map(|call| Call::new(queue, call))),
        )
    }

    #[napi]
    pub fn read_history_as(&self, format: String) -> Task {
        self.run.submit(
            move |run| Ok(run.history_as(format.parse()?)),
            |_, request| encode_request(&request),
        )
    }

    #[napi]
    pub fn dispatch(&self, call_id: String, tool: String, args: String, mode: String) -> Task {
        self.run.submit(
            move |run| Ok(run.dispatch(&call_id, &tool, parse_json(&args)?, mode.parse()?)),
            Dispatched::with_operation,
        )
    }

    #[napi]
    pub fn end(&self, status: String) -> Task {
        self.append_event(move |run| Ok(run.clone().end(status.parse()?)))
    }

    #[napi]
    pub fn close(&self) -> Task {
        self.run.close()
    }
}

#[napi]
pub struct Call {
    #[napi(readonly)]
    pub id: String,
    #[napi(readonly)]
    pub tool: String,
    #[napi(readonly)]
    pub args: String,
    call: Handle<keelog::Call<Async>>,
}

impl Call {
    fn new(queue: &Queue, call: keelog::Call<Async>) -> Self {
        let (id, tool, args) = (call.id().into(), call.tool().into(), call.args().text().into());
        Call { id, tool, args, call: Handle::new(queue, call) }
    }
}

#[napi]
impl Call {
    #[napi]
    pub fn dispatch(&self, mode: String) -> Task {
        self.call.consume(move |call| Ok(call.dispatch(mode.parse()?)), Dispatched::with_operation)
    }

    #[napi]
    pub fn deny(&self, reason: String) -> Task {
        self.call.consume(move |call| Ok(call.deny(&reason)), |_, ()| ())
    }

    #[napi]
    pub fn close(&self) -> Task {
        self.call.close()
    }
}

/// It keeps the session's lease until it is finished, even if its run is closed.
#[napi]
pub struct Dispatched(Handle<keelog::Dispatched<Async>>);

impl Dispatched {
    fn with_operation(queue: &Queue, call: keelog::Dispatched<Async>) -> (Self, Operation) {
        let operation = call.operation().into();
        (Dispatched(Handle::new(queue, call)), operation)
    }
}

#[napi]
impl Dispatched {
    #[napi]
    pub fn link_key(&self, tool: String, key: String) -> Task {
        self.0.run(move |call| Ok(call.link_key(&tool, &key)?))
    }

    /// Yields whether the call is complete.
    #[napi]
    pub fn finish(&self, outcome: Outcome) -> Task {
        let start = move |call: keelog::Dispatched<Async>| {
            let outcome = outcome.to_attempt_outcome(call.operation());
            Ok(call.finish_attempt(outcome))
        };
        self.0.consume(start, |_, is_complete| is_complete)
    }
}
