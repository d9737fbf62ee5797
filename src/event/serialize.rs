//! Turns a serde value into compact JSON of a legal depth.

use std::cell::Cell;
use std::io;

use serde::Serialize;

use super::compact::compact;
use super::{EventError, Json, MAX_DEPTH};

const MAX_CACHED_BUFFER_BYTES: usize = 16 << 10;

thread_local!(static CACHED_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });

impl Json<'static> {
    /// Serializes any serde value.
    pub fn encode(value: &(impl Serialize + ?Sized)) -> Result<Self, EventError> {
        // Capacity for most events, so that the buffer seldom has to grow.
        let mut bytes = Vec::with_capacity(1024);
        serialize(value, &mut bytes)?;
        // SAFETY: `serialize` has written UTF-8.
        Ok(Json::trusted(unsafe { String::from_utf8_unchecked(bytes) }))
    }

    /// As [`encode`](Self::encode), into a reusable thread-local buffer.
    #[inline(always)]
    pub(crate) fn with_encoded<T, E: From<EventError>>(
        value: &(impl Serialize + ?Sized),
        borrow: impl FnOnce(Json<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut bytes = CACHED_BUFFER.try_with(Cell::take).unwrap_or_default();
        bytes.clear();
        serialize(value, &mut bytes)?;
        // SAFETY: `serialize` has written UTF-8.
        let result = borrow(Json::trusted(unsafe { str::from_utf8_unchecked(&bytes) }));
        if bytes.capacity() <= MAX_CACHED_BUFFER_BYTES {
            _ = CACHED_BUFFER.try_with(|cached| cached.set(bytes));
        }
        result
    }
}

/// Writes only UTF-8: serde_json documents that it does, and `Depth` adds only `str`s.
#[inline(always)]
fn serialize(value: &(impl Serialize + ?Sized), out: &mut Vec<u8>) -> Result<(), EventError> {
    let mut depth = Depth(0);
    let written = value.serialize(&mut serde_json::Serializer::with_formatter(out, &mut depth));
    written.map_err(|error| if depth.0 > MAX_DEPTH { EventError::TooDeep } else { error.into() })
}

/// Counts levels as serde_json writes, so that only raw JSON has to be scanned. It is left past
/// [`MAX_DEPTH`] if that is why writing failed.
struct Depth(usize);

impl Depth {
    fn enter<W: io::Write + ?Sized>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.0 += 1;
        if self.0 > MAX_DEPTH {
            Err(io::ErrorKind::InvalidData.into())
        } else {
            out.write_all(bracket)
        }
    }

    fn leave<W: io::Write + ?Sized>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.0 -= 1;
        out.write_all(bracket)
    }
}

impl serde_json::ser::Formatter for &mut Depth {
    fn begin_array<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.enter(out, b"[")
    }

    fn end_array<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.leave(out, b"]")
    }

    fn begin_object<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.enter(out, b"{")
    }

    fn end_object<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.leave(out, b"}")
    }

    fn write_raw_fragment<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        raw: &str,
    ) -> io::Result<()> {
        let Ok(compacted) = compact(raw, MAX_DEPTH.saturating_sub(self.0)) else {
            self.0 = MAX_DEPTH + 1;
            return Err(io::ErrorKind::InvalidData.into());
        };
        out.write_all(compacted.as_deref().unwrap_or(raw).as_bytes())
    }
}
