//! Reads the JSON form.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::field::{Field, Source, StringEnum};
use super::json::{self, Part};
use super::{Body, Continues, Event, EventError, Json, enums, excerpt};

impl<'a> Event<'a> {
    /// Reads one event from a JSON object.
    pub fn parse(text: &'a str) -> Result<Self, EventError> {
        // Without white space to drop, the event can borrow the caller's text.
        match compact(text, 1)? {
            Cow::Borrowed(text) => from_object(text),
            Cow::Owned(text) => from_object(&text).map(Event::into_owned),
        }
    }

    /// Reads one line of the JSON form: an event, or an array of events that is one batch.
    pub fn parse_batch(text: &'a str) -> Result<Vec<Self>, EventError> {
        if !text.trim_ascii_start().starts_with('[') {
            return Ok(vec![Event::parse(text)?]);
        }
        match compact(text, 2)? {
            Cow::Borrowed(text) => from_array(text).collect(),
            Cow::Owned(text) => from_array(&text).map(|it| it.map(Event::into_owned)).collect(),
        }
    }
}

/// Checked JSON with no white space, whose payloads lie `levels` deep inside it.
fn compact(text: &str, levels: usize) -> Result<Cow<'_, str>, EventError> {
    Json::parse_nested(text.trim_matches([' ', '\t', '\r', '\n']), levels).map(Json::into_text)
}

fn from_array(text: &str) -> impl Iterator<Item = Result<Event<'_>, EventError>> {
    json::elements(text).map(|part| from_object(part.0))
}

fn from_object(text: &str) -> Result<Event<'_>, EventError> {
    let mut object = Object::new(text)?;
    let type_name = object.name("type")?;
    let body = match Body::tag_of(&type_name) {
        Some(tag) => Body::read(tag, &mut object)?,
        None => None,
    };
    let seq = Option::<u64>::read("seq", &mut object)?;
    if seq == Some(0) {
        return Err(EventError::WrongValue { key: "seq", expected: "1 or more" });
    }
    let event = Event {
        body: body.ok_or_else(|| EventError::UnknownType(excerpt(&type_name)))?,
        session: object.name("session")?,
        run: object.name("run")?,
        seq: seq.unwrap_or(0),
        ts: Field::read("ts", &mut object)?,
        id: Field::read("id", &mut object)?,
        hidden: object.flag("hidden")?,
        provider: Field::read("provider", &mut object)?,
    };
    if let Some((key, _)) = object.unread.first() {
        return Err(EventError::UnknownKey {
            key: excerpt(key),
            type_name: event.body.type_name(),
        });
    }
    event.check()?;
    Ok(event)
}

struct Object<'a> {
    unread: SmallVec<(Cow<'a, str>, Part<'a>), 12>,
}

impl<'a> Object<'a> {
    fn new(text: &'a str) -> Result<Self, EventError> {
        // More than any event has, so that one of them will be named as unknown.
        const MAX_KEYS: usize = 64;
        if !text.starts_with('{') {
            return Err(EventError::NotAnObject);
        }
        let mut object = Object { unread: SmallVec::new() };
        for (key, value) in json::members(text).take(MAX_KEYS) {
            let key = json::unquote(key).unwrap_or(Cow::Borrowed(key));
            if object.find(&key).is_some() {
                return Err(EventError::DuplicateKey(excerpt(&key)));
            }
            object.unread.push((key, value));
        }
        Ok(object)
    }

    fn find(&self, key: &str) -> Option<usize> {
        self.unread.iter().position(|(name, _)| name == key)
    }

    fn take(&mut self, key: &'static str) -> Result<Part<'a>, EventError> {
        match self.find(key) {
            Some(index) => Ok(self.unread.swap_remove(index).1),
            None => Err(EventError::MissingKey(key)),
        }
    }

    fn convert<T>(
        &mut self,
        key: &'static str,
        expected: &'static str,
        convert: impl FnOnce(&'a str) -> Option<T>,
    ) -> Result<T, EventError> {
        convert(self.take(key)?.0).ok_or(EventError::WrongValue { key, expected })
    }
}

impl<'a> Source<'a> for Object<'a> {
    type Error = EventError;

    fn is_present(&mut self, key: &'static str, null_is_value: bool) -> Result<bool, EventError> {
        let Some(index) = self.find(key) else { return Ok(false) };
        let is_absent = !null_is_value && self.unread[index].1.0 == "null";
        if is_absent {
            self.unread.swap_remove(index);
        }
        Ok(!is_absent)
    }

    fn name(&mut self, key: &'static str) -> Result<Cow<'a, str>, EventError> {
        self.convert(key, "a string (of whole characters)", json::unquote)
    }

    fn json(&mut self, key: &'static str) -> Result<Json<'a>, EventError> {
        self.take(key).map(Json::from)
    }

    fn number(&mut self, key: &'static str) -> Result<u64, EventError> {
        self.convert(key, "a whole number that is not negative", |text| text.parse().ok())
    }

    fn flag(&mut self, key: &'static str) -> Result<bool, EventError> {
        Ok(self.is_present(key, false)?
            && self.convert(key, "true or false", |t| t.parse().ok())?)
    }

    fn variant<W: StringEnum>(&mut self, key: &'static str) -> Result<W, EventError> {
        enums::parse(key, &self.name(key)?)
    }

    fn continues(&mut self, key: &'static str) -> Result<Box<Continues>, EventError> {
        let expected = "an object with run, seq, boundary_digest and replay_digest, and no more";
        self.convert(key, expected, |text| {
            text.starts_with('{').then(|| serde_json::from_str(text).ok())?
        })
    }
}
