//! A tool call in each of its states.

use std::path::PathBuf;

use keelog::guard::AttemptOutcome;
use keelog::{Async, CallStatus, FileWrite, Json, Observed, Unanswered};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::decode::{decode, report};
use crate::encode::Value;
use crate::error::{OrRaise, detached, with_code};
use crate::pending::Pending;
use crate::scope::{Held, Scope};

#[pyclass(frozen, module = "keelog._native")]
pub struct Call {
    call: Held<keelog::Call<Async>>,
    #[pyo3(get)]
    id: String,
    #[pyo3(get)]
    tool: String,
    args: Json<'static>,
}

impl Call {
    pub fn new(scope: &Scope, call: keelog::Call<Async>) -> Self {
        let (id, tool, args) = (call.id().into(), call.tool().into(), call.args().clone());
        Call { call: scope.hold(call), id, tool, args }
    }
}

#[pymethods]
impl Call {
    #[getter]
    fn args<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        decode(py, self.args.text())
    }

    fn dispatch(&self, mode: &str, evidence: Option<Value>) -> PyResult<Pending> {
        let mode = mode.parse().or_raise()?;
        let call = match evidence {
            Some(evidence) => self.call.take()?.with_evidence(evidence.0).or_raise()?,
            None => self.call.take()?,
        };
        Pending::new(|| call.dispatch(mode), Dispatched::new)
    }

    fn deny(&self, why: &str) -> PyResult<Pending> {
        let call = self.call.take()?;
        Pending::unit(|| call.deny(why))
    }
}

/// It is in a scope of its own: a tool that is still running keeps its session's lease.
#[pyclass(frozen, module = "keelog._native")]
pub struct Dispatched {
    call: Held<keelog::Dispatched<Async>>,
    operation: keelog::Operation,
}

impl Dispatched {
    pub fn new(call: keelog::Dispatched<Async>) -> Self {
        Dispatched { operation: call.operation().clone(), call: Scope::new().hold(call) }
    }
}

#[pymethods]
impl Dispatched {
    #[getter]
    fn operation(&self) -> Operation {
        Operation::new(self.operation.clone())
    }

    fn respond(&self, result: Value, is_error: bool) -> PyResult<Pending> {
        let call = self.call.take()?;
        Pending::unit(|| if is_error { call.fail(result.0) } else { call.respond(result.0) })
    }

    fn finish(&self, kind: &str, value: Value) -> PyResult<Pending> {
        let (outcome, call) = (parse_outcome(kind, value.json()?)?, self.call.take()?);
        Pending::plain(|| call.finish_attempt(outcome))
    }

    fn link_key(&self, tool: &str, key: &str) -> PyResult<()> {
        self.call.with(|call| call.link_key(tool, key))?.or_raise()
    }

    fn abandon(&self) {
        self.call.scope.close();
    }
}

/// One dispatch of a tool, as the tool and its observer see it.
#[pyclass(frozen, module = "keelog")]
pub struct Operation {
    operation: keelog::Operation,
    first_id: Option<String>,
}

impl Operation {
    pub fn new(operation: keelog::Operation) -> Self {
        Operation { operation, first_id: None }
    }
}

#[pymethods]
impl Operation {
    /// Globally unique, and the same in every retry. Use it as the idempotency key.
    #[getter]
    fn id(&self) -> &str {
        self.first_id.as_deref().unwrap_or(self.operation.id())
    }

    /// The call's id in its run.
    #[getter]
    fn call_id(&self) -> &str {
        self.operation.call_id()
    }

    /// The tool's name.
    #[getter]
    fn tool(&self) -> &str {
        self.operation.tool()
    }

    /// The arguments, as they were recorded.
    #[getter]
    fn args<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        decode(py, self.operation.args().text())
    }

    /// What was recorded for the observer before the dispatch, or `None`.
    #[getter]
    fn evidence<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        decode(py, self.operation.evidence().map_or("null", Json::text))
    }

    /// 1, and then one more for each retry.
    #[getter]
    fn attempt(&self) -> u32 {
        self.operation.attempt()
    }

    /// The same, for a tool that paused under `first_id` and must keep its idempotency key.
    fn _continuing(&self, first_id: String) -> Self {
        Operation { operation: self.operation.clone(), first_id: Some(first_id) }
    }

    fn __repr__(&self) -> String {
        format!("<Operation {} of {}, attempt {}>", self.id(), self.tool(), self.attempt())
    }
}

#[pyclass(frozen, module = "keelog._native")]
pub struct OpenCall {
    call: Held<keelog::OpenCall<Async>>,
    facts: Unanswered,
}

