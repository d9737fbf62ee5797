//! Pins the format versions. The files in `tests/golden` must never change.

use std::path::Path;

use keelog::{Event, Log, Reader, Tail};

use super::support::*;
use crate::support::*;

const GOLDEN_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden");

/// Returns JSON Lines with each session's events, followed by its plan.
fn dump_sessions(reader: &Reader) -> String {
    let sessions = [reader.sessions(), reader.key_sessions()]
        .into_iter()
        .flat_map(Result::unwrap)
        .flat_map(|session| {
            let plan = serde_json::to_string(&reader.plan(&session.name).unwrap()).unwrap();
            read_events(reader, &session.name)
                .into_iter()
                .map(|event| event.to_string())
                .chain([plan])
        });
    sessions.map(|line| line + "\n").collect()
}

#[rstest::rstest]
fn a_log_of_each_version_opens_intact_before_and_after_a_vacuum(
    #[values("v1", "v2", "v2-vacuumed")] version: &str,
) {
    let directory = Path::new(GOLDEN_DIRECTORY).join(version);
    let test_dir = TestDir::new();
    copy_directory(&directory.join("log"), &test_dir.log_path());
    let expected = std::fs::read_to_string(directory.join("contents.jsonl")).unwrap();
    assert_eq!(dump_sessions(&test_dir.open_reader()), expected);
    assert_eq!(test_dir.open_reader().verify().unwrap().tail, Tail::Clean);
    append_turn(&test_dir.open(), "new", "text");
    let dump = dump_sessions(&test_dir.open_reader());
    let old_lines = dump.lines().filter(|line| !line.starts_with(r#"{"session":"new","#));
    assert!(dump != expected && old_lines.eq(expected.lines()));

    let log = test_dir.open();
    log.delete("new").and_then(|()| log.vacuum()).and_then(|_| log.close()).unwrap();
    assert_eq!(list_segment_files(&test_dir).len(), 2);
    assert_eq!(dump_sessions(&test_dir.open_reader()), expected);
    test_dir.open_reader().verify().unwrap();
}

/// Parses the record payloads of `segment` from `docs/format.md` alone, with no code from the
/// crate.
fn parse_payloads(segment: &[u8]) -> Vec<&[u8]> {
    let read_u32 =
        |bytes: &[u8], at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap());
    let crc = |seed: u32, bytes: &[u8]| {
        let mut hasher = crc32fast::Hasher::new_with_initial(seed);
        hasher.update(bytes);
        hasher.finalize()
    };
    assert_eq!(&segment[..12], b"KEELOG\r\n\x01\0\0\0");
    assert_eq!(read_u32(segment, 76), crc(0, &segment[..76]));
    let (mut offset, mut payloads) = (4096, Vec::new());
    while segment.get(offset).is_some_and(|kind| *kind != 0) {
        let record = &segment[offset..];
        let end = 13 + read_u32(record, 1) as usize;
        assert_eq!(read_u32(record, 9), crc(read_u32(segment, 36) ^ offset as u32, &record[..9]));
        assert_eq!(
            read_u32(record, end),
            crc(read_u32(segment, 32) ^ offset as u32, &record[..end])
        );
        assert_eq!(record[end + 4], 0xFE);
        payloads.extend(matches!(record[0], 0xF9 | 0xFA).then(|| &record[13..end]));
        offset += end + 5;
    }
    payloads
}

#[test]
fn the_documented_example_is_what_is_written() {
    let test_dir = TestDir::new();
    append_json(&test_dir.open(), &[r#""ts":1700000000000,"type":"user_message","content":"Hi""#])
        .unwrap();
    let segment = std::fs::read(get_segment_path(&test_dir.log_path(), 1)).unwrap();
    assert_eq!(
        parse_payloads(&segment),
        [b"\x04\x01\x01s\x02r1\x01\x01\x00\x68\xe5\xcf\x8b\x01\x04\"Hi\""]
    );
}

/// Generates the golden log. It contains every event type, a torn tail, an accepted gap, a
/// tombstone and a compacted segment.
#[test]
#[ignore = "writes a golden log for a new format version"]
fn write_golden_log() {
    let test_dir = TestDir::new();
    let text = include_str!("../../conformance/keelog-events.jsonl");
    let log = test_dir.open_with_small_segments();
    append_turn(&log, "vacuumed", "text");
    log.import(text.lines().map(|line| Event::parse(line).unwrap()).collect::<Vec<_>>()).unwrap();
    let run = log.session("edited").unwrap().start_run_in("v1").unwrap();
    run.system_message("rules").unwrap();
    run.finish().unwrap();
    (0..3).for_each(|n| append_turn(&log, "edited", &n.to_string()));
    let session = log.session("edited").unwrap();
    session.summarize(10, "summary").unwrap();
    session.rewind(17).unwrap();
    session.replace(12, "replaced").unwrap();
    log.fork("edited", "fork", None).unwrap();
    log.delete("vacuumed").unwrap();
    log.vacuum().unwrap();
    append_turn(&log, "deleted", "text");
    log.delete("deleted").unwrap();
    drop((session, log));
    let corrupt_last_segment = |change: fn(&mut Vec<u8>)| {
        edit_file(
            &get_segment_path(
                &test_dir.log_path(),
                test_dir.open_reader().verify().unwrap().segments,
            ),
            change,
        )
    };
    corrupt_last_segment(|bytes| bytes[8190] = 1);
    drop(start_run(&test_dir.open_with_small_segments(), "after a torn tail"));
    corrupt_last_segment(|bytes| bytes.truncate(8000));
    Log::open(test_dir.log_path()).unwrap().0.accept_gap("golden").unwrap();

    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("golden");
    copy_directory(&test_dir.log_path(), &dir.join("log"));
    ["lock", "index.redb", "index.sums"]
        .iter()
        .for_each(|name| std::fs::remove_file(dir.join("log").join(name)).unwrap());
    std::fs::write(dir.join("contents.jsonl"), dump_sessions(&test_dir.open_reader())).unwrap();
}

#[test]
fn the_first_record_that_format_1_lacks_starts_a_version_2_segment() {
    let test_dir = TestDir::new();
    let log = test_dir.open();
    let get_version =
        |number| std::fs::read(get_segment_path(&test_dir.log_path(), number)).ok().map(|it| it[8]);
    let call = start_run(&log, "s").dispatch("c1", "tool", (), keelog::Mode::Idempotent).unwrap();
    assert_eq!([1, 2].map(get_version), [Some(1), None]);
    call.finish(Err::<(), _>(keelog::ToolError::unknown("reset"))).unwrap_err();
    assert_eq!([1, 2].map(get_version), [Some(1), Some(2)]);

    // Later segments and copies must not let release 0.1.0 back in.
    append_turn(&log, "deleted", "text");
    log.delete("deleted").and_then(|()| log.vacuum()).unwrap();
    assert_eq!(get_version(3), Some(2));
    drop(log);
    let (_, repaired) = repair_log(&test_dir);
    assert_eq!(repaired.plan("s").unwrap().unanswered[0].cause.as_deref(), Some("reset"));
}
