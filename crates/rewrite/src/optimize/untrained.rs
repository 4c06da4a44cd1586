//! The old code that another workload is most likely to run: that next to the hottest code.
//!
//! Its jumps and calls are led straight to the copies. Each edit takes a record, so there is a limit to them.

use std::collections::BinaryHeap;

use hotfold_base::Addr;
use hotfold_isa::Insn;
use rustc_hash::FxHashSet;

use super::Context;
use super::pooling::Model;
use crate::redirect::PlannedEdit;
use crate::retarget;
use crate::tuning::TUNING;

/// `models` are sorted.
pub(super) fn edits(context: &Context, models: &[Model]) -> Vec<PlannedEdit> {
    let program = context.program;
    let counts_of = |id| models.binary_search_by_key(&id, |model| model.0).ok().map(|index| &models[index].1);
    let has_copy = |addr: Addr| {
        let addr = context.twins.in_model(addr);
        let counts = program.function_at(addr).filter(|&id| program.functions[id].pin.is_none()).and_then(counts_of);
        counts.is_some_and(|it| {
            it.shape.block_at((addr - it.shape.addr) as u32).is_some_and(|at| it.tally.blocks[at] > 0)
        })
    };

    let mut likeliest: BinaryHeap<_> = models.iter().map(|(id, it)| (it.tally.weight(&it.shape), *id)).collect();
    let (mut edits, mut seen) = (Vec::new(), FxHashSet::default());
    while let Some((weight, id)) = likeliest.pop().filter(|_| edits.len() < TUNING.most_retargeted) {
        if program.functions[id].pin.is_some() {
            continue;
        }
        let (body, counts) = (program.body(id), counts_of(id));
        let never_ran = body.block_ids().filter(|block| counts.is_none_or(|it| it.tally.blocks[block.index()] == 0));
        for block in never_ran.filter(|&block| body.blocks[block].is_certain) {
            edits.extend(retarget::edits(program, &body, block, context.reach, has_copy));
            let callees = body.insns_of(block).iter().filter_map(Insn::destination);
            let callees =
                callees.filter(|&to| !context.twins.is_sharer(to)).filter_map(|to| program.function_starting_at(to));
            let unseen = callees.filter(|&callee| counts_of(callee).is_none() && seen.insert(callee));
            likeliest.extend(unseen.map(|callee| (weight / TUNING.untrained_decay, callee)));
        }
    }
    edits
}
