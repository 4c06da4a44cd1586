//! Facts about instruction sets. No other crate knows an encoding.
//!
//! A backend states facts: what an instruction does, how far each form of a branch reaches, how a field is patched.
//! The algorithms that use them are written once, elsewhere.

mod aarch64;
mod builder;
mod code;
mod deferred;
mod effect;
pub mod effects;
mod flags;
mod insn;
mod locations;
mod moves;
mod rename;
pub mod routine;
mod short_reach;
mod summary;
mod synthetic;
pub mod text;
mod x86;

use std::ops::RangeInclusive;

pub use code::{Code, Field, Fixup, OutOfReach, Target};
pub use deferred::{Deferred, Source, StackAccess};
pub use effect::{Effect, Extend, Memory, Operation, Place, Reg, RegSet};
use effects::Effects;
pub use flags::{Flag, FlagUse, Flags};
use hotfold_base::{Addr, Machine};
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

/// One encoding of a jump or a conditional branch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Form {
    pub size: u8,
    /// The distances from its first byte that it can express.
    pub reach: RangeInclusive<i64>,
}

/// Facts that need no computing.
#[derive(Debug)]
pub struct Conventions {
    /// Every instruction's address is a multiple of this.
    pub instruction_align: u64,
    /// An instruction that traps, as long as `instruction_align`.
    pub trap: &'static [u8],
    /// The forms of an unconditional jump, by rising reach. The last one reaches any copy.
    pub jumps: &'static [Form],
    /// The DWARF number of the stack pointer.
    pub dwarf_stack_pointer: u16,
    pub stack_pointer: Reg,
    /// The names of the general registers, by number.
    pub register_names: &'static [&'static str],
    /// By how many bytes a call through a slot is longer than a direct one, if they are enough to matter.
    pub slot_growth: u32,
    /// Whether some markers admit an indirect jump, and no call.
    pub has_jump_markers: bool,
    pub frame_pointer: Reg,
    /// How many bytes below the stack pointer may hold data.
    pub red_zone: u32,
    /// The registers of a call's first two arguments.
    pub first_arguments: RegSet,
    /// Where a call leaves its return address; `None` if it pushes it.
    pub link_register: Option<Reg>,
    /// The registers in which `-fsplit-stack` passes two sizes to `__morestack`.
    pub split_stack_sizes: Option<RegSet>,
    /// Whether a subtraction sets the carry flag when it borrows, or else when it does not.
    pub carry_is_borrow: bool,
    /// How far the canonical frame address lies above the stack pointer when a function is entered.
    pub entry_frame_size: i64,
    /// The registers that the ABI lets a callee overwrite. Compilers keep values in them across some calls all the
    /// same, so this may make an analysis more precise but never proves a register free.
    pub scratch: RegSet,
    /// The registers that import stubs overwrite, and that compilers therefore keep no value in across a call.
    pub veneer_registers: RegSet,
    /// The stack pointer, and the link register where there is one. Code that uses neither can be inlined.
    pub linkage: RegSet,
}

/// In every method, `bytes` are those of `insn`.
pub trait Isa: Sync {
    fn conventions(&self) -> &'static Conventions;

    /// Decodes all of `bytes`, which are loaded at `addr`. What is no instruction comes out as [`Flow::Invalid`].
    fn decode(&self, bytes: &[u8], addr: Addr, out: &mut Vec<Insn>);

    /// Lifts the instruction that `bytes` start with into `out` (cleared first). False if it is no instruction that can
    /// be moved.
    fn lift(&self, bytes: &[u8], addr: Addr, out: &mut Effects) -> bool;

    /// The same without short cuts, and without regard to what comes before each instruction. For the verifier.
    fn decode_each(&self, bytes: &[u8], addr: Addr, out: &mut Vec<Insn>);

    /// The first of those. None if `bytes` are empty.
    fn decode_one(&self, bytes: &[u8], addr: Addr) -> Option<Insn>;

    /// A summary of what `insn` lifts to. Far slower than decoding.
    fn effect(&self, insn: &Insn, bytes: &[u8]) -> Effect {
        summary::effect(self, bytes, insn.addr)
    }

    /// A hash of the name of the operation that `bytes` start with. Profiles store it, so it must never change.
    fn opcode(&self, bytes: &[u8]) -> u16;

    /// A hash of `insn` without the addresses in it. Profiles store it, so it must never change.
    fn fingerprint(&self, insn: &Insn, bytes: &[u8]) -> u64;

