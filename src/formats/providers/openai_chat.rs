//! OpenAI Chat Completions, and compatible servers.

use std::borrow::Cow;

use crate::formats::ChangeKind;
use crate::formats::change::{OMITTED, Report};
use crate::formats::entry::{Entry, Export, Kind, Repairs, Role};
use crate::formats::fields::{Field, ToolFields};
use crate::formats::object::{
    Object, is_array, is_object, is_string, is_typed_block_list, list, without_member,
};
use crate::formats::parser::{CallOptions, Parser, Result, ResultOptions};
use crate::formats::part::{BlockInfo, Media};
use crate::formats::provider::{CallKey, Provider, Schema};
use crate::formats::text::quoted;

/// The keys in which compatible servers put the model's reasoning.
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "reasoning", "reasoning_details"];

/// The values of `finish_reason` for a complete reply: OpenAI's, then compatible servers'.
const COMPLETE_REASONS: [&str; 6] =
    ["stop", "tool_calls", "function_call", "eos", "end_turn", "tool_use"];

static SCHEMA: Schema = Schema {
    messages_key: "messages",
    system_keys: &[],
    has_top_level_system: false,
    content_key: "content",
    optional_content_keys: &[
        "tool_calls",
        "function_call",
        "refusal",
        REASONING_KEYS[0],
        REASONING_KEYS[1],
        REASONING_KEYS[2],
    ],
    converted_keys: &["function", "custom", "refusal", "tool_calls"],
    has_typed_blocks: true,
    has_text_arguments: true,
    has_error_flag: false,
    has_media_results: false,
    has_single_result_message: false,
    has_optional_ids: false,
    has_signed_thinking: false,
    name_limits: Some(("_-", 64)),
};

pub(super) struct OpenaiChat;

