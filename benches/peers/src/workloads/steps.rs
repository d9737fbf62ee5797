//! W7 and W8: tool steps, which no peer has, against their floors.

use keelog::{Digest, Log};

use super::medians;
use crate::report::{Figures, Report, Unit};
use crate::support::floor::WriteFloor;
use crate::support::{load, payloads, scratch, timed};

pub fn tool_steps(report: &mut Report) {
    const TURN: usize = 100;
    const MEASURED: usize = 10_000;
    let (dir, args, results) = (scratch(), payloads(200, TURN), payloads(1024, TURN));
    let (log, _) = Log::open(dir.path().join("log")).unwrap();
    let (run, mut floor, mut steps) =
        (load::start(&log, 0), WriteFloor::new(&dir.path().join("floor")), 0..);
    let mut turn = || {
        let ids = Vec::from_iter(steps.by_ref().take(TURN).map(|number| format!("call_{number}")));
        timed(|| {
            ids.iter()
                .zip(&args)
                .zip(&results)
                .for_each(|((id, args), result)| load::tool_step(&run, id, args, result))
        })
        .0
    };
    for (title, turns_before) in
        [("W7 tool step", 0), ("W7 from step 100,000", (100_000 - MEASURED) / TURN)]
    {
        (0..turns_before).for_each(|_| _ = turn());
        let (mut ours, mut floors) = (0.0, 0.0);
        for _ in 0..MEASURED / TURN {
            ours += turn();
            floors += timed(|| {
                args.iter()
                    .zip(&results)
                    .flat_map(<[_; 2]>::from)
                    .for_each(|it| floor.append(it.get().as_bytes()))
            })
            .0;
        }
        let values = vec![("keelog", MEASURED as f64 / ours), ("floor", MEASURED as f64 / floors)];
        let figures = Figures { unit: Unit::PerSecond, values };
        report.row(title, &figures, &[figures.against_floor(0.85)]);
    }
}

pub fn plans(report: &mut Report) {
    for (title, continuations) in
        [("W8 plan 10,000 steps", 0), ("W8 with 1,000 continuations", 1000)]
    {
        let (dir, name, mut export) = (scratch(), load::session_name(0), String::new());
        let (log, _) = Log::open(dir.path()).unwrap();
        load::long_session(&log, 0, 10_000, continuations);
        load::export(log.reader().events(&name, 1).unwrap(), |line| export += line);
        let round = |_| {
            vec![
                timed(|| log.plan(&name).unwrap().outcome.unwrap()).0,
                timed(|| Digest::of(&export)).0,
            ]
        };
        let figures =
            medians(Unit::Seconds, ["keelog", "floor"], &Vec::from_iter((0..15).map(round)));
        report.row(title, &figures, &[figures.within(5.0)]);
    }
}
