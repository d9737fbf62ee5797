//! Turns a result that has no open call into a user's message, with all of its content.

use crate::formats::change::OMITTED;
use crate::formats::content::describe_block;
use crate::formats::entry::{Entry, Export, Origin, Role};
use crate::formats::object::{Object, array, is_array, is_typed_block_list, list};
use crate::formats::part::Part;
use crate::formats::text::{quoted, stringified};
use crate::formats::unknown::list_unknown_members;
use crate::formats::{ChangeKind, Format};

/// The keys by which a result names its call.
const CALL_KEYS: [&str; 4] = ["toolName", "toolset_name", "namespace", "caller"];

impl Export<'_> {
    /// Replaces the result at `index` with a user's message that quotes it. Returns false if it
    /// only repeats the result at index `first`.
    pub(super) fn quote_result(&mut self, index: usize, first: Option<usize>) -> bool {
        let result = &self.entries[index];
        let (call, is_error) = (result.describe_call(), result.tool.is_error);
        let other_members = list_other_members(self.format, result);
        let is_repeat = first.map(|index| &self.entries[index]).is_some_and(|first| {
            (&first.value, first.tool.is_error) == (&result.value, is_error)
                && (other_members.is_empty()
                    || other_members == list_other_members(self.format, first))
        });
        let (kind, problem, preface) = match first {
            Some(_) => (ChangeKind::DuplicateResult, "has a second result", "A further result"),
            None => {
                (ChangeKind::OrphanResult, "has a result, and is not itself there", "The result")
            }
        };
        let remedy = if is_repeat { OMITTED } else { "sent as a user's message" };
        self.report.add(result.seq, kind, format!("{call} {problem}"), remedy);

        let suffix = if is_error { " is an error" } else { "" };
        let preface = quoted(&format!("{preface} of the earlier tool {call}{suffix}:"));
        let mut content = vec![encode_text(&preface)];
        let source = match result.origin {
            Origin::Native => Some(self.format),
            Origin::Foreign(source) => Some(source),
            Origin::Plain => None,
        };
        if result.value != "null" || other_members.is_empty() {
            let blocks = convert_blocks(source, &result.value);
            content
                .extend(blocks.unwrap_or_else(|| vec![encode_text(&stringified(&result.value))]));
        }
        for (key, value) in other_members {
            let quote_member = || vec![encode_text(&quoted(&format!(r#"{{"{key}":{value}}}"#)))];
            content.extend(convert_blocks(source, value).unwrap_or_else(quote_member));
        }
        self.entries[index] = Entry::plain(result.seq, Role::User, array(content).into());
        !is_repeat
    }
}

/// The members of `result` that hold content besides its value, such as Gemini's `parts`.
fn list_other_members<'e>(format: Format, result: &'e Entry<'_>) -> Vec<(&'e str, &'e str)> {
    let outer = Object::new(&result.tool.template);
    let parent = format.get_provider().get_result_fields(&outer).parent;
    let inner = parent.map(|key| outer.object(key)).unwrap_or_default();
    let members = list_unknown_members(&outer, &CALL_KEYS).filter(|it| Some(it.0) != parent);
    members.chain(list_unknown_members(&inner, &CALL_KEYS)).collect()
}

/// The elements of `value` as typed blocks, if each is text or media.
fn convert_blocks(source: Option<Format>, value: &str) -> Option<Vec<String>> {
    let is_untyped = source.is_some_and(|it| !it.get_provider().get_schema().has_typed_blocks);
    if !(is_typed_block_list(value) || is_untyped && is_array(value) && value != "[]") {
        return None;
    }
    let convert_block = |text: &str| {
        let block = Object::new(text);
        let (_, info) = describe_block(&block, source)?;
        let is_complete = info.covers(&block);
        match info.part? {
            _ if block.has("type") => Some(text.into()),
            _ if !is_complete => None,
            Part::Text(text) => Some(encode_text(&text)),
            // This format's file block can hold any media type.
            Part::Media(media) => Format::AiSdk.get_provider().encode_media(&media, 0),
        }
    };
    list(value).map(convert_block).collect()
}

/// `text` is a JSON string.
fn encode_text(text: &str) -> String {
    format!(r#"{{"type":"text","text":{text}}}"#)
}
