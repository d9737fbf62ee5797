//! Worker processes that contend for sessions and keys, and record what they see in a journal.
//!
//! A worker is given only a URL. Its journal is its standard error, so a panic fails the check.

use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, UNIX_EPOCH};

use keelog::{Body, Error, Event, Json, Log, Mode, Operation, Reader, Result, Run, RunStatus};
use keelog::{Tool, ToolError, Tools, Undispatched};
use tempfile::NamedTempFile;

use crate::child;
use crate::history::check_history;
use crate::server::{Process, wait_until};

/// A divisor of the page size, since a kill can cut a write short only at a page boundary.
const RECORD_BYTES: usize = 128;
/// The codes of the errors that contention and takeovers cause.
const EXPECTED_CODES: [&str; 6] =
    ["session_busy", "interrupted", "stale_plan", "lease_lost", "outcome_unknown", "call_running"];

fn write_record(kind: &str, subject: &str, value: impl std::fmt::Display) {
    let record = format!("{:<1$}\n", format!("{kind} {subject} {value}"), RECORD_BYTES - 1);
    std::io::stderr().write_all(record.as_bytes()).unwrap();
}

fn create_token() -> String {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    format!("w{}.{}", std::process::id(), COUNT.fetch_add(1, SeqCst))
}

/// Returns a name that all workers choose at about the same time, so that they contend for it.
fn choose_shared_name(prefix: &str, name_count: u128) -> String {
    format!(
        "{prefix}-{}",
        UNIX_EPOCH.elapsed().unwrap().as_millis() / 100 - fastrand::u128(..name_count)
    )
}

fn build_tools() -> Tools {
    let build_tool = |mode, kind: &'static str| {
        Tool::new(mode, move |operation: &Operation| {
            let subject: String = operation.parse_args()?;
            // Long enough that most faults hit a running tool.
            std::thread::sleep(Duration::from_millis(5));
            write_record(kind, &subject, operation.id());
            std::thread::sleep(Duration::from_millis(5));
            Ok::<_, ToolError>(format!("done {subject}"))
        })
    };
    Tools::new()
        .with("send", build_tool(Mode::NeverAutoRetry, "effect"))
        .with("put", build_tool(Mode::Idempotent, "attempt"))
        .with("pay", build_tool(Mode::NeverAutoRetry, "effect").with_key(|key: String| key))
        .on_undispatched(Undispatched::Run)
}

fn run_turn(run: Run, tools: &Tools) -> Result<()> {
    let token = &create_token();
    let seq = run.user_message(token)?;
    write_record("ack", token, format_args!("{}:{seq}", run.session().name()));
    let tool = fastrand::choice(["send", "put"]).unwrap();
    tools.execute(run.tool_call(token, tool, token)?)?.unwrap();
    write_record("result", token, "-");
    run.finish().map(drop)
}

fn run_step(log: &Log, tools: &Tools) -> Result<()> {
    match fastrand::u8(..10) {
        0..6 => run_turn(log.session(&choose_shared_name("turns", 30))?.start_run()?, tools)?,
        6..8 => {
            // No event has an id, which would hide a second delivery.
            let (session, token) = (choose_shared_name("unleased", 2), create_token());
            let message = Body::UserMessage { content: Json::string(&token) };
            let bodies = [message, Body::RunEnded { status: RunStatus::Completed }];
            let acks = log.append(bodies.map(|body| Event::new(&session, &token, body)))?;
            write_record("ack", &token, format_args!("{session}:{}", acks[0].seq));
        }
        _ => {
            let key = choose_shared_name("key", 50);
            tools.call_keyed(log, "pay", &key)?.unwrap();
            write_record("result", &key, "-");
        }
    }
    Ok(())
}

fn recover_sessions(log: &Log, tools: &Tools) -> Result<()> {
    let recovered = log.recover_all(tools, ())?;
    for resumed in recovered.resumed {
        write_record("resumed", resumed.run.session().name(), resumed.run.name());
        run_turn(resumed.run, tools)?;
    }
    for left in recovered.left.iter().filter(|it| !it.interrupted.plan().has_open_gap()) {
        let recovering = log.recover(&left.interrupted, ())?;
        recovering.open_calls()?.iter().try_for_each(|call| call.settle_unknown("test"))?;
        let (run, _) = recovering.resume()?;
        write_record("resumed", run.session().name(), run.name());
        run.finish()?;
    }
    Ok(())
}

