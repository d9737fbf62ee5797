//! The core's errors as the exceptions of `keelog._errors`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use keelog::{Error, StorageError};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Sets the `code` attribute of `error`.
pub fn with_code(code: &str, error: PyErr) -> PyErr {
    Python::attach(|py| error.value(py).setattr("code", code)).err().unwrap_or(error)
}

/// An instance of the class `name`, with the default code of that class.
pub fn exception(name: &str, message: impl ToString) -> PyErr {
    Python::attach(|py| {
        let errors = py.import("keelog._errors");
        let made = errors.and_then(|errors| errors.call_method1(name, (message.to_string(),)));
        made.map_or_else(|error| error, PyErr::from_value)
    })
}

fn to_exception(error: Error) -> PyErr {
    let class = match &error {
        Error::Event(_) | Error::MissingObserver(_) => {
            return PyValueError::new_err(error.to_string());
        }
        Error::Storage(StorageError::Locked { .. }) => "Locked",
        error if error.is_damage() => "Damaged",
        Error::Storage(_) => "StorageError",
        Error::NoSuchSession(_) => "NoSuchSession",
        Error::SessionBusy(name) => {
            let advice = "leave its `with` block, or close it, first";
            return exception("Busy", format!("session {name:?} has a live writer; {advice}"));
        }
        Error::SessionHeld { .. } | Error::CallRunning(_) | Error::StaleTurn(_) => "Busy",
        Error::Blocked { .. }
        | Error::Interrupted(_)
        | Error::Refused { refusal: keelog::Refusal::Blocked(_), .. } => "Blocked",
        _ => "Refused",
    };
    exception(class, error)
}

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Into<Error>> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(Into::into)
            .map_err(|error: Error| with_code(error.code(), to_exception(error)))
    }
}

/// Calls the core. A panic is a bug, and becomes an ordinary exception, unless it carries a
/// `PyErr`: that is how an exception in a callback stops the core's work.
pub fn caught<T>(work: impl FnOnce() -> T) -> PyResult<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| match panic.downcast::<PyErr>() {
        Ok(error) => *error,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            exception("Error", format!("a bug in keelog: {text}; reopen the log, and report this"))
        }
    })
}

/// Calls the core for something that may wait for the disk, and lets other threads run meanwhile.
pub fn detached<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> keelog::Result<T> + Send,
) -> PyResult<T> {
    caught(|| py.detach(work))?.or_raise()
}
