//! What is timed. Each feature starts from a closed log, and opening it counts.

use std::fs::{self, File};
use std::io::{BufReader, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use keelog::formats::Documents;
use keelog::fs::BLOCK;
use keelog::{Event, Log, Options, Position, Reader, Tools};

use crate::support::load;

pub const SESSION: &str = "session-0000";

pub struct Feature {
    pub name: &'static str,
    /// Gets `work` ready, in a directory that also has `log` and what is made from it below. Not timed.
    pub prepare: fn(&Path),
    pub blocking: Option<fn(&Path)>,
    pub command: Option<&'static str>,
}

fn open(dir: &Path, name: &str) -> Log {
    Log::open(dir.join(name)).unwrap().0
}

fn reader(dir: &Path) -> Reader {
    Reader::open(dir.join("log")).unwrap()
}

fn copy(dir: &Path) {
    reader(dir).backup(dir.join("work")).unwrap();
    open(dir, "work");
}

/// Deletes every other session but the first, or 500 that are spread over the log.
fn copy_and_delete_some(dir: &Path) {
    copy(dir);
    let log = open(dir, "work");
    let sessions = log.reader().sessions().unwrap();
    let others = sessions.iter().filter(|it| it.name != SESSION);
    others.step_by(2.max(sessions.len() / 500)).for_each(|it| log.delete(&it.name).unwrap());
}

fn append(log: &Log, file: &Path) {
    let mut lines = Documents::new(BufReader::new(File::open(file).unwrap()));
    while let Some((_, line)) = lines.next_document().unwrap() {
        log.append([Event::parse(line).unwrap()]).unwrap();
    }
}

fn append_all(log: &Log, dir: &Path) {
    append(&log.buffered(), &dir.join("events.jsonl"));
}

fn import(dir: &Path) {
    let (log, text) =
        (open(dir, "work").buffered(), fs::read_to_string(dir.join("events.jsonl")).unwrap());
    let mut events = Vec::from_iter(text.lines().map(|line| Event::parse(line).unwrap()));
    events.sort_by(|a, b| a.session.cmp(&b.session));
    events
        .chunk_by_mut(|a, b| a.session == b.session)
        .for_each(|session| _ = log.import(session).unwrap());
}

fn plan_all(dir: &Path) {
    let reader = reader(dir);
    reader.sessions().unwrap().iter().for_each(|session| _ = reader.plan(&session.name).unwrap());
}

fn resume(dir: &Path) {
    let log = open(dir, "work");
    log.recover(&log.plan(SESSION).unwrap().into(), ())
        .unwrap()
        .drop_undispatched()
        .resume()
        .unwrap();
}

fn follow(dir: &Path) {
    let log = open(dir, "log");
    let subscription = log.follow_all(Position::START);
    log.close().unwrap();
    subscription.for_each(|event| _ = event.unwrap());
}

fn follow_a_writer(dir: &Path) {
    let log = open(dir, "work");
    let subscription = log.follow_all(Position::START);
    let follower = std::thread::spawn(|| subscription.for_each(|event| _ = event.unwrap()));
    append_all(&log, dir);
    log.close().unwrap();
    follower.join().unwrap();
}

const fn feature(
    name: &'static str,
    prepare: fn(&Path),
    blocking: Option<fn(&Path)>,
    command: &'static str,
) -> Feature {
    Feature {
        name,
        prepare,
        blocking,
        command: if command.is_empty() { None } else { Some(command) },
    }
}

pub const FEATURES: [Feature; 18] = [
    feature("append", |_| {}, Some(|dir| append_all(&open(dir, "work"), dir)), "append work"),
    feature(
        "durable append",
        |_| {},
        Some(|dir| append(&open(dir, "work"), &dir.join("first.jsonl"))),
        "",
    ),
    feature("import", |_| {}, Some(import), "import work events.jsonl --from events"),
    feature("open", |_| {}, Some(|dir| drop(open(dir, "log"))), "status log"),
    feature("plan", |_| {}, Some(plan_all), "plan log --json"),
    feature("resume", copy, Some(resume), "resume work --session session-0000"),
    feature(
        "recover_all",
        copy,
        Some(|dir| drop(open(dir, "work").recover_all(&Tools::new(), ()).unwrap())),
        "",
    ),
    feature(
        "export",
        |_| {},
        Some(|dir| load::export(reader(dir).all_events(Position::START).unwrap(), |_| {})),
        "export log",
    ),
    feature("verify", |_| {}, Some(|dir| drop(reader(dir).verify().unwrap())), "verify log"),
    feature(
        "repair",
        |_| {},
        Some(|dir| drop(Options::new().repair(dir.join("damaged"), dir.join("work")).unwrap())),
        "repair damaged --into work",
    ),
    feature(
        "backup",
        |_| {},
        Some(|dir| _ = reader(dir).backup(dir.join("work")).unwrap()),
        "backup log work",
    ),
    feature(
        "index rebuild",
        |dir| _ = reader(dir).backup(dir.join("work")).unwrap(),
        Some(|dir| drop(open(dir, "work"))),
        "append work",
    ),
    feature(
        "vacuum",
        copy_and_delete_some,
        Some(|dir| drop(open(dir, "work").vacuum().unwrap())),
        "vacuum work",
    ),
    feature(
        "fork",
        copy,
        Some(|dir| drop(open(dir, "work").fork(SESSION, "new", None).unwrap())),
        "fork work --session session-0000 --as new",
    ),
    feature("follow", |_| {}, Some(follow), "tail log --json --lines 1000000000"),
    feature("follow a writer", |_| {}, Some(follow_a_writer), ""),
    feature("sessions", |_| {}, Some(|dir| drop(reader(dir).sessions().unwrap())), "sessions log"),
    feature("show", |_| {}, None, "show log --session session-0000"),
];

pub fn write_export(dir: &Path) {
    let mut file = BufWriter::new(File::create(dir.join("events.jsonl")).unwrap());
    load::export(reader(dir).all_events(Position::START).unwrap(), |line| {
        file.write_all(line.as_bytes()).unwrap()
    });
    file.into_inner().unwrap().sync_all().unwrap();
}

pub fn write_first_events(dir: &Path, percent: usize) {
    let export = fs::read_to_string(dir.join("events.jsonl")).unwrap();
    let first = export.split_inclusive('\n').take(export.lines().count() * percent / 100);
    let mut file = File::create(dir.join("first.jsonl")).unwrap();
    file.write_all(String::from_iter(first).as_bytes()).and_then(|()| file.sync_all()).unwrap();
}

/// Spoils the head of the first record in the middle segment.
pub fn write_damaged_copy(dir: &Path) {
    let damaged = dir.join("damaged");
    reader(dir).backup(&damaged).unwrap();
    let middle = reader(dir).verify().unwrap().segments.div_ceil(2);
    let segment = File::options().write(true).open(damaged.join(format!("{middle:010}.seg")));
    segment.unwrap().write_all_at(b"????", BLOCK as u64 + 1).unwrap();
    assert!(Reader::open(damaged).and_then(|it| it.verify()).is_err_and(|it| it.is_damage()));
}
