//! What Anthropic rejects, besides unpaired calls and invalid ids.

use foldhash::HashSet;

use super::media;
use crate::formats::ChangeKind;
use crate::formats::change::OMITTED;
use crate::formats::entry::{Entry, Export, Kind, Role};
use crate::formats::object::{Object, array, is_array, is_string, list, strip_quotes};
use crate::formats::rules::{
    BLANK_TEXT, EMPTY_ERROR_TEXT, UNSUPPORTED_MEDIA, is_blank_content, report_empty_error,
};
use crate::formats::text::{is_blank, lossy, quoted};
use crate::recovery::CallStatus;

/// Whether `entry` is a native block of one of `types`. The prefix test avoids parsing text.
fn has_block_type(entry: &Entry<'_>, types: &[&str]) -> bool {
    entry.is_native()
        && entry.kind == Kind::Content
        && !entry.value.starts_with(r#"{"type":"text""#)
        && types.contains(&Object::new(&entry.value).tag("type"))
}

/// A model that declined wrote the blocks before a turn's last `fallback` block. Its thinking and
/// its calls are not sent back, except a call that has run.
pub(super) fn remove_declined_blocks(export: &mut Export<'_>) {
    let never_ran = CallStatus::DefinitelyNotDispatched.standard_text();
    let mut declined = HashSet::default();
    let mut is_before_fallback = false;
    for entry in export.entries.iter().rev() {
        is_before_fallback = entry.role == Role::Assistant
            && (is_before_fallback || has_block_type(entry, &["fallback"]));
        let result = entry.tool.partner.map(|index| &export.entries[index]);
        let is_declined = is_before_fallback
            && match entry.kind {
                Kind::Call => {
                    result.is_none_or(|it| strip_quotes(&it.value).starts_with(never_ran))
                }
                kind => kind == Kind::Thinking || has_block_type(entry, &["connector_text"]),
            };
        if is_declined {
            let problem = "a block before a \"fallback\" block is from a model that declined";
            export.report.add(entry.seq, ChangeKind::NoCounterpart, problem, OMITTED);
            declined.extend([Some(entry), result].into_iter().flatten().map(|it| it.seq));
        }
    }
    if !declined.is_empty() {
        export.retain(|entry, _| !declined.contains(&entry.seq));
    }
}

pub(super) fn apply_final_rules(export: &mut Export<'_>) {
    report_summarized_thinking(export);
    export.remove_client_key("parsed_output");
    export.remove_invalid_blocks(|_, block| match block.tag("type") {
        "text" => block.get("text").is_none_or(is_blank).then_some(BLANK_TEXT),
        _ => media::has_rejected_type(block).then_some(UNSUPPORTED_MEDIA),
    });
    fill_empty_errors(export);
    export.move_system_messages("system", true);
    remove_unanswered_server_calls(export);
    remove_invalid_thinking(export);
    export.move_text_before_calls();
    move_late_results_first(export);
    remove_response_keys(export);
    trim_final_text(export);
}

/// What a summary covers is not in the history, so thinking there cannot be restored.
fn report_summarized_thinking(export: &mut Export<'_>) {
    let after_summary = export.entries.iter().skip_while(|it| !it.is_summary).skip(1);
    let mut reply = after_summary.take_while(|it| it.role == Role::Assistant).peekable();
    let is_truncated = reply.peek().is_some_and(|it| it.is_native() && it.message.is_empty());
    if is_truncated && let Some(call) = reply.find(|it| it.kind == Kind::Call) {
        let problem = format!(
            "a summary covers the start of the reply that made {}, and any thinking there",
            call.describe_call()
        );
        export.report.add(call.seq, ChangeKind::DanglingReasoning, problem, "sent without that");
    }
}

fn fill_empty_errors(export: &mut Export<'_>) {
    for result in export.entries.iter_mut().filter(|it| it.tool.is_error) {
        if is_blank_content(&result.value) {
            report_empty_error(result, &mut export.report);
            result.value = quoted(EMPTY_ERROR_TEXT).into();
        }
    }
}

/// The API resumes a server tool that has no result, unless the user has written since.
fn remove_unanswered_server_calls(export: &mut Export<'_>) {
    let is_user_content = |it: &Entry<'_>| it.role == Role::User && it.kind == Kind::Content;
    let end = export.entries.iter().rposition(is_user_content).unwrap_or(0);
    let is_server_call = |it: &&Entry<'_>| has_block_type(it, &["server_tool_use", "mcp_tool_use"]);
    let calls: Vec<_> = export.entries[..end].iter().filter(is_server_call).collect();
    if calls.is_empty() {
        return;
    }
    // A client call that code execution made names that server call too.
    let get_referenced_id = |entry| match entry {
        &Entry { kind: Kind::Call, ref tool, .. } => {
            Object::new(&tool.template).object("caller").string("tool_id")
        }
        Entry { value, .. } => Object::new(value).string("tool_use_id"),
    };
    let referenced: HashSet<_> = export.entries.iter().filter_map(get_referenced_id).collect();
    let is_unanswered = |it: &&&Entry<'_>| !referenced.contains(Object::new(&it.value).value("id"));
    let unanswered: HashSet<_> = calls.iter().filter(is_unanswered).map(|it| it.seq).collect();
    export.retain(|entry, report| {
        let is_unanswered = unanswered.contains(&entry.seq);
        if is_unanswered {
            let problem = "a call that the provider runs has no result";
            report.add(entry.seq, ChangeKind::MissingResult, problem, OMITTED);
        }
        !is_unanswered
    });
}

fn remove_invalid_thinking(export: &mut Export<'_>) {
    let mut invalid = HashSet::default();
    let mut ends_turn = true;
    for entry in export.entries.iter().rev() {
        if entry.kind != Kind::Thinking {
            ends_turn = entry.role != Role::Assistant;
            continue;
        }
        let block = Object::new(&entry.value);
        let signature_key = if block.tag("type") == "thinking" { "signature" } else { "data" };
        let (kind, problem) = match block.tag(signature_key) {
            "" => (ChangeKind::UnsignedThinking, "thinking has no signature"),
            _ if ends_turn => (ChangeKind::DanglingReasoning, "a reply ends in thinking"),
            _ => continue,
        };
        export.report.add(entry.seq, kind, problem, OMITTED);
        invalid.insert(entry.seq);
    }
    if !invalid.is_empty() {
        export.retain(|entry, _| !invalid.contains(&entry.seq));
    }
}

/// Results come first in a turn, including the one that the log holds for an asynchronous call.
fn move_late_results_first(export: &mut Export<'_>) {
    for turn in export.entries.chunk_by_mut(|a, b| a.role == b.role) {
        let first_content =
            turn.iter().position(|it| it.kind != Kind::Result).unwrap_or(turn.len());
        let rest = &mut turn[first_content..];
        let Some(group) = rest.first().map(|it| it.group) else { continue };
        let mut has_moved = false;
        for result in rest.iter_mut().filter(|it| it.kind == Kind::Result) {
            let problem = format!("the result of {} follows other content", result.describe_call());
            export.report.add(result.seq, ChangeKind::MisplacedResult, problem, "moved before it");
            (result.group, result.is_inserted, has_moved) = (group, true, true);
        }
        if has_moved {
            rest.sort_by_key(|it| it.kind != Kind::Result);
        }
    }
}

/// A whole response that was appended to `messages` has keys that the API rejects.
fn remove_response_keys(export: &mut Export<'_>) {
    for entries in export.entries.chunk_by_mut(|a, b| a.group == b.group) {
        let mut message = Object::new(&entries[0].message);
        if message.has("stop_reason") || message.has("usage") {
            let problem = "a message has the keys of a whole response, such as \"usage\"";
            export.report.add(entries[0].seq, ChangeKind::NoCounterpart, problem, "those left out");
            message.retain(|key, _| matches!(key, "role" | "content"));
            entries[0].message = message.text().into();
        }
    }
}

/// The assistant's final text is a prefill, which may not end in white space. A conversation with
/// no other change keeps it, since it is valid once the user writes again.
fn trim_final_text(export: &mut Export<'_>) {
    let Some(last) = export.entries.iter_mut().rfind(|it| it.key != "system") else { return };
    let is_unchanged = last.is_native() && export.report.0.is_empty();
    if is_unchanged || (last.role, last.kind) != (Role::Assistant, Kind::Content) {
        return;
    }
    if let Some(trimmed) = trim_end(&last.value) {
        let problem = "the assistant's last text ends in white space";
        export.report.add(last.seq, ChangeKind::TrailingSpace, problem, "trimmed");
        last.value = trimmed.into();
    }
}

/// A string, a text block or an array of blocks without its trailing white space, if it has any.
fn trim_end(content: &str) -> Option<String> {
    if is_string(content) {
        let text = lossy(content);
        return text.ends_with(char::is_whitespace).then(|| quoted(text.trim_end()));
    }
    if is_array(content) {
        let mut blocks: Vec<_> = list(content).collect();
        let last = trim_end(blocks.pop()?)?;
        return Some(array(blocks.into_iter().chain([&*last])));
    }
    let mut block = Object::new(content);
    let text = trim_end(block.string("text").filter(|_| block.tag("type") == "text")?)?;
    block.set("text", &text);
    Some(block.text())
}
