//! The life cycle of a tool call.

use std::panic::{AssertUnwindSafe, catch_unwind};

use keelog::{
    CallStatus, Error, FileWrite, Json, Log, Mode, Observed, Reason, Refusal, RunStatus, ToolError,
};

use super::fixture::*;
use crate::support::*;

fn get_call_states(log: &Log) -> Vec<(CallStatus, Reason)> {
    log.plan("s").unwrap().decisions.iter().map(|it| (it.status, it.reason)).collect()
}

#[apply(all_backends)]
fn only_a_definite_failure_is_recorded_as_one(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let run = start_run(&log, "s");
    let call = || run.tool_call("c", "t", ()).unwrap();
    let timeout = |_: &_| -> Result<(), ToolError> { Err(std::io::Error::other("timeout"))? };
    assert!(matches!(call().execute(Mode::default(), timeout), Err(Error::OutcomeUnknown { .. })));
    let panics = || call().execute::<()>(Mode::default(), |_| panic!("in the tool"));
    assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
    drop(call().dispatch(Mode::default()).unwrap());
    let not_json = std::collections::BTreeMap::from([((1, 2), 3)]);
    assert!(matches!(call().execute(Mode::default(), |_| Ok(not_json)), Err(Error::Event(_))));
    assert!(
        call().execute::<()>(Mode::default(), |_| Err(ToolError::failed("no"))).unwrap().is_err()
    );

    let statuses: Vec<_> = get_call_states(&log).into_iter().map(|it| it.0).collect();
    assert_eq!(statuses, [&[CallStatus::Indeterminate; 4][..], &[CallStatus::Completed]].concat());
}

#[apply(all_backends)]
fn a_reused_call_id_is_a_new_call(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let run = start_run(&log, "s");
    let mut ids = Vec::new();
    for _ in 0..3 {
        let call = run.dispatch("c", "t", 1, Mode::default()).unwrap();
        ids.push((call.operation().call_id().to_owned(), call.operation().id().to_owned()));
        call.respond(()).unwrap();
    }
    assert!(ids.iter().map(|it| &*it.0).eq(["c", "c~2", "c~3"]));
    assert!(ids[0].1 != ids[1].1 && ids[1].1 != ids[2].1);
    assert_eq!(
        read_events(&log.reader(), "s")[5].provider.as_ref().unwrap().text(),
        r#"{"id":"c"}"#
    );
}

