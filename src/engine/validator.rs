//! Validates one session's part of a batch with the resolver, in a way that can be undone.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::batch::BatchItem;
use super::cache::{Reader, SeqsById, SessionState};
use crate::error::{AtPath, Error, Result};
use crate::event::codec::SessionSnapshot;
use crate::event::{Body, Event};
use crate::fs::{self, Disk};
use crate::recovery::{Digests, Mark, Planner, Refusal, Resolver, ValidationLimits};
use crate::storage::LiveEvents;

#[derive(Clone, Copy)]
pub(crate) enum ValidationMode<'h> {
    /// Fills in what is missing, and refuses what is illegal.
    Strict,
    /// The same, for a continuation whose digests were computed under this very lock.
    Resume,
    /// The same, with the session's live events already read.
    Edit { history: &'h LiveEvents },
    /// Stores history as it is, so that a broken one can be examined.
    Import,
    /// The same, after inherited events, of which the session `base` stores the last.
    Fork { inherited: &'h LiveEvents, base: Option<&'h str> },
}

/// A mark to roll back to, or else the whole resolver that was replaced.
type ResolverUndo = Result<Mark, Box<Resolver>>;

/// Restores a session to its state before a batch.
pub(super) struct Undo {
    resolver: ResolverUndo,
    run_count: u64,
    id_count: usize,
}

impl Undo {
    pub(super) fn apply(self, state: &mut SessionState) {
        match self.resolver {
            Ok(mark) => state.resolver.roll_back(mark),
            Err(old) => state.resolver = *old,
        }
        (state.run_count, state.digests) = (self.run_count, None);
        state.seqs_by_id.truncate(self.id_count);
    }
}

/// Whether validating `event` may read the disk, even with its session's state in memory.
pub(crate) fn may_need_reading(event: &Event<'_>) -> bool {
    event.id.is_some() || event.body.needs_history()
}