    /// A hash of `insn` without its registers and stack slots either; none if it only moves a value between those.
    /// For a conditional branch, a number from 2 to 255 whose lowest bit alone tells it from its opposite.
    /// Profiles store it, so it must never change.
    fn loose_hash(&self, insn: &Insn, bytes: &[u8]) -> Option<u64>;

    /// The general register that has this number in unwind rows.
    fn register_of_dwarf(&self, number: u16) -> Option<Reg>;

    /// The inverse.
    fn dwarf_number(&self, reg: Reg) -> u16 {
        (0..u32::BITS as u16).find(|&number| self.register_of_dwarf(number) == Some(reg)).unwrap_or(reg.0.into())
    }

    /// False only if no instruction of `code` can name the memory at `base + offset`. Faster than decoding.
    fn may_address(&self, code: &[u8], base: Reg, offset: i64) -> bool;

    /// Whether programs often use this instruction. Data seldom decodes to many such in a row.
    fn is_common(&self, bytes: &[u8]) -> bool;

    /// The slot that the import stub which starts with `insns` jumps through.
    fn import_slot(&self, insns: &[Insn], bytes: &[u8]) -> Option<Addr>;

    /// None if the last of [`Conventions::jumps`] reaches as far as an unwind entry does.
    fn short_reach(&self) -> Option<&'static dyn ShortReach>;

    /// Whether `code`, whose fields need not be patched, avoids every processor's errata if it is loaded at `addr`.
    fn is_safe_at(&self, code: &[u8], addr: Addr) -> bool;

    /// The offsets of the instructions in `code` that some processor gets wrong after the one before them, at any address.
    /// A no-op between the two avoids that.
    fn hazards(&self, code: &[u8]) -> Vec<u32>;

    /// Appends an instruction, other than a direct jump or branch, so that it refers to what it did before.
    /// A call goes to its callee's copy.
    fn copy(&self, insn: &Insn, bytes: &[u8], code: &mut Code);

    /// Appends the jump with this index in [`Conventions::jumps`].
    fn jump(&self, form: usize, target: Target, code: &mut Code);

    /// Appends the code of `synthetic`. False, and nothing is appended, if the machine has no way to do it.
    fn build(&self, synthetic: &Synthetic, code: &mut Code) -> bool;

    fn can_build(&self, synthetic: &Synthetic) -> bool {
        self.build(synthetic, &mut Code::default())
    }

    /// One instruction that gives `to` a value and changes nothing else, if there is one.
    fn assign(&self, to: Reg, source: Source) -> Option<Encoded>;

    /// The same for a load or a store.
    fn access_stack(&self, access: StackAccess) -> Option<Encoded>;

    /// For [`rename_reads`]: `bytes` with `rename` applied to the fields that `choice` selects. The result may be any
    /// instruction, or none.
    fn rename_fields(&self, bytes: &[u8], choice: u8, rename: &dyn Fn(Reg) -> Reg) -> Option<rename::Bytes>;

    /// Whether a return does nothing but go back to where the last call came from.
    fn is_plain_return(&self, bytes: &[u8]) -> bool;

    /// Whether the import stub that `code` starts with, after its markers, does only what
    /// [`Synthetic::ThroughSlot`] does.
    fn is_plain_stub(&self, code: &[u8]) -> bool;

    /// How many instructions a [spare](Comparison::spare) register saves. None if `comparison` needs no register.
    fn worth_of_spare(&self, comparison: &Comparison) -> Option<u32>;

    /// The bytes of a branch that is taken if a [`Synthetic::Compare`] found its operands equal.
    fn branch_if_equal(&self) -> &'static [u8];

    /// The forms of a conditional branch, by rising reach.
    fn branch_forms(&self, bytes: &[u8]) -> &'static [Form];

    /// Whether a conditional branch has an opposite.
    fn can_invert(&self, bytes: &[u8]) -> bool;

    fn branch(&self, bytes: &[u8], form: usize, inverted: bool, target: Target, code: &mut Code);

    /// Appends `size` bytes of no-ops.
    fn pad(&self, size: u32, code: &mut Code);

    /// Makes the field at the start of `bytes`, which is loaded at `at`, refer to `target`.
    fn patch(&self, field: Field, bytes: &mut [u8], at: Addr, target: Addr) -> Result<(), OutOfReach>;

    /// Appends a routine that restores every register which it uses.
    fn routine(&self, routine: &routine::Routine, code: &mut Code);
}
