//! Rules that several providers share, for their modules to call.

use foldhash::HashSet;

use super::ChangeKind;
use super::change::{OMITTED, Report};
use super::content::describe_block;
use super::entry::{Entry, Export, Kind, Role};
use super::object::{Object, array, blocks, is_array, is_object, list};
use super::part::Part;
use super::provider::Provider;
use super::text::{is_blank, lossy, quoted};
use super::unknown::list_unknown_members;

pub(super) const EMPTY_ERROR_TEXT: &str = "The tool failed, and gave no message.";

/// Why a provider rejects a block.
pub(super) type Violation = (ChangeKind, &'static str);

pub(super) const BLANK_TEXT: Violation = (ChangeKind::EmptyContent, "a text block is blank");
pub(super) const UNSUPPORTED_MEDIA: Violation =
    (ChangeKind::NoCounterpart, "an image or a file has a type that the provider does not accept");

pub(super) fn report_empty_error(result: &Entry<'_>, report: &mut Report) {
    let problem = format!("the error of {} is empty", result.describe_call());
    report.add(result.seq, ChangeKind::EmptyContent, problem, "given a text");
}

/// Gives `result` the tool name of `call`, in a format whose results repeat it.
pub(super) fn echo_name(
    provider: &dyn Provider,
    call: &Entry<'_>,
    result: &mut Entry<'_>,
    report: &mut Report,
) {
    let mut template = provider.open_result(Object::new(&result.tool.template));
    let field = template.fields.name;
    if lossy(template.get(field)) != call.tool.name {
        let problem = format!("the result of {} does not name its tool", result.describe_call());
        report.add(result.seq, ChangeKind::BadName, problem, "given that name");
        let name = quoted(&call.tool.name);
        template.fill(field, &name);
        result.tool.template = template.into_text().into();
    }
}

/// Copies the member `key` of a call's template to its result's, which the provider requires.
pub(super) fn echo_member(key: &str, value: &str, result: &mut Entry<'_>, report: &mut Report) {
    let mut template = Object::new(&result.tool.template);
    if template.get(key).is_some() {
        return;
    }
    if result.is_native() {
        let problem = format!("the result of {} lacks its {key:?}", result.describe_call());
        report.add(result.seq, ChangeKind::BadResult, problem, "copied from the call");
    }
    template.set(key, value);
    result.tool.template = template.text().into();
}

impl Export<'_> {
    /// Removes the native messages whose content is `null` or `[]`, and any reasoning in them.
    pub(super) fn remove_empty_messages(&mut self, is_exempt: impl Fn(&Entry<'_>) -> bool) {
        let is_empty = |entry: &Entry<'_>| {
            entry.is_native()
                && entry.is_message()
                && !entry.is_request_member()
                && matches!(&*entry.value, "null" | "[]")
        };
        let mut groups = HashSet::default();
        for message in self.entries.chunk_by(|a, b| a.group == b.group) {
            if let Some(last) = message.last().filter(|it| is_empty(it) && !is_exempt(it))
                && message.iter().all(|it| is_empty(it) || it.kind == Kind::Thinking)
            {
                let problem = "a message has no content";
                self.report.add(last.seq, ChangeKind::EmptyContent, problem, OMITTED);
                groups.insert(last.group);
            }
        }
        if !groups.is_empty() {
            self.retain(|entry, _| !groups.contains(&entry.group));
        }
    }

    /// Removes, from content and from results, the blocks for which `validate` returns a
    /// violation, and keeps any text that they hold. Then removes blank content.
    pub(super) fn remove_invalid_blocks(
        &mut self,
        validate: impl Fn(&Entry<'_>, &Object<'_>) -> Option<Violation>,
    ) {
        let provider = self.format.get_provider();
        let system_count = self.entries.iter().filter(|it| it.role == Role::System).count();
        self.retain(|entry, report| {
            if matches!(entry.kind, Kind::Call | Kind::Thinking) {
                return true;
            }
            let is_content = entry.kind == Kind::Content;
            let is_single_block = is_content && is_object(&entry.value);
            let validate = |block: &str| validate(entry, &Object::new(block));
            let has_violation = (is_single_block || is_array(&entry.value))
                && blocks(&entry.value).any(|block| validate(block).is_some());
            if has_violation {
                let repair_block = |block: &str| {
                    let Some((kind, problem)) = validate(block) else { return Some(block.into()) };
                    let text = extract_text(block);
                    let remedy = if text.is_some() { "sent as text" } else { OMITTED };
                    report.add(entry.seq, kind, problem, remedy);
                    text.map(|text| provider.encode_text(entry.role, &text))
                };
                let mut kept: Vec<String> = blocks(&entry.value).filter_map(repair_block).collect();
                let value = kept.pop_if(|_| is_single_block).unwrap_or_else(|| array(&kept));
                entry.value = value.into();
            }
            // An empty system prompt is equivalent to none.
            let is_accepted = entry.is_request_member()
                && system_count == 1
                && matches!(&*entry.value, "\"\"" | "[]");
            if !is_content || is_accepted || !is_blank_content(&entry.value) {
                return true;
            }
            if !has_violation {
                report.add(entry.seq, ChangeKind::EmptyContent, "a message is blank", OMITTED);
            }
            false
        });
    }

    /// Removes `key`, which an SDK's parsing helpers add and its API rejects, from the assistant's
    /// calls and blocks.
    pub(super) fn remove_client_key(&mut self, key: &str) {
        let needle = memchr::memmem::Finder::new(key);
        let strip = |text: &str| {
            let mut object = Object::new(text);
            object.has(key).then(|| {
                object.retain(|name, _| name != key);
                object.text()
            })
        };
        for entry in self.entries.iter_mut().filter(|it| it.role == Role::Assistant) {
            let text = match entry.kind {
                Kind::Call => &mut entry.tool.template,
                _ => &mut entry.value,
            };
            if needle.find(text.as_bytes()).is_none() {
                continue;
            }
            let stripped = match is_array(text) {
                true => Some(array(list(text).map(|it| strip(it).unwrap_or_else(|| it.into())))),
                false => strip(text),
            };
            if let Some(stripped) = stripped.filter(|it| it != text) {
                *text = stripped.into();
                let problem = format!("the key {key:?} is the SDK's, and not the API's");
                self.report.add(entry.seq, ChangeKind::NoCounterpart, problem, OMITTED);
            }
        }
    }

    /// Moves the leading system messages to the request's `key`, and makes each later one from
    /// another source a user's message: moving it would change the prefix that providers cache.
    pub(super) fn move_system_messages(&mut self, key: &'static str, includes_native: bool) {
        let mut is_leading = true;
        for entry in &mut self.entries {
            is_leading &= entry.role == Role::System;
            if entry.role != Role::System || entry.is_request_member() {
                continue;
            }
            let (problem, remedy) = match (is_leading, entry.is_native()) {
                (true, false) => {
                    entry.key = key;
                    continue;
                }
                (true, true) if includes_native => {
                    entry.key = key;
                    ("the messages begin with a system message", "moved to \"system\"")
                }
                (false, false) => {
                    entry.role = Role::User;
                    ("a system message comes in mid-conversation", "sent as a user's")
                }
                (_, true) => continue,
            };
            self.report.add(entry.seq, ChangeKind::MisplacedSystem, problem, remedy);
        }
    }

    /// Replies end with their calls, so text that a conversion puts after calls moves before them.
    pub(super) fn move_text_before_calls(&mut self) {
        for turn in self.entries.chunk_by_mut(|a, b| a.role == b.role) {
            let Some(first) = turn.iter().position(|it| it.kind == Kind::Call) else { continue };
            let is_converted_text = |it: &&Entry<'_>| it.kind == Kind::Content && !it.is_native();
            let count = turn.iter().rev().take_while(is_converted_text).count();
            let group = turn[first].group;
            turn[first..].rotate_right(count);
            for text in &mut turn[first..first + count] {
                let problem = "text stands between a call and its result";
                let remedy = "moved before the call";
                self.report.add(text.seq, ChangeKind::MisplacedResult, problem, remedy);
                text.group = group;
            }
        }
    }
}

pub(super) fn is_blank_content(value: &str) -> bool {
    is_blank(value) || matches!(value, "null" | "[]")
}

/// The text of a rejected block, as a JSON string: that of a text document, or the whole block if
/// it has an unknown key in place of its text.
fn extract_text(json: &str) -> Option<String> {
    let block = Object::new(json);
    if block.has("text") || block.tag("type") == "text" {
        let known_keys = ["text", "citations", "parsed_output"];
        return list_unknown_members(&block, &known_keys).next().map(|_| quoted(json));
    }
    match describe_block(&block, None)?.1.part? {
        Part::Text(text) if !is_blank(&text) => Some(text.into_owned()),
        _ => None,
    }
}
