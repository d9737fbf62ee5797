//! The messages between a client and the leader.
//!
//! Each side begins with a [`PREAMBLE`], which every version keeps. Each frame is then a
//! little-endian `u32` length and, in postcard, a request id and a message.

use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use bytes::{Buf, Bytes, BytesMut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Damage, Error, StorageError};
use crate::event::MAX_BATCH_BYTES;
use crate::recovery::Refusal;
use crate::storage::holders::Holders;
use crate::storage::metadata::{Generation, SessionMetadata, SessionName, SessionVersion};
use crate::storage::position::Position;
use crate::storage::reader::{LogStatus, SessionFilter};

/// The magic, and the version in its last byte.
pub(super) const PREAMBLE: [u8; 8] = *b"KEELIPC\x01";
pub(super) const MAX_REQUEST_BYTES: usize = MAX_BATCH_BYTES + (16 << 20);
/// The request id of a message that answers no request.
pub(super) const NO_REQUEST: u64 = 0;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Request {
    /// Comes first. Requests before `first_new_id` may have reached an earlier leader.
    Hello {
        holder: String,
        leases: Vec<SessionName>,
        first_new_id: u64,
        is_subscribed: bool,
    },
    /// The only other request that needs no `Hello`.
    ListHolders,
    Ping,
    Subscribe,
    Acquire(SessionName),
    /// Answered once the client's earlier commits are durable.
    Release(Release),
    GetVersion(SessionName, Condition),
    /// Answered once it is durable.
    Append(Append),
    Read(ReadRequest),
    Vacuum,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Release {
    pub session: SessionName,
    /// Requests failed while the lease was held, so its holder may not have left the session on purpose.
    pub is_orphan: bool,
}

/// A `LeaseCondition`, in which the holder is the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Condition {
    Held,
    Free,
    Any,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Append {
    pub kind: AppendKind,
    pub writes: Vec<Write>,
    /// Each event, as a segment stores it.
    pub records: Vec<Bytes>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum AppendKind {
    Append,
    Import,
    Fork { parent: SessionName, generation: Generation },
    Delete,
    AcceptGap { note: String },
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Write {
    pub name: SessionName,
    pub condition: Condition,
    pub version: SessionVersion,
    pub last_seq: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum ReadRequest {
    Status,
    Session(SessionName),
    Sessions(SessionFilter),
    Locate {
        name: SessionName,
        session: SessionMetadata,
        seq: u64,
    },
    Events {
        name: SessionName,
        session: SessionMetadata,
        seqs: Vec<u64>,
        range: (u64, u64),
        is_durable_only: bool,
    },
    Scan(Position),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Response {
    Done,
    Failed(WireError),
    Version(SessionVersion),
    Holders(Holders),
    Status(LogStatus),
    Session(Option<SessionMetadata>),
    Sessions(Vec<(SessionName, SessionMetadata)>),
    Located(SessionName, u64),
    Page {
        records: Vec<(Position, Bytes)>,
        has_more: bool,
        end: Position,
    },
    /// A vacuum's steps that are done, of how many. Its answer is still to come.
    Progress(u64, u64),
    Vacuumed {
        bytes_removed: u64,
        kept_for_forks: Vec<String>,
    },
}

/// An error of the leader's back end, or of the connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum WireError {
    SessionBusy(String),
    SessionHeld {
        session: String,
        pid: u32,
    },
    Conflict(String),
    NoSuchSession(String),
    GapNotAccepted,
    DispatchAfterGap(String),
    NoSpace {
        missing_bytes: u64,
    },
    Damaged {
        file: String,
        offset: u64,
        damage: Damage,
    },
    DamagedBlock {
        file: String,
        offset: u64,
        sessions: Vec<String>,
    },
    /// The `Hello` names no holder whose file is locked.
    UnknownHolder,
    Unresponsive {
        pid: Option<u32>,
    },
    Other(String),
}

fn get_file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

impl From<&Error> for WireError {
    fn from(error: &Error) -> Self {
        match error {
            Error::SessionBusy(name) => Self::SessionBusy(name.clone()),
            Error::SessionHeld { session, pid } => {
                Self::SessionHeld { session: session.clone(), pid: *pid }
            }
            Error::Conflict(name) => Self::Conflict(name.clone()),
            Error::NoSuchSession(name) => Self::NoSuchSession(name.clone()),
            Error::GapNotAccepted => Self::GapNotAccepted,
            Error::Refused { session, refusal: Refusal::GapNotAccepted, .. } => {
                Self::DispatchAfterGap(session.clone())
            }
            &Error::Storage(StorageError::NoSpace { missing_bytes, .. }) => {
                Self::NoSpace { missing_bytes }
            }
            Error::Storage(StorageError::Damaged { path, offset, damage }) => {
                Self::Damaged { file: get_file_name(path), offset: *offset, damage: *damage }
            }
            Error::Storage(StorageError::DamagedBlock { path, offset, sessions }) => {
                Self::DamagedBlock {
                    file: get_file_name(path),
                    offset: *offset,
                    sessions: sessions.clone(),
                }
            }
            other => Self::Other(other.to_string()),
        }
    }
}

impl WireError {
    /// `log` is the log's path in this process.
    pub(super) fn into_error(self, log: &Path) -> Error {
        let path = PathBuf::from(log);
        match self {
            Self::SessionBusy(name) => Error::SessionBusy(name),
            Self::SessionHeld { session, pid } => Error::SessionHeld { session, pid },
            Self::Conflict(name) => Error::Conflict(name),
            Self::NoSuchSession(name) => Error::NoSuchSession(name),
            Self::GapNotAccepted => Error::GapNotAccepted,
            Self::DispatchAfterGap(name) => Error::refused(&name, Refusal::GapNotAccepted),
            Self::NoSpace { missing_bytes } => StorageError::NoSpace { path, missing_bytes }.into(),
            Self::Damaged { file, offset, damage } => {
                StorageError::Damaged { path: path.join(file), offset, damage }.into()
            }
            Self::DamagedBlock { file, offset, sessions } => {
                StorageError::DamagedBlock { path: path.join(file), offset, sessions }.into()
            }
            Self::Unresponsive { pid } => StorageError::LeaderUnresponsive { path, pid }.into(),
            Self::UnknownHolder => StorageError::LeaderFailed {
                path,
                message: "it cannot find this process's holder file".into(),
            }
            .into(),
            Self::Other(message) => StorageError::LeaderFailed { path, message }.into(),
        }
    }
}

pub(super) fn encode_frame(id: u64, message: &impl Serialize) -> Vec<u8> {
    let mut frame = Vec::with_capacity(512);
    frame.extend([0; 4]);
    postcard::to_extend(&(id, message), &mut frame).expect("a Vec takes any write");
    let len = u32::try_from(frame.len() - 4).unwrap_or(u32::MAX);
    frame[..4].copy_from_slice(&len.to_le_bytes());
    frame
}

/// Why the bytes from a peer cannot be used.
#[derive(Debug, thiserror::Error)]
pub(super) enum ProtocolError {
    #[error("the peer speaks protocol version {0}")]
    Version(u8),
    #[error("the bytes are not keelog's protocol")]
    Garbage,
}

/// The bytes that have been received. It grows with them, and not with a length that they claim.
#[derive(Default)]
pub(super) struct FrameReader {
    buffer: BytesMut,
    chunk: Vec<u8>,
    has_preamble: bool,
}

impl FrameReader {
    /// Makes one read. The end of the stream is an error.
    pub(super) fn fill(&mut self, mut stream: impl Read) -> io::Result<()> {
        self.chunk.resize(64 << 10, 0);
        match stream.read(&mut self.chunk)? {
            0 => Err(ErrorKind::UnexpectedEof.into()),
            len => {
                self.buffer.extend_from_slice(&self.chunk[..len]);
                Ok(())
            }
        }
    }

    /// Returns the next message, once all of it has come.
    pub(super) fn next<T: DeserializeOwned>(
        &mut self,
        max_bytes: usize,
    ) -> Result<Option<(u64, T)>, ProtocolError> {
        if !self.has_preamble {
            match self.buffer.first_chunk() {
                None => return Ok(None),
                Some(&PREAMBLE) => self.buffer.advance(PREAMBLE.len()),
                Some([magic @ .., version]) if PREAMBLE.starts_with(magic) => {
                    return Err(ProtocolError::Version(*version));
                }
                Some(_) => return Err(ProtocolError::Garbage),
            }
            self.has_preamble = true;
        }
        let Some(len) = self.buffer.first_chunk().map(|it| u32::from_le_bytes(*it) as usize) else {
            return Ok(None);
        };
        if len > max_bytes {
            return Err(ProtocolError::Garbage);
        }
        let Some(payload) = self.buffer[4..].get(..len) else { return Ok(None) };
        let message = postcard::from_bytes_exact(payload).map_err(|_| ProtocolError::Garbage)?;
        self.buffer.advance(4 + len);
        if self.buffer.is_empty() && len > 1 << 20 {
            self.buffer = BytesMut::new();
        }
        Ok(Some(message))
    }
}

/// Whether a read or a write only has to be tried again.
pub(super) fn is_retryable(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted)
}
