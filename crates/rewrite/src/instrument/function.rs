//! The counters of one function, and where in its code each goes.

use std::borrow::Cow;

use hotfold_base::Addr;
use hotfold_ir::{Counted, Instruction, Origin, Region};
use hotfold_isa::{CounterAction, CounterStyle, Flow, Insn, Role, Synthetic};
use hotfold_program::{BlockId, Body, Exit, FunctionId, Program};
use hotfold_records::counts::{Counter, Scheme};
use hotfold_records::{CallKind, CallSite, EdgeKind, Shape, Tallied, Tally};

use super::choice::{Traits, choose};
use super::concurrency::{Spawn, Spawners};
use super::scratch::{Scratch, has_exclusive_store, is_reserved};
use crate::reach::Reach;
use crate::redirect::{PlannedEdit, Redirects};
use crate::regions::Parts;

/// The verifier runs symbolically from a counter to the next call or the block's end, so no more instructions lie between.
const LONGEST_LINE: usize = 64;

pub(super) struct Function<'p> {
    program: &'p Program<'p>,
    pub body: Body<'p>,
    pub shape: Cow<'p, Shape>,
    pub is_copied: Vec<bool>,
    pub edits: Vec<PlannedEdit>,
    pub traits: Vec<Traits>,
    pub scheme: Scheme,
}

/// The instructions that count in a function.
#[derive(Default)]
pub(super) struct Probes {
    /// Each goes into this block, before the original's instruction at its origin or else at the end.
    in_blocks: Vec<(BlockId, Instruction)>,
    /// For [`Region::counters`].
    pub in_passes: Vec<hotfold_ir::Counter>,
}

/// What the counters of a function are to be like.
pub(super) struct Wanted<'w> {
    /// The index of the first.
    pub first: u32,
    pub style: &'w dyn Fn(u32) -> CounterStyle,
    pub trusts_liveness: bool,
    pub is_cancelled_anywhere: bool,
    /// Given if any counter of the program is sharded.
    pub spawners: Option<&'w Spawners>,
}

impl<'p> Function<'p> {
    pub fn new(
        program: &'p Program<'p>,
        id: FunctionId,
        counts: Option<&'p Tallied>,
        reach: Reach,
        spawners: &Spawners,
    ) -> Self {
        let body = program.body(id);
        let shape = counts.map_or_else(|| Cow::Owned(program.shape(&body)), |counts| Cow::Borrowed(&counts.shape));
        let is_copied = Redirects::copyable(program, &body, body.blocks.iter().map(|_| true), reach, true);
        let redirects = Redirects::plan(program, &body, &is_copied, reach, true);
        // Virtual slots keep their values: the recorder knows a target only by its address in the original.
        let (edits, old) = (redirects.edits(), redirects.blocks);
        let reserves = has_exclusive_store(&body);
        let traits = body.block_ids().map(|id| Traits {
            is_copied: is_copied[id.index()],
            is_arrival: body.blocks[id].is_arrival || old[id.index()].redirect.is_some(),
            has_call: body.insns_of(id).iter().any(Insn::is_call),
            may_leave: matches!(body.blocks[id].exit, Exit::Branch(_)) && body.successors(id).count() == 1,
            // The next build goes by whether these calls ran.
            is_exact: body.insns_of(id).iter().any(|insn| spawners.at(insn).is_some()),
            is_reserved: reserves && is_reserved(&body, body.blocks[id].span.start),
        });
        let traits: Vec<_> = traits.collect();
        let mut scheme = choose(&shape, &traits);
        let is_paced = |site: &CallSite| {
            let block = BlockId(site.block);
            site.callee.is_none()
                && is_copied[block.index()]
                && (site.kind == CallKind::Call || body.is_tail_call(block))
        };
        let paced = shape.calls.iter().zip(0..).filter(|(site, _)| is_paced(site));
        scheme.counters.extend(paced.map(|(_, index)| Counter::Pace(index)));
        Self { program, body, shape, is_copied, edits, traits, scheme }
    }

    /// How often each counter would have run.
    pub fn weights(&self, tally: &Tally) -> Vec<u64> {
        let weight = |counter: &Counter| match *counter {
            Counter::Edge(edge) => tally.edges[edge as usize],
            Counter::Exit(block) if self.traits[block as usize].may_leave => self
                .shape
                .edges_from(block)
                .map(|edge| tally.edges[edge])
                .fold(tally.blocks[block as usize], u64::saturating_sub),
            Counter::Exit(block) => tally.blocks[block as usize],
            Counter::Pace(site) => tally.blocks[self.shape.calls[site as usize].block as usize],
        };
        self.scheme.counters.iter().map(weight).collect()
    }

    /// Whether a thread or a process was started here.
    pub fn spawned(&self, tally: &Tally) -> bool {
        self.traits.iter().zip(&tally.blocks).any(|(own, &count)| own.is_exact && count > 0)
    }

