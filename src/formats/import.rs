//! Parses a whole document with the module of its format.

use super::Format;
use super::detect::find_block_owner;
use super::object::{Object, is_array};
use super::parser::{Parser, Result};
use super::unsupported::identify_unsupported;
use crate::event::{Body, EventError, Json};

/// Parses a request or an array of messages. The first event is a `run_started`, which has the
/// request's template.
pub(super) fn parse_conversation<'a>(format: Format, document: &'a Json<'_>) -> Result<Parser<'a>> {
    let mut parser = Parser::new(format, find_block_owner);
    parser.is_conversation = true;
    parser.push(Body::RunStarted { protocol: None, environment: None, continues: None }, &[]);
    let parsed = match is_array(document.text()) {
        true => format.get_provider().parse_messages(&mut parser, document.text()),
        false => parse_request(&mut parser, Object::new(document.text())).map(|template| {
            let provider = format!(r#"{{"format":{},"request":{template}}}"#, format.as_json());
            parser.events[0].provider = Some(Json::trusted(provider));
        }),
    };
    parsed.map_err(|error| explain_error(format, document, error))?;
    parser.end_turn();
    Ok(parser)
}

/// Parses a reply, or anything else that holds messages, as a batch of a live run.
pub(super) fn parse_batch<'a, 'c>(
    format: Format,
    document: &'a Json<'_>,
    open_calls: impl IntoIterator<Item = (&'c str, &'c str)>,
) -> Result<Parser<'a>> {
    let (provider, text) = (format.get_provider(), document.text());
    let mut parser = Parser::new(format, find_block_owner);
    open_calls.into_iter().for_each(|(call_id, tool)| parser.calls.inherit(call_id, tool));
    let top = Object::new(text);
    let is_message = top.has("role") || top.has("type");
    if top.tag("type") == "error" || !is_message && top.get("error").is_some() {
        return Err(parser.error("it is the provider's error, not a reply"));
    }
    let parsed =
        provider.parse_reply(&mut parser, text, &top).and_then(|is_reply| match is_reply {
            true => Ok(()),
            false if is_array(text) => provider.parse_messages(&mut parser, text),
            false if !is_message && top.has(provider.get_schema().messages_key) => {
                parse_request(&mut parser, top).map(drop)
            }
            false => provider.parse_message(&mut parser, text),
        });
    parsed.map_err(|error| explain_error(format, document, error))?;
    parser.end_turn();
    parser.settle_denied_calls();
    Ok(parser)
}

/// Returns the request's template.
fn parse_request<'a>(parser: &mut Parser<'a>, mut request: Object<'a>) -> Result<String> {
    let provider = parser.format.get_provider();
    let (messages_key, system_keys) =
        (provider.get_schema().messages_key, provider.get_schema().system_keys);
    if !request.has(messages_key) {
        return Err(parser
            .error(format!("expected an object with {messages_key:?}, or an array of messages")));
    }
    // A system prompt under another format's key would not reach the model.
    let all_keys =
        Format::ALL.into_iter().flat_map(|it| it.get_provider().get_schema().system_keys);
    if let Some(key) =
        all_keys.into_iter().find(|key| !system_keys.contains(key) && request.get(key).is_some())
    {
        return Err(parser.error(format!("a request in this format has no {key:?}")));
    }
    if let Some(key) = request.find_key(system_keys) {
        parser.location.key = key;
        provider.parse_system(parser, key, request.take(key))?;
    }
    parser.location.key = messages_key;
    provider.parse_messages(parser, request.take(messages_key))?;
    Ok(request.text())
}

/// Names the kind that `document` really is, where that is known.
fn explain_error(format: Format, document: &Json<'_>, mut error: EventError) -> EventError {
    if let Some(unsupported) = refuse_unsupported(document) {
        return unsupported;
    }
    if let EventError::Transcript { problem, .. } = &mut error
        && let Some(actual) = Format::detect(document).filter(|actual| *actual != format)
        && !problem.contains(actual.as_str())
    {
        *problem += &format!("; the conversation looks like {actual}");
    }
    error
}

fn refuse_unsupported(document: &Json<'_>) -> Option<EventError> {
    let problem =
        format!("it is {}, which keelog does not read", identify_unsupported(document.text())?);
    Some(EventError::Transcript { format: "a supported format", path: String::new(), problem })
}

impl Format {
    /// The formats that can read `conversation`, for one that [`detect`](Self::detect) cannot
    /// decide. If there is none, the error says why.
    pub fn list_candidates(conversation: &Json<'_>) -> Result<Vec<Format>> {
        let results =
            Format::ALL.map(|format| parse_conversation(format, conversation).map(|_| format));
        let formats: Vec<_> = results.iter().flatten().copied().collect();
        let Some(Err(error)) = results.into_iter().next().filter(|_| formats.is_empty()) else {
            return Ok(formats);
        };
        Err(match error {
            EventError::Transcript { path, problem, .. } => {
                EventError::Transcript { format: "a supported format", path, problem }
            }
            other => other,
        })
    }
}
