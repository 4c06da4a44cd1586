//! Passes the target of each indirect call, and of each jump through a pointer to another function, to the recorder.

use hotfold_ir::{Instruction, Region, Terminator};
use hotfold_isa::{Flow, Synthetic};

use crate::context::{Context, Goal};

pub(super) fn run(region: &mut Region, context: &Context) {
    // The recorder changes the flags.
    let (Goal::Count { base, .. }, false) = (context.goal, context.facts.flags_cross_pointers) else { return };
    for block in &mut region.blocks {
        let leaves = block.terminator == Terminator::Leave;
        let recording = |instruction: &Instruction| {
            let (transfer, addr) = (instruction.original()?, instruction.origin.addr);
            let flow = transfer.insn.flow;
            (flow == Flow::IndirectCall || flow == Flow::IndirectJump && leaves && !instruction.is_fixed)
                .then_some(())?;
            let synthetic = Synthetic::RecordTarget { transfer: (*transfer).into(), site: (addr - base) as u32 };
            (context.allows(addr) && context.isa().can_build(&synthetic))
                .then(|| Instruction::synthetic(synthetic, instruction.origin))
        };
        if block.copied().any(|insn| matches!(insn.flow, Flow::IndirectCall | Flow::IndirectJump)) {
            let instructions = std::mem::take(&mut block.instructions).into_iter();
            block.instructions = instructions.flat_map(|it| recording(&it).into_iter().chain([it])).collect();
        }
    }
}
