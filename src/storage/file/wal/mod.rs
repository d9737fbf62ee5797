//! The write-ahead log: segments, records, group commit and the tail scan. It knows only bytes.

mod active;
pub(crate) mod block;
mod build;
mod compact;
mod compressed;
mod copy;
mod cursor;
mod dir;
pub(crate) mod directory;
mod fingerprint;
mod grouping;
pub(crate) mod header;
mod lock;
mod mapping;
mod queue;
mod range;
pub(crate) mod record;
mod reserve;
mod salvage;
mod salvage_blocks;
mod segment;
mod staging;
mod survey;
mod tail;
mod writer;

pub(crate) use active::WriteOptions;
pub(crate) use build::build_log;
#[cfg(feature = "postgres")]
pub(crate) use build::build_log_on;
pub(crate) use compact::{FileSummary, RecordFilter, compress, has_garbage};
pub(crate) use copy::copy;
pub(crate) use cursor::{Cursor, ScanItem};
pub(crate) use dir::{HOLDER_PREFIX, INDEX, INDEX_SUMS, LogDir, SOCKET, SegmentFile};
pub(crate) use fingerprint::Fingerprint;
pub(crate) use header::PreviousTailStatus;
pub(crate) use lock::WriterLock;
pub(crate) use range::SegmentRange;
pub(crate) use record::Kind;
pub(crate) use reserve::{Purpose, Reserve};
pub(crate) use salvage::{Salvaged, salvage};
pub(crate) use segment::Segments;
pub(crate) use tail::TailScan;
pub(crate) use writer::{Mark, Writer};
