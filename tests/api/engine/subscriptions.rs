//! `Log::follow` and `Log::follow_all`.

use std::time::Duration;

use futures_lite::StreamExt;
use futures_lite::future::block_on;
use keelog::{Error, Position};

use super::fixture::*;
use crate::support::*;

#[apply(all_backends)]
fn subscribers_see_each_durable_event_once_across_rotations(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    append_turn(&log, "a", "before");
    let (all_events, session) = (log.follow_all(Position::START), log.follow("b", 2).into_stream());
    let all_events = std::thread::spawn(|| {
        all_events
            .map(|it| it.map(|(at, event)| (at, event.to_string())).unwrap())
            .collect::<Vec<_>>()
    });
    let session =
        std::thread::spawn(|| block_on(session.map(|it| it.unwrap().1).collect::<Vec<_>>()));
    (0..100).for_each(|n| append_turn(&log, ["a", "b"][n % 2], "text"));
    log.vacuum().unwrap();
    append_turn(&log, "b", "after");
    log.close().unwrap();
    assert_eq!(all_events.join().unwrap(), export_events(&fixture.open_reader()));
    assert_eq!(session.join().unwrap(), read_events(&fixture.open_reader(), "b")[1..]);
}

/// A leader makes its clients' buffered appends durable at once, so this holds none back there.
#[rstest]
#[case::file(create_file_fixture)]
#[case::small_segments(create_small_segments_fixture)]
#[case::sim_disk(create_sim_disk_fixture)]
fn a_subscriber_sees_nothing_before_it_is_durable(#[case] create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open().buffered();
    let mut subscriptions = [log.follow_all(Position::START), log.follow("s", 1)];
    assert!(subscriptions.iter_mut().all(|it| it.next_within(Duration::ZERO).is_none()));
    let _run = start_run(&log, "s");
    assert!(subscriptions.iter_mut().all(|it| it.next_within(Duration::ZERO).is_none()));
    log.sync().unwrap();
    assert!(subscriptions.iter_mut().all(|it| it.next_within(Duration::ZERO).is_some()));
}

#[apply(all_backends)]
fn a_lagging_subscriber_catches_up_and_ends_after_close(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open().buffered();
    let run = start_run(&log, "s");
    (0..1000).for_each(|_| _ = run.user_message("x".repeat(500)).unwrap());
    log.sync().unwrap();
    let mut subscription = log.follow("s", 1);
    let seqs = subscription.by_ref().take(1001).map(|event| event.unwrap().1.seq);
    assert!(seqs.eq(1..=1001) && !subscription.is_over());
    log.close().unwrap();
    assert!(subscription.next().is_some() && !subscription.is_over());
    assert!(subscription.next().is_none() && subscription.is_over());
}

#[apply(all_backends)]
fn a_subscription_ends_when_its_session_is_deleted(create_fixture: FixtureFactory) {
    for (is_started, is_recreated) in [(true, true), (true, false), (false, true)] {
        let fixture = create_fixture();
        let log = fixture.open();
        append_message(&log, "s", 1).unwrap();
        let mut subscription = log.follow("s", 1);
        if is_started {
            assert_eq!(subscription.next().unwrap().unwrap().1.seq, 1);
        }
        log.delete("s").unwrap();
        if is_recreated {
            append_turn(&log, "s", "another session");
        }
        assert!(matches!(subscription.next(), Some(Err(Error::NoSuchSession(_)))));
        assert!(subscription.next().is_none());
    }
}

#[apply(all_backends)]
fn find_latest_counts_back_over_deleted_sessions_and_a_vacuum(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    let check = || {
        let (reader, expected) = (log.reader(), export_events(&log.reader()));
        for count in [0, 1, 10, 60, 1000] {
            let events = reader.all_events(reader.find_latest(count).unwrap()).unwrap();
            let found = Vec::from_iter(events.into_iter().map(|it| it.unwrap().1.to_string()));
            let latest = expected[expected.len().saturating_sub(count)..].iter();
            assert_eq!(found, Vec::from_iter(latest.map(|it| it.1.clone())), "the last {count}");
        }
    };
    check();
    (0..30).for_each(|index| append_turn(&log, ["kept", "deleted"][index % 2], "text"));
    log.delete("deleted").unwrap();
    check();
    log.vacuum().unwrap();
    append_turn(&log, "kept", "later");
    check();
}
