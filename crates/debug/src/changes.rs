//! What the optimizer has done.

use hotfold_base::Addr;
use hotfold_elf::Image;
use hotfold_records::{AddressMap, Lag};

/// A file that hotfold has written, and that has no debug information yet.
#[derive(Clone, Copy)]
pub struct Output<'a> {
    pub image: &'a Image<'a>,
    pub map: &'a AddressMap<'a>,
    pub changes: &'a Changes,
}

/// What the address map does not say.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// The start of each function that runs in another's copy, and the start of that other function. Sorted.
    pub folded: Vec<(Addr, Addr)>,
    pub lag: Lag,
}
