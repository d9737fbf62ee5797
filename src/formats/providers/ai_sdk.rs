//! `ModelMessage` of the Vercel AI SDK, version 5 and later.

use std::borrow::Cow;

use foldhash::HashSet;

use crate::formats::change::Report;
use crate::formats::entry::{Entry, Export, Kind, Repairs, Role};
use crate::formats::fields::{Field, ToolFields};
use crate::formats::object::{
    Object, array, blocks, is_array, is_object, is_string, is_typed_block_list, list, strip_quotes,
    with_member,
};
use crate::formats::parser::{CallOptions, Parser, Result, ResultOptions};
use crate::formats::part::{Block, BlockInfo, Media, Part, Payload};
use crate::formats::provider::{Provider, Schema};
use crate::formats::rules::echo_name;
use crate::formats::text::{lossy, quoted};

static SCHEMA: Schema = Schema {
    messages_key: "messages",
    system_keys: &["instructions", "system"],
    has_top_level_system: true,
    content_key: "content",
    optional_content_keys: &[],
    converted_keys: &["toolName", "output", "reason"],
    has_typed_blocks: true,
    has_text_arguments: false,
    has_error_flag: true,
    has_media_results: true,
    has_single_result_message: false,
    has_optional_ids: false,
    has_signed_thinking: false,
    name_limits: None,
};

const CALL_FIELDS: ToolFields =
    ToolFields { name: Field::Top("toolName"), ..ToolFields::flat("toolCallId", "input") };

pub(super) struct AiSdk;

