//! Repair of a damaged log into a new one.

use std::fs;
use std::path::Path;

use keelog::{BlockReason, Body, Damage, Error, Log, Options, Reader, Repaired, StorageError};

use super::support::*;
use crate::support::*;

/// Writes three interleaved sessions over at least four segments, and returns the events as JSON
/// lines.
fn populate_log(test_dir: &TestDir) -> Vec<String> {
    let log = test_dir.open_with_small_segments();
    (0..18).for_each(|n| append_turn(&log, ["a", "b", "c"][n % 3], &format!("{n:0100}")));
    assert!(get_segment_path(&test_dir.log_path(), 4).exists());
    export_lines(&log.reader())
}

fn export_lines(reader: &Reader) -> Vec<String> {
    export_events(reader).into_iter().map(|(_, line)| line).collect()
}

fn get_damage_locations(report: &Repaired) -> Vec<(u32, u64)> {
    let number = |path: &Path| path.file_stem().unwrap().to_str().unwrap()[..10].parse().unwrap();
    report.bad_places.iter().map(|it| (number(&it.path), it.offset)).collect()
}

/// A session's name, its missing `seq` ranges, and `may_have_lost_its_end`.
type Loss<'a> = (&'a str, &'a [(u64, u64)], bool);

fn get_losses(report: &Repaired) -> Vec<Loss<'_>> {
    report.losses.iter().map(|it| (&*it.session, &*it.missing, it.may_have_lost_its_end)).collect()
}

fn get_last_segment_number(test_dir: &TestDir) -> u32 {
    let (path, _) = list_segment_files(test_dir).pop().unwrap();
    path.file_stem().unwrap().to_str().unwrap().parse().unwrap()
}

#[test]
fn segments_are_salvaged_under_any_name_and_unrelated_files_are_skipped() {
    let other = TestDir::new();
    populate_log(&other);
    for case in ["swapped", "copied", "foreign", "junk"] {
        let test_dir = TestDir::new();
        let original = populate_log(&test_dir);
        let (path, unused_number) = (
            |number| get_segment_path(&test_dir.log_path(), number),
            get_last_segment_number(&test_dir) + 1,
        );
        let expected_locations = match case {
            "swapped" => {
                let swap = [(2, unused_number), (3, 2), (unused_number, 3)];
                swap.iter().for_each(|(from, to)| fs::rename(path(*from), path(*to)).unwrap());
                vec![(2, 0), (3, 0)]
            }
            "copied" => {
                fs::copy(path(2), path(unused_number)).map(|_| vec![(unused_number, 0)]).unwrap()
            }
            "foreign" => fs::copy(get_segment_path(&other.log_path(), 1), path(unused_number))
                .map(|_| vec![(unused_number, 0)])
                .unwrap(),
            _ => fs::write(path(u32::MAX), "junk").map(|()| vec![(u32::MAX, 0)]).unwrap(),
        };
        let (report, new) = repair_log(&test_dir);
        assert_eq!(export_lines(&new), original, "{case}");
        assert_eq!(
            (get_damage_locations(&report), report.events),
            (expected_locations, original.len() as u64)
        );
        assert_eq!((get_losses(&report), report.has_gap), (vec![], false));
    }
}

#[test]
fn a_segment_overwritten_by_a_foreign_one_is_reported_as_a_loss() {
    let (test_dir, other) = (TestDir::new(), TestDir::new());
    let (original, _) = (populate_log(&test_dir), populate_log(&other));
    fs::copy(get_segment_path(&other.log_path(), 3), get_segment_path(&test_dir.log_path(), 3))
        .unwrap();
    assert!(matches!(
        Reader::open(test_dir.log_path()).and_then(|reader| reader.verify()),
        Err(Error::Storage(StorageError::Damaged { path, damage: Damage::ForeignSegment, .. }))
            if path == get_segment_path(&test_dir.log_path(), 3)
    ));
    let (report, new) = repair_log(&test_dir);
    assert!(report.has_unknown_losses && !report.losses.is_empty());
    assert!(
        export_lines(&new).iter().all(|line| original.contains(line) || line.contains("log_gap"))
    );
}

