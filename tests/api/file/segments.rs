//! Segment files: their sizes, their headers, and the bytes outside records.

use std::fs;
use std::path::PathBuf;

use keelog::testkit::{Crash, SimDisk, internals};
use keelog::{BlockReason, Damage, Error, Event, Mode, Options, Reader, StorageError};

use super::support::*;
use crate::support::*;

fn expect_damage<T: std::fmt::Debug>(result: keelog::Result<T>) -> (PathBuf, u64, Damage) {
    match result {
        Err(Error::Storage(StorageError::Damaged { path, offset, damage })) => {
            (path, offset, damage)
        }
        other => panic!("expected damage, got {other:?}"),
    }
}

/// Creates a log of five segments, the first of which is compressed.
fn create_vacuumed_log() -> TestDir {
    let test_dir = TestDir::new();
    let log = Options::new().segment_bytes(8 << 10).open(test_dir.log_path()).unwrap().0;
    log.append([build_message("a", 100), build_message("gone", 100)]).unwrap();
    log.delete("gone").and_then(|()| log.vacuum()).unwrap();
    ["a", "b", "c"].iter().for_each(|name| drop(log.append([build_message(name, 3000)]).unwrap()));
    test_dir
}

fn verify_with_damage(
    test_dir: &TestDir,
    number: u32,
    corrupt: impl FnOnce(&mut Vec<u8>),
) -> (u64, Damage) {
    let path = get_segment_path(&test_dir.log_path(), number);
    let original = fs::read(&path).unwrap();
    edit_file(&path, corrupt);
    let (reported_path, offset, damage) =
        expect_damage(Reader::open(test_dir.log_path()).and_then(|it| it.verify()));
    assert_eq!(reported_path, path);
    fs::write(path, original).unwrap();
    (offset, damage)
}

#[test]
fn verify_names_a_bad_byte_outside_the_records() {
    let test_dir = create_vacuumed_log();
    let flip_bit_at = |at: usize| move |bytes: &mut Vec<u8>| bytes[at] ^= 1;
    assert_eq!(verify_with_damage(&test_dir, 2, flip_bit_at(100)), (100, Damage::BadHeader));
    assert_eq!(verify_with_damage(&test_dir, 2, flip_bit_at(520)), (520, Damage::BadHeader));
    assert_eq!(verify_with_damage(&test_dir, 2, flip_bit_at(8190)), (8190, Damage::StrayBytes));
    assert_eq!(verify_with_damage(&test_dir, 2, |it| it.push(0)), (8192, Damage::WrongLength));
    assert_eq!(
        verify_with_damage(&test_dir, 2, |it| it.truncate(5000)),
        (5000, Damage::WrongLength)
    );
    assert_eq!(verify_with_damage(&test_dir, 1, |it| it.push(0)).1, Damage::WrongLength);
    let flip_bit_in_table = |bytes: &mut Vec<u8>| *bytes.iter_mut().nth_back(7).unwrap() ^= 1;
    assert_eq!(verify_with_damage(&test_dir, 1, flip_bit_in_table).1, Damage::BadDirectory);
    assert_eq!(
        verify_with_damage(&copy_version_1_log(), 3, flip_bit_in_table),
        (0, Damage::BadHeader)
    );
}

#[test]
fn a_header_must_be_complete_checksummed_and_in_range() {
    let test_dir = create_vacuumed_log();
    for len in [0, 75, 79] {
        assert_eq!(verify_with_damage(&test_dir, 2, |it| it.truncate(len)), (0, Damage::BadHeader));
    }
    assert_eq!(verify_with_damage(&test_dir, 2, |it| it[61] ^= 1), (0, Damage::BadHeader));
    let (magic, version, number, size, previous_end, epoch) = (0, 8, 12, 40, 44, 60);
    for (at, value, expected) in [
        (magic, 1, Damage::BadHeader),
        (version, 0, Damage::BadHeader),
        (size, 0, Damage::BadHeader),
        (size, 8191, Damage::BadHeader),
        (previous_end, 10, Damage::BadHeader),
        (epoch, u32::MAX / 2, Damage::BadHeader),
        (number, u32::MAX, Damage::BadHeader),
        (number, 3, Damage::ForeignSegment),
    ] {
        let patch_header = |bytes: &mut Vec<u8>| {
            bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
            let crc = crc32fast::hash(&bytes[..76]);
            bytes[76..80].copy_from_slice(&crc.to_le_bytes());
        };
        assert_eq!(
            verify_with_damage(&test_dir, 2, patch_header),
            (0, expected),
            "{value} at {at}"
        );
    }
}

