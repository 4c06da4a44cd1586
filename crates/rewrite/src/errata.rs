//! Keeps new code clear of the sequences that some processors get wrong at certain places in a page.
//!
//! Nearly always, it is enough to start a piece a little later, which costs nothing at run time.

use hotfold_base::Addr;
use hotfold_isa::{Isa, Reference};

use crate::draft::{Draft, Node, Step};

/// The errata that are known depend on the offset in a page of this size.
const PERIOD: u64 = 0x1000;

/// The first multiple of `align`, from `from` on, at which `code` may be loaded.
pub(crate) fn safe_start(isa: &dyn Isa, code: &[u8], from: Addr, align: u32) -> Option<Addr> {
    let align = u64::from(align).max(isa.conventions().instruction_align);
    let mut starts = (0..PERIOD).step_by(align as usize).map(|shift| from.align_up(align) + shift);
    starts.find(|&start| isa.is_safe_at(code, start))
}

/// A draft that is safe anywhere: a no-op follows each instruction that could start such a sequence.
pub(crate) fn spaced<'b>(draft: &Draft<'b>) -> Draft<'b> {
    let spaced = |step: &Step<'b>| {
        let Step::Copy(insns) = step else { return vec![step.clone()] };
        let runs = insns.split_inclusive(|insn| insn.reference == Reference::Page).flat_map(|run| {
            let space = run.last().filter(|last| last.reference == Reference::Page).map(|last| Step::Space(last.end()));
            [Some(Step::Copy(run.to_vec().into())), space]
        });
        runs.flatten().collect()
    };
    let node = |node: &Node<'b>| Node { steps: node.steps.iter().flat_map(spaced).collect(), ..node.clone() };
    Draft { nodes: draft.nodes.iter().map(node).collect(), ..*draft }
}
