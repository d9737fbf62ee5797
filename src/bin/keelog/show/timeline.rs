//! What there is to say about each event of a session, whatever it is shown on.

use foldhash::{HashMap, HashSet};
use keelog::formats::readable;
use keelog::{Body, CallStatus, Event, Json, Replay, RunStatus};
use serde::Serialize;

use crate::activity::{Activity, OpenCall};
use crate::display::format_date_time;
use crate::sessions::State;

/// What sort of event it is, as far as its look goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    Run,
    User,
    Model,
    Tool,
    Trouble,
    Aside,
}

/// Where an event stands with the model.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    /// The replay of its run ends with it.
    Anchor,
    Trimmed,
    Hidden,
    /// It was summarized or rewound.
    NotReplayed,
}

impl Mark {
    pub fn name(self) -> &'static str {
        match self {
            Mark::Anchor => "anchor",
            Mark::Trimmed => "trimmed",
            Mark::Hidden => "hidden",
            Mark::NotReplayed => "not replayed",
        }
    }
}

#[derive(Serialize)]
pub struct Entry {
    pub seq: u64,
    pub ts: Option<u64>,
    pub label: &'static str,
    pub text: String,
    /// For a call, its state.
    pub status: Option<CallStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub open_call: Option<OpenCall>,
    pub mark: Option<Mark>,
    /// It is the last that its run recorded before it was cut off.
    pub precedes_crash: bool,
    #[serde(skip)]
    pub tone: Tone,
}

/// A call, by the indices of its entries.
pub struct Span {
    pub name: String,
    pub call: usize,
    pub dispatch: Option<usize>,
    pub retries: Vec<usize>,
    pub response: Option<usize>,
    pub is_error: bool,
    pub is_settled: bool,
}

pub struct Timeline {
    pub state: State,
    pub entries: Vec<Entry>,
    pub spans: Vec<Span>,
    /// The entry that begins each continuation, and its run.
    pub continuations: Vec<(usize, String)>,
}

impl Entry {
    pub fn of(event: &Event<'_>) -> Entry {
        let (tone, label, text) = describe(event);
        let (seq, ts, mark) = (event.seq, event.ts, event.hidden.then_some(Mark::Hidden));
        Entry {
            seq,
            ts,
            label,
            text,
            status: None,
            open_call: None,
            mark,
            precedes_crash: false,
            tone,
        }
    }
}

fn describe(event: &Event<'_>) -> (Tone, &'static str, String) {
    let note = |note: &Option<Json<'_>>| note.as_ref().map(readable).unwrap_or_default();
    let run = &event.run;
    match &event.body {
        Body::RunStarted { continues, .. } => {
            let how =
                continues.as_ref().map_or("starts".into(), |it| format!("continues {}", it.run));
            let when = event.ts.map(|ts| format!(", {}", format_date_time(ts))).unwrap_or_default();
            (Tone::Run, "run", format!("{run} {how}{when}"))
        }
        Body::RunEnded { status } => (Tone::Run, "run", format!("{run} ends: {status}")),
        Body::SystemMessage { content } => (Tone::Aside, "system", readable(content)),
        Body::UserMessage { content } => (Tone::User, "user", readable(content)),
        Body::AssistantMessage { content, .. } => (Tone::Model, "assistant", readable(content)),
        Body::Thinking { content } => (Tone::Aside, "thinking", readable(content)),
        Body::ToolCall { call_id, tool, args } => {
            let args = args.as_str().unwrap_or(args.text().into());
            (Tone::Tool, "call", format!("{call_id} {tool}({args})"))
        }
        Body::ToolDispatch { call_id, mode, operation_id, .. } => {
            let (mode, id) = (mode.unwrap_or_default(), operation_id.as_deref().unwrap_or("?"));
            (Tone::Aside, "dispatch", format!("{call_id} {mode}, operation {id}"))
        }
        Body::ToolResponse { call_id, result, is_error, settled, .. } => {
            let how = settled.as_ref().map(|it| format!(" (settled: {})", readable(it)));
            let text = format!("{call_id}{} {}", how.unwrap_or_default(), readable(result));
            if *is_error { (Tone::Trouble, "error", text) } else { (Tone::Tool, "result", text) }
        }
        Body::ToolRetried { operation_id } => {
            (Tone::Tool, "retry", format!("operation {operation_id}"))
        }
        Body::ToolPaused { operation_id } => {
            (Tone::Tool, "paused", format!("operation {operation_id}"))
        }
        Body::ToolResumed { operation_id } => {
            (Tone::Tool, "resumed", format!("operation {operation_id}"))
        }
        Body::ToolAttemptEnded { operation_id, cause } => {
            (Tone::Trouble, "unknown", format!("operation {operation_id}: {}", readable(cause)))
        }
        Body::ToolKeyed { key_session, .. } => (Tone::Aside, "key", key_session.to_string()),
        Body::ToolReconciled { operation_id, observation } => {
            (Tone::Tool, "observed", format!("{observation}, operation {operation_id}"))
        }
        Body::RecoveryDecided { operation_id, disposition } => {
            (Tone::Tool, "decided", format!("{disposition}, operation {operation_id}"))
        }
        Body::LogGap {} => (Tone::Trouble, "gap", "acknowledged events may be missing here".into()),
        Body::GapAccepted { note: why } => (Tone::Run, "gap", format!("accepted: {}", note(why))),
        Body::Custom { kind, data } => (Tone::Aside, "custom", format!("{kind} {data}")),
        Body::Summary { through, content } => {
            (Tone::Run, "summary", format!("of events up to {through}: {}", readable(content)))
        }
        Body::Rewound { to } => (Tone::Run, "rewound", format!("to event {to}")),
        Body::Replaced { target, content } => {
            (Tone::Run, "replaced", format!("event {target} by: {}", readable(content)))
        }
        Body::Forked { parent } => (Tone::Run, "forked", format!("from {parent}")),
        other => (Tone::Aside, other.type_name(), event.to_string()),
    }
}

