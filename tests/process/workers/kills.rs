//! Leaders and clients are killed at random. Each worker records its acknowledgements, leases and
//! effects in a journal outside the log, which is then compared with the log (P12, P13, P14).

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use fastrand::Rng;
use keelog::{
    Body, Error, Event, Json, Log, Mode, Operation, Options, Reader, Run, RunStatus, Tool,
    ToolError, Tools, Undispatched,
};

use super::{read_leader_pid, wait_until};
use crate::child;
use crate::history::check_history;

const WORKER_COUNT: usize = 4;
/// A divisor of the page size, since a kill can cut a write short only at a page boundary.
const RECORD_BYTES: usize = 128;

static JOURNAL: OnceLock<File> = OnceLock::new();

/// Appends `kind subject value` to the journal that all workers share.
fn write_record(kind: &str, subject: &str, value: impl std::fmt::Display) {
    let record = format!("{:<1$}\n", format!("{kind} {subject} {value}"), RECORD_BYTES - 1);
    assert_eq!(JOURNAL.wait().write(record.as_bytes()).unwrap(), RECORD_BYTES);
}

fn count_records(journal: &File) -> u64 {
    journal.metadata().unwrap().len() / RECORD_BYTES as u64
}

fn open_journal(dir: &Path) -> File {
    File::options().create(true).append(true).open(dir.join("journal")).unwrap()
}

/// Returns a name that all workers choose at about the same time, so that they contend for it.
fn choose_shared_name(prefix: &str, record_count: u64, rng: &mut Rng) -> String {
    format!("{prefix}-{}", count_records(JOURNAL.wait()) / record_count + rng.u64(..3))
}

fn build_tools() -> Tools {
    let build_tool = |mode, kind: &'static str| {
        Tool::new(mode, move |operation: &Operation| {
            let subject: String = operation.parse_args()?;
            write_record(kind, &subject, operation.id());
            Ok::<_, ToolError>(format!("done {subject}"))
        })
    };
    Tools::new()
        .with("send", build_tool(Mode::NeverAutoRetry, "effect"))
        .with("put", build_tool(Mode::Idempotent, "attempt"))
        .with("pay", build_tool(Mode::NeverAutoRetry, "effect").with_key(|key: String| key))
        .on_undispatched(Undispatched::Run)
}

/// Runs a turn under the lease of `run`, with a `hold` record between its steps.
fn run_turn(run: Run, tools: &Tools, token: &str, rng: &mut Rng) {
    let session = run.session().clone();
    write_record("hold", session.name(), token);
    let seq = run.user_message(token).unwrap();
    write_record("ack", token, format_args!("{}:{seq}", session.name()));
    write_record("hold", session.name(), token);
    let call = run.tool_call(token, rng.choice(["send", "put"]).unwrap(), token).unwrap();
    tools.execute(call).unwrap().unwrap();
    write_record("result", token, "-");
    run.finish().unwrap();
    write_record("hold", session.name(), token);
}

fn start_turn(log: &Log, tools: &Tools, token: &str, rng: &mut Rng) {
    let name = choose_shared_name("turns", 100, rng);
    let session = match log.session_within(&name, Duration::from_millis(rng.u64(..3))) {
        Err(Error::SessionHeld { .. }) => return,
        session => session.unwrap(),
    };
    if log.reader().session(&name).unwrap().is_some_and(|it| it.is_interrupted) {
        drop(session);
        return recover_sessions(log, tools, token, rng);
    }
    run_turn(session.start_run().unwrap(), tools, token, rng);
}

/// Appends a finished run with no lease. No event has an id, which would hide a second delivery.
fn append_run(log: &Log, session: &str, token: &str) -> String {
    let message = Body::UserMessage { content: Json::string(token) };
    let bodies = [message, Body::RunEnded { status: RunStatus::Completed }];
    let acks = log.append(bodies.map(|body| Event::new(session, token, body))).unwrap();
    format!("{session}:{}", acks[0].seq)
}

fn append_buffered_runs(log: &Log, token: &str) {
    let tokens = [0, 1, 2].map(|index| format!("{token}.{index}"));
    let locations = tokens.each_ref().map(|it| append_run(&log.buffered(), token, it));
    log.sync().unwrap();
    tokens.iter().zip(locations).for_each(|(token, location)| write_record("ack", token, location));
}

fn call_keyed_tool(log: &Log, tools: &Tools, rng: &mut Rng) {
    let key = choose_shared_name("key", 20, rng);
    match tools.call_keyed(log, "pay", &key) {
        // The key's holder was killed after its dispatch.
        Err(Error::OutcomeUnknown { .. }) => write_record("unknown", &key, "-"),
        outcome => {
            assert_eq!(outcome.unwrap().unwrap().as_str().unwrap(), format!("done {key}"));
            write_record("result", &key, "-");
        }
    }
}

fn recover_sessions(log: &Log, tools: &Tools, token: &str, rng: &mut Rng) {
    let recovered = log.recover_all(tools, ()).unwrap();
    for (index, resumed) in recovered.resumed.into_iter().enumerate() {
        write_record("resumed", resumed.run.session().name(), resumed.run.name());
        run_turn(resumed.run, tools, &format!("{token}.{index}"), rng);
    }
    for left in recovered.left {
        let recovering = match log.recover(&left.interrupted, ()) {
            Err(Error::SessionHeld { .. } | Error::StalePlan(_)) => continue,
            recovering => recovering.unwrap(),
        };
        for call in recovering.open_calls().unwrap() {
            call.settle_unknown("test").unwrap();
        }
    }
}

