//! Which flags an instruction reads, and which it is sure to overwrite.

use iced_x86::{FlowControl, Instruction, Mnemonic, Register, RflagsBits};

use crate::{Flag, FlagUse, Flags};

pub(super) fn flag_use(raw: &Instruction) -> FlagUse {
    let mut overwrites = from_bits(raw.rflags_modified() & !raw.rflags_undefined());
    // The manuals leave the adjust flag undefined after logic and shifts, but every processor writes it along with the
    // parity.
    if overwrites.contains(Flag::Parity) {
        overwrites |= Flags::of(&[Flag::Adjust]);
    }
    // The kernel restores the flags after a system call or a trap.
    let may_keep_them = may_do_nothing(raw) || raw.flow_control() != FlowControl::Next;
    FlagUse { reads: from_bits(raw.rflags_read()), overwrites: if may_keep_them { Flags::NONE } else { overwrites } }
}

/// The flags that may get a new value. The kernel restores them all after a system call or a trap.
pub(super) fn changed(raw: &Instruction) -> Flags {
    let are_restored = raw.mnemonic() == Mnemonic::Syscall || raw.flow_control() == FlowControl::Interrupt;
    // The decoder takes a rotation through the carry by the full width for none, but it leaves the overflow undefined.
    let rotates = matches!(raw.mnemonic(), Mnemonic::Rcl | Mnemonic::Rcr);
    let overflow = if rotates { RflagsBits::OF } else { 0 };
    if are_restored { Flags::NONE } else { from_bits(raw.rflags_modified() | overflow) }
}

/// Whether the use of the flags differs between instructions of this one's encoding.
pub(super) fn depends_on_operands(raw: &Instruction) -> bool {
    is_shift(raw) || raw.is_string_instruction()
}

/// With a count of zero, a shift or a repeated comparison leaves the flags alone.
fn may_do_nothing(raw: &Instruction) -> bool {
    is_shift(raw) && raw.op_register(raw.op_count().saturating_sub(1)) == Register::CL
        || raw.is_string_instruction() && (raw.has_repe_prefix() || raw.has_repne_prefix())
}

fn is_shift(raw: &Instruction) -> bool {
    use Mnemonic::{Rcl, Rcr, Rol, Ror, Sal, Sar, Shl, Shld, Shr, Shrd};
    matches!(raw.mnemonic(), Rcl | Rcr | Rol | Ror | Sal | Sar | Shl | Shld | Shr | Shrd)
}

fn from_bits(bits: u32) -> Flags {
    const BITS: [u32; 6] =
        [RflagsBits::CF, RflagsBits::ZF, RflagsBits::SF, RflagsBits::OF, RflagsBits::PF, RflagsBits::AF];
    Flag::ALL.into_iter().zip(BITS).filter(|(_, bit)| bits & bit != 0).map(|(flag, _)| flag).collect()
}
