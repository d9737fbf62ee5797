//! The event types and their fields. Order and numbers here are the format on disk.

use std::borrow::Cow;

use super::field::{Field, Sink, Source};
use super::{Continues, Disposition, Json, Mode, Observation, RunStatus};

/// The `protocol` of a run in which no tool starts before its dispatch is durable.
pub const PROTOCOL: &str = "dispatch_v1";

macro_rules! key {
    (is_final) => {
        "final"
    };
    ($field:ident) => {
        stringify!($field)
    };
}

macro_rules! bodies {
    ($($(#[$doc:meta])* $tag:literal $text:literal $variant:ident {
        $($(#[$field_doc:meta])* $field:ident: $type:ty,)*
    })*) => {
        /// An event's type, with the fields of that type.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Body<'a> {
            $($(#[$doc])* $variant { $($(#[$field_doc])* $field: $type,)* },)*
        }

        impl<'a> Body<'a> {
            /// The event's `type` in JSON.
            pub fn type_name(&self) -> &'static str {
                match self {
                    $(Body::$variant { .. } => $text,)*
                }
            }

            /// Copies whatever is borrowed.
            pub fn into_owned(self) -> Body<'static> {
                match self {
                    $(Body::$variant { $($field),* } => Body::$variant { $($field: $field.into_static()),* },)*
                }
            }

            pub(super) fn tag(&self) -> u8 {
                match self {
                    $(Body::$variant { .. } => $tag,)*
                }
            }

            pub(super) fn tag_of(type_name: &str) -> Option<u8> {
                match type_name {
                    $($text => Some($tag),)*
                    _ => None,
                }
            }

            #[inline(always)]
            pub(super) fn write<'e>(&'e self, sink: &mut impl Sink<'e>) {
                match self {
                    $(Body::$variant { $($field),* } => { $($field.write(key!($field), sink);)* })*
                }
            }

            #[inline(always)]
            pub(super) fn read<S: Source<'a>>(tag: u8, source: &mut S) -> Result<Option<Self>, S::Error> {
                Ok(match tag {
                    $($tag => {
                        $(let $field = Field::read(key!($field), source)?;)*
                        source.end_body()?;
                        Some(Body::$variant { $($field),* })
                    })*
                    _ => None,
                })
            }
        }
    };
}

