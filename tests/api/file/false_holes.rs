//! A file system that reports a hole where a file has data, as OpenZFS before 2.2.2 can.

use std::io::Result;
use std::path::Path;
use std::time::Duration;

use keelog::fs::{Access, Disk, File, RealDisk};
use keelog::{Options, Tail};

use super::support::*;
use crate::support::*;

/// Reports that every file's data ends at this offset.
#[derive(Clone, Copy, Debug)]
struct FalseHoleDisk(u64);

#[derive(Debug)]
struct FalseHoleFile(Box<dyn File>, u64);

impl Disk for FalseHoleDisk {
    fn open(&self, path: &Path, access: Access) -> Result<Box<dyn File>> {
        Ok(Box::new(FalseHoleFile(RealDisk.open(path, access)?, self.0)))
    }
    fn create_dir(&self, path: &Path) -> Result<()> {
        RealDisk.create_dir(path)
    }
    fn list(&self, dir: &Path) -> Result<Vec<String>> {
        RealDisk.list(dir)
    }
    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        RealDisk.rename(from, to)
    }
    fn remove(&self, path: &Path) -> Result<()> {
        RealDisk.remove(path)
    }
    fn sync_dir(&self, dir: &Path) -> Result<()> {
        RealDisk.sync_dir(dir)
    }
    fn lock(&self, path: &Path) -> Result<Option<Box<dyn Send + Sync>>> {
        RealDisk.lock(path)
    }
    fn is_locked(&self, path: &Path) -> Result<bool> {
        RealDisk.is_locked(path)
    }
    fn random(&self, bytes: &mut [u8]) -> Result<()> {
        RealDisk.random(bytes)
    }
    fn now_ms(&self) -> u64 {
        RealDisk.now_ms()
    }
    fn steady_clock(&self) -> Duration {
        RealDisk.steady_clock()
    }
}

impl File for FalseHoleFile {
    fn data_end(&self) -> Result<u64> {
        Ok(self.1)
    }
    fn size(&self) -> Result<u64> {
        self.0.size()
    }
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        self.0.read_at(offset, buffer)
    }
    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<usize> {
        self.0.write_at(offset, bytes)
    }
    fn set_size(&self, size: u64) -> Result<()> {
        self.0.set_size(size)
    }
    fn sync(&self) -> Result<()> {
        self.0.sync()
    }
    fn map(&self, offset: u64, len: usize) -> Result<Box<dyn AsRef<[u8]> + Send + Sync>> {
        self.0.map(offset, len)
    }
}

#[test]
fn a_false_hole_is_never_treated_as_the_end_of_the_log() {
    for data_end in [0, 4096, 8192, 16384] {
        let test_dir = TestDir::new();
        let log = test_dir.open();
        (0..60).for_each(|_| append_turn(&log, "s", "text"));
        drop(log);
        let options = Options::new().disk(FalseHoleDisk(data_end));
        assert_eq!(options.open_reader(test_dir.log_path()).unwrap().verify().unwrap().events, 420);
        assert_eq!(
            options.repair(test_dir.log_path(), test_dir.join("repaired")).unwrap().events,
            420
        );
        let (log, recovery) = options.open(test_dir.log_path()).unwrap();
        assert_eq!(recovery.tail(), Tail::Clean);
        append_turn(&log, "s", "text");
        assert_eq!(test_dir.open_reader().verify().unwrap().events, 427);
    }
}
