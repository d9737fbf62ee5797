//! The compressed files that a vacuum writes.

use std::path::PathBuf;

use keelog::{Body, Error, Event, Json, Log, Options, Position, Reader, StorageError};

use super::support::*;
use crate::support::*;

const SESSION_COUNT: usize = 40;

fn append_text(log: &Log, session: &str, text: &str) {
    let body = Body::Thinking { content: Json::string(text) };
    log.buffered().append([Event::new(session, "r", body)]).unwrap();
}

/// Creates a log of interleaved sessions, each with a copy of one large, random text.
fn create_interleaved_log() -> (TestDir, Log) {
    let (test_dir, mut rng) = (TestDir::new(), fastrand::Rng::with_seed(1));
    let (log, image) =
        (test_dir.open(), String::from_iter((0..20_000).map(|_| rng.alphanumeric())));
    for round in 0..20 {
        for session in 0..SESSION_COUNT {
            let text = format!("Round {round} has the number {}. ", rng.u32(..)).repeat(8);
            append_text(&log, &format!("s{session:02}"), if round == 7 { &image } else { &text });
        }
    }
    log.sync().unwrap();
    (test_dir, log)
}

/// Returns the vacuumed log, closed, and its one compressed file.
fn create_compressed_log() -> (TestDir, PathBuf) {
    let (test_dir, log) = create_interleaved_log();
    log.vacuum().and_then(|_| log.close()).unwrap();
    let [(path, _), _] = list_segment_files(&test_dir).try_into().expect("two files");
    (test_dir, path)
}

fn read_all(reader: &Reader, from: Position) -> Vec<(Position, Event<'static>)> {
    reader.all_events(from).unwrap().into_iter().map(Result::unwrap).collect()
}

#[test]
fn a_vacuum_compresses_and_merges_segments_and_changes_no_event_or_position() {
    let (test_dir, log) = create_interleaved_log();
    let expected = read_all(&log.reader(), Position::START);
    assert!(list_segment_files(&test_dir).len() > 1);
    assert_eq!(log.vacuum().unwrap().bytes_removed, 0);
    let files = list_segment_files(&test_dir);
    assert_eq!(files.len(), 2);
    assert!(files[0].1.len() < 120_000, "over 1 MB of events take {} bytes", files[0].1.len());

    log.reader().backup(test_dir.join("copy")).unwrap();
    std::fs::remove_file(test_dir.log_path().join("index.redb")).unwrap();
    for reader in
        [log.reader(), test_dir.open_reader(), Reader::open(test_dir.join("copy")).unwrap()]
    {
        assert_eq!(reader.verify().unwrap().sessions, SESSION_COUNT as u64);
        for index in [0, 1, 300, expected.len() - 1] {
            let position = expected[index].0;
            assert!(read_all(&reader, position).starts_with(&expected[index..]));
            assert!(
                read_all(&reader, (u64::from(position) + 1).into())
                    .starts_with(&expected[index + 1..])
            );
        }
        for name in ["s00", "s17", "s39"] {
            let events = expected.iter().map(|it| it.1.clone()).filter(|it| it.session == name);
            assert!(read_events(&reader, name).starts_with(&Vec::from_iter(events)));
        }
    }
}

#[test]
fn a_subscription_continues_through_a_merge() {
    let (test_dir, log) = create_interleaved_log();
    let mut expected = read_all(&log.reader(), Position::START);
    let reader = test_dir.open_reader();
    let mut events = reader.all_events(Position::START).unwrap().into_iter().map(Result::unwrap);
    let mut found = Vec::from_iter(events.by_ref().take(5));
    log.vacuum().unwrap();
    found.extend(events);
    assert!(found == expected);
    append_text(&log, "s00", "later");
    log.sync().and_then(|()| reader.refresh()).unwrap();
    expected.extend(read_all(&log.reader(), Position::START).pop());
    assert!(read_all(&reader, Position::START) == expected);
}

