//! Recognizes kinds of file that hold conversations and that keelog does not read.

use super::object::{Object, blocks, list};

/// How many messages are examined.
const MAX_MESSAGES: usize = 64;

/// The name of the unsupported kind that `document` is, if it is a known one.
pub(super) fn identify_unsupported(document: &str) -> Option<&'static str> {
    let top = Object::new(blocks(document).next()?);
    if top.has("sessionId") && top.has("projectHash") {
        return Some("a Gemini CLI session file");
    } else if top.has("mapping") && (top.has("current_node") || top.has("title")) {
        return Some("a ChatGPT data export");
    } else if top.has("chat_messages") {
        return Some("a Claude.ai data export");
    } else if list(top.value("conversations")).next().is_some_and(|it| Object::new(it).has("from"))
    {
        return Some("a ShareGPT data set");
    }
    let request = Object::new(document);
    let messages = blocks(request.get("messages").unwrap_or(document));
    messages.take(MAX_MESSAGES).find_map(|message| identify_message(&Object::new(message)))
}

fn identify_message(message: &Object<'_>) -> Option<&'static str> {
    let has_typed_part = list(message.value("parts")).any(|part| Object::new(part).has("type"));
    let is_version_4_part = |text| {
        let part = Object::new(text);
        part.has("toolCallId") && (part.has("args") || part.has("result"))
    };
    let is_langchain_role = matches!(message.tag("type"), "human" | "ai");
    Some(if message.has("role") && (has_typed_part || message.has("toolInvocations")) {
        "a list of the AI SDK's UIMessage (convertToModelMessages makes it ai-sdk)"
    } else if list(message.value("content")).any(is_version_4_part) {
        "a list of the AI SDK 4's CoreMessage"
    } else if message.has("lc")
        || is_langchain_role && (message.has("data") || message.has("content"))
    {
        "a list of LangChain messages"
    } else if matches!(message.tag("kind"), "request" | "response") && message.has("parts") {
        "a list of Pydantic AI messages"
    } else if message.has("parentUuid") || message.tag("type") == "session_meta" {
        "an array of a session file's records (the file itself has one on each line)"
    } else if message.has("record_type") {
        "a Codex session file of the layout that has no \"payload\""
    } else {
        return None;
    })
}
