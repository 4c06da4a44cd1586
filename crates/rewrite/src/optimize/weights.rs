//! The profile's counts, on the blocks of a region.

use hotfold_base::Addr;
use hotfold_ir::{Block, Edge, Region, Terminator};
use hotfold_opt::{Accuracy, Goal, RAREST_INLINED};
use hotfold_program::{BlockId, Body, Exit, Program};
use hotfold_records::{EdgeKind, Tallied};

use crate::regions::{self, Parts};

pub(crate) fn goal(program: &Program, profile: &[Tallied], accuracy: Accuracy) -> Goal {
    let executed = profile.iter().map(|function| function.tally.weight(&function.shape) as f64).sum();
    Goal::Speed { executed, code_size: program.code_size(), accuracy }
}

/// The counts of the edges by which `block` falls through and jumps, if it has them within its function.
pub(super) fn falls_and_jumps(Tallied { shape, tally }: &Tallied, block: BlockId) -> [Option<u64>; 2] {
    let edges = shape.edges_from(block.0);
    let along = |kind| edges.clone().find(|&edge| shape.edges[edge].kind == kind).map(|edge| tally.edges[edge]);
    [EdgeKind::FallThrough, EdgeKind::Taken].map(along)
}

/// For each block, whether it runs often enough to be worth inlining.
pub(crate) fn likely_blocks(body: &Body, Tallied { tally, .. }: &Tallied) -> Vec<bool> {
    body.blocks
        .iter()
        .zip(&tally.blocks)
        .map(|(block, &count)| block.is_certain && count > tally.blocks[0] / RAREST_INLINED)
        .collect()
}

/// A plain copy of the chosen blocks, with their counts.
pub(super) fn region(program: &Program, body: &Body, is_copied: &[bool], counts: &Tallied) -> Region {
    let (mut region, parts) = regions::of_blocks(program, body, is_copied);
    weigh(&mut region, body, &parts, counts);
    region
}

pub(crate) fn weigh(region: &mut Region, body: &Body, parts: &[Option<Parts>], counts: &Tallied) {
    let Tallied { shape, tally } = counts;
    for (id, Parts { first, last }) in body.block_ids().filter_map(|id| Some((id, parts[id.index()]?))) {
        let (count, [falls, jumps]) = (tally.blocks[id.index()], falls_and_jumps(counts, id));
        if first != last {
            region.blocks[first].count = count;
            region.blocks[first].terminator.edges_mut().for_each(|edge| edge.count = count);
        }
        region.blocks[last].count = count;
        match &mut region.blocks[last].terminator {
            Terminator::Jump(edge) if body.blocks[id].exit != Exit::Stop => {
                edge.count = falls.or(jumps).unwrap_or(count)
            }
            Terminator::Branch { taken, next, .. } => {
                next.count = falls.unwrap_or(count.saturating_sub(jumps.unwrap_or(0)));
                taken.count = jumps.unwrap_or(count.saturating_sub(next.count));
            }
            Terminator::Switch(cases) => {
                let case =
                    |edge: usize| Some(Edge::to_block(parts[shape.edges[edge].to as usize]?.first, tally.edges[edge]));
                cases.extend(shape.edges_from(id.0).filter_map(case));
            }
            Terminator::Jump(_) | Terminator::Leave => {}
        }
    }
}

/// The blocks of callees that are inlined in a region, with their counts there.
pub(super) fn inlined(region: &Region) -> Vec<(Addr, u64)> {
    // A side exit or a test of a pointer is one added instruction, and copies no block.
    let is_added = |block: &Block| matches!(&block.instructions[..], [only] if only.original().is_none());
    let blocks = region.blocks.iter().filter(|block| block.origin.frame.inlined_at.is_some() && !is_added(block));
    blocks.map(|block| (block.origin.addr, block.count)).collect()
}
