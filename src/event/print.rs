//! Writes the JSON form, and the canonical forms that digests are taken of.

use std::fmt::{self, NumBuffer};
use std::ops::Range;

use smallvec::SmallVec;

use super::field::{Sink, StringEnum};
use super::{Continues, Event, Json, canonical, json};

impl Event<'_> {
    /// Appends the JSON form, with no line end.
    pub fn write_json(&self, out: &mut String) {
        self.members().write(Form::AsGiven, out, |_| {});
    }

    pub(crate) fn canonical(&self) -> String {
        let mut canonical = CanonicalEvent::default();
        canonical.set(self, &self.session, self.seq);
        canonical.text
    }

    #[inline(always)]
    fn members(&self) -> Members<'_> {
        let mut members = Members::default();
        self.write_fields(&mut members);
        members
    }
}

/// An event's canonical JSON form, in a reusable buffer.
#[derive(Default)]
pub(crate) struct CanonicalEvent {
    pub text: String,
    /// The ranges in `text` of the members that are visible to the model.
    visible: Vec<Range<usize>>,
}

impl CanonicalEvent {
    /// Serializes `event` with `author` as its session, and with `seq` if it has none.
    pub(crate) fn set(&mut self, event: &Event<'_>, author: &str, seq: u64) {
        let mut members = event.members();
        members.list[0].value = Value::Name(author);
        if event.seq == 0 {
            members.number("seq", seq);
        }
        self.text.clear();
        self.visible.clear();
        members.write(Form::Canonical, &mut self.text, |span| self.visible.push(span));
    }

    /// Appends the canonical form of what a model is shown of the event.
    pub(crate) fn write_replay_item(&self, out: &mut String) {
        let mut opening = '{';
        for span in &self.visible {
            out.push(std::mem::replace(&mut opening, ','));
            out.push_str(&self.text[span.clone()]);
        }
        out.push('}');
    }
}

/// The JSON form.
impl fmt::Display for Event<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        self.write_json(&mut text);
        f.write_str(&text)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    AsGiven,
    Canonical,
}

#[derive(Clone, Copy)]
enum Value<'e> {
    Name(&'e str),
    Json(&'e str),
    Number(u64),
    Continues(&'e Continues),
}

struct Member<'e> {
    key: &'static str,
    is_visible: bool,
    value: Value<'e>,
}

#[derive(Default)]
struct Members<'e> {
    list: SmallVec<Member<'e>, 16>,
    /// For each, its key's first seven bytes, which are unique, and its index in `list`.
    order: SmallVec<u64, 16>,
}

impl<'e> Members<'e> {
    /// Inlined, so that everything that depends on `key` is constant-folded.
    #[inline(always)]
    fn push(&mut self, key: &'static str, value: Value<'e>) {
        let is_visible = matches!(
            key,
            "type" | "content" | "call_id" | "tool" | "args" | "result" | "provider" | "is_error"
        );
        let byte = |index| key.as_bytes().get(index).copied().unwrap_or(0);
        let rank = u64::from_be_bytes(std::array::from_fn(byte)) & !0xFF;
        self.order.push(rank | self.list.len() as u64);
        self.list.push(Member { key, is_visible, value });
    }

    /// Calls `on_visible` with the range in `out` of each member that is visible to the model.
    fn write(&mut self, form: Form, out: &mut String, mut on_visible: impl FnMut(Range<usize>)) {
        if form == Form::Canonical {
            self.order.sort_unstable();
        }
        let mut opening = '{';
        for sort_key in &self.order {
            let Member { key, is_visible, value } = &self.list[usize::from(*sort_key as u8)];
            out.push(std::mem::replace(&mut opening, ','));
            let start = out.len();
            out.push('"');
            out.push_str(key);
            out.push_str("\":");
            match *value {
                Value::Name(name) => json::quote(name, out),
                Value::Json(text) if form == Form::Canonical => canonical::write(text, out),
                Value::Json(text) => out.push_str(text),
                Value::Number(number) => out.push_str(number.format_into(&mut NumBuffer::new())),
                Value::Continues(continues) => write_continues(continues, form, out),
            }
            if *is_visible {
                on_visible(start..out.len());
            }
        }
        out.push('}');
    }
}

fn write_continues(continues: &Continues, form: Form, out: &mut String) {
    let mut members = Members::default();
    members.name("run", &continues.run);
    members.number("seq", continues.seq);
    members.name("boundary_digest", &continues.boundary_digest);
    members.name("replay_digest", &continues.replay_digest);
    members.write(form, out, |_| {});
}

impl<'e> Sink<'e> for Members<'e> {
    #[inline(always)]
    fn name(&mut self, key: &'static str, value: &'e str) {
        self.push(key, Value::Name(value));
    }

    #[inline(always)]
    fn json(&mut self, key: &'static str, value: &'e Json<'e>) {
        self.push(key, Value::Json(value.text()));
    }

    #[inline(always)]
    fn number(&mut self, key: &'static str, value: u64) {
        self.push(key, Value::Number(value));
    }

    #[inline(always)]
    fn flag(&mut self, key: &'static str, value: bool) {
        if value || key == "is_error" {
            self.push(key, Value::Json(if value { "true" } else { "false" }));
        }
    }

    #[inline(always)]
    fn variant<W: StringEnum>(&mut self, key: &'static str, value: W) {
        self.name(key, W::NAMES[value.index()]);
    }

    #[inline(always)]
    fn continues(&mut self, key: &'static str, value: &'e Continues) {
        self.push(key, Value::Continues(value));
    }
}
