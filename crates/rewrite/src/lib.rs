//! Plans, places and emits the copies of a program's code. Knows nothing of profile formats.
//!
//! [`optimize`], [`instrument`] and [`scramble`] are three ways to make a [`Plan`]. Each chooses the blocks of a function
//! to copy, turns them into a [region](regions), runs passes on that, decides how the old code is [`redirect`]ed to it,
//! and has [`emit`] assemble it into a fragment that lacks only its address. That happens one function at a time, in
//! parallel, so only the fragments outlive a function's analysis. [`Plan::write`] then places and links them.

mod emit;
mod error;
mod exports;
mod facts;
mod folding;
mod fragment;
mod instrument;
mod mobility;
mod optimize;
mod output;
mod own_tables;
mod placed;
mod placement;
mod plan;
mod reach;
mod redirect;
mod regions;
mod retarget;
mod runtime;
mod scramble;
mod sframe;
mod superseded;
mod veneers;
pub mod whole;

pub use error::Error;
pub use hotfold_opt::{Accuracy, Controls};
pub use instrument::{Instrumentation, instrument};
pub use optimize::optimize;
pub use placed::Placed;
pub use plan::Plan;
pub use scramble::{Scramble, scramble};
pub use sframe::sframe_code;

/// The names that [`Controls`] knows: the passes on regions, and the steps that span regions.
pub fn pass_names() -> impl Iterator<Item = &'static str> {
    use hotfold_opt::{CALL_PASSES, COUNTING_PASSES, LAYOUT_PASSES, UNPROFILED_PASSES};
    let passes = [CALL_PASSES, LAYOUT_PASSES, COUNTING_PASSES, UNPROFILED_PASSES].into_iter().flatten();
    let steps = [folding::NAME, optimize::ORDER_FUNCTIONS, optimize::SPARE_FUNCTIONS, retarget::NAME];
    std::collections::BTreeSet::from_iter(passes.map(|pass| pass.name).chain(steps)).into_iter()
}
