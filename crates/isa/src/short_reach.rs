//! What a machine needs whose jumps may not reach from the old code to the new.

use crate::{Code, Reg, RegSet, Target};

/// How to go further than a direct jump can.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Detour {
    /// Gets the target's address.
    pub through: Reg,
    /// Whether the processor may insist on a marker after an ordinary indirect jump.
    pub guarded: bool,
}

pub trait ShortReach: Sync {
    fn far_jump(&self, detour: Detour, target: Target, code: &mut Code);

    /// The size of what [`far_jump`](Self::far_jump) appends.
    fn far_jump_size(&self) -> u64;

    /// The registers that a far jump may go through if they are dead. No unwinder or platform relies on them.
    fn detour_registers(&self) -> RegSet;

    /// The register that the ABI lets a linker's veneer overwrite on the way to a function.
    fn veneer_register(&self) -> Reg;
}
