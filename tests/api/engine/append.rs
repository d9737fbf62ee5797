//! Batch validation, durability and reads.

use keelog::{BlockReason, Body, CallStatus, Error, Event, Mode, Position, Reason, Refusal};

use super::fixture::*;
use crate::support::*;

const START: &str = r#""type":"run_started","protocol":"dispatch_v1""#;
const USER: &str = r#""type":"user_message","content":"hi""#;
const CALL: &str = r#""type":"tool_call","call_id":"c","tool":"t","args":1"#;
const DISPATCH: &str = r#""type":"tool_dispatch","call_id":"c","tool":"t","operation_id":"op""#;
const RESPONSE: &str = r#""type":"tool_response","call_id":"c","tool":"t","result":1"#;
const RETRIED: &str = r#""type":"tool_retried","operation_id":"op""#;
const OBSERVED: &str = r#""type":"tool_reconciled","operation_id":"op","observation":"diverged""#;
const PARKED: &str = r#""type":"recovery_decided","operation_id":"op","disposition":"parked""#;
const COMPLETED: &str = r#""type":"run_ended","status":"completed""#;
const NEXT_RUN: &str = r#""run":"r2","type":"run_started""#;

#[apply(all_backends)]
fn illegal_transitions_are_refused_and_change_nothing(create_fixture: FixtureFactory) {
    let join_members = |event: &str, members: &str| format!("{event},{members}");
    let hidden = join_members(RESPONSE, r#""hidden":true"#);
    let wrong_digest = join_members(DISPATCH, r#""args_digest":"sha256:00""#);
    let wrong_seq = join_members(USER, r#""seq":9"#);
    let stale = join_members(
        NEXT_RUN,
        r#""continues":{"run":"r1","seq":2,"boundary_digest":"x","replay_digest":"x"}"#,
    );
    let cases: &[(&[&str], &[&str], &str)] = &[
        (&[], &[DISPATCH], "has no call"),
        (&[], &[RESPONSE], "has no call"),
        (&[], &[START], "only a run's first event"),
        (&[], &[&wrong_seq], "next is 3"),
        (&[], &[&stale], "plan again"),
        (&[], &[r#""type":"forked","parent":"p""#], "fork the session"),
        (&[CALL], &[CALL], "duplicate_call"),
        (&[CALL], &[&wrong_digest], "canonical_args_hash_conflict"),
        (&[CALL], &[&hidden], "hidden"),
        (&[CALL], &[COMPLETED], "still open"),
        (&[CALL], &[RETRIED], "no dispatch"),
        (&[CALL], &[DISPATCH, RESPONSE, DISPATCH], "is completed"),
        (&[CALL, DISPATCH], &[DISPATCH], "is indeterminate"),
        (&[CALL, DISPATCH], &[RETRIED], "never_auto_retry"),
        (&[CALL, DISPATCH], &[NEXT_RUN], "tool_recovery_unsettled"),
        (&[CALL, DISPATCH], &[OBSERVED], "recovery_fact_corruption"),
        (&[CALL, DISPATCH], &[PARKED], "recovery_fact_corruption"),
        (&[CALL, DISPATCH, OBSERVED, PARKED], &[RESPONSE], "recovery_fact_corruption"),
        (&[CALL, DISPATCH, RESPONSE], &[RESPONSE], "answered again"),
        (&[CALL, r#""type":"log_gap""#], &[DISPATCH], "is indeterminate"),
        (&[r#""type":"log_gap""#], &[CALL, DISPATCH], "log_gap"),
        (&[NEXT_RUN], &[USER], "only the last run"),
    ];
    for (before, illegal_events, cause) in cases {
        let fixture = create_fixture();
        let log = fixture.open();
        append_json(&log, &[&[START, USER], *before].concat()).unwrap();
        let plan = log.plan("s").unwrap();
        let other = r#""session":"a","type":"user_message","content":1"#;
        let message =
            expect_refusal(append_json(&log, &[&[other], *illegal_events].concat())).to_string();
        assert!(message.contains(cause), "{illegal_events:?}: {message}");
        assert_eq!(log.plan("s").unwrap(), plan);
        assert_eq!(
            expect_refusal(append_json(&log, illegal_events)).to_string(),
            message,
            "the session state was rolled back"
        );

        let custom = format!(r#""run":"{}","type":"custom","kind":"k","data":1"#, plan.last_run);
        let acks = append_json(&log, &[other, &custom]).unwrap();
        assert_eq!((acks[0].seq, acks[1].seq), (1, plan.last_seq + 1));
    }
}

#[apply(all_backends)]
fn a_dispatch_gets_a_default_mode_digest_and_operation_id(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let acks = append_json(
        &log,
        &[START, CALL, r#""type":"tool_dispatch","call_id":"c","tool":"t""#, RESPONSE],
    )
    .unwrap();
    let id = acks[2].operation_id.as_deref().unwrap();
    let stored = read_bodies(&log, "s");
    assert!(matches!(
        &stored[2],
        Body::ToolDispatch { mode: Some(Mode::NeverAutoRetry), args_digest: Some(_), .. }
    ));
    assert!(matches!(&stored[3], Body::ToolResponse { operation_id: Some(it), .. } if it == id));
    assert_eq!(log.plan("s").unwrap().decisions[0].reason, Reason::MatchingResponse);
}

#[apply(all_backends)]
fn an_id_makes_a_retry_a_duplicate_even_after_a_restart_and_a_summary(
    create_fixture: FixtureFactory,
) {
    let fixture = create_fixture();
    let dispatch = r#""id":"d","type":"tool_dispatch","call_id":"c","tool":"t""#;
    let first =
        append_json(&fixture.open(), &[START, CALL, dispatch, dispatch, RESPONSE, COMPLETED])
            .unwrap();
    assert_eq!((first[3].seq, first[3].duplicate, first[4].seq), (3, true, 4));
    fixture.open().session("s").unwrap().summarize(5, "gone").unwrap();

    let log = fixture.open();
    let again = append_json(&log, &[NEXT_RUN, dispatch]).unwrap();
    assert_eq!((again[1].seq, again[1].duplicate), (3, true));
    assert_eq!(again[1].operation_id, first[2].operation_id);
    let changed = format!(r#"{dispatch},"mode":"idempotent""#);
    assert_eq!(
        expect_refusal(append_json(&log, &[&changed])),
        Refusal::IdConflict { id: "d".into(), seq: 3 }
    );
    assert_eq!(read_bodies(&log, "s").len(), 7);
}

#[apply(all_backends)]
fn an_import_keeps_a_broken_history_and_never_overwrites(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let lines = [START, RESPONSE, COMPLETED].map(build_event_json);
    let build_batch = || lines.iter().map(|line| Event::parse(line).unwrap()).collect::<Vec<_>>();
    log.import(build_batch()).unwrap();
    assert!(
        matches!(log.import(build_batch()), Err(Error::NameInUse { free, .. }) if free == "s-2")
    );
    assert!(read_events(&log.reader(), "s").iter().all(|event| event.ts.is_none()));
    let plan = log.recovery().unwrap().interrupted()[0].plan().clone();
    assert_eq!(plan.decisions[0].status, CallStatus::Corruption);
    assert_eq!(plan.outcome.unwrap_err().reason, BlockReason::ToolRecoveryCorruption);
}

#[apply(all_backends)]
fn threads_share_a_log_and_lose_nothing(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    std::thread::scope(|scope| {
        for thread in 0..16 {
            let run = start_run(&log, &format!("s{thread}"));
            scope.spawn(move || {
                (0..100).for_each(|n| assert_eq!(run.custom("n", n).unwrap(), n + 3))
            });
        }
    });
    drop(log);
    assert_eq!(fixture.open_reader().verify().unwrap().events, 16 * 102);
}

#[apply(all_backends)]
fn buffered_appends_are_durable_after_a_sync_and_tool_events_immediately(
    create_fixture: FixtureFactory,
) {
    let fixture = create_fixture();
    let log = fixture.open().buffered();
    let count_durable_events = || export_events(&fixture.open_reader()).len();
    let run = start_run(&log, "s");
    assert_eq!(count_durable_events(), 0);
    log.sync().unwrap();
    assert_eq!(count_durable_events(), 2);
    let call = run.tool_call("c", "t", 1).unwrap().dispatch(Mode::default()).unwrap();
    assert_eq!(count_durable_events(), 4);
    call.respond(1).unwrap();
    assert_eq!(count_durable_events(), 5);
    run.finish().unwrap();
    drop(log);
    assert_eq!(count_durable_events(), 6);
}

#[apply(all_backends)]
fn reads_start_at_any_position(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    (0..30).for_each(|n| append_turn(&log, ["a", "b"][n % 2], "text"));
    let (reader, all) = (log.reader(), export_events(&log.reader()));
    let read_positions_from = |at: u64| {
        reader
            .all_events(at.into())
            .unwrap()
            .into_iter()
            .map(|it| it.unwrap().0)
            .collect::<Vec<_>>()
    };
    let positions: Vec<Position> = all.iter().map(|it| it.0).collect();
    for (index, position) in positions.iter().enumerate() {
        assert_eq!(read_positions_from((*position).into()), positions[index..]);
        assert_eq!(read_positions_from(u64::from(*position) + 1), positions[index + 1..]);
    }
    assert_eq!((read_positions_from(0).len(), read_positions_from(u64::MAX).len()), (210, 0));
    for seq in [0, 1, 50, 105, 106, u64::MAX] {
        let seqs = reader.events("b", seq).unwrap().to_vec().unwrap();
        assert!(seqs.iter().map(|event| event.seq).eq(seq.max(1)..=105));
    }
}

/// The cache is the engine's. On PostgreSQL, the round trips of these leases take minutes.
#[rstest]
#[case::file(create_file_fixture)]
#[case::small_segments(create_small_segments_fixture)]
#[case::sim_disk(create_sim_disk_fixture)]
#[case::client(create_client_fixture)]
fn a_leased_session_survives_the_eviction_of_idle_sessions(#[case] create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let run = start_run(&log, "held");
    (0..300_000).for_each(|number| drop(log.session(&number.to_string()).unwrap()));
    assert!(matches!(log.session("held"), Err(Error::SessionBusy(_))));
    assert_eq!(run.finish().unwrap(), 3);
}
