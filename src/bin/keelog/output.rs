//! Standard output, warnings and progress.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Stdout, Write};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use keelog::{Event, Events, Position};
use serde::Serialize;

/// Whoever read the output has had enough.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct ClosedPipe;

pub struct Output {
    pub is_json: bool,
    is_terminal: bool,
    stdout: BufWriter<Stdout>,
    may_have_blocked: bool,
}

impl Output {
    pub fn new(is_json: bool) -> Self {
        Output {
            is_json,
            is_terminal: io::stdout().is_terminal(),
            stdout: BufWriter::with_capacity(256 << 10, io::stdout()),
            may_have_blocked: false,
        }
    }

    /// Bytes for a program, as they are.
    pub fn raw(&mut self, bytes: &[u8]) -> Result<()> {
        self.may_have_blocked |= self.stdout.buffer().len() + bytes.len() >= self.stdout.capacity();
        written(self.stdout.write_all(bytes))
    }

    /// Returns the next of `events`, whose file may have changed while a slow pipe blocked a write.
    pub fn read_event<'a>(
        &mut self,
        events: &'a mut Events,
    ) -> keelog::Result<Option<(Position, Event<'a>)>> {
        if std::mem::take(&mut self.may_have_blocked) {
            events.revalidate();
        }
        events.next_event()
    }

    /// Lines for a person.
    pub fn text(&mut self, text: impl Display) -> Result<()> {
        self.raw((printable(&text.to_string()) + "\n").as_bytes())
    }

    pub fn json(&mut self, value: &impl Serialize) -> Result<()> {
        self.json_text(&serde_json::to_string(value)?)
    }

    /// A line of JSON. Its strings may hold raw controls, which a terminal gets as escapes.
    pub fn json_text(&mut self, json: &str) -> Result<()> {
        if self.is_terminal {
            self.raw(escape_json_controls(json).as_bytes())?;
        } else {
            self.raw(json.as_bytes())?;
        }
        self.raw(b"\n")
    }

    /// Whichever of the two was asked for.
    pub fn either(&mut self, value: &impl Serialize, text: impl Display) -> Result<()> {
        if self.is_json { self.json(value) } else { self.text(text) }
    }

    pub fn flush(&mut self) -> Result<()> {
        written(self.stdout.flush())
    }
}

fn written(result: io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
        other => other.context("cannot write to standard output"),
    }
}

fn is_obeyed(character: char) -> bool {
    let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    reorders || character.is_control() && character != '\n'
}

/// Equivalent JSON, with `\u` escapes for the characters that a terminal would interpret.
pub fn escape_json_controls(json: &str) -> String {
    let escape = |c: char| if is_obeyed(c) { format!("\\u{:04x}", c as u32) } else { c.into() };
    json.chars().map(escape).collect()
}

/// Text that a terminal will show and not obey.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars() {
        if is_obeyed(character) {
            out.extend(character.escape_default());
        } else {
            out.push(character);
        }
    }
    out
}

pub fn warn(text: impl Display) {
    // There is nowhere to report that standard error is closed.
    let _ = writeln!(io::stderr(), "{}", printable(&text.to_string()));
}

/// A callback that draws a bar on a terminal, and clears it when it is dropped.
pub fn progress(what: &'static str) -> impl FnMut(u64, u64) + Send + 'static {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {percent}%").expect("a fixed template");
    let bar = ProgressBar::no_length()
        .with_style(style)
        .with_message(what)
        .with_finish(ProgressFinish::AndClear);
    move |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    }
}

/// "1 event", "2 events".
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
