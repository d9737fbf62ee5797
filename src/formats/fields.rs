//! The locations of the id, the tool name and the payload in a call or a result.

use super::object::Object;

#[derive(Clone, Copy)]
pub(super) enum Field {
    Absent,
    Top(&'static str),
    /// A member of the object at [`ToolFields::parent`].
    Nested(&'static str),
}

#[derive(Clone, Copy)]
pub(super) struct ToolFields {
    pub parent: Option<&'static str>,
    pub id: Field,
    pub name: Field,
    /// The arguments or the result. If absent, the whole object is the payload.
    pub payload: Field,
}

impl ToolFields {
    /// Fields that are all at the top level.
    pub(super) const fn flat(id: &'static str, payload: &'static str) -> Self {
        let (id, name, payload) = (Field::Top(id), Field::Top("name"), Field::Top(payload));
        ToolFields { parent: None, id, name, payload }
    }

    /// Fields that are all in the object at `parent`.
    pub(super) const fn nested(
        parent: &'static str,
        id: &'static str,
        payload: &'static str,
    ) -> Self {
        let (id, name) = (Field::Nested(id), Field::Nested("name"));
        ToolFields { parent: Some(parent), id, name, payload: Field::Nested(payload) }
    }
}

/// A call or a result, with access to its fields.
pub(super) struct ToolObject<'a> {
    pub fields: ToolFields,
    outer: Object<'a>,
    inner: Object<'a>,
}

impl<'a> ToolObject<'a> {
    pub(super) fn new(outer: Object<'a>, fields: ToolFields) -> Self {
        let inner = fields.parent.map(|key| outer.object(key)).unwrap_or_default();
        ToolObject { fields, outer, inner }
    }

    fn locate(&mut self, field: Field) -> Option<(&mut Object<'a>, &'static str)> {
        match field {
            Field::Absent => None,
            Field::Top(key) => Some((&mut self.outer, key)),
            Field::Nested(key) => Some((&mut self.inner, key)),
        }
    }

    /// The value of `field` as JSON; `null` if it is absent.
    pub(super) fn get(&self, field: Field) -> &'a str {
        match field {
            Field::Absent => "null",
            Field::Top(key) => self.outer.value(key),
            Field::Nested(key) => self.inner.value(key),
        }
    }

    /// See [`Object::take`].
    pub(super) fn take(&mut self, field: Field) -> &'a str {
        self.locate(field).map_or("null", |(object, key)| object.take(key))
    }

    /// See [`Object::fill`].
    pub(super) fn fill(&mut self, field: Field, value: &'a str) {
        if let Some((object, key)) = self.locate(field) {
            object.fill(key, value);
        }
    }

    pub(super) fn write(self, out: &mut String) {
        let Some(parent) = self.fields.parent else { return self.outer.write(out) };
        let inner = self.inner.text();
        let mut outer: Object<'_> = self.outer;
        outer.set(parent, &inner);
        outer.write(out);
    }

    pub(super) fn into_text(self) -> String {
        let mut text = String::new();
        self.write(&mut text);
        text
    }
}
