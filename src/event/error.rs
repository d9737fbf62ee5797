//! Why some text or value is not an event.

use super::{MAX_BATCH_BYTES, MAX_DEPTH, MAX_EVENT_BYTES, MAX_NAME_BYTES};

/// Why some text or value is not an event.
#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
#[cfg_attr(feature = "testkit", derive(strum::VariantNames))]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the documentation")]
pub enum EventError {
    #[error("bad JSON: {0}")]
    #[strum(serialize = "invalid_json")]
    Json(serde_json::Error),
    #[error("an event must be a JSON object, and a batch an array of them")]
    NotAnObject,
    #[error("the key {0:?} is missing")]
    MissingKey(&'static str),
    #[error("the key {0:?} is given twice")]
    DuplicateKey(String),
    #[error("unknown key {key:?} in a {type_name} event")]
    UnknownKey { key: String, type_name: &'static str },
    #[error("unknown event type {0:?}")]
    UnknownType(String),
    #[error("unknown {key} {word:?}; use one of {}", known.join(", "))]
    #[strum(serialize = "unknown_variant")]
    UnknownWord { key: &'static str, word: String, known: &'static [&'static str] },
    #[error("{key:?} must be {expected}")]
    WrongValue { key: &'static str, expected: &'static str },
    #[error("{key:?} is {bytes} bytes long; the limit for a name or id is {} KiB", MAX_NAME_BYTES >> 10)]
    NameTooLong { key: &'static str, bytes: usize },
    #[error("\"ts\" is {0}, which looks like Unix time in seconds; give milliseconds, or omit it")]
    TimestampInSeconds(u64),
    #[error("JSON is nested past the limit of {MAX_DEPTH} levels")]
    TooDeep,
    #[error("the event has {0} bytes; the limit is {limit} MiB", limit = MAX_EVENT_BYTES >> 20)]
    EventTooLarge(usize),
    #[error("the batch is past the limit of {} MiB; split it", MAX_BATCH_BYTES >> 20)]
    BatchTooLarge,
    #[error("not {format}{}{path}: {problem}", if path.is_empty() { "" } else { ", at " })]
    #[strum(serialize = "invalid_transcript")]
    Transcript { format: &'static str, path: String, problem: String },
}

impl EventError {
    /// A stable identifier of the error, for programs. `docs/errors.md` lists them.
    pub fn code(&self) -> &'static str {
        self.into()
    }
}

impl From<serde_json::Error> for EventError {
    fn from(error: serde_json::Error) -> Self {
        EventError::Json(error)
    }
}

/// The start of `text`: a message stays short whatever the input.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
