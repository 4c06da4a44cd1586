//! Jumps and calls between code that lies further apart than they reach: 128 MiB, on AArch64.
//!
//! The copies follow the program's data, so a large array is enough to cause that. A far jump goes through a register,
//! and a linker's choice of x16 is safe only between functions. So:
//!
//! - From old code, a redirect is a far jump if a register is proven dead and there is room. Otherwise there is none.
//! - From new code, a jump or call goes by a *veneer*, a far jump in an island among the fragments. If no register is
//!   proven dead at its target, that block is copied instead, which moves the question on to its successors.
//! - What is left cannot be copied, or has a copy that is itself too far. It gets the veneer that a linker would give it.

use hotfold_base::Addr;
use hotfold_program::Program;

/// How far a direct jump is sure to reach once the islands and the generated routines have been added.
pub(crate) fn sure_reach(program: &Program) -> u64 {
    program.isa.conventions().jumps.last().map_or(0, |form| form.reach.end().unsigned_abs() / 16 * 15)
}

/// Tells how large a redirect must be, before the copy that it leads to has an address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reach {
    /// From here on, the old code reaches all of the new.
    lowest_near: Addr,
}

impl Reach {
    /// Everything that is added up to the end of the new code will take at most `growth` bytes.
    pub fn new(program: &Program, growth: u64) -> Self {
        Self {
            lowest_near: Addr(program.image.span().end.0.saturating_add(growth).saturating_sub(sure_reach(program))),
        }
    }

    /// Whether a direct jump at `at` is sure to reach.
    pub fn is_near(self, program: &Program, at: Addr) -> bool {
        program.isa.short_reach().is_none() || at >= self.lowest_near
    }

    /// None if no jump at `at` is sure to reach.
    pub fn redirect_size(self, program: &Program, at: Addr) -> Option<u64> {
        match program.isa.short_reach().filter(|_| at < self.lowest_near) {
            Some(far) => program.detour_to(at).map(|_| far.far_jump_size()),
            None => program.isa.conventions().jumps.last().map(|form| form.size.into()),
        }
    }
}
