//! The behaviour that every back end must have. Each test runs once for each one in [`fixture`].

mod append;
mod asynchronous;
mod calls;
mod conformance;
mod deletion;
mod edits;
mod fixture;
mod guard;
mod keys;
mod payloads;
mod recovery;
mod rules;
mod subscriptions;
