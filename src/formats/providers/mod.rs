//! One module for each provider. A new format adds a module, a line here, and a [`Format`].

mod ai_sdk;
mod anthropic;
mod bedrock;
mod gemini;
mod openai_chat;
mod openai_responses;

use super::Format;
use super::provider::Provider;

impl Format {
    pub(super) fn get_provider(self) -> &'static dyn Provider {
        match self {
            Format::OpenaiChat => &openai_chat::OpenaiChat,
            Format::OpenaiResponses => &openai_responses::OpenaiResponses,
            Format::Anthropic => &anthropic::Anthropic,
            Format::Gemini => &gemini::Gemini,
            Format::Bedrock => &bedrock::Bedrock,
            Format::AiSdk => &ai_sdk::AiSdk,
        }
    }
}
