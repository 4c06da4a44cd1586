//! Facts about instruction sets. No other crate knows an encoding.
//!
//! A backend states facts: what an instruction does, how far each form of a branch reaches, how a field is patched.
//! The algorithms that use them are written once, elsewhere.

mod aarch64;
mod backend;
mod builder;
mod code;
mod conventions;
mod deferred;
mod effect;
pub mod effects;
mod flags;
mod insn;
mod locations;
mod memo;
mod moves;
mod rename;
pub mod routine;
mod short_reach;
mod summary;
mod synthetic;
pub mod text;
mod x86;

pub use backend::Isa;
pub use code::{Code, Field, Fixup, OutOfReach, Target};
pub use conventions::{Conventions, Form};
pub use deferred::{Deferred, Source, StackAccess};
pub use effect::{Effect, Extend, Memory, Operation, Place, Reg, RegSet};
pub use flags::{Flag, FlagUse, Flags};
use hotfold_base::Machine;
pub use insn::{Flow, Insn, Reference, Role};
pub use locations::Locations;
pub use rename::rename_reads;
pub use short_reach::{Detour, ShortReach};
pub use synthetic::{Comparison, CounterAction, CounterStyle, Encoded, Synthetic};

pub fn for_machine(machine: Machine) -> &'static dyn Isa {
    match machine {
        Machine::X86_64 => &x86::X86,
        Machine::Aarch64 => &aarch64::Aarch64,
    }
}
