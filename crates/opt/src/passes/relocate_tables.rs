//! Gives a switch a table of its own, where the original's entries are too narrow to reach the copies of its cases.
//!
//! ```text
//! ldrb w0, [x1, w0, uxtw]       =>    adrp, add, ldrsw, add  ; x16 = the copy of the case
//! adr  x1, base                       ldrb, adr, add         ; as before, so x0 and x1 keep their values
//! add  x0, x1, w0, sxtb #2            br   x16
//! br   x0
//! ```

use hotfold_base::Span;
use hotfold_ir::{Instruction, Op, Region, Terminator};
use hotfold_isa::Synthetic;

use crate::context::Context;

pub(super) fn run(region: &mut Region, context: &Context) {
    for block in region.blocks.iter_mut().filter(|block| matches!(block.terminator, Terminator::Switch(_))) {
        let Some(jump) = block.instructions.last().map(|jump| jump.origin) else { continue };
        let lookups = Span::new(block.origin.addr, jump.addr).select(&region.lookups, |lookup| lookup.load);
        let lookup = lookups.iter().find(|lookup| lookup.jump == jump.addr && context.allows(lookup.jump));
        let is_the_load =
            |it: &Instruction| it.original().is_some() && lookup.is_some_and(|lookup| it.origin.addr == lookup.load);
        if let Some(index) = block.instructions.iter().position(is_the_load)
            && let Instruction { op: Op::Copy(load), origin, .. } = block.instructions[index]
        {
            block.instructions.pop();
            block.instructions.push(Instruction::synthetic(Synthetic::JumpToLookedUp, jump));
            block.instructions.insert(index, Instruction::synthetic(Synthetic::LookUp(load.into()), origin));
        }
    }
}
