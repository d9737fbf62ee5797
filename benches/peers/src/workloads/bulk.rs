//! W3 loads a million events; W4, W5, W6, W9 and W10 are about what it leaves.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use keelog::{Log, Position, Reader};
use tempfile::TempDir;

use super::compacted::{compact_all, measure_sizes, time_session_reads};
use super::medians;
use crate::report::{Figures, Report, Unit};
use crate::stores::{self, BULK_BYTES, Contender, EVENT_BYTES, Kind, SESSIONS};
use crate::support::floor::{BulkFloor, checksum_file};
use crate::support::{heap, load, payloads, scratch, timed};

const ROUNDS: usize = 1000;
const ROUNDS_A_TURN: usize = 100;
const EVENTS: f64 = (ROUNDS * SESSIONS) as f64;

/// The rate of each from opening to closing, then the floor's, and the directories.
fn load_all(contenders: &[Contender], distinct_rounds: usize) -> (Vec<f64>, Vec<TempDir>) {
    let (events, dirs) = (
        payloads(EVENT_BYTES, distinct_rounds * SESSIONS),
        Vec::from_iter(contenders.iter().map(|_| scratch())),
    );
    let opened =
        contenders.iter().zip(&dirs).map(|(it, dir)| timed(|| (it.open)(dir.path(), BULK_BYTES)));
    let mut stores: Vec<_> = opened.collect();
    let (floor_dir, mut floor_seconds) = (scratch(), 0.0);
    let mut floor = BulkFloor::new(&floor_dir.path().join("floor"));
    let round: String = events[..SESSIONS].iter().map(|it| it.get()).collect();
    for first in (0..ROUNDS).step_by(ROUNDS_A_TURN) {
        floor_seconds +=
            timed(|| (0..ROUNDS_A_TURN).for_each(|_| floor.append(round.as_bytes()))).0;
        // Background work runs on into the next turn, so that must not always be the same one's.
        let mut order = Vec::from_iter(&mut stores);
        fastrand::shuffle(&mut order);
        for (seconds, store) in order {
            let rounds =
                (first..first + ROUNDS_A_TURN).zip(events.chunks(SESSIONS).cycle().skip(first));
            *seconds += timed(|| rounds.for_each(|(round, events)| store.round(round, events))).0;
        }
    }
    let seconds = stores.into_iter().map(|(seconds, store)| seconds + timed(|| drop(store)).0);
    (seconds.chain([floor_seconds]).map(|seconds| EVENTS / seconds).collect(), dirs)
}

pub fn million(contenders: &[Contender], repeats: usize, report: &mut Report) {
    let names = || contenders.iter().map(|it| it.name);
    let is = |kinds: &'static [Kind]| {
        move |name: &str| stores::ALL.iter().any(|it| it.name == name && kinds.contains(&it.kind))
    };
    let (mut rates, mut dirs) = (Vec::new(), Vec::new());
    for _ in 0..repeats {
        dirs.clear();
        let loaded = load_all(contenders, 50);
        rates.push(loaded.0);
        dirs = loaded.1;
    }
    let rates = medians(Unit::PerSecond, names().chain(["floor"]), &rates);
    let indexed = is(&[Kind::IndexedLog, Kind::Database, Kind::UncheckedDatabase]);
    report.row("W3 bulk load, findable by session", &rates, &[rates.against(1.5, indexed)]);
    let sizes = measure_sizes(contenders, &dirs, EVENTS);

    let plain = scratch();
    let plain = plain.path().join("plain");
    std::fs::write(
        &plain,
        payloads(EVENT_BYTES, 1000).iter().map(|it| it.get()).collect::<String>().repeat(1000),
    )
    .unwrap();
    std::fs::File::open(&plain).unwrap().sync_all().unwrap();
    let mut stores: Vec<_> =
        contenders.iter().zip(&dirs).map(|(it, dir)| (it.open)(dir.path(), BULK_BYTES)).collect();
    let read_all = |_| {
        let checked = |(seconds, bytes)| {
            (bytes == EVENTS as usize * EVENT_BYTES).then(|| EVENTS / seconds).unwrap()
        };
        let rates = stores.iter_mut().map(|store| checked(timed(|| store.read_all())));
        Vec::from_iter(rates.chain([EVENTS / timed(|| checksum_file(&plain, EVENT_BYTES)).0]))
    };
    let reads =
        medians(Unit::PerSecond, names().chain(["floor"]), &Vec::from_iter((0..5).map(read_all)));
    let read_session = |session| {
        let checked = |(seconds, bytes): (f64, Option<usize>)| {
            bytes.map_or(f64::NAN, |it| (it == ROUNDS * EVENT_BYTES).then_some(seconds).unwrap())
        };
        // Whoever follows a slow reader finds the caches cold, so that must not always be the same.
        let (mut seconds, mut order) = (vec![0.0; stores.len()], Vec::from_iter(0..stores.len()));
        fastrand::shuffle(&mut order);
        for it in order {
            seconds[it] = checked(timed(|| stores[it].read_session(session)));
        }
        seconds
    };
    // The scans have warmed a database's tree, and not a log's index or mappings. The first pass
    // warms those, and the second reads other sessions.
    let [first_pass, second_pass] = [0, 3].map(|first| {
        let seconds = Vec::from_iter((first..SESSIONS).step_by(7).map(read_session));
        medians(Unit::Seconds, names(), &seconds)
    });
    drop(stores);

    let reopen = |attempt| {
        contenders
            .iter()
            .zip(&dirs)
            .map(|(it, dir)| kill_and_reopen(it, dir.path(), attempt))
            .collect()
    };
    let reopens = medians(Unit::Seconds, names(), &Vec::from_iter((0..5).map(reopen)));
    report.row(
        "W4 reopen after a kill",
        &reopens,
        &[reopens.against(10.0, is(&[Kind::Log, Kind::IndexedLog]))],
    );
    let checking = is(&[Kind::Log, Kind::IndexedLog, Kind::Database]);
    report.row("W5 read all, checksums verified", &reads, &[reads.against(2.0, checking)]);
    report.row("W6 read one session", &first_pass, &[]);
    report.row("W6 on a second pass", &second_pass, &[]);
    report.row("W9 bytes on disk an event", &sizes, &[]);
}

