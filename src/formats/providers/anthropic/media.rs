//! Image and document blocks.

use crate::formats::object::{Object, is_object};
use crate::formats::part::{BlockInfo, Media, PDF, Part, infer_media_type};
use crate::formats::text::{lossy, quoted};

const SOURCE_KEYS: [&str; 7] =
    ["media_type", "data", "url", "file_id", "content", "title", "context"];

fn is_accepted_type(is_image: bool, media_type: &str) -> bool {
    match is_image {
        true => matches!(media_type, "image/jpeg" | "image/png" | "image/gif" | "image/webp"),
        false => media_type == PDF,
    }
}

pub(super) fn describe<'a>(block: &Object<'a>) -> Option<BlockInfo<'a>> {
    let source = is_object(block.value("source")).then(|| block.object("source"))?;
    let is_image = block.tag("type") == "image";
    let part = match source.tag("type") {
        "text" => source.string("data").map(|text| Part::Text(text.into())),
        source_type => {
            let location = source.string(if source_type == "base64" { "data" } else { "url" });
            // A document's link is always to a PDF.
            let default_type = if is_image { "" } else { PDF };
            let media_type = source.string("media_type").map_or(default_type.into(), lossy);
            location.map(|location| match Media::new(location, &media_type) {
                media if is_image => media.into_image(None),
                media => media.into_file(block.string("title")),
            })
        }
    };
    BlockInfo::media(part, &["source"], &SOURCE_KEYS)
}

pub(super) fn encode(media: &Media<'_>) -> Option<String> {
    let is_accepted = is_accepted_type(media.is_image, &media.media_type);
    let source = match media.get_data() {
        Some(data) if is_accepted => {
            format!(
                r#"{{"type":"base64","media_type":{},"data":{data}}}"#,
                quoted(&media.media_type)
            )
        }
        // The link of an image often has no extension.
        _ if is_accepted || media.is_image && !media.media_type.starts_with("image/") => {
            format!(r#"{{"type":"url","url":{}}}"#, media.get_web_url()?)
        }
        _ => return None,
    };
    let block_type = if media.is_image { "image" } else { "document" };
    Some(format!(r#"{{"type":"{block_type}","source":{source}}}"#))
}

/// Whether `block` is an image or a document of a type that [`encode`] rejects too.
pub(super) fn has_rejected_type(block: &Object<'_>) -> bool {
    let is_image = match block.tag("type") {
        "image" => true,
        "document" => false,
        _ => return false,
    };
    let source = block.object("source");
    match source.tag("type") {
        "base64" => !is_accepted_type(is_image, &lossy(source.value("media_type"))),
        "url" if is_image => infer_media_type(source.tag("url"))
            .is_some_and(|it| it.starts_with("image/") && !is_accepted_type(true, it)),
        _ => false,
    }
}
