//! Codex's rollout files: `{timestamp, type, payload}` on each line.

use foldhash::HashMap;

use super::record::{Edits, Message, Placement, Record, RecordError, RepairedMessage};
use crate::formats::object::{Object, array, is_array, is_object, list, with_member};

const RECORD_TYPES: [&str; 5] =
    ["session_meta", "response_item", "event_msg", "turn_context", "compacted"];

/// The prefixes of the user messages that Codex itself adds. They begin no turn.
const CONTEXT_PREFIXES: [&str; 7] = [
    "<environment_context>",
    "<user_instructions>",
    "# AGENTS.md instructions",
    "<turn_aborted>",
    "<user_shell_command>",
    "<skill>",
    "<subagent_notification>",
];

pub(super) fn is_record(record: &Object<'_>) -> bool {
    RECORD_TYPES.contains(&record.tag("type")) && is_object(record.value("payload"))
}

fn is_user_turn(item: &Object<'_>) -> bool {
    item.tag("role") == "user" && {
        let text = Object::new(list(item.value("content")).next().unwrap_or_default()).tag("text");
        !CONTEXT_PREFIXES.iter().any(|prefix| text.starts_with(prefix))
    }
}

/// A snapshot of the working tree is stored as an item, and never sent.
fn is_model_input(item: &str) -> bool {
    Object::new(item).tag("type") != "ghost_snapshot"
}

/// The items that remain after every rollback and compaction.
pub(super) fn select_messages(records: &[Record]) -> Result<Vec<Message<'_>>, RecordError> {
    // The index and the payload of each item and compaction that is not rolled back.
    let (mut steps, mut turn_starts) = (Vec::new(), Vec::new());
    for (index, record) in records.iter().enumerate() {
        let record = Object::new(record.json.text());
        let (record_type, text) = (record.tag("type"), record.value("payload"));
        if !matches!(record_type, "response_item" | "compacted" | "event_msg") {
            continue;
        } else if !is_object(text) {
            return Err((index, r#"a record must have an object as its "payload""#));
        }
        let payload = Object::new(text);
        if record_type != "event_msg" {
            turn_starts.extend(is_user_turn(&payload).then_some(steps.len()));
            if payload.tag("type") != "ghost_snapshot" {
                steps.push((index, record_type == "compacted", text));
            }
        } else if payload.tag("type") == "thread_rolled_back" {
            let count: usize = payload
                .value("num_turns")
                .parse()
                .map_err(|_| (index, r#"a rollback must have "num_turns""#))?;
            let first_removed = turn_starts.len().saturating_sub(count);
            steps.truncate(turn_starts.drain(first_removed..).next().unwrap_or(steps.len()));
        }
    }

    let mut messages = Vec::<Message<'_>>::new();
    for (record, is_compaction, text) in steps {
        if !is_compaction {
            messages.push(Message { record, json: text.into() });
            continue;
        }
        let payload = Object::new(text);
        if is_array(payload.value("replacement_history")) {
            let items = list(payload.value("replacement_history")).filter(|it| is_model_input(it));
            messages = items.map(|item| Message { record, json: item.into() }).collect();
        } else {
            // Earlier versions keep the user's messages, and add the summary.
            let summary = payload
                .string("message")
                .ok_or((record, r#"a compaction must have a "message""#))?;
            messages.retain(|message| is_user_turn(&Object::new(&message.json)));
            let content = format!(r#"[{{"type":"input_text","text":{summary}}}]"#);
            let json = format!(r#"{{"type":"message","role":"user","content":{content}}}"#);
            messages.push(Message { record, json: json.into() });
        }
    }
    Ok(messages)
}

pub(super) fn build_edits(
    records: &[Record],
    messages: &[Message<'_>],
    repaired: &[RepairedMessage],
) -> Edits {
    // The items that each live record holds now, and will hold.
    let mut items = HashMap::<usize, (Vec<&str>, Vec<String>)>::default();
    messages.iter().for_each(|it| items.entry(it.record).or_default().0.push(&it.json));
    let mut previous = messages.first().map_or(0, |message| message.record);
    for RepairedMessage { source, placement, json } in repaired {
        let source = &messages[*source];
        if *placement == Placement::Kept {
            previous = source.record;
        }
        let item = if *json == source.json { json.clone() } else { to_codex_item(json) };
        items.entry(previous).or_default().1.push(item);
    }

    let mut edits = Edits::default();
    for (index, (old, new)) in items.into_iter().filter(|(_, (old, new))| old != new) {
        let text = records[index].json.text();
        let record = Object::new(text);
        if is_array(record.object("payload").value("replacement_history")) {
            let history = list(record.object("payload").value("replacement_history"));
            let history = array(
                new.iter().map(String::as_str).chain(history.filter(|it| !is_model_input(it))),
            );
            let payload = with_member(record.value("payload"), "replacement_history", &history);
            edits.replacements.insert(index, Some(with_member(text, "payload", &payload)));
            continue;
        }
        let (mut new, timestamp) = (new.into_iter(), record.value("timestamp"));
        let first = new.next();
        if first.as_deref() != old.first().copied() {
            edits.replacements.insert(index, first.map(|item| with_member(text, "payload", &item)));
        }
        let wrap = |item| {
            format!(r#"{{"timestamp":{timestamp},"type":"response_item","payload":{item}}}"#)
        };
        edits.insertions.insert(index, new.map(wrap).collect());
    }
    edits
}

/// Codex requires a `type`, and answers a local shell call as it does a function.
fn to_codex_item(json: &str) -> String {
    let mut item = Object::new(json);
    match item.tag("type") {
        "" => item.set("type", r#""message""#),
        "local_shell_call_output" => {
            item.set("type", r#""function_call_output""#);
            item.set("call_id", item.get("call_id").unwrap_or(item.value("id")));
            item.retain(|key, _| key != "id");
        }
        _ => {}
    }
    item.text()
}
