//! The recovery of interrupted sessions.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use keelog::{
    Body, Error, Mode, Observed, Obstacle, Refusal, Tool, ToolError, Tools, Undispatched,
};
use serde_json::json;

use super::fixture::*;
use crate::support::*;

#[apply(all_backends)]
fn a_plan_is_used_once(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    start_run(&fixture.open(), "s").assistant_message("One moment").unwrap();
    let (log, recovery) = fixture.reopen();
    let resume = || {
        log.recover(&recovery.interrupted()[0], ())?
            .resume()
            .map(|(run, history)| (run.name().to_owned(), history.len()))
    };
    let results: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..8).map(|_| scope.spawn(resume)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let (succeeded, failed): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    assert!(matches!(&succeeded[..], [Ok((run, 1))] if run == "r2"));
    assert!(failed.iter().all(|it| matches!(it, Err(Error::StalePlan(_) | Error::SessionBusy(_)))));
    assert!(matches!(resume(), Err(Error::StalePlan(_))));
    assert_eq!(read_bodies(&log, "s").len(), 5);
}

#[apply(all_backends)]
fn continuations_record_digests_that_later_plans_verify(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    drop(start_run(&fixture.open(), "s"));
    for _ in 0..5 {
        let (log, recovery) = fixture.reopen();
        let (run, _) = log.recover(&recovery.interrupted()[0], ()).unwrap().resume().unwrap();
        run.dispatch("c", "t", 1, Mode::default()).unwrap().respond(2).unwrap();
    }
    let mut events = read_events(&fixture.open_reader(), "s");
    assert_eq!(keelog::plan(&events).outcome.unwrap().boundary.segments.len(), 6);
    events[0].ts = Some(1);
    assert_eq!(
        keelog::plan(&events).outcome.unwrap_err().reason,
        keelog::BlockReason::DigestMismatch
    );
}

