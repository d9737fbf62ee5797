//! Edge cases of the resolver's rules and of history edits.

use keelog::{BlockReason, CallStatus, Log, Mode, Obstacle, Plan, Refusal, Tools};

use super::fixture::*;
use crate::event_builders::*;
use crate::support::*;

fn import_events(fixture: &Fixture, events: &[&str]) -> Log {
    let log = fixture.open();
    log.import(parse_events(events)).unwrap();
    log
}

#[apply(all_backends)]
fn a_blocked_plan_names_its_remedy(create_fixture: FixtureFactory) {
    let unsettled = plan_events(&[START, &build_call("a"), &build_dispatch("a")]);
    let (skipped, gap) =
        (plan_events(&[START, &build_call("a"), USER]), plan_events(&[START, GAP]));
    for plan in [&unsettled, &skipped] {
        assert!(!plan.needs_fork() && !plan.has_open_gap());
        assert!(plan.to_string().ends_with("settle it"));
    }
    assert!(gap.has_open_gap() && gap.to_string().ends_with("accept the gap"));

    for (events, obstacle) in [
        (&[START, GAP][..], Obstacle::Gap),
        (&[START, &build_call("a"), &build_response("b", "")], Obstacle::NeedsFork),
    ] {
        let fixture = create_fixture();
        let left = import_events(&fixture, events).recover_all(&Tools::new(), ()).unwrap().left;
        assert_eq!(left[0].obstacles, [obstacle]);
    }
}

