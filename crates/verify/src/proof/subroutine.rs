//! New code that copies call, and that has no original. It is run once, along all its paths, to show that it comes back
//! having touched only counters and its own stack.

use hotfold_base::{Addr, Span};
use hotfold_isa::effects::{Effects, Landing, Transfer};
use hotfold_isa::{Locations, RegSet, Role};

use super::footprint::{Spills, is_to_counters};
use super::path::Path;
use crate::symbolic::{Access, Call, Memory, Node, Outcome, State, Term, Terms};
use crate::{Error, Files, Require, Rule};

const MOST_STEPS: usize = 1 << 16;
/// It may read this many bytes of arguments.
const ARGUMENTS: i64 = 64;

pub(crate) struct Subroutine {
    pub(super) start: Addr,
    clobbers: Locations,
    /// By how much it raises the stack pointer.
    pops: i64,
}

#[derive(Clone)]
struct Stack {
    counters: Span,
    top: Term,
    spills: Spills,
    counter_stores: u32,
}

impl Memory for Stack {
    fn access(&mut self, terms: &mut Terms, _: &State, access: Access) -> Option<Term> {
        if is_to_counters(terms, self.counters, access) {
            self.counter_stores += u32::from(matches!(access, Access::Store { .. }));
            return Some(Term::ARBITRARY);
        }
        match (access, access.place()?.0.above(self.top)?) {
            // An argument is some value, and the same each time.
            (Access::Load { .. }, offset @ 8..ARGUMENTS) => Some(terms.make(Node::Observed(offset as u32))),
            (Access::Load { .. }, _) | (Access::Store { .. }, ..=-8) => self.spills.access(access),
            _ => None,
        }
    }
}

impl Subroutine {
    pub fn prove(files: &Files, counters: Span, span: Span) -> Result<Self, Error> {
        Self::summarize(files, counters, span).or_break(span.start, Rule::Subroutine)
    }

    fn summarize(files: &Files, counters: Span, span: Span) -> Option<Self> {
        let (conventions, mut entry, mut effects) =
            (files.isa.conventions(), State::at(span.start), Effects::default());
        let top = entry.reg(conventions.stack_pointer);
        let (mut terms, mut stack) =
            (Terms::default(), Stack { counters, top, spills: Spills::default(), counter_stores: 0 });
        let value = terms.make(Node::ReturnAddress(Addr(0)));
        entry.call = Some(Call { insn: Span::default(), slot: None });
        match conventions.link_register {
            Some(link) => entry.set_reg(link, value),
            None => drop(stack.spills.access(Access::Store { address: top, size: 8, value })),
        }

        let (mut clobbers, mut pops) = (Locations::NONE, None);
        let mut pending = vec![(entry.clone(), stack, None::<(State, Stack)>)];
        for _ in 0..MOST_STEPS {
            let Some((mut state, mut stack, retry)) = pending.pop() else {
                return Some(Self { start: span.start, clobbers, pops: pops? });
            };
            if state.call.is_none() {
                let raised = state.reg(conventions.stack_pointer).above(top)?;
                (*pops.get_or_insert(raised) == raised).then_some(())?;
                clobbers.grow(state.differences(&entry)? - RegSet::of(conventions.stack_pointer).into());
                continue;
            }
            let addr = state.pc.as_address().filter(|&addr| span.contains(addr))?;
            files.isa.lift(files.output.bytes_from(addr), addr, &mut effects).then_some(())?;
            let outcome = state.run(addr, &effects, &mut terms, &mut stack)?;
            stack.spills.expose(&state, conventions);
            if let Outcome::Branch { target, .. } = outcome {
                let mut taken = state.clone();
                taken.pc = Term::address(target);
                // A store that has lost its reservation is tried again.
                let is_the_same = |(before, old): &(State, Stack)| {
                    *before == taken && old.spills == stack.spills && old.counter_stores < stack.counter_stores
                };
                if !retry.as_ref().is_some_and(is_the_same) {
                    pending.push((taken.clone(), stack.clone(), Some((taken, stack.clone()))));
                }
            }
            pending.push((state, stack, retry));
        }
        None
    }

    /// Takes `path`, which has just called it, to where it returns. Its stack must lie below all that the caller keeps,
    /// and beyond the original's red zone, as the caller's lowest word then does.
    pub(super) fn apply(&self, files: &Files, path: &mut Path) -> Option<Addr> {
        let (conventions, call) = (files.isa.conventions(), path.state.call.take()?);
        let top = path.state.reg(conventions.stack_pointer);
        let may_land = path.state.came_by == Some((Transfer::Call, Landing::Unchecked))
            || path.state.came_by?.0 == Transfer::Call && files.new_insn(self.start)?.role == Role::Marker;
        (may_land && path.footprint.spills.get(top).is_some() && path.footprint.has_added).then_some(())?;
        path.footprint.spills.drop_below(top);
        path.state.forget(self.clobbers);
        path.state.set_reg(conventions.stack_pointer, top.plus(self.pops));
        (path.state.pc, path.state.came_by) = (Term::address(call.insn.end), None);
        Some(call.insn.end)
    }
}
