//! The planner: the resolver, plus what needs the events themselves, such as digests.

use std::borrow::Cow;
use std::num::NonZero;

use super::digests::Digests;
use super::resolver::VisibleEvent;
use super::run::Run;
use super::{Block, CallStatus, Decision, EVIDENCE, Plan, Replay, Resolver, Unanswered};
use crate::event::codec::LiveSeqs;
use crate::event::{Body, Continues, Event, Json, RunStatus};

/// Plans one session from all of its events, in order.
///
/// ```
/// use keelog::{CallStatus, Event};
///
/// let events = Event::parse_batch(
///     r#"[{"session":"s","run":"r1","type":"run_started","protocol":"dispatch_v1"},
///         {"session":"s","run":"r1","type":"user_message","content":"Refund order 17"},
///         {"session":"s","run":"r1","type":"tool_call","call_id":"c1","tool":"refund","args":17}]"#,
/// )?;
/// let plan = keelog::plan(&events);
/// assert_eq!(plan.decisions[0].status, CallStatus::DefinitelyNotDispatched);
/// assert_eq!(plan.outcome.unwrap().events, [2]);
/// # Ok::<(), keelog::EventError>(())
/// ```
pub fn plan(events: &[Event<'_>]) -> Plan {
    Planner::from_events(events, None).finish()
}

/// What a model is to be shown of one session, given all of its events: the events that
/// [`plan`] lists, with replacements made.
pub fn replay<'a>(events: &[Event<'a>]) -> Result<Vec<Event<'a>>, Block> {
    let order = Planner::from_events(events, None).replay_order()?;
    Ok(order.take_from(events, |events, index| events[index].clone()))
}

pub(crate) struct Planner<'e> {
    resolver: Resolver,
    /// The live events, with the `seq` of each.
    events: Vec<EventRef<'e>>,
    pushed_count: usize,
    live: Option<LiveSeqs>,
    /// Each `forked` event, known ahead: it names the author of the events before it.
    forks: Vec<(u64, String)>,
    digests: Digests,
}

#[derive(Clone, Copy)]
struct EventRef<'e> {
    event: &'e Event<'e>,
    seq: u64,
    /// Its index among all the events that were pushed.
    index: usize,
}

/// Which of the planner's events make up the replay, and which replace their content.
pub(crate) struct ReplayOrder(Vec<(usize, u64, Option<usize>)>);

impl ReplayOrder {
    /// Moves the replay out of the events that the planner was given.
    pub(crate) fn take(self, events: Vec<Event<'_>>) -> Vec<Event<'_>> {
        self.take_from(events, |events, index| {
            std::mem::replace(&mut events[index], Event::new("", "", Body::LogGap {}))
        })
    }

    /// `take` is asked for each index at most once.
    fn take_from<'a, S>(
        self,
        mut source: S,
        take: impl Fn(&mut S, usize) -> Event<'a>,
    ) -> Vec<Event<'a>> {
        let replayed = self.0.into_iter().map(|(index, seq, replacement)| {
            let mut event = take(&mut source, index);
            event.seq = seq;
            if let Some(Body::Replaced { content, .. }) =
                replacement.map(|it| take(&mut source, it).body)
            {
                replace(&mut event, content);
            }
            event
        });
        replayed.collect()
    }
}

/// A message loses its `provider`, whose signature or shape belonged to the old content.
fn replace<'a>(event: &mut Event<'a>, content: Json<'a>) {
    if !matches!(event.body, Body::ToolResponse { .. }) {
        event.provider = None;
    }
    if let Some(entry) = event.body.content_mut() {
        *entry = content;
    }
}

