//! The code of one instruction of a region.

use hotfold_ir::{Instruction, Op};
use hotfold_isa::{Code, Isa, Synthetic};
use hotfold_records::RunKind;

/// Appends the code of `instruction`, and returns what the address map calls it. An instruction that the machine
/// cannot build gets no code, and so fails its proof.
#[inline]
pub(super) fn append(isa: &dyn Isa, instruction: &Instruction, code: &mut Code) -> RunKind {
    match &instruction.op {
        Op::Copy(encoded) => {
            let start = code.offset();
            isa.copy(&encoded.insn, encoded.bytes(), code);
            if code.offset() - start == u32::from(encoded.insn.len) { RunKind::Copy } else { RunKind::Rewritten }
        }
        Op::Rewritten(encoded) => {
            isa.copy(&encoded.insn, encoded.bytes(), code);
            RunKind::Rewritten
        }
        Op::Compensation(encoded) => {
            code.put(encoded.bytes());
            RunKind::Compensation
        }
        Op::Synthetic(synthetic) => {
            isa.build(synthetic, code);
            kind_of(synthetic)
        }
    }
}

fn kind_of(synthetic: &Synthetic) -> RunKind {
    match synthetic {
        Synthetic::Nop => RunKind::Padding,
        Synthetic::ReserveSlot | Synthetic::ReleaseSlot => RunKind::Compensation,
        Synthetic::ThroughSlot { is_call: false, .. } => RunKind::Jump,
        Synthetic::Call(_)
        | Synthetic::CallIntoFrame { .. }
        | Synthetic::CallInstead(_)
        | Synthetic::ThroughSlot { .. } => RunKind::Call,
        Synthetic::Compare(_) => RunKind::PromotionTest,
        Synthetic::Count { .. } | Synthetic::ChangeShard => RunKind::Counter,
        Synthetic::RecordTarget { .. } => RunKind::TargetProbe,
        Synthetic::LookUp(_) => RunKind::Lookup,
        Synthetic::JumpToLookedUp => RunKind::Rewritten,
    }
}
