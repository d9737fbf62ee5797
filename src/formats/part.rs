//! The provider-independent meaning of a content block.

use std::borrow::Cow;

use super::object::{Object, array};
use super::text::{lossy, quoted};

pub(super) const PDF: &str = "application/pdf";

/// Media types by file extension. The first extension of a type is its canonical one.
const MEDIA_TYPES: [(&str, &str); 20] = [
    ("png", "image/png"),
    ("jpeg", "image/jpeg"),
    ("jpg", "image/jpeg"),
    ("gif", "image/gif"),
    ("webp", "image/webp"),
    ("svg", "image/svg+xml"),
    ("bmp", "image/bmp"),
    ("tiff", "image/tiff"),
    ("tif", "image/tiff"),
    ("heic", "image/heic"),
    ("avif", "image/avif"),
    ("pdf", PDF),
    ("csv", "text/csv"),
    ("html", "text/html"),
    ("txt", "text/plain"),
    ("md", "text/markdown"),
    ("doc", "application/msword"),
    ("docx", "application/vnd.openxmlformats-officedocument.wordprocessingml.document"),
    ("xls", "application/vnd.ms-excel"),
    ("xlsx", "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"),
];

/// The base64 of the first bytes of a file of each type.
const SIGNATURES: [(&str, &str); 4] =
    [("JVBER", PDF), ("iVBOR", "image/png"), ("/9j/", "image/jpeg"), ("R0lGO", "image/gif")];

pub(super) fn get_media_type(extension: &str) -> Option<&'static str> {
    MEDIA_TYPES.iter().find(|it| it.0.eq_ignore_ascii_case(extension)).map(|it| it.1)
}

pub(super) fn get_extension(media_type: &str) -> Option<&'static str> {
    MEDIA_TYPES.iter().find(|it| it.1 == media_type).map(|it| it.0)
}

/// The media type that the extension of a URL or a file name implies.
pub(super) fn infer_media_type(name: &str) -> Option<&'static str> {
    get_media_type(name.split(['?', '#']).next()?.rsplit_once('.')?.1)
}

pub(super) enum Part<'a> {
    /// A JSON string.
    Text(Cow<'a, str>),
    Media(Media<'a>),
}

/// An image or a file. No field is JSON-encoded.
pub(super) struct Media<'a> {
    pub is_image: bool,
    /// Empty if unknown.
    pub media_type: String,
    pub source: MediaSource<'a>,
    pub file_name: Option<Cow<'a, str>>,
    /// OpenAI's image resolution.
    pub detail: Option<Cow<'a, str>>,
}

