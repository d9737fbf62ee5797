//! Finds text under keys that keelog does not know, which a repair must not discard.

use super::object::{Object, is_empty};

/// The keys of a message that hold nothing that a model reads.
const METADATA_KEYS: [&str; 12] = [
    "role",
    "id",
    "type",
    "status",
    "name",
    "phase",
    "model",
    "usage",
    "stop_reason",
    "stop_sequence",
    "providerOptions",
    "cache_control",
];

/// The members of `object` that can hold text, other than metadata and `known_keys`.
pub(super) fn list_unknown_members<'a>(
    object: &Object<'a>,
    known_keys: &[&str],
) -> impl Iterator<Item = (&'a str, &'a str)> {
    object.members().filter(move |(key, value)| {
        value.starts_with(['"', '[', '{'])
            && !is_empty(value)
            && !METADATA_KEYS.contains(key)
            && !known_keys.contains(key)
    })
}
