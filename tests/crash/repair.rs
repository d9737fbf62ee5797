//! Repair of damaged logs: no panic, a valid new log, and every intact record salvaged.

use keelog::fs::SECTOR;
use keelog::testkit::SimDisk;
use keelog::{Body, Event, Position};

use crate::fixtures::{SmallLog, copy_disk, get_used_len, simulate_crashes};
use crate::sim::choices::ChoiceSource;
use crate::sim::scenario::{self, Context, ScenarioConfig};
use crate::sim::{LOG, check};

const REPAIRED: &str = "/new";

fn read_all_events(disk: &SimDisk, path: &str) -> Vec<(Position, Event<'static>)> {
    let events = disk.options().open_reader(path).unwrap().all_events(Position::START).unwrap();
    events.into_iter().map(Result::unwrap).collect()
}

/// Repairs `damaged`, and returns the positions of the events in `original` that the new log lacks.
fn repair_and_check(damaged: &SimDisk, original: &[(Position, Event)]) -> Vec<Position> {
    let before = check::read_segments(damaged);
    let report = damaged.options().repair(LOG, REPAIRED).unwrap();
    assert!(check::read_segments(damaged) == before, "the source is only read");
    let reader = damaged.options().open_reader(REPAIRED).unwrap();
    assert_eq!(reader.verify().unwrap().has_gap, report.has_gap);
    assert!(report.has_gap || !report.has_unknown_losses);

    let salvaged = read_all_events(damaged, REPAIRED);
    let is_new = |event: &&Event| original.iter().all(|(_, other)| other != *event);
    for event in salvaged.iter().map(|(_, event)| event).filter(is_new) {
        let may_be_undeleted = report.has_unknown_losses;
        assert!(event.body == Body::LogGap {} || may_be_undeleted, "{event} was not in the log");
    }
    let mut lost = original.to_vec();
    lost.retain(|(_, event)| salvaged.iter().all(|(_, other)| other != event));
    for (_, event) in &lost {
        let loss = report.losses.iter().find(|loss| loss.session == event.session);
        let mut missing = loss.into_iter().flat_map(|loss| &loss.missing);
        let is_listed = missing.any(|(first, last)| (*first..=*last).contains(&event.seq));
        // Only a loss at the end of a session may be missing from the report.
        let kept = reader.session(&event.session).unwrap().map_or(0, |it| it.events);
        let is_end = event.seq >= kept && report.has_unknown_losses;
        assert!(is_listed || is_end, "{event} is lost, and {report:?} does not say so");
    }
    for loss in &report.losses {
        let events = reader.events(&loss.session, 1).unwrap().to_vec().unwrap();
        let mut missing = loss.missing.iter().flat_map(|(first, last)| *first..=*last);
        assert!(missing.all(|seq| events[seq as usize - 1].body == Body::LogGap {}));
    }
    lost.into_iter().map(|(position, _)| position).collect()
}

#[test]
fn repair_salvages_every_record_that_damage_did_not_touch() {
    let log = SmallLog::new();
    let original = read_all_events(&log.closed, LOG);
    for (number, (path, bytes)) in (1..).zip(check::read_segments(&log.closed)) {
        let check = |description: String, corrupt: &dyn Fn(&SimDisk) -> std::io::Result<()>| {
            let (disk, _context) =
                (copy_disk(&log.closed), Context(format!("{description} of {path:?}")));
            corrupt(&disk).unwrap();
            let now = disk.read(&path).unwrap_or_default();
            for position in repair_and_check(&disk, &original).into_iter().map(u64::from) {
                let at = position as u32 as usize;
                let len = 18 + u32::from_le_bytes(bytes[at + 1..at + 5].try_into().unwrap());
                let record = at..at + len as usize;
                assert!(position >> 32 == number && now.get(record.clone()) != bytes.get(record));
            }
        };
        check("the loss".into(), &|disk| disk.lose(&path));
        for at in (0..80).chain(4096..get_used_len(&bytes)).step_by(13) {
            check(format!("byte {at}"), &|disk| disk.flip_bit(&path, at * 8 + at % 8));
            check(format!("{at} bytes"), &|disk| disk.truncate(&path, at));
        }
        for sector in 0..bytes.len() / SECTOR {
            check(format!("sector {sector}"), &|disk| disk.zero_sector(&path, sector));
            check(format!("8 over {sector}"), &|disk| disk.misplace_sector(&path, 8, sector));
        }
    }
}

/// These logs have forks, tombstones, torn tails and compacted segments.
#[test]
fn repair_loses_at_most_one_event_to_a_flipped_bit() {
    const CONFIG: ScenarioConfig =
        ScenarioConfig { incarnations: 3, operations: 25, outcomes: 0, full_check_interval: 1 };
    for seed in 0..20 {
        let mut source = ChoiceSource::seeded(seed);
        let (_, disk) = scenario::run_scenario(&mut source, &CONFIG);
        drop(disk.options().open(LOG).unwrap());
        let (original, segments) =
            (read_all_events(&disk, LOG), Vec::from_iter(check::read_segments(&disk)));
        let _context = Context(format!("seed {seed}"));
        assert_eq!(repair_and_check(&copy_disk(&disk), &original), []);
        for _ in 0..30 {
            let (path, bytes) = &segments[source.index_below(segments.len())];
            let at = match get_used_len(bytes).checked_sub(4096).filter(|len| *len > 0) {
                Some(len) if !source.one_in(6) => 4096 + source.index_below(len),
                _ => source.index_below(80),
            };
            let (disk, _context) = (copy_disk(&disk), Context(format!("byte {at} of {path:?}")));
            disk.flip_bit(path, at * 8 + source.index_below(8)).unwrap();
            let lost = repair_and_check(&disk, &original);
            assert!(lost.len() <= 1, "{lost:?}");
        }
    }
}

#[test]
fn a_repaired_log_is_created_atomically() {
    let disk = SmallLog::new().with_damaged_tail();
    let (_, halted) = disk.record(|| disk.options().repair(LOG, REPAIRED).unwrap());
    let expected = read_all_events(&disk, REPAIRED);
    let mut appeared = 0;
    for crashed in halted.iter().chain([&disk]).flat_map(simulate_crashes) {
        if crashed.files(REPAIRED).is_ok() {
            assert!(read_all_events(&crashed, REPAIRED) == expected);
            appeared += 1;
        } else {
            crashed.options().repair(LOG, REPAIRED).unwrap();
        }
        assert!(crashed.options().open_reader(REPAIRED).unwrap().verify().unwrap().has_gap);
    }
    assert!(appeared > 0 && halted.len() > 20);
}
