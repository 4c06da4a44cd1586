//! Makes the hottest calls of imports through their slots, without the stubs of the procedure linkage table.
//!
//! ```text
//! call puts@plt                 =>    call [puts@got]
//! puts@plt: jmp [puts@got]
//! ```

use hotfold_ir::{Block, Destination, Edge, FrameState, Instruction, Op, Origin, Region, Terminator};
use hotfold_isa::Synthetic;

use crate::context::Context;

pub(super) fn run(region: &mut Region, context: &Context) {
    for block in &mut region.blocks {
        // A stub jumps, and so may lead to a marker that admits no call.
        let may_call = !context.facts.has_jump_only_targets;
        let is_free = |it: &&mut Instruction| may_call && !it.is_fixed && context.allows(it.origin.outermost());
        for call in block.instructions.iter_mut().filter(is_free) {
            let Some((stub, slot)) =
                call.callee().and_then(|stub| Some((stub, context.bypassed_slot(stub, block.count)?)))
            else {
                continue;
            };
            // The original is now in the stub, and has made a call that this code is yet to make.
            let frame = FrameState { inlined_at: Some(call.origin.outermost()), ..FrameState::default() };
            if call.original().is_some() || matches!(call.op, Op::Synthetic(Synthetic::Call(_))) {
                *call = Instruction::synthetic(
                    Synthetic::ThroughSlot { slot, is_call: true },
                    Origin { addr: stub, frame },
                );
            }
        }
        bypass_tail_call(block, context);
    }
}

fn bypass_tail_call(block: &mut Block, context: &Context) {
    if let Terminator::Jump(Edge { to: Destination::Code(stub), count }) = block.terminator
        && let Some(slot) =
            context.bypassed_slot(stub, count).filter(|_| block.end.addr != stub && context.allows(block.end.addr))
    {
        block.instructions.push(Instruction::synthetic(Synthetic::ThroughSlot { slot, is_call: false }, block.end));
        block.terminator = Terminator::Leave;
    }
}