#[test]
fn records_are_invalid_in_another_segment() {
    let test_dir = create_vacuumed_log();
    let other = fs::read(get_segment_path(&test_dir.log_path(), 3)).unwrap();
    let misplace = |bytes: &mut Vec<u8>| bytes[4096..other.len()].copy_from_slice(&other[4096..]);
    assert_eq!(verify_with_damage(&test_dir, 2, misplace), (4096, Damage::BadRecord));
}

#[test]
fn verify_does_not_trust_the_at_rest_flag_of_a_record() {
    let source = TestDir::new();
    drop(start_run(&source.open(), "s").dispatch("c", "t", 1, Mode::default()).unwrap());
    let bytes = fs::read(get_segment_path(&source.log_path(), 1)).unwrap();
    let payloads = export_events(&source.open_reader()).into_iter().map(|(position, _)| {
        let record = &bytes[u64::from(position) as u32 as usize..];
        let len = u32::from_le_bytes(record[1..5].try_into().unwrap());
        let mut payload = record[13..][..len as usize].to_vec();
        payload[1] |= 1 << 4; // At rest.
        payload
    });
    let payloads: Vec<_> = payloads.collect();
    let verify_payloads = |payloads: &[Vec<u8>]| {
        let disk = SimDisk::new(1);
        let _log = disk.options().open("/log").unwrap();
        let (disk, path) = (disk.after(Crash::Kill, 0), "/log/0000000001.seg");
        let mut bytes = disk.read(path).unwrap();
        internals::fill_segment(&mut bytes, payloads.iter().map(|it| &it[..]));
        disk.write(path, &bytes).unwrap();
        disk.options().open_reader("/log").unwrap().verify()
    };
    assert_eq!(
        verify_payloads(&payloads).unwrap().blocked["s"],
        BlockReason::ToolRecoveryUnsettled
    );
    assert_eq!(expect_damage(verify_payloads(&payloads[..3])).2, Damage::IndexDisagrees);
}

#[test]
fn segments_start_small_and_grow_by_a_quarter() {
    let test_dir = TestDir::new();
    let log = test_dir.open();
    (0..40).for_each(|_| drop(log.append([build_message("s", 100_000)]).unwrap()));
    let get_size_kib =
        |number| fs::metadata(get_segment_path(&test_dir.log_path(), number)).unwrap().len() >> 10;
    assert_eq!([1, 2, 3, 4].map(get_size_kib), [128, 1024, 1280, 1600]);
}

#[test]
fn large_records_survive_a_commit_a_vacuum_and_a_backup() {
    let test_dir = TestDir::new();
    let log = test_dir.open();
    // The first append enlarges the next segment, so that the batch starts in the middle of a
    // block.
    let mut batch =
        [build_message("gone", 10), build_message("s", 9 << 20), build_message("s", 5 << 20)];
    log.append([build_message("s", 30 << 20)]).unwrap();
    log.append([build_message("s", 1 << 20)]).unwrap();
    log.append(&mut batch).unwrap();
    log.delete("gone").and_then(|()| log.vacuum()).unwrap();
    log.reader().backup(test_dir.join("copy")).unwrap();
    let events = read_events(&Reader::open(test_dir.join("copy")).unwrap(), "s");
    assert!(events[0].body == build_message("s", 30 << 20).body && events[2..4] == batch[1..]);
}

