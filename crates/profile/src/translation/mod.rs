//! From the addresses of a rewritten program to those of its original.
//!
//! Samples only need a table. Branch records need more: a new layout turns taken branches into fall-throughs and back,
//! and adds and removes jumps, so each record is replayed to find what the original would have done.

mod bolt;
mod copies;

pub use bolt::{from_bolt, is_bolt_id_of, is_bolt_output_of};
pub use copies::from_copies;
