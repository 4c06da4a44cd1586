//! Memory as the new code may use it.
//!
//! It must make the original's accesses, in order, but for [saves](super::saves). Any other must be to memory that the program cannot see:
//!
//! - the counters, and the output's own switch tables;
//! - the stack beyond the red zone, which any signal may overwrite;
//! - the slot of a return address.

use hotfold_base::Span;

use super::Context;
use super::footprint::{Footprint, WORD, is_to_counters};
use super::original::Original;
use super::saves::is_released;
use crate::symbolic::{Access, Memory, Node, State, Term, Terms};

pub(super) struct NewMemory<'m, 'a> {
    pub context: &'a Context<'a>,
    pub original: &'m mut Original<'a>,
    pub footprint: &'m mut Footprint,
    pub insn: Span,
}

impl Memory for NewMemory<'_, '_> {
    fn access(&mut self, terms: &mut Terms, state: &State, access: Access) -> Option<Term> {
        let pushes =
            matches!(access, Access::Store { value, .. } if matches!(terms.node(value), Some(Node::ReturnAddress(_))));
        if is_to_counters(terms, self.context.counters, access) {
            self.footprint.has_added = true;
            self.footprint.counter_stores += u32::from(matches!(access, Access::Store { .. }));
            // A narrow word may go into the index of a counter.
            return Some(if let Access::Load { size: ..WORD, .. } = access {
                terms.unknown()
            } else {
                Term::ARBITRARY
            });
        }
        let is_a_spill = pushes
            || matches!(access, Access::Store { address, .. } if self.footprint.prefers_spills && self.is_unused(terms, address));
        if !is_a_spill {
            let may_be_late = self.footprint.prefers_spills
                && matches!(access, Access::Store { address, .. } if self.footprint.saves.get(address).is_none());
            if let Some(result) = may_be_late.then(|| self.as_a_save(terms, access)).flatten() {
                return Some(result);
            }
            if let Some(result) = self.as_the_original(terms, access) {
                return self.is_in_order(state, access).then_some(result);
            }
            if let Some(result) = self.as_a_save(terms, access) {
                return Some(result);
            }
        }
        self.footprint.saves.overwrite(access);
        self.footprint.has_added |= !pushes;
        match access {
            Access::Load { address, size } => {
                self.footprint.spills.access(access).or_else(|| self.table_entry(terms, address, size))
            }
            Access::Store { address, .. } if self.is_unused(terms, address) => self.footprint.spills.access(access),
            _ => None,
        }
    }
}

impl NewMemory<'_, '_> {
    /// The result, if `access` is the original's next, or repeats the load that was its last from where nothing has
    /// been spilled since.
    fn as_the_original(&mut self, terms: &mut Terms, access: Access) -> Option<Term> {
        let (Footprint { matched, spills, .. }, is_load) =
            (&mut *self.footprint, matches!(access, Access::Load { .. }));
        if self.original.access(terms, matched.len()).is_some_and(|next| next.access == access) {
            matched.push(self.insn);
            spills.0.retain(|_| is_load);
        } else {
            let last = matched
                .len()
                .checked_sub(1)
                .filter(|&last| is_load && self.original.accesses[last].access == access)
                .filter(|_| !spills.0.iter().any(|spill| access.overlaps(spill.0, WORD)))?;
            matched[last] = self.insn;
        }
        Some(terms.make(Node::Observed(matched.len() as u32 - 1)))
    }

    /// Whether `access`, which is the original's, finds the stack as that does.
    fn is_in_order(&mut self, state: &State, access: Access) -> bool {
        let (conventions, index) = (self.context.files.isa.conventions(), self.footprint.matched.len() - 1);
        let (steps, saves) = (self.original.up_to_access(index), &mut self.footprint.saves);
        let Some(old) = steps.last() else { return false };
        saves.0.retain(|save| !is_released(steps, save.0));
        let is_ready = old.saves.are_made(saves) && old.has_the_frame_of(state, conventions);
        self.footprint.unready.retain(|earlier| *earlier != index);
        self.footprint.unready.extend((!is_ready).then_some(index));

        let is_seen = |address| match access {
            Access::Store { address: start, size: WORD, .. } if start == address => false,
            Access::Perform(_) => true,
            _ => access.overlaps(address, WORD),
        };
        let addresses = old.saves.0.iter().chain(&saves.0).map(|save| save.0);
        let agrees = addresses.filter(|&address| is_seen(address)).all(|it| saves.get(it) == old.saves.get(it));
        let is_exposed = |top: Term| {
            let depth = access.place().and_then(|place| top.above(place.0));
            depth.is_some_and(|depth| depth > conventions.red_zone.into())
        };
        let (top, old_top) = (state.reg(conventions.stack_pointer), old.state.reg(conventions.stack_pointer));
        saves.overwrite(access);
        agrees && (!is_exposed(top) || top.above(old_top).is_some_and(|lag| lag <= 0))
    }

    /// The result, if `access` makes a save that the original has made by its next access, or restores one.
    fn as_a_save(&mut self, terms: &mut Terms, access: Access) -> Option<Term> {
        let (made, Footprint { saves, spills, .. }) = (self.footprint.matched.len(), &mut *self.footprint);
        if let Access::Store { address, .. } = access {
            self.original.any_beside(terms, made, |step| step.saves.get(address).is_some()).then_some(())?;
            spills.overwrite(access);
        }
        saves.access(access)
    }

    fn table_entry(&self, terms: &mut Terms, address: Term, size: u16) -> Option<Term> {
        let (table, offset) =
            terms.in_file(address).filter(|place| self.context.own_tables.contains(place.0) && size == 4)?;
        Some(terms.make(Node::TableEntry { table, offset }))
    }

    /// Whether the original cannot read what the word at `address` holds now: before its next access is over, that word
    /// lies beyond the red zone, or is the slot of a return address.
    fn is_unused(&mut self, terms: &mut Terms, address: Term) -> bool {
        let (conventions, made) = (self.context.files.isa.conventions(), self.footprint.matched.len());
        let beyond = -i64::from(conventions.red_zone) - i64::from(WORD);
        let mut index = self.original.first_beside(made);
        while self.original.reaches(terms, index, made + 1) {
            let (step, next) = (&self.original.steps[index], self.original.accesses.get(made));
            let is_beyond =
                address.above(step.state.reg(conventions.stack_pointer)).is_some_and(|distance| distance <= beyond);
            let is_slot = step.state.call.is_some_and(|call| call.slot == Some(address));
            if step.accesses > made {
                return is_slot && next.is_some_and(|next| !next.access.overlaps(address, WORD));
            }
            if is_beyond || is_slot {
                return true;
            }
            index += 1;
        }
        false
    }
}
