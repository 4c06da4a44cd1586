//! Copies of the blocks that ran, in the order in which they run.
//!
//! ```text
//! before                  after
//! f:  hot, cold, hot      f:       jmp f.copy; the cold block stays where it is
//!                         f.copy:  hot, hot; a branch leads back to the cold block
//! ```
//!
//! Identical functions are folded first, and their counts pooled. Each leader then becomes a region, passes through the
//! passes of `hotfold_opt`, and is assembled on its own, in parallel. Only the order of the fragments is decided serially.

mod cold_calls;
pub(crate) mod figures;
pub(crate) mod footprint;
pub(crate) mod function_order;
mod sparing;
pub(crate) mod weights;

use std::borrow::Cow;
use std::cmp::Reverse;

use hotfold_base::{Addr, Malformed};
use hotfold_ir::Region;
use hotfold_opt::{Accuracy, CALL_PASSES, Context, Controls, Goal, LAYOUT_PASSES, Targets};
use hotfold_program::{Body, FunctionId, Program};
use hotfold_records::{CallSite, Tallied};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use self::figures::{Figures, totals};
use self::function_order::Weighed;
use self::sparing::{Deficit, Loss};
use crate::emit::{OldFrame, assemble};
use crate::error::Error;
use crate::folding::Folding;
use crate::plan::{Kind, Plan};
use crate::reach::Reach;
use crate::redirect::{PlannedEdit, Redirects};
use crate::{facts, mobility, regions, retarget};

pub(crate) use self::function_order::NAME as ORDER_FUNCTIONS;
pub(crate) use self::sparing::NAME as SPARE_FUNCTIONS;

/// The most functions that a thread takes at once. Hot ones lie together, and some take very long.
const BATCH: usize = 32;
/// How often a plan that adds taken branches is made again with fewer functions, before all are left alone.
const MOST_RETRIES: usize = 6;

/// A function that gets a copy, with the counts of all that use that copy.
type Leader<'p> = (FunctionId, Cow<'p, Tallied>);

/// The shapes in `profile` must be those that `program` gives, sorted by address. The counts may be anything.
///
/// The plan never takes more branches than the original. If it would, it is made again without the functions that
/// [`sparing`] chooses.
pub fn optimize(
    program: &Program,
    profile: &[Tallied],
    accuracy: Accuracy,
    controls: &Controls,
) -> Result<Plan, Error> {
    let (goal, mut spared, mut retries) = (weights::goal(program, profile, accuracy), FxHashSet::default(), 0);
    loop {
        let (plan, deficit) = optimize_except(program, profile, goal, &spared, controls)?;
        let deficit = deficit.filter(|_| controls.is_enabled(SPARE_FUNCTIONS) && !plan.fragments.is_empty());
        match deficit.map(|deficit| deficit.functions_to_spare(retries)) {
            None => return Ok(plan),
            Some(functions) if !functions.is_empty() && retries < MOST_RETRIES => spared.extend(functions),
            Some(_) => spared.extend(profile.iter().map(|counts| counts.shape.addr)),
        }
        retries += 1;
    }
}

