//! Encodes what was recorded in another format, or in none, and reports what is lost.

use super::validation::encode_arguments;
use crate::event::{Json, excerpt};
use crate::formats::change::{OMITTED, Report};
use crate::formats::content::{describe_block, is_content_block, readable};
use crate::formats::entry::{Entry, Export, Kind, Origin, Role};
use crate::formats::object::{
    Object, PLACEHOLDER, blocks, is_array, is_empty, is_object, is_string, is_typed_block_list,
    list, strip_quotes,
};
use crate::formats::part::{Block, Part, Payload};
use crate::formats::provider::Provider;
use crate::formats::rules::{EMPTY_ERROR_TEXT, report_empty_error};
use crate::formats::text::{quoted, stringified};
use crate::formats::{ChangeKind, Format};
use crate::recovery::CallStatus;

/// The keys of any format's templates that a conversion preserves, or that a model does not read.
const CONVERTED_KEYS: [&str; 7] = ["type", "role", "id", "status", "index", "name", "content"];

impl Report {
    fn add_loss(&mut self, seq: u64, target: Format, what: &str) {
        self.add(seq, ChangeKind::NoCounterpart, format!("{target} cannot take {what}"), OMITTED);
    }

    /// Reports the members of a `source` template that a conversion does not preserve.
    pub(super) fn add_lost_keys(
        &mut self,
        seq: u64,
        source: Format,
        target: Format,
        template: &Object<'_>,
    ) {
        let converted_keys = source.get_provider().get_schema().converted_keys;
        let names_speaker = matches!(template.tag("role"), "user" | "assistant");
        for (key, value) in template.members() {
            if converted_keys.contains(&key) {
                self.add_lost_keys(seq, source, target, &Object::new(value));
            } else if (!CONVERTED_KEYS.contains(&key) || key == "name" && names_speaker)
                && !matches!(value, PLACEHOLDER | "false")
            {
                self.add_lost_key(seq, target, key, value);
            }
        }
    }

    fn add_lost_key(&mut self, seq: u64, target: Format, key: &str, value: &str) {
        if !is_empty(value) {
            self.add_loss(seq, target, &format!("the key {:?}", excerpt(key)));
        }
    }
}

impl<'a> Export<'a> {
    /// Discards the templates of entries from another format, and unwraps their results.
    pub(super) fn decode_foreign_entries(&mut self) {
        let target = self.format;
        if self.entries.iter().all(|it| !matches!(it.origin, Origin::Foreign(_))) {
            return;
        }
        let progress = self.entries.iter().filter(|it| it.tool.is_progress && !it.is_native());
        let running_calls: foldhash::HashSet<_> = progress.map(|it| it.tool.identity).collect();
        self.retain(|entry, report| {
            let Origin::Foreign(source) = entry.origin else { return true };
            if entry.tool.is_progress {
                report.add_loss(entry.seq, target, "the result of a call that is still running");
                return false;
            }
            entry.tool.is_async |= running_calls.contains(&entry.tool.identity);
            if entry.kind == Kind::Result
                && let Some(value) = source.get_provider().decode_result(entry)
            {
                (entry.value, entry.origin) = (value.into(), Origin::Plain);
            }
            for template in [&mut entry.message, &mut entry.tool.template].map(std::mem::take) {
                report.add_lost_keys(entry.seq, source, target, &Object::new(&template));
            }
            (entry.key, entry.is_item) = ("", false);
            true
        });
    }

    pub(super) fn encode_entries(&mut self) {
        if self.entries.iter().all(Entry::is_native) {
            return;
        }
        let mut encoder = Encoder {
            format: self.format,
            provider: self.format.get_provider(),
            report: &mut self.report,
            attachments: Vec::new(),
            media_count: 0,
        };
        for mut entry in std::mem::take(&mut self.entries) {
            if entry.kind != Kind::Result {
                self.entries.append(&mut encoder.attachments);
            }
            if entry.is_native() || encoder.encode(&mut entry) {
                self.entries.push(entry);
            }
        }
        self.entries.append(&mut encoder.attachments);
    }
}

struct Encoder<'r, 'a> {
    format: Format,
    provider: &'static dyn Provider,
    report: &'r mut Report,
    /// User messages with the media that results cannot hold. They follow the turn's last result.
    attachments: Vec<Entry<'a>>,
    media_count: usize,
}

impl Encoder<'_, '_> {
    /// Returns false if nothing of `entry` remains.
    fn encode(&mut self, entry: &mut Entry<'_>) -> bool {
        let (provider, is_plain) = (self.provider, entry.origin == Origin::Plain);
        match entry.kind {
            Kind::Thinking
                if is_plain && provider.is_signed_thinking(&Object::new(&entry.value)) => {}
            Kind::Thinking => {
                self.report.add_loss(entry.seq, self.format, "reasoning that is not its own");
                return false;
            }
            Kind::Call => {
                entry.tool.template =
                    provider.build_call_template(&quoted(&entry.tool.name)).into();
                encode_arguments(provider.get_schema(), entry, self.report);
            }
            Kind::Result => self.encode_result(entry),
            Kind::Content if is_string(&entry.value) => {}
            Kind::Content if is_plain && !blocks(&entry.value).any(is_content_block) => {
                entry.value = quoted(&entry.value).into();
            }
            Kind::Content => {
                let blocks = self.encode_blocks(entry, entry.role == Role::User);
                if blocks.is_empty() {
                    return false;
                }
                entry.value = self.join_blocks(entry.role, blocks).into();
            }
        }
        true
    }