impl OpenCall {
    pub fn new(scope: &Scope, call: keelog::OpenCall<Async>) -> Self {
        OpenCall { facts: Unanswered::clone(&call), call: scope.hold(call) }
    }
}

#[pymethods]
impl OpenCall {
    fn facts<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        report(py, &self.facts)
    }

    fn standard_text(&self) -> &'static str {
        self.facts.standard_text()
    }

    fn may_retry_as(&self, mode: &str) -> PyResult<bool> {
        Ok(self.facts.may_retry_as(mode.parse().or_raise()?))
    }

    fn operation(&self) -> PyResult<Option<Operation>> {
        Ok(self.call.get()?.operation().map(Operation::new))
    }

    fn as_call(&self) -> PyResult<Call> {
        Ok(Call::new(&self.call.scope, self.call.get()?.into_call().or_raise()?))
    }

    fn retry(&self) -> PyResult<Pending> {
        let call = self.call.get()?;
        Pending::new(|| call.retry(), Dispatched::new)
    }

    fn reconcile(&self, observation: &str, result: Value) -> PyResult<Pending> {
        let (call, observed) = (self.call.get()?, observed(observation, result.json()?)?);
        Pending::new(|| call.reconcile(observed), CallStatus::as_str)
    }

    #[pyo3(signature = (result, is_error, note, force = false))]
    fn settle(&self, result: Value, is_error: bool, note: &str, force: bool) -> PyResult<Pending> {
        let call = self.call.get()?;
        Pending::unit(|| match is_error {
            true if force => keelog::OpenCall::clone(&call).force().settle_error(result.0, note),
            true => call.settle_error(result.0, note),
            false => call.settle(result.0, note),
        })
    }

    fn __str__(&self) -> String {
        self.facts.to_string()
    }
}

pub fn parse_outcome(kind: &str, value: Json<'static>) -> PyResult<AttemptOutcome> {
    let cause = || value.as_str().unwrap_or(value.text().into()).into_owned();
    Ok(match kind {
        "returned" => AttemptOutcome::Returned(value),
        "failed" => AttemptOutcome::Failed(value),
        "no_effect" => AttemptOutcome::NoEffect(value),
        "paused" => AttemptOutcome::Paused,
        "unknown" => AttemptOutcome::Unknown(cause()),
        "timed_out" => AttemptOutcome::TimedOut(cause()),
        "unresolved" => AttemptOutcome::Unresolved(cause()),
        "cancelled" => AttemptOutcome::Cancelled(cause()),
        _ => {
            let error = PyValueError::new_err(format!("unknown kind of outcome {kind:?}"));
            return Err(with_code("unknown_variant", error));
        }
    })
}

pub fn observed(observation: &str, result: Json<'static>) -> PyResult<Observed> {
    Ok(match observation {
        "happened" => Observed::Happened(result),
        "failed" => Observed::Failed(result),
        "unchanged" => Observed::Unchanged,
        "diverged" => Observed::Diverged,
        "unreadable" => Observed::Unreadable,
        _ => {
            let known = "happened, failed, unchanged, diverged, unreadable";
            let why = format!("unknown observation {observation:?}; use one of {known}");
            return Err(with_code("unknown_variant", PyValueError::new_err(why)));
        }
    })
}

#[pyfunction]
pub fn check_mode(mode: &str) -> PyResult<()> {
    allows_retry(mode).map(drop)
}

#[pyfunction]
pub fn allows_retry(mode: &str) -> PyResult<bool> {
    mode.parse().or_raise().map(keelog::Mode::allows_retry)
}

#[pyfunction]
pub fn file_evidence<'py>(
    py: Python<'py>,
    path: PathBuf,
    contents: &[u8],
) -> PyResult<Bound<'py, PyAny>> {
    report(py, &py.detach(|| FileWrite::new(path, contents))?)
}

#[pyfunction]
pub fn observe_file<'py>(
    py: Python<'py>,
    operation: &Operation,
) -> PyResult<(&'static str, Bound<'py, PyAny>)> {
    let (observation, result) = match detached(py, || Ok(FileWrite::observe(&operation.operation)))?
    {
        Observed::Happened(result) => ("happened", result),
        Observed::Failed(error) => ("failed", error),
        Observed::Unchanged => ("unchanged", Json::NULL),
        Observed::Diverged => ("diverged", Json::NULL),
        Observed::Unreadable => ("unreadable", Json::NULL),
    };
    Ok((observation, decode(py, result.text())?))
}
