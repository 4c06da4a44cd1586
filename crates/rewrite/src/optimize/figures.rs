//! What the new layout is worth under the profile.

use hotfold_base::{Addr, Span};
use hotfold_ir::{Region, Terminator};
use hotfold_isa::Flow;
use hotfold_program::{BlockId, Body, Exit, FunctionId, Program};
use hotfold_records::{EdgeKind, Stats, Tallied};
use rustc_hash::FxHashMap;

use super::weights;
use crate::emit::Assembled;
use crate::redirect::OldBlock;

/// A taken branch is any jump that is executed, direct or not. Calls and returns are not branches.
#[derive(Clone, Debug, Default)]
pub(crate) struct Figures {
    pub instructions: u128,
    /// Those that run in a copy.
    pub covered: u128,
    pub instructions_after: u128,
    pub taken_before: u128,
    pub taken_after: u128,
    /// The redirects that are passed through.
    pub redirects: Vec<Span>,
}

impl std::ops::AddAssign for Figures {
    fn add_assign(&mut self, other: Self) {
        self.instructions += other.instructions;
        self.covered += other.covered;
        self.instructions_after += other.instructions_after;
        self.taken_before += other.taken_before;
        self.taken_after += other.taken_after;
        self.redirects.extend(other.redirects);
    }
}

pub(crate) fn totals(lists: Vec<Vec<(Addr, u64)>>) -> FxHashMap<Addr, u64> {
    let mut totals = FxHashMap::<Addr, u64>::default();
    for (addr, count) in lists.into_iter().flatten() {
        let total = totals.entry(addr).or_default();
        *total = total.saturating_add(count);
    }
    totals
}

/// The functions that a region enters without passing their old entry, with how often it does.
pub(crate) fn arrivals(program: &Program, region: &Region) -> Vec<(Addr, u64)> {
    let mut arrivals = weights::inlined(region);
    arrivals.retain(|&(addr, _)| program.function_starting_at(addr).is_some());
    arrivals.extend(region.blocks.iter().flat_map(|block| block.direct_exits()).filter(|&(_, count)| count > 0));
    arrivals
}

/// The same for a function whose calls stay as they are, without the cost of its region.
pub(crate) fn plain_arrivals(
    program: &Program,
    id: FunctionId,
    Tallied { shape, tally }: &Tallied,
) -> Vec<(Addr, u64)> {
    let direct = shape.calls.iter().filter(|site| site.callee.is_some() && program.functions[id].pin.is_none());
    direct.flat_map(|site| tally.callees(site.offset)).collect()
}

impl Figures {
    /// Adds the instructions and jumps of a region, and of the code that it was `assembled` into.
    pub fn add_copy(&mut self, program: &Program, region: &Region, assembled: &Assembled) {
        self.taken_after += assembled.taken;
        self.instructions_after += assembled.jumps;
        for block in &region.blocks {
            let branch = usize::from(matches!(block.terminator, Terminator::Branch { .. }));
            self.instructions_after += u128::from(block.count) * (block.instructions.len() + branch) as u128;
            let returns =
                block.instructions.last().and_then(|last| last.insn()).is_some_and(|last| last.flow == Flow::Return);
            let jumps_indirectly = block.terminator.edges().next().is_none() && !returns;
            let stub_jumps =
                block.direct_exits().filter(|&(to, _)| program.import_at(to).is_some()).map(|exit| u128::from(exit.1));
            self.taken_after += stub_jumps.sum::<u128>() + if jumps_indirectly { block.count.into() } else { 0 };
        }
    }

    /// The figures of one function, but for the jumps of its `region`. `arrivals` say how often control comes to the
    /// code for each address straight from another copy.
    pub fn of_old_code(
        program: &Program,
        body: &Body,
        counts: &Tallied,
        region: &Region,
        is_copied: &[bool],
        old_blocks: &[OldBlock],
        arrivals: &FxHashMap<Addr, u64>,
    ) -> Self {
        let Tallied { shape, tally } = counts;
        let mut from_inside = vec![0u64; body.blocks.len()];
        for (edge, &count) in shape.edges.iter().zip(&tally.edges) {
            let has_own_table =
                || !body.blocks[BlockId(edge.from)].span.select(&region.lookups, |it| it.load).is_empty();
            if is_copied[edge.from as usize] && (edge.kind != EdgeKind::Table || has_own_table()) {
                from_inside[edge.to as usize] = from_inside[edge.to as usize].saturating_add(count);
            }
        }
        let calls_imports = tally.calls.iter().filter(|(call, _)| program.import_at(call.1).is_some());
        let stub_jumps = calls_imports.map(|(_, &count)| u128::from(count)).sum();
        let taken_after = if is_copied.contains(&true) { 0 } else { stub_jumps };
        let mut figures = Self { taken_before: stub_jumps, taken_after, ..Self::default() };

        for (id, old) in body.block_ids().zip(old_blocks).filter(|(id, _)| tally.blocks[id.index()] > 0) {
            let (block, count) = (&body.blocks[id], tally.blocks[id.index()]);
            let from_copies =
                || from_inside[id.index()].saturating_add(arrivals.get(&block.span.start).copied().unwrap_or(0));
            let is_edited = || match id.0 {
                0 => program.is_only_virtual(block.span.start),
                _ => body.xrefs_in(block.span).iter().any(|xref| xref.kind.is_editable()),
            };
            let from_old_code = if old.is_reached && !is_edited() { count.saturating_sub(from_copies()) } else { 0 };
            let (in_copy, redirected) = match old.redirect {
                _ if !is_copied[id.index()] => (0, 0),
                Some(_) => (count, from_old_code),
                None => (count - from_old_code, 0),
            };
            let (instructions, taken) = (u128::from(shape.blocks[id.index()].instructions), taken(body, counts, id));
            figures += Self {
                instructions: u128::from(count) * instructions,
                covered: u128::from(in_copy) * instructions,
                instructions_after: u128::from(redirected)
                    + if is_copied[id.index()] { 0 } else { u128::from(count) * instructions },
                taken_before: taken.into(),
                taken_after: u128::from(redirected) + if is_copied[id.index()] { 0 } else { taken.into() },
                redirects: Vec::from_iter(old.redirect.filter(|_| redirected > 0)),
            };
        }
        figures
    }

    /// The figures of a function that gets no copy.
    pub fn left_alone(program: &Program, body: &Body, counts: &Tallied) -> Self {
        let (blocks, region) = (body.blocks.len(), crate::regions::empty(body));
        let old_blocks = vec![OldBlock::default(); blocks];
        Self::of_old_code(program, body, counts, &region, &vec![false; blocks], &old_blocks, &FxHashMap::default())
    }

    pub fn stats(&self) -> Stats {
        let mut stats = Stats::default();
        stats.add("coverage", format!("{:.6}", self.covered as f64 / self.instructions.max(1) as f64));
        stats.add("instructions.before", self.instructions);
        stats.add("instructions.after", self.instructions_after);
        stats.add("taken_branches.before", self.taken_before);
        stats.add("taken_branches.after", self.taken_after);
        stats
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
