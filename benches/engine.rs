//! keelog beside the hardware's floors. `benches/peers` adds other engines.
#![allow(missing_docs)]

mod support;

use std::path::Path;
use std::time::Instant;

use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use keelog::{Digest, Log};
use support::floor::{WriteFloor, checksum_file};
use support::{load, payloads, scratch};

fn open(dir: &Path) -> Log {
    Log::open(dir.join("log")).unwrap().0
}

fn writers(criterion: &mut Criterion) {
    let (dir, events) = (scratch(), payloads(256, 1000));
    let (log, mut floor) = (open(dir.path()), WriteFloor::new(&dir.path().join("floor")));
    let runs: Vec<_> = (0..64).map(|session| load::start(&log, session)).collect();
    let mut next = events.iter().cycle();

    let mut group = criterion.benchmark_group("W1 one writer");
    group.throughput(Throughput::Elements(1));
    group.bench_function("floor", |it| {
        it.iter(|| floor.append(next.next().unwrap().get().as_bytes()))
    });
    group.bench_function("keelog", |it| it.iter(|| runs[0].custom("step", next.next()).unwrap()));
    group.finish();

    let mut group = criterion.benchmark_group("W2 many writers");
    for threads in [16, 64] {
        group.throughput(Throughput::Elements(threads as u64));
        group.bench_function(format!("{threads} threads"), |it| {
            it.iter_custom(|count| {
                let start = Instant::now();
                std::thread::scope(|scope| {
                    for run in &runs[..threads] {
                        let events = events.iter().cycle().take(count as usize);
                        scope.spawn(|| {
                            events.for_each(|event| _ = run.custom("step", event).unwrap())
                        });
                    }
                });
                start.elapsed()
            });
        });
    }
    group.finish();

    let (args, result, mut steps) = (&payloads(200, 1)[0], &payloads(1024, 1)[0], 0..);
    let mut group = criterion.benchmark_group("W7 tool step");
    group.bench_function("floor", |it| {
        it.iter(|| [args, result].map(|json| floor.append(json.get().as_bytes())))
    });
    group.bench_function("keelog", |it| {
        it.iter(|| {
            load::tool_step(&runs[1], &format!("call_{}", steps.next().unwrap()), args, result)
        })
    });
}

fn million_events(criterion: &mut Criterion) {
    let (dir, events) = (scratch(), payloads(256, 10_000));
    load::fill(&open(dir.path()), 0..1000, 1000, &events);
    let (log, plain) = (open(dir.path()), dir.path().join("plain"));
    std::fs::write(
        &plain,
        events.iter().cycle().take(1_000_000).map(|it| it.get()).collect::<String>(),
    )
    .unwrap();

    let mut group = criterion.benchmark_group("W5 read 1M events");
    group.sample_size(10).throughput(Throughput::Elements(1_000_000));
    group.bench_function("floor", |it| it.iter(|| checksum_file(&plain, 256)));
    group.bench_function("keelog", |it| it.iter(|| load::read_all(&log.reader())));
    group.finish();

    // The files of a log that is still open are what a kill leaves. Only the newest can change.
    load::work_until_killed(&log, 1000, &events);
    let killed = || {
        let copy = scratch();
        let newest = format!("{:010}.seg", u64::from(log.reader().end().unwrap()) >> 32);
        for file in std::fs::read_dir(dir.path().join("log")).unwrap().flatten() {
            let (from, to) = (file.path(), copy.path().join(file.file_name()));
            if from.extension().is_some_and(|it| it == "seg") && file.file_name() != *newest {
                std::fs::hard_link(from, to).unwrap();
            } else {
                let mut cp = std::process::Command::new("cp");
                assert!(cp.arg("--sparse=always").args([&from, &to]).status().unwrap().success());
                std::fs::File::open(to).unwrap().sync_all().unwrap();
            }
        }
        copy
    };
    let mut group = criterion.benchmark_group("W4 reopen after a kill");
    group.sample_size(10).warm_up_time(std::time::Duration::from_millis(200));
    group.bench_function("keelog", |it| {
        it.iter_batched(
            killed,
            |copy| (Log::open(copy.path()).unwrap(), copy),
            BatchSize::PerIteration,
        );
    });
}

fn plan(criterion: &mut Criterion) {
    let dir = scratch();
    let (log, name, mut export) = (open(dir.path()), load::session_name(0), String::new());
    load::long_session(&log, 0, 10_000, 0);
    load::export(log.reader().events(&name, 1).unwrap(), |line| export += line);

    let mut group = criterion.benchmark_group("W8 plan 10,000 steps");
    group.sample_size(20);
    group.bench_function("floor", |it| it.iter(|| Digest::of(&export)));
    group.bench_function("keelog", |it| it.iter(|| log.plan(&name).unwrap()));
}

criterion_group!(benches, writers, million_events, plan);
criterion_main!(benches);
