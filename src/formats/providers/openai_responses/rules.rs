//! The rules for item ids, reasoning and approvals.

use foldhash::HashSet;

use crate::event::excerpt;
use crate::formats::ChangeKind;
use crate::formats::change::{OMITTED, Report};
use crate::formats::entry::{Entry, Export, Kind, Origin, Role};
use crate::formats::object::{Object, without_member};

/// The id prefix that OpenAI requires of each type of item whose id is optional.
const ID_PREFIXES: [(&str, &str); 3] =
    [("message", "msg_"), ("function_call", "fc_"), ("custom_tool_call", "ctc_")];

/// Prefixes that are known to be rejected on those types. Other servers have ids of their own.
const OTHER_PREFIXES: [&str; 4] = ["rs_", "item_", "resp_", "call_"];

const MAX_ID_LENGTH: usize = 64;

fn get_item<'e>(entry: &'e Entry<'_>) -> Object<'e> {
    Object::new(match entry.kind {
        _ if matches!(entry.origin, Origin::Foreign(_)) => "",
        Kind::Call | Kind::Result => &entry.tool.template,
        Kind::Content if !entry.is_item => &entry.message,
        Kind::Content | Kind::Thinking => &entry.value,
    })
}

/// The `id` of the item that `entry` is, or is part of.
pub(super) fn get_item_id<'e>(entry: &'e Entry<'_>) -> &'e str {
    get_item(entry).tag("id")
}

fn is_reasoning(entry: &Entry<'_>) -> bool {
    entry.kind == Kind::Thinking
        && (entry.is_native() || get_item(entry).tag("type") == "reasoning")
}

/// Whether OpenAI issued `id`, and so may look it up.
fn is_openai_id(id: &str) -> bool {
    ["rs_", "msg_", "fc_", "ctc_"].iter().any(|prefix| id.starts_with(prefix))
}

fn has_malformed_id(item: &Object<'_>) -> bool {
    let (id, item_type) = (item.tag("id"), item.tag("type"));
    let mut known_prefixes = ID_PREFIXES.iter().map(|it| it.1).chain(OTHER_PREFIXES);
    ID_PREFIXES.iter().find(|it| it.0 == item_type).is_some_and(|(_, expected)| {
        let prefix = known_prefixes.find(|prefix| id.starts_with(prefix));
        prefix.is_some_and(|prefix| prefix != *expected || id.len() > MAX_ID_LENGTH)
    })
}

