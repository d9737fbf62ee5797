//! The PostgreSQL back end, on real servers that each test starts and breaks.
#![cfg(target_os = "linux")]

mod backup;
#[path = "../process/child.rs"]
#[expect(dead_code, reason = "the process tests use the rest")]
mod child;
mod cli;
mod commits;
mod faults;
#[path = "../process/history.rs"]
mod history;
mod load;
mod losses;
mod namespaces;
mod opening;
mod proxy;
mod server;
#[path = "../api/support.rs"]
#[expect(dead_code, reason = "the API tests use the rest")]
mod support;
mod takeover;
