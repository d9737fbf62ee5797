//! OpenAI Responses.

mod call_types;
mod pairing;
mod rules;

use std::borrow::Cow;

use call_types::{CallType, FUNCTION_OUTPUT};

use crate::formats::calls::ResultKey;
use crate::formats::change::Report;
use crate::formats::entry::{Entry, Export, Kind, Repairs, Role};
use crate::formats::fields::{Field, ToolFields};
use crate::formats::object::{Object, is_array, is_string, is_typed_block_list, list};
use crate::formats::parser::{CallOptions, Parser, Result, ResultOptions};
use crate::formats::part::{BlockInfo, Media};
use crate::formats::provider::{Provider, Schema};
use crate::formats::text::{lossy, quoted};

static SCHEMA: Schema = Schema {
    messages_key: "input",
    system_keys: &["instructions"],
    has_top_level_system: false,
    content_key: "content",
    optional_content_keys: &[],
    converted_keys: &["call_id", "namespace"],
    has_typed_blocks: true,
    has_text_arguments: true,
    has_error_flag: false,
    has_media_results: true,
    has_single_result_message: false,
    has_optional_ids: false,
    has_signed_thinking: false,
    name_limits: Some(("_-", 128)),
};

pub(super) struct OpenaiResponses;

impl Provider for OpenaiResponses {
    fn get_schema(&self) -> &'static Schema {
        &SCHEMA
    }

    fn claims_document(&self, top: &Object<'_>) -> bool {
        !top.has("type")
            && !top.has("messages")
            && (top.has("input") || is_array(top.value("output")))
    }

    fn claims_message(&self, item: &Object<'_>) -> bool {
        match item.tag("type") {
            "message" => item.has("role") && !item.has("stop_reason"),
            "reasoning" => !item.has("text"),
            "item_reference" | "compaction" | "program" => {
                item.has("id") || item.has("encrypted_content")
            }
            name => {
                ["_call", "_output"].iter().any(|it| name.ends_with(it)) || name.starts_with("mcp_")
            }
        }
    }

    fn claims_block(&self, block: &Object<'_>) -> bool {
        matches!(block.tag("type"), "input_text" | "output_text" | "input_image" | "input_file")
    }

    fn accepts_block(&self, block: &Object<'_>) -> bool {
        block.tag("type") == "input_audio"
    }

    fn parse_reply<'a>(
        &self,
        parser: &mut Parser<'a>,
        document: &'a str,
        top: &Object<'a>,
    ) -> Result<bool> {
        let start = parser.count_calls();
        if is_array(document) {
            self.parse_items(parser, document)?;
            deny_refused_calls(parser, start, document);
            return Ok(true);
        }
        if top.has("role") || top.has("type") || !top.has("output") {
            return Ok(false);
        }
        (parser.location.key, parser.is_complete_reply) =
            ("output", top.tag("status") == "completed");
        self.parse_items(parser, top.value("output"))?;
        if top.get("status").is_some() {
            parser.deny_unless_complete(start, top, "status", &["completed"]);
        }
        deny_refused_calls(parser, start, top.value("output"));
        Ok(true)
    }

    fn parse_messages<'a>(&self, parser: &mut Parser<'a>, items: &'a str) -> Result {
        if is_string(items) {
            parser.add_request_member(Role::User, "input", items);
            return Ok(());
        }
        // Unknown item types are kept, so any array of objects would otherwise be accepted.
        let is_evidence = |text| {
            let item = Object::new(text);
            item.has("role") || self.claims_message(&item)
        };
        let is_bare_array = parser.is_conversation && parser.location.key.is_empty();
        if is_bare_array && items != "[]" && !list(items).any(is_evidence) {
            return Err(parser.error("not understood: no element is a message, a call or a result"));
        }
        self.parse_items(parser, items)
    }

    fn parse_message<'a>(&self, parser: &mut Parser<'a>, text: &'a str) -> Result {
        let item = parser.parse_object(text)?;
        match (item.tag("type"), CallType::find(&item)) {
            (name, Some(call_type)) if name == call_type.call => {
                self.parse_call(parser, text, item, call_type)?;
            }
            (_, Some(call_type)) => self.parse_output(parser, text, item, call_type),
            ("reasoning", _) => parser.add_thinking(text, &[("item", "true")]),
            // An item reference may omit its type.
            ("", _) if item.has("id") && !item.has("role") => add_item(parser, &item, text),
            ("" | "message", _) => {
                let role = parser.parse_role(&item)?;
                let content = parser.begin_message(item, "content")?;
                parser.parse_content(role, content)?;
            }
            _ => add_item(parser, &item, text),
        }
        Ok(())
    }

    fn get_call_fields(&self, call: &Object<'_>) -> ToolFields {
        let key = match CallType::find(call) {
            _ if call.get("actions").is_some() => Some("actions"),
            Some(call_type) => call_type.arguments_key,
            None => Some("arguments"),
        };
        ToolFields {
            payload: key.map_or(Field::Absent, Field::Top),
            ..ToolFields::flat("call_id", "")
        }
    }

    fn get_result_fields(&self, result: &Object<'_>) -> ToolFields {
        match result.tag("type") {
            "local_shell_call_output" if !result.has("call_id") => ToolFields::flat("id", "output"),
            "tool_search_output" => ToolFields::flat("call_id", "tools"),
            _ => ToolFields::flat("call_id", "output"),
        }
    }

    fn build_call_template(&self, name: &str) -> String {
        format!(r#"{{"type":"function_call","call_id":0,"name":{name}}}"#)
    }

    fn build_result_template(&self, _: &Entry<'_>) -> Cow<'static, str> {
        r#"{"type":"function_call_output"}"#.into()
    }

    fn can_answer(&self, call: &Entry<'_>, result: &Entry<'_>) -> bool {
        let get_name = |entry| pairing::get_call_type(entry).map(|it| it.call);
        get_name(call) == get_name(result)
    }

    fn adapt_result(
        &self,
        call: &mut Entry<'_>,
        result: &mut Entry<'_>,
        repairs: Repairs,
        report: &mut Report,
    ) {
        if repairs != Repairs::None || !result.is_native() {
            pairing::adapt_result(call, result, report);
        }
    }

    fn describe_block<'a>(&self, block: &Object<'a>) -> Option<BlockInfo<'a>> {
        match block.tag("type") {
            "input_text" | "output_text" => BlockInfo::text(block, &["text"]),
            FUNCTION_OUTPUT if block.get("call_id").is_none() => {
                BlockInfo::text(block, &["output"])
            }
            name @ ("input_image" | "computer_screenshot") => {
                let url = block.string("image_url");
                let part = url.map(|url| Media::new(url, "").into_image(block.string("detail")));
                let info = BlockInfo::media(part, &["image_url", "detail"], &["file_id"])?;
                Some(BlockInfo { is_provider_specific: name == "input_image", ..info })
            }
            "input_file" => {
                let data = block.string("file_data").or(block.string("file_url"));
                let part = data.map(|it| Media::new(it, "").into_file(block.string("filename")));
                BlockInfo::media(
                    part,
                    &["file_data", "file_url", "filename"],
                    &["file_id", "detail"],
                )
            }
            _ => None,
        }
    }

    fn get_thinking_text(&self, block: &Object<'_>) -> Option<String> {
        let parts = list(block.value("summary")).chain(list(block.value("content")));
        let texts = parts.map(|part| lossy(Object::new(part).value("text")));
        (self.is_signed_thinking(block) && !block.has("text"))
            .then(|| texts.collect::<Vec<_>>().join("\n"))
    }

    fn is_signed_thinking(&self, block: &Object<'_>) -> bool {
        block.tag("type") == "reasoning"
    }

    fn encode_text(&self, role: Role, text: &str) -> String {
        let prefix = match role {
            Role::Assistant => r#"{"type":"output_text","annotations":[],"text":"#,
            _ => r#"{"type":"input_text","text":"#,
        };
        [prefix, text, "}"].concat()
    }

    fn encode_media(&self, media: &Media<'_>, _: usize) -> Option<String> {
        if media.is_image {
            let url = media.to_web_or_data_url()?;
            let detail = quoted(media.detail.as_deref().unwrap_or("auto"));
            return Some(format!(
                r#"{{"type":"input_image","image_url":{url},"detail":{detail}}}"#
            ));
        }
        Some(match media.to_named_document() {
            Some((name, data)) => {
                format!(r#"{{"type":"input_file","filename":{name},"file_data":{data}}}"#)
            }
            None => format!(r#"{{"type":"input_file","file_url":{}}}"#, media.get_web_url()?),
        })
    }

    fn joins_group(&self, previous: &Entry<'_>, entry: &Entry<'_>) -> bool {
        entry.is_continuation() && entry.is_message() && previous.is_message()
    }

    fn is_standalone(&self, entry: &Entry<'_>) -> bool {
        !entry.is_message()
    }

    fn is_valid_call_id(&self, id: &str, _: bool) -> bool {
        id.len() <= 64
    }

    fn has_valid_arguments(&self, call: &Entry<'_>) -> bool {
        is_string(&call.value) || pairing::has_structured_payload(call)
    }

    fn is_valid_result(&self, result: &Entry<'_>) -> bool {
        is_string(&result.value)
            || result.value == "[]"
            || is_typed_block_list(&result.value)
            || pairing::has_structured_payload(result)
    }

    /// OpenAI accepts its own reply in any order. Other servers reject a message among calls.
    fn ends_turn(&self, entries: &[Entry<'_>], _: usize, index: usize) -> bool {
        let is_interruption = |entry: &Entry<'_>| {
            entry.role == Role::Assistant
                && entry.is_message()
                && !rules::get_item_id(entry).starts_with("msg_")
        };
        if entries[index].kind != Kind::Thinking {
            return is_interruption(&entries[index]);
        }
        // The first of several reasoning items decides for all.
        let mut rest = entries[index..].iter().filter(|it| it.kind != Kind::Thinking);
        entries[index - 1].kind != Kind::Thinking && rest.next().is_some_and(is_interruption)
    }

    fn accepts_orphans(&self, request: &Object<'_>, entries: &[Entry<'_>]) -> bool {
        let is_reference = |entry: &Entry<'_>| {
            entry.is_item
                && entry.kind == Kind::Content
                && matches!(Object::new(&entry.value).tag("type"), "" | "item_reference")
        };
        request.find_key(&["previous_response_id", "conversation"]).is_some()
            || entries.iter().any(is_reference)
    }

    fn apply_early_rules(&self, export: &mut Export<'_>) {
        export.remove_empty_messages(|_| false);
        export.remove_client_key("parsed_arguments");
        export.remove_client_key("parsed");
        if export.repairs == Repairs::All {
            pairing::convert_unanswered_structured_calls(export);
        }
        rules::remove_invalid_item_ids(export);
    }

    fn apply_final_rules(&self, export: &mut Export<'_>) {
        if export.repairs == Repairs::All {
            rules::decline_abandoned_approvals(export);
        }
    }
}

