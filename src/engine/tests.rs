//! Two engines on one back end, which the public API cannot set up.

use std::time::Duration;

use super::commit::Engine;
use super::validator::ValidationMode;
use crate::error::{Error, Result};
use crate::event::{Body, Event, Json};
use crate::storage::{self, Durability, StorageOptions};

fn open_engines(directory: &tempfile::TempDir) -> [Engine; 2] {
    let options = StorageOptions::default();
    let backend = storage::open(&directory.path().join("log"), &options).unwrap();
    [(); 2].map(|()| Engine::new(backend.clone(), options.disk.clone(), 3, 64 << 20))
}

fn build_batch() -> [Event<'static>; 1] {
    [Event::new("s", "r", Body::UserMessage { content: Json::NULL })]
}

fn append(engine: &Engine) -> Result<u64> {
    let appended = engine.append(&mut build_batch(), ValidationMode::Strict, Durability::Immediate);
    appended.and_then(|(commit, acks)| commit.wait().map(|()| acks[0].seq))
}

#[test]
fn a_cached_session_is_reloaded_when_its_seq_or_its_generation_has_changed() {
    let directory = tempfile::tempdir().unwrap();
    let [first, second] = open_engines(&directory);
    assert_eq!([&first, &second, &first].map(|engine| append(engine).unwrap()), [1, 2, 3]);
    second.delete("s", false).unwrap();
    assert_eq!([&second, &first].map(|engine| append(engine).unwrap()), [1, 2]);
}

#[test]
fn a_lease_excludes_other_engines_until_it_is_dropped() {
    let directory = tempfile::tempdir().unwrap();
    let [first, second] = open_engines(&directory);
    let lease = first.acquire_session("s", Duration::ZERO).unwrap();
    assert!(matches!(append(&second), Err(Error::SessionBusy(_))));
    let acquire = |timeout| second.acquire_session("s", timeout).map(drop);
    assert!(matches!(acquire(Duration::from_millis(5)), Err(Error::SessionBusy(_))));
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| acquire(Duration::from_secs(60)));
        drop(lease);
        waiter.join().unwrap().unwrap();
    });
}

#[test]
fn a_commit_validated_against_an_old_version_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let [first, second] = open_engines(&directory);
    let gap = &mut [Event::new("s", "r", Body::LogGap {})];
    first.append(gap, ValidationMode::Import, Durability::Immediate).unwrap();
    let lease = first.acquire_session("s", Duration::ZERO).unwrap();
    second.accept_gap("checked").unwrap();
    let commit = || {
        lease.lock(&first)?.commit(
            &mut build_batch(),
            ValidationMode::Strict,
            Durability::Immediate,
        )
    };
    assert!(matches!(commit(), Err(Error::Conflict(_))));
    commit().unwrap().wait().unwrap();
    assert_eq!(first.reader.get_session("s").unwrap().last_seq, 3);
}
