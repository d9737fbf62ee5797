//! Summaries, rewinds, replacements and forks.

use keelog::{CallStatus, Error, Log, Mode, Refusal};

use super::fixture::*;
use crate::support::*;

fn get_nearest_legal_seq<T: std::fmt::Debug>(result: keelog::Result<T>) -> Option<u64> {
    let Refusal::IllegalSeq { nearest, .. } = expect_refusal(result) else { panic!() };
    nearest
}

/// Asserts that each session's plan and history equal those computed from all its events, and that
/// every recorded digest verifies.
fn assert_consistent(log: &Log) {
    let reader = log.reader();
    for session in reader.sessions().unwrap() {
        let all = read_events(&reader, &session.name);
        assert_eq!(log.plan(&session.name).unwrap(), keelog::plan(&all));
        assert_eq!(log.history(&session.name).unwrap(), keelog::replay(&all).unwrap());
    }
    assert!(reader.verify().unwrap().blocked.is_empty());
}

#[apply(all_backends)]
fn a_summary_replaces_all_but_system_messages(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let run = log.session("s").unwrap().start_run().unwrap();
    run.system_message("rules").unwrap();
    run.finish().unwrap();
    append_turn(&log, "s", "1");
    append_turn(&log, "s", "2");
    let session = log.session("s").unwrap();
    session.replace(2, "new rules").unwrap();
    assert_eq!(
        [6, 7, 0, 99].map(|seq| get_nearest_legal_seq(session.summarize(seq, ""))),
        [5, 8, 1, 18].map(Some)
    );
    session.summarize(12, "first").unwrap();
    assert_eq!(get_history_texts(&log, "s"), ["new rules", "first", "call", "r 2", "a 2"]);
    assert_eq!(get_nearest_legal_seq(session.rewind(4)), Some(12));
    session.summarize(19, "second").unwrap();
    drop(session);
    crash_and_resume(&log, "s");
    assert_eq!(get_history_texts(&log, "s"), ["new rules", "second", "question of s"]);
    assert_consistent(&log);
}

#[apply(all_backends)]
fn a_rewind_reports_side_effects_and_hides_no_unknown_outcome(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    append_turn(&log, "s", "1");
    crash_and_resume(&log, "s");
    let run = start_run(&log, "s");
    run.dispatch("read", "t", 1, Mode::ReplaySafe).unwrap().respond(1).unwrap();
    run.tool_call("denied", "t", 1).unwrap().deny("").unwrap();
    drop(run.dispatch("pay", "t", 1, Mode::default()).unwrap());
    assert!(matches!(expect_refusal(run.session().rewind(7)), Refusal::Blocked(_)));
    run.open_call("pay").unwrap().settle("paid", "operator").unwrap();
    let waiting = run.tool_call("waiting", "t", 1).unwrap();

    assert_eq!(get_nearest_legal_seq(run.session().rewind(4)), Some(5));
    assert!(run.session().rewind(7).unwrap().iter().map(|it| &it.call_id).eq(["pay"]));
    assert!(matches!(expect_refusal(waiting.dispatch(Mode::default())), Refusal::CallDropped(_)));
    run.user_message("again").unwrap();
    run.finish().unwrap();
    crash_and_resume(&log, "s");
    assert_eq!(
        get_history_texts(&log, "s"),
        ["q 1", "call", "r 1", "a 1", "again", "question of s"]
    );
    assert_consistent(&log);
}

#[apply(all_backends)]
fn a_replacement_changes_the_replay_and_not_the_log(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    append_turn(&log, "s", "1");
    crash_and_resume(&log, "s");
    let (before, session) = (read_events(&log.reader(), "s"), log.session("s").unwrap());
    assert_eq!(
        [1, 3, 4].map(|seq| get_nearest_legal_seq(session.replace(seq, ""))),
        [2, 2, 5].map(Some)
    );
    [(5, "draft"), (5, "short"), (2, "asked")]
        .iter()
        .for_each(|(seq, text)| _ = session.replace(*seq, text).unwrap());
    drop(session);
    crash_and_resume(&log, "s");
    assert_eq!(get_history_texts(&log, "s")[..4], ["asked", "call", "short", "a 1"]);
    assert!(read_events(&log.reader(), "s").starts_with(&before));
    assert_consistent(&log);
}

