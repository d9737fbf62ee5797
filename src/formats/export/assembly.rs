//! Fills the templates with the values, and so writes messages and requests.

use std::borrow::Cow;

use smallvec::SmallVec;

use crate::formats::entry::{Entry, Export, Kind, Role};
use crate::formats::object::{Object, PLACEHOLDER, array, is_array, is_object, is_string};
use crate::formats::provider::{CallKey, Provider};

impl Export<'_> {
    pub(super) fn write_request(&mut self, template: Object<'_>) -> String {
        let provider = self.format.get_provider();
        let schema = provider.get_schema();
        // Where system messages are accepted, only the first prompt is the request's member.
        let mut count = 0;
        let is_system = |entry: &mut Entry<'_>| {
            schema.system_keys.contains(&entry.key) && {
                count += 1;
                schema.has_top_level_system || count == 1
            }
        };
        let entries: Vec<_> = self.entries.extract_if(.., is_system).collect();
        let system = entries.first().map(|first| {
            let content = write_content(provider, &entries.iter().collect::<Vec<_>>());
            (first.key, provider.encode_system(&entries, &content))
        });

        let mut request = template;
        if let Some((key, system)) = &system {
            request.set(key, system);
        }
        request.retain(|key, value| value != PLACEHOLDER || !schema.system_keys.contains(&key));
        // Valid JSON has no raw NUL, so it can mark the offset at which the messages are written.
        request.set(schema.messages_key, "\0");
        let request = request.text();
        let (before, after) = request.split_once('\0').unwrap_or_default();

        let get_size = |it: &Entry<'_>| it.value.len() + it.tool.template.len() + 96;
        let capacity = request.len() + self.entries.iter().map(get_size).sum::<usize>();
        let mut out = String::with_capacity(capacity);
        out.push_str(before);
        match &self.entries[..] {
            [only] if only.key == schema.messages_key => out.push_str(&only.value),
            entries => {
                out.push('[');
                let messages = entries.chunk_by(|a, b| is_same_message(provider, a, b));
                for (index, entries) in messages.enumerate() {
                    out.push_str(if index == 0 { "" } else { "," });
                    write_message(provider, entries, &mut out);
                }
                out.push(']');
            }
        }
        out + after
    }
}

pub(in crate::formats) fn is_same_message(
    provider: &dyn Provider,
    a: &Entry<'_>,
    b: &Entry<'_>,
) -> bool {
    a.group == b.group && a.role == b.role && provider.can_share_message(a, b)
}

/// Writes the message, or the standalone item, that `entries` form.
pub(in crate::formats) fn write_message(
    provider: &dyn Provider,
    entries: &[Entry<'_>],
    out: &mut String,
) {
    let (first, schema) = (&entries[0], provider.get_schema());
    if provider.is_standalone(first) {
        return write_block(provider, first, out);
    }
    let (mut content, mut calls) = (SmallVec::<_, 8>::new(), SmallVec::<_, 4>::new());
    let (mut members, mut calls_key) = (SmallVec::<(&str, Cow<'_, str>), 2>::new(), None);
    for entry in entries {
        let call_key = (entry.kind == Kind::Call).then(|| provider.get_call_key(entry)).flatten();
        if let Some(call_key) = call_key {
            let mut call = String::new();
            write_block(provider, entry, &mut call);
            match call_key {
                CallKey::Single(key) => members.push((key, call.into())),
                CallKey::Array(key) => {
                    calls_key = Some(key);
                    calls.push(call);
                }
            }
        } else if entry.key.is_empty() || entry.is_request_member() {
            content.push(entry);
        } else {
            members.push((entry.key, Cow::Borrowed(&entry.value)));
        }
    }
    members.extend(calls_key.map(|key| (key, array(calls).into())));
    let content_text = write_content(provider, &content);

    let mut message = match entries.iter().find(|entry| is_object(&entry.message)) {
        Some(entry) => Object::new(&entry.message),
        None => {
            let mut minimal = Object::default();
            minimal.set("role", provider.get_role_name(first));
            minimal.set(schema.content_key, PLACEHOLDER);
            minimal
        }
    };
    if !content.is_empty() || message.value(schema.content_key) == PLACEHOLDER {
        message.fill(schema.content_key, &content_text);
    }
    if first.role == Role::Assistant && !schema.optional_content_keys.is_empty() {
        // A placeholder has no value if its event was replaced or rewound.
        let is_unfilled = |key: &str| {
            schema.optional_content_keys.contains(&key) && members.iter().all(|it| it.0 != key)
        };
        message.retain(|key, value| value != PLACEHOLDER || !is_unfilled(key));
        members.iter().for_each(|(key, value)| message.set(key, value));
    }
    message.write(out);
}

/// A single string or array as it is, if the format allows, and otherwise an array of all blocks.
fn write_content<'e>(provider: &dyn Provider, entries: &[&'e Entry<'_>]) -> Cow<'e, str> {
    let accepts_string = provider.get_schema().has_typed_blocks;
    match entries {
        [] => return "null".into(),
        [only]
            if only.kind == Kind::Content
                && !is_object(&only.value)
                && (accepts_string || !is_string(&only.value)) =>
        {
            return Cow::Borrowed(&only.value);
        }
        _ => {}
    }
    let mut out = String::with_capacity(entries.iter().map(|it| it.value.len() + 96).sum());
    out.push('[');
    for entry in entries {
        let value = &*entry.value;
        if entry.kind == Kind::Content && matches!(value, "null" | "[]") {
            continue;
        }
        out.push_str(if out.len() > 1 { "," } else { "" });
        match entry.kind {
            Kind::Content if is_string(value) => {
                out.push_str(&provider.encode_text(entry.role, value))
            }
            Kind::Content if is_array(value) => {
                out.push_str(value.get(1..value.len() - 1).unwrap_or_default());
            }
            _ => write_block(provider, entry, &mut out),
        }
    }
    (out + "]").into()
}

/// Writes a call or a result in its template, and any other value as it is.
fn write_block(provider: &dyn Provider, entry: &Entry<'_>, out: &mut String) {
    let mut block = match entry.kind {
        Kind::Call => provider.open_call(Object::new(&entry.tool.template)),
        Kind::Result => provider.open_result(Object::new(&entry.tool.template)),
        Kind::Content | Kind::Thinking => return out.push_str(&entry.value),
    };
    block.fill(block.fields.id, &entry.tool.id);
    block.fill(block.fields.payload, &entry.value);
    block.write(out);
}
