//! A ready observer for tools that write a file.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::operation::{Observed, Operation};
use crate::event::{Digest, Json};
use crate::fs;

/// Evidence for a tool that writes one file: its digests before and after. Record it with the
/// dispatch, and [`FileWrite::observe`] can tell after a crash whether the write happened.
///
/// The tool should sync the file before it returns, as for any effect that it reports as done.
///
/// ```
/// use keelog::{CallStatus, FileWrite, Mode};
///
/// # let dir = tempfile::tempdir()?;
/// # let (log, _) = keelog::Log::open(dir.path().join("log"))?;
/// # let run = log.session("s")?.start_run()?;
/// # let path = dir.path().join("notes.txt");
/// let call = run.tool_call("c1", "write_file", "notes.txt")?;
/// let dispatched = call.with_evidence(FileWrite::new(&path, "hello")?)?.dispatch(Mode::Reconcile)?;
/// std::fs::write(&path, "hello")?;
/// drop(dispatched); // The process dies here.
///
/// let call = run.open_call("c1")?;
/// let observed = FileWrite::observe(&call.operation().unwrap());
/// assert_eq!(call.reconcile(observed)?, CallStatus::Completed);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileWrite {
    path: PathBuf,
    /// `None` if there was no such file.
    before: Option<String>,
    after: String,
}

impl FileWrite {
    /// Looks at the file that is about to be given `contents`.
    pub fn new(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        Ok(FileWrite {
            before: compute_digest(&path)?,
            path,
            after: Digest::of(contents).to_string(),
        })
    }

    /// Compares the file with the operation's evidence. Pass it to [`Tool::observer`](crate::Tool::observer).
    pub fn observe(operation: &Operation) -> Observed {
        let Some(Ok(write)) = operation.evidence().map(Json::decode::<FileWrite>) else {
            return Observed::Unreadable;
        };
        match compute_digest(&write.path) {
            Ok(Some(now)) if now == write.after => Observed::Happened(Json::string(&format!(
                "{} has the new contents.",
                write.path.display()
            ))),
            Ok(now) if now == write.before => Observed::Unchanged,
            Ok(_) => Observed::Diverged,
            Err(_) => Observed::Unreadable,
        }
    }
}

fn compute_digest(path: &Path) -> io::Result<Option<String>> {
    let file = fs::if_found(std::fs::File::open(path))?;
    file.map(|file| Ok(Digest::of_reader(file)?.to_string())).transpose()
}
