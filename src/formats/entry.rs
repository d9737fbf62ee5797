//! An event as the passes of an export see it: its value, its templates and its message.

use std::borrow::Cow;

use super::Format;
use super::change::Report;
use super::object::Object;
use super::text::{lossy, quoted};
use crate::event::{Body, Event, excerpt};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    System,
    User,
    Assistant,
}

impl Role {
    pub(super) fn as_json(self) -> &'static str {
        match self {
            Role::System => r#""system""#,
            Role::User => r#""user""#,
            Role::Assistant => r#""assistant""#,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Content,
    Thinking,
    Call,
    Result,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// It was recorded in the target format.
    Native,
    Foreign(Format),
    /// The application wrote it, so its value is any JSON.
    Plain,
}

#[derive(Clone)]
pub(super) struct Entry<'a> {
    pub seq: u64,
    pub kind: Kind,
    /// A result has the role `User`.
    pub role: Role,
    pub origin: Origin,
    /// Adjacent entries with the same number form one message.
    pub group: usize,
    pub value: Cow<'a, str>,
    /// The template of its message. Empty for the format's minimal one.
    pub message: Cow<'a, str>,
    /// The key of the message or the request that `value` fills, if not the usual one.
    pub key: &'a str,
    /// `value` is a whole element of the request's array.
    pub is_item: bool,
    pub is_summary: bool,
    /// It stays at its index, and may be among the results of a turn: a later result of an
    /// asynchronous call, or other content of a tool message.
    pub is_detached: bool,
    /// A repair created it, or moved it here.
    pub is_inserted: bool,
    pub tool: Tool<'a>,
}

/// The fields of a call or a result.
#[derive(Clone, Default)]
pub(super) struct Tool<'a> {
    /// The run and the `call_id`.
    pub identity: (&'a str, &'a str),
    pub name: Cow<'a, str>,
    /// The provider's id, as JSON.
    pub id: Cow<'a, str>,
    pub template: Cow<'a, str>,
    pub is_error: bool,
    /// A call whose result may come in a later turn.
    pub is_async: bool,
    /// A call that the provider accepts with no result.
    pub may_be_open: bool,
    /// A call that waits for a person's approval.
    pub needs_approval: bool,
    /// A result after which its call continues.
    pub is_progress: bool,
    /// The index of a result's call, or of a call's first result, until the entries are reordered.
    pub partner: Option<usize>,
}

impl<'a> Entry<'a> {
    /// Application content, in a message of its own.
    pub(super) fn plain(seq: u64, role: Role, value: Cow<'a, str>) -> Self {
        Entry {
            seq,
            kind: Kind::Content,
            role,
            origin: Origin::Plain,
            group: usize::MAX - seq as usize,
            value,
            message: "".into(),
            key: "",
            is_item: false,
            is_summary: false,
            is_detached: false,
            is_inserted: false,
            tool: Tool::default(),
        }
    }

    /// A user's message that a repair adds because of the event at `seq`.
    pub(super) fn inserted(seq: u64, text: &str) -> Self {
        Entry { is_inserted: true, ..Entry::plain(seq, Role::User, quoted(text).into()) }
    }

    /// `None` for an event that a model does not see.
    pub(super) fn from_event(target: Format, event: &'a Event<'_>, seq: u64) -> Option<Self> {
        let (kind, role, value) = match &event.body {
            _ if event.hidden => return None,
            Body::SystemMessage { content } => (Kind::Content, Role::System, content),
            Body::UserMessage { content } | Body::Summary { content, .. } => {
                (Kind::Content, Role::User, content)
            }
            Body::AssistantMessage { content, .. } => (Kind::Content, Role::Assistant, content),
            Body::Thinking { content } => (Kind::Thinking, Role::Assistant, content),
            Body::ToolCall { args, .. } => (Kind::Call, Role::Assistant, args),
            Body::ToolResponse { result, .. } => (Kind::Result, Role::User, result),
            _ => return None,
        };
        let provider = Object::new(event.provider.as_ref().map_or("", |it| it.text()));
        let template = |key| Cow::Borrowed(provider.get(key).unwrap_or_default());
        let mut entry = Entry::plain(seq, role, value.text().into());
        (entry.kind, entry.is_summary) = (kind, matches!(event.body, Body::Summary { .. }));
        if let Some(source) = Format::from_name(provider.tag("format")) {
            entry.origin = if source == target { Origin::Native } else { Origin::Foreign(source) };
            (entry.message, entry.tool.template) = (template("message"), template("block"));
            (entry.key, entry.is_item) = (provider.tag("key"), provider.has("item"));
            entry.is_detached = provider.has("tool_message");
        }
        if let Body::ToolCall { call_id, tool, .. } | Body::ToolResponse { call_id, tool, .. } =
            &event.body
        {
            (entry.tool.identity, entry.tool.name) =
                ((&*event.run, &**call_id), Cow::Borrowed(&**tool));
            entry.tool.is_error = matches!(event.body, Body::ToolResponse { is_error: true, .. });
            entry.tool.is_async = provider.has("async");
            entry.tool.needs_approval = provider.has("approval");
            entry.tool.id = match provider.has("id") {
                true => provider.value("id").into(),
                false => quoted(call_id).into(),
            };
        } else if provider.has("progress_of") {
            (entry.kind, entry.tool.is_progress) = (Kind::Result, true);
            entry.tool.identity = (&event.run, provider.tag("progress_of"));
            entry.tool.id = provider.value("id").into();
        }
        Some(entry)
    }

    pub(super) fn is_native(&self) -> bool {
        self.origin == Origin::Native
    }

    /// Whether it is the content of a message, and not a call, a result, reasoning or an item.
    pub(super) fn is_message(&self) -> bool {
        self.kind == Kind::Content && !self.is_item
    }

    /// Whether it is a member of the request, and not part of a message.
    pub(super) fn is_request_member(&self) -> bool {
        !self.key.is_empty() && self.role != Role::Assistant
    }

    /// Whether it was recorded as a further part of the previous event's message.
    pub(super) fn is_continuation(&self) -> bool {
        self.origin != Origin::Plain && self.message.is_empty()
    }

    /// Names a call, or the call of a result, in a sentence.
    pub(super) fn describe_call(&self) -> String {
        match &*self.tool.id {
            "null" => "call without an id".into(),
            id => format!("call {:?}", excerpt(&lossy(id))),
        }
    }
}

/// How much an export may change native entries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Repairs {
    None,
    /// Every repair that neither moves nor adds a result.
    InPlace,
    All,
}

/// The state that the passes of one export share.
pub(super) struct Export<'a> {
    pub format: Format,
    pub repairs: Repairs,
    pub entries: Vec<Entry<'a>>,
    pub report: Report,
}

impl<'a> Export<'a> {
    /// Removes the entries for which `keep` returns false, and keeps `Tool::partner` consistent.
    pub(super) fn retain(&mut self, mut keep: impl FnMut(&mut Entry<'a>, &mut Report) -> bool) {
        let (mut removed, mut index) = (Vec::new(), 0);
        self.entries.retain_mut(|entry| {
            let is_kept = keep(entry, &mut self.report);
            removed.extend((!is_kept).then_some(index));
            index += 1;
            is_kept
        });
        if removed.is_empty() {
            return;
        }
        for Entry { tool, .. } in &mut self.entries {
            let shift = |old: usize| Some(old - removed.binary_search(&old).err()?);
            tool.partner = tool.partner.and_then(shift);
        }
    }
}
