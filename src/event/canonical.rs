//! Canonical JSON: RFC 8785, made total.
//!
//! Integer literals and numbers that overflow a double keep their text, a lone surrogate stays a
//! lower-case escape, and duplicate keys keep their order.

use std::cmp::Ordering;
use std::fmt::Write;
use std::ops::Range;

use smallvec::SmallVec;

use super::json::{quote, string_end};
use super::{Json, MAX_DEPTH};

impl Json<'_> {
    /// The form that digests are taken of: RFC 8785, extended to all JSON.
    pub fn canonical(&self) -> String {
        let mut out = String::new();
        write(self.text(), &mut out);
        out
    }
}

/// Appends the canonical form of compact JSON. Other text gives some output, and no panic.
pub(super) fn write(text: &str, out: &mut String) {
    CanonicalWriter { text, at: 0, out }.write_value(0);
}

struct CanonicalWriter<'a> {
    text: &'a str,
    at: usize,
    out: &'a mut String,
}

impl<'a> CanonicalWriter<'a> {
    fn consume_byte(&mut self, byte: u8) -> bool {
        let found = self.text.as_bytes().get(self.at) == Some(&byte);
        if found {
            self.at += 1;
            self.out.push(byte.into());
        }
        found
    }

    fn write_value(&mut self, depth: usize) {
        if depth > MAX_DEPTH {
            return;
        }
        if self.consume_byte(b'{') {
            self.write_members(depth);
            self.consume_byte(b'}');
        } else if self.consume_byte(b'[') {
            self.write_value(depth + 1);
            while self.consume_byte(b',') {
                self.write_value(depth + 1);
            }
            self.consume_byte(b']');
        } else {
            self.write_scalar();
        }
    }

    /// Writes the members as they come, and reorders the output only if it has to.
    fn write_members(&mut self, depth: usize) {
        let start = self.out.len();
        let mut members = SmallVec::<(&str, Range<usize>), 8>::new();
        loop {
            let from = self.out.len();
            let key = self.write_scalar();
            self.consume_byte(b':');
            self.write_value(depth + 1);
            members.push((key.get(1..key.len().max(1) - 1).unwrap_or(""), from..self.out.len()));
            if !self.consume_byte(b',') {
                break;
            }
        }
        if !members.is_sorted_by(|a, b| compare_keys(a.0, b.0).is_le()) {
            members.sort_by(|a, b| compare_keys(a.0, b.0));
            let end = self.out.len();
            for (_, span) in members {
                self.out.extend_from_within(span);
                self.out.push(',');
            }
            self.out.pop();
            self.out.drain(start..end);
        }
    }

    /// Writes a string, number or literal, and returns its source text.
    fn write_scalar(&mut self) -> &'a str {
        let rest = &self.text[self.at..];
        let token;
        if let Some(len) = plain_string_len(rest.as_bytes()) {
            token = &rest[..len];
            self.out.push_str(token);
        } else if rest.starts_with('"') {
            token = &rest[..string_end(rest.as_bytes(), 0)];
            write_string(token, self.out);
        } else {
            let end = rest.bytes().position(|byte| matches!(byte, b',' | b']' | b'}'));
            token = &rest[..end.unwrap_or(rest.len())];
            write_number_or_literal(token, self.out);
        }
        self.at += token.len();
        token
    }
}

/// The length of the string at the start of `bytes`, if there is one and it has no escapes.
fn plain_string_len(bytes: &[u8]) -> Option<usize> {
    let inside = bytes.strip_prefix(b"\"")?;
    let end = memchr::memchr2(b'"', b'\\', inside)?;
    (inside[end] == b'"').then_some(end + 2)
}

fn write_number_or_literal(token: &str, out: &mut String) {
    let has_fraction = token.bytes().any(|byte| matches!(byte, b'.' | b'e' | b'E'));
    match has_fraction.then(|| token.parse::<f64>()) {
        Some(Ok(number)) if number.is_finite() => {
            out.push_str(ryu_js::Buffer::new().format_finite(number));
        }
        _ => out.push_str(if token == "-0" { "0" } else { token }),
    }
}

/// Of the escapes, only `\/` and `\u` can differ from their canonical form.
fn write_string(token: &str, out: &mut String) {
    let (mut copied, mut skip_to) = (0, 0);
    for at in memchr::memchr_iter(b'\\', token.as_bytes()) {
        if at < skip_to {
            continue;
        }
        skip_to = at + 2;
        if token.as_bytes().get(at + 1) == Some(&b'/') {
            out.push_str(&token[copied..at]);
            copied = at + 1;
        } else if let Some(unit) = parse_escaped_unit(&token[at..]) {
            out.push_str(&token[copied..at]);
            let units = std::iter::once(unit).chain(parse_escaped_unit(&token[at + 6..]));
            let character = char::decode_utf16(units).next().and_then(Result::ok);
            match character {
                Some(special @ ('\0'..='\x1f' | '"' | '\\')) => {
                    let mut quoted = String::new();
                    quote(special.encode_utf8(&mut [0; 4]), &mut quoted);
                    out.push_str(&quoted[1..quoted.len() - 1]);
                }
                Some(plain) => out.push(plain),
                None => _ = write!(out, "\\u{unit:04x}"),
            }
            copied = at + 6 * character.map_or(1, char::len_utf16);
            skip_to = copied;
        }
    }
    out.push_str(&token[copied..]);
}

fn parse_escaped_unit(text: &str) -> Option<u16> {
    u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok()
}

/// Orders two keys, given without their quotes, by UTF-16 code units.
fn compare_keys(a: &str, b: &str) -> Ordering {
    // UTF-8 and UTF-16 agree on order below U+E000, whose first byte is 0xEE.
    let is_plain = |byte: u8| byte != b'\\' && byte < 0xEE;
    match a.bytes().zip(b.bytes()).find(|(a, b)| a != b || !is_plain(*a)) {
        None => a.len().cmp(&b.len()),
        Some((a, b)) if is_plain(a) && is_plain(b) => a.cmp(&b),
        Some(_) => encode_utf16(a).cmp(encode_utf16(b)),
    }
}

fn encode_utf16(mut rest: &str) -> impl Iterator<Item = u16> {
    std::iter::from_fn(move || {
        let mut units = SmallVec::<u16, 2>::new();
        if let Some(unit) = parse_escaped_unit(rest) {
            rest = &rest[6..];
            units.push(unit);
            return Some(units);
        }
        let mut characters = rest.chars();
        let character = match characters.next()? {
            '\\' => match characters.next()? {
                'b' => '\x08',
                'f' => '\x0c',
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                itself => itself,
            },
            itself => itself,
        };
        rest = characters.as_str();
        units.extend(&*character.encode_utf16(&mut [0; 2]));
        Some(units)
    })
    .flatten()
}