bodies! {
    /// Begins a run.
    1 "run_started" RunStarted {
        /// [`PROTOCOL`], or none for history that was recorded elsewhere.
        protocol: Option<Cow<'a, str>>,
        /// The application's fingerprint of its workspace and tools.
        environment: Option<Json<'a>>,
        /// The history that this run resumes.
        continues: Option<Box<Continues>>,
    }
    /// Ends a run.
    2 "run_ended" RunEnded {
        /// How.
        status: RunStatus,
    }
    /// Instructions to the model.
    3 "system_message" SystemMessage {
        /// Any JSON.
        content: Json<'a>,
    }
    /// What the user said.
    4 "user_message" UserMessage {
        /// Any JSON.
        content: Json<'a>,
    }
    /// What the model said.
    5 "assistant_message" AssistantMessage {
        /// Any JSON.
        content: Json<'a>,
        /// `final` in JSON: this is a finished answer to the user.
        is_final: bool,
    }
    /// The model's reasoning.
    6 "thinking" Thinking {
        /// Any JSON.
        content: Json<'a>,
    }
    /// The model asks for a tool.
    7 "tool_call" ToolCall {
        /// Names the call within its run.
        call_id: Cow<'a, str>,
        /// The tool's name.
        tool: Cow<'a, str>,
        /// Any JSON; a string if the model's arguments came as text.
        args: Json<'a>,
    }
    /// The tool is about to run. An append fills in the fields that are `None`.
    8 "tool_dispatch" ToolDispatch {
        /// The call.
        call_id: Cow<'a, str>,
        /// The tool's name.
        tool: Cow<'a, str>,
        /// Globally unique, and the same in every retry: the tool's idempotency key.
        operation_id: Option<Cow<'a, str>>,
        /// The digest of the call's tool and arguments.
        args_digest: Option<Cow<'a, str>>,
        /// What the tool promises about a second attempt.
        mode: Option<Mode>,
    }
    /// A call's result.
    9 "tool_response" ToolResponse {
        /// The call.
        call_id: Cow<'a, str>,
        /// The tool's name.
        tool: Cow<'a, str>,
        /// The dispatch that this answers, if there was one. An append fills it in.
        operation_id: Option<Cow<'a, str>>,
        /// Any JSON.
        result: Json<'a>,
        /// Whether the result reports a failure.
        is_error: bool,
        /// A JSON string that says why, when a person, a policy or a late result closed the call.
        settled: Option<Json<'a>>,
    }
    /// The tool is about to run again.
    10 "tool_retried" ToolRetried {
        /// The dispatch.
        operation_id: Cow<'a, str>,
    }
    /// An observer looked for the call's effect.
    11 "tool_reconciled" ToolReconciled {
        /// The dispatch.
        operation_id: Cow<'a, str>,
        /// What it saw.
        observation: Observation,
    }
    /// What recovery made of the observation.
    12 "recovery_decided" RecoveryDecided {
        /// The dispatch.
        operation_id: Cow<'a, str>,
        /// The decision.
        disposition: Disposition,
    }
    /// Acknowledged events may be missing here.
    13 "log_gap" LogGap {}
    /// Someone takes responsibility for the gap.
    14 "gap_accepted" GapAccepted {
        /// A JSON string that says who, or why.
        note: Option<Json<'a>>,
    }
    /// The application's own event, which the model never sees.
    15 "custom" Custom {
        /// What sort of event it is.
        kind: Cow<'a, str>,
        /// Any JSON.
        data: Json<'a>,
    }
    /// Stands in the replay for everything up to `through`, system messages aside.
    16 "summary" Summary {
        /// The last `seq` that it covers.
        through: u64,
        /// Any JSON.
        content: Json<'a>,
    }
    /// Takes the messages after `to` out of the replay.
    17 "rewound" Rewound {
        /// The last `seq` that stays.
        to: u64,
    }
    /// Swaps a message's content, or a result, in the replay.
    18 "replaced" Replaced {
        /// The `seq` of the message or response.
        target: u64,
        /// What the model sees instead.
        content: Json<'a>,
    }
    /// The events before this one are inherited from another session.
    19 "forked" Forked {
        /// The session that wrote the event just before this one.
        parent: Cow<'a, str>,
    }
    /// The tool has stopped to wait for an answer, and may be resumed.
    20 "tool_paused" ToolPaused {
        /// The dispatch.
        operation_id: Cow<'a, str>,
    }
    /// The paused tool is about to run again.
    21 "tool_resumed" ToolResumed {
        /// The dispatch.
        operation_id: Cow<'a, str>,
    }
    /// An attempt has ended with an unknown outcome, and its process has survived.
    22 "tool_attempt_ended" ToolAttemptEnded {
        /// The dispatch.
        operation_id: Cow<'a, str>,
        /// A JSON string that says how it ended.
        cause: Json<'a>,
    }
    /// The call is to a keyed tool, whose key decides whether the effect runs.
    23 "tool_keyed" ToolKeyed {
        /// The dispatch.
        operation_id: Cow<'a, str>,
        /// The session that stores the key.
        key_session: Cow<'a, str>,
    }
}

impl<'a> Body<'a> {
    /// Builds the `run_started` of a run that records every dispatch.
    pub(crate) fn start_run(environment: Option<Json<'a>>, continues: Option<Continues>) -> Self {
        let (protocol, continues) = (Some(Cow::Borrowed(PROTOCOL)), continues.map(Box::new));
        Body::RunStarted { protocol, environment, continues }
    }

    /// The `call_id` of a call, dispatch or response.
    pub fn call_id(&self) -> Option<&str> {
        match self {
            Body::ToolCall { call_id, .. }
            | Body::ToolDispatch { call_id, .. }
            | Body::ToolResponse { call_id, .. } => Some(call_id),
            _ => None,
        }
    }

    /// The `content` of a message or summary, or the `result` of a response.
    pub fn content(&self) -> Option<&Json<'a>> {
        match self {
            Body::SystemMessage { content }
            | Body::UserMessage { content }
            | Body::AssistantMessage { content, .. }
            | Body::Thinking { content }
            | Body::Summary { content, .. }
            | Body::ToolResponse { result: content, .. } => Some(content),
            _ => None,
        }
    }

    pub(crate) fn content_mut(&mut self) -> Option<&mut Json<'a>> {
        match self {
            Body::SystemMessage { content }
            | Body::UserMessage { content }
            | Body::AssistantMessage { content, .. }
            | Body::Thinking { content }
            | Body::Summary { content, .. }
            | Body::ToolResponse { result: content, .. } => Some(content),
            _ => None,
        }
    }

    /// Whether a tool runs once this is acknowledged.
    pub(crate) fn starts_attempt(&self) -> bool {
        matches!(
            self,
            Body::ToolDispatch { .. } | Body::ToolRetried { .. } | Body::ToolResumed { .. }
        )
    }

    /// Whether validating this takes the session's earlier events, and not only its state.
    pub(crate) fn needs_history(&self) -> bool {
        self.is_edit() || matches!(self, Body::RunStarted { continues: Some(_), .. })
    }

    /// Whether this changes the history before it.
    pub(crate) fn is_edit(&self) -> bool {
        use Body::{Forked, Replaced, Rewound, Summary};
        matches!(self, Summary { .. } | Rewound { .. } | Replaced { .. } | Forked { .. })
    }
}
