//! A log that belongs to another user than the process.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use keelog::{Log, Options};

use crate::child;

const NOBODY: u32 = 65534;

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn write_sessions(log: &Log, prefix: &str) {
    for index in 0..20 {
        let run = log.session(&format!("{prefix}{index}")).unwrap().start_run().unwrap();
        run.user_message("x".repeat(1000)).and_then(|_| run.finish()).unwrap();
    }
}

#[test]
#[ignore = "a child process"]
fn unprivileged_writer() {
    let Some((path, prefix)) = child::get_arguments() else { return };
    // SAFETY: plain system calls.
    assert!(!is_root() || unsafe { libc::setgid(NOBODY) == 0 && libc::setuid(NOBODY) == 0 });
    write_sessions(&Log::open(path).unwrap().0, &prefix);
}

#[test]
fn files_that_root_writes_keep_the_owner_of_the_log() {
    if !child::require_feature(is_root(), "root") {
        return;
    }
    for directory_owner in [NOBODY, 0] {
        let dir = tempfile::tempdir().unwrap();
        let [path, backup, repaired] = ["log", "backup", "repaired"].map(|it| dir.path().join(it));
        fs::create_dir(&path).unwrap();
        chown(&path, Some(directory_owner), Some(directory_owner)).unwrap();
        for path in [dir.path(), &path] {
            fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
        }
        child::run_to_completion("ownership::unprivileged_writer", &path, "before");

        for name in ["lock", "reserve", "index.redb", "index.sums"] {
            fs::remove_file(path.join(name)).unwrap();
        }
        let log = Options::new().segment_bytes(8 << 10).open(&path).unwrap().0;
        log.delete("before0").and_then(|()| log.vacuum()).unwrap();
        write_sessions(&log, "root");
        log.close().unwrap();
        log.reader().backup(&backup).unwrap();
        Options::new().repair(&path, &repaired).unwrap();

        for path in [path, backup, repaired] {
            for entry in fs::read_dir(&path).unwrap().map(Result::unwrap) {
                let metadata = entry.metadata().unwrap();
                assert_eq!((metadata.uid(), metadata.gid()), (NOBODY, NOBODY), "{entry:?}");
            }
            child::run_to_completion("ownership::unprivileged_writer", &path, "after");
        }
    }
}

#[test]
fn a_log_can_be_created_below_an_unreadable_directory() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("log");
    let set_mode = |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode));
    fs::create_dir(&path).and_then(|()| set_mode(&path, 0o777)).unwrap();
    set_mode(dir.path(), 0o111).unwrap();
    child::run_to_completion("ownership::unprivileged_writer", &path, "s");
    set_mode(dir.path(), 0o700).unwrap();
    assert_eq!(keelog::Reader::open(path).unwrap().verify().unwrap().sessions, 20);
}
