//! Detects a transcript's format from what only that format has.

use super::Format;
use super::object::{Object, blocks, list};
use super::provider::Provider;
use crate::event::Json;

fn find_format(claims: impl Fn(&dyn Provider) -> bool) -> Option<Format> {
    Format::ALL.into_iter().find(|format| claims(format.get_provider()))
}

impl Format {
    /// The format that a request, a reply, an array of messages or one message shows. Plain text
    /// between a user and an assistant is the same in more than one, and gives `None`.
    ///
    /// ```
    /// use keelog::{Json, formats::Format};
    ///
    /// let detect = |text| Format::detect(&Json::parse(text).unwrap());
    /// assert_eq!(detect(r#"{"system":"Be brief.","messages":[]}"#), Some(Format::Anthropic));
    /// assert_eq!(detect(r#"{"messages":[{"role":"user","content":"Hi"}]}"#), None);
    /// ```
    pub fn detect(document: &Json<'_>) -> Option<Format> {
        Format::detect_exclusive(document).or_else(|| {
            let top = Object::new(document.text());
            let first = blocks(top.get("messages").unwrap_or(document.text())).next();
            let first = Object::new(first.unwrap_or_default());
            find_format(|provider| provider.is_likely_document(&top, &first))
        })
    }

    /// As [`detect`](Self::detect), but ignores what is only typical of a format, such as a
    /// leading system message.
    pub fn detect_exclusive(document: &Json<'_>) -> Option<Format> {
        let top = Object::new(document.text());
        let detect_block = |text| {
            let block = Object::new(text);
            find_format(|provider| provider.claims_block(&block))
        };
        let detect_message = |text| {
            let message = Object::new(text);
            let content = if message.has("role") { message.value("content") } else { "" };
            find_format(|provider| provider.claims_message(&message))
                .or_else(|| list(content).find_map(detect_block))
        };
        find_format(|provider| provider.claims_document(&top)).or_else(|| {
            blocks(top.get("messages").unwrap_or(document.text())).find_map(detect_message)
        })
    }
}

/// The format that `block` belongs to, unless `format` accepts it.
pub(super) fn find_block_owner(format: Format, block: &Object<'_>) -> Option<Format> {
    let provider = format.get_provider();
    if block.tag("type") == "text" || provider.claims_block(block) || provider.accepts_block(block)
    {
        return None;
    }
    find_format(|other| other.claims_block(block))
}
