//! One guarded call, and how it is encoded in its events.

use serde::{Deserialize, Serialize};

use super::request::CallRequest;
use crate::api::CallDetails;
use crate::error::Result;
use crate::event::{Body, Event, Json, Mode};
use crate::recovery::CallStatus;

/// The `provider` of a response after which the same identity may run again.
pub(super) const NO_EFFECT: &str = r#"{"keelog":{"no_effect":true}}"#;

/// The state of a guarded call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum RecordState {
    /// An attempt, a backoff or an observation is under way.
    Running,
    /// It has no result, and nobody is working on it.
    Open,
    /// It waits to be resumed.
    Paused,
    /// It has a result.
    Completed,
    /// It ended in an error with no effect, so the same identity may run again.
    NoEffect,
    /// It has an error as its result, and never ran.
    Denied,
}

/// A call that a guard has recorded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallRecord {
    /// The `seq` of its `tool_call`.
    pub seq: u64,
    /// Its run.
    pub run: String,
    /// Its id in that run.
    pub call_id: String,
    /// The tool's name.
    pub tool: String,
    /// The arguments.
    pub args: Json<'static>,
    /// That of its request. A call that release 0.1.0 recorded has one of its own.
    pub identity: Option<String>,
    /// Those of its request.
    pub notes: Option<Json<'static>>,
    /// That of its request.
    pub parent: Option<String>,
    /// The mode that it was dispatched in.
    pub mode: Option<Mode>,
    /// The id that its tool was given.
    pub operation_id: Option<String>,
    /// Its state.
    pub state: RecordState,
    /// Its result.
    pub result: Option<Json<'static>>,
    /// Whether that reports a failure.
    pub is_error: bool,
    /// The framework has stored the result in the session's history.
    pub is_delivered: bool,
    pub(super) is_legacy: bool,
    pub(super) is_settled: bool,
    pub(super) evidence: Option<Json<'static>>,
    pub(super) cause: Option<String>,
    pub(super) has_nested_effect: bool,
    /// The turn in this process that last claimed it.
    pub(super) turn_id: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct Provider<T> {
    keelog: T,
}

#[derive(Serialize)]
struct Annotations<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    identity: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    notes: Option<&'a Json<'a>>,
}

/// Builds the `provider` of a new call.
pub(super) fn encode_provider(request: &CallRequest) -> Result<Json<'static>> {
    let (identity, parent) = (request.identity.as_deref(), request.parent.as_deref());
    let keelog = Annotations { identity, parent, notes: request.notes.as_ref() };
    Ok(Json::encode(&Provider { keelog })?)
}

fn get_text(object: &Json<'_>, key: &str) -> Option<String> {
    Some(object.get(key)?.as_str()?.into())
}

impl CallRecord {
    /// Returns `None` unless `event` is a guard's `tool_call`.
    pub(super) fn from_event(event: &Event<'_>) -> Option<Self> {
        let Body::ToolCall { call_id, tool, args } = &event.body else { return None };
        let provider = event.provider.as_ref().filter(|_| event.hidden)?;
        let mut record = CallRecord {
            seq: event.seq,
            run: event.run.to_string(),
            call_id: call_id.to_string(),
            tool: tool.to_string(),
            args: args.clone().into_owned(),
            identity: None,
            notes: None,
            parent: None,
            mode: None,
            operation_id: None,
            state: RecordState::Open,
            result: None,
            is_error: false,
            is_delivered: false,
            is_legacy: false,
            is_settled: false,
            evidence: None,
            cause: None,
            has_nested_effect: false,
            turn_id: None,
        };
        if let Some(annotations) = provider.get("keelog") {
            record.identity = get_text(&annotations, "identity");
            record.parent = get_text(&annotations, "parent");
            record.notes = annotations.get("notes").map(Json::into_owned);
        } else {
            // Release 0.1.0 resumed a pause as a new call, which noted the first operation id.
            let notes = provider.get("guard")?;
            (record.is_legacy, record.identity) = (true, Some(format!("0.1.0:{}", event.seq)));
            record.parent = get_text(&notes, "within");
            record.operation_id = get_text(&notes, "operation_id");
            record.notes = Some(notes.into_owned());
        }
        Some(record)
    }

    /// Applies the call's `tool_response`.
    pub(super) fn complete(&mut self, response: &Event<'_>) {
        let Body::ToolResponse { result, is_error, settled, .. } = &response.body else { return };
        let had_no_effect = response.provider.as_ref().is_some_and(|it| it.text() == NO_EFFECT);
        self.state = match self.is_legacy.then(|| get_legacy_state(result)).flatten() {
            Some(state) => state,
            None if had_no_effect => RecordState::NoEffect,
            None if self.mode.is_none() && *is_error => RecordState::Denied,
            None => RecordState::Completed,
        };
        self.result = Some(result.clone().into_owned());
        (self.is_error, self.is_settled) = (*is_error, settled.is_some());
    }

    pub(super) fn is_settled_as_unknown(&self) -> bool {
        let text = self.result.as_ref().and_then(Json::as_str);
        self.is_settled
            && self.is_error
            && text.as_deref() == Some(CallStatus::Indeterminate.standard_text())
    }

    pub(super) fn to_details(&self) -> CallDetails {
        CallDetails {
            operation_id: self.operation_id.clone().unwrap_or_default(),
            call_id: self.call_id.clone(),
            seq: self.seq,
            tool: self.tool.clone(),
            args: self.args.clone(),
            evidence: self.evidence.clone(),
            hidden: true,
            retries: 0,
        }
    }
}

/// Release 0.1.0 completed a call with one of these results if it could run again.
fn get_legacy_state(result: &Json<'_>) -> Option<RecordState> {
    let again = result.get("keelog.langgraph").and_then(|packed| get_text(&packed, "again"));
    match again.or_else(|| get_text(result, "keelog.openai_agents")).as_deref() {
        Some("paused") => Some(RecordState::Paused),
        Some(_) => Some(RecordState::NoEffect),
        None => (result.text() == r#""Never dispatched.""#).then_some(RecordState::NoEffect),
    }
}
