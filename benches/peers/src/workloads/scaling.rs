//! W10 for a writer, and costs that must grow no faster than their job.

use keelog::Log;

use crate::report::{Figures, Report, Unit};
use crate::support::{heap, load, median, payloads, scratch, timed};

fn write_sessions(log: &Log, session_count: usize) {
    let (log, payloads) = (log.buffered(), payloads(256, 100));
    for session in 0..session_count {
        let run = load::start(&log, session);
        run.user_message(&payloads[session % 100]).unwrap();
        run.reply(&payloads[(session + 1) % 100]).unwrap();
        run.finish().unwrap();
    }
    log.sync().unwrap();
}

/// Returns the seconds to delete one session and vacuum, and to find the last ten events.
fn time_maintenance(session_count: usize) -> [f64; 2] {
    let dir = scratch();
    let log = Log::open(dir.path()).unwrap().0;
    write_sessions(&log, session_count);
    let tail = median((0..5).map(|_| timed(|| log.reader().find_latest(10).unwrap()).0));
    log.vacuum().unwrap();
    let erase =
        |session| log.delete(&load::session_name(session)).and_then(|()| log.vacuum()).unwrap();
    [median((0..3).map(|session| timed(|| erase(session)).0)), tail]
}

/// Returns the seconds to build a chain of forks, each with one turn, and to verify it.
fn time_fork_chain(fork_count: usize) -> [f64; 2] {
    let dir = scratch();
    let log = Log::open(dir.path()).unwrap().0.buffered();
    write_sessions(&log, 1);
    let add_fork = |index: usize| {
        log.fork(&load::session_name(index - 1), &load::session_name(index), None).unwrap();
        let run = load::start(&log, index);
        run.user_message("And then?").unwrap();
        run.finish().unwrap();
    };
    [timed(|| (1..=fork_count).for_each(add_fork)).0, timed(|| log.reader().verify().unwrap()).0]
}

pub fn run(report: &mut Report) {
    let dir = scratch();
    let bytes = heap::peak(|| write_sessions(&Log::open(dir.path()).unwrap().0, 200_000));
    let figures = Figures { unit: Unit::Bytes, values: vec![("keelog", bytes)] };
    report.row(
        "W10 heap to write 200,000 sessions",
        &figures,
        &[figures.at_most(f64::from(100 << 20))],
    );

    let mut add_rows = |titles: [&str; 2], smaller, [large, small]: [[f64; 2]; 2]| {
        for (index, title) in titles.into_iter().enumerate() {
            let values = vec![("keelog", large[index]), (smaller, small[index])];
            let figures = Figures { unit: Unit::Seconds, values };
            report.row(title, &figures, &[figures.within(12.0)]);
        }
    };
    let titles = ["Erase one of 100,000 sessions", "Tail of 100,000 sessions"];
    add_rows(titles, "10,000 sessions", [100_000, 10_000].map(time_maintenance));
    let titles = ["Build a chain of 1,000 forks", "Verify that chain"];
    add_rows(titles, "100 forks", [1000, 100].map(time_fork_chain));
}
