//! How branches of each kind went anywhere in the old build.
//!
//! Most new blocks are not new code: the compiler has inlined, duplicated or unrolled something that the profile has
//! seen elsewhere. So the guess for an unpaired edge is what edges like it did. It starts from all edges of its rough
//! kind, and each narrower kind that has been seen pulls it further.

use hotfold_records::{EdgeKind, Tally};
use rustc_hash::FxHashMap;

use super::graph::{Graph, Token, block_token, token};

/// How many observations the wider kind's guess is worth.
const WIDER_TRUST: f32 = 0.7;
/// A branch that ran this often counts as half an observation.
const HALF_WEIGHT_RUNS: f32 = 2.0;

pub(super) type Observation = (Token, Observed);

#[derive(Clone, Copy, Default)]
pub(super) struct Observed {
    observations: f32,
    /// The sum of the edge's share of its block's executions, over the observations.
    shares: f32,
}

#[derive(Default)]
pub(super) struct BranchStatistics(FxHashMap<Token, Observed>);

impl BranchStatistics {
    pub fn observations(graph: &Graph, tally: &Tally) -> Vec<Observation> {
        let mut observations = Vec::new();
        for (block, &runs) in graph.blocks().zip(&tally.blocks).filter(|(_, runs)| **runs > 0) {
            let node = graph.node(block);
            for position in (0..node.successors.len()).filter(|_| node.successors.len() > 1 || node.branches_out) {
                let share = (tally.edges[node.first_edge + position] as f32 / runs as f32).min(1.0);
                let weight = runs as f32 / (runs as f32 + HALF_WEIGHT_RUNS);
                let seen = Observed { observations: weight, shares: weight * share };
                observations.extend(kinds(graph, block, position).map(|kind| (kind, seen)));
            }
        }
        observations
    }

    pub fn learn(&mut self, observations: Vec<Observation>) {
        for (kind, seen) in observations {
            let sum = self.0.entry(kind).or_default();
            *sum = Observed { observations: sum.observations + seen.observations, shares: sum.shares + seen.shares };
        }
    }

    /// The share of its block's executions that the edge at `position` is expected to take.
    pub fn likelihood(&self, graph: &Graph, block: u32, position: usize) -> f32 {
        let even = 1.0 / graph.node(block).successors.len().max(2) as f32;
        let seen = kinds(graph, block, position).into_iter().filter_map(|kind| self.0.get(&kind));
        seen.fold(even, |wider, seen| (seen.shares + WIDER_TRUST * wider) / (seen.observations + WIDER_TRUST))
    }
}

/// From the widest to the narrowest.
fn kinds(graph: &Graph, block: u32, position: usize) -> [Token; 5] {
    let (node, from) = (graph.node(block), graph.block(block));
    let (edge, next) = (graph.shape.edges[node.first_edge + position], node.successors[position]);
    let look = |block: u32| u64::from(block_token(graph.block(block)));
    let marks = |block: u32| graph.node(block).marks.iter().copied().map(u64::from).sum::<u64>();
    let other = node.successors[(position + 1) % node.successors.len()];
    let traits = [
        edge.kind == EdgeKind::Taken,
        edge.to <= block,
        node.branches_out,
        graph.node(next).calls > 0,
        graph.node(other).calls > 0,
        graph.node(next).successors.is_empty(),
        graph.node(next).successors == [other],
        graph.node(other).successors == [next],
        (edge.to > block + 8) != (other > block + 8),
    ];
    let rough =
        traits.into_iter().fold(node.successors.len().ilog2().into(), |bits: u64, bit| bits << 1 | u64::from(bit));
    let question = u64::from(graph.condition(block, position)) << 8 | u64::from(from.test);
    [
        token([rough]),
        token([question, rough & 0b11_1110]),
        if marks(next) + marks(other) == 0 {
            token([question, look(next), 0])
        } else {
            token([marks(next), marks(other), 1])
        },
        token([question, look(next), look(other), marks(next)]),
        token([question, look(next), look(other), marks(next), marks(other), look(block), marks(block)]),
    ]
}
