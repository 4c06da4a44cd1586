//! A copy of every function, with counters.
//!
//! With a profile, the blocks that ran get the passes and the order of an optimized output, and the others a plain copy
//! after all those. Counters go in before the passes, so an inlined block counts in the counters of its own function.
//! Identical functions are not folded, since each needs counts of its own.

mod choice;
mod concurrency;
mod dominators;
mod function;
mod numbering;
mod scratch;

use hotfold_base::{Addr, Malformed};
use hotfold_ir::Region;
use hotfold_isa::CounterStyle;
use hotfold_opt::{
    Accuracy, CALL_PASSES, COUNTED_LAYOUT_PASSES, COUNTING_PASSES, Callees, Context, Controls, TABLE_PASSES,
    UNPROFILED_PASSES,
};
use hotfold_program::{FunctionId, Program};
use hotfold_records::counts::{Counter, Described, Description};
use hotfold_records::{Stats, Tallied};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use self::concurrency::{Spawners, cancels_asynchronously};
use self::function::{Function, Probes, Wanted};
use self::numbering::Numbering;
use crate::emit::{OldFrame, assemble};
use crate::error::Error;
use crate::folding::Folding;
use crate::fragment::Fragment;
use crate::optimize::function_order::{self, Weighed};
use crate::optimize::{call_targets, is_hot, weights};
use crate::plan::{Kind, Plan};
use crate::reach::Reach;
use crate::redirect::PlannedEdit;
use crate::runtime::Runtime;
use crate::{facts, regions};

/// Counters, and the code with their increments, are at most this many times as large as the original code.
const MOST_GROWTH: u64 = 12;
/// Without a profile any counter may be hot, so all are sharded or none. All are, up to this much code.
const MOST_SHARDED_CODE: u64 = 512 << 10;
/// The most functions that a thread takes at once.
const BATCH: usize = 32;

#[derive(Clone, Debug)]
pub struct Instrumentation {
    /// The file or directory that counts go to, as the machine that runs the program names it.
    pub counts_path: Vec<u8>,
    /// Makes the counts of threads exact, at several times the cost.
    pub atomic: bool,
    /// Whether threads or forked processes will run at once. If none, the program and the profile tell.
    pub is_concurrent: Option<bool>,
    /// For [`Description::name_suffixes`].
    pub name_suffixes: Vec<(Addr, String)>,
}

/// `profile` is as for [`optimize`](crate::optimize), and may be empty.
pub fn instrument(
    program: &Program,
    profile: &[Tallied],
    accuracy: Accuracy,
    options: &Instrumentation,
    controls: &Controls,
) -> Result<Plan, Error> {
    let is_movable = |id: &FunctionId| program.functions[*id].pin.is_none();
    let ran = profile.iter().filter_map(|counts| Some((program.function_starting_at(counts.shape.addr)?, counts)));
    let (ran, spawners) = (ran.filter(|it| is_movable(&it.0)).collect(), Spawners::of(program));
    let may_shard = !profile.is_empty() || program.code_size() <= MOST_SHARDED_CODE;
    let reach = Reach::new(program, program.code_size() * MOST_GROWTH + u64::from(may_shard) * Numbering::MOST_BYTES);
    let is_cancelled_anywhere = cancels_asynchronously(program);
    let mut planner = Planner {
        program,
        options,
        controls,
        reach,
        spawners,
        is_cancelled_anywhere,
        ran,
        numbering: Numbering::default(),
    };
    planner.numbering = planner.number(profile);

    let (goal, mut facts) = (
        weights::goal(program, profile, accuracy),
        facts::of(program, &Folding::default(), call_targets(program, profile.iter())),
    );
    facts.moved_pointers.clear();
    let candidates =
        planner.ran.par_iter().map(|(&id, &counts)| (id, goal.may_afford_a_frame(counts.tally.blocks[0]), counts));
    let callees = facts::callees(program, goal, &facts, candidates, |body, counts| {
        let function = planner.function(body.id);
        let is_likely = weights::likely_blocks(body, counts).into_iter().zip(&function.is_copied).map(|(a, &b)| a && b);
        planner.region(&function, &planner.probes(&function), &is_likely.collect::<Vec<_>>(), Some(counts))
    });
    let inlined = planner.counters_of(&callees);
    let context = Context { goal, facts: &facts, callees: &callees, controls };

    let others = program.function_ids().filter(|id| is_movable(id) && planner.numbering.first(*id).is_none());
    let ids = [planner.numbering.functions.clone(), others.collect()].concat();
    let functions: Vec<_> =
        ids.into_par_iter().with_max_len(BATCH).map(|id| planner.finish(&context, id, &inlined)).collect();
    let functions = functions.into_iter().collect::<Result<Vec<_>, _>>()?;
    let runtime = planner.runtime(&functions);

    let (mut hot, mut cold, mut edits, mut counters) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for function in functions {
        let first_counter = if planner.numbering.first(function.id).is_some() { 0 } else { counters };
        hot.extend(function.hot);
        cold.extend(function.cold.map(|fragment| Fragment { first_counter, ..fragment }));
        edits.extend(function.edits);
        counters += u64::from(function.counters);
    }
    let mut fragments = function_order::order(hot, controls);
    cold.sort_by_key(|fragment| fragment.function);
    fragments.append(&mut cold);
    let mut stats = Stats::default();
    stats.add("counters", counters);
    stats.add("sharded_counters", if planner.numbering.is_sharded { planner.numbering.hot.len() } else { 0 });
    Ok(Plan::new(program, controls, Kind::Instrumented(runtime.into()), fragments, edits, stats))
}

