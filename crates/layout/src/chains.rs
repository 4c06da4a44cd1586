//! Chains: runs of nodes that will be adjacent in the result.

use std::mem;

use smallvec::{SmallVec, smallvec};

use crate::Node;

#[derive(Default)]
pub(crate) struct Chain {
    /// Empty once the chain has been merged into another.
    pub nodes: SmallVec<[u32; 4]>,
    pub size: i64,
    pub count: f64,
}

impl Chain {
    /// Executions per byte.
    pub fn density(&self) -> f64 {
        self.count / self.size as f64
    }
}

/// Where a node lies now.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub chain: u32,
    /// Its position among the chain's nodes.
    pub index: u32,
    /// Its byte range within the chain.
    pub start: i64,
    pub end: i64,
}

/// A partition of the nodes into chains.
pub(crate) struct Chains {
    chains: Vec<Chain>,
    places: Vec<Place>,
}

impl Chains {
    /// One chain for each node, with the node's index. `counts` replace the nodes' own.
    pub fn new(nodes: &[Node], counts: &[f64]) -> Self {
        let sizes = nodes.iter().map(|node| i64::from(node.size.max(1))).zip(0..);
        let chain = |((size, node), &count)| Chain { nodes: smallvec![node], size, count };
        Self {
            chains: sizes.clone().zip(counts).map(chain).collect(),
            places: sizes.map(|(end, chain)| Place { chain, index: 0, start: 0, end }).collect(),
        }
    }

    pub fn get(&self, chain: u32) -> &Chain {
        &self.chains[chain as usize]
    }

    pub fn place(&self, node: u32) -> Place {
        self.places[node as usize]
    }

    /// Puts `back` after `front`, in time proportional to the length of `back`.
    pub fn append(&mut self, front: u32, back: u32) {
        let back = mem::take(&mut self.chains[back as usize]);
        self.chains[front as usize].count += back.count;
        self.push_nodes(front, &back.nodes);
    }

    /// Replaces chains `a` and `b` by one, named `kept`, that holds all their nodes in the given order.
    pub fn rearrange(&mut self, [a, b]: [u32; 2], kept: u32, order: &[u32]) {
        let count = mem::take(&mut self.chains[a as usize]).count + mem::take(&mut self.chains[b as usize]).count;
        self.chains[kept as usize].count = count;
        self.push_nodes(kept, order);
    }

    fn push_nodes(&mut self, id: u32, nodes: &[u32]) {
        let chain = &mut self.chains[id as usize];
        chain.nodes.reserve(nodes.len());
        for &node in nodes {
            let place = &mut self.places[node as usize];
            let end = chain.size + place.end - place.start;
            *place = Place { chain: id, index: chain.nodes.len() as u32, start: chain.size, end };
            chain.size = end;
            chain.nodes.push(node);
        }
    }

    /// All chains, densest first. Equally dense ones keep the order of their first nodes.
    pub fn by_density(&self) -> Vec<&Chain> {
        let mut chains: Vec<_> = self.chains.iter().filter(|chain| !chain.nodes.is_empty()).collect();
        chains.sort_unstable_by(|a, b| b.density().total_cmp(&a.density()).then(a.nodes[0].cmp(&b.nodes[0])));
        chains
    }
}
