//! Content blocks in any provider's representation.

use std::borrow::Cow;

use super::Format;
use super::object::{Object, blocks, is_array, is_object, list};
use super::part::{BlockInfo, Part};
use super::text::lossy;
use crate::event::Json;

/// The description of `block` by the first provider that has one, starting with `preferred`.
pub(super) fn describe_block<'a>(
    block: &Object<'a>,
    preferred: Option<Format>,
) -> Option<(Format, BlockInfo<'a>)> {
    let is_typed = block.has("type");
    preferred.into_iter().chain(Format::ALL).find_map(|format| {
        let provider = format.get_provider();
        let is_candidate = provider.get_schema().has_typed_blocks == is_typed;
        Some((format, is_candidate.then(|| provider.describe_block(block))??))
    })
}

/// Whether an application's value is a provider's block, and not data. Only a `type` shows that.
pub(super) fn is_content_block(value: &str) -> bool {
    let block = Object::new(value);
    block.has("type") && describe_block(&block, None).is_some_and(|(_, info)| info.covers(&block))
}

/// A content or a result as a person would read it, in any provider's format. The text is as it
/// was stored: escape it for wherever it goes.
///
/// ```
/// let content = keelog::Json::parse(
///     r#"[{"type":"input_text","text":"What is this?"},
///         {"type":"input_image","image_url":"data:image/png;base64,AAAA"}]"#,
/// )?;
/// assert_eq!(keelog::formats::readable(&content), "What is this?\n[image]");
/// # Ok::<(), keelog::EventError>(())
/// ```
pub fn readable(content: &Json<'_>) -> String {
    let content = content.text();
    let is_block =
        |text| Object::new(text).string("type").is_some() || render_block(text).is_some();
    let has_blocks = is_array(content) && content != "[]" && list(content).all(is_block);
    if !is_object(content) && !has_blocks {
        return lossy(content).into_owned();
    }
    blocks(content).map(|it| render_block(it).unwrap_or(it.into())).collect::<Vec<_>>().join("\n")
}

fn render_block(text: &str) -> Option<Cow<'_, str>> {
    let block = Object::new(text);
    let mut providers = Format::ALL.into_iter().map(Format::get_provider);
    if let Some(thinking) = providers.find_map(|it| it.get_thinking_text(&block)) {
        return Some(if thinking.is_empty() { "[encrypted]".into() } else { thinking.into() });
    }
    let (_, info) = describe_block(&block, None).filter(|(_, info)| info.covers(&block))?;
    Some(match info.part? {
        Part::Text(text) => lossy(&text).into_owned().into(),
        Part::Media(media) => if media.is_image { "[image]" } else { "[file]" }.into(),
    })
}