#[test]
fn records_are_salvaged_after_damage_to_the_header_and_first_record() {
    let corruptions: [fn(&mut Vec<u8>); 3] = [
        |bytes| [20, 4116].into_iter().for_each(|at| bytes[at] ^= 1),
        |bytes| [33, 4116].into_iter().for_each(|at| bytes[at] ^= 1),
        |bytes| bytes[..4100].fill(0),
    ];
    for corrupt in corruptions {
        let test_dir = TestDir::new();
        (0..5).for_each(|n| append_turn(&test_dir.open(), "s", &n.to_string()));
        edit_file(&get_segment_path(&test_dir.log_path(), 1), corrupt);
        let (report, _) = repair_log(&test_dir);
        assert_eq!((report.events, get_losses(&report)), (34, vec![("s", &[(1, 1)][..], true)]));
    }
}

#[test]
fn a_bad_header_is_one_damage_location_also_after_a_vacuum() {
    for is_vacuumed in [false, true] {
        let test_dir = TestDir::new();
        populate_log(&test_dir);
        let log = test_dir.open_with_small_segments();
        if is_vacuumed {
            log.delete("b").and_then(|()| log.vacuum()).unwrap();
        }
        let original = export_lines(&log.reader());
        drop(log);
        let (path, _) = list_segment_files(&test_dir).remove(1);
        edit_file(&path, |bytes| bytes[33] ^= 1);
        let (report, new) = repair_log(&test_dir);
        let locations =
            Vec::from_iter(report.bad_places.into_iter().map(|it| (it.path, it.offset)));
        assert_eq!((export_lines(&new), locations), (original, vec![(path, 0)]));
    }
}

#[test]
fn a_fork_shares_the_loss_of_what_it_inherits() {
    for is_parent_deleted in [false, true] {
        let test_dir = TestDir::new();
        let log = test_dir.open();
        append_turn(&log, "parent", "first");
        log.fork("parent", "child", None).unwrap();
        log.fork("parent", "early", Some(1)).unwrap();
        if is_parent_deleted {
            log.delete("parent").unwrap();
        }
        drop(log);
        flip_bit_in_text(&test_dir.log_path(), "q first");
        let (report, new) = repair_log(&test_dir);
        let lost = ["child", "parent"].map(|name| (name, &[(2, 2)][..], false));
        assert_eq!(get_losses(&report), lost[..2 - usize::from(is_parent_deleted)]);
        assert!(!report.has_gap);
        assert_eq!(new.plan("child").unwrap().outcome.unwrap_err().reason, BlockReason::LogGap);

        let log = Log::open(test_dir.join("new")).unwrap().0;
        log.accept_gap("looked").unwrap();
        assert_eq!(get_history_texts(&log, "child"), ["call", "r first", "a first"]);
    }
}

#[test]
fn a_call_that_lost_its_result_cannot_be_retried_from_a_fork() {
    let test_dir = TestDir::new();
    let log = test_dir.open();
    append_turn(&log, "parent", "first");
    log.fork("parent", "child", None).unwrap();
    drop(log);
    flip_bit_in_text(&test_dir.log_path(), "r first");
    assert!(repair_log(&test_dir).1.plan("child").unwrap().needs_fork());
}

#[test]
fn a_lost_tombstone_is_reported() {
    for is_name_used_again in [false, true] {
        let test_dir = TestDir::new();
        let log = test_dir.open();
        append_turn(&log, "secret", "old");
        log.delete("secret").unwrap();
        if is_name_used_again {
            append_turn(&log, "secret", "new");
        }
        drop(log);
        flip_bit_in_text(&test_dir.log_path(), "\x40\x06secret");
        let (report, new) = repair_log(&test_dir);
        assert!(report.has_unknown_losses && report.has_gap);
        assert_eq!(report.presumed_deleted.len(), usize::from(is_name_used_again));
        assert_eq!(export_lines(&new).concat().contains("q old"), !is_name_used_again);
    }
}

#[test]
fn a_session_that_stops_before_unknown_damage_may_have_lost_its_end() {
    let test_dir = TestDir::new();
    let log = test_dir.open();
    append_turn(&log, "finished", "text");
    let (cut, later) = (start_run(&log, "cut"), start_run(&log, "later"));
    cut.reply("the last words").unwrap();
    later.reply("more").unwrap();
    log.close().unwrap();
    flip_bit_in_text(&test_dir.log_path(), "the last words");
    let (report, _) = repair_log(&test_dir);
    assert_eq!(
        (get_losses(&report), report.has_unknown_losses),
        (vec![("cut", &[][..], true)], true)
    );
}

