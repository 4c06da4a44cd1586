//! What the new layout is worth under the profile.

use hotfold_base::{Addr, Span};
use hotfold_isa::Flow;
use hotfold_program::{BlockId, Body, Exit, FunctionId, Program};
use hotfold_records::{EdgeKind, Stats, Tallied};

use super::{Context, weights};
use crate::draft::{Draft, End, Node, NodeId, Step};
use crate::emit::Piece;
use crate::redirect::Fate;

/// A taken branch is any jump that is executed, direct or not. Calls and returns are not branches.
#[derive(Clone, Debug, Default)]
pub(super) struct Figures {
    pub instructions: u128,
    /// Those that run in a copy.
    pub covered: u128,
    pub instructions_after: u128,
    pub taken_before: u128,
    pub taken_after: u128,
    /// The redirects that are passed through.
    pub ramps: Vec<Span>,
}

impl std::ops::AddAssign for Figures {
    fn add_assign(&mut self, other: Self) {
        self.instructions += other.instructions;
        self.covered += other.covered;
        self.instructions_after += other.instructions_after;
        self.taken_before += other.taken_before;
        self.taken_after += other.taken_after;
        self.ramps.extend(other.ramps);
    }
}

/// The functions that a draft enters without passing their old entry, with how often it does.
pub(super) fn arrivals(program: &Program, draft: &Draft) -> Vec<(Addr, u64)> {
    let mut arrivals = weights::inlined(draft);
    arrivals.retain(|&(addr, _)| program.function_starting_at(addr).is_some());
    arrivals.extend(draft.nodes.iter().flat_map(Node::direct_exits).filter(|&(_, count)| count > 0));
    arrivals
}

/// The same for a function whose calls stay as they are, without the cost of its draft.
pub(super) fn plain_arrivals(
    program: &Program,
    id: FunctionId,
    Tallied { shape, tally }: &Tallied,
) -> Vec<(Addr, u64)> {
    let direct = shape.calls.iter().filter(|site| site.callee.is_some() && program.functions[id].pin.is_none());
    direct.flat_map(|site| tally.callees(site.offset)).collect()
}

impl Figures {
    /// Adds the jumps of the nodes in `order`, which were assembled into `piece`.
    pub fn add_copy(&mut self, program: &Program, draft: &Draft, order: &[NodeId], piece: &Piece) {
        self.taken_after += piece.taken;
        self.instructions_after += piece.jumps;
        for node in order.iter().map(|&id| &draft.nodes[id]) {
            let steps = node.steps.iter().map(|step| if let Step::Copy(insns) = step { insns.len() } else { 1 });
            let branch = usize::from(matches!(node.end, End::Branch { .. } | End::Guard { .. }));
            self.instructions_after += u128::from(node.count) * (steps.sum::<usize>() + branch) as u128;
            let jumps_indirectly =
                matches!(node.end, End::Leaves) && node.copied().last().is_none_or(|last| last.flow != Flow::Return);
            let stub_jumps =
                node.direct_exits().filter(|&(to, _)| program.import_at(to).is_some()).map(|exit| u128::from(exit.1));
            self.taken_after += stub_jumps.sum::<u128>() + if jumps_indirectly { node.count.into() } else { 0 };
        }
    }

    /// The figures of one function, but for the jumps of its copy.
    pub fn of_old_code(context: &Context, body: &Body, counts: &Tallied, is_copied: &[bool], fates: &[Fate]) -> Self {
        let Tallied { shape, tally } = counts;
        let mut from_inside = vec![0u64; body.blocks.len()];
        for (edge, &count) in shape.edges.iter().zip(&tally.edges) {
            let has_own_table = || !context.program.lookups_in(body.blocks[BlockId(edge.from)].span).is_empty();
            if is_copied[edge.from as usize] && (edge.kind != EdgeKind::Table || has_own_table()) {
                from_inside[edge.to as usize] = from_inside[edge.to as usize].saturating_add(count);
            }
        }
        let calls_imports = tally.calls.iter().filter(|(call, _)| context.program.import_at(call.1).is_some());
        let stub_jumps = calls_imports.map(|(_, &count)| u128::from(count)).sum();
        let taken_after = if is_copied.contains(&true) { 0 } else { stub_jumps };
        let mut figures = Self { taken_before: stub_jumps, taken_after, ..Self::default() };

        for (id, fate) in body.block_ids().zip(fates).filter(|(id, _)| tally.blocks[id.index()] > 0) {
            let (block, count) = (&body.blocks[id], tally.blocks[id.index()]);
            let from_copies = || {
                from_inside[id.index()].saturating_add(context.arrivals.get(&block.span.start).copied().unwrap_or(0))
            };
            let is_edited = || match id.0 {
                0 => context.program.is_only_virtual(block.span.start),
                _ => body.mentions_in(block.span).iter().any(|mention| mention.kind.is_editable()),
            };
            let from_old_code = if fate.is_reached && !is_edited() { count.saturating_sub(from_copies()) } else { 0 };
            let (in_copy, over_ramp) = match fate.ramp {
                _ if !is_copied[id.index()] => (0, 0),
                Some(_) => (count, from_old_code),
                None => (count - from_old_code, 0),
            };
            let (instructions, taken) = (u128::from(shape.blocks[id.index()].instructions), taken(body, counts, id));
            figures += Self {
                instructions: u128::from(count) * instructions,
                covered: u128::from(in_copy) * instructions,
                instructions_after: u128::from(over_ramp)
                    + if is_copied[id.index()] { 0 } else { u128::from(count) * instructions },
                taken_before: taken.into(),
                taken_after: u128::from(over_ramp) + if is_copied[id.index()] { 0 } else { taken.into() },
                ramps: Vec::from_iter(fate.ramp.filter(|_| over_ramp > 0)),
            };
        }
        figures
    }

    /// The figures of a function that gets no copy.
    pub fn left_alone(context: &Context, body: &Body, counts: &Tallied) -> Self {
        let blocks = body.blocks.len();
        Self::of_old_code(context, body, counts, &vec![false; blocks], &vec![Fate::default(); blocks])
    }

    pub fn record(&self, stats: &mut Stats) {
        stats.add("coverage", format!("{:.6}", self.covered as f64 / self.instructions.max(1) as f64));
        stats.add("instructions.before", self.instructions);
        stats.add("instructions.after", self.instructions_after);
        stats.add("taken_branches.before", self.taken_before);
        stats.add("taken_branches.after", self.taken_after);
    }
}

/// How often the original's block ends by jumping.
fn taken(body: &Body, counts: &Tallied, id: BlockId) -> u64 {
    let count = counts.tally.blocks[id.index()];
    match body.blocks[id].exit {
        Exit::Jump(_) | Exit::Branch(_) => {
            let [falls, jumps] = weights::falls_and_jumps(counts, id);
            jumps.unwrap_or(count.saturating_sub(falls.unwrap_or(0)))
        }
        Exit::Indirect => count,
        Exit::Fall | Exit::Return | Exit::Stop => 0,
    }
}
