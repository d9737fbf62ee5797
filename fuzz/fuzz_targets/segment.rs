//! Segment bytes into `open`: no panic, a reader and a writer agree, a second open agrees with
//! the first, and no open destroys a byte.
//!
//! The input is split at each `FF FE`. The first piece holds two bytes of flags and then patches,
//! four bytes each. The others become records with good checksums.

#![no_main]

use keelog::testkit::internals::{edit_blocks, fill_segment};
use keelog::testkit::{Crash, SimDisk};
use keelog::{Event, Log, Plan, Position, Reader};
use sim::{LOG, check};

/// A header's checksum follows this many bytes.
const HEADER: usize = 76;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut start = 0;
    let ends = memchr::memmem::find_iter(input, b"\xFF\xFE").chain([input.len()]);
    let mut pieces = ends.map(|end| &input[std::mem::replace(&mut start, end + 2)..end]);
    let Some([flags, shorten, patches @ ..]) = pieces.next() else { return };

    let disk = SimDisk::new(0);
    let mut disk = cut_power(&disk, disk.options().segment_bytes(8 << 10).open(LOG).unwrap().0);
    let (path, mut bytes) = check::read_segments(&disk).pop_first().unwrap();
    fill_segment(&mut bytes, pieces);
    disk.write(&path, &bytes).unwrap();
    opens_consistently(&disk);

    // This gives the patches an index, and sealed and compressed segments, to work on.
    if let Ok((log, _)) = disk.options().segment_bytes(8 << 10).open(LOG) {
        if flags & 1 != 0 {
            _ = log.append([check::build_message("deleted", "text")]);
            _ = log.delete("deleted").and_then(|()| log.vacuum());
        }
        _ = (flags & 2 != 0).then(|| log.append([check::build_message("s", "more")]));
        _ = (flags & 4 != 0).then(|| log.close());
        disk = cut_power(&disk, log);
    }
    for (number, (path, mut bytes)) in check::read_segments(&disk).into_iter().enumerate() {
        let patch = |bytes: &mut Vec<u8>, index: usize| {
            for &[target, low, high, mask] in patches.as_chunks().0 {
                let at = usize::from(u16::from_le_bytes([low, high])) % bytes.len();
                bytes[at] ^= if usize::from(target % 2) == index % 2 { mask } else { 0 };
            }
        };
        if flags & 0x40 == 0 {
            patch(&mut bytes, number);
        } else {
            // Under the compression, the patches reach the records and the directory.
            let mut indexes = 0..;
            bytes =
                edit_blocks(&bytes, |plain| patch(plain, indexes.next().unwrap())).unwrap_or(bytes);
        }
        if flags & 8 != 0 {
            let crc = crc32fast::hash(&bytes[..HEADER]);
            bytes[HEADER..][..4].copy_from_slice(&crc.to_le_bytes());
        }
        if flags >> 4 & 3 == number as u8 + 1 {
            bytes.truncate(bytes.len() * usize::from(*shorten) / 256);
        }
        disk.write(&path, &bytes).unwrap();
    }
    opens_consistently(&disk);
    if flags & 0x80 != 0
        && let Ok(report) = disk.options().repair(LOG, "/repaired")
    {
        let reader = disk.options().open_reader("/repaired").unwrap();
        assert_eq!(reader.has_gap().unwrap(), report.has_gap);
        for session in reader.sessions().unwrap() {
            let events = reader.events(&session.name, 1).unwrap().to_vec().unwrap();
            assert_eq!(events.len() as u64, session.events, "a repaired log has no holes");
        }
    }
});

fn cut_power(disk: &SimDisk, log: Log) -> SimDisk {
    let next = disk.after(Crash::PowerCut, 0);
    check::drop_without_close(disk, log);
    next
}

type Answers = Vec<(String, Option<Plan>, Option<Vec<Event<'static>>>)>;

/// Everything that can be read, with `None` for an error.
fn answers(reader: &Reader) -> Option<(bool, Answers)> {
    _ = reader.all_events(Position::START).and_then(|mut events| events.to_vec());
    _ = reader.verify();
    let sessions = reader.sessions().ok()?.into_iter().map(|it| {
        _ = reader.history(&it.name);
        let events = reader.events(&it.name, 1).and_then(|mut it| it.to_vec());
        let plan = reader.plan(&it.name);
        (it.name, plan.ok(), events.ok())
    });
    Some((reader.recovery().ok()?.has_gap(), sessions.collect()))
}

fn opens_consistently(disk: &SimDisk) {
    let (disk, before) = (disk.after(Crash::Kill, 0), check::read_segments(disk));
    let read = disk.options().open_reader(LOG).ok().and_then(|reader| answers(&reader));
    let Ok((log, _)) = disk.options().open(LOG) else {
        return assert_eq!(read, None, "only the writer failed");
    };
    assert_eq!(answers(&log.reader()), read, "a reader answers as a writer does");
    let has_unread_damage = log.reader().verify().is_err_and(|error| error.is_damage());
    let disk = cut_power(&disk, log);
    check::assert_segments_preserved(&before, &disk);

    let (log, _) = match disk.options().open(LOG) {
        // A damaged tail can take the index's mark, and the rebuild then reads the old segments.
        Err(error) if error.is_damage() && has_unread_damage => return,
        opened => opened.unwrap(),
    };
    assert_eq!(answers(&log.reader()), read, "a second open answers as the first did");
    check::drop_without_close(&disk, log);
}