    /// A counter that has no safe form is left out, which can only lower counts.
    pub fn probes(&self, wanted: &Wanted) -> Probes {
        let (scratch, mut probes) = (
            Scratch::new(self.program, &self.body, wanted.trusts_liveness, wanted.is_cancelled_anywhere),
            Probes::default(),
        );
        for (&counter, index) in self.scheme.counters.iter().zip(wanted.first..) {
            let (place, addr) = self.place(counter, &scratch);
            let action = if let Counter::Pace(_) = counter { CounterAction::Tick } else { CounterAction::Increment };
            let Some(style) = scratch.style(addr, CounterStyle { action, ..(wanted.style)(index) }) else { continue };
            match place {
                Place::Block(id) => {
                    let count = Instruction::synthetic(Synthetic::Count { index, style }, Origin::at(addr));
                    probes.in_blocks.push((id, count));
                }
                Place::Pass(_, Counted::Targets { .. })
                    if scratch.lands_from_anywhere || !self.pushes_at(addr) && !scratch.may_use_the_stack() => {}
                Place::Pass(at, of) => probes.in_passes.push(hotfold_ir::Counter { at, of, index, style }),
            }
        }
        for id in self.body.block_ids().filter(|id| self.traits[id.index()].is_exact) {
            let forks =
                |insn: &&Insn| insn.is_call() && wanted.spawners.and_then(|it| it.at(insn)) == Some(Spawn::Fork);
            let returns = self.body.insns_of(id).iter().filter(forks).map(Insn::end);
            let is_marker = |addr| self.program.instruction_at(addr).is_some_and(|insn| insn.role == Role::Marker);
            let returns = returns.filter(|&addr| scratch.live_at(addr).is_empty() && !is_marker(addr));
            probes
                .in_blocks
                .extend(returns.map(|addr| (id, Instruction::synthetic(Synthetic::ChangeShard, Origin::at(addr)))));
        }
        probes.in_passes.sort_by_key(|counter| counter.at);
        probes
    }

    /// Whether the original itself writes below the stack pointer there.
    fn pushes_at(&self, addr: Addr) -> bool {
        self.program.isa.conventions().link_register.is_none()
            && self.program.instruction_at(addr).is_some_and(|insn| insn.flow == Flow::IndirectCall)
    }

    /// Also gives the address that the original is about to run there.
    fn place(&self, counter: Counter, scratch: &Scratch) -> (Place, Addr) {
        let (body, shape) = (&self.body, &self.shape);
        let (id, is_taken) = match counter {
            Counter::Edge(edge) => {
                let edge = shape.edges[edge as usize];
                (BlockId(edge.from), Some(edge.kind == EdgeKind::Taken))
            }
            Counter::Exit(block) => {
                (BlockId(block), self.traits[block as usize].may_leave.then(|| body.taken(BlockId(block)).is_none()))
            }
            Counter::Pace(site) => {
                let addr = shape.addr + shape.calls[site as usize].offset.into();
                return (
                    Place::Pass(addr, Counted::Targets { site: (addr - self.program.image.span().start) as u32 }),
                    addr,
                );
            }
        };
        let (block, insns, last) = (&body.blocks[id], body.insns_of(id), body.last_insn(id));
        let end = if block.exit == Exit::Fall { block.span.end } else { last.addr };
        let addr = match (block.exit, is_taken) {
            (Exit::Branch(target), Some(true)) => return (Place::Pass(last.addr, Counted::Taken), target),
            (Exit::Branch(_), Some(false)) => return (Place::Pass(last.addr, Counted::Next), block.span.end),
            // An edge is taken only if the calls before it return.
            (_, Some(_)) if self.traits[id.index()].has_call => end,
            _ => {
                let line = insns.iter().position(Insn::is_call).unwrap_or(insns.len());
                let mut starts =
                    insns[body.markers(id).max(line.saturating_sub(LONGEST_LINE))..].iter().map(|insn| insn.addr);
                starts.find(|&addr| !scratch.is_reserved(addr)).unwrap_or(end)
            }
        };
        (Place::Block(id), addr)
    }
}

enum Place {
    Block(BlockId),
    /// At this instruction, where a pass makes a block for it.
    Pass(Addr, Counted),
}

impl Probes {
    /// Puts those that belong to the blocks of `region` into it.
    pub fn insert(&self, region: &mut Region, parts: &[Option<Parts>]) {
        for (parts, probe) in self.in_blocks.iter().filter_map(|(id, probe)| Some((parts[id.index()]?, probe))) {
            let instructions = &mut region.blocks[parts.last].instructions;
            let index = instructions.partition_point(|other| other.origin.addr < probe.origin.addr);
            instructions.insert(index, probe.clone());
        }
        region.counters.clone_from(&self.in_passes);
    }
}
