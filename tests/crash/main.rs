//! keelog on a simulated disk: crashes, failed writes and damage. `docs/testing.md` explains it.

mod backup;
mod damage;
mod edits;
mod explore;
mod fixtures;
mod guard;
mod promises;
mod repair;
mod sim;
mod testkit;
mod threads;
