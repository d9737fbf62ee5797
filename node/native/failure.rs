//! Errors, as the data from which `src/errors.ts` builds its classes.

use std::any::Any;
use std::time::Duration;

use keelog::{Error, Json, Refusal};
use napi_derive::napi;

pub type Fallible<T> = Result<T, Failure>;

#[napi(object, object_from_js = false)]
pub struct Failure {
    pub class_name: &'static str,
    pub code: &'static str,
    pub message: String,
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        let class_name = match &error {
            Error::Event(_) | Error::MissingObserver(_) => "InvalidValue",
            Error::Storage(_) => "StorageError",
            Error::NoSuchSession(_) => "NoSuchSession",
            Error::CallRunning(_) | Error::StaleTurn(_) | Error::LeaseLost(_) => "Busy",
            error if error.is_session_busy() => "Busy",
            Error::Blocked { .. } | Error::Interrupted(_) => "Blocked",
            Error::Refused { refusal: Refusal::Blocked(_), .. } => "Blocked",
            _ => "Refused",
        };
        Failure { class_name, code: error.code(), message: error.to_string() }
    }
}

impl Failure {
    pub fn from_argument(message: String) -> Self {
        Failure { class_name: "InvalidValue", code: "invalid_argument", message }
    }

    pub fn from_panic(panic: Box<dyn Any + Send>) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref().copied()).unwrap_or("a panic");
        let message = format!("a bug in keelog: {text}; reopen the log, and report this");
        Failure { class_name: "KeelogError", code: "internal", message }
    }
}

pub fn require_open<T>(handle: Option<T>) -> Fallible<T> {
    handle.ok_or_else(|| Failure {
        class_name: "Refused",
        code: "handle_closed",
        message: "this run or call is finished or closed; get a new one from the log".into(),
    })
}

pub fn parse_json(text: &str) -> Fallible<Json<'static>> {
    Ok(Json::parse(text)?.into_owned())
}

pub fn parse_duration(name: &str, milliseconds: f64) -> Fallible<Duration> {
    Duration::try_from_secs_f64(milliseconds / 1000.0).map_err(|_| {
        Failure::from_argument(format!(
            "{name} must be a finite, non-negative number of milliseconds, not {milliseconds}"
        ))
    })
}

pub fn parse_integer<T: TryFrom<u64>>(name: &str, number: f64) -> Fallible<T> {
    let integer = Some(number as u64).filter(|integer| *integer as f64 == number);
    integer.and_then(|integer| integer.try_into().ok()).ok_or_else(|| {
        Failure::from_argument(format!("{name} must be a non-negative integer, not {number}"))
    })
}
