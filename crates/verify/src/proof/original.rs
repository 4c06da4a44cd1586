//! The original's side of a proof: the states that it goes through, worked out only as far as they are asked for.

use hotfold_base::{Addr, Span};
use hotfold_isa::effects::{Arithmetic, Effects};
use hotfold_isa::{Flag, Isa};

use super::Context;
use super::footprint::{Spills, WORD};
use super::saves::{catch_up, exposes_the_stack, is_save, release};
use super::step::Step;
use crate::cut_points::Origin;
use crate::rows::OldRows;
use crate::symbolic::{Access, Call, Memory, Node, Outcome, State, Term, Terms};

/// The original may idle for ever. No dropped run of no-ops is as long as this.
const MOST_STEPS: usize = 1 << 14;
const SLOT: u16 = 8;

#[derive(Clone, Copy)]
pub(super) struct Observed {
    pub access: Access,
    /// The instruction that makes it, and the call that is under way then.
    pub insn: Span,
    pub call: Option<Call>,
    pub stack_pointer: Term,
}

/// How long the three lists of an [`Original`] were.
#[derive(Clone, Copy)]
pub(super) struct Mark([usize; 3]);

pub(super) struct Original<'a> {
    context: &'a Context<'a>,
    pub rows: OldRows<'a>,
    pub steps: Vec<Step>,
    pub accesses: Vec<Observed>,
    /// The conditions that the new code has branched on, and whether they held.
    facts: Vec<(Term, bool)>,
    effects: Effects,
}

impl<'a> Original<'a> {
    pub fn new(context: &'a Context<'a>) -> Self {
        let rows = OldRows::new(context.files.input, &context.unwinding.old);
        Self { context, rows, steps: Vec::new(), accesses: Vec::new(), facts: Vec::new(), effects: Effects::default() }
    }

    /// Starts afresh at `origin`, and returns the state that the new code has there. None if it names no call.
    pub fn start(&mut self, terms: &mut Terms, origin: &Origin, at: Addr, has_advanced: bool) -> Option<State> {
        self.rewind(Mark([0; 3]));
        terms.clear();
        let (mut old, mut new, conventions) =
            (State::at(origin.addr), State::at(at), self.context.files.isa.conventions());
        let (top, mut saves) = (old.reg(conventions.stack_pointer), Spills::default());
        let (lacking, slot) = if origin.inlined_at.is_some() { origin.frame(conventions)? } else { (0, None) };
        new.set_reg(conventions.stack_pointer, top.plus(lacking));
        if let Some(deferred) = &origin.deferred {
            new.set_reg(conventions.stack_pointer, top.plus(lacking + i64::from(deferred.stack)));
            saves = catch_up(deferred, &new, conventions.stack_pointer, terms, &mut old)?;
            old.set_reg(conventions.stack_pointer, top);
        }
        if let Some(call) = origin.inlined_at {
            let insn = self.context.files.old_insn(call).filter(|insn| insn.is_call())?.span();
            old.call = Some(Call { insn, slot: slot.map(|slot| top.plus(slot)) });
            conventions
                .link_register
                .into_iter()
                .for_each(|link| old.set_reg(link, terms.make(Node::ReturnAddress(insn.end))));
        }
        self.steps.push(Step { state: old, saves, unnamed: Spills::default(), accesses: 0, has_advanced });
        Some(new)
    }

    pub fn mark(&self) -> Mark {
        Mark([self.steps.len(), self.accesses.len(), self.facts.len()])
    }

    pub fn rewind(&mut self, Mark([steps, accesses, facts]): Mark) {
        self.steps.truncate(steps);
        self.accesses.truncate(accesses);
        self.facts.truncate(facts);
    }

    pub fn assume(&mut self, condition: Term, holds: bool) {
        self.facts.extend((condition != Term::ARBITRARY).then_some((condition, holds)));
    }

    pub fn decide(&self, condition: Term) -> Option<bool> {
        decide(&self.facts, condition)
    }

    /// The address that `pointer` is, or has been found equal to. A pointer to a copy stands for the original.
    pub fn resolve(&self, terms: &Terms, pointer: Term) -> Option<Addr> {
        let compared = |&(condition, holds): &(Term, bool)| match terms.node(condition)? {
            Node::Flag { flag: Flag::Zero, of: Arithmetic::Subtract, size: 8, left, right }
                if holds && left == pointer =>
            {
                let is_absolute = !self.context.files.input.position_independent;
                let addr = right.as_address().or(right.as_constant().filter(|_| is_absolute).map(Addr))?;
                Some(self.context.moved_pointers.get(&addr).copied().unwrap_or(addr))
            }
            _ => None,
        };
        pointer.as_address().or_else(|| self.facts.iter().find_map(compared))
    }

    /// The first step that may go with new code which has made `accesses`. That may have made a load early.
    pub fn first_beside(&self, accesses: usize) -> usize {
        let last = accesses.checked_sub(1).map(|last| self.accesses[last].access);
        let least = accesses - usize::from(matches!(last, Some(Access::Load { .. })));
        self.steps.partition_point(|step| step.accesses < least)
    }

    /// Whether there is a step with this index, after no more than `accesses`.
    pub fn reaches(&mut self, terms: &mut Terms, index: usize, accesses: usize) -> bool {
        let is_needed = index == self.steps.len() && self.steps.last().is_some_and(|last| last.accesses <= accesses);
        (!is_needed || self.advance(terms).is_some())
            && self.steps.get(index).is_some_and(|step| step.accesses <= accesses)
    }

