use std::cell::RefCell;

use hotfold_base::Addr;
use iced_x86::{
    ConditionCode, Instruction, InstructionInfoFactory, InstructionInfoOptions, Mnemonic, OpAccess, OpKind, Register,
};

use super::decode::decoder;
use crate::{Effect, Extend, Flow, Insn, Memory, Operation, Place, Reg, RegSet};

thread_local! {
    static FACTORY: RefCell<InstructionInfoFactory> = RefCell::new(InstructionInfoFactory::new());
}

pub(super) fn effect(insn: &Insn, bytes: &[u8]) -> Effect {
    let raw = decoder(bytes, insn.addr).decode();
    let operation = operation(insn, &raw).unwrap_or_else(|| classify(&raw));
    let mut effect = Effect { operation, reads: RegSet::default(), writes: RegSet::default() };
    FACTORY.with_borrow_mut(|factory| {
        for used in factory.info_options(&raw, InstructionInfoOptions::NO_MEMORY_USAGE).used_registers() {
            let Some(set) = general(used.register()).map(RegSet::of) else { continue };
            let (reads, writes) = match used.access() {
                OpAccess::Read | OpAccess::CondRead => (true, false),
                OpAccess::Write => (false, true),
                OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite => (true, true),
                _ => (false, false),
            };
            effect.reads = if reads { effect.reads.with(set) } else { effect.reads };
            effect.writes = if writes { effect.writes.with(set) } else { effect.writes };
        }
    });
    if depends_on_the_stack(&raw) {
        effect.reads = effect.reads.with(super::CONVENTIONS.linkage);
    }
    if ignores_old_value(&raw) {
        effect.reads = effect.reads.without(effect.writes);
    }
    effect
}

/// A system call may come back on another stack, as `clone` does. The others work on the shadow stack.
fn depends_on_the_stack(raw: &Instruction) -> bool {
    use Mnemonic::{Incsspd, Incsspq, Int, Rdsspd, Rdsspq, Rstorssp, Saveprevssp, Syscall, Sysenter};
    matches!(raw.mnemonic(), Syscall | Sysenter | Int | Rdsspd | Rdsspq | Incsspd | Incsspq | Rstorssp | Saveprevssp)
}

/// `sbb eax, eax` and `or eax, -1` only seem to read their destination.
fn ignores_old_value(raw: &Instruction) -> bool {
    raw.op0_kind() == OpKind::Register
        && match raw.mnemonic() {
            Mnemonic::Sbb => raw.op0_register() == raw.op1_register(),
            Mnemonic::Or => raw.try_immediate(1).is_ok_and(|value| value == u64::MAX),
            _ => false,
        }
}

fn general(register: Register) -> Option<Reg> {
    register.is_gpr().then(|| Reg(register.full_register().number() as u8))
}

/// A register operand that is wide enough for a write to replace the whole register.
fn whole(raw: &Instruction, operand: u32) -> Option<Reg> {
    general(raw.op_register(operand)).filter(|_| raw.op_register(operand).size() >= 4)
}

fn memory(raw: &Instruction) -> Option<Memory> {
    (!matches!(raw.segment_prefix(), Register::FS | Register::GS)).then(|| Memory {
        base: general(raw.memory_base()),
        index: general(raw.memory_index()),
        scale: raw.memory_index_scale() as u8,
        offset: raw.memory_displacement64() as i64,
    })
}

fn operation(insn: &Insn, raw: &Instruction) -> Option<Operation> {
    let immediate = || raw.try_immediate(1).ok();
    Some(match raw.mnemonic() {
        _ if insn.flow == Flow::IndirectJump => match general(raw.op0_register()) {
            Some(reg) => Operation::JumpTo(reg),
            None => Operation::JumpThrough(memory(raw)?),
        },
        _ if insn.flow == Flow::Branch => range_check(raw.condition_code())?,
        Mnemonic::Mov if raw.op0_kind() == OpKind::Memory && raw.op1_register().size() == 8 => {
            Operation::Store { from: general(raw.op1_register())?, to: memory(raw)? }
        }
        Mnemonic::Mov | Mnemonic::Movzx | Mnemonic::Movsx | Mnemonic::Movsxd => transfer(raw)?,
        Mnemonic::Cdqe => Operation::Move { to: Reg(0), from: Reg(0), extend: Extend { size: 4, signed: true } },
        Mnemonic::Lea => address(whole(raw, 0)?, memory(raw)?)?,
        Mnemonic::Add if raw.op0_register().size() == 8 => {
            let to = whole(raw, 0)?;
            match immediate() {
                Some(by) => Operation::Offset { to, from: to, by: by as i64 },
                None => Operation::Add { to, left: to, right: whole(raw, 1)?, extend: Extend::NONE, shift: 0 },
            }
        }
        Mnemonic::Cmp => {
            let (value, size) = match raw.op0_kind() {
                OpKind::Memory => (Place::Memory(memory(raw)?), raw.memory_size().size() as u8),
                _ => (Place::Reg(general(raw.op0_register())?), raw.op0_register().size() as u8),
            };
            Operation::Compare { value, size, with: Extend { size, signed: false }.apply(immediate()?) }
        }
        _ => return None,
    })
}

fn transfer(raw: &Instruction) -> Option<Operation> {
    let (to, signed) = (whole(raw, 0)?, matches!(raw.mnemonic(), Mnemonic::Movsx | Mnemonic::Movsxd));
    let extend = |size: usize| Extend { size: size as u8, signed };
    Some(match raw.op1_kind() {
        OpKind::Register => {
            Operation::Move { to, from: general(raw.op1_register())?, extend: extend(raw.op1_register().size()) }
        }
        OpKind::Memory => Operation::Load { to, from: memory(raw)?, extend: extend(raw.memory_size().size()) },
        _ => Operation::Constant { to, value: Addr(raw.try_immediate(1).ok()?) },
    })
}

fn address(to: Reg, memory: Memory) -> Option<Operation> {
    Some(match (memory.base, memory.index, memory.offset) {
        (None, None, value) => Operation::Constant { to, value: Addr(value as u64) },
        (Some(from), None, by) => Operation::Offset { to, from, by },
        (Some(left), Some(right), 0) => {
            Operation::Add { to, left, right, extend: Extend::NONE, shift: memory.scale.trailing_zeros() as u8 }
        }
        _ => return None,
    })
}

fn range_check(condition: ConditionCode) -> Option<Operation> {
    let (in_range_if_taken, inclusive) = match condition {
        ConditionCode::a => (false, true),
        ConditionCode::ae => (false, false),
        ConditionCode::be => (true, true),
        ConditionCode::b => (true, false),
        _ => return None,
    };
    Some(Operation::RangeCheck { in_range_if_taken, inclusive })
}

fn classify(raw: &Instruction) -> Operation {
    use Mnemonic::{Adc, Add, Dec, Imul, Inc, Lea, Neg, Or, Sbb, Shl, Sub, Xor};
    let computes = matches!(raw.mnemonic(), Adc | Add | Dec | Imul | Inc | Lea | Neg | Or | Sbb | Shl | Sub | Xor);
    let clears = raw.mnemonic() == Xor && raw.op0_register() == raw.op1_register();
    if computes && !clears { Operation::Arithmetic } else { Operation::Other }
}
