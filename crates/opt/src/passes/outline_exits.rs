//! Takes the jumps to the old code out of the hot path, where conditional branches are too short to get there.
//!
//! ```text
//!     b.ne 1f                   =>        b.eq 2f            ; falls through on the hot path
//!     b    old_code                       ...
//! 1:  ...                             2:  b    old_code      ; waits in a gap of the layout
//! ```

use hotfold_ir::{Block, BlockId, Destination, Origin, Region, Terminator};

use crate::context::Context;

/// The waiting jumps go in the first gap after this many bytes, which is well within the reach of any usual branch.
const PATIENCE: u32 = 0x4000;

pub(super) fn run(region: &mut Region, context: &Context) {
    if context.isa().short_reach().is_none() {
        return;
    }
    let count = region.blocks.len();
    let (mut order, mut waiting, mut waited) = (Vec::with_capacity(count), Vec::new(), 0);
    for id in region.block_ids() {
        let (block, is_last) = (&region.blocks[id], id.index() + 1 == count);
        let hot = block.terminator.edges().find(|edge| !is_last && edge.block() == Some(BlockId(id.0 + 1)));
        // A jump to another function would need that function's unwind row.
        let exit = block.terminator.edges().find_map(|edge| match edge.to {
            Destination::Code(addr) if region.function.contains(addr) => Some((edge, addr)),
            _ => None,
        });
        order.push(id);
        if let (Some(hot), Some((cold, addr))) = (hot, exit)
            && cold.count < hot.count
            && context.allows(block.end.outermost())
        {
            let jump = region.add(Block::new(Origin::at(addr), Vec::new(), Terminator::Jump(cold)));
            region.blocks[id].terminator.redirect(cold.to, Destination::Block(jump));
            waiting.push(jump);
        }
        waited = if waiting.is_empty() { 0 } else { waited + region.blocks[id].size() };
        if hot.is_none() && (waited >= PATIENCE || is_last) {
            order.append(&mut waiting);
        }
    }
    region.reorder(&order);
}
