//! Takeovers on the simulated disk, with a crash of the leader in every step (P12, P14).

use std::collections::BTreeSet;
use std::sync::Arc;

use super::holder::HolderLock;
use super::leader::Leader;
use super::outbox::{Outbox, Reply};
use super::protocol::{Condition, Release, Request, Response};
use super::remote::encode_commit;
use crate::error::{Error, Result};
use crate::event::codec::SessionSnapshot;
use crate::event::{Body, Event, Json};
use crate::storage::backend::{Commit, CommitKind, Durability, LeaseCondition, SessionWrite};
use crate::storage::file::{self, wal::WriterLock};
use crate::storage::metadata::{Generation, SessionVersion};
use crate::storage::options::StorageOptions;
use crate::testkit::{Crash, Fault, SimDisk};

const BATCH_COUNT: u64 = 4;
const SESSIONS: [&str; 2] = ["a", "b"];

fn open_leader(disk: &SimDisk) -> Result<Leader> {
    let options =
        StorageOptions { disk: Arc::new(disk.clone()), segment_bytes: 0, ..Default::default() };
    let dir = file::open_directory("/log".as_ref(), &options)?;
    Leader::open(&dir, WriterLock::acquire(&dir)?, &options)
}

fn build_event(session: &str, seq: u64) -> Event<'static> {
    let content = Json::string(&seq.to_string().repeat(700));
    Event { seq, ..Event::new(session.to_owned(), "r", Body::UserMessage { content }) }
}

/// A client that has sent a lease, batches of two events and a release, and read no answer.
fn build_client(session: &str) -> (Outbox, Vec<Arc<Reply>>) {
    let (mut outbox, snapshot) =
        (Outbox::default(), SessionSnapshot { runs: 1, ..Default::default() });
    let appends = (0..BATCH_COUNT).map(|index| {
        let events = [1, 2].map(|offset| build_event(session, 2 * index + offset));
        let version = match index {
            0 => SessionVersion::Absent,
            _ => SessionVersion::Live { generation: Generation::from(0), last_seq: 2 * index },
        };
        let write = SessionWrite {
            name: session,
            lease: LeaseCondition::Held(0),
            version,
            last_seq: 2 * index + 2,
        };
        let events = &events.each_ref().map(|event| (event, &snapshot));
        Request::Append(encode_commit(
            &[write],
            &Commit { kind: CommitKind::Append, events, durability: Durability::Immediate },
        ))
    });
    let requests = [Request::Acquire(session.into())]
        .into_iter()
        .chain(appends)
        .chain([Request::Release(Release { session: session.into(), is_orphan: false })]);
    let replies = requests.map(|request| outbox.push(request, false).1).collect();
    (outbox, replies)
}

/// One leader's life. It syncs after every second round, and only then do its answers arrive.
fn serve(disk: &SimDisk, clients: &mut [(Outbox, Vec<Arc<Reply>>)]) -> Result<()> {
    let (leader, mut peers) = (open_leader(disk)?, Vec::new());
    for (outbox, _) in &*clients {
        let holder = HolderLock::create(&leader.dir)?;
        let Request::Hello { leases, first_new_id, .. } = outbox.build_hello(&holder.name) else {
            unreachable!()
        };
        let peer =
            leader.connect(&holder.name, &leases, first_new_id)?.expect("its holder is alive");
        peers.push((peer, holder));
    }
    while clients.iter().any(|(outbox, _)| !outbox.is_answered_through(u64::MAX)) {
        let (mut commits, mut answers) = (Vec::new(), Vec::new());
        for (index, ((outbox, _), (peer, _))) in clients.iter().zip(&mut peers).enumerate() {
            for (id, request) in outbox.list_unanswered().take(2) {
                let response = match request {
                    Request::Acquire(session) => Response::Version(leader.acquire(peer, session)?),
                    Request::Append(append) => leader
                        .append(peer, id, append)
                        .map(|it| commits.push(it))
                        .map(|()| Response::Done)?,
                    _ => Response::Done,
                };
                answers.push((index, id, response));
            }
        }
        commits.iter().try_for_each(|commit| commit.wait())?;
        // The leader can die between its sync and its answers.
        disk.effect(|| ()).map_err(|_| Error::Storage(crate::StorageError::Closed))?;
        for (index, id, response) in answers {
            clients[index].0.answer(id, response, |_| panic!("a commit has failed"));
        }
    }
    Ok(())
}

