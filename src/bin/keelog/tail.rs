//! `tail`: the latest events, and those that follow.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use keelog::{Body, Error, Event, Reader};

use crate::exit::Exit;
use crate::output::{Output, warn};
use crate::show::{Entry, Painter};

/// Another process's commits wake nothing here, so a follower looks this often.
const POLL: Duration = Duration::from_millis(50);

/// Print the latest events, and with --follow each new one
#[derive(clap::Args)]
#[command(after_help = "Example:\n  keelog tail agent.keelog --follow --session order-17")]
pub struct Tail {
    /// The log
    log: PathBuf,
    /// Only this session's events
    #[arg(long)]
    session: Option<String>,
    /// How many of the latest events to begin with
    #[arg(short = 'n', long, default_value_t = 10)]
    lines: usize,
    /// Keep printing events as they are appended, until interrupted
    #[arg(short, long)]
    follow: bool,
}

impl Tail {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let (reader, painter) = (Reader::open(&self.log)?, Painter::for_stdout());
        let print = |event: &Event<'_>, out: &mut Output| match out.is_json {
            true => out.json_text(&event.to_string()),
            false => out.raw(painter.tail_line(&event.session, &Entry::of(event)).as_bytes()),
        };
        let (mut from, mut last_seq) = (reader.end()?, 0);
        match &self.session {
            None => from = reader.find_latest(self.lines)?,
            Some(name) => match reader.session(name)? {
                Some(session) => {
                    let first = session.events.saturating_sub(self.lines as u64) + 1;
                    let mut events = reader.events(name, first)?;
                    last_seq = session.events;
                    while let Some((position, event)) = out.read_event(&mut events)? {
                        print(&event, out)?;
                        // The session may have grown since `from` was read.
                        from = from.max((u64::from(position) + 1).into());
                    }
                }
                None if self.follow => {}
                None => return Err(Error::NoSuchSession(name.clone()).into()),
            },
        }
        loop {
            let end = reader.end()?;
            if from < end {
                let mut events = reader.all_events(from)?;
                while let Some((_, event)) =
                    out.read_event(&mut events)?.filter(|(at, _)| *at < end)
                {
                    if let Some(name) = &self.session {
                        if *name != event.session {
                            continue;
                        }
                        let is_first = event.seq == 1 || matches!(event.body, Body::Forked { .. });
                        if std::mem::replace(&mut last_seq, event.seq) > 0 && is_first {
                            out.flush()?;
                            warn(format_args!(
                                "session {name:?} was deleted; this is a new session of that name"
                            ));
                        }
                    }
                    print(&event, out)?;
                }
                from = end;
            }
            if !self.follow {
                return Ok(Exit::of_gap(reader.has_gap()?));
            }
            out.flush()?;
            std::thread::sleep(POLL);
            reader.refresh()?;
        }
    }
}