#[test]
#[ignore = "a child process"]
fn run_worker() {
    let Some((dir, argument)) = child::get_arguments() else { return };
    JOURNAL.set(open_journal(&dir)).unwrap();
    // A kill could hide the exit status of a panic.
    std::panic::set_hook(Box::new(|panic| {
        write_record("panic", "pid", std::process::id());
        eprintln!("worker {}: {panic}", std::process::id());
        std::process::exit(101);
    }));
    let (worker_id, seed) = argument.split_once(' ').unwrap();
    let (mut rng, tools) = (Rng::with_seed(seed.parse().unwrap()), build_tools());
    let options = Options::new().segment_bytes(256 << 10).checkpoint_bytes(32 << 10);
    let log = options.open(dir.join("log")).unwrap().0;
    let shutdown = std::thread::spawn(|| std::io::stdin().lines().count());
    for step in (0..).take_while(|_| !shutdown.is_finished()) {
        let token = format!("w{worker_id}.{step}");
        match rng.u8(..10) {
            0..4 => start_turn(&log, &tools, &token, &mut rng),
            4..6 => {
                let session = choose_shared_name("unleased", 100, &mut rng);
                write_record("ack", &token, append_run(&log, &session, &token));
            }
            6 => append_buffered_runs(&log, &token),
            7..9 => call_keyed_tool(&log, &tools, &mut rng),
            _ => recover_sessions(&log, &tools, &token, &mut rng),
        }
    }
    log.close().unwrap();
}

/// Dropping it kills the process, so that a failed test leaves none running.
struct Worker(Child);

impl Worker {
    fn kill_process(&mut self) {
        let status = self.0.kill().and_then(|()| self.0.wait()).unwrap();
        assert_eq!(status.signal(), Some(libc::SIGKILL), "worker {}: {status}", self.0.id());
    }

    fn shut_down(&mut self) {
        drop(self.0.stdin.take());
        wait_until("a worker closes the log", || self.0.try_wait().unwrap().is_some());
        assert!(self.0.wait().unwrap().success(), "worker {} failed", self.0.id());
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Returns how many of the kills hit a leader.
fn kill_workers(dir: &Path, kill_count: u64, rng: &mut Rng) -> u64 {
    let (journal, mut worker_ids, mut seeds) = (open_journal(dir), 0.., rng.fork());
    let mut spawn_worker = || {
        let argument = format!("{} {}", worker_ids.next().unwrap(), seeds.u64(..));
        let mut command = child::build_command("workers::kills::run_worker", dir, &argument);
        Worker(command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap())
    };
    let mut workers = [(); WORKER_COUNT].map(|()| spawn_worker());
    let find_leader = |workers: &[Worker]| {
        let pid = read_leader_pid(&dir.join("log"));
        workers.iter().position(|worker| Some(worker.0.id()) == pid)
    };
    let mut leader_kill_count = 0;
    for kill_index in 0..kill_count {
        // A third of the kills follow the last one at once, and so may hit a takeover.
        if kill_index == 0 || rng.u8(..3) > 0 {
            let expected_count = count_records(&journal) + rng.u64(1..30);
            wait_until("the workers make progress", || count_records(&journal) >= expected_count);
        }
        std::thread::sleep(Duration::from_micros(rng.u64(..2000)));
        if rng.u8(..15) == 0 {
            let index = find_leader(&workers).filter(|_| rng.bool());
            let worker = &mut workers[index.unwrap_or(rng.usize(..WORKER_COUNT))];
            worker.shut_down();
            *worker = spawn_worker();
        }
        let leader = find_leader(&workers);
        let index = leader.filter(|_| rng.bool()).unwrap_or(rng.usize(..WORKER_COUNT));
        leader_kill_count += u64::from(leader == Some(index));
        workers[index].kill_process();
        workers[index] = spawn_worker();
    }
    workers.iter_mut().for_each(Worker::shut_down);
    leader_kill_count
}

#[test]
fn no_kill_loses_an_append_repeats_an_effect_or_fails_another_worker() {
    let read_variable = |name| std::env::var(name).ok().map(|it| it.parse::<u64>().unwrap());
    let kill_count = read_variable("KEELOG_KILLS").unwrap_or(2000);
    let seed = read_variable("KEELOG_SEED").unwrap_or_else(|| fastrand::u64(..));
    let mut dir = tempfile::tempdir().unwrap();
    // A failure keeps the directory, since a seed does not reproduce the scheduling.
    dir.disable_cleanup(true);
    println!("KEELOG_SEED={seed}, in {:?}", dir.path());

    let start = Instant::now();
    let leader_kill_count = kill_workers(dir.path(), kill_count, &mut Rng::with_seed(seed));
    let reader = Reader::open(dir.path().join("log")).unwrap();
    assert!(!reader.verify().unwrap().has_gap);
    let journal = fs::read_to_string(dir.path().join("journal")).unwrap();
    let record_counts = check_history(&reader, &journal);
    let elapsed = start.elapsed();
    println!(
        "{kill_count} kills, {leader_kill_count} of leaders, {elapsed:.1?}: {record_counts:?}"
    );
    assert!(leader_kill_count >= kill_count / 10);
    for kind in ["ack", "effect", "attempt", "result", "resumed"] {
        assert!(record_counts.get(kind).unwrap_or(&0) >= &(kill_count / 100), "few {kind} records");
    }
    dir.disable_cleanup(false);
}