impl OpenaiResponses {
    fn parse_items<'a>(&self, parser: &mut Parser<'a>, items: &'a str) -> Result {
        parser.parse_messages(items, |parser, item| self.parse_message(parser, item))
    }

    fn parse_call<'a>(
        &self,
        parser: &mut Parser<'a>,
        text: &'a str,
        item: Object<'a>,
        call_type: &'static CallType,
    ) -> Result {
        if call_type.is_hosted(&item) {
            parser.hosted_call_ids.insert(item.value("call_id"));
            add_item(parser, &item, text);
            return Ok(());
        }
        let is_function = call_type.has_content_result();
        let options = CallOptions {
            default_tool: call_type.call.strip_suffix("_call").filter(|_| !is_function),
            namespace: item.string("namespace"),
            result_types: call_type.results,
            flag: (item.value("async") == "true").then_some("async"),
        };
        // A complete shell call can have the status `in_progress`.
        let status = item.tag("status");
        let is_partial = status == "in_progress" && is_function && !parser.is_complete_reply;
        let start = parser.count_calls();
        parser.add_call(Role::Assistant, text, self.open_call(item), options)?;
        if is_partial || status == "incomplete" {
            parser.deny_calls(start, &format!("Its status is {status:?}."));
        }
        Ok(())
    }

    fn parse_output<'a>(
        &self,
        parser: &mut Parser<'a>,
        text: &'a str,
        item: Object<'a>,
        call_type: &CallType,
    ) {
        let (id, result_type) = (item.value("call_id"), item.tag("type"));
        let key = ResultKey { id, tool: "", result_type, is_id_optional: false };
        // A response holds only the outputs that the provider produced.
        let may_be_hosted = parser.hosted_call_ids.contains(id)
            || parser.location.key == "output" && !call_type.has_content_result();
        let is_notification =
            result_type == FUNCTION_OUTPUT && id == "null" && item.get("name").is_some();
        if call_type.is_hosted(&item)
            || (may_be_hosted || is_notification) && parser.calls.find_open(key).is_none()
        {
            return add_item(parser, &item, text);
        }
        let is_error = item.tag("status") == "failed";
        let options = ResultOptions { is_error, result_type, ..ResultOptions::default() };
        parser.add_result(self.open_result(item), options);
    }
}

/// Adds an item that needs no pairing, such as a tool that the provider ran.
fn add_item<'a>(parser: &mut Parser<'a>, item: &Object<'_>, text: &'a str) {
    let role = match (item.tag("role"), item.tag("type")) {
        ("system" | "developer", _) => Role::System,
        ("user", _) | (_, "mcp_approval_response" | "compaction_trigger" | FUNCTION_OUTPUT) => {
            Role::User
        }
        _ => Role::Assistant,
    };
    parser.add_content(role, text, &[("item", "true")]);
}

/// Denies the calls from index `start` on if `items` has a refusal after its last user message.
fn deny_refused_calls(parser: &mut Parser<'_>, start: usize, items: &str) {
    let is_refusal = |block: &str| Object::new(block).tag("type") == "refusal";
    let update_refusal = |has_refusal: bool, item: Object<'_>| {
        item.tag("role") != "user" && (has_refusal || list(item.value("content")).any(is_refusal))
    };
    if parser.count_calls() > start && list(items).map(Object::new).fold(false, update_refusal) {
        parser.deny_calls(start, "Its reply is a refusal.");
    }
}
