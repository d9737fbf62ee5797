//! The names of the provider formats.

use std::str::FromStr;

use crate::event::{EventError, excerpt, string_enum};

macro_rules! declare_formats {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        string_enum! {
            /// A provider's representation of a conversation.
            #[non_exhaustive]
            Format { $($(#[$doc])* $variant = $name,)* }
        }

        const NAMES: &[&str] = &[$($name),*];

        impl Format {
            /// Every format.
            pub const ALL: [Format; NAMES.len()] = [$(Format::$variant),*];

            /// The name as a JSON string.
            pub(super) fn as_json(self) -> &'static str {
                match self {
                    $(Format::$variant => concat!('"', $name, '"'),)*
                }
            }
        }
    };
}

declare_formats! {
    /// OpenAI Chat Completions, and compatible servers.
    OpenaiChat = "openai-chat",
    /// OpenAI Responses.
    OpenaiResponses = "openai-responses",
    /// Anthropic Messages.
    Anthropic = "anthropic",
    /// Google Gemini's `generateContent`.
    Gemini = "gemini",
    /// Amazon Bedrock's Converse.
    Bedrock = "bedrock",
    /// `ModelMessage` of the Vercel AI SDK.
    AiSdk = "ai-sdk",
}

impl FromStr for Format {
    type Err = EventError;

    fn from_str(name: &str) -> Result<Self, EventError> {
        let unknown =
            || EventError::UnknownWord { key: "format", word: excerpt(name), known: NAMES };
        Format::from_name(name).ok_or_else(unknown)
    }
}

impl Format {
    pub(super) fn from_name(name: &str) -> Option<Format> {
        Format::ALL.into_iter().find(|format| format.as_str() == name)
    }
}
