//! Anthropic Messages.

mod media;
mod rules;

use std::borrow::Cow;

use crate::formats::change::Report;
use crate::formats::entry::{Entry, Export, Repairs, Role};
use crate::formats::fields::ToolFields;
use crate::formats::object::{Object, is_object, is_string, is_typed_block_list, list};
use crate::formats::parser::{CallOptions, Parser, Result, ResultOptions};
use crate::formats::part::{BlockInfo, Media};
use crate::formats::provider::{Provider, Schema, is_identifier};
use crate::formats::rules::echo_member;
use crate::formats::text::lossy;

static SCHEMA: Schema = Schema {
    messages_key: "messages",
    system_keys: &["system"],
    has_top_level_system: true,
    content_key: "content",
    optional_content_keys: &[],
    converted_keys: &["is_error"],
    has_typed_blocks: true,
    has_text_arguments: false,
    has_error_flag: true,
    has_media_results: true,
    has_single_result_message: false,
    has_optional_ids: false,
    has_signed_thinking: true,
    name_limits: Some(("_-", 128)),
};

pub(super) struct Anthropic;

impl Provider for Anthropic {
    fn get_schema(&self) -> &'static Schema {
        &SCHEMA
    }

    fn claims_message(&self, message: &Object<'_>) -> bool {
        message.tag("type") == "message" && message.has("stop_reason")
    }

    fn claims_block(&self, block: &Object<'_>) -> bool {
        match block.tag("type") {
            "" => false,
            "thinking" => !block.value("thinking").starts_with('['),
            "redacted_thinking" | "container_upload" => true,
            name if name.ends_with("tool_use") || name.ends_with("tool_result") => true,
            _ => is_object(block.value("source")),
        }
    }

    fn is_likely_document(&self, top: &Object<'_>, _: &Object<'_>) -> bool {
        top.has("system")
    }

    fn parse_reply<'a>(
        &self,
        parser: &mut Parser<'a>,
        document: &'a str,
        top: &Object<'a>,
    ) -> Result<bool> {
        let mut message = top.clone();
        if top.tag("type") == "message" || top.has("stop_reason") {
            // The API rejects a response's `id`, `model` and `usage` in a request.
            message.retain(|key, _| matches!(key, "role" | "content"));
        } else if let Some(role) = infer_role(document) {
            message.set("role", role.as_json());
            message.set("content", document);
        } else {
            return Ok(false);
        }
        self.parse_object(parser, message, top).map(|()| true)
    }

    fn parse_message<'a>(&self, parser: &mut Parser<'a>, text: &'a str) -> Result {
        let message = parser.parse_object(text)?;
        let response = if message.has("stop_reason") { message.clone() } else { Object::default() };
        self.parse_object(parser, message, &response)
    }

    fn get_call_fields(&self, _: &Object<'_>) -> ToolFields {
        ToolFields::flat("id", "input")
    }

    fn get_result_fields(&self, _: &Object<'_>) -> ToolFields {
        ToolFields::flat("tool_use_id", "content")
    }

    fn build_call_template(&self, name: &str) -> String {
        format!(r#"{{"type":"tool_use","id":0,"name":{name}}}"#)
    }

    fn build_result_template(&self, result: &Entry<'_>) -> Cow<'static, str> {
        Cow::Borrowed(match result.tool.is_error {
            true => r#"{"type":"tool_result","tool_use_id":0,"content":0,"is_error":true}"#,
            false => r#"{"type":"tool_result"}"#,
        })
    }

    fn adapt_result(
        &self,
        call: &mut Entry<'_>,
        result: &mut Entry<'_>,
        repairs: Repairs,
        report: &mut Report,
    ) {
        let Some(toolset) = Object::new(&call.tool.template).string("toolset_name") else { return };
        if !result.is_native() {
            result.tool.template = self.build_result_template(result);
        }
        if repairs != Repairs::None || !result.is_native() {
            echo_member("toolset_name", toolset, result, report);
        }
    }

    fn describe_block<'a>(&self, block: &Object<'a>) -> Option<BlockInfo<'a>> {
        match block.tag("type") {
            "text" => {
                let is_provider_specific = block.has("cache_control");
                Some(BlockInfo { is_provider_specific, ..BlockInfo::text(block, &["text"])? })
            }
            "image" | "document" => media::describe(block),
            _ => None,
        }
    }

    fn get_thinking_text(&self, block: &Object<'_>) -> Option<String> {
        match block.tag("type") {
            "thinking" => Some(lossy(block.string("thinking")?).into()),
            "redacted_thinking" => Some(String::new()),
            _ => None,
        }
    }

    fn is_signed_thinking(&self, block: &Object<'_>) -> bool {
        matches!(block.tag("type"), "thinking" | "redacted_thinking")
    }

    fn encode_media(&self, media: &Media<'_>, _: usize) -> Option<String> {
        media::encode(media)
    }

    fn is_valid_call_id(&self, id: &str, _: bool) -> bool {
        is_identifier(id, "_-")
    }

    /// Ids must be unique. The one recorded exception is a tool search that reuses an earlier id.
    fn allows_repeated_id(&self, result: Option<&Entry<'_>>) -> bool {
        let is_reference = |block| Object::new(block).tag("type") == "tool_reference";
        result.is_some_and(|result| list(&result.value).any(is_reference))
    }

    fn is_valid_result(&self, result: &Entry<'_>) -> bool {
        let value = &*result.value;
        let is_absent = || value == "null" && !Object::new(&result.tool.template).has("content");
        is_string(value) || value == "[]" || is_typed_block_list(value) || is_absent()
    }

    /// The API joins consecutive messages of one role.
    fn ends_turn(&self, _: &[Entry<'_>], _: usize, _: usize) -> bool {
        false
    }

    fn apply_early_rules(&self, export: &mut Export<'_>) {
        rules::remove_declined_blocks(export);
    }

    fn apply_final_rules(&self, export: &mut Export<'_>) {
        rules::apply_final_rules(export);
    }
}

