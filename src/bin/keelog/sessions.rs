//! `sessions`: a table of what a log holds.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use keelog::{Reader, SessionInfo};
use serde::Serialize;
use tabwriter::TabWriter;

use crate::activity::{Activity, Inspector, OpenCall};
use crate::display::format_date_time;
use crate::exit::Exit;
use crate::output::{Output, printable, warn};

/// List the sessions, oldest first
#[derive(clap::Args)]
#[command(after_help = "Example:\n  keelog sessions agent.keelog --state blocked,interrupted")]
pub struct Sessions {
    /// The log
    log: PathBuf,
    /// Only those in these states
    #[arg(long, value_delimiter = ',')]
    state: Vec<State>,
    /// List the reserved sessions of idempotency keys instead
    #[arg(long)]
    keys: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Its last run has ended, and no call is open
    Ended,
    /// It is unfinished, and a live process holds it
    Open,
    /// It is unfinished, and can be resumed
    Interrupted,
    /// It cannot be resumed as it is
    Blocked,
}

impl State {
    pub fn from_activity(activity: &Activity) -> State {
        match activity {
            it if !it.is_unfinished => State::Ended,
            it if it.is_blocked() => State::Blocked,
            it if it.is_open() => State::Open,
            _ => State::Interrupted,
        }
    }
}

#[derive(Serialize)]
struct Row<'a> {
    session: &'a str,
    state: State,
    runs: u64,
    events: u64,
    last_ts: Option<u64>,
    holder_pid: Option<u32>,
    open_calls: &'a [OpenCall],
}

impl Sessions {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let reader = Reader::open(&self.log)?;
        let mut inspector = Inspector::new(&reader)?;
        let mut table = TabWriter::new(Vec::new());
        write!(table, "SESSION\tSTATE\tRUNS\tEVENTS\tLAST ACTIVITY\tHOLDER\tOPEN CALLS")?;
        for session in if self.keys { reader.key_sessions() } else { reader.sessions() }? {
            let activity = match session.is_interrupted {
                true => inspector.inspect_session(&session.name)?,
                false => None,
            };
            let state = activity.as_ref().map_or(State::Ended, State::from_activity);
            let open_calls = activity.as_ref().map_or(&[][..], |it| &it.open_calls);
            let holder_pid = inspector.holders.get_pid(&session.name);
            let SessionInfo { name, runs, events, last_ts, .. } = session;
            if !self.state.is_empty() && !self.state.contains(&state) {
                continue;
            }
            if out.is_json {
                out.json(&Row {
                    session: &name,
                    state,
                    runs,
                    events,
                    last_ts,
                    holder_pid,
                    open_calls,
                })?;
            } else {
                let (name, last) = (printable(&name), last_ts.map_or("-".into(), format_date_time));
                write!(table, "\n{name}\t{state}\t{runs:>4}\t{events:>6}\t{last}")?;
                let holder = holder_pid.map_or("-".into(), |pid| pid.to_string());
                let calls = Vec::from_iter(open_calls.iter().map(OpenCall::to_string)).join("; ");
                write!(table, "\t{holder}\t{}", if calls.is_empty() { "-" } else { &calls })?;
            }
        }
        if !out.is_json {
            out.text(String::from_utf8(table.into_inner()?)?)?;
        }
        let has_gap = reader.has_gap()?;
        if has_gap {
            warn(crate::advice::gap(&self.log));
        }
        Ok(Exit::of_gap(has_gap))
    }
}