    fn encode_result(&mut self, result: &mut Entry<'_>) {
        let schema = self.provider.get_schema();
        if result.tool.template.is_empty() {
            result.tool.template = self.provider.build_result_template(result);
        }
        let value = &*result.value;
        let is_unmarked_error = result.tool.is_error && !schema.has_error_flag;
        let is_standard_error = [CallStatus::Indeterminate, CallStatus::DefinitelyNotDispatched]
            .iter()
            .any(|status| strip_quotes(value).starts_with(status.standard_text()));
        if is_unmarked_error && !is_standard_error {
            self.report.add_loss(result.seq, self.format, "the mark of a result as an error");
        }
        let has_blocks = match result.origin {
            Origin::Foreign(source) if !source.get_provider().get_schema().has_typed_blocks => {
                is_array(value) && list(value).all(is_object)
            }
            Origin::Foreign(_) => {
                matches!(value, "null" | "[]")
                    || is_typed_block_list(value)
                    || is_content_block(value)
            }
            _ => value != "[]" && blocks(value).all(is_content_block),
        };
        let mut payload = match has_blocks {
            true => self.encode_result_blocks(result),
            false => Payload::Value(value.into()),
        };
        // With no mark and no text, an error would read as success.
        if is_unmarked_error
            && let Payload::Value(text) = &payload
            && (is_empty(text) || readable(&Json::trusted(&**text)).trim().is_empty())
        {
            report_empty_error(result, self.report);
            payload = Payload::Value(quoted(EMPTY_ERROR_TEXT));
        }
        self.provider.encode_result(result, payload);
    }

    fn encode_result_blocks(&mut self, result: &Entry<'_>) -> Payload {
        let mut blocks = self.encode_blocks(result, true);
        let is_media = |block: &Block| matches!(block, Block::Encoded(_));
        if !self.provider.get_schema().has_media_results && blocks.iter().any(is_media) {
            let call = result.describe_call();
            let problem = format!("the result of {call} holds more than text");
            let remedy = "the rest sent as a user's message";
            self.report.add(result.seq, ChangeKind::BadResult, problem, remedy);
            let mut media = vec![Block::Text(quoted(&format!("From the result of tool {call}:")))];
            media.extend(blocks.extract_if(.., |block| is_media(block)));
            let content = self.join_blocks(Role::User, media);
            self.attachments.push(Entry::plain(result.seq, Role::User, content.into()));
        }
        Payload::from_blocks(blocks)
    }

    fn encode_blocks(&mut self, entry: &Entry<'_>, accepts_media: bool) -> Vec<Block> {
        let values = blocks(&entry.value).filter(|block| *block != "null");
        values.filter_map(|text| self.encode_block(entry, text, accepts_media)).collect()
    }

    fn encode_block(
        &mut self,
        entry: &Entry<'_>,
        text: &str,
        accepts_media: bool,
    ) -> Option<Block> {
        let block = Object::new(text);
        let source = match entry.origin {
            Origin::Foreign(source) => source,
            _ if !is_content_block(text) => return Some(Block::Text(stringified(text).into())),
            _ => self.format,
        };
        let encoded = describe_block(&block, Some(source)).and_then(|(owner, info)| {
            let is_text = matches!(info.part, Some(Part::Text(_)));
            let is_verbatim = entry.origin == Origin::Plain && owner == self.format;
            if is_verbatim && info.is_provider_specific && (accepts_media || is_text) {
                return Some(Block::Encoded(text.into()));
            }
            let encoded = match info.part? {
                Part::Text(text) => Block::Text(text.into_owned()),
                Part::Media(_) if !accepts_media => return None,
                Part::Media(media) => {
                    self.media_count += 1;
                    Block::Encoded(self.provider.encode_media(&media, self.media_count)?)
                }
            };
            let is_lost = |it: &(&str, _)| it.0 != "type" && !info.content_keys.contains(&it.0);
            for (key, value) in block.members().filter(is_lost) {
                self.report.add_lost_key(entry.seq, self.format, key, value);
            }
            Some(encoded)
        });
        if encoded.is_none() {
            let first_key = || block.members().find(|it| it.1 != "null").map(|it| it.0);
            let name = block.string("type").map(strip_quotes).or_else(first_key);
            let what = format!("this {:?} block", excerpt(name.unwrap_or_default()));
            self.report.add_loss(entry.seq, self.format, &what);
        }
        encoded
    }

    fn join_blocks(&self, role: Role, blocks: Vec<Block>) -> String {
        Payload::from_blocks(blocks).into_json(|text| self.provider.encode_text(role, text))
    }
}
