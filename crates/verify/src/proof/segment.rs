//! Follows every path of the new code from one place to the next cut points.

use hotfold_base::{Addr, Span};
use hotfold_isa::effects::{Landing, Transfer};

use super::Prover;
use super::memory::NewMemory;
use super::path::Path;
use super::saves::exposes_the_stack;
use crate::cut_points::Origin;
use crate::symbolic::{Outcome, Term};
use crate::{Error, Require, Rule, require};

/// Limits on one segment, so that a wrong witness cannot make a proof endless.
const MOST_BRANCHES: u32 = 64;
const SPARE_STEPS: u64 = 1 << 10;

impl Prover<'_> {
    /// Proves that the code from `start` on does what the original does from `origin` on.
    pub(super) fn segment(&mut self, start: Addr, origin: &Origin, has_advanced: bool) -> Result<(), Error> {
        self.attempt(start, origin, has_advanced, false).or_else(|failure| {
            // A spill may happen to be the very store that the original makes next. What the first attempt has left to
            // prove can only make the proof harder.
            self.attempt(start, origin, has_advanced, true).map_err(|_| failure)
        })
    }

    fn attempt(&mut self, start: Addr, origin: &Origin, has_advanced: bool, prefers_spills: bool) -> Result<(), Error> {
        let state = self.original.start(&mut self.terms, origin, start, has_advanced).or_break(start, Rule::Witness)?;
        self.steps_left = SPARE_STEPS + 2 * self.span.len();
        let mut path = Path::new(state, start);
        path.footprint.prefers_spills = prefers_spills;
        self.follow(&mut path, start)
    }

    /// Runs the instruction at `addr`, and goes on.
    fn follow(&mut self, path: &mut Path, mut addr: Addr) -> Result<(), Error> {
        loop {
            if let Outcome::Branch { condition, taken_if, target } = self.step(path, addr)? {
                match self.original.decide(condition) {
                    Some(holds) if holds == taken_if => path.state.pc = Term::address(target),
                    Some(_) => {}
                    None => return self.fork(path, condition, taken_if, target),
                }
            }
            match self.goes_on_at(path)? {
                Some(next) => addr = next,
                None => return Ok(()),
            }
        }
    }

    fn step(&mut self, path: &mut Path, addr: Addr) -> Result<Outcome, Error> {
        let files = self.context.files;
        self.steps_left = self.steps_left.checked_sub(1).or_break(addr, Rule::NoProgress)?;
        require(files.isa.lift(files.output.bytes_from(addr), addr, &mut self.effects), addr, Rule::Instruction)?;
        let insn = Span::sized(addr, self.effects.len.into());
        require(self.span.covers(insn), addr, Rule::RunsOff)?;
        self.check_row(path, addr)?;
        self.check_trap(path, insn)?;

        let (stack_pointer, made) = (files.isa.conventions().stack_pointer, path.footprint.matched.len());
        let top = path.state.reg(stack_pointer);
        if exposes_the_stack(&self.effects, stack_pointer) {
            let is_safe = self.original.any_beside(&mut self.terms, made, |step| {
                step.saves.are_made(&path.footprint.saves) && step.protects(top, files.isa.conventions())
            });
            require(is_safe, addr, Rule::Frame)?;
        }

        let mut memory =
            NewMemory { context: self.context, original: &mut self.original, footprint: &mut path.footprint, insn };
        let outcome = path.state.run(addr, &self.effects, &mut self.terms, &mut memory).or_break(addr, Rule::Access)?;
        path.footprint.spills.expose(&path.state, files.isa.conventions());
        path.footprint.saves.expose(&path.state, files.isa.conventions());
        let (raised, made) = (path.state.reg(stack_pointer), path.footprint.matched.len());
        if raised.above(top).is_some_and(|by| by > 0) {
            let is_safe =
                self.original.any_beside(&mut self.terms, made, |step| step.protects(raised, files.isa.conventions()));
            require(is_safe, addr, Rule::Frame)?;
        }
        path.has_computed = !path.footprint.has_added && (path.has_computed || !self.effects.writes().is_empty());
        (path.at, self.instructions) = (addr, self.instructions + 1);
        Ok(outcome)
    }

    fn fork(&mut self, path: &mut Path, condition: Term, taken_if: bool, target: Addr) -> Result<(), Error> {
        path.branches += 1;
        require(path.branches <= MOST_BRANCHES, path.at, Rule::Witness)?;
        let (mut taken, mark) = (path.clone(), self.original.mark());
        taken.state.pc = Term::address(target);
        let is_new = condition != Term::ARBITRARY || !taken.has_come_round();
        for (side, holds) in [(path, !taken_if)].into_iter().chain(is_new.then_some((&mut taken, taken_if))) {
            self.original.rewind(mark);
            self.original.assume(condition, holds);
            if let Some(next) = self.goes_on_at(side)? {
                self.follow(side, next)?;
            }
        }
        Ok(())
    }

    /// The next instruction of `path`. None once it has arrived somewhere, and that is proved right.
    fn goes_on_at(&mut self, path: &mut Path) -> Result<Option<Addr>, Error> {
        let Some(mut addr) = path.state.pc.as_address() else { return self.leave(path).map(|()| None) };
        if let Some(subroutine) = self.context.subroutines.iter().find(|subroutine| subroutine.start == addr) {
            addr = subroutine.apply(&self.context.files, path).or_break(path.at, Rule::Subroutine)?;
        }
        let is_direct =
            matches!(path.state.came_by, None | Some((Transfer::Jump | Transfer::Call, Landing::Unchecked)));
        if self.span.contains(addr) && addr != self.span.start && is_direct && self.next_cut_point(addr) != addr {
            return Ok(Some(addr));
        }
        self.arrive(path, addr).map(|()| None)
    }
}