/// W5, W6 and W9 once each store that can find a session has run its own compaction.
pub fn million_compacted(contenders: &[Contender], report: &mut Report) {
    let contenders = Vec::from_iter(contenders.iter().copied().filter(|it| it.kind != Kind::Log));
    // A session that repeated its payloads would compress too well.
    let (_, dirs) = load_all(&contenders, ROUNDS);
    report.row("Compaction of 1M events", &compact_all(&contenders, &dirs), &[]);
    let sizes = measure_sizes(&contenders, &dirs, EVENTS);
    report.row("W9 after compaction", &sizes, &[sizes.against_peers(1.0)]);

    let mut stores = Vec::from_iter(
        contenders.iter().zip(&dirs).map(|(it, dir)| (it.open)(dir.path(), BULK_BYTES)),
    );
    let read_all =
        |_| stores.iter_mut().map(|store| EVENTS / timed(|| store.read_all()).0).collect();
    let rates = Vec::from_iter((0..3).map(read_all));
    drop(stores);
    report.row(
        "W5 after compaction",
        &medians(Unit::PerSecond, contenders.iter().map(|it| it.name), &rates),
        &[],
    );

    let sessions = Vec::from_iter((0..SESSIONS).step_by(13).map(|it| (it, ROUNDS * EVENT_BYTES)));
    let [warm, cold] = time_session_reads(&contenders, &dirs, &sessions);
    report.row("W6 after compaction, warm", &warm, &[warm.against_peers(1.0)]);
    report.row("W6 after compaction, cold", &cold, &[cold.against_peers(2.0)]);
}

/// Runs a child, and kills it at its first line.
fn ask_child(job: &str, dir: &Path, round: usize) -> String {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let mut child = command
        .args(["--child", job])
        .arg(dir)
        .arg(round.to_string())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next();
    child.kill().unwrap();
    child.wait().unwrap();
    line.unwrap().unwrap()
}

fn kill_and_reopen(contender: &Contender, dir: &Path, attempt: usize) -> f64 {
    ask_child(contender.name, dir, ROUNDS + 5 * attempt);
    timed(|| (contender.open)(dir, BULK_BYTES)).0
}

pub fn child(job: &str, dir: &Path, round: usize) {
    let Some(contender) = stores::ALL.iter().find(|it| it.name == job) else {
        let _open = Log::open(dir).unwrap();
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        return println!(
            "{}",
            status.split_whitespace().skip_while(|it| *it != "VmHWM:").nth(1).unwrap()
        );
    };
    let mut store = (contender.open)(dir, BULK_BYTES);
    store.work_until_killed(round, &payloads(EVENT_BYTES, SESSIONS));
    println!("ready");
    std::thread::sleep(std::time::Duration::from_secs(60));
}

pub fn ten_million(report: &mut Report) {
    let events = payloads(EVENT_BYTES, 50 * SESSIONS);
    let dirs = [10 * ROUNDS, ROUNDS].map(|rounds| {
        let dir = scratch();
        load::fill(&Log::open(dir.path()).unwrap().0, 0..SESSIONS, rounds, &events);
        dir
    });
    let large = dirs[0].path();
    let resident = ask_child("memory", large, 0).parse::<f64>().unwrap() * 1024.0;
    let export = heap::peak(|| {
        load::export(Reader::open(large).unwrap().all_events(Position::START).unwrap(), |_| {})
    });
    let verify = heap::peak(|| Reader::open(large).unwrap().verify().unwrap());

    let reopen = |attempt| {
        dirs.iter().map(|dir| kill_and_reopen(&stores::ALL[0], dir.path(), attempt)).collect()
    };
    let reopens = medians(Unit::Seconds, ["10M", "1M events"], &Vec::from_iter((0..9).map(reopen)));
    report.row("W4 at 10M events", &reopens, &[reopens.within(1.5)]);
    for (what, bytes, limit) in [
        ("whole process, to open", resident, 32),
        ("heap to export", export, 64),
        ("heap to verify", verify, 64),
    ] {
        let figures = Figures { unit: Unit::Bytes, values: vec![("keelog", bytes)] };
        report.row(
            &format!("W10 {what} 10M events"),
            &figures,
            &[figures.at_most(f64::from(limit << 20))],
        );
    }
}
