//! One named test for each promise.

use std::cell::RefCell;

use keelog::fs::SECTOR;
use keelog::testkit::{Crash, Explorer, Fault, Outcome, SimDisk};
use keelog::{Body, CallStatus, Error, Event, Json, Mode, StorageError, Tail};

use crate::damage::is_reported;
use crate::fixtures::{
    SmallLog, copy_disk, create_disk_per_write_path, get_last_segment_path, get_used_len, open_log,
    read_state, simulate_crashes, small_segment_options,
};
use crate::sim::LOG;
use crate::sim::check::{self, build_message};
use crate::sim::model::{self, State, with_batch};

#[test]
fn p1_an_acknowledged_append_survives_a_kill_and_a_power_cut() {
    for disk in create_disk_per_write_path() {
        let (log, mut state) = (open_log(&disk), State::new());
        for index in 0..12 {
            let mut batch = [build_message("s", &"x".repeat(index * 200))];
            log.append(&mut batch).unwrap();
            state = with_batch(&state, &batch);
            simulate_crashes(&disk)
                .for_each(|crashed| assert!(read_state(&crashed) == state, "append {index}"));
        }
        assert!(check::read_segments(&disk).len() > 2, "it rotated");
    }
}

#[test]
fn p2_a_batch_is_atomic_and_a_prefix_of_batches_survives() {
    let disk = SimDisk::new(0);
    let (log, path) = (open_log(&disk), get_last_segment_path(&disk));
    log.append([build_message("a", "acknowledged")]).unwrap();
    let (start, old) = (copy_disk(&disk), disk.read(&path).unwrap());

    // Three batches in one write.
    let mut states = vec![read_state(&disk)];
    for len in [300, 10, 500] {
        let mut batch = ["a", "b"].map(|session| build_message(session, &"x".repeat(len)));
        log.buffered().append(&mut batch).unwrap();
        states.push(with_batch(states.last().unwrap(), &batch));
    }
    log.sync().unwrap();
    let new = disk.read(&path).unwrap();

    let cuts =
        (get_used_len(&old)..=get_used_len(&new)).map(|at| [&new[..at], &old[at..]].concat());
    let sectors = get_used_len(&old) / SECTOR..get_used_len(&new).div_ceil(SECTOR);
    let subsets = (0..1 << sectors.len()).map(|kept: usize| {
        let is_new = |at: usize| sectors.contains(&at) && kept >> (at - sectors.start) & 1 == 1;
        (0..new.len()).map(|at| if is_new(at / SECTOR) { new[at] } else { old[at] }).collect()
    });
    let mut seen = [false; 4];
    for bytes in cuts.chain(subsets) {
        let disk = copy_disk(&start);
        disk.write(&path, &bytes).unwrap();
        let reader = disk.options().open_reader(LOG).unwrap();
        assert!(!reader.has_gap().unwrap());
        let found = model::read_state(&reader).unwrap();
        seen[states.iter().position(|state| *state == found).expect("whole batches")] = true;
    }
    assert_eq!(seen, [true; 4]);
}

#[test]
fn p2_unsynced_writes_of_buffered_appends_are_lost_as_one_torn_write_is() {
    for disk in create_disk_per_write_path() {
        let log = disk.options().segment_bytes(24 << 10).open(LOG).unwrap().0;
        let (mut states, mut durable_index) = (vec![read_state(&disk)], 0);
        let mut has_lost_written_batch = false;
        for index in 1..=90 {
            let mut batch = [build_message("a", &"x".repeat(index * 37 % 900))];
            log.buffered().append(&mut batch).unwrap();
            states.push(with_batch(states.last().unwrap(), &batch));
            if index % 40 == 0 {
                log.sync().unwrap();
                durable_index = index;
            }
            let written = read_state(&copy_disk(&disk));
            for crashed in simulate_crashes(&disk) {
                let found = read_state(&crashed);
                assert!(states[durable_index..].contains(&found), "append {index}");
                assert!(!open_log(&crashed).reader().has_gap().unwrap(), "append {index}");
                has_lost_written_batch |= found != written;
            }
        }
        assert!(has_lost_written_batch, "some writes were not synced");
    }
}

