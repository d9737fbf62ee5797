//! The workloads, on keelog, its peers and the hardware's floors, in interleaved turns.

mod report;
mod stores;
#[path = "../../support/mod.rs"]
mod support;
mod workloads;

use std::path::PathBuf;

use clap::Parser;
use workloads::{bulk, commits, conversations, processes, scaling, steps};

/// Set KEELOG_BENCH_DIR to measure another disk.
#[derive(Parser)]
struct Arguments {
    /// The workloads to run, by number; 14 is the costs at scale [default: all]
    workloads: Vec<u8>,
    /// How often each is measured; the median counts
    #[arg(long, default_value_t = 3)]
    repeats: usize,
    /// Only these peers, beside keelog and the floors
    #[arg(long, value_delimiter = ',')]
    peers: Option<Vec<String>>,
    /// A directory of recorded conversations, as `cargo bench --bench formats` takes, for W13
    #[arg(long, env = "KEELOG_TRANSCRIPTS")]
    transcripts: Option<PathBuf>,
    /// Where to draw the chart
    #[arg(long)]
    chart: Option<PathBuf>,
    /// What a child process is to do
    #[arg(long, hide = true, num_args = 3)]
    child: Vec<String>,
}

fn main() {
    let Arguments { workloads, repeats, peers, transcripts, chart, child } = Arguments::parse();
    if let [job, dir, round] = &child[..] {
        let (dir, number) = (dir.as_ref(), round.parse().unwrap());
        return match job.strip_prefix("worker ") {
            Some(contender) => processes::run_child(contender, dir, number),
            None => bulk::child(job, dir, number),
        };
    }
    let wants =
        |numbers: &[u8]| workloads.is_empty() || numbers.iter().any(|it| workloads.contains(it));
    let is_chosen = |name| {
        name == "keelog" || peers.as_ref().is_none_or(|it| it.iter().any(|peer| peer == name))
    };
    let contenders: Vec<_> = stores::ALL.into_iter().filter(|it| is_chosen(it.name)).collect();
    let mut report = report::Report::new();
    if wants(&[1]) {
        commits::run(&contenders, 1, repeats, &mut report);
    }
    if wants(&[2]) {
        [16, 64]
            .into_iter()
            .for_each(|threads| commits::run(&contenders, threads, repeats, &mut report));
    }
    if wants(&[3, 4, 5]) {
        bulk::million(&contenders, repeats, &mut report);
    }
    if wants(&[6, 9]) {
        bulk::million_compacted(&contenders, &mut report);
    }
    if wants(&[7]) {
        steps::tool_steps(&mut report);
    }
    if wants(&[8]) {
        steps::plans(&mut report);
    }
    if wants(&[4, 10]) {
        bulk::ten_million(&mut report);
    }
    if wants(&[11]) {
        processes::run(repeats, &mut report);
    }
    if let Some(directory) = transcripts.filter(|_| wants(&[13])) {
        conversations::run(&contenders, &directory, &mut report);
    }
    if wants(&[14]) {
        scaling::run(&mut report);
    }
    chart.iter().for_each(|path| report.draw(path).unwrap());
}
