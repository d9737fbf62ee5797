//! A format is accepted only on positive evidence.

use keelog::Json;
use keelog::formats::Format;
use serde_json::json;

use crate::support::{data_dir, lines};

#[test]
fn no_format_reads_the_conversations_of_another() {
    for actual in Format::ALL {
        for request in lines(&data_dir().join(format!("{actual}.jsonl"))) {
            let bare = ["messages", "input", "contents"].iter().find_map(|key| request.get(key));
            for conversation in [request.borrowed(), bare.unwrap()] {
                let events = actual.events(&conversation, []).unwrap_or_default();
                if events.iter().any(|event| event.body.call_id().is_some()) {
                    assert_eq!(
                        Format::list_candidates(&conversation).unwrap(),
                        [actual],
                        "{conversation}"
                    );
                    assert_eq!(Format::detect(&conversation), Some(actual), "{conversation}");
                }
            }
        }
    }
}

#[test]
fn an_unsupported_kind_is_refused_by_name_in_every_format() {
    let part = json!({"type": "text", "text": "Hi"});
    let old_call = json!({"type": "tool-call", "toolCallId": "a", "toolName": "f", "args": {}});
    for (document, name) in [
        (json!([{"id": "1", "role": "user", "parts": [part]}]), "UIMessage"),
        (json!({"messages": [{"role": "user", "content": "Hi", "parts": [part]}]}), "UIMessage"),
        (json!([{"role": "assistant", "content": [old_call]}]), "CoreMessage"),
        (
            json!({"sessionId": "s", "projectHash": "h", "messages": [{"type": "user", "content": "Hi"}]}),
            "Gemini CLI",
        ),
        (json!([{"type": "human", "data": {"content": "Hi"}}]), "LangChain"),
        (
            json!([{"kind": "request", "parts": [{"part_kind": "user-prompt", "content": "Hi"}]}]),
            "Pydantic AI",
        ),
        (json!([{"type": "session_meta", "payload": {}}]), "session file's records"),
        (json!([{"title": "Chat", "mapping": {}}]), "ChatGPT"),
        (json!({"conversations": [{"from": "human", "value": "Hi"}]}), "ShareGPT"),
    ] {
        let document = Json::encode(&document).unwrap();
        for format in Format::ALL {
            let error = format.doctor(&document).expect_err(&format!("{format} read {document}"));
            assert!(error.to_string().contains(name), "{format}: {error}");
        }
    }
}

#[test]
fn text_under_an_unknown_key_is_never_removed_as_an_empty_message() {
    for message in [
        json!({"role": "user", "text": "Refund order 17"}),
        json!({"role": "assistant", "content": null, "body": ["Refunded."]}),
    ] {
        let conversation = Json::encode(&[message]).unwrap();
        assert!(
            Format::list_candidates(&conversation).unwrap_err().to_string().contains("unknown key")
        );
    }
}
