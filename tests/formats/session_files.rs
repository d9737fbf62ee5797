//! The session files of Claude Code and Codex.

use keelog::formats::SessionFormat::{self, ClaudeCode, Codex};
use keelog::formats::{ChangeKind, SessionDiagnosis, readable};
use serde_json::{Value, json};

use crate::invariants::{check_session_file, parse_session_file};
use crate::support::data_dir;

fn load_records(format: SessionFormat) -> Vec<String> {
    let text = std::fs::read_to_string(data_dir().join(format!("{format}.jsonl"))).unwrap();
    text.lines().map(String::from).collect()
}

/// The text of each message and result of the live branch, and the tool of each call.
fn list_live_texts(format: SessionFormat, text: &str) -> Vec<String> {
    let (conversation, _) = parse_session_file(format, text).unwrap().read_conversation().unwrap();
    let events = format.get_message_format().session("s", &conversation).unwrap();
    assert!(keelog::plan(&events).outcome.is_ok(), "calls are not paired: {conversation}");
    let get_text = |event: keelog::Event<'_>| match event.body {
        keelog::Body::ToolCall { tool, .. } => Some(tool.into_owned()),
        keelog::Body::ToolResponse { result: content, .. }
        | keelog::Body::UserMessage { content }
        | keelog::Body::AssistantMessage { content, .. } => Some(readable(&content)),
        _ => None,
    };
    events.into_iter().filter_map(get_text).collect()
}

fn diagnose(format: SessionFormat, records: &[String]) -> SessionDiagnosis {
    parse_session_file(format, &records.join("\n")).unwrap().doctor().unwrap()
}

fn list_findings(diagnosis: &SessionDiagnosis) -> Vec<(u64, ChangeKind)> {
    diagnosis.findings.iter().map(|(line, finding)| (*line, finding.kind)).collect()
}

