//! Size limits.

/// The maximum total size of one event's names and payloads.
pub const MAX_EVENT_BYTES: usize = 64 << 20;
/// The maximum size of one batch on disk.
pub const MAX_BATCH_BYTES: usize = 256 << 20;
/// How deep a payload's arrays and objects may nest.
pub const MAX_DEPTH: usize = 512;
/// The longest name or id.
pub const MAX_NAME_BYTES: usize = 1 << 10;
