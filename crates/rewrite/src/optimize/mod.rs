//! Copies of the blocks that ran, in the order in which they run.

mod arrange;
mod figures;
mod function_order;
mod pooling;
mod untrained;
mod weights;
mod whole;

use hotfold_base::{Addr, Malformed};
use hotfold_program::{Body, Program};
use hotfold_records::Tallied;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use self::arrange::Heat;
use self::figures::Figures;
use self::function_order::Weighed;
use crate::draft::Draft;
use crate::duplicate::straighten;
use crate::emit::{OldFrame, assemble};
use crate::inline::{Inliner, Targets};
use crate::reach::Reach;
use crate::redirect::{PlannedEdit, Redirects};
use crate::tuning::TUNING;
use crate::twins::Twins;
use crate::{Error, Plan};

/// The most functions that a thread takes at once. Hot ones lie together, and some take very long.
const BATCH: usize = 32;
/// How often a plan that adds taken branches is made again with fewer functions, before all are left alone.
const MOST_RETRIES: usize = 6;

/// A function between inlining and layout.
struct Drafted<'b> {
    counts: &'b Tallied,
    is_copied: Vec<bool>,
    draft: Draft<'b>,
    table_edges: Vec<hotfold_layout::Edge>,
}

struct Optimized {
    piece: Option<Weighed>,
    edits: Vec<PlannedEdit>,
    figures: Figures,
    /// The function and those that share its copy, if the jumps into that copy cost more than it saves.
    unprofitable: Vec<Addr>,
}

/// What finishing one function needs to know of the others.
struct Context<'a> {
    program: &'a Program<'a>,
    reach: Reach,
    heat: Heat,
    twins: Twins,
    /// How often control comes to the code for each address straight from a copy, other than along its own edges.
    arrivals: FxHashMap<Addr, u64>,
    /// How often the block at each address runs inlined, and so not in its own function's copy.
    inlined: FxHashMap<Addr, u64>,
}

impl Plan {
    /// The shapes in `profile` must be those that `program` gives, sorted by address. The counts may be anything.
    ///
    /// The plan never takes more branches than the original. A call from another file passes a jump at the old entry,
    /// which a short function cannot make up for, so a library of those may lose as a whole. Then the functions that
    /// lose are left alone. Their callees now pass such a jump too, so that may have to be repeated.
    pub fn optimize(program: &Program, profile: &[Tallied]) -> Result<Self, Error> {
        let (mut spared, mut retries) = (FxHashSet::default(), 0);
        loop {
            let (plan, figures, unprofitable) = Self::optimize_except(program, profile, &spared)?;
            if figures.taken_after <= figures.taken_before || plan.pieces.is_empty() {
                return Ok(plan);
            }
            match unprofitable.is_empty() || retries == MOST_RETRIES {
                true => spared.extend(profile.iter().map(|counts| counts.shape.addr)),
                false => spared.extend(unprofitable),
            }
            retries += 1;
        }
    }

    /// Copies every function that ran, whether or not the whole gains by it.
    pub fn optimize_all(program: &Program, profile: &[Tallied]) -> Result<Self, Error> {
        Ok(Self::optimize_except(program, profile, &FxHashSet::default())?.0)
    }

    /// Also gives the plan's figures, and the functions whose copies are not worth their entry jumps.
    fn optimize_except(
        program: &Program,
        profile: &[Tallied],
        spared: &FxHashSet<Addr>,
    ) -> Result<(Self, Figures, Vec<Addr>), Error> {
        let ran =
            profile.par_iter().filter_map(|counts| Some((program.function_starting_at(counts.shape.addr)?, counts)));
        let (left_alone, ran): (Vec<_>, Vec<_>) = ran.partition(|(_, counts)| spared.contains(&counts.shape.addr));
        let ((twins, models), heat) = rayon::join(|| pooling::pool(program, &ran), || Heat::new(profile));
        let all = ran.iter().map(|it| it.1).chain(models.iter().map(|it| &*it.1));
        let price = heat.per_instruction(TUNING.inline_price);
        let mut inliner = Inliner::new(program, targets(program, all), price);
        inliner.learn(
            ran.par_iter().copied(),
            |inliner, _, counts| inliner.may_afford_a_frame(counts.tally.blocks[0]),
            |body, block, counts| weights::worth_inlining(body, block, counts),
        );

        // A hot function is drafted twice, first for what it does to the others. Keeping the drafts would double the
        // memory.
        let effects = models.par_iter().with_max_len(BATCH).map(|(id, counts)| {
            if !counts.tally.blocks.iter().any(|&count| inliner.may_afford_a_frame(count)) {
                return (figures::plain_arrivals(program, *id, counts), Vec::new());
            }
            let body = program.body(*id);
            let draft = draft(program, &inliner, &body, counts).draft;
            (figures::arrivals(program, &draft), weights::inlined(&draft))
        });
        let (mut arrivals, mut inlined): (Vec<_>, Vec<_>) = effects.unzip();
        arrivals.iter_mut().chain(&mut inlined).flatten().for_each(|(addr, _)| *addr = twins.in_model(*addr));
        let context = Context {
            program,
            reach: Reach::new(program, profile.iter().map(|function| u64::from(function.shape.size) * 2).sum()),
            heat,
            twins,
            arrivals: totals(arrivals),
            inlined: totals(inlined),
        };
        let functions = models
            .par_iter()
            .with_max_len(BATCH)
            .map(|(id, counts)| finish(&context, draft(program, &inliner, &program.body(*id), counts)));
        let (functions, mut edits): (Vec<_>, _) =
            rayon::join(|| functions.collect(), || untrained::edits(&context, &models));

        let (mut pieces, mut figures, mut unprofitable) = (Vec::new(), Figures::default(), Vec::new());
        for function in functions {
            let function = function?;
            pieces.extend(function.piece);
            edits.extend(function.edits);
            figures += function.figures;
            unprofitable.extend(function.unprofitable);
        }
        for (id, counts) in left_alone {
            figures += Figures::left_alone(&context, &program.body(id), counts);
        }
        // Ordering is serial, which leaves time to free what is no longer needed.
        let tidy = || {
            drop((inliner, models, context));
            edits.sort_by_key(|edit| edit.span);
        };
        let (pieces, ()) = rayon::join(|| function_order::order(pieces), tidy);
        let mut plan = Self::new(program, "optimized", pieces, edits);
        figures.record(&mut plan.stats);
        plan.hot_ramps = std::mem::take(&mut figures.ramps);
        Ok((plan, figures, unprofitable))
    }
}

