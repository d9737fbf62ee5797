//! The rules of a guard, one test for each.

use std::time::Duration;

use keelog::guard::*;
use keelog::{Body, CallStatus, Error, Event, Json, Log, Mode, Observed, Refusal, Tools};

use super::fixture::*;
use crate::support::*;

pub fn build_options() -> GuardOptions {
    let mut options = GuardOptions::default();
    (options.busy_timeout, options.retry_delay) = (Duration::from_millis(20), Duration::ZERO);
    options
}

fn create_guard(log: &Log) -> Guard {
    log.guard("s", build_options())
}

fn build_request(identity: &str) -> CallRequest {
    let mut request = CallRequest::new(identity, "refund", Json::NULL);
    request.identity = Some(identity.into());
    request
}

fn build_policy(mode: Mode) -> ToolPolicy {
    ToolPolicy { mode, ..ToolPolicy::default() }
}

#[track_caller]
fn expect_attempt(action: keelog::Result<Action>) -> Attempt {
    match action {
        Ok(Action::Execute(attempt)) => attempt,
        other => panic!("expected an attempt, got {other:?}"),
    }
}

fn start_call(guard: &Guard, identity: &str, mode: Mode) -> Attempt {
    expect_attempt(guard.begin_call(build_request(identity), build_policy(mode)))
}

/// Gives each attempt the next of `outcomes`. Returns the last action, and each operation id.
fn run_call(
    guard: &Guard,
    identity: &str,
    policy: ToolPolicy,
    outcomes: impl IntoIterator<Item = AttemptOutcome>,
) -> keelog::Result<(Action, Vec<String>)> {
    let (mut outcomes, mut operation_ids) = (outcomes.into_iter(), Vec::new());
    let mut action = guard.begin_call(build_request(identity), policy)?;
    loop {
        action = match action {
            Action::Execute(attempt) => {
                operation_ids.push(attempt.operation().id().to_owned());
                guard.finish_attempt(attempt, outcomes.next().expect("an unexpected attempt"))?
            }
            Action::Wait(delay) => guard.resume_after(delay)?,
            last => return Ok((last, operation_ids)),
        };
    }
}

fn returned() -> AttemptOutcome {
    AttemptOutcome::Returned(Json::string("refunded"))
}

fn unknown() -> AttemptOutcome {
    AttemptOutcome::Unknown("connection reset".into())
}

fn no_effect() -> AttemptOutcome {
    AttemptOutcome::NoEffect(Json::string("connection refused"))
}

#[apply(all_backends)]
fn a_completed_call_is_replayed_after_a_restart_and_a_summary(create_fixture: FixtureFactory) {
    let (fixture, policy) = (create_fixture(), ToolPolicy::default());
    run_call(&create_guard(&fixture.open()), "c1", policy, [returned()]).unwrap();
    let (log, recovery) = fixture.reopen();
    assert!(recovery.interrupted().is_empty());
    log.session("s").unwrap().summarize(log.plan("s").unwrap().last_seq, "summary").unwrap();
    let (action, _) = run_call(&create_guard(&log), "c1", policy, []).unwrap();
    assert!(
        matches!(action, Action::ReturnResult(it) if it.result == Json::string("refunded") && !it.is_from_attempt)
    );
}

#[apply(all_backends)]
fn a_retry_with_no_effect_proves_nothing_and_a_later_turn_retries(create_fixture: FixtureFactory) {
    let (fixture, policy) = (create_fixture(), build_policy(Mode::Idempotent));
    let log = fixture.open();
    let outcomes = [unknown(), no_effect(), no_effect(), no_effect()];
    let (action, mut operation_ids) =
        run_call(&create_guard(&log), "c1", policy, outcomes).unwrap();
    assert!(matches!(action, Action::RaiseUnknown(_)));
    let call = log.plan("s").unwrap().unanswered.remove(0);
    assert_eq!(
        (call.status, call.cause.as_deref()),
        (CallStatus::Indeterminate, Some("connection refused"))
    );
    operation_ids.extend(run_call(&create_guard(&log), "c1", policy, [returned()]).unwrap().1);
    assert_eq!(operation_ids, vec![call.operation_id.unwrap(); 5]);
    assert!(log.recovery().unwrap().interrupted().is_empty());
}

