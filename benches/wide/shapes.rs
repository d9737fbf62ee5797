//! The inputs. Each has a session `session-0000` whose last run is unfinished and not blocked,
//! and at least one other, for vacuum to remove.

use keelog::{Log, Mode};

use crate::support::load::{self, start};
use crate::support::payloads;

pub struct Shape {
    pub name: &'static str,
    /// Takes a scale of 1 or 10.
    pub build: fn(&Log, usize),
    /// Syncs are slow, so this percentage of the events is appended with one each.
    pub durable_percent: usize,
}

const fn shape(name: &'static str, durable_percent: usize, build: fn(&Log, usize)) -> Shape {
    Shape { name, build, durable_percent }
}

pub const ALL: [Shape; 8] = [
    shape("500,000 events of 50 B", 1, |log, scale| messages(log, 50, 50_000 * scale)),
    shape("30,000 events of 4 KiB", 10, |log, scale| messages(log, 4 << 10, 3000 * scale)),
    shape("200 events of 1 MiB", 100, |log, scale| messages(log, 1 << 20, 20 * scale)),
    shape("10 events of 50 MiB", 100, |log, scale| sessions(log, 50 << 20, scale)),
    shape("100,000 sessions", 1, |log, scale| sessions(log, 300, 10_000 * scale)),
    shape("1,000 interrupted sessions", 10, interrupted),
    shape("1,000 continuations", 50, continuations),
    shape("1,000 open calls", 100, open_calls),
];

fn messages(log: &Log, bytes: usize, count: usize) {
    let (run, other) = (start(log, 0), start(log, 1));
    for (number, payload) in payloads(bytes, 20).iter().cycle().take(count).enumerate() {
        if number % 4 == 0 { &other } else { &run }.user_message(payload).unwrap();
    }
    other.finish().unwrap();
}

fn sessions(log: &Log, bytes: usize, count: usize) {
    let payload = &payloads(bytes, 1)[0];
    start(log, 0).user_message(payload).unwrap();
    start(log, count).finish().unwrap();
    for run in (1..count).map(|session| start(log, session)) {
        run.user_message(payload).unwrap();
        run.finish().unwrap();
    }
}

fn interrupted(log: &Log, scale: usize) {
    let payloads = payloads(500, 20);
    start(log, 0).user_message("Hello").unwrap();
    for run in (1..100 * scale).map(|session| start(log, session)) {
        payloads.iter().for_each(|it| _ = run.user_message(it).unwrap());
        drop(run.dispatch("call_0", "pay", &payloads[0], Mode::default()).unwrap());
    }
}

fn continuations(log: &Log, scale: usize) {
    start(log, 1).finish().unwrap();
    load::long_session(log, 0, 200 * scale, 100 * scale);
    start(log, 0).user_message("Hello").unwrap();
}

fn open_calls(log: &Log, scale: usize) {
    let (args, waiting, running) = (&payloads(200, 1)[0], start(log, 0), start(log, 1));
    waiting.user_message("Hello").unwrap();
    for call_id in (0..100 * scale).map(|number| format!("call_{number}")) {
        drop(waiting.tool_call(&call_id, "pay", args).unwrap());
        drop(running.dispatch(&call_id, "pay", args, Mode::default()).unwrap());
    }
}
