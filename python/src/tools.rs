//! Python tools in the core's registry, so that the core's `recover_all` decides what runs.

use std::panic::resume_unwind;

use keelog::guard::AttemptOutcome;
use keelog::{Json, Observed, Tool, ToolError, Tools, Undispatched};
use pyo3::call::PyCallArgs;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::call::{Operation, observed, parse_outcome};
use crate::decode::decode;
use crate::encode::Value;
use crate::error::{OrRaise, with_code};

/// A name, a mode, and the functions that run, observe, gather evidence and compute the key. Each
/// returns a kind and a value, and raises only to stop the whole recovery.
pub type PythonTool =
    (String, String, Py<PyAny>, Option<Py<PyAny>>, Option<Py<PyAny>>, Option<Py<PyAny>>);

pub fn registry(tools: Vec<PythonTool>, undispatched: &str) -> PyResult<Tools> {
    let undispatched = match undispatched {
        "leave" => Undispatched::Leave,
        "run" => Undispatched::Run,
        "deny" => Undispatched::Deny,
        other => {
            let why = format!("unknown undispatched {other:?}; use one of leave, run, deny");
            return Err(with_code("unknown_variant", PyValueError::new_err(why)));
        }
    };
    let mut registry = Tools::new().on_undispatched(undispatched);
    for (name, mode, run, observe, gather, get_key) in tools {
        let mut tool = Tool::from_outcomes(mode.parse().or_raise()?, move |operation| {
            let (kind, value) = call(&run, |_| Ok((Operation::new(operation.clone()),)));
            parse_outcome(&kind, value)
                .unwrap_or_else(|error| AttemptOutcome::Unknown(error.to_string()))
        });
        if let Some(observe) = observe {
            tool = tool.observer(move |operation| {
                let (word, value) = call(&observe, |_| Ok((Operation::new(operation.clone()),)));
                observed(&word, value).unwrap_or(Observed::Unreadable)
            });
        }
        if let Some(gather) = gather {
            tool = tool.evidence(move |args| call_with_args(&gather, &args));
        }
        if let Some(get_key) = get_key {
            tool =
                tool.with_key_and_args(move |args| Ok(call_with_args(&get_key, args)?.decode()?));
        }
        registry = registry.with(&name, tool);
    }
    Ok(registry)
}

fn call<A: for<'py> PyCallArgs<'py>>(
    function: &Py<PyAny>,
    args: impl FnOnce(Python<'_>) -> PyResult<A>,
) -> (String, Json<'static>) {
    let answer: PyResult<_> = Python::attach(|py| {
        let (word, value): (_, Bound<'_, PyAny>) = function.bind(py).call1(args(py)?)?.extract()?;
        let json = value.extract().and_then(|value: Value| value.json());
        Ok(json.map(|json| (word, json)).unwrap_or_else(|error| {
            let why = format!("its result cannot be stored: {error}");
            ("unknown".into(), Json::string(&why))
        }))
    });
    // The core leaves the call indeterminate as this passes, and `caught` raises it again.
    answer.unwrap_or_else(|error| resume_unwind(Box::new(error)))
}

fn call_with_args(function: &Py<PyAny>, args: &Json<'static>) -> Result<Json<'static>, ToolError> {
    match call(function, |py| Ok((decode(py, args.text())?.unbind(),))) {
        (kind, value) if kind == "returned" => Ok(value),
        (_, error) => Err(ToolError::Failed(error)),
    }
}
