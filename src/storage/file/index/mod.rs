//! Where each session's events are, and which sessions are interrupted.
//!
//! All of it is derived from the segments. Recent changes are in memory (`Delta`); a checkpoint
//! moves them into redb ([`Tables`]), off the commit path. A [`View`] reads through both.

mod delta;
mod layers;
mod pages;
mod positions;
mod row;
mod status;
mod tables;
mod view;

pub(super) use layers::{Index, get_added_tombstone_bytes};
pub(super) use status::{GapState, InvalidIndex};
pub(super) use tables::{Checkpoint, Tables};
pub(super) use view::View;
