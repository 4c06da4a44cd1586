//! Where new code lags behind its original. Debug information is written from this, and no output stores it.

use std::sync::Arc;

use hotfold_base::{Addr, Extent, Offset, OutputAddr, OutputSpan, Span};
use hotfold_isa::Deferred;

/// `P` is a place in the new code: an address of the finished file, or an [`Offset`] in one fragment.
#[derive(Clone, Debug, Default)]
pub struct Lag<P = Addr> {
    /// The stretches of new code in which some work is deferred. Ascending and disjoint.
    pub stretches: Vec<(Span<P>, Arc<Deferred>)>,
    /// Where each block starts in the new code and in the old, in fragments that may omit instructions. Ascending.
    pub blocks: Vec<(P, Addr)>,
}

impl Lag {
    /// Adds that of a fragment at `start`.
    pub fn append(&mut self, fragment: &Lag<Offset>, start: OutputAddr) {
        let placed = |extent: Extent| OutputSpan::new(start + extent.start, start + extent.end).in_file();
        self.stretches.extend(fragment.stretches.iter().map(|(span, deferred)| (placed(*span), deferred.clone())));
        self.blocks.extend(fragment.blocks.iter().map(|&(new, old)| ((start + new).0, old)));
    }
}
