//! Rules of single providers, which `doctor`, export and conversion share.

use keelog::Json;
use keelog::formats::ChangeKind::{self, *};
use keelog::formats::Format::{
    self, AiSdk, Anthropic, Bedrock, Gemini, OpenaiChat, OpenaiResponses,
};
use serde_json::{Value, json};

/// Asserts the kinds of the findings, and returns the repaired conversation.
#[track_caller]
fn repair(format: Format, conversation: Value, expected: &[ChangeKind]) -> Value {
    let diagnosis = format.doctor(&Json::encode(&conversation).unwrap()).unwrap();
    assert_eq!(diagnosis.findings.iter().map(|it| it.kind).collect::<Vec<_>>(), expected);
    assert_eq!(format.doctor(&diagnosis.mended).unwrap().findings, []);
    diagnosis.mended.decode().unwrap()
}

fn user(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

fn assistant(content: impl Into<Value>) -> Value {
    json!({"role": "assistant", "content": content.into()})
}

#[test]
fn openai_ids_and_names_are_within_its_limits() {
    let chat = |id: &str, name| {
        let call = json!({"id": id, "function": {"name": name, "arguments": ""}});
        json!([{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": id, "content": ""}])
    };
    let long_id = format!("call_{}", "x".repeat(36));
    assert_eq!(repair(OpenaiChat, chat(&long_id, "a.b"), &[BadName; 2]), chat("call_2_1", "a_b"));
    repair(OpenaiChat, chat(&long_id[..40], "f"), &[]);

    let items = |id: &str| json!([{"type": "custom_tool_call", "call_id": id, "name": "f", "input": ""}, {"type": "custom_tool_call_output", "call_id": id, "output": ""}]);
    repair(OpenaiResponses, items(&"x".repeat(64)), &[]);
    let mut invalid = items(&"x".repeat(65));
    invalid[0]["id"] = "fc_1".into();
    assert_eq!(repair(OpenaiResponses, invalid, &[BadName; 2]), items("call_2_1"));
}

#[test]
fn an_empty_call_array_is_removed_except_for_mistral() {
    let mut message = json!({"role": "assistant", "content": "Hi", "tool_calls": []});
    assert_eq!(repair(OpenaiChat, json!([message]), &[EmptyContent]), json!([assistant("Hi")]));
    message["prefix"] = false.into();
    repair(OpenaiChat, json!([message]), &[]);
}

#[test]
fn keys_that_an_sdk_adds_are_removed() {
    let text = json!({"type": "output_text", "text": "parsed"});
    let parsed = json!({"type": "output_text", "text": "parsed", "parsed": null});
    assert_eq!(
        repair(OpenaiResponses, json!([assistant([parsed])]), &[NoCounterpart]),
        json!([assistant([text])])
    );
    let parsed = json!({"type": "text", "text": "{}", "parsed_output": {}});
    assert_eq!(
        repair(Anthropic, json!([assistant([parsed])]), &[NoCounterpart])[0]["content"][0],
        json!({"type": "text", "text": "{}"})
    );
}

#[test]
fn responses_items_that_need_an_answer_get_one() {
    let request = json!({"type": "mcp_approval_request", "id": "mcpr_1"});
    repair(OpenaiResponses, json!([request]), &[]);
    let declined =
        json!({"type": "mcp_approval_response", "approval_request_id": "mcpr_1", "approve": false});
    assert_eq!(
        repair(OpenaiResponses, json!([request, user("Hi")]), &[MissingResult]),
        json!([request, declined, user("Hi")])
    );

    let computer = json!({"type": "computer_call", "id": "cu_1", "call_id": "a", "action": {}});
    let broken = json!([{"type": "reasoning", "id": "rs_1"}, computer]);
    let repaired = repair(OpenaiResponses, broken, &[DanglingReasoning, BadResult, MissingResult]);
    assert_eq!(
        [&repaired[0]["type"], &repaired[1]["type"]],
        ["function_call", "function_call_output"]
    );
    repair(
        OpenaiResponses,
        json!([{"type": "function_call_output", "name": "notify", "output": "x"}]),
        &[],
    );
}

#[test]
fn anthropic_server_calls_and_media_are_validated() {
    let search = json!({"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}});
    repair(Anthropic, json!([user("Go"), assistant([search.clone()])]), &[]);
    let interrupted = json!([user("Go"), assistant([search]), user("Stop")]);
    assert_eq!(repair(Anthropic, interrupted, &[MissingResult]), json!([user("Go"), user("Stop")]));

    let text = json!({"type": "text", "text": "Look"});
    let image = json!({"type": "image", "source": {"type": "base64", "media_type": "image/bmp", "data": "Qk0="}});
    assert_eq!(
        repair(Anthropic, json!([user([image, text.clone()])]), &[NoCounterpart]),
        json!([user([text])])
    );
}

#[test]
fn an_anthropic_id_may_repeat_only_in_a_tool_search() {
    let build = |content: Value| {
        let call = assistant([json!({"type": "tool_use", "id": "a", "name": "f", "input": {}})]);
        let result = |content| {
            user([json!({"type": "tool_result", "tool_use_id": "a", "content": content})])
        };
        json!([call, result(json!("A")), call, result(content)])
    };
    assert_eq!(
        repair(Anthropic, build(json!("B")), &[BadName])[3]["content"][0]["tool_use_id"],
        "call_4_1"
    );
    repair(Anthropic, build(json!([{"type": "tool_reference", "tool_name": "g"}])), &[]);
}

#[test]
fn gemini_results_are_objects_in_one_message() {
    let call = |name| json!({"functionCall": {"name": name}});
    let result =
        |name, response: Value| json!({"functionResponse": {"name": name, "response": response}});
    let content = |role, parts: &[Value]| json!({"role": role, "parts": parts});
    let calls = content("model", &[call("f"), call("g")]);
    let broken = json!([
        calls,
        content("user", &[result("g", json!({}))]),
        content("user", &[result("f", json!("F"))])
    ]);
    let expected = json!([
        content("user", &[json!({"text": "(no message)"})]),
        calls,
        content("user", &[result("f", json!({"output": "F"})), result("g", json!({}))]),
    ]);
    assert_eq!(repair(Gemini, broken, &[EmptyContent, MisplacedResult, BadResult]), expected);
}

#[test]
fn bedrock_results_are_blocks_and_errors_have_text() {
    let call = |id| json!({"toolUse": {"toolUseId": id, "name": "f", "input": {}}});
    let result = |id, content: Value, status| json!({"toolResult": {"toolUseId": id, "content": content, "status": status}});
    let broken = json!([
        assistant([call("a"), call("b")]),
        user([result("a", json!("A"), "success"), result("b", json!([{"text": ""}]), "error")])
    ]);
    let failed = json!([{"text": "The tool failed, and gave no message."}]);
    let expected =
        user([result("a", json!([{"text": "A"}]), "success"), result("b", failed, "error")]);
    assert_eq!(repair(Bedrock, broken, &[BadResult, EmptyContent, EmptyContent])[1], expected);
}

#[test]
fn an_ai_sdk_output_has_its_wrapper_and_its_tool_name() {
    let call =
        assistant([json!({"type": "tool-call", "toolCallId": "a", "toolName": "f", "input": {}})]);
    let broken = json!([call, {"role": "tool", "content": [{"type": "tool-result", "toolCallId": "a", "output": {"ok": true}}]}]);
    let expected = json!({"type": "tool-result", "toolCallId": "a", "toolName": "f", "output": {"type": "json", "value": {"ok": true}}});
    assert_eq!(repair(AiSdk, broken, &[BadName, BadResult])[1]["content"][0], expected);
}
