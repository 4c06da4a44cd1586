//! Puts a counter on every entry, and on every edge whose count does not follow from its source's.
//!
//! ```text
//! f:  test edi, edi             =>    f:  inc [entry of f]
//!     je   b                              test edi, edi
//! a:  ...                                 je   b
//! b:  ...                                 inc [edge to a] ...
//! ```
//!
//! A block's count is then the sum of what leads to it. That takes more counters than a spanning tree would, but no
//! lost increment, throw or kill can give a count to a block that never ran.
//!
//! The blocks must be in address order. Markers that open a block of the original must be a block of their own.

use hotfold_ir::{Block, BlockId, Counter, Destination, Edge, Instruction, Region, Terminator};
use hotfold_isa::{CounterStyle, Flag, Flags, Insn, Role, Synthetic};

use crate::context::{Context, Goal};

pub(super) fn run(region: &mut Region, context: &Context) {
    let Goal::Count { atomic, .. } = context.goal else { return };
    let mut predecessors = vec![0u32; region.blocks.len()];
    let edges = region.blocks.iter().flat_map(|block| block.terminator.edges());
    edges.filter_map(Edge::block).for_each(|to| predecessors[to.index()] += 1);
    let (is_reserved, order) = (starts_reserved(region), Vec::with_capacity(region.blocks.len() * 3));
    let trusts_liveness = !context.controls.plain.contains(&region.function.start);
    // The counter of the only edge into a later block waits here, to sit in front of that block.
    let (mut in_front, ids) = (vec![None; region.blocks.len()], region.block_ids());
    let mut counting = Counting { region, order, is_reserved, atomic, trusts_liveness };

    for id in ids {
        counting.count_entry(id);
        counting.order.extend(in_front[id.index()]);
        let is_needed = predecessors[id.index()] > 0 || !is_markers(counting.region, id);
        counting.order.extend(is_needed.then_some(id));
        // The taken edge comes first, so that the other can fall into the next block.
        let edges: Vec<_> = counting.region.blocks[id].terminator.edges().enumerate().collect();
        for (index, edge) in edges.into_iter().rev() {
            let Some((to, counter)) = edge.block().and_then(|to| Some((to, counting.count_edge(id, index, to)?)))
            else {
                continue;
            };
            match to.0 > id.0 + 1 && predecessors[to.index()] == 1 {
                true => in_front[to.index()] = Some(counter),
                false => counting.order.push(counter),
            }
        }
    }
    let Counting { region, order, .. } = counting;
    // Control gets to a case by way of its entry, which is now another block.
    for block in region.blocks.iter_mut().filter(|block| !block.terminator.cases().is_empty()) {
        block.terminator = Terminator::Switch(Vec::new());
    }
    region.reorder(&order);
}

struct Counting<'r> {
    region: &'r mut Region,
    order: Vec<BlockId>,
    /// The blocks that start between an exclusive load and its store. Nothing that leads to them is counted.
    is_reserved: Vec<bool>,
    atomic: bool,
    trusts_liveness: bool,
}

impl Counting<'_> {
    /// A block that counts, and then goes on to `next`.
    fn counter(&mut self, counter: Counter, next: BlockId) -> BlockId {
        let Block { origin, live_flags, .. } = self.region.blocks[next];
        let keep_flags = !self.trusts_liveness || !(live_flags - Flags::of(&[Flag::Carry])).is_empty();
        let (index, style) = (self.region.counters.len() as u32, CounterStyle { keep_flags, atomic: self.atomic });
        self.region.counters.push(counter);
        let count = Instruction::synthetic(Synthetic::Count { index, style }, origin);
        self.region.add(Block::new(origin, vec![count], Terminator::Jump(Edge::to_block(next, 0))))
    }

    /// Makes a counter the entry in place of `id`. The counter follows any markers, since an indirect branch must land
    /// on those.
    fn count_entry(&mut self, id: BlockId) {
        let block = &self.region.blocks[id];
        let markers = is_markers(self.region, id).then(|| block.clone());
        let rest = if markers.is_some() { BlockId(id.0 + 1) } else { id };
        if !block.is_entry && !self.region.blocks[rest].is_entry {
            return;
        }
        let counted = Counter::Entry(block.origin.addr);
        let counter = if self.is_reserved[rest.index()] { rest } else { self.counter(counted, rest) };
        self.region.blocks[counter].is_entry = std::mem::take(&mut self.region.blocks[rest].is_entry);
        if let Some(markers) = markers.filter(|markers| markers.is_entry) {
            self.region.blocks[id].is_entry = false;
            self.order
                .push(self.region.add(Block { terminator: Terminator::Jump(Edge::to_block(counter, 0)), ..markers }));
        }
        self.order.extend((counter != rest).then_some(counter));
    }

    /// Leads the edge with this index through a counter, if it needs one.
    fn count_edge(&mut self, from: BlockId, index: usize, to: BlockId) -> Option<BlockId> {
        let (source, target) = (&self.region.blocks[from], &self.region.blocks[to]);
        // A loop of blocks that pass all on needs one counter too, and has a backward edge.
        let is_needed = !passes_all_on(source) || to <= from && passes_all_on(target);
        if !is_needed || self.is_reserved[to.index()] {
            return None;
        }
        let counted = if index == 1 { Counter::Taken(source.origin.addr) } else { Counter::Next(source.origin.addr) };
        let counter = self.counter(counted, to);
        self.region.blocks[from].terminator.edges_mut().nth(index)?.to = Destination::Block(counter);
        Some(counter)
    }
}

/// Whether all that enters a block leaves it along one edge. A call may never come back, or come back twice.
fn passes_all_on(block: &Block) -> bool {
    matches!(block.terminator, Terminator::Jump(_)) && !block.copied().any(Insn::is_call)
}

/// Whether the block holds only what opens a block of the original and stays in the old code too: markers, and the
/// no-ops that a tracer patches. The rest of that block comes next.
fn is_markers(region: &Region, id: BlockId) -> bool {
    let block = &region.blocks[id];
    matches!(block.terminator, Terminator::Jump(edge) if edge.block() == Some(BlockId(id.0 + 1)))
        && region.blocks[id.index() + 1].origin == block.end
        && block.copied().next().is_some()
        && block.copied().all(|insn| matches!(insn.role, Role::Marker | Role::Nop))
}

/// For each block, whether a path from its start reaches an exclusive store before any exclusive load. An added access
/// to memory there may make the store fail for ever.
fn starts_reserved(region: &Region) -> Vec<bool> {
    let first_role = |id: BlockId| {
        region.blocks[id].copied().map(|insn| insn.role).find(|role| matches!(role, Role::Reserves | Role::Commits))
    };
    let mut reserved = vec![false; region.blocks.len()];
    let mut pending: Vec<_> = region.block_ids().filter(|&id| first_role(id) == Some(Role::Commits)).collect();
    if pending.is_empty() {
        return reserved;
    }
    let mut predecessors = vec![Vec::new(); region.blocks.len()];
    for id in region.block_ids().filter(|&id| first_role(id).is_none()) {
        region.blocks[id].terminator.edges().filter_map(Edge::block).for_each(|to| predecessors[to.index()].push(id));
    }
    while let Some(id) = pending.pop() {
        if !std::mem::replace(&mut reserved[id.index()], true) {
            pending.extend(&predecessors[id.index()]);
        }
    }
    reserved
}
