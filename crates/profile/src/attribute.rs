//! From addresses to the blocks, edges and calls of a program's functions.
//!
//! Each record adds to the result on its own, whatever else the tally holds. That is what lets profiles be merged in
//! any grouping: everything that looks at a function as a whole waits until the end.

use hotfold_base::{Addr, Span};
use hotfold_formats::{OUTSIDE, Tally as AddressTally};
use hotfold_isa::Flow;
use hotfold_program::{BlockId, Body, Exit, FunctionId, Program};
use hotfold_records::{CallKind, EdgeKind, Shape, Tally};
use rayon::prelude::*;

use crate::{Build, FunctionProfile, Kind, Profile};

/// Another tool's block may be several of ours: it does not end one between a branch and a jump, for instance.
const MAX_HIDDEN_BLOCKS: usize = 3;

/// What the branches of a tally are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    /// Taken branches, returns included, with runs for the code between them, as a processor records them.
    Taken,
    /// Edges and calls, fall-throughs included and returns not, as BOLT stores them.
    Edges,
}

/// How much of a tally was at addresses where the program could have produced it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fit {
    pub plausible: u128,
    pub impossible: u128,
}

impl std::ops::AddAssign for Fit {
    fn add_assign(&mut self, other: Self) {
        self.plausible += other.plausible;
        self.impossible += other.impossible;
    }
}

type Pairs = Vec<((Addr, Addr), u64)>;

/// A tally's entries, sorted by the address that decides which function each belongs to.
struct Sorted {
    samples: Vec<(Addr, u64)>,
    frames: Pairs,
    departures: Pairs,
    /// The branches again, as target and source.
    arrivals: Pairs,
    runs: Pairs,
}

impl Profile {
    /// Adds a tally at the addresses of `program`.
    pub fn add_addresses(&mut self, program: &Program, tally: &AddressTally, listing: Listing) -> Fit {
        let departures = tally.branches.sorted();
        let mut arrivals: Pairs = departures.iter().map(|&((from, to), count)| ((to, from), count)).collect();
        arrivals.par_sort_unstable();
        let (samples, frames, runs) = (tally.samples.sorted(), tally.frames.sorted(), tally.runs.sorted());
        let sorted = Sorted { samples, frames, departures, arrivals, runs };
        let functions: Vec<_> =
            program.function_ids().filter_map(|id| attribute(program, id, &sorted, listing)).collect();

        let (build, mut fit) = (self.builds.entry(program.image.identity().into_owned()).or_default(), Fit::default());
        for (function, function_fit) in functions {
            fit += function_fit;
            if !function.tallies.is_empty() {
                build.add_named(program, function);
            }
        }
        fit
    }
}

impl Build {
    /// Adds a function of `program`, and the names of its callees.
    pub(crate) fn add_named(&mut self, program: &Program, function: FunctionProfile) {
        for callee in function.shape.calls.iter().filter_map(|site| site.callee) {
            if let Some(name) = name_at(program, callee) {
                self.names.entry(callee).or_insert_with(|| String::from_utf8_lossy(name).into());
            }
        }
        self.add(function);
    }
}

fn name_at<'a>(program: &Program<'a>, addr: Addr) -> Option<&'a [u8]> {
    let function = program.function_starting_at(addr).map(|id| program.functions[id].name);
    function.or_else(|| Some(program.import_at(addr)?.name)).filter(|name| !name.is_empty())
}

fn attribute(program: &Program, id: FunctionId, sorted: &Sorted, listing: Listing) -> Option<(FunctionProfile, Fit)> {
    let span = program.functions[id].span;
    let samples = span.select(&sorted.samples, |sample| sample.0);
    let [frames, departures, arrivals, runs] = [&sorted.frames, &sorted.departures, &sorted.arrivals, &sorted.runs]
        .map(|pairs| span.select(pairs, |pair| pair.0.0));
    if samples.is_empty() && [frames, departures, arrivals, runs].iter().all(|pairs| pairs.is_empty()) {
        return None;
    }
    let body = program.body(id);
    let shape = program.shape(&body);
    let zero = Tally::zero(&shape);
    let mut function = Function { body, shape, branches: zero.clone(), samples: zero.clone(), fit: Fit::default() };
    samples.iter().for_each(|&(at, count)| function.add_sample(at, count));
    frames.iter().for_each(|&((site, callee), count)| function.add_frame(program, site, callee, count));
    departures.iter().for_each(|&((from, to), count)| function.add_departure(from, to, count));
    arrivals.iter().for_each(|&((to, from), count)| function.add_arrival(from, to, count, listing));
    runs.iter().for_each(|&((first, last), count)| function.add_run(first, last, count));

    let tallies = [(Kind::Branches, function.branches), (Kind::Samples, function.samples)];
    let tallies = tallies.into_iter().filter(|(_, tally)| *tally != zero).collect();
    Some((FunctionProfile { shape: function.shape, tallies }, function.fit))
}

fn add(sum: &mut u64, count: u64) {
    *sum = sum.saturating_add(count);
}

struct Function<'p> {
    body: Body<'p>,
    shape: Shape,
    branches: Tally,
    samples: Tally,
    fit: Fit,
}

