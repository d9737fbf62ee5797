//! Reads through the leader, which has every accepted commit in its index.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use parking_lot::Mutex;

use super::client::Client;
use super::protocol::{ReadRequest, Request, Response};
use crate::error::{Damage, Error, Result};
use crate::event::codec::EventHeader;
use crate::storage::events::{Events, RecordSource};
use crate::storage::file::Store;
use crate::storage::file::wal::WriterLock;
use crate::storage::metadata::{SessionMetadata, SessionName};
use crate::storage::position::Position;
use crate::storage::reader::{BackendReader, LogStatus, Selection, SessionFilter};
use crate::storage::reports::{Backup, Progress, Verified};

#[derive(Clone)]
pub(super) struct RemoteReader {
    pub client: Arc<Client>,
    /// The files themselves, for a client that has closed or failed.
    pub store: Arc<Mutex<Option<Arc<Store>>>>,
}

/// Makes a read, and unpacks the answer that it must get.
macro_rules! read {
    ($reader:expr, $request:expr, $answer:pat => $value:expr) => {
        match $reader.read($request)? {
            $answer => Ok($value),
            _ => Err($reader.client.build_unexpected_error()),
        }
    };
}

impl RemoteReader {
    fn is_detached(&self) -> bool {
        self.client.is_closed() || self.client.check_health().is_err()
    }

    fn read(&self, request: ReadRequest) -> Result<Response> {
        self.client.check_process()?;
        if !self.is_detached() {
            match self.client.call(Request::Read(request.clone())) {
                Err(_) if self.is_detached() => {}
                response => return response,
            }
        }
        let mut store = self.store.lock();
        let store = match &mut *store {
            Some(store) => store,
            none => none.insert(Arc::new(Store::open_to_read(self.client.dir.clone())?)),
        };
        request.execute(&**store)
    }

    /// Opens the files as they are after this client's commits.
    fn open_store(&self) -> Result<Store> {
        self.client.check_process()?;
        self.client.wait_until(|| !self.client.state.lock().outbox.has_writes());
        Store::open_to_read(self.client.dir.clone())
    }

    fn open_events(&self, request: ReadRequest, session: Option<&str>) -> Result<Events> {
        let (records, current) = (Vec::new().into_iter(), Bytes::new());
        let mut source = PagedSource {
            reader: self.clone(),
            request,
            records,
            current,
            has_more: true,
            end: Position::START,
        };
        source.read_page()?;
        Ok(Events::new(Box::new(source), session))
    }
}

impl BackendReader for RemoteReader {
    fn get_location(&self) -> &Path {
        &self.client.dir.path
    }

    fn get_status(&self) -> Result<LogStatus> {
        read!(self, ReadRequest::Status, Response::Status(status) => status)
    }

    /// The leader checks this again for each dispatch.
    fn has_gap(&self) -> Result<bool> {
        let has_gap = self.client.may_have_gap.load(SeqCst) && self.get_status()?.has_gap;
        self.client.may_have_gap.store(has_gap, SeqCst);
        Ok(has_gap)
    }

    fn has_writer(&self) -> Result<bool> {
        Ok(!self.is_detached() || WriterLock::is_held(&self.client.dir)?)
    }

    fn refresh(&self) -> Result<()> {
        self.client.check_process()?;
        self.store.lock().as_ref().map_or(Ok(()), |store| store.refresh())
    }

    fn clear_cache(&self) -> Result<()> {
        Ok(())
    }

    fn get_session_including_deleted(&self, name: &str) -> Result<Option<SessionMetadata>> {
        read!(self, ReadRequest::Session(name.into()), Response::Session(session) => session)
    }

    fn list_sessions(&self, filter: SessionFilter) -> Result<Vec<(SessionName, SessionMetadata)>> {
        read!(self, ReadRequest::Sessions(filter), Response::Sessions(sessions) => sessions)
    }

    fn read_events(
        &self,
        name: &str,
        session: &SessionMetadata,
        selection: Selection<'_>,
    ) -> Result<Events> {
        let Selection { seqs, range, is_durable_only } = selection;
        let (session, seqs, range) = (session.clone(), seqs.into(), range.into_inner());
        self.open_events(
            ReadRequest::Events { name: name.into(), session, seqs, range, is_durable_only },
            Some(name),
        )
    }

    fn locate_event(
        &self,
        name: &str,
        session: &SessionMetadata,
        seq: u64,
    ) -> Result<(SessionName, u64)> {
        let request = ReadRequest::Locate { name: name.into(), session: session.clone(), seq };
        read!(self, request, Response::Located(owner, run_count) => (owner, run_count))
    }

    fn scan_events(&self, from: Position) -> Result<Events> {
        self.open_events(ReadRequest::Scan(from), None)
    }

    fn find_latest(&self, count: usize) -> Result<Position> {
        self.open_store()?.find_latest(count)
    }

    fn verify(&self, progress: Progress<'_>) -> Result<Verified> {
        self.open_store()?.verify(progress)
    }

    fn backup(&self, destination: &Path, progress: Progress<'_>) -> Result<Backup> {
        self.open_store()?.backup(destination, progress)
    }
}

/// The leader keeps no cursor, so a read goes on after a takeover.
struct PagedSource {
    reader: RemoteReader,
    /// For the next page.
    request: ReadRequest,
    records: std::vec::IntoIter<(Position, Bytes)>,
    current: Bytes,
    has_more: bool,
    end: Position,
}

impl PagedSource {
    fn read_page(&mut self) -> Result<()> {
        let Response::Page { records, has_more, end } = self.reader.read(self.request.clone())?
        else {
            return Err(self.reader.client.build_unexpected_error());
        };
        let last = records.last().and_then(|(_, record)| EventHeader::peek_identity(record).ok());
        match (&mut self.request, last) {
            (ReadRequest::Scan(from), _) => *from = end,
            (ReadRequest::Events { seqs, range: (first, _), .. }, Some((_, last_seq))) => {
                seqs.retain(|seq| *seq > last_seq);
                *first = last_seq.saturating_add(1).max(*first);
            }
            _ => {}
        }
        (self.records, self.has_more, self.end) = (records.into_iter(), has_more, end);
        Ok(())
    }
}

impl RecordSource for PagedSource {
    fn advance(&mut self) -> Result<Option<Position>> {
        while self.records.len() == 0 && self.has_more {
            self.read_page()?;
        }
        let Some((position, record)) = self.records.next() else { return Ok(None) };
        self.current = record;
        Ok(Some(position))
    }

    fn get_payload(&self) -> &[u8] {
        &self.current
    }

    fn share_payload(&self) -> Bytes {
        self.current.clone()
    }

    fn get_position(&self) -> Position {
        self.records.as_slice().first().map_or(self.end, |(position, _)| *position)
    }

    fn count_remaining(&self) -> usize {
        self.records.len()
    }

    fn revalidate(&mut self) {}

    fn extend(&mut self) {
        self.has_more |= matches!(self.request, ReadRequest::Scan(_));
    }

    fn build_undecodable_error(&self, position: Position) -> Error {
        self.reader.client.dir.build_damage_error(position, Damage::Undecodable).into()
    }
}
