//! Keyed tools: at most one effect for each key (P16).

use std::sync::{Arc, Mutex, OnceLock};

use keelog::{Error, Json, Log, Mode, Tool, ToolError, Tools, get_key_session};
use serde_json::{Value, json};

use super::fixture::*;
use crate::support::*;

type OperationIds = Arc<Mutex<Vec<String>>>;

/// The tool `refund` fails with each of `errors`, and then succeeds.
fn build_tools(mode: Mode, errors: Vec<ToolError>) -> (Tools, OperationIds) {
    let operation_ids = OperationIds::default();
    let seen = operation_ids.clone();
    let refund = Tool::new(mode, move |operation| {
        let mut seen = seen.lock().unwrap();
        seen.push(operation.id().into());
        errors.get(seen.len() - 1).cloned().map_or(Ok("refunded"), Err)
    });
    let refund = refund.with_key(|args: Value| args["order"].to_string());
    (Tools::new().with("refund", refund), operation_ids)
}

fn call_refund(tools: &Tools, log: &Log) -> keelog::Result<Result<Json<'static>, ToolError>> {
    tools.call_keyed(log, "refund", json!({"order": 17}))
}

fn open_call(log: &Log, session: &str) -> keelog::OpenCall {
    let recovering = log.recover(&log.plan(session).unwrap().into(), ()).unwrap();
    recovering.open_calls().unwrap().remove(0)
}

#[apply(all_backends)]
fn p16_threads_sessions_and_restarts_share_one_effect(create_fixture: FixtureFactory) {
    let (fixture, (tools, operation_ids)) =
        (create_fixture(), build_tools(Mode::NeverAutoRetry, vec![]));
    let (log, expected) = (fixture.open(), Ok(Json::string("refunded")));
    std::thread::scope(|scope| {
        for index in 0..8 {
            let (tools, log, expected) = (&tools, &log, &expected);
            scope.spawn(move || {
                let run = start_run(log, &format!("s{index}"));
                let call = run.tool_call("c1", "refund", json!({"order": 17})).unwrap();
                assert_eq!(&tools.execute(call).unwrap(), expected);
                run.finish().unwrap();
            });
        }
    });
    assert_eq!(log.delete_ended_before(u64::MAX).unwrap().len(), 8);
    drop(log);
    let log = fixture.open();
    assert_eq!(call_refund(&tools, &log).unwrap(), expected);
    assert_eq!(operation_ids.lock().unwrap().len(), 1);
    assert!(log.reader().sessions().unwrap().is_empty());

    let other_args = tools.call_keyed(&log, "refund", json!({"order": 17, "cents": 5}));
    assert!(matches!(other_args, Err(Error::KeyConflict { .. })));
    assert_eq!(log.delete_keys_before(u64::MAX).unwrap(), [get_key_session("refund", "17")]);
    call_refund(&tools, &log).unwrap().unwrap();
    assert_eq!(operation_ids.lock().unwrap().len(), 2);
}

#[apply(all_backends)]
fn the_operation_id_depends_only_on_the_tool_the_key_and_its_failures(
    create_fixture: FixtureFactory,
) {
    let (fixture, (tools, operation_ids)) =
        (create_fixture(), build_tools(Mode::NeverAutoRetry, vec![ToolError::failed("declined")]));
    let log = fixture.open();
    call_refund(&tools, &log).unwrap().unwrap_err();
    call_refund(&tools, &log).unwrap().unwrap();
    assert_eq!(
        *operation_ids.lock().unwrap(),
        ["75021e39-2834-80d7-99a2-ed9763e01936", "10daa9df-d0fb-8c45-915f-904df4d202bc"]
    );
}