#[apply(all_backends)]
fn a_fork_inherits_without_copying_and_diverges_from_its_parent(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    append_turn(&log, "p", "1");
    crash_and_resume(&log, "p");
    log.session("p").unwrap().summarize(7, "summary").unwrap();
    let stored = export_events(&log.reader()).len();
    assert_eq!(log.fork("p", "f", None).unwrap().at, 13);
    assert_eq!(export_events(&log.reader()).len(), stored + 1);
    let get_digest = |name| log.plan(name).unwrap().outcome.unwrap().digest;
    assert_eq!(get_digest("f"), get_digest("p"));
    assert!(
        matches!(log.fork("p", "f", None), Err(Error::NameInUse { free, .. }) if free == "f-2")
    );
    assert_eq!(
        [3, 4, 99].map(|at| get_nearest_legal_seq(log.fork("p", "x", Some(at)))),
        [2, 5, 13].map(Some)
    );

    append_turn(&log, "p", "parent only");
    crash_and_resume(&log, "f");
    log.fork("f", "early", Some(11)).unwrap();
    log.fork("f", "late", None).unwrap();
    ["early", "late"].iter().for_each(|name| crash_and_resume(&log, name));
    assert_eq!(
        get_history_texts(&log, "early"),
        ["q 1", "call", "r 1", "a 1", "question of p", "question of early"]
    );
    assert_eq!(
        get_history_texts(&log, "late"),
        ["summary", "question of p", "question of f", "question of late"]
    );
    assert!(log.recovery().unwrap().interrupted().is_empty());
    assert_consistent(&log);

    let other_fixture = create_fixture();
    let imported = other_fixture.open();
    imported.import(read_events(&log.reader(), "late")).unwrap();
    assert_eq!(imported.plan("late").unwrap(), log.plan("late").unwrap());
    imported.fork("late", "from an import", Some(12)).unwrap();
    assert_consistent(&imported);
}

#[apply(all_backends)]
fn an_open_call_can_run_in_the_parent_alone(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let waiting = start_run(&log, "p").tool_call("c", "pay", 5).unwrap();
    log.fork("p", "before", None).unwrap();
    let dispatch = r#""session":"before","type":"tool_dispatch","call_id":"c","tool":"pay""#;
    assert!(matches!(expect_refusal(append_json(&log, &[dispatch])), Refusal::CallDropped(_)));

    drop(waiting.dispatch(Mode::Idempotent).unwrap());
    let fork = log.fork("p", "after", None).unwrap();
    assert_eq!((fork.at, fork.side_effects.len()), (2, 1));
    assert!(get_history_texts(&log, "after")[1].contains(r#"pay(5), call "c": outcome unknown"#));
    assert_eq!(log.plan("p").unwrap().decisions[0].status, CallStatus::Indeterminate);
    for name in ["before", "after"] {
        assert!(log.plan(name).unwrap().decisions.is_empty());
        append_turn(&log, name, "goes on");
    }
}

#[apply(all_backends)]
fn a_handle_from_before_a_summary_cannot_act_on_a_new_call_with_its_id(
    create_fixture: FixtureFactory,
) {
    let fixture = create_fixture();
    let log = fixture.open();
    let run = start_run(&log, "s");
    let stale = run.tool_call("c", "charge", 500).unwrap();
    let stale_open = run.open_call("c").unwrap();
    let call = run.open_call("c").unwrap().into_call().unwrap();
    call.execute(Mode::default(), |_| Ok("paid")).unwrap().unwrap();
    run.session().summarize(5, "paid").unwrap();
    assert_eq!(run.tool_call("c", "charge", 7).unwrap().id(), "c");
    assert!(matches!(expect_refusal(stale.dispatch(Mode::default())), Refusal::CallDropped(_)));
    assert!(matches!(expect_refusal(stale_open.settle(1, "late")), Refusal::CallDropped(_)));
}

#[apply(all_backends)]
fn a_fork_of_a_corrupt_session_lists_each_call_that_may_have_run(create_fixture: FixtureFactory) {
    let call =
        |tool, args| format!(r#""type":"tool_call","call_id":"c","tool":"{tool}","args":{args}"#);
    let started = |protocol| format!(r#""type":"run_started","protocol":"{protocol}""#);
    for (events, expected) in [
        (
            vec![started("dispatch_v1"), call("email", 1), call("charge", 2)],
            vec!["email 1", "charge 2"],
        ),
        (vec![started("dispatch_v2"), call("charge", 2)], vec!["charge 2"]),
    ] {
        let (fixture, lines) =
            (create_fixture(), Vec::from_iter(events.iter().map(|it| build_event_json(it))));
        let log = fixture.open();
        log.import(Vec::from_iter(lines.iter().map(|it| keelog::Event::parse(it).unwrap())))
            .unwrap();
        let effects = log.fork("s", "f", None).unwrap().side_effects;
        assert_eq!(
            Vec::from_iter(effects.iter().map(|it| format!("{} {}", it.tool, it.args))),
            expected
        );
    }
}
