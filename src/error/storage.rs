//! What can go wrong with a log's files or database.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The result of a layer that fails only in storage.
pub(crate) type StorageResult<T, E = StorageError> = Result<T, E>;

/// A log's files or database cannot be read or written.
#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
#[cfg_attr(feature = "testkit", derive(strum::VariantNames))]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the documentation")]
pub enum StorageError {
    #[error("cannot {action} {path:?}: {error}")]
    Io { action: &'static str, path: PathBuf, error: io::Error },
    #[error("{path:?} is not a log: {why}")]
    NotALog { path: PathBuf, why: &'static str },
    #[error("{path:?} has format version {version}, which is too new; upgrade keelog")]
    NewerFormat { path: PathBuf, version: u32 },
    #[error("{path:?} is locked by a writer{}; close it there, or open the log to read", match pid {
        Some(pid) => format!(", in process {pid}"),
        None => String::new(),
    })]
    Locked { path: PathBuf, pid: Option<u32> },
    #[error(
        "{path:?} is damaged at offset {offset}: {damage}; `keelog repair` can salvage the rest"
    )]
    Damaged { path: PathBuf, offset: u64, damage: Damage },
    #[error(
        "{path:?} is damaged at offset {offset}, in a compressed block with events of {}; `keelog repair` can salvage the rest",
        format_sessions(sessions)
    )]
    DamagedBlock { path: PathBuf, offset: u64, sessions: Vec<String> },
    #[error("the log takes no more writes until it is reopened, because one failed: {0}")]
    Poisoned(Arc<StorageError>),
    #[error(
        "the log {0:?} was removed while it was open, or its newest segment was; restore it and open it again"
    )]
    Removed(PathBuf),
    #[error("the log {0:?} was replaced or truncated while it was open; open it again")]
    Replaced(PathBuf),
    #[error(
        "the lock file of {0:?} was removed, and another process has written the log since; open it again"
    )]
    LockLost(PathBuf),
    #[error(
        "the disk of {path:?} is full: the write needs {missing_bytes} more bytes; free some space, or delete sessions and vacuum"
    )]
    NoSpace { path: PathBuf, missing_bytes: u64 },
    #[error("{0:?} already exists; choose a new path")]
    AlreadyExists(PathBuf),
    #[error("{0:?} is inside the log; choose another path")]
    UnsafeDestination(PathBuf),
    #[error(
        "the leader of {path:?}{} does not answer; continue or end that process. If this was a write, its outcome is unknown",
        format_pid(*pid)
    )]
    LeaderUnresponsive { path: PathBuf, pid: Option<u32> },
    #[error(
        "the leader of {path:?}{} speaks protocol version {version}, which this release does not; stop it, or use its release",
        format_pid(*pid)
    )]
    ProtocolMismatch { path: PathBuf, pid: Option<u32>, version: u8 },
    #[error("the leader of {path:?} cannot serve this process: {message}")]
    LeaderFailed { path: PathBuf, message: String },
    #[error("the database URL is not valid: {0}")]
    InvalidUrl(String),
    #[error("cannot reach {0}; check the address, and that the server is running")]
    DatabaseUnavailable(String),
    #[error("cannot log in to {0}; check the user, the password and the database")]
    LoginFailed(String),
    #[error("TLS failed: {0}")]
    TlsFailed(String),
    #[error("a privilege is missing in {0}; grant it to the role")]
    MissingPrivilege(String),
    #[error("the database is read-only: {0}; connect to the primary")]
    ReadOnlyDatabase(String),
    #[error("{0}; create a database with the encoding UTF8")]
    WrongEncoding(String),
    #[error("a statement failed in {0}")]
    DatabaseFailed(String),
    #[error("the commit may or may not be stored in {0}; read the session when the server is back")]
    CommitUnknown(String),
    #[error("a row is damaged in {0}; restore a backup of the database")]
    DamagedRow(String),
    #[error("{0}")]
    Unsupported(&'static str),
    #[error("the log is closed")]
    Closed,
    #[error("this log was inherited through fork; only the process that opened it can use it")]
    Inherited,
}

fn format_pid(pid: Option<u32>) -> String {
    pid.map_or_else(String::new, |pid| format!(", process {pid},"))
}

fn format_sessions(sessions: &[String]) -> String {
    match sessions.split_at_checked(10) {
        Some((shown, others @ [_, ..])) => {
            format!("the sessions {shown:?} and {} more", others.len())
        }
        _ => format!("the sessions {sessions:?}"),
    }
}

impl StorageError {
    /// A stable identifier of the error, for programs. `docs/errors.md` lists them.
    pub fn code(&self) -> &'static str {
        match self {
            StorageError::Io { error, .. } if error.kind() == io::ErrorKind::StorageFull => {
                "no_space"
            }
            _ => self.into(),
        }
    }

    /// Returns the error of each operation after this one has stopped the writer.
    pub(crate) fn to_repeated(self: &Arc<Self>) -> Self {
        match &**self {
            StorageError::Removed(path) => StorageError::Removed(path.clone()),
            StorageError::Replaced(path) => StorageError::Replaced(path.clone()),
            StorageError::LockLost(path) => StorageError::LockLost(path.clone()),
            StorageError::Locked { path, pid } => {
                StorageError::Locked { path: path.clone(), pid: *pid }
            }
            _ => StorageError::Poisoned(self.clone()),
        }
    }
}

/// What is wrong at a damaged place.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize,
)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the documentation")]
pub enum Damage {
    #[error("the segment is missing")]
    MissingSegment,
    #[error("the segment's header is bad")]
    BadHeader,
    #[error("the segment belongs to another log, or to a copy that has diverged")]
    ForeignSegment,
    #[error("the file is not as long as it was made")]
    WrongLength,
    #[error("a record that was durable fails its checksum")]
    BadRecord,
    #[error("the record's checksum is good, but it holds nothing that keelog writes")]
    Undecodable,
    #[error("the record is not the next event of its session")]
    OutOfSequence,
    #[error("space that was never written is not zero")]
    StrayBytes,
    #[error("the index disagrees with this record; delete index.redb")]
    IndexDisagrees,
    #[error("the directory of the file's compressed blocks is bad")]
    BadDirectory,
}

/// Adds the where to an I/O error.
pub(crate) trait AtPath<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, StorageError>;
}

impl<T> AtPath<T> for io::Result<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, StorageError> {
        self.map_err(|error| StorageError::Io { action, path: path.into(), error })
    }
}
