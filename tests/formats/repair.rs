//! Each fault that a provider refuses: where the doctor finds it, and what becomes of it.

use keelog::formats::ChangeKind::{self, *};
use keelog::formats::Format::{self, Anthropic, OpenaiChat, OpenaiResponses};
use keelog::{CallStatus, Json};
use serde_json::{Value, json};

use crate::checker;

#[track_caller]
fn assert_repair(format: Format, broken: Value, findings: &[(&str, ChangeKind)], repaired: Value) {
    let diagnosis = format.doctor(&Json::encode(&broken).unwrap()).unwrap();
    let found: Vec<_> = diagnosis.findings.iter().map(|it| (&*it.path, it.kind)).collect();
    assert_eq!(found, findings);
    assert_eq!(diagnosis.mended.decode::<Value>().unwrap(), repaired);
    let check = |it: Value| {
        let request = if it.is_array() { json!({"messages": it, "input": it}) } else { it };
        checker::check(format.as_str(), &request.to_string())
    };
    assert!(check(broken).is_err());
    assert_eq!(check(repaired), Ok(()));
}

fn get_unknown_text() -> &'static str {
    CallStatus::Indeterminate.standard_text()
}

fn user(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

fn assistant(content: impl Into<Value>) -> Value {
    json!({"role": "assistant", "content": content.into()})
}

fn calls(ids: &[&str]) -> Value {
    let call =
        |id| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": "{"}});
    json!({"role": "assistant", "tool_calls": ids.iter().map(call).collect::<Vec<_>>()})
}

fn tool(id: &str, content: impl Into<Value>) -> Value {
    json!({"role": "tool", "tool_call_id": id, "content": content.into()})
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn tool_use(id: &str) -> Value {
    json!({"type": "tool_use", "id": id, "name": "f", "input": {}})
}

fn tool_result(id: &str, content: &str) -> Value {
    json!({"type": "tool_result", "tool_use_id": id, "content": content})
}

#[test]
fn a_missing_result_is_unknown_and_a_reused_id_does_not_answer_it() {
    assert_repair(
        OpenaiChat,
        json!([calls(&["a"]), user("Well?"), calls(&["a"]), tool("a", "second")]),
        &[("[0].tool_calls[0]", MissingResult)],
        json!([
            calls(&["a"]),
            tool("a", get_unknown_text()),
            user("Well?"),
            calls(&["a"]),
            tool("a", "second")
        ]),
    );
}

#[test]
fn late_and_early_results_move_to_their_calls() {
    assert_repair(
        OpenaiChat,
        json!([
            calls(&["a", "b"]),
            tool("b", "B"),
            user("Well?"),
            tool("c", "C"),
            calls(&["c"]),
            tool("a", "A")
        ]),
        &[("[3]", MisplacedResult), ("[5]", MisplacedResult)],
        json!([
            calls(&["a", "b"]),
            tool("b", "B"),
            tool("a", "A"),
            user("Well?"),
            calls(&["c"]),
            tool("c", "C")
        ]),
    );
    assert_repair(
        Anthropic,
        json!([assistant([tool_use("a")]), user([text("Here"), tool_result("a", "A")])]),
        &[("[1].content[1]", MisplacedResult)],
        json!([assistant([tool_use("a")]), user([tool_result("a", "A"), text("Here")])]),
    );
}

#[test]
fn a_result_that_no_call_waits_for_keeps_its_text_unless_it_repeats() {
    let orphan = user([text("The result of the earlier tool call \"x\":"), text("X")]);
    let further = user([text("A further result of the earlier tool call \"a\":"), text("B")]);
    assert_repair(
        OpenaiChat,
        json!([tool("x", "X"), calls(&["a"]), tool("a", "A"), tool("a", "A"), tool("a", "B")]),
        &[("[0]", OrphanResult), ("[3]", DuplicateResult), ("[4]", DuplicateResult)],
        json!([orphan, calls(&["a"]), tool("a", "A"), further]),
    );
}

#[test]
fn a_result_may_answer_a_call_that_the_provider_stores() {
    let output = json!({"type": "function_call_output", "call_id": "a", "output": "A"});
    let request =
        Json::encode(&json!({"previous_response_id": "resp_1", "input": [output]})).unwrap();
    assert_eq!(OpenaiResponses.doctor(&request).unwrap().findings, []);
}

#[test]
fn an_early_result_does_not_answer_a_call_of_another_type() {
    let broken = json!([
        {"type": "custom_tool_call_output", "call_id": "a", "output": "A"},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": ""},
    ]);
    let findings = OpenaiResponses.doctor(&Json::encode(&broken).unwrap()).unwrap().findings;
    assert!(findings.iter().map(|it| it.kind).eq([OrphanResult, MissingResult]), "{findings:?}");
}

#[test]
fn ids_that_clash_or_are_malformed_are_replaced() {
    assert_repair(
        OpenaiChat,
        json!([calls(&["a", "a"]), tool("a", "1"), tool("a", "2")]),
        &[("[0].tool_calls[1]", BadName)],
        json!([calls(&["a", "call_3_1"]), tool("a", "1"), tool("call_3_1", "2")]),
    );
    assert_repair(
        Anthropic,
        json!([assistant([tool_use("f.g:0")]), user([tool_result("f.g:0", "A")])]),
        &[("[0].content[0]", BadName)],
        json!([assistant([tool_use("call_2_1")]), user([tool_result("call_2_1", "A")])]),
    );
}

#[test]
fn payloads_get_the_shape_that_the_provider_takes() {
    let call = |args: Value| json!({"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": args}}]});
    assert_repair(
        OpenaiChat,
        json!([call(json!({"n": 1})), tool("a", json!({"ok": true})), assistant(())]),
        &[("[0].tool_calls[0]", BadArguments), ("[1]", BadResult), ("[2]", EmptyContent)],
        json!([call(json!(r#"{"n":1}"#)), tool("a", r#"{"ok":true}"#)]),
    );
}

#[test]
fn anthropic_gets_no_blank_text_and_no_thinking_that_it_would_refuse() {
    let thinking =
        |signature| json!({"type": "thinking", "thinking": "Hm", "signature": signature});
    let error = |content| json!({"type": "tool_result", "tool_use_id": "a", "is_error": true, "content": content});
    assert_repair(
        Anthropic,
        json!([
            user("Go"),
            assistant([thinking(""), thinking("s"), text(" \n"), tool_use("a")]),
            user([error("")]),
            assistant([thinking("s"), text("")]),
            user("Again"),
        ]),
        &[
            ("[1].content[0]", UnsignedThinking),
            ("[1].content[2]", EmptyContent),
            ("[2].content[0]", EmptyContent),
            ("[3].content[0]", DanglingReasoning),
            ("[3].content[1]", EmptyContent),
        ],
        json!([
            user("Go"),
            assistant([thinking("s"), tool_use("a")]),
            user([error("The tool failed, and gave no message.")]),
            user("Again"),
        ]),
    );
}

#[test]
fn anthropic_gets_its_system_prompt_at_the_top_and_a_reply_without_its_usage() {
    let reply = json!({"id": "msg_1", "type": "message", "role": "assistant", "content": "Hi", "stop_reason": "end_turn", "usage": {}});
    assert_repair(
        Anthropic,
        json!([{"role": "system", "content": "Be brief."}, user("Go"), reply]),
        &[("[0]", MisplacedSystem), ("[2]", NoCounterpart)],
        json!({"system": "Be brief.", "messages": [user("Go"), assistant("Hi")]}),
    );
}

#[test]
fn reasoning_and_its_item_go_together() {
    let reasoning = json!({"type": "reasoning", "id": "rs_1", "summary": []});
    let mut call = json!({"type": "function_call", "call_id": "a", "name": "f", "arguments": ""});
    let (bare, output) =
        (call.clone(), json!({"type": "function_call_output", "call_id": "a", "output": ""}));
    call["id"] = "fc_1".into();
    assert_repair(
        OpenaiResponses,
        json!([reasoning, assistant("Edited"), call, output]),
        &[("[0]", DanglingReasoning), ("[2]", DanglingReasoning)],
        json!([assistant("Edited"), bare, output]),
    );
}

#[test]
fn only_lone_surrogates_are_replaced() {
    let message = |text| format!(r#"[{{"role":"user","content":"{text}"}}]"#);
    for (broken, repaired) in [
        (r"\ud83d", r"\ufffd"),
        (r"\uDE00\uD83D\uDE00\uD83Dx", r"\ufffd\uD83D\uDE00\ufffdx"),
        (r"\\ud83d \\\ud83d\\ude00", r"\\ud83d \\\ufffd\\ude00"),
    ] {
        let diagnosis = OpenaiChat.doctor(&Json::parse(&message(broken)).unwrap()).unwrap();
        assert_eq!(diagnosis.mended.text(), message(repaired));
        assert_eq!(diagnosis.findings[0].kind, LoneSurrogate);
    }
}

#[test]
fn what_is_not_the_format_is_named_with_its_path() {
    for (format, document, message) in [
        (
            OpenaiChat,
            json!({"messages": [user("Hi"), assistant([tool_use("a")])]}),
            "messages[1].content[0]: this block belongs to the format anthropic",
        ),
        (Anthropic, json!([calls(&["a"])]), "[0]: only an assistant in openai-chat"),
        (OpenaiResponses, json!({"messages": []}), "expected an object with \"input\""),
        (OpenaiChat, json!([{"role": "robot"}]), "unknown role \"robot\""),
        (Anthropic, json!({"messages": [user(5)]}), "content must be a string or an array"),
    ] {
        let error = format.doctor(&Json::encode(&document).unwrap()).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

fn diagnose(format: Format, broken: Value) -> (Vec<ChangeKind>, Value) {
    let diagnosis = format.doctor(&Json::encode(&broken).unwrap()).unwrap();
    (diagnosis.findings.iter().map(|it| it.kind).collect(), diagnosis.mended.decode().unwrap())
}

#[test]
fn ids_that_are_no_names_still_tell_calls_apart() {
    let long = "x".repeat(600);
    for (a, b) in [(format!("{long}a"), format!("{long}b")), ("a\n".into(), "b\n".into())] {
        let valid = json!([calls(&[&a, &b]), tool(&b, "B"), tool(&a, "A")]);
        assert_eq!(diagnose(OpenaiChat, valid.clone()), (vec![], valid));
    }
    let nameless = json!({"role": "tool", "content": "X"});
    let (kinds, _) = diagnose(OpenaiChat, json!([calls(&["call"]), nameless]));
    assert_eq!(kinds, [MissingResult, OrphanResult]);

    let call = |name| json!({"function": {"name": name, "arguments": ""}});
    let result = |name| json!({"role": "tool", "name": name, "content": name});
    let reply = json!({"role": "assistant", "tool_calls": [call("f"), call("g")]});
    let (_, repaired) = diagnose(OpenaiChat, json!([reply, result("g"), result("f")]));
    assert_eq!(repaired[1]["tool_call_id"], repaired[0]["tool_calls"][1]["id"]);
}

#[test]
fn a_result_in_the_assistants_message_is_found() {
    assert_repair(
        Anthropic,
        json!([assistant([tool_use("a"), tool_result("a", "A"), text("Done")])]),
        &[("[0].content[1]", MisplacedResult)],
        json!([
            assistant([tool_use("a")]),
            user([tool_result("a", "A")]),
            assistant([text("Done")])
        ]),
    );
}

#[test]
fn a_quoted_error_says_that_it_is_one() {
    let mut error = tool_result("a", "A");
    error["is_error"] = true.into();
    let (_, repaired) = diagnose(Anthropic, json!([user([error.clone()])]));
    assert_eq!(
        repaired[0]["content"][0],
        text("The result of the earlier tool call \"a\" is an error:")
    );
    let (_, repaired) = diagnose(
        Anthropic,
        json!([assistant([tool_use("a")]), user([tool_result("a", "A"), error])]),
    );
    assert_eq!(
        repaired[2]["content"][0],
        text("A further result of the earlier tool call \"a\" is an error:")
    );
}

#[test]
fn repair_leaves_no_trailing_space_and_no_empty_request() {
    for (spaced, path, trimmed) in [
        (json!("Hi \n"), "[1]", json!("Hi")),
        (json!([text("Hi ")]), "[1].content[0]", json!([text("Hi")])),
    ] {
        assert_repair(
            Anthropic,
            json!([user("Go"), assistant(spaced.clone()), user("")]),
            &[(path, TrailingSpace), ("[2]", EmptyContent)],
            json!([user("Go"), assistant(trimmed)]),
        );
        assert_eq!(diagnose(Anthropic, json!([user("Go"), assistant(spaced)])).0, []);
    }
    for format in [OpenaiChat, OpenaiResponses, Anthropic, Format::AiSdk] {
        let twice = [("[0]", EmptyContent); 2];
        assert_repair(format, json!([user(())]), &twice, json!([user("(no message)")]));
    }
}

#[test]
fn a_result_of_the_wrong_type_is_given_that_of_its_call() {
    let call = json!({"type": "custom_tool_call", "call_id": "a", "name": "f", "input": ""});
    let output = |name| json!({"type": name, "call_id": "a", "output": "A"});
    assert_repair(
        OpenaiResponses,
        json!([call, output("function_call_output")]),
        &[("[1]", BadResult)],
        json!([call, output("custom_tool_call_output")]),
    );
}

#[test]
fn a_repeated_id_parts_neither_reasoning_nor_its_item_alone() {
    let reasoning = |id| json!({"type": "reasoning", "id": id, "summary": []});
    let bare = json!({"type": "function_call", "call_id": "a", "name": "f", "arguments": ""});
    let call = |id: &str| {
        let mut call = bare.clone();
        call["id"] = id.into();
        call
    };
    let output = json!({"type": "function_call_output", "call_id": "a", "output": ""});
    for (rs, fc, kinds) in [
        ("rs_2", "fc_1", [DanglingReasoning, DuplicateItem]),
        ("rs_1", "fc_2", [DuplicateItem, DanglingReasoning]),
    ] {
        assert_repair(
            OpenaiResponses,
            json!([reasoning("rs_1"), call("fc_1"), output, reasoning(rs), call(fc), output]),
            &[("[3]", kinds[0]), ("[4]", kinds[1])],
            json!([reasoning("rs_1"), call("fc_1"), output, bare, output]),
        );
    }
}

#[test]
fn reasoning_with_no_id_goes_when_the_item_after_it_does() {
    let item = json!({"type": "from_the_future", "id": "fc_1"});
    assert_repair(
        OpenaiResponses,
        json!([item, {"type": "reasoning", "summary": []}, item]),
        &[("[1]", DanglingReasoning), ("[2]", DuplicateItem)],
        json!([item]),
    );
}
