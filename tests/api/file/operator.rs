//! Operator actions on the files of an open log: rename, remove, replace and truncate.
#![cfg(unix)]

use std::fs;
use std::time::Duration;

use keelog::{Log, Position, Reader};

use super::support::*;
use crate::support::*;

fn count_sessions(path: std::path::PathBuf) -> u64 {
    Reader::open(path).unwrap().verify().unwrap().sessions
}

#[test]
fn a_writer_follows_its_renamed_directory_and_does_not_modify_a_new_log() {
    let test_dir = TestDir::new();
    let old_log = test_dir.open_with_small_segments();
    append_turn(&old_log, "deleted", "text");
    fs::rename(test_dir.log_path(), test_dir.join("renamed")).unwrap();
    let new_log = test_dir.open_with_small_segments();
    (0..30).for_each(|index| append_turn(&new_log, &format!("new{index}"), "text"));
    drop(new_log);
    let new_files = read_files(&test_dir.log_path());

    (0..20).for_each(|index| append_turn(&old_log, &format!("old{index}"), "text"));
    old_log.delete("deleted").and_then(|()| old_log.vacuum()).unwrap();
    old_log.reader().backup(test_dir.join("backup")).unwrap();
    old_log.close().unwrap();
    assert!(read_files(&test_dir.log_path()) == new_files);
    assert_eq!(
        ["log", "renamed", "backup"].map(|it| count_sessions(test_dir.join(it))),
        [30, 20, 20]
    );
}

#[test]
fn no_append_is_acknowledged_once_the_log_is_gone() {
    type Action = fn(&TestDir);
    let actions: [(Action, &str); 4] = [
        (|test_dir| fs::remove_dir_all(test_dir.log_path()).unwrap(), "Removed"),
        (|test_dir| fs::remove_file(get_segment_path(&test_dir.log_path(), 1)).unwrap(), "Removed"),
        (
            |test_dir| {
                fs::rename(get_segment_path(&test_dir.log_path(), 1), test_dir.join("moved"))
                    .unwrap()
            },
            "Removed",
        ),
        (
            |test_dir| {
                fs::copy(get_segment_path(&test_dir.log_path(), 1), test_dir.join("copy")).unwrap();
                fs::rename(test_dir.join("copy"), get_segment_path(&test_dir.log_path(), 1))
                    .unwrap();
            },
            "Replaced",
        ),
    ];
    for (action, expected) in actions {
        let test_dir = TestDir::new();
        let log = test_dir.open();
        append_message(&log, "s", 1).unwrap();
        let mut subscription = log.follow("s", 2);
        action(&test_dir);
        assert!(get_cause(append_message(&log, "s", 1)).starts_with(expected));
        assert!(get_cause(subscription.next().unwrap()).starts_with(expected));
    }
}

#[test]
fn no_append_is_acknowledged_once_the_segment_is_overwritten_in_place() {
    for source in ["another log", "an older copy", "an empty file"] {
        let (test_dir, other_dir) = (TestDir::new(), create_populated_log());
        let (log, path) = (test_dir.open(), get_segment_path(&test_dir.log_path(), 1));
        append_message(&log, "s", 1).unwrap();
        let bytes = match source {
            "another log" => fs::read(get_segment_path(&other_dir.log_path(), 1)).unwrap(),
            "an older copy" => fs::read(&path).unwrap(),
            _ => Vec::new(),
        };
        append_message(&log, "s", 1).unwrap();
        fs::write(&path, bytes).unwrap();
        std::thread::sleep(Duration::from_millis(100));
        assert_eq!(append_message(&log, "s", 1).unwrap_err().code(), "replaced", "{source}");
    }
}

#[test]
fn a_new_log_is_private_and_later_files_get_the_permissions_of_its_first_segment() {
    use std::os::unix::fs::PermissionsExt;
    let test_dir = TestDir::new();
    fs::create_dir(test_dir.log_path()).unwrap();
    let log = test_dir.open_with_small_segments();
    let get_mode = |number| {
        fs::metadata(get_segment_path(&test_dir.log_path(), number)).unwrap().permissions().mode()
            & 0o777
    };
    assert_eq!(get_mode(1), 0o600);
    fs::set_permissions(
        get_segment_path(&test_dir.log_path(), 1),
        fs::Permissions::from_mode(0o640),
    )
    .unwrap();
    append_turn(&log, "s", "text");
    log.delete("s").and_then(|()| log.vacuum()).unwrap();
    assert_eq!([1, 2].map(get_mode), [0o640; 2]);
}

#[test]
fn removing_the_lock_file_admits_no_second_writer() {
    let test_dir = TestDir::new();
    let log = test_dir.open();
    let lock_path = test_dir.log_path().join("lock");
    fs::remove_file(&lock_path).unwrap();
    let (_session, second) = (log.session("held").unwrap(), test_dir.open());
    assert!(second.session("held").is_err_and(|error| error.is_session_busy()));
    assert!(test_dir.open_reader().has_writer().unwrap());

    // Release 0.1.0 checks only the lock file, so the writer recreates and locks it.
    std::thread::sleep(Duration::from_millis(2));
    append_message(&log, "s", 1).unwrap();
    assert!(fs::File::open(&lock_path).unwrap().try_lock().is_err());
}