#[test]
fn a_commit_is_one_direct_write_or_else_a_write_and_a_sync() {
    for (is_direct, steps) in [(true, 1), (false, 2)] {
        let disk = SimDisk::new(1);
        let log = disk.options().direct_io(is_direct).open("/log").unwrap().0;
        let before = disk.steps();
        log.append([build_message("s", 1)]).unwrap();
        assert_eq!(disk.steps() - before, steps);
    }
}

#[test]
fn a_large_newest_segment_is_fully_readable_while_it_grows() {
    for is_direct in [true, false] {
        let test_dir = TestDir::new();
        let log = Options::new().direct_io(is_direct).open(test_dir.log_path()).unwrap().0;
        // A segment's size derives from the previous one's, so this append makes the next segment
        // large.
        log.append([build_message("wide", 12 << 20)]).unwrap();
        let (mut random, mut sizes) = (fastrand::Rng::with_seed(1), Vec::new());
        for _ in 0..12 {
            // Each round's reads end at a different offset, inside a short or a long record.
            for max_len in [9, 300, 900, 5000, 70_000].repeat(12) {
                sizes.push(random.usize(..max_len));
                log.append([build_message("s", sizes[sizes.len() - 1])]).unwrap();
            }
            for reader in [log.reader(), Reader::open(test_dir.log_path()).unwrap()] {
                let get_content_len =
                    |event: &Event<'_>| event.body.content().unwrap().text().len() - 2;
                let of_session = reader.events("s", 1).unwrap().to_vec().unwrap();
                assert_eq!(Vec::from_iter(of_session.iter().map(get_content_len)), sizes);
                assert_eq!(reader.plan("s").unwrap().outcome.unwrap().events.len(), sizes.len());
            }
        }
        let all = log.reader().all_events(keelog::Position::START).unwrap().to_vec().unwrap();
        assert_eq!(all.len(), sizes.len() + 1);
        assert!(!test_dir.log_path().join("0000000004.seg").exists());

        let newest =
            fs::File::options().write(true).open(test_dir.log_path().join("0000000003.seg"));
        newest.unwrap().set_len(200_000).unwrap();
        assert!(log.reader().events("s", 1).unwrap().to_vec().unwrap_err().is_damage());
    }
}

#[test]
fn verify_detects_index_entries_for_missing_records() {
    for later_turns in [0, 1] {
        let test_dir = TestDir::new();
        let open = |path| Options::new().segment_bytes(8 << 10).open(path).unwrap().0;
        let log = open(test_dir.log_path());
        // Each is too large to be merged with another.
        log.append([build_message("gone", 100), build_message("kept", 3500)]).unwrap();
        log.append([build_message("kept", 9000)]).unwrap();
        (0..later_turns).for_each(|_| drop(log.append([build_message("gone", 100)]).unwrap()));
        log.vacuum().unwrap();
        drop(log);
        copy_directory(&test_dir.log_path(), &test_dir.join("other"));
        let other = open(test_dir.join("other"));
        other.delete("gone").and_then(|()| other.vacuum()).unwrap();
        fs::copy(
            get_segment_path(&test_dir.join("other"), 1),
            get_segment_path(&test_dir.log_path(), 1),
        )
        .unwrap();
        assert!(test_dir.open_reader().verify().unwrap_err().is_damage());
    }
}

#[rstest::rstest]
fn verify_detects_a_bit_flip_in_any_byte_of_a_sealed_segment(
    #[values(false, true)] is_vacuumed: bool,
) {
    let test_dir = create_populated_log();
    if is_vacuumed {
        let log = test_dir.open_with_small_segments();
        log.delete("b").and_then(|()| log.vacuum()).unwrap();
    }
    let (path, original) = list_segment_files(&test_dir).remove(1);
    for offset in (0..original.len()).step_by(7) {
        edit_file(&path, |bytes| bytes[offset] ^= 1 << (offset % 8));
        assert!(
            Reader::open(test_dir.log_path()).and_then(|it| it.verify()).unwrap_err().is_damage(),
            "{offset}"
        );
        fs::write(&path, &original).unwrap();
    }
}
