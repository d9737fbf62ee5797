//! Builds the events of one document, as a provider's module directs.
//!
//! An event holds the text, the arguments or the result. Its `provider` holds the rest, as
//! *templates*: the provider's own objects, with a placeholder for each value that an event holds.

use std::fmt;

use foldhash::HashSet;

use super::Format;
use super::calls::{Calls, ResultKey};
use super::entry::Role;
use super::fields::{Field, ToolObject};
use super::object::{Object, is_array, is_empty, is_object, is_string, list};
use super::text::{lossy, quoted};
use super::unknown::list_unknown_members;
use crate::event::{Body, Event, EventError, Json, excerpt};
use crate::recovery::CallStatus;

pub(super) type Result<T = ()> = std::result::Result<T, EventError>;

/// Members to add to an event's `provider`, with JSON values.
pub(super) type Members<'m> = &'m [(&'m str, &'m str)];

/// The position of an event's source in its document.
#[derive(Clone, Copy, Default)]
pub(super) struct Location {
    pub key: &'static str,
    pub index: Option<usize>,
    pub block: Option<(&'static str, usize)>,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.key)?;
        self.index.map_or(Ok(()), |index| write!(f, "[{index}]"))?;
        let separator = if self.key.is_empty() && self.index.is_none() { "" } else { "." };
        self.block.map_or(Ok(()), |(key, index)| write!(f, "{separator}{key}[{index}]"))
    }
}

#[derive(Default)]
pub(super) struct CallOptions<'o> {
    /// The tool's name, for a type of call that has none.
    pub default_tool: Option<&'static str>,
    /// A JSON string that qualifies the tool's name.
    pub namespace: Option<&'o str>,
    /// The types that its result may have, the correct one first.
    pub result_types: &'static [&'static str],
    /// A member of `provider` to set to `true`.
    pub flag: Option<&'static str>,
}

#[derive(Default)]
pub(super) struct ResultOptions<'o> {
    pub is_error: bool,
    /// The call continues, and has further results.
    pub is_progress: bool,
    pub result_type: &'o str,
    pub is_id_optional: bool,
}

/// Returns the format that a block belongs to, if the given one does not accept it.
pub(super) type FindOwner = fn(Format, &Object<'_>) -> Option<Format>;

pub(super) struct Parser<'a> {
    pub format: Format,
    find_owner: FindOwner,
    /// The document is a whole stored conversation, and not a batch of a live run.
    pub is_conversation: bool,
    /// The messages are those of a response with a completed status.
    pub is_complete_reply: bool,
    pub events: Vec<Event<'a>>,
    /// One for each event.
    pub locations: Vec<Location>,
    pub location: Location,
    /// The template of the message that the next event begins.
    pub message_template: Option<String>,
    pub calls: Calls<'a>,
    /// The JSON ids of the calls that the provider runs.
    pub hosted_call_ids: HashSet<&'a str>,
    /// Increases whenever the model's turn ends.
    turn: usize,
    turn_has_call: bool,
}

impl<'a> Parser<'a> {
    pub(super) fn new(format: Format, find_owner: FindOwner) -> Self {
        Parser {
            format,
            find_owner,
            is_conversation: false,
            is_complete_reply: false,
            events: Vec::new(),
            locations: Vec::new(),
            location: Location::default(),
            message_template: None,
            calls: Calls::default(),
            hosted_call_ids: HashSet::default(),
            turn: 1,
            turn_has_call: false,
        }
    }

