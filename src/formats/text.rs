//! JSON strings: blank ones, and those that hold half of a surrogate pair.

use std::borrow::Cow;
use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::object::{is_string, strip_quotes};
use crate::event::json::{quote, unquote};

/// `json` with U+FFFD for each lone surrogate, if it has any.
pub(super) fn without_lone_surrogates(json: &str) -> Option<String> {
    static ESCAPE: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(br"\u"));
    let unit = |at: usize| u16::from_str_radix(json.get(at..at + 6)?.strip_prefix(r"\u")?, 16).ok();
    let (mut repaired, mut pair_end) = (None, 0);
    for at in ESCAPE.find_iter(json.as_bytes()) {
        let Some(first @ 0xd800..=0xdfff) = unit(at).filter(|_| at >= pair_end) else { continue };
        if json[..at].bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1 {
            continue;
        }
        if first < 0xdc00 && matches!(unit(at + 6), Some(0xdc00..=0xdfff)) {
            pair_end = at + 12;
        } else {
            repaired.get_or_insert_with(|| json.to_owned()).replace_range(at + 2..at + 6, "fffd");
        }
    }
    repaired
}

/// The text of a JSON string, with U+FFFD for each lone surrogate. Any other value is its JSON.
pub(super) fn lossy(value: &str) -> Cow<'_, str> {
    let repaired = || Some(unquote(&without_lone_surrogates(value)?)?.into_owned().into());
    unquote(value).or_else(repaired).unwrap_or(Cow::Borrowed(value))
}

/// `text` as a JSON string.
pub(super) fn quoted(text: &str) -> String {
    let mut out = String::with_capacity(text.len() + 2);
    quote(text, &mut out);
    out
}

/// A JSON string as it is, and any other value as a string of its JSON.
pub(super) fn stringified(value: &str) -> Cow<'_, str> {
    if is_string(value) { value.into() } else { quoted(value).into() }
}

/// Whether `value` is a string of nothing but white space.
pub(super) fn is_blank(value: &str) -> bool {
    let starts_blank =
        strip_quotes(value).chars().next().is_none_or(|c| c == '\\' || c.is_whitespace());
    is_string(value) && starts_blank && lossy(value).trim().is_empty()
}