#[test]
fn p3_a_tool_runs_after_its_dispatch_is_durable_and_returns_after_its_response_is() {
    for disk in create_disk_per_write_path() {
        let assert_last_durable = |expected: &str| {
            for crashed in simulate_crashes(&disk) {
                assert_eq!(read_state(&crashed)["s"].last().unwrap().body.type_name(), expected);
            }
        };
        // This also holds for a buffered log.
        let run = open_log(&disk).buffered().session("s").unwrap().start_run().unwrap();
        let tool = |_: &_| {
            assert_last_durable("tool_dispatch");
            Ok("done")
        };
        run.tool_call("c1", "t", ()).unwrap().execute(Mode::default(), tool).unwrap().unwrap();
        assert_last_durable("tool_response");

        drop(run.dispatch("c2", "t", (), Mode::Idempotent).unwrap());
        let _running = run.open_call("c2").unwrap().retry().unwrap();
        assert_last_durable("tool_retried");
    }
}

#[test]
fn p4_a_call_that_may_have_run_is_never_reported_as_not_run_or_retried_unless_safe() {
    // The operation id of each time that the tool ran.
    type Effects = RefCell<Vec<String>>;
    for mode in [Mode::NeverAutoRetry, Mode::Reconcile, Mode::Idempotent] {
        let agent = |disk: &SimDisk, effects: &Effects| -> Outcome {
            let (log, recovery) = disk.options().open(LOG)?;
            let tool = |operation: &keelog::Operation| {
                Ok(disk.effect(|| effects.borrow_mut().push(operation.id().into()))?)
            };
            let run = match recovery.interrupted() {
                [] => log.session("s")?.start_run()?,
                [interrupted, ..] => log.recover(interrupted, ())?.run().clone(),
            };
            if log.plan("s")?.decisions.is_empty() {
                drop(run.tool_call("c1", "t", ())?);
            }
            // This agent runs the tool whenever keelog allows it.
            for call in run.open_calls()? {
                if call.status == CallStatus::DefinitelyNotDispatched {
                    assert!(effects.borrow().is_empty(), "it ran, and is reported as not run");
                    call.into_call()?.execute(mode, tool)??;
                } else {
                    match call.retry() {
                        Err(Error::Refused { .. }) => assert_ne!(mode, Mode::Idempotent),
                        retried => retried?.run(tool)??,
                    }
                }
            }
            Ok(())
        };
        let invariant = |_: &SimDisk, effects: &Effects| -> Outcome {
            let mut effects = effects.take();
            if mode == Mode::Idempotent {
                effects.dedup();
                assert!(!effects.is_empty());
            }
            assert!(effects.len() <= 1, "it ran as {effects:?}");
            Ok(())
        };
        Explorer::new(Effects::default, agent, invariant).explore().unwrap();
    }
}

#[test]
fn p5_damage_is_never_reported_as_a_torn_tail() {
    let log = SmallLog::new();
    assert!(is_reported(&log.with_damaged_tail(), &log.state));

    // A torn write also leaves zeros, but the valid records after these prove that they were
    // durable.
    let (disk, path) = (copy_disk(&log.killed), get_last_segment_path(&log.killed));
    disk.zero_sector(&path, 9).unwrap();
    let before = check::read_segments(&disk);
    let Err(Error::Storage(StorageError::Damaged { path: named, offset, .. })) =
        disk.options().open(LOG)
    else {
        panic!("expected a Damaged error");
    };
    assert_eq!((named, offset), (path, 4096));
    assert!(check::read_segments(&disk) == before);
}

