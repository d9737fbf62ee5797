//! The invariants of a disk after any crash.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use keelog::testkit::internals::expand_blocks;
use keelog::testkit::{Crash, Fault, SimDisk};
use keelog::{Body, Event, Json, Log, Position, Reader, Recovery, StorageError, Tail};

use super::LOG;
use super::events::MARKER;
use super::model::{self, State, Version, count_events, with_batch};

/// The byte range of a segment's seal, the only bytes that recovery may change.
const SEAL: std::ops::Range<usize> = 512..524;

/// Opens the log as a writer. It must report no damage, and hold one of the `allowed` states.
pub fn assert_recovers(disk: &SimDisk, allowed: &[Version]) -> State {
    let (log, _, state) = open_and_read(disk);
    assert!(
        allowed.iter().any(|version| version.state == state),
        "found {:?}, which is none of {:?}",
        count_events(&state),
        allowed.iter().map(|version| count_events(&version.state)).collect::<Vec<_>>(),
    );
    drop_without_close(disk, log);
    state
}

fn open_and_read(disk: &SimDisk) -> (Log, Recovery, State) {
    let (log, recovery) = disk.options().open(LOG).expect("a crash is not damage");
    assert!(matches!(recovery.tail(), Tail::Clean | Tail::Torn), "a crash is not a damaged tail");
    assert!(!recovery.has_gap(), "a crash is not a gap");
    let state = model::read_state(&log.reader()).expect("a crash is not damage");
    (log, recovery, state)
}

/// Halts `disk` and drops `log`, which avoids the cost of a clean close.
pub fn drop_without_close(disk: &SimDisk, log: Log) {
    disk.inject(disk.steps(), Fault::Halt);
    assert!(log.append([build_message("abandoned", "")]).is_err());
}

/// Runs the slower checks on a `disk` for which [`assert_recovers`] returned `state`.
pub fn run_full_checks(disk: &SimDisk, state: &State, seed: u64) {
    let before = read_segments(disk);
    let reader_recovery = match disk.options().open_reader(LOG) {
        Err(keelog::Error::Storage(StorageError::NotALog { .. })) if before.is_empty() => None,
        reader => Some(assert_matches_model(&reader.unwrap(), state)),
    };
    assert_eq!(disk.steps(), 0, "a reader writes nothing");

    let (log, recovery, _) = open_and_read(disk);
    assert_eq!(assert_matches_model(&log.reader(), state), recovery);
    assert!(
        reader_recovery.is_none_or(|reader_recovery| reader_recovery == recovery),
        "a reader and a writer disagree"
    );
    assert_segments_preserved(&before, disk);

    let crashed = disk.after(Crash::PowerCut, seed);
    let (second_log, second, durable) = open_and_read(&crashed);
    assert!(durable == *state, "the state that open returns is durable");
    assert_eq!(second.interrupted(), recovery.interrupted());
    drop_without_close(&crashed, second_log);

    let mut batch = [build_message(&format!("new-{seed}"), "after recovery")];
    log.append(&mut batch).unwrap();
    if seed.is_multiple_of(4) {
        log.close().unwrap();
    }
    let crashed = disk.after(Crash::PowerCut, seed);
    let (reopened, recovery, found) = open_and_read(&crashed);
    assert!(found == with_batch(state, &batch), "an append after recovery is kept");
    assert_eq!(recovery.tail(), Tail::Clean);
    drop_without_close(&crashed, reopened);
    drop_without_close(disk, log);
}

/// Asserts that every query on `reader` matches `state`, and `keelog::plan` over all its events.
pub fn assert_matches_model(reader: &Reader, state: &State) -> Recovery {
    let found = model::read_state(reader).unwrap();
    assert!(found == *state, "found {:?}, not {:?}", count_events(&found), count_events(state));
    let (recovery, all) = (reader.recovery().unwrap(), reader.all_events(Position::START));
    let all = all.unwrap().to_vec().unwrap();
    let verified = reader.verify().unwrap();
    assert_eq!((verified.sessions, verified.events), (state.len() as u64, all.len() as u64));
    assert!(all.iter().all(|event| state.contains_key(&*event.session)));
    for (name, events) in state {
        let plan = keelog::plan(events);
        assert_eq!(reader.plan(name).unwrap(), plan, "the plan of {events:#?}");
        assert_eq!(reader.history(name).ok(), keelog::replay(events).ok());
        let block = plan.outcome.as_ref().err().map(|block| block.reason);
        assert_eq!(verified.blocked.get(name).copied(), block, "verify, of {events:#?}");
        let own: Vec<_> = all.iter().filter(|event| event.session == *name).cloned().collect();
        let is_whole = own[0].seq == 1 || matches!(own[0].body, Body::Forked { .. });
        assert!(is_whole && events.ends_with(&own), "the log's own order holds each event once");
        let interrupted = recovery.interrupted().iter().find(|it| it.session() == name);
        assert!(interrupted.map_or(plan.outcome.is_ok(), |it| *it.plan() == plan));
    }
    recovery
}

pub fn read_segments(disk: &SimDisk) -> BTreeMap<PathBuf, Vec<u8>> {
    let files = disk.files(LOG).unwrap_or_default().into_iter();
    let segments = files.filter(|path| path.extension().is_some_and(|it| it == "seg"));
    segments.map(|path| (path.clone(), disk.read(path).unwrap())).collect()
}

pub fn assert_segments_preserved(before: &BTreeMap<PathBuf, Vec<u8>>, disk: &SimDisk) {
    for (path, old) in before {
        let new = disk.read(path).unwrap();
        let before_seal = &old[..SEAL.start.min(old.len())];
        let after_seal = |bytes: &[u8]| bytes.get(SEAL.end..).unwrap_or_default().to_vec();
        let is_kept = new.starts_with(before_seal) && after_seal(&new) == after_seal(old);
        assert!(is_kept, "recovery changed {path:?}");
    }
}

/// Asserts that no file in `dir` contains a payload that is not in `state`.
pub fn assert_no_other_payloads(disk: &SimDisk, dir: &str, state: &State) {
    let find_markers = |bytes: &[u8]| -> Vec<String> {
        let starts = memchr::memmem::find_iter(bytes, MARKER);
        let marker = |at: usize| bytes[at..].split(|byte| *byte == b';').next().unwrap();
        starts.map(|at| String::from_utf8_lossy(marker(at)).into()).collect()
    };
    let events = state.values().flat_map(|events| events.iter());
    let live: BTreeSet<_> = events.flat_map(|it| find_markers(it.to_string().as_bytes())).collect();
    for path in disk.files(dir).unwrap() {
        let leaked = find_markers(&expand_blocks(&disk.read(&path).unwrap()))
            .into_iter()
            .find(|it| !live.contains(it));
        assert_eq!(leaked, None, "left in {path:?}");
    }
}

pub fn build_message(session: &str, text: &str) -> Event<'static> {
    Event::new(session.to_owned(), "r1", Body::UserMessage { content: Json::string(text) })
}
