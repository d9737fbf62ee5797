//! A log in a PostgreSQL schema, which workers on any number of machines write.
//!
//! `tables.sql` and `functions.sql` hold what the server enforces.

mod backend;
mod config;
mod database;
mod fault;
mod group;
mod lease;
mod pool;
mod queue;
mod reader;
mod reply;
mod restore;
mod rows;
mod schema;
mod source;
mod tls;
mod vacuum;
mod verify;
mod worker;

pub(super) use backend::open;
pub(super) use reader::open_reader;
pub(super) use restore::restore;