impl<'e> Planner<'e> {
    /// `events` is a whole session or, with `live`, the part of one that `live` lists.
    pub(crate) fn from_events(events: &'e [Event<'e>], live: Option<&LiveSeqs>) -> Self {
        let mut planner = Planner::with_forks_of(events, live);
        planner.events.reserve(events.len());
        events.iter().for_each(|event| _ = planner.push(event));
        planner
    }

    /// A planner that will be pushed `events`, and perhaps others that are not forks.
    pub(crate) fn with_forks_of<'x>(
        events: impl IntoIterator<Item = &'x Event<'x>>,
        live: Option<&LiveSeqs>,
    ) -> Self {
        let forks = events.into_iter().zip(1..).filter_map(|(event, position)| match &event.body {
            Body::Forked { parent } => Some((event.seq.max(position), parent.to_string())),
            _ => None,
        });
        Planner {
            resolver: Resolver::default(),
            events: Vec::new(),
            pushed_count: 0,
            live: live.cloned(),
            forks: forks.collect(),
            digests: Digests::default(),
        }
    }

    /// Continues from the parts of an earlier planner. `resolver` has applied `events` too, which
    /// are all that follow `digests`. It can be pushed no edit, and makes no plan.
    pub(crate) fn from_parts(
        resolver: Resolver,
        digests: Digests,
        events: &'e [Event<'e>],
    ) -> Self {
        let entry =
            |(index, event): (usize, &'e Event<'e>)| EventRef { event, seq: event.seq, index };
        let (pushed_count, events) = (events.len(), events.iter().enumerate().map(entry).collect());
        Planner { resolver, events, pushed_count, live: None, forks: Vec::new(), digests }
    }

    /// The resolver, and the digests if they let a later continuation skip reading some events.
    pub(crate) fn into_parts(self) -> (Resolver, Option<Box<Digests>>) {
        let through = self.digests.through();
        let mut later = self.events.iter().rev().take_while(|entry| entry.seq > through);
        let is_useful = through > 0 && !later.any(|entry| entry.event.body.is_edit());
        (self.resolver, is_useful.then(|| self.digests.drop_buffers()))
    }

    pub(crate) fn resolver(&self) -> &Resolver {
        &self.resolver
    }

    pub(crate) fn into_resolver(self) -> Resolver {
        self.resolver
    }

    pub(crate) fn live(&self) -> Option<&LiveSeqs> {
        self.live.as_ref()
    }

    /// Whether `seq` was validated, against the full history, when the latest summary was made.
    fn is_summarized(&self, seq: u64) -> bool {
        self.live.as_ref().is_some_and(|live| seq <= live.summary_seq)
    }

    /// Applies the next event, and returns the index of its call record in the last run.
    pub(crate) fn push(&mut self, event: &'e Event<'e>) -> Option<usize> {
        let next = self.resolver.last_seq() + 1;
        let seq = if self.is_summarized(next) { event.seq.max(next) } else { next };
        self.pushed_count += 1;
        self.apply_event(EventRef { event, seq, index: self.pushed_count - 1 })
    }

    fn apply_event(&mut self, entry: EventRef<'e>) -> Option<usize> {
        let EventRef { event, seq, .. } = entry;
        let is_trusted = self.is_summarized(seq);
        let is_mismatch = match &event.body {
            Body::RunStarted { continues: Some(it), .. }
                if !is_trusted && !self.resolver.has_gap =>
            {
                self.resolver.last_run() == Some(&event.run)
                    || self.continuation().as_ref() != Some(it)
            }
            _ => false,
        };
        let is_edit = event.body.is_edit();
        let is_legal = !is_edit || is_trusted || self.resolver.check_edit(&event.body).is_ok();

        let record = self.resolver.apply(event, seq);
        self.events.push(entry);
        if is_mismatch {
            self.resolver.last_run_mut().state.mismatch_at = Some(seq);
        }
        match event.body {
            _ if !is_legal => {
                self.resolver.last_run_mut().set_fault(seq, "its edit is not a legal one")
            }
            Body::Summary { through, .. } if !is_trusted && !self.resolver.is_blocked() => {
                self.restart_from_summary(through, seq);
            }
            _ if is_edit => {
                self.resolver.apply_edit(&event.body, seq);
                self.digests.restart_replay();
            }
            _ => {}
        }
        record
    }

    /// Starts again from the live events alone, so that a plan from the whole history and a plan
    /// from those events are one and the same computation.
    fn restart_from_summary(&mut self, through: u64, summary_seq: u64) {
        let live = self.resolver.live_after(through, summary_seq);
        let mut events = std::mem::take(&mut self.events);
        events.retain(|entry| live.contains(entry.seq));
        self.forks.retain(|(seq, _)| *seq > through);
        self.live = Some(live);
        self.resolver = Resolver::default();
        self.digests = Digests::default();
        events.into_iter().for_each(|entry| _ = self.apply_event(entry));
    }

    /// What a run that starts now must record. The current last run takes no event after this.
    pub(crate) fn continuation(&mut self) -> Option<Continues> {
        self.hash_runs();
        let last = self.resolver.runs.last()?;
        Some(Continues {
            run: last.name.to_string(),
            seq: last.state.last_seq,
            boundary_digest: self.digests.boundary_digest().into(),
            replay_digest: self.digests.replay_digest().into(),
        })
    }

    fn hash_runs(&mut self) {
        let Planner { resolver, events, forks, digests, .. } = self;
        let replayed = resolver.replay(digests.visible).filter(|(_, is_replayed)| *is_replayed);
        let mut replayed = replayed.map(|(visible, _)| visible).peekable();
        // The replay is hashed in lockstep with the runs, so it mostly reuses their canonical forms.
        let mut hash_replay = |digests: &mut Digests, last_seq: u64| {
            let mut last_hashed_seq = Some(last_seq);
            while let Some(visible) = replayed.next_if(|visible| visible.seq <= last_seq) {
                if last_hashed_seq.take() == Some(visible.seq) && visible.replaced_by.is_none() {
                    digests.push_last_as_visible();
                } else {
                    digests.push_visible(&apply_replacement(events, visible));
                }
            }
        };
        for run in &resolver.runs[digests.runs.len()..] {
            let events = events[find_index(events, run.state.first_seq)..].iter();
            let events = events.take_while(|entry| entry.seq <= run.state.last_seq).map(|entry| {
                let fork = forks.get(forks.partition_point(|(seq, _)| *seq <= entry.seq));
                (entry.event, entry.seq, fork.map_or(&*entry.event.session, |(_, parent)| parent))
            });
            digests.push_run(&run.name, events, &mut hash_replay);
        }
        hash_replay(digests, u64::MAX);
        digests.visible = resolver.visible.len();
    }

    pub(crate) fn replay_order(&self) -> Result<ReplayOrder, Block> {
        if let Some(block) = self.resolver.block() {
            return Err(block);
        }
        let index = |seq| self.events[find_index(&self.events, seq)].index;
        let replayed = self.resolver.replay(0).filter(|(_, is_replayed)| *is_replayed);
        let order = replayed.map(|(it, _)| (index(it.seq), it.seq, it.replaced_by.map(index)));
        Ok(ReplayOrder(order.collect()))
    }

    fn event(&self, seq: u64) -> &'e Event<'e> {
        self.events[find_index(&self.events, seq)].event
    }

    fn ended(&self) -> Option<RunStatus> {
        match self.event(self.resolver.runs.last()?.state.ended_at?).body {
            Body::RunEnded { status } => Some(status),
            _ => None,
        }
    }

    /// The `environment` of the last run.
    fn environment(&self) -> Option<Json<'static>> {
        match &self.event(self.resolver.runs.last()?.state.first_seq).body {
            Body::RunStarted { environment, .. } => environment.clone().map(Json::into_owned),
            _ => None,
        }
    }

    /// The calls that have no result in the last run, or in a run that blocks.
    pub(crate) fn unanswered(&self) -> Vec<Unanswered> {
        let last = self.resolver.runs.len().checked_sub(1);
        let blocking = self.resolver.blocking_run().map(|it| it.0).filter(|run| Some(*run) != last);
        let runs = blocking.into_iter().chain(last);
        runs.flat_map(|run| self.unanswered_in(&self.resolver.runs[run])).collect()
    }

    fn unanswered_in(&self, run: &Run) -> impl Iterator<Item = Unanswered> {
        run.records.iter().filter_map(|(call_id, record)| {
            let (status, reason) = record.decide(run.state.has_protocol);
            if record.dropped || matches!(status, CallStatus::Completed | CallStatus::Corruption) {
                return None;
            }
            let call = record.call?;
            let Body::ToolCall { tool, args, .. } = &self.event(call.seq).body else { return None };
            let evidence = record.dispatch.and_then(|it| match &self.event(it.seq - 1).body {
                Body::Custom { kind, data } if kind == EVIDENCE => Some(data.clone().into_owned()),
                _ => None,
            });
            let get_cause = |seq: NonZero<u64>| match &self.event(seq.get()).body {
                Body::ToolAttemptEnded { cause, .. } => cause.as_str().map(String::from),
                _ => None,
            };
            Some(Unanswered {
                run: run.name.to_string(),
                call_id: call_id.to_string(),
                seq: call.seq,
                tool: tool.to_string(),
                args: args.clone().into_owned(),
                status,
                reason,
                operation_id: record.dispatch.map(|it| run.symbols[it.operation].to_string()),
                mode: record.dispatch.map(|it| it.mode),
                retries: record.retries,
                evidence,
                cause: record.attempt_ended_at.and_then(get_cause),
                key_session: record.key_session.map(|it| run.symbols[it].to_string()),
                hidden: call.hidden,
            })
        })
    }

    /// The plan. Only the resolver is of use after this.
    pub(crate) fn finish(&mut self) -> Plan {
        let unanswered = self.unanswered();
        let decisions: Vec<_> = self.resolver.runs.iter().flat_map(list_decisions).collect();
        let block = self.resolver.block();
        let diagnostics = block.as_ref().map_or_else(Vec::new, |block| {
            diagnose(&self.resolver.runs[block.segment], block, &unanswered)
        });
        Plan {
            session: self.events.last().map_or_else(String::new, |it| it.event.session.to_string()),
            last_run: self.resolver.last_run().unwrap_or_default().into(),
            last_seq: self.resolver.last_seq(),
            ended: self.ended(),
            environment: self.environment(),
            outcome: block.map_or_else(|| Ok(self.replay()), Err),
            decisions,
            unanswered,
            diagnostics,
        }
    }

    fn replay(&mut self) -> Replay {
        self.hash_runs();
        let (mut events, mut trimmed) = (Vec::new(), Vec::new());
        for (visible, is_replayed) in self.resolver.replay(0) {
            if is_replayed { &mut events } else { &mut trimmed }.push(visible.seq);
        }
        let digests = std::mem::take(&mut self.digests);
        Replay {
            events,
            trimmed,
            digest: digests.replay_digest(),
            boundary: digests.into_boundary(),
        }
    }
}

