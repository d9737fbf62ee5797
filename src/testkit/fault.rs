//! The crashes and I/O faults that a test can inject.

/// How a process ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crash {
    /// The page cache survives, so nothing that was written is lost, and nothing becomes durable.
    /// A write in progress may stop at any byte.
    Kill,
    /// Of what was not synced, a write stops at any byte or leaves each sector old or new, and
    /// each change of a length or of a directory is kept or lost.
    PowerCut,
}

/// What goes wrong at a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The process stops in the middle of this step: it and all that follows fail.
    /// [`SimDisk::after`](super::SimDisk::after) gives what the next process finds.
    Halt,
    /// This one step fails. A write takes only some of its bytes. A sync stores only some
    /// sectors, and the rest look clean: reads see them, and no later sync stores them.
    Error,
    /// From this step on, each write takes only some of its bytes, and says so.
    ShortWrites,
    /// The disk fills up during this step. Writes and new files fail from then on.
    Full,
    /// The page cache is dropped at this step, so what a failed sync left out vanishes from reads.
    Evict,
}