#[apply(all_backends)]
fn an_unknown_key_runs_again_only_if_it_is_settled_as_an_error(create_fixture: FixtureFactory) {
    let errors = vec![ToolError::unknown("reset"), ToolError::unknown("reset")];
    let (fixture, (tools, operation_ids)) =
        (create_fixture(), build_tools(Mode::NeverAutoRetry, errors));
    let (log, session) = (fixture.open(), get_key_session("refund", "17"));
    for attempt_count in [1, 2] {
        for _ in 0..2 {
            assert!(matches!(call_refund(&tools, &log), Err(Error::OutcomeUnknown { .. })));
        }
        assert_eq!(operation_ids.lock().unwrap().len(), attempt_count);
        let recovered = log.recover_all(&tools, ()).unwrap();
        assert_eq!(
            (recovered.resumed.len(), recovered.left[0].interrupted.session()),
            (0, &*session)
        );
        match attempt_count {
            1 => open_call(&log, &session).settle_error("not at the bank", "test").unwrap(),
            _ => open_call(&log, &session).settle_unknown("test").unwrap(),
        }
    }
    assert!(matches!(call_refund(&tools, &log), Err(Error::OutcomeUnknown { .. })));
    assert_eq!(operation_ids.lock().unwrap().len(), 2);
    assert!(log.recovery().unwrap().interrupted().is_empty());
}

#[apply(all_backends)]
fn in_a_run_it_is_listed_once_and_one_settle_closes_it(create_fixture: FixtureFactory) {
    let (fixture, (tools, operation_ids)) =
        (create_fixture(), build_tools(Mode::NeverAutoRetry, vec![ToolError::unknown("reset")]));
    let log = fixture.open();
    let call = start_run(&log, "s").tool_call("c1", "refund", json!({"order": 17})).unwrap();
    assert!(
        matches!(tools.execute(call), Err(Error::OutcomeUnknown { call_id, .. }) if call_id == "c1")
    );
    let left = log.recover_all(&tools, ()).unwrap().left;
    assert_eq!(Vec::from_iter(left.iter().map(|it| it.interrupted.session())), ["s"]);
    open_call(&log, "s").settle("looked up", "test").unwrap();
    assert_eq!(call_refund(&tools, &log).unwrap(), Ok(Json::string("looked up")));
    assert_eq!(log.recover_all(&tools, ()).unwrap().resumed.len(), 1);
    assert_eq!(operation_ids.lock().unwrap().len(), 1);
}

#[apply(all_backends)]
fn a_key_that_is_called_from_its_own_attempt_is_busy_at_once(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let (log, shared_tools) = (fixture.open(), Arc::<OnceLock<Tools>>::default());
    let (inner_log, inner_tools) = (log.clone(), Arc::downgrade(&shared_tools));
    let refund = Tool::new(Mode::NeverAutoRetry, move |_| {
        let nested = call_refund(inner_tools.upgrade().unwrap().get().unwrap(), &inner_log);
        Ok(nested.unwrap_err().code())
    });
    let tools = shared_tools
        .get_or_init(|| Tools::new().with("refund", refund.with_key(|_: Value| "k".into())));
    assert_eq!(call_refund(tools, &log).unwrap(), Ok(Json::string("call_running")));
}

#[apply(all_backends)]
#[tokio::test]
async fn an_async_key_is_retried_under_one_operation_id(create_fixture: FixtureFactory) {
    let (fixture, (tools, operation_ids)) =
        (create_fixture(), build_tools(Mode::Idempotent, vec![ToolError::unknown("reset")]));
    let (log, _) = fixture.open_async().await;
    let call =
        tokio::spawn(
            async move { tools.call_keyed_async(&log, "refund", json!({"order": 17})).await },
        );
    assert_eq!(call.await.unwrap().unwrap(), Ok(Json::string("refunded")));
    assert!(matches!(&operation_ids.lock().unwrap()[..], [first, second] if first == second));
}

#[test]
fn every_tool_and_key_has_a_legal_session_name_of_its_own() {
    let long_key = "k".repeat(2000);
    let pairs =
        [("a", "b:c"), ("a:b", "c"), ("a", "b\n"), ("a", "b"), ("", "a:b"), ("a", &long_key)];
    let names =
        std::collections::BTreeSet::from(pairs.map(|(tool, key)| get_key_session(tool, key)));
    assert_eq!(names.len(), pairs.len());
    assert!(names.iter().all(|name| name.len() <= keelog::MAX_NAME_BYTES && !name.contains('\n')));
}
