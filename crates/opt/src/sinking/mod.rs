//! Code sinking: puts off moves, register saves and changes of the stack pointer until something needs them.
//!
//! What a path never needs, it never runs. That one idea is copy propagation, dead code removal, shrink-wrapping,
//! inlining without the calling convention, and folding of the tests that a constant decides.
//!
//! [`sinker`] runs one block and keeps track of what is [deferred](hotfold_isa::Deferred). [`prospects`] looks ahead
//! to see what is worth deferring. [`versions`] gives a block a copy for each state in which it is entered, and puts
//! *compensation* code on the edges where the state changes.
//!
//! Invariants:
//!
//! - Nothing is deferred at an entry, a call, a system call, an exit, or an access that may throw to a landing pad.
//!   So no register needs to be known dead, and no other function is assumed to follow the ABI.
//! - The only accesses to memory that move or go are saves that the unwind rows name, and their restores. No address
//!   in the frame exists while one is deferred.
//! - A register that is zeroed is zeroed here too, since that may erase a secret.
//!
//! Each look ahead has a budget, and a block has few versions, so the time is linear.

mod folding;
mod graph;
mod prospects;
mod sinker;
mod step;
mod versions;

pub(crate) use versions::sink;