#[test]
fn a_segment_from_before_a_vacuum_is_damage_to_verify() {
    let test_dir = TestDir::new();
    populate_log(&test_dir);
    let old_files = list_segment_files(&test_dir);
    let log = test_dir.open_with_small_segments();
    log.delete("b").and_then(|()| log.vacuum()).unwrap();
    drop(log);
    let files = list_segment_files(&test_dir);
    fs::remove_file(&files[0].0).unwrap();
    // The first file may have been merged from several.
    let get_first_number =
        |path: &Path| path.file_name().unwrap().to_str().unwrap()[..10].to_owned();
    for (path, bytes) in
        old_files.iter().filter(|it| get_first_number(&it.0) < get_first_number(&files[1].0))
    {
        fs::write(path, bytes).unwrap();
    }
    assert!(test_dir.open_reader().verify().unwrap_err().is_damage());
}

#[test]
fn repair_needs_segments_and_a_destination_outside_the_log() {
    let test_dir = TestDir::new();
    append_turn(&test_dir.open(), "s", "text");
    let before = read_files(&test_dir.log_path());
    assert!(Options::new().repair(test_dir.log_path(), test_dir.log_path().join("new")).is_err());
    assert!(test_dir.open_reader().backup(test_dir.log_path().join("new")).is_err());
    assert_eq!(read_files(&test_dir.log_path()), before);

    fs::remove_file(get_segment_path(&test_dir.log_path(), 1)).unwrap();
    let error = Options::new().repair(test_dir.log_path(), test_dir.join("new")).unwrap_err();
    assert!(matches!(error, Error::Storage(StorageError::NotALog { .. })), "{error}");
    assert!(!test_dir.join("new").exists());
}

#[test]
fn verify_finds_each_blocked_session_among_many() {
    let test_dir = TestDir::new();
    let (log, mut blocked) = (test_dir.open_with_small_segments(), Vec::new());
    for number in 0..300 {
        let name = format!("{number:03}");
        append_turn(&log, &name, "done");
        if number % 7 == 0 {
            drop(
                start_run(&log, &name).dispatch("c", "charge", 1, keelog::Mode::default()).unwrap(),
            );
            blocked.push(name);
        }
    }
    let verified = log.reader().verify().unwrap();
    assert!(verified.segments > 4);
    assert_eq!(Vec::from_iter(verified.blocked.into_keys()), blocked);
}

#[test]
fn progress_increases_monotonically_to_its_total() {
    let test_dir = TestDir::new();
    populate_log(&test_dir);
    type ProgressCallback<'a> = &'a mut dyn FnMut(u64, u64);
    let check = |operation: &dyn Fn(ProgressCallback<'_>)| {
        let mut updates = Vec::new();
        operation(&mut |done, total| updates.push((done, total)));
        let (last, total) = *updates.last().unwrap();
        assert!(updates.len() > 3 && last == total, "{updates:?}");
        assert!(updates.is_sorted() && updates.iter().all(|it| it.1 == total), "{updates:?}");
    };
    let (reader, options) = (test_dir.open_reader(), Options::new());
    check(&|on_progress| drop(reader.verify_with_progress(on_progress).unwrap()));
    check(&|on_progress| {
        _ = reader.backup_with_progress(test_dir.join("copy"), on_progress).unwrap()
    });
    check(&|on_progress| {
        drop(
            options
                .repair_with_progress(test_dir.log_path(), test_dir.join("new"), on_progress)
                .unwrap(),
        )
    });
    check(&|on_progress| {
        let (sender, receiver) = std::sync::mpsc::channel();
        test_dir.open().delete("b").unwrap();
        test_dir
            .open_with_small_segments()
            .vacuum_with_progress(move |done, all| sender.send((done, all)).unwrap())
            .unwrap();
        receiver.iter().for_each(|(done, all)| on_progress(done, all));
    });
}

