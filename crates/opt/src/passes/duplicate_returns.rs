//! Tail duplication without a profile: a jump to a short block that returns gets a copy of that block.
//!
//! ```text
//! 1:  inc  [counter]            =>    1:  inc  [counter]
//!     jmp  c                              pop  rbx           ; the copy of c
//! c:  pop  rbx                            ret
//!     ret                             c:  ...
//! ```

use hotfold_ir::{Block, BlockId, Destination, Region, Terminator};

use crate::context::Context;
use crate::tuning::TUNING;

pub(super) fn run(region: &mut Region, context: &Context) {
    let is_short_return = |block: &Block| {
        block.terminator == Terminator::Leave
            && block.size() <= TUNING.duplicate_return_size
            && block.instructions.iter().all(|it| !it.is_unique)
    };
    let (count, mut order) = (region.blocks.len(), Vec::with_capacity(region.blocks.len()));
    for from in region.block_ids() {
        order.push(from);
        let block = &region.blocks[from];
        if let Terminator::Jump(edge) = block.terminator
            && let Some(to) =
                edge.block().filter(|&to| to != BlockId(from.0 + 1) && is_short_return(&region.blocks[to]))
            && context.allows(block.end.outermost())
        {
            let copy = region.add(Block { is_entry: false, align: 1, ..region.blocks[to].clone() });
            region.blocks[from].terminator.redirect(edge.to, Destination::Block(copy));
            order.push(copy);
        }
    }
    if order.len() > count {
        region.reorder(&order);
    }
}
