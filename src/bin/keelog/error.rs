//! Error codes, and how a failure is printed.

use std::fmt::Display;

use keelog::formats::ReadError;
use keelog::{Error, EventError, Refusal};

use crate::output::{ClosedPipe, escape_json_controls, warn};

/// An error of the command line's own.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct CodedError {
    code: &'static str,
    message: String,
}

pub fn with_code(code: &'static str, message: impl Display) -> anyhow::Error {
    CodedError { code, message: message.to_string() }.into()
}

/// The code of the outermost cause that has one.
pub fn get_code(error: &anyhow::Error) -> &'static str {
    let code = error.chain().find_map(|cause| {
        (cause.downcast_ref::<CodedError>().map(|error| error.code))
            .or_else(|| cause.downcast_ref().map(Error::code))
            .or_else(|| cause.downcast_ref().map(EventError::code))
            .or_else(|| cause.downcast_ref().map(Refusal::code))
            .or_else(|| cause.downcast_ref().map(ReadError::code))
            .or_else(|| (cause.is::<std::io::Error>() || cause.is::<ClosedPipe>()).then_some("io"))
    });
    code.unwrap_or("internal")
}

/// Removes the password of each URL among the arguments, which a message quotes if it is misplaced.
pub fn redact_arguments(message: String) -> String {
    std::env::args_os().fold(message, |message, argument| {
        let shown = keelog::redact_location(&argument);
        message.replace(&*argument.to_string_lossy(), &shown.to_string_lossy())
    })
}

/// Prints to standard error: on standard output, a line could be taken for an acknowledgement.
pub fn print_error(error: &anyhow::Error, is_json: bool) {
    let message = redact_arguments(format!("{error:#}"));
    if !is_json {
        return warn(format_args!("error: {message}"));
    }
    let fields = serde_json::json!({"code": get_code(error), "message": message});
    warn(escape_json_controls(&format!(r#"{{"error":{fields}}}"#)));
}