/// The index of the event at `seq`. Tries its offset from the end before a binary search.
fn find_index(events: &[EventRef<'_>], seq: u64) -> usize {
    let behind = events.last().map_or(0, |last| last.seq.saturating_sub(seq)) as usize;
    let counted = events.len().checked_sub(behind + 1).filter(|index| events[*index].seq == seq);
    counted.unwrap_or_else(|| events.partition_point(|entry| entry.seq < seq))
}

fn apply_replacement<'e>(events: &[EventRef<'e>], visible: &VisibleEvent) -> Cow<'e, Event<'e>> {
    let mut event = Cow::Borrowed(events[find_index(events, visible.seq)].event);
    let replacement = visible.replaced_by.map(|seq| &events[find_index(events, seq)].event.body);
    if let Some(Body::Replaced { content, .. }) = replacement {
        replace(event.to_mut(), content.borrowed());
    }
    event
}

fn list_decisions(run: &Run) -> impl Iterator<Item = Decision> {
    run.records.iter().filter(|(_, record)| !record.dropped).map(|(call_id, record)| {
        let (status, reason) = record.decide(run.state.has_protocol);
        Decision { run: run.name.as_str().into(), call_id: call_id.as_str().into(), status, reason }
    })
}

fn diagnose(run: &Run, block: &Block, unanswered: &[Unanswered]) -> Vec<String> {
    let fault = run.state.fault.map(|(seq, what)| format!("event {seq} is at fault: {what}"));
    let corrupt = list_decisions(run).filter(|it| it.status == CallStatus::Corruption);
    let corrupt = corrupt.map(|it| format!("call {:?} is corrupt ({})", it.call_id, it.reason));
    let open = unanswered.iter().filter(|call| call.run == block.run).map(Unanswered::to_string);
    let mut lines: Vec<_> = fault.into_iter().chain(corrupt).chain(open).collect();
    if lines.is_empty() {
        let (first, last) = (run.state.first_seq, run.state.last_seq);
        lines.push(format!("run {:?} holds events {first} to {last}", block.run));
    }
    lines
}