    /// Calls `parse` with the text of each element of the array `messages`.
    pub(super) fn parse_messages(
        &mut self,
        messages: &'a str,
        mut parse: impl FnMut(&mut Self, &'a str) -> Result,
    ) -> Result {
        if !is_array(messages) {
            return Err(self.error("expected an array"));
        }
        for (index, message) in list(messages).enumerate() {
            (self.location.index, self.location.block) = (Some(index), None);
            parse(self, message)?;
        }
        Ok(())
    }

    pub(super) fn parse_object(&self, message: &'a str) -> Result<Object<'a>> {
        match is_object(message) {
            true => Ok(Object::new(message)),
            false => Err(self.error("a message must be an object")),
        }
    }

    /// The role of a message whose roles have their usual names.
    pub(super) fn parse_role(&self, message: &Object<'_>) -> Result<Role> {
        match message.tag("role") {
            "system" | "developer" => Ok(Role::System),
            "user" => Ok(Role::User),
            "assistant" => Ok(Role::Assistant),
            "" => Err(self.error(r#"a message must have a "role""#)),
            role => Err(self.error(format!("unknown role {:?}", excerpt(role)))),
        }
    }

    /// Fails if `message` keeps content where this format has none, since export would lose it.
    pub(super) fn check_message(&self, message: &Object<'_>, content_key: &str) -> Result {
        for key in ["parts", "content", "toolInvocations"] {
            if key != content_key && !is_empty(message.value(key)) {
                return Err(self.error(format!("a message in this format has no {key:?}")));
            }
        }
        Ok(())
    }

    /// Starts a message whose content is all in `content_key`, and returns that content.
    pub(super) fn begin_message(
        &mut self,
        mut message: Object<'a>,
        content_key: &'static str,
    ) -> Result<&'a str> {
        if !is_empty(message.value("tool_calls")) {
            return Err(self.error(r#"only an assistant in openai-chat has "tool_calls""#));
        }
        self.check_message(&message, content_key)?;
        self.check_empty_message(&message, content_key, &[])?;
        let content = message.take(content_key);
        self.message_template = Some(message.text());
        Ok(content)
    }

    /// An empty message is removed on export, so it may have no text under an unknown key.
    pub(super) fn check_empty_message(
        &self,
        message: &Object<'_>,
        content_key: &str,
        known_keys: &[&str],
    ) -> Result {
        if !is_empty(message.value(content_key))
            || message.has(content_key) && !self.is_conversation
        {
            return Ok(());
        }
        list_unknown_members(message, known_keys).next().map_or(Ok(()), |(key, _)| {
            let key = excerpt(key);
            Err(self
                .error(format!("a message has no {content_key:?}, but the unknown key {key:?}")))
        })
    }

    /// Calls `parse` with each block of `content`, once it is known to be of this format. Content
    /// with no block becomes one event. `is_typed`: blocks have a `type`, and content may be text.
    pub(super) fn parse_blocks(
        &mut self,
        role: Role,
        (key, content): (&'static str, &'a str),
        is_typed: bool,
        mut parse: impl FnMut(&mut Self, &'a str, Object<'a>) -> Result,
    ) -> Result {
        self.visit_blocks((key, content), is_typed, &mut parse)?;
        if !is_array(content) || content == "[]" {
            self.add_content(role, content, &[]);
        }
        Ok(())
    }

    /// Adds typed content that has no call or result. Each block of a user's message is an event,
    /// so that one image can be replaced alone.
    pub(super) fn parse_content(&mut self, role: Role, content: &'a str) -> Result {
        if role == Role::User {
            return self.parse_blocks(role, ("content", content), true, |parser, text, _| {
                parser.add_content(role, text, &[]);
                Ok(())
            });
        }
        self.visit_blocks(("content", content), true, |_, _, _| Ok(()))?;
        self.add_content(role, content, &[]);
        Ok(())
    }

    /// As [`parse_blocks`](Self::parse_blocks), but adds no event itself.
    pub(super) fn visit_blocks(
        &mut self,
        (key, content): (&'static str, &'a str),
        is_typed: bool,
        mut visit: impl FnMut(&mut Self, &'a str, Object<'a>) -> Result,
    ) -> Result {
        if !(content == "null" || is_array(content) || is_typed && is_string(content)) {
            let expected = if is_typed { "a string or an array" } else { "an array" };
            return Err(self.error(format!("{key} must be {expected} of blocks")));
        }
        for (index, text) in list(content).enumerate() {
            self.location.block = Some((key, index));
            if !is_object(text) {
                return Err(self.error("a content block must be an object"));
            }
            let block = Object::new(text);
            if let Some(owner) = (self.find_owner)(self.format, &block) {
                return Err(self.error(format!("this block belongs to the format {owner}")));
            }
            if block.string("type").is_some() != is_typed {
                let expected = if is_typed { "must have a" } else { "in this format has no" };
                return Err(self.error(format!("a content block {expected} \"type\"")));
            }
            visit(self, text, block)?;
        }
        self.location.block = None;
        Ok(())
    }

    /// Adds the value of the request's member `key` as a message.
    pub(super) fn add_request_member(&mut self, role: Role, key: &str, content: &'a str) {
        self.add_content(role, content, &[("key", &quoted(key))]);
    }

    pub(super) fn add_content(&mut self, role: Role, content: &'a str, members: Members<'_>) {
        let content = Json::trusted(content);
        let body = match role {
            Role::System => Body::SystemMessage { content },
            Role::User => Body::UserMessage { content },
            Role::Assistant => Body::AssistantMessage { content, is_final: false },
        };
        self.push(body, members);
    }

    pub(super) fn add_thinking(&mut self, content: &'a str, members: Members<'_>) {
        self.push(Body::Thinking { content: Json::trusted(content) }, members);
    }

    /// `text` is the JSON of `call`.
    pub(super) fn add_call(
        &mut self,
        role: Role,
        text: &'a str,
        mut call: ToolObject<'a>,
        options: CallOptions<'_>,
    ) -> Result {
        if role != Role::Assistant {
            return Err(self.error("only an assistant calls tools"));
        }
        let mut tool = match (call.get(call.fields.name), options.default_tool) {
            (name, _) if is_string(name) => lossy(name),
            (_, Some(name)) => name.into(),
            _ => return Err(self.error("a tool call must have a name")),
        };
        // OpenAI gives a deferred tool that has no namespace its own name as one.
        if let Some(namespace) = options.namespace.map(lossy).filter(|it| !it.is_empty())
            && namespace != tool
        {
            tool = format!("{namespace}.{tool}").into();
        }
        let args = match call.fields.payload {
            Field::Absent => text,
            field => call.take(field),
        };
        let id = call.take(call.fields.id);
        let opened = self.calls.open(id, tool, self.turn, options.result_types);
        let (call_id, tool) = (opened.call_id.clone(), opened.tool.clone());
        let members =
            [("id", id), ("block", &call.into_text()), (options.flag.unwrap_or_default(), "true")];
        let body = Body::ToolCall { call_id, tool, args: Json::trusted(args) };
        self.push(body, &members[..2 + usize::from(options.flag.is_some())]);
        self.turn_has_call = true;
        Ok(())
    }

    pub(super) fn add_result(&mut self, mut result: ToolObject<'a>, options: ResultOptions<'_>) {
        let ResultOptions { is_error, is_progress, result_type, is_id_optional } = options;
        let (id, tool) = (result.take(result.fields.id), lossy(result.get(result.fields.name)));
        let (key, payload) =
            (ResultKey { id, tool: &tool, result_type, is_id_optional }, result.fields.payload);
        let value = result.take(payload);
        let template = result.into_text();
        if is_progress && let Some(index) = self.calls.find_open(key) {
            let call_id = quoted(&self.calls.all[index].call_id);
            let members = [("id", id), ("block", &template), ("progress_of", &call_id)];
            return self.add_content(Role::User, value, &members);
        }
        let (call_id, tool) = self.calls.close(key);
        let result = Json::trusted(value);
        let (operation_id, settled) = (None, None);
        let body = Body::ToolResponse { call_id, tool, operation_id, result, is_error, settled };
        self.push(body, &[("id", id), ("block", &template)]);
    }

    /// `id` is JSON.
    pub(super) fn has_open_call(&mut self, id: &'a str) -> bool {
        self.calls
            .find_open(ResultKey { id, tool: "", result_type: "", is_id_optional: false })
            .is_some()
    }

    pub(super) fn count_calls(&self) -> usize {
        self.calls.all.len()
    }

    /// Marks the calls from index `start` on as ones that must not run.
    pub(super) fn deny_calls(&mut self, start: usize, reason: &str) {
        for call in &mut self.calls.all[start..] {
            call.denial.get_or_insert_with(|| reason.into());
        }
    }

    /// Denies the calls from index `start` on, unless the member `key` of `reply` is absent or is
    /// one of `complete_values`. It is `null` while a stream is unfinished.
    pub(super) fn deny_unless_complete(
        &mut self,
        start: usize,
        reply: &Object<'_>,
        key: &str,
        complete_values: &[&str],
    ) {
        if reply.has(key) && !complete_values.contains(&reply.tag(key)) {
            let value = excerpt(reply.value(key));
            self.deny_calls(start, &format!("Its reply was not completed: {key} is {value}."));
        }
    }

    /// Answers each denied call that has no result, so that neither a caller nor recovery runs it.
    pub(super) fn settle_denied_calls(&mut self) {
        let never_ran = CallStatus::DefinitelyNotDispatched.standard_text();
        for call in self.calls.all.iter().filter(|call| call.is_open) {
            let Some(reason) = &call.denial else { continue };
            let body = Body::ToolResponse {
                call_id: call.call_id.clone(),
                tool: call.tool.clone(),
                operation_id: None,
                result: Json::string(&format!("{never_ran} {reason}")),
                is_error: true,
                settled: Some(Json::string("denied")),
            };
            self.events.push(Event::new("", "", body));
        }
    }

    pub(super) fn push(&mut self, body: Body<'a>, members: Members<'_>) {
        use Body::{AssistantMessage, Thinking, ToolCall};
        if !matches!(body, AssistantMessage { .. } | Thinking { .. } | ToolCall { .. }) {
            self.end_turn();
        }
        let (template, mut provider) = (self.message_template.take(), Object::default());
        provider.set("format", self.format.as_json());
        provider.fill("message", template.as_deref().unwrap_or("null"));
        members.iter().for_each(|(key, value)| provider.set(key, value));
        let provider = Some(Json::trusted(provider.text()));
        self.events.push(Event { provider, ..Event::new("", "", body) });
        self.locations.push(self.location);
    }

    /// A turn with no call is a final answer, which recovery must not trim.
    pub(super) fn end_turn(&mut self) {
        if let Some(Body::AssistantMessage { is_final, .. }) =
            self.events.last_mut().map(|event| &mut event.body)
        {
            *is_final = !self.turn_has_call;
        }
        (self.turn, self.turn_has_call) = (self.turn + 1, false);
    }

    pub(super) fn error(&self, problem: impl Into<String>) -> EventError {
        let (format, path) = (self.format.as_str(), self.location.to_string());
        EventError::Transcript { format, path, problem: problem.into() }
    }
}
