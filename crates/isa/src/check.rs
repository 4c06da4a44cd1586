//! Recognises finished code, for the verifier.
//!
//! A backend's checker is written from the decoder's side. It shares no table or function with the encoders, so that
//! one mistake cannot be made in both.

use hotfold_base::{Addr, Machine};
use smallvec::SmallVec;

use crate::{Extend, Insn, Reg, RegSet};

/// The checker for `machine`, if there is one.
pub fn for_machine(machine: Machine) -> Option<&'static dyn Check> {
    match machine {
        Machine::X86_64 => Some(&crate::x86::Checker),
        Machine::Aarch64 => Some(&crate::aarch64::Checker),
    }
}

/// Bytes, and the address that they are loaded at.
#[derive(Clone, Copy, Debug)]
pub struct Loaded<'a> {
    pub addr: Addr,
    pub bytes: &'a [u8],
}

/// A conditional branch, compared with another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch {
    pub target: Addr,
    pub inverted: bool,
}

/// Added code that runs straight through, and leaves every register as it was.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stub {
    /// The counter that it increments, or the routine that it calls.
    pub target: Addr,
    pub changes_flags: bool,
    /// From each address on, it has moved the stack pointer down by this many bytes. It starts and ends at zero.
    pub stack_depths: SmallVec<[(Addr, u32); 4]>,
}

/// A jump by way of a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Far {
    pub end: Addr,
    pub target: Addr,
    pub through: Reg,
    /// Whether the processor takes it for a return. If not, it is an ordinary indirect jump.
    pub is_return: bool,
}

/// Two ways to turn the same index into a code address, in the same registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lookups {
    /// Where the old one ends.
    pub end: Addr,
    /// The old one gives `base + (entry << shift)`, from a table whose address it is given.
    pub base: Addr,
    pub entry: Extend,
    pub shift: u8,
    /// The new one reads a signed 32-bit distance from the start of this table.
    pub table: Addr,
    pub result: Reg,
    pub writes: RegSet,
}

/// An indirect call or jump that is made in place of an old jump.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bypass {
    pub old_jump: Insn,
    pub is_call: bool,
}

/// A comparison of a pointer with one address, and a branch on the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guard {
    pub expected: Addr,
    /// Whether `expected` is formed relative to the program counter, and so holds wherever the file is loaded.
    pub is_relative: bool,
    /// Whether it overwrites the register in which a call would leave its return address.
    pub changes_link: bool,
    pub target: Addr,
    pub taken_if_equal: bool,
}

/// A call that moves its return address up the stack, and returns to its own end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FramedCall {
    /// How far above the stack pointer the return address ends up.
    pub slot: u64,
    /// Its target is where the callee goes on.
    pub stub: Stub,
}

/// Each method that takes `new` code answers `None` unless all of that code is what the method looks for.
pub trait Check: Sync {
    /// Decodes the first instruction only.
    fn first(&self, code: Loaded) -> Option<Insn>;

    /// If `new` is `old` in all but a field that holds a relative address, what it has for `old.target`.
    fn copy(&self, old: &Insn, old_bytes: &[u8], new: Loaded) -> Option<Addr>;

    /// If `new` does what `old` does, in a longer way. The stub's target is what it has for `old.target`.
    fn rewritten(&self, old: &Insn, old_bytes: &[u8], new: Loaded) -> Option<Stub>;

    /// If `code` starts with a jump that reaches further than a direct one.
    fn far(&self, code: Loaded) -> Option<Far>;

    /// If `old` starts with a lookup in a switch table, and `new` is one in another table.
    fn lookups(&self, old: Loaded, new: Loaded) -> Option<Lookups>;

    /// The start of the first sequence in `code` that some processor is known to get wrong.
    fn erratum(&self, code: Loaded) -> Option<Addr>;

    /// If `new` is a branch on the condition of the branch `old`, or on the opposite one.
    fn branch(&self, old: Loaded, new: Loaded) -> Option<Branch>;

    /// If `new` calls or jumps to where `old` jumps, with the same registers. `old` starts with an indirect jump or an
    /// import stub, perhaps after a landing pad.
    fn bypass(&self, old: Loaded, new: Loaded) -> Option<Bypass>;

    /// If `new` tests the target of the indirect call or jump `old`. It may change the flags, and the place in which a
    /// call would store its return address.
    fn guard(&self, old: Loaded, new: Loaded) -> Option<Guard>;

    /// False only if no direct jump or call of `code` can lead to a `wanted` address that is more than `near` bytes
    /// away, however it is decoded. Faster than decoding.
    fn may_lead_far(&self, _code: Loaded, _near: u64, _wanted: &dyn Fn(Addr) -> bool) -> bool {
        true
    }

    /// If `new` only lowers the stack pointer, by how much. What it uncovers may get any value.
    fn stack_step(&self, _new: Loaded) -> Option<i64> {
        None
    }

    /// If `new` is a call for a callee whose frame is on the stack already. It may overwrite the word below that.
    fn framed_call(&self, _new: Loaded) -> Option<FramedCall> {
        None
    }

    /// If `new` adds one to a 64-bit word.
    fn counter(&self, new: Loaded) -> Option<Stub>;

    /// If `new` passes a number, and the target of the indirect call `old`, to a routine.
    fn probe(&self, old: Loaded, new: Loaded) -> Option<Stub>;
}
