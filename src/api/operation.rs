//! What passes between keelog and a tool, or its observer.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::event::{EventError, Json};

/// One dispatch of a tool, as the tool and its observer see it. Cloning it is cheap.
#[derive(Clone, Debug)]
pub struct Operation(pub(crate) Arc<CallDetails>);

#[derive(Clone, Debug)]
pub(crate) struct CallDetails {
    /// Empty until the call is dispatched.
    pub operation_id: String,
    pub call_id: String,
    /// Of the `tool_call`. A summary frees old call ids, so the id alone may be another call's.
    pub seq: u64,
    pub tool: String,
    pub args: Json<'static>,
    pub evidence: Option<Json<'static>>,
    pub hidden: bool,
    pub retries: u32,
}

impl Operation {
    /// Globally unique, and the same in every retry. Use it as the idempotency key.
    pub fn id(&self) -> &str {
        &self.0.operation_id
    }

    /// The call's id in its run.
    pub fn call_id(&self) -> &str {
        &self.0.call_id
    }

    /// The tool's name.
    pub fn tool(&self) -> &str {
        &self.0.tool
    }

    /// The arguments, as they were recorded.
    pub fn args(&self) -> &Json<'static> {
        &self.0.args
    }

    /// The arguments as a `T`. Those that a model sent as a string of JSON are read from it.
    /// The error is a [`ToolError::Failed`], since the tool has done nothing yet.
    pub fn parse_args<T: for<'de> Deserialize<'de>>(&self) -> Result<T, ToolError> {
        parse_args(&self.0.args)
    }

    /// What was recorded for the observer before the dispatch.
    pub fn evidence(&self) -> Option<&Json<'static>> {
        self.0.evidence.as_ref()
    }

    /// 1, and then one more for each retry.
    pub fn attempt(&self) -> u32 {
        self.0.retries.saturating_add(1)
    }
}

pub(crate) fn parse_args<T: for<'de> Deserialize<'de>>(args: &Json<'_>) -> Result<T, ToolError> {
    // A type that takes any JSON, such as `Value`, would otherwise get the string itself.
    let object = args.as_str().filter(|text| text.trim_start().starts_with('{'));
    if let Some(parsed) = object.and_then(|text| serde_json::from_str(&text).ok()) {
        return Ok(parsed);
    }
    let parsed = args.decode().or_else(|error| match args.as_str() {
        Some(text) => Ok(serde_json::from_str(&text)?),
        None => Err(error),
    });
    parsed.map_err(|error| ToolError::failed(format!("bad arguments: {error}")))
}

/// How a tool ended without a result.
///
/// `?` inside a tool gives [`Unknown`](Self::Unknown): most errors, a timeout above all, do not
/// prove that nothing happened. Say [`failed`](Self::failed) when you know.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ToolError {
    /// The tool has definitely failed. This is recorded as its result, and the model is told.
    Failed(Json<'static>),
    /// The effect may or may not have happened. The call stays `indeterminate`.
    Unknown(String),
}

impl ToolError {
    /// A definite failure, with a message for the model.
    pub fn failed(message: impl fmt::Display) -> Self {
        ToolError::Failed(Json::string(&message.to_string()))
    }

    /// An outcome that is not known.
    pub fn unknown(message: impl fmt::Display) -> Self {
        ToolError::Unknown(message.to_string())
    }
}

impl<E: std::error::Error> From<E> for ToolError {
    fn from(error: E) -> Self {
        ToolError::unknown(error)
    }
}

impl fmt::Display for ToolError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            ToolError::Failed(result) => write!(f, "the tool failed: {result}"),
            ToolError::Unknown(message) => write!(f, "the tool's outcome is unknown: {message}"),
        }
    }
}

impl From<ToolError> for Box<dyn std::error::Error> {
    fn from(error: ToolError) -> Self {
        error.to_string().into()
    }
}

/// What an observer found when it looked for the effect of a call that may have run.
/// Only `Happened` and `Failed` complete the call; the others park it for someone to settle.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Observed {
    /// The effect is there, and this is the call's result.
    Happened(Json<'static>),
    /// The call is known to have ended in this error.
    Failed(Json<'static>),
    /// The world is as it was before. That proves little: the effect may be on its way.
    Unchanged,
    /// The world is neither as before nor as expected.
    Diverged,
    /// It could not look.
    Unreadable,
}

impl Observed {
    /// Returns the result that completes the call, and whether it is an error.
    pub(crate) fn get_result(&self) -> Option<(Json<'_>, bool)> {
        match self {
            Observed::Happened(result) => Some((result.borrowed(), false)),
            Observed::Failed(error) => Some((error.borrowed(), true)),
            _ => None,
        }
    }

    /// [`Happened`](Self::Happened), with any serde value as the result.
    pub fn happened(result: impl Serialize) -> Result<Self, EventError> {
        Json::encode(&result).map(Observed::Happened)
    }
}
