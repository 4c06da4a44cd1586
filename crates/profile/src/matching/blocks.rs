//! Pairs the blocks of two versions of a function.
//!
//! The pairing grows from seeds: the entries, and blocks with something that occurs once on each side. Each pair
//! proposes its neighbours, and the most convincing proposal anywhere is always accepted next. So a doubtful pair
//! is tried only after all surer pairs, and the work stays near linear.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use super::graph::{Graph, Token, block_token, overlap, token};

/// What a proposal's place in the graph adds to the likeness of its blocks, which runs from 0 to 1.
const ENTRIES: f32 = 2.0;
const UNIQUE_MARK: f32 = 0.45;
const UNIQUE_LOOK: f32 = 0.1;
const SAME_CONDITION: f32 = 0.4;
const NEIGHBOURS: f32 = 0.25;
const TWO_STEPS_AWAY: f32 = 0.05;
/// The bonus if all successors of the two blocks are alike; less if only some are.
const ALIKE_AHEAD: f32 = 0.25;
const ACCEPTED: f32 = 0.85;
/// Each neighbour is proposed with this many of the other side's, those nearest in order, so switches stay cheap.
const MAX_PARTNERS: usize = 8;

/// For each block of `new`, its block in `old`. No block is paired twice.
pub(super) fn pair(old: &Graph, new: &Graph) -> Vec<Option<u32>> {
    let mut pairing = Pairing {
        old,
        new,
        is_taken: vec![false; old.nodes.len()],
        origins: vec![None; new.nodes.len()],
        proposals: BinaryHeap::new(),
    };
    pairing.propose(0, 0, ENTRIES);
    pairing.seed(UNIQUE_MARK, |graph, block| graph.node(block).marks.clone());
    pairing.seed(UNIQUE_LOOK, |graph, block| looks(graph, block, old.is_opaque()));
    pairing.grow();
    // What was ambiguous may be unique among the blocks that are left.
    pairing.seed(UNIQUE_LOOK, |graph, block| {
        [looks(graph, block, old.is_opaque()), graph.node(block).marks.clone()].concat()
    });
    pairing.grow();
    pairing.origins
}

/// A block alone, and together with its successors.
fn looks(graph: &Graph, block: u32, by_length: bool) -> Vec<Token> {
    let look = |block| match graph.block(block) {
        shape if by_length => u64::from(shape.instructions),
        shape => u64::from(block_token(shape)),
    };
    let ahead = graph.node(block).successors.iter().map(|&next| look(next)).sum();
    vec![token([look(block)]), token([look(block), ahead])]
}

struct Pairing<'a> {
    old: &'a Graph<'a>,
    new: &'a Graph<'a>,
    is_taken: Vec<bool>,
    origins: Vec<Option<u32>>,
    /// The score, as the bits of a positive float, which sort in numeric order; then the old block and the new block.
    proposals: BinaryHeap<(u32, Reverse<(u32, u32)>)>,
}

