//! What the new layout is worth under the profile.

use hotfold_base::{Addr, Span};
use hotfold_ir::{Instruction, Op, Region, Terminator};
use hotfold_isa::{Code, Flow, Isa, Reference};
use hotfold_program::{BlockId, Body, Exit, FunctionId, Program};
use hotfold_records::{EdgeKind, Stats, Tallied};
use rustc_hash::FxHashMap;

use super::weights;
use crate::emit::Assembled;
use crate::redirect::OldBlock;

/// A taken branch is any jump that is executed, direct or not. Calls and returns are not branches.
#[derive(Clone, Debug, Default)]
pub(crate) struct Figures {
    /// Those of the original's functions.
    pub instructions: u128,
    /// Those of its import stubs, which are in no profile.
    pub stub_instructions: u128,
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
        self.stub_instructions += other.stub_instructions;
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
        self.instructions_after += assembled.jumps + padding_run(program.isa, region, assembled);
        let mut scratch = Code::default();
        for block in &region.blocks {
            let branch = usize::from(matches!(block.terminator, Terminator::Branch { .. }));
            let length: usize = block.instructions.iter().map(|it| length(program.isa, it, &mut scratch)).sum();
            self.instructions_after += u128::from(block.count) * (length + branch) as u128;
            let returns =
                block.instructions.last().and_then(|last| last.insn()).is_some_and(|last| last.flow == Flow::Return);
            let jumps_indirectly = block.terminator.edges().next().is_none() && !returns;
            let stubs = Stubs::of(program, block.direct_exits());
            self.instructions_after += stubs.instructions;
            self.taken_after += stubs.jumps + if jumps_indirectly { block.count.into() } else { 0 };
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
        let stubs = Stubs::of(program, tally.calls.iter().map(|(call, &count)| (call.1, count)));
        let after = if is_copied.contains(&true) { Stubs::default() } else { stubs };
        let mut figures = Self {
            stub_instructions: stubs.instructions,
            instructions_after: after.instructions,
            taken_before: stubs.jumps,
            taken_after: after.jumps,
            ..Self::default()
        };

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
                stub_instructions: 0,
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

    /// How many more branches are taken than before, if any.
    pub fn added_branches(&self) -> Option<u128> {
        self.taken_after.checked_sub(self.taken_before).filter(|&added| added > 0)
    }

    pub fn stats(&self) -> Stats {
        let mut stats = Stats::default();
        stats.add("coverage", format!("{:.6}", self.covered as f64 / self.instructions.max(1) as f64));
        stats.add("instructions.before", self.instructions + self.stub_instructions);
        stats.add("instructions.after", self.instructions_after);
        stats.add("taken_branches.before", self.taken_before);
        stats.add("taken_branches.after", self.taken_after);
        stats
    }
}

/// What runs in import stubs.
#[derive(Clone, Copy, Default)]
struct Stubs {
    jumps: u128,
    instructions: u128,
}

impl Stubs {
    /// `exits` are the targets of calls and jumps, with their counts.
    fn of(program: &Program, exits: impl Iterator<Item = (Addr, u64)>) -> Self {
        const LONGEST: u64 = 32;
        let mut stubs = Self::default();
        for (stub, count) in exits.filter(|&(to, count)| count > 0 && program.import_at(to).is_some()) {
            let size = LONGEST.min(program.image.bytes_from(stub).len() as u64);
            let before_jump =
                program.decode(Span::sized(stub, size)).iter().take_while(|insn| insn.continues()).count();
            stubs.jumps += u128::from(count);
            stubs.instructions += u128::from(count) * (before_jump + 1) as u128;
        }
        stubs
    }
}

/// How many of the machine's instructions one of a region becomes.
fn length(isa: &dyn Isa, instruction: &Instruction, scratch: &mut Code) -> usize {
    scratch.bytes.clear();
    scratch.fixups.clear();
    match (&instruction.op, instruction.original()) {
        (Op::Synthetic(synthetic), _) => _ = isa.build(synthetic, scratch),
        // Only a copy that holds an address may need a longer sequence, to reach that.
        (_, Some(old)) if old.insn.reference != Reference::None => {
            isa.copy(&old.insn, old.bytes(), scratch);
            if scratch.bytes.len() == old.bytes().len() {
                return 1;
            }
        }
        _ => return 1,
    }
    instructions_in(isa, &scratch.bytes)
}

fn instructions_in(isa: &dyn Isa, code: &[u8]) -> usize {
    let mut insns = Vec::new();
    isa.decode(code, Addr(0), &mut insns);
    insns.len()
}

/// The no-ops that run when a block falls into one that is aligned.
fn padding_run(isa: &dyn Isa, region: &Region, assembled: &Assembled) -> u128 {
    let aligned = region.block_ids().filter(|&id| region.blocks[id].align > 1);
    let runs = aligned.zip(&assembled.padding).filter_map(|(id, padding)| {
        let before = &region.blocks[id.index().checked_sub(1)?].terminator;
        let fall = before.edges().find(|edge| edge.block() == Some(id) && !matches!(before, Terminator::Switch(_)))?;
        let bytes = &assembled.fragment.code.bytes[padding.start.0 as usize..padding.end.0 as usize];
        Some(u128::from(fall.count) * instructions_in(isa, bytes) as u128)
    });
    runs.sum()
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