impl Anthropic {
    /// `response` has the message's `stop_reason`, if any.
    fn parse_object<'a>(
        &self,
        parser: &mut Parser<'a>,
        message: Object<'a>,
        response: &Object<'_>,
    ) -> Result {
        let role = parser.parse_role(&message)?;
        let content = parser.begin_message(message, "content")?;
        let start = parser.count_calls();
        let mut first_undeclined = start;
        parser.parse_blocks(role, ("content", content), true, |parser, text, block| {
            match (block.tag("type"), role) {
                ("tool_use", _) => {
                    parser.add_call(role, text, self.open_call(block), CallOptions::default())?
                }
                ("tool_result", _) => {
                    let status = block.tag("status");
                    let options = ResultOptions {
                        is_error: block.value("is_error") == "true" || status == "failed",
                        is_progress: status == "running",
                        ..ResultOptions::default()
                    };
                    parser.add_result(self.open_result(block), options);
                }
                ("thinking" | "redacted_thinking", Role::Assistant) => {
                    parser.add_thinking(text, &[])
                }
                ("fallback", _) => {
                    parser.deny_calls(first_undeclined, "The model that made it then declined.");
                    first_undeclined = parser.count_calls();
                    parser.add_content(role, text, &[]);
                }
                _ => parser.add_content(role, text, &[]),
            }
            Ok(())
        })?;
        parser.deny_unless_complete(start, response, "stop_reason", &["tool_use", "end_turn"]);
        Ok(())
    }
}

/// The role of the message, if `document` is only a message's `content`.
fn infer_role(document: &str) -> Option<Role> {
    let first = Object::new(list(document).next()?);
    match first.tag("type") {
        _ if first.has("role") => None,
        "" => None,
        "tool_result" | "image" | "document" => Some(Role::User),
        _ => Some(Role::Assistant),
    }
}
