//! Event sequences, history edits among them. The write path, which judges each batch from the
//! state that it has kept, must agree with a scan of the whole session.

#![no_main]

use keelog::testkit::{Crash, SimDisk};
use keelog::{BlockReason, Error, Event, Log};
use serde_json::json;
use sim::choices::ChoiceSource;
use sim::events::EventGenerator;
use sim::model::{State, with_batch};
use sim::{LOG, check};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut source, mut generator) = (ChoiceSource::Bytes(input), EventGenerator::default());
    let disk = SimDisk::new(0);
    let (log, _) = disk.options().open(LOG).unwrap();
    let (mut state, mut offered) = (State::new(), Vec::new());
    for _ in 0..40 {
        let history = state.get("s").cloned().unwrap_or_default();
        let mut batch = generator.generate_batch(&mut source, "s", &history);
        if source.one_in(4) {
            batch.truncate(source.index_below(3));
            batch.push(generate_arbitrary_event(&mut source, &history));
        }
        let expected = source.one_in(4).then(|| get_refusal_after_restart(&disk, batch.clone()));
        let refusal = get_refusal(&log, &mut batch);
        assert!(expected.is_none_or(|it| it == refusal), "the refusal on {batch:?}");
        if refusal.is_none() {
            state = with_batch(&state, &batch);
            let plan = keelog::plan(&state["s"]);
            assert_eq!(log.plan("s").unwrap(), plan, "the plan of {:#?}", state["s"]);
            let reason = plan.outcome.err().map(|block| block.reason);
            assert_ne!(reason, Some(BlockReason::ToolRecoveryCorruption), "{:#?}", state["s"]);
            assert_ne!(reason, Some(BlockReason::DigestMismatch), "{:#?}", state["s"]);
        }
        offered.extend(batch);
        if source.is_exhausted() {
            break;
        }
    }

    // An import stores the refused events too, so the planner meets broken histories.
    offered.iter_mut().for_each(|event| (event.session, event.seq) = ("broken".into(), 0));
    if log.import(&mut offered).is_ok() {
        state = with_batch(&state, &offered);
    }
    check::assert_matches_model(&log.reader(), &state);
    check::drop_without_close(&disk, log);
});

/// Appends `batch`, and returns the kind of refusal if there is one.
fn get_refusal(log: &Log, batch: &mut [Event]) -> Option<std::mem::Discriminant<keelog::Refusal>> {
    match log.append(batch) {
        Ok(_) => None,
        Err(Error::Refused { refusal, .. }) => Some(std::mem::discriminant(&refusal)),
        Err(other) => panic!("{other}"),
    }
}

fn get_refusal_after_restart(
    disk: &SimDisk,
    mut batch: Vec<Event>,
) -> Option<std::mem::Discriminant<keelog::Refusal>> {
    let disk = disk.after(Crash::Kill, 0);
    let (log, _) = disk.options().open(LOG).unwrap();
    let refusal = get_refusal(&log, &mut batch);
    check::drop_without_close(&disk, log);
    refusal
}

/// Generates an event that may be illegal, from identifiers that occur in `history`.
fn generate_arbitrary_event(source: &mut ChoiceSource, history: &[Event]) -> Event<'static> {
    let mut old = |key: &str| {
        let event =
            history.get(history.len().wrapping_sub(1 + source.index_below(history.len() + 1)));
        let event: Option<serde_json::Value> = event.map(|it| it.to_string().parse().unwrap());
        event.and_then(|it| it.get(key).cloned()).unwrap_or("x".into())
    };
    let (run, call, operation) = (old("run"), old("call_id"), old("operation_id"));
    let mut event = match source.index_below(12) {
        0 => json!({"type": "run_started"}),
        1 => json!({"type": "run_ended", "status": "completed"}),
        2 => json!({"type": "tool_call", "call_id": call, "tool": "t", "args": 1}),
        3 => json!({"type": "tool_dispatch", "call_id": call, "tool": source.choose(&["t", "u"])}),
        4 => {
            json!({"type": "tool_dispatch", "call_id": call, "tool": "t", "operation_id": operation})
        }
        5 => json!({"type": "tool_response", "call_id": call, "tool": "t", "result": 1}),
        6 => json!({"type": "tool_retried", "operation_id": operation}),
        7 => {
            json!({"type": "tool_reconciled", "operation_id": operation, "observation": "unreadable"})
        }
        8 => {
            json!({"type": "recovery_decided", "operation_id": operation, "disposition": "parked"})
        }
        9 => json!({"type": "log_gap"}),
        10 => json!({"type": "gap_accepted"}),
        _ => json!({"type": "forked", "parent": "p"}),
    };
    // A hidden edit is not an event at all, so it never reaches the resolver.
    let is_hidden = source.one_in(4) && event["type"] != "forked";
    (event["session"], event["run"], event["hidden"]) = ("s".into(), run, is_hidden.into());
    Event::parse(&event.to_string()).unwrap().into_owned()
}
