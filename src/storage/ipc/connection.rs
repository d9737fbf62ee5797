//! Finds the leader and greets it.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use super::protocol::{
    FrameReader, NO_REQUEST, PREAMBLE, ProtocolError, Request, Response, encode_frame, is_retryable,
};
use crate::error::{Result, StorageError};
use crate::fs::socket::CloseOnFork;
use crate::storage::file::wal::{LogDir, WriterLock};

/// How long one read waits. Silence is counted in these, so a client that was stopped counts none.
const READ_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) type Stream = Arc<CloseOnFork<UnixStream>>;

pub(super) struct Connection {
    pub stream: Stream,
    input: FrameReader,
    /// How long reads have waited since the leader last sent anything.
    pub silence: Duration,
}

pub(super) enum Received {
    Message(u64, Response),
    Nothing,
    /// The leader has gone.
    End,
}

impl Connection {
    /// Returns `None` if no leader listens. A write waits at most `timeout`.
    pub(super) fn open(dir: &LogDir, timeout: Duration) -> Option<Self> {
        let stream = dir.connect().ok()?;
        stream
            .set_read_timeout(Some(READ_TIMEOUT))
            .and(stream.set_write_timeout(Some(timeout.max(READ_TIMEOUT))))
            .ok()?;
        Some(Connection {
            stream: Arc::new(stream),
            input: FrameReader::default(),
            silence: Duration::ZERO,
        })
    }

    /// Sends the first request, and waits for its answer. `None` if the leader has gone.
    pub(super) fn greet(
        &mut self,
        dir: &LogDir,
        request: &Request,
        timeout: Duration,
    ) -> Result<Option<Response>> {
        // A leader of another version may have answered and hung up, so a failed write is read too.
        _ = (&**self.stream)
            .write_all(&[&PREAMBLE[..], &encode_frame(NO_REQUEST, request)].concat());
        while self.silence < timeout {
            match self.receive(dir, true)? {
                Received::Message(_, response) => return Ok(Some(response)),
                Received::Nothing => {}
                Received::End => return Ok(None),
            }
        }
        Err(StorageError::LeaderUnresponsive {
            path: dir.path.to_path_buf(),
            pid: WriterLock::read_pid(dir),
        }
        .into())
    }

    /// Returns a message that has come or, if it `may_wait`, comes with one read.
    pub(super) fn receive(&mut self, dir: &LogDir, may_wait: bool) -> Result<Received> {
        let path = || dir.path.to_path_buf();
        match self.input.next(usize::MAX) {
            Ok(Some((id, response))) => return Ok(Received::Message(id, response)),
            Ok(None) if may_wait => {}
            Ok(None) => return Ok(Received::Nothing),
            Err(ProtocolError::Version(version)) => {
                return Err(StorageError::ProtocolMismatch {
                    path: path(),
                    pid: WriterLock::read_pid(dir),
                    version,
                }
                .into());
            }
            Err(error) => {
                return Err(StorageError::LeaderFailed {
                    path: path(),
                    message: error.to_string(),
                }
                .into());
            }
        }
        match self.input.fill(&**self.stream) {
            Ok(()) => self.silence = Duration::ZERO,
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
            Err(error) if is_retryable(&error) => self.silence += READ_TIMEOUT,
            Err(_) => return Ok(Received::End),
        }
        self.receive(dir, false)
    }
}
