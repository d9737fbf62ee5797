//! `status` and `plan`, which write nothing.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indexmap::IndexMap;
use keelog::{Error, Event, Reader, Recovery, Refusal, StorageError, Tail};
use serde::Serialize;

use crate::activity::{Activity, Inspector, OpenCall};
use crate::exit::Exit;
use crate::output::{Output, count};
use crate::{advice, input};

/// Show the tail verdict, the interrupted and the held sessions, and their open calls
#[derive(clap::Args)]
#[command(after_help = "Example:\n  keelog status agent.keelog")]
pub struct Status {
    /// The log
    log: PathBuf,
}

#[derive(Serialize)]
struct Report<'a> {
    tail: Tail,
    gap: bool,
    writer: bool,
    interrupted: Vec<&'a Activity>,
    held: Vec<&'a Activity>,
    open_calls: Vec<&'a OpenCall>,
}

impl Status {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let reader = open_or_report_damage(&self.log, out)?;
        let mut inspector = Inspector::new(&reader)?;
        let recovery = report_damage(reader.recovery(), out)?;
        let activities = list_unfinished(&mut inspector, &recovery)?;
        let (held, interrupted) = activities.iter().partition(|it| it.get_holder_pid().is_some());
        let report = Report {
            tail: recovery.tail(),
            gap: recovery.has_gap(),
            writer: inspector.has_writer,
            interrupted,
            held,
            open_calls: activities.iter().flat_map(|it| &it.open_calls).collect(),
        };
        if out.is_json {
            out.json(&report)?;
        } else {
            out.text(describe_tail(report.tail))?;
            if report.gap {
                out.text(advice::gap(&self.log))?;
            }
            let writer = match report.held.len() {
                0 if !report.writer => String::new(),
                0 => "; a writer has the log open".into(),
                held_count => format!(
                    "; a writer has the log open, with {}",
                    count(held_count, "held session")
                ),
            };
            out.text(count(report.interrupted.len(), "interrupted session") + &writer)?;
            for activity in report.interrupted.iter().chain(&report.held) {
                out.text(activity.format_with_advice(&self.log))?;
            }
        }
        Ok(activities.iter().map(Activity::get_exit).fold(Exit::of_gap(report.gap), Exit::max))
    }
}

/// Returns the interrupted sessions and the unfinished ones that are held, by name.
fn list_unfinished(inspector: &mut Inspector<'_>, recovery: &Recovery) -> Result<Vec<Activity>> {
    let interrupted = recovery.interrupted().iter().map(|it| it.session());
    let names =
        BTreeSet::from_iter(interrupted.chain(inspector.holders.sessions()).map(String::from));
    let mut activities = Vec::new();
    for name in names {
        activities.extend(inspector.inspect_session(&name)?.filter(|it| it.is_unfinished));
    }
    // An outer call is listed in place of its key.
    let calls = activities.iter().flat_map(|it| &it.plan.unanswered);
    let listed_keys = BTreeSet::from_iter(calls.filter_map(|call| call.key_session.clone()));
    activities.retain(|it| !listed_keys.contains(&it.plan.session));
    Ok(activities)
}

pub fn open_or_report_damage(log: &Path, out: &mut Output) -> Result<Reader> {
    report_damage(Reader::open(log), out)
}

/// A program that asked for JSON gets the fourth verdict in it too.
pub fn report_damage<T>(result: keelog::Result<T>, out: &mut Output) -> Result<T> {
    if let Err(Error::Storage(error)) = &result
        && out.is_json
    {
        let (path, offset, cause, sessions) = match error {
            StorageError::Damaged { path, offset, damage } => {
                (path, offset, damage.to_string(), None)
            }
            StorageError::DamagedBlock { path, offset, sessions } => {
                (path, offset, "a compressed block fails its checksum".into(), Some(sessions))
            }
            _ => return Ok(result?),
        };
        let mut report = serde_json::json!({
            "tail": "damaged", "code": error.code(), "file": path.to_string_lossy(), "offset": offset, "cause": cause,
        });
        sessions.into_iter().for_each(|sessions| report["sessions"] = sessions[..].into());
        out.json(&report)?;
    }
    Ok(result?)
}

pub fn describe_tail(tail: Tail) -> String {
    let meaning = match tail {
        Tail::Clean => "",
        Tail::Torn => " (a write was cut short; it was never acknowledged)",
        Tail::DamagedTail => " (the last bytes are bad, and may have been acknowledged)",
        Tail::Live => " (a write is in progress)",
    };
    format!("tail: {tail}{meaning}")
}

/// Show each call's state, and what can be replayed
#[derive(clap::Args)]
#[command(after_help = "Example:\n  keelog plan agent.keelog --session order-17 --json")]
pub struct Plan {
    /// A log, a file of events, or - for standard input
    #[arg(value_name = "LOG|EVENTS.jsonl")]
    source: PathBuf,
    /// Only this session
    #[arg(long)]
    session: Option<String>,
}

impl Plan {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let is_log = self.source.is_dir() || keelog::is_database_url(&self.source);
        if is_log { self.plan_log(out) } else { self.plan_file(out) }
    }

    fn plan_log(self, out: &mut Output) -> Result<Exit> {
        let reader = Reader::open(&self.source)?;
        let sessions = match self.session {
            Some(name) => vec![reader.session(&name)?.ok_or(Error::NoSuchSession(name))?],
            None => reader.sessions()?,
        };
        let (mut exit, mut inspector) = (Exit::of_gap(reader.has_gap()?), Inspector::new(&reader)?);
        if exit == Exit::Damaged {
            crate::output::warn(advice::gap(&self.source));
        }
        for session in sessions {
            let Some(activity) = inspector.inspect_session(&session.name)? else { continue };
            print(out, &activity, &activity.plan, || activity.format_with_advice(&self.source))?;
            exit = exit.max(activity.get_exit());
        }
        Ok(exit)
    }

    fn plan_file(self, out: &mut Output) -> Result<Exit> {
        let mut documents = input::documents(input::open(&self.source)?);
        let mut sessions = IndexMap::<String, Vec<Event<'static>>>::new();
        while let Some((line, text)) = documents.next_document()? {
            for event in Event::parse_batch(text).with_context(|| format!("line {line}"))? {
                if self.session.as_ref().is_none_or(|name| *name == event.session) {
                    let events = sessions.entry(event.session.to_string()).or_default();
                    let (given, next) = (event.seq, events.len() as u64 + 1);
                    if given != 0 && given != next {
                        return Err(Refusal::WrongSeq { given, next })
                            .context(format!("line {line}"));
                    }
                    events.push(event.into_owned());
                }
            }
        }
        if let Some(name) = self.session.filter(|_| sessions.is_empty()) {
            return Err(Error::NoSuchSession(name).into());
        }
        let mut exit = Exit::Fine;
        for events in sessions.values() {
            let plan = keelog::plan(events);
            print(out, &plan, &plan, || plan.to_string())?;
            if plan.outcome.is_err() {
                exit = Exit::Blocked;
            }
        }
        Ok(exit)
    }
}

fn print(
    out: &mut Output,
    json: &impl Serialize,
    plan: &keelog::Plan,
    text: impl FnOnce() -> String,
) -> Result<()> {
    if out.is_json {
        return out.json(json);
    }
    out.text(text())?;
    for it in &plan.decisions {
        out.text(format_args!("  {} {}: {} ({})", it.run, it.call_id, it.status, it.reason))?;
    }
    plan.outcome
        .as_ref()
        .map_or(Ok(()), |replay| out.text(format_args!("  digest {}", replay.digest)))
}
