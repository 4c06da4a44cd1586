//! Keeps new code clear of the sequences that some processors get wrong.
//!
//! For those that depend on the place in a page, it is nearly always enough to start a fragment a little later, which
//! costs nothing at run time. The others take a no-op.

use hotfold_base::{Addr, Extent, Offset};
use hotfold_ir::{Instruction, Op, Origin, Region};
use hotfold_isa::{Isa, Reference, Synthetic};
use hotfold_records::Run;
use rustc_hash::FxHashSet;

/// The errata that are known depend on the offset in a page of this size.
const PERIOD: u64 = 0x1000;

/// The first multiple of `align`, from `from` on, at which `code` may be loaded.
pub(crate) fn safe_start(isa: &dyn Isa, code: &[u8], from: Addr, align: u32) -> Option<Addr> {
    let align = u64::from(align).max(isa.conventions().instruction_align);
    let mut starts = (0..PERIOD).step_by(align as usize).map(|shift| from.align_up(align) + shift);
    starts.find(|&start| isa.is_safe_at(code, start))
}

/// A region that is safe anywhere. A no-op follows each instruction that could start a sequence at the end of a page,
/// and precedes each that was found at one of the offsets `hazards`, in code with these `runs`.
pub(super) fn spaced(region: &Region, runs: &[Run<Extent>], hazards: &[u32]) -> Region {
    let original = |&offset: &u32| {
        let offset = Offset(offset);
        runs.get(runs.partition_point(|run| run.span.end <= offset)).map(|run| run.original(offset))
    };
    let struck: FxHashSet<_> = hazards.iter().filter_map(original).collect();
    let spaced = |instruction: Instruction| {
        let nop = |addr| Instruction::synthetic(Synthetic::Nop, Origin { addr, ..instruction.origin });
        let is_original = matches!(instruction.op, Op::Copy(_) | Op::Rewritten(_));
        let before = Some(instruction.origin.addr).filter(|addr| is_original && struck.contains(addr)).map(nop);
        let after = instruction.insn().filter(|insn| insn.reference == Reference::Page).map(|insn| nop(insn.end()));
        [before, Some(instruction), after].into_iter().flatten()
    };
    let mut region = region.clone();
    for block in &mut region.blocks {
        block.instructions = std::mem::take(&mut block.instructions).into_iter().flat_map(spaced).collect();
    }
    region
}
