//! Summaries, rewinds, replacements and forks: when each is legal, and what it does.

use std::ops::RangeInclusive;

use super::CallStatus::{DefinitelyNotDispatched, Paused};
use super::resolver::{Role, VisibleEvent};
use super::{BlockReason, Refusal, Resolver};
use crate::event::Body;
use crate::event::codec::LiveSeqs;

impl Resolver {
    pub(super) fn check_edit(&self, edit: &Body<'_>) -> Result<(), Refusal> {
        let is_cleared_by_rewind = |reason, segment| {
            reason == BlockReason::ProviderReplayNonSuffixGap && segment + 1 == self.runs.len()
        };
        match (edit, self.block()) {
            (Body::Replaced { target, .. }, _) => self.check_target(*target),
            (Body::Rewound { to }, Some(it)) if is_cleared_by_rewind(it.reason, it.segment) => {
                self.check_cut(*to, false)
            }
            // Repair may have put a gap in what a fork inherits. No call may be open in both.
            (Body::Forked { .. }, Some(it))
                if it.reason == BlockReason::LogGap && !self.has_unsettled() =>
            {
                Ok(())
            }
            (_, Some(block)) => Err(Refusal::Blocked(block)),
            (Body::Rewound { to }, None) => self.check_cut(*to, false),
            (Body::Summary { through, .. }, None) => self.check_cut(*through, true),
            _ => Ok(()),
        }
    }

    fn check_target(&self, seq: u64) -> Result<(), Refusal> {
        let replaceable = self.visible.iter().filter(|it| !matches!(it.role, Role::Call(_)));
        match self.find_visible(seq).map(|index| self.visible[index].role) {
            None | Some(Role::Call(_)) => Err(Refusal::IllegalSeq {
                seq,
                why: "it is not a message or a result in the replay",
                nearest: replaceable.map(|it| it.seq).min_by_key(|other| other.abs_diff(seq)),
            }),
            Some(_) => Ok(()),
        }
    }

    /// A cut falls just after `seq`. A summary must also leave out every call that may yet run.
    fn check_cut(&self, seq: u64, is_summary: bool) -> Result<(), Refusal> {
        let summary = self.visible.iter().find(|it| it.role == Role::Summary);
        let range = summary.map_or(1, |it| it.position)..=self.last_seq();
        let spans = self.call_spans(is_summary);
        let span_at = |seq: u64| {
            let span = spans.get(spans.partition_point(|span| *span.end() < seq));
            span.filter(|span| span.contains(&seq))
        };
        let why = if seq == 0 || seq > *range.end() {
            "the session has no such event"
        } else if seq < *range.start() {
            "a summary already covers it"
        } else if span_at(seq).is_some() {
            "that would part a tool call from its result"
        } else {
            return Ok(());
        };
        let inside = seq.min(*range.end()).max(*range.start());
        let choices = span_at(inside).map_or([inside; 2], |it| [it.start() - 1, it.end() + 1]);
        let choices = choices.into_iter().filter(|choice| range.contains(choice));
        Err(Refusal::IllegalSeq { seq, why, nearest: choices.min_by_key(|it| it.abs_diff(seq)) })
    }

    /// The `seq` ranges where a cut is illegal: sorted, disjoint and not adjacent.
    fn call_spans(&self, include_open: bool) -> Vec<RangeInclusive<u64>> {
        let mut spans: Vec<RangeInclusive<u64>> = Vec::new();
        for (index, run) in self.runs.iter().enumerate() {
            for record in run.records.values().filter(|record| !record.dropped) {
                let is_open = index + 1 == self.runs.len()
                    && matches!(run.status(record), DefinitelyNotDispatched | Paused);
                let end =
                    if is_open && include_open { self.last_seq() } else { record.last_seq - 1 };
                match spans.last_mut() {
                    _ if end < record.first_seq => {}
                    Some(last) if record.first_seq <= last.end() + 1 => {
                        *last = *last.start()..=end.max(*last.end());
                    }
                    _ => spans.push(record.first_seq..=end),
                }
            }
        }
        spans
    }

    fn find_visible(&self, seq: u64) -> Option<usize> {
        let index = self.visible.partition_point(|it| it.position < seq);
        let by_position = self.visible.get(index).filter(|it| it.seq == seq).map(|_| index);
        by_position.or_else(|| self.visible.iter().position(|it| it.seq == seq))
    }

    /// The events that are still needed after the summary at `summary_seq`.
    pub(super) fn live_after(&self, through: u64, summary_seq: u64) -> LiveSeqs {
        let system = self.visible.iter().filter(|it| it.role == Role::System);
        let cut_run = self.runs.iter().rev().find(|run| run.state.first_seq <= through);
        let cut_run = cut_run.map(|run| run.state).filter(|state| state.last_seq > through);
        let mut keeps: Vec<u64> = system
            .flat_map(|it| [Some(it.seq), it.replaced_by])
            .chain(
                cut_run
                    .into_iter()
                    .flat_map(|it| [it.started.then_some(it.first_seq), it.ended_at]),
            )
            .flatten()
            .filter(|seq| *seq <= through)
            .collect();
        keeps.sort_unstable();
        keeps.dedup();
        LiveSeqs { summary_seq, through, keeps }
    }

    /// Call after [`apply`](Self::apply) has applied the same event.
    pub(super) fn apply_edit(&mut self, edit: &Body<'_>, seq: u64) {
        match *edit {
            Body::Summary { through, .. } => {
                self.visible.retain(|it| it.position > through || it.role == Role::System);
                let (run, role) = (self.runs.len() - 1, Role::Summary);
                let index = self.visible.partition_point(|it| it.position <= through);
                self.visible.insert(
                    index,
                    VisibleEvent { seq, position: through, run, role, replaced_by: None },
                );
            }
            Body::Replaced { target, .. } => {
                if let Some(index) = self.find_visible(target) {
                    self.visible[index].replaced_by = Some(seq);
                }
            }
            Body::Rewound { to } => {
                self.visible.truncate(self.visible.partition_point(|it| it.position <= to));
                self.drop_undispatched(to);
            }
            Body::Forked { .. } => {
                // Only the parent session may dispatch or resume these calls.
                self.last_run_mut().update_paused(|record| record.dropped = true);
                self.drop_undispatched(0);
                self.last_run_mut().state.inherited = true;
            }
            _ => {}
        }
    }

    fn drop_undispatched(&mut self, after: u64) {
        let last = self.runs.len() - 1;
        let run = &mut self.runs[last];
        run.update_undispatched(|record| record.dropped |= record.first_seq > after);
        (run.state.unanswered, run.state.trailing) = (0, 0);
        for visible in self.visible.iter().filter(|it| it.run == last) {
            match visible.role {
                Role::Call(index) if run.records[index].dropped => {}
                Role::Call(index) if !run.records[index].answered => {
                    run.state.unanswered += 1;
                    run.state.trailing += 1;
                }
                _ => run.state.trailing = 0,
            }
        }
    }
}