#[apply(all_backends)]
fn a_changed_environment_needs_a_recorded_override(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    drop(log.session("s").unwrap().start_run_in(json!({"git": "abc", "tools": 2})).unwrap());
    let interrupted = log.plan("s").unwrap().into();
    let same = keelog::Json::parse(r#"{"tools":2.0,"git":"abc"}"#).unwrap();
    drop(log.recover(&interrupted, same).unwrap());
    assert!(matches!(log.recover(&interrupted, ()), Err(Error::EnvironmentChanged { .. })));
    assert_eq!(
        log.recover_all(&Tools::new(), "def").unwrap().left[0].obstacles,
        [Obstacle::EnvironmentChanged]
    );

    let session = log.recover_overriding(&interrupted, "def", "reviewed the diff").unwrap();
    assert!(
        matches!(&read_bodies(&log, "s")[1], Body::Custom { data, .. } if data.text().contains("reviewed the diff"))
    );
    session.resume().unwrap();
    assert_eq!(log.plan("s").unwrap().environment.unwrap().text(), r#""def""#);
}

#[apply(all_backends)]
fn resume_refuses_a_blocked_session_and_drops_a_call_only_on_request(
    create_fixture: FixtureFactory,
) {
    let fixture = create_fixture();
    let log = fixture.open();
    let recover = |name| log.recover(&log.plan(name).unwrap().into(), ()).unwrap();
    drop(start_run(&log, "blocked").dispatch("c", "t", 1, Mode::default()).unwrap());
    drop(start_run(&log, "waiting").tool_call("c", "t", 1).unwrap());
    let before = export_events(&log.reader());
    assert!(matches!(recover("blocked").drop_undispatched().resume(), Err(Error::Blocked { .. })));
    assert_eq!(expect_refusal(recover("waiting").resume()), Refusal::Undispatched("c".into()));
    assert_eq!(export_events(&log.reader()), before);
    assert_eq!(recover("waiting").drop_undispatched().resume().unwrap().1.len(), 1);
}

#[apply(all_backends)]
fn recover_all_resumes_safe_sessions_and_reports_obstacles_for_the_rest(
    create_fixture: FixtureFactory,
) {
    let fixture = create_fixture();
    let log = fixture.open();
    let run_count = Arc::new(AtomicU32::new(0));
    let build_counting_tool = |mode| {
        let run_count = run_count.clone();
        Tool::new(mode, move |_| Ok(run_count.fetch_add(1, SeqCst)))
    };
    let tools = Tools::new()
        .with("flaky", Tool::new::<()>(Mode::Idempotent, |_| Err(ToolError::unknown("timeout"))))
        .with(
            "found",
            build_counting_tool(Mode::Reconcile).observer(|_| Observed::happened("there").unwrap()),
        )
        .with("never", build_counting_tool(Mode::NeverAutoRetry))
        .with("no longer safe", build_counting_tool(Mode::NeverAutoRetry))
        .with("not found", build_counting_tool(Mode::Reconcile).observer(|_| Observed::Unchanged))
        .with("safe", build_counting_tool(Mode::ReplaySafe))
        .with("safe only now", build_counting_tool(Mode::Idempotent));
    for (tool, mode) in [
        ("flaky", Mode::Idempotent),
        ("found", Mode::Reconcile),
        ("gone", Mode::ReplaySafe),
        ("never", Mode::NeverAutoRetry),
        ("no longer safe", Mode::Idempotent),
        ("not found", Mode::Reconcile),
        ("safe", Mode::ReplaySafe),
        ("safe only now", Mode::NeverAutoRetry),
    ] {
        drop(start_run(&log, tool).dispatch("c", tool, (), mode).unwrap());
    }
    drop(start_run(&log, "waiting").tool_call("c", "never", ()).unwrap());
    let _live = start_run(&log, "working");

    let recovered = log.recover_all(&tools, ()).unwrap();
    assert!(recovered.resumed.iter().map(|it| it.run.session().name()).eq(["found", "safe"]));
    let c = || "c".to_owned();
    use Obstacle::{MayHaveRun, OutcomeUnknown, Parked, UnknownTool};
    let expected = [
        OutcomeUnknown(c(), "timeout".into()),
        UnknownTool(c()),
        MayHaveRun(c()),
        MayHaveRun(c()),
        Parked(c()),
        MayHaveRun(c()),
        Obstacle::Undispatched(c()),
    ];
    assert_eq!(
        recovered.left.iter().flat_map(|it| it.obstacles.clone()).collect::<Vec<_>>(),
        expected
    );
    assert_eq!(run_count.load(SeqCst), 1);

    let tools = tools.on_undispatched(Undispatched::Run);
    let rounds: Vec<_> = (0..3).map(|_| log.recover_all(&tools, ()).unwrap().left).collect();
    // Only attempts that kill the process use up a call's retries for good.
    assert_eq!(rounds[2][0].obstacles, [OutcomeUnknown(c(), "timeout".into())]);
    assert_eq!(run_count.load(SeqCst), 2);
}

#[apply(all_backends)]
fn recover_all_stops_retrying_a_tool_that_keeps_crashing(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open_with(|options| options.max_retries(1));
    drop(start_run(&log, "s").dispatch("c", "tool", (), Mode::Idempotent).unwrap());
    let crashing = Tool::new(Mode::Idempotent, |_| -> Result<(), _> { panic!("a crash") });
    let tools = Tools::new().with("tool", crashing);
    let recover_all = std::panic::AssertUnwindSafe(|| log.recover_all(&tools, ()).unwrap().left);
    assert!(std::panic::catch_unwind(recover_all).is_err());
    let left = log.recover_all(&tools, ()).unwrap().left;
    assert_eq!(left[0].obstacles, [Obstacle::RetriesExhausted("c".into())]);
}

#[apply(all_backends)]
fn a_registered_tool_records_evidence_or_is_denied(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let tool =
        Tool::new(Mode::Reconcile, |op| Ok(op.evidence().cloned())).evidence(|n: u32| Ok(n + 1));
    let tools = Tools::new().with("t", tool).on_undispatched(Undispatched::Deny);
    let run = start_run(&log, "s");
    assert_eq!(
        tools.execute(run.tool_call("a", "t", "41").unwrap()).unwrap().unwrap().text(),
        "42"
    );
    assert!(tools.execute(run.tool_call("b", "t", "{oops").unwrap()).unwrap().is_err());
    assert!(matches!(
        tools.execute(run.tool_call("c", "other", 1).unwrap()),
        Err(Error::UnknownTool(_))
    ));
    drop(run);
    assert_eq!(log.recover_all(&tools, ()).unwrap().resumed.len(), 1);
    let texts = get_history_texts(&log, "s");
    assert!(texts[4].starts_with("This tool call never ran. bad arguments"));
    assert_eq!(texts[6], "This tool call never ran.");
}

#[apply(all_backends)]
fn recover_all_runs_nothing_in_a_cancelled_run(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let run = start_run(&log, "s");
    drop(run.tool_call("c", "t", ()).unwrap());
    run.end(keelog::RunStatus::Cancelled).unwrap();
    let tools = Tools::new().with("t", Tool::new::<()>(Mode::default(), |_| panic!("it ran")));
    let left = log.recover_all(&tools.on_undispatched(Undispatched::Run), ()).unwrap().left;
    assert_eq!(left[0].obstacles, [Obstacle::Cancelled]);
}

#[apply(all_backends)]
fn a_continuation_with_a_wrong_digest_is_refused(create_fixture: FixtureFactory) {
    let (source_fixture, copy_fixture) = (create_fixture(), create_fixture());
    let source = source_fixture.open();
    append_continued_runs(&source);

    let copy = copy_fixture.open();
    for event in read_events(&source.reader(), "s") {
        let mut mismatched = event.clone();
        if let Body::RunStarted { continues: Some(continues), .. } = &mut mismatched.body
            && ["r3", "r6", "r13"].contains(&&*event.run)
        {
            continues.replay_digest = keelog::Digest::of("other").to_string();
            assert_eq!(expect_refusal(copy.append([mismatched])), Refusal::StaleContinuation);
        }
        copy.append([event]).unwrap();
    }
    assert_eq!(copy.plan("s").unwrap(), source.plan("s").unwrap());
}
