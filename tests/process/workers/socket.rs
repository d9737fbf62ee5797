//! The log's socket, and peers that do not follow its protocol.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use keelog::{Error, Log, Reader, StorageError};

use super::scripted::{Worker, write_run};
use super::{read_leader_pid, wait_until};

const PREAMBLE: &[u8] = b"KEELIPC\x01";
const FUTURE_PREAMBLE: &[u8] = b"KEELIPC\x7f";

/// Creates a log, and locks it as release 0.1.0 does: only the file `lock`, with no socket.
fn lock_new_log(path: &Path) -> File {
    write_run(&Log::open(path).unwrap().0, "s").unwrap();
    let file = File::open(path.join("lock")).unwrap();
    file.lock().unwrap();
    file
}

#[test]
fn a_client_that_breaks_the_protocol_or_stalls_delays_no_other() {
    let dir = tempfile::tempdir().unwrap();
    let mut leader = Worker::spawn(dir.path());
    let log = Log::open(dir.path()).unwrap().0;
    let send_bytes = |bytes: &[u8]| {
        let mut stream = UnixStream::connect(dir.path().join("socket")).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    };
    let partial_frame = [PREAMBLE, &100_u32.to_le_bytes(), b"abc"].concat();
    let _stalled = [&b""[..], b"KEEL", PREAMBLE, &partial_frame].map(send_bytes);
    for (bytes, expected) in [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "not keelog's protocol"),
        ([PREAMBLE, &[0xff; 4]].concat(), "not keelog's protocol"),
        ([PREAMBLE, &[4, 0, 0, 0], &[0xff; 4]].concat(), "not keelog's protocol"),
        (FUTURE_PREAMBLE.to_vec(), "protocol version 127"),
    ] {
        let mut reply = Vec::new();
        send_bytes(&bytes).read_to_end(&mut reply).unwrap();
        let text = String::from_utf8_lossy(&reply);
        assert!(reply.starts_with(PREAMBLE) && text.contains(expected), "{text:?}");
    }
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let payload = Vec::from_iter((0..rng.u8(1..12)).map(|_| rng.u8(..12)));
        send_bytes(&[PREAMBLE, &(payload.len() as u32).to_le_bytes(), &payload].concat());
    }

    let start = Instant::now();
    write_run(&log, "client").unwrap();
    leader.run_command("write leader");
    Worker::spawn(dir.path()).run_command("write newcomer");
    assert!(start.elapsed() < Duration::from_secs(5), "{:?}", start.elapsed());
    assert_eq!(read_leader_pid(dir.path()), Some(leader.get_pid()));
    assert_eq!(log.reader().verify().unwrap().sessions, 3);
}

#[test]
fn a_leader_of_another_protocol_version_is_reported() {
    let dir = tempfile::tempdir().unwrap();
    let _lock = lock_new_log(dir.path());
    let listener = UnixListener::bind(dir.path().join("socket")).unwrap();
    // Detached, since it accepts until the process exits.
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|mut stream| _ = stream.write_all(FUTURE_PREAMBLE))
    });
    let error = Log::open(dir.path()).map(drop).unwrap_err();
    assert_eq!(error.code(), "protocol_mismatch", "{error}");
    assert!(error.to_string().contains("127"), "{error}");
}

#[test]
fn a_writer_with_no_socket_locks_the_log() {
    let dir = tempfile::tempdir().unwrap();
    let lock = lock_new_log(dir.path());
    let error = Log::open(dir.path()).map(drop).unwrap_err();
    assert!(matches!(error, Error::Storage(StorageError::Locked { .. })), "{error}");
    assert!(Reader::open(dir.path()).unwrap().holders().unwrap().has_unlisted_writer());
    lock.unlock().unwrap();
    let _leader = Worker::spawn(dir.path());
    assert!(lock.try_lock().is_err(), "a leader must exclude a 0.1.0 writer");
}

#[test]
fn a_log_path_may_be_longer_than_a_socket_path() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("d".repeat(200));
    let [leader, mut client] = [(); 2].map(|()| Worker::spawn(&path));
    client.run_command("write before");
    drop(leader);
    client.run_command("write after");
    Worker::spawn(&path).run_command("write newcomer");
    assert_eq!(Reader::open(&path).unwrap().verify().unwrap().sessions, 3);
}

#[test]
fn the_socket_is_private_and_is_recreated_if_removed() {
    let dir = tempfile::tempdir().unwrap();
    let (leader, socket_path) = (Worker::spawn(dir.path()), dir.path().join("socket"));
    for _ in 0..2 {
        wait_until("the socket exists", || socket_path.exists());
        let metadata = fs::metadata(&socket_path).unwrap();
        assert!(metadata.file_type().is_socket());
        assert_eq!(metadata.permissions().mode() & 0o777, 0o600);
        fs::remove_file(&socket_path).unwrap();
    }
    write_run(&Log::open(dir.path()).unwrap().0, "s").unwrap();
    assert_eq!(read_leader_pid(dir.path()), Some(leader.get_pid()));
}