impl Function<'_> {
    fn offset(&self, addr: Addr) -> u32 {
        (addr - self.body.span.start) as u32
    }

    fn add_sample(&mut self, at: Addr, count: u64) {
        self.judge(self.flow_at(at).is_some(), count);
        if let Some(block) = self.body.block_at(at) {
            add(&mut self.samples.blocks[block.index()], count);
        }
    }

    /// A chain that was followed through code without frame pointers holds garbage, which rarely lies in a call.
    fn add_frame(&mut self, program: &Program, site: Addr, callee: Addr, count: u64) {
        let insn = Span::find(&self.body.insns, site, |insn| insn.span()).map(|index| &self.body.insns[index]);
        if let Some(call) = insn.filter(|insn| insn.is_call()) {
            let running = || program.function_at(callee).map(|id| program.functions[id].span.start);
            self.samples.add_call(
                self.offset(call.addr),
                call.destination().or_else(running).unwrap_or(OUTSIDE),
                count,
            );
        }
    }

    /// A block's count is that of all ways into it.
    fn add_edge(&mut self, edge: usize, count: u64) {
        add(&mut self.branches.edges[edge], count);
        add(&mut self.branches.blocks[self.shape.edges[edge].to as usize], count);
    }

    fn fall_through(&self, block: BlockId) -> Option<usize> {
        self.shape.edges_from(block.0).next().filter(|&edge| self.shape.edges[edge].kind == EdgeKind::FallThrough)
    }

    /// The edges that a branch within the function stands for.
    fn path(&self, from: Addr, to: Addr) -> Option<Vec<usize>> {
        let (shape, mut block, target) = (&self.shape, self.body.block_at(from)?, self.body.block_at(to)?);
        if self.is_call(from) && to == self.body.span.start {
            return None;
        }
        let mut path = Vec::new();
        while path.len() <= MAX_HIDDEN_BLOCKS {
            if let Some(last) = shape.edges_from(block.0).rfind(|&edge| shape.edges[edge].to == target.0) {
                path.push(last);
                return Some(path);
            }
            path.push(self.fall_through(block)?);
            block = self.body.next(block)?;
        }
        None
    }

    fn flow_at(&self, addr: Addr) -> Option<Flow> {
        Span::sized(addr, 1).select(&self.body.insns, |insn| insn.addr).first().map(|insn| insn.flow)
    }

    fn is_call(&self, addr: Addr) -> bool {
        matches!(self.flow_at(addr), Some(Flow::Call | Flow::IndirectCall))
    }

    fn judge(&mut self, is_possible: bool, count: u64) {
        *if is_possible { &mut self.fit.plausible } else { &mut self.fit.impossible } += u128::from(count);
    }

    /// AMD's processors may report a conditional jump at the comparison that they fused with it, and Linux corrects that
    /// only if it filters branches. Within a function the block suffices, but a jump to another is known by its address.
    fn fused_branch(&self, from: Addr, to: Addr) -> Option<Addr> {
        let first = Span::sized(from, 1).select(&self.body.insns, |insn| insn.addr).first()?;
        let (next, sites) = (first.span().end, &self.shape.calls);
        let site = &sites[sites.binary_search_by_key(&self.offset(next), |site| site.offset).ok()?];
        let is_fused = site.kind == CallKind::Branch && site.callee == Some(to) && first.destination().is_none();
        is_fused.then_some(next)
    }

    fn add_departure(&mut self, from: Addr, to: Addr, count: u64) {
        let Some(flow) = self.flow_at(from) else { return self.judge(false, count) };
        let offset = self.offset(self.fused_branch(from, to).unwrap_or(from));
        if let Some(path) = self.path(from, to) {
            path.into_iter().for_each(|edge| self.add_edge(edge, count));
        } else if to == OUTSIDE {
            // An interrupt leaves the file from any instruction.
        } else if self.shape.calls.binary_search_by_key(&offset, |site| site.offset).is_ok() {
            self.branches.add_call(offset, to, count);
        } else if !matches!(flow, Flow::Return | Flow::IndirectJump)
            && self.body.block_at(from) != self.body.block_at(to)
        {
            return self.judge(false, count);
        }
        self.judge(true, count);
    }

    /// Among taken branches, a return is all that shows the way out of a block that ends in a call.
    fn add_arrival(&mut self, from: Addr, to: Addr, count: u64, listing: Listing) {
        let Some(block) = self.body.block_starting_at(to).filter(|_| self.path(from, to).is_none()) else { return };
        let caller = block
            .0
            .checked_sub(1)
            .map(BlockId)
            .filter(|&before| self.body.blocks[before].exit == Exit::Fall && self.body.last_insn(before).is_call());
        let is_entry = self.shape.blocks[block.index()].is_entry;
        match caller.and_then(|caller| self.fall_through(caller)) {
            Some(edge) if listing == Listing::Taken && self.flow_at(from) != Some(Flow::IndirectJump) => {
                self.add_edge(edge, count)
            }
            _ if is_entry || self.flow_at(from) == Some(Flow::IndirectJump) => {
                add(&mut self.branches.blocks[block.index()], count)
            }
            _ => {}
        }
    }

    /// A run that crosses a jump or a return is an artefact: the recorder missed a branch.
    fn add_run(&mut self, first: Addr, last: Addr, count: u64) {
        let Some((first, last)) = self.body.block_at(first).zip(self.body.block_at(last)) else { return };
        let edges: Option<Vec<_>> = (first.0..last.0).map(|block| self.fall_through(BlockId(block))).collect();
        edges.into_iter().flatten().for_each(|edge| self.add_edge(edge, count));
    }
}
