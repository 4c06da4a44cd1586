//! What each instruction set provides.

use hotfold_base::Addr;

use crate::code::Bytes;
use crate::effects::Effects;
use crate::{
    Code, Comparison, Conventions, Effect, Encoded, Field, Form, Insn, OutOfReach, Reg, ShortReach, Source,
    StackAccess, Synthetic, Target, routine,
};

/// In every method, `bytes` are those of `insn`.
pub trait Isa: Sync {
    fn conventions(&self) -> &'static Conventions;

    /// Decodes all of `bytes`, which are loaded at `addr`. What is no instruction comes out as [`Flow::Invalid`](crate::Flow::Invalid).
    fn decode(&self, bytes: &[u8], addr: Addr, out: &mut Vec<Insn>);

    /// Lifts the instruction that `bytes` start with into `out` (cleared first). False if it is no instruction that can
    /// be moved.
    fn lift(&self, bytes: &[u8], addr: Addr, out: &mut Effects) -> bool;

    /// The same without short cuts, and without regard to what comes before each instruction. For the verifier.
    fn decode_each(&self, bytes: &[u8], addr: Addr, out: &mut Vec<Insn>);

    /// The first of those. None if `bytes` are empty.
    fn decode_one(&self, bytes: &[u8], addr: Addr) -> Option<Insn>;

    /// A summary of what `insn` lifts to. Far slower than decoding.
    fn effect(&self, insn: &Insn, bytes: &[u8]) -> Effect;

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

    /// For [`rename_reads`](crate::rename_reads): `bytes` with `rename` applied to the fields that `choice` selects. The result may be any
    /// instruction, or none.
    fn rename_fields(&self, bytes: &[u8], choice: u8, rename: &dyn Fn(Reg) -> Reg) -> Option<Bytes>;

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

/// The instruction that `bytes` start with, which does not depend on its address.
pub(crate) fn encoded(isa: &dyn Isa, bytes: &[u8]) -> Option<Encoded> {
    isa.decode_one(bytes, Addr(0)).map(|insn| Encoded::new(insn, bytes))
}