#[apply(all_backends)]
fn a_first_attempt_with_no_effect_runs_again_as_a_new_operation(create_fixture: FixtureFactory) {
    let (fixture, policy) = (create_fixture(), ToolPolicy::default());
    let guard = create_guard(&fixture.open());
    let (_, first) = run_call(&guard, "c1", policy, [no_effect()]).unwrap();
    let (_, second) = run_call(&guard, "c1", policy, [AttemptOutcome::Failed(Json::NULL)]).unwrap();
    assert_ne!(first, second);
    assert!(
        matches!(run_call(&guard, "c1", policy, []).unwrap().0, Action::ReturnResult(it) if it.is_error)
    );
}

#[apply(all_backends)]
fn attempts_that_kill_the_process_stay_limited(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    for _ in 0..4 {
        drop(start_call(&create_guard(&fixture.open()), "c1", Mode::ReplaySafe));
    }
    let last = run_call(&create_guard(&fixture.open()), "c1", build_policy(Mode::ReplaySafe), []);
    let obstacle = keelog::Obstacle::RetriesExhausted("c1".into());
    assert!(matches!(last.unwrap().0, Action::RaiseUnknown(it) if it.obstacle == obstacle));
}

#[apply(all_backends)]
fn backoff_doubles_with_jitter_and_holds_the_claim(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let guard = log.guard("s", GuardOptions::default());
    let mut attempt = start_call(&guard, "c1", Mode::Idempotent);
    for longest_ms in [200, 400, 800] {
        let Ok(Action::Wait(delay)) = guard.finish_attempt(attempt, unknown()) else { panic!() };
        assert!((longest_ms / 2..=longest_ms).contains(&delay.duration.as_millis()));
        assert!(matches!(create_guard(&log).begin_turn(), Err(Error::CallRunning(_))));
        attempt = expect_attempt(guard.resume_after(delay));
    }
    assert!(matches!(guard.finish_attempt(attempt, unknown()), Ok(Action::RaiseUnknown(_))));
}

#[apply(all_backends)]
fn a_paused_call_keeps_its_operation_id_and_its_session(create_fixture: FixtureFactory) {
    let (fixture, policy) = (create_fixture(), ToolPolicy::default());
    let (action, first) =
        run_call(&create_guard(&fixture.open()), "c1", policy, [AttemptOutcome::Paused]).unwrap();
    assert!(matches!(action, Action::Pause));
    let log = fixture.open();
    assert_eq!(log.plan("s").unwrap().unanswered[0].status, CallStatus::Paused);
    assert!(log.delete_ended_before(u64::MAX).unwrap().is_empty());
    assert!(matches!(log.delete("s"), Err(Error::DeleteNeedsForce { .. })));
    let left = log.recover_all(&Tools::new(), ()).unwrap().left;
    assert_eq!(left[0].obstacles, [keelog::Obstacle::Paused("c1".into())]);
    let resumed = log.recover(&left[0].interrupted, ()).unwrap().resume();
    assert_eq!(expect_refusal(resumed), Refusal::CallPaused("c1".into()));

    log.fork("s", "fork", None).unwrap();
    let in_fork = run_call(&log.guard("fork", build_options()), "c1", policy, []).unwrap().0;
    assert!(matches!(in_fork, Action::ReturnResult(it) if it.is_error));
    assert_eq!(run_call(&create_guard(&log), "c1", policy, [returned()]).unwrap().1, first);
    assert_eq!(log.delete_ended_before(u64::MAX).unwrap(), ["fork", "s"]);
}

#[apply(all_backends)]
fn only_force_deletes_a_session_with_an_open_call(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    drop(start_call(&create_guard(&log), "c1", Mode::NeverAutoRetry));
    assert!(
        matches!(log.delete("s"), Err(Error::DeleteNeedsForce { call_id, .. }) if call_id == "c1")
    );
    log.force_delete("s").unwrap();
    assert!(create_guard(&log).find_call("c1").unwrap().is_none());
}

