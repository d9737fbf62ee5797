//! From one provider to another, and from the plain API to each.

use keelog::formats::Format::{
    self, AiSdk, Anthropic, Bedrock, Gemini, OpenaiChat, OpenaiResponses,
};
use keelog::{Json, Mode};
use serde_json::{Value, json};

use crate::support::{accepted, new_log};

fn convert(from: Format, conversation: &Value, to: Format) -> (Value, Vec<String>) {
    let conversation = Json::encode(conversation).unwrap();
    let request = to.request(&from.session("s", &conversation).unwrap());
    (accepted(to, &request), request.changes.into_iter().map(|it| it.problem).collect())
}

/// One conversation, in each format.
fn build_conversation(format: Format) -> Value {
    let (image, pdf) = ("data:image/png;base64,AAAA", "data:application/pdf;base64,BBBB");
    match format {
        OpenaiChat => json!({"messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [
                {"type": "text", "text": "Look"},
                {"type": "image_url", "image_url": {"url": image}},
                {"type": "file", "file": {"filename": "document.pdf", "file_data": pdf}}]},
            {"role": "assistant", "content": "Looking", "tool_calls": [
                {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{\"n\":1}"}}]},
            {"role": "tool", "tool_call_id": "a", "content": "A"},
            {"role": "assistant", "content": "Seen"}]}),
        OpenaiResponses => json!({"input": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [
                {"type": "input_text", "text": "Look"},
                {"type": "input_image", "image_url": image, "detail": "auto"},
                {"type": "input_file", "filename": "document.pdf", "file_data": pdf}]},
            {"role": "assistant", "content": "Looking"},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{\"n\":1}"},
            {"type": "function_call_output", "call_id": "a", "output": "A"},
            {"role": "assistant", "content": "Seen"}]}),
        Gemini => json!({"systemInstruction": {"parts": [{"text": "Be brief."}]}, "contents": [
            {"role": "user", "parts": [
                {"text": "Look"},
                {"inlineData": {"mimeType": "image/png", "data": "AAAA"}},
                {"inlineData": {"mimeType": "application/pdf", "data": "BBBB"}}]},
            {"role": "model", "parts": [
                {"text": "Looking"},
                {"functionCall": {"id": "a", "name": "f", "args": {"n": 1}}}]},
            {"role": "user", "parts": [{"functionResponse": {"id": "a", "name": "f", "response": {"output": "A"}}}]},
            {"role": "model", "parts": [{"text": "Seen"}]}]}),
        Bedrock => json!({"system": [{"text": "Be brief."}], "messages": [
            {"role": "user", "content": [
                {"text": "Look"},
                {"image": {"format": "png", "source": {"bytes": "AAAA"}}},
                {"document": {"name": "document-2", "format": "pdf", "source": {"bytes": "BBBB"}}}]},
            {"role": "assistant", "content": [
                {"text": "Looking"},
                {"toolUse": {"toolUseId": "a", "name": "f", "input": {"n": 1}}}]},
            {"role": "user", "content": [{"toolResult": {"toolUseId": "a", "content": [{"text": "A"}]}}]},
            {"role": "assistant", "content": [{"text": "Seen"}]}]}),
        AiSdk => json!({"instructions": "Be brief.", "messages": [
            {"role": "user", "content": [
                {"type": "text", "text": "Look"},
                {"type": "file", "mediaType": "image/png", "data": "AAAA"},
                {"type": "file", "mediaType": "application/pdf", "data": "BBBB"}]},
            {"role": "assistant", "content": [
                {"type": "text", "text": "Looking"},
                {"type": "tool-call", "toolCallId": "a", "toolName": "f", "input": {"n": 1}}]},
            {"role": "tool", "content": [
                {"type": "tool-result", "toolCallId": "a", "toolName": "f", "output": {"type": "text", "value": "A"}}]},
            {"role": "assistant", "content": "Seen"}]}),
        _ => json!({"system": "Be brief.", "messages": [
            {"role": "user", "content": [
                {"type": "text", "text": "Look"},
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
                {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "BBBB"}}]},
            {"role": "assistant", "content": [
                {"type": "text", "text": "Looking"},
                {"type": "tool_use", "id": "a", "name": "f", "input": {"n": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "A"}]},
            {"role": "assistant", "content": "Seen"}]}),
    }
}

