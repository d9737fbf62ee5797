//! Damage to acknowledged bytes is reported, or loses nothing.

use keelog::fs::SECTOR;
use keelog::testkit::{Crash, SimDisk};
use keelog::{Body, CallStatus, Error, Mode, Reason, Tail};

use crate::fixtures::{SmallLog, copy_disk, get_used_len, open_log, read_state};
use crate::sim::model::{self, State, count_events};
use crate::sim::scenario::Context;
use crate::sim::{LOG, check};

/// Returns whether the damage on `disk` is reported. Asserts that unreported damage loses nothing,
/// and that every recovered event is in `state`.
pub fn is_reported(disk: &SimDisk, state: &State) -> bool {
    let opened = disk.options().open(LOG).and_then(|(log, recovery)| {
        let found = model::read_state(&log.reader());
        if recovery.has_gap() && found.is_ok() {
            let next = disk.after(Crash::PowerCut, 0).options().open_reader(LOG);
            let next = next.expect("a log that opened once opens again");
            assert!(
                next.has_gap().unwrap()
                    && model::read_state(&next).ok().as_ref() == found.as_ref().ok()
            );
        }
        check::drop_without_close(disk, log);
        Ok((found?, recovery.has_gap()))
    });
    match opened {
        Err(error) => assert!(error.is_damage(), "{error}"),
        Ok((found, true)) => {
            for (name, events) in &found {
                let kept = events.iter().filter(|event| event.body != Body::LogGap {});
                assert!(state[name].starts_with(&kept.cloned().collect::<Vec<_>>()));
            }
        }
        Ok((found, false)) => {
            assert!(found == *state, "silently left with {:?}", count_events(&found));
            return false;
        }
    }
    true
}

#[test]
fn every_bit_flip_is_reported_or_loses_nothing() {
    let log = SmallLog::new();
    let (mut flips, mut reported) = (0, 0);
    for disk in [&log.killed, &log.closed] {
        for (path, bytes) in check::read_segments(disk) {
            // The header, the seal, the records, and the first of the unwritten space.
            let offsets = (0..96).chain(512..528).chain(4096..get_used_len(&bytes) + 16);
            for bit in offsets.flat_map(|offset| offset * 8..offset * 8 + 8) {
                let (disk, _context) = (copy_disk(disk), Context(format!("bit {bit} of {path:?}")));
                disk.flip_bit(&path, bit).unwrap();
                (flips, reported) =
                    (flips + 1, reported + u32::from(is_reported(&disk, &log.state)));
            }
        }
    }
    println!("{flips} bit flips, {reported} reported");
}

#[test]
fn every_truncation_is_reported_or_loses_nothing() {
    let log = SmallLog::new();
    let (mut truncations, mut reported) = (0, 0);
    for disk in [&log.killed, &log.closed] {
        for (path, bytes) in check::read_segments(disk) {
            for len in 0..bytes.len() {
                let (disk, _context) =
                    (copy_disk(disk), Context(format!("{len} bytes of {path:?}")));
                disk.truncate(&path, len).unwrap();
                (truncations, reported) =
                    (truncations + 1, reported + u32::from(is_reported(&disk, &log.state)));
            }
        }
    }
    println!("{truncations} truncations, {reported} reported");
}

/// A killed log is excluded: a zeroed last write is indistinguishable from a torn one.
#[test]
fn every_zeroed_or_misplaced_sector_of_a_closed_log_is_reported_or_loses_nothing() {
    let log = SmallLog::new();
    let without_index = copy_disk(&log.closed);
    without_index.lose("/log/index.sums").unwrap();
    for disk in [&log.closed, &without_index] {
        for (path, bytes) in check::read_segments(disk) {
            let sectors = 0..bytes.len() / SECTOR;
            for (from, to) in sectors.clone().flat_map(|a| sectors.clone().map(move |b| (a, b))) {
                let (disk, _context) =
                    (copy_disk(disk), Context(format!("{from} to {to} of {path:?}")));
                match from == to {
                    true => disk.zero_sector(&path, to).unwrap(),
                    false => disk.misplace_sector(&path, from, to).unwrap(),
                }
                is_reported(&disk, &log.state);
            }
        }
    }
}

#[test]
fn every_lost_segment_is_reported() {
    let log = SmallLog::new();
    let new_disk = SimDisk::new(3);
    let writer = open_log(&new_disk);
    writer.append([check::build_message("s", "the only event, in the only segment")]).unwrap();
    for disk in [&log.killed, &log.closed, &copy_disk(&new_disk)] {
        for path in check::read_segments(disk).keys() {
            let (state, disk) = (read_state(disk), copy_disk(disk));
            disk.lose(path).unwrap();
            assert!(is_reported(&disk, &state), "{path:?}");
        }
    }
}

#[test]
fn a_damaged_dispatch_stops_every_tool_until_the_gap_is_accepted() {
    let disk = SmallLog::new().with_damaged_tail();
    assert_eq!(disk.options().open(LOG).unwrap().1.tail(), Tail::DamagedTail);

    let (log, recovery) = disk.options().open(LOG).unwrap();
    assert!(recovery.has_gap(), "the gap outlives the open that found it");
    let run = log.session("new").unwrap().start_run().unwrap();
    let dispatch = || run.dispatch("c1", "search", (), Mode::ReplaySafe).map(drop);
    assert!(matches!(dispatch(), Err(Error::Refused { .. })));
    log.accept_gap("checked").unwrap();
    dispatch().unwrap();
    let charge = &log.plan("open").unwrap().decisions[0];
    assert_eq!((charge.status, charge.reason), (CallStatus::Indeterminate, Reason::LogGap));
}
