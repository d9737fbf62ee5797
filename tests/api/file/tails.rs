//! Torn and damaged tails.

use std::fs;

use keelog::testkit::{Crash, SimDisk};
use keelog::{CallStatus, Error, Log, Mode, Obstacle, Reader, Refusal, Tail, Tools};

use super::support::*;
use crate::support::*;

#[test]
fn a_torn_tail_is_ignored_and_not_modified() {
    let test_dir = create_killed_log(append_dispatched_call);
    let (path, offset) = find_text(&test_dir.log_path(), "sha256:").unwrap();
    edit_file(&path, |bytes| bytes[offset..].fill(0));
    let (before, read) = (fs::read(&path).unwrap(), test_dir.open_reader().recovery().unwrap());
    let (log, recovery) = Log::open(test_dir.log_path()).unwrap();
    assert_eq!((recovery.tail(), recovery.has_gap()), (Tail::Torn, false));
    assert_eq!(recovery, read);
    assert_eq!(
        recovery.interrupted()[0].plan().decisions[0].status,
        CallStatus::DefinitelyNotDispatched
    );
    append_turn(&log, "other", "text");
    assert!(fs::read(&path).unwrap()[4096..] == before[4096..]);
}

#[test]
fn a_damaged_tail_is_a_gap_that_stops_every_tool_until_it_is_accepted() {
    let test_dir = create_killed_log(append_dispatched_call);
    flip_bit_in_text(&test_dir.log_path(), "sha256:");
    let reader = test_dir.open_reader();
    let (read, exported) = (reader.recovery().unwrap(), read_events(&reader, "s"));
    let (log, recovery) = Log::open(test_dir.log_path()).unwrap();
    assert_eq!((recovery.tail(), recovery.has_gap()), (Tail::DamagedTail, true));
    assert_eq!((&recovery, &exported), (&read, &read_events(&log.reader(), "s")));
    assert_eq!(recovery.interrupted()[0].plan().decisions[0].status, CallStatus::Indeterminate);
    drop(log);

    let log = test_dir.open();
    assert_eq!(log.recover_all(&Tools::new(), ()).unwrap().left[0].obstacles, [Obstacle::Gap]);
    assert!(matches!(log.vacuum(), Err(Error::GapNotAccepted)));
    let run = start_run(&log, "new");
    assert_eq!(expect_refusal(run.dispatch("c", "t", 1, Mode::default())), Refusal::GapNotAccepted);
    log.accept_gap("checked").unwrap();
    assert!(matches!(log.accept_gap("again"), Err(Error::NoGap)));
    run.dispatch("c", "t", 1, Mode::default()).unwrap().respond(1).unwrap();
    assert_eq!(
        log.recover_all(&Tools::new(), ()).unwrap().left[0].obstacles,
        [Obstacle::MayHaveRun("c".into())]
    );
    assert!(!test_dir.open_reader().has_gap().unwrap());
}

#[test]
fn a_newest_segment_of_the_wrong_length_is_a_damaged_tail_unless_a_writer_is_active() {
    let test_dir = TestDir::new();
    let log = test_dir.open();
    append_turn(&log, "s", "text");
    edit_file(&get_segment_path(&test_dir.log_path(), 1), |bytes| bytes.truncate(64 << 10));
    assert_eq!(test_dir.open_reader().tail().unwrap(), Tail::Live);
    copy_directory(&test_dir.log_path(), &test_dir.join("copy"));
    let tail = Reader::open(test_dir.join("copy")).unwrap().tail().unwrap();
    assert_eq!(tail.to_string(), "damaged_tail");
}

/// `docs/format.md` has the rule.
#[test]
fn zeros_in_a_record_header_are_a_torn_write_only_if_they_reach_the_end_of_a_sector() {
    let path = "/log/0000000001.seg";
    for first_bytes in 455..485 {
        let disk = SimDisk::new(1);
        let log = disk.options().segment_bytes(8 << 10).open("/log").unwrap().0;
        log.append([build_message("s", first_bytes)]).unwrap();
        let at = u64::from(log.reader().end().unwrap()) as u32 as usize;
        log.append([build_message("s", 1200)]).unwrap();
        let (original, sector_end) = (disk.read(path).unwrap(), |at: usize| (at / 512 + 1) * 512);
        let (first_end, later_end) = (sector_end(at), sector_end(at + 17));
        for from in [0, 1, 11, 12, 13].map(|byte| at + byte) {
            for to in [first_end - 1, first_end, later_end - 1, later_end] {
                let mut bytes = original.clone();
                bytes[from..to.max(from)].fill(0);
                if bytes[at..at + 13] == original[at..at + 13] {
                    continue;
                }
                let is_zero = |from, to| bytes[from..to].iter().all(|byte| *byte == 0);
                let is_torn =
                    is_zero(at, first_end) || bytes[at] != 0 && is_zero(at + 12, later_end);
                let crashed = disk.after(Crash::Kill, 0);
                crashed.write(path, &bytes).unwrap();
                let tail = crashed.options().open_reader("/log").unwrap().tail().unwrap();
                assert_eq!(tail == Tail::Torn, is_torn, "{from}..{to} of the record at {at}");
            }
        }
    }
}

#[test]
fn a_reader_sees_the_gap_that_a_writer_would_mark() {
    let test_dir = TestDir::new();
    let log = test_dir.open();
    start_run(&log, "s").reply("last words").unwrap();
    copy_directory(&test_dir.log_path(), &test_dir.join("killed"));
    flip_bit_in_text(&test_dir.join("killed"), "last words");
    let export_lines =
        |reader: Reader| Vec::from_iter(export_events(&reader).into_iter().map(|it| it.1));
    let read = export_lines(Reader::open(test_dir.join("killed")).unwrap());
    assert!(read[2].contains("log_gap"));
    assert_eq!(read, export_lines(Log::open(test_dir.join("killed")).unwrap().0.reader()));
}

#[test]
fn a_stray_byte_is_found_anywhere_in_the_zeros_after_the_records() {
    let test_dir = TestDir::new();
    let log = test_dir.open();
    [200_000, 10_000]
        .into_iter()
        .for_each(|bytes| drop(log.append([build_message("s", bytes)]).unwrap()));
    drop(log);
    assert_eq!(test_dir.open_reader().tail().unwrap(), Tail::Clean);
    for at in [220_000, (960 << 10) - 1, 960 << 10, (1 << 20) - 1] {
        edit_file(&get_segment_path(&test_dir.log_path(), 2), |bytes| bytes[at] = 1);
        assert_eq!(test_dir.open_reader().tail().unwrap(), Tail::Torn, "{at}");
        edit_file(&get_segment_path(&test_dir.log_path(), 2), |bytes| bytes[at] = 0);
    }
}
