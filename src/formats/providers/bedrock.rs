//! Amazon Bedrock's Converse API. Each block is an object with one key, and has no `type`.

use std::borrow::Cow;

use crate::formats::ChangeKind;
use crate::formats::entry::{Entry, Export, Kind, Role};
use crate::formats::fields::ToolFields;
use crate::formats::object::{Object, array, blocks, is_array, is_object, is_string, list};
use crate::formats::parser::{CallOptions, Parser, Result, ResultOptions};
use crate::formats::part::{BlockInfo, Media, Part, Payload, get_extension, get_media_type};
use crate::formats::provider::{Provider, Schema, is_identifier};
use crate::formats::rules::{BLANK_TEXT, EMPTY_ERROR_TEXT, UNSUPPORTED_MEDIA, report_empty_error};
use crate::formats::text::{is_blank, lossy, quoted, stringified};

const BLOCK_KEYS: [&str; 14] = [
    "text",
    "image",
    "document",
    "video",
    "audio",
    "toolUse",
    "toolResult",
    "guardContent",
    "cachePoint",
    "reasoningContent",
    "citationsContent",
    "searchResult",
    "toolAddition",
    "toolRemoval",
];
const IMAGE_FORMATS: [&str; 4] = ["png", "jpeg", "gif", "webp"];
const DOCUMENT_FORMATS: [&str; 9] =
    ["pdf", "csv", "doc", "docx", "xls", "xlsx", "html", "txt", "md"];

static SCHEMA: Schema = Schema {
    messages_key: "messages",
    system_keys: &["system"],
    has_top_level_system: true,
    content_key: "content",
    optional_content_keys: &[],
    converted_keys: &["toolUse", "toolResult"],
    has_typed_blocks: false,
    has_text_arguments: false,
    has_error_flag: true,
    has_media_results: true,
    has_single_result_message: true,
    has_optional_ids: false,
    has_signed_thinking: true,
    name_limits: Some(("_-", 64)),
};

pub(super) struct Bedrock;

