//! The changes that an export reports.

use std::fmt;

use serde::Serialize;

use crate::event::string_enum;

string_enum! {
    /// Why something was changed.
    #[non_exhaustive]
    ChangeKind {
        /// A call has no result.
        MissingResult = "missing_result",
        /// A result does not directly follow the message that made its call.
        MisplacedResult = "misplaced_result",
        /// A result has no call.
        OrphanResult = "orphan_result",
        /// A call has a second result.
        DuplicateResult = "duplicate_result",
        /// A result is not in a shape that the provider takes.
        BadResult = "bad_result",
        /// An id is missing, in use or malformed, or a tool's name is malformed.
        BadName = "bad_name",
        /// A call's arguments are not in a shape that the provider takes.
        BadArguments = "bad_arguments",
        /// Text holds half of a surrogate pair.
        LoneSurrogate = "lone_surrogate",
        /// A text block or a message is empty.
        EmptyContent = "empty_content",
        /// The assistant's text ends the request, and ends in white space.
        TrailingSpace = "trailing_space",
        /// Thinking has no signature that holds.
        UnsignedThinking = "unsigned_thinking",
        /// Reasoning and the item that it led to are not together.
        DanglingReasoning = "dangling_reasoning",
        /// Two items have the same `id`.
        DuplicateItem = "duplicate_item",
        /// A system message is where the provider takes none.
        MisplacedSystem = "misplaced_system",
        /// A record of a session file names a parent that is not in the file.
        MissingParent = "missing_parent",
        /// The format has no counterpart for something.
        NoCounterpart = "no_counterpart",
    }
}

/// One difference between the stored history and its export. The stored event is as it was.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// The event that it concerns.
    pub seq: u64,
    /// What sort of problem it is.
    pub kind: ChangeKind,
    /// What the provider would have refused. Stored text in it is escaped.
    pub problem: String,
    /// What was done about that.
    pub remedy: &'static str,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "event {}: {}; {}", self.seq, self.problem, self.remedy)
    }
}

/// Collects the changes of one export.
#[derive(Default)]
pub(super) struct Report(pub Vec<Change>);

pub(super) const OMITTED: &str = "left out";

impl Report {
    pub(super) fn add(
        &mut self,
        seq: u64,
        kind: ChangeKind,
        problem: impl Into<String>,
        remedy: &'static str,
    ) {
        self.0.push(Change { seq, kind, problem: problem.into(), remedy });
    }

    pub(super) fn add_lone_surrogate(&mut self, seq: u64) {
        let problem = "text holds half of a surrogate pair, as a cut emoji does";
        self.add(seq, ChangeKind::LoneSurrogate, problem, "replaced by U+FFFD");
    }

    /// The changes in event order, without repeats.
    pub(super) fn into_changes(mut self) -> Vec<Change> {
        self.0.sort_by_key(|change| change.seq);
        self.0.dedup();
        self.0
    }
}