    /// Whether any of the steps that may go with new code which has made `accesses` is `wanted`.
    pub fn any_beside(&mut self, terms: &mut Terms, accesses: usize, wanted: impl Fn(&Step) -> bool) -> bool {
        let mut index = self.first_beside(accesses);
        while self.reaches(terms, index, accesses) {
            if wanted(&self.steps[index]) {
                return true;
            }
            index += 1;
        }
        false
    }

    /// The steps up to the one whose instruction makes the access with this index.
    pub fn up_to_access(&self, index: usize) -> &[Step] {
        &self.steps[..self.steps.partition_point(|step| step.accesses <= index)]
    }

    pub fn access(&mut self, terms: &mut Terms, index: usize) -> Option<Observed> {
        while self.accesses.len() <= index && self.advance(terms).is_some() {}
        self.accesses.get(index).copied()
    }

    /// None where it is not known what the original does next. The accesses that it has made by then stay on the list,
    /// since a branch may depend on its own.
    fn advance(&mut self, terms: &mut Terms) -> Option<()> {
        let count = Some(self.steps.len()).filter(|&count| count < MOST_STEPS)?;
        let last = self.steps.last()?;
        self.accesses.truncate(last.accesses);
        let addr = self.resolve(terms, last.state.pc)?;
        self.steps.extend_from_within(count - 1..);
        let outcome = self.run_last(addr, terms);
        self.steps.truncate(count + usize::from(outcome.is_some()));
        outcome
    }

    /// Turns the last step into the one after its instruction, which is at `addr`.
    fn run_last(&mut self, addr: Addr, terms: &mut Terms) -> Option<()> {
        let Self { context: Context { files, .. }, rows, steps, accesses, facts, effects } = self;
        let (Step { state, saves, unnamed, accesses: made, has_advanced }, stack_pointer) =
            (steps.last_mut()?, files.isa.conventions().stack_pointer);
        files.lift_old(addr, effects).then_some(())?;
        if state.call.is_some_and(|call| call.slot.is_some()) && exposes_the_stack(effects, stack_pointer) {
            return None;
        }
        let (insn, step) = (Span::sized(addr, effects.len.into()), effects.stack_step(stack_pointer));
        let mut log = Log { isa: files.isa, accesses, saves, rows, insn, step };
        if let Outcome::Branch { condition, taken_if, target } = state.run(addr, effects, terms, &mut log)?
            && decide(facts, condition)? == taken_if
        {
            state.pc = Term::address(target);
        }
        *has_advanced |= effects.control != Default::default() || !effects.ops.is_empty();
        (*unnamed, *made) = (release(files.isa, rows, addr, state, saves), accesses.len());
        Some(())
    }
}

fn decide(facts: &[(Term, bool)], condition: Term) -> Option<bool> {
    let assumed = || facts.iter().find(|fact| fact.0 == condition).map(|fact| fact.1);
    condition.as_constant().map(|number| number != 0).or_else(assumed)
}

/// Memory as the original uses it.
///
/// A return address is no part of the log, since the new code has another or none. So while a call is under way, the
/// original is followed only as long as it plainly keeps away from that slot, and lets no address on the stack escape.
struct Log<'l, 'a> {
    isa: &'l dyn Isa,
    accesses: &'l mut Vec<Observed>,
    saves: &'l mut Spills,
    rows: &'l mut OldRows<'a>,
    insn: Span,
    /// What the instruction adds to the stack pointer.
    step: Option<i64>,
}

impl Memory for Log<'_, '_> {
    fn access(&mut self, terms: &mut Terms, state: &State, access: Access) -> Option<Term> {
        let conventions = self.isa.conventions();
        let stack_pointer = state.reg(conventions.stack_pointer);
        if let Access::Store { value, .. } = access
            && terms.node(value) == Some(Node::ReturnAddress(self.insn.end))
        {
            self.saves.overwrite(access);
            return Some(value);
        }
        if let Some(Call { insn, slot: Some(slot) }) = state.call {
            if access == (Access::Load { address: slot, size: SLOT }) {
                return Some(terms.make(Node::ReturnAddress(insn.end)));
            }
            // Without the slot, the red zone ends that much higher.
            let lowest = i64::from(SLOT) - i64::from(conventions.red_zone);
            let is_plain = |(address, _): (Term, u16)| address.above(stack_pointer).is_none_or(|at| at >= lowest);
            (access.place().is_none_or(is_plain) && !access.overlaps(slot, SLOT)).then_some(())?;
        }
        let is_private = match access {
            Access::Store { address, size: WORD, value } => {
                let is_allocated = address.above(stack_pointer).zip(self.step).is_some_and(|(at, step)| at >= step);
                is_allocated && is_save(self.isa, self.rows, state, self.insn.start, address, value)
            }
            Access::Load { address, size: WORD } => self.saves.get(address).is_some(),
            _ => false,
        };
        if is_private {
            return self.saves.access(access);
        }
        self.saves.overwrite(access);
        self.accesses.push(Observed { access, insn: self.insn, call: state.call, stack_pointer });
        Some(terms.make(Node::Observed(self.accesses.len() as u32 - 1)))
    }
}
