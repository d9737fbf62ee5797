//! Reads a JSON array one element at a time, so that memory follows its largest element.

use std::io::BufRead;

use anyhow::{Result, ensure};
use keelog::MAX_BATCH_BYTES;

/// The elements of a stream that holds exactly one array. Their own syntax is not checked.
pub struct Elements<R> {
    input: R,
    line: u64,
    bytes: Vec<u8>,
    is_open: bool,
}

impl<R: BufRead> Elements<R> {
    /// Fails unless `input` begins with an array.
    pub fn open(input: R) -> Result<Self> {
        let mut elements = Elements { input, line: 1, bytes: Vec::new(), is_open: true };
        if elements.input.fill_buf()?.starts_with("\u{feff}".as_bytes()) {
            elements.input.consume(3);
        }
        ensure!(elements.skip_whitespace()? == Some(b'['), "expected an array");
        elements.input.consume(1);
        Ok(elements)
    }

    /// The number of the next element's first line, and its text.
    pub fn next_bytes(&mut self) -> Result<Option<(u64, &[u8])>> {
        self.bytes.clear();
        if self.skip_whitespace()?.is_none() && !self.is_open {
            return Ok(None);
        }
        let line = self.line;
        ensure!(self.is_open, "line {line}: text follows the array");
        let (mut depth, mut in_string, mut index) = (0_usize, false, 0);
        loop {
            let buffer = self.input.fill_buf()?;
            ensure!(!buffer.is_empty(), "line {line}: the array is truncated");
            while let Some(&byte) = buffer.get(index) {
                match (in_string, byte) {
                    (_, b'"') => in_string = !in_string,
                    (true, b'\\') => index += 1,
                    (true, _) => {
                        let rest = &buffer[index..];
                        index += memchr::memchr2(b'"', b'\\', rest).unwrap_or(rest.len()) - 1;
                    }
                    (_, b'\n') => self.line += 1,
                    (_, b',' | b']') if depth == 0 => {
                        self.bytes.extend_from_slice(&buffer[..index]);
                        self.input.consume(index + 1);
                        self.is_open = byte == b',';
                        return Ok(Some((line, self.bytes.trim_ascii())));
                    }
                    (_, b'[' | b'{') => depth += 1,
                    (_, b']' | b'}') => depth = depth.saturating_sub(1),
                    _ => {}
                }
                index += 1;
            }
            let length = buffer.len();
            ensure!(
                self.bytes.len() + length <= MAX_BATCH_BYTES,
                "line {line}: the element is too large"
            );
            self.bytes.extend_from_slice(buffer);
            self.input.consume(length);
            // An escape at the end of the buffer skips the first byte of the next.
            index -= length;
        }
    }

    /// Returns the next other byte, and does not consume it.
    fn skip_whitespace(&mut self) -> Result<Option<u8>> {
        while let Some(&byte) = self.input.fill_buf()?.first() {
            if !byte.is_ascii_whitespace() {
                return Ok(Some(byte));
            }
            self.line += u64::from(byte == b'\n');
            self.input.consume(1);
        }
        Ok(None)
    }
}
