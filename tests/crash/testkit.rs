//! Tests of `keelog::testkit`. A disk that simulates too few faults would let every other test
//! pass.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::Path;

use keelog::fs::{Access, Disk, File, SECTOR};
use keelog::testkit::{Crash, CrashPoint, Explorer, Fault, Outcome, SimDisk};

use crate::fixtures::{get_used_len, open_log};
use crate::sim::check;

const FILE: &str = "/file";

/// A durable file of two sectors of zeros.
fn create_file(seed: u64) -> (SimDisk, Box<dyn File>) {
    let disk = SimDisk::new(seed);
    disk.write(FILE, &[0; 2 * SECTOR]).unwrap();
    let file = disk.open(Path::new(FILE), Access::Write).unwrap();
    (disk, file)
}

fn collect_outcomes<T: Ord>(
    disk: &SimDisk,
    crash: Crash,
    inspect: impl Fn(&SimDisk) -> T,
) -> BTreeSet<T> {
    (0..400).map(|seed| inspect(&disk.after(crash, seed))).collect()
}

fn read_file(disk: &SimDisk) -> Vec<u8> {
    disk.read(FILE).unwrap()
}

#[test]
fn a_power_cut_tears_what_is_not_synced_and_a_kill_does_not() {
    let (disk, file) = create_file(0);
    file.write_all(0, &[1; 2 * SECTOR]).unwrap();
    let torn = collect_outcomes(&disk, Crash::PowerCut, read_file);
    for sectors in [[0, 0], [0, 1], [1, 0], [1, 1]] {
        assert!(torn.contains(&sectors.map(|byte| [byte; SECTOR]).concat()), "{sectors:?}");
    }
    assert!(torn.iter().any(|bytes| !get_used_len(bytes).is_multiple_of(SECTOR)), "cut at a byte");

    let whole = BTreeSet::from([vec![1; 2 * SECTOR]]);
    assert_eq!(collect_outcomes(&disk, Crash::Kill, read_file), whole);
    assert!(collect_outcomes(&disk.after(Crash::Kill, 0), Crash::PowerCut, read_file).len() > 1);
    file.sync().unwrap();
    assert_eq!(collect_outcomes(&disk, Crash::PowerCut, read_file), whole);
}

#[test]
fn file_lengths_and_directory_entries_need_their_own_syncs() {
    let (disk, file) = create_file(0);
    file.set_size(1).unwrap();
    assert_eq!(
        collect_outcomes(&disk, Crash::PowerCut, |it| read_file(it).len()),
        [1, 2 * SECTOR].into()
    );

    disk.rename(Path::new(FILE), Path::new("/new")).unwrap();
    file.sync().unwrap();
    let names =
        || collect_outcomes(&disk, Crash::PowerCut, |it| it.list(Path::new("/")).unwrap().concat());
    assert_eq!(names(), ["file".into(), "new".into()].into());
    disk.sync_dir(Path::new("/")).unwrap();
    assert_eq!(names(), ["new".into()].into());
}

#[test]
fn a_failed_sync_leaves_pages_that_look_clean() {
    let is_lost = |seed| {
        let (disk, file) = create_file(seed);
        file.write_all(0, &[1; 2 * SECTOR]).unwrap();
        disk.inject(disk.steps(), Fault::Error);
        file.sync().unwrap_err();
        file.sync().unwrap();
        assert_eq!(read_file(&disk), [1; 2 * SECTOR]);
        read_file(&disk.after(Crash::PowerCut, 0)) != read_file(&disk)
    };
    assert!((0..8).any(is_lost));
}

#[test]
fn writes_can_be_short_refused_or_out_of_space() {
    let (disk, file) = create_file(0);
    let direct = disk.open(Path::new(FILE), Access::Direct).unwrap();
    assert_eq!(direct.write_at(1, &[1]).unwrap_err().kind(), ErrorKind::InvalidInput);
    let refused = disk.clone().with_direct_io(false).open(Path::new(FILE), Access::Direct);
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unsupported);

    disk.inject(0, Fault::ShortWrites);
    file.write_all(0, &[1; 2 * SECTOR]).unwrap();
    assert!(disk.steps() > 1 && read_file(&disk) == [1; 2 * SECTOR]);
    disk.inject(disk.steps(), Fault::Full);
    assert_eq!(file.write_all(0, &[2; 2 * SECTOR]).unwrap_err().kind(), ErrorKind::StorageFull);
}

#[test]
fn a_seed_determines_every_byte() {
    let files = |seed| {
        let disk = SimDisk::new(seed);
        open_log(&disk)
            .append(["a", "b", "c"].map(|it| check::build_message(it, "hello")))
            .unwrap();
        disk.files("/log").unwrap().into_iter().map(|it| disk.read(it).unwrap()).collect::<Vec<_>>()
    };
    assert!(files(1) == files(1) && files(1) != files(2));
}

#[test]
fn the_explorer_crashes_on_both_sides_of_an_effect_and_inside_recovery() {
    let agent = |disk: &SimDisk, count: &Cell<u32>| -> Outcome {
        Ok(disk.effect(|| count.set(count.get() + 1))?)
    };
    let at_most = |limit| {
        let invariant = move |_: &SimDisk, count: &Cell<u32>| -> Outcome {
            assert!(count.get() <= limit, "too many");
            Ok(())
        };
        Explorer::new(Cell::default, agent, invariant).seeds(5..6)
    };
    // Three steps and two kinds of crash, to a depth of two.
    assert_eq!(at_most(3).explore(), Ok(1 + 6 + 36));
    assert_eq!(at_most(2).depth(1).explore(), Ok(1 + 6));
    let failure = at_most(2).explore().unwrap_err();
    assert_eq!((&*failure.point.to_string(), &*failure.message), ("5:kill@1:kill@1", "too many"));
    assert_eq!(at_most(2).replay(&"5:kill@1:kill@1".parse().unwrap()), Err(failure));
    assert_eq!(at_most(2).replay(&"5:kill@1:power@0".parse().unwrap()), Ok(()));
    assert!(at_most(2).replay(&"5:kill@99".parse().unwrap()).is_err());
    assert!("5:fire@1".parse::<CrashPoint>().is_err());
}
