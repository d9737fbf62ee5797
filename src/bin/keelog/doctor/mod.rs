//! `doctor`: validates and repairs a transcript, with no log.

mod copy;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use keelog::formats::{Finding, Format, SessionFormat};
use serde::Serialize;

use self::copy::{Draft, create_draft, format_like_original, is_stream, publish_draft};
use crate::error::{print_error, with_code};
use crate::exit::Exit;
use crate::output::{Output, count, warn};
use crate::transcript::{Conversation, FileFormat, Layout, Source};

/// Say why a provider would reject a transcript, and repair it
///
/// Needs no log. Also reads the session files of Claude Code and Codex. A call with no result is
/// answered with the text that its outcome is unknown. Exits with 3 if it finds a problem and is
/// not asked to repair it.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  keelog doctor stuck.json --fix repaired.json")]
pub struct Doctor {
    /// The transcript, or - for standard input
    file: PathBuf,
    /// Write a repaired copy, in the same format, to this file or to - for standard output
    #[arg(long, value_name = "OUT")]
    fix: Option<PathBuf>,
    /// Its format, if it does not show it
    #[arg(long, value_name = "FORMAT")]
    #[arg(value_parser = FileFormat::build_parser(|it| it != FileFormat::Events))]
    from: Option<FileFormat>,
}

#[derive(Serialize)]
struct LocatedFinding<'a> {
    line: u64,
    conversation: u64,
    path: &'a str,
    kind: &'a str,
    problem: &'a str,
    remedy: &'a str,
}

impl<'a> LocatedFinding<'a> {
    fn new(conversation: u64, line: u64, finding: &'a Finding) -> Self {
        let Finding { path, kind, problem, remedy, .. } = finding;
        LocatedFinding { line, conversation, path, kind: kind.as_str(), problem, remedy }
    }

    fn for_torn_line(line: u64) -> Self {
        let (kind, problem, remedy) = ("torn_line", "the last line is cut short", "left out");
        LocatedFinding { line, conversation: 1, path: "", kind, problem, remedy }
    }
}

/// The state of one run of the command.
struct Examination<'a> {
    options: &'a Doctor,
    out: &'a mut Output,
    draft: Option<Draft>,
    /// The file is one array of conversations, and so is its copy.
    is_array: bool,
    conversation_count: u64,
    problem_count: usize,
    unreadable_count: u64,
}

impl Doctor {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let mut source = Source::open(&self.file)?;
        let layout = source.detect_layout()?;
        if layout == Layout::Events {
            bail!(with_code(
                "invalid_transcript",
                "this is a file of keelog events; `keelog plan` examines those"
            ));
        }
        let format = source.resolve_format(layout, self.from)?;
        let format = format
            .ok_or_else(|| with_code("invalid_transcript", "the file holds no conversation"))?;
        let draft = self.fix.as_deref().map(|path| create_draft(&self.file, path)).transpose()?;
        let mut examination = Examination {
            options: &self,
            out,
            draft,
            is_array: source.is_array,
            conversation_count: 0,
            problem_count: 0,
            unreadable_count: 0,
        };
        match format {
            FileFormat::Session(format) => examination.examine_session(&mut source, format)?,
            FileFormat::Provider(format) => {
                source.visit_conversations(layout, "doctor", |it| {
                    examination.examine_conversation(&it, format)
                })?;
            }
            FileFormat::Events => {}
        }
        examination.finish(format)
    }
}

impl Examination<'_> {
    fn examine_conversation(
        &mut self,
        conversation: &Conversation<'_>,
        format: Format,
    ) -> Result<()> {
        self.conversation_count += 1;
        let diagnosis = (conversation.get_json())
            .and_then(|json| format.doctor(json).map_err(|error| conversation.locate_error(error)));
        let diagnosis = diagnosis.inspect_err(|error| print_error(error, self.out.is_json)).ok();
        self.unreadable_count += u64::from(diagnosis.is_none());
        let findings = diagnosis.iter().flat_map(|it| &it.findings);
        let findings = findings.map(|it| {
            LocatedFinding::new(conversation.number, conversation.get_line(&it.path), it)
        });
        for finding in findings.chain(conversation.torn_line.map(LocatedFinding::for_torn_line)) {
            self.report(&conversation.describe_line(finding.line), &finding)?;
        }
        let Some(draft) = &mut self.draft else { return Ok(()) };
        let text = format_like_original(conversation, diagnosis);
        let (prefix, suffix): (&[u8], &[u8]) = match (self.is_array, conversation.number) {
            (false, _) => (b"", b"\n"),
            (true, 1) => (b"[\n", b""),
            (true, _) => (b",\n", b""),
        };
        [prefix, &text, suffix]
            .iter()
            .try_for_each(|it| draft.write_all(it))
            .context("cannot write the copy")
    }

    fn examine_session(&mut self, source: &mut Source, format: SessionFormat) -> Result<()> {
        self.conversation_count += 1;
        let (file, torn_line) = source.read_session_file(format, "doctor")?;
        let diagnosis = file.doctor()?;
        let findings =
            diagnosis.findings.iter().map(|(line, it)| LocatedFinding::new(1, *line, it));
        for finding in findings.chain(torn_line.map(LocatedFinding::for_torn_line)) {
            self.report(&format!("line {}", finding.line), &finding)?;
        }
        let Some(draft) = &mut self.draft else { return Ok(()) };
        draft.write_all(diagnosis.repaired.as_bytes()).context("cannot write the copy")
    }

    fn report(&mut self, line: &str, finding: &LocatedFinding<'_>) -> Result<()> {
        self.problem_count += 1;
        let LocatedFinding { path, problem, remedy, .. } = finding;
        let location = if path.is_empty() { line.into() } else { format!("{line}, {path}") };
        self.print(match &self.options.fix {
            _ if self.out.is_json => serde_json::to_string(finding)?,
            Some(_) => format!("{location}: {problem}; {remedy}"),
            None => format!("{location}: {problem}"),
        })
    }

    fn print(&mut self, text: String) -> Result<()> {
        match &self.options.fix {
            Some(path) if is_stream(path) => warn(text),
            _ if self.out.is_json => self.out.json_text(&text)?,
            _ => self.out.text(text)?,
        }
        Ok(())
    }

    fn finish(mut self, format: FileFormat) -> Result<Exit> {
        let fix = &self.options.fix;
        if let (Some(mut draft), Some(path)) = (self.draft.take(), fix) {
            if self.is_array {
                draft.write_all(b"\n]\n").context("cannot write the copy")?;
            }
            publish_draft(draft, path, self.out)
                .with_context(|| format!("cannot write {path:?}"))?;
        }
        let conversations =
            count(self.conversation_count, &format!("{} conversation", format.as_str()));
        let mut summary = format!("{} in {conversations}", count(self.problem_count, "problem"));
        if self.unreadable_count > 0 && self.unreadable_count == self.conversation_count {
            summary = format!("{conversations} cannot be read or repaired");
        } else if self.unreadable_count > 0 {
            summary += &format!(", of which {} cannot be read or repaired", self.unreadable_count);
        }
        let is_unrepaired = fix.is_none() && self.problem_count > 0;
        match fix {
            Some(path) if !is_stream(path) => summary += &format!("; wrote {path:?}"),
            _ if is_unrepaired => summary += "; --fix OUT writes a repaired copy",
            _ => {}
        }
        if !self.out.is_json {
            self.print(summary)?;
        }
        Ok(match self.unreadable_count {
            0 if is_unrepaired => Exit::Blocked,
            0 => Exit::Fine,
            _ => Exit::Failed,
        })
    }
}
