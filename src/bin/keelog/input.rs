//! Files, standard input and logs, as the commands take them.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result};
use keelog::formats::Documents;
use keelog::{EventError, Json, Log, Options};

/// The file at `path`, or standard input for `-`.
pub fn open(path: &Path) -> Result<Box<dyn Read>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdin().lock()));
    }
    Ok(Box::new(File::open(path).with_context(|| format!("cannot open {path:?}"))?))
}

pub fn documents<R: Read>(input: R) -> Documents<impl io::BufRead> {
    Documents::new(decode_text(input))
}

/// A byte-order mark may say that the text is UTF-16, as PowerShell writes it.
pub fn decode_text<R: Read>(input: R) -> impl io::BufRead {
    let text = encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).build(input);
    BufReader::with_capacity(256 << 10, text)
}

/// Opens a log for writing. A mistyped path must not become a new log.
pub fn existing_log(path: &Path) -> Result<Log> {
    Ok(Options::new().create(false).open(path)?.0)
}

/// For arguments that are JSON.
pub fn json(text: &str) -> Result<Json<'static>, String> {
    Json::parse(text).map(Json::into_owned).map_err(|error| match error {
        EventError::Json(_) => format!("{error}; text needs double quotes, as in '\"done\"'"),
        other => other.to_string(),
    })
}
