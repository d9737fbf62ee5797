//! Events: the model, its JSON form, its binary form and its canonical form.

mod body;
mod canonical;
pub(crate) mod codec;
mod compact;
mod digest;
mod enums;
mod error;
mod field;
pub(crate) mod json;
mod limits;
mod model;
mod parse;
mod print;
mod serialize;
mod validate;

pub use body::{Body, PROTOCOL};
pub(crate) use digest::ArrayDigest;
pub use digest::Digest;
pub(crate) use enums::string_enum;
pub use enums::{Disposition, Mode, Observation, RunStatus};
pub use error::EventError;
pub(crate) use error::excerpt;
pub use field::Continues;
pub use json::Json;
pub use limits::{MAX_BATCH_BYTES, MAX_DEPTH, MAX_EVENT_BYTES, MAX_NAME_BYTES};
pub use model::Event;
pub(crate) use print::CanonicalEvent;
pub(crate) use validate::{check_name, normalize_timestamp};
