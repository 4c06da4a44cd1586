//! Where new code lags behind its original. Debug information is written from this, and no output stores it.

use std::sync::Arc;

use hotfold_base::{Addr, Span};
use hotfold_isa::Deferred;

#[derive(Clone, Debug, Default)]
pub struct Lag {
    /// The stretches of new code in which some work is deferred. Ascending and disjoint.
    pub stretches: Vec<(Span, Arc<Deferred>)>,
    /// Where each block starts in the new code and in the old, in fragments that may omit instructions. Ascending.
    pub blocks: Vec<(Addr, Addr)>,
}

impl Lag {
    /// Adds that of a fragment at `start`, whose addresses count from there.
    pub fn append(&mut self, fragment: &Self, start: Addr) {
        let placed = |span: Span| Span::sized(start + span.start.0, span.len());
        self.stretches.extend(fragment.stretches.iter().map(|(span, deferred)| (placed(*span), deferred.clone())));
        self.blocks.extend(fragment.blocks.iter().map(|&(new, old)| (start + new.0, old)));
    }
}
