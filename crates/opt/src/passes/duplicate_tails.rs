//! Tail duplication: saves a taken branch by putting a copy of the code that it leads to right after it.
//!
//! ```text
//! a:  inc rax                   =>    a:  inc rax
//!     jmp c                               pop rbx            ; the copy of c
//! b:  dec rax                             ret
//! c:  pop rbx                         b:  dec rax
//!     ret                             c:  pop rbx ...
//! ```
//!
//! The same step gives each case of an interpreter its own dispatch, and unrolls a short loop. The branches of a copy
//! are presumed to go as those of its original do. Blocks are visited once, in their order, and a trace has at most
//! [`LONGEST`] blocks, so the time is linear.

use std::ops::RangeInclusive;

use hotfold_ir::{Block, BlockId, Destination, Region};

use crate::context::Context;
use crate::tuning::TUNING;

/// The most blocks in a row that are copied for one branch.
const LONGEST: usize = 8;

pub(super) fn run(region: &mut Region, context: &Context) {
    if !context.facts.may_duplicate {
        return;
    }
    let (price, mut random) =
        (context.goal.repeat_price(TUNING.duplicate_price), context.random(region.function.start + 1));
    let mut profit = |saved: f64, size: u32| match &mut random {
        Some(random) => f64::from(random.one_in(8)),
        None if size <= TUNING.duplicate_size => saved - price * f64::from(size),
        None => 0.0,
    };

    let count = region.blocks.len();
    // The block that follows each of the original ones.
    let mut next: Vec<_> = (1..=count).map(|index| (index < count).then(|| BlockId::new(index))).collect();
    let mut order = Vec::with_capacity(count);
    for from in region.block_ids() {
        order.push(from);
        let block = &region.blocks[from];
        let likeliest = block.terminator.edges().max_by_key(|edge| edge.count).and_then(|edge| edge.block());
        let target = likeliest.filter(|&to| Some(to) != next[from.index()] && to.index() < count);
        let Some(start) = target.filter(|_| context.allows(block.end.outermost())).map(BlockId::index) else {
            continue;
        };

        let falls_on = |&at: &usize| {
            at != from.index() && next[at] == Some(BlockId::new(at + 1)) && share(&region.blocks[at], next[at]) > 0.0
        };
        let length = (start..count - 1).take(LONGEST - 1).take_while(falls_on).count() + 1;
        let may_copy = |&at: &usize| region.blocks[at].instructions.iter().all(|it| !it.is_unique);
        let candidates = (start..start + length).take_while(may_copy).map(|last| {
            let trace = Trace { from, blocks: start..=last };
            let size = region.blocks.as_slice()[start..=last].iter().map(Block::size).sum();
            (profit(trace.saving(region, next[last], next[from.index()]), size), trace)
        });
        if let Some((_, trace)) = candidates.filter(|found| found.0 > 0.0).max_by(|a, b| a.0.total_cmp(&b.0)) {
            let copies = trace.copy(region);
            next[from.index()] = copies.first().copied();
            order.extend(copies);
        }
    }
    if order.len() > count {
        region.reorder(&order);
    }
}

/// Blocks that each fall into the next, to be copied after `from`. If they end with `from`, they are a loop.
struct Trace {
    from: BlockId,
    blocks: RangeInclusive<usize>,
}

impl Trace {
    fn ids(&self) -> impl Iterator<Item = BlockId> + use<> {
        self.blocks.clone().map(BlockId::new)
    }

    fn is_loop(&self) -> bool {
        *self.blocks.end() == self.from.index()
    }

    /// How often each copy would run. Trips round a loop are shared between the copy and the original.
    fn flows(&self, region: &Region) -> Vec<f64> {
        let (first, from) = (BlockId::new(*self.blocks.start()), &region.blocks[self.from]);
        let mut flows = Vec::with_capacity(LONGEST);
        flows.push(1.0);
        for (block, next) in self.ids().zip(self.ids().skip(1)) {
            flows.push(flows[flows.len() - 1] * share(&region.blocks[block], Some(next)));
        }
        let repeats = if self.is_loop() { flows[flows.len() - 1] * share(from, Some(first)) } else { 0.0 };
        let entries = count_along(from, first) as f64 / (1.0 + repeats);
        flows.into_iter().map(|flow| flow * entries).collect()
    }

    /// How many taken branches the copy would save. `old_next` follows the last block, and `new_next` would follow its copy.
    fn saving(&self, region: &Region, old_next: Option<BlockId>, new_next: Option<BlockId>) -> f64 {
        let (flows, from, last) = (self.flows(region), &region.blocks[self.from], &region.blocks[*self.blocks.end()]);
        let (entries, exits) = (flows[0], flows[flows.len() - 1]);
        let from_count = from.count as f64 - if self.is_loop() { exits } else { 0.0 };
        entries - from_count * share(from, new_next) + exits * (share(last, new_next) - share(last, old_next))
    }

    /// Leads `from` into new copies, which take over their part of the counts.
    fn copy(&self, region: &mut Region) -> Vec<BlockId> {
        let mut copies = Vec::new();
        for (original, flow) in self.ids().zip(self.flows(region)) {
            let total = region.blocks[original].count;
            let mut copy = Block { is_entry: false, align: 1, ..region.blocks[original].clone() };
            copy.scale_to((flow as u64).min(total));
            region.blocks[original].scale_to(total - copy.count);
            copies.push(region.add(copy));
        }
        let sources = [self.from].into_iter().chain(copies.iter().copied());
        for (source, (original, &copy)) in sources.zip(self.ids().zip(&copies)) {
            region.blocks[source].terminator.redirect(Destination::Block(original), Destination::Block(copy));
        }
        copies
    }
}

fn count_along(block: &Block, to: BlockId) -> u64 {
    block.terminator.edges().filter(|edge| edge.block() == Some(to)).map(|edge| edge.count).max().unwrap_or(0)
}

/// The part of the block's runs that goes on to `to`.
fn share(block: &Block, to: Option<BlockId>) -> f64 {
    to.map_or(0.0, |to| (count_along(block, to) as f64 / block.count.max(1) as f64).min(1.0))
}