/// Runs a leader for each of `crashes`, and one more. Returns that last one's step count.
fn run_takeovers(crashes: &[(Crash, u64)]) -> u64 {
    let (mut disk, mut clients) = (SimDisk::new(1), SESSIONS.map(build_client));
    for &(crash, step) in crashes {
        disk.inject(step, Fault::Halt);
        let served = serve(&disk, &mut clients);
        assert!(served.is_ok() || disk.is_halted(), "{crashes:?}: {served:?}");
        disk = disk.after(crash, step);
    }
    serve(&disk, &mut clients).unwrap_or_else(|error| panic!("{crashes:?}: {error}"));
    let step_count = disk.steps();
    let reader = open_leader(&disk.after(Crash::PowerCut, 0)).unwrap().reader;
    for session in SESSIONS {
        let stored =
            reader.read_live_events(session, &reader.get_session(session).unwrap()).unwrap().events;
        assert!(
            stored.into_iter().eq((1..=2 * BATCH_COUNT).map(|seq| build_event(session, seq))),
            "{crashes:?}"
        );
    }
    assert_eq!(reader.verify(&mut |_, _| {}).unwrap().events, 4 * BATCH_COUNT);
    step_count
}

#[test]
fn p14_each_commit_is_stored_once_whichever_steps_two_leaders_die_in() {
    let mut histories = BTreeSet::new();
    for crash in [Crash::Kill, Crash::PowerCut] {
        for first in 0..run_takeovers(&[]) {
            for second in 0..run_takeovers(&[(crash, first)]) {
                run_takeovers(&[(crash, first), (crash, second)]);
                histories.insert((crash as u8, first, second));
            }
        }
    }
    assert!(histories.len() > 1000, "{}", histories.len());
}

#[test]
fn p12_a_lease_outlives_its_leader_and_ends_with_its_holder() {
    let disk = SimDisk::new(1);
    let first = open_leader(&disk).unwrap();
    let [holder, other] = [(); 2].map(|()| HolderLock::create(&first.dir).unwrap());
    first.acquire(&mut first.connect(&holder.name, &[], 1).unwrap().unwrap(), "a").unwrap();
    first.registry.lock().close();
    drop(first);

    let second = open_leader(&disk).unwrap();
    let mut peer = second.connect(&other.name, &["a".into()], 1).unwrap().unwrap();
    assert!(matches!(second.acquire(&mut peer, "a"), Err(Error::SessionHeld { .. })));
    assert!(second.get_version(&mut peer, "a", Condition::Held).is_err());
    let (outbox, _) = build_client("a");
    let Some((id, Request::Append(append))) = outbox.list_unanswered().nth(1) else {
        unreachable!()
    };
    assert!(second.append(&mut peer, id, append).is_err_and(|error| error.is_session_busy()));

    // An empty commit that an earlier leader has served, with the release after it, is no failure.
    let lease = LeaseCondition::Held(0);
    let write = SessionWrite { name: "a", lease, version: SessionVersion::Absent, last_seq: 0 };
    let commit =
        Commit { kind: CommitKind::Append, events: &[], durability: Durability::Immediate };
    let mut resending = second.connect(&other.name, &["a".into()], 2).unwrap().unwrap();
    second.append(&mut resending, 1, &encode_commit(&[write], &commit)).unwrap().wait().unwrap();
    drop(holder);
    second.registry.lock().remove_dead_holders();
    second.acquire(&mut peer, "a").unwrap();
}
