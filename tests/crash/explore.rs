//! Random workloads, crashed at every step.

use crate::sim::choices::ChoiceSource;
use crate::sim::scenario::{self, Context, ScenarioConfig};

const CONFIG: ScenarioConfig =
    ScenarioConfig { incarnations: 4, operations: 10, outcomes: 64, full_check_interval: 50 };

/// Runs seeds from `first` on until `min_states` crash states have been checked.
fn explore(first: u64, min_states: u64) {
    let (mut seed, mut states) = (first, 0);
    while states < min_states {
        let _context = Context(format!("seed {seed}; rerun it with KEELOG_SEED={seed}"));
        states += scenario::run_scenario(&mut ChoiceSource::seeded(seed), &CONFIG).0;
        seed += 1;
        if states >= min_states || seed.is_multiple_of(100) {
            // The test harness would capture `println!`.
            let line = format!("{states} crash states from seeds {first}..{seed}\n");
            std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
        }
    }
}

fn read_env_number(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("a number"))
}

#[test]
fn every_crash_state_recovers_to_the_model() {
    let seed = read_env_number("KEELOG_SEED");
    let default_states = if seed.is_some() { 1 } else { 100_000 };
    explore(seed.unwrap_or(0), read_env_number("KEELOG_STATES").unwrap_or(default_states));
}
