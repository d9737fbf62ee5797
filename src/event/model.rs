//! `Event`: the fields that all event types share.

use std::borrow::Cow;

use super::field::{Field, Sink};
use super::{Body, Json};

const LAST_TAG_OF_FORMAT_1: u8 = 19;

/// One entry in a session. It borrows its text where it can; `Event<'static>` owns it.
///
/// ```
/// use keelog::{Body, Event, Json};
///
/// let line = r#"{"session":"s","run":"r1","type":"user_message","content":"Hi"}"#;
/// let event = Event::new("s", "r1", Body::UserMessage { content: Json::string("Hi") });
/// assert_eq!(Event::parse(line)?, event);
/// assert_eq!(event.to_string(), line);
/// # Ok::<(), keelog::EventError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event<'a> {
    /// The conversation.
    pub session: Cow<'a, str>,
    /// The attempt within it.
    pub run: Cow<'a, str>,
    /// The position in the session, from 1. Leave it 0 for the log to fill in.
    pub seq: u64,
    /// Unix time in milliseconds. An append fills it in; an import does not.
    pub ts: Option<u64>,
    /// Makes an append safe to repeat: a second event with this id is a duplicate.
    pub id: Option<Cow<'a, str>>,
    /// The model does not see this event.
    pub hidden: bool,
    /// What a provider's format needs to rebuild its message.
    pub provider: Option<Json<'a>>,
    /// The type and its fields.
    pub body: Body<'a>,
}

impl<'a> Event<'a> {
    /// An event with none of the optional fields.
    pub fn new(
        session: impl Into<Cow<'a, str>>,
        run: impl Into<Cow<'a, str>>,
        body: Body<'a>,
    ) -> Self {
        let (session, run) = (session.into(), run.into());
        Event { session, run, seq: 0, ts: None, id: None, hidden: false, provider: None, body }
    }

    /// The oldest format version whose readers understand this event.
    #[inline(always)]
    pub(crate) fn get_format_version(&self) -> u32 {
        let is_of_guard = |provider: &Json<'_>| provider.text().starts_with(r#"{"keelog":"#);
        let is_new = self.body.tag() > LAST_TAG_OF_FORMAT_1
            || (self.hidden && self.provider.as_ref().is_some_and(is_of_guard));
        1 + u32::from(is_new)
    }

    /// Takes from `stored` what an append fills in, wherever this event lacks it.
    pub(crate) fn fill_from(&mut self, stored: &Event<'static>) {
        fn fill<T: Clone>(field: &mut Option<T>, stored: &Option<T>) {
            *field = field.take().or_else(|| stored.clone());
        }
        if self.seq == 0 {
            self.seq = stored.seq;
        }
        fill(&mut self.ts, &stored.ts);
        match (&mut self.body, &stored.body) {
            (
                Body::ToolDispatch { operation_id, args_digest, mode, .. },
                Body::ToolDispatch {
                    operation_id: id, args_digest: digest, mode: stored_mode, ..
                },
            ) => {
                fill(operation_id, id);
                fill(args_digest, digest);
                fill(mode, stored_mode);
            }
            (
                Body::ToolResponse { operation_id, .. },
                Body::ToolResponse { operation_id: id, .. },
            ) => {
                fill(operation_id, id);
            }
            _ => {}
        }
    }

    /// Copies whatever is borrowed.
    pub fn into_owned(self) -> Event<'static> {
        Event {
            session: self.session.into_static(),
            run: self.run.into_static(),
            seq: self.seq,
            ts: self.ts,
            id: self.id.into_static(),
            hidden: self.hidden,
            provider: self.provider.into_static(),
            body: self.body.into_owned(),
        }
    }

    #[inline(always)]
    pub(super) fn write_fields<'e>(&'e self, sink: &mut impl Sink<'e>) {
        sink.name("session", &self.session);
        sink.name("run", &self.run);
        if self.seq > 0 {
            sink.number("seq", self.seq);
        }
        self.ts.write("ts", sink);
        sink.name("type", self.body.type_name());
        self.id.write("id", sink);
        sink.flag("hidden", self.hidden);
        self.body.write(sink);
        self.provider.write("provider", sink);
    }
}
