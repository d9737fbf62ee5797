//! Writes the repaired copy of a transcript.

use std::io::{BufRead, BufReader, BufWriter, IsTerminal, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail};
use keelog::Json;
use keelog::formats::Diagnosis;
use tempfile::NamedTempFile;

use crate::error::with_code;
use crate::output::Output;
use crate::transcript::Conversation;

pub type Draft = BufWriter<NamedTempFile>;

/// A temporary file, which `publish_draft` renames to `path` once it is complete.
pub fn create_draft(original: &Path, path: &Path) -> Result<Draft> {
    if path.canonicalize().is_ok_and(|it| original.canonicalize().is_ok_and(|file| file == it)) {
        bail!(with_code(
            "unsafe_destination",
            "--fix would overwrite the transcript itself; give the copy another name"
        ));
    }
    if path != Path::new("-") {
        crate::destination::check(path)?;
    }
    let draft = match path.parent().filter(|_| !is_stream(path)) {
        Some(dir) => NamedTempFile::new_in(Path::new(".").join(dir)),
        None => NamedTempFile::new(),
    };
    Ok(BufWriter::new(draft.with_context(|| format!("cannot write {path:?}"))?))
}

/// Standard output, a pipe or a device: something to write to, and never to replace.
pub fn is_stream(path: &Path) -> bool {
    path == Path::new("-") || path.exists() && !path.is_file() || path.starts_with("/dev/stdout")
}

pub fn publish_draft(copy: Draft, path: &Path, out: &mut Output) -> Result<()> {
    let mut copy = copy.into_inner()?;
    if !is_stream(path) {
        copy.as_file().sync_all()?;
        return Ok(copy.persist(path).map(drop).map_err(|it| it.error)?);
    }
    copy.rewind()?;
    if path == Path::new("-") {
        let is_terminal = std::io::stdout().is_terminal();
        return BufReader::new(copy).split(b'\n').try_for_each(|line| match is_terminal {
            true => out.json_text(&String::from_utf8_lossy(&line?)),
            false => out.raw(&line?).and_then(|()| out.raw(b"\n")),
        });
    }
    Ok(std::io::copy(&mut copy, &mut std::fs::File::create(path)?).map(drop)?)
}

/// The repaired conversation in the layout of the original, so that the two can be compared.
pub fn format_like_original(original: &Conversation<'_>, diagnosis: Option<Diagnosis>) -> Vec<u8> {
    let Ok(text) = std::str::from_utf8(original.bytes) else { return original.bytes.into() };
    let has_lines = !original.message_lines.is_empty();
    let repaired = diagnosis.filter(|it| !it.findings.is_empty()).map(|it| it.mended);
    let text = match repaired.or_else(|| Json::parse(text).ok().filter(|_| has_lines)) {
        None => text.replace("\r\n", "\n"),
        Some(json) if has_lines && json.text().starts_with('[') => {
            json.elements().map(|it| it.to_string()).collect::<Vec<_>>().join("\n")
        }
        Some(json) if text.contains('\n') => indent_json(json.text()),
        Some(json) => json.to_string(),
    };
    text.into()
}

/// Compact JSON with two spaces a level. A parsed tree would not keep numbers and keys as they are.
fn indent_json(json: &str) -> String {
    let (mut out, mut depth) = (String::new(), 0_usize);
    let (mut in_string, mut is_escaped) = (false, false);
    let mut characters = json.chars().peekable();
    let new_line = |out: &mut String, depth: usize| out.extend(["\n", &"  ".repeat(depth)]);
    while let Some(character) = characters.next() {
        if !in_string && matches!(character, ']' | '}') {
            depth = depth.saturating_sub(1);
            new_line(&mut out, depth);
        }
        out.push(character);
        match character {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            '"' => in_string = !in_string,
            _ if in_string => {}
            '[' | '{' => match characters.next_if(|next| matches!(next, ']' | '}')) {
                Some(closing) => out.push(closing),
                None => {
                    depth += 1;
                    new_line(&mut out, depth);
                }
            },
            ',' => new_line(&mut out, depth),
            ':' => out.push(' '),
            _ => {}
        }
    }
    out
}
