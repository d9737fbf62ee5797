//! `export`: every event, or each session's history as a provider's request.

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::Result;
use foldhash::HashSet;
use keelog::formats::{Change, Format};
use keelog::{Body, Error, Event, Position, Reader};
use serde::Serialize;

use crate::advice;
use crate::exit::Exit;
use crate::output::{Output, progress, warn};
use crate::transcript::FileFormat;

const UNMAP_EVERY_BYTES: usize = 4 << 20;

/// Print every event, or each session's history as a request that a provider accepts
///
/// A provider's format gives one conversation a line. Whatever had to be changed or left out, and
/// each session that is blocked, is reported on standard error. The log is not written.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  keelog export agent.keelog --session order-17 --as anthropic")]
pub struct Export {
    /// The log
    log: PathBuf,
    /// Only this session
    #[arg(long)]
    session: Option<String>,
    /// The format
    #[arg(long = "as", value_name = "FORMAT", default_value = "events")]
    #[arg(value_parser = FileFormat::build_parser(|it| !matches!(it, FileFormat::Session(_))))]
    format: FileFormat,
}

#[derive(Serialize)]
struct SessionChange<'a> {
    session: &'a str,
    #[serde(flatten)]
    change: &'a Change,
}

impl Export {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let reader = Reader::open(&self.log)?;
        let exit = match (self.format.get_message_format(), &self.session) {
            (Some(format), _) => self.requests(&reader, format, out)?,
            (None, Some(name)) => {
                session_events(&reader, name, u64::MAX, out).map(|()| Exit::Fine)?
            }
            (None, None) => all_events(&reader, out).map(|()| Exit::Fine)?,
        };
        let has_gap = reader.has_gap()?;
        if has_gap {
            warn(advice::gap(&self.log));
        }
        Ok(exit.max(Exit::of_gap(has_gap)))
    }

    fn requests(&self, reader: &Reader, format: Format, out: &mut Output) -> Result<Exit> {
        let names = match &self.session {
            Some(name) => vec![name.clone()],
            None => reader.sessions()?.into_iter().map(|it| it.name).collect(),
        };
        let (mut exit, mut bar, mut bytes) = (Exit::Fine, bar(), 0);
        for (done, session) in names.iter().enumerate() {
            bar(done as u64, names.len() as u64);
            let request = match reader.history_as(session, format) {
                Err(Error::Blocked { .. }) => {
                    warn(advice::explain(&reader.plan(session)?, &self.log, false));
                    exit = Exit::Blocked;
                    continue;
                }
                other => other?,
            };
            out.json_text(request.json.text())?;
            bytes += request.json.text().len();
            if bytes >= UNMAP_EVERY_BYTES {
                reader.unmap()?;
                bytes = 0;
            }
            let describe = |change| match out.is_json {
                true => serde_json::to_string(&SessionChange { session, change }),
                false => Ok(format!("session {session:?}, {change}")),
            };
            let changes = request.changes.iter().map(describe).collect::<Result<Vec<_>, _>>()?;
            if !changes.is_empty() {
                warn(changes.join("\n"));
            }
        }
        Ok(exit)
    }
}

/// A bar would be in the way of output that goes to the same terminal.
fn bar() -> impl FnMut(u64, u64) {
    let mut bar = (!std::io::stdout().is_terminal()).then(|| progress("export"));
    move |done, total| bar.iter_mut().for_each(|bar| bar(done, total))
}

fn print(event: &Event<'_>, line: &mut String, out: &mut Output) -> Result<()> {
    line.clear();
    event.write_json(line);
    out.json_text(line)
}

fn session_events(reader: &Reader, name: &str, before_seq: u64, out: &mut Output) -> Result<()> {
    let (mut events, mut line) = (reader.events(name, 1)?, String::new());
    while let Some((_, event)) = out.read_event(&mut events)?.filter(|(_, it)| it.seq < before_seq)
    {
        print(&event, &mut line, out)?;
    }
    Ok(())
}

fn all_events(reader: &Reader, out: &mut Output) -> Result<()> {
    let total = match std::io::stderr().is_terminal() {
        true => {
            [reader.sessions()?, reader.key_sessions()?].iter().flatten().map(|it| it.events).sum()
        }
        false => 0,
    };
    let (mut events, mut line) = (reader.all_events(Position::START)?, String::new());
    let (mut begun, mut bar, mut done) = (HashSet::default(), bar(), 0);
    while let Some((_, event)) = out.read_event(&mut events)? {
        let may_begin = event.seq == 1 || matches!(event.body, Body::Forked { .. });
        // A fork stores none of what it inherits, and its export has to stand alone.
        if may_begin && begun.insert(event.session.to_string()) && event.seq > 1 {
            let forked = event.into_owned();
            session_events(reader, &forked.session, forked.seq, out)?;
            print(&forked, &mut line, out)?;
            events.revalidate();
        } else {
            print(&event, &mut line, out)?;
        }
        done += 1;
        if done % 1024 == 0 {
            bar(done, total);
        }
    }
    Ok(())
}
