//! The conformance sessions, imported into a log.

use keelog::Event;

use super::fixture::*;
use crate::support::*;

const SESSIONS: &str = concat!(
    include_str!("../../conformance/events.jsonl"),
    include_str!("../../conformance/keelog-events.jsonl")
);

#[apply(all_backends)]
fn every_conformance_session_plans_the_same_from_a_log(create_fixture: FixtureFactory) {
    let all: Vec<_> =
        SESSIONS.split_terminator('\n').map(|line| Event::parse(line).unwrap()).collect();
    let fixture = create_fixture();
    fixture.open().import(all.clone()).unwrap();
    let (reader, mut blocked) = (fixture.open_reader(), 0);
    for session in all.chunk_by(|a, b| a.session == b.session) {
        let plan = keelog::plan(session);
        assert_eq!(reader.plan(&plan.session).unwrap(), plan);
        assert_eq!(reader.history(&plan.session).ok(), keelog::replay(session).ok());
        blocked += usize::from(plan.outcome.is_err());
    }
    assert_eq!(reader.verify().unwrap().blocked.len(), blocked);
}

#[apply(all_backends)]
fn every_blocked_conformance_session_can_be_resumed_or_forked(create_fixture: FixtureFactory) {
    let fixture = create_fixture();
    let log = fixture.open();
    log.import(
        SESSIONS
            .split_terminator('\n')
            .map(|line| keelog::Event::parse(line).unwrap())
            .collect::<Vec<_>>(),
    )
    .unwrap();
    log.accept_gap("test").unwrap();
    for interrupted in log.recovery().unwrap().interrupted() {
        let mut name = interrupted.session().to_owned();
        if !interrupted.plan().needs_fork() {
            let session = log.recover(interrupted, ()).unwrap();
            session
                .open_calls()
                .unwrap()
                .iter()
                .for_each(|call| call.settle_unknown("test").unwrap());
            if let Ok((run, _)) = session.resume() {
                run.finish().unwrap();
            }
        }
        if log.plan(&name).unwrap().needs_fork() {
            name += "-fork";
            log.fork(interrupted.session(), &name, None).unwrap();
        }
        append_turn(&log, &name, "goes on");
    }
}
