//! The code of one instruction of a region.

use hotfold_ir::{Instruction, Op};
use hotfold_isa::{Code, Isa, Synthetic};
use hotfold_records::ClaimKind;

/// Appends the code of `instruction`, and returns what the address map calls it. An instruction that the machine
/// cannot build gets no code, and so fails its proof.
#[inline]
pub(super) fn append(isa: &dyn Isa, instruction: &Instruction, code: &mut Code) -> ClaimKind {
    match &instruction.op {
        Op::Copy(encoded) => {
            let start = code.offset();
            isa.copy(&encoded.insn, encoded.bytes(), code);
            if code.offset() - start == u32::from(encoded.insn.len) { ClaimKind::Copy } else { ClaimKind::Rewritten }
        }
        Op::BreakpointSite => {
            isa.build(&Synthetic::Nop, code);
            ClaimKind::Landmark
        }
        Op::Synthetic(synthetic) => {
            isa.build(synthetic, code);
            kind_of(synthetic)
        }
    }
}

fn kind_of(synthetic: &Synthetic) -> ClaimKind {
    match synthetic {
        Synthetic::Nop => ClaimKind::Padding,
        Synthetic::ReserveSlot | Synthetic::ReleaseSlot => ClaimKind::Slot,
        Synthetic::ThroughSlot { is_call: false, .. } => ClaimKind::Jump,
        Synthetic::Call(_)
        | Synthetic::CallIntoFrame { .. }
        | Synthetic::CallInstead(_)
        | Synthetic::ThroughSlot { .. } => ClaimKind::Call,
        Synthetic::Compare(_) => ClaimKind::Guard,
        Synthetic::Count { .. } => ClaimKind::Counter,
        Synthetic::RecordTarget { .. } => ClaimKind::TargetProbe,
        Synthetic::LookUp(_) => ClaimKind::Lookup,
        Synthetic::JumpToLookedUp => ClaimKind::Rewritten,
    }
}
