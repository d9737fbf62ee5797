//! Provider formats: requests out of a history, and the items of an OpenAI Agents session.

use keelog::formats::{Format, Item, Request};
use keelog::{Body, Event, Json};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::decode::{decode, report};
use crate::encode::{Value, encode};
use crate::error::{OrRaise, detached, with_code};

/// The request, and the changes that it took.
pub type Exported<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>);

pub fn exported<'py>(py: Python<'py>, request: &Request) -> PyResult<Exported<'py>> {
    Ok((decode(py, request.json.text())?, report(py, &request.changes)?))
}

pub fn named_or_detected(format: Option<&str>, conversation: &Json<'_>) -> PyResult<Format> {
    if let Some(name) = format {
        return name.parse().or_raise();
    } else if let Some(format) = Format::detect(conversation) {
        return Ok(format);
    }
    let candidates = Format::list_candidates(conversation).or_raise()?;
    let names: Vec<_> = candidates.into_iter().map(Format::as_str).collect();
    let message =
        format!("cannot tell the conversation's format; name one of {}", names.join(", "));
    Err(with_code("ambiguous_format", PyValueError::new_err(message)))
}

#[pyfunction]
pub fn request<'py>(
    py: Python<'py>,
    history: &Bound<'_, PyAny>,
    format: &str,
) -> PyResult<Exported<'py>> {
    let (format, text): (Format, _) = (format.parse().or_raise()?, encode(history, 2)?);
    exported(py, &detached(py, || Ok(format.request(&Event::parse_batch(&text)?)))?)
}

#[pyfunction]
pub fn doctor<'py>(
    py: Python<'py>,
    conversation: Value,
    format: Option<&str>,
) -> PyResult<Bound<'py, PyAny>> {
    let conversation = conversation.json()?;
    let format = named_or_detected(format, &conversation)?;
    let diagnosis = detached(py, || Ok(format.doctor(&conversation)?))?;
    report(py, &(diagnosis.findings, diagnosis.mended))
}

/// The `provider` of an edit that a session's own `pop_item` or compaction made.
const EXACT_EDIT: &str = r#"{"keelog":{"exact":true}}"#;

/// A session's items exactly as they were stored, unless an edit may have made them invalid.
pub fn read_items(reader: &keelog::Reader, session: &str) -> keelog::Result<Vec<Item>> {
    let history = reader.history(session)?;
    let (repaired, changes) = Format::repair_responses_items(&history);
    if changes.is_empty() {
        return Ok(repaired);
    }
    for event in reader.events(session, 1)? {
        let (_, event) = event?;
        let is_edit = matches!(
            event.body,
            Body::Summary { .. }
                | Body::Replaced { .. }
                | Body::Rewound { .. }
                | Body::Forked { .. }
        );
        if is_edit && event.provider.is_none_or(|it| it.text() != EXACT_EDIT) {
            return Ok(repaired);
        }
    }
    Ok(Format::OpenaiResponses.items(&history))
}

/// The events of an array of Responses items, which give exactly those items back.
///
/// A session has to store whatever it is given, and the log refuses a result with no call. So an
/// item that is not an ordinary message, or half of a pair within `items`, is stored whole.
pub fn events_of_items<'a>(items: &'a Json<'_>) -> Vec<Event<'a>> {
    let one_by_one = |item: Json<'a>| match faithful_events(&item, item.text()) {
        Some(events) => events.into_iter().map(Event::into_owned).collect(),
        None => vec![whole(item.clone())],
    };
    let list = items.text().strip_circumfix('[', ']');
    list.and_then(|list| faithful_events(items, list))
        .unwrap_or_else(|| items.elements().flat_map(one_by_one).collect())
}

/// `list` is the items of `document`, with commas between them.
fn faithful_events<'a>(document: &'a Json<'_>, list: &str) -> Option<Vec<Event<'a>>> {
    let events = Format::OpenaiResponses.events(document, []).ok()?;
    let mut open = std::collections::HashSet::new();
    let is_paired = events.iter().all(|event| match &event.body {
        Body::ToolCall { call_id, .. } => open.insert(&**call_id),
        Body::ToolResponse { call_id, .. } => open.remove(&**call_id),
        _ => true,
    }) && open.is_empty();
    let back = Format::OpenaiResponses.items(&events);
    let rest =
        back.iter().try_fold(list, |rest, item| match rest.strip_prefix(item.json.text())? {
            "" => Some(""),
            rest => rest.strip_prefix(','),
        });
    (is_paired && rest == Some("")).then_some(events)
}

fn whole(content: Json<'_>) -> Event<'_> {
    let mut event = Event::new("", "", Body::AssistantMessage { content, is_final: true });
    event.provider = Json::parse(r#"{"format":"openai-responses","item":true}"#).ok();
    event
}
