//! Takes the runs that happen inlined in other regions off a function's own blocks, so that their layout suits the rest.

use hotfold_ir::{Edge, Region};

use crate::context::Context;

pub(super) fn run(region: &mut Region, context: &Context) {
    for id in region.block_ids() {
        let block = &region.blocks[id];
        let elsewhere = context.facts.inlined_counts.get(&block.origin.addr);
        let Some(elsewhere) = elsewhere.filter(|_| block.is_entry && context.allows(block.origin.addr)) else {
            continue;
        };
        let mut pending = vec![(id, block.count.saturating_sub(*elsewhere))];
        // The tests of a promoted tail call were part of the block. They are added after it, and form a chain.
        while let Some((id, count)) = pending.pop() {
            region.blocks[id].scale_to(count);
            let added =
                |edge: Edge| Some((edge.block().filter(|&to| to > id && !region.blocks[to].is_entry)?, edge.count));
            pending.extend(region.blocks[id].terminator.edges().filter_map(added));
        }
    }
}
