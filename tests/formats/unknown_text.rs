//! A repair discards no text that keelog does not understand.

use keelog::Json;
use keelog::formats::Format::{self, Anthropic, Bedrock, Gemini, OpenaiChat, OpenaiResponses};
use serde_json::{Value, json};

#[track_caller]
fn repair_conversation(format: Format, conversation: &Value) -> Value {
    let repaired = format.doctor(&Json::encode(conversation).unwrap()).unwrap().mended;
    assert_eq!(format.doctor(&repaired).unwrap().findings, [], "{repaired}");
    repaired.decode().unwrap()
}

#[test]
fn a_removed_result_or_block_keeps_its_text() {
    let create_message = |block| json!({"role": "user", "content": [block]});
    for (format, message) in [
        (
            OpenaiChat,
            json!({"role": "tool", "tool_call_id": "a", "content": "", "log": "order 17"}),
        ),
        (
            OpenaiResponses,
            json!({"type": "function_call_output", "call_id": "a", "result": "order 17"}),
        ),
        (
            Anthropic,
            create_message(
                json!({"type": "tool_result", "tool_use_id": "a", "output": "order 17"}),
            ),
        ),
        (Anthropic, create_message(json!({"type": "text", "content": "order 17"}))),
        (Bedrock, create_message(json!({"text": " ", "note": "order 17"}))),
        (
            Bedrock,
            create_message(
                json!({"document": {"format": "rtf", "name": "a", "source": {"text": "order 17"}}}),
            ),
        ),
    ] {
        let repaired = repair_conversation(format, &json!([message]));
        assert!(repaired.to_string().contains("order 17"), "{message} became {repaired}");
    }
}

#[test]
fn a_quoted_result_keeps_its_media() {
    let image = json!({"inlineData": {"mimeType": "image/png", "data": "AAAA"}});
    let result = json!({"functionResponse": {"name": "f", "response": {}, "parts": [image]}});
    let repaired = repair_conversation(Gemini, &json!([{"role": "user", "parts": [result]}]));
    assert_eq!(repaired[0]["parts"][2], image);

    let image = json!({"image": {"format": "png", "source": {"bytes": "AAAA"}}});
    let result = json!({"toolResult": {"toolUseId": "a", "content": [image]}});
    let repaired = repair_conversation(Bedrock, &json!([{"role": "user", "content": [result]}]));
    assert_eq!(repaired[0]["content"][1], image);
}

#[test]
fn a_merge_that_would_discard_an_unknown_key_is_refused() {
    let annotated = json!({"role": "user", "note": "order 17", "content": [{"text": "Hi"}]});
    let other = json!({"role": "user", "content": [{"text": "Hello"}, {"text": ""}]});
    let error = Bedrock.doctor(&Json::encode(&[&other, &annotated]).unwrap()).unwrap_err();
    assert!(
        error.to_string().contains(r#"[1]: a repair would discard the unknown key "note""#),
        "{error}"
    );
    assert_eq!(repair_conversation(Bedrock, &json!([annotated, other]))[0]["note"], "order 17");
}
