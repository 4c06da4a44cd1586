//! Indirect call promotion: tests a pointer for its likely targets, and calls or inlines those directly.
//!
//! ```text
//! call [rax+16]                 =>    cmp  [rax+16], area
//!                                     jne  1f
//!                                     call area              ; or its inlined blocks
//!                                 2:  ...
//!                                 1:  call [rax+16]
//!                                     jmp  2b
//! ```
//!
//! A jump through a pointer to another function gets the same tests. They change the flags, which must be dead.

use hotfold_ir::{Edge, Region, Terminator};
use hotfold_isa::Flow;

use crate::context::Context;
use crate::inlining::{Site, replace_calls};

pub(super) fn run(region: &mut Region, context: &Context) {
    for id in region.block_ids() {
        let block = &region.blocks[id];
        let last = block.instructions.last().filter(|last| block.terminator == Terminator::Leave && !last.is_fixed);
        let jump = last.and_then(|last| last.original().copied()).filter(|jump| jump.insn.flow == Flow::IndirectJump);
        let (Some(jump), count) = (jump.filter(|jump| context.allows(jump.insn.addr)), block.count) else { continue };
        if let Some(first) = Site::of_tail_call(region, context).promote(&jump, count) {
            let block = &mut region.blocks[id];
            block.end = block.instructions.pop().map_or(block.end, |jump| jump.origin);
            block.terminator = Terminator::Jump(Edge::to_block(first, count));
        }
    }
    replace_calls(region, context, Flow::IndirectCall, |site, call, count| site.promote(call, count));
}