impl Provider for Bedrock {
    fn get_schema(&self) -> &'static Schema {
        &SCHEMA
    }

    fn claims_document(&self, top: &Object<'_>) -> bool {
        top.has("stopReason")
            || top.has("messages") && (top.has("inferenceConfig") || top.has("toolConfig"))
    }

    fn claims_block(&self, block: &Object<'_>) -> bool {
        let mut keys = block.members().map(|it| it.0);
        keys.next().is_some_and(|key| BLOCK_KEYS.contains(&key)) && keys.next().is_none()
    }

    fn parse_reply<'a>(
        &self,
        parser: &mut Parser<'a>,
        document: &'a str,
        top: &Object<'a>,
    ) -> Result<bool> {
        let first = Object::new(list(document).next().unwrap_or_default());
        if self.claims_block(&first) {
            let is_user = first.find_key(&["toolResult", "image", "document"]).is_some();
            let mut message = Object::default();
            message.set("role", if is_user { Role::User } else { Role::Assistant }.as_json());
            message.set("content", document);
            return self.parse_object(parser, message).map(|()| true);
        }
        let Some(message) = top.object("output").get("message").or(top.get("message")) else {
            return Ok(false);
        };
        let start = parser.count_calls();
        parser.location.key = "output.message";
        self.parse_message(parser, message)?;
        parser.deny_unless_complete(start, top, "stopReason", &["tool_use", "end_turn"]);
        Ok(true)
    }

    fn parse_message<'a>(&self, parser: &mut Parser<'a>, text: &'a str) -> Result {
        self.parse_object(parser, parser.parse_object(text)?)
    }

    fn get_call_fields(&self, _: &Object<'_>) -> ToolFields {
        ToolFields::nested("toolUse", "toolUseId", "input")
    }

    fn get_result_fields(&self, _: &Object<'_>) -> ToolFields {
        ToolFields::nested("toolResult", "toolUseId", "content")
    }

    fn build_call_template(&self, name: &str) -> String {
        format!(r#"{{"toolUse":{{"toolUseId":0,"name":{name}}}}}"#)
    }

    fn build_result_template(&self, result: &Entry<'_>) -> Cow<'static, str> {
        Cow::Borrowed(match result.tool.is_error {
            true => r#"{"toolResult":{"toolUseId":0,"content":0,"status":"error"}}"#,
            false => r#"{"toolResult":{}}"#,
        })
    }

    fn describe_block<'a>(&self, block: &Object<'a>) -> Option<BlockInfo<'a>> {
        let Some(key) = block.find_key(&["image", "document", "json", "citationsContent"]) else {
            return BlockInfo::text(block, &["text"]);
        };
        let (inner, keys) = (block.object(key), &["image", "document", "json", "citationsContent"]);
        let source = inner.object("source");
        let part = match key {
            "json" => Some(Part::Text(stringified(block.value(key)))),
            "citationsContent" => {
                let texts =
                    list(inner.value("content")).map(|it| lossy(Object::new(it).value("text")));
                Some(Part::Text(quoted(&texts.collect::<String>()).into()))
            }
            _ if source.string("text").is_some() => Some(Part::Text(source.value("text").into())),
            _ => source.string("bytes").map(|data| {
                let media_type = get_media_type(inner.tag("format")).unwrap_or_default();
                Media::new(data, media_type).into_file(None)
            }),
        };
        BlockInfo::media(part, keys, &["format", "name", "source", "content", "citations"])
    }

    fn get_thinking_text(&self, block: &Object<'_>) -> Option<String> {
        let text =
            Object::new(block.get("reasoningContent")?).object("reasoningText").string("text");
        Some(text.map(lossy).unwrap_or_default().into())
    }

    fn is_signed_thinking(&self, block: &Object<'_>) -> bool {
        block.has("reasoningContent")
    }

    fn encode_media(&self, media: &Media<'_>, number: usize) -> Option<String> {
        let (format, data) = (get_extension(&media.media_type)?, media.get_data()?);
        let members = format!(r#""format":"{format}","source":{{"bytes":{data}}}"#);
        if IMAGE_FORMATS.contains(&format) {
            return Some(format!(r#"{{"image":{{{members}}}}}"#));
        }
        // Names must be unique, and the model reads them.
        let is_document = DOCUMENT_FORMATS.contains(&format);
        is_document.then(|| format!(r#"{{"document":{{"name":"document-{number}",{members}}}}}"#))
    }

    fn encode_result(&self, result: &mut Entry<'_>, payload: Payload) {
        let encode_text = |text: &str| self.encode_text(Role::User, text);
        result.value = match payload {
            Payload::Value(value) if is_blank(&value) => "[]".into(),
            Payload::Value(value) => array([encode_text(&stringified(&value))]).into(),
            blocks => blocks.into_json(encode_text).into(),
        };
    }

    fn is_valid_call_id(&self, id: &str, _: bool) -> bool {
        id.len() <= 64 && is_identifier(id, "_-.:")
    }

    fn allows_repeated_id(&self, _: Option<&Entry<'_>>) -> bool {
        false
    }

    fn is_valid_result(&self, result: &Entry<'_>) -> bool {
        let is_valid_block = |text| {
            let block = Object::new(text);
            let is_json = is_object(block.value("json")) && block.members().count() == 1;
            is_json || self.claims_block(&block)
        };
        is_array(&result.value) && list(&result.value).all(is_valid_block)
    }

    fn apply_early_rules(&self, export: &mut Export<'_>) {
        export.remove_empty_messages(|_| false);
    }

    fn apply_final_rules(&self, export: &mut Export<'_>) {
        export.remove_invalid_blocks(|_, block| {
            let is_rejected = |key, formats: &[&str]| {
                block.object(key).string("format").is_some_and(|it| !formats.contains(&&*lossy(it)))
            };
            let has_rejected_type =
                is_rejected("image", &IMAGE_FORMATS) || is_rejected("document", &DOCUMENT_FORMATS);
            is_blank(block.value("text"))
                .then_some(BLANK_TEXT)
                .or(has_rejected_type.then_some(UNSUPPORTED_MEDIA))
        });
        for result in
            export.entries.iter_mut().filter(|it| it.kind == Kind::Result && it.value == "[]")
        {
            if result.tool.is_error {
                report_empty_error(result, &mut export.report);
                result.value =
                    array([self.encode_text(Role::User, &quoted(EMPTY_ERROR_TEXT))]).into();
            } else if !result.is_native() {
                result.value = r#"[{"text":"(no output)"}]"#.into();
            }
        }
        export.move_system_messages("system", false);
        export.move_text_before_calls();
        if !export.report.0.is_empty() || !export.entries.iter().all(Entry::is_native) {
            merge_consecutive_messages(export);
        }
        add_text_to_documents(export);
    }
}

impl Bedrock {
    fn parse_object<'a>(&self, parser: &mut Parser<'a>, message: Object<'a>) -> Result {
        let role = parser.parse_role(&message)?;
        let content = parser.begin_message(message, "content")?;
        parser.parse_blocks(role, ("content", content), false, |parser, text, block| {
            let (call, result) = (block.object("toolUse"), block.object("toolResult"));
            if call.tag("type") == "server_tool_use" {
                parser.hosted_call_ids.insert(call.value("toolUseId"));
                parser.add_content(role, text, &[]);
            } else if block.get("toolUse").is_some() {
                parser.add_call(role, text, self.open_call(block), CallOptions::default())?;
            } else if block.get("toolResult").is_some()
                && !parser.hosted_call_ids.contains(result.value("toolUseId"))
            {
                if !is_object(block.value("toolResult")) {
                    return Err(parser.error(r#""toolResult" must be an object"#));
                }
                let options = ResultOptions {
                    is_error: result.tag("status") == "error",
                    ..ResultOptions::default()
                };
                parser.add_result(self.open_result(block), options);
            } else if role == Role::Assistant && block.has("reasoningContent") {
                parser.add_thinking(text, &[]);
            } else {
                parser.add_content(role, text, &[]);
            }
            Ok(())
        })
    }
}

/// Most models require roles to alternate. Some accept a conversation in which they do not, so
/// one that needs no other change is not merged.
fn merge_consecutive_messages(export: &mut Export<'_>) {
    for turn in export.entries.chunk_by_mut(|a, b| a.role == b.role) {
        let group = turn[0].group;
        turn.iter_mut().for_each(|entry| entry.group = group);
    }
}

/// A message with a document must also have text.
fn add_text_to_documents(export: &mut Export<'_>) {
    let has_block = |entry: &Entry<'_>, prefix| {
        entry.kind == Kind::Content && blocks(&entry.value).any(|block| block.starts_with(prefix))
    };
    for message in export.entries.chunk_by_mut(|a, b| a.group == b.group) {
        let Some(index) = message.iter().position(|it| has_block(it, r#"{"document":"#)) else {
            continue;
        };
        if message.iter().any(|it| {
            it.kind == Kind::Content && is_string(&it.value) || has_block(it, r#"{"text":"#)
        }) {
            continue;
        }
        let entry = &mut message[index];
        let problem = "a message has a document and no text";
        export.report.add(entry.seq, ChangeKind::EmptyContent, problem, "given a text");
        entry.value =
            array(blocks(&entry.value).chain([r#"{"text":"(see the document)"}"#])).into();
    }
}
