//! The fragments of a plan in places that the caller finds for them, and writes them to.

use hotfold_base::{Addr, OutputAddr, OutputSpan};
use hotfold_program::Program;
use hotfold_records::Fragment;

use crate::error::Error;
use crate::placement::Placement;
use crate::plan::Plan;

pub struct Placed<'p> {
    plan: &'p Plan,
    placement: Placement,
}

impl Plan {
    /// `allot` is given each fragment's function, size and alignment, in order. None if it has no place for one.
    pub fn place(
        &self,
        program: &Program,
        mut allot: impl FnMut(Addr, u64, u64) -> Option<OutputSpan>,
    ) -> Option<Placed<'_>> {
        let spans = self
            .fragments
            .iter()
            .map(|fragment| allot(fragment.function, fragment.code.offset().into(), fragment.align.into()));
        let placement = Placement::scattered(program.isa, &self.fragments, spans.collect::<Option<_>>()?);
        Some(Placed { plan: self, placement })
    }
}

impl<'p> Placed<'p> {
    /// The code that stands for the old block which starts at `old`, if that has a copy.
    pub fn copy_of(&self, old: Addr) -> Option<OutputAddr> {
        self.placement.copy_of(old)
    }

    /// Each fragment with its bytes, in the order of the plan.
    pub fn link(&self) -> Result<Vec<(Fragment<'p>, Vec<u8>)>, Error> {
        let linked = self.plan.fragments.iter().zip(&self.placement.spans).map(|(fragment, &span)| {
            let mut bytes = vec![0; fragment.code.bytes.len()];
            self.placement.fill(&mut bytes, &fragment.code, span.start, 0)?;
            Ok((fragment.mapped(span), bytes))
        });
        linked.collect()
    }
}