impl Timeline {
    pub fn new(events: &[Event<'_>], activity: &Activity) -> Timeline {
        let (plan, state) = (&activity.plan, State::from_activity(activity));
        let entries = events.iter().map(Entry::of).collect();
        let mut timeline =
            Timeline { state, entries, spans: spans(events), continuations: Vec::new() };
        let decisions = plan.decisions.iter().map(|it| ((&*it.run, &*it.call_id), it.status));
        let decisions: HashMap<_, _> = decisions.collect();
        for Span { call, response, .. } in &timeline.spans {
            let key = (&*events[*call].run, events[*call].body.call_id().unwrap_or_default());
            // The plan says nothing of the calls behind a summary.
            let summarized = response.map(|_| CallStatus::Completed);
            timeline.entries[*call].status = decisions.get(&key).copied().or(summarized);
            timeline.entries[*call].open_call =
                activity.open_calls.iter().find(|it| it.seq == events[*call].seq).cloned();
        }
        if let Ok(replay) = &plan.outcome {
            timeline.mark_replay(events, replay);
        }
        let mut start = 0;
        for run in events.chunk_by(|a, b| a.run == b.run) {
            let is_last = start + run.len() == events.len();
            if let Some(at) = last_before_crash(run).filter(|_| !is_last || !activity.is_open()) {
                timeline.entries[start + at].precedes_crash = true;
            }
            if let Body::RunStarted { continues: Some(_), .. } = run[0].body {
                timeline.continuations.push((start, run[0].run.to_string()));
            }
            start += run.len();
        }
        timeline
    }

    /// An anchor is marked where it matters: before what is trimmed, and at the end of the replay.
    fn mark_replay(&mut self, events: &[Event<'_>], replay: &Replay) {
        let replayed: HashSet<_> = replay.events.iter().collect();
        let mut anchor = None;
        for (index, event) in events.iter().enumerate().filter(|(_, event)| !event.hidden) {
            if replayed.contains(&event.seq) {
                anchor = Some(index);
            } else if replay.trimmed.binary_search(&event.seq).is_ok() {
                self.entries[index].mark = Some(Mark::Trimmed);
                anchor.inspect(|at| self.entries[*at].mark = Some(Mark::Anchor));
            } else if event.body.content().is_some() || matches!(event.body, Body::ToolCall { .. })
            {
                self.entries[index].mark = Some(Mark::NotReplayed);
            }
        }
        anchor.inspect(|at| self.entries[*at].mark = Some(Mark::Anchor));
    }
}

fn spans(events: &[Event<'_>]) -> Vec<Span> {
    let mut spans = Vec::<Span>::new();
    let (mut by_call, mut by_operation) = (HashMap::default(), HashMap::default());
    for (index, event) in events.iter().enumerate() {
        let key = (&*event.run, event.body.call_id());
        match (&event.body, by_call.get(&key).copied()) {
            (Body::ToolCall { tool, .. }, _) => {
                by_call.insert(key, spans.len());
                spans.push(Span {
                    name: tool.to_string(),
                    call: index,
                    dispatch: None,
                    retries: Vec::new(),
                    response: None,
                    is_error: false,
                    is_settled: false,
                });
            }
            (Body::ToolDispatch { operation_id, .. }, Some(at)) => {
                spans[at].dispatch = Some(index);
                by_operation.insert(operation_id.as_deref(), at);
            }
            (Body::ToolResponse { is_error, settled, .. }, Some(at)) => {
                let span = &mut spans[at];
                (span.response, span.is_error, span.is_settled) =
                    (Some(index), *is_error, settled.is_some());
            }
            (Body::ToolRetried { operation_id }, _) => {
                if let Some(at) = by_operation.get(&Some(&**operation_id)) {
                    spans[*at].retries.push(index);
                }
            }
            _ => {}
        }
    }
    spans
}

/// In a run that was cut off, the last event before those that recovery added.
fn last_before_crash(run: &[Event<'_>]) -> Option<usize> {
    let status = run.iter().rev().find_map(|event| match event.body {
        Body::RunEnded { status } => Some(status),
        _ => None,
    });
    if status.is_some_and(|status| status != RunStatus::Interrupted) {
        return None;
    }
    let is_said = |event: &Event<'_>| match event.body {
        Body::ToolCall { .. } => true,
        Body::ToolResponse { .. } | Body::Summary { .. } => false,
        _ => event.body.content().is_some(),
    };
    let is_recovery = |event: &Event<'_>| {
        use Body::{LogGap, RunEnded, ToolReconciled, ToolResponse, ToolRetried};
        matches!(
            event.body,
            ToolRetried { .. }
                | ToolReconciled { .. }
                | LogGap {}
                | RunEnded { .. }
                | ToolResponse { settled: Some(_), .. }
        )
    };
    let last_said = run.iter().rposition(is_said).unwrap_or(0);
    Some(last_said + run[last_said + 1..].iter().take_while(|event| !is_recovery(event)).count())
}
