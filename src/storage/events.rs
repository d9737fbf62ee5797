//! A stream of stored events, decoded from the records that a back end supplies.

use std::collections::VecDeque;

use bytes::Bytes;

use super::metadata::SessionName;
use super::position::Position;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::event::codec::{EventHeader, Undecodable};

/// Bounds the events that are copied ahead of their reader.
const BATCH_BYTES: usize = 64 << 10;

type OwnedItem = Result<(Position, Event<'static>)>;

/// A back end's cursor over verified records, each an event in the binary encoding.
pub(super) trait RecordSource: Send + Sync {
    /// Moves to the next record and returns its position, or `None` at the end.
    fn advance(&mut self) -> Result<Option<Position>>;
    /// Returns the current record.
    fn get_payload(&self) -> &[u8];
    /// Returns the current record in a buffer that outlives the next move.
    fn share_payload(&self) -> Bytes;
    /// Returns the position from which a scan of the log would continue.
    fn get_position(&self) -> Position;
    /// Returns how many records are known to follow.
    fn count_remaining(&self) -> usize;
    /// Prepares to continue after a pause of any length.
    fn revalidate(&mut self);
    /// Extends a scan of the log to the records that have become durable since it began.
    fn extend(&mut self) {}
    fn build_undecodable_error(&self, position: Position) -> Error;
}

/// Stored events, in order. [`next_event`](Self::next_event) lends each one without copying it;
/// `into_iter` gives owned ones.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let (log, _) = keelog::Log::open(dir.path().join("log"))?;
/// # log.session("s")?.start_run()?.finish()?;
/// let mut events = log.reader().all_events(keelog::Position::START)?;
/// while let Some((position, event)) = events.next_event()? {
///     println!("{position:?} {event}");
/// }
/// let resume_from = events.position();
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Events {
    source: Box<dyn RecordSource>,
    /// The session that is being read, whose name its inherited events take.
    session: Option<SessionName>,
}

impl Events {
    pub(super) fn new(source: Box<dyn RecordSource>, session: Option<&str>) -> Self {
        Events { source, session: session.map(SessionName::from) }
    }

    /// Where a read of the whole log would go on from.
    pub fn position(&self) -> Position {
        self.source.get_position()
    }

    /// The next event and its position, or `None` at the end.
    #[inline(always)]
    pub fn next_event(&mut self) -> Result<Option<(Position, Event<'_>)>> {
        let Some(position) = self.source.advance()? else { return Ok(None) };
        // An event is large, and `map_err` with `?` would copy it twice more.
        match self.decode_header(position, self.source.get_payload())?.into_event() {
            Ok(event) => Ok(Some((position, event))),
            Err(Undecodable) => Err(self.source.build_undecodable_error(position)),
        }
    }

    /// Makes the next read check its file again. Call it after a pause, in which the file may have
    /// been truncated: a read would then raise `SIGBUS`.
    pub fn revalidate(&mut self) {
        self.source.revalidate();
    }

    /// Returns the next event as it is stored.
    pub(super) fn copy_next_record(&mut self) -> Result<Option<(Position, Bytes)>> {
        let position = self.source.advance()?;
        Ok(position.map(|position| (position, Bytes::copy_from_slice(self.source.get_payload()))))
    }

    /// Returns the next event, with the state of its session after it.
    #[cfg(feature = "postgres")]
    pub(super) fn copy_next_entry(
        &mut self,
    ) -> Result<Option<(Event<'static>, crate::event::codec::SessionSnapshot)>> {
        use crate::event::codec::Entry;
        let Some(position) = self.source.advance()? else { return Ok(None) };
        match Entry::decode(self.source.get_payload()) {
            Ok(Entry::Event(event, snapshot)) => Ok(Some((event.into_owned(), snapshot))),
            _ => Err(self.source.build_undecodable_error(position)),
        }
    }

    /// All the remaining events.
    pub fn to_vec(&mut self) -> Result<Vec<Event<'static>>> {
        let mut events = Vec::with_capacity(self.source.count_remaining());
        while let Some((_, event)) = self.next_event()? {
            events.push(event.into_owned());
        }
        Ok(events)
    }

    #[inline(always)]
    fn decode_header<'a>(
        &'a self,
        position: Position,
        payload: &'a [u8],
    ) -> Result<EventHeader<'a>> {
        let Ok((mut header, _)) = EventHeader::decode(payload) else {
            return Err(self.source.build_undecodable_error(position));
        };
        header.session = self.session.as_deref().unwrap_or(header.session);
        Ok(header)
    }

    /// Calls `callback` with all the remaining events, which borrow their text from the source.
    pub(super) fn with_all<T>(mut self, callback: impl FnOnce(&[Event<'_>]) -> T) -> Result<T> {
        let mut records = Vec::with_capacity(self.source.count_remaining());
        while let Some(position) = self.source.advance()? {
            records.push((position, self.source.share_payload()));
        }
        let mut events = Vec::with_capacity(records.len());
        for (position, payload) in &records {
            let event = self.decode_header(*position, payload)?.into_event();
            events.push(event.map_err(|_| self.source.build_undecodable_error(*position))?);
        }
        Ok(callback(&events))
    }

    /// Copies the next events to the end of `buffer`, and returns whether more may follow. A caller
    /// may pause for any time between two batches.
    pub(crate) fn read_batch(&mut self, buffer: &mut VecDeque<OwnedItem>) -> Result<bool> {
        self.revalidate();
        let mut bytes = 0;
        while bytes < BATCH_BYTES {
            let Some((position, event)) = self.next_event()? else { return Ok(false) };
            buffer.push_back(Ok((position, event.into_owned())));
            bytes += size_of::<OwnedItem>() + self.source.get_payload().len();
        }
        Ok(true)
    }

    /// See [`RecordSource::extend`].
    pub(crate) fn extend(&mut self) {
        self.source.extend();
    }
}

impl IntoIterator for Events {
    type Item = OwnedItem;
    type IntoIter = OwnedEvents;

    fn into_iter(self) -> OwnedEvents {
        OwnedEvents { events: Some(self), buffer: VecDeque::new() }
    }
}

/// [`Events`] as an iterator. It ends after an error.
pub struct OwnedEvents {
    events: Option<Events>,
    buffer: VecDeque<OwnedItem>,
}

impl Iterator for OwnedEvents {
    type Item = OwnedItem;

    fn next(&mut self) -> Option<OwnedItem> {
        if self.buffer.is_empty() {
            let has_more = self.events.as_mut()?.read_batch(&mut self.buffer);
            self.events.take_if(|_| !matches!(has_more, Ok(true)));
            self.buffer.extend(has_more.err().map(Err));
        }
        self.buffer.pop_front()
    }
}
