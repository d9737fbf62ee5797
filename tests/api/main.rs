//! The library through its public API. `docs/testing.md` describes the layout.

mod engine;
mod event_builders;
mod file;
mod json;
mod planner;
mod support;
