//! Google Gemini's `generateContent`. The API accepts each key in camel case and in snake case.

use std::borrow::Cow;

use crate::event::excerpt;
use crate::formats::ChangeKind;
use crate::formats::change::Report;
use crate::formats::entry::{Entry, Export, Kind, Repairs, Role};
use crate::formats::fields::ToolFields;
use crate::formats::object::{Object, is_array, is_object, is_string, list, with_member};
use crate::formats::parser::{CallOptions, Parser, Result, ResultOptions};
use crate::formats::part::{BlockInfo, Media, Payload};
use crate::formats::provider::{Provider, Schema};
use crate::formats::rules::{BLANK_TEXT, echo_name};
use crate::formats::text::{lossy, quoted};

const CALL_KEYS: [&str; 2] = ["functionCall", "function_call"];
const RESULT_KEYS: [&str; 2] = ["functionResponse", "function_response"];
const MEDIA_KEYS: [&str; 4] = ["inlineData", "inline_data", "fileData", "file_data"];
const OTHER_PART_KEYS: [&str; 9] = [
    "text",
    "executableCode",
    "executable_code",
    "codeExecutionResult",
    "code_execution_result",
    "toolCall",
    "tool_call",
    "toolResponse",
    "tool_response",
];
const SIGNATURE_KEYS: [&str; 2] = ["thoughtSignature", "thought_signature"];

/// Gemini 3 requires a signature on a reply's first call. Google documents this value for calls
/// that another model made.
const PLACEHOLDER_SIGNATURE: &str = r#""skip_thought_signature_validator""#;

static SCHEMA: Schema = Schema {
    messages_key: "contents",
    system_keys: &["systemInstruction", "system_instruction"],
    has_top_level_system: true,
    content_key: "parts",
    optional_content_keys: &[],
    converted_keys: &[CALL_KEYS[0], CALL_KEYS[1], RESULT_KEYS[0], RESULT_KEYS[1]],
    has_typed_blocks: false,
    has_text_arguments: false,
    has_error_flag: true,
    has_media_results: false,
    has_single_result_message: true,
    has_optional_ids: true,
    has_signed_thinking: false,
    name_limits: Some(("_-.:", 128)),
};

pub(super) struct Gemini;