#[apply(all_backends)]
fn a_turn_waits_for_a_running_call_and_a_stale_one_is_refused(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let (first, stale, late) =
        (create_guard(&log), create_guard(&log), log.guard("s", GuardOptions::default()));
    stale.begin_turn().unwrap();
    let attempt = start_call(&first, "c1", Mode::NeverAutoRetry);
    assert!(matches!(create_guard(&log).begin_turn(), Err(Error::CallRunning(_))));
    assert!(matches!(
        run_call(&stale, "c1", ToolPolicy::default(), []),
        Err(Error::CallRunning(_))
    ));
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| late.begin_turn().and_then(|()| late.find_call("c1")));
        first.finish_attempt(attempt, returned()).unwrap();
        assert_eq!(waiter.join().unwrap().unwrap().unwrap().state, RecordState::Completed);
    });
    assert!(matches!(run_call(&stale, "c2", ToolPolicy::default(), []), Err(Error::StaleTurn(_))));
    run_call(&stale, "search", build_policy(Mode::ReplaySafe), [returned()]).unwrap();
    run_call(&late, "c2", ToolPolicy::default(), [returned()]).unwrap();
    log.session("s").expect("an idle guard holds no lease");
}

#[apply(all_backends)]
fn a_second_entry_and_a_wait_for_an_enclosing_call_are_refused(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let guard = create_guard(&fixture.open());
    let attempt = start_call(&guard, "c1", Mode::Idempotent);
    attempt.enter().unwrap();
    assert!(matches!(attempt.enter(), Err(Error::RetryBelowGuard(_))));
    let mut request = build_request("c1");
    request.enclosing.push(attempt.operation().id().into());
    assert!(matches!(guard.begin_call(request, ToolPolicy::default()), Err(Error::CallRunning(_))));
}

#[apply(all_backends)]
fn a_call_is_not_retried_once_a_nested_one_had_an_effect(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let guard = create_guard(&fixture.open());
    let outer = start_call(&guard, "outer", Mode::Idempotent);
    let mut request = build_request("inner");
    request.parent = Some(outer.operation().id().into());
    let inner = expect_attempt(guard.begin_call(request, ToolPolicy::default()));
    assert_ne!(inner.operation().id(), outer.operation().id());
    guard.finish_attempt(inner, returned()).unwrap();
    assert!(matches!(guard.finish_attempt(outer, unknown()), Ok(Action::RaiseUnknown(_))));
    drop(guard);
    let after_restart =
        run_call(&create_guard(&fixture.open()), "outer", build_policy(Mode::Idempotent), []);
    assert!(matches!(after_restart.unwrap().0, Action::RaiseUnknown(_)));
}

#[apply(all_backends)]
fn an_observer_completes_or_parks_a_call(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let (guard, policy) =
        (create_guard(&log), ToolPolicy { has_observer: true, ..build_policy(Mode::Reconcile) });
    assert!(matches!(
        build_policy(Mode::Reconcile).check("refund"),
        Err(Error::MissingObserver(_))
    ));
    let observe =
        |identity, observed| match run_call(&guard, identity, policy, [unknown()]).unwrap().0 {
            Action::Observe(probe) => guard.finish_observation(probe, observed).unwrap(),
            other => panic!("expected a probe, got {other:?}"),
        };
    assert!(
        matches!(observe("c1", Observed::Happened(Json::NULL)), Action::ReturnResult(it) if !it.is_error)
    );
    assert!(matches!(observe("c2", Observed::Unchanged), Action::RaiseUnknown(_)));
    assert_eq!(log.plan("s").unwrap().unanswered[0].status, CallStatus::Parked);

    let mut options = build_options();
    options.on_unknown = OnUnknown::TellModel;
    let told = run_call(&guard.with_options(options), "c2", policy, []).unwrap().0;
    let expected = Json::string(CallStatus::Indeterminate.standard_text());
    assert!(matches!(told, Action::ReturnResult(it) if it.result == expected));
}

