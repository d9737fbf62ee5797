//! The errors of `open`, and the files that it creates and removes.

use std::fs;

use keelog::{Damage, Error, Log, Options, Reader, StorageError};

use super::support::*;
use crate::support::*;

fn expect_open_error(test_dir: &TestDir) -> StorageError {
    let before = read_files(&test_dir.log_path());
    let (Err(Error::Storage(error)), Err(Error::Storage(read))) =
        (Log::open(test_dir.log_path()), Reader::open(test_dir.log_path()))
    else {
        panic!("expected a storage error from both opens");
    };
    assert_eq!(error.to_string(), read.to_string());
    let exclude_lock_file = |files: Vec<(std::path::PathBuf, _)>| {
        files.into_iter().filter(|it| !it.0.ends_with("lock")).collect::<Vec<_>>()
    };
    assert!(
        exclude_lock_file(read_files(&test_dir.log_path())) == exclude_lock_file(before),
        "nothing is changed"
    );
    error
}

#[test]
fn damage_before_a_valid_record_is_reported_with_its_path_and_offset() {
    let test_dir = create_killed_log(append_dispatched_call);
    let (flipped, at) = flip_bit_in_text(&test_dir.log_path(), "second last");
    let StorageError::Damaged { path, offset, damage: Damage::BadRecord } =
        expect_open_error(&test_dir)
    else {
        panic!()
    };
    assert!(path == flipped && (at - 80..at).contains(&(offset as usize)));
}

#[test]
fn a_missing_or_foreign_segment_is_damage() {
    let create_log = || {
        let test_dir = TestDir::new();
        let log = test_dir.open_with_small_segments();
        (0..20).for_each(|_| append_turn(&log, "s", "text"));
        test_dir
    };
    let get_last_segment_number =
        |test_dir: &TestDir| test_dir.open_reader().verify().unwrap().segments;
    for from_end in [0, 1] {
        let test_dir = create_log();
        fs::remove_file(get_segment_path(
            &test_dir.log_path(),
            get_last_segment_number(&test_dir) - from_end,
        ))
        .unwrap();
        assert!(matches!(
            expect_open_error(&test_dir),
            StorageError::Damaged { damage: Damage::MissingSegment, .. }
        ));
    }
    let (test_dir, other) = (create_log(), create_log());
    fs::copy(get_segment_path(&other.log_path(), 1), get_segment_path(&test_dir.log_path(), 1))
        .unwrap();
    let error = test_dir.open().history("s").unwrap_err();
    assert!(matches!(
        error,
        Error::Storage(StorageError::Damaged { damage: Damage::ForeignSegment, .. })
    ));
}

#[test]
fn each_wrong_directory_has_its_own_error() {
    let test_dir = TestDir::new();
    fs::create_dir(test_dir.log_path()).unwrap();
    fs::write(test_dir.log_path().join("notes.txt"), "mine").unwrap();
    assert!(matches!(expect_open_error(&test_dir), StorageError::NotALog { .. }));
    assert_eq!(read_files(&test_dir.log_path()).len(), 1);
    assert!(matches!(
        Log::open(test_dir.log_path().join("notes.txt")),
        Err(Error::Storage(StorageError::NotALog { .. }))
    ));

    let test_dir = create_killed_log(append_dispatched_call);
    edit_file(&get_segment_path(&test_dir.log_path(), 1), |bytes| {
        bytes[8] = 3;
        let crc = crc32fast::hash(&bytes[..76]);
        bytes[76..80].copy_from_slice(&crc.to_le_bytes());
    });
    assert!(matches!(expect_open_error(&test_dir), StorageError::NewerFormat { version: 3, .. }));

    let test_dir = TestDir::new();
    let log = test_dir.open();
    // This disk has no sockets, so a second writer cannot join the first.
    let disk = keelog::testkit::SimDisk::new(0);
    let _first = disk.options().open("/log").unwrap();
    assert!(matches!(
        disk.options().open("/log"),
        Err(Error::Storage(StorageError::Locked { .. }))
    ));
    log.close().unwrap();
    assert!(matches!(
        log.session("s").unwrap().start_run(),
        Err(Error::Storage(StorageError::Closed))
    ));
    test_dir.open();
}

#[cfg(unix)]
#[test]
fn only_the_owner_can_read_a_log() {
    use std::os::unix::fs::PermissionsExt;
    let test_dir = TestDir::new();
    append_turn(&test_dir.open(), "s", "text");
    let mode = |path: &std::path::Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&test_dir.log_path()), 0o700);
    assert!(read_files(&test_dir.log_path()).iter().all(|(path, _)| mode(path) == 0o600));
}

#[test]
fn only_a_writer_accepts_an_empty_directory_as_a_log() {
    let test_dir = TestDir::new();
    let get_reason = |result: keelog::Result<()>| match result {
        Err(Error::Storage(StorageError::NotALog { why, .. })) => why,
        other => panic!("{other:?}"),
    };
    assert_eq!(get_reason(Reader::open(test_dir.log_path()).map(drop)), "it does not exist");
    fs::write(test_dir.join("file"), "").unwrap();
    assert_eq!(get_reason(Reader::open(test_dir.join("file")).map(drop)), "it is not a directory");
    assert!(matches!(
        Log::open(test_dir.join("no/log")),
        Err(Error::Storage(StorageError::Io { .. }))
    ));
    fs::create_dir(test_dir.log_path()).unwrap();
    assert_eq!(get_reason(Reader::open(test_dir.log_path()).map(drop)), "it is empty");
    assert_eq!(
        get_reason(Options::new().create(false).open(test_dir.log_path()).map(drop)),
        "it is empty"
    );
    test_dir.open();
}

#[test]
fn open_removes_its_own_temporary_files_and_no_others() {
    let test_dir = TestDir::new();
    append_turn(&test_dir.open(), "s", "text");
    let names = ["0000000002.seg.tmp", "index.sums.tmp", "notes.tmp", "2.seg", "0000000000.seg"];
    names.iter().for_each(|name| fs::write(test_dir.log_path().join(name), "left").unwrap());
    test_dir.open();
    assert_eq!(
        names.map(|name| test_dir.log_path().join(name).exists()),
        [false, false, true, true, true]
    );
}
