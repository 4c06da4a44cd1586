//! Calls an import through its slot, without the stub of the procedure linkage table.
//!
//! ```text
//! call puts@plt                 =>    call [puts@got]
//! puts@plt: jmp [puts@got]
//! ```

use hotfold_base::Addr;
use hotfold_ir::{Block, Destination, Edge, FrameState, Instruction, Op, Origin, Region, Terminator};
use hotfold_isa::Synthetic;

use crate::context::Context;
use crate::tuning::TUNING;

pub(super) fn run(region: &mut Region, context: &Context) {
    let least = context.goal.repeat_price(TUNING.inline_price) * f64::from(context.isa().conventions().slot_growth);
    for block in &mut region.blocks {
        let is_hot = context.goal.lacks_a_profile() || block.count > 0 && block.count as f64 >= least;
        // A stub jumps, and so may lead to a marker that admits no call.
        let may_call = !context.facts.has_jump_only_targets;
        let is_free = |it: &&mut Instruction| may_call && !it.is_fixed && context.allows(it.origin.outermost());
        for call in block.instructions.iter_mut().filter(is_free) {
            let Some((stub, slot)) = call.callee().and_then(|stub| Some((stub, slot_of(stub, context)?))) else {
                continue;
            };
            // The original is now in the stub, and has made a call that this code is yet to make.
            let frame = FrameState { inlined_at: Some(call.origin.outermost()), ..FrameState::default() };
            if is_hot && call.original().is_some() || matches!(call.op, Op::Synthetic(Synthetic::Call(_))) {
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
        && (count > 0 || context.goal.lacks_a_profile())
        && let Some(slot) = slot_of(stub, context).filter(|_| block.end.addr != stub && context.allows(block.end.addr))
    {
        block.instructions.push(Instruction::synthetic(Synthetic::ThroughSlot { slot, is_call: false }, block.end));
        block.terminator = Terminator::Leave;
    }
}

fn slot_of(stub: Addr, context: &Context) -> Option<Addr> {
    context.facts.import_slots.get(&stub).copied()
}
