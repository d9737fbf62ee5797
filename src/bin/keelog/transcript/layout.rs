//! Detects how a file is laid out, and its format.

use anyhow::{Result, bail, ensure};
use keelog::Json;
use keelog::formats::{Format, SessionFormat};

use super::source::{Source, parse_document};
use crate::error::{get_code, with_code};

/// How many records of unknown types may precede the first one that shows a session file.
const MAX_UNKNOWN_RECORDS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Events,
    /// Each document is a conversation, or an array of them.
    Conversations {
        has_several: bool,
    },
    /// The file is one conversation, with a message in each document.
    Messages,
    Session(SessionFormat),
}

/// A value of `--from` or `--as`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FileFormat {
    Events,
    Provider(Format),
    Session(SessionFormat),
}

impl FileFormat {
    pub fn as_str(self) -> &'static str {
        match self {
            FileFormat::Events => "events",
            FileFormat::Provider(format) => format.as_str(),
            FileFormat::Session(format) => format.as_str(),
        }
    }

    /// The format of its messages.
    pub fn get_message_format(self) -> Option<Format> {
        match self {
            FileFormat::Events => None,
            FileFormat::Provider(format) => Some(format),
            FileFormat::Session(format) => Some(format.get_message_format()),
        }
    }

    /// A command-line parser for the formats for which `is_allowed` returns true.
    pub fn build_parser(
        is_allowed: fn(FileFormat) -> bool,
    ) -> impl clap::builder::TypedValueParser<Value = Self> {
        use clap::builder::{PossibleValuesParser, TypedValueParser};
        let formats = [FileFormat::Events].into_iter().chain(Format::ALL.map(FileFormat::Provider));
        let formats = formats.chain(SessionFormat::ALL.map(FileFormat::Session));
        let formats: Vec<_> = formats.filter(|format| is_allowed(*format)).collect();
        PossibleValuesParser::new(formats.iter().map(|format| format.as_str())).try_map(
            move |name| {
                formats.iter().copied().find(|it| it.as_str() == name).ok_or("unknown format")
            },
        )
    }
}

impl Source {
    pub fn detect_layout(&mut self) -> Result<Layout> {
        // Any other file is read as documents, which also reports its errors.
        if let Ok(count) = self.count_array_conversations() {
            self.is_array = true;
            return Ok(Layout::Conversations { has_several: count > 1 });
        }
        let mut documents = self.documents("reading")?;
        let (mut layout, mut count) = (None, 0);
        while let Some((line, bytes)) = documents.next_bytes()? {
            count += 1;
            if layout == Some(Layout::Conversations { has_several: false }) {
                return Ok(Layout::Conversations { has_several: true });
            }
            let Ok(json) = parse_document(line, bytes) else { continue };
            if let Some(format) = SessionFormat::detect(&json) {
                return Ok(Layout::Session(format));
            }
            let has = |key| json.get(key).is_some();
            let first = json.elements().next().unwrap_or(json.borrowed());
            let is_event = first.get("type").is_some()
                && first.get("role").is_none()
                && first.get("session").or(first.get("run")).is_some();
            let is_message = (has("role") || has("type") || has("parts")) && !has("messages");
            let has_several = count > 1 || is_collection(&json) && json.elements().nth(1).is_some();
            match layout {
                None if is_event => return Ok(Layout::Events),
                None if !is_message && has_several => {
                    return Ok(Layout::Conversations { has_several });
                }
                None if !is_message => layout = Some(Layout::Conversations { has_several }),
                _ if has("role") || count > MAX_UNKNOWN_RECORDS => return Ok(Layout::Messages),
                _ => layout = Some(Layout::Messages),
            }
        }
        Ok(layout.unwrap_or(Layout::Conversations { has_several: false }))
    }

    /// Fails unless the file is one valid array of conversations.
    fn count_array_conversations(&mut self) -> Result<u64> {
        let (mut elements, mut count) = (self.read_elements("reading")?, 0);
        while let Some((line, bytes)) = elements.next_bytes()? {
            let element = parse_document(line, bytes)?;
            ensure!(count > 0 || is_conversation(&element), "expected a conversation");
            count += 1;
        }
        Ok(count)
    }

