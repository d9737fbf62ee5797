//! Checks every byte, every digest, and the index against the segments.

use indexmap::IndexMap;

use super::store::Store;
use super::wal::ScanItem;
use crate::error::{Damage, Error, Result};
use crate::event::codec::{Entry, LiveSeqs, SessionSnapshot, Undecodable};
use crate::event::{Body, Event};
use crate::recovery::BlockReason;
use crate::recovery::Resolver;
use crate::runtime::parallel;
use crate::storage::history::LiveEvents;
use crate::storage::metadata::{SessionMetadata, SessionName};
use crate::storage::position::Position;
use crate::storage::reader::BackendReader;
use crate::storage::reports::{Progress, Verified};

/// Oldest first, but for deletions, so that the sessions are then read as they lie in the log.
type Summaries = IndexMap<SessionName, SessionSummary, foldhash::fast::RandomState>;

/// What the segments alone say of one session.
#[derive(Default)]
struct SessionSummary {
    first: u64,
    first_seq: u64,
    last_seq: u64,
    positions_hash: u64,
    is_at_rest: bool,
    out_of_sequence: Option<Position>,
    inherited_live: Option<Box<LiveSeqs>>,
    /// It has events that could block it.
    needs_resolving: bool,
    /// Some of them can be validated only together with its other events.
    needs_planning: bool,
}