#[test]
fn text_images_files_calls_and_results_convert_in_every_direction() {
    for (from, to) in Format::ALL.into_iter().flat_map(|from| Format::ALL.map(|to| (from, to))) {
        let mut expected = build_conversation(to);
        if (from, to) == (OpenaiResponses, OpenaiChat) {
            expected["messages"][1]["content"][1]["image_url"]["detail"] = "auto".into();
        }
        if to == AiSdk && matches!(from, OpenaiChat | OpenaiResponses) {
            expected["messages"][0]["content"][2]["filename"] = "document.pdf".into();
        }
        if to == Gemini && from != Gemini {
            expected["contents"][1]["parts"][1]["thoughtSignature"] =
                "skip_thought_signature_validator".into();
        }
        assert_eq!(
            convert(from, &build_conversation(from), to),
            (expected, vec![]),
            "{from} to {to}"
        );
    }
}

#[test]
fn what_has_no_counterpart_is_reported() {
    let source = json!({"model": "claude", "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Go", "cache_control": {"type": "ephemeral"}}]},
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "Hm", "signature": "s"},
            {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
            {"type": "text", "text": "Done"}]}]});
    let (request, problems) = convert(Anthropic, &source, OpenaiChat);
    let messages =
        json!([{"role": "user", "content": "Go"}, {"role": "assistant", "content": "Done"}]);
    assert_eq!(request, json!({"messages": messages}));
    assert_eq!(problems.len(), 4);
    for (problem, lost) in
        problems.iter().zip(["model", "cache_control", "reasoning", "server_tool_use"])
    {
        assert!(problem.contains(lost), "{problem}");
    }
}

#[test]
fn an_image_in_a_result_follows_all_the_results_in_chat() {
    let call = |id| json!({"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"});
    let output = |id, output: Value| json!({"type": "function_call_output", "call_id": id, "output": output});
    let image = json!([{"type": "input_image", "image_url": "https://example.com/a.png"}]);
    let source = json!([call("a"), call("b"), output("a", image), output("b", json!("B"))]);
    let (request, problems) = convert(OpenaiResponses, &source, OpenaiChat);
    assert_eq!(request["messages"][2]["content"], "B");
    assert_eq!(
        request["messages"][3]["content"][1]["image_url"]["url"],
        "https://example.com/a.png"
    );
    assert_eq!(problems.len(), 1);
}

