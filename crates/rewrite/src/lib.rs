//! Plans, places and emits the copies of a program's code. Knows nothing of profile formats.
//!
//! Optimizing, instrumenting and scrambling are three ways to make a [`Plan`]. Each turns a function into a
//! [`draft`], decides how the old code is [`redirect`]ed to it, and has [`emit`] assemble it into pieces that lack only
//! their addresses. That happens one function at a time, in parallel, so only the pieces outlive a function's analysis.
//! [`Plan::write`] then places and links them.

mod draft;
mod duplicate;
mod emit;
mod errata;
mod exits;
mod exports;
mod footprint;
mod inline;
mod instrument;
mod optimize;
mod output;
mod own_tables;
mod placed;
mod placement;
mod plan;
mod reach;
mod redirect;
mod retarget;
mod scramble;
mod sframe;
mod tuning;
mod twins;

use hotfold_base::{Addr, Malformed};
pub use instrument::Instrumentation;
pub use placed::Placed;
pub use plan::Plan;
pub use scramble::Scramble;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Elf(#[from] hotfold_elf::Error),
    #[error(
        "the code at {from} cannot reach {to}: the copies must follow the program's data, and that is too large; \
         allocate the largest arrays at run time"
    )]
    OutOfReach { from: Addr, to: Addr },
}

impl From<Malformed> for Error {
    fn from(error: Malformed) -> Self {
        Self::Elf(error.into())
    }
}
