//! What the passes that inline and promote calls share: the blocks that can be inlined, and the cost of doing so.
//!
//! Until a callee makes a call itself, all that sets it apart from its caller is a stored return address. So its first
//! blocks can run in the caller's region, and the call can wait. A path that returns never makes the call. Any other
//! path takes a *side exit*, which calls into the middle of the callee, at the block where inlining stopped.
//!
//! Invariants:
//!
//! - No frame is missing from the stack at any call, and returns stay paired with calls.
//! - An inlined instruction does not depend on the return address, or on where that is stored.
//! - A callee that uses the stack gets the very stack that it would have had, with an empty slot in place of its return
//!   address. A side exit fills the slot in.
//!
//! The work for one call is bounded by the limits in [`Tuning`](crate::tuning::Tuning), so the time is linear.

mod callees;
mod promotion;
mod site;

pub use callees::{Callees, InlinableBlock, RAREST_INLINED, inlinable_blocks, may_be_inlined};
pub(crate) use site::{Site, replace_calls};