#[test]
fn p6_recovery_is_non_destructive_crash_safe_and_idempotent() {
    let log = SmallLog::new();
    let (torn, path) = (copy_disk(&log.killed), get_last_segment_path(&log.killed));
    let mut bytes = torn.read(&path).unwrap();
    let cut = get_used_len(&bytes) - 20;
    bytes[cut..].fill(0);
    torn.write(&path, &bytes).unwrap();

    for (start, tail) in [(torn, Tail::Torn), (log.with_damaged_tail(), Tail::DamagedTail)] {
        for direct in [true, false] {
            let (disk, before) =
                (copy_disk(&start).with_direct_io(direct), check::read_segments(&start));
            let (first, halted) = disk.record(|| disk.options().open(LOG).unwrap().1);
            assert_eq!((first.tail(), first.has_gap()), (tail, tail == Tail::DamagedTail));
            for crashed in halted.iter().flat_map(simulate_crashes) {
                let second = crashed.options().open(LOG).unwrap().1;
                assert_eq!(second.has_gap(), first.has_gap());
                assert_eq!(second.interrupted(), first.interrupted());
                check::assert_segments_preserved(&before, &crashed);
            }
        }
    }
}

#[test]
fn p7_the_state_that_open_returns_is_durable() {
    for (seed, fault) in (0..16).flat_map(|seed| [(seed, Fault::Halt), (seed, Fault::Error)]) {
        let disk = SimDisk::new(seed).with_direct_io(false);
        let log = open_log(&disk);
        // The write succeeds, and the sync fails.
        disk.inject(disk.steps() + 1, fault);
        log.append([build_message("s", &"x".repeat(2000))]).unwrap_err();

        let disk = copy_disk(&disk);
        let log = open_log(&disk);
        let state = model::read_state(&log.reader()).unwrap();
        assert_eq!(state.len(), 1, "the page cache had it");
        simulate_crashes(&disk)
            .for_each(|crashed| assert!(read_state(&crashed) == state, "{fault:?}"));
    }
}

#[test]
fn p7_holds_when_pages_that_only_looked_clean_are_evicted_during_open() {
    for seed in 0..16 {
        let disk = SimDisk::new(seed).with_direct_io(false);
        let log = open_log(&disk);
        disk.inject(disk.steps() + 1, Fault::Error);
        log.append([build_message("s", &"x".repeat(2000))]).unwrap_err();

        // Removing this is the one step between the scan and the rewrite.
        let disk = copy_disk(&disk);
        disk.write("/log/index.sums.tmp", b"").unwrap();
        disk.inject(0, Fault::Evict);
        let (log, _) = small_segment_options(&disk)
            .open(LOG)
            .or_else(|_| small_segment_options(&disk).open(LOG))
            .unwrap();
        log.append([build_message("t", "acknowledged")]).unwrap();
        assert!(read_state(&disk.after(Crash::PowerCut, 0)).contains_key("t"));
    }
}

#[test]
fn p8_no_index_state_changes_a_query_result() {
    const FILES: [&str; 2] = ["/log/index.redb", "/log/index.sums"];
    let copy_and_append = |disk: &SimDisk, session: &str| {
        let disk = copy_disk(disk);
        let log = small_segment_options(&disk).checkpoint_bytes(1).open(LOG).unwrap().0;
        log.append([build_message(session, "more")]).unwrap();
        log.close().unwrap();
        disk
    };
    let stale = SmallLog::new().closed;
    // The names have equal lengths, so the diverged copy has its checkpoint markers at the same
    // positions.
    let (disk, diverged) =
        (copy_and_append(&stale, "ours"), copy_and_append(&stale.after(Crash::Kill, 9), "them"));
    let (ahead, foreign) =
        (copy_and_append(&disk, "later"), copy_and_append(&SimDisk::new(9), "other"));
    let state = read_state(&disk);
    assert!(state.contains_key("ours"));

    let check = |corrupt: &dyn Fn(&SimDisk)| {
        let disk = copy_disk(&disk);
        corrupt(&disk);
        check::run_full_checks(&disk, &state, 0);
    };
    for files in [&FILES[..1], &FILES[1..], &FILES] {
        check(&|disk| files.iter().for_each(|file| disk.lose(file).unwrap()));
        for other in [&stale, &diverged, &ahead, &foreign] {
            let swap = |disk: &SimDisk, file| disk.write(file, &other.read(file).unwrap()).unwrap();
            check(&|disk| files.iter().for_each(|file| swap(disk, file)));
        }
    }
    for file in FILES {
        let bytes = disk.read(file).unwrap();
        for (sector, bytes) in
            bytes.chunks(SECTOR).enumerate().filter(|(_, it)| get_used_len(it) > 0)
        {
            check(&|disk| {
                disk.flip_bit(file, (sector * SECTOR + get_used_len(bytes) / 2) * 8).unwrap()
            });
            check(&|disk| disk.zero_sector(file, sector).unwrap());
            check(&|disk| disk.truncate(file, sector * SECTOR).unwrap());
        }
    }
}

