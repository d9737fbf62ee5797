//! `show`: a session as a timeline, in a terminal or on a page.

mod axis;
mod html;
mod terminal;
mod timeline;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use keelog::{Error, Reader};
pub use terminal::Painter;
pub use timeline::Entry;
use timeline::Timeline;

use crate::activity::Inspector;
use crate::advice;
use crate::error::with_code;
use crate::exit::Exit;
use crate::output::{Output, count, warn};

/// Show a session as a timeline: each call with its state, the anchor, and what is trimmed
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  keelog show agent.keelog --session order-17 --html order-17.html"
)]
pub struct Show {
    /// The log
    log: PathBuf,
    /// The session; needed if the log has more than one
    #[arg(long)]
    session: Option<String>,
    /// Write one self-contained page, with the calls as bars on a time axis
    #[arg(long, value_name = "OUT")]
    html: Option<PathBuf>,
    /// Do not shorten long texts
    #[arg(long)]
    full: bool,
}

impl Show {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let reader = Reader::open(&self.log)?;
        let session = match self.session {
            Some(name) => reader.session(&name)?.ok_or(Error::NoSuchSession(name))?,
            None => match <[_; 1]>::try_from(reader.sessions()?) {
                Ok([only]) => only,
                Err(all) => bail!(with_code(
                    "session_required",
                    format!(
                        "the log has {}; name one with --session (`keelog sessions` lists them)",
                        count(all.len(), "session")
                    )
                )),
            },
        };
        let activity = Inspector::new(&reader)?.inspect_session(&session.name)?;
        let activity = activity.ok_or_else(|| Error::NoSuchSession(session.name.clone()))?;
        let timeline = Timeline::new(&reader.events(&session.name, 1)?.to_vec()?, &activity);

        if let Some(path) = &self.html {
            crate::destination::check(path)?;
            let page = html::page(&timeline, &activity, self.full);
            std::fs::write(path, page).with_context(|| format!("cannot write {path:?}"))?;
            out.either(
                &serde_json::json!({"html": path.to_string_lossy()}),
                format_args!("wrote {path:?}"),
            )?;
        } else if out.is_json {
            timeline.entries.iter().try_for_each(|entry| out.json(entry))?;
        } else {
            let painter = Painter::for_stdout();
            for entry in &timeline.entries {
                out.raw(painter.entry(entry, self.full).as_bytes())?;
            }
            out.text(format_args!("\n{}", activity.format_with_advice(&self.log)))?;
        }
        let has_gap = reader.has_gap()?;
        if has_gap {
            warn(advice::gap(&self.log));
        }
        Ok(activity.get_exit().max(Exit::of_gap(has_gap)))
    }
}