fn record_error(result: Result<()>) {
    if let Err(error) = result.as_ref().map_err(Error::code) {
        write_record("error", error, std::process::id());
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
#[ignore = "a child process"]
fn run_worker() {
    let Some((_, url)) = child::get_arguments() else { return };
    let (log, tools) = (Log::open(url).unwrap().0, build_tools());
    let shutdown = std::thread::spawn(|| std::io::stdin().lines().count());
    let repeat = |step: &mut dyn FnMut() -> Result<()>| {
        while !shutdown.is_finished() {
            record_error(step());
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| repeat(&mut || run_step(&log, &tools)));
        }
        let mut watch = log.watch_interrupted();
        repeat(&mut || match watch.next_within(Duration::from_millis(100)).transpose()? {
            Some(_) => recover_sessions(&log, &tools)
                .map(|()| write_record("takeover", "by", std::process::id())),
            None => Ok(()),
        });
    });
    log.close().unwrap();
}

pub struct Load {
    pub workers: Vec<Process>,
    journal: NamedTempFile,
}

impl Load {
    pub fn new() -> Load {
        Load { workers: Vec::new(), journal: NamedTempFile::new().unwrap() }
    }

    /// Starts two workers, and waits until they are busy.
    pub fn start(url: &str) -> Load {
        let mut load = Load::new();
        load.workers = vec![load.spawn_worker(url, None), load.spawn_worker(url, None)];
        load.wait_for_progress();
        load
    }

    pub fn spawn_worker(&self, url: &str, namespace: Option<&str>) -> Process {
        let url = format!("{url}&lease_timeout=1");
        let test = child::build_command("load::run_worker", Path::new("/"), &url);
        let mut command = Command::new("env");
        command.args(namespace.into_iter().flat_map(|name| ["ip", "netns", "exec", name]));
        command.arg(test.get_program()).args(test.get_args());
        command.envs(test.get_envs().map(|(name, value)| (name, value.unwrap())));
        let journal = File::options().append(true).open(&self.journal).unwrap();
        Process(
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(journal).spawn().unwrap(),
        )
    }

    /// Returns how many records begin with `prefix`.
    pub fn count_records(&self, prefix: &str) -> usize {
        let journal = std::fs::read_to_string(&self.journal).unwrap();
        assert!(
            !journal.contains("panicked"),
            "{}",
            &journal[journal.find("thread '").unwrap_or(0)..]
        );
        journal.lines().filter(|record| record.starts_with(prefix)).count()
    }

    #[track_caller]
    pub fn wait_for_records(&self, prefix: &str, added_count: usize) {
        let expected_count = self.count_records(prefix) + added_count;
        wait_until(&format!("{prefix:?} is recorded"), || {
            self.count_records(prefix) >= expected_count
        });
    }

    /// Waits until every worker has had appends acknowledged.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        self.workers
            .iter()
            .for_each(|it| self.wait_for_records(&format!("ack w{}.", it.0.id()), 10));
    }

    /// Stops the workers, and checks that they have kept every promise and had no unexpected error.
    /// In a log with a gap, it checks only that no effect was repeated.
    pub fn check(mut self, url: &str, allowed_codes: &[&str]) {
        self.workers.iter_mut().for_each(|worker| drop(worker.0.stdin.take()));
        let statuses =
            Vec::from_iter(self.workers.iter_mut().map(|worker| worker.0.wait().unwrap()));
        assert!(self.count_records("effect") > 0 && statuses.iter().all(|it| it.success()));

        let (reader, journal) =
            (Reader::open(url).unwrap(), std::fs::read_to_string(&self.journal).unwrap());
        let codes = journal.lines().filter_map(|it| it.strip_prefix("error ")?.split(' ').next());
        let mut codes = HashSet::<_>::from_iter(codes);
        codes.retain(|code| !EXPECTED_CODES.contains(code) && !allowed_codes.contains(code));
        assert!(codes.is_empty(), "unexpected errors: {codes:?}");

        let has_gap = reader.verify().unwrap().has_gap;
        assert_eq!(has_gap, allowed_codes.contains(&"gap_not_accepted"));
        let is_checked = |record: &&str| match record.split(' ').next().unwrap() {
            "error" | "takeover" => false,
            kind => !has_gap || matches!(kind, "effect" | "attempt"),
        };
        let records = Vec::from_iter(journal.lines().filter(is_checked)).join("\n");
        println!("{:?}", check_history(&reader, &records));
    }
}
