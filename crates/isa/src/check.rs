//! Recognises finished code, for the verifier.
//!
//! A backend's checker is written from the decoder's side. It shares no table or function with the encoders, so that
//! one mistake cannot be made in both.

use hotfold_base::{Addr, Machine};
use smallvec::SmallVec;

use crate::Insn;

/// The checker for `machine`, if there is one.
pub fn for_machine(machine: Machine) -> Option<&'static dyn Check> {
    match machine {
        Machine::X86_64 => Some(&crate::x86::Checker),
        Machine::Aarch64 => None,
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

/// Each method that takes `new` code answers `None` unless all of that code is what the method looks for.
pub trait Check: Sync {
    /// Decodes the first instruction only.
    fn first(&self, code: Loaded) -> Option<Insn>;

    /// If `new` is `old` in all but a field that holds a relative address, what it has for `old.target`.
    fn copy(&self, old: &Insn, old_bytes: &[u8], new: Loaded) -> Option<Addr>;

    /// If `new` is a branch on the condition of the branch `old`, or on the opposite one.
    fn branch(&self, old: Loaded, new: Loaded) -> Option<Branch>;

    /// If `new` adds one to a 64-bit word.
    fn counter(&self, new: Loaded) -> Option<Stub>;

    /// If `new` passes a number, and the target of the indirect call `old`, to a routine.
    fn probe(&self, old: Loaded, new: Loaded) -> Option<Stub>;
}
