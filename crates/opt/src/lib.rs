//! Passes from [region](hotfold_ir::Region) to region. Knows nothing of encodings, ELF, or the addresses of the output.
//!
//! A pass is one file in `passes/`, one line in a list there, and one file in `tests/` that shows a region before and
//! after. It must keep each instruction's origin true. It need not be trusted: the verifier proves every result without
//! knowing which pass made it, and a region that fails is written as a plain copy.

mod context;
mod controls;
mod facts;
mod inlining;
mod passes;
mod sinking;
mod stack;
#[cfg(test)]
mod text_tests;
mod tuning;

pub use context::{Accuracy, Context, Goal};
pub use controls::Controls;
pub use facts::{Facts, Targets};
pub use inlining::{Callees, InlinableBlock, RAREST_INLINED, inlinable_blocks, may_be_inlined};
pub use passes::{
    CALL_PASSES, COUNTED_LAYOUT_PASSES, COUNTING_PASSES, LAYOUT_PASSES, Pass, TABLE_PASSES, UNPROFILED_PASSES, run,
};
pub use stack::leaks_the_stack;
