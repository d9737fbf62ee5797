//! Index checkpoints, and that no query result depends on the state of the index.

use std::fs;

use keelog::testkit::{Crash, SimDisk};
use keelog::{Body, Event, Json, Log, Options, Reader, SessionInfo};

use super::support::*;
use crate::support::*;

fn query_all(reader: &Reader) -> (Vec<SessionInfo>, Vec<Vec<Event<'static>>>, keelog::Recovery) {
    let sessions = reader.sessions().unwrap();
    let all = sessions.iter().map(|it| read_events(reader, &it.name)).collect();
    (sessions, all, reader.recovery().unwrap())
}

fn open_without_index(test_dir: &TestDir) -> Reader {
    let copy_path = test_dir.join("bare");
    let _ = fs::remove_dir_all(&copy_path);
    copy_directory(&test_dir.log_path(), &copy_path);
    fs::remove_file(copy_path.join("index.redb")).unwrap();
    Reader::open(copy_path).unwrap()
}

#[test]
fn each_checkpoint_builds_on_the_one_before() {
    let test_dir = TestDir::new();
    let steps: [fn(&Log); 9] = [
        |log| append_turn(log, "first", "1"),
        |log| (0..60).for_each(|_| append_turn(log, "reused", "old")),
        |log| drop(start_run(log, "interrupted")),
        |log| drop(log.fork("first", "fork", Some(2)).unwrap()),
        |log| ["first", "fork"].iter().for_each(|name| append_turn(log, name, "2")),
        |log| {
            let recovering = log.recover(&log.plan("interrupted").unwrap().into(), ()).unwrap();
            recovering.resume().unwrap().0.finish().unwrap();
        },
        |log| log.delete("reused").unwrap(),
        |log| append_turn(log, "reused", "new"),
        |log| (0..60).for_each(|_| append_turn(log, "reused", "new")),
    ];
    for step in steps {
        step(&Options::new().checkpoint_bytes(1).open(test_dir.log_path()).unwrap().0);
        assert!(query_all(&test_dir.open_reader()) == query_all(&open_without_index(&test_dir)));
        test_dir.open_reader().verify().unwrap();
    }
    let names = test_dir.open_reader().sessions().unwrap().into_iter().map(|it| it.name);
    assert_eq!(Vec::from_iter(names), ["first", "interrupted", "fork", "reused"]);
}

#[test]
fn checkpoints_follow_checkpoint_bytes_and_open_skips_indexed_records() {
    for is_reopened in [false, true] {
        let mut disk = SimDisk::new(1);
        let open = |disk: &SimDisk| {
            disk.options().segment_bytes(16 << 10).checkpoint_bytes(20_000).open("/log").unwrap().0
        };
        let mut log = open(&disk);
        let (mut sums, mut checkpoints) = (Vec::new(), 0);
        for number in 0..110 {
            let content = Json::string(&"x".repeat(1000));
            log.import([Event::new(format!("s{number}"), "r", Body::UserMessage { content })])
                .unwrap();
            log.delete(&format!("s{number}")).unwrap();
            let now = disk.read("/log/index.sums").unwrap();
            checkpoints += usize::from(std::mem::replace(&mut sums, now) != sums);
            if is_reopened {
                disk = disk.after(Crash::Kill, 0);
                log = open(&disk);
            }
        }
        assert_eq!(checkpoints, 5);
        let killed = disk.after(Crash::Kill, 0);
        killed.flip_bit("/log/0000000002.seg", 5000 * 8).unwrap();
        assert!(open(&killed).reader().verify().unwrap_err().is_damage());
    }
}

#[test]
fn the_index_of_a_diverged_copy_is_rejected() {
    let (test_dir, other) = (TestDir::new(), TestDir::new());
    append_turn(&test_dir.open(), "shared", "text");
    copy_directory(&test_dir.log_path(), &other.log_path());
    // The events have equal sizes, so each log has a checkpoint marker at the offset that the
    // other's index records.
    for (test_dir, name) in [(&test_dir, "a"), (&other, "b")] {
        let log = Options::new().checkpoint_bytes(1000).open(test_dir.log_path()).unwrap().0;
        let content = Json::string(&"x".repeat(900));
        log.append([Event::new(name, "r", Body::UserMessage { content })]).unwrap();
        log.vacuum().unwrap();
    }
    for name in ["index.redb", "index.sums"] {
        fs::copy(other.log_path().join(name), test_dir.log_path().join(name)).unwrap();
    }
    assert!(query_all(&test_dir.open_reader()) == query_all(&open_without_index(&test_dir)));
}

