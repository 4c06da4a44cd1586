use hotfold_base::{Addr, Span};
use hotfold_isa::{CounterStyle, Deferred};

use crate::{Block, BlockId, Destination, Terminator};

/// The copied blocks of one function, with the facts about that function which passes need.
///
/// At each entry, and at each edge that leaves the region, the machine is in the original's state. So control may cross
/// there to the old code or to any other region.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Region {
    /// The original.
    pub function: Span,
    /// In the order in which they will be emitted.
    pub blocks: Vec<Block>,
    /// Where the original's frame is *plain*, its size with the return address. A plain frame is counted from the stack
    /// pointer, and saves registers only at fixed places. Sorted. Only such frames can be merged.
    pub frame_sizes: Vec<(Span, u32)>,
    /// Whether every unwind row counts from the stack or frame pointer, and has registers only at fixed places. Only
    /// such rows can be adapted to deferred work.
    pub has_simple_rows: bool,
    /// The states that origins refer to. None of them is empty.
    pub deferred: Vec<Deferred>,
    /// Where an exception leads to a landing pad. Sorted.
    pub catching: Vec<Span>,
    /// The switches that may read a table of their own.
    pub lookups: Vec<Lookup>,
    /// The counters that are yet to be put in, for its own code and for what is inlined. Sorted by address.
    pub counters: Vec<Counter>,
}

/// The addresses of a load from a switch table, and of the jump in the same block that goes by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lookup {
    pub load: Addr,
    pub jump: Addr,
}

/// A counter that needs a block of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counter {
    /// The original's branch, or its indirect call or jump.
    pub at: Addr,
    pub of: Counted,
    pub index: u32,
    pub style: CounterStyle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counted {
    /// The side of the branch that falls through.
    Next,
    Taken,
    /// The counter only paces the recording of targets, which knows the place by this number.
    Targets {
        site: u32,
    },
}

impl Region {
    /// Appends a block.
    pub fn add(&mut self, block: Block) -> BlockId {
        self.blocks.push(block);
        BlockId::new(self.blocks.len() - 1)
    }

    /// Those of the blocks that it has now.
    pub fn block_ids(&self) -> impl DoubleEndedIterator<Item = BlockId> + use<> {
        (0..self.blocks.len()).map(BlockId::new)
    }

    pub fn frame_size_at(&self, addr: Addr) -> Option<u32> {
        Span::find(&self.frame_sizes, addr, |frame| frame.0).map(|index| self.frame_sizes[index].1)
    }

    /// Whether an exception in the instruction at `addr` leads to a landing pad.
    pub fn catches_at(&self, addr: Addr) -> bool {
        Span::find(&self.catching, addr, |&span| span).is_some()
    }

    /// Puts the blocks in this order, which changes their ids. A block that is left out is dropped, and no edge may lead
    /// to it.
    pub fn reorder(&mut self, order: &[BlockId]) {
        let mut new_ids = vec![None; self.blocks.len()];
        order.iter().enumerate().for_each(|(position, id)| new_ids[id.index()] = Some(BlockId::new(position)));
        let renumber = |to: &mut Destination| {
            if let Destination::Block(id) = to {
                *id = new_ids[id.index()].expect("an edge leads to a dropped block");
            }
        };
        let mut old: Vec<_> = std::mem::take(&mut self.blocks).into_iter().map(Some).collect();
        self.blocks = order.iter().filter_map(|id| old[id.index()].take()).collect();
        for block in &mut self.blocks {
            match &mut block.terminator {
                Terminator::Switch(cases) => cases.iter_mut().for_each(|case| renumber(&mut case.to)),
                other => other.edges_mut().for_each(|edge| renumber(&mut edge.to)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Edge, Origin};

    #[test]
    fn edges_follow_their_blocks_into_a_new_order() {
        let block = |addr, terminator| Block::new(Origin::at(Addr(addr)), Vec::new(), terminator);
        let to = |id| Edge::to_block(BlockId(id), 0);
        let blocks = vec![
            block(0, Terminator::Jump(to(2))),
            block(1, Terminator::Leave),
            block(2, Terminator::Switch(vec![to(0)])),
        ];
        let mut region = Region { blocks, ..Region::default() };
        region.reorder(&[BlockId(2), BlockId(0)]);
        assert_eq!(region.blocks, [block(2, Terminator::Switch(vec![to(1)])), block(0, Terminator::Jump(to(0)))]);
    }
}