#[test]
fn p9_the_write_path_open_and_the_planner_agree() {
    let mut sessions = std::collections::BTreeMap::<String, Vec<Event>>::new();
    let lines = include_str!("../conformance/events.jsonl").lines();
    for event in lines.flat_map(|line| Event::parse_batch(line).unwrap()) {
        sessions.entry(event.session.to_string()).or_default().push(event);
    }
    let disk = SimDisk::new(0);
    let (log, mut state) = (disk.options().open(LOG).unwrap().0, State::new());
    for events in sessions.values_mut() {
        log.import(&mut *events).unwrap();
        state = with_batch(&state, events);
    }

    let log = open_log(&copy_disk(&disk));
    let recovery = check::assert_matches_model(&log.reader(), &state);
    let blocked = recovery.interrupted().iter().filter(|it| it.plan().outcome.is_err());
    let blocked: Vec<_> = blocked.map(|it| it.session()).collect();
    assert!(!blocked.is_empty() && blocked.len() < state.len());
    for name in state.keys() {
        let started = Body::RunStarted { protocol: None, environment: None, continues: None };
        let refused = log.append([Event::new(&**name, "another", started)]).is_err();
        assert_eq!(refused, blocked.contains(&&**name), "{name}");
    }
}

#[test]
fn p10_payloads_round_trip_byte_for_byte() {
    let payloads = [
        r#"{"z":1,"a":2,"z":3}"#,
        "[1.0,1E2,-0,0.10,1e999]",
        "12345678901234567890",
        r#""\u0000\/\u00e9é a  b""#,
        r#""\ud800 and \uDC00""#,
    ];
    let disk = SimDisk::new(0);
    let log = open_log(&disk);
    for text in payloads.iter().chain(&[" [ 1 ,\n\" \" ] "]) {
        let content = Json::parse(text).unwrap();
        log.append([Event::new("s", "r1", Body::UserMessage { content })]).unwrap();
    }
    for crashed in simulate_crashes(&disk) {
        let events = &read_state(&crashed)["s"];
        let texts: Vec<_> = events.iter().map(|it| it.body.content().unwrap().text()).collect();
        assert_eq!(texts, [&payloads[..], &[r#"[1," "]"#]].concat());
    }
}

#[test]
fn p11_after_a_failed_write_or_sync_nothing_is_acknowledged_or_retried() {
    let run_appends = |disk: &SimDisk| {
        let Ok((log, _)) = small_segment_options(disk).checkpoint_bytes(4000).open(LOG) else {
            return Vec::new();
        };
        let append =
            |_| (disk.steps(), log.append([build_message("s", &"x".repeat(1500))]).is_ok());
        (0..6).map(append).collect()
    };
    for empty in create_disk_per_write_path() {
        let fault_free = copy_disk(&empty);
        assert!(run_appends(&fault_free).iter().all(|(_, is_acknowledged)| *is_acknowledged));
        for step in 0..fault_free.steps() {
            let disk = copy_disk(&empty);
            disk.inject(step, Fault::Error);
            let appends = run_appends(&disk);
            assert!(
                appends
                    .iter()
                    .all(|(start_step, is_acknowledged)| *start_step <= step || !is_acknowledged)
            );
            assert_eq!(disk.steps(), step + 1, "the failed step is the last, even through a close");

            let log = open_log(&disk);
            let seq = log.append([build_message("s", "reopened")]).unwrap()[0].seq as usize;
            assert!(seq > appends.iter().filter(|(_, is_acknowledged)| *is_acknowledged).count());
        }
    }
}
