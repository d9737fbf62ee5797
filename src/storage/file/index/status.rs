//! What the index says of itself, and of the log as a whole.

/// The stored index is damaged, or another process has moved on from it. Build it again.
#[derive(Clone, Copy, Debug)]
pub(crate) struct InvalidIndex;

impl<E: Into<redb::Error>> From<E> for InvalidIndex {
    fn from(_: E) -> Self {
        InvalidIndex
    }
}

/// Whether acknowledged records may be missing from the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum GapState {
    #[default]
    None,
    /// The unfinished runs have yet to get their `log_gap`.
    Unmarked,
    /// Nobody has accepted it yet.
    Marked,
}
