//! The interface of a provider's module. Everything specific to one format is behind it.

use std::borrow::Cow;

use super::change::Report;
use super::entry::{Entry, Export, Repairs, Role};
use super::fields::{ToolFields, ToolObject};
use super::object::{Object, is_object, is_string, is_typed_block_list};
use super::parser::{Parser, Result};
use super::part::{BlockInfo, Media, Payload};
use super::text::quoted;

/// The constant properties of a format.
pub(super) struct Schema {
    /// The request's array of messages.
    pub messages_key: &'static str,
    /// The request's system prompt, in each accepted spelling. Export writes the first.
    pub system_keys: &'static [&'static str],
    /// A system prompt from another source belongs in `system_keys`, and not among the messages.
    pub has_top_level_system: bool,
    pub content_key: &'static str,
    /// The other keys of a message that events fill.
    pub optional_content_keys: &'static [&'static str],
    /// The keys of templates whose meaning a conversion preserves.
    pub converted_keys: &'static [&'static str],
    /// Blocks have a `type`, and content may be a string.
    pub has_typed_blocks: bool,
    /// A call's arguments are a string, and not an object.
    pub has_text_arguments: bool,
    /// A result can be marked as an error.
    pub has_error_flag: bool,
    /// A result can hold images and files.
    pub has_media_results: bool,
    /// The results of one turn must all be in one message.
    pub has_single_result_message: bool,
    /// Calls may have no id; they then pair with results by name and order.
    pub has_optional_ids: bool,
    /// A change to the text of reasoning invalidates its signature.
    pub has_signed_thinking: bool,
    /// The punctuation that a tool's name may have, and its maximum length. `None` for any name.
    pub name_limits: Option<(&'static str, usize)>,
}

pub(super) trait Provider: Sync {
    fn get_schema(&self) -> &'static Schema;

    // Detection. A claim is evidence that only this format has.

    /// `top` is a request or a response.
    fn claims_document(&self, _top: &Object<'_>) -> bool {
        false
    }

    fn claims_message(&self, _message: &Object<'_>) -> bool {
        false
    }

    fn claims_block(&self, block: &Object<'_>) -> bool;

    /// Whether the provider accepts `block`, though another format claims it.
    fn accepts_block(&self, _block: &Object<'_>) -> bool {
        false
    }

    /// Evidence that other formats can have too, used only if nothing is claimed.
    fn is_likely_document(&self, _top: &Object<'_>, _first_message: &Object<'_>) -> bool {
        false
    }

    // Import.

    /// Parses `document` and returns true if it is a response, or only a message's content.
    fn parse_reply<'a>(
        &self,
        parser: &mut Parser<'a>,
        document: &'a str,
        top: &Object<'a>,
    ) -> Result<bool>;

    fn parse_message<'a>(&self, parser: &mut Parser<'a>, message: &'a str) -> Result;

