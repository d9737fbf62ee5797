//! What the workloads measure of stores after their own compaction.

use std::os::fd::AsRawFd;
use std::path::Path;

use tempfile::TempDir;

use super::medians;
use crate::report::{Figures, Unit};
use crate::stores::{BULK_BYTES, Contender};
use crate::support::{bytes_on_disk, timed};

pub fn compact_all(contenders: &[Contender], dirs: &[TempDir]) -> Figures {
    let compact = |(contender, dir): (&Contender, &TempDir)| {
        let mut store = (contender.open)(dir.path(), BULK_BYTES);
        timed(|| store.compact()).0
    };
    let seconds = contenders.iter().zip(dirs).map(compact).collect();
    medians(Unit::Seconds, contenders.iter().map(|it| it.name), &[seconds])
}

/// Returns the bytes that each directory occupies, divided by `divisor`.
pub fn measure_sizes(contenders: &[Contender], dirs: &[TempDir], divisor: f64) -> Figures {
    let sizes = dirs.iter().map(|dir| bytes_on_disk(dir.path()) as f64 / divisor).collect();
    medians(Unit::Bytes, contenders.iter().map(|it| it.name), &[sizes])
}

fn evict_from_page_cache(path: &Path) {
    if path.is_dir() {
        return path
            .read_dir()
            .unwrap()
            .for_each(|entry| evict_from_page_cache(&entry.unwrap().path()));
    }
    // A socket cannot be opened.
    if let Ok(file) = std::fs::File::open(path) {
        file.sync_all().unwrap();
        // SAFETY: the descriptor is open, and the call takes no pointer.
        assert_eq!(
            unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) },
            0
        );
    }
}

/// Times the read of each of `sessions`, given with its bytes, on a warm page cache and then on a
/// cold one. For a cold read the store is opened afresh and reads another session, and its files are then evicted.
pub fn time_session_reads(
    contenders: &[Contender],
    dirs: &[TempDir],
    sessions: &[(usize, usize)],
) -> [Figures; 2] {
    let mut sessions = sessions.to_vec();
    fastrand::Rng::with_seed(1).shuffle(&mut sessions);
    let open = |index: usize| (contenders[index].open)(dirs[index].path(), BULK_BYTES);
    let run_turn = |time_read: &dyn Fn(usize) -> (f64, Option<usize>), expected_bytes| {
        let (mut seconds, mut order) = (vec![0.0; dirs.len()], Vec::from_iter(0..dirs.len()));
        fastrand::shuffle(&mut order);
        for index in order {
            let bytes;
            (seconds[index], bytes) = time_read(index);
            assert_eq!(bytes, Some(expected_bytes), "{}", contenders[index].name);
        }
        seconds
    };
    let stores = Vec::from_iter((0..dirs.len()).map(open));
    let time_warm = |&(session, bytes): &(usize, usize)| {
        run_turn(&|index| timed(|| stores[index].read_session(session)), bytes)
    };
    dirs.iter().for_each(|dir| read_into_page_cache(dir.path()));
    let warm = Vec::from_iter(sessions.iter().map(time_warm));
    drop(stores);
    let time_cold = |&(session, bytes): &(usize, usize)| {
        let time_read = |index| {
            let store = open(index);
            store.read_session(sessions[sessions.len() - 1].0);
            evict_from_page_cache(dirs[index].path());
            timed(|| store.read_session(session))
        };
        run_turn(&time_read, bytes)
    };
    let cold = Vec::from_iter(sessions.iter().take(15).map(time_cold));
    [warm, cold].map(|turns| medians(Unit::Seconds, contenders.iter().map(|it| it.name), &turns))
}

fn read_into_page_cache(path: &Path) {
    if path.is_dir() {
        path.read_dir().unwrap().for_each(|entry| read_into_page_cache(&entry.unwrap().path()));
    } else if let Ok(mut file) = std::fs::File::open(path) {
        std::io::copy(&mut file, &mut std::io::sink()).unwrap();
    }
}