pub(super) enum MediaSource<'a> {
    Base64(Cow<'a, str>),
    Url(Cow<'a, str>),
}

impl<'a> Media<'a> {
    /// `location` is a JSON string: a URL, a data URL or base64. `media_type` may be empty.
    pub(super) fn new(location: &'a str, media_type: &str) -> Self {
        let mut text = lossy(location);
        let mut media_type = if media_type.contains('/') { media_type } else { "" }.to_owned();
        if let Some((declared, _)) =
            text.strip_prefix("data:").and_then(|url| url.split_once(";base64,"))
        {
            let start = "data:;base64,".len() + declared.len();
            media_type = declared.to_owned();
            text = match text {
                Cow::Borrowed(url) => url[start..].into(),
                Cow::Owned(mut url) => url.split_off(start).into(),
            };
        }
        let is_url = text.contains(':');
        if media_type.is_empty() {
            let signature = SIGNATURES.iter().find(|it| text.starts_with(it.0)).map(|it| it.1);
            let inferred = if is_url { infer_media_type(&text) } else { signature };
            media_type = inferred.unwrap_or_default().into();
        }
        // Google's SDK writes the URL-safe alphabet, which the other providers reject.
        if !is_url && memchr::memchr2(b'-', b'_', text.as_bytes()).is_some() {
            text = text.replace('-', "+").replace('_', "/").into();
        }
        let source = if is_url { MediaSource::Url(text) } else { MediaSource::Base64(text) };
        let is_image = media_type.starts_with("image/");
        Media { is_image, media_type, source, file_name: None, detail: None }
    }

    /// `detail` is a JSON string.
    pub(super) fn into_image(self, detail: Option<&'a str>) -> Part<'a> {
        Part::Media(Media { is_image: true, detail: detail.map(lossy), ..self })
    }

    /// `name` is a JSON string.
    pub(super) fn into_file(mut self, name: Option<&'a str>) -> Part<'a> {
        self.file_name = name.map(lossy);
        if self.media_type.is_empty() && matches!(self.source, MediaSource::Url(_)) {
            let inferred = self.file_name.as_deref().and_then(infer_media_type);
            self.media_type = inferred.unwrap_or_default().into();
        }
        Part::Media(self)
    }

    /// The base64 data as a JSON string.
    pub(super) fn get_data(&self) -> Option<String> {
        let MediaSource::Base64(data) = &self.source else { return None };
        Some(quoted(data))
    }

    /// The HTTP or HTTPS URL as a JSON string.
    pub(super) fn get_web_url(&self) -> Option<String> {
        let MediaSource::Url(url) = &self.source else { return None };
        (url.starts_with("http:") || url.starts_with("https:")).then(|| quoted(url))
    }

    /// The HTTP, HTTPS or data URL as a JSON string.
    pub(super) fn to_web_or_data_url(&self) -> Option<String> {
        match self.source {
            MediaSource::Base64(_) => (!self.media_type.is_empty()).then(|| self.to_url()),
            MediaSource::Url(_) => self.get_web_url(),
        }
    }

    /// The file name and the data URL as JSON strings, unless it is a link, audio or video.
    pub(super) fn to_named_document(&self) -> Option<(String, String)> {
        let is_recording = ["audio/", "video/"].iter().any(|it| self.media_type.starts_with(it));
        let default_name =
            || format!("document.{}", get_extension(&self.media_type).unwrap_or("pdf"));
        let name = self.file_name.as_deref().map_or_else(default_name, String::from);
        (matches!(self.source, MediaSource::Base64(_)) && !is_recording)
            .then(|| (quoted(&name), self.to_url()))
    }

    /// The URL or the data URL as a JSON string; bare base64 if the media type is unknown.
    pub(super) fn to_url(&self) -> String {
        match &self.source {
            MediaSource::Base64(data) if !self.media_type.is_empty() => {
                quoted(&format!("data:{};base64,{data}", self.media_type))
            }
            MediaSource::Base64(text) | MediaSource::Url(text) => quoted(text),
        }
    }
}

/// A provider's description of one of its content blocks.
pub(super) struct BlockInfo<'a> {
    /// `None` if no other provider can represent it.
    pub part: Option<Part<'a>>,
    /// The keys whose values `part` holds, besides `type`.
    pub content_keys: &'static [&'static str],
    /// The other keys of this block type, and those of the objects under `content_keys`.
    pub other_keys: &'static [&'static str],
    /// Encoding `part` for the same provider could lose something.
    pub is_provider_specific: bool,
}

impl<'a> BlockInfo<'a> {
    /// A block whose member `key[0]` is its text.
    pub(super) fn text(block: &Object<'a>, key: &'static [&'static str; 1]) -> Option<Self> {
        let part = Some(Part::Text(block.string(key[0])?.into()));
        Some(BlockInfo { part, content_keys: key, other_keys: &[], is_provider_specific: false })
    }

    pub(super) fn media(
        part: Option<Part<'a>>,
        content_keys: &'static [&'static str],
        other_keys: &'static [&'static str],
    ) -> Option<Self> {
        Some(BlockInfo { part, content_keys, other_keys, is_provider_specific: true })
    }

    /// Whether providers define every key of `block`. With any other key, it is application data.
    pub(super) fn covers(&self, block: &Object<'_>) -> bool {
        const ANNOTATION_KEYS: [&str; 5] =
            ["cache_control", "citations", "annotations", "logprobs", "providerOptions"];
        let is_known = |key: &str| key == "type" || self.other_keys.contains(&key);
        block.members().all(|(key, value)| match self.content_keys.contains(&key) {
            true => Object::new(value).members().all(|(inner, _)| is_known(inner)),
            false => is_known(key) || ANNOTATION_KEYS.contains(&key),
        })
    }
}

/// A block after conversion.
pub(super) enum Block {
    /// A JSON string.
    Text(String),
    /// A block in the target format.
    Encoded(String),
}

/// A tool's result after conversion.
pub(super) enum Payload {
    /// Any JSON value, including a string.
    Value(String),
    Blocks(Vec<Block>),
}

impl Payload {
    /// No block becomes an empty string, and a single text block a string.
    pub(super) fn from_blocks(mut blocks: Vec<Block>) -> Self {
        match &mut blocks[..] {
            [] => Payload::Value("\"\"".into()),
            [Block::Text(text)] => Payload::Value(std::mem::take(text)),
            _ => Payload::Blocks(blocks),
        }
    }

    /// The value, or the array of blocks, with `encode_text` applied to each text block.
    pub(super) fn into_json(self, encode_text: impl Fn(&str) -> String) -> String {
        match self {
            Payload::Value(value) => value,
            Payload::Blocks(blocks) => array(blocks.into_iter().map(|block| match block {
                Block::Text(text) => encode_text(&text),
                Block::Encoded(block) => block,
            })),
        }
    }
}
