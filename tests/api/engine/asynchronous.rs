//! The async API, and the cancellation of its futures.

use futures_lite::future::{block_on, pending, poll_once};
use keelog::{Async, CallStatus, Mode, Tool, ToolError, Tools};

use super::fixture::*;
use crate::support::*;

#[apply(all_backends)]
#[tokio::test]
async fn a_thousand_tasks_share_one_thread(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let (log, _) = fixture.open_async().await;
    let mut tasks = tokio::task::JoinSet::new();
    for task in 0..1000 {
        let log = log.clone();
        tasks.spawn(async move {
            let run = log.session(&format!("s{task}")).await?.start_run().await?;
            let call = run.tool_call("c", "t", task).await?;
            let result =
                call.execute(Mode::default(), |op| async move { op.parse_args::<i32>() }).await?;
            assert_eq!(result, Ok(task));
            run.finish().await
        });
    }
    assert!(tasks.join_all().await.into_iter().all(|seq| seq.unwrap() == 5));
    assert_eq!(fixture.open_reader().verify().unwrap().events, 5000);
}

#[apply(all_backends)]
#[tokio::test]
async fn concurrent_reads_complete_when_others_are_cancelled(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    (0..50).for_each(|number| append_turn(&log.buffered(), &format!("s{number}"), "text"));
    let mut tasks = tokio::task::JoinSet::new();
    for task in 0..1000 {
        let (log, name) = (log.with_io::<Async>(), format!("s{}", task % 50));
        tasks.spawn(async move {
            poll_once(log.history(&name)).await;
            assert_eq!(log.plan(&name).await.unwrap(), log.reader().plan(&name).unwrap());
        });
    }
    assert_eq!(tasks.join_all().await.len(), 1000);
}

#[apply(all_backends)]
fn a_pending_read_does_not_block_the_next_writer(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    append_turn(&log, "s", "text");
    let (expected, plan) = (log.plan("s").unwrap(), log.with_io::<Async>().plan("s"));
    drop(log);
    let _next_writer = fixture.open();
    assert_eq!(block_on(plan).unwrap(), expected);
}

#[apply(all_backends)]
fn a_dropped_future_loses_no_event_and_leaves_accurate_call_statuses(
    create_fixture: FixtureFactory,
) {
    let fixture = create_fixture();
    let log = fixture.open();
    let mut durable = log.follow("s", 3);
    let run = start_run(&log, "s").with_io::<Async>();
    drop(run.user_message("never awaited"));
    assert_eq!(durable.next().unwrap().unwrap().1.seq, 3);

    let never_completes = |_| pending::<Result<(), ToolError>>();
    drop(
        run.tool_call("never polled", "t", ())
            .wait()
            .unwrap()
            .execute(Mode::default(), never_completes),
    );
    let started =
        run.tool_call("begun", "t", ()).wait().unwrap().execute(Mode::default(), never_completes);
    assert!(block_on(poll_once(started)).is_none());
    drop(run.dispatch("answered", "t", (), Mode::default()).wait().unwrap().respond(1));
    assert_eq!(durable.nth(5).unwrap().unwrap().1.seq, 9);

    use CallStatus::{Completed, DefinitelyNotDispatched, Indeterminate};
    let plan = fixture.open_reader().plan("s").unwrap();
    assert!(plan.decisions.iter().map(|it| it.status).eq([
        DefinitelyNotDispatched,
        Indeterminate,
        Completed
    ]));
    assert_eq!(block_on(run.open_calls()).unwrap().len(), 2);
}

#[apply(all_backends)]
#[tokio::test]
async fn recovery_is_a_future_that_keeps_blocking_tools_off_its_thread(
    create_fixture: FixtureFactory,
) {
    let fixture = create_fixture();
    for tool in ["plain", "async"] {
        drop(start_run(&fixture.open(), tool).dispatch("c", tool, (), Mode::ReplaySafe).unwrap());
    }
    let runtime = std::thread::current().id();
    let tools = Tools::new()
        .with(
            "plain",
            Tool::new(Mode::ReplaySafe, move |_| Ok(std::thread::current().id() != runtime)),
        )
        .with("async", Tool::new_async(Mode::ReplaySafe, |_| async { Ok(true) }));
    let (log, _) = fixture.open_async().await;
    let recovered =
        tokio::spawn(async move { log.recover_all(&tools, ()).await }).await.unwrap().unwrap();
    let results = recovered.resumed.iter().map(|it| it.history[2].body.content().unwrap().text());
    assert!(results.eq(["true"; 2]));
}

#[apply(all_backends)]
#[tokio::test]
async fn an_observer_can_be_async(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    drop(start_run(&fixture.open(), "s").dispatch("c", "t", 1, Mode::Reconcile).unwrap());
    let tool = keelog::Tool::new(Mode::Reconcile, |_| Ok("ran again"))
        .observer_async(|_| async { keelog::Observed::happened("seen").unwrap() });
    let (log, _) = fixture.open_async().await;
    log.recover_all(&keelog::Tools::new().with("t", tool), ()).await.unwrap();
    assert_eq!(get_history_texts(&log.with_io(), "s")[2], "seen");
}

#[apply(all_backends)]
#[tokio::test]
async fn operations_on_a_session_take_effect_in_the_order_of_their_calls(
    create_fixture: FixtureFactory,
) {
    let fixture = create_fixture();
    let log = fixture.open_async().await.0;
    let build_event = |id: Option<String>| {
        let body = keelog::Body::UserMessage { content: keelog::Json::NULL };
        let mut event = keelog::Event::new("s", "r1", body);
        event.id = id.map(Into::into);
        event
    };
    // The first reads the session, and so does one with an id; the others need no thread.
    let appends = Vec::from_iter((0..20).map(|index| {
        drop(log.append([build_event(None)]));
        log.append([build_event((index % 2 == 1).then(|| format!("log {index}")))])
    }));
    let deleted = log.delete("s");
    for (index, append) in appends.into_iter().enumerate().rev() {
        assert_eq!(append.await.unwrap()[0].seq, 2 * index as u64 + 2);
    }
    deleted.await.unwrap();

    let run = log.session("s").await.unwrap().start_run().await.unwrap();
    let messages = Vec::from_iter((0..20).map(|index| {
        drop(run.append([build_event(Some(format!("run {index}")))]));
        run.user_message(index)
    }));
    let history = run.history();
    for (index, message) in messages.into_iter().enumerate().rev() {
        assert_eq!(message.await.unwrap(), 2 * index as u64 + 3);
    }
    assert_eq!(history.await.unwrap().len(), 40);
}