#[test]
fn each_run_that_lost_an_event_gets_a_gap() {
    // Losing the end of the first run and the start of the second also gives the log a gap, which
    // adds a fourth `log_gap` event.
    for (lost, runs) in [(&[6, 7, 9][..], &["r1", "r2", "r2", "r2"][..]), (&[8], &["r2"])] {
        let test_dir = TestDir::new();
        let log = test_dir.open();
        ["one", "two"].iter().for_each(|text| append_turn(&log, "s", text));
        let positions = export_events(&log.reader()).into_iter().map(|it| u64::from(it.0) as u32);
        let offsets: Vec<_> = positions.collect();
        drop(log);
        let corrupt =
            |bytes: &mut Vec<u8>| lost.iter().for_each(|it| bytes[offsets[*it] as usize + 14] ^= 1);
        edit_file(&get_segment_path(&test_dir.log_path(), 1), corrupt);
        let (report, new) = repair_log(&test_dir);
        let gaps =
            read_events(&new, "s").into_iter().filter(|it| it.body == keelog::Body::LogGap {});
        assert_eq!(Vec::from_iter(gaps.map(|gap| gap.run)), runs);
        assert_eq!(report.has_unknown_losses, lost.len() > 1);
        assert_eq!(new.session("s").unwrap().unwrap().runs, 2);
    }
}

#[test]
fn repair_reports_a_lost_last_segment_but_no_vacuum_or_torn_tail_as_damage() {
    for is_last_lost in [false, true] {
        let test_dir = TestDir::new();
        populate_log(&test_dir);
        let log = test_dir.open_with_small_segments();
        log.delete("b").and_then(|()| log.vacuum()).unwrap();
        drop(log);
        for _ in 0..2 {
            drop(test_dir.open_with_small_segments());
            edit_file(
                &get_segment_path(&test_dir.log_path(), get_last_segment_number(&test_dir)),
                |bytes| bytes[8000] = 1,
            );
        }
        let last = get_last_segment_number(&test_dir);
        if is_last_lost {
            fs::remove_file(get_segment_path(&test_dir.log_path(), last)).unwrap();
        }
        let (report, _) = repair_log(&test_dir);
        assert_eq!(
            get_damage_locations(&report),
            Vec::from_iter(is_last_lost.then_some((last, 0)))
        );
        assert_eq!(report.has_gap, is_last_lost);
    }
}

#[test]
fn each_kind_of_loss_is_located_and_counted() {
    for case in ["last record", "two records", "segment", "foreign first segment"] {
        let (test_dir, other) = (TestDir::new(), TestDir::new());
        for test_dir in [&test_dir, &other] {
            let log = Options::new().segment_bytes(8 << 10).open(test_dir.log_path()).unwrap().0;
            let runs = [start_run(&log, "a"), start_run(&log, "b")];
            (0..12).for_each(|n| _ = runs[n % 2].reply(format!("<{n}>{:900}", "")).unwrap());
        }
        let path = |number| get_segment_path(&test_dir.log_path(), number);
        let corrupt_record = |text| flip_bit_in_text(&test_dir.log_path(), text).1 as u64 - 32;
        let (expected, is_known) = match case {
            "last record" => (vec![(2, corrupt_record("<7>"))], true),
            "two records" => (vec![(2, corrupt_record("<4>").min(corrupt_record("<5>")))], true),
            "segment" => fs::remove_file(path(2)).map(|()| (vec![(2, 0)], false)).unwrap(),
            _ => {
                fs::copy(get_segment_path(&other.log_path(), 1), path(1)).unwrap();
                (vec![(1, 0)], false)
            }
        };
        let (report, _) = repair_log(&test_dir);
        assert_eq!(
            (get_damage_locations(&report), !report.has_unknown_losses),
            (expected, is_known),
            "{case}"
        );
    }
}

#[test]
fn a_fork_inherits_only_its_part_of_a_loss_and_shows_one_at_its_parents_end() {
    for (at, corrupted_texts, lost) in
        [(2, &["question", "second"][..], (2, 2)), (4, &["third"], (4, 4))]
    {
        let test_dir = TestDir::new();
        let log = test_dir.open();
        let run = start_run(&log, "parent");
        ["second", "third"].iter().for_each(|text| _ = run.user_message(text).unwrap());
        log.fork("parent", "child", Some(at)).unwrap();
        log.close().unwrap();
        corrupted_texts.iter().for_each(|text| _ = flip_bit_in_text(&test_dir.log_path(), text));
        assert_eq!(get_losses(&repair_log(&test_dir).0)[0].1, [lost]);
    }
}

#[test]
fn repair_reads_a_vacuumed_segments_salt_from_its_seal_if_both_headers_are_lost() {
    let test_dir = copy_version_1_log();
    let original = export_lines(&test_dir.open_reader());
    (3..=4).for_each(|number| {
        edit_file(&get_segment_path(&test_dir.log_path(), number), |bytes| bytes[..80].fill(0))
    });
    // The gap then adds a `log_gap` to each unfinished run.
    assert_eq!(export_lines(&repair_log(&test_dir).1)[..original.len()], original);
}

