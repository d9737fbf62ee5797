//! keelog's side of the workloads, through its public API with default options.

use std::ops::Range;

use keelog::{Body, Events, Log, Mode, Position, Reader, Run};
use serde_json::value::RawValue;

pub fn session_name(number: usize) -> String {
    format!("session-{number:04}")
}

pub fn start(log: &Log, session: usize) -> Run {
    log.session(&session_name(session)).unwrap().start_run().unwrap()
}

/// Sessions that take events in turn.
pub struct Bulk {
    log: Log,
    runs: Vec<Run>,
}

impl Bulk {
    pub fn new(log: &Log, sessions: Range<usize>) -> Self {
        let log = log.buffered();
        Bulk { runs: sessions.map(|session| start(&log, session)).collect(), log }
    }

    /// One event for each session, durable at the end.
    pub fn round<'a>(&self, payloads: impl Iterator<Item = &'a RawValue>) {
        self.runs
            .iter()
            .zip(payloads)
            .for_each(|(run, payload)| _ = run.custom("step", payload).unwrap());
        self.log.sync().unwrap();
    }

    pub fn finish(self) {
        self.runs.into_iter().for_each(|run| _ = run.finish().unwrap());
        self.log.sync().unwrap();
    }
}

/// `rounds` events in each of `sessions`, which end.
pub fn fill(log: &Log, sessions: Range<usize>, rounds: usize, payloads: &[Box<RawValue>]) {
    let (bulk, mut payloads) = (Bulk::new(log, sessions), payloads.iter().map(|it| &**it).cycle());
    (0..rounds).for_each(|_| bulk.round(&mut payloads));
    bulk.finish();
}

/// The call and its dispatch are durable, and then the response.
pub fn tool_step(run: &Run, call_id: &str, args: &RawValue, result: &RawValue) {
    run.dispatch(call_id, "search", args, Mode::default()).unwrap().respond(result).unwrap();
}

/// One session of tool steps, which was resumed `continuations` times along the way.
pub fn long_session(log: &Log, session: usize, steps: usize, continuations: usize) {
    let (args, results) = (super::payloads(200, 100), super::payloads(1024, 100));
    let mut run = start(log, session);
    for step in 0..steps {
        tool_step(&run, &format!("call_{step}"), &args[step % 100], &results[step % 100]);
        if continuations > 0 && (step + 1) % (steps / continuations) == 0 {
            drop(run);
            run = resume(log, &session_name(session));
        }
    }
    run.finish().unwrap();
}

pub fn resume(log: &Log, session: &str) -> Run {
    log.recover(&log.plan(session).unwrap().into(), ()).unwrap().resume().unwrap().0
}

pub fn payload_bytes(mut events: Events) -> usize {
    let mut bytes = 0;
    while let Some((_, event)) = events.next_event().unwrap() {
        if let Body::Custom { data, .. } = &event.body {
            bytes += super::look_at(data.text().as_bytes());
        }
    }
    bytes
}

pub fn read_all(reader: &Reader) -> usize {
    payload_bytes(reader.all_events(Position::START).unwrap())
}

/// Hands each line of an export to `sink`.
pub fn export(mut events: Events, mut sink: impl FnMut(&str)) {
    let mut line = String::new();
    while let Some((_, event)) = events.next_event().unwrap() {
        line.clear();
        event.write_json(&mut line);
        line.push('\n');
        sink(&line);
    }
}

/// Appends about 1.5 MB, nearly the most that an open has to scan, and leaves one run unfinished.
pub fn work_until_killed(log: &Log, first_session: usize, payloads: &[Box<RawValue>]) {
    fill(log, first_session..first_session + 50, 100, payloads);
    let run = start(log, first_session + 50);
    payloads[..100].iter().for_each(|payload| _ = run.custom("step", payload).unwrap());
}
