//! Recovers the functions, blocks and references of a linked program. Knows nothing of profiles or output.
//!
//! [`Program::analyze`] surveys the whole file once and keeps only what crosses functions. The blocks of one function
//! are then recovered on demand, by [`Program::body`], from any thread.

mod address_dependent;
mod analysis;
mod body;
mod code_bits;
mod discover;
mod function;
mod groups;
mod identical;
mod imports;
mod labels;
mod liveness;
mod options;
mod pins;
mod program;
mod registers;
mod return_addresses;
mod scan;
mod shape;
mod signal_handlers;
mod solutions;
mod switches;
mod tables;
mod vtables;
mod xref;

pub use body::{Block, BlockId, Body, Exit};
pub use function::{Function, FunctionId, Pin};
pub use imports::Import;
pub use options::{Constraints, Options, Revise};
pub use program::Program;
pub use solutions::Liveness;
pub use switches::{Format, Lookup, Switches, Table};
pub use xref::{Xref, XrefKind};
