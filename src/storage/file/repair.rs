//! Salvages a damaged log into a new one.
//!
//! Each event that is known to be missing becomes a `log_gap` with its `seq`, so the others keep
//! theirs. Damage that these do not fully account for gives the whole log a gap.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::appender::Appender;
use super::index::GapState;
use super::wal::{self, LogDir, PreviousTailStatus, Salvaged, WriterLock, record};
use crate::error::{Error, Result};
use crate::event::codec::{Entry, SessionSnapshot};
use crate::event::{Body, Event};
use crate::storage::metadata::SessionName;
use crate::storage::options::StorageOptions;
use crate::storage::position::Position;
use crate::storage::reports::{BadPlace, Loss, Progress, Repaired};

const WAIT_AT_BYTES: usize = 4 << 20;

pub(crate) fn repair(
    source: &Path,
    destination: &Path,
    options: &StorageOptions,
    progress: Progress<'_>,
) -> Result<Repaired> {
    let source = LogDir::open(&options.disk, source)?;
    if WriterLock::is_held(&source)? {
        return Err(WriterLock::build_locked_error(&source).into());
    }
    wal::build_log(&source, destination, |destination| {
        // `build_log` holds the lock.
        let open = || Appender::open(destination.clone(), None, Position::START, options);
        let mut repair = Repair::new(&source, open()?);
        wal::salvage(&source, |found| repair.process(found, progress))?;
        let repaired = repair.finish()?;
        // An open is what gives each unfinished run its `log_gap`.
        if repaired.has_gap {
            open()?.close_with(|| {})?;
        }
        Ok(repaired)
    })
}

#[derive(Default)]
struct SalvagedSession {
    run: SessionName,
    last_seq: u64,
    last_position: Option<Position>,
    snapshot: SessionSnapshot,
    missing: Vec<MissingRange>,
    is_deleted: bool,
}

#[derive(Clone, Copy)]
struct MissingRange {
    /// The same in each fork that inherits the range.
    id: u64,
    first: u64,
    last: u64,
}

struct Repair<'a> {
    source: &'a LogDir,
    appender: Appender,
    sessions: BTreeMap<SessionName, SalvagedSession>,
    report: Repaired,
    /// How many data records the damaged ranges held, while that is known.
    lost_records: Option<u64>,
    last_loss: Option<Position>,
    /// Where each session's last records in a bad block began.
    lost_runs: BTreeMap<SessionName, Position>,
    /// More events than this cannot be missing, whatever a record claims.
    fill_budget: u64,
    filled_range_count: u64,
}

impl<'a> Repair<'a> {
    fn new(source: &'a LogDir, appender: Appender) -> Self {
        let (sessions, report, last_loss, fill_budget, filled_range_count) = Default::default();
        let lost_records = Some(0);
        Repair {
            source,
            appender,
            sessions,
            report,
            lost_records,
            last_loss,
            lost_runs: BTreeMap::new(),
            fill_budget,
            filled_range_count,
        }
    }

    fn process(&mut self, found: Salvaged<'_>, progress: Progress<'_>) -> Result<()> {
        match found {
            Salvaged::Segment(number, last) => progress(number.into(), last.into()),
            Salvaged::ForeignFile(file) => self.record_loss(Position::new(file.first, 0), Some(0)),
            Salvaged::Gap => self.report.has_gap = true,
            Salvaged::Lost { at, records } => self.record_loss(at, records),
            Salvaged::LostRuns(runs) => self.lost_runs.extend(runs),
            Salvaged::LostBefore(end) => self.last_loss = Some(end),
            Salvaged::Data(position, payload) => match Entry::decode(payload) {
                Ok(Entry::Event(event, snapshot)) => self.add_event(position, event, snapshot)?,
                Ok(Entry::Deleted { session }) => self.delete(session)?,
                Ok(accepted @ Entry::GapAccepted { .. }) => {
                    // It does not cover damage that is found only now, which `finish` adds.
                    self.report.has_gap = false;
                    self.write(accepted)?;
                }
                Ok(Entry::GapMarked) => self.report.has_gap = true,
                Err(_) => self.record_loss(position, Some(1)),
            },
        }
        Ok(())
    }

    fn record_loss(&mut self, at: Position, records: Option<u64>) {
        const MAX_RECORDS_PER_SEGMENT: u64 =
            (32 << 20) / (record::HEADER_LEN + record::FOOTER_LEN) as u64;
        let path = self.source.find_segment_path(at.segment());
        self.report.bad_places.push(BadPlace { path, offset: at.offset().into() });
        self.lost_records = self.lost_records.zip(records).map(|(before, now)| before + now);
        self.fill_budget += records.unwrap_or(MAX_RECORDS_PER_SEGMENT);
        if records != Some(0) {
            self.last_loss = Some(at);
        }
    }

    fn write(&self, entry: Entry<'_>) -> Result<()> {
        let batch = self.appender.append_entries(&[entry])?;
        if batch.queued_bytes >= WAIT_AT_BYTES {
            self.appender.get_commit(batch.end).wait()
        } else {
            Ok(())
        }
    }

    fn delete(&mut self, session: &str) -> Result<()> {
        self.sessions.entry(session.into()).or_default().is_deleted = true;
        self.write(Entry::Deleted { session })
    }

