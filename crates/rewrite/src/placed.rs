//! The pieces of a plan in places that the caller finds for them, and writes them to.

use hotfold_base::{Addr, Span};
use hotfold_program::Program;
use hotfold_records::Fragment;

use crate::placement::Placement;
use crate::{Error, Plan};

pub struct Placed<'p> {
    plan: &'p Plan,
    placement: Placement,
}

impl Plan {
    /// `allot` is given each piece's function, size and alignment, in order. None if it has no place for one.
    pub fn place(
        &self,
        program: &Program,
        mut allot: impl FnMut(Addr, u64, u64) -> Option<Span>,
    ) -> Option<Placed<'_>> {
        let spans =
            self.pieces.iter().map(|piece| allot(piece.function, piece.code.offset().into(), piece.align.into()));
        let placement = Placement::scattered(program.isa, &self.pieces, spans.collect::<Option<_>>()?);
        Some(Placed { plan: self, placement })
    }

    /// Encoded. Empty if it was not made for a profile.
    pub fn block_counts(&self) -> &[u8] {
        &self.block_counts
    }
}

impl<'p> Placed<'p> {
    /// The code that stands for the old block which starts at `old`, if that has a copy.
    pub fn copy_of(&self, old: Addr) -> Option<Addr> {
        self.placement.copy_of(old)
    }

    /// Each fragment with its bytes, in the order of the plan.
    pub fn link(&self) -> Result<Vec<(Fragment<'p>, Vec<u8>)>, Error> {
        let linked = self.plan.pieces.iter().zip(&self.placement.spans).map(|(piece, &span)| {
            let mut bytes = vec![0; piece.code.bytes.len()];
            self.placement.fill(&mut bytes, &piece.code, span.start, 0)?;
            Ok((Fragment { span, function: piece.function, encoded_claims: &piece.claims }, bytes))
        });
        linked.collect()
    }
}
