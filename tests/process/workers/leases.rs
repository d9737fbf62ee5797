//! Leases and recovery across processes (P12, P13).

use std::time::{Duration, Instant};

use keelog::{Body, Error, Log, Options, Reader, StorageError};

use super::scripted::{Worker, start_call, write_run};
use super::{read_leader_pid, wait_until};

#[track_caller]
fn assert_held_by(log: &Log, session: &str, holder: &Worker) {
    let error = log.session(session).unwrap_err();
    assert!(matches!(error, Error::SessionHeld { pid, .. } if pid == holder.get_pid()), "{error}");
    assert_eq!(log.reader().holders().unwrap().get_pid(session), Some(holder.get_pid()));
    assert!(log.recovery().unwrap().interrupted().iter().all(|it| it.session() != session));
}

#[test]
fn concurrent_recoveries_take_each_interrupted_session_once_and_no_live_one() {
    let dir = tempfile::tempdir().unwrap();
    let expected = Vec::from_iter((0..60).map(|index| format!("dead-{index:02}")));
    let mut workers = Vec::from_iter((0..4).map(|_| Worker::spawn(dir.path())));
    let mut victim = Worker::spawn(dir.path());
    expected.iter().for_each(|name| victim.run_command(&format!("hold {name}")));
    let log = Log::open(dir.path()).unwrap().0;
    let _live_run = start_call(&log, "live").unwrap();
    drop(victim);
    wait_until("the leases end", || log.recovery().unwrap().interrupted().len() == expected.len());

    workers.iter_mut().for_each(|worker| worker.send_command("recover"));
    let replies = Vec::from_iter(workers.iter_mut().map(Worker::read_reply));
    let mut resumed = Vec::from_iter(replies.iter().flat_map(|reply| reply.split_whitespace()));
    resumed.sort_unstable();
    assert_eq!(resumed, expected);
    for name in expected.iter().map(String::as_str).chain(["live"]) {
        let events = log.reader().events(name, 1).unwrap().to_vec().unwrap();
        let retries = events.iter().filter(|it| matches!(it.body, Body::ToolRetried { .. }));
        assert_eq!(retries.count(), usize::from(name != "live"), "{name}");
    }
}

#[test]
fn a_watch_yields_the_sessions_of_dead_workers_and_no_dropped_run() {
    let dir = tempfile::tempdir().unwrap();
    let [mut leader, mut client] = [(); 2].map(|()| Worker::spawn(dir.path()));
    let log = Log::open(dir.path()).unwrap().0;
    let mut watch = log.watch_interrupted();
    for (worker, role) in [(&mut leader, "leader"), (&mut client, "client")] {
        worker.run_command(&format!("abandon dropped-by-{role}"));
        worker.run_command(&format!("hold {role}"));
    }
    assert!(watch.next_within(Duration::from_millis(250)).is_none());
    for (worker, role) in [(client, "client"), (leader, "leader")] {
        drop(worker);
        let start = Instant::now();
        let interrupted = watch.next_within(Duration::from_secs(1)).expect(role).unwrap();
        assert!(start.elapsed() < Duration::from_secs(1), "{role}: {:?}", start.elapsed());
        assert_eq!(interrupted.session(), role);
        log.recover(&interrupted, ()).unwrap();
    }
    assert!(watch.next_within(Duration::from_millis(250)).is_none());
}

#[test]
fn a_lease_outlives_its_leader_and_ends_with_its_holder() {
    for is_holder_stopped in [false, true] {
        let dir = tempfile::tempdir().unwrap();
        let [leader, mut holder] = [(); 2].map(|()| Worker::spawn(dir.path()));
        let log = Log::open(dir.path()).unwrap().0;
        holder.run_command("hold kept");
        holder.run_command("hold finished");
        assert_eq!(read_leader_pid(dir.path()), Some(leader.get_pid()));
        if is_holder_stopped {
            holder.stop_process();
        }
        drop(leader);
        write_run(&log, "other").unwrap();
        assert_held_by(&log, "kept", &holder);
        assert_held_by(&log, "finished", &holder);

        holder.continue_process();
        holder.run_command("finish");
        log.session_within("finished", Duration::from_secs(5)).unwrap();
        assert_held_by(&log, "kept", &holder);
        drop(holder);
        log.session_within("kept", Duration::from_secs(1)).unwrap();
    }
}

#[test]
fn a_watch_yields_a_run_that_a_stopped_leader_has_interrupted() {
    for is_dropped_while_stopped in [false, true] {
        let dir = tempfile::tempdir().unwrap();
        let leader = Worker::spawn(dir.path());
        let options = Options::new().leader_timeout(Duration::from_millis(300));
        let log = options.open(dir.path()).unwrap().0;
        let mut run = Some(start_call(&log, "s").unwrap());
        leader.stop_process();
        write_run(&log, "other").unwrap_err();
        if is_dropped_while_stopped {
            run = None;
            write_run(&log, "other").unwrap_err();
        }
        leader.continue_process();
        drop(run);
        let interrupted = log.watch_interrupted().next_within(Duration::from_secs(5));
        assert_eq!(interrupted.expect("it is yielded").unwrap().session(), "s");
    }
}

#[test]
fn a_takeover_finds_a_gap_if_acknowledged_commits_are_missing() {
    let dir = tempfile::tempdir().unwrap();
    let leader = Worker::spawn(dir.path());
    let log = Log::open(dir.path()).unwrap().0;
    write_run(&log, "kept").unwrap();
    let segment = dir.path().join("0000000001.seg");
    let earlier_bytes = std::fs::read(&segment).unwrap();
    write_run(&log, "lost").unwrap();
    leader.stop_process();
    std::fs::write(&segment, earlier_bytes).unwrap();
    drop(leader);

    assert!(log.reader().has_gap().unwrap());
    assert_eq!(start_call(&log, "lost").map(drop).unwrap_err().code(), "gap_not_accepted");
    log.accept_gap("checked").unwrap();
    start_call(&log, "later").unwrap();
}

#[test]
fn a_stopped_leader_fails_calls_with_its_pid_until_it_continues() {
    let dir = tempfile::tempdir().unwrap();
    let mut leader = Worker::spawn(dir.path());
    let timeout = Duration::from_millis(500);
    let options = Options::new().leader_timeout(timeout);
    let log = options.open(dir.path()).unwrap().0;
    leader.run_command("hold s");
    leader.stop_process();

    let start = Instant::now();
    let call_error = write_run(&log, "during").unwrap_err();
    assert!((timeout / 2..timeout * 10).contains(&start.elapsed()), "{:?}", start.elapsed());
    for error in [call_error, options.open(dir.path()).map(drop).unwrap_err()] {
        let Error::Storage(StorageError::LeaderUnresponsive { pid, .. }) = error else {
            panic!("{error}")
        };
        assert_eq!(pid, Some(leader.get_pid()));
    }
    assert!(Reader::open(dir.path()).unwrap().holders().unwrap().has_unlisted_writer());

    leader.continue_process();
    write_run(&log, "after").unwrap();
    // The request that timed out must not leave a lease behind.
    log.session_within("during", Duration::from_secs(5)).unwrap();
    leader.run_command("finish");
    assert_eq!(log.reader().verify().unwrap().sessions, 2);
}