#[test]
fn small_vacuums_leave_few_files_and_do_not_rewrite_a_large_one() {
    let (test_dir, log) = create_interleaved_log();
    (0..8).for_each(|index| append_text(&log, "large", &index.to_string().repeat(100_000)));
    log.vacuum().unwrap();
    let large_file = list_segment_files(&test_dir).remove(0);
    for round in 0..20 {
        append_turn(&log, "kept", "text");
        append_turn(&log, "deleted", "text");
        log.delete("deleted").and_then(|()| log.vacuum()).unwrap();
        let files = list_segment_files(&test_dir);
        assert!(files.len() == 3 && files[0] == large_file, "round {round}");
    }
    assert_eq!(read_events(&test_dir.open_reader(), "kept").len(), 20 * 7);
}

#[test]
fn a_damaged_block_is_reported_with_its_sessions_and_repair_salvages_the_others() {
    let (test_dir, path) = create_compressed_log();
    edit_file(&path, |bytes| bytes[4096 + 100..][..8].fill(0));
    let reader = test_dir.open_reader();
    let Err(Error::Storage(StorageError::DamagedBlock { path: damaged_path, offset, sessions })) =
        reader.verify()
    else {
        panic!("verify finds the block")
    };
    assert_eq!((damaged_path, offset), (path, 4096));
    assert!((1..SESSION_COUNT / 2).contains(&sessions.len()), "{sessions:?}");
    let (repaired, copy) = repair_log(&test_dir);
    assert!(repaired.has_gap);
    for name in (0..SESSION_COUNT).map(|index| format!("s{index:02}")) {
        let events = reader.events(&name, 1).unwrap().to_vec();
        let loss = repaired.losses.iter().find(|it| it.session == name);
        if sessions.contains(&name) {
            assert!(events.unwrap_err().to_string().contains(&name));
            // Only its large record is in another block.
            assert_eq!(
                loss.map(|it| (&it.missing[..], it.may_have_lost_its_end)),
                Some((&[(1, 7)][..], true))
            );
        } else {
            assert!(read_events(&copy, &name).starts_with(&events.unwrap()) && loss.is_none());
        }
    }
}

#[test]
fn repair_corrects_one_flipped_bit_in_a_block() {
    // The magic, each length, the checksum and the compressed bytes.
    for offset in [0, 5, 9, 14, 16, 3000, 40_000] {
        let (test_dir, path) = create_compressed_log();
        let expected = export_events(&test_dir.open_reader()).into_iter().map(|it| it.1);
        edit_file(&path, |bytes| bytes[4096 + offset] ^= 1 << (offset % 8));
        let (repaired, copy) = repair_log(&test_dir);
        assert_eq!((repaired.bad_places.len(), repaired.has_gap), (1, false), "offset {offset}");
        assert!(export_events(&copy).into_iter().map(|it| it.1).eq(expected));
    }
}

#[test]
fn repair_needs_neither_the_header_nor_the_directory() {
    for is_header in [true, false] {
        let (test_dir, path) = create_compressed_log();
        let expected = read_events(&test_dir.open_reader(), "s05");
        edit_file(&path, |bytes| {
            let offset = if is_header { 20 } else { bytes.len() - 5 };
            bytes[offset] ^= 1;
        });
        assert!(
            Reader::open(test_dir.log_path()).and_then(|it| it.verify()).unwrap_err().is_damage()
        );
        let (repaired, copy) = repair_log(&test_dir);
        assert_eq!((repaired.events, repaired.has_gap), (20 * SESSION_COUNT as u64, is_header));
        assert!(read_events(&copy, "s05").starts_with(&expected));
    }
}

#[test]
fn a_block_that_claims_a_huge_size_is_damage() {
    for plain_len in [u32::MAX, 1 << 30, 200 << 20] {
        let (test_dir, path) = create_compressed_log();
        edit_file(&path, |bytes| {
            let offset = u32::from_le_bytes(bytes[72..76].try_into().unwrap()) as usize;
            let (header, frame) = bytes[offset..].split_at_mut(16);
            header[8..12].copy_from_slice(&plain_len.to_le_bytes());
            let crc = crc32fast::hash(&[&header[..12], frame].concat());
            header[12..].copy_from_slice(&crc.to_le_bytes());
        });
        assert!(get_cause(test_dir.open_reader().verify()).contains("BadDirectory"));
    }
}

#[test]
fn a_missing_merged_file_is_damage() {
    let (test_dir, path) = create_compressed_log();
    std::fs::remove_file(path).unwrap();
    assert!(get_cause(Options::new().open(test_dir.log_path())).contains("MissingSegment"));
}
