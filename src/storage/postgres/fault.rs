//! Classifies the errors of the server and of its connection.

use std::error::Error as _;
use std::path::Path;

use crate::error::StorageError;

/// A statement that failed. Unlike a [`StorageError`], it can be given to each commit of a group.
#[derive(Clone)]
pub(super) struct Fault {
    variant: fn(String) -> StorageError,
    pub message: String,
    /// The same statement may succeed on a new connection. It may also have been applied already.
    pub is_transient: bool,
    /// The SQLSTATE, or an empty string.
    pub code: String,
}

impl Fault {
    pub(super) fn from_error(location: &Path, error: &tokio_postgres::Error) -> Self {
        let code = error.code().map_or("", |code| code.code());
        let message = match (error.as_db_error(), error.source()) {
            (Some(error), _) => error.message().into(),
            (None, Some(cause)) => format!("{error}: {cause}"),
            (None, None) => error.to_string(),
        };
        let (variant, is_transient): (fn(_) -> _, _) = match code {
            "" if message.contains("TLS handshake") => (StorageError::TlsFailed, true),
            "" if message.contains("password missing") || message.contains("authentication") => {
                (StorageError::LoginFailed, false)
            }
            "" if message.starts_with("invalid configuration") => (StorageError::InvalidUrl, false),
            "" if message.contains("does not allow writes") => {
                (StorageError::ReadOnlyDatabase, true)
            }
            "28000" | "28P01" | "3D000" => (StorageError::LoginFailed, false),
            // PgBouncer reports every error as a protocol violation.
            "08P01" if message.contains("authentication failed") => {
                (StorageError::LoginFailed, false)
            }
            "42501" => (StorageError::MissingPrivilege, false),
            // During a failover, the address may still lead to a standby.
            "25006" | "55000" => (StorageError::ReadOnlyDatabase, true),
            // A serialization failure, a deadlock, too many connections, and a lock timeout.
            "" | "40001" | "40P01" | "53300" | "55P03" => (StorageError::DatabaseUnavailable, true),
            _ if ["08", "57P"].iter().any(|class| code.starts_with(class)) => {
                (StorageError::DatabaseUnavailable, true)
            }
            _ => (StorageError::DatabaseFailed, false),
        };
        let message = format!("{}: {message}", location.display());
        Fault { variant, message, is_transient, code: code.into() }
    }

    pub(super) fn from_timeout(location: &Path, timeout: std::time::Duration) -> Self {
        let message = format!("{}: no answer within {timeout:.0?}", location.display());
        let variant = StorageError::DatabaseUnavailable;
        Fault { variant, message, is_transient: true, code: String::new() }
    }

    pub(super) fn from_bad_response(location: &Path) -> Self {
        let message =
            format!("{}: commit_group is not this release's function", location.display());
        let variant = StorageError::CommitUnknown;
        Fault { variant, message, is_transient: false, code: String::new() }
    }

    /// Whether the server may accept the connection with TLS switched on or off.
    pub(super) fn may_depend_on_tls(&self) -> bool {
        self.code == "28000" || matches!(self.clone().into(), StorageError::TlsFailed(_))
    }

    /// Returns this as the error of a commit that may have been stored.
    pub(super) fn to_unknown(&self) -> Self {
        Fault { variant: StorageError::CommitUnknown, ..self.clone() }
    }
}

impl From<Fault> for StorageError {
    fn from(fault: Fault) -> Self {
        (fault.variant)(fault.message)
    }
}

impl From<Fault> for crate::error::Error {
    fn from(fault: Fault) -> Self {
        StorageError::from(fault).into()
    }
}
