//! `summarize`, `rewind`, `replace`, `fork` and `delete`.

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Result, bail};
use keelog::{Error, Json, Log, SideEffect};
use serde::Serialize;

use crate::error::with_code;
use crate::exit::Exit;
use crate::input;
use crate::output::{Output, count, printable};

#[derive(clap::Args)]
struct Target {
    /// The log
    log: PathBuf,
    /// The session
    #[arg(long)]
    session: String,
}

#[derive(Serialize)]
struct Edited<'a> {
    session: &'a str,
    /// The session's last event.
    seq: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    at: Option<u64>,
    side_effects: &'a [SideEffect],
}

fn report(
    out: &mut Output,
    log: &Log,
    session: &str,
    at: Option<u64>,
    side_effects: &[SideEffect],
    text: String,
) -> Result<Exit> {
    let seq = log.reader().session(session)?.map_or(0, |info| info.events);
    let effects = side_effects.iter().map(|effect| format!("\n  not undone: {effect}"));
    out.either(&Edited { session, seq, at, side_effects }, text + &String::from_iter(effects))?;
    log.close()?;
    Ok(Exit::Fine)
}

/// Show the model one summary in place of everything up to SEQ, system messages aside
#[derive(clap::Args)]
#[command(after_help = r#"Example:
  keelog summarize agent.keelog --session chat --through 120 --content '"They agreed on a refund."'"#)]
pub struct Summarize {
    #[command(flatten)]
    target: Target,
    /// The last event that the summary covers
    #[arg(long, value_name = "SEQ")]
    through: u64,
    /// The summary
    #[arg(long, value_name = "JSON", value_parser = input::json)]
    content: Json<'static>,
}

impl Summarize {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let Summarize { target: Target { log, session }, through, content } = self;
        let log = input::existing_log(&log)?;
        log.session(&session)?.summarize(through, content)?;
        report(
            out,
            &log,
            &session,
            None,
            &[],
            format!("session {session:?} is summarized through seq {through}"),
        )
    }
}

/// Take the messages after SEQ out of the replay; they stay in the log
#[derive(clap::Args)]
#[command(after_help = "Example:\n  keelog rewind agent.keelog --session chat --to 42")]
pub struct Rewind {
    #[command(flatten)]
    target: Target,
    /// The last event that stays
    #[arg(long, value_name = "SEQ")]
    to: u64,
}

impl Rewind {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let Rewind { target: Target { log, session }, to } = self;
        let log = input::existing_log(&log)?;
        let side_effects = log.session(&session)?.rewind(to)?;
        report(
            out,
            &log,
            &session,
            None,
            &side_effects,
            format!("session {session:?} is rewound to seq {to}"),
        )
    }
}

/// Swap one message's content, or one result, in the replay; the old one stays in the log
#[derive(clap::Args)]
#[command(after_help = r#"Example:
  keelog replace agent.keelog --session chat --seq 7 --content '"[image removed]"'"#)]
pub struct Replace {
    #[command(flatten)]
    target: Target,
    /// The message or response
    #[arg(long, value_name = "N")]
    seq: u64,
    /// What the model sees instead
    #[arg(long, value_name = "JSON", value_parser = input::json, allow_negative_numbers = true)]
    content: Json<'static>,
}

impl Replace {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let Replace { target: Target { log, session }, seq, content } = self;
        let log = input::existing_log(&log)?;
        log.session(&session)?.replace(seq, content)?;
        report(
            out,
            &log,
            &session,
            None,
            &[],
            format!("seq {seq} of session {session:?} is replaced"),
        )
    }
}

/// Make a new session that refers to this one's history; the way out of a corrupt session
#[derive(clap::Args)]
#[command(after_help = "Example:\n  keelog fork agent.keelog --session chat --as chat-2 --at 42")]
pub struct Fork {
    #[command(flatten)]
    target: Target,
    /// The new session's name
    #[arg(long = "as", value_name = "NEW")]
    name: String,
    /// The last event to inherit [default: the end of the longest replayable history]
    #[arg(long, value_name = "SEQ")]
    at: Option<u64>,
}

impl Fork {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let Fork { target: Target { log, session }, name, at } = self;
        let log = input::existing_log(&log)?;
        let fork = log.fork(&session, &name, at)?;
        let text = format!("session {name:?} inherits {session:?} up to seq {}", fork.at);
        report(out, &log, &name, Some(fork.at), &fork.side_effects, text)
    }
}

/// Delete a session, or all that ended before a date; `vacuum` then removes the bytes
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("which").required(true),
    after_help = "Examples:\n  keelog delete agent.keelog --session chat\n  keelog delete agent.keelog --ended-before 2026-01-01 --yes"
)]
pub struct Delete {
    /// The log
    log: PathBuf,
    /// The session
    #[arg(long, group = "which")]
    session: Option<String>,
    /// Every finished session whose last event is before this: 2026-01-01 (UTC), or a time with an offset
    #[arg(long, group = "which", value_name = "DATE", value_parser = unix_ms)]
    ended_before: Option<u64>,
    /// With --ended-before: delete idempotency keys instead, so that their tools can run again
    #[arg(long, conflicts_with = "session")]
    keys: bool,
    /// With --session: delete it even if a call may have run and has no result, or is paused
    #[arg(long, conflicts_with = "ended_before")]
    force: bool,
    /// Do not ask first
    #[arg(long)]
    yes: bool,
}

fn unix_ms(text: &str) -> Result<u64, jiff::Error> {
    let in_utc = |_| jiff::tz::Offset::UTC.to_timestamp(text.parse()?);
    Ok(text.parse::<jiff::Timestamp>().or_else(in_utc)?.as_millisecond().try_into().unwrap_or(0))
}

impl Delete {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let log = input::existing_log(&self.log)?;
        let noun = if self.keys { "key" } else { "session" };
        let deleted = match (&self.session, self.ended_before) {
            (Some(name), _) => {
                let info = log
                    .reader()
                    .session(name)?
                    .ok_or_else(|| Error::NoSuchSession(name.clone()))?;
                let unfinished = if info.is_interrupted { ", unfinished" } else { "" };
                self.confirm(&format!(
                    "session {name:?} ({}{unfinished})",
                    count(info.events, "event")
                ))?;
                if self.force { log.force_delete(name) } else { log.delete(name) }?;
                vec![name.clone()]
            }
            (None, before) => {
                let before = before.unwrap_or_default();
                let reader = log.reader();
                let sessions = if self.keys { reader.key_sessions() } else { reader.sessions() }?;
                let old = sessions.iter().filter(|info| info.ended_before(before)).count();
                if old > 0 {
                    self.confirm(&count(old, noun))?;
                }
                if self.keys {
                    log.delete_keys_before(before)
                } else {
                    log.delete_ended_before(before)
                }?
            }
        };
        let text =
            format!("deleted {}; `keelog vacuum` removes the bytes", count(deleted.len(), noun));
        out.either(&serde_json::json!({"deleted": deleted}), text)?;
        log.close()?;
        Ok(Exit::Fine)
    }

    fn confirm(&self, what: &str) -> Result<()> {
        let question = dialoguer::Confirm::new().with_prompt(printable(&format!("Delete {what}?")));
        match self.yes {
            true => Ok(()),
            false if !std::io::stdin().is_terminal() => {
                bail!(with_code(
                    "confirmation_required",
                    format!(
                        "this would delete {what}, and there is no terminal to ask at; pass --yes"
                    )
                ))
            }
            false if question.default(false).interact()? => Ok(()),
            false => bail!(with_code("not_confirmed", "nothing was deleted")),
        }
    }
}