    fn add_event(
        &mut self,
        position: Position,
        event: Event<'_>,
        mut snapshot: SessionSnapshot,
    ) -> Result<()> {
        let name = SessionName::from(&*event.session);
        if let Some(old) = self.sessions.get(&name)
            && (old.is_deleted || old.last_seq >= event.seq || snapshot.base.is_some())
        {
            if !old.is_deleted {
                self.report.presumed_deleted.push(name.to_string());
                self.delete(&name)?;
            }
            self.sessions.remove(&name);
        }
        if let Some(base) = &snapshot.base {
            match self.inherit(base, event.seq - 1)? {
                Some(inherited) => _ = self.sessions.insert(name.clone(), inherited),
                None => snapshot.base = None,
            }
        }
        let starts_run = matches!(event.body, Body::RunStarted { .. });
        if !self.fill_missing(&name, event.seq - 1, Some((&event.run, starts_run)))? {
            self.record_loss(position, None);
            return Ok(());
        }
        let session = self.sessions.entry(name).or_default();
        if !session.missing.is_empty() {
            // What the writer knew then no longer holds: the session is blocked, and is read whole.
            (snapshot.is_at_rest, snapshot.live) = (false, None);
        }
        (session.last_seq, session.last_position) = (event.seq, Some(position));
        (session.snapshot.is_at_rest, session.snapshot.runs) = (snapshot.is_at_rest, snapshot.runs);
        if session.run != event.run {
            session.run = (*event.run).into();
        }
        self.report.events += 1;
        self.fill_budget += 1;
        self.write(Entry::Event(event, snapshot))
    }

    /// The state of a fork that reads from `base` up to `seq`, if `base` has come that far.
    fn inherit(&mut self, base: &str, seq: u64) -> Result<Option<SalvagedSession>> {
        if self.sessions.get(base).is_some_and(|it| !it.is_deleted) {
            self.fill_missing(base, seq, None)?;
        }
        Ok(self.sessions.get(base).filter(|it| it.last_seq >= seq).map(|parent| {
            let inherited = parent.missing.iter().filter(|it| it.first <= seq);
            let missing =
                inherited.map(|it| MissingRange { last: it.last.min(seq), ..*it }).collect();
            SalvagedSession { last_seq: seq, missing, ..SalvagedSession::default() }
        }))
    }

    /// Brings a session up to `seq` with `log_gap` events. `next` is the run of the event after
    /// them, and whether that event starts it. False if so many cannot be missing.
    fn fill_missing(&mut self, name: &str, seq: u64, next: Option<(&str, bool)>) -> Result<bool> {
        let first = self.sessions.get(name).map_or(0, |it| it.last_seq) + 1;
        if seq < first {
            return Ok(true);
        }
        if seq - first >= self.fill_budget {
            return Ok(false);
        }
        let session = self.sessions.entry(name.into()).or_default();
        let old_run = if session.run.is_empty() { "lost".into() } else { session.run.clone() };
        let later_run = next.filter(|(_, starts)| !starts).map_or(&*old_run, |(run, _)| run);
        // An unfinished run may have lost a dispatch, so it must get a gap of its own.
        let is_unfinished = !session.run.is_empty() && !session.snapshot.is_at_rest;
        let snapshot =
            SessionSnapshot { runs: session.snapshot.runs.max(1), ..SessionSnapshot::default() };
        self.filled_range_count += 1;
        session.missing.push(MissingRange { id: self.filled_range_count, first, last: seq });
        (session.last_seq, session.snapshot.is_at_rest) = (seq, false);
        for seq in first..=seq {
            let run = if seq == first && is_unfinished { &old_run } else { later_run };
            self.write(Entry::Event(
                Event { seq, ..Event::new(name, run, Body::LogGap {}) },
                snapshot.clone(),
            ))?;
        }
        Ok(true)
    }

    fn finish(mut self) -> Result<Repaired, Error> {
        // A session may have had all of its records in bad blocks.
        self.lost_runs.keys().for_each(|name| _ = self.sessions.entry(name.clone()).or_default());
        let live = || self.sessions.iter().filter(|(_, session)| !session.is_deleted);
        // Each range took at least one record, and a long one may have taken no more: a fork's
        // first record stands for all that it inherits.
        let range_count = live().flat_map(|(_, session)| &session.missing).map(|it| it.id);
        let range_count = BTreeSet::from_iter(range_count).len() as u64;
        let is_accounted_for = self.lost_records == Some(range_count);
        self.report.bad_places.sort_by(|a, b| (&a.path, a.offset).cmp(&(&b.path, b.offset)));
        self.report.bad_places.dedup();
        self.report.has_unknown_losses = !is_accounted_for;
        self.report.has_gap |= !is_accounted_for;
        let losses = live().map(|(name, session)| Loss {
            session: name.to_string(),
            missing: session.missing.iter().map(|it| (it.first, it.last)).collect(),
            may_have_lost_its_end: session.last_position < self.lost_runs.get(name).copied()
                || !is_accounted_for
                    && !session.snapshot.is_at_rest
                    && session.last_position < self.last_loss,
        });
        self.report.losses =
            losses.filter(|it| it.may_have_lost_its_end || !it.missing.is_empty()).collect();
        if self.report.has_gap {
            let (end, _) = self.appender.writer.rotate(PreviousTailStatus::Damaged, false)?;
            let index = &mut self.appender.store.lock_state()?.index;
            (index.end, index.gap) = (end, GapState::Unmarked);
        }
        self.appender.close_with(|| {})?;
        Ok(self.report)
    }
}
