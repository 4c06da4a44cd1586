//! Copies of the blocks that ran, in the order in which they run.

mod arrange;
mod figures;
mod function_order;

use hotfold_base::{Addr, Malformed};
use hotfold_program::{Body, Exit, Program};
use hotfold_records::{EdgeKind, Tallied};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use self::figures::Figures;
use crate::draft::{BlockNodes, Draft, End};
use crate::emit::{OldFrame, Piece, assemble};
use crate::reach::Reach;
use crate::redirect::{PlannedEdit, Redirects};
use crate::{Error, Plan};

/// What planning one function needs to know of the others.
struct Context<'a> {
    program: &'a Program<'a>,
    reach: Reach,
    /// How often copies call or jump straight to each address.
    direct_arrivals: FxHashMap<Addr, u64>,
}

#[derive(Default)]
struct Optimized {
    piece: Option<Piece>,
    edits: Vec<PlannedEdit>,
    figures: Figures,
}

impl Plan {
    /// The shapes in `profile` must be those that `program` gives, sorted by address. The counts may be anything.
    pub fn optimize(program: &Program, profile: &[Tallied]) -> Result<Self, Error> {
        let reach = Reach::new(program, profile.iter().map(|function| u64::from(function.shape.size) * 2).sum());
        let context = Context { program, reach, direct_arrivals: direct_arrivals(program, profile) };
        let functions: Vec<_> = profile.par_iter().map(|function| optimize(&context, function)).collect();
        let (mut pieces, mut edits, mut figures) = (Vec::new(), Vec::new(), Figures::default());
        for (function, counts) in functions.into_iter().zip(profile) {
            let function = function?;
            pieces.extend(function.piece.map(|piece| (piece, counts)));
            edits.extend(function.edits);
            figures += function.figures;
        }
        let mut plan = Self::new(program, "optimized", function_order::order(program, pieces), edits);
        figures.record(&mut plan.stats);
        Ok(plan)
    }
}

fn direct_arrivals(program: &Program, profile: &[Tallied]) -> FxHashMap<Addr, u64> {
    let mut arrivals = FxHashMap::<Addr, u64>::default();
    let is_movable = |addr| program.function_at(addr).is_some_and(|id| program.functions[id].pin.is_none());
    for Tallied { shape, tally } in profile.iter().filter(|function| is_movable(function.shape.addr)) {
        for (callee, count) in
            shape.calls.iter().filter(|site| site.callee.is_some()).flat_map(|site| tally.callees(site.offset))
        {
            let sum = arrivals.entry(callee).or_default();
            *sum = sum.saturating_add(count);
        }
    }
    arrivals
}

fn optimize(context: &Context, counts: &Tallied) -> Result<Optimized, Malformed> {
    let program = context.program;
    let Some(id) = program.function_starting_at(counts.shape.addr) else { return Ok(Optimized::default()) };
    let (body, is_movable) = (program.body(id), program.functions[id].pin.is_none());
    let is_copied: Vec<_> = body
        .blocks
        .iter()
        .zip(&counts.tally.blocks)
        .map(|(block, &count)| is_movable && block.is_certain && count > 0)
        .collect();
    let redirects = Redirects::plan(program, &body, &is_copied, context.reach, true);
    let mut figures = Figures::outside_the_piece(context, &body, counts, &is_copied, &redirects.fates);
    if !is_copied.contains(&true) {
        return Ok(Optimized { figures, ..Optimized::default() });
    }

    let (mut draft, nodes) = Draft::of_blocks(&body, &is_copied);
    let table_edges = weigh(&mut draft, &nodes, &body, counts);
    let order = arrange::arrange(&mut draft, table_edges);
    let piece = assemble(program, &draft, OldFrame::read(program, id)?.as_ref(), &order)?;
    figures.taken_after += piece.taken;
    Ok(Optimized { piece: Some(piece), edits: redirects.edits(), figures })
}

/// Puts the counts on the nodes and their links, and returns the edges of switches, which have no link.
fn weigh(draft: &mut Draft, nodes: &[Option<BlockNodes>], body: &Body, counts: &Tallied) -> Vec<hotfold_layout::Edge> {
    let (Tallied { shape, tally }, mut table_edges) = (counts, Vec::new());
    for (block, BlockNodes { first, last }) in body.block_ids().filter_map(|block| Some((block, nodes[block.index()]?)))
    {
        let count = tally.blocks[block.index()];
        let along =
            |kind| shape.edges_from(block.0).find(|&edge| shape.edges[edge].kind == kind).map(|edge| tally.edges[edge]);
        for node in [first, last] {
            draft.nodes[node].count = count;
            draft.nodes[node].end.links_mut().for_each(|link| link.count = count);
        }
        let (falls, jumps) = (along(EdgeKind::FallThrough), along(EdgeKind::Taken));
        match &mut draft.nodes[last].end {
            End::Goto { link, .. } if body.blocks[block].exit == Exit::Stop => link.count = 0,
            End::Goto { link, .. } => link.count = falls.or(jumps).unwrap_or(count),
            End::Branch { taken, next, .. } => {
                next.count = falls.unwrap_or(count.saturating_sub(jumps.unwrap_or(0)));
                taken.count = jumps.unwrap_or(count.saturating_sub(next.count));
            }
            End::Leaves => table_edges.extend(shape.edges_from(block.0).filter_map(|edge| {
                let to = nodes[shape.edges[edge].to as usize]?.first.0;
                Some(hotfold_layout::Edge { from: last.0, to, count: tally.edges[edge], can_fall_through: false })
            })),
        }
    }
    table_edges
}
