//! Plans in which a function moves whole, cold blocks and all, so that nothing of its original runs again.
//!
//! That is what a kernel needs: its tables name each instruction once, and its symbols each function. Nothing is
//! inlined, for the same reason. Such a plan has no edits. Whoever writes it must lead every direct jump and call to the
//! copies, and is left with a jump at the old entry for the pointers.

use hotfold_base::{Malformed, Random, Span};
use hotfold_isa::Flow;
use hotfold_program::{BlockId, Body, Exit, FunctionId, MentionKind, Program};
use hotfold_records::Tallied;
use rayon::prelude::*;

use super::arrange::{Heat, arrange};
use super::figures::{self, Figures};
use super::function_order::{self, Weighed};
use super::{Context, totals, weights};
use crate::draft::{BlockNodes, Draft, Step};
use crate::emit::assemble;
use crate::reach::Reach;
use crate::redirect::Fate;
use crate::{Error, Plan};

impl Plan {
    /// Moves those functions of `profile` that are among the sorted `chosen`.
    pub fn optimize_whole(program: &Program, profile: &[Tallied], chosen: &[FunctionId]) -> Result<Self, Error> {
        let known =
            || profile.par_iter().filter_map(|counts| Some((program.function_starting_at(counts.shape.addr)?, counts)));
        let arrivals = known().map(|(id, counts)| figures::arrivals(program, &weighed(&program.body(id), counts)));
        let context = Context {
            program,
            reach: Reach::new(program, 0),
            heat: Heat::new(profile),
            twins: Default::default(),
            arrivals: totals(arrivals.collect()),
            inlined: Default::default(),
        };
        let functions = known().map(|(id, counts)| finish(&context, id, counts, chosen.binary_search(&id).is_ok()));

        let (mut pieces, mut all, mut moved) = (Vec::new(), Figures::default(), Figures::default());
        for function in functions.collect::<Vec<_>>() {
            let (piece, figures) = function?;
            if piece.is_some() {
                moved += figures.clone();
            }
            all += figures;
            pieces.extend(piece);
        }
        let mut plan = Self::new(program, "optimized", function_order::order(pieces), Vec::new());
        all.record(&mut plan.stats);
        plan.stats.add("taken_branches.moved.before", moved.taken_before);
        plan.stats.add("taken_branches.moved.after", moved.taken_after);
        plan.hot_ramps = all.ramps;
        Ok(plan)
    }

    /// Moves the `chosen` functions, in that order, each with its blocks in a random one.
    pub fn scramble_whole(program: &Program, chosen: &[FunctionId], seed: u64) -> Result<Self, Error> {
        let pieces = chosen.par_iter().map(|&id| {
            let body = program.body(id);
            let (mut draft, _) = draft(&body);
            let mut random = Random::new(Random::new(seed).bits() ^ body.span.start.0);
            for node in &mut draft.nodes {
                node.align = if random.one_in(16) { 16 } else { 1 };
                node.end.links_mut().for_each(|link| link.count = random.below(2) as u64);
            }
            let mut order: Vec<_> = draft.node_ids().collect();
            random.shuffle(&mut order[1..]);
            assemble(program, &draft, None, &order)
        });
        let mut plan = Self::new(program, "scrambled", pieces.collect::<Result<_, _>>()?, Vec::new());
        plan.stats.add("seed", seed);
        Ok(plan)
    }
}

fn draft<'b>(body: &'b Body) -> (Draft<'b>, Vec<Option<BlockNodes>>) {
    let is_copied: Vec<_> = body.block_ids().map(|block| !stops_speculation(body, block)).collect();
    let (mut draft, nodes) = Draft::of_blocks(body, &is_copied);
    for (block, nodes) in body.blocks.iter().zip(nodes.windows(2)) {
        if let [Some(BlockNodes { last, .. }), None] = *nodes {
            let with_its_trap = block.insns.start as usize..=block.insns.end as usize;
            draft.nodes[last].steps = Vec::from_iter(Step::copy(&body.insns[with_its_trap]));
        }
    }
    (draft, nodes)
}

/// Whether `block` is only the trap that keeps a processor from speculating past a return or an indirect jump. That is
/// of use nowhere but right there.
fn stops_speculation(body: &Body, block: BlockId) -> bool {
    let span = body.blocks[block].span;
    block.0 > 0
        && matches!(body.blocks[BlockId(block.0 - 1)].exit, Exit::Return | Exit::Indirect)
        && matches!(body.insns_of(block), [only] if only.flow == Flow::Trap && only.len == 1)
        && body.mentions_in(span).is_empty()
        && body.blocks.iter().all(|other| other.jumps_to() != Some(span.start))
}

fn weighed<'b>(body: &'b Body, counts: &Tallied) -> Draft<'b> {
    let (mut draft, nodes) = draft(body);
    weights::weigh(&mut draft, &nodes, counts);
    draft
}

fn finish(
    context: &Context,
    id: FunctionId,
    counts: &Tallied,
    moves: bool,
) -> Result<(Option<Weighed>, Figures), Malformed> {
    let (program, body) = (context.program, &context.program.body(id));
    let (entry, mut fates) = (Span::sized(body.span.start, 1), vec![Fate::default(); body.blocks.len()]);
    let is_pointer = |kind| matches!(kind, MentionKind::Pointer | MentionKind::Address);
    if moves && body.mentions_in(entry).iter().any(|mention| is_pointer(mention.kind)) {
        fates[0] = Fate { is_reached: true, ramp: Some(entry), still_runs: false };
    }
    let mut figures = Figures::of_old_code(context, body, counts, &vec![moves; fates.len()], &fates);
    if !moves {
        return Ok((None, figures));
    }
    let mut draft = weighed(body, counts);
    let order = arrange(&mut draft, Vec::new(), &context.heat);
    let piece = assemble(program, &draft, None, &order)?;
    figures.add_copy(program, &draft, &order, &piece);
    Ok((Some(Weighed::new(piece, &draft, &order, counts)), figures))
}
