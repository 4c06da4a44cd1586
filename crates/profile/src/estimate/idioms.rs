//! Learns how a program's own idioms branch, from its own samples.
//!
//! Inlining and macros put the same test in thousands of places. Few of them have samples enough to show which way
//! they go, but together they do. So each two-way branch is filed under several descriptions of the code around it,
//! from vague to exact, and what the samples said against the prior is pooled under each: one round of gradient
//! boosting per description.

use std::hash::BuildHasher;

use hotfold_isa::{Code, Flow, Insn, Target};
use hotfold_program::{BlockId, Body, Program};
use rustc_hash::{FxBuildHasher, FxHashMap};

const DESCRIPTIONS: usize = 8;
/// The weight of evidence that an idiom needs to count for half.
const DOUBT: f32 = 1.0;

/// Hashes of the code around a branch.
#[derive(Clone, Copy)]
pub(super) struct Idiom([u64; DESCRIPTIONS]);

impl Idiom {
    pub fn of(program: &Program, body: &Body, block: BlockId, next: BlockId, taken: BlockId) -> Self {
        fn hash(value: impl std::hash::Hash) -> u64 {
            FxBuildHasher.hash_one(value)
        }
        let [before @ .., branch] = body.insns_of(block) else { return Self([0; DESCRIPTIONS]) };
        // Written afresh, a branch is its condition and nothing else.
        let mut code = Code::default();
        program.isa.branch(body.bytes_of(branch), 0, false, Target::Local(0), &mut code);
        let condition = hash(&code.bytes);
        let test = before.last().map_or(0, |test| program.isa.fingerprint(test, body.bytes_of(test)));
        let opcode = |insn: &Insn| program.isa.opcode(body.bytes_of(insn));
        let outline = |insns: &mut dyn Iterator<Item = &Insn>, length| {
            insns.take(length).fold(0, |sum, i| hash((sum, opcode(i))))
        };
        let leading = |length| outline(&mut before.iter().rev(), length);
        let following = |length| [next, taken].map(|block| outline(&mut body.insns_of(block).iter(), length));
        let callee = |insn: &Insn| (insn.flow == Flow::Call).then_some(insn.target);
        let callees = [next, taken].map(|block| body.insns_of(block).iter().find_map(callee));
        let constant = before.last().map(|test| (opcode(test), test.len, body.bytes_of(test).last().copied()));
        Self([
            hash((taken > block, body.next(BlockId(taken.0.saturating_sub(1))).is_some())),
            hash((condition, leading(1), taken > block)),
            hash((condition, constant)),
            hash((condition, test, leading(2))),
            hash(callees),
            hash((condition, before.iter().rev().find_map(callee))),
            hash((condition, leading(3), following(1))),
            hash((condition, leading(6), following(3)[0])),
        ])
    }
}

/// What the samples say of one branch, as the first two derivatives of their log-likelihood by its log-odds.
pub(super) struct Evidence {
    pub idiom: Idiom,
    pub slope: f32,
    pub weight: f32,
}

/// For each branch, how the others of its idioms would have its log-odds changed. Its own samples are left out, since
/// the next fit counts those itself.
pub(super) fn learn(mut branches: Vec<Evidence>) -> Vec<f32> {
    let mut changes = vec![0.0; branches.len()];
    for description in 0..DESCRIPTIONS {
        let mut pools: FxHashMap<u64, (f32, f32)> = FxHashMap::default();
        for branch in &branches {
            let pool = pools.entry(branch.idiom.0[description]).or_default();
            *pool = (pool.0 + branch.slope, pool.1 + branch.weight);
        }
        for (branch, total) in branches.iter_mut().zip(&mut changes) {
            let (slope, weight) = pools[&branch.idiom.0[description]];
            let change = (slope - branch.slope) / ((weight - branch.weight).max(0.0) + DOUBT);
            branch.slope -= branch.weight * change;
            *total += change;
        }
    }
    changes
}