/// The records of the copy that are not in `records`.
fn list_changed_records(records: &[String], diagnosis: &SessionDiagnosis) -> Vec<Value> {
    let changed = diagnosis.repaired.lines().filter(|line| !records.iter().any(|it| it == line));
    changed.map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn the_live_branch_has_parallel_calls_and_no_abandoned_turn() {
    let end = ["shipped", "It has shipped.", "Refund it", "refund", "refunded", "Done."];
    let starts = [
        (ClaudeCode, &["Check order 17", "Checking.", "get_order", "get_policy", "30 days"][..]),
        (Codex, &["Check order 17", "get_order"]),
    ];
    for (format, start) in starts {
        let records = load_records(format);
        assert_eq!(list_live_texts(format, &records.join("\n")), [start, &end].concat());
        assert_eq!(diagnose(format, &records).findings, []);
    }
}

#[test]
fn a_claude_code_compaction_starts_the_branch_and_keeps_its_preserved_records() {
    let summary = json!({"type": "user", "uuid": "c2", "parentUuid": "c1", "isCompactSummary": true, "message": {"content": "Summary"}});
    let segment = json!({"headUuid": "a7", "tailUuid": "a8", "anchorUuid": "c2"});
    for (segment, expected) in
        [(json!(null), &["Summary"][..]), (segment, &["Summary", "refund", "refunded", "Done."])]
    {
        let boundary = json!({"type": "system", "uuid": "c1", "parentUuid": null, "logicalParentUuid": "a8", "compactMetadata": {"preservedSegment": segment}});
        let text = format!("{}\n{boundary}\n{summary}", load_records(ClaudeCode).join("\n"));
        assert_eq!(list_live_texts(ClaudeCode, &text), expected);
    }
}

#[test]
fn a_missing_claude_code_result_is_linked_into_the_branch() {
    let mut records = load_records(ClaudeCode);
    records.retain(|record| !record.contains("30 days"));
    let diagnosis = diagnose(ClaudeCode, &records);
    assert_eq!(list_findings(&diagnosis), [(6, ChangeKind::MissingResult)]);
    let [result, next] = list_changed_records(&records, &diagnosis).try_into().unwrap();
    assert_eq!((&result["parentUuid"], &result["sessionId"]), (&json!("r1"), &json!("s1")));
    assert_eq!(result["message"]["content"][0]["tool_use_id"], "t2");
    assert_eq!((&next["uuid"], &next["parentUuid"]), (&json!("a5"), &result["uuid"]));
    assert_eq!(diagnosis.repaired.lines().count(), records.len() + 1);
}

#[test]
fn the_children_of_a_removed_record_get_its_parent() {
    let records: Vec<_> =
        load_records(ClaudeCode).iter().map(|it| it.replace("It has shipped.", "")).collect();
    let diagnosis = diagnose(ClaudeCode, &records);
    assert_eq!(list_findings(&diagnosis), [(9, ChangeKind::EmptyContent)]);
    let changed = list_changed_records(&records, &diagnosis);
    let links: Vec<_> = changed.iter().map(|it| json!([it["uuid"], it["parentUuid"]])).collect();
    assert_eq!(links, [json!(["u2", "r1"]), json!(["x1", "r1"])]);
}

#[test]
fn a_missing_parent_does_not_hide_earlier_messages() {
    let mut records = load_records(ClaudeCode);
    let expected = list_live_texts(ClaudeCode, &records.join("\n"));
    records.retain(|record| !record.contains("progress"));
    assert_eq!(list_live_texts(ClaudeCode, &records.join("\n")), expected);
    let diagnosis = diagnose(ClaudeCode, &records);
    assert_eq!(list_findings(&diagnosis), [(15, ChangeKind::MissingParent)]);
    assert_eq!(list_changed_records(&records, &diagnosis)[0]["parentUuid"], "a7");
}

#[test]
fn a_codex_repair_reaches_into_a_compaction() {
    let output = r#",{"type":"function_call_output","call_id":"c1","output":"shipped"}"#;
    let mut records: Vec<_> = load_records(Codex).iter().map(|it| it.replace(output, "")).collect();
    records.retain(|record| !record.contains(r#""name":"refund""#));
    let diagnosis = diagnose(Codex, &records);
    let expected = [
        (3, ChangeKind::MissingResult),
        (12, ChangeKind::DanglingReasoning),
        (13, ChangeKind::OrphanResult),
    ];
    assert_eq!(list_findings(&diagnosis), expected);
    let [compaction, quotation] = list_changed_records(&records, &diagnosis).try_into().unwrap();
    assert_eq!(compaction["payload"]["replacement_history"][2]["call_id"], "c1");
    assert_eq!(quotation["payload"]["type"], "message");
    assert_eq!(
        quotation["payload"]["content"][1],
        json!({"type": "input_text", "text": "refunded"})
    );
}

#[test]
fn every_prefix_and_every_lost_record_is_repaired() {
    for format in SessionFormat::ALL {
        let records = load_records(format);
        for (end, lost) in
            (1..=records.len()).flat_map(|end| (0..=end).map(move |lost| (end, lost)))
        {
            let kept = records[..end].iter().enumerate().filter(|it| it.0 != lost);
            let text: String = kept.map(|it| format!("{}\n", it.1)).collect();
            let diagnosis = parse_session_file(format, &text).unwrap().doctor();
            list_live_texts(
                format,
                &diagnosis.unwrap_or_else(|it| panic!("{it}: {text}")).repaired,
            );
            check_session_file(format, &text);
        }
    }
}

#[test]
fn a_cycle_of_parents_is_refused() {
    let text = load_records(ClaudeCode).join("\n").replacen(
        r#""parentUuid":null"#,
        r#""parentUuid":"a8""#,
        1,
    );
    let error = parse_session_file(ClaudeCode, &text).unwrap().doctor().unwrap_err();
    assert!(error.to_string().contains("cycle"), "{error}");
}

#[test]
fn a_padded_reply_that_ends_in_thinking_is_removed_with_its_padding() {
    let create_record = |uuid, parent, block| json!({"type": "assistant", "uuid": uuid, "parentUuid": parent, "message": {"id": "m", "content": [block]}});
    let create_prompt = |uuid, parent: Option<&str>| json!({"type": "user", "uuid": uuid, "parentUuid": parent, "message": {"content": uuid}});
    let records = [
        create_prompt("u1", None),
        create_record("a1", "u1", json!({"type": "text", "text": "\n\n"})),
        create_record("a2", "a1", json!({"type": "thinking", "thinking": "Hm", "signature": "s"})),
        create_prompt("u2", Some("a2")),
    ]
    .map(|record| record.to_string());
    let diagnosis = diagnose(ClaudeCode, &records);
    assert_eq!(list_findings(&diagnosis), [(3, ChangeKind::DanglingReasoning)]);
    assert_eq!(
        diagnosis.repaired,
        format!("{}\n{}\n", records[0], create_prompt("u2", Some("u1")))
    );
}
