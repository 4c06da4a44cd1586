//! BOLT's profiles, against the binary that they are about.

mod blocks;
mod fdata;
mod names;
mod yaml;

pub use fdata::counts_to_fdata;
pub use names::Names;

/// A profile by names and offsets, turned into addresses.
#[derive(Default)]
pub struct Resolved {
    pub tally: hotfold_formats::Tally,
    /// The counts in functions that the binary does not have, or has in another form.
    pub lost: u64,
}