#[apply(all_backends)]
fn a_running_call_cannot_be_settled_from_anywhere(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let run = start_run(&log, "s");
    let running = run.dispatch("c", "t", 1, Mode::Idempotent).unwrap();
    assert!(run.open_calls().unwrap().is_empty());
    let open = run.open_call("c").unwrap();
    assert!(matches!(open.settle(1, "x"), Err(Error::CallRunning(_))));
    assert!(matches!(open.retry(), Err(Error::CallRunning(_))));
    assert!(matches!(open.reconcile(Observed::Diverged), Err(Error::CallRunning(_))));
    drop((run, open));

    assert!(matches!(log.session("s"), Err(Error::SessionBusy(_))));
    assert!(matches!(log.recover(&log.plan("s").unwrap().into(), ()), Err(Error::SessionBusy(_))));
    assert!(matches!(log.delete("s"), Err(Error::SessionBusy(_))));
    assert!(matches!(append_json(&log, &[r#""type":"log_gap""#]), Err(Error::SessionBusy(_))));
    std::thread::spawn(|| running.respond(1)).join().unwrap().unwrap();
    assert!(matches!(log.session("s").unwrap().start_run(), Err(Error::Interrupted(_))));
}

#[apply(all_backends)]
fn the_history_never_reports_a_dispatched_call_as_not_run(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let run = start_run(&log, "s");
    let call = run.tool_call("c", "t", 1).unwrap();
    let (stale, duplicate) =
        (run.open_call("c").unwrap(), run.open_call("c").unwrap().into_call().unwrap());
    drop(call.dispatch(Mode::default()).unwrap());
    assert!(matches!(expect_refusal(stale.settle_unknown("x")), Refusal::WrongStatus { .. }));
    assert!(matches!(expect_refusal(duplicate.deny("x")), Refusal::WrongStatus { .. }));
    assert!(matches!(
        expect_refusal(stale.into_call().unwrap().dispatch(Mode::default())),
        Refusal::WrongStatus { .. }
    ));

    run.open_call("c").unwrap().settle_unknown("x").unwrap();
    run.tool_call("d", "t", 1).unwrap().deny("Too costly.").unwrap();
    let texts = get_history_texts(&log, "s");
    assert!(texts[2].contains("outcome unknown"));
    assert_eq!(texts[4], "This tool call never ran. Too costly.");
    assert!(matches!(
        expect_refusal(run.open_call("c")),
        Refusal::WrongStatus { status: CallStatus::Completed, .. }
    ));
    assert_eq!(expect_refusal(run.open_call("x")), Refusal::UnknownCall("x".into()));
}

#[apply(all_backends)]
fn retries_follow_the_mode_and_are_bounded(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let run = start_run(&log, "s");
    for mode in [Mode::Reconcile, Mode::NeverAutoRetry] {
        drop(run.dispatch(mode.as_str(), "t", 1, mode).unwrap());
        assert!(matches!(
            expect_refusal(run.open_call(mode.as_str()).unwrap().retry()),
            Refusal::RetryForbidden { .. }
        ));
    }
    let first = run.dispatch("c", "t", 1, Mode::Idempotent).unwrap().operation().clone();
    for attempt in 2..=4 {
        let again = run.open_call("c").unwrap().retry().unwrap();
        assert_eq!((again.operation().id(), again.operation().attempt()), (first.id(), attempt));
    }
    assert!(matches!(
        expect_refusal(run.open_call("c").unwrap().retry()),
        Refusal::RetriesExhausted { limit: 3, .. }
    ));
    assert!(matches!(expect_refusal(run.clone().finish()), Refusal::CallOpen(_)));
    run.end(RunStatus::Failed).unwrap();
    assert_eq!(log.recovery().unwrap().interrupted().len(), 1);
}

#[apply(all_backends)]
fn the_file_observer_distinguishes_written_unchanged_and_diverged(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let run = start_run(&log, "s");
    let tool_directory = tempfile::tempdir().unwrap();
    for (name, before, after) in [
        ("a", None, Some("new")),
        ("b", None, None),
        ("c", Some("old"), Some("old")),
        ("d", Some("old"), Some("ne")),
    ] {
        let write = |text: Option<&str>| {
            text.map(|text| std::fs::write(tool_directory.path().join(name), text).unwrap())
        };
        write(before);
        let call = run.tool_call(name, "write", name).unwrap();
        drop(
            call.with_evidence(FileWrite::new(tool_directory.path().join(name), "new").unwrap())
                .unwrap()
                .dispatch(Mode::Reconcile)
                .unwrap(),
        );
        write(after);
    }
    drop(run.dispatch("no evidence", "write", (), Mode::Reconcile).unwrap());
    for call in run.open_calls().unwrap() {
        call.reconcile(FileWrite::observe(&call.operation().unwrap())).unwrap();
    }
    use Reason::*;
    let expected = [
        RecoveryBundleCompleted,
        ReconcileMatchesPriorState,
        ReconcileMatchesPriorState,
        ReconcileDiverged,
        ReconcileUnreadable,
    ];
    assert!(get_call_states(&log).iter().map(|it| it.1).eq(expected));

    for parked in run.open_calls().unwrap() {
        assert!(matches!(
            expect_refusal(parked.reconcile(Observed::Happened(Json::NULL))),
            Refusal::WrongStatus { .. }
        ));
        parked.settle("it came", "late result").unwrap();
    }
    run.finish().unwrap();
}

#[apply(all_backends)]
fn a_dispatch_in_a_run_without_the_protocol_is_refused_with_the_protocol_name(
    create_fixture: FixtureFactory,
) {
    let fixture = create_fixture();
    let log = fixture.open();
    append_json(&log, &[r#""type":"tool_call","call_id":"c1","tool":"t","args":1"#]).unwrap();
    let refusal =
        expect_refusal(append_json(&log, &[r#""type":"tool_dispatch","call_id":"c1","tool":"t""#]));
    assert_eq!(refusal, Refusal::NoProtocol("c1".into()));
    assert!(refusal.to_string().contains(keelog::PROTOCOL));
}