struct Planner<'a> {
    program: &'a Program<'a>,
    options: &'a Instrumentation,
    controls: &'a Controls,
    reach: Reach,
    spawners: Spawners,
    is_cancelled_anywhere: bool,
    ran: FxHashMap<FunctionId, &'a Tallied>,
    numbering: Numbering,
}

struct Instrumented {
    id: FunctionId,
    hot: Option<Weighed>,
    cold: Option<Fragment>,
    edits: Vec<PlannedEdit>,
    description: Vec<u8>,
    counters: u32,
    indirect_calls: usize,
}

/// By the address of a branch or a jump that may be inlined, its counters.
type InlinedCounters = FxHashMap<Addr, Vec<hotfold_ir::Counter>>;

impl<'a> Planner<'a> {
    fn function(&self, id: FunctionId) -> Function<'a> {
        Function::new(self.program, id, self.ran.get(&id).copied(), self.reach, &self.spawners)
    }

    fn number(&self, profile: &[Tallied]) -> Numbering {
        let program = self.program;
        let weigh = |(&id, counts): (&FunctionId, &&Tallied)| {
            let function = self.function(id);
            ((id, function.weights(&counts.tally)), function.spawned(&counts.tally))
        };
        let (mut weights, spawned): (Vec<_>, Vec<_>) = self.ran.par_iter().map(weigh).unzip();
        let suggested = || self.spawners.suggest_concurrency(program, profile, spawned.contains(&true));
        let is_sharded = !self.options.atomic && self.options.is_concurrent.unwrap_or_else(suggested);
        // In a small program the code that never ran is sharded too, since it may be hot next time.
        if is_sharded && program.code_size() <= MOST_SHARDED_CODE {
            let others =
                program.function_ids().filter(|id| program.functions[*id].pin.is_none() && !self.ran.contains_key(id));
            weights.par_extend(others.map(|id| (id, vec![0; self.function(id).scheme.counters.len()])));
            weights
                .iter_mut()
                .flat_map(|function| &mut function.1)
                .for_each(|weight| *weight = weight.saturating_add(1));
        }
        Numbering::new(weights, is_sharded)
    }

    fn probes(&self, function: &Function) -> Probes {
        let first = self.numbering.first(function.body.id);
        let trusts_liveness = !self.controls.plain.contains(&function.body.span.start);
        let style = |index| CounterStyle {
            atomic: self.options.atomic,
            sharded: trusts_liveness && first.is_some() && self.numbering.shards(index),
            ..CounterStyle::default()
        };
        let spawners = self.numbering.is_sharded.then_some(&self.spawners);
        function.probes(&Wanted {
            first: first.unwrap_or(0),
            style: &style,
            trusts_liveness,
            is_cancelled_anywhere: self.is_cancelled_anywhere,
            spawners,
        })
    }

    fn counters_of(&self, callees: &Callees) -> InlinedCounters {
        let functions: FxHashSet<_> = callees.keys().filter_map(|&addr| self.program.function_at(addr)).collect();
        let counters = functions.into_par_iter().map(|id| self.probes(&self.function(id)).in_passes);
        let counters: Vec<_> = counters.collect();
        let places = counters.iter().flat_map(|counters| counters.chunk_by(|left, right| left.at == right.at));
        places.map(|counters| (counters[0].at, counters.to_vec())).collect()
    }

    /// A copy of the chosen blocks, with the counters that go inside blocks.
    fn region(&self, function: &Function, probes: &Probes, chosen: &[bool], counts: Option<&Tallied>) -> Region {
        let (mut region, parts) = regions::of_blocks(self.program, &function.body, chosen);
        counts.into_iter().for_each(|counts| weights::weigh(&mut region, &function.body, &parts, counts));
        probes.insert(&mut region, &parts);
        // Only a function that ran is split or inlined, and so entered at blocks other than its arrivals.
        if !self.ran.contains_key(&function.body.id) {
            for parts in
                parts.iter().zip(&function.traits).filter_map(|(&parts, own)| parts.filter(|_| !own.is_arrival))
            {
                [parts.first, parts.last].into_iter().for_each(|part| region.blocks[part].is_entry = false);
            }
        }
        region
    }

    fn finish(&self, context: &Context, id: FunctionId, inlined: &InlinedCounters) -> Result<Instrumented, Malformed> {
        let (program, function, counts) = (self.program, self.function(id), self.ran.get(&id).copied());
        let (body, frame, probes) = (&function.body, OldFrame::read(program, id)?, self.probes(&function));
        let part = |is_hot: bool| {
            let ran = |block: usize| counts.is_some_and(|counts| counts.tally.blocks[block] > 0);
            let chosen: Vec<_> = (0..body.blocks.len()).map(|it| function.is_copied[it] && ran(it) == is_hot).collect();
            let mut region = self.region(&function, &probes, &chosen, counts.filter(|_| is_hot));
            regions::describe_lookups(program, body, &mut region);
            Some(region).filter(|region| !region.blocks.is_empty())
        };
        let assembled = |region: &mut Region| {
            regions::protect_pointers(program, body, region);
            assemble(program, region, frame.as_ref()).map(|assembled| assembled.fragment)
        };

        let hot = counts.and_then(|counts| Some((counts, part(true)?))).map(|(counts, mut region)| {
            if let Some(frame) = frame.as_ref().filter(|_| is_hot(context.goal, counts)) {
                regions::describe_frames(program, frame, &mut region);
            }
            hotfold_opt::run(&[CALL_PASSES], &mut region, context);
            add_inlined_counters(&mut region, inlined);
            hotfold_opt::run(&[COUNTING_PASSES, COUNTED_LAYOUT_PASSES], &mut region, context);
            assembled(&mut region).map(|fragment| Weighed::new(fragment, &region, counts))
        });
        let cold = part(false).map(|mut region| {
            let guesses = if context.goal.lacks_a_profile() { UNPROFILED_PASSES } else { &[] };
            hotfold_opt::run(&[COUNTING_PASSES, TABLE_PASSES, guesses], &mut region, context);
            assembled(&mut region).map(|fragment| Fragment { align: fragment.align.max(16), ..fragment })
        });
        let counters = &function.scheme.counters;
        Ok(Instrumented {
            id,
            hot: hot.transpose()?,
            cold: cold.transpose()?,
            edits: function.edits.clone(),
            description: Described::encode(&function.shape, &function.scheme),
            counters: counters.len() as u32,
            indirect_calls: counters.iter().filter(|counter| matches!(counter, Counter::Pace(_))).count(),
        })
    }

    fn runtime(&self, functions: &[Instrumented]) -> Runtime {
        let (program, options) = (self.program, self.options);
        let pinned = program.functions.iter().filter(|function| function.pin.is_some());
        let names = pinned.map(|function| (function.span.start, function.name));
        let names = names.chain(program.imports.iter().map(|import| (import.stub, import.name)));
        let described =
            functions.iter().map(|function| Described { counters: function.counters, encoded: &function.description });
        let description = Description {
            build_id: &program.image.identity(),
            base: program.image.span().start,
            other_names: names
                .filter_map(|(addr, name)| Some((addr, str::from_utf8(name).ok().filter(|name| !name.is_empty())?)))
                .collect(),
            functions: described.collect(),
            name_suffixes: options.name_suffixes.iter().map(|(addr, suffix)| (*addr, suffix.as_str())).collect(),
            hot: self.numbering.hot.clone(),
        };
        let indirect_calls = functions.iter().map(|function| function.indirect_calls).sum();
        let shards = if self.numbering.is_sharded { CounterStyle::SHARDS } else { 1 };
        Runtime::new(program.image, &description, indirect_calls, shards, &options.counts_path, options.atomic)
    }
}

/// An inlined branch ends its block, and an inlined jump through a pointer has become the origin of added instructions.
fn add_inlined_counters(region: &mut Region, inlined: &InlinedCounters) {
    let origins = region.blocks.iter().flat_map(|block| [block.origin, block.end]);
    let places = origins.filter(|origin| origin.frame.inlined_at.is_some()).map(|origin| origin.addr);
    region.counters.extend(places.filter_map(|addr| inlined.get(&addr)).flatten());
    region.counters.sort_unstable_by_key(|counter| (counter.at, counter.index));
    region.counters.dedup();
}
