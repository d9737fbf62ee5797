//! The session files of coding agents, whose records wrap a provider's messages.

mod claude_code;
mod claude_tree;
mod codex;
mod record;

use record::{Edits, Message, Placement, Record, RecordError, RepairedMessage};

use super::entry::{Entry, Repairs};
use super::export::{build_entries, is_same_message, write_message};
use super::import::parse_conversation;
use super::object::{Object, array};
use super::{Change, ChangeKind, Finding, Format};
use crate::event::{EventError, Json, string_enum};

string_enum! {
    /// The program that wrote a session file.
    #[non_exhaustive]
    SessionFormat {
        /// Claude Code, whose records hold Anthropic messages.
        ClaudeCode = "claude-code",
        /// Codex, whose records hold OpenAI Responses items.
        Codex = "codex",
    }
}

impl SessionFormat {
    /// Every session format.
    pub const ALL: [SessionFormat; 2] = [SessionFormat::ClaudeCode, SessionFormat::Codex];

    /// The format that one record shows, if any.
    pub fn detect(record: &Json<'_>) -> Option<SessionFormat> {
        let record = Object::new(record.text());
        let claude_code = claude_code::is_record(&record).then_some(SessionFormat::ClaudeCode);
        claude_code.or(codex::is_record(&record).then_some(SessionFormat::Codex))
    }

    /// The format of the messages in its records.
    pub fn get_message_format(self) -> Format {
        match self {
            SessionFormat::ClaudeCode => Format::Anthropic,
            SessionFormat::Codex => Format::OpenaiResponses,
        }
    }
}

/// The records of one session file.
///
/// ```
/// use keelog::Json;
/// use keelog::formats::{SessionFile, SessionFormat};
///
/// let line = r#"{"type":"response_item","payload":{"type":"function_call","call_id":"c1","name":"pay","arguments":"{}"}}"#;
/// let mut file = SessionFile::new(SessionFormat::Codex);
/// file.push_record(1, line, Json::parse(line)?);
/// let diagnosis = file.doctor()?;
/// assert_eq!((diagnosis.findings.len(), diagnosis.repaired.lines().count()), (1, 2));
/// # Ok::<(), keelog::EventError>(())
/// ```
pub struct SessionFile {
    format: SessionFormat,
    records: Vec<Record>,
}

/// What is wrong with a session file, and the file without it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SessionDiagnosis {
    /// Each finding, with the line of its record. Its path is within that record.
    pub findings: Vec<(u64, Finding)>,
    /// The text of the repaired file. A record that needs no change is as it was.
    pub repaired: String,
}

/// A finding, and the line of its record.
type LineFinding = (u64, Finding);

/// A session continues with a user's message, so it is validated as if that were there.
const NEXT_PROMPT: &str = r#"{"role":"user","content":"."}"#;

impl SessionFile {
    /// A file with no records.
    pub fn new(format: SessionFormat) -> Self {
        SessionFile { format, records: Vec::new() }
    }

    /// Adds the record that begins at `line`. `json` is `text`, parsed.
    pub fn push_record(&mut self, line: u64, text: &str, json: Json<'_>) {
        let original = (text.len() != json.text().len()).then(|| text.to_owned());
        self.records.push(Record { line, json: json.into_owned(), original });
    }

    /// The messages that the model sees when the session resumes, as an array for
    /// [`Format::session`], and the line of each. Abandoned branches, other subagents and what a
    /// compaction replaced are omitted.
    pub fn read_conversation(&self) -> Result<(Json<'static>, Vec<u64>), EventError> {
        let (messages, _) = self.select_messages(true)?;
        let lines = messages.iter().map(|message| self.records[message.record].line).collect();
        Ok((Json::trusted(array(messages.iter().map(|message| &message.json))), lines))
    }

    /// Finds what the provider would reject in the live branch, and repairs it in the records.
    pub fn doctor(&self) -> Result<SessionDiagnosis, EventError> {
        let (messages, orphans) = self.select_messages(false)?;
        let (repaired, findings) = self.repair_messages(&messages, &orphans)?;
        let edits = match self.format {
            _ if findings.is_empty() => Edits::default(),
            SessionFormat::Codex => codex::build_edits(&self.records, &messages, &repaired),
            SessionFormat::ClaudeCode => {
                claude_code::build_edits(&self.records, &messages, &repaired, &orphans)
                    .map_err(|error| self.to_error(error))?
            }
        };
        let texts = self.apply_edits(&edits);
        if let Some((line, finding)) = findings.first()
            && !self.is_valid_copy(&texts, repaired.len())
        {
            let problem = format!(
                "{}; a repair would change the live branch, so none is made",
                finding.problem
            );
            return Err(EventError::Transcript {
                format: "repairable",
                path: format!("line {line}"),
                problem,
            });
        }
        Ok(SessionDiagnosis {
            findings,
            repaired: texts.iter().flat_map(|text| [text, "\n"]).collect(),
        })
    }

