//! Leads the sides of branches through their counters, also where the branch is inlined.
//!
//! ```text
//! a:  test edi, edi             =>    a:  test edi, edi
//!     je   c                              je   1f
//! b:  ...                             b:  ...
//! c:  ret                             c:  ret
//!                                     1:  inc  [counter]
//!                                         jmp  c
//! ```
//!
//! Each new block goes where it adds the fewest jumps, since code that never ran keeps this order. One that must
//! jump waits for the next gap, where the branch to it is short and the cache line is mostly at hand.

use hotfold_base::Span;
use hotfold_ir::{Block, BlockId, Condition, Counted, Destination, Edge, Instruction, Origin, Region, Terminator};
use hotfold_isa::Synthetic;

use crate::context::Context;

pub(super) fn run(region: &mut Region, _: &Context) {
    let count = region.blocks.len();
    let (mut order, mut waiting, mut in_front) = (Vec::with_capacity(count * 2), Vec::new(), vec![None; count]);
    for id in region.block_ids() {
        order.extend(in_front[id.index()].into_iter().chain([id]));
        let [taken, next] = [Counted::Taken, Counted::Next].map(|side| split(region, id, side));
        let is_fallen_into = |to: BlockId| {
            let mut edges = region.blocks[BlockId(to.0 - 1)].terminator.edges();
            to.0 == id.0 + 1 || edges.any(|edge| edge.block() == Some(to))
        };
        match taken {
            Some((counter, Some(to))) if to <= id => order.push(counter),
            Some((counter, Some(to))) if in_front[to.index()].is_none() && !is_fallen_into(to) => {
                in_front[to.index()] = Some(counter);
            }
            other => waiting.extend(other.map(|(counter, _)| counter)),
        }
        order.extend(next.map(|(counter, _)| counter));
        if next.is_none() && region.blocks[id].terminator.edges().all(|edge| edge.block() != Some(BlockId(id.0 + 1))) {
            order.append(&mut waiting);
        }
    }
    if region.blocks.len() > count {
        order.append(&mut waiting);
        region.reorder(&order);
    }
}

/// The new block on this side of the branch that ends block `id`, if that has a counter, and the block that it leads to.
fn split(region: &mut Region, id: BlockId, side: Counted) -> Option<(BlockId, Option<BlockId>)> {
    let Terminator::Branch { condition: Condition::Of(branch), taken, next } = region.blocks[id].terminator else {
        return None;
    };
    let counters = Span::sized(branch.insn.addr, 1).select(&region.counters, |counter| counter.at);
    let counter = counters.iter().find(|counter| counter.of == side)?;
    let (position, edge) = if side == Counted::Taken { (1, taken) } else { (0, next) };
    let origin = match edge.to {
        Destination::Block(to) => region.blocks[to].origin,
        Destination::Code(addr) => Origin::at(addr),
    };
    let count = Instruction::synthetic(Synthetic::Count { index: counter.index, style: counter.style }, origin);
    let added = region.add(Block { count: edge.count, ..Block::new(origin, vec![count], Terminator::Jump(edge)) });
    *region.blocks[id].terminator.edges_mut().nth(position)? = Edge::to_block(added, edge.count);
    Some((added, edge.block()))
}