fn totals(lists: Vec<Vec<(Addr, u64)>>) -> FxHashMap<Addr, u64> {
    let mut totals = FxHashMap::<Addr, u64>::default();
    for (addr, count) in lists.into_iter().flatten() {
        let total = totals.entry(addr).or_default();
        *total = total.saturating_add(count);
    }
    totals
}

/// The functions that each indirect call or jump was seen to reach. Of two tallies for a function, the last counts.
fn targets<'t>(program: &Program, tallies: impl Iterator<Item = &'t Tallied>) -> FxHashMap<Addr, Targets> {
    let sites = tallies.flat_map(|Tallied { shape, tally }| {
        shape.calls.iter().filter(|site| site.callee.is_none()).filter_map(|site| {
            let mut seen: Vec<_> =
                tally.callees(site.offset).filter(|&(to, _)| program.function_starting_at(to).is_some()).collect();
            seen.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
            let total =
                seen.iter().map(|&(_, count)| count as f64).sum::<f64>().max(tally.blocks[site.block as usize] as f64);
            let shares: Targets = seen.into_iter().map(|(to, count)| (to, count as f64 / total)).collect();
            (!shares.is_empty()).then(|| (shape.addr + site.offset.into(), shares))
        })
    });
    sites.collect()
}

fn draft<'b>(program: &Program, inliner: &Inliner, body: &'b Body, counts: &'b Tallied) -> Drafted<'b> {
    let is_movable = program.functions[body.id].pin.is_none();
    let ran = body.blocks.iter().zip(&counts.tally.blocks).map(|(block, &count)| block.is_certain && count > 0);
    let is_copied: Vec<_> = ran.map(|ran| ran && is_movable).collect();
    let (mut draft, nodes) = Draft::of_blocks(body, &is_copied);
    weights::weigh(&mut draft, &nodes, counts);
    inliner.shorten_calls(&mut draft);
    let table_edges = weights::table_edges(&draft, &nodes, counts);
    Drafted { counts, is_copied, draft, table_edges }
}

fn finish(context: &Context, drafted: Drafted) -> Result<Optimized, Malformed> {
    let (Drafted { counts, is_copied, mut draft, table_edges }, program) = (drafted, context.program);
    let redirects = Redirects::plan(program, draft.body, &is_copied, context.reach, true);
    let mut figures = Figures::of_old_code(context, draft.body, counts, &is_copied, &redirects.fates);
    if draft.nodes.is_empty() {
        return Ok(Optimized { piece: None, edits: Vec::new(), figures, unprofitable: Vec::new() });
    }
    weights::deduct(&mut draft, &context.inlined);

    let mut order = arrange::arrange(&mut draft, table_edges, &context.heat);
    if program.may_duplicate(draft.body.span) {
        let price = context.heat.per_instruction(TUNING.duplicate_price);
        let profit = |saved, size| if size <= TUNING.duplicate_size { saved - price * f64::from(size) } else { 0.0 };
        order = straighten(&mut draft, &order, profit);
    }
    let mut piece = assemble(program, &draft, OldFrame::read(program, draft.body.id)?.as_ref(), &order)?;
    figures.add_copy(program, &draft, &order, &piece);
    context.twins.share(program, draft.body.id, &mut piece);
    let mut edits = redirects.edits_and_slots();
    for &sharer in context.twins.sharers_of(draft.body.id) {
        edits
            .extend(Redirects::plan(program, &program.body(sharer), &is_copied, context.reach, true).edits_and_slots());
    }
    let loses = figures.taken_after > figures.taken_before && !figures.ramps.is_empty();
    let unprofitable = piece.sharers.iter().copied().chain([piece.function]).filter(|_| loses).collect();
    Ok(Optimized { piece: Some(Weighed::new(piece, &draft, &order, counts)), edits, figures, unprofitable })
}