#[apply(all_backends)]
fn a_corrupt_run_accepts_messages_and_an_earlier_blocked_run_prevents_dispatch(
    create_fixture: FixtureFactory,
) {
    let fixture = create_fixture();
    let log = import_events(&fixture, &[START, r#""type":"rewound","to":9"#]);
    append_json(&log, &[USER]).unwrap();

    let fixture = create_fixture();
    let in_second_run = |event: &str| format!(r#""run":"r2",{event}"#);
    let log = import_events(
        &fixture,
        &[
            START,
            &build_call("a"),
            &build_dispatch("a"),
            &in_second_run(START),
            &in_second_run(&build_call("b")),
        ],
    );
    assert!(matches!(
        expect_refusal(append_json(&log, &[&in_second_run(&build_dispatch("b"))])),
        Refusal::Blocked(_)
    ));
}

#[apply(all_backends)]
fn the_call_that_keeps_a_run_from_completing_is_named(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = import_events(
        &fixture,
        &[START, &build_call("a"), &build_response("a", ""), &build_call("b")],
    );
    assert_eq!(expect_refusal(append_json(&log, &[COMPLETED])), Refusal::CallOpen("b".into()));
}

#[apply(all_backends)]
fn a_rewind_drops_a_skipped_call_and_keeps_earlier_calls(create_fixture: FixtureFactory) {
    let rewound = |to: u64| format!(r#""type":"rewound","to":{to}"#);
    let fixture = create_fixture();
    let log = import_events(&fixture, &[START, USER, &build_call("a"), &build_call("b"), USER]);
    append_json(&log, &[&rewound(3)]).unwrap();
    let waiting = log.plan("s").unwrap();
    assert_eq!(Vec::from_iter(waiting.unanswered.iter().map(|it| &*it.call_id)), ["a"]);
    assert_eq!(waiting.outcome.unwrap().trimmed, [3]);
    append_json(&log, &[USER]).unwrap();
    let skipped = log.plan("s").unwrap().outcome.unwrap_err();
    assert_eq!(skipped.reason, BlockReason::ProviderReplayNonSuffixGap);
    append_json(&log, &[&rewound(2), USER]).unwrap();
    assert_eq!(log.plan("s").unwrap().outcome.unwrap().events, [2, 9]);
}

#[apply(all_backends)]
fn a_mid_run_summary_keeps_the_protocol_and_is_a_legal_rewind_target(
    create_fixture: FixtureFactory,
) {
    let fixture = create_fixture();
    let log = import_events(&fixture, &[START, USER, USER]);
    let summary = r#""type":"summary","through":2,"content":"s""#;
    append_json(&log, &[summary, r#""type":"rewound","to":2"#, &build_call("a")]).unwrap();
    assert_eq!(get_history_texts(&log, "s"), ["s"]);
    assert_eq!(log.plan("s").unwrap().unanswered[0].status, CallStatus::DefinitelyNotDispatched);
}

#[apply(all_backends)]
fn a_fork_adds_a_note_on_excluded_events_only_if_the_parent_is_blocked(
    create_fixture: FixtureFactory,
) {
    let fork = |events: &[&str], at| {
        let fixture = create_fixture();
        let log = import_events(&fixture, events);
        let effects = log.fork("s", "fork", at).unwrap().side_effects;
        let effects = Vec::from_iter(effects.into_iter().map(|it| (it.call_id, it.has_result)));
        let run = log.session("fork").unwrap().start_run().unwrap();
        let runs = log.reader().session("fork").unwrap().unwrap().runs;
        assert_eq!(run.name(), format!("r{runs}"));
        (effects, get_history_texts(&log, "fork")[1..].concat(), runs)
    };
    let failed = build_response("a", r#","operation_id":"op-a","is_error":true"#);
    let ran = [START, USER, &build_call("a"), &build_dispatch("a"), &failed];
    assert_eq!(fork(&ran, Some(2)), (vec![("a".into(), true)], String::new(), 2));
    assert_eq!(fork(&ran, None).0, []);

    let (effects, note, runs) = fork(&ran[..4], None);
    assert_eq!((effects, runs), (vec![("a".into(), false)], 3));
    assert!(note.contains("may have taken effect") && !note.contains("were lost"));
    let (effects, note, _) = fork(&[START, USER, GAP], None);
    assert!(effects.is_empty() && note.contains("were lost") && !note.contains("taken effect"));
    assert_eq!(fork(&[START, USER, &build_call("a"), GAP], Some(2)).0, [("a".into(), false)]);
    let denial = build_response("x", r#","is_error":true,"settled":"denied""#);
    assert_eq!(fork(&[START, USER, &denial], None).0, [("x".into(), false)]);
    assert_eq!(fork(&[START, USER, &build_response("x", "")], None).0, [("x".into(), true)]);
}

#[apply(all_backends)]
fn a_batch_returns_each_new_undispatched_call(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let run = start_run(&fixture.open(), "s");
    let append = |events: &[&str]| {
        let calls = run.append(parse_events(events)).unwrap();
        Vec::from_iter(calls.iter().map(|call| call.id().to_owned()))
    };
    let once = format!(r#""id":"m1",{}"#, build_call("a"));
    assert_eq!(append(&[&once, &once]), ["a"]);
    assert_eq!(append(&[&once, &build_call("b"), &build_call("b")]), ["b", "b~3"]);
    assert_eq!(append(&[&build_call("e"), &build_call("e")]), ["e", "e~5"]);
    assert_eq!(
        append(&[
            &build_call("c"),
            &build_dispatch("c"),
            &build_call("d"),
            &build_response("d", "")
        ]),
        [""; 0]
    );
}

#[apply(all_backends)]
fn the_retry_limit_is_configurable(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open_with(|options| options.max_retries(1));
    let run = start_run(&log, "s");
    assert_eq!(run.dispatch("c", "t", 1, Mode::ReplaySafe).unwrap().operation().tool(), "t");
    drop(run.open_call("c").unwrap().retry().unwrap());
    let again = run.open_call("c").unwrap().retry();
    assert!(matches!(expect_refusal(again), Refusal::RetriesExhausted { limit: 1, .. }));
}

#[apply(all_backends)]
fn the_replay_digest_reflects_an_edit_before_a_continuation(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = import_events(&fixture, &[START, r#""type":"user_message","content":"old""#]);
    let (run, _) = log.recover(&log.plan("s").unwrap().into(), ()).unwrap().resume().unwrap();
    run.session().replace(2, "q").unwrap();
    let digest = |plan: Plan| plan.outcome.unwrap().digest;
    assert_eq!(digest(log.plan("s").unwrap()), digest(plan_events(&[USER])));
}