impl Provider for OpenaiChat {
    fn get_schema(&self) -> &'static Schema {
        &SCHEMA
    }

    fn claims_document(&self, top: &Object<'_>) -> bool {
        top.has("choices")
    }

    fn claims_message(&self, message: &Object<'_>) -> bool {
        let mut keys = SCHEMA.optional_content_keys.iter().chain(&["tool_call_id", "name"]);
        let is_result = matches!(message.tag("role"), "tool" | "function");
        message.has("role")
            && !message.has("type")
            && !message.has("parts")
            && (keys.any(|key| message.has(key))
                || is_result && is_string(message.value("content")))
    }

    fn claims_block(&self, block: &Object<'_>) -> bool {
        match block.tag("type") {
            "image_url" | "document_url" => true,
            name @ ("file" | "input_audio") => block.has(name) || block.has("file_id"),
            "thinking" => is_array(block.value("thinking")),
            _ => false,
        }
    }

    /// Proxies to Anthropic pass its reasoning through.
    fn accepts_block(&self, block: &Object<'_>) -> bool {
        matches!(block.tag("type"), "thinking" | "redacted_thinking")
    }

    fn is_likely_document(&self, top: &Object<'_>, first_message: &Object<'_>) -> bool {
        matches!(first_message.tag("role"), "system" | "developer") && !top.has("system")
    }

    fn parse_reply<'a>(
        &self,
        parser: &mut Parser<'a>,
        _: &'a str,
        top: &Object<'a>,
    ) -> Result<bool> {
        if !top.has("choices") {
            return Ok(false);
        }
        parser.location.key = "choices[0].message";
        let choice = Object::new(list(top.value("choices")).next().unwrap_or_default());
        let start = parser.count_calls();
        self.parse_message(parser, choice.value("message"))?;
        parser.deny_unless_complete(start, &choice, "finish_reason", &COMPLETE_REASONS);
        Ok(true)
    }

    fn parse_message<'a>(&self, parser: &mut Parser<'a>, text: &'a str) -> Result {
        let message = parser.parse_object(text)?;
        if matches!(message.tag("role"), "tool" | "function") {
            let content = message.value("content");
            if is_typed_block_list(content) {
                parser.visit_blocks(("content", content), true, |_, _, _| Ok(()))?;
            }
            parser.add_result(self.open_result(message), ResultOptions::default());
            return Ok(());
        }
        match parser.parse_role(&message)? {
            Role::Assistant => self.parse_assistant_message(parser, message),
            role => {
                let content = parser.begin_message(message, "content")?;
                parser.parse_content(role, content)
            }
        }
    }

    fn get_call_fields(&self, call: &Object<'_>) -> ToolFields {
        let (parent, payload) = match call.get("custom") {
            Some(_) => ("custom", "input"),
            None if call.has("function") => ("function", "arguments"),
            // The deprecated `function_call`.
            None => return ToolFields { id: Field::Absent, ..ToolFields::flat("", "arguments") },
        };
        ToolFields { id: Field::Top("id"), ..ToolFields::nested(parent, "", payload) }
    }

    fn get_result_fields(&self, result: &Object<'_>) -> ToolFields {
        let fields = ToolFields::flat("tool_call_id", "content");
        match result.tag("role") {
            "function" => ToolFields { id: Field::Absent, ..fields },
            _ => fields,
        }
    }

    fn build_call_template(&self, name: &str) -> String {
        format!(r#"{{"id":0,"type":"function","function":{{"name":{name}}}}}"#)
    }

    fn build_result_template(&self, _: &Entry<'_>) -> Cow<'static, str> {
        r#"{"role":"tool"}"#.into()
    }

    fn adapt_result(
        &self,
        call: &mut Entry<'_>,
        result: &mut Entry<'_>,
        _: Repairs,
        _: &mut Report,
    ) {
        if !result.is_native() && self.is_deprecated_call(call) {
            let name = quoted(&call.tool.name);
            result.tool.template = format!(r#"{{"role":"function","name":{name}}}"#).into();
        }
    }

    fn describe_block<'a>(&self, block: &Object<'a>) -> Option<BlockInfo<'a>> {
        match block.tag("type") {
            "text" => BlockInfo::text(block, &["text"]),
            "refusal" => BlockInfo::text(block, &["refusal"]),
            "image_url" => {
                let image = block.object("image_url");
                let url = image.string("url").or(block.string("image_url"))?;
                let detail = image.string("detail").or(block.string("detail"));
                let part = Media::new(url, "").into_image(detail);
                let info =
                    BlockInfo::media(Some(part), &["image_url", "detail"], &["url", "detail"])?;
                Some(BlockInfo { is_provider_specific: image.has("url"), ..info })
            }
            "file" if is_object(block.value("file")) => {
                let file = block.object("file");
                let data = file.string("file_data").or(file.string("file_url"));
                let part = data.map(|it| Media::new(it, "").into_file(file.string("filename")));
                BlockInfo::media(part, &["file"], &["file_data", "file_url", "file_id", "filename"])
            }
            "input_audio" if is_object(block.value("input_audio")) => {
                BlockInfo::media(None, &["input_audio"], &["data", "format"])
            }
            _ => None,
        }
    }

    fn encode_media(&self, media: &Media<'_>, _: usize) -> Option<String> {
        if media.is_image {
            let detail = media.detail.as_ref().map(|it| format!(r#","detail":{}"#, quoted(it)));
            let (url, detail) = (media.to_web_or_data_url()?, detail.unwrap_or_default());
            return Some(format!(r#"{{"type":"image_url","image_url":{{"url":{url}{detail}}}}}"#));
        }
        let (name, data) = media.to_named_document()?;
        Some(format!(r#"{{"type":"file","file":{{"filename":{name},"file_data":{data}}}}}"#))
    }

    fn joins_group(&self, previous: &Entry<'_>, entry: &Entry<'_>) -> bool {
        match entry.is_native() {
            _ if entry.kind == Kind::Result || previous.kind == Kind::Result => false,
            true => entry.is_continuation(),
            false => entry.is_continuation() || !entry.is_message() || !previous.is_message(),
        }
    }

    fn is_standalone(&self, entry: &Entry<'_>) -> bool {
        entry.kind == Kind::Result
    }

    fn get_call_key(&self, call: &Entry<'_>) -> Option<CallKey> {
        Some(match self.is_deprecated_call(call) {
            true => CallKey::Single("function_call"),
            false => CallKey::Array("tool_calls"),
        })
    }

    /// OpenAI's limit is 40. Compatible servers accept longer ids of their own, which have another
    /// prefix or embed a signature.
    fn is_valid_call_id(&self, id: &str, is_native: bool) -> bool {
        let has_openai_prefix = id.starts_with("call_") || id.starts_with("fc_");
        id.len() <= 40 || is_native && (!has_openai_prefix || id.contains("__thought__"))
    }

    fn is_valid_result(&self, result: &Entry<'_>) -> bool {
        let is_image = |block| Object::new(block).tag("type") == "image_url";
        is_string(&result.value)
            || is_typed_block_list(&result.value) && !list(&result.value).any(is_image)
    }

    fn apply_early_rules(&self, export: &mut Export<'_>) {
        export.remove_empty_messages(|entry| Object::new(&entry.message).get("audio").is_some());
        remove_empty_call_arrays(export);
    }
}

impl OpenaiChat {
    fn is_deprecated_call(&self, call: &Entry<'_>) -> bool {
        call.is_native()
            && call.tool.id == "null"
            && matches!(self.get_call_fields(&Object::new(&call.tool.template)).id, Field::Absent)
    }

    fn parse_assistant_message<'a>(
        &self,
        parser: &mut Parser<'a>,
        mut message: Object<'a>,
    ) -> Result {
        parser.check_message(&message, "content")?;
        // An empty value stays in the template, so that `null`, `""` and `[]` each round-trip.
        let mut take = |key| match message.value(key) {
            "null" | r#""""# | "[]" => None,
            _ => Some(message.take(key)),
        };
        let reasoning = REASONING_KEYS.map(|key| Some((key, take(key)?)));
        let (calls, deprecated_call) = (take("tool_calls"), take("function_call"));
        let refusal = take("refusal");
        let content = match calls.or(deprecated_call).or(refusal) {
            Some(_) => take("content"),
            None => {
                parser.check_empty_message(&message, "content", &["audio"])?;
                Some(message.take("content"))
            }
        };

        parser.message_template = Some(message.text());
        for (key, value) in reasoning.into_iter().flatten() {
            parser.add_thinking(value, &[("key", &quoted(key))]);
        }
        content.map_or(Ok(()), |content| parser.parse_content(Role::Assistant, content))?;
        if let Some(refusal) = refusal {
            parser.add_content(Role::Assistant, refusal, &[("key", r#""refusal""#)]);
        }
        if calls.is_some_and(|calls| !is_array(calls)) {
            return Err(parser.error(r#""tool_calls" must be an array"#));
        }
        let start = parser.count_calls();
        for (index, text) in list(calls.unwrap_or_default()).enumerate() {
            parser.location.block = Some(("tool_calls", index));
            let call = self.open_call(Object::new(text));
            if call.fields.parent.is_none() {
                return Err(parser.error(r#"a tool call must have a "function""#));
            }
            parser.add_call(Role::Assistant, text, call, CallOptions::default())?;
        }
        if let Some(text) = deprecated_call {
            let call = self.open_call(Object::new(text));
            parser.add_call(Role::Assistant, text, call, CallOptions::default())?;
        }
        if refusal.is_some() {
            parser.deny_calls(start, "Its reply is a refusal.");
        }
        Ok(())
    }
}

/// OpenAI rejects `tool_calls: []`. Mistral, whose messages have `prefix`, accepts it.
fn remove_empty_call_arrays(export: &mut Export<'_>) {
    let mut last_group = None;
    for entry in export.entries.iter_mut().filter(|it| it.message.contains(r#""tool_calls":[]"#)) {
        let message = Object::new(&entry.message);
        if message.value("tool_calls") == "[]" && !message.has("prefix") {
            entry.message = without_member(&entry.message, "tool_calls").into();
            if last_group.replace(entry.group) != Some(entry.group) {
                let problem = r#""tool_calls" is an empty array"#;
                export.report.add(entry.seq, ChangeKind::EmptyContent, problem, OMITTED);
            }
        }
    }
}
