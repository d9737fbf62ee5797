//! What an event must satisfy to be stored.

use std::ops::Range;

use super::field::{Sink, StringEnum};
use super::json::all_bytes;
use super::{Continues, Event, EventError, Json, MAX_EVENT_BYTES, MAX_NAME_BYTES};

/// A timestamp has six bytes on disk, which last until the year 10889.
const MAX_TS: u64 = (1 << 48) - 1;

/// As seconds, these are the years 1973 to 5138; as milliseconds, 1970 to 1973.
const SECONDS_TIMESTAMPS: Range<u64> = 100_000_000..100_000_000_000;

/// Returns `ts` in milliseconds. An import, or release 0.1.0, may have stored it in seconds.
pub(crate) fn normalize_timestamp(ts: u64) -> u64 {
    if SECONDS_TIMESTAMPS.contains(&ts) { ts * 1000 } else { ts }
}

#[cold]
pub(crate) fn check_name(key: &'static str, name: &str) -> Result<(), EventError> {
    if name.len() > MAX_NAME_BYTES {
        Err(EventError::NameTooLong { key, bytes: name.len() })
    } else if name.is_empty() || name.contains(char::is_control) {
        Err(EventError::WrongValue { key, expected: "a non-empty name with no control characters" })
    } else {
        Ok(())
    }
}

/// Printable ASCII of a legal length, as nearly every name is.
#[inline]
fn is_printable_ascii(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && all_bytes(name, |byte| matches!(byte, b' '..=b'~'))
}

impl Event<'_> {
    /// Refuses a `ts` that is evidently in seconds.
    pub(crate) fn check_timestamp_unit(&self) -> Result<(), EventError> {
        match self.ts {
            Some(ts) if SECONDS_TIMESTAMPS.contains(&ts) => Err(EventError::TimestampInSeconds(ts)),
            _ => Ok(()),
        }
    }

    /// Checks the names and the size, and returns about how many bytes the event takes.
    #[inline(always)]
    pub(crate) fn check(&self) -> Result<usize, EventError> {
        let mut validator = FieldValidator { bytes: 0, result: Ok(()) };
        self.write_fields(&mut validator);
        validator.result?;
        if self.hidden && self.body.is_edit() {
            return Err(EventError::WrongValue { key: "hidden", expected: "false in an edit" });
        }
        if self.ts > Some(MAX_TS) {
            return Err(EventError::WrongValue {
                key: "ts",
                expected: "Unix time in milliseconds",
            });
        }
        if validator.bytes > MAX_EVENT_BYTES {
            return Err(EventError::EventTooLarge(validator.bytes));
        }
        Ok(validator.bytes)
    }
}

struct FieldValidator {
    bytes: usize,
    result: Result<(), EventError>,
}

impl<'e> Sink<'e> for FieldValidator {
    #[inline(always)]
    fn name(&mut self, key: &'static str, value: &str) {
        self.bytes += value.len();
        if key != "type"
            && !is_printable_ascii(value)
            && let Err(error) = check_name(key, value)
        {
            self.result = Err(error);
        }
    }

    fn json(&mut self, key: &'static str, value: &Json<'_>) {
        self.bytes += value.text().len();
        if matches!(key, "settled" | "note" | "cause") && !value.text().starts_with('"') {
            self.result = Err(EventError::WrongValue { key, expected: "a string" });
        }
    }

    fn continues(&mut self, key: &'static str, value: &Continues) {
        for name in [&value.run, &value.boundary_digest, &value.replay_digest] {
            self.name(key, name);
        }
    }

    fn number(&mut self, _: &'static str, _: u64) {}
    fn flag(&mut self, _: &'static str, _: bool) {}
    fn variant<W: StringEnum>(&mut self, _: &'static str, _: W) {}
}