fn optimize_except(
    program: &Program,
    profile: &[Tallied],
    goal: Goal,
    spared: &FxHashSet<Addr>,
    controls: &Controls,
) -> Result<(Plan, Option<Deficit>), Error> {
    let ran = profile.par_iter().filter_map(|counts| Some((program.function_starting_at(counts.shape.addr)?, counts)));
    let (left_alone, ran): (Vec<_>, Vec<_>) = ran.partition(|(_, counts)| spared.contains(&counts.shape.addr));
    let (folding, leaders) = fold(program, &ran, controls);
    let tallies = ran.iter().map(|it| it.1).chain(leaders.iter().map(|it| &*it.1));
    let mut facts = facts::of(program, &folding, call_targets(program, tallies));
    let candidates = ran.par_iter().map(|&(id, counts)| (id, goal.may_afford_a_frame(counts.tally.blocks[0]), counts));
    let callees = facts::callees(program, goal, &facts, candidates, |body, counts| {
        weights::region(program, body, &weights::likely_blocks(body, counts), counts)
    });
    let reach = Reach::new(program, profile.iter().map(|function| u64::from(function.shape.size) * 2).sum());
    let planner = Planner { program, reach, folding: &folding };

    // A hot function goes through the first passes twice, first for what it does to the others. Keeping the regions
    // would double the memory.
    let context = Context { goal, facts: &facts, callees: &callees, controls };
    let previews = leaders.par_iter().with_max_len(BATCH).map(|(id, counts)| planner.preview(&context, *id, counts));
    let (mut arrivals, mut inlined): (Vec<_>, Vec<_>) = previews.unzip();
    arrivals.iter_mut().chain(&mut inlined).flatten().for_each(|(addr, _)| *addr = folding.in_leader(*addr));
    let arrivals = totals(arrivals);
    facts.inlined_counts = totals(inlined);

    let context = Context { goal, facts: &facts, callees: &callees, controls };
    let functions =
        leaders.par_iter().with_max_len(BATCH).map(|(id, counts)| planner.finish(&context, *id, counts, &arrivals));
    let cold_calls =
        || controls.is_enabled(retarget::NAME).then(|| cold_calls::edits(program, goal, reach, &folding, &leaders));
    let (functions, edits): (Vec<_>, _) = rayon::join(|| functions.collect(), cold_calls);

    let (mut fragments, mut edits, mut figures) = (Vec::new(), edits.unwrap_or_default(), Figures::default());
    let mut losses = Vec::new();
    for function in functions {
        let function = function?;
        fragments.extend(function.fragment);
        edits.extend(function.edits);
        figures += function.figures;
        losses.extend(function.loss);
    }
    left_alone.iter().for_each(|&(id, counts)| figures += Figures::left_alone(program, &program.body(id), counts));
    let deficit = figures.added_branches().map(|branches| Deficit { branches, losses });
    // Ordering is serial, which leaves time to free what is no longer needed.
    let tidy = || {
        drop((facts, callees, leaders, arrivals));
        edits.sort_by_key(|edit| edit.span);
    };
    let (fragments, ()) = rayon::join(|| function_order::order(fragments, controls), tidy);
    let mut stats = figures.stats();
    let block_counts = footprint::measure(
        program,
        profile,
        &fragments,
        footprint::Copied::BlocksThatRan,
        figures.redirects,
        &mut stats,
    );
    Ok((Plan::new(program, controls, Kind::Optimized { block_counts }, fragments, edits, stats), deficit))
}

/// Folds the identical functions among those that `ran`, and gives the leaders. Both lists are sorted.
fn fold<'p>(program: &Program, ran: &[(FunctionId, &'p Tallied)], controls: &Controls) -> (Folding, Vec<Leader<'p>>) {
    let counts_of = |id: FunctionId| ran[ran.partition_point(|function| function.0 < id)].1;
    // The copy gets its leader's name, so that should be the function which runs most.
    let rank = |id| Reverse(counts_of(id).tally.weight(&counts_of(id).shape));
    let folding = Folding::new(program, controls, ran.iter().map(|function| function.0), rank);
    let leaders = ran.iter().filter(|(_, own)| !folding.is_folded(own.shape.addr)).map(|&(id, own)| {
        let mut pooled = Cow::Borrowed(own);
        folding.folded_into(id).iter().for_each(|&folded| pooled.to_mut().tally.add(&counts_of(folded).tally));
        (id, pooled)
    });
    let leaders = leaders.collect();
    (folding, leaders)
}

/// The functions that each indirect call or jump was seen to reach. Of two tallies for a function, the last counts.
pub(crate) fn call_targets<'t>(
    program: &Program,
    tallies: impl Iterator<Item = &'t Tallied>,
) -> FxHashMap<Addr, Targets> {
    let sites = tallies.flat_map(|Tallied { shape, tally }| {
        shape.calls.iter().filter(|site| site.callee.is_none()).filter_map(|site| {
            let mut seen: Vec<_> =
                tally.callees(site.offset).filter(|&(to, _)| program.function_starting_at(to).is_some()).collect();
            seen.sort_by_key(|&(_, count)| Reverse(count));
            let total =
                seen.iter().map(|&(_, count)| count as f64).sum::<f64>().max(tally.blocks[site.block as usize] as f64);
            let shares: Targets = seen.into_iter().map(|(to, count)| (to, count as f64 / total)).collect();
            (!shares.is_empty()).then(|| (shape.addr + site.offset.into(), shares))
        })
    });
    sites.collect()
}

