//! The bytes that a vacuum removes and keeps.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use keelog::{Body, Event, Json, Options, Reader};

use super::support::*;
use crate::support::*;

#[test]
fn after_a_vacuum_no_byte_of_a_deleted_session_is_left() {
    let test_dir = TestDir::new();
    let log = test_dir.open_with_small_segments();
    (0..20).for_each(|n| {
        append_turn(&log, ["SECRET-name", "kept"][n % 2], ["SECRET text", "text"][n % 2])
    });
    // A vacuum with something to remove starts a new segment, which has space for a torn tail.
    append_turn(&log, "removed", "text");
    log.delete("removed").and_then(|()| log.vacuum()).unwrap();
    drop(log);
    let torn =
        get_segment_path(&test_dir.log_path(), test_dir.open_reader().verify().unwrap().segments);
    edit_file(&torn, |bytes| bytes[8000..8006].copy_from_slice(b"SECRET"));

    let log = test_dir.open_with_small_segments();
    log.delete("SECRET-name").unwrap();
    let (before, plan) = (export_events(&log.reader()), log.plan("kept").unwrap());
    assert_eq!(before.len(), 70);
    assert!(log.vacuum().unwrap().bytes_removed > 5000);
    assert_eq!(find_text(&test_dir.log_path(), "SECRET"), None);
    assert_eq!(log.vacuum().unwrap().bytes_removed, 0);
    drop(log);
    assert_eq!(
        (export_events(&test_dir.open_reader()), test_dir.open_reader().plan("kept").unwrap()),
        (before, plan)
    );
    assert_eq!(test_dir.open_reader().verify().unwrap().sessions, 1);
}

#[test]
fn vacuum_runs_concurrently_with_appends_readers_and_backups() {
    let test_dir = create_populated_log();
    let (log, is_done) = (test_dir.open_with_small_segments(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..200)
                .take_while(|_| !is_done.load(SeqCst))
                .for_each(|_| append_turn(&log, "a", "more"))
        });
        scope.spawn(|| {
            for round in (0..).take_while(|_| !is_done.load(SeqCst)) {
                let reader = test_dir.open_reader();
                let deleted_count = export_events(&reader)
                    .into_iter()
                    .filter(|it| it.1.contains("deleted"))
                    .count();
                assert_eq!(deleted_count % 40, 0, "a session is fully present or absent");
                assert_eq!(read_events(&reader, "b").len(), 70);
                reader.verify().unwrap();
                let copy = test_dir.join(&format!("copy{round}"));
                reader.backup(&copy).unwrap();
                Reader::open(copy).unwrap().verify().unwrap();
            }
        });
        for round in 0..15 {
            let (name, content) = (format!("deleted{round}"), Json::string(&"x".repeat(200)));
            log.append(vec![Event::new(&*name, "r", Body::Thinking { content }); 40]).unwrap();
            log.delete(&name).unwrap();
            log.vacuum().unwrap();
        }
        is_done.store(true, SeqCst);
    });
    assert_eq!(find_text(&test_dir.log_path(), "deleted"), None);
}

#[test]
fn vacuum_keeps_only_the_deleted_events_that_a_fork_inherits() {
    let test_dir = TestDir::new();
    let log = test_dir.open_with_small_segments();
    append_turn(&log, "parent", "first generation");
    log.delete("parent").unwrap();
    append_turn(&log, "parent", "inherited");
    log.fork("parent", "child", None).unwrap();
    append_turn(&log, "parent", "not inherited");
    append_turn(&log, "child", "also inherited");
    log.fork("child", "grandchild", None).unwrap();
    let plan = log.plan("grandchild").unwrap();
    ["parent", "child"].iter().for_each(|name| log.delete(name).unwrap());
    assert_eq!(log.vacuum().unwrap().kept_for_forks, ["child", "parent"]);
    let is_absent = |text| find_text(&test_dir.log_path(), text).is_none();
    assert!(["first generation", "not inherited"].into_iter().all(is_absent));
    assert_eq!(test_dir.open_reader().plan("grandchild").unwrap(), plan);
    assert_eq!(test_dir.open_reader().verify().unwrap().sessions, 1);

    log.delete("grandchild").unwrap();
    log.vacuum().unwrap();
    assert!(["parent", "child", "inherited"].into_iter().all(is_absent));
    append_turn(&log, "parent", "third generation");
}

#[test]
fn a_reader_opened_before_a_vacuum_reads_the_vacuumed_log() {
    let test_dir = TestDir::new();
    let log = test_dir.open_with_small_segments();
    (0..10).for_each(|n| append_turn(&log, ["kept", "gone"][n % 2], "text"));
    let [exporter, verifier] = [test_dir.open_reader(), test_dir.open_reader()];
    log.delete("gone").and_then(|()| log.vacuum()).unwrap();
    append_turn(&log, "kept", "later");
    assert_eq!(export_events(&exporter), export_events(&log.reader()));
    assert_eq!(verifier.verify().unwrap().events, 42);
}

#[test]
fn a_vacuum_removes_a_torn_tail_from_a_segment_that_loses_nothing_else() {
    let test_dir = TestDir::new();
    append_turn(&test_dir.open(), "s", "text");
    edit_file(&get_segment_path(&test_dir.log_path(), 1), |bytes| {
        bytes[9000..9006].copy_from_slice(b"SECRET")
    });
    test_dir.open().vacuum().unwrap();
    assert_eq!(find_text(&test_dir.log_path(), "SECRET"), None);
}

#[test]
fn a_progress_callback_can_close_the_log_or_vacuum_it() {
    for is_closing in [true, false] {
        let test_dir = TestDir::new();
        let log = test_dir.open_with_small_segments();
        (0..30).for_each(|index| append_turn(&log, ["kept", "deleted"][index % 2], "text"));
        log.delete("deleted").unwrap();
        let handle = log.clone();
        let vacuumed = log.vacuum_with_progress(move |_, _| match is_closing {
            true => handle.close().unwrap(),
            false => _ = handle.vacuum().unwrap(),
        });
        if is_closing {
            assert_eq!(get_cause(vacuumed), "Closed");
            test_dir.open().vacuum().unwrap();
        } else {
            assert!(vacuumed.unwrap().bytes_removed > 0);
        }
        assert_eq!(find_text(&test_dir.log_path(), "deleted"), None);
        assert_eq!(test_dir.open_reader().verify().unwrap().events, 105);
    }
}

#[cfg(unix)]
#[test]
fn a_vacuum_never_grows_the_log() {
    use std::os::unix::fs::MetadataExt;

    let test_dir = TestDir::new();
    let count_blocks = || -> u64 {
        let entries = fs::read_dir(test_dir.log_path()).unwrap();
        entries.map(|entry| entry.unwrap().metadata().unwrap().blocks()).sum()
    };
    let log = test_dir.open();
    (0..40).for_each(|index| append_turn(&log, &format!("s{index}"), "text"));
    log.close().unwrap();
    for index in 0..40 {
        let log = Options::new().open(test_dir.log_path()).unwrap().0;
        match index % 4 {
            0 => append_turn(&log, "appended", "text"),
            1 => {}
            _ => log.delete(&format!("s{index}")).unwrap(),
        }
        let before = count_blocks();
        log.vacuum().unwrap();
        assert!(count_blocks() <= before, "round {index}");
    }
    assert!(count_blocks() * 512 < 400 << 10);
    let before = read_files(&test_dir.log_path());
    test_dir.open().vacuum().unwrap();
    assert!(
        read_files(&test_dir.log_path()) == before,
        "a vacuum with nothing to remove writes nothing"
    );
}
