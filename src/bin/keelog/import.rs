//! `import`: each session is stored whole, in one batch, or not at all.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use foldhash::HashSet;
use indexmap::IndexMap;
use keelog::formats::Format;
use keelog::{Error, Event, Log, Refusal};
use serde::Serialize;

use crate::advice;
use crate::error::{print_error, with_code};
use crate::exit::Exit;
use crate::output::{Output, count, warn};
use crate::transcript::{FileFormat, Layout, Source};

/// Whole sessions are stored out of the file's order once this much of them waits behind others.
const REORDER_AT_BYTES: usize = 32 << 20;

/// Store conversations, or exported events, as new sessions
///
/// Takes JSON Lines or one pretty-printed document: requests, arrays of messages, a message a
/// line, a session file of Claude Code or Codex, or events. A bad conversation is reported and
/// skipped. No session is overwritten.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  keelog import agent.keelog chats.jsonl --from openai-chat")]
pub struct Import {
    /// The log; created if need be
    log: PathBuf,
    /// The file, or - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Its format, if it does not show it
    #[arg(long, value_name = "FORMAT", value_parser = FileFormat::build_parser(|_| true))]
    from: Option<FileFormat>,
    /// The session's name, or the stem for several [default: STEM-1, STEM-2… after the file]. For
    /// events, the one session to import
    #[arg(long)]
    session: Option<String>,
}

#[derive(Default, Serialize)]
struct Report {
    format: &'static str,
    sessions: u64,
    events: usize,
    first: Option<String>,
    last: Option<String>,
    /// How many conversations or sessions were skipped.
    failed: u64,
    blocked: Vec<String>,
    #[serde(skip)]
    is_json: bool,
}

impl Report {
    fn imported(&mut self, name: &str, events: usize) {
        (self.sessions, self.events) = (self.sessions + 1, self.events + events);
        self.first.get_or_insert_with(|| name.into());
        self.last = Some(name.into());
    }

    fn record_failure(&mut self, error: &anyhow::Error) {
        self.failed += 1;
        print_error(error, self.is_json);
    }

    fn text(&self) -> String {
        let (sessions, events) = (count(self.sessions, "session"), count(self.events, "event"));
        let mut text = format!("imported {sessions} ({events}) from {}", self.format);
        match (&self.first, &self.last) {
            (Some(first), Some(last)) if first != last => {
                text += &format!(": {first:?} to {last:?}")
            }
            (Some(only), _) => text += &format!(": {only:?}"),
            _ => {}
        }
        for (number, what) in
            [(self.blocked.len() as u64, "blocked"), (self.failed, "not imported")]
        {
            text.extend((number > 0).then(|| format!("; {number} {what}")));
        }
        text
    }
}

/// What the first reading of an events file learns of a session.
struct Extent {
    first_line: u64,
    events: usize,
    /// Of those, how many the second reading has met, and their size.
    read: usize,
    bytes: usize,
}

type Extents = IndexMap<String, Extent, foldhash::fast::RandomState>;

impl Import {
    pub fn run(self, out: &mut Output) -> Result<Exit> {
        let mut source = Source::open(&self.file)?;
        let layout = source.detect_layout()?;
        let format = source.resolve_format(layout, self.from)?.unwrap_or(FileFormat::Events);
        // A bad line of events could be any session's, so none is stored before all are read.
        let extents = if format == FileFormat::Events {
            self.measure(&mut source)?
        } else {
            Extents::default()
        };

        let (log, before) = Log::open(&self.log)?;
        let mut report =
            Report { format: format.as_str(), is_json: out.is_json, ..Report::default() };
        let stored = match format.get_message_format() {
            Some(format) => {
                self.conversations(&log.buffered(), &mut source, layout, format, &mut report)
            }
            None => events(&log.buffered(), &mut source, extents, &mut report),
        };
        // If the log itself failed, that error says more than the one from this sync.
        if let Err(error) = log.sync() {
            return stored.and(Err(error.into()));
        }
        stored.unwrap_or_else(|error| report.record_failure(&error));

        let old: HashSet<_> = before.interrupted().iter().map(|it| it.session()).collect();
        for new in log.recovery()?.interrupted().iter().filter(|it| !old.contains(it.session())) {
            if new.plan().outcome.is_err() {
                warn(advice::explain(new.plan(), &self.log, true));
                report.blocked.push(new.session().into());
            }
        }
        log.close()?;
        let exit = if report.failed > 0 { Exit::Failed } else { Exit::Fine };
        out.either(&report, report.text())?;
        if before.has_gap() {
            warn(advice::gap(&self.log));
        }
        Ok(exit.max(Exit::of_gap(before.has_gap())))
    }

