//! What the hardware allows, with no log in the way.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::yield_now;
use std::time::{Duration, Instant};

use keelog::fs::{Access, BLOCK, Disk, RealDisk};

const SPACE: usize = 32 << 20;

/// Direct, synced appends into space that already holds zeros: in sectors or in blocks, whichever
/// this disk does faster.
pub struct WriteFloor {
    file: File,
    unit: usize,
    offset: usize,
    buffer: memmap2::MmapMut,
}

impl WriteFloor {
    pub fn new(path: &Path) -> Self {
        let (file, buffer) = (open_direct(path), memmap2::MmapMut::map_anon(1 << 20).unwrap());
        (0..SPACE as u64)
            .step_by(buffer.len())
            .for_each(|at| file.write_all_at(&buffer, at).unwrap());
        let sector = RealDisk.open(path, Access::Direct).unwrap().alignment();
        let mut floor = WriteFloor { file, unit: sector, offset: 0, buffer };
        let mut seconds = [(sector, 0.0), (BLOCK, 0.0)];
        for turn in 0..200 {
            let (unit, seconds) = &mut seconds[turn % 2];
            (floor.unit, floor.offset) = (*unit, turn * BLOCK);
            *seconds += super::timed(|| (0..16).for_each(|_| floor.append(&[b'x'; 256]))).0;
        }
        let (unit, _) = seconds.into_iter().min_by(|a, b| f64::total_cmp(&a.1, &b.1)).unwrap();
        WriteFloor { unit, ..floor }
    }

    pub fn append(&mut self, payload: &[u8]) {
        if self.offset + payload.len() > SPACE {
            self.offset = 0;
        }
        let kept = self.offset % self.unit;
        let end = kept + payload.len();
        self.buffer[kept..end].copy_from_slice(payload);
        self.file
            .write_all_at(
                &self.buffer[..end.next_multiple_of(self.unit)],
                (self.offset - kept) as u64,
            )
            .unwrap();
        self.buffer.copy_within(end - end % self.unit..end, 0);
        self.offset += payload.len();
    }
}

/// Group commit of bare payloads onto a [`WriteFloor`], by threads that yield and never sleep.
pub struct GroupFloor {
    /// How many a leader waits for. Past 32, it is better to write while the rest get ready.
    crowd: usize,
    /// The payloads that wait, and the round that will write them.
    queue: Mutex<(Vec<u8>, usize)>,
    arrivals: AtomicUsize,
    finished_rounds: AtomicUsize,
    lead: Mutex<(WriteFloor, Vec<u8>)>,
}

impl GroupFloor {
    pub fn new(path: &Path, threads: usize) -> Self {
        let (queue, arrivals, finished_rounds) = Default::default();
        let lead = Mutex::new((WriteFloor::new(path), Vec::new()));
        GroupFloor { crowd: threads.min(32), queue, arrivals, finished_rounds, lead }
    }

    pub fn append(&self, payload: &[u8]) {
        let mut queue = self.queue.lock().unwrap();
        queue.0.extend_from_slice(payload);
        self.arrivals.fetch_add(1, SeqCst);
        let round = queue.1;
        drop(queue);
        let is_durable = || self.finished_rounds.load(SeqCst) > round;
        while !is_durable() {
            match self.lead.try_lock() {
                Ok(mut lead) if !is_durable() => self.write_round(&mut lead),
                Ok(_) => {}
                Err(_) => yield_now(),
            }
        }
    }

    fn write_round(&self, (floor, payloads): &mut (WriteFloor, Vec<u8>)) {
        let deadline = Instant::now() + Duration::from_micros(400);
        while self.arrivals.load(SeqCst) < self.crowd && Instant::now() < deadline {
            yield_now();
        }
        payloads.clear();
        let mut queue = self.queue.lock().unwrap();
        std::mem::swap(&mut queue.0, payloads);
        queue.1 += 1;
        self.arrivals.store(0, SeqCst);
        drop(queue);
        floor.append(payloads);
        self.finished_rounds.fetch_add(1, SeqCst);
    }
}

/// Direct, synced appends of large commits, from a huge page into space that was never written.
pub struct BulkFloor {
    file: File,
    offset: u64,
    buffer: memmap2::MmapMut,
}

impl BulkFloor {
    pub fn new(path: &Path) -> Self {
        let file = open_direct(path);
        file.set_len(1 << 30).unwrap();
        let buffer = memmap2::MmapMut::map_anon(2 << 20).unwrap();
        buffer.advise(memmap2::Advice::HugePage).unwrap();
        BulkFloor { file, offset: 0, buffer }
    }

    pub fn append(&mut self, payloads: &[u8]) {
        let len = payloads.len().next_multiple_of(4096);
        self.buffer[..payloads.len()].copy_from_slice(payloads);
        self.file.write_all_at(&self.buffer[..len], self.offset).unwrap();
        self.offset += len as u64;
    }
}

fn open_direct(path: &Path) -> File {
    let flags = libc::O_DIRECT | libc::O_DSYNC;
    File::options().write(true).create(true).custom_flags(flags).open(path).unwrap()
}

/// Maps a file, and checksums it in pieces of `bytes`.
pub fn checksum_file(path: &Path, bytes: usize) -> u32 {
    // SAFETY: the benchmark made the file, and nothing changes it.
    let map = unsafe { memmap2::Mmap::map(&File::open(path).unwrap()).unwrap() };
    map.chunks(bytes).fold(0, |all, piece| all ^ crc32fast::hash(piece))
}
