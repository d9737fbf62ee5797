//! The names that are derived from an idempotency key. They are part of the format.

use crate::event::{Digest, Json, check_name};

const PREFIX: &str = "keelog.key:";

/// Returns the name of the reserved session that stores a tool's `key`.
pub(crate) fn format_key_session(tool: &str, key: &str) -> String {
    let name = format!("{PREFIX}{tool}:{key}");
    if !tool.is_empty() && !tool.contains(':') && check_name("session", &name).is_ok() {
        return name;
    }
    format!("{PREFIX}:{}", Digest::of(format!("[{},{}]", Json::string(tool), Json::string(key))))
}

pub(crate) fn is_key_session(name: &str) -> bool {
    name.starts_with(PREFIX)
}

/// Returns a version 8 UUID that depends on nothing else, so it survives the loss of the log.
pub(crate) fn derive_operation_id(key_session: &str, failure_count: usize) -> String {
    let digest = Digest::of(format!("{key_session}\n{failure_count}"));
    let bytes = std::array::from_fn(|index| digest.get_bytes()[index]);
    let uuid = uuid::Builder::from_custom_bytes(bytes).into_uuid();
    uuid.hyphenated().encode_lower(&mut [0; 36]).to_owned()
}
