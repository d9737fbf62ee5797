//! How an attempt can end, and what an exception proves.

use crate::api::{Operation, ToolError};
use crate::event::{Json, Mode};
use crate::recovery::CallState;

/// Parts of the type names of errors that can come after a request was sent. Clients of HTTP,
/// databases and MCP share no base class for them.
const TRANSPORT_NAMES: [&str; 11] = [
    "Connection",
    "Transport",
    "Network",
    "Disconnect",
    "BrokenPipe",
    "BrokenResource",
    "ClosedResource",
    "EndOfStream",
    "IncompleteRead",
    "ProtocolError",
    "ServerError",
];
/// Those that come before anything was sent.
const CONNECT_NAMES: [&str; 3] = ["ConnectionRefusedError", "ConnectError", "NewConnectionError"];

/// How one attempt at a tool ended. Each `String` is the cause, which is recorded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AttemptOutcome {
    /// With this result.
    Returned(Json<'static>),
    /// The tool says that the operation has failed, with this error.
    Failed(Json<'static>),
    /// This attempt had no effect. That proves nothing about an earlier one.
    NoEffect(Json<'static>),
    /// In the framework's own interrupt.
    Paused,
    /// It may have had its effect.
    Unknown(String),
    /// The same, after a timeout. Under a guard it is the error of a `replay_safe` tool.
    TimedOut(String),
    /// The same, and a retry in this turn would change nothing.
    Unresolved(String),
    /// The same, and nobody waits for the call any more.
    Cancelled(String),
}

/// One of the types of an exception.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExceptionType {
    /// Its unqualified name.
    pub name: String,
    /// The tool's `fails_on` has it, or one of its base types.
    pub is_declared: bool,
}

/// What is recorded of an outcome.
pub(super) enum Conclusion {
    Completed { result: Json<'static>, is_error: bool, had_no_effect: bool },
    Paused,
    Unknown(String),
}

impl AttemptOutcome {
    /// Classifies an exception of a tool in `mode`. `chain` has it and each of its causes, outermost
    /// first, and each as its types, most derived first.
    pub fn from_exception(chain: &[Vec<ExceptionType>], mode: Mode, message: &str) -> Self {
        let is_transport =
            |it: &ExceptionType| TRANSPORT_NAMES.iter().any(|part| it.name.contains(part));
        let is_connect = |it: &ExceptionType| CONNECT_NAMES.contains(&&*it.name);
        if chain.iter().flatten().any(|it| it.name.contains("Timeout")) {
            return AttemptOutcome::TimedOut(message.into());
        }
        // A declared base type, such as `Exception`, says nothing about a transport error.
        let outermost_transport = chain.iter().find(|types| types.iter().any(is_transport));
        let may_have_been_sent = outermost_transport.is_some_and(|types| {
            let declared = types.iter().rposition(|it| it.is_declared);
            !types.iter().any(is_connect)
                && (declared.is_none() || declared > types.iter().rposition(is_transport))
        });
        let is_declared = chain.first().is_some_and(|types| types.iter().any(|it| it.is_declared));
        if mode == Mode::ReplaySafe || (is_declared && !may_have_been_sent) {
            AttemptOutcome::NoEffect(Json::string(message))
        } else {
            AttemptOutcome::Unknown(message.into())
        }
    }

    /// The outcome of an `outer` call whose key was refused before it could run. The key has then
    /// said nothing about an earlier attempt.
    pub fn from_key_refusal(outer: &Operation, message: &str) -> Self {
        match outer.attempt() {
            1 => AttemptOutcome::NoEffect(Json::string(message)),
            _ => AttemptOutcome::Unresolved(message.into()),
        }
    }

    pub(super) fn conclude(self, call: &CallState<'_>) -> Conclusion {
        let complete = |result, is_error, had_no_effect| Conclusion::Completed {
            result,
            is_error,
            had_no_effect,
        };
        let is_replay_safe = matches!(call.dispatch, Some((_, Mode::ReplaySafe)));
        match self {
            Self::Returned(result) => complete(result, false, false),
            Self::Failed(error) => complete(error, true, false),
            // Only an unknown outcome is retried, and only a key knows more about that one.
            Self::NoEffect(error)
                if call.retries == 0 || is_replay_safe || call.key_session.is_some() =>
            {
                complete(error, true, true)
            }
            Self::NoEffect(error) => Conclusion::Unknown(format_error(&error)),
            Self::Paused => Conclusion::Paused,
            Self::Unknown(cause)
            | Self::TimedOut(cause)
            | Self::Unresolved(cause)
            | Self::Cancelled(cause) => Conclusion::Unknown(cause),
        }
    }
}

pub(super) fn format_error(error: &Json<'_>) -> String {
    error.as_str().unwrap_or(error.text().into()).into()
}

impl From<Result<Json<'static>, ToolError>> for AttemptOutcome {
    fn from(outcome: Result<Json<'static>, ToolError>) -> Self {
        match outcome {
            Ok(result) => AttemptOutcome::Returned(result),
            Err(ToolError::Failed(error)) => AttemptOutcome::Failed(error),
            Err(ToolError::Unknown(cause)) => AttemptOutcome::Unknown(cause),
        }
    }
}
