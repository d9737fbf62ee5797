//! A file or a pipe, as JSON documents that can be read more than once.

use std::fs::File;
use std::io::{self, BufRead, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result};
use keelog::formats::{Documents, ReadError};
use keelog::{EventError, Json};

use super::array::Elements;
use crate::error::with_code;
use crate::input;
use crate::output::progress;

trait Rewindable: Read + Seek {}
impl<T: Read + Seek> Rewindable for T {}

/// Rewindable input.
pub struct Source {
    input: Box<dyn Rewindable>,
    bytes: u64,
    /// The file is one valid array of conversations, so its elements are read one at a time.
    pub is_array: bool,
}

impl Source {
    pub fn open(path: &Path) -> Result<Source> {
        let mut input: Box<dyn Rewindable> = if path != Path::new("-") && path.is_file() {
            Box::new(File::open(path).with_context(|| format!("cannot open {path:?}"))?)
        } else {
            let mut copy = tempfile::spooled_tempfile(8 << 20);
            // Splitting it into documents enforces their size limit while it is copied.
            let mut documents =
                input::documents(Inspected(input::open(path)?, |bytes: &[u8]| {
                    copy.write_all(bytes)
                }));
            while documents.next_bytes().with_context(|| format!("cannot read {path:?}"))?.is_some()
            {
            }
            drop(documents);
            Box::new(copy)
        };
        Ok(Source { bytes: input.seek(io::SeekFrom::End(0))?, input, is_array: false })
    }

    /// The documents from the start, with a progress bar named `label`.
    pub fn documents(&mut self, label: &'static str) -> Result<Documents<impl BufRead>> {
        Ok(Documents::new(self.rewind_text(label)?))
    }

    /// The elements of the array that the file is, with a progress bar named `label`.
    pub(super) fn read_elements(&mut self, label: &'static str) -> Result<Elements<impl BufRead>> {
        Elements::open(self.rewind_text(label)?)
    }

    /// The elements if `is_array`, and otherwise the documents.
    pub(super) fn read_parts(&mut self, label: &'static str) -> Result<Parts<impl BufRead>> {
        let (is_array, text) = (self.is_array, self.rewind_text(label)?);
        Ok(match is_array {
            true => Parts::Elements(Elements::open(text)?),
            false => Parts::Documents(Documents::new(text)),
        })
    }

    fn rewind_text(&mut self, label: &'static str) -> Result<impl BufRead> {
        self.input.rewind()?;
        let (mut bar, total, mut done) = (progress(label), self.bytes, 0);
        let count = move |bytes: &[u8]| {
            done += bytes.len() as u64;
            bar(done, total);
            Ok(())
        };
        Ok(input::decode_text(Inspected(&mut self.input, count)))
    }
}

/// The JSON values that a file is split into.
pub(super) enum Parts<R> {
    Documents(Documents<R>),
    Elements(Elements<R>),
}

impl<R: BufRead> Parts<R> {
    pub(super) fn next_bytes(&mut self) -> Result<Option<(u64, &[u8])>> {
        match self {
            Parts::Documents(documents) => Ok(documents.next_bytes()?),
            Parts::Elements(elements) => elements.next_bytes(),
        }
    }
}

/// An error names the line of the file, and not that of the document.
pub fn parse_document(line: u64, bytes: &[u8]) -> Result<Json<'_>> {
    let text = simdutf8::basic::from_utf8(bytes).map_err(|_| ReadError::NotUtf8 { line })?;
    Json::parse(text).map_err(|error| match error {
        EventError::Json(error) => {
            let (line, message) = (line + error.line().saturating_sub(1) as u64, error.to_string());
            let cause = message.rsplit_once(" at line ").map_or(&*message, |it| it.0);
            with_code(
                "invalid_json",
                format!("line {line}, column {}: bad JSON: {cause}", error.column()),
            )
        }
        other => with_code(other.code(), format!("line {line}: {other}")),
    })
}

/// Passes all that it reads to a callback.
struct Inspected<R, F>(R, F);

impl<R: Read, F: FnMut(&[u8]) -> io::Result<()>> Read for Inspected<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1(&buffer[..length]).map(|()| length)
    }
}
