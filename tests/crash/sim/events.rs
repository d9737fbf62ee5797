//! Generates a session's next events. Most are legal; the log must refuse the others.

use keelog::{CallStatus, Event, Unanswered};
use serde_json::{Value, json};

use super::choices::ChoiceSource;

/// The prefix of every payload. A unique number follows it, so that files can be searched for a
/// payload.
pub const MARKER: &str = "payload#";

#[derive(Default)]
pub struct EventGenerator {
    payload_count: usize,
}

impl EventGenerator {
    /// Returns a unique payload. Lengths straddle a sector, a block and the smallest segment.
    fn generate_payload(&mut self, source: &mut ChoiceSource) -> String {
        let max_len = source.choose(&[20, 20, 20, 200, 200, 200, 700, 700, 2500, 6000]);
        self.payload_count += 1;
        format!("{MARKER}{};{}", self.payload_count, "x".repeat(source.index_below(max_len)))
    }

    pub fn generate_batch(
        &mut self,
        source: &mut ChoiceSource,
        session: &str,
        history: &[Event],
    ) -> Vec<Event<'static>> {
        let plan = keelog::plan(history);
        let has_ended = history
            .iter()
            .rev()
            .take_while(|it| it.run == plan.last_run)
            .any(|it| matches!(it.body.type_name(), "run_ended" | "forked"));
        let (run, bodies) =
            if history.is_empty() || has_ended && !source.one_in(4) || source.one_in(30) {
                let mut started = json!({"type": "run_started", "protocol": keelog::PROTOCOL});
                let continues = plan.outcome.ok().and_then(|replay| replay.continuation());
                if let Some(continues) = continues.filter(|_| source.one_in(2)) {
                    started["continues"] = json!(continues);
                }
                let question =
                    json!({"type": "user_message", "content": self.generate_payload(source)});
                (format!("r{}", history.len() + 1), vec![started, question])
            } else if !plan.unanswered.is_empty() && !source.one_in(4) {
                let call = &plan.unanswered[source.index_below(plan.unanswered.len())];
                (plan.last_run.clone(), self.advance_call(source, call))
            } else {
                (plan.last_run, self.generate_any(source, history.len()))
            };
        let event = |mut body: Value| {
            (body["session"], body["run"]) = (session.into(), run.as_str().into());
            Event::parse(&body.to_string()).unwrap().into_owned()
        };
        bodies.into_iter().map(event).collect()
    }

    fn generate_any(&mut self, source: &mut ChoiceSource, last_seq: usize) -> Vec<Value> {
        let (content, id) = (self.generate_payload(source), format!("c{last_seq}"));
        let call = json!({"type": "tool_call", "call_id": id, "tool": "t", "args": content});
        let seq = last_seq + 1 - source.index_below(last_seq + 1);
        vec![match source.index_below(16) {
            0 | 1 => {
                json!({"type": "user_message", "content": content, "hidden": source.one_in(8)})
            }
            2 | 3 => {
                json!({"type": "assistant_message", "content": content, "final": source.one_in(2)})
            }
            4 => json!({"type": "system_message", "content": content}),
            5 => json!({"type": "thinking", "content": content}),
            6 => json!({"type": "custom", "kind": "k", "data": content}),
            7 | 8 => call,
            9 => return vec![call, dispatch(source, &id)],
            10 | 11 => {
                let status = source.choose(&["completed", "completed", "failed", "interrupted"]);
                json!({"type": "run_ended", "status": status})
            }
            12 | 13 => json!({"type": "summary", "through": seq, "content": content}),
            14 => json!({"type": "rewound", "to": seq}),
            _ => json!({"type": "replaced", "target": seq, "content": content}),
        }]
    }

    fn advance_call(&mut self, source: &mut ChoiceSource, call: &Unanswered) -> Vec<Value> {
        let (id, result) = (&call.call_id, self.generate_payload(source));
        let mut response =
            json!({"type": "tool_response", "call_id": id, "tool": "t", "result": result});
        let operation = call.operation_id.as_deref().unwrap_or("none");
        let observed =
            |it| json!({"type": "tool_reconciled", "operation_id": operation, "observation": it});
        let decided =
            |it| json!({"type": "recovery_decided", "operation_id": operation, "disposition": it});
        match (call.status, source.index_below(8)) {
            (CallStatus::DefinitelyNotDispatched, 0..6) | (_, 6) => vec![dispatch(source, id)],
            (CallStatus::Indeterminate, 0..3) => vec![response],
            (_, 3) => vec![json!({"type": "tool_retried", "operation_id": operation})],
            (_, 4) => vec![observed("matches_expected_state"), response, decided("completed")],
            (_, 5) => vec![observed("diverged"), decided("parked")],
            _ => {
                response["settled"] = "by hand".into();
                vec![response]
            }
        }
    }
}

fn dispatch(source: &mut ChoiceSource, call_id: &str) -> Value {
    let mode = source.choose(&["replay_safe", "idempotent", "reconcile", "never_auto_retry"]);
    json!({"type": "tool_dispatch", "call_id": call_id, "tool": "t", "mode": mode})
}