#[apply(all_backends)]
fn a_compaction_is_one_batch_that_keeps_the_call_records(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let guard = create_guard(&log);
    let build_message =
        |text| Event::new("", "", Body::UserMessage { content: Json::string(text) });
    run_call(&guard, "c1", ToolPolicy::default(), [returned()]).unwrap();
    let undelivered = guard.list_calls(CallFilter::Undelivered, u64::MAX, 9).unwrap();
    let (empty, long) =
        guard.append_history(vec![build_message("long")], &[&undelivered[0]], None).unwrap();
    let compaction = vec![Event::new("", "", Body::Rewound { to: 1 }), build_message("short")];
    assert!(matches!(
        guard.append_history(compaction.clone(), &[], Some(empty)),
        Err(Error::Conflict(_))
    ));
    guard.append_history(compaction, &[], Some(long)).unwrap();
    assert_eq!(get_history_texts(&log, "s"), ["short"]);
    drop((guard, log));
    assert!(create_guard(&fixture.open()).find_call("c1").unwrap().unwrap().is_delivered);
}

#[apply(all_backends)]
fn a_pause_that_release_0_1_0_recorded_resumes_under_its_operation_id(
    create_fixture: FixtureFactory,
) {
    let fixture = create_fixture();
    let log = fixture.open();
    let events = [
        r#""type":"run_started","protocol":"dispatch_v1""#,
        r#""type":"tool_call","hidden":true,"call_id":"c1","tool":"refund","args":null,"provider":{"guard":{"operation_id":"first"}}"#,
        r#""type":"tool_dispatch","call_id":"c1","tool":"refund""#,
        r#""type":"tool_response","hidden":true,"call_id":"c1","tool":"refund","is_error":true,"result":{"keelog.langgraph":{"again":"paused"}}"#,
    ];
    append_json(&log, &events).unwrap();
    let guard = create_guard(&log);
    let identity =
        guard.list_calls(CallFilter::Legacy, u64::MAX, 9).unwrap().remove(0).identity.unwrap();
    assert_eq!(
        run_call(&guard, &identity, ToolPolicy::default(), [returned()]).unwrap().1,
        ["first"]
    );
    run_call(&guard, &identity, ToolPolicy::default(), []).unwrap();
}

#[test]
fn only_a_declared_exception_that_hides_no_transport_error_has_no_effect() {
    // `>` separates an exception from its cause, and `!` marks a declared type.
    let cases = [
        ("!ValueError Exception", true),
        ("ValueError Exception", false),
        ("!ToolException Exception > TimeoutError OSError", false),
        ("!ReadTimeout Exception", false),
        ("!ToolException Exception > ConnectionResetError ConnectionError OSError", false),
        ("!ConnectionResetError !ConnectionError !OSError !Exception", false),
        ("!ReadError NetworkError TransportError > ConnectionResetError ConnectionError", true),
        ("!ConnectionRefusedError ConnectionError OSError", true),
        ("!BankDown Exception > ConnectionRefusedError ConnectionError OSError", true),
    ];
    for (text, has_no_effect) in cases {
        let parse_type = |word: &str| ExceptionType {
            name: word.replace('!', ""),
            is_declared: word.starts_with('!'),
        };
        let chain = Vec::from_iter(
            text.split(" > ").map(|link| Vec::from_iter(link.split(' ').map(parse_type))),
        );
        let outcome = AttemptOutcome::from_exception(&chain, Mode::Idempotent, text);
        assert_eq!(matches!(outcome, AttemptOutcome::NoEffect(_)), has_no_effect, "{text}");
    }
}

#[apply(all_backends)]
fn a_call_that_another_thread_starts_is_never_listed_as_open(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let guard = create_guard(&fixture.open());
    std::thread::scope(|scope| {
        let caller = scope.spawn(|| {
            for index in 0..100 {
                let attempt = start_call(&guard, &format!("c{index}"), Mode::NeverAutoRetry);
                guard.finish_attempt(attempt, AttemptOutcome::Returned(Json::NULL)).unwrap();
            }
        });
        while !caller.is_finished() {
            let calls = guard.list_calls(CallFilter::Unfinished, u64::MAX, 10).unwrap();
            assert!(calls.iter().all(|call| call.state == RecordState::Running), "{calls:?}");
            std::thread::yield_now();
        }
    });
}
