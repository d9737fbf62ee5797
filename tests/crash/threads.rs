//! Real threads, including keelog's own, on the simulated disk. Their schedule does not depend on a
//! seed.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use keelog::testkit::{Crash, SimDisk};
use keelog::{Error, Event, Log, Position, Reader};

use crate::fixtures::{create_disk_per_write_path, small_segment_options};
use crate::sim::LOG;
use crate::sim::check::build_message;

fn read_all_events(reader: &Reader) -> Vec<Event<'static>> {
    reader.all_events(Position::START).unwrap().to_vec().unwrap()
}

/// Appends batches of two, and returns the step by which each was acknowledged.
fn append_batches(disk: &SimDisk, log: &Log, writer: usize) -> Vec<u64> {
    let append = |index: usize| {
        let batch = [(); 2].map(|()| build_message(&writer.to_string(), &"x".repeat(index * 10)));
        match writer % 3 {
            0 => drop(log.append(batch).unwrap()),
            1 => log.buffered().append(batch).and_then(|_| log.sync()).unwrap(),
            // An awaited append is written by the commit thread.
            _ => drop(futures_lite::future::block_on(log.queue(&mut { batch }).unwrap()).unwrap()),
        }
        disk.steps()
    };
    (0..25).map(append).collect()
}

#[test]
fn a_crash_with_concurrent_writers_keeps_every_acknowledged_batch() {
    for disk in create_disk_per_write_path().map(|disk| disk.with_threads(true)) {
        let log = small_segment_options(&disk).checkpoint_bytes(6000).open(LOG).unwrap().0;
        let (acknowledged, halted) = disk.record(|| {
            thread::scope(|scope| {
                let (disk, log) = (&disk, &log);
                let writers =
                    [0, 1, 2, 3, 4, 5].map(|it| scope.spawn(move || append_batches(disk, log, it)));
                writers.map(|writer| writer.join().unwrap())
            })
        });
        let written = read_all_events(&log.reader());
        for (halted, seed) in halted.iter().flat_map(|it| [(it, 0), (it, 1), (it, 2)]) {
            let crashed = halted.after(Crash::PowerCut, seed).with_threads(false);
            let reader = crashed.options().open_reader(LOG).unwrap();
            let found = read_all_events(&reader);
            assert!(written.starts_with(&found) && !reader.has_gap().unwrap());
            for (writer, steps) in acknowledged.iter().enumerate() {
                let acknowledged_count =
                    steps.iter().filter(|step| **step <= halted.steps()).count();
                let kept = reader.session(&writer.to_string()).unwrap().map_or(0, |it| it.events);
                assert!(kept >= 2 * acknowledged_count as u64 && kept.is_multiple_of(2));
            }
        }
    }
}

#[test]
fn readers_see_no_damage_during_rotation_checkpoints_and_vacuum() {
    let disk = SimDisk::new(0).with_threads(true);
    let log = small_segment_options(&disk).checkpoint_bytes(3000).open(LOG).unwrap().0;
    log.append([build_message("kept", "first")]).unwrap();
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        for reopens in [true, false] {
            let (disk, is_done) = (&disk, &is_done);
            scope.spawn(move || {
                let (mut reader, mut seen) = (disk.options().open_reader(LOG).unwrap(), Vec::new());
                while !is_done.load(SeqCst) {
                    match reopens {
                        true => reader = disk.options().open_reader(LOG).unwrap(),
                        false => reader.refresh().unwrap(),
                    }
                    assert!(!reader.recovery().unwrap().has_gap());
                    let kept = reader.events("kept", 1).unwrap().to_vec().unwrap();
                    assert!(kept.starts_with(&seen));
                    let mut streamed = read_all_events(&reader);
                    streamed.retain(|event| event.session == "kept");
                    assert!(streamed.starts_with(&kept));
                    let history = reader.history("deleted");
                    assert!(matches!(history, Ok(_) | Err(Error::NoSuchSession(_))), "{history:?}");
                    seen = kept;
                }
            });
        }
        let vacuums = scope.spawn(|| (0..20).for_each(|_| drop(log.vacuum().unwrap())));
        let appends = scope.spawn(|| {
            for index in 0..300 {
                log.append(["kept", "deleted"].map(|it| build_message(it, &"x".repeat(200))))
                    .unwrap();
                if index % 10 == 9 {
                    log.delete("deleted").unwrap();
                }
                if index % 50 == 49 {
                    log.vacuum().unwrap();
                }
            }
        });
        let ended = [vacuums.join(), appends.join()];
        is_done.store(true, SeqCst);
        assert!(ended.iter().all(Result::is_ok));
    });
    assert_eq!(read_all_events(&log.reader()).len(), 301);
}
