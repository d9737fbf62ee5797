//! The behaviour that only the file log has.

mod backup;
mod bounded_reads;
mod compression;
mod false_holes;
mod golden;
mod index;
mod open;
mod operator;
mod repair;
mod segments;
mod support;
mod tails;
mod vacuum;
