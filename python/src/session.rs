//! Sessions and runs. A method that returns a `Pending` has queued its batch; any other blocks.

use keelog::{Async, Body, Event};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde_json::value::RawValue;

use crate::call::{Call, Dispatched, OpenCall};
use crate::decode::{Encoded, events, report};
use crate::encode::{Value, encode};
use crate::error::{OrRaise, caught, detached};
use crate::formats::{Exported, events_of_items, exported};
use crate::pending::Pending;
use crate::scope::{Held, Scope};

#[pyclass(frozen, module = "keelog._native")]
pub struct Session(pub Held<keelog::Session<Async>>);

#[pymethods]
impl Session {
    fn start_run(&self, environment: Option<Value>) -> PyResult<Pending> {
        let (session, scope) = (self.0.get()?, self.0.scope.clone());
        let start = || match environment {
            Some(environment) => session.start_run_in(environment.0),
            None => session.start_run(),
        };
        Pending::new(start, move |run| Run::new(&scope, run))
    }

    fn summarize(&self, py: Python<'_>, through: u64, content: Value) -> PyResult<u64> {
        let session = self.0.get()?;
        detached(py, || session.summarize(through, content.0).wait())
    }

    fn replace(&self, py: Python<'_>, seq: u64, content: Value) -> PyResult<u64> {
        let session = self.0.get()?;
        detached(py, || session.replace(seq, content.0).wait())
    }

    fn rewind<'py>(&self, py: Python<'py>, to: u64) -> PyResult<Bound<'py, PyAny>> {
        let session = self.0.get()?;
        report(py, &detached(py, || session.rewind(to).wait())?)
    }

    fn close(&self) {
        self.0.scope.close();
    }
}

#[pyclass(frozen, module = "keelog._native")]
pub struct Run {
    run: Held<keelog::Run<Async>>,
    #[pyo3(get)]
    name: String,
    #[pyo3(get)]
    session_name: String,
}

impl Run {
    pub fn new(scope: &Scope, run: keelog::Run<Async>) -> Self {
        let (name, session_name) = (run.name().into(), run.session().name().into());
        Run { run: scope.hold(run), name, session_name }
    }
}

#[pymethods]
impl Run {
    fn session(&self) -> PyResult<Session> {
        Ok(Session(self.run.scope.hold(self.run.get()?.session().clone())))
    }

    fn message(&self, kind: &str, content: Value) -> PyResult<Pending> {
        let record: fn(&keelog::Run<Async>, Box<RawValue>) -> _ = match kind {
            "system" => keelog::Run::system_message,
            "user" => keelog::Run::user_message,
            "assistant" => keelog::Run::assistant_message,
            "reply" => keelog::Run::reply,
            "thinking" => keelog::Run::thinking,
            _ => {
                let error = PyValueError::new_err(format!("unknown kind of message {kind:?}"));
                return Err(crate::error::with_code("unknown_variant", error));
            }
        };
        let run = self.run.get()?;
        Pending::plain(|| record(&run, content.0))
    }

    fn custom(&self, kind: &str, data: Value) -> PyResult<Pending> {
        let run = self.run.get()?;
        Pending::plain(|| run.custom(kind, data.0))
    }

    fn tool_call(&self, call_id: &str, tool: &str, args: Value) -> PyResult<Pending> {
        let (run, scope) = (self.run.get()?, self.run.scope.clone());
        Pending::new(|| run.tool_call(call_id, tool, args.0), move |call| Call::new(&scope, call))
    }

    fn dispatch(&self, call_id: &str, tool: &str, args: Value, mode: &str) -> PyResult<Pending> {
        let (run, mode) = (self.run.get()?, mode.parse().or_raise()?);
        Pending::new(|| run.dispatch(call_id, tool, args.0, mode), Dispatched::new)
    }

    /// Each event has a `session` and a `run`, which the core overwrites.
    fn append(&self, batch: &Bound<'_, PyAny>) -> PyResult<Pending> {
        let text = encode(batch, 2)?;
        let batch = Event::parse_batch(&text).or_raise()?;
        self.calls(|run| run.append(batch))
    }

    fn append_as(&self, format: &str, messages: Value) -> PyResult<Pending> {
        let format = format.parse().or_raise()?;
        self.calls(|run| run.append_as(format, messages.0))
    }

    fn history_as<'py>(&self, py: Python<'py>, format: &str) -> PyResult<Exported<'py>> {
        let (run, format) = (self.run.get()?, format.parse().or_raise()?);
        exported(py, &detached(py, || run.history_as(format).wait())?)
    }

    /// One batch: a rewind, if there is one, an array of Responses items, and one more event.
    fn append_items(
        &self,
        rewind_to: Option<u64>,
        items: &Encoded,
        last: &Encoded,
    ) -> PyResult<Pending> {
        let mut batch =
            Vec::from_iter(rewind_to.map(|to| Event::new("", "", Body::Rewound { to })));
        batch.extend(caught(|| events_of_items(&items.0))?);
        batch.push(Event::parse(last.0.text()).or_raise()?);
        self.calls(|run| run.append(batch))
    }

    fn open_calls(&self, py: Python<'_>) -> PyResult<Vec<OpenCall>> {
        let run = self.run.get()?;
        let calls = detached(py, || run.open_calls().wait())?;
        Ok(calls.into_iter().map(|call| OpenCall::new(&self.run.scope, call)).collect())
    }

    fn open_call(&self, py: Python<'_>, call_id: &str) -> PyResult<OpenCall> {
        let run = self.run.get()?;
        Ok(OpenCall::new(&self.run.scope, detached(py, || run.open_call(call_id).wait())?))
    }

    fn end(&self, status: &str) -> PyResult<Pending> {
        let (run, status) = (self.run.get()?, status.parse().or_raise()?);
        Pending::plain(|| run.end(status))
    }

    fn close(&self) {
        self.run.scope.close();
    }
}

impl Run {
    fn calls(
        &self,
        append: impl FnOnce(&keelog::Run<Async>) -> keelog::Pending<Vec<keelog::Call<Async>>>,
    ) -> PyResult<Pending> {
        let (run, scope) = (self.run.get()?, self.run.scope.clone());
        let wrap = move |calls: Vec<_>| -> Vec<_> {
            calls.into_iter().map(|call| Call::new(&scope, call)).collect()
        };
        Pending::new(|| append(&run), wrap)
    }
}

#[pyclass(frozen, module = "keelog._native")]
pub struct Recovering {
    recovering: Held<keelog::Recovering<Async>>,
    run: Held<keelog::Run<Async>>,
}

impl Recovering {
    pub fn new(recovering: keelog::Recovering<Async>) -> Self {
        let scope = Scope::new();
        Recovering { run: scope.hold(recovering.run().clone()), recovering: scope.hold(recovering) }
    }
}

#[pymethods]
impl Recovering {
    fn run(&self) -> PyResult<Run> {
        Ok(Run::new(&self.run.scope, self.run.get()?))
    }

    fn resume<'py>(
        &self,
        py: Python<'py>,
        drop_undispatched: bool,
    ) -> PyResult<(Run, Vec<Bound<'py, PyAny>>)> {
        // A copy, so that the caller can mend what a refusal names and try again.
        let recovering = self.recovering.get()?;
        let recovering =
            if drop_undispatched { recovering.drop_undispatched() } else { recovering };
        let (run, history) = detached(py, || recovering.resume().wait())?;
        self.run.scope.close();
        Ok((Run::new(&Scope::new(), run), events(py, &history)?))
    }
}