#[test]
fn an_index_that_is_corrupted_while_in_use_is_rebuilt() {
    let test_dir = TestDir::new();
    let log = test_dir.open().buffered();
    (0..600).for_each(|n| _ = start_run(&log, &format!("{n:0100}")).finish().unwrap());
    drop(log);
    let expected = query_all(&test_dir.open_reader());
    let (reader, log) = (test_dir.open_reader(), test_dir.open());
    edit_file(&test_dir.log_path().join("index.redb"), |bytes| bytes.fill(7));
    assert!(query_all(&reader) == expected);
    assert!(query_all(&log.reader()) == expected);
}

#[test]
fn concurrent_queries_on_a_corrupt_index_all_succeed() {
    let test_dir = TestDir::new();
    let (log, names) =
        (test_dir.open().buffered(), Vec::from_iter((0..600).map(|n| format!("{n:0100}"))));
    names.iter().for_each(|name| _ = start_run(&log, name).finish().unwrap());
    drop(log);
    // Corrupts only the leaf page that contains this name, which `open` does not read.
    edit_file(&test_dir.log_path().join("index.redb"), |bytes| {
        let found = Vec::from_iter(memchr::memmem::find_iter(bytes, &names[300]));
        assert!(!found.is_empty());
        found.into_iter().for_each(|at| bytes[at] ^= 1);
    });
    for _ in 0..100 {
        let (reader, barrier) = (test_dir.open_reader(), std::sync::Barrier::new(16));
        let query = || {
            barrier.wait();
            assert_eq!(reader.session(&names[300]).unwrap().unwrap().events, 3);
        };
        std::thread::scope(|scope| (0..16).for_each(|_| _ = scope.spawn(query)));
    }
}

#[test]
fn no_state_of_the_index_changes_a_query_result() {
    let test_dir = TestDir::new();
    let write = |path, text| {
        let log = small_segment_options().open(path).unwrap().0;
        (0..60).for_each(|n| append_turn(&log, &format!("s{}", n % 7), text));
        drop(start_run(&log, text));
    };
    write(test_dir.log_path(), "first");
    ["stale", "diverged"]
        .iter()
        .for_each(|name| copy_directory(&test_dir.log_path(), &test_dir.join(name)));
    write(test_dir.join("diverged"), "other");
    write(test_dir.join("foreign"), "first");
    write(test_dir.log_path(), "later");
    let query_plans = |reader: Reader| {
        let plans: Vec<_> =
            reader.sessions().unwrap().iter().map(|it| reader.plan(&it.name).unwrap()).collect();
        (plans, reader.recovery().unwrap(), export_events(&reader), reader.verify().unwrap().events)
    };
    let expected = query_plans(test_dir.open_reader());
    let check = |corrupt: &dyn Fn(&std::path::Path)| {
        let trial = TestDir::new();
        copy_directory(&test_dir.log_path(), &trial.log_path());
        corrupt(&trial.log_path());
        assert!(query_plans(trial.open_reader()) == expected);
        assert!(query_plans(trial.open().reader()) == expected);
        assert!(query_plans(trial.open_reader()) == expected);
    };
    for names in [&["index.redb"][..], &["index.sums"], &["index.redb", "index.sums"]] {
        check(&|dir| names.iter().for_each(|name| fs::remove_file(dir.join(name)).unwrap()));
        check(&|dir| {
            names.iter().for_each(|name| edit_file(&dir.join(name), |bytes| bytes.truncate(4100)))
        });
        for other in ["stale", "diverged", "foreign"] {
            check(&|dir| {
                names.iter().for_each(|name| {
                    _ = fs::copy(test_dir.join(other).join(name), dir.join(name)).unwrap()
                })
            });
        }
    }
    for page in
        0..fs::metadata(test_dir.log_path().join("index.redb")).unwrap().len() as usize / 4096
    {
        check(&|dir| edit_file(&dir.join("index.redb"), |bytes| bytes[page * 4096 + 2] ^= 0x10));
    }
}
