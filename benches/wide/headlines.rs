//! The figures that have targets of their own.

use std::fs;
use std::path::Path;
use std::process::Command;

use keelog::{Async, Event, Log, Mode, Reader};

use crate::features::write_export;
use crate::interfaces::{self, command_line};
use crate::support::{bytes_on_disk, load, median, payloads, scratch, timed};

const SQLITE_LOADER: &str = r#"
import json, sqlite3, sys
db = sqlite3.connect("events.db")
db.executescript("""PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -262144;
    CREATE TABLE events (session TEXT, seq INTEGER, line TEXT); CREATE INDEX by_session ON events (session, seq)""")
rows = ((event["session"], event["seq"], line) for line in sys.stdin for event in [json.loads(line)])
with db:
    db.executemany("INSERT INTO events VALUES (?, ?, ?)", rows)
"#;

fn piped(dir: &Path, program: &[&str]) -> f64 {
    let mut shell = Command::new("sh");
    shell
        .args(["-c", r#"cat events.jsonl | "$@" > /dev/null"#, "sh"])
        .args(program)
        .current_dir(dir);
    timed(|| assert!(shell.status().unwrap().success())).0
}

fn million(dir: &Path) {
    load::fill(&Log::open(dir.join("log")).unwrap().0, 0..1000, 1000, &payloads(256, 10_000));
    write_export(dir);
    let rounds = [(); 3].map(|()| {
        let _ = (fs::remove_dir_all(dir.join("work")), fs::remove_file(dir.join("events.db")));
        [
            piped(dir, &[env!("CARGO_BIN_EXE_keelog"), "append", "work"]),
            piped(dir, &["python3", "-c", SQLITE_LOADER]),
        ]
    });
    let [ours, theirs] = [0, 1].map(|index| median(rounds.map(|round| round[index])));
    println!(
        "append of 1M piped events: {ours:.2} s; Python into SQLite, one transaction: {theirs:.2} s; {:.1} times",
        theirs / ours
    );

    let megabytes = bytes_on_disk(&dir.join("log")) as f64 / 1e6;
    let verify =
        |()| interfaces::run(dir, &command_line("verify log"), "/dev/null".as_ref()).seconds;
    println!("verify: {:.0} MB/s", megabytes / median([(); 5].map(verify)));
    let rebuild = |()| {
        fs::remove_file(dir.join("log/index.redb")).unwrap();
        timed(|| drop(Log::open(dir.join("log")).unwrap())).0
    };
    println!("index rebuild: {:.0} MB/s", megabytes / median([(); 5].map(rebuild)));

    let (log, _) = Log::open(dir.join("tools")).unwrap();
    std::thread::scope(|scope| {
        (0..50).for_each(|session| {
            _ = scope.spawn({
                let log = &log;
                move || load::long_session(log, session, 2000, 0)
            })
        })
    });
    drop(log);
    let seconds = median(
        [(); 5].map(|()| timed(|| Reader::open(dir.join("tools")).unwrap().verify().unwrap()).0),
    );
    println!(
        "verify of tool steps: {:.0} MB/s",
        bytes_on_disk(&dir.join("tools")) as f64 / 1e6 / seconds
    );
}

const PYTHON_SMALL_LOGS: &str = r#"
import json, keelog, sys, time
batch, start = [json.load(sys.stdin)], time.perf_counter()
for number in range(int(sys.argv[1])):
    with keelog.Log(str(number)) as log:
        log.append(batch)
open("seconds", "w").write(str(time.perf_counter() - start))
"#;

/// The milliseconds for each of `count` new logs with one event, through each interface.
fn small_logs(count: usize) {
    const LINE: &str = r#"{"session":"s","run":"r1","type":"user_message","content":"Hello"}"#;
    let time = |name: &str, create_all: &dyn Fn(&Path) -> f64| {
        let dir = scratch();
        fs::write(dir.path().join("line"), LINE).unwrap();
        let milliseconds = create_all(dir.path()) * 1e3 / count as f64;
        let size = bytes_on_disk(&dir.path().join("0")) >> 10;
        println!(
            "{count} new logs, created and closed, {name}: {milliseconds:.2} ms and {size} KiB each"
        );
    };
    let (names, batch) = (|| (0..count).map(|it| it.to_string()), || [Event::parse(LINE).unwrap()]);
    time("blocking", &|dir| {
        let create = |name| _ = Log::open(dir.join(name)).unwrap().0.append(batch()).unwrap();
        timed(|| names().for_each(create)).0
    });
    time("async", &|dir| {
        let create = async |name| {
            let log = Log::open_async(dir.join(name)).await?.0;
            log.append(batch()).await?;
            log.close().await
        };
        timed(|| names().for_each(|name| futures_lite::future::block_on(create(name)).unwrap())).0
    });
    time("whole command lines", &|dir| {
        let create = |name| {
            interfaces::run(dir, &command_line(&format!("append {name}")), &dir.join("line"))
        };
        names().map(|name| create(name).seconds).sum()
    });
    if let Some(python) = interfaces::python() {
        let program = [&python, "-c", PYTHON_SMALL_LOGS, &count.to_string()];
        time("Python", &|dir| interfaces::run(dir, &program, &dir.join("line")).seconds);
    }
}

#[tokio::main]
async fn thousand_tasks(dir: &Path) {
    let (log, _) = Log::open_async(dir.join("async")).await.unwrap();
    let payloads: &[_] = payloads(256, 200).leak();
    for (what, is_step) in [("durable appends", false), ("tool steps", true)] {
        let task = |log: Log<Async>, number| async move {
            let run = log.session(&format!("{what} {number}")).await?.start_run().await?;
            for payload in payloads {
                match is_step {
                    true => {
                        run.dispatch("call_0", "search", payload, Mode::default())
                            .await?
                            .respond(payload)
                            .await?
                    }
                    false => _ = run.custom("step", payload).await?,
                }
            }
            run.finish().await
        };
        let start = std::time::Instant::now();
        let tasks: tokio::task::JoinSet<_> =
            (0..1000).map(|number| task(log.clone(), number)).collect();
        tasks.join_all().await.into_iter().for_each(|done| _ = done.unwrap());
        println!("1,000 async tasks: {:.0}k {what}/s", 200.0 / start.elapsed().as_secs_f64());
    }
}

pub fn run() {
    println!();
    [100, 1000].into_iter().for_each(small_logs);
    [thousand_tasks, million].iter().for_each(|measure| measure(scratch().path()));
}
