//! A guard, and the records of its calls.

use std::time::Duration;

use keelog::guard::AttemptOutcome;
use keelog::guard::{
    CallFilter, CallRequest, ExceptionType, GuardOptions, HistoryVersion, OnUnknown, ToolPolicy,
    Visibility,
};
use keelog::{Async, Event};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::action::{Attempt, Delay, Probe, wrap_action};
use crate::call::{observed, parse_outcome};
use crate::decode::{Encoded, decode};
use crate::encode::Value;
use crate::error::{OrRaise, caught, detached, with_code};
use crate::formats::events_of_items;
use crate::pending::Pending;

/// The fields of `_guard_types.CallRequest`.
#[derive(FromPyObject)]
pub struct Request(
    String,
    String,
    Value,
    Option<String>,
    Option<Value>,
    Option<String>,
    Option<Value>,
);

impl Request {
    fn convert(self, enclosing: Vec<String>) -> PyResult<CallRequest> {
        let Request(call_id, tool, args, identity, notes, parent, evidence) = self;
        let mut request = CallRequest::new(&call_id, &tool, args.json()?);
        (request.identity, request.parent, request.enclosing) = (identity, parent, enclosing);
        request.notes = notes.as_ref().map(Value::json).transpose()?;
        request.evidence = evidence.as_ref().map(Value::json).transpose()?;
        Ok(request)
    }
}

#[derive(FromPyObject)]
pub struct Policy(String, bool, bool);

impl Policy {
    fn convert(self) -> PyResult<ToolPolicy> {
        Ok(ToolPolicy { mode: self.0.parse().or_raise()?, has_observer: self.1, is_keyed: self.2 })
    }
}

#[pyfunction]
pub fn check_policy(tool: &str, policy: Policy) -> PyResult<()> {
    policy.convert()?.check(tool).or_raise()
}

#[pyfunction]
pub fn classify_exception(chain: Vec<Vec<(String, bool)>>, mode: &str) -> PyResult<&'static str> {
    let convert = |(name, is_declared)| ExceptionType { name, is_declared };
    let chain = Vec::from_iter(
        chain.into_iter().map(|types| Vec::from_iter(types.into_iter().map(convert))),
    );
    Ok(match AttemptOutcome::from_exception(&chain, mode.parse().or_raise()?, "") {
        AttemptOutcome::NoEffect(_) => "no_effect",
        AttemptOutcome::TimedOut(_) => "timed_out",
        _ => "unknown",
    })
}

/// Times are in seconds.
pub fn build_options(
    tells_model: bool,
    busy_timeout: Option<f64>,
    retry_delay: Option<f64>,
) -> PyResult<GuardOptions> {
    let convert = |name: &str, seconds: Option<f64>, default: Duration| {
        seconds.map_or(Ok(default), Duration::try_from_secs_f64).map_err(|error| {
            with_code("invalid_argument", PyValueError::new_err(format!("{name}: {error}")))
        })
    };
    let mut options = GuardOptions::default();
    options.on_unknown = if tells_model { OnUnknown::TellModel } else { OnUnknown::Raise };
    options.busy_timeout = convert("busy_timeout", busy_timeout, options.busy_timeout)?;
    options.retry_delay = convert("retry_delay", retry_delay, options.retry_delay)?;
    Ok(options)
}

#[pyclass(frozen, module = "keelog._native")]
pub struct Guard(pub keelog::guard::Guard<Async>);

#[pymethods]
impl Guard {
    #[getter]
    fn session(&self) -> &str {
        self.0.session()
    }

    fn with_options(
        &self,
        tells_model: bool,
        busy_timeout: Option<f64>,
        retry_delay: Option<f64>,
    ) -> PyResult<Guard> {
        Ok(Guard(self.0.with_options(build_options(tells_model, busy_timeout, retry_delay)?)))
    }

    fn begin_turn(&self) -> PyResult<Pending> {
        Pending::unit(|| self.0.begin_turn())
    }

    fn begin_call(
        &self,
        request: Request,
        policy: Policy,
        enclosing: Vec<String>,
    ) -> PyResult<Pending> {
        let (request, policy) = (request.convert(enclosing)?, policy.convert()?);
        Pending::new(|| self.0.begin_call(request, policy), wrap_action)
    }

    fn deny_call(&self, request: Request, message: &str) -> PyResult<Pending> {
        let request = request.convert(Vec::new())?;
        Pending::unit(|| self.0.deny_call(request, message))
    }

    fn close_call(
        &self,
        record: &CallRecord,
        policy: Option<Policy>,
        enclosing: Vec<String>,
    ) -> PyResult<Pending> {
        let policy = policy.map(Policy::convert).transpose()?;
        Pending::new(|| self.0.close_call(&record.0, policy, enclosing), wrap_action)
    }

    fn finish_attempt(&self, attempt: &Attempt, kind: &str, value: Value) -> PyResult<Pending> {
        let (outcome, attempt) = (parse_outcome(kind, value.json()?)?, attempt.attempt.take()?);
        Pending::new(|| self.0.finish_attempt(attempt, outcome), wrap_action)
    }

