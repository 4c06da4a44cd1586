//! The end of a path: the original must have got to the same place, in the same state.

use std::borrow::Cow;

use hotfold_base::Addr;
use hotfold_isa::effects::{Landing, Transfer};
use hotfold_isa::{Locations, RegSet};

use super::Prover;
use super::footprint::Spills;
use super::path::Path;
use super::saves::{self, catch_up};
use super::step::Step;
use crate::cut_points::Origin;
use crate::symbolic::{Node, State};
use crate::{Error, Require, Rule, require};

impl Prover<'_> {
    /// Ends `path` at `found`, which is a cut point or old code.
    pub(super) fn arrive(&mut self, path: &Path, found: Addr) -> Result<(), Error> {
        let (mut goal, made) = (self.origin_at(path.at, found)?, path.footprint.matched.len());
        // The code that is called opens with an inlined call. The proof takes one call at a time.
        if let Some(call) = goal.inlined_at.filter(|_| path.state.call.is_some()) {
            self.edges.push((path.at, found, call));
            goal = Origin::at(call);
        }
        let (mut index, mut matching) =
            (self.original.first_beside(made), Err(Error::Broken { at: path.at, rule: Rule::Successor(found) }));
        // An original that goes round a loop may seem to be there at once, but gets there by going round too.
        let may_have_looped = self.span.contains(found) && (found <= self.start || path.has_computed);
        while self.original.reaches(&mut self.terms, index, made) {
            let step = &self.original.steps[index];
            if self
                .original
                .resolve(&self.terms, step.state.pc)
                .is_some_and(|addr| self.is_at(path, &step.state, addr, &goal))
            {
                let has_advanced = step.has_advanced;
                let agreement = self.compare(path, index, &goal).map(|()| index);
                matching = if agreement.is_ok() { agreement } else { matching.or(agreement) };
                if matching.as_ref().is_ok_and(|&at| at == index) && (has_advanced || !may_have_looped) {
                    break;
                }
            }
            index += 1;
        }
        let index = matching?;
        self.check_landing(path, self.original.steps[index].state.came_by, found, goal.addr)?;
        self.stutters.extend((!self.original.steps[index].has_advanced).then_some((self.start, found)));
        self.finish(path, index)
    }

    /// Ends `path` at a computed address.
    pub(super) fn leave(&mut self, path: &Path) -> Result<(), Error> {
        let made = path.footprint.matched.len();
        let mut index = self.original.first_beside(made);
        while self.original.reaches(&mut self.terms, index + 1, made)
            && let Step { state, accesses, .. } = &self.original.steps[index]
            && (*accesses < made || state.pc != path.state.pc)
            && self.original.resolve(&self.terms, state.pc).is_some()
        {
            index += 1;
        }
        let step =
            self.original.steps.get(index).filter(|step| step.accesses == made).or_break(path.at, Rule::Target)?;
        if step.state.pc != path.state.pc {
            return self.switch(path, index);
        }
        require(step.state.call.is_some() == path.state.call.is_some(), path.at, Rule::Target)?;
        require(self.may_land_alike(path, &step.state), path.at, Rule::Guarded)?;
        let differing = self.differences(path, index, &Origin::at(Addr(0))).or_break(path.at, Rule::State)?;
        // Only the original knows where the pointer may lead, so the search starts at its transfer.
        let transfer =
            index.checked_sub(1).map(|last| &self.original.steps[last].state).or_break(path.at, Rule::Target)?;
        let from = self.original.resolve(&self.terms, transfer.pc).or_break(path.at, Rule::Target)?;
        self.require_dead(path.at, differing, |liveness| liveness.past(from, differing))?;
        self.finish(path, index)
    }

    /// A return and a jump differ to a shadow stack, and a call may not land on every marker that a jump may.
    fn may_land_alike(&self, path: &Path, old: &State) -> bool {
        let (Some((old_kind, old_landing)), Some((kind, landing))) = (old.came_by, path.state.came_by) else {
            return false;
        };
        let is_stricter = (old_landing, landing) == (Landing::AnyMarker, Landing::CallMarker);
        (old_kind == Transfer::Return) == (kind == Transfer::Return)
            && (old_landing == landing || is_stricter && !self.context.files.guards.targets)
    }

    /// Whether the original, which is at `addr`, has made the calls that `goal` and `path` together ask for.
    fn is_at(&self, path: &Path, old: &State, addr: Addr, goal: &Origin) -> bool {
        let calls_agree = match (old.call, goal.inlined_at, path.state.call) {
            (Some(call), Some(inlined_at), None) => self.is_same_place(call.insn.start, inlined_at),
            (old, None, new) => old.is_some() == new.is_some(),
            _ => false,
        };
        calls_agree && self.is_same_place(addr, goal.addr)
    }

    /// Compares the end of `path` with the original's step at `index`.
    pub(super) fn compare(&mut self, path: &Path, index: usize, goal: &Origin) -> Result<(), Error> {
        let differing = self.differences(path, index, goal).or_break(path.at, Rule::State)?;
        let returns_to = self.original.steps[index].state.call.map(|call| call.insn.end);
        self.require_dead(path.at, differing, |liveness| liveness.at(goal.addr, returns_to, differing))
    }

    /// The locations that differ in more than `goal` and two return addresses explain. None if the stacks do.
    fn differences(&mut self, path: &Path, index: usize, goal: &Origin) -> Option<Locations> {
        let (conventions, steps) = (self.context.files.isa.conventions(), &self.original.steps[..=index]);
        let (old, mut new) = (&steps[index].state, Cow::Borrowed(&path.state));
        let (top, link) = (old.reg(conventions.stack_pointer), conventions.link_register);
        let deferred = match &goal.deferred {
            Some(deferred) => {
                catch_up(deferred, &path.state, conventions.stack_pointer, &mut self.terms, new.to_mut())?
            }
            None => Spills::default(),
        };
        let (lacking, slot) = if goal.inlined_at.is_some() { goal.frame(conventions)? } else { (0, None) };
        (new.reg(conventions.stack_pointer).above(top) == Some(lacking)).then_some(())?;
        // The rows of an inlined callee are not used once it has no frame.
        let unused = (goal.inlined_at.is_some() && goal.depth == 0).then_some(top);
        saves::agree(steps, &path.footprint.saves, &deferred, unused).then_some(())?;
        let mut differing = old.differences(&new)? - RegSet::of(conventions.stack_pointer).into();
        let Some(call) = old.call else { return Some(differing) };

        let returns_to = |value, end| self.terms.node(value) == Some(Node::ReturnAddress(end));
        let is_stored = match (new.call, call.slot) {
            (Some(own), Some(slot)) => returns_to(path.footprint.spills.get(slot)?, own.insn.end),
            (Some(own), None) => returns_to(new.reg(link?), own.insn.end),
            (None, own) => own == slot.map(|slot| top.plus(slot)),
        };
        if let Some(link) = link {
            returns_to(old.reg(link), call.insn.end).then_some(())?;
            differing = differing - RegSet::of(link).into();
        }
        is_stored.then_some(differing)
    }

    /// The processor may check where an indirect jump or a return leads.
    pub(super) fn check_landing(
        &self,
        path: &Path,
        old: Option<(Transfer, Landing)>,
        found: Addr,
        expected: Addr,
    ) -> Result<(), Error> {
        let files = self.context.files;
        match path.state.came_by {
            Some((Transfer::Return, _)) => {
                require(!files.guards.returns || old == path.state.came_by, path.at, Rule::Guarded)
            }
            None | Some((_, Landing::Unchecked)) => Ok(()),
            Some((kind, landing)) => {
                let is_as_lax = |old: (Transfer, Landing)| {
                    old == (kind, landing) || old.1 != Landing::Unchecked && landing == Landing::AnyMarker
                };
                require(!files.guards.targets || old.is_some_and(is_as_lax), path.at, Rule::Guarded)?;
                files.require_marker(path.at, found, expected)
            }
        }
    }

    /// What remains once `path` is found to go with the original's step at `index`.
    pub(super) fn finish(&mut self, path: &Path, index: usize) -> Result<(), Error> {
        let step = &self.original.steps[index];
        let (accesses, calls) = (step.accesses, step.state.call.zip(path.state.call));
        if path.footprint.has_added {
            let places = self.original.steps[..=index].iter().filter_map(|step| step.state.pc.as_address());
            self.context.reservations.check(path.at, self.function, places)?;
        }
        (0..accesses).try_for_each(|access| {
            let is_ready = !path.footprint.unready.contains(&access);
            self.check_fault(self.original.accesses[access], path.footprint.matched[access], is_ready)
        })?;
        calls.map_or(Ok(()), |(old, new)| self.pair_calls(old.insn, new.insn))
    }
}
