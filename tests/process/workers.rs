//! Several processes on one log.

mod kills;
mod leases;
mod scripted;
mod socket;

use std::path::Path;
use std::time::{Duration, Instant};

/// Polls `condition`, and panics with `description` if it is still false after 20 s.
#[track_caller]
fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(20), "timed out until {description}");
        std::thread::sleep(Duration::from_micros(500));
    }
}

/// Returns the id of the process that last took the writer's lock.
fn read_leader_pid(log_path: &Path) -> Option<u32> {
    std::fs::read_to_string(log_path.join("lock")).ok()?.trim().parse().ok()
}
