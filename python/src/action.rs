//! The actions of a guard. Each that holds a claim can release it at once.

use keelog::guard::{self, Action};
use pyo3::prelude::*;

use crate::call::Operation;
use crate::decode::decode;
use crate::error::OrRaise;
use crate::scope::{Held, Scope};

#[derive(IntoPyObject)]
pub enum AnyAction {
    Execute(Attempt),
    Observe(Probe),
    Wait(Delay),
    ReturnResult(CallResult),
    RaiseUnknown(UnknownCall),
}

/// A pause is `None`.
pub fn wrap_action(action: Action) -> Option<AnyAction> {
    Some(match action {
        Action::Execute(attempt) => {
            let operation = attempt.operation().clone();
            AnyAction::Execute(Attempt { operation, attempt: Scope::new().hold(attempt) })
        }
        Action::Observe(probe) => {
            let operation = probe.operation().clone();
            AnyAction::Observe(Probe { operation, probe: Scope::new().hold(probe) })
        }
        Action::Wait(delay) => {
            let seconds = delay.duration.as_secs_f64();
            AnyAction::Wait(Delay { seconds, delay: Scope::new().hold(delay) })
        }
        Action::ReturnResult(result) => AnyAction::ReturnResult(CallResult(result)),
        Action::RaiseUnknown(call) => AnyAction::RaiseUnknown(UnknownCall(call)),
        Action::Pause => return None,
    })
}

#[pyclass(frozen, module = "keelog._native")]
pub struct Attempt {
    pub attempt: Held<guard::Attempt>,
    operation: keelog::Operation,
}

#[pymethods]
impl Attempt {
    #[getter]
    fn operation(&self) -> Operation {
        Operation::new(self.operation.clone())
    }

    fn enter(&self) -> PyResult<()> {
        self.attempt.with(guard::Attempt::enter)?.or_raise()
    }

    fn link_key(&self, tool: &str, key: &str) -> PyResult<()> {
        self.attempt.with(|attempt| attempt.link_key(tool, key))?.or_raise()
    }

    fn close(&self) {
        self.attempt.scope.close();
    }
}

#[pyclass(frozen, module = "keelog._native")]
pub struct Probe {
    pub probe: Held<guard::Probe>,
    operation: keelog::Operation,
}

#[pymethods]
impl Probe {
    #[getter]
    fn operation(&self) -> Operation {
        Operation::new(self.operation.clone())
    }

    fn close(&self) {
        self.probe.scope.close();
    }
}

#[pyclass(frozen, module = "keelog._native")]
pub struct Delay {
    pub delay: Held<guard::Delay>,
    #[pyo3(get)]
    seconds: f64,
}

#[pymethods]
impl Delay {
    fn close(&self) {
        self.delay.scope.close();
    }
}

#[pyclass(frozen, module = "keelog._native")]
pub struct CallResult(guard::CallResult);

#[pymethods]
impl CallResult {
    #[getter]
    fn result<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        decode(py, self.0.result.text())
    }

    #[getter]
    fn is_error(&self) -> bool {
        self.0.is_error
    }

    #[getter]
    fn is_from_attempt(&self) -> bool {
        self.0.is_from_attempt
    }
}

#[pyclass(frozen, module = "keelog._native")]
pub struct UnknownCall(guard::UnknownCall);

#[pymethods]
impl UnknownCall {
    #[getter]
    fn session(&self) -> &str {
        &self.0.session
    }

    #[getter]
    fn call_id(&self) -> &str {
        &self.0.call_id
    }

    #[getter]
    fn tool(&self) -> &str {
        &self.0.tool
    }

    #[getter]
    fn args<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        decode(py, self.0.args.text())
    }

    #[getter]
    fn cause(&self) -> Option<&str> {
        self.0.cause.as_deref()
    }

    #[getter]
    fn is_settled(&self) -> bool {
        self.0.is_settled
    }
}
