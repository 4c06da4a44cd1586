//! The new code of one function, between recovery and emission. Passes turn one [`Region`] into another.
//!
//! Every instruction and every block has an [`Origin`]: the place in the original whose state the machine has there,
//! and a [`FrameState`] that says how the two states differ. Unwind rows, exception tables, debug information and the
//! verifier's cut points all follow from origins, so a pass that keeps them true need not think of any of those.
//!
//! Regions [print and parse](text), for dumps and for the tests of passes.

mod block;
mod instruction;
mod region;
pub mod text;

pub use block::{Block, BlockId, Condition, Destination, Edge, Terminator};
pub use instruction::{DeferredId, FrameState, Instruction, Mobility, Op, Origin, SLOT};
pub use region::{Counted, Counter, Lookup, Region};
