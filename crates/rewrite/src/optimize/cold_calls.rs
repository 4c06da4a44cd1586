//! The old code that another workload is most likely to run: that next to the hottest code.
//!
//! Its jumps and calls are led straight to the copies. Each edit takes a record, so there is a limit to them.

use std::borrow::Cow;
use std::collections::BinaryHeap;

use hotfold_base::Addr;
use hotfold_isa::Insn;
use hotfold_opt::Goal;
use hotfold_program::{FunctionId, Program};
use hotfold_records::Tallied;
use rustc_hash::FxHashSet;

use crate::folding::Folding;
use crate::reach::Reach;
use crate::redirect::PlannedEdit;
use crate::retarget;

/// About how many jumps and calls of code that never ran are led to the copies.
const MOST_EDITS: usize = 20_000;
/// The same under samples, which miss much code that did run.
const MOST_EDITS_IF_ESTIMATED: usize = 1_000_000;
/// By what factor a function is less likely to run than the never-run code that calls it.
const DECAY: u128 = 8;

/// `leaders` are the functions that get a copy, sorted, with their counts.
pub(super) fn edits(
    program: &Program,
    goal: Goal,
    reach: Reach,
    folding: &Folding,
    leaders: &[(FunctionId, Cow<Tallied>)],
) -> Vec<PlannedEdit> {
    let counts_of = |id| leaders.binary_search_by_key(&id, |leader| leader.0).ok().map(|index| &leaders[index].1);
    let has_copy = |addr: Addr| {
        let addr = folding.in_leader(addr);
        let counts = program.function_at(addr).filter(|&id| program.functions[id].pin.is_none()).and_then(counts_of);
        counts.is_some_and(|it| {
            it.shape.block_at((addr - it.shape.addr) as u32).is_some_and(|at| it.tally.blocks[at] > 0)
        })
    };

    let most_edits = if goal.is_estimated() { MOST_EDITS_IF_ESTIMATED } else { MOST_EDITS };
    let mut likeliest: BinaryHeap<_> = leaders.iter().map(|(id, it)| (it.tally.weight(&it.shape), *id)).collect();
    let (mut edits, mut seen) = (Vec::new(), FxHashSet::default());
    while let Some((weight, id)) = likeliest.pop().filter(|_| edits.len() < most_edits) {
        if program.functions[id].pin.is_some() {
            continue;
        }
        let (body, counts) = (program.body(id), counts_of(id));
        let never_ran = body.block_ids().filter(|block| counts.is_none_or(|it| it.tally.blocks[block.index()] == 0));
        for block in never_ran.filter(|&block| body.blocks[block].is_certain) {
            edits.extend(retarget::edits(program, &body, block, reach, has_copy));
            let callees = body.insns_of(block).iter().filter_map(Insn::destination);
            let callees =
                callees.filter(|&to| !folding.is_folded(to)).filter_map(|to| program.function_starting_at(to));
            let unseen = callees.filter(|&callee| counts_of(callee).is_none() && seen.insert(callee));
            likeliest.extend(unseen.map(|callee| (weight / DECAY, callee)));
        }
    }
    edits
}
