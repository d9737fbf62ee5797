//! What the tests of this binary share.

use std::path::{Path, PathBuf};

use keelog::formats::{Format, Request};
use keelog::{Json, Log};
use serde_json::Value;
use tempfile::TempDir;

use crate::checker;

pub fn new_log() -> (TempDir, Log) {
    let dir = tempfile::tempdir().unwrap();
    let (log, _) = Log::open(dir.path().join("log")).unwrap();
    (dir, log)
}

pub fn data_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/data")
}

/// A larger set of real transcripts, where there is one.
pub fn real_dir() -> Option<PathBuf> {
    Some(Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/transcripts"))
        .filter(|it| it.exists())
}

pub fn lines(path: &Path) -> Vec<Json<'static>> {
    let text = std::fs::read_to_string(path).unwrap();
    text.split_terminator('\n').map(|line| Json::parse(line).unwrap().into_owned()).collect()
}

/// The key of a request's array of messages.
pub fn get_messages_key(format: Format) -> &'static str {
    match format {
        Format::OpenaiResponses => "input",
        Format::Gemini => "contents",
        _ => "messages",
    }
}

/// The request as a tree, once the checker has passed it.
#[track_caller]
pub fn accepted(format: Format, request: &Request) -> Value {
    if let Err(why) = checker::check(format.as_str(), request.json.text()) {
        panic!("{format} refuses this, since {why}: {:.4000}", request.json.text());
    }
    request.json.decode().unwrap()
}
