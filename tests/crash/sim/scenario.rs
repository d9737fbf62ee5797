//! Runs one log through several process incarnations. Each starts on the disk that the previous one
//! crashed on, so its first steps are recovery, which is crashed like any other step.

use std::collections::HashSet;
use std::hash::{BuildHasher, Hash, Hasher};

use keelog::testkit::{Crash, Fault, SimDisk};
use keelog::{Options, StorageError};

use super::choices::ChoiceSource;
use super::events::EventGenerator;
use super::model::Timeline;
use super::workload::Workload;
use super::{LOG, check};

pub struct ScenarioConfig {
    pub incarnations: usize,
    pub operations: usize,
    /// How many outcomes of a crash are drawn at each step.
    pub outcomes: u64,
    /// One crash state in this many gets the slower checks too.
    pub full_check_interval: u64,
}

/// Prints its description if it is dropped during a panic.
pub struct Context(pub String);

impl Drop for Context {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("  in {}", self.0);
        }
    }
}

/// Returns how many different crash states it checked, and the disk after the last crash.
pub fn run_scenario(source: &mut ChoiceSource, config: &ScenarioConfig) -> (u64, SimDisk) {
    let mut disk = SimDisk::new(source.index_below(1 << 30) as u64);
    let (mut generator, mut timeline, mut states) =
        (EventGenerator::default(), Timeline::default(), 0);
    for incarnation in 0..config.incarnations {
        let _context = Context(format!("incarnation {incarnation}"));
        disk = disk.with_direct_io(source.one_in(2));
        let ((), mut halted) =
            disk.record(|| run_incarnation(&disk, source, &mut generator, &mut timeline, config));
        halted.push(disk.clone());
        states += crash_at_every_step(&halted, &timeline, config);

        // Half of the incarnations crash in their last step, where a failed one has unsynced pages
        // in its cache.
        let crashed =
            &halted[halted.len() - 1 - source.choose(&[0, 1]) * source.index_below(halted.len())];
        disk = crashed
            .after(source.choose(&[Crash::Kill, Crash::PowerCut]), source.index_below(256) as u64);
        let (copy, step) = (|| disk.after(Crash::Kill, 0), crashed.steps());
        let found = check::assert_recovers(&copy(), timeline.get_allowed_versions(step));
        check::run_full_checks(&copy(), &found, incarnation as u64);
        timeline = timeline.next_incarnation(step, &found);
        if source.is_exhausted() {
            break;
        }
    }
    (states, disk)
}

fn choose_options(disk: &SimDisk, source: &mut ChoiceSource) -> Options {
    let options = disk.options().segment_bytes(source.choose(&[8 << 10, 16 << 10, 32 << 10]));
    options.checkpoint_bytes(source.choose(&[2 << 20, 2 << 20, 8000, 2000]))
}

fn run_incarnation(
    disk: &SimDisk,
    source: &mut ChoiceSource,
    generator: &mut EventGenerator,
    timeline: &mut Timeline,
    config: &ScenarioConfig,
) {
    let faults = [Fault::Error, Fault::Error, Fault::Full, Fault::ShortWrites];
    let fault = source
        .one_in(2)
        .then(|| (source.index_below(4 * config.operations) as u64, source.choose(&faults)));
    fault.inspect(|(step, fault)| disk.inject(*step, *fault));
    let _context = Context(format!("an incarnation with the fault {fault:?}"));
    let has_fault_fired =
        || fault.is_some_and(|(step, it)| it != Fault::ShortWrites && step < disk.steps());
    let assert_injected = |error: &StorageError| {
        let is_io = matches!(error, StorageError::Io { .. } | StorageError::Poisoned(_));
        assert!(is_io && has_fault_fired(), "{error}");
    };

    let log = match choose_options(disk, source).open(LOG) {
        Ok((log, _)) => log,
        Err(keelog::Error::Storage(error)) => return assert_injected(&error),
        Err(other) => panic!("{other}"),
    };
    timeline.acknowledge(disk.steps());
    let may_fail = fault.is_some();
    let mut workload = Workload { disk, log: &log, source, generator, timeline, may_fail };
    // A vacuum's copy of a segment is no part of the log until it is renamed.
    let mut has_only_copy_failed = false;
    for _ in 0..config.operations {
        let has_failed = has_fault_fired()
            && !has_only_copy_failed
            && fault.is_some_and(|(_, it)| it == Fault::Error);
        match workload.operate() {
            Ok(is_done) => assert!(!(is_done && has_failed), "acknowledged after a failure"),
            Err(error) => {
                has_only_copy_failed |= matches!(&error, StorageError::Io { path, .. }
                    if path.to_string_lossy().ends_with(".seg.tmp"));
                assert_injected(&error);
            }
        }
        if workload.source.is_exhausted() {
            break;
        }
    }
    if !has_fault_fired() && !may_fail {
        check::assert_matches_model(&log.reader(), timeline.latest_state());
    }
    match log.close() {
        Ok(()) => timeline.acknowledge(disk.steps()),
        Err(keelog::Error::Storage(error)) => assert_injected(&error),
        Err(other) => panic!("{other}"),
    }
}

fn crash_at_every_step(halted: &[SimDisk], timeline: &Timeline, config: &ScenarioConfig) -> u64 {
    let mut seen = HashSet::new();
    for disk in halted {
        let (step, mut repeats) = (disk.steps(), 0);
        let allowed = timeline.get_allowed_versions(step);
        for seed in 0..config.outcomes {
            let crash = if seed % 4 == 0 { Crash::Kill } else { Crash::PowerCut };
            let crashed = disk.after(crash, seed);
            if !seen.insert((compute_fingerprint(&crashed), allowed.as_ptr_range())) {
                // A step with no pending writes has few distinct outcomes.
                repeats += 1;
                if repeats > 3 + seed / 2 {
                    break;
                }
                continue;
            }
            let _context = Context(format!("{crash:?} in step {step}, outcome {seed}"));
            let state = check::assert_recovers(&crashed, allowed);
            if (seen.len() as u64).is_multiple_of(config.full_check_interval) {
                check::run_full_checks(&disk.after(crash, seed), &state, seen.len() as u64 + step);
            }
        }
    }
    seen.len() as u64
}

fn compute_fingerprint(disk: &SimDisk) -> u64 {
    let mut hasher = foldhash::quality::FixedState::default().build_hasher();
    for path in disk.files(LOG).unwrap_or_default() {
        (disk.read(&path).unwrap(), path).hash(&mut hasher);
    }
    hasher.finish()
}
