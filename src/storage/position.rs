//! A position in the log.

use std::fmt;

use crate::fs::BLOCK;

/// Where a segment's records begin.
pub(crate) const FIRST_OFFSET: u32 = BLOCK as u32;

/// A position in a log. Later events have greater positions, and an event keeps its position
/// through reopening and vacuum. Convert it to a `u64` to store it.
#[derive(
    Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct Position(u64);

impl Position {
    /// The start of every log.
    pub const START: Position = Position::start_of(1);

    pub(crate) const fn new(segment: u32, offset: u32) -> Self {
        Position((segment as u64) << 32 | offset as u64)
    }

    pub(crate) const fn start_of(segment: u32) -> Self {
        Position::new(segment, FIRST_OFFSET)
    }

    pub(crate) fn segment(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub(crate) fn offset(self) -> u32 {
        self.0 as u32
    }

    pub(crate) fn plus(self, bytes: usize) -> Self {
        Position(self.0 + bytes as u64)
    }
}

impl From<u64> for Position {
    fn from(number: u64) -> Self {
        Position(number)
    }
}

impl From<Position> for u64 {
    fn from(position: Position) -> Self {
        position.0
    }
}

impl fmt::Debug for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.segment(), self.offset())
    }
}