impl Provider for Gemini {
    fn get_schema(&self) -> &'static Schema {
        &SCHEMA
    }

    fn claims_document(&self, top: &Object<'_>) -> bool {
        top.has("contents") || top.has("candidates")
    }

    fn claims_message(&self, message: &Object<'_>) -> bool {
        let first_part = list(message.value("parts")).next().map(Object::new);
        first_part.is_some_and(|it| self.claims_block(&it) || it.has("text") && !it.has("type"))
    }

    fn claims_block(&self, part: &Object<'_>) -> bool {
        let keys = [&CALL_KEYS[..], &RESULT_KEYS, &MEDIA_KEYS, &SIGNATURE_KEYS];
        !part.has("type") && keys.iter().any(|keys| part.find_key(keys).is_some())
    }

    fn accepts_block(&self, part: &Object<'_>) -> bool {
        part.has("text")
    }

    fn parse_reply<'a>(
        &self,
        parser: &mut Parser<'a>,
        document: &'a str,
        top: &Object<'a>,
    ) -> Result<bool> {
        let first = Object::new(list(document).next().unwrap_or_default());
        if first.has("candidates") {
            return Err(parser
                .error("it is an array of responses or stream chunks; pass one whole response"));
        }
        let is_part = |text| {
            let part = Object::new(text);
            self.claims_block(&part) || part.find_key(&OTHER_PART_KEYS).is_some()
        };
        if !first.has("role") && !first.has("parts") && list(document).any(is_part) {
            let is_user = first.find_key(&RESULT_KEYS).or(first.find_key(&MEDIA_KEYS)).is_some();
            let mut content = Object::default();
            content.set("role", if is_user { r#""user""# } else { r#""model""# });
            content.set("parts", document);
            return self.parse_object(parser, content).map(|()| true);
        }
        let candidate = match list(top.value("candidates")).next() {
            Some(candidate) => Object::new(candidate),
            None if top
                .find_key(&["candidates", "promptFeedback", "prompt_feedback"])
                .is_some() =>
            {
                return Err(parser.error("the response has no candidate; its prompt was blocked"));
            }
            None if !top.has("role") && is_object(top.value("content")) => top.clone(),
            None => return Ok(false),
        };
        let (start, mut content) = (parser.count_calls(), candidate.object("content"));
        parser.location.key = "candidates[0].content";
        if content.get("parts").is_some() {
            content.set("role", r#""model""#);
            self.parse_object(parser, content)?;
        }
        match candidate.find_key(&["finishReason", "finish_reason"]) {
            Some(key) => parser.deny_unless_complete(start, &candidate, key, &["STOP"]),
            // Google omits the reason until the model has stopped.
            None => {
                parser.deny_calls(start, "Its reply was not completed: it has no finishReason.")
            }
        }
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
        let mut content = Object::new(value);
        let parts = content.take("parts");
        if !is_string(value) && !is_array(parts) && !is_object(parts) {
            return Err(parser.error(r#"expected a string, or an object with "parts""#));
        }
        parser.message_template = is_object(value).then(|| content.text());
        parser.add_request_member(Role::System, key, if is_string(value) { value } else { parts });
        Ok(())
    }

    fn get_call_fields(&self, call: &Object<'_>) -> ToolFields {
        ToolFields::nested(call.find_key(&CALL_KEYS).unwrap_or(CALL_KEYS[0]), "id", "args")
    }

    fn get_result_fields(&self, result: &Object<'_>) -> ToolFields {
        ToolFields::nested(
            result.find_key(&RESULT_KEYS).unwrap_or(RESULT_KEYS[0]),
            "id",
            "response",
        )
    }

    fn build_call_template(&self, name: &str) -> String {
        format!(r#"{{"functionCall":{{"name":{name}}}}}"#)
    }

    fn build_result_template(&self, result: &Entry<'_>) -> Cow<'static, str> {
        format!(r#"{{"functionResponse":{{"name":{}}}}}"#, quoted(&result.tool.name)).into()
    }

    /// Without an id, a result before a call is not known to be that call's.
    fn can_answer(&self, _: &Entry<'_>, result: &Entry<'_>) -> bool {
        !matches!(&*result.tool.id, "null" | "\"\"")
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

    fn describe_block<'a>(&self, part: &Object<'a>) -> Option<BlockInfo<'a>> {
        let Some(key) = part.find_key(&MEDIA_KEYS) else {
            return Some(BlockInfo {
                other_keys: &SIGNATURE_KEYS,
                ..BlockInfo::text(part, &["text"])?
            });
        };
        let blob = part.object(key);
        let get = |keys: &[&'static str]| blob.find_key(keys).and_then(|key| blob.string(key));
        let media_type = get(&["mimeType", "mime_type"]).map(lossy).unwrap_or_default();
        // Only Google can read an uploaded file.
        let is_public = |uri: &&str| !uri.contains("generativelanguage.googleapis.com");
        let location = blob.string("data").or(get(&["fileUri", "file_uri"]).filter(is_public));
        let name = get(&["displayName", "display_name"]);
        let media = location.map(|location| Media::new(location, &media_type).into_file(name));
        let blob_keys = &[
            "data",
            "mimeType",
            "mime_type",
            "fileUri",
            "file_uri",
            "displayName",
            "display_name",
        ];
        BlockInfo::media(media, &MEDIA_KEYS, blob_keys)
    }

    fn get_thinking_text(&self, part: &Object<'_>) -> Option<String> {
        Some(lossy(part.string("text").filter(|_| part.value("thought") == "true")?).into())
    }

    fn decode_result(&self, result: &Entry<'_>) -> Option<String> {
        let response = Object::new(&result.value);
        let mut members = response.members();
        Some(match (members.next(), members.next()) {
            (Some(("output" | "error", value)), None) => value.into(),
            _ => result.value.to_string(),
        })
    }

    fn encode_media(&self, media: &Media<'_>, _: usize) -> Option<String> {
        let media_type = (!media.media_type.is_empty()).then(|| quoted(&media.media_type))?;
        Some(match media.get_data() {
            Some(data) => format!(r#"{{"inlineData":{{"mimeType":{media_type},"data":{data}}}}}"#),
            None => format!(
                r#"{{"fileData":{{"mimeType":{media_type},"fileUri":{}}}}}"#,
                media.to_url()
            ),
        })
    }

    fn encode_result(&self, result: &mut Entry<'_>, payload: Payload) {
        let key = if result.tool.is_error { "error" } else { "output" };
        result.value = format!(r#"{{"{key}":{}}}"#, payload.into_json(str::to_owned)).into();
    }

    fn encode_system(&self, entries: &[Entry<'_>], content: &str) -> String {
        match entries {
            [only] if only.is_native() && only.message.is_empty() => only.value.to_string(),
            [only] if only.is_native() => with_member(&only.message, "parts", &only.value),
            _ => with_member(&entries[0].message, "parts", content),
        }
    }

    fn joins_group(&self, previous: &Entry<'_>, entry: &Entry<'_>) -> bool {
        entry.is_continuation()
            || !entry.is_native() && (entry.kind == Kind::Result) == (previous.kind == Kind::Result)
    }

    fn get_role_name(&self, entry: &Entry<'_>) -> &'static str {
        if entry.role == Role::Assistant { r#""model""# } else { r#""user""# }
    }

    fn is_valid_call_id(&self, _: &str, _: bool) -> bool {
        true
    }

    fn has_valid_arguments(&self, call: &Entry<'_>) -> bool {
        is_object(&call.value) || call.value == "null"
    }

    fn is_valid_result(&self, result: &Entry<'_>) -> bool {
        is_object(&result.value)
    }

    fn apply_early_rules(&self, export: &mut Export<'_>) {
        export.remove_empty_messages(|_| false);
    }

    fn apply_final_rules(&self, export: &mut Export<'_>) {
        if !export.entries.iter().all(Entry::is_native) {
            export.remove_invalid_blocks(|entry, part| {
                (!entry.is_native() && part.value("text") == "\"\"").then_some(BLANK_TEXT)
            });
            export.move_system_messages(SCHEMA.system_keys[0], false);
            add_placeholder_signatures(export);
        }
        ensure_user_turn_before_calls(export);
    }
}

impl Gemini {
    fn parse_object<'a>(&self, parser: &mut Parser<'a>, content: Object<'a>) -> Result {
        let role = match content.tag("role") {
            "model" => Role::Assistant,
            "" if !self.claims_message(&content) && content.value("parts") != "[]" => {
                return Err(
                    parser.error(r#"a message must have a "role", or "parts" of a known kind"#)
                );
            }
            "" | "user" | "function" | "tool" => Role::User,
            role => return Err(parser.error(format!("unknown role {:?}", excerpt(role)))),
        };
        let parts = parser.begin_message(content, "parts")?;
        parser.parse_blocks(role, ("parts", parts), false, |parser, text, part| {
            if let Some(key) = part.find_key(&CALL_KEYS) {
                let (call, start) = (part.object(key), parser.count_calls());
                let is_partial =
                    ["willContinue", "will_continue"].iter().any(|it| call.value(it) == "true")
                        || call.find_key(&["partialArgs", "partial_args"]).is_some();
                parser.add_call(role, text, self.open_call(part), CallOptions::default())?;
                if is_partial {
                    parser.deny_calls(start, "Its arguments are only a part of a stream.");
                }
            } else if let Some(key) = part.find_key(&RESULT_KEYS) {
                if !is_object(part.value(key)) {
                    return Err(parser.error(format!("{key:?} must be an object")));
                }
                let result = self.open_result(part);
                let is_error =
                    Object::new(result.get(result.fields.payload)).get("error").is_some();
                parser.add_result(
                    result,
                    ResultOptions { is_error, is_id_optional: true, ..ResultOptions::default() },
                );
            } else if role == Role::Assistant && part.value("thought") == "true" {
                parser.add_thinking(text, &[]);
            } else {
                parser.add_content(role, text, &[]);
            }
            Ok(())
        })
    }
}

fn add_placeholder_signatures(export: &mut Export<'_>) {
    for message in export.entries.chunk_by_mut(|a, b| a.group == b.group) {
        if let Some(call) =
            message.iter_mut().find(|it| it.kind == Kind::Call).filter(|it| !it.is_native())
        {
            call.tool.template =
                with_member(&call.tool.template, SIGNATURE_KEYS[0], PLACEHOLDER_SIGNATURE).into();
        }
    }
}

/// A turn with calls must follow a user's turn, or one of results.
fn ensure_user_turn_before_calls(export: &mut Export<'_>) {
    let start = export.entries.iter().take_while(|it| it.role == Role::System).count();
    let mut first_turn = export.entries[start..].iter().take_while(|it| it.role == Role::Assistant);
    if let Some(seq) = first_turn.find(|it| it.kind == Kind::Call).map(|it| it.seq) {
        let problem = "the conversation begins with a call";
        export.report.add(
            seq,
            ChangeKind::EmptyContent,
            problem,
            "a user's message added before it",
        );
        export.entries.insert(start, Entry::inserted(seq, "(no message)"));
    }
}