impl Pairing<'_> {
    fn is_open(&self, old: u32, new: u32) -> bool {
        !self.is_taken[old as usize] && self.origins[new as usize].is_none()
    }

    fn seed(&mut self, bonus: f32, keys: impl Fn(&Graph, u32) -> Vec<Token>) {
        let holders = |graph: &Graph, is_free: &dyn Fn(usize) -> bool| {
            let mut holders = FxHashMap::<Token, Option<u32>>::default();
            for block in graph.blocks().filter(|&block| is_free(block as usize) && !graph.node(block).is_lone_jump) {
                for key in keys(graph, block) {
                    holders.entry(key).and_modify(|sole| *sole = None).or_insert(Some(block));
                }
            }
            holders
        };
        let in_old = holders(self.old, &|block| !self.is_taken[block]);
        let in_new = holders(self.new, &|block| self.origins[block].is_none());
        for (old, new) in in_old.iter().filter_map(|(key, &old)| old.zip(*in_new.get(key)?)) {
            self.propose(old, new, bonus);
        }
    }

    fn propose(&mut self, old: u32, new: u32, bonus: f32) {
        if self.is_open(old, new) {
            let score = bonus + self.likeness(old, new) + ALIKE_AHEAD * self.likeness_ahead(old, new);
            if score >= ACCEPTED {
                self.proposals.push((score.to_bits(), Reverse((old, new))));
            }
        }
    }

    fn grow(&mut self) {
        while let Some((_, Reverse((old, new)))) = self.proposals.pop() {
            if self.is_open(old, new) {
                (self.is_taken[old as usize], self.origins[new as usize]) = (true, Some(old));
                self.propose_around(old, new);
            }
        }
    }

    fn propose_around(&mut self, old: u32, new: u32) {
        let (old_graph, new_graph) = (self.old, self.new);
        let (old_node, new_node) = (old_graph.node(old), new_graph.node(new));
        for (position, &next) in new_node.successors.iter().enumerate() {
            if let Some(counterpart) = matching_edge(old_graph, old, new_graph, new, position) {
                self.propose(old_node.successors[counterpart], next, SAME_CONDITION);
            }
        }
        self.propose_all(&old_node.successors, &new_node.successors, NEIGHBOURS);
        self.propose_all(&old_node.predecessors, &new_node.predecessors, NEIGHBOURS);
        let within_two_steps = |graph: &Graph, near: &[u32]| -> Vec<u32> {
            let onward = near.iter().flat_map(|&block| &graph.node(block).successors);
            near.iter().chain(onward).copied().take(MAX_PARTNERS).collect()
        };
        let far =
            [within_two_steps(old_graph, &old_node.successors), within_two_steps(new_graph, &new_node.successors)];
        self.propose_all(&far[0], &far[1], TWO_STEPS_AWAY);
    }

    /// Of equal proposals, the one between equal positions wins.
    fn propose_all(&mut self, olds: &[u32], news: &[u32], bonus: f32) {
        const FOR_EACH_POSITION: f32 = 0.004;
        for (position, &old) in olds.iter().enumerate() {
            let expected = position * news.len() / olds.len();
            let partners = news.iter().enumerate().skip(expected.saturating_sub(MAX_PARTNERS / 2)).take(MAX_PARTNERS);
            for (other, &new) in partners {
                self.propose(old, new, bonus - FOR_EACH_POSITION * other.abs_diff(expected) as f32);
            }
        }
    }

    /// A weighted mean of the ways in which two blocks can be alike.
    fn likeness(&self, old: u32, new: u32) -> f32 {
        let (a, b, a_node, b_node) = (self.old.block(old), self.new.block(new), self.old.node(old), self.new.node(new));
        let ratio = |a: u32, b: u32| (a.min(b) as f32 + 1.0) / (a.max(b) as f32 + 1.0);
        let equal = |is_equal: bool| Some(f32::from(u8::from(is_equal)));
        let exits = equal(a_node.successors.len().min(3) == b_node.successors.len().min(3));
        let marks = overlap(&a_node.marks, &b_node.marks);
        let aspects: &[(f32, Option<f32>)] = if self.old.is_opaque() {
            // Such a profile lists only the blocks that ran, and only some of their callees.
            let is_listed = a.instructions > 0;
            &[
                (
                    3.0,
                    (!a_node.marks.is_empty())
                        .then(|| f32::from(a_node.marks.iter().all(|mark| b_node.marks.contains(mark)))),
                ),
                (2.0, Some(ratio(a.instructions, b.instructions).powi(2)).filter(|_| is_listed)),
                (1.0, exits.filter(|_| is_listed)),
                (1.0, equal((a_node.calls > 0) == (b_node.calls > 0)).filter(|_| is_listed)),
                (0.1, Some(0.6)),
            ]
        } else {
            let features =
                ratio((a.features & b.features).count_ones() * 4, (a.features | b.features).count_ones() * 4);
            let branches = a.condition | b.condition != 0;
            &[
                (3.0, marks),
                (2.0, Some(features)),
                (0.4, equal(a.strict_hash == b.strict_hash)),
                (0.5, Some(ratio(a.instructions, b.instructions))),
                (0.6, exits),
                (1.0, Some(ratio(a_node.calls * 4, b_node.calls * 4)).filter(|_| a_node.calls + b_node.calls > 0)),
                (0.6, equal(a.condition >> 1 == b.condition >> 1).filter(|_| branches)),
                (1.0, equal(a.test == b.test).filter(|_| branches)),
            ]
        };
        let known = aspects.iter().filter_map(|&(weight, value)| Some((weight, weight * value?)));
        let (weights, values) = known.fold((0.0, 0.0), |sums, (weight, value)| (sums.0 + weight, sums.1 + value));
        values / weights
    }

    fn likeness_ahead(&self, old: u32, new: u32) -> f32 {
        let alike = |old: u32, new: u32| match self.origins[new as usize] {
            Some(origin) => f32::from(u8::from(origin == old)),
            None => self.likeness(old, new),
        };
        match (&self.old.node(old).successors[..], &self.new.node(new).successors[..]) {
            (&[a], &[b]) => alike(a, b),
            (&[a, b], &[c, d]) => (alike(a, c) + alike(b, d)).max(alike(a, d) + alike(b, c)) / 2.0,
            ([], []) | ([_, _, _, ..], [_, _, _, ..]) => 1.0,
            _ => 0.0,
        }
    }
}

/// The position of the old block's edge that is taken under the same condition as the new block's at `position`.
pub(super) fn matching_edge(
    old: &Graph,
    old_block: u32,
    new: &Graph,
    new_block: u32,
    position: usize,
) -> Option<usize> {
    let (ways, condition) = (old.node(old_block).successors.len(), new.condition(new_block, position));
    if old.is_opaque() {
        return (ways == new.node(new_block).successors.len()).then_some(position);
    }
    let asks_the_same = old.block(old_block).test == new.block(new_block).test || condition == 0;
    let is_plain = asks_the_same && ways == new.node(new_block).successors.len() && (ways == 1 || condition != 0);
    (0..ways).find(|&counterpart| is_plain && old.condition(old_block, counterpart) == condition)
}
