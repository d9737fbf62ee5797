//! Operations, faults and crashes, against the model of the crash suite.

#![no_main]

use sim::choices::ChoiceSource;
use sim::scenario::{self, ScenarioConfig};

/// The input chooses the step in which each incarnation crashes, so no other step is tried.
const CONFIG: ScenarioConfig =
    ScenarioConfig { incarnations: 4, operations: 8, outcomes: 0, full_check_interval: 1 };

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    scenario::run_scenario(&mut ChoiceSource::Bytes(input), &CONFIG);
});