    fn conversations(
        &self,
        log: &Log,
        source: &mut Source,
        layout: Layout,
        format: Format,
        report: &mut Report,
    ) -> Result<()> {
        let stem = self.file.file_stem().unwrap_or_default().to_string_lossy();
        let stem = self.session.as_deref().unwrap_or(if stem == "-" { "stdin" } else { &stem });
        source.visit_conversations(layout, "import", |conversation| {
            let name = match &self.session {
                Some(name) if layout != (Layout::Conversations { has_several: true }) => name.clone(),
                _ => format!("{stem}-{}", conversation.number),
            };
            if let Some(line) = conversation.torn_line {
                bail!(with_code(
                    "torn_line",
                    format!(
                        "line {line}: the last line is cut short; `keelog doctor --fix` repairs that"
                    )
                ));
            }
            let store = |json| log.import(format.session(&name, json)?);
            match conversation.get_json().map(store) {
                Ok(Ok(acks)) => report.imported(&name, acks.len()),
                Ok(Err(error @ Error::Storage(_))) => return Err(error.into()),
                Ok(Err(error)) => report.record_failure(&conversation.locate_error(error)),
                Err(error) => report.record_failure(&error),
            }
            Ok(())
        })
    }

    fn measure(&self, source: &mut Source) -> Result<Extents> {
        let (mut documents, mut extents) = (source.documents("check")?, Extents::default());
        while let Some((line, text)) = documents.next_document()? {
            for event in Event::parse_batch(text).with_context(|| format!("line {line}"))? {
                if self.session.as_ref().is_some_and(|name| *name != event.session) {
                    continue;
                }
                let index = extents.get_index_of(&*event.session).unwrap_or_else(|| {
                    let extent = Extent { first_line: line, events: 0, read: 0, bytes: 0 };
                    extents.insert_full(event.session.to_string(), extent).0
                });
                extents[index].events += 1;
                let (given, next) = (event.seq, extents[index].events as u64);
                if given != 0 && given != next {
                    return Err(Refusal::WrongSeq { given, next }).context(format!("line {line}"));
                }
            }
        }
        match &self.session {
            Some(name) if extents.is_empty() => {
                Err(with_code("no_such_session", format!("the file has no session {name:?}")))
            }
            _ => Ok(extents),
        }
    }
}

fn events(log: &Log, source: &mut Source, mut extents: Extents, report: &mut Report) -> Result<()> {
    let reader = log.reader();
    let mut existing = HashSet::default();
    for (name, Extent { first_line, .. }) in &extents {
        if reader.session(name)?.is_some() {
            report.record_failure(&with_code(
                "name_in_use",
                format!("line {first_line}: the session {name:?} exists already"),
            ));
            existing.insert(name.clone());
        }
    }
    extents.retain(|name, _| !existing.contains(name));

    let mut documents = source.documents("import")?;
    // Each event that waits, with the index of its session.
    let mut waiting = Vec::<(usize, Event<'static>)>::new();
    let (mut open, mut whole, mut whole_bytes) = (0, Vec::new(), 0);
    while let Some((line, text)) = documents.next_document()? {
        let batch = Event::parse_batch(text).with_context(|| format!("line {line}"))?;
        let bytes_each = text.len() / batch.len().max(1);
        for event in batch {
            let Some((index, _, extent)) = extents.get_full_mut(&*event.session) else { continue };
            open += usize::from(extent.read == 0);
            (extent.read, extent.bytes) = (extent.read + 1, extent.bytes + bytes_each);
            waiting.push((index, event.into_owned()));
            if extent.read != extent.events {
                continue;
            }
            (open, whole_bytes) = (open - 1, whole_bytes + extent.bytes);
            whole.push(index);
            if open == 0 || whole_bytes >= REORDER_AT_BYTES {
                let is_whole = |(at, _): &mut (usize, _)| extents[*at].read == extents[*at].events;
                let batch: Vec<_> = waiting.extract_if(.., is_whole).map(|it| it.1).collect();
                log.import(batch)
                    .with_context(|| format!("the sessions that end by line {line}"))?;
                for (name, extent) in whole.drain(..).filter_map(|at| extents.get_index(at)) {
                    report.imported(name, extent.events);
                }
                whole_bytes = 0;
            }
        }
    }
    anyhow::ensure!(
        waiting.is_empty(),
        with_code("input_changed", "the file changed while it was read")
    );
    Ok(())
}
