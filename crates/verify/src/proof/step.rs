use hotfold_isa::{Conventions, RegSet};

use super::footprint::Spills;
use crate::symbolic::{State, Term};

/// A state that the original goes through.
#[derive(Clone)]
pub(super) struct Step {
    pub state: State,
    /// The registers that it has [saved](super::saves) since the segment began, or that were deferred then.
    pub saves: Spills,
    /// Those of them that are popped, and that no unwinder looks for.
    pub unnamed: Spills,
    /// How many accesses come before it.
    pub accesses: usize,
    /// Whether an instruction other than a no-op does.
    pub has_advanced: bool,
}

impl Step {
    /// Whether a stack pointer of `top` leaves none of the original's stack to signals. An empty slot may be left.
    pub fn protects(&self, top: Term, conventions: &Conventions) -> bool {
        let slot = self.state.call.map_or(0, |_| conventions.entry_frame_size);
        top.above(self.state.reg(conventions.stack_pointer)).is_some_and(|lag| lag <= slot)
    }

    /// Whether `new` has the registers that a landing pad is given.
    pub fn has_the_frame_of(&self, new: &State, conventions: &Conventions) -> bool {
        let kept = RegSet(u32::MAX).without(conventions.scratch.with(conventions.linkage));
        let lag = new.reg(conventions.stack_pointer).above(self.state.reg(conventions.stack_pointer));
        kept.iter().all(|reg| new.reg(reg) == self.state.reg(reg))
            && (lag == Some(0) || lag == self.state.call.map(|_| conventions.entry_frame_size))
    }
}