/// The reason why an item cannot keep its id.
type Violation = (ChangeKind, &'static str);

/// For each entry, the violation of its own id, if any.
fn find_invalid_ids(entries: &[Entry<'_>]) -> Vec<Option<Violation>> {
    let mut ids = HashSet::default();
    let validate = |entry| {
        let entry: &Entry<'_> = entry;
        let item = (entry.role == Role::Assistant).then(|| get_item(entry))?;
        if has_malformed_id(&item) {
            return Some((ChangeKind::BadName, "has an id that its type does not allow"));
        }
        let is_repeat = is_openai_id(item.tag("id")) && !ids.insert(item.tag("id"));
        is_repeat.then_some((ChangeKind::DuplicateItem, "is there twice"))
    };
    entries.iter().map(validate).collect()
}

/// Marks each reasoning item that is not followed by the item that it led to, with its id.
fn mark_dangling_reasoning(entries: &[Entry<'_>], violations: &mut [Option<Violation>]) {
    let mut next: Option<(&Entry<'_>, bool)> = None;
    for (entry, violation) in entries.iter().zip(violations).rev() {
        if !is_reasoning(entry) {
            next = (entry.role == Role::Assistant).then_some((entry, violation.is_some()));
        } else if next.is_none_or(|(next, loses_id)| {
            let has_no_id = || {
                loses_id || !next.is_native() || next.is_message() && get_item_id(next).is_empty()
            };
            next.is_item && loses_id || is_openai_id(get_item_id(entry)) && has_no_id()
        }) {
            let problem = "is reasoning without the item that it led to";
            violation.get_or_insert((ChangeKind::DanglingReasoning, problem));
        }
    }
}

/// OpenAI accepts each id once. It links each reasoning item to the item that it led to by their
/// ids, and accepts neither alone.
pub(super) fn remove_invalid_item_ids(export: &mut Export<'_>) {
    const LOST: &str = "has lost the reasoning that led to it";
    const SUMMARIZED: &str = "follows a summary, which may cover the reasoning that led to it";
    let mut violations = find_invalid_ids(&export.entries);
    mark_dangling_reasoning(&export.entries, &mut violations);
    let mut violations = violations.into_iter();
    // Why the items from here on cannot keep their ids.
    let mut missing_reasoning = None;
    let mut follows_reasoning = false;
    export.retain(|entry, report| {
        let violation = if let Some(violation) = violations.next().flatten() {
            violation
        } else if entry.kind == Kind::Thinking || entry.role != Role::Assistant {
            follows_reasoning = is_reasoning(entry);
            let is_replaced = entry.kind == Kind::Thinking && !follows_reasoning;
            missing_reasoning =
                is_replaced.then_some(LOST).or(entry.is_summary.then_some(SUMMARIZED));
            return true;
        } else if let Some(problem) =
            missing_reasoning.filter(|_| !entry.is_item && is_openai_id(get_item_id(entry)))
        {
            (ChangeKind::DanglingReasoning, problem)
        } else {
            follows_reasoning = false;
            return true;
        };
        follows_reasoning &= is_reasoning(entry);
        if is_reasoning(entry) && !follows_reasoning {
            missing_reasoning = Some(LOST);
        }
        remove_item_id(entry, violation, report)
    });
}

/// Removes the id of a message or a call. Returns false for an item that requires its id.
fn remove_item_id(entry: &mut Entry<'_>, (kind, problem): Violation, report: &mut Report) -> bool {
    let problem = format!("item {:?} {problem}", excerpt(get_item_id(entry)));
    if entry.is_item || entry.kind == Kind::Thinking {
        report.add(entry.seq, kind, problem, OMITTED);
        return false;
    }
    report.add(entry.seq, kind, problem, "sent without its id");
    let template =
        if entry.kind == Kind::Call { &mut entry.tool.template } else { &mut entry.message };
    *template = without_member(template, "id").into();
    true
}

/// OpenAI rejects an `mcp_approval_request` with no response. One that a user's message follows is
/// declined, before that message; the application may still answer a later one.
pub(super) fn decline_abandoned_approvals(export: &mut Export<'_>) {
    let is_item = |entry: &&Entry<'_>| entry.is_item && entry.kind == Kind::Content;
    let items = export.entries.iter().filter(is_item).map(|entry| (entry.seq, get_item(entry)));
    let (requests, others): (Vec<_>, Vec<_>) =
        items.partition(|(_, item)| item.tag("type") == "mcp_approval_request");
    let answered: HashSet<_> = others.iter().map(|it| it.1.value("approval_request_id")).collect();
    let unanswered: HashSet<_> = (requests.iter())
        .filter(|(_, item)| item.string("id").is_some_and(|id| !answered.contains(id)))
        .map(|it| it.0)
        .collect();
    if unanswered.is_empty() {
        return;
    }
    let mut pending = Vec::new();
    for entry in std::mem::take(&mut export.entries) {
        if entry.is_item && unanswered.contains(&entry.seq) {
            pending.push((entry.seq, get_item(&entry).value("id").to_owned()));
        } else if entry.role == Role::User && entry.is_message() {
            for (seq, id) in pending.drain(..) {
                let problem = "an MCP approval request has no response";
                export.report.add(seq, ChangeKind::MissingResult, problem, "declined");
                let value = format!(
                    r#"{{"type":"mcp_approval_response","approval_request_id":{id},"approve":false}}"#
                );
                export.entries.push(Entry {
                    value: value.into(),
                    is_item: true,
                    ..Entry::inserted(seq, "")
                });
            }
        }
        export.entries.push(entry);
    }
}
