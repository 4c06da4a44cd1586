//! Aligns the entry of a hot function, and the head of a hot loop that is seldom fallen into: the padding before a loop
//! runs each time that it is.

use hotfold_ir::Region;

use super::order_blocks::edges;
use crate::context::Context;
use crate::tuning::TUNING;

pub(super) fn run(region: &mut Region, context: &Context) {
    let wanted = match context.random(region.function.end) {
        Some(mut random) => region.blocks.iter().map(|_| if random.one_in(16) { 16 } else { 1 }).collect(),
        None => alignments(region, context),
    };
    for (block, align) in region.blocks.iter_mut().zip(wanted).filter(|it| context.allows(it.0.origin.outermost())) {
        block.align = block.align.max(align);
    }
}

fn alignments(region: &Region, context: &Context) -> Vec<u8> {
    let (mut looped, mut fallen) = (vec![0u64; region.blocks.len()], vec![0u64; region.blocks.len()]);
    for edge in edges(region).into_iter().filter(|edge| edge.to <= edge.from + 1) {
        let sum = if edge.to <= edge.from { &mut looped[edge.to as usize] } else { &mut fallen[edge.to as usize] };
        *sum = sum.saturating_add(edge.count);
    }
    let least_trips = context.goal.per_instruction(TUNING.aligned_trips).max(1.0);
    let is_hot_loop =
        |(trips, entries): (u64, u64)| trips as f64 >= least_trips && trips / TUNING.trips_per_entry >= entries;
    let mut alignments: Vec<_> =
        looped.into_iter().zip(fallen).map(|counts| if is_hot_loop(counts) { TUNING.loop_align } else { 1 }).collect();
    if region.blocks[0].count as f64 >= context.goal.per_instruction(TUNING.aligned_entries) {
        alignments[0] = alignments[0].max(TUNING.entry_align);
    }
    alignments
}