#[test]
fn a_writer_stops_if_release_0_1_0_opened_the_log_after_the_lock_file_was_removed() {
    for is_still_locked in [true, false] {
        let test_dir = TestDir::new();
        let log = test_dir.open();
        append_message(&log, "s", 1).unwrap();
        fs::remove_file(test_dir.log_path().join("lock")).unwrap();
        let other_lock = fs::File::create(test_dir.log_path().join("lock")).unwrap();
        if is_still_locked {
            other_lock.lock().unwrap();
        } else {
            let end = u64::from(log.reader().end().unwrap()) as u32 as usize;
            edit_file(&get_segment_path(&test_dir.log_path(), 1), |bytes| bytes[end] = 0xFA);
        }
        let before = fs::read(get_segment_path(&test_dir.log_path(), 1)).unwrap();
        std::thread::sleep(Duration::from_millis(2));
        let cause = get_cause(append_message(&log, "s", 1));
        assert!(cause.starts_with(if is_still_locked { "Locked" } else { "LockLost" }), "{cause}");
        assert!(fs::read(get_segment_path(&test_dir.log_path(), 1)).unwrap() == before);
    }
}

#[test]
fn a_reader_reports_that_its_log_was_removed_or_replaced() {
    type Action = fn(&TestDir);
    let actions: [(Action, &str); 5] = [
        (|test_dir| fs::remove_dir_all(test_dir.log_path()).unwrap(), "Removed"),
        (|test_dir| copy_directory(&test_dir.join("unrelated"), &test_dir.log_path()), "Replaced"),
        (|test_dir| copy_directory(&test_dir.join("older"), &test_dir.log_path()), "Replaced"),
        (|test_dir| copy_directory(&test_dir.join("diverged"), &test_dir.log_path()), "Replaced"),
        (
            |test_dir| {
                fs::rename(test_dir.log_path(), test_dir.join("renamed")).unwrap();
                copy_directory(&test_dir.join("renamed"), &test_dir.log_path());
            },
            "Replaced",
        ),
    ];
    for (index, (action, expected)) in actions.into_iter().enumerate() {
        let test_dir = TestDir::new();
        let write = |name, text| append_turn(&Log::open(test_dir.join(name)).unwrap().0, "s", text);
        write("log", "first");
        ["older", "diverged"]
            .iter()
            .for_each(|name| copy_directory(&test_dir.log_path(), &test_dir.join(name)));
        write("log", "second");
        ["diverged", "diverged", "unrelated"].into_iter().for_each(|name| write(name, "others"));
        let reader = test_dir.open_reader();
        action(&test_dir);
        assert!(get_cause(reader.refresh()).starts_with(expected), "{index}");
    }
}

#[test]
fn a_reader_follows_its_renamed_directory() {
    let test_dir = TestDir::new();
    let log = test_dir.open_with_small_segments();
    let reader = test_dir.open_reader();
    fs::rename(test_dir.log_path(), test_dir.join("renamed")).unwrap();
    (0..20).for_each(|_| append_turn(&log, "s", "text"));
    reader.refresh().unwrap();
    assert_eq!(read_events(&reader, "s").len(), 140);
}

#[test]
fn a_read_of_a_removed_log_is_not_reported_as_damage() {
    let test_dir = TestDir::new();
    (0..20).for_each(|_| append_turn(&test_dir.open_with_small_segments(), "s", "text"));
    let reader = test_dir.open_reader();
    fs::remove_dir_all(test_dir.log_path()).unwrap();
    assert!(get_cause(reader.history("s")).starts_with("Removed"));
}

#[cfg(target_os = "linux")]
#[test]
fn truncating_a_mapped_segment_gives_an_error_and_no_signal() {
    for len in [0, 5000, 300_000] {
        let test_dir = TestDir::new();
        let log = test_dir.open().buffered();
        (0..3000).for_each(|_| _ = append_message(&log, "s", 1000).unwrap());
        let reader = log.reader();
        assert_eq!(reader.history("s").unwrap().len(), 3000);
        let mut paused = [reader.events("s", 1), reader.all_events(Position::START)]
            .map(|events| events.unwrap().into_iter());
        let mut subscription = log.follow("s", 1);
        paused.iter_mut().for_each(|events| assert!(events.nth(200).unwrap().is_ok()));
        assert!(subscription.nth(200).unwrap().is_ok());

        let file = fs::File::options()
            .write(true)
            .open(get_segment_path(&test_dir.log_path(), 2))
            .unwrap();
        file.set_len(len).unwrap();
        assert!(reader.history("s").unwrap_err().is_damage());
        assert!(reader.verify().unwrap_err().is_damage());
        assert!(subscription.find_map(Result::err).unwrap().is_damage());
        for mut events in paused {
            assert!(events.find_map(Result::err).unwrap().is_damage());
        }
    }
}
