//! A random layout, which turns any program with a test suite into a test of hotfold.

use hotfold_base::{Malformed, Random};
use hotfold_isa::Flow;
use hotfold_program::{Body, Function, FunctionId, Program};
use hotfold_records::EditKind;
use rayon::prelude::*;

use crate::draft::{Draft, Node};
use crate::duplicate::straighten;
use crate::emit::{OldFrame, Piece, assemble};
use crate::inline::Inliner;
use crate::reach::Reach;
use crate::redirect::{PlannedEdit, Redirects};
use crate::twins::Twins;
use crate::{Error, Plan, retarget};

/// Large enough to be shared out among the paths of a callee.
const SOME_COUNT: u64 = 1 << 16;

/// A larger function is shuffled in parts. Otherwise every later step would miss the cache at each of its nodes.
const MOST_SHUFFLED: usize = 1 << 14;

#[derive(Clone, Copy, Debug)]
pub struct Scramble {
    pub seed: u64,
    /// Leaves no block at home, and fills the old bytes that should now be unreachable with traps.
    pub trap_old: bool,
}

struct Scrambled {
    pieces: Vec<Piece>,
    edits: Vec<PlannedEdit>,
    movable_bytes: u64,
}

impl Plan {
    pub fn scramble(program: &Program, options: Scramble) -> Result<Self, Error> {
        let inliner = inliner(program, options.seed);
        let twins = Twins::new(program, program.twins((0..program.functions.len()).map(FunctionId::new)));
        let is_copied = |function: &Function| function.pin.is_none() && !twins.is_sharer(function.span.start);
        let copied = program.function_ids().filter(|&id| is_copied(&program.functions[id]));
        let functions: Vec<_> = copied.map(|id| scramble(program, &inliner, &twins, id, options)).collect();
        let (mut pieces, mut edits, mut movable_bytes) = (Vec::new(), Vec::new(), 0);
        for function in functions {
            let function = function?;
            pieces.extend(function.pieces);
            edits.extend(function.edits);
            movable_bytes += function.movable_bytes;
        }
        Random::new(options.seed).shuffle(&mut pieces);

        let trapped: u64 = edits.iter().filter(|edit| edit.kind == EditKind::Trap).map(|edit| edit.span.len()).sum();
        let mut plan = Self::new(program, "scrambled", pieces, edits);
        plan.stats.add("seed", options.seed);
        plan.stats.add("bytes.padding", program.padding);
        plan.stats.add("bytes.movable", movable_bytes);
        plan.stats.add("bytes.trapped", trapped);
        Ok(plan)
    }
}

/// Inlines wherever it can, and half of the callees with their frames. It tests a pointer for its first value, where that
/// can be seen, and so tests often succeed.
fn inliner<'p>(program: &'p Program<'p>, seed: u64) -> Inliner<'p> {
    let guesses = program.function_ids().filter(|&id| program.functions[id].pin.is_none()).flat_map_iter(|id| {
        let insns = program.decode(program.functions[id].span).into_iter();
        insns.filter(|insn| matches!(insn.flow, Flow::IndirectCall | Flow::IndirectJump)).map(move |insn| {
            let first = program.pointer_at(insn.target).filter(|&first| program.function_starting_at(first).is_some());
            (insn.addr, vec![(first.unwrap_or(program.functions[id].span.start), 0.75)])
        })
    });
    let mut inliner = Inliner::new(program, guesses.collect(), 0.0);
    let with_frame = |_: &Inliner, id: FunctionId, (): &()| Random::new(seed ^ u64::from(id.0) << 32).one_in(2);
    inliner.learn(program.function_ids().map(|id| (id, ())), with_frame, |body, block, ()| {
        let mut node = Node { count: SOME_COUNT, ..Node::copy(body, block, 0) };
        node.end.links_mut().for_each(|link| link.count = SOME_COUNT / 8);
        Some(node)
    });
    inliner
}

fn scramble(
    program: &Program,
    inliner: &Inliner,
    twins: &Twins,
    id: FunctionId,
    options: Scramble,
) -> Result<Scrambled, Malformed> {
    let (body, frame) = (program.body(id), OldFrame::read(program, id)?);
    let mut random = Random::new(Random::new(options.seed).bits() ^ body.span.start.0);
    let is_copied: Vec<_> =
        body.blocks.iter().map(|block| block.is_certain && (options.trap_old || !random.one_in(8))).collect();
    let reach = Reach::new(program, program.code_size() * 2);
    let edits_of = |body: &Body| {
        let redirects = Redirects::plan(program, body, &is_copied, reach, false);
        let mut edits = redirects.edits_and_slots();
        edits.extend(if options.trap_old { redirects.traps() } else { Vec::new() });
        edits
    };
    let mut edits = edits_of(&body);
    edits.extend(twins.sharers_of(id).iter().flat_map(|&sharer| edits_of(&program.body(sharer))));

    let at_home = body.block_ids().filter(|block| !is_copied[block.index()] && random.one_in(2));
    edits.extend(
        at_home.flat_map(|block| retarget::edits(program, &body, block, reach, |to| program.function_at(to).is_some())),
    );

    let (mut draft, _) = Draft::of_blocks(&body, &is_copied);
    for node in &mut draft.nodes {
        node.align = if random.one_in(16) { 16 } else { 1 };
        node.count = if random.one_in(4) { SOME_COUNT } else { 0 };
        node.end.links_mut().for_each(|link| link.count = random.below(2) as u64);
    }
    let origins = inliner.shorten_calls(&mut draft);
    // The entry stays in front, where the function's symbol can name it.
    let mut order: Vec<_> = draft.node_ids().collect();
    order.get_mut(1..).unwrap_or_default().chunks_mut(MOST_SHUFFLED).for_each(|nodes| random.shuffle(nodes));
    let splits = random.one_in(4);
    let is_apart: Vec<_> = draft.node_ids().map(|node| splits && node.0 > 0 && random.one_in(2)).collect();
    let parts: (Vec<_>, Vec<_>) = order.into_iter().partition(|node| is_apart[origins[node.index()].index()]);
    let mut pieces = Vec::new();
    for mut part in <[_; 2]>::from(parts).into_iter().filter(|part| !part.is_empty()) {
        if program.may_duplicate(body.span) {
            part = straighten(&mut draft, &part, |_, _| f64::from(random.one_in(8)));
        }
        let mut piece = assemble(program, &draft, frame.as_ref(), &part)?;
        twins.share(program, id, &mut piece);
        pieces.push(piece);
    }

    let uncertain: u64 = body.blocks.iter().filter(|block| !block.is_certain).map(|block| block.span.len()).sum();
    let movable_bytes = (body.span.len() - uncertain) * (1 + twins.sharers_of(id).len() as u64);
    Ok(Scrambled { pieces, edits, movable_bytes })
}
