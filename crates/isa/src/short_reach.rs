//! What a machine needs whose jumps and table entries may not reach from the old code to the new.

use crate::{Code, Reg, RegSet, Target};

/// A run of instructions that turns an index into a code address, by way of a table of distances from a label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lookup {
    /// In instructions.
    pub length: usize,
    /// Holds the table's address at the start.
    pub table: Reg,
    pub result: Reg,
    /// Every register that it writes, `result` included.
    pub writes: RegSet,
}

/// How to go further than a direct jump can.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Detour {
    /// Gets the target's address.
    pub through: Reg,
    /// Whether the processor may insist on a marker after an ordinary indirect jump.
    pub guarded: bool,
}

pub trait ShortReach: Sync {
    /// The lookup that `bytes` start with, if they do.
    fn lookup(&self, bytes: &[u8]) -> Option<Lookup>;

    /// Appends the lookup that `bytes` start with, changed to read `table`: signed 32-bit distances from its own
    /// start. It writes the same registers.
    fn look_up_in(&self, bytes: &[u8], table: Target, code: &mut Code);

    fn far_jump(&self, detour: Detour, target: Target, code: &mut Code);

    /// The size of what [`far_jump`](Self::far_jump) appends.
    fn far_jump_size(&self) -> u64;

    /// The registers that a far jump may go through if they are dead. No unwinder or platform relies on them.
    fn detour_registers(&self) -> RegSet;

    /// The register that the ABI lets a linker's veneer overwrite on the way to a function.
    fn veneer_register(&self) -> Reg;
}
