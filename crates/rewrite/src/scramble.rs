//! A random layout, which turns any program with a test suite into a test of hotfold.

use hotfold_base::{Malformed, Random};
use hotfold_program::{FunctionId, Program};
use hotfold_records::EditKind;
use rayon::prelude::*;

use crate::draft::Draft;
use crate::emit::{OldFrame, Piece, assemble};
use crate::reach::Reach;
use crate::redirect::{PlannedEdit, Redirects};
use crate::{Error, Plan};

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
        let movable = program.function_ids().filter(|&id| program.functions[id].pin.is_none());
        let functions: Vec<_> = movable.map(|id| scramble(program, id, options)).collect();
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
        plan.stats.add("bytes.movable", movable_bytes);
        plan.stats.add("bytes.trapped", trapped);
        Ok(plan)
    }
}

fn scramble(program: &Program, id: FunctionId, options: Scramble) -> Result<Scrambled, Malformed> {
    let (body, frame) = (program.body(id), OldFrame::read(program, id)?);
    let mut random = Random::new(Random::new(options.seed).bits() ^ body.span.start.0);
    let is_copied: Vec<_> =
        body.blocks.iter().map(|block| block.is_certain && (options.trap_old || !random.one_in(8))).collect();
    let redirects = Redirects::plan(program, &body, &is_copied, Reach::new(program, program.code_size() * 2), false);
    let mut edits = redirects.edits();
    if options.trap_old {
        edits.extend(redirects.traps());
    }

    let (mut draft, _) = Draft::of_blocks(&body, &is_copied);
    for node in &mut draft.nodes {
        node.align = if random.one_in(16) { 16 } else { 1 };
        node.end.links_mut().for_each(|link| link.count = random.below(2) as u64);
    }
    // The entry stays in front, where the function's symbol can name it.
    let mut order: Vec<_> = draft.node_ids().collect();
    random.shuffle(order.get_mut(1..).unwrap_or_default());
    let (first, second) = order.split_at(if random.one_in(4) { random.below(order.len()) } else { 0 });
    let parts = [first, second].into_iter().filter(|part| !part.is_empty());
    let pieces = parts.map(|part| assemble(program, &draft, frame.as_ref(), part)).collect::<Result<_, _>>()?;

    let uncertain: u64 = body.blocks.iter().filter(|block| !block.is_certain).map(|block| block.span.len()).sum();
    let movable_bytes = body.span.len() - uncertain + u64::from(program.functions[id].spare_bytes);
    Ok(Scrambled { pieces, edits, movable_bytes })
}
