//! Commits whose answer is lost or late, and commits that finish out of order.

use std::io::Write;
use std::process::Stdio;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_lite::future::{block_on, poll_once};
use keelog::{Async, Log, Mode, Options, Position};

use crate::proxy::{CUTS, Cut, Proxy};
use crate::server::{Process, Server, wait_until};
use crate::support::{append_message, build_message, get_history_texts, start_run};

#[test]
fn an_append_whose_connection_is_cut_is_stored_once() {
    let Some(server) = Server::start() else { return };
    let proxy = Proxy::start(server.port);
    let log = Log::open(proxy.get_url()).unwrap().0;
    for (index, cut) in CUTS.into_iter().enumerate() {
        *proxy.next_cut.lock() = Some(cut);
        assert_eq!(append_message(&log, "s", 1).unwrap(), index as u64 + 1, "{cut:?}");
        assert_eq!(*proxy.next_cut.lock(), None);
    }
    // The copy that is still in flight must not create the session again.
    *proxy.next_cut.lock() = Some(Cut::WithCommitInFlight);
    append_message(&log, "deleted", 1).and_then(|_| log.delete("deleted")).unwrap();
    drop(proxy.in_flight.lock());
    assert_eq!(log.reader().all_events(Position::START).unwrap().to_vec().unwrap().len(), 3);
}

#[test]
fn after_a_long_outage_the_outcome_is_unknown_and_a_tools_result_is_still_recorded() {
    let Some(mut server) = Server::start() else { return };
    let proxy = Proxy::start(server.port);
    let log =
        Options::new().leader_timeout(Duration::from_secs(3)).open(proxy.get_url()).unwrap().0;
    let (first, second) = (start_run(&log, "first"), start_run(&log, "second").with_io::<Async>());
    let running = second.dispatch("c", "pay", (), Mode::default()).wait().unwrap();

    proxy.server_port.store(0, SeqCst);
    *proxy.next_cut.lock() = Some(Cut::AfterCommit);
    let dispatched = first.with_io::<Async>().dispatch("c", "pay", (), Mode::default());
    wait_until("the connection is cut", || proxy.next_cut.lock().is_none());
    let responded = running.respond("paid");
    assert_eq!(dispatched.wait().unwrap_err().code(), "commit_unknown");
    assert_eq!(responded.wait().unwrap_err().code(), "commit_unknown");
    assert_eq!(log.session("third").unwrap_err().code(), "database_unavailable");

    server.restart();
    proxy.server_port.store(server.port, SeqCst);
    let survivor = server.open();
    wait_until("the result is recorded", || survivor.history("second").is_ok());
    assert_eq!(get_history_texts(&survivor, "second")[2], "paid");
    assert_eq!(survivor.plan("first").unwrap().unanswered.len(), 1);
    let mut abandoned = Vec::from_iter(
        survivor.watch_interrupted().take(2).map(|it| it.unwrap().session().to_owned()),
    );
    abandoned.sort();
    assert_eq!(abandoned, ["first", "second"]);
    start_run(&survivor, "third");
}

#[test]
fn a_commit_that_is_visible_and_not_replicated_is_not_acknowledged() {
    let Some(server) = Server::start() else { return };
    let run = start_run(&server.open(), "s").with_io::<Async>();
    let set_standbys = |names: &str| {
        server.run_sql(&format!("alter system set synchronous_standby_names = '{names}'"));
        server.run_sql("select pg_reload_conf()");
    };
    set_standbys("absent");
    server.run_sql("checkpoint");
    let mut appended = run.user_message("once");
    let waiting = "from pg_stat_activity where wait_event = 'SyncRep'";
    let mut last_pid = String::new();
    for interrupt in ["pg_cancel_backend(pid)", "pg_terminate_backend(pid)", "true"] {
        wait_until("another attempt waits for the standby", || {
            let pid = server.run_sql(&format!("select pid {waiting}"));
            !pid.is_empty() && std::mem::replace(&mut last_pid, pid) != last_pid
        });
        assert!(block_on(poll_once(&mut appended)).is_none());
        server.run_sql(&format!("select {interrupt} {waiting}"));
    }
    assert_eq!(server.run_sql("select count(*) from keelog.events"), "3");
    set_standbys("");
    assert_eq!(appended.wait().unwrap(), 3);
}

#[test]
fn a_follower_skips_no_commit_that_finishes_late_and_waits_for_no_other_transaction() {
    let Some(server) = Server::start() else { return };
    let (slow, fast) = (server.open(), server.open());
    server.run_sql(
        "create function wait() returns trigger language plpgsql as
            $$ begin set local lock_timeout = 0; perform pg_advisory_xact_lock(1); return new; end $$;
        create trigger wait after insert on keelog.events for each row
            when (new.session = 'slow') execute function wait()",
    );
    let mut blocker = Process(
        server.build_psql("agent").stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap(),
    );
    let mut run_in_blocker =
        |sql: &str| writeln!(blocker.0.stdin.as_mut().unwrap(), "{sql};").unwrap();
    let count_locks =
        || server.run_sql("select count(*) from pg_locks where locktype = 'advisory'");
    run_in_blocker("begin; create table unrelated (); select pg_advisory_lock(1)");
    wait_until("the lock is held", || count_locks() == "1");
    let appended = slow.with_io::<Async>().append([build_message("slow", 1)]);
    wait_until("the first commit has its position", || count_locks() == "2");

    append_message(&fast, "fast", 1).unwrap();
    let events = fast.follow_all(Position::START).take(2).map(|it| it.unwrap().1.session);
    let follower = std::thread::spawn(|| Vec::from_iter(events));
    let sql = "select count(*) > 0 from pg_stat_activity where query like '%.get_stable_end($2)%' and usename = 'agent' and state = 'active'";
    wait_until("the follower waits", || server.run_sql(sql) == "t");
    run_in_blocker("select pg_advisory_unlock(1)");
    appended.wait().unwrap();
    assert_eq!(follower.join().unwrap(), ["slow", "fast"]);
}

#[test]
fn events_are_columns_that_people_can_query_and_damage_to_them_is_reported() {
    let Some(server) = Server::start() else { return };
    let log = server.open();
    crate::support::append_turn(&log, "s", "text");
    let sql = "select session, seq, type, tool, event::json ->> 'result', time > now() - interval '1 hour'
        from keelog.events where type = 'tool_response'";
    assert_eq!(server.run_sql(sql), "s|5|tool_response|tool|r text|t");
    for damage in [
        "update keelog.events set event = '{}' where seq = 6",
        "delete from keelog.events where seq = 3",
    ] {
        server.run_sql(damage);
        assert!(log.reader().verify().unwrap_err().is_damage(), "{damage}");
    }
    assert!(!log.reader().session("no\0name").is_ok_and(|it| it.is_some()));
}