impl Provider for AiSdk {
    fn get_schema(&self) -> &'static Schema {
        &SCHEMA
    }

    fn claims_document(&self, top: &Object<'_>) -> bool {
        top.has("messages") && top.has("instructions")
    }

    fn claims_message(&self, message: &Object<'_>) -> bool {
        message.has("role") && message.has("providerOptions")
    }

    fn claims_block(&self, block: &Object<'_>) -> bool {
        match block.tag("type") {
            "" => false,
            "tool-call" | "tool-result" | "tool-approval-request" | "tool-approval-response" => {
                true
            }
            "reasoning" => block.has("text"),
            "image" => block.has("image"),
            "file" => block.has("mediaType"),
            _ => block.has("providerOptions"),
        }
    }

    /// Accepts a result of `generateText`, a step, its `response`, or an assistant's content.
    fn parse_reply<'a>(
        &self,
        parser: &mut Parser<'a>,
        document: &'a str,
        top: &Object<'a>,
    ) -> Result<bool> {
        let first = Object::new(list(document).next().unwrap_or_default());
        if first.has("type") && !first.has("role") {
            let is_result = matches!(first.tag("type"), "tool-result" | "tool-approval-response");
            let mut message = Object::default();
            message.set("role", if is_result { r#""tool""# } else { r#""assistant""# });
            message.set("content", document);
            return self.parse_object(parser, message).map(|()| true);
        }
        if !top.has("finishReason") {
            return Ok(false);
        }
        let start = parser.count_calls();
        let nested = || top.object("response").get("messages");
        match top
            .find_key(&["responseMessages", "messages"])
            .map(|key| top.value(key))
            .or_else(nested)
        {
            Some(messages) => self.parse_messages(parser, messages)?,
            None if top.has("role") => {
                let mut message = top.clone();
                message.retain(|key, _| key != "finishReason");
                self.parse_object(parser, message)?;
            }
            None => {
                return Err(parser.error(r#"a result must have "responseMessages" or "messages""#));
            }
        }
        // A language model's own result has the reason in an object.
        let reason = top.object("finishReason");
        let (holder, key) =
            if reason.has("unified") { (&reason, "unified") } else { (top, "finishReason") };
        parser.deny_unless_complete(start, holder, key, &["stop", "tool-calls"]);
        Ok(true)
    }

    fn parse_message<'a>(&self, parser: &mut Parser<'a>, text: &'a str) -> Result {
        self.parse_object(parser, parser.parse_object(text)?)
    }

    fn parse_system<'a>(
        &self,
        parser: &mut Parser<'a>,
        key: &'static str,
        value: &'a str,
    ) -> Result {
        let is_system_message = |text| {
            let message = Object::new(text);
            message.tag("role") == "system" && message.string("content").is_some()
        };
        if !is_string(value) && !blocks(value).all(is_system_message) {
            return Err(parser.error("expected a string, or one or more system messages"));
        }
        parser.add_request_member(Role::System, key, value);
        Ok(())
    }

    fn get_call_fields(&self, _: &Object<'_>) -> ToolFields {
        CALL_FIELDS
    }

    fn get_result_fields(&self, result: &Object<'_>) -> ToolFields {
        match get_output_type(result) {
            Some(_) => ToolFields {
                parent: Some("output"),
                payload: Field::Nested("value"),
                ..CALL_FIELDS
            },
            None => ToolFields { payload: Field::Top("output"), ..CALL_FIELDS },
        }
    }

    fn build_call_template(&self, name: &str) -> String {
        format!(r#"{{"type":"tool-call","toolCallId":0,"toolName":{name}}}"#)
    }

    fn build_result_template(&self, result: &Entry<'_>) -> Cow<'static, str> {
        let name = quoted(&result.tool.name);
        format!(r#"{{"type":"tool-result","toolCallId":0,"toolName":{name}}}"#).into()
    }

    fn adapt_result(
        &self,
        call: &mut Entry<'_>,
        result: &mut Entry<'_>,
        repairs: Repairs,
        report: &mut Report,
    ) {
        if result.is_native() && repairs != Repairs::None {
            echo_name(self, call, result, report);
        }
    }

    fn describe_block<'a>(&self, block: &Object<'a>) -> Option<BlockInfo<'a>> {
        let data = block.object("data");
        let location = match block.tag("type") {
            "text" => return BlockInfo::text(block, &["text"]),
            "image" if block.has("image") => block.string("image"),
            "file" | "media" | "file-data" | "image-data" if block.has("mediaType") => {
                block.string("data").or(data.string("data")).or(data.string("url"))
            }
            "file-url" | "image-url" => block.string("url"),
            _ => return None,
        };
        let media_type = lossy(block.string("mediaType").unwrap_or(r#""""#));
        let is_image = block.tag("type").starts_with("image") || media_type.starts_with("image");
        let media_type = if media_type.ends_with('*') { "" } else { &media_type };
        let part = location.map(|location| match Media::new(location, media_type) {
            media if is_image => media.into_image(None),
            media => media.into_file(block.string("filename")),
        });
        let part = part.or_else(|| data.string("text").map(|text| Part::Text(text.into())));
        let keys = &["image", "data", "url", "mediaType", "filename"];
        let info = BlockInfo::media(part, keys, &["data", "url", "text", "reference"])?;
        Some(BlockInfo { is_provider_specific: info.part.is_none(), ..info })
    }

    fn get_thinking_text(&self, block: &Object<'_>) -> Option<String> {
        Some(lossy(block.string("text").filter(|_| block.tag("type") == "reasoning")?).into())
    }

    fn decode_result(&self, result: &Entry<'_>) -> Option<String> {
        let template = Object::new(&result.tool.template);
        match get_output_type(&template) {
            Some("content") => None,
            Some("execution-denied") if result.value == "null" => {
                let reason = template.object("output").string("reason");
                Some(reason.map_or_else(|| quoted("Tool execution denied."), String::from))
            }
            _ => Some(result.value.to_string()),
        }
    }

    fn encode_media(&self, media: &Media<'_>, _: usize) -> Option<String> {
        let default_type = if media.is_image { "image/*" } else { "application/octet-stream" };
        let media_type = if media.media_type.is_empty() { default_type } else { &media.media_type };
        let data = media.get_data().or_else(|| media.get_web_url())?;
        let name = media.file_name.as_ref().map(|name| format!(r#","filename":{}"#, quoted(name)));
        let (media_type, name) = (quoted(media_type), name.unwrap_or_default());
        Some(format!(r#"{{"type":"file","mediaType":{media_type},"data":{data}{name}}}"#))
    }

    fn encode_result(&self, result: &mut Entry<'_>, mut payload: Payload) {
        let output_type = match (&mut payload, result.tool.is_error) {
            (Payload::Value(value), false) => {
                if is_string(value) {
                    "text"
                } else {
                    "json"
                }
            }
            (Payload::Value(value), true) if is_string(value) => "error-text",
            (_, true) => "error-json",
            (Payload::Blocks(blocks), false) => {
                blocks.iter_mut().for_each(convert_to_result_block);
                "content"
            }
        };
        let output = format!(r#"{{"type":"{output_type}","value":0}}"#);
        result.tool.template = with_member(&result.tool.template, "output", &output).into();
        result.value = payload.into_json(|text| self.encode_text(Role::User, text)).into();
    }

    fn encode_system(&self, entries: &[Entry<'_>], _: &str) -> String {
        if let [only] = entries
            && (only.is_native() || is_string(&only.value))
        {
            return only.value.to_string();
        }
        array(entries.iter().flat_map(|entry| blocks(&entry.value)).map(|value| {
            let object = Object::new(value);
            match object.has("role") {
                true => value.into(),
                false => format!(
                    r#"{{"role":"system","content":{}}}"#,
                    object.get("text").unwrap_or(value)
                ),
            }
        }))
    }

    fn joins_group(&self, previous: &Entry<'_>, entry: &Entry<'_>) -> bool {
        entry.is_continuation()
            || !entry.is_native() && !(entry.is_message() && previous.is_message())
    }

    fn can_share_message(&self, a: &Entry<'_>, b: &Entry<'_>) -> bool {
        is_in_tool_message(a) == is_in_tool_message(b)
    }

    fn get_role_name(&self, entry: &Entry<'_>) -> &'static str {
        if is_in_tool_message(entry) { r#""tool""# } else { entry.role.as_json() }
    }

    fn is_valid_call_id(&self, _: &str, _: bool) -> bool {
        true
    }

    fn has_valid_arguments(&self, _: &Entry<'_>) -> bool {
        true
    }

    fn is_valid_result(&self, result: &Entry<'_>) -> bool {
        let (value, template) = (&*result.value, Object::new(&result.tool.template));
        match get_output_type(&template) {
            Some("text" | "error-text") => is_string(value),
            Some("content") => value == "[]" || is_typed_block_list(value),
            Some("execution-denied") => value == "null",
            Some(_) => value != "null" || template.object("output").has("value"),
            None => false,
        }
    }

    fn apply_early_rules(&self, export: &mut Export<'_>) {
        export.remove_empty_messages(|_| false);
        allow_pending_approvals(export);
    }

    /// By default the SDK rejects a system message in `messages`.
    fn apply_final_rules(&self, export: &mut Export<'_>) {
        export.move_system_messages("instructions", false);
    }
}

impl AiSdk {
    fn parse_object<'a>(&self, parser: &mut Parser<'a>, message: Object<'a>) -> Result {
        let is_tool = message.tag("role") == "tool";
        let role = if is_tool { Role::User } else { parser.parse_role(&message)? };
        if is_tool && !is_array(message.value("content")) {
            return Err(parser.error("the content of a tool message must be an array of parts"));
        }
        let content = parser.begin_message(message, "content")?;
        let unapproved_ids = find_unapproved_ids(content);
        parser.parse_blocks(role, ("content", content), true, |parser, text, part| {
            let id = part.value("toolCallId");
            match part.tag("type") {
                "tool-call" if part.has("args") && !part.has("input") => {
                    return Err(parser.error(r#"a tool call must have "input", and not "args""#));
                }
                "tool-call" if part.value("providerExecuted") == "true" => {
                    parser.hosted_call_ids.insert(id);
                    parser.add_content(role, text, &[]);
                }
                "tool-call" => {
                    parser.hosted_call_ids.remove(id);
                    let flag = unapproved_ids.contains(id).then_some("approval");
                    let options = CallOptions { flag, ..CallOptions::default() };
                    parser.add_call(role, text, self.open_call(part), options)?;
                }
                "tool-result" if part.has("result") && !part.has("output") => {
                    return Err(
                        parser.error(r#"a tool result must have "output", and not "result""#)
                    );
                }
                "tool-result" if role == Role::User && !is_tool => {
                    return Err(parser.error("a tool result must be in a tool message"));
                }
                "tool-result"
                    if !parser.hosted_call_ids.contains(id)
                        && (is_tool || parser.has_open_call(id)) =>
                {
                    let output_type = get_output_type(&part).unwrap_or_default();
                    let is_error =
                        output_type.starts_with("error") || output_type == "execution-denied";
                    let options = ResultOptions { is_error, ..ResultOptions::default() };
                    parser.add_result(self.open_result(part), options);
                }
                "reasoning" | "reasoning-file" if role == Role::Assistant => {
                    parser.add_thinking(text, &[])
                }
                _ if is_tool => parser.add_content(role, text, &[("tool_message", "true")]),
                _ => parser.add_content(role, text, &[]),
            }
            Ok(())
        })
    }
}

/// The SDK runs or denies a call of the last reply once the call's approval response is added.
fn allow_pending_approvals(export: &mut Export<'_>) {
    let is_answer =
        |it: &Entry<'_>| it.is_detached || it.kind == Kind::Result && it.tool.partner.is_some();
    let end = export.entries.iter().rposition(|it| !is_answer(it)).map_or(0, |index| index + 1);
    let reply = export.entries[..end].chunk_by_mut(|a, b| a.group == b.group).next_back();
    let mut ids = HashSet::default();
    for call in reply.into_iter().flatten().filter(|it| it.kind == Kind::Call && it.is_native()) {
        // A call whose id is replaced loses its approval request.
        let keeps_id = !strip_quotes(&call.tool.id).is_empty() && ids.insert(call.tool.id.clone());
        call.tool.may_be_open = call.tool.needs_approval && keeps_id;
    }
}

/// The JSON ids of the calls in `content` that have a request for a person's approval.
fn find_unapproved_ids(content: &str) -> HashSet<&str> {
    const REQUEST: &str = "tool-approval-request";
    let parts = list(if content.contains(REQUEST) { content } else { "" }).map(Object::new);
    parts.filter(|part| part.tag("type") == REQUEST).map(|part| part.value("toolCallId")).collect()
}

/// `None` if `output` is not one of the SDK's wrappers.
fn get_output_type<'a>(result: &Object<'a>) -> Option<&'a str> {
    const TYPES: [&str; 6] =
        ["text", "json", "error-text", "error-json", "content", "execution-denied"];
    let output = is_object(result.value("output")).then(|| result.object("output"))?;
    let is_known = |key| matches!(key, "type" | "value" | "reason" | "providerOptions");
    Some(output.tag("type"))
        .filter(|it| TYPES.contains(it) && output.members().all(|it| is_known(it.0)))
}

fn is_in_tool_message(entry: &Entry<'_>) -> bool {
    entry.kind == Kind::Result || entry.is_detached
}

/// In a result, a `file` part needs a `URL` object, so JSON uses `file-url` and `file-data`.
fn convert_to_result_block(block: &mut Block) {
    let Block::Encoded(text) = block else { return };
    let mut part = Object::new(text);
    let Some(data) = part.string("data") else { return };
    let is_image = part.tag("mediaType").starts_with("image");
    if data.contains(':') {
        let block_type = if is_image { "image-url" } else { "file-url" };
        *text = format!(r#"{{"type":"{block_type}","url":{data}}}"#);
    } else {
        part.set("type", if is_image { r#""image-data""# } else { r#""file-data""# });
        *text = part.text();
    }
}
