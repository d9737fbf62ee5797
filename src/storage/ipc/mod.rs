//! Several processes on one file log.
//!
//! The process that holds the writer's lock is the leader, and serves the others on a Unix socket.
//! When it goes, a client takes the lock, and each client sends its unanswered requests again.

mod client;
mod connection;
mod holder;
mod host;
mod leader;
mod local;
mod open;
mod outbox;
mod protocol;
mod reads;
mod registry;
mod remote;
mod remote_reader;
mod server;
#[cfg(all(test, feature = "testkit"))]
mod tests;

pub(crate) use open::{open, open_holder_source};
