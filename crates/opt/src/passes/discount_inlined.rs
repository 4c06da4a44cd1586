//! Takes the runs that happen inlined in other regions off a function's own blocks, so that their layout suits the rest.

use hotfold_ir::Region;

use crate::context::Context;

pub(super) fn run(region: &mut Region, context: &Context) {
    for block in region.blocks.iter_mut().filter(|block| block.is_entry && context.allows(block.origin.addr)) {
        if let Some(&elsewhere) = context.facts.inlined_counts.get(&block.origin.addr) {
            block.scale_to(block.count.saturating_sub(elsewhere));
        }
    }
}
