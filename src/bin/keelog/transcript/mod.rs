//! A file of conversations, as `import` and `doctor` read it.

mod array;
mod layout;
mod source;

use anyhow::{Result, bail};
use keelog::formats::{SessionFile, SessionFormat};
use keelog::{EventError, Json, MAX_BATCH_BYTES};
use serde::de::IgnoredAny;

use layout::is_collection;
pub use layout::{FileFormat, Layout};
pub use source::Source;
use source::parse_document;

use crate::error::{get_code, with_code};

/// One conversation of a file, or the text that should be one.
pub struct Conversation<'a> {
    /// Its position in the file, from 1.
    pub number: u64,
    pub line: u64,
    /// It is in an array of conversations, so it may share `line` with others.
    pub is_element: bool,
    pub bytes: &'a [u8],
    /// The line of each message, if each is in a document of its own.
    pub message_lines: &'a [u64],
    /// The last line of such a file, if it is truncated. It is not part of `json`.
    pub torn_line: Option<u64>,
    json: Result<Json<'a>>,
}

impl<'a> Conversation<'a> {
    fn new(number: u64, line: u64, bytes: &'a [u8], json: Result<Json<'a>>) -> Self {
        let (message_lines, torn_line) = (&[], None);
        Conversation { number, line, is_element: false, bytes, message_lines, torn_line, json }
    }

    pub fn get_json(&self) -> Result<&Json<'a>> {
        self.json.as_ref().map_err(|error| with_code(get_code(error), error))
    }

    /// Names one of its lines in a message.
    pub fn describe_line(&self, line: u64) -> String {
        match self.is_element {
            true => format!("line {line}, conversation {}", self.number),
            false => format!("line {line}"),
        }
    }

    /// The line of the message at `path`, or else that of the conversation.
    pub fn get_line(&self, path: &str) -> u64 {
        let index =
            path.strip_prefix('[').and_then(|it| it.split_once(']')?.0.parse::<usize>().ok());
        index.and_then(|index| self.message_lines.get(index).copied()).unwrap_or(self.line)
    }

    /// `error`, with its line as context.
    pub fn locate_error(&self, error: impl Into<keelog::Error>) -> anyhow::Error {
        let error = error.into();
        let line = match &error {
            keelog::Error::Event(EventError::Transcript { path, .. }) => self.get_line(path),
            _ => self.line,
        };
        anyhow::Error::from(error).context(self.describe_line(line))
    }
}

impl Source {
    /// `label` names the progress bar.
    pub fn visit_conversations(
        &mut self,
        layout: Layout,
        label: &'static str,
        mut visit: impl FnMut(Conversation<'_>) -> Result<()>,
    ) -> Result<()> {
        let (text, json, lines, torn_line);
        match layout {
            Layout::Session(format) => {
                let file;
                (file, torn_line) = self.read_session_file(format, label)?;
                (json, lines) = file.read_conversation()?;
                if lines.is_empty() {
                    bail!(with_code(
                        "invalid_transcript",
                        format!("the {format} file has no message")
                    ));
                }
            }
            Layout::Messages => {
                let (mut messages, mut message_lines) = (String::from("["), Vec::new());
                torn_line = self.visit_records(label, |line, _, json| {
                    messages.extend([if message_lines.is_empty() { "" } else { "," }, json.text()]);
                    message_lines.push(line);
                })?;
                (text, lines) = (messages + "]", message_lines);
                json = parse_document(lines.first().copied().unwrap_or(1), text.as_bytes())?;
            }
            _ => return self.visit_documents(label, visit),
        }
        let Some(&line) = lines.first() else { return Ok(()) };
        let whole = Conversation::new(1, line, json.text().as_bytes(), Ok(json.borrowed()));
        visit(Conversation { message_lines: &lines, torn_line, ..whole })
    }

    /// Also returns the number of the last line, if that is truncated.
    pub fn read_session_file(
        &mut self,
        format: SessionFormat,
        label: &'static str,
    ) -> Result<(SessionFile, Option<u64>)> {
        let mut file = SessionFile::new(format);
        let torn_line =
            self.visit_records(label, |line, text, json| file.push_record(line, text, json))?;
        Ok((file, torn_line))
    }

    fn visit_documents(
        &mut self,
        label: &'static str,
        mut visit: impl FnMut(Conversation<'_>) -> Result<()>,
    ) -> Result<()> {
        let is_element = self.is_array;
        let (mut documents, mut number) = (self.read_parts(label)?, 0);
        while let Some((line, bytes)) = documents.next_bytes()? {
            let json = parse_document(line, bytes);
            let has_unknown_end =
                || bytes.contains(&b'\n') || !matches!(bytes, [b'{' | b'[', ..]) && number == 0;
            match &json {
                Err(error) if has_unknown_end() => {
                    bail!(with_code(
                        get_code(error),
                        format!("{error}; nothing after it was read")
                    ));
                }
                Ok(collection) if !is_element && is_collection(collection) => {
                    for element in collection.elements() {
                        number += 1;
                        let bytes = element.text().as_bytes();
                        visit(Conversation {
                            is_element: true,
                            ..Conversation::new(number, line, bytes, Ok(element.borrowed()))
                        })?;
                    }
                }
                _ => {
                    number += 1;
                    visit(Conversation {
                        is_element,
                        ..Conversation::new(number, line, bytes, json)
                    })?;
                }
            }
        }
        Ok(())
    }

    /// Reads a file that is one conversation. Returns the number of its last line, if that is
    /// truncated.
    fn visit_records(
        &mut self,
        label: &'static str,
        mut visit: impl FnMut(u64, &str, Json<'_>),
    ) -> Result<Option<u64>> {
        let (mut documents, mut total_bytes) = (self.documents(label)?, 0);
        while let Some((line, bytes)) = documents.next_bytes()? {
            total_bytes += bytes.len();
            if total_bytes > MAX_BATCH_BYTES {
                let limit = MAX_BATCH_BYTES >> 20;
                bail!(with_code(
                    "document_too_large",
                    format!("line {line}: the conversation is past the limit of {limit} MiB")
                ));
            }
            match parse_document(line, bytes) {
                Ok(json) => visit(line, simdutf8::basic::from_utf8(bytes)?, json),
                Err(error) => {
                    let is_torn = is_truncated(bytes) && documents.next_bytes()?.is_none();
                    return if is_torn { Ok(Some(line)) } else { Err(error) };
                }
            }
        }
        Ok(None)
    }
}

/// Whether it is a prefix of a JSON value. A crash may leave zeros in place of the rest.
fn is_truncated(bytes: &[u8]) -> bool {
    let length = bytes.iter().rposition(|byte| *byte != 0).map_or(0, |index| index + 1);
    serde_json::from_slice::<IgnoredAny>(&bytes[..length]).is_err_and(|it| it.is_eof())
}
