//! Programs that can tell where their code runs. The analysis finds far more of these; the plainest are checked again here.

use hotfold_base::{Addr, Span};
use hotfold_elf::{Image, Section};
use hotfold_isa::effects::Effects;
use hotfold_records::Witness;

use crate::symbolic::{Access, Memory, Node, State, Term, Terms};
use crate::{Error, Files, Rule, require};

/// How many instructions of a callee are looked at.
const OPENING: usize = 32;

/// Memory in which only the slot of the return address is known.
struct Slot(Option<Term>, Term);

impl Memory for Slot {
    fn access(&mut self, _: &mut Terms, _: &State, access: Access) -> Option<Term> {
        let is_the_slot = self.0.is_some_and(|address| access == Access::Load { address, size: 8 });
        // A system call may not come back, or come back on another stack.
        access.place().map(|_| if is_the_slot { self.1 } else { Term::ARBITRARY })
    }
}

/// Whether the code at `callee` copies its return address to a register, on the path that takes no branch.
pub(crate) fn reads_return_address(files: &Files, callee: Addr) -> bool {
    let (conventions, mut state, mut effects) = (files.isa.conventions(), State::at(callee), Effects::default());
    let mut terms = Terms::default();
    let value = terms.make(Node::ReturnAddress(Addr(0)));
    let mut slot = Slot(conventions.link_register.is_none().then(|| state.reg(conventions.stack_pointer)), value);
    conventions.link_register.into_iter().for_each(|link| state.set_reg(link, value));
    let start = state.clone();
    let mut step = || {
        let addr = state.pc.as_address().filter(|&addr| state.call.is_none() && files.lift_old(addr, &mut effects))?;
        state.run(addr, &effects, &mut terms, &mut slot)?;
        Some(state.has_gained(&start, conventions.stack_pointer, |gained| gained == value))
    };
    std::iter::from_fn(&mut step).take(OPENING).any(|has_copied| has_copied)
}

/// The code sections that linkers give the symbols `__start_NAME` and `__stop_NAME`.
pub(crate) fn named_sections(image: &Image) -> Vec<Span> {
    let is_named = |section: &&Section| section.name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
    image.sections.iter().filter(|section| section.is_code()).filter(is_named).map(Section::span).collect()
}

/// Code in a section whose end the program takes must run there. `pointed_at` is sorted.
pub(crate) fn check_bounds(input: &Image, witness: &Witness, pointed_at: &[Addr]) -> Result<(), Error> {
    let bounded = named_sections(input).into_iter().filter(|section| pointed_at.binary_search(&section.end).is_ok());
    let mut pairs =
        bounded.flat_map(|section| witness.fragments.iter().map(move |fragment| (section, fragment.function)));
    pairs.try_for_each(|(section, function)| require(!section.contains(function), function, Rule::Bounds))
}