#[test]
fn a_segment_of_a_diverged_copy_is_a_loss() {
    let (test_dir, other) = (TestDir::new(), TestDir::new());
    append_turn(&test_dir.open_with_small_segments(), "a", "text");
    copy_directory(&test_dir.log_path(), &other.log_path());
    [&test_dir, &other].into_iter().for_each(|test_dir| drop(populate_log(test_dir)));
    fs::copy(get_segment_path(&other.log_path(), 3), get_segment_path(&test_dir.log_path(), 3))
        .unwrap();
    let (report, _) = repair_log(&test_dir);
    assert!(
        report.has_unknown_losses && get_damage_locations(&report).contains(&(3, 0)),
        "{report:?}"
    );
}

#[test]
fn repair_names_the_one_event_that_was_lost() {
    let test_dir = create_populated_log();
    let mut expected = read_events(&test_dir.open_reader(), "b");
    let others = read_events(&test_dir.open_reader(), "a");
    test_dir.open().fork("b", "fork", None).unwrap();
    flip_bit_in_text(&test_dir.log_path(), "r turn 4.");
    let (repaired, reader) = repair_log(&test_dir);
    assert_eq!((repaired.events, repaired.has_gap, repaired.bad_places.len()), (210, false, 1));
    let losses = Vec::from_iter(repaired.losses.iter().map(|it| (&*it.session, &*it.missing)));
    assert_eq!(losses, ["b", "fork"].map(|name| (name, &[(12, 12)][..])));
    (expected[11].body, expected[11].ts) = (Body::LogGap {}, None);
    assert_eq!((read_events(&reader, "b"), read_events(&reader, "a")), (expected, others));
    let blocked = reader.verify().unwrap().blocked;
    assert_eq!(
        Vec::from_iter(blocked),
        ["b", "fork"].map(|name| (name.into(), BlockReason::LogGap))
    );
    assert_eq!(reader.recovery().unwrap().interrupted().len(), 2);
}

#[test]
fn damage_that_repair_cannot_attribute_leaves_a_gap() {
    let test_dir = create_populated_log();
    fs::remove_file(get_segment_path(&test_dir.log_path(), 2)).unwrap();
    let (repaired, reader) = repair_log(&test_dir);
    assert!(repaired.has_gap && repaired.losses.len() == 3);
    assert!(read_events(&reader, "c").iter().any(|event| event.to_string().contains("a turn 29.")));

    let test_dir = create_populated_log();
    drop(start_run(&test_dir.open(), "last"));
    flip_bit_in_text(&test_dir.log_path(), "question of last");
    let (repaired, _) = repair_log(&test_dir);
    assert!(repaired.has_gap && repaired.losses[0].may_have_lost_its_end);
}

#[test]
fn repair_reads_a_segment_with_a_zeroed_header() {
    for vacuumed in [false, true] {
        let test_dir = create_populated_log();
        if vacuumed {
            let log = test_dir.open();
            log.delete("b").unwrap();
            log.vacuum().unwrap();
        }
        let (expected, files) =
            (read_events(&test_dir.open_reader(), "a"), list_segment_files(&test_dir));
        for index in [usize::from(!vacuumed), files.len() - 1] {
            edit_file(&files[index].0, |bytes| bytes[..512].fill(0));
        }
        assert_eq!(read_events(&repair_log(&test_dir).1, "a"), expected);
    }
}

#[test]
fn a_lost_fork_record_hides_no_other_loss() {
    let test_dir = TestDir::new();
    let log = test_dir.open();
    append_turn(&log, "parent", "text");
    let waiting = start_run(&log, "pay").tool_call("c", "charge", 1).unwrap();
    log.fork("parent", "child", Some(1)).unwrap();
    let id = waiting.dispatch(keelog::Mode::default()).unwrap().operation().id().to_owned();
    drop((start_run(&log, "child"), log));
    flip_bit_in_text(&test_dir.log_path(), &id);
    flip_bit_in_text(&test_dir.log_path(), "child");
    let (repaired, reader) = repair_log(&test_dir);
    assert!(repaired.has_gap);
    assert_eq!(reader.plan("pay").unwrap().decisions[0].status, keelog::CallStatus::Indeterminate);
}
