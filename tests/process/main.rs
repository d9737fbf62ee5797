//! Child processes, killed with signals, on the real file system.
#![cfg(unix)]

mod boundaries;
mod child;
mod faults;
mod full_disk;
mod history;
mod ownership;
mod transcript;
mod workers;
