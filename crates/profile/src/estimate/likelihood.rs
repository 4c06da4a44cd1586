//! Static guesses at which way a branch goes, from the shape of the code around it.
//!
//! Each edge gets a score, and a block's edges share its executions in proportion to the exponentials of their scores.
//! The weights started as a logistic regression on instrumented counts of Clang, SQLite and CPython.

use hotfold_program::{BlockId, Body, Exit};
use hotfold_records::{Edge, EdgeKind, Shape};

use super::loops::Loops;

/// Every path from the target ends in a trap, or in a call that does not return.
const DOOMED: f32 = -3.5;
/// The target lies beyond the first return, where compilers put what they think unlikely.
const OUT_OF_LINE: f32 = -0.4;
/// Only jumps lead to the target.
const NOT_FALLEN_INTO: f32 = -0.3;
const FORWARD: f32 = -0.4;
const BACKWARD: f32 = 0.2;
const REPEATS_LOOP: f32 = 0.2;
const LEAVES_LOOP: f32 = -0.3;
const ENTERS_LOOP: f32 = 0.3;
/// The target is the body of an `if` without an `else`.
const OPTIONAL: f32 = -0.45;
const CALLS: f32 = -0.4;
const RETURNS: f32 = -0.2;
const JUMPS: f32 = -0.3;
/// For each doubling of the target's instructions, and of its predecessors.
const LONGER: f32 = 0.15;
const MORE_SHARED: f32 = -0.22;

pub(super) struct Guesser<'a> {
    body: &'a Body<'a>,
    shape: &'a Shape,
    predecessors: Vec<Vec<u32>>,
    loops: Loops,
    can_return: Vec<bool>,
    first_return: u32,
}

impl<'a> Guesser<'a> {
    pub fn new(body: &'a Body<'a>, shape: &'a Shape) -> Self {
        let mut predecessors = vec![Vec::new(); shape.blocks.len()];
        shape.edges.iter().for_each(|edge| predecessors[edge.to as usize].push(edge.from));
        let first_return =
            body.block_ids().find(|&id| body.blocks[id].exit == Exit::Return).map_or(u32::MAX, |id| id.0);
        let mut can_return = vec![false; shape.blocks.len()];
        let is_way_out = |id: &BlockId| body.blocks[*id].exit != Exit::Stop && shape.edges_from(id.0).is_empty();
        let mut pending: Vec<_> = body.block_ids().filter(is_way_out).map(|id| id.0).collect();
        while let Some(block) = pending.pop() {
            if !std::mem::replace(&mut can_return[block as usize], true) {
                pending.extend(&predecessors[block as usize]);
            }
        }
        Self { body, shape, loops: Loops::find(shape, &predecessors), predecessors, can_return, first_return }
    }

    pub fn score(&self, edge: &Edge) -> f32 {
        let (from, to) = (edge.from as usize, edge.to as usize);
        let (target, is_taken) = (&self.body.blocks[BlockId(edge.to)], edge.kind == EdgeKind::Taken);
        let traits = [
            (self.can_return[from] && !self.can_return[to], DOOMED),
            (edge.from <= self.first_return && edge.to > self.first_return, OUT_OF_LINE),
            (is_taken && edge.to > 0 && self.body.next(BlockId(edge.to - 1)).is_none(), NOT_FALLEN_INTO),
            (is_taken, if to > from { FORWARD } else { BACKWARD }),
            (self.loops.repeats(edge), REPEATS_LOOP),
            (self.loops.leaves(edge), LEAVES_LOOP),
            (self.loops.enters(edge), ENTERS_LOOP),
            (self.is_optional(edge), OPTIONAL),
            (self.body.insns_of(BlockId(edge.to)).iter().any(|insn| insn.is_call()), CALLS),
            (target.exit == Exit::Return, RETURNS),
            (matches!(target.exit, Exit::Jump(_)), JUMPS),
        ];
        let sizes =
            LONGER * (target.insns.len() as f32).log2() + MORE_SHARED * (self.predecessors[to].len() as f32).log2();
        traits.into_iter().filter(|&(holds, _)| holds).map(|(_, weight)| weight).sum::<f32>() + sizes
    }

    fn is_optional(&self, edge: &Edge) -> bool {
        let edges = |block| &self.shape.edges[self.shape.edges_from(block)];
        matches!((edges(edge.to), edges(edge.from)), ([onward], [a, b]) if onward.to == a.to || onward.to == b.to)
    }
}
