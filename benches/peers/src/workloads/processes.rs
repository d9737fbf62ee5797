//! W11: several processes, each with an event durable before it goes on; and a takeover.

use std::io::{BufRead, BufReader, Lines, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use keelog::Log;

use super::medians;
use crate::report::{Report, Unit};
use crate::stores::{self, Appender, EVENT_BYTES, SESSIONS};
use crate::support::{load, payloads, scratch};

const CONTENDERS: [&str; 2] = ["keelog", "SQLite"];
const TURN: Duration = Duration::from_millis(200);
const TURN_COUNT: usize = 10;

/// Takes a turn for each line of input, and prints its append count and its longest append.
pub fn run_child(contender: &str, dir: &Path, session: usize) {
    let log = (contender == "keelog").then(|| Log::open(dir).unwrap().0);
    let mut append: Appender<'_> = match log.map(|log| load::start(&log, session)) {
        Some(run) => Box::new(move |event| _ = run.custom("step", event).unwrap()),
        None => stores::open_shared_sqlite(dir, session),
    };
    let events = payloads(EVENT_BYTES, 1000);
    println!("0 0");
    for _ in std::io::stdin().lines() {
        let (start, mut count, mut longest) = (Instant::now(), 0, Duration::ZERO);
        while let before = start.elapsed()
            && before < TURN
        {
            append(&events[count % events.len()]);
            (count, longest) = (count + 1, longest.max(start.elapsed() - before));
        }
        println!("{count} {}", longest.as_secs_f64());
    }
}

struct Worker(Child, Lines<BufReader<ChildStdout>>);

impl Worker {
    fn spawn(contender: &str, dir: &Path, session: usize) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--child", &format!("worker {contender}")]).arg(dir).arg(session.to_string());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut worker = Worker(child, lines);
        worker.read_turn();
        worker
    }

    fn start_turn(&mut self) {
        self.0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }

    fn read_turn(&mut self) -> (f64, f64) {
        let line = self.1.next().unwrap().unwrap();
        let (count, longest) = line.split_once(' ').unwrap();
        (count.parse().unwrap(), longest.parse().unwrap())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn measure_rates(process_count: usize) -> Vec<f64> {
    let dirs = CONTENDERS.map(|_| scratch());
    let spawn_group = |(name, dir): (&&str, &tempfile::TempDir)| {
        Vec::from_iter((0..process_count).map(|session| Worker::spawn(name, dir.path(), session)))
    };
    let mut groups = Vec::from_iter(CONTENDERS.iter().zip(&dirs).map(spawn_group));
    let mut counts = [0.0; CONTENDERS.len()];
    for _ in 0..TURN_COUNT {
        for (workers, count) in groups.iter_mut().zip(&mut counts) {
            workers.iter_mut().for_each(Worker::start_turn);
            *count += workers.iter_mut().map(|worker| worker.read_turn().0).sum::<f64>();
        }
    }
    // The time that a process sleeps past its turn, waiting for SQLite's lock, is not counted.
    counts.map(|count| count / (TURN.as_secs_f64() * TURN_COUNT as f64)).into()
}

/// Returns the longest append of three clients, in a turn in which their leader is killed.
fn measure_takeover(dir: &Path, round: usize) -> f64 {
    let first_session = SESSIONS + 4 * round;
    let mut workers = Vec::from_iter(
        (first_session..first_session + 4).map(|it| Worker::spawn("keelog", dir, it)),
    );
    workers.iter_mut().for_each(Worker::start_turn);
    std::thread::sleep(TURN / 2);
    drop(workers.remove(0));
    workers.iter_mut().map(|worker| worker.read_turn().1).fold(0.0, f64::max)
}

pub fn run(repeats: usize, report: &mut Report) {
    for (process_count, target) in [(4, 2.0), (16, 5.0)] {
        let rounds = Vec::from_iter((0..repeats).map(|_| measure_rates(process_count)));
        let rates = medians(Unit::PerSecond, CONTENDERS, &rounds);
        report.row(
            &format!("W11 {process_count} processes"),
            &rates,
            &[rates.against_peers(target)],
        );
    }
    let dir = scratch();
    load::fill(
        &Log::open(dir.path()).unwrap().0,
        0..SESSIONS,
        1000,
        &payloads(EVENT_BYTES, SESSIONS),
    );
    let rounds =
        Vec::from_iter((0..3 * repeats).map(|round| vec![measure_takeover(dir.path(), round)]));
    let stall = medians(Unit::Seconds, ["keelog"], &rounds);
    report.row("W11 stall at a takeover, 1M events", &stall, &[stall.at_most(0.05)]);
}
