//! Gives new calls ids that are unique in their run.

use std::borrow::Cow;

use super::cache::SessionState;
use crate::event::{Body, Event, Json};

/// Providers reuse call ids, and a new call must never be taken for an old one. Later events of
/// the batch that name a renamed call follow it.
pub(crate) fn make_call_ids_unique(state: &SessionState, events: &mut [Event<'_>]) {
    let resolver = &state.resolver;
    let mut calls = events.iter().filter(|it| matches!(it.body, Body::ToolCall { .. }));
    let (first, has_siblings) =
        (calls.next().and_then(|it| it.body.call_id()), calls.next().is_some());
    if !has_siblings && first.is_none_or(|call_id| !resolver.has_call(call_id)) {
        return;
    }
    let mut in_batch = foldhash::HashSet::<String>::default();
    let mut renamed = foldhash::HashMap::<String, String>::default();
    let mut ids = foldhash::HashSet::<String>::default();
    for event in events {
        let is_new =
            event.id.as_ref().is_none_or(|id| !state.has_id(id) && ids.insert(id.to_string()));
        match &mut event.body {
            Body::ToolCall { call_id, .. } if is_new => {
                let is_taken = |id: &str| resolver.has_call(id) || in_batch.contains(id);
                if is_taken(call_id) {
                    let numbers = resolver.calls() + in_batch.len() + 1..;
                    let unique =
                        numbers.map(|it| format!("{call_id}~{it}")).find(|id| !is_taken(id));
                    let unique = unique.unwrap_or_default();
                    let given = std::mem::replace(call_id, Cow::Owned(unique.clone()));
                    let provider = || Json::trusted(format!("{{\"id\":{}}}", Json::string(&given)));
                    event.provider.get_or_insert_with(provider);
                    renamed.insert(given.into(), unique);
                }
                in_batch.insert(call_id.to_string());
            }
            Body::ToolDispatch { call_id, .. } | Body::ToolResponse { call_id, .. } => {
                if let Some(unique) = renamed.get(&**call_id) {
                    *call_id = Cow::Owned(unique.clone());
                }
            }
            _ => {}
        }
    }
}
