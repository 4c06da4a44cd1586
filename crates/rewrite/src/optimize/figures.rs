//! What the new layout is worth under the profile.

use hotfold_program::{BlockId, Body, Exit};
use hotfold_records::{EdgeKind, Stats, Tallied};

use super::Context;
use crate::redirect::Fate;

/// A taken branch is any jump that is executed, direct or not. Calls and returns are not branches.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Figures {
    pub instructions: u128,
    /// Those that run in a copy.
    pub covered: u128,
    pub taken_before: u128,
    pub taken_after: u128,
}

impl std::ops::AddAssign for Figures {
    fn add_assign(&mut self, other: Self) {
        self.instructions += other.instructions;
        self.covered += other.covered;
        self.taken_before += other.taken_before;
        self.taken_after += other.taken_after;
    }
}

impl Figures {
    /// The figures of one function, but for the direct jumps and branches of its copy.
    pub fn outside_the_piece(
        context: &Context,
        body: &Body,
        counts: &Tallied,
        is_copied: &[bool],
        fates: &[Fate],
    ) -> Self {
        let Tallied { shape, tally } = counts;
        let mut from_inside = vec![0u64; body.blocks.len()];
        for (edge, &count) in shape.edges.iter().zip(&tally.edges) {
            let has_own_table = || !context.program.lookups_in(body.blocks[BlockId(edge.from)].span).is_empty();
            if is_copied[edge.from as usize] && (edge.kind != EdgeKind::Table || has_own_table()) {
                from_inside[edge.to as usize] = from_inside[edge.to as usize].saturating_add(count);
            }
        }
        let calls_imports = tally.calls.iter().filter(|(call, _)| context.program.import_at(call.1).is_some());
        let stub_jumps: u128 = calls_imports.map(|(_, &count)| u128::from(count)).sum();
        let mut figures = Self { taken_before: stub_jumps, taken_after: stub_jumps, ..Self::default() };

        for (id, fate) in body.block_ids().zip(fates) {
            let (block, count) = (&body.blocks[id], tally.blocks[id.index()]);
            let from_copies = from_inside[id.index()]
                .saturating_add(context.direct_arrivals.get(&block.span.start).copied().unwrap_or(0));
            let is_edited =
                || id.0 > 0 && body.mentions_in(block.span).iter().any(|mention| mention.kind.is_editable());
            let from_old_code = if fate.is_reached && !is_edited() { count.saturating_sub(from_copies) } else { 0 };
            let (in_copy, over_ramp) = match fate.ramp {
                _ if !is_copied[id.index()] => (0, 0),
                Some(_) => (count, from_old_code),
                None => (count - from_old_code, 0),
            };
            let (instructions, taken) = (u128::from(shape.blocks[id.index()].instructions), taken(body, counts, id));
            let is_unchanged = !is_copied[id.index()] || block.exit == Exit::Indirect;
            figures += Self {
                instructions: u128::from(count) * instructions,
                covered: u128::from(in_copy) * instructions,
                taken_before: taken.into(),
                taken_after: u128::from(over_ramp) + if is_unchanged { taken.into() } else { 0 },
            };
        }
        figures
    }

    pub fn record(&self, stats: &mut Stats) {
        stats.add("coverage", format!("{:.6}", self.covered as f64 / self.instructions.max(1) as f64));
        stats.add("taken_branches.before", self.taken_before);
        stats.add("taken_branches.after", self.taken_after);
    }
}

/// How often the original's block ends by jumping.
fn taken(body: &Body, Tallied { shape, tally }: &Tallied, id: BlockId) -> u64 {
    let along =
        |kind| shape.edges_from(id.0).find(|&edge| shape.edges[edge].kind == kind).map(|edge| tally.edges[edge]);
    let count = tally.blocks[id.index()];
    match body.blocks[id].exit {
        Exit::Jump(_) | Exit::Branch(_) => {
            along(EdgeKind::Taken).unwrap_or(count.saturating_sub(along(EdgeKind::FallThrough).unwrap_or(0)))
        }
        Exit::Indirect => count,
        Exit::Fall | Exit::Return | Exit::Stop => 0,
    }
}