fn update_hash(hash: u64, position: Position) -> u64 {
    (hash.rotate_left(23) ^ u64::from(position)).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

impl SessionSummary {
    fn add(&mut self, position: Position, event: &Event<'_>, snapshot: SessionSnapshot) {
        if self.first == 0 {
            (self.first, self.first_seq) = (position.into(), event.seq);
            if snapshot.base.is_some() {
                (self.last_seq, self.inherited_live) = (event.seq - 1, snapshot.live);
            }
        }
        if event.seq != self.last_seq + 1 {
            self.out_of_sequence.get_or_insert(position);
        }
        (self.last_seq, self.is_at_rest) = (event.seq, snapshot.is_at_rest);
        self.positions_hash = update_hash(self.positions_hash, position);
        self.needs_planning |= event.body.needs_history();
        // A session at rest is not blocked, but that is the claim to check wherever it could be.
        self.needs_resolving |= self.needs_planning
            || event.id.is_some()
            || event.body.call_id().is_some()
            || event.body == Body::LogGap {};
    }
}

pub(super) fn verify(store: &Store, progress: Progress<'_>) -> Result<Verified> {
    let (end, summaries) = summarize_segments(store, progress)?;
    let if_unaccounted = |name: &str, row: SessionMetadata| {
        (!row.is_deleted && row.generation < end && !summaries.contains_key(name))
            .then_some(row.generation)
    };
    if let Some(first) =
        store.query_index(None, |view| view.filter_map_rows(if_unaccounted))?.iter().min()
    {
        return Err(store.dir.build_damage_error(*first, Damage::IndexDisagrees).into());
    }

    let steps = u64::from(end.segment());
    let check = |index| {
        let (name, summary) = summaries.get_index(index).expect("an index below the length");
        match check_session(store, name, summary, end) {
            Err(Error::NoSuchSession(_)) if store.get_status()?.end > end => Ok(None),
            Err(Error::NoSuchSession(_)) => Err(store
                .dir
                .build_damage_error(summary.first.into(), Damage::IndexDisagrees)
                .into()),
            block => Ok(block?.map(|reason| (name.to_string(), reason))),
        }
    };
    // No more threads than segments, so that a small log starts none.
    let max_thread_count = if store.dir.disk.allows_threads() { steps as usize } else { 1 };
    let blocked = parallel::filter_map(summaries.len(), max_thread_count, check, |index| {
        progress(steps + steps * index as u64 / summaries.len() as u64, 2 * steps);
    })?;
    progress(2 * steps, 2 * steps);
    let status = store.get_status()?;
    Ok(Verified {
        tail: status.tail,
        has_gap: status.has_gap,
        segments: end.segment(),
        sessions: summaries.len() as u64,
        events: summaries.iter().map(|(_, it)| it.last_seq - it.first_seq + 1).sum(),
        blocked: blocked.into_iter().collect(),
    })
}

fn summarize_segments(store: &Store, progress: Progress<'_>) -> Result<(Position, Summaries)> {
    let mut summaries = Summaries::default();
    let (mut cursor, end, ()) = store.open_pinned_cursor(Position::START, |_| Ok(()))?;
    let segments = store.lock_state()?.segments.clone();
    let mut checked = 0;
    let mut check_through = |number: u32| {
        while checked < number {
            progress(u64::from(checked) + 1, 2 * u64::from(end.segment()));
            checked = segments.check_unused(checked + 1, end.segment())?;
        }
        Ok::<_, Error>(())
    };
    while let Some(found) = cursor.next()? {
        let ScanItem::Record(position, kind) = found else { continue };
        check_through(position.segment())?;
        let undecodable = |Undecodable| store.dir.build_damage_error(position, Damage::Undecodable);
        match kind
            .is_data()
            .then(|| Entry::decode(cursor.get_payload()))
            .transpose()
            .map_err(undecodable)?
        {
            Some(Entry::Event(event, snapshot)) => match summaries.get_mut(&*event.session) {
                Some(summary) => summary.add(position, &event, snapshot),
                None => summaries
                    .entry((*event.session).into())
                    .or_default()
                    .add(position, &event, snapshot),
            },
            Some(Entry::Deleted { session }) => _ = summaries.swap_remove(session),
            _ => {}
        }
    }
    if end > Position::START {
        check_through(end.segment())?;
    }
    match summaries.values().filter_map(|summary| summary.out_of_sequence).min() {
        Some(position) => Err(store.dir.build_damage_error(position, Damage::OutOfSequence).into()),
        None => Ok((end, summaries)),
    }
}

/// The session may have grown since `end`.
fn check_session(
    store: &Store,
    name: &str,
    summary: &SessionSummary,
    end: Position,
) -> Result<Option<BlockReason>> {
    let build_mismatch_error =
        || Error::from(store.dir.build_damage_error(summary.first.into(), Damage::IndexDisagrees));
    let row = store.get_row(name)?;
    if row.generation >= end {
        return Err(Error::NoSuchSession(name.into()));
    }
    let own = store.locate(name, &row, summary.first_seq..=row.last_seq)?;
    let positions = own.iter().flat_map(|it| &it.positions).copied().take_while(|it| *it < end);
    if positions.fold(0, update_hash) != summary.positions_hash
        || row.last_seq == summary.last_seq && row.is_at_rest != summary.is_at_rest
    {
        return Err(build_mismatch_error());
    }
    if summary.is_at_rest && !summary.needs_resolving {
        return Ok(None);
    }
    // What a fork inherits from behind a summary is checked as its parent's.
    let live = summary.inherited_live.as_deref().cloned();
    // With a pending `log_gap`, a reader sees one more event than the index has.
    let last_seq = row.last_seq + u64::from(store.get_pending_gap(name)?.is_some());
    let resolver = resolve(store, name, &SessionMetadata { live, last_seq, ..row }, summary)?;
    if resolver.is_at_rest() != row.is_at_rest && !resolver.is_blocked() {
        return Err(build_mismatch_error());
    }
    Ok(resolver.block().map(|block| block.reason))
}

/// Holds no more of the session in memory than a plan of it ever needed.
fn resolve(
    reader: &(dyn BackendReader + 'static),
    name: &str,
    row: &SessionMetadata,
    summary: &SessionSummary,
) -> Result<Resolver> {
    let mut events = reader.stream_live_events(name, row)?;
    if !summary.needs_planning && row.last_seq == summary.last_seq {
        let mut resolver = Resolver::default();
        while let Some((_, event)) = events.next_event()? {
            resolver.push(&event);
        }
        return Ok(resolver);
    }
    let mut window = LiveEvents { events: Vec::new(), live: row.live.clone() };
    while let Some((_, event)) = events.next_event()? {
        let is_summary = matches!(event.body, Body::Summary { .. });
        window.events.push(event.into_owned());
        if is_summary {
            let planner = window.build_planner();
            if planner.resolver().is_blocked() && planner.live() == window.live.as_ref() {
                window.events.extend(events.to_vec()?);
            } else if let Some(live) = planner.live().cloned() {
                window.events.retain(|event| live.contains(event.seq));
                window.live = Some(live);
            }
        }
    }
    Ok(window.build_planner().into_resolver())
}
