//! Splits a file or a stream into JSON documents, as people really save them.

use std::collections::VecDeque;
use std::io::{self, BufRead, Read};

use serde::de::IgnoredAny;

use crate::event::json::string_end;
use crate::event::{MAX_BATCH_BYTES, MAX_DEPTH};

/// A cut line also looks like the start of a document, so a young one has its syntax checked.
const CHECKED_UP_TO_BYTES: usize = 1 << 20;

/// The JSON documents of a stream: one a line, or pretty-printed over many. Line ends, blank
/// lines and a byte-order mark change nothing. It never waits for input past a document's last line.
///
/// ```
/// let mut documents = keelog::formats::Documents::new("{\"a\":1}\r\n\r\n[\n  2\n]".as_bytes());
/// assert_eq!(documents.next_document()?, Some((1, "{\"a\":1}")));
/// assert_eq!(documents.next_document()?, Some((3, "[\n  2\n]")));
/// assert_eq!(documents.next_document()?, None);
/// # Ok::<(), keelog::formats::ReadError>(())
/// ```
pub struct Documents<R> {
    input: R,
    line: u64,
    bytes: Vec<u8>,
    /// Lines that were read in search of the end of a cut one, and are to be read again.
    unread: VecDeque<u8>,
    /// The first byte of the next line, if it came with the last.
    next_byte: Option<u8>,
}

/// Why the next document cannot be read.
#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
#[cfg_attr(feature = "testkit", derive(strum::VariantNames))]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the documentation")]
pub enum ReadError {
    #[error("line {line}: {error}")]
    Io { line: u64, error: io::Error },
    #[error("line {line}: the text is not UTF-8; save it as UTF-8")]
    NotUtf8 { line: u64 },
    #[error("line {line}: the document is past the limit of {} MiB", MAX_BATCH_BYTES >> 20)]
    #[strum(serialize = "document_too_large")]
    TooLarge { line: u64 },
}

impl ReadError {
    /// A stable identifier of the error, for programs. `docs/errors.md` lists them.
    pub fn code(&self) -> &'static str {
        self.into()
    }
}

impl<R: BufRead> Documents<R> {
    /// Reads from `input`.
    pub fn new(input: R) -> Self {
        Documents { input, line: 0, bytes: Vec::new(), unread: VecDeque::new(), next_byte: None }
    }

    /// The number of the next document's first line, and its text, which may not be valid JSON.
    pub fn next_document(&mut self) -> Result<Option<(u64, &str)>, ReadError> {
        let Some((line, bytes)) = self.next_bytes()? else { return Ok(None) };
        let text = simdutf8::basic::from_utf8(bytes).map_err(|_| ReadError::NotUtf8 { line })?;
        Ok(Some((line, text)))
    }

    /// As [`next_document`](Self::next_document), but it need not be UTF-8 either.
    pub fn next_bytes(&mut self) -> Result<Option<(u64, &[u8])>, ReadError> {
        loop {
            self.bytes.clear();
            if !self.read_line(self.line + 1)? {
                return Ok(None);
            }
            if self.bytes.starts_with("\u{feff}".as_bytes()) {
                self.bytes.drain(..3);
            }
            if !self.bytes.trim_ascii().is_empty() {
                break;
            }
        }
        let (line, first_end) = (self.line, self.bytes.len());
        // Nearly every line of JSON Lines is seen to be over in this way, with no scan.
        if !self.next_byte.is_some_and(|next| cannot_follow(&self.bytes, next))
            && !self.read_rest(line)?
            && begins_a_line_of_its_own(&self.bytes[first_end..])
        {
            let mut rest = VecDeque::from(self.bytes.split_off(first_end));
            rest.append(&mut self.unread);
            (self.unread, self.line) = (rest, line);
        }
        Ok(Some((line, self.bytes.trim_ascii())))
    }

    /// Reads on until the brackets balance. False if the text cannot become JSON any more.
    fn read_rest(&mut self, line: u64) -> Result<bool, ReadError> {
        let (mut scanned, mut depth, mut next_check) = (0, 0_i64, 0);
        loop {
            let start = scanned;
            let mut ends_in_string = false;
            while let Some(byte) = self.bytes.get(scanned) {
                depth +=
                    i64::from(matches!(byte, b'[' | b'{')) - i64::from(matches!(byte, b']' | b'}'));
                ends_in_string = *byte == b'"';
                scanned =
                    if ends_in_string { string_end(&self.bytes, scanned) } else { scanned + 1 };
            }
            if depth <= 0 {
                return Ok(true);
            }
            let (before, last_line) = self.bytes.split_at(start);
            let mut is_broken = ends_in_string
                || depth > 2 * MAX_DEPTH as i64
                || cannot_follow(before, last_line[0]);
            if start == 0 || (next_check..CHECKED_UP_TO_BYTES).contains(&scanned) {
                next_check = scanned + scanned / 2;
                is_broken |=
                    serde_json::from_slice::<IgnoredAny>(&self.bytes).is_err_and(|it| !it.is_eof());
            }
            if is_broken || !self.read_line(line)? {
                return Ok(false);
            }
        }
    }

    fn read_line(&mut self, line: u64) -> Result<bool, ReadError> {
        let (mut input, start) = ((&mut self.unread).chain(&mut self.input), self.bytes.len());
        self.line += 1;
        loop {
            let buffer = match input.fill_buf() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                other => other.map_err(|error| ReadError::Io { line, error })?,
            };
            let line_end = memchr::memchr(b'\n', buffer);
            let taken = line_end.map_or(buffer.len(), |at| at + 1);
            if self.bytes.len() + taken > MAX_BATCH_BYTES {
                return Err(ReadError::TooLarge { line });
            }
            self.bytes.extend_from_slice(&buffer[..taken]);
            self.next_byte = buffer.get(taken).copied();
            input.consume(taken);
            if line_end.is_some() || taken == 0 {
                return Ok(self.bytes.len() > start);
            }
        }
    }
}

/// Whether `next` opens an object or an array where `text` has just closed one.
fn cannot_follow(text: &[u8], next: u8) -> bool {
    matches!(next, b'{' | b'[') && matches!(text.trim_ascii_end().last(), Some(b'}' | b']'))
}

/// Whether what follows the first line of a broken document looks like JSON Lines, and not like
/// the inside of that document, which is indented or has commas between its lines.
fn begins_a_line_of_its_own(rest: &[u8]) -> bool {
    let mut lines = rest.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_end);
    matches!(lines.find(|line| !line.is_empty()), Some([b'{' | b'[', .., last]) if *last != b',')
}
