//! Plans in which a function moves whole, cold blocks and all, so that nothing of its original runs again.
//!
//! That is what a kernel needs: its tables name each instruction once, and its symbols each function. Nothing is
//! inlined or duplicated, for the same reason. Such a plan has no edits. Whoever writes it must lead every direct jump
//! and call to the copies, and is left with a jump at the old entry for the pointers.

use hotfold_base::{Addr, Malformed, Random, Span};
use hotfold_ir::Region;
use hotfold_isa::Flow;
use hotfold_opt::{Accuracy, Callees, Context, Controls, Facts, Goal, LAYOUT_PASSES};
use hotfold_program::{BlockId, Body, Exit, FunctionId, Program, XrefKind};
use hotfold_records::{Stats, Tallied};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::emit::{Assembled, assemble};
use crate::error::Error;
use crate::optimize::figures::{self, Figures, totals};
use crate::optimize::footprint::{self, Copied};
use crate::optimize::function_order::{self, Weighed};
use crate::optimize::weights;
use crate::plan::{Kind, Plan};
use crate::redirect::OldBlock;
use crate::regions::{self, Parts};

/// Moves those functions of `profile` that are among the sorted `chosen`.
pub fn optimize(
    program: &Program,
    profile: &[Tallied],
    accuracy: Accuracy,
    chosen: &[FunctionId],
    controls: &Controls,
) -> Result<Plan, Error> {
    let known =
        || profile.par_iter().filter_map(|counts| Some((program.function_starting_at(counts.shape.addr)?, counts)));
    let arrivals = known().map(|(id, counts)| figures::arrivals(program, &weighed(program, &program.body(id), counts)));
    let (arrivals, goal) = (totals(arrivals.collect()), weights::goal(program, profile, accuracy));
    let functions = known().map(|(id, counts)| {
        finish(program, &program.body(id), counts, &arrivals, chosen.binary_search(&id).ok().map(|_| (goal, controls)))
    });

    let (mut fragments, mut all, mut moved) = (Vec::new(), Figures::default(), Figures::default());
    for function in functions.collect::<Vec<_>>() {
        let (fragment, figures) = function?;
        if fragment.is_some() {
            moved += figures.clone();
        }
        all += figures;
        fragments.extend(fragment);
    }
    let (fragments, mut stats) = (function_order::order(fragments, controls), all.stats());
    stats.add("taken_branches.moved.before", moved.taken_before);
    stats.add("taken_branches.moved.after", moved.taken_after);
    let block_counts =
        footprint::measure(program, profile, &fragments, Copied::WholeFunctions, all.redirects, &mut stats);
    Ok(Plan::new(program, controls, Kind::Optimized { block_counts }, fragments, Vec::new(), stats))
}

/// Moves the `chosen` functions, in that order, each with its blocks in a random one.
pub fn scramble(program: &Program, chosen: &[FunctionId], seed: u64, controls: &Controls) -> Result<Plan, Error> {
    let fragments = chosen.par_iter().map(|&id| {
        let (mut region, _) = region(program, &program.body(id));
        let mut random = Random::new(Random::new(seed).bits() ^ region.function.start.0);
        let edges = region.blocks.iter_mut().flat_map(|block| block.terminator.edges_mut());
        edges.for_each(|edge| edge.count = random.below(2) as u64);
        lay_out(program, &mut region, Goal::Scramble { seed }, controls).map(|assembled| assembled.fragment)
    });
    let (fragments, mut stats) = (fragments.collect::<Result<_, _>>()?, Stats::default());
    stats.add("seed", seed);
    Ok(Plan::new(program, controls, Kind::Scrambled, fragments, Vec::new(), stats))
}

fn lay_out(program: &Program, region: &mut Region, goal: Goal, controls: &Controls) -> Result<Assembled, Malformed> {
    let facts = Facts { may_duplicate: false, ..Facts::new(program.image.machine) };
    hotfold_opt::run(
        &[LAYOUT_PASSES],
        region,
        &Context { goal, facts: &facts, callees: &Callees::default(), controls },
    );
    assemble(program, region, None)
}

fn region(program: &Program, body: &Body) -> (Region, Vec<Option<Parts>>) {
    let is_copied: Vec<_> = body.block_ids().map(|block| !stops_speculation(body, block)).collect();
    let (mut region, parts) = regions::of_blocks(program, body, &is_copied);
    for (block, parts) in body.blocks.iter().zip(parts.windows(2)) {
        if let [Some(Parts { last, .. }), None] = *parts {
            let trap = &body.insns[block.insns.end as usize..][..1];
            region.blocks[last].instructions.extend(regions::copies(program, body, trap));
        }
    }
    (region, parts)
}

/// Whether `block` is only the trap that keeps a processor from speculating past a return or an indirect jump. That is
/// of use nowhere but right there.
fn stops_speculation(body: &Body, block: BlockId) -> bool {
    let span = body.blocks[block].span;
    block.0 > 0
        && matches!(body.blocks[BlockId(block.0 - 1)].exit, Exit::Return | Exit::Indirect)
        && matches!(body.insns_of(block), [only] if only.flow == Flow::Trap && only.len == 1)
        && body.xrefs_in(span).is_empty()
        && body.blocks.iter().all(|other| other.jumps_to() != Some(span.start))
}

fn weighed(program: &Program, body: &Body, counts: &Tallied) -> Region {
    let (mut region, parts) = region(program, body);
    weights::weigh(&mut region, body, &parts, counts);
    region
}

/// The function moves if there is a `goal` for it.
fn finish(
    program: &Program,
    body: &Body,
    counts: &Tallied,
    arrivals: &FxHashMap<Addr, u64>,
    goal: Option<(Goal, &Controls)>,
) -> Result<(Option<Weighed>, Figures), Malformed> {
    let (entry, mut old) = (Span::sized(body.span.start, 1), vec![OldBlock::default(); body.blocks.len()]);
    let is_pointer = |kind| matches!(kind, XrefKind::Pointer | XrefKind::Address);
    if goal.is_some() && body.xrefs_in(entry).iter().any(|xref| is_pointer(xref.kind)) {
        old[0] = OldBlock { is_reached: true, redirect: Some(entry), still_runs: false };
    }
    let (mut region, is_copied) = (weighed(program, body, counts), vec![goal.is_some(); old.len()]);
    let mut figures = Figures::of_old_code(program, body, counts, &region, &is_copied, &old, arrivals);
    let Some((goal, controls)) = goal else { return Ok((None, figures)) };
    let assembled = lay_out(program, &mut region, goal, controls)?;
    figures.add_copy(program, &region, &assembled);
    Ok((Some(Weighed::new(assembled.fragment, &region, counts)), figures))
}
