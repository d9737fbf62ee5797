//! Failovers and restores, which may lose a dispatch (P15).

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use keelog::{CallStatus, Error, Log, Mode, Reader, Refusal};

use crate::load::Load;
use crate::proxy::Proxy;
use crate::server::{Server, run};
use crate::support::{append_message, append_turn, expect_refusal, start_run};

fn disconnect_replica(replica: &mut Server) {
    replica.run_sql("alter system reset primary_conninfo");
    replica.restart();
}

fn fail_over(mut primary: Server, replica: &Server, proxy: &Proxy) {
    primary.kill();
    // The workers find a standby at first.
    proxy.server_port.store(replica.port, SeqCst);
    assert_eq!(replica.run_sql("select pg_promote()"), "t");
}

fn dump(server: &Server) {
    let url = server.get_socket_url("postgres", "agent");
    run(server.build_command("pg_dump").args(["--clean", "-n", "keelog", "-f", "dump", &url]));
}

fn restore_dump(server: &Server) {
    // It may lose a deadlock with a worker.
    crate::server::wait_until("the dump is restored", || {
        server.build_psql("agent").args(["-1", "-f", "dump"]).output().unwrap().status.success()
    });
}

/// `lose_commits` goes back to the state of `save_state`, in which a call is not dispatched.
fn check_lost_dispatch<T>(url: &str, save_state: impl FnOnce() -> T, lose_commits: impl FnOnce(T)) {
    let log = Log::open(url).unwrap().0;
    append_turn(&log, "finished", "kept");
    let run = start_run(&log, "s");
    let call = run.tool_call("c", "pay", ()).unwrap();
    let saved = save_state();
    let dispatched = call.dispatch(Mode::NeverAutoRetry).unwrap();
    append_turn(&log, "finished", "lost");
    // More than the 32 values that a sequence skips in a recovery.
    (0..40).for_each(|index| _ = append_message(&log, "other", index).unwrap());
    let mut follower = log.follow_all(log.reader().end().unwrap());
    lose_commits(saved);

    let reader = Reader::open(url).unwrap();
    let unmarked_plan = reader.plan("s").unwrap();
    assert!(reader.has_gap().unwrap());
    assert_eq!(unmarked_plan.unanswered[0].status, CallStatus::Indeterminate);
    // The `log_gap` has the `seq` of the lost dispatch, so only the lease tells them apart.
    assert!(matches!(dispatched.respond("paid"), Err(Error::LeaseLost(_))));
    assert_eq!(reader.plan("s").unwrap(), unmarked_plan);
    let (_, event) = follower.next_within(Duration::from_secs(60)).unwrap().unwrap();
    assert_eq!((&*event.session, event.body.type_name()), ("s", "log_gap"));
    let dispatch = || start_run(&log, "new").dispatch("c", "pay", (), Mode::default());
    assert_eq!(expect_refusal(dispatch()), Refusal::GapNotAccepted);

    log.accept_gap("checked").unwrap();
    append_turn(&log, "finished", "after");
    assert_eq!(log.history("finished").unwrap().len(), 8);
    assert_eq!(log.plan("s").unwrap().unanswered[0].status, CallStatus::Indeterminate);
    assert!(!Log::open(url).unwrap().1.has_gap());
}

#[test]
fn a_promoted_replica_that_lacks_a_dispatch_has_a_gap() {
    let Some(primary) = Server::start() else { return };
    let (mut replica, proxy) = (primary.start_replica(), Proxy::start(primary.port));
    let save_state = || {
        replica.catch_up_with(&primary);
        disconnect_replica(&mut replica);
        (primary, replica)
    };
    let mut promoted = None;
    check_lost_dispatch(&proxy.get_url(), save_state, |(primary, replica)| {
        fail_over(primary, promoted.insert(replica), &proxy);
    });
}

#[test]
fn a_restored_dump_that_lacks_a_dispatch_has_a_gap_whatever_the_url_declares() {
    let Some(server) = Server::start() else { return };
    server.open();
    // A role with only the documented privileges marks the gap.
    server.run_sql(
        "create role worker login; grant usage on schema keelog to worker;
        grant select, insert, update, delete on all tables in schema keelog to worker",
    );
    let url = format!("{}&failover=synchronous", server.get_url().replace("agent@", "worker@"));
    check_lost_dispatch(&url, || dump(&server), |()| restore_dump(&server));
}

#[test]
fn a_database_that_was_created_from_a_template_has_a_gap() {
    let Some(server) = Server::start() else { return };
    append_turn(&server.open(), "s", "text");
    server.run_sql("create database copy template agent owner agent");
    assert!(Log::open(server.get_url().replace("/agent?", "/copy?")).unwrap().1.has_gap());
    assert!(!Log::open(server.get_url()).unwrap().1.has_gap());
}

#[test]
fn a_session_in_a_schema_that_was_created_again_is_not_taken_for_the_dropped_one() {
    let Some(server) = Server::start() else { return };
    let log = server.open();
    append_turn(&log, "s", "dropped");
    let mut follower = log.follow("s", 0);
    assert_eq!(follower.by_ref().take(7).flatten().count(), 7);
    server.run_sql("drop schema keelog cascade");
    ["first", "second"].iter().for_each(|text| append_turn(&server.open(), "s", text));
    assert!(matches!(follower.next(), Some(Err(Error::NoSuchSession(_)))));
}

#[test]
fn a_synchronous_failover_under_load_loses_nothing_and_has_no_gap() {
    let Some(primary) = Server::start() else { return };
    let (replica, proxy) = (primary.start_replica(), Proxy::start(primary.port));
    primary.run_sql("alter system set synchronous_standby_names = '*'");
    primary.run_sql("select pg_reload_conf()");
    let url = format!("{}&failover=synchronous", proxy.get_url());
    let load = Load::start(&url);
    fail_over(primary, &replica, &proxy);
    load.wait_for_progress();
    load.check(&url, &[]);
}

#[test]
fn an_asynchronous_failover_under_load_repeats_no_effect() {
    let Some(primary) = Server::start() else { return };
    let (mut replica, proxy) = (primary.start_replica(), Proxy::start(primary.port));
    let load = Load::start(&proxy.get_url());
    replica.catch_up_with(&primary);
    disconnect_replica(&mut replica);
    load.wait_for_records("effect key", 5);
    fail_over(primary, &replica, &proxy);
    load.wait_for_records("error gap_not_accepted", 50);
    // A read that spans the failover may be of a session that is lost.
    load.check(&proxy.get_url(), &["gap_not_accepted", "blocked", "no_such_session"]);
}

#[test]
fn a_dump_that_is_restored_under_load_repeats_no_effect() {
    let Some(server) = Server::start() else { return };
    let load = Load::start(&server.get_url());
    dump(&server);
    load.wait_for_records("effect key", 5);
    restore_dump(&server);
    load.wait_for_records("error gap_not_accepted", 50);
    let codes =
        ["gap_not_accepted", "blocked", "database_failed", "commit_unknown", "no_such_session"];
    load.check(&server.get_url(), &codes);
}
