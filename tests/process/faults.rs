//! Real faults: a failing write, missing permissions, other processes.

use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use futures_lite::future::block_on;
use keelog::{Error, Log, Options, Position, Reader, StorageError, Tail};

use crate::child;

fn count_events(reader: &Reader) -> usize {
    reader.all_events(Position::START).unwrap().into_iter().map(Result::unwrap).count()
}

#[test]
#[ignore = "a child process"]
fn writer_that_runs_out_of_space() {
    let Some((dir, write_path)) = child::get_arguments() else { return };
    let log = Options::new().direct_io(write_path == "direct").open(dir.join("log")).unwrap().0;
    let run = log.session("s").unwrap().start_run().unwrap();
    child::limit_file_size(64 << 10, false);
    while let Ok(seq) = run.user_message("x".repeat(1000)) {
        child::report_progress(seq as usize);
    }
    child::limit_file_size(libc::RLIM_INFINITY, false);
    assert!(matches!(
        run.user_message("there is room again"),
        Err(Error::Storage(StorageError::Poisoned(_)))
    ));
    assert!(log.sync().is_err() && log.close().is_err());
}

#[test]
fn a_failed_write_poisons_the_log_and_loses_nothing() {
    for write_path in ["direct", "buffered"] {
        let dir = tempfile::tempdir().unwrap();
        let mut writer =
            child::build_command("faults::writer_that_runs_out_of_space", dir.path(), write_path)
                .spawn()
                .unwrap();
        let acknowledged = child::read_progress(&mut writer).last().unwrap();
        assert!(writer.wait().unwrap().success());
        let (log, recovery) = Log::open(dir.path().join("log")).unwrap();
        assert!(!recovery.has_gap() && count_events(&log.reader()) - acknowledged <= 1);
        log.recover(&recovery.interrupted()[0], ()).unwrap().resume().unwrap();
    }
}

#[test]
#[ignore = "a child process"]
fn user_with_no_write_access() {
    let Some((dir, _)) = child::get_arguments() else { return };
    // SAFETY: plain system calls. Root bypasses permissions, so it switches to user `nobody`.
    assert!(unsafe { libc::geteuid() != 0 || libc::setuid(65534) == 0 });
    for name in ["copy", "new"] {
        let Err(Error::Storage(StorageError::Io { error, .. })) = Log::open(dir.join(name)) else {
            panic!()
        };
        assert_eq!(error.kind(), std::io::ErrorKind::PermissionDenied);
    }
    let reader = Reader::open(dir.join("copy")).unwrap();
    assert_eq!(
        (reader.verify().unwrap().events, reader.recovery().unwrap().interrupted().len()),
        (501, 1)
    );
}

#[test]
fn a_read_only_copy_can_be_read_and_not_written() {
    let dir = tempfile::tempdir().unwrap();
    let (log, _) = Options::new().checkpoint_bytes(2000).open(dir.path().join("log")).unwrap();
    let run = log.session("s").unwrap().start_run().unwrap();
    (0..500).for_each(|n| _ = run.user_message(n).unwrap());
    log.close().unwrap();
    let copy = dir.path().join("copy");
    child::copy_directory(&dir.path().join("log"), &copy);
    let set_mode =
        |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    fs::read_dir(&copy).unwrap().for_each(|file| set_mode(&file.unwrap().path(), 0o444));
    [&*copy, dir.path()].iter().for_each(|dir| set_mode(dir, 0o555));
    child::run_to_completion("faults::user_with_no_write_access", dir.path(), "");
    [&*copy, dir.path()].iter().for_each(|dir| set_mode(dir, 0o755));
}

#[test]
#[ignore = "a child process"]
fn writer_that_rotates() {
    let Some((dir, write_path)) = child::get_arguments() else { return };
    let options = Options::new()
        .direct_io(write_path == "direct")
        .segment_bytes(64 << 10)
        .checkpoint_bytes(20 << 10);
    let run = options.open(dir.join("log")).unwrap().0.session("s").unwrap().start_run().unwrap();
    child::report_progress(1);
    (0..3000).for_each(|n| _ = run.user_message("x".repeat(n % 1500)).unwrap());
}

#[test]
fn a_reader_concurrent_with_a_writer_sees_a_growing_prefix_and_no_damage() {
    for write_path in ["direct", "buffered"] {
        let dir = tempfile::tempdir().unwrap();
        let mut writer =
            child::build_command("faults::writer_that_rotates", dir.path(), write_path)
                .spawn()
                .unwrap();
        let mut progress = child::read_progress(&mut writer);
        progress.next();
        let (long_lived, mut seen) = (Reader::open(dir.path().join("log")).unwrap(), 0);
        while seen < 3001 {
            assert!(writer.try_wait().unwrap().is_none_or(|status| status.success()));
            long_lived.refresh().unwrap();
            for reader in [&long_lived, &Reader::open(dir.path().join("log")).unwrap()] {
                assert!(matches!(reader.tail().unwrap(), Tail::Clean | Tail::Live));
                let events = reader.verify().unwrap().events;
                assert!(events >= seen && reader.history("s").unwrap().len() as u64 + 1 >= events);
                seen = events;
            }
        }
        assert!(writer.wait().unwrap().success());
    }
}

#[test]
#[ignore = "a child process"]
#[allow(clippy::zombie_processes, reason = "the children are to outlive this process")]
fn parent_that_dies_before_its_children() {
    let Some((dir, _)) = child::get_arguments() else { return };
    let (log, _) = Log::open(dir.join("log")).unwrap();
    let run = log.session("s").unwrap().start_run().unwrap();
    block_on(log.with_io::<keelog::Async>().plan("s")).unwrap();
    Command::new("cat").stdout(Stdio::null()).spawn().unwrap();
    // SAFETY: the other threads of this process are idle, and hold no lock that the child needs.
    if unsafe { libc::fork() } == 0 {
        let is_refused = matches!(
            run.user_message("from the child"),
            Err(Error::Storage(StorageError::Inherited))
        );
        drop((run, log));
        // The child can open another log, although it has none of the parent's threads.
        block_on(Log::open_async(dir.join("own"))).unwrap();
        child::report_progress(is_refused.into());
        let _ = std::io::stdin().read(&mut [0]);
        child::kill_self();
    }
    std::thread::sleep(std::time::Duration::from_secs(60));
}

#[test]
fn a_child_neither_inherits_nor_releases_the_lock() {
    let dir = tempfile::tempdir().unwrap();
    let mut parent =
        child::build_command("faults::parent_that_dies_before_its_children", dir.path(), "");
    let mut parent = parent.stdin(Stdio::piped()).spawn().unwrap();
    let children_stdin = parent.stdin.take();
    assert_eq!(child::read_progress(&mut parent).next(), Some(1));
    let (client, _) = Log::open(dir.path().join("log")).unwrap();
    let refused = client.session("s");
    parent.kill().unwrap();
    parent.wait().unwrap();
    assert!(matches!(refused, Err(Error::SessionHeld { pid, .. }) if pid == parent.id()));
    client.session("s").unwrap();
    assert_eq!(count_events(&client.reader()), 1);
    drop(children_stdin);
}
