//! What the modules of the session formats share.

use std::borrow::Cow;

use foldhash::HashMap;

use crate::event::Json;

/// One JSON document of a session file.
pub(super) struct Record {
    pub line: u64,
    pub json: Json<'static>,
    /// The text in the file, if it is not the compact `json`.
    pub original: Option<String>,
}

/// A message of the live branch, in the provider's format.
pub(super) struct Message<'a> {
    /// The index of its record.
    pub record: usize,
    pub json: Cow<'a, str>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Placement {
    /// It stays in the record of its source.
    Kept,
    /// The record of its source moves after the previous message.
    Moved,
    /// It needs a new record after the previous message.
    New,
}

/// A message of the repaired conversation.
pub(super) struct RepairedMessage {
    /// The index of the [`Message`] that it derives from.
    pub source: usize,
    pub placement: Placement,
    pub json: String,
}

/// Changes to a file, by record index.
#[derive(Default)]
pub(super) struct Edits {
    /// `None` removes the record.
    pub replacements: HashMap<usize, Option<String>>,
    /// The records to add after each record.
    pub insertions: HashMap<usize, Vec<String>>,
}

/// A record that its format does not allow: its index, and the problem.
pub(super) type RecordError = (usize, &'static str);