    fn finish_observation(&self, probe: &Probe, kind: &str, result: Value) -> PyResult<Pending> {
        let (observed, probe) = (observed(kind, result.json()?)?, probe.probe.take()?);
        Pending::new(|| self.0.finish_observation(probe, observed), wrap_action)
    }

    fn resume_after(&self, delay: &Delay) -> PyResult<Pending> {
        let delay = delay.delay.take()?;
        Pending::new(|| self.0.resume_after(delay), wrap_action)
    }

    fn find_call(&self, py: Python<'_>, identity: &str) -> PyResult<Option<CallRecord>> {
        Ok(detached(py, || self.0.find_call(identity))?.map(CallRecord))
    }

    fn find_unseen_duplicate(
        &self,
        py: Python<'_>,
        request: Request,
        policy: Policy,
        get_visibility: Py<PyAny>,
    ) -> PyResult<Option<CallRecord>> {
        let (request, policy) = (request.convert(Vec::new())?, policy.convert()?);
        let mut callback_error = None;
        let call_back = |record: &keelog::guard::CallRecord| {
            Python::attach(|py| {
                let name = get_visibility.call1(py, (CallRecord(record.clone()),))?;
                name.extract::<String>(py)?.parse().map_err(|_| {
                    with_code("unknown_variant", PyValueError::new_err("unknown visibility"))
                })
            })
            .unwrap_or_else(|error| {
                callback_error = Some(error);
                Visibility::Unseen
            })
        };
        let record = detached(py, || self.0.find_unseen_duplicate(&request, policy, call_back))?;
        callback_error.map_or(Ok(record.map(CallRecord)), Err)
    }

    #[pyo3(signature = (filter, before_seq=None, limit=None))]
    fn list_calls(
        &self,
        py: Python<'_>,
        filter: &str,
        before_seq: Option<u64>,
        limit: Option<usize>,
    ) -> PyResult<Vec<CallRecord>> {
        let filter: CallFilter = filter.parse().map_err(|_| {
            with_code(
                "unknown_variant",
                PyValueError::new_err(format!("unknown filter {filter:?}")),
            )
        })?;
        let (before_seq, limit) = (before_seq.unwrap_or(u64::MAX), limit.unwrap_or(usize::MAX));
        let records = detached(py, || self.0.list_calls(filter, before_seq, limit))?;
        Ok(records.into_iter().map(CallRecord).collect())
    }

    fn get_history_version(&self, py: Python<'_>) -> PyResult<(u64, u64)> {
        detached(py, || self.0.get_history_version()).map(|version| (version.0, version.1))
    }

    /// One batch: `edits`, which have no `session` or `run`, and an array of Responses items.
    fn append_items(
        &self,
        edits: Vec<Value>,
        items: &Encoded,
        delivered: Vec<PyRef<'_, CallRecord>>,
        expected: Option<(u64, u64)>,
    ) -> PyResult<Pending> {
        let mut events = Vec::new();
        for edit in edits {
            let text = edit.0.get().replacen('{', r#"{"session":"-","run":"-","#, 1);
            events.push(Event::parse(&text).or_raise()?.into_owned());
        }
        events.extend(caught(|| events_of_items(&items.0))?.into_iter().map(Event::into_owned));
        let delivered = Vec::from_iter(delivered.iter().map(|record| &record.0));
        let expected = expected.map(|(generation, seq)| HistoryVersion(generation, seq));
        Pending::new(
            || self.0.append_history(events, &delivered, expected),
            |(before, after)| ((before.0, before.1), (after.0, after.1)),
        )
    }
}

#[pyclass(frozen, module = "keelog._native")]
pub struct CallRecord(keelog::guard::CallRecord);

#[pymethods]
impl CallRecord {
    #[getter]
    fn seq(&self) -> u64 {
        self.0.seq
    }

    #[getter]
    fn run(&self) -> &str {
        &self.0.run
    }

    #[getter]
    fn call_id(&self) -> &str {
        &self.0.call_id
    }

    #[getter]
    fn identity(&self) -> Option<&str> {
        self.0.identity.as_deref()
    }

    #[getter]
    fn tool(&self) -> &str {
        &self.0.tool
    }

    #[getter]
    fn mode(&self) -> Option<&str> {
        self.0.mode.map(keelog::Mode::as_str)
    }

    #[getter]
    fn operation_id(&self) -> Option<&str> {
        self.0.operation_id.as_deref()
    }

    #[getter]
    fn parent(&self) -> Option<&str> {
        self.0.parent.as_deref()
    }

    #[getter]
    fn state(&self) -> &'static str {
        self.0.state.into()
    }

    #[getter]
    fn is_error(&self) -> bool {
        self.0.is_error
    }

    #[getter]
    fn is_delivered(&self) -> bool {
        self.0.is_delivered
    }

    #[getter]
    fn args<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        decode(py, self.0.args.text())
    }

    #[getter]
    fn notes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        decode(py, self.0.notes.as_ref().map_or("null", keelog::Json::text))
    }

    #[getter]
    fn result<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        decode(py, self.0.result.as_ref().map_or("null", keelog::Json::text))
    }
}