    /// Also returns the indexes of the live records whose parent is missing.
    fn select_messages(
        &self,
        merges_records: bool,
    ) -> Result<(Vec<Message<'_>>, Vec<usize>), EventError> {
        let selected = match self.format {
            SessionFormat::ClaudeCode => {
                claude_code::select_messages(&self.records, merges_records)
            }
            SessionFormat::Codex => {
                codex::select_messages(&self.records).map(|it| (it, Vec::new()))
            }
        };
        selected.map_err(|error| self.to_error(error))
    }

    fn repair_messages(
        &self,
        messages: &[Message<'_>],
        orphans: &[usize],
    ) -> Result<(Vec<RepairedMessage>, Vec<LineFinding>), EventError> {
        let format = self.format.get_message_format();
        let provider = format.get_provider();
        let get_line =
            |index: usize| messages.get(index).map_or(0, |it| self.records[it.record].line);
        let conversation =
            Json::trusted(array(messages.iter().map(|it| &*it.json).chain([NEXT_PROMPT])));
        let parser = parse_conversation(format, &conversation).map_err(|mut error| {
            if let EventError::Transcript { path, .. } = &mut error
                && let Some(index) =
                    path.strip_prefix('[').and_then(|it| it.split_once(']')?.0.parse().ok())
            {
                *path = format!("line {}", get_line(index));
            }
            error
        })?;
        let get_location = |seq: u64| parser.locations[seq as usize - 1];
        let get_source = |entry: &Entry<'_>| get_location(entry.seq).index.unwrap_or_default();
        let (export, _) = build_entries(format, &parser.events, Repairs::All);

        let is_same_record = |a: &Entry<'_>, b: &Entry<'_>| {
            (get_source(a), a.is_inserted) == (get_source(b), b.is_inserted)
                && is_same_message(provider, a, b)
        };
        let chunks = export
            .entries
            .chunk_by(is_same_record)
            .filter(|it| get_source(&it[0]) < messages.len());
        let mut is_record_used = vec![false; messages.len()];
        let mut repaired: Vec<_> = chunks
            .map(|entries| {
                let (source, mut json) = (get_source(&entries[0]), String::new());
                write_message(provider, entries, &mut json);
                let is_kept = !entries[0].is_inserted
                    && !std::mem::replace(&mut is_record_used[source], true);
                RepairedMessage {
                    source,
                    json,
                    placement: if is_kept { Placement::Kept } else { Placement::New },
                }
            })
            .collect();
        for message in repaired
            .iter_mut()
            .filter(|it| !std::mem::replace(&mut is_record_used[it.source], true))
        {
            message.placement = Placement::Moved;
        }

        let member = if self.format == SessionFormat::Codex { "payload" } else { "message" };
        let to_finding = |Change { seq, kind, problem, remedy }| {
            let location = get_location(seq);
            let block =
                location.block.map(|(key, index)| format!(".{key}[{index}]")).unwrap_or_default();
            (
                get_line(location.index.unwrap_or_default()),
                Finding { path: format!("{member}{block}"), kind, problem, remedy },
            )
        };
        let mut findings: Vec<_> =
            export.report.into_changes().into_iter().map(to_finding).collect();
        findings.extend(orphans.iter().map(|index| {
            let (path, problem) =
                ("parentUuid".into(), "the parent record is not in the file".into());
            let finding = Finding {
                path,
                kind: ChangeKind::MissingParent,
                problem,
                remedy: "linked to the record before it",
            };
            (self.records[*index].line, finding)
        }));
        findings.sort_by_key(|finding| finding.0);
        Ok((repaired, findings))
    }

    fn apply_edits<'s>(&'s self, edits: &'s Edits) -> Vec<&'s str> {
        let mut texts = Vec::with_capacity(self.records.len());
        for (index, record) in self.records.iter().enumerate() {
            let original = record.original.as_deref().unwrap_or(record.json.text());
            texts.extend(edits.replacements.get(&index).map_or(Some(original), Option::as_deref));
            texts.extend(edits.insertions.get(&index).into_iter().flatten().map(String::as_str));
        }
        texts
    }

    /// Whether the records `texts` have a live branch of `message_count` messages, and no problem.
    fn is_valid_copy(&self, texts: &[&str], message_count: usize) -> bool {
        let validate = || {
            let mut copy = SessionFile::new(self.format);
            for text in texts {
                copy.push_record(0, text, Json::parse(text)?);
            }
            let (messages, orphans) = copy.select_messages(false)?;
            let (_, findings) = copy.repair_messages(&messages, &orphans)?;
            Ok::<_, EventError>(messages.len() == message_count && findings.is_empty())
        };
        validate().unwrap_or(false)
    }

    fn to_error(&self, (index, problem): RecordError) -> EventError {
        let path = format!("line {}", self.records[index].line);
        EventError::Transcript { format: self.format.as_str(), path, problem: problem.into() }
    }
}
