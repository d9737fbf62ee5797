//! Any bytes as a transcript: no panic, valid JSON out, no silent change, and idempotent repair.

#![no_main]

#[path = "../../tests/formats/invariants.rs"]
mod invariants;

use keelog::Json;
use keelog::formats::{Documents, SessionFormat};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut documents = Documents::new(bytes);
    while let Ok(Some((_, text))) = documents.next_document() {
        if let Ok(document) = Json::parse(text) {
            invariants::check(&document);
        }
    }
    if let Ok(text) = std::str::from_utf8(bytes) {
        SessionFormat::ALL.into_iter().for_each(|it| invariants::check_session_file(it, text));
    }
});
