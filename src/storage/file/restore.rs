//! Copies a log of another back end into a new directory.

use std::path::Path;

use super::appender::Appender;
use super::index::GapState;
use super::wal::{self, PreviousTailStatus};
use crate::error::Result;
use crate::event::Event;
use crate::event::codec::{Entry, SessionSnapshot};
use crate::storage::copy::{Destination, copy_log};
use crate::storage::metadata::SessionName;
use crate::storage::options::StorageOptions;
use crate::storage::position::Position;
use crate::storage::reader::BackendReader;
use crate::storage::reports::{Backup, Progress};

pub(crate) fn restore(
    source: &(dyn BackendReader + 'static),
    destination: &Path,
    options: &StorageOptions,
    progress: Progress<'_>,
) -> Result<Backup> {
    wal::build_log_on(&options.disk, None, destination, |directory| {
        // `build_log_on` holds the lock.
        let mut appender = Appender::open(directory.clone(), None, Position::START, options)?;
        let backup = copy_log(source, &mut appender, progress)?;
        if backup.has_gap {
            let (end, _) = appender.writer.rotate(PreviousTailStatus::Copied, false)?;
            let index = &mut appender.store.lock_state()?.index;
            (index.end, index.gap) = (end, GapState::Unmarked);
        }
        appender.close_with(|| {}).map(|()| backup)
    })
}

impl Destination for Appender {
    fn write_events(&mut self, events: Vec<(Event<'static>, SessionSnapshot)>) -> Result<()> {
        let entries = events.into_iter().map(|(event, snapshot)| Entry::Event(event, snapshot));
        self.get_commit(self.append_entries(&Vec::from_iter(entries))?.end).wait()
    }

    fn delete_session(&mut self, name: &SessionName, _: u64) -> Result<()> {
        self.append_entries(&[Entry::Deleted { session: name }]).map(drop)
    }
}