struct Planner<'a> {
    program: &'a Program<'a>,
    reach: Reach,
    folding: &'a Folding,
}

struct Optimized {
    fragment: Option<Weighed>,
    edits: Vec<PlannedEdit>,
    figures: Figures,
    loss: Option<Loss>,
}

/// Addresses of the original, each with a count.
type Counts = Vec<(Addr, u64)>;

impl Planner<'_> {
    /// Where the copy of a function will send control without passing an old entry, and what it will run inlined.
    fn preview(&self, context: &Context, id: FunctionId, counts: &Tallied) -> (Counts, Counts) {
        let may_change = |site: &CallSite| site.callee.is_none_or(|callee| context.callees.contains_key(&callee));
        if !is_hot(context.goal, counts) || !counts.shape.calls.iter().any(may_change) {
            return (figures::plain_arrivals(self.program, id, counts), Vec::new());
        }
        let (body, frame) = (self.program.body(id), OldFrame::read(self.program, id).ok().flatten());
        let (mut region, _) = self.region(context.goal, &body, frame.as_ref(), counts);
        hotfold_opt::run(&[CALL_PASSES], &mut region, context);
        (figures::arrivals(self.program, &region), weights::inlined(&region))
    }

    /// The region of the blocks that ran, and which blocks those are.
    fn region(&self, goal: Goal, body: &Body, frame: Option<&OldFrame>, counts: &Tallied) -> (Region, Vec<bool>) {
        let is_movable = self.program.functions[body.id].pin.is_none();
        let ran = counts.tally.blocks.iter().map(|&count| is_movable && count > 0);
        let is_copied = Redirects::copyable(self.program, body, ran, self.reach, true);
        let mut region = weights::region(self.program, body, &is_copied, counts);
        if let Some(frame) = frame.filter(|_| is_hot(goal, counts)) {
            regions::describe_frames(self.program, frame, &mut region);
        }
        (region, is_copied)
    }

    /// `arrivals` say how often control comes to the code for each address straight from a copy, other than along its
    /// own edges.
    fn finish(
        &self,
        context: &Context,
        id: FunctionId,
        counts: &Tallied,
        arrivals: &FxHashMap<Addr, u64>,
    ) -> Result<Optimized, Malformed> {
        let Self { program, reach, folding } = *self;
        let is_movable = program.functions[id].pin.is_none();
        let (body, frame) = (program.body(id), if is_movable { OldFrame::read(program, id)? } else { None });
        let (mut region, is_copied) = self.region(context.goal, &body, frame.as_ref(), counts);
        frame.iter().for_each(|frame| mobility::describe(program, context.goal, &body, frame, &mut region));
        regions::describe_lookups(program, &body, &mut region);
        let redirects = Redirects::plan(program, &body, &is_copied, reach, true);
        let mut figures =
            Figures::of_old_code(program, &body, counts, &region, &is_copied, &redirects.blocks, arrivals);
        if region.blocks.is_empty() {
            return Ok(Optimized { fragment: None, edits: Vec::new(), figures, loss: None });
        }

        hotfold_opt::run(&[CALL_PASSES, LAYOUT_PASSES], &mut region, context);
        regions::protect_pointers(program, &body, &mut region);
        let mut assembled = assemble(program, &region, frame.as_ref())?;
        figures.add_copy(program, &region, &assembled);
        folding.add_entries(program, id, &mut assembled.fragment);
        let mut is_entered = is_copied.clone();
        let redirects = match !region.deferred.is_empty() && regions::forget_dropped(&body, &region, &mut is_entered) {
            true => Redirects::plan(program, &body, &is_entered, reach, true),
            false => redirects,
        };
        let mut edits = [redirects.edits(), redirects.virtual_slots()].concat();
        for &folded in folding.folded_into(id) {
            edits.extend(Redirects::plan(program, &program.body(folded), &is_entered, reach, true).edits());
        }
        let loss = Loss::of(&figures, assembled.fragment.folded.iter().copied().chain([body.span.start]));
        Ok(Optimized { fragment: Some(Weighed::new(assembled.fragment, &region, counts)), edits, figures, loss })
    }
}

/// Whether any call of the function runs often enough to inline much.
pub(crate) fn is_hot(goal: Goal, counts: &Tallied) -> bool {
    counts.tally.blocks.iter().any(|&count| goal.may_afford_a_frame(count))
}
