//! JSON kept as the text that it came in.

use std::borrow::Cow;
use std::fmt;

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use super::compact::compact;
use super::{EventError, MAX_DEPTH};

/// One JSON value, byte for byte as it was given, less the white space between tokens.
///
/// Key order, `1.0`, huge integers and lone surrogate escapes all survive, which they would not
/// in a parsed tree.
///
/// ```
/// use keelog::Json;
///
/// let json = Json::parse(r#"{ "z": 1.0, "a": "\ud83d" }"#)?;
/// assert_eq!(json.text(), r#"{"z":1.0,"a":"\ud83d"}"#);
/// assert_eq!(json.get("z").unwrap().decode::<f64>()?, 1.0);
/// # Ok::<(), keelog::EventError>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Json<'a>(Cow<'a, str>);

impl<'a> Json<'a> {
    /// `null`.
    pub const NULL: Json<'static> = Json(Cow::Borrowed("null"));

    /// Checks that `text` is one JSON value, at most [`MAX_DEPTH`] deep.
    pub fn parse(text: &'a str) -> Result<Self, EventError> {
        Self::parse_nested(text, 0)
    }

    /// As [`parse`](Self::parse), for a document that has payloads `levels` deep inside it.
    pub(crate) fn parse_nested(text: &'a str, levels: usize) -> Result<Self, EventError> {
        serde_json::from_str::<IgnoredAny>(text)?;
        Ok(Json(compact(text, MAX_DEPTH + levels)?.map_or(Cow::Borrowed(text), Cow::Owned)))
    }

    /// Wraps text that is known to be compact JSON. Nothing here panics if it is not.
    pub(crate) fn trusted(text: impl Into<Cow<'a, str>>) -> Self {
        Json(text.into())
    }

    /// The JSON text.
    pub fn text(&self) -> &str {
        &self.0
    }

    pub(super) fn into_text(self) -> Cow<'a, str> {
        self.0
    }

    /// Deserializes the value.
    pub fn decode<'de, T: Deserialize<'de>>(&'de self) -> Result<T, EventError> {
        Ok(serde_json::from_str(&self.0)?)
    }

    /// The string that this is, unless it is something else or holds a lone surrogate.
    pub fn as_str(&self) -> Option<Cow<'_, str>> {
        unquote(&self.0)
    }

    /// The value of an object's first member named `key`.
    pub fn get(&self, key: &str) -> Option<Json<'_>> {
        let mut members = members(&self.0);
        members.find(|(name, _)| unquote(name).is_some_and(|name| name == key)).map(|m| m.1.into())
    }

    /// An array's elements; none if this is not an array.
    pub fn elements(&self) -> impl Iterator<Item = Json<'_>> {
        elements(&self.0).map(Json::from)
    }

    /// A view that borrows this value's text.
    pub fn borrowed(&self) -> Json<'_> {
        Json(Cow::Borrowed(&self.0))
    }

    /// Copies the text if it is borrowed.
    pub fn into_owned(self) -> Json<'static> {
        Json(Cow::Owned(self.0.into_owned()))
    }
}

impl Json<'static> {
    /// A JSON string.
    pub fn string(text: &str) -> Self {
        let mut out = String::with_capacity(text.len() + 2);
        quote(text, &mut out);
        Json(Cow::Owned(out))
    }
}

impl fmt::Debug for Json<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Json<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let raw: &RawValue = serde_json::from_str(&self.0).map_err(serde::ser::Error::custom)?;
        raw.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Json<'_> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        Json::encode(&raw).map_err(serde::de::Error::custom)
    }
}

/// A slice of compact JSON that is one whole value.
#[derive(Clone, Copy)]
pub(crate) struct Part<'a>(pub &'a str);

impl<'a> From<Part<'a>> for Json<'a> {
    fn from(part: Part<'a>) -> Self {
        Json(Cow::Borrowed(part.0))
    }
}

/// The members of a compact object, each key still quoted; none for any other value.
pub(crate) fn members(text: &str) -> impl Iterator<Item = (&str, Part<'_>)> {
    let mut rest = text.strip_prefix('{').unwrap_or("");
    std::iter::from_fn(move || Some((next_part(&mut rest)?.0, next_part(&mut rest)?)))
}

/// The elements of a compact array; none for any other value.
pub(crate) fn elements(text: &str) -> impl Iterator<Item = Part<'_>> {
    let mut rest = text.strip_prefix('[').unwrap_or("");
    std::iter::from_fn(move || next_part(&mut rest))
}

/// Takes one value, and the separator after it, off the front of `rest`.
fn next_part<'a>(rest: &mut &'a str) -> Option<Part<'a>> {
    let (part, after) = rest.split_at_checked(value_end(rest.as_bytes()))?;
    *rest = after.get(1..).unwrap_or("");
    (!part.is_empty()).then_some(Part(part))
}

fn value_end(bytes: &[u8]) -> usize {
    let (mut at, mut depth) = (0, 0_usize);
    while let Some(byte) = bytes.get(at) {
        match byte {
            b'"' => {
                at = string_end(bytes, at);
                continue;
            }
            b'[' | b'{' => depth += 1,
            b']' | b'}' | b',' | b':' if depth == 0 => break,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    at
}

/// The offset just past the string whose opening quote is at `start`.
#[inline]
pub(crate) fn string_end(bytes: &[u8], start: usize) -> usize {
    let mut at = start + 1;
    while let Some(found) = find_quote(&bytes[at..]) {
        at += found + 1;
        let backslashes = bytes[..at - 1].iter().rev().take_while(|&&byte| byte == b'\\').count();
        if backslashes % 2 == 0 {
            return at;
        }
    }
    bytes.len()
}

/// Most strings are short keys, for which the setup cost of `memchr` dominates.
#[inline]
fn find_quote(bytes: &[u8]) -> Option<usize> {
    const ONES: u128 = u128::MAX / 255;
    if let Some(head) = bytes.first_chunk() {
        let zero_at_quotes = u128::from_le_bytes(*head) ^ (ONES * u128::from(b'"'));
        let hits = zero_at_quotes.wrapping_sub(ONES) & !zero_at_quotes & (ONES << 7);
        if hits != 0 {
            return Some(hits.trailing_zeros() as usize / 8);
        }
    }
    memchr::memchr(b'"', bytes)
}

/// The string that a JSON string literal stands for.
pub(crate) fn unquote(literal: &str) -> Option<Cow<'_, str>> {
    let inside = literal.strip_circumfix('"', '"')?;
    if inside.contains('\\') {
        serde_json::from_str(literal).ok().map(Cow::Owned)
    } else {
        Some(Cow::Borrowed(inside))
    }
}

/// Appends `text` as a JSON string. serde_json escapes exactly what RFC 8785 does.
pub(crate) fn quote(text: &str, out: &mut String) {
    if all_bytes(text, |byte| (byte >= b' ') & (byte != b'"') & (byte != b'\\')) {
        out.push('"');
        out.push_str(text);
        out.push('"');
    } else {
        out.push_str(&serde_json::Value::from(text).to_string());
    }
}

/// Whether `test` holds for each byte of a short text, tested eight bytes at a time.
#[inline(always)]
pub(super) fn all_bytes(text: &str, test: impl Fn(u8) -> bool) -> bool {
    let bytes = text.as_bytes();
    let test_word = |word: &[u8; 8]| word.iter().fold(true, |all, byte| all & test(*byte));
    match bytes.last_chunk() {
        Some(last) => bytes.as_chunks().0.iter().all(test_word) && test_word(last),
        None => bytes.iter().all(|byte| test(*byte)),
    }
}
