//! `vacuum`, `backup`, `verify` and `repair`.

use std::path::PathBuf;

use anyhow::Result;
use indicatif::HumanBytes;
use keelog::{BlockReason, Options, Reader};

use crate::activity::Inspector;
use crate::exit::Exit;
use crate::output::{Output, count, progress};
use crate::status::{describe_tail, open_or_report_damage, report_damage};
use crate::{advice, input};

/// Compress the log, and remove the bytes of deleted sessions
#[derive(clap::Args)]
#[command(after_help = "Example:\n  keelog vacuum agent.keelog")]
pub struct Vacuum {
    /// The log
    log: PathBuf,
}

impl Vacuum {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let log = input::existing_log(&self.log)?;
        let done = log.vacuum_with_progress(progress("vacuum"))?;
        let freed = match done.bytes_freed {
            0 => String::new(),
            bytes => format!(" of deleted events, and freed {} on disk", HumanBytes(bytes)),
        };
        let kept = done
            .kept_for_forks
            .iter()
            .map(|name| format!("\n  kept what forks inherit of {name:?}"));
        out.either(
            &done,
            format_args!(
                "removed {}{freed}{}",
                HumanBytes(done.bytes_removed),
                String::from_iter(kept)
            ),
        )?;
        log.close()?;
        Ok(Exit::Fine)
    }
}

/// Make a consistent copy of a log, even while it is being written
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  keelog backup agent.keelog copy.keelog\n  keelog backup agent.keelog postgres://agent@db/app"
)]
pub struct Backup {
    /// The log
    log: PathBuf,
    /// Where the copy goes: a new directory, or the postgres:// URL of a new schema
    dest: PathBuf,
}

impl Backup {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let done = Reader::open(&self.log)?.backup_with_progress(&self.dest, progress("backup"))?;
        let gap = if done.has_gap {
            "; the source was not closed, so the copy opens with a gap"
        } else {
            ""
        };
        out.either(
            &done,
            format_args!(
                "copied {} to {:?}{gap}",
                HumanBytes(done.bytes),
                keelog::redact_location(&self.dest)
            ),
        )?;
        Ok(Exit::Fine)
    }
}

/// Check every byte, every digest, and the index against the segments
#[derive(clap::Args)]
#[command(after_help = "Example:\n  keelog verify agent.keelog")]
pub struct Verify {
    /// The log
    log: PathBuf,
}

impl Verify {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let reader = open_or_report_damage(&self.log, out)?;
        let mut found = report_damage(reader.verify_with_progress(progress("verify")), out)?;
        let mut inspector = Inspector::new(&reader)?;
        if inspector.has_writer {
            found.blocked.retain(|name, reason| {
                *reason != BlockReason::ToolRecoveryUnsettled
                    || !matches!(inspector.inspect_session(name), Ok(it) if it.as_ref().is_none_or(|it| !it.is_blocked()))
            });
        }
        let (events, sessions) = (count(found.events, "event"), count(found.sessions, "session"));
        let mut lines = vec![format!("verified {events} of {sessions}")];
        if !keelog::is_database_url(&self.log) {
            lines[0] += &format!(" in {}", count(found.segments, "segment"));
            lines.push(describe_tail(found.tail));
        }
        lines.extend(
            found
                .blocked
                .iter()
                .map(|(name, reason)| format!("session {name:?} is blocked ({reason})")),
        );
        lines.extend(found.has_gap.then(|| advice::gap(&self.log)));
        out.either(&found, lines.join("\n"))?;
        let blocked = if found.blocked.is_empty() { Exit::Fine } else { Exit::Blocked };
        Ok(Exit::of_gap(found.has_gap).max(blocked))
    }
}

/// Salvage every intact record of a damaged log into a new one
#[derive(clap::Args)]
#[command(after_help = "Example:\n  keelog repair agent.keelog --into repaired.keelog")]
pub struct Repair {
    /// The damaged log; it is only read
    log: PathBuf,
    /// Where the new log goes; it must not exist
    #[arg(long, value_name = "NEW")]
    into: PathBuf,
}

impl Repair {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let done =
            Options::new().repair_with_progress(&self.log, &self.into, progress("repair"))?;
        let mut lines =
            vec![format!("salvaged {} into {:?}", count(done.events, "event"), self.into)];
        lines.extend(
            done.bad_places
                .iter()
                .map(|it| format!("  bad: {:?} at offset {}", it.path, it.offset)),
        );
        for loss in &done.losses {
            let name = &loss.session;
            lines.extend(loss.missing.iter().map(|(first, last)| match first == last {
                true => format!("  session {name:?} lost seq {first}"),
                false => format!("  session {name:?} lost seq {first} to {last}"),
            }));
            lines.extend(
                loss.may_have_lost_its_end
                    .then(|| format!("  session {name:?} may have lost its last events")),
            );
        }
        lines.extend(done.presumed_deleted.iter().map(|name| {
            format!("  the name {name:?} was used again; the earlier session is taken as deleted")
        }));
        lines.extend(done.has_unknown_losses.then(|| {
            "  some damage belongs to no known session: any may lack later runs, whole sessions \
             may be missing, and a deleted one may be back"
                .into()
        }));
        lines.extend(done.has_gap.then(|| advice::gap(&self.into)));
        out.either(&done, lines.join("\n"))?;
        Ok(Exit::of_gap(done.has_gap))
    }
}
