//! The crash explorer over each kind of history edit.

use std::cell::Cell;

use keelog::testkit::internals::expand_blocks;
use keelog::testkit::{Crash, Explorer, Outcome, SimDisk};
use keelog::{Digest, Event, Log, Mode};

use crate::fixtures::{copy_disk, open_log, read_state, small_segment_options};
use crate::sim::LOG;
use crate::sim::check;
use crate::sim::model::{self, State};

type LogOperation = fn(&Log) -> Outcome;

const SECRET: &str = "secret-session";

/// Creates three sessions, interleaved over several segments. Each has a tool call, a crash and a
/// continuation.
fn create_log() -> SimDisk {
    let disk = SimDisk::new(0);
    let log = small_segment_options(&disk).checkpoint_bytes(3000).open(LOG).unwrap().0;
    let names = ["chat", SECRET, "other"];
    for name in names {
        let run = log.session(name).unwrap().start_run().unwrap();
        run.user_message(format!("{name} asks").repeat(80)).unwrap();
        run.dispatch("c1", "t", name, Mode::default()).unwrap().respond(name).unwrap();
    }
    for name in names {
        let recovering = log.recover(&log.plan(name).unwrap().into(), ()).unwrap();
        let (run, _) = recovering.resume().unwrap();
        run.reply(format!("{name} answers").repeat(80)).unwrap();
        run.user_message("And then?").unwrap();
    }
    log.close().unwrap();
    copy_disk(&disk)
}

/// Returns each session's length and replay digest. Panics unless its continuations verify.
fn compute_digests(state: &State) -> Vec<(String, usize, Digest)> {
    let digest = |events: &[Event]| keelog::plan(events).outcome.expect("replayable").digest;
    state.iter().map(|(name, events)| (name.clone(), events.len(), digest(events))).collect()
}

/// Crashes `edit` at every step, asserts that it is atomic, and retries it if it was lost. `finish`
/// then runs in each incarnation, and `check` validates the final disk.
fn explore_operation(
    edit: LogOperation,
    finish: LogOperation,
    depth: usize,
    check: impl Fn(&SimDisk) -> Outcome,
) {
    let (start, edited) = (create_log(), create_log());
    edit(&open_log(&edited)).unwrap();
    let (before, after) = (read_state(&start), read_state(&edited));
    assert_ne!(compute_digests(&before), compute_digests(&after));

    let agent = |disk: &SimDisk, is_acknowledged: &Cell<bool>| -> Outcome {
        let (log, _) = small_segment_options(disk).open(LOG)?;
        let found = model::read_state(&log.reader())?;
        check::assert_matches_model(&log.reader(), &found);
        assert_eq!(found["other"], before["other"]);
        if found == before && !is_acknowledged.get() {
            edit(&log)?;
            is_acknowledged.set(true);
        }
        assert_eq!(compute_digests(&model::read_state(&log.reader())?), compute_digests(&after));
        finish(&log)
    };
    let invariant = |disk: &SimDisk, _: &_| {
        let disk = disk.after(Crash::PowerCut, 0);
        assert_eq!(compute_digests(&read_state(&disk)), compute_digests(&after));
        check(&disk)?;
        check::run_full_checks(&disk, &read_state(&disk), 1);
        Ok(())
    };
    let explorer = Explorer::new(Cell::default, agent, invariant).starting_from(&start);
    explorer.depth(depth).seeds(0..if depth == 1 { 6 } else { 2 }).explore().unwrap();
}

fn explore_edit(edit: LogOperation) {
    explore_operation(edit, |_| Ok(()), 2, |_| Ok(()));
}

#[test]
fn summarize() {
    explore_edit(|log| Ok(log.session("chat")?.summarize(5, "They talked.").map(drop)?));
}

#[test]
fn rewind() {
    explore_edit(|log| Ok(log.session("chat")?.rewind(2).map(drop)?));
}

#[test]
fn replace() {
    explore_edit(|log| Ok(log.session("chat")?.replace(5, "redacted").map(drop)?));
}

#[test]
fn fork() {
    explore_edit(|log| Ok(log.fork("chat", "branch", Some(8)).map(drop)?));
}

#[test]
fn delete() {
    explore_edit(|log| Ok(log.delete(SECRET)?));
}

fn contains_secret(disk: &SimDisk) -> bool {
    let mut files = disk.files(LOG).unwrap().into_iter().map(|it| disk.read(it).unwrap());
    files.any(|bytes| memchr::memmem::find(&expand_blocks(&bytes), SECRET.as_bytes()).is_some())
}

#[test]
fn vacuum_leaves_no_byte_of_a_deleted_session() {
    assert!(contains_secret(&create_log()));
    explore_operation(
        |log| Ok(log.delete(SECRET)?),
        |log| Ok(log.vacuum().map(drop)?),
        1,
        |disk| if contains_secret(disk) { Err("the secret is left".into()) } else { Ok(()) },
    );
}

#[test]
fn a_merge_of_compressed_and_appended_files_is_safe_at_every_step() {
    let disk = create_log();
    let log = open_log(&disk);
    log.fork("chat", "branch", Some(8)).unwrap();
    log.delete("branch").and_then(|()| log.vacuum()).unwrap();
    assert!(contains_secret(&disk));
    for session in ["chat", SECRET, "other"] {
        log.append([check::build_message(&format!("{session}-2"), &"x".repeat(3000))]).unwrap();
    }
    [SECRET.into(), format!("{SECRET}-2")].iter().for_each(|name| log.delete(name).unwrap());
    log.close().unwrap();
    let (start, expected) = (copy_disk(&disk), read_state(&disk));
    assert!(check::read_segments(&start).len() > 4);

    let agent = |disk: &SimDisk, (): &()| -> Outcome {
        check::assert_matches_model(&disk.options().open_reader(LOG)?, &expected);
        let (log, _) = disk.options().open(LOG)?;
        Ok(log.vacuum().map(drop)?)
    };
    let invariant = |disk: &SimDisk, (): &()| {
        let disk = disk.after(Crash::PowerCut, 0);
        assert!(!contains_secret(&disk));
        assert_eq!(check::read_segments(&disk).len(), 2, "the merged file and the newest segment");
        check::run_full_checks(&disk, &expected, 1);
        Ok(())
    };
    Explorer::new(|| (), agent, invariant)
        .starting_from(&start)
        .depth(1)
        .seeds(0..6)
        .explore()
        .unwrap();
}