    /// The file's format: `requested`, if the layout allows it, or else the detected one. `None`
    /// for an empty file.
    pub fn resolve_format(
        &mut self,
        layout: Layout,
        requested: Option<FileFormat>,
    ) -> Result<Option<FileFormat>> {
        let detected = match (layout, requested) {
            (Layout::Events, _) => FileFormat::Events,
            (Layout::Session(format), _) => FileFormat::Session(format),
            (_, Some(FileFormat::Session(format))) => {
                // Bad JSON, or a kind that is not supported, is the better explanation.
                if let Err(error) = self.detect_provider(layout)
                    && get_code(&error) != "ambiguous_format"
                {
                    return Err(error);
                }
                bail!(with_code(
                    "invalid_transcript",
                    format!("not {format}: no record of that format is at the start of the file")
                ));
            }
            (_, Some(format)) => return Ok(Some(format)),
            (_, None) => return Ok(self.detect_provider(layout)?.map(FileFormat::Provider)),
        };
        if let Some(requested) =
            requested.filter(|it| it.get_message_format() != detected.get_message_format())
        {
            let (requested, detected) = (requested.as_str(), detected.as_str());
            bail!(with_code(
                "invalid_transcript",
                format!("not {requested}: the file is {detected}; omit --from")
            ));
        }
        Ok(Some(detected))
    }

    /// The format of the first conversation that shows one.
    fn detect_provider(&mut self, layout: Layout) -> Result<Option<Format>> {
        let mut documents = self.read_parts("reading")?;
        let (mut likely, mut candidates) = (None, None::<Vec<Format>>);
        let (mut json_error, mut format_error) = (None, None);
        while let Some((line, bytes)) = documents.next_bytes()? {
            let json = match parse_document(line, bytes) {
                Ok(json) => json,
                // What follows may be the inside of this document.
                Err(error) if bytes.contains(&b'\n') => {
                    json_error.get_or_insert(error);
                    break;
                }
                Err(error) => {
                    json_error.get_or_insert(error);
                    continue;
                }
            };
            let conversations = match is_collection(&json) {
                true => json.elements().collect(),
                false => vec![json.borrowed()],
            };
            for conversation in conversations {
                if let Some(format) = Format::detect_exclusive(&conversation) {
                    return Ok(Some(format));
                }
                likely = likely.or_else(|| Format::detect(&conversation));
                if likely.is_some() || candidates.is_some() && layout != Layout::Messages {
                    continue;
                }
                let wrapped = format!("[{conversation}]");
                let conversation =
                    if layout == Layout::Messages { Json::parse(&wrapped)? } else { conversation };
                match Format::list_candidates(&conversation) {
                    Ok(formats) => candidates
                        .get_or_insert_with(|| formats.clone())
                        .retain(|it| formats.contains(it)),
                    Err(error) => {
                        let error = anyhow::Error::from(error).context(format!("line {line}"));
                        format_error.get_or_insert(error);
                    }
                }
            }
        }
        let is_unreadable = layout == Layout::Messages && format_error.is_some();
        match (json_error.or(format_error), candidates) {
            _ if likely.is_some() => Ok(likely),
            (Some(error), candidates)
                if candidates.is_none() || is_unreadable || get_code(&error) == "invalid_json" =>
            {
                Err(error)
            }
            (_, Some(formats)) if formats.is_empty() => {
                bail!(with_code(
                    "invalid_transcript",
                    "no one format can read all of the file's messages"
                ))
            }
            (_, Some(formats)) => {
                let names =
                    formats.iter().map(|format| format.as_str()).collect::<Vec<_>>().join(", ");
                bail!(with_code(
                    "ambiguous_format",
                    format!(
                        "the file does not show its format; give it with --from, as one of {names}"
                    )
                ))
            }
            (_, None) => Ok(None),
        }
    }
}

/// Whether it is an array of conversations, and not one of messages.
pub fn is_collection(json: &Json<'_>) -> bool {
    json.elements().next().is_some_and(|first| is_conversation(&first))
}

fn is_conversation(json: &Json<'_>) -> bool {
    let has = |key| json.get(key).is_some();
    json.text().starts_with('[')
        || !has("role") && !has("type") && ["messages", "input", "contents"].into_iter().any(has)
}
