//! Helpers that read and damage the files of a log.

use std::fs;
use std::path::{Path, PathBuf};

use keelog::testkit::internals::expand_blocks;
use keelog::{Error, Log, Mode, Options, Reader};
use tempfile::TempDir;

use crate::support::{append_turn, small_segment_options, start_run};

/// A temporary directory with a log at [`TestDir::log_path`].
pub struct TestDir(TempDir);

impl TestDir {
    pub fn new() -> Self {
        TestDir(tempfile::tempdir().unwrap())
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn log_path(&self) -> PathBuf {
        self.join("log")
    }

    pub fn open(&self) -> Log {
        Log::open(self.log_path()).unwrap().0
    }

    /// Opens the log with [`small_segment_options`].
    pub fn open_with_small_segments(&self) -> Log {
        small_segment_options().open(self.log_path()).unwrap().0
    }

    pub fn open_reader(&self) -> Reader {
        Reader::open(self.log_path()).unwrap()
    }
}

/// Returns the path and contents of each file in `dir`, sorted by path.
pub fn read_files(dir: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = paths
        .filter(|path| path.is_file())
        .map(|path| (path.clone(), fs::read(path).unwrap()))
        .collect();
    files.sort();
    files
}

pub fn copy_directory(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for (path, bytes) in read_files(from) {
        fs::write(to.join(path.file_name().unwrap()), bytes).unwrap();
    }
}

/// Returns the first file in `dir` that contains `text`, compressed or not, and the offset of the match.
pub fn find_text(dir: &Path, text: &str) -> Option<(PathBuf, usize)> {
    read_files(dir).into_iter().find_map(|(path, bytes)| {
        Some((path, memchr::memmem::find(&expand_blocks(&bytes), text.as_bytes())?))
    })
}

pub fn edit_file(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// Flips the lowest bit of the first byte that [`find_text`] finds, and returns its location.
pub fn flip_bit_in_text(dir: &Path, text: &str) -> (PathBuf, usize) {
    let (path, offset) = find_text(dir, text).unwrap();
    edit_file(&path, |bytes| bytes[offset] ^= 1);
    (path, offset)
}

pub fn get_segment_path(dir: &Path, number: u32) -> PathBuf {
    dir.join(format!("{number:010}.seg"))
}

/// Returns the path and contents of each segment file, oldest first.
pub fn list_segment_files(test_dir: &TestDir) -> Vec<(PathBuf, Vec<u8>)> {
    let files = read_files(&test_dir.log_path()).into_iter();
    files.filter(|(path, _)| path.extension().is_some_and(|it| it == "seg")).collect()
}

/// Repairs the log into the directory `new`, and returns the report and a reader of the result.
pub fn repair_log(test_dir: &TestDir) -> (keelog::Repaired, Reader) {
    let before = read_files(&test_dir.log_path());
    let repaired = Options::new().repair(test_dir.log_path(), test_dir.join("new")).unwrap();
    assert!(read_files(&test_dir.log_path()) == before, "repair modified its source");
    let reader = Reader::open(test_dir.join("new")).unwrap();
    assert_eq!(reader.verify().unwrap().has_gap, repaired.has_gap);
    (repaired, reader)
}

/// Creates a closed log with ten turns in each of sessions `a`, `b` and `c`, over many segments.
pub fn create_populated_log() -> TestDir {
    let test_dir = TestDir::new();
    let log = test_dir.open_with_small_segments();
    (0..30).for_each(|n| append_turn(&log, ["a", "b", "c"][n % 3], &format!("turn {n}.")));
    test_dir
}

/// Copies a log of release 0.1.0, whose vacuum has rewritten the segments 1 and 3.
pub fn copy_version_1_log() -> TestDir {
    let test_dir = TestDir::new();
    copy_directory(
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/v1/log").as_ref(),
        &test_dir.log_path(),
    );
    test_dir
}

/// Returns the debug form of the storage error in `result`.
pub fn get_cause<T: std::fmt::Debug>(result: keelog::Result<T>) -> String {
    match result {
        Err(Error::Storage(cause)) => format!("{cause:?}"),
        other => panic!("expected a storage error, got {other:?}"),
    }
}

/// Calls `write`, then copies the files while the log is open, so that the copy has no close
/// marker.
pub fn create_killed_log(write: impl FnOnce(&Log)) -> TestDir {
    let (source, test_dir) = (TestDir::new(), TestDir::new());
    let log = source.open();
    write(&log);
    copy_directory(&source.log_path(), &test_dir.log_path());
    test_dir
}

pub fn append_dispatched_call(log: &Log) {
    let run = start_run(log, "s");
    drop(run.tool_call("c", "t", "second last").unwrap().dispatch(Mode::Idempotent).unwrap());
}
