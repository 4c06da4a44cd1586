//! Orders blocks so that the likely edges fall through, or else are short: Ext-TSP. The first block stays first.

use hotfold_ir::{BlockId, Region};
use hotfold_isa::Role;
use hotfold_layout::{Edge, Node, order_blocks};

use crate::context::Context;

/// A larger region is shuffled in parts. Otherwise every later step would miss the cache at each of its blocks.
const MOST_SHUFFLED: usize = 1 << 14;

pub(super) fn run(region: &mut Region, context: &Context) {
    if !context.allows(region.function.start) {
        return;
    }
    let order: Vec<_> = match context.random(region.function.start) {
        Some(mut random) => {
            let mut order: Vec<_> = region.block_ids().collect();
            // gdb takes all that lies before the end of the prologue for part of it, and that may follow a marker.
            let is_marker = region.blocks[0].copied().all(|insn| matches!(insn.role, Role::Marker | Role::Nop));
            let fixed = (1 + usize::from(is_marker)).min(order.len());
            order[fixed..].chunks_mut(MOST_SHUFFLED).for_each(|blocks| random.shuffle(blocks));
            order
        }
        None => {
            let nodes: Vec<_> =
                region.blocks.iter().map(|block| Node { size: block.size(), count: block.count }).collect();
            order_blocks(&nodes, &edges(region)).into_iter().map(BlockId).collect()
        }
    };
    region.reorder(&order);
}

/// The edges within `region`.
pub(super) fn edges(region: &Region) -> Vec<Edge> {
    let mut edges = Vec::with_capacity(region.blocks.len() * 2);
    for (block, from) in region.blocks.iter().zip(0..) {
        let cases = block.terminator.cases().iter().map(|&case| (case, false));
        for (edge, can_fall_through) in cases.chain(block.terminator.edges().map(|edge| (edge, true))) {
            edges.extend(edge.block().map(|to| Edge { from, to: to.0, count: edge.count, can_fall_through }));
        }
    }
    edges
}
