//! The loops of a flow graph, as far as guessing branch directions needs them.

use hotfold_records::{Edge, Shape};

/// Loops nested deeper than this are not told apart, which keeps the work linear.
const MAX_DEPTH: u8 = 8;

pub(super) struct Loops {
    /// When a depth-first search reached and left each block.
    visits: Vec<(u32, u32)>,
    /// For each block, how many loops it is in, and the header of the innermost.
    nests: Vec<(u8, u32)>,
}

impl Loops {
    pub fn find(shape: &Shape, predecessors: &[Vec<u32>]) -> Self {
        let mut loops = Self { visits: search(shape), nests: vec![(0, u32::MAX); shape.blocks.len()] };
        let mut back_edges: Vec<_> = shape.edges.iter().filter(|edge| loops.repeats(edge)).collect();
        // Outer loops first.
        back_edges.sort_by_key(|edge| loops.visits[edge.to as usize]);
        for latches in back_edges.chunk_by(|a, b| a.to == b.to) {
            loops.mark(latches[0].to, latches.iter().map(|edge| edge.from).collect(), predecessors);
        }
        loops
    }

    fn mark(&mut self, header: u32, mut pending: Vec<u32>, predecessors: &[Vec<u32>]) {
        let nest = (self.nests[header as usize].0 + 1, header);
        if nest.0 > MAX_DEPTH {
            return;
        }
        self.nests[header as usize] = nest;
        while let Some(block) = pending.pop() {
            if self.is_below(block, header) && std::mem::replace(&mut self.nests[block as usize], nest) != nest {
                pending.extend(&predecessors[block as usize]);
            }
        }
    }

    fn is_below(&self, block: u32, ancestor: u32) -> bool {
        let (inner, outer) = (self.visits[block as usize], self.visits[ancestor as usize]);
        outer.0 <= inner.0 && inner.1 <= outer.1
    }

    pub fn repeats(&self, edge: &Edge) -> bool {
        self.is_below(edge.from, edge.to)
    }

    pub fn leaves(&self, edge: &Edge) -> bool {
        let (from, to) = (self.nests[edge.from as usize], self.nests[edge.to as usize]);
        to.0 <= from.0 && to != from
    }

    pub fn enters(&self, edge: &Edge) -> bool {
        self.nests[edge.to as usize].1 == edge.to && !self.repeats(edge)
    }
}

fn search(shape: &Shape) -> Vec<(u32, u32)> {
    let mut visits = vec![(0, 0); shape.blocks.len()];
    let mut clock = 0;
    let mut pending: Vec<_> = (0..shape.blocks.len() as u32).rev().map(|block| (block, false)).collect();
    while let Some((block, is_done)) = pending.pop() {
        clock += 1;
        let visit = &mut visits[block as usize];
        if is_done {
            visit.1 = clock;
        } else if visit.0 == 0 {
            visit.0 = clock;
            pending.push((block, true));
            pending.extend(shape.edges_from(block).rev().map(|edge| (shape.edges[edge].to, false)));
        }
    }
    visits
}
