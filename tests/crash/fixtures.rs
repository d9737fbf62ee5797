//! Fixtures and helpers of the named tests.

use std::path::PathBuf;

use keelog::testkit::{Crash, SimDisk};
use keelog::{Log, Mode, Options};

use crate::sim::model::{self, State};
use crate::sim::{LOG, check};

/// Returns an empty disk with direct I/O, and one without.
pub fn create_disk_per_write_path() -> [SimDisk; 2] {
    [true, false].map(|direct| SimDisk::new(1).with_direct_io(direct))
}

/// Options that make a log rotate after 4 KiB of records.
pub fn small_segment_options(disk: &SimDisk) -> Options {
    disk.options().segment_bytes(8 << 10)
}

pub fn open_log(disk: &SimDisk) -> Log {
    small_segment_options(disk).open(LOG).unwrap().0
}

pub fn copy_disk(disk: &SimDisk) -> SimDisk {
    disk.after(Crash::Kill, 0)
}

/// Returns `disk` after each of 12 power cuts, and after a kill.
pub fn simulate_crashes(disk: &SimDisk) -> impl Iterator<Item = SimDisk> {
    (0..12).map(|seed| disk.after(Crash::PowerCut, seed)).chain([copy_disk(disk)])
}

pub fn read_state(disk: &SimDisk) -> State {
    model::read_state(&disk.options().open_reader(LOG).unwrap()).unwrap()
}

pub fn get_last_segment_path(disk: &SimDisk) -> PathBuf {
    check::read_segments(disk).pop_last().unwrap().0
}

/// The offset just past the last byte that is not zero.
pub fn get_used_len(bytes: &[u8]) -> usize {
    bytes.iter().rposition(|byte| *byte != 0).map_or(0, |at| at + 1)
}

/// Two sessions in two segments, all acknowledged. The last record is the dispatch of a charge.
pub struct SmallLog {
    pub state: State,
    /// The disk after a kill, with no index.
    pub killed: SimDisk,
    /// After a clean close, with an index.
    pub closed: SimDisk,
}

impl SmallLog {
    pub fn new() -> SmallLog {
        let disk = SimDisk::new(2);
        let log = open_log(&disk);
        let done = log.session("done").unwrap().start_run().unwrap();
        done.user_message("x".repeat(600)).unwrap();
        done.finish().unwrap();
        // A vacuum would rotate too, but it leaves an index. A batch that does not fit does not.
        let run = log.session("open").unwrap().start_run().unwrap();
        run.user_message("y".repeat(3400)).unwrap();
        let _running = run.tool_call("c1", "charge", 5).unwrap().dispatch(Mode::default()).unwrap();
        let killed = copy_disk(&disk);
        log.close().unwrap();
        assert_eq!(check::read_segments(&killed).len(), 2);
        SmallLog { state: read_state(&killed), killed, closed: copy_disk(&disk) }
    }

    /// The killed log, with a bit of its last record flipped.
    pub fn with_damaged_tail(&self) -> SimDisk {
        let (disk, path) = (copy_disk(&self.killed), get_last_segment_path(&self.killed));
        disk.flip_bit(&path, (get_used_len(&disk.read(&path).unwrap()) - 20) * 8).unwrap();
        disk
    }
}
