//! Reads and patches compact JSON objects without parsing their values.

use crate::event::json::{elements, members};

/// Replaces, in a template, a value that an event holds.
pub(super) const PLACEHOLDER: &str = "0";

/// An object's members as JSON text. Any other value has none.
#[derive(Clone, Default)]
pub(super) struct Object<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Object<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        let mut object = Object(Vec::with_capacity(if is_object(text) { 8 } else { 0 }));
        object.0.extend(members(text).map(|(key, value)| (strip_quotes(key), value.0)));
        object
    }

    pub(super) fn members(&self) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.0.iter().copied()
    }

    /// Of two members with one key, providers read the last.
    fn find(&self, key: &str) -> Option<usize> {
        self.0.iter().rposition(|(name, _)| *name == key)
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.find(key).is_some()
    }

    /// A member's value; `null` if there is none.
    pub(super) fn value(&self, key: &str) -> &'a str {
        self.find(key).map_or("null", |index| self.0[index].1)
    }

    /// A member's value, unless it is missing or `null`.
    pub(super) fn get(&self, key: &str) -> Option<&'a str> {
        Some(self.value(key)).filter(|value| *value != "null")
    }

    /// A member that is a string, with its quotes.
    pub(super) fn string(&self, key: &str) -> Option<&'a str> {
        Some(self.value(key)).filter(|value| is_string(value))
    }

    /// A string member such as `type` or `role`, less its quotes; otherwise empty.
    pub(super) fn tag(&self, key: &str) -> &'a str {
        strip_quotes(self.value(key))
    }

    pub(super) fn object(&self, key: &str) -> Object<'a> {
        Object::new(self.value(key))
    }

    /// Changes a member where it stands, or adds it at the end.
    pub(super) fn set(&mut self, key: &'a str, value: &'a str) {
        match self.find(key) {
            Some(index) => self.0[index].1 = value,
            None => self.0.push((key, value)),
        }
    }

    /// Puts a [`PLACEHOLDER`] in place of a member's value, if it is there, and returns that value.
    pub(super) fn take(&mut self, key: &str) -> &'a str {
        self.find(key).map_or("null", |index| std::mem::replace(&mut self.0[index].1, PLACEHOLDER))
    }

    /// Undoes [`take`](Self::take).
    pub(super) fn fill(&mut self, key: &'a str, value: &'a str) {
        if value != "null" || self.has(key) {
            self.set(key, value);
        }
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&str, &str) -> bool) {
        self.0.retain(|(key, value)| keep(key, value));
    }

    /// The first of `keys` whose value is present and not `null`.
    pub(super) fn find_key(&self, keys: &[&'static str]) -> Option<&'static str> {
        keys.iter().copied().find(|key| self.get(key).is_some())
    }

    pub(super) fn write(&self, out: &mut String) {
        out.reserve(
            self.0.iter().map(|(key, value)| key.len() + value.len() + 4).sum::<usize>() + 2,
        );
        out.push('{');
        for (index, (key, value)) in self.0.iter().enumerate() {
            out.push_str(if index == 0 { "\"" } else { ",\"" });
            out.push_str(key);
            out.push_str("\":");
            out.push_str(value);
        }
        out.push('}');
    }

    pub(super) fn text(&self) -> String {
        let mut text = String::new();
        self.write(&mut text);
        text
    }
}

/// A JSON string less its quotes, with its escapes as they are. Empty for any other value.
pub(super) fn strip_quotes(value: &str) -> &str {
    value.strip_circumfix('"', '"').unwrap_or("")
}

pub(super) fn is_string(value: &str) -> bool {
    value.starts_with('"')
}

pub(super) fn is_array(value: &str) -> bool {
    value.starts_with('[')
}

pub(super) fn is_object(value: &str) -> bool {
    value.starts_with('{')
}

/// The elements of an array; none for any other value.
pub(super) fn list(value: &str) -> impl Iterator<Item = &str> {
    elements(value).map(|part| part.0)
}

/// The blocks of a content: the elements of an array, or else the value itself.
pub(super) fn blocks(content: &str) -> impl Iterator<Item = &str> {
    list(content).chain((!is_array(content)).then_some(content))
}

/// Whether `value` is an array of one or more objects that each have a `type`.
pub(super) fn is_typed_block_list(value: &str) -> bool {
    let is_block = |block| Object::new(block).string("type").is_some();
    is_array(value) && value != "[]" && list(value).all(is_block)
}

/// Whether `value` is `null`, or an empty string, array or object.
pub(super) fn is_empty(value: &str) -> bool {
    matches!(value, "null" | "\"\"" | "[]" | "{}")
}

/// The object `text` with `key` set to `value`.
pub(super) fn with_member(text: &str, key: &str, value: &str) -> String {
    let mut object = Object::new(text);
    object.set(key, value);
    object.text()
}

/// The object `text` without `key`.
pub(super) fn without_member(text: &str, key: &str) -> String {
    let mut object = Object::new(text);
    object.retain(|name, _| name != key);
    object.text()
}

/// The array of `values`.
pub(super) fn array<T: AsRef<str>>(values: impl IntoIterator<Item = T>) -> String {
    let mut text = String::from("[");
    for value in values {
        text.reserve(value.as_ref().len() + 2);
        if text.len() > 1 {
            text.push(',');
        }
        text.push_str(value.as_ref());
    }
    text + "]"
}
