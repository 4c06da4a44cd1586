//! Work that the original has done, and that new code has put off in the hope that it will never be needed.
//!
//! ```text
//! original              new code       what is deferred after it
//! push rbx                             stack=8 [0]=rbx
//! mov  rbx, rdi                        stack=8 [0]=rbx rbx=rdi
//! mov  eax, [rbx]       mov eax, [rdi]
//! pop  rbx                             [-8]=rbx
//! ```

use smallvec::SmallVec;

use crate::{Reg, RegSet};

/// A value in terms of the registers that the new code has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Register(Reg),
    /// The low 32 bits of the register, widened with zeros.
    LowHalf(Reg),
    Constant(i64),
    /// The address this many bytes above the stack pointer.
    Stack(i32),
}

impl Source {
    pub fn register(self) -> Option<Reg> {
        if let Self::Register(reg) | Self::LowHalf(reg) = self { Some(reg) } else { None }
    }
}

/// What turns the state of the new code into the original's. All of it happens at once.
///
/// Places on the stack count from where the stack pointer would be if nothing were deferred.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Deferred {
    /// How far the stack pointer lies above that.
    pub stack: i32,
    /// The slots in which the original has saved a value, each with the register that still holds it. Sorted.
    pub saves: SmallVec<[(i32, Reg); 8]>,
    /// The registers in which the original has another value, each with that value. Sorted.
    pub moves: SmallVec<[(Reg, Source); 4]>,
}

impl Deferred {
    pub fn is_empty(&self) -> bool {
        self.stack == 0 && self.saves.is_empty() && self.moves.is_empty()
    }

    pub fn saved_in(&self, slot: i32) -> Option<Reg> {
        self.saves.iter().find(|save| save.0 == slot).map(|save| save.1)
    }

    pub fn source_of(&self, reg: Reg) -> Option<Source> {
        self.moves.iter().find(|entry| entry.0 == reg).map(|entry| entry.1)
    }

    /// The destinations of the moves.
    pub fn moved(&self) -> RegSet {
        self.moves.iter().map(|entry| entry.0).collect()
    }
}

/// A load or a store of whole registers at a fixed place on the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StackAccess {
    pub is_store: bool,
    /// From the stack pointer before the instruction.
    pub offset: i32,
    pub first: Reg,
    /// The register for the next word up.
    pub second: Option<Reg>,
    /// What the instruction adds to the stack pointer.
    pub step: i32,
}

impl StackAccess {
    pub const WORD: i32 = 8;

    /// Each register with the offset of its word.
    pub fn words(self) -> impl Iterator<Item = (i32, Reg)> + Clone {
        [(self.offset, self.first)].into_iter().chain(self.second.map(|reg| (self.offset + Self::WORD, reg)))
    }
}
