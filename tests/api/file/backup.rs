//! Backups, and when they have a gap.

use keelog::{Error, Log, StorageError, Tail};

use super::support::*;
use crate::support::*;

#[test]
fn a_backup_has_a_gap_unless_its_source_was_closed() {
    let test_dir = create_populated_log();
    assert!(!test_dir.open_reader().backup(test_dir.join("closed")).unwrap().has_gap);
    let (copy, recovery) = Log::open(test_dir.join("closed")).unwrap();
    assert_eq!(
        (export_events(&copy.reader()), recovery.has_gap()),
        (export_events(&test_dir.open_reader()), false)
    );
    assert!(matches!(
        test_dir.open_reader().backup(test_dir.join("closed")),
        Err(Error::Storage(StorageError::AlreadyExists(_)))
    ));

    let log = test_dir.open().buffered();
    let _waiting = start_run(&log, "s").tool_call("c", "pay", 1).unwrap();
    assert!(log.reader().backup(test_dir.join("live")).unwrap().has_gap);
    let (_, recovery) = Log::open(test_dir.join("live")).unwrap();
    assert_eq!(
        recovery.interrupted()[0].plan().decisions[0].status,
        keelog::CallStatus::Indeterminate
    );

    let (path, _) = flip_bit_in_text(&test_dir.log_path(), "q turn 1.");
    let error = log.reader().backup(test_dir.join("damaged")).unwrap_err();
    assert!(matches!(error, Error::Storage(StorageError::Damaged { path: it, .. }) if it == path));
    assert!(!test_dir.join("damaged").exists());
}

#[test]
fn the_backup_of_a_closed_log_with_a_torn_tail_has_a_gap() {
    let test_dir = TestDir::new();
    append_turn(&test_dir.open(), "s", "text");
    edit_file(&get_segment_path(&test_dir.log_path(), 1), |bytes| bytes[9000] = 1);
    assert_eq!(test_dir.open_reader().tail().unwrap(), Tail::Torn);
    assert!(test_dir.open_reader().backup(test_dir.join("copy")).unwrap().has_gap);
}
