//! A random layout, which turns any program with a test suite into a test of hotfold.

use hotfold_base::{Addr, Malformed, Random};
use hotfold_ir::Region;
use hotfold_isa::Flow;
use hotfold_opt::{CALL_PASSES, Context, Controls, Goal, LAYOUT_PASSES, Targets};
use hotfold_program::{Body, Function, FunctionId, Program};
use hotfold_records::{EditKind, Stats};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::emit::{OldFrame, assemble};
use crate::error::Error;
use crate::folding::Folding;
use crate::fragment::Fragment;
use crate::plan::{Kind, Plan};
use crate::reach::Reach;
use crate::redirect::{PlannedEdit, Redirects};
use crate::{facts, mobility, regions, retarget};

/// Large enough to be shared out among the paths of a callee.
const SOME_COUNT: u64 = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub struct Scramble {
    pub seed: u64,
    /// Leaves no block at home, and fills the old bytes that should now be unreachable with traps.
    pub trap_old: bool,
}

struct Scrambled {
    fragments: Vec<Fragment>,
    edits: Vec<PlannedEdit>,
    movable_bytes: u64,
}

/// Inlines wherever it can, and half of the callees with their frames.
pub fn scramble(program: &Program, options: Scramble, controls: &Controls) -> Result<Plan, Error> {
    let folding = Folding::new(program, controls, (0..program.functions.len()).map(FunctionId::new), |id| id);
    let facts = facts::of(program, &folding, guessed_targets(program));
    let candidates =
        program.function_ids().map(|id| (id, Random::new(options.seed ^ u64::from(id.0) << 32).one_in(2), ()));
    let goal = Goal::Scramble { seed: options.seed };
    let callees = facts::callees(program, goal, &facts, candidates, |body, ()| evenly_weighed(program, body));
    let context = Context { goal, facts: &facts, callees: &callees, controls };

    let is_copied = |function: &Function| function.pin.is_none() && !folding.is_folded(function.span.start);
    let copied = program.function_ids().filter(|&id| is_copied(&program.functions[id]));
    let functions: Vec<_> = copied.map(|id| scramble_function(program, &context, &folding, id, options)).collect();
    let (mut fragments, mut edits, mut movable_bytes) = (Vec::new(), Vec::new(), 0);
    for function in functions {
        let function = function?;
        fragments.extend(function.fragments);
        edits.extend(function.edits);
        movable_bytes += function.movable_bytes;
    }
    Random::new(options.seed).shuffle(&mut fragments);

    let trapped: u64 = edits.iter().filter(|edit| edit.kind == EditKind::Trap).map(|edit| edit.span.len()).sum();
    let mut stats = Stats::default();
    stats.add("seed", options.seed);
    stats.add("bytes.padding", program.padding);
    stats.add("bytes.movable", movable_bytes);
    stats.add("bytes.trapped", trapped);
    Ok(Plan::new(program, controls, Kind::Scrambled, fragments, edits, stats))
}

/// For each indirect call or jump, the first value of its pointer where that can be seen. So tests often succeed.
fn guessed_targets(program: &Program) -> FxHashMap<Addr, Targets> {
    let guesses = program.functions.par_iter().filter(|function| function.pin.is_none()).flat_map_iter(|function| {
        let insns = program.decode(function.span).into_iter();
        insns.filter(|insn| matches!(insn.flow, Flow::IndirectCall | Flow::IndirectJump)).map(move |insn| {
            let first = program.pointer_at(insn.target).filter(|&first| program.function_starting_at(first).is_some());
            (insn.addr, vec![(first.unwrap_or(function.span.start), 0.75)])
        })
    });
    guesses.collect()
}

fn evenly_weighed(program: &Program, body: &Body) -> Region {
    let is_certain: Vec<_> = body.blocks.iter().map(|block| block.is_certain).collect();
    let (mut region, _) = regions::of_blocks(program, body, &is_certain);
    for block in &mut region.blocks {
        block.count = SOME_COUNT;
        block.terminator.edges_mut().for_each(|edge| edge.count = SOME_COUNT / 8);
    }
    region
}

fn scramble_function(
    program: &Program,
    context: &Context,
    folding: &Folding,
    id: FunctionId,
    options: Scramble,
) -> Result<Scrambled, Malformed> {
    let (body, frame) = (program.body(id), OldFrame::read(program, id)?);
    let (mut random, reach) = (
        Random::new(options.seed ^ Random::new(body.span.start.0).bits()),
        Reach::new(program, program.code_size() * 2),
    );
    let wanted = body.blocks.iter().map(|_| options.trap_old || !random.one_in(8));
    let is_copied = Redirects::copyable(program, &body, wanted, reach, false);
    let edits_of = |other: &Body| {
        let redirects = Redirects::plan(program, other, &is_copied, reach, false);
        let slots = if other.id == id { redirects.virtual_slots() } else { Vec::new() };
        [redirects.edits(), slots, if options.trap_old { redirects.traps() } else { Vec::new() }].concat()
    };
    let mut edits = edits_of(&body);
    edits.extend(folding.folded_into(id).iter().flat_map(|&folded| edits_of(&program.body(folded))));
    let at_home = body.block_ids().filter(|block| !is_copied[block.index()] && random.one_in(2));
    let retargeted = at_home.filter(|_| context.controls.is_enabled(retarget::NAME));
    edits.extend(
        retargeted
            .flat_map(|block| retarget::edits(program, &body, block, reach, |to| program.function_at(to).is_some())),
    );

    // Some functions get two regions. The entry stays in front of the first, where the function's symbol can name it.
    let splits = random.one_in(4);
    let is_apart: Vec<_> = body.block_ids().map(|block| splits && block.0 > 0 && random.one_in(2)).collect();
    let mut fragments = Vec::new();
    for side in [false, true] {
        let chosen: Vec<_> =
            is_copied.iter().zip(&is_apart).map(|(&is_copied, &is_apart)| is_copied && is_apart == side).collect();
        if chosen.contains(&true) {
            let region = scrambled_region(program, context, &body, frame.as_ref(), &chosen, &mut random);
            let mut fragment = assemble(program, &region, frame.as_ref())?.fragment;
            folding.add_entries(program, id, &mut fragment);
            fragments.push(fragment);
        }
    }

    let uncertain: u64 = body.blocks.iter().filter(|block| !block.is_certain).map(|block| block.span.len()).sum();
    let movable_bytes = (body.span.len() - uncertain) * (1 + folding.folded_into(id).len() as u64);
    Ok(Scrambled { fragments, edits, movable_bytes })
}

fn scrambled_region(
    program: &Program,
    context: &Context,
    body: &Body,
    frame: Option<&OldFrame>,
    chosen: &[bool],
    random: &mut Random,
) -> Region {
    let (mut region, _) = regions::of_blocks(program, body, chosen);
    for block in &mut region.blocks {
        block.count = if random.one_in(4) { SOME_COUNT } else { 0 };
        block.terminator.edges_mut().for_each(|edge| edge.count = random.below(2) as u64);
    }
    if let Some(frame) = frame {
        regions::describe_frames(program, frame, &mut region);
        mobility::describe(program, context.goal, body, frame, &mut region);
    }
    regions::describe_lookups(program, body, &mut region);
    hotfold_opt::run(&[CALL_PASSES, LAYOUT_PASSES], &mut region, context);
    regions::protect_pointers(program, body, &mut region);
    region
}