#[test]
fn broken_arguments_reach_anthropic_whole() {
    for (arguments, input) in [
        (r#"{"n":"#, json!({"arguments": r#"{"n":"#})),
        ("", json!({})),
        (r#"{"s": "\ud83d"}"#, json!({"s": "\u{fffd}"})),
    ] {
        let source =
            json!([{"type": "function_call", "call_id": "a", "name": "f", "arguments": arguments}]);
        assert_eq!(
            convert(OpenaiResponses, &source, Anthropic).0["messages"][0]["content"][0]["input"],
            input
        );
    }
}

#[test]
fn text_after_a_call_reaches_anthropic_before_it() {
    let call = json!({"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"});
    let source = json!([call, {"role": "assistant", "content": "Waiting"}]);
    let reply = &convert(OpenaiResponses, &source, Anthropic).0["messages"][0]["content"];
    assert_eq!([&reply[0]["type"], &reply[1]["type"]], ["text", "tool_use"]);
}

#[test]
fn plain_history_exports_to_every_format() {
    let (_dir, log) = new_log();
    let run = log.session("s").unwrap().start_run().unwrap();
    run.system_message("Be brief.").unwrap();
    run.user_message(json!({"order": 17})).unwrap();
    run.thinking("Unsigned").unwrap();
    run.assistant_message("Looking").unwrap();
    let slow = run.dispatch("c1", "orders.get", 17, Mode::ReplaySafe).unwrap();
    let quick = run.dispatch("c1", "list", json!({"all": true}), Mode::ReplaySafe).unwrap();
    quick.respond(json!([{"type": "file", "name": "a.txt"}])).unwrap();
    run.user_message("Hurry").unwrap();
    slow.fail("timeout").unwrap();
    run.system_message("Apologise.").unwrap();
    run.reply("Sorry.").unwrap();

    let requests = Format::ALL.map(|it| accepted(it, &run.history_as(it).unwrap()));
    let text = |text| json!({"type": "text", "text": text});
    let expected = json!({"system": "Be brief.", "messages": [
        {"role": "user", "content": r#"{"order":17}"#},
        {"role": "assistant", "content": [
            text("Looking"),
            {"type": "tool_use", "id": "c1", "name": "orders_get", "input": {"arguments": 17}},
            {"type": "tool_use", "id": "call_8_1", "name": "list", "input": {"all": true}}]},
        {"role": "user", "content": [
            {"type": "tool_result", "tool_use_id": "call_8_1", "content": r#"[{"name":"a.txt","type":"file"}]"#},
            {"type": "tool_result", "tool_use_id": "c1", "content": "timeout", "is_error": true},
            text("Hurry")]},
        {"role": "user", "content": "Apologise."},
        {"role": "assistant", "content": "Sorry."}]});
    assert_eq!(requests[2], expected);
    assert_eq!(requests[0]["messages"][2]["content"], "Looking");
    assert_eq!(
        requests[0]["messages"][2]["tool_calls"][1]["function"]["arguments"],
        r#"{"all":true}"#
    );
    assert_eq!(requests[1]["input"][6]["output"], "timeout");
}

#[test]
fn data_that_looks_like_a_block_stays_whole() {
    for data in [
        json!({"type": "text", "text": "x", "status": "failed", "output": "lost"}),
        json!([{"type": "text", "text": "x", "title": "lost"}]),
        json!({"type": "file", "file": {"file_url": "https://example.com/a.pdf", "size": "lost"}}),
    ] {
        let (_dir, log) = new_log();
        let run = log.session("s").unwrap().start_run().unwrap();
        run.dispatch("c1", "f", json!({}), Mode::ReplaySafe).unwrap().respond(&data).unwrap();
        for format in Format::ALL {
            let request = accepted(format, &run.history_as(format).unwrap()).to_string();
            let has_json_results = matches!(format, Gemini | AiSdk);
            let expected = if has_json_results { data.clone() } else { data.to_string().into() };
            assert!(request.contains(&expected.to_string()), "{request}");
        }
        assert!(keelog::formats::readable(&Json::encode(&data).unwrap()).contains("lost"));
    }
}

fn answered(result: Value) -> Value {
    let call = json!({"type": "tool_use", "id": "a", "name": "f", "input": {}});
    json!([{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}])
}

#[test]
fn the_other_keys_of_a_providers_block_are_reported() {
    let content = json!([{"type": "text", "text": "x", "output": 0}]);
    let source = answered(json!({"type": "tool_result", "tool_use_id": "a", "content": content}));
    assert_eq!(
        convert(Anthropic, &source, OpenaiChat).1,
        ["openai-chat cannot take the key \"output\""]
    );
}

#[test]
fn an_empty_error_does_not_read_as_success() {
    for content in [json!(""), json!(null), json!([]), json!([{"type": "text", "text": " "}])] {
        let source = answered(
            json!({"type": "tool_result", "tool_use_id": "a", "is_error": true, "content": content}),
        );
        let failed = "The tool failed, and gave no message.";
        assert_eq!(convert(Anthropic, &source, OpenaiChat).0["messages"][1]["content"], failed);
        assert_eq!(convert(Anthropic, &source, OpenaiResponses).0["input"][1]["output"], failed);
    }
}

#[test]
fn a_file_goes_only_where_it_is_taken() {
    let said = |block| json!([{"role": "user", "content": [block]}]);
    let data = |data| said(json!({"type": "file", "file": {"filename": "a", "file_data": data}}));
    for (given, sent) in [("UEsD", "UEsD"), ("JVBERi0x", "data:application/pdf;base64,JVBERi0x")] {
        assert_eq!(
            convert(OpenaiChat, &data(given), OpenaiResponses).0["input"],
            said(json!({"type": "input_file", "filename": "a", "file_data": sent}))
        );
    }
    let link = |url| said(json!({"type": "input_file", "file_url": url}));
    for (from, source, is_taken) in [
        (OpenaiChat, data("JVBERi0x"), true),
        (OpenaiChat, data("httpUEsD"), false),
        (OpenaiResponses, link("https://example.com/a.PDF?v=1"), true),
        (OpenaiResponses, link("https://example.com/a.docx"), false),
    ] {
        let (request, problems) = convert(from, &source, Anthropic);
        let is_there = request["messages"][0]["content"][0]["type"] == "document";
        assert_eq!((is_there, problems.is_empty()), (is_taken, is_taken), "{source}");
    }
}
