//! A real file system that fills up: a tmpfs in a mount namespace of the child process.
#![cfg(target_os = "linux")]

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use keelog::{Body, Error, Event, Json, Log, Reader, RunStatus, StorageError};

use crate::child;

fn run_on_tmpfs(test: &str, argument: &str) {
    run_on_tmpfs_with("size=24m,nr_inodes=200", test, argument);
}

fn run_on_tmpfs_with(options: &str, test: &str, argument: &str) {
    let dir = tempfile::tempdir().unwrap();
    let child = child::build_command(test, dir.path(), argument);
    let script = &format!(r#"mount -t tmpfs -o {options} tmpfs "$CHILD_DIR" && exec "$@""#);
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", script, "sh"]);
    command.arg(child.get_program()).args(child.get_args());
    command.envs(child.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let probe = Command::new("unshare").args(["--map-root-user", "--mount", "true"]).status();
    if child::require_feature(probe.is_ok_and(|it| it.success()), "user namespaces") {
        assert!(command.status().unwrap().success());
    }
}

fn append_session(log: &Log, name: &str, len: usize) -> keelog::Result<()> {
    // Random text, since a vacuum would compress any other to almost nothing.
    let mut rng = fastrand::Rng::with_seed(crc32fast::hash(name.as_bytes()).into());
    let text = String::from_iter((0..len).map(|_| rng.alphanumeric()));
    let message = Body::UserMessage { content: Json::string(&text) };
    let bodies = [message, Body::RunEnded { status: RunStatus::Completed }];
    log.append(bodies.map(|body| Event::new(name, "r", body))).map(drop)
}

/// Appends sessions until one is refused, and returns how many were stored.
fn fill_log(log: &Log, len: usize) -> u64 {
    let append = |index| Some((index, append_session(log, &format!("s{index}"), len).err()?));
    let (session_count, error) = (0..).find_map(append).unwrap();
    assert!(matches!(error, Error::Storage(StorageError::NoSpace { .. })), "{error}");
    session_count
}

fn fill_disk(dir: &Path) {
    let mut file = fs::File::options().create(true).append(true).open(dir.join("other")).unwrap();
    while file.write_all(&[1; 4096]).is_ok() {}
}

#[test]
#[ignore = "a child process"]
fn writer_that_reclaims_space() {
    let Some((dir, argument)) = child::get_arguments() else { return };
    let (len, extent) = argument.split_once(' ').unwrap();
    let open = || Log::open(dir.join("log")).unwrap().0;
    let mut log = open();
    let mut session_count = fill_log(&log.buffered(), len.parse().unwrap());
    log.sync().unwrap();
    fill_disk(&dir);
    if extent == "all" {
        log.close().unwrap();
        log = open();
        assert_eq!(log.delete_ended_before(u64::MAX).unwrap().len() as u64, session_count);
        session_count = 0;
    } else {
        // The vacuum then rewrites almost all of every segment.
        for index in (0..session_count).step_by(session_count as usize / 40) {
            log.delete(&format!("s{index}")).unwrap();
            session_count -= 1;
        }
    }
    fill_disk(&dir);
    assert!(log.vacuum().unwrap().bytes_removed > 0);
    if extent != "all" {
        fs::remove_file(dir.join("other")).unwrap();
        (1..session_count / 10).for_each(|index| {
            session_count -= u64::from(log.delete(&format!("s{index}")).is_ok());
        });
        log.vacuum().unwrap();
    }
    append_session(&log, "later", 100).unwrap();
    log.close().unwrap();
    let verified = Reader::open(dir.join("log")).unwrap().verify().unwrap();
    assert_eq!((verified.sessions, verified.has_gap), (session_count + 1, false));
}

#[test]
fn delete_and_vacuum_work_on_a_full_disk() {
    for argument in ["1 all", "10000 all", "1 few", "10000 few"] {
        run_on_tmpfs("full_disk::writer_that_reclaims_space", argument);
    }
}

#[test]
#[ignore = "a child process"]
fn writer_for_each_deletion() {
    let Some((dir, _)) = child::get_arguments() else { return };
    let open = || Log::open(dir.join("log")).unwrap().0;
    let session_count = fill_log(&open(), 1);
    fill_disk(&dir);
    (0..session_count).for_each(|index| open().delete(&format!("s{index}")).unwrap());
    assert!(open().vacuum().unwrap().bytes_removed > 0);
    append_session(&open(), "later", 100).unwrap();
}

#[test]
fn a_process_for_each_deletion_does_not_use_up_the_reserve() {
    run_on_tmpfs_with("size=384k", "full_disk::writer_for_each_deletion", "");
}

#[test]
#[ignore = "a child process"]
fn writer_whose_vacuum_fails() {
    let Some((dir, argument)) = child::get_arguments() else { return };
    let log = Log::open(dir.join("log")).unwrap().0;
    (0..1000).for_each(|index| append_session(&log, &format!("s{index}"), 10_000).unwrap());
    log.delete("s900").and_then(|()| log.close()).unwrap();
    // After a reopen no checkpoint is running, so the vacuum's write is the one that fails.
    let log = Log::open(dir.join("log")).unwrap().0;
    if argument == "no space" {
        fs::remove_file(dir.join("log/reserve")).unwrap();
        fill_disk(&dir);
        let other = fs::File::options().write(true).open(dir.join("other")).unwrap();
        other.set_len(other.metadata().unwrap().len() - (512 << 10)).unwrap();
    } else if argument == "no inodes" {
        fs::create_dir(dir.join("inodes")).unwrap();
        (0..).find(|index| fs::write(dir.join(format!("inodes/{index}")), "").is_err());
    } else {
        child::limit_file_size(1 << 20, false);
    }
    assert!(matches!(log.vacuum(), Err(Error::Storage(_))));
    let mut names = fs::read_dir(dir.join("log")).unwrap().map(|it| it.unwrap().file_name());
    assert!(!names.any(|name| name.to_string_lossy().ends_with(".tmp")));

    child::limit_file_size(libc::RLIM_INFINITY, false);
    _ = fs::remove_file(dir.join("other"));
    _ = fs::remove_dir_all(dir.join("inodes"));
    append_session(&log, "later", 100).unwrap();
    assert!(log.vacuum().unwrap().bytes_removed > 10_000);
    assert_eq!(log.reader().verify().unwrap().sessions, 1000);
}

#[test]
fn a_failed_vacuum_leaves_no_file_and_does_not_stop_appends() {
    for argument in ["no space", "no inodes", "failed write"] {
        run_on_tmpfs("full_disk::writer_whose_vacuum_fails", argument);
    }
}
