//! Deletion, retention and the reuse of a session's name.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use keelog::{Body, Error, Event, EventError, Json};

use super::fixture::*;
use crate::support::*;

#[apply(all_backends)]
fn a_deleted_name_is_free_unless_a_fork_still_reads_from_it(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    append_turn(&log, "parent", "first generation");
    log.delete("parent").unwrap();
    assert!(matches!(log.delete("parent"), Err(Error::NoSuchSession(_))));
    append_turn(&log, "parent", "inherited");
    log.fork("parent", "child", None).unwrap();
    append_turn(&log, "parent", "not inherited");
    append_turn(&log, "child", "also inherited");
    log.fork("child", "grandchild", None).unwrap();
    let plan = log.plan("grandchild").unwrap();
    ["parent", "child"].iter().for_each(|name| log.delete(name).unwrap());
    assert_eq!(log.vacuum().unwrap().kept_for_forks, ["child", "parent"]);
    assert_eq!(fixture.open_reader().plan("grandchild").unwrap(), plan);
    assert_eq!(fixture.open_reader().verify().unwrap().sessions, 1);
    assert!(matches!(log.session("parent"), Err(Error::NameInUse { is_deleted: true, .. })));

    log.delete("grandchild").unwrap();
    log.vacuum().unwrap();
    append_turn(&log, "parent", "third generation");
}

#[apply(all_backends)]
fn a_read_that_races_the_reuse_of_a_name_sees_one_session_or_none(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let (log, is_done) = (fixture.open().buffered(), AtomicBool::new(false));
    let build_event = |index| {
        let content = Json::string("old");
        let body = match index % 260 {
            0 => Body::SystemMessage { content },
            _ => Body::UserMessage { content },
        };
        Event::new("s", "r", body)
    };
    std::thread::scope(|scope| {
        let read = || {
            while !is_done.load(SeqCst) {
                match log.history("s") {
                    Ok(history) => assert!(matches!(history.len(), 1 | 11 | 2600)),
                    Err(error) => assert!(matches!(error, Error::NoSuchSession(_)), "{error}"),
                }
            }
        };
        let readers = [(); 3].map(|()| scope.spawn(read));
        for _ in (0..150).take_while(|_| !readers.iter().any(|it| it.is_finished())) {
            log.append(Vec::from_iter((0..2600).map(build_event))).unwrap();
            log.session("s").unwrap().summarize(2600, "summary").unwrap();
            log.sync().and_then(|()| log.delete("s")).unwrap();
            append_message(&log, "s", 1).and_then(|_| log.delete("s")).unwrap();
        }
        is_done.store(true, SeqCst);
    });
}

#[apply(all_backends)]
fn retention_skips_recent_unfinished_undated_and_leased_sessions(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let ended =
        |name, ts| format!(r#""session":"{name}","type":"run_ended","status":"failed","ts":{ts}"#);
    append_json(&log, &[&ended("old", 999), &ended("recent", 1000), &ended("held", 1)]).unwrap();
    append_json(&log, &[r#""session":"unfinished","type":"run_started","ts":1"#]).unwrap();
    log.import([Event::new("undated", "r", Body::RunEnded { status: keelog::RunStatus::Failed })])
        .unwrap();
    let _held = log.session("held").unwrap();
    assert_eq!(log.delete_ended_before(1000).unwrap(), ["old"]);
}

#[apply(all_backends)]
fn a_timestamp_in_seconds_is_refused_and_an_imported_one_is_retained_by_its_date(
    create_fixture: FixtureFactory,
) {
    let fixture = create_fixture();
    let log = fixture.open();
    let seconds = 1_800_000_000;
    let ended = Body::RunEnded { status: keelog::RunStatus::Completed };
    let mut event = Event::new("s", "r", ended);
    event.ts = Some(seconds);
    assert!(matches!(
        log.append([event.clone()]),
        Err(Error::Event(EventError::TimestampInSeconds(1_800_000_000)))
    ));
    log.import([event]).unwrap();
    assert!(log.delete_ended_before(seconds * 1000).unwrap().is_empty());
    assert_eq!(log.delete_ended_before(seconds * 1000 + 1).unwrap(), ["s"]);
}
