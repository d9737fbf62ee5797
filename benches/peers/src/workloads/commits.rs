//! W1 and W2: each event is durable before its writer goes on.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use serde_json::value::RawValue;

use super::medians;
use crate::report::{Report, Unit};
use crate::stores::{Appender, Contender, EVENT_BYTES};
use crate::support::floor::{GroupFloor, WriteFloor};
use crate::support::{payloads, scratch, timed};

/// How many turns each contender takes, and for how long. A lone writer's are short, so that the
/// disk's drift cancels out; a crowd needs time to get going.
fn turns(threads: usize) -> (usize, Duration) {
    if threads == 1 { (400, Duration::from_millis(10)) } else { (40, Duration::from_millis(50)) }
}

/// Returns how long the turn took, and adds each append's latency.
fn turn(appenders: &mut [Appender<'_>], events: &[Box<RawValue>], latencies: &mut Vec<f32>) -> f64 {
    let (ready, length) = (&Barrier::new(appenders.len()), turns(appenders.len()).1);
    let spans: Vec<_> = std::thread::scope(|scope| {
        let write = |append: &mut Appender<'_>| {
            let (mut own, skip) = (Vec::with_capacity(1024), fastrand::usize(..events.len()));
            ready.wait();
            let start = Instant::now();
            let mut before = start;
            for event in events[skip..].iter().chain(events.iter().cycle()) {
                append(event);
                let now = Instant::now();
                own.push((now - std::mem::replace(&mut before, now)).as_secs_f32());
                if now - start >= length {
                    break;
                }
            }
            (start, before, own)
        };
        let (own, others) = appenders.split_first_mut().unwrap();
        let threads: Vec<_> =
            others.iter_mut().map(|append| scope.spawn(move || write(append))).collect();
        [write(own)].into_iter().chain(threads.into_iter().map(|it| it.join().unwrap())).collect()
    });
    latencies.extend(spans.iter().flat_map(|span| &span.2));
    (spans.iter().map(|span| span.1).max().unwrap()
        - spans.iter().map(|span| span.0).min().unwrap())
    .as_secs_f64()
}

/// A little more than a contender will write, by a trial, so that it can preallocate just that.
fn expected_bytes(contender: &Contender, threads: usize, events: &[Box<RawValue>]) -> u64 {
    const TRIAL_TURNS: usize = 4;
    let (dir, mut latencies) = (scratch(), Vec::new());
    let store = (contender.open)(dir.path(), 16 << 20);
    let mut appenders = Vec::from_iter((0..threads).map(|session| store.appender(session)));
    (0..TRIAL_TURNS).for_each(|_| _ = turn(&mut appenders, events, &mut latencies));
    let appends = latencies.len() * turns(threads).0 / TRIAL_TURNS;
    (appends * EVENT_BYTES * 3 / 2).next_multiple_of(1 << 20) as u64
}

/// Each one's rate, p99 and worst stall. Opening and closing count, except for the floor.
fn measure(contenders: &[Contender], threads: usize) -> [Vec<f64>; 3] {
    let (events, dirs) =
        (payloads(EVENT_BYTES, 10_000), Vec::from_iter((0..=contenders.len()).map(|_| scratch())));
    let opened = contenders.iter().zip(&dirs).map(|(it, dir)| {
        let bytes = expected_bytes(it, threads, &events);
        timed(|| (it.open)(dir.path(), bytes))
    });
    let (mut seconds, stores): (Vec<f64>, Vec<_>) = opened.unzip();
    let floor_path = dirs[contenders.len()].path().join("floor");
    let group = (threads > 1).then(|| GroupFloor::new(&floor_path, threads));
    let mut appenders: Vec<Vec<_>> =
        stores.iter().map(|it| (0..threads).map(|n| it.appender(n)).collect()).collect();
    if let Some(floor) = &group {
        let append = |event: &RawValue| floor.append(event.get().as_bytes());
        appenders.push((0..threads).map(|_| Box::new(append) as Appender<'_>).collect());
    } else {
        let mut floor = WriteFloor::new(&floor_path);
        appenders.push(vec![Box::new(move |event| floor.append(event.get().as_bytes()))]);
    }
    seconds.push(0.0);

    let (mut latencies, mut order) =
        (vec![Vec::new(); appenders.len()], Vec::from_iter(0..appenders.len()));
    for _ in 0..turns(threads).0 {
        fastrand::shuffle(&mut order);
        order
            .iter()
            .for_each(|&it| seconds[it] += turn(&mut appenders[it], &events, &mut latencies[it]));
    }
    drop(appenders);
    stores
        .into_iter()
        .zip(&mut seconds)
        .for_each(|(store, seconds)| *seconds += timed(|| drop(store)).0);

    latencies.iter_mut().for_each(|it| it.sort_by(f32::total_cmp));
    let quantile = |q: f64| {
        latencies.iter().map(|it| it[((it.len() - 1) as f64 * q) as usize].into()).collect()
    };
    [
        latencies.iter().zip(seconds).map(|(it, seconds)| it.len() as f64 / seconds).collect(),
        quantile(0.99),
        quantile(1.0),
    ]
}

pub fn run(contenders: &[Contender], threads: usize, repeats: usize, report: &mut Report) {
    let rounds: Vec<_> = (0..repeats).map(|_| measure(contenders, threads)).collect();
    let figures = |index: usize, unit| {
        let names = contenders.iter().map(|it| it.name).chain(["floor"]);
        medians(unit, names, &Vec::from_iter(rounds.iter().map(|round| round[index].clone())))
    };
    let rates = figures(0, Unit::PerSecond);
    match threads {
        1 => report.row(
            "W1 one writer",
            &rates,
            &[rates.against_peers(1.0), rates.against_floor(0.9)],
        ),
        _ => report.row(&format!("W2 {threads} threads"), &rates, &[rates.against_peers(2.0)]),
    }
    report.row("… p99", &figures(1, Unit::Seconds), &[]);
    report.row("… worst stall", &figures(2, Unit::Seconds), &[]);
}
