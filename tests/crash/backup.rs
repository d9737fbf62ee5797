//! The crash explorer over backup.

use std::cell::Cell;

use keelog::Body;
use keelog::testkit::{Crash, Explorer, Outcome, SimDisk};

use crate::fixtures::{SmallLog, open_log};
use crate::sim::check::{self, build_message};
use crate::sim::{LOG, model};

const COPY: &str = "/copy";

#[test]
fn a_backup_is_atomic_and_has_a_gap_unless_its_source_was_closed() {
    let log = SmallLog::new();
    for (start, has_gap) in [(&log.closed, false), (&log.killed, true)] {
        let agent = |disk: &SimDisk, is_acknowledged: &Cell<bool>| -> Outcome {
            if disk.files(COPY).is_err() {
                assert!(!is_acknowledged.get(), "a finished backup was lost");
                assert_eq!(disk.options().open_reader(LOG)?.backup(COPY)?.has_gap, has_gap);
                is_acknowledged.set(true);
            }
            Ok(())
        };
        let invariant = |disk: &SimDisk, _: &_| -> Outcome {
            assert!(
                check::read_segments(disk) == check::read_segments(start),
                "the source is only read"
            );
            let copy = disk.options().open_reader(COPY)?;
            assert_eq!(copy.verify()?.has_gap, has_gap);
            let mut found = model::read_state(&copy)?;
            for events in found.values_mut().map(std::sync::Arc::make_mut) {
                events.pop_if(|last| has_gap && last.body == Body::LogGap {});
            }
            assert!(found == log.state);
            Ok(())
        };
        Explorer::new(Cell::default, agent, invariant).starting_from(start).explore().unwrap();
    }
}

#[test]
fn a_backup_by_the_writer_holds_its_buffered_appends() {
    let disk = SimDisk::new(0);
    let log = open_log(&disk);
    log.buffered().append([build_message("s", "not yet on disk")]).unwrap();
    assert!(log.reader().backup(COPY).unwrap().has_gap);
    let copy = disk.after(Crash::PowerCut, 0).options().open_reader(COPY).unwrap();
    assert_eq!(
        model::read_state(&copy).unwrap()["s"][0],
        model::read_state(&log.reader()).unwrap()["s"][0]
    );
}
