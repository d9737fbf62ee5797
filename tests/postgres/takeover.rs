//! A worker whose lease has expired while it is still running a tool.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use keelog::{CallStatus, Error, Log, Mode, Observed, Obstacle, Tool, Tools};

use crate::server::Server;
use crate::support::{get_history_texts, start_run};

const TIMEOUT: Duration = Duration::from_secs(60);

#[test]
fn a_takeover_trusts_no_sign_of_failure_and_the_late_result_is_recorded() {
    let Some(server) = Server::start() else { return };
    let paused = server.open();
    let run = start_run(&paused, "s");
    let dispatched = run.dispatch("c", "pay", (), Mode::Reconcile).unwrap();
    server.expire_workers();

    let survivor = server.open();
    let mut watch = survivor.watch_interrupted();
    let interrupted = watch.next_within(TIMEOUT).unwrap().unwrap();
    let tool = Tool::new::<()>(Mode::Reconcile, |_| panic!("it ran again"))
        .observer(|_| Observed::Unchanged);
    let tools = Tools::new().with("pay", tool);
    let left = survivor.recover_all(&tools, ()).unwrap().left;
    assert_eq!(left[0].obstacles, [Obstacle::MayHaveRun("c".into())]);
    let call = survivor.recover(&interrupted, ()).unwrap().open_call("c").unwrap();
    let failed = Observed::Failed(keelog::Json::string("not found"));
    assert_eq!(call.reconcile(failed).unwrap(), CallStatus::Indeterminate);
    assert_eq!(call.settle_error("no", "test").unwrap_err().code(), "settle_needs_force");
    drop(call);
    assert_eq!(&survivor.plan("s").unwrap(), interrupted.plan());

    dispatched.respond("paid").unwrap();
    assert!(matches!(run.reply("stale"), Err(Error::LeaseLost(_))));
    assert!(watch.next_within(TIMEOUT).unwrap().unwrap().plan().unanswered.is_empty());
    assert_eq!(survivor.recover_all(&tools, ()).unwrap().resumed.len(), 1);
    assert_eq!(get_history_texts(&survivor, "s"), ["question of s", "call", "paid"]);
}

#[test]
fn a_late_result_changes_no_call_that_was_settled() {
    let Some(server) = Server::start() else { return };
    let dispatched =
        start_run(&server.open(), "s").dispatch("c", "pay", (), Mode::default()).unwrap();
    server.expire_workers();
    let (survivor, recovery) = Log::open(server.get_url()).unwrap();
    let session = survivor.recover(&recovery.interrupted()[0], ()).unwrap();
    session.open_call("c").unwrap().force().settle_error("declined", "test").unwrap();
    assert!(matches!(dispatched.respond("paid"), Err(Error::LeaseLost(_))));
    assert_eq!(get_history_texts(&survivor, "s")[2], "declined");
}

#[test]
fn a_late_result_completes_its_key() {
    let Some(server) = Server::start() else { return };
    let (barrier, run_count) = (Arc::new(Barrier::new(2)), Arc::new(AtomicU32::new(0)));
    let (tool_barrier, tool_run_count) = (barrier.clone(), run_count.clone());
    let pay = Tool::new(Mode::NeverAutoRetry, move |_| {
        _ = (tool_barrier.wait(), tool_barrier.wait());
        Ok(tool_run_count.fetch_add(1, SeqCst))
    });
    let tools = Tools::new().with("pay", pay.with_key(|key: String| key));
    std::thread::scope(|scope| {
        let paused = scope.spawn(|| tools.call_keyed(&server.open(), "pay", "17"));
        barrier.wait();
        server.expire_workers();
        let during = tools.call_keyed(&server.open(), "pay", "17");
        barrier.wait();
        assert!(matches!(during, Err(Error::OutcomeUnknown { .. })));
        assert_eq!(paused.join().unwrap().unwrap().unwrap().text(), "0");
    });
    let (log, recovery) = Log::open(server.get_url()).unwrap();
    assert_eq!(tools.call_keyed(&log, "pay", "17").unwrap().unwrap().text(), "0");
    assert!(recovery.interrupted().is_empty() && run_count.load(SeqCst) == 1);
}

#[test]
fn a_lost_buffered_append_is_reported_and_fails_no_other_session() {
    let Some(server) = Server::start() else { return };
    let log = server.open().buffered();
    let (lost, kept) = (start_run(&log, "lost"), start_run(&log, "kept"));
    log.sync().unwrap();
    server.expire_workers();
    let _taken = server.open().session("lost").unwrap();
    lost.user_message("refused").and_then(|_| kept.user_message("stored")).unwrap();
    assert!(matches!(log.sync(), Err(Error::LeaseLost(name)) if name == "lost"));
    assert!(matches!(lost.user_message("refused too"), Err(Error::LeaseLost(_))));
    kept.finish().and_then(|_| log.sync()).unwrap();
    assert_eq!(["lost", "kept"].map(|name| get_history_texts(&log, name).len()), [1, 2]);
}

#[test]
fn a_watcher_gets_a_closed_workers_session_and_neither_a_live_nor_a_dropped_one() {
    let Some(server) = Server::start() else { return };
    let (worker, survivor) = (server.open(), server.open());
    drop(start_run(&worker, "dropped"));
    let _held = start_run(&worker, "held");
    let mut watch = survivor.watch_interrupted();
    assert!(watch.next_within(Duration::from_millis(200)).is_none());
    assert!(matches!(survivor.session("held"), Err(Error::SessionHeld { .. })));
    worker.close().unwrap();
    assert_eq!(watch.next_within(TIMEOUT).unwrap().unwrap().session(), "held");
    assert!(watch.next_within(Duration::from_millis(200)).is_none());
}
