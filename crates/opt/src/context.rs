use hotfold_base::{Addr, Random};
use hotfold_isa::Isa;

use crate::controls::Controls;
use crate::facts::Facts;
use crate::inlining::Callees;
use crate::tuning::TUNING;

/// What the passes are to achieve.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    /// Speed under a profile that executes this many instructions, in a program with this many bytes of code.
    Speed { executed: f64, code_size: u64, accuracy: Accuracy },
    /// As many transformations as are legal, chosen at random. That tests the passes.
    Scramble { seed: u64 },
}

/// How a profile's counts of branches and calls were obtained.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Accuracy {
    Measured,
    /// Inferred from timer samples alone.
    Estimated,
}

impl Goal {
    /// The count of something that happens this often per executed instruction. Without a profile, zero.
    pub(crate) fn per_instruction(self, share: f64) -> f64 {
        if let Self::Speed { executed, .. } = self { executed * share } else { 0.0 }
    }

    /// How many jumps, calls and returns a byte of inlined code must save.
    pub(crate) fn inline_price(self) -> f64 {
        self.per_instruction(TUNING.inline_price) * self.surcharge()
    }

    /// How much a byte of a function's own code must save, if it is repeated at this `price`.
    pub(crate) fn repeat_price(self, price: f64) -> f64 {
        self.per_instruction(price) * self.surcharge().min(TUNING.highest_repeat_surcharge)
    }

    /// A byte is more of a small program, and so costs more there. So it does where its gain is only a guess.
    fn surcharge(self) -> f64 {
        let Self::Speed { code_size, .. } = self else { return 1.0 };
        let least = if self.is_estimated() { TUNING.estimate_surcharge } else { 1.0 };
        (TUNING.large_program as f64 / code_size.max(1) as f64).max(least)
    }

    pub fn is_estimated(self) -> bool {
        matches!(self, Self::Speed { accuracy: Accuracy::Estimated, .. })
    }

    /// Whether speed is wanted, but nothing is known of what runs.
    pub fn lacks_a_profile(self) -> bool {
        matches!(self, Self::Speed { executed: 0.0, .. })
    }

    /// Whether code that runs this often is worth looking at for what could sink.
    pub fn may_sink(self, runs: u64) -> bool {
        runs as f64 >= self.per_instruction(TUNING.sunk_runs)
    }

    /// Whether a callee that is called this often might pay for inlining its frame.
    pub fn may_afford_a_frame(self, calls: u64) -> bool {
        const SMALLEST_FRAME: f64 = 16.0;
        2.0 * calls as f64 >= self.inline_price() * SMALLEST_FRAME
    }
}

/// Everything that a pass is given besides its region.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub goal: Goal,
    pub facts: &'a Facts,
    pub callees: &'a Callees,
    pub controls: &'a Controls,
}

impl Context<'_> {
    pub(crate) fn isa(&self) -> &'static dyn Isa {
        self.facts.isa()
    }

    /// Whether a pass may transform the code at `addr`. Each pass asks before each change, so that a fault can be
    /// bisected down to one.
    pub(crate) fn allows(&self, addr: Addr) -> bool {
        self.controls.allows(addr)
    }

    /// The slot of the import stub at `addr`, if a call or jump that runs this often is to go straight through it.
    pub(crate) fn bypassed_slot(&self, addr: Addr, count: u64) -> Option<Addr> {
        let least = match self.facts.has_distant_imports {
            true if self.goal.is_estimated() => TUNING.estimated_distant_import_calls,
            true => TUNING.distant_import_calls,
            false => TUNING.near_import_calls,
        };
        let is_hot = count > 0 && count as f64 >= self.goal.per_instruction(least);
        self.facts.import_slots.get(&addr).copied().filter(|_| is_hot || self.goal.lacks_a_profile())
    }

    /// The source of random choices about the code at `addr`, if the goal is to scramble.
    pub(crate) fn random(&self, addr: Addr) -> Option<Random> {
        let Goal::Scramble { seed } = self.goal else { return None };
        Some(Random::new(Random::new(seed).bits() ^ addr.0))
    }
}