/// The stored events that a batch is validated with.
enum History<'h> {
    /// Those that the digests do not cover yet.
    Since(Box<Digests>, Vec<Event<'static>>),
    Live(Cow<'h, LiveEvents>),
}

/// The resolver alone, in constant time, or a planner that has read the session.
enum Checker<'j, 'e> {
    Incremental(&'j mut Resolver),
    Full(&'j mut Planner<'e>),
}

impl Checker<'_, '_> {
    fn get_resolver(&self) -> &Resolver {
        match self {
            Checker::Incremental(resolver) => resolver,
            Checker::Full(planner) => planner.resolver(),
        }
    }
}

pub(super) struct Validator<'a> {
    pub reader: &'a Reader,
    pub disk: &'a dyn Disk,
    pub mode: ValidationMode<'a>,
    pub rules: ValidationLimits,
    pub now_ms: u64,
}

impl Validator<'_> {
    /// `items` are all of one session. If it changes `state`, this adds one entry to `undos`.
    #[inline(always)]
    pub(super) fn validate_batch(
        &self,
        state: &mut SessionState,
        items: &mut [BatchItem<'_, '_>],
        undos: &mut SmallVec<Undo, 1>,
    ) -> Result<()> {
        if state.ids_unread_through > 0 && items.iter().any(|item| item.event.id.is_some()) {
            state.read_summarized_ids(self.reader, &items[0].event.session)?;
        }
        let (run_count, id_count) = (state.run_count, state.seqs_by_id.len());
        if self.needs_history(items) {
            let (resolver, validated) = self.validate_with_history(state, items)?;
            undos.push(Undo { resolver, run_count, id_count });
            return validated;
        }
        undos.push(Undo { resolver: Ok(state.resolver.mark()), run_count, id_count });
        let SessionState { resolver, run_count, seqs_by_id, .. } = state;
        self.validate_events(Checker::Incremental(resolver), items, run_count, seqs_by_id)
    }

    fn needs_history(&self, items: &[BatchItem<'_, '_>]) -> bool {
        match self.mode {
            ValidationMode::Fork { .. } | ValidationMode::Edit { .. } => true,
            ValidationMode::Resume => false,
            ValidationMode::Strict | ValidationMode::Import => {
                items.iter().any(|item| item.event.body.needs_history())
            }
        }
    }

    /// Returns how to undo it, and the result.
    fn validate_with_history(
        &self,
        state: &mut SessionState,
        items: &mut [BatchItem<'_, '_>],
    ) -> Result<(ResolverUndo, Result<()>)> {
        let history = self.read_history(state, items)?;
        let SessionState { resolver, run_count, seqs_by_id, digests, .. } = state;
        Ok(match history {
            History::Since(kept_digests, events) => {
                let mark = resolver.mark();
                let planner = Planner::from_parts(std::mem::take(resolver), *kept_digests, &events);
                let validated;
                (validated, (*resolver, *digests)) =
                    self.validate_with_planner(planner, items, run_count, seqs_by_id);
                (Ok(mark), validated)
            }
            History::Live(history) => {
                let LiveEvents { events, live } = &*history;
                let all = events.iter().chain(items.iter().map(|item| &*item.event));
                let mut planner = Planner::with_forks_of(all, live.as_ref());
                events.iter().for_each(|event| _ = planner.push(event));
                let (validated, (new, kept_digests)) =
                    self.validate_with_planner(planner, items, run_count, seqs_by_id);
                *digests = kept_digests;
                (Err(Box::new(std::mem::replace(resolver, new))), validated)
            }
        })
    }

    fn read_history(
        &self,
        state: &mut SessionState,
        items: &[BatchItem<'_, '_>],
    ) -> Result<History<'_>> {
        let has_no_edit = items.iter().all(|item| !item.event.body.is_edit());
        let (reader, name) = (self.reader, &*items[0].event.session);
        Ok(match self.mode {
            ValidationMode::Fork { inherited: history, .. } | ValidationMode::Edit { history } => {
                History::Live(Cow::Borrowed(history))
            }
            _ if state.resolver.last_seq() == 0 => History::Live(Cow::default()),
            _ => match state.digests.take().filter(|_| has_no_edit) {
                Some(kept_digests) => {
                    let seqs = kept_digests.through() + 1..=state.resolver.last_seq();
                    let mut events =
                        reader.read_events(name, &reader.get_session(name)?, seqs.into())?;
                    History::Since(kept_digests, events.to_vec()?)
                }
                None => History::Live(Cow::Owned(
                    reader.read_live_events(name, &reader.get_session(name)?)?,
                )),
            },
        })
    }

    fn validate_with_planner<'j>(
        &self,
        mut planner: Planner<'j>,
        items: &'j mut [BatchItem<'_, '_>],
        run_count: &mut u64,
        seqs_by_id: &mut SeqsById,
    ) -> (Result<()>, (Resolver, Option<Box<Digests>>)) {
        (
            self.validate_events(Checker::Full(&mut planner), items, run_count, seqs_by_id),
            planner.into_parts(),
        )
    }

    #[inline(always)]
    fn validate_events<'j>(
        &self,
        mut checker: Checker<'_, 'j>,
        items: &'j mut [BatchItem<'_, '_>],
        run_count: &mut u64,
        seqs_by_id: &mut SeqsById,
    ) -> Result<()> {
        let is_strict = matches!(
            self.mode,
            ValidationMode::Strict | ValidationMode::Resume | ValidationMode::Edit { .. }
        );
        let mut referenced = SmallVec::<(usize, &Event<'_>), 4>::new();
        for BatchItem { index, event, snapshot, is_duplicate, .. } in items {
            if is_strict && let Some(&seq) = event.id.as_ref().and_then(|id| seqs_by_id.get(&**id))
            {
                let found = referenced.binary_search_by_key(&seq, |(_, event)| event.seq);
                self.fill_duplicate(*index, event, seq, found.ok().map(|at| referenced[at].1))?;
                *is_duplicate = true;
                continue;
            }
            let next = checker.get_resolver().last_seq() + 1;
            if event.seq != 0 && event.seq != next {
                return Err(build_refusal(
                    *index,
                    event,
                    Refusal::WrongSeq { given: event.seq, next },
                ));
            }
            event.seq = next;
            if is_strict {
                checker
                    .get_resolver()
                    .validate_event(event, self.rules)
                    .map_err(|it| build_refusal(*index, event, it))?;
                self.fill_defaults(checker.get_resolver(), event)?;
            }

            let event: &'j Event<'_> = event;
            *run_count += u64::from(!checker.get_resolver().is_last_run(&event.run));
            let record = match &mut checker {
                Checker::Incremental(resolver) => resolver.push(event),
                Checker::Full(planner) => planner.push(event),
            };
            if is_strict {
                checker
                    .get_resolver()
                    .check_applied(record)
                    .map_err(|it| build_refusal(*index, event, it))?;
            }
            (snapshot.is_at_rest, snapshot.runs) =
                (checker.get_resolver().is_at_rest(), *run_count);
            if let Checker::Full(planner) = &checker {
                self.snapshot_edits(planner, event, snapshot);
            }
            if let Some(id) = &event.id {
                seqs_by_id.entry((**id).into()).or_insert(event.seq);
            }
            // Only these are looked up again.
            if event.id.is_some() || record.is_some() {
                referenced.push((*index, event));
            }
        }
        for (index, event) in referenced.into_iter().filter(|_| is_strict) {
            checker
                .get_resolver()
                .check_bundle(event)
                .map_err(|it| build_refusal(index, event, it))?;
        }
        Ok(())
    }

    #[inline(always)]
    fn fill_defaults(&self, resolver: &Resolver, event: &mut Event<'_>) -> Result<()> {
        event.ts.get_or_insert(self.now_ms);
        resolver.complete(event);
        if let Body::ToolDispatch { operation_id: id @ None, .. } = &mut event.body {
            *id = Some(Cow::Owned(self.generate_operation_id()?));
        }
        Ok(())
    }

    fn generate_operation_id(&self) -> Result<String> {
        let random = fs::generate_random(self.disk)
            .at("get random bytes for", self.reader.get_location())?;
        let uuid = uuid::Builder::from_random_bytes(random).into_uuid();
        Ok(uuid.hyphenated().encode_lower(&mut [0; 36]).to_owned())
    }

    /// Adds to `snapshot` what the back end must know of a fork or a summary.
    fn snapshot_edits(
        &self,
        planner: &Planner<'_>,
        event: &Event<'_>,
        snapshot: &mut SessionSnapshot,
    ) {
        if let (ValidationMode::Fork { base, .. }, Body::Forked { .. }) = (self.mode, &event.body) {
            snapshot.base = base.map(Box::from);
        }
        let live =
            planner.live().filter(|it| snapshot.base.is_some() || it.summary_seq == event.seq);
        snapshot.live = live.cloned().map(Box::new);
    }

    /// Completes `retry` from the event at `seq`, which it must then equal.
    fn fill_duplicate(
        &self,
        index: usize,
        retry: &mut Event<'_>,
        seq: u64,
        in_batch: Option<&Event<'_>>,
    ) -> Result<()> {
        let original = match in_batch {
            Some(event) => event.clone().into_owned(),
            None => self.reader.read_event(
                &retry.session,
                &self.reader.get_session(&retry.session)?,
                seq,
            )?,
        };
        retry.fill_from(&original);
        if retry.canonical() == original.canonical() {
            return Ok(());
        }
        let id = original.id.unwrap_or_default().into();
        Err(build_refusal(index, retry, Refusal::IdConflict { id, seq }))
    }
}

fn build_refusal(index: usize, event: &Event<'_>, refusal: Refusal) -> Error {
    Error::Refused { session: event.session.to_string(), index, refusal }
}