    /// Parses the value of `Schema::messages_key`, or a bare array.
    fn parse_messages<'a>(&self, parser: &mut Parser<'a>, messages: &'a str) -> Result {
        parser.parse_messages(messages, |parser, message| self.parse_message(parser, message))
    }

    /// Parses the value of one of `Schema::system_keys`.
    fn parse_system<'a>(
        &self,
        parser: &mut Parser<'a>,
        key: &'static str,
        value: &'a str,
    ) -> Result {
        let is_typed = self.get_schema().has_typed_blocks;
        parser.visit_blocks(("content", value), is_typed, |_, _, _| Ok(()))?;
        parser.add_request_member(Role::System, key, value);
        Ok(())
    }

    // Calls and results.

    fn get_call_fields(&self, call: &Object<'_>) -> ToolFields;

    fn get_result_fields(&self, result: &Object<'_>) -> ToolFields;

    fn open_call<'a>(&self, call: Object<'a>) -> ToolObject<'a> {
        let fields = self.get_call_fields(&call);
        ToolObject::new(call, fields)
    }

    fn open_result<'a>(&self, result: Object<'a>) -> ToolObject<'a> {
        let fields = self.get_result_fields(&result);
        ToolObject::new(result, fields)
    }

    /// `name` is a JSON string.
    fn build_call_template(&self, name: &str) -> String;

    fn build_result_template(&self, result: &Entry<'_>) -> Cow<'static, str>;

    /// Whether `result`, which precedes `call`, can be its result.
    fn can_answer(&self, _call: &Entry<'_>, _result: &Entry<'_>) -> bool {
        true
    }

    /// Gives `result` the type and the keys that `call` requires.
    fn adapt_result(
        &self,
        _call: &mut Entry<'_>,
        _result: &mut Entry<'_>,
        _repairs: Repairs,
        _report: &mut Report,
    ) {
    }

    // Conversion.

    /// `None` for a block that is neither text nor media of this format.
    fn describe_block<'a>(&self, block: &Object<'a>) -> Option<BlockInfo<'a>>;

    /// The text of a reasoning block, which is empty if it is encrypted. `None` for other blocks.
    fn get_thinking_text(&self, _block: &Object<'_>) -> Option<String> {
        None
    }

    /// Whether reasoning from the plain API is a block that this provider signed.
    fn is_signed_thinking(&self, _block: &Object<'_>) -> bool {
        false
    }

    /// The value of a result in this format as plain JSON, unless it is text or blocks already.
    fn decode_result(&self, _result: &Entry<'_>) -> Option<String> {
        None
    }

    /// The block for the JSON string `text`.
    fn encode_text(&self, _role: Role, text: &str) -> String {
        match self.get_schema().has_typed_blocks {
            true => [r#"{"type":"text","text":"#, text, "}"].concat(),
            false => [r#"{"text":"#, text, "}"].concat(),
        }
    }

    /// `None` if the provider does not accept it. `number` is unique in the request.
    fn encode_media(&self, media: &Media<'_>, number: usize) -> Option<String>;

    /// Sets the value of `result`, whose template is already built.
    fn encode_result(&self, result: &mut Entry<'_>, payload: Payload) {
        result.value = match payload {
            Payload::Value(value) if !is_string(&value) => quoted(&value).into(),
            other => other.into_json(|text| self.encode_text(Role::User, text)).into(),
        };
    }

    /// The value of the request's system prompt. `content` is that of all `entries`.
    fn encode_system(&self, _entries: &[Entry<'_>], content: &str) -> String {
        content.into()
    }

    // Message boundaries.

    /// Whether `entry` is in the group of `previous`, which has the same role.
    fn joins_group(&self, _previous: &Entry<'_>, entry: &Entry<'_>) -> bool {
        entry.is_continuation() || !entry.is_native()
    }

    /// Whether `entry` is an element of the request's array by itself.
    fn is_standalone(&self, _entry: &Entry<'_>) -> bool {
        false
    }

    /// Whether two adjacent entries of one group and role can be in one message.
    fn can_share_message(&self, a: &Entry<'_>, b: &Entry<'_>) -> bool {
        !self.is_standalone(a) && !self.is_standalone(b)
    }

    /// The role, as a JSON string, of a message that begins with `entry` and has no template.
    fn get_role_name(&self, entry: &Entry<'_>) -> &'static str {
        entry.role.as_json()
    }

    /// The key of the array that holds `call`, if the message's content does not.
    fn get_call_key(&self, _call: &Entry<'_>) -> Option<CallKey> {
        None
    }

    // Rules. The same ones apply to native and to converted entries.

    /// `id` has no quotes, and is not empty.
    fn is_valid_call_id(&self, id: &str, is_native: bool) -> bool;

    /// Whether a native call may have the id of a call in an earlier turn.
    fn allows_repeated_id(&self, _result: Option<&Entry<'_>>) -> bool {
        true
    }

    fn has_valid_arguments(&self, call: &Entry<'_>) -> bool {
        match self.get_schema().has_text_arguments {
            true => is_string(&call.value),
            false => is_object(&call.value),
        }
    }

    fn is_valid_result(&self, result: &Entry<'_>) -> bool {
        is_string(&result.value) || result.value == "[]" || is_typed_block_list(&result.value)
    }

    /// Whether the results of `entries[call]` must precede the assistant's `entries[index]`.
    fn ends_turn(&self, entries: &[Entry<'_>], call: usize, index: usize) -> bool {
        entries[index].group != entries[call].group
    }

    /// Whether the provider may have stored the calls of results that have none in `entries`.
    fn accepts_orphans(&self, _request: &Object<'_>, _entries: &[Entry<'_>]) -> bool {
        false
    }

    /// Rules that affect where a turn ends. They run before results are moved or added.
    fn apply_early_rules(&self, _export: &mut Export<'_>) {}

    /// Rules that run last, on entries that are all in this format.
    fn apply_final_rules(&self, _export: &mut Export<'_>) {}
}

/// A key of a message that holds calls.
pub(super) enum CallKey {
    Array(&'static str),
    Single(&'static str),
}

/// Whether `name` has only ASCII letters, digits and characters of `punctuation`.
pub(super) fn is_identifier(name: &str, punctuation: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || punctuation.as_bytes().contains(&byte))
}
