//! The conversions between messages and events that need no log.

use super::entry::Repairs;
use super::export::{build_items, build_request};
use super::import::{parse_batch, parse_conversation};
use super::{Change, Format, Item, Request};
use crate::event::{Body, Event, EventError, Json, RunStatus};

impl Format {
    /// The events of a reply, a request, an array of messages or one message, with no session and
    /// no run: [`Run::append`](crate::Run::append) gives them its own.
    ///
    /// `open_calls` has the `call_id` and the tool of each call that a result in `messages` may
    /// answer, besides those in `messages` itself. A call of a truncated or refused reply is
    /// followed by a result that says that it never ran.
    ///
    /// ```
    /// use keelog::{Json, formats::Format};
    ///
    /// let items = Json::parse(r#"[{"type":"function_call_output","call_id":"c1","output":"4"}]"#)?;
    /// let events = Format::OpenaiResponses.events(&items, [("c1", "add")])?;
    /// assert_eq!(events[0].body.type_name(), "tool_response");
    /// assert_eq!(Format::OpenaiResponses.items(&events)[0].json, items.elements().next().unwrap());
    /// # Ok::<(), keelog::EventError>(())
    /// ```
    pub fn events<'a, 'c>(
        self,
        messages: &'a Json<'_>,
        open_calls: impl IntoIterator<Item = (&'c str, &'c str)>,
    ) -> Result<Vec<Event<'a>>, EventError> {
        Ok(parse_batch(self, messages, open_calls)?.events)
    }

    /// The messages that `events` were made from, in their order and with nothing repaired. Events
    /// from elsewhere are converted. To send a history to a provider, use [`request`](Self::request).
    pub fn items(self, events: &[Event<'_>]) -> Vec<Item> {
        build_items(self, events, Repairs::None).0
    }

    /// The Responses items of `events` under the rules of a [`request`](Self::request), and the
    /// changes that those made. A call with no result gets none, since it may await an approval.
    pub fn repair_responses_items(events: &[Event<'_>]) -> (Vec<Item>, Vec<Change>) {
        build_items(Format::OpenaiResponses, events, Repairs::InPlace)
    }

    /// A [history](crate::History) as a request that the provider accepts. A valid conversation
    /// comes back byte for byte; any other is repaired or converted, and each change is listed.
    ///
    /// ```
    /// use keelog::{Body, Event, Json, formats::Format};
    ///
    /// let content = Json::parse(r#""Cut \ud83d""#)?;
    /// let request = Format::Anthropic.request(&[Event::new("s", "r1", Body::UserMessage { content })]);
    /// assert_eq!(request.json.text(), r#"{"messages":[{"role":"user","content":"Cut \ufffd"}]}"#);
    /// assert_eq!(request.changes.len(), 1);
    /// # Ok::<(), keelog::EventError>(())
    /// ```
    pub fn request(self, history: &[Event<'_>]) -> Request {
        build_request(self, history)
    }

    /// A request, or an array of messages, as a whole session for [`Log::import`](crate::Log::import).
    ///
    /// It is one run with no `protocol`, so a call with no result is `indeterminate`. The run is
    /// `completed` unless there is such a call.
    ///
    /// ```
    /// use keelog::{Json, formats::Format};
    ///
    /// # let dir = tempfile::tempdir()?;
    /// # let (log, _) = keelog::Log::open(dir.path().join("log"))?;
    /// let chat = Json::parse(r#"{"model":"m","messages":[{"role":"user","content":"Hi"}]}"#)?;
    /// log.import(Format::OpenaiChat.session("chat-1", &chat)?)?;
    /// assert_eq!(log.history_as("chat-1", Format::OpenaiChat)?.json, chat);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn session<'a>(
        self,
        name: &'a str,
        conversation: &'a Json<'_>,
    ) -> Result<Vec<Event<'a>>, EventError> {
        let parser = parse_conversation(self, conversation)?;
        let is_complete = parser.calls.all.iter().all(|call| !call.is_open);
        let mut events = parser.events;
        if is_complete {
            events.push(Event::new("", "", Body::RunEnded { status: RunStatus::Completed }));
        }
        events.iter_mut().for_each(|event| (event.session, event.run) = (name.into(), "r1".into()));
        Ok(events)
    }
}
