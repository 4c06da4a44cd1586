//! What sinking needs to know of a region before it changes it.

use std::cell::OnceCell;

use hotfold_ir::{BlockId, Edge, Region, Terminator};
use hotfold_isa::Isa;

use super::step::{Kind, Step, steps};

pub(super) struct Graph<'g> {
    pub isa: &'g dyn Isa,
    pub region: &'g Region,
    /// The blocks in reverse postorder.
    pub order: Vec<BlockId>,
    ranks: Vec<u32>,
    /// How often each block is reached by an edge from an earlier block, and by one that closes a loop.
    inflows: Vec<[u64; 2]>,
    steps: Vec<OnceCell<Vec<Step>>>,
}

impl<'g> Graph<'g> {
    pub fn new(isa: &'g dyn Isa, region: &'g Region) -> Self {
        let (order, count) = (reverse_postorder(region), region.blocks.len());
        let (mut ranks, mut inflows) = (vec![0; count], vec![[0u64; 2]; count]);
        order.iter().zip(0..).for_each(|(id, rank)| ranks[id.index()] = rank);
        for (block, &rank) in region.blocks.iter().zip(&ranks) {
            for (to, count) in block.terminator.edges().filter_map(|edge| Some((edge.block()?.index(), edge.count))) {
                let inflow = &mut inflows[to][usize::from(ranks[to] <= rank)];
                *inflow = inflow.saturating_add(count);
            }
        }
        Self { isa, region, order, ranks, inflows, steps: vec![OnceCell::new(); count] }
    }

    pub fn steps(&self, id: BlockId) -> &[Step] {
        self.steps[id.index()].get_or_init(|| steps(self.isa, self.region, &self.region.blocks[id]))
    }

    pub fn precedes(&self, first: BlockId, second: BlockId) -> bool {
        self.ranks[first.index()] < self.ranks[second.index()]
    }

    /// How often a block is reached other than round a loop.
    pub fn first_visits(&self, id: BlockId) -> u64 {
        self.region.blocks[id].count.saturating_sub(self.inflows[id.index()][1])
    }

    /// Whether other code goes to a block more often than rounded counts explain.
    pub fn is_entered(&self, id: BlockId) -> bool {
        let count = self.region.blocks[id].count;
        self.first_visits(id).saturating_sub(self.inflows[id.index()][0]) > 8 + count / 1024
    }

    /// A block with a switch or a system call is proved from just the original's state, and a unique call has only one
    /// version.
    pub fn may_change(&self, id: BlockId) -> bool {
        let block = &self.region.blocks[id];
        !matches!(block.terminator, Terminator::Switch(_))
            && block.instructions.iter().all(|it| !it.is_unique)
            && self.steps(id).iter().all(|step| !matches!(step.kind, Kind::System))
    }
}

fn reverse_postorder(region: &Region) -> Vec<BlockId> {
    let (mut order, mut is_seen) = (Vec::with_capacity(region.blocks.len()), vec![false; region.blocks.len()]);
    let mut pending: Vec<_> = region.block_ids().rev().map(|id| (id, false)).collect();
    while let Some((id, is_done)) = pending.pop() {
        if is_done {
            order.push(id);
        } else if !std::mem::replace(&mut is_seen[id.index()], true) {
            pending.push((id, true));
            pending.extend(region.blocks[id].terminator.edges().filter_map(Edge::block).map(|next| (next, false)));
        }
    }
    order.reverse();
    order
}
