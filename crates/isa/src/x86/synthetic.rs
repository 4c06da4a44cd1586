//! The encodings of the instructions that hotfold adds.

use hotfold_base::Addr;

use super::counters;
use super::emit::{REG_FIELD, copy, opcode_index, pad, with_rel32};
use crate::{Code, Comparison, Encoded, Field, Reference, Synthetic, Target};

/// The bytes below the stack pointer that a signal handler leaves alone, and that may therefore hold data.
pub(super) const RED_ZONE: u32 = 128;
const REX_W: u8 = 0x48;
const REX_B: u8 = 1;
const NOTRACK: u8 = 0x3e;

pub(super) fn build(synthetic: &Synthetic, code: &mut Code) -> bool {
    match *synthetic {
        Synthetic::Nop => pad(1, code),
        Synthetic::ReserveSlot => code.put(&[0x50]), // push rax
        Synthetic::ReleaseSlot => code.put(&[0x48, 0x8d, 0x64, 0x24, 8]), // lea rsp, [rsp + 8]
        Synthetic::Call(target) => with_rel32(&[0xe8], Target::Code(target), code),
        Synthetic::CallIntoFrame { target, slot } => call_into_frame(target, slot, code),
        Synthetic::ThroughSlot { slot, is_call } => {
            with_rel32(if is_call { &[0xff, 0x15] } else { &[0xff, 0x25] }, Target::Fixed(slot), code);
        }
        Synthetic::CallInstead(ref jump) => with_operation(2, jump, code),
        Synthetic::Compare(ref comparison) => return compare(comparison, code),
        Synthetic::Count { index, style } => counters::count(Target::Counter(index), style, code),
        Synthetic::ChangeShard => counters::change_shard(code),
        Synthetic::RecordTarget { ref transfer, site } => return record_target(transfer, site, code),
        Synthetic::LookUp(_) | Synthetic::JumpToLookedUp => return false,
    }
    true
}

fn skip_red_zone(code: &mut Code) {
    code.put(&[0x48, 0x8d, 0x64, 0x24, 0x80]); // lea rsp, [rsp - 128]
    code.set_stack_depth(RED_ZONE);
}

fn return_to_red_zone(code: &mut Code) {
    code.put(&[0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0]); // lea rsp, [rsp + 128]
    code.set_stack_depth(0);
}

/// Appends `transfer` with another operation of its group on the same operand.
fn with_operation(operation: u8, transfer: &Encoded, code: &mut Code) {
    let modrm = code.bytes.len() + opcode_index(transfer.bytes()) + 1;
    copy(&transfer.insn, transfer.bytes(), code);
    code.bytes[modrm] = code.bytes[modrm] & !REG_FIELD | operation << 3;
}

/// A real call keeps the return predictor and the shadow stack in step. It comes last, so that it returns to the end.
fn call_into_frame(target: Addr, slot: u32, code: &mut Code) {
    const SKIPPED: u8 = 7 + 8 + 5;
    skip_red_zone(code);
    code.put(&[0xeb, SKIPPED]); // jmp 2f
    code.set_stack_depth(RED_ZONE + 8);
    code.put(&[0x8f, 0x84, 0x24]); // 1: pop [rsp + 128 + slot]
    code.put(&(RED_ZONE + slot).to_le_bytes());
    code.set_stack_depth(RED_ZONE);
    return_to_red_zone(code);
    with_rel32(&[0xe9], Target::Code(target), code); // jmp target
    code.set_stack_depth(RED_ZONE);
    code.put(&[0xe8]); // 2: call 1b
    code.put(&(-i32::from(SKIPPED) - 5).to_le_bytes());
}

/// The expected address, if it can be an immediate operand.
fn immediate(comparison: &Comparison) -> Option<u32> {
    let Target::Fixed(Addr(address @ ..0x8000_0000)) = comparison.expected else { return None };
    comparison.is_loaded_as_linked.then_some(address as u32)
}

pub(super) fn worth_of_spare(comparison: &Comparison) -> Option<u32> {
    immediate(comparison).is_none().then_some(if comparison.precedes_call { 2 } else { 4 })
}

fn compare(comparison: &Comparison, code: &mut Code) -> bool {
    let &Comparison { ref transfer, expected, precedes_call, .. } = comparison;
    let (prefixes, operation) = transfer.bytes().split_at(opcode_index(transfer.bytes()));
    if !matches!(prefixes, [] | [0x40..=0x4f] | [NOTRACK] | [NOTRACK, 0x40..=0x4f]) {
        return false;
    }
    if let Some(address) = immediate(comparison) {
        with_operand(0x81, 7, transfer, 4, code); // cmp operand, address
        code.put(&address.to_le_bytes());
        return true;
    }
    let compare_by = |spare: u8, code: &mut Code| {
        with_rel32(&[REX_W | spare >> 3 << 2, 0x8d, 0x05 | (spare & 7) << 3], expected, code); // lea spare, [expected]
        with_operand(0x39, spare, transfer, 0, code); // cmp operand, spare
    };
    if let Some(spare) = comparison.spare {
        compare_by(spare.0, code);
        return true;
    }
    // No register is known to be free, so one is borrowed. It waits where the return address will go, if there is a call.
    if stack_offset(transfer).is_some_and(|offset| offset < 0 || !precedes_call) {
        return false;
    }
    // The operand names at most two of rcx, rsi and rdi.
    let sib = operation.get(2).copied().filter(|_| operation[1] & 7 == 4).unwrap_or(operation[1]);
    let spare = [1, 6, 7].into_iter().find(|&spare| sib & 7 != spare && sib >> 3 & 7 != spare).unwrap_or(7);
    if precedes_call {
        code.put(&[REX_W, 0x89, 0x44 | spare << 3, 0x24, 0xf8]); // mov [rsp - 8], spare
    } else {
        skip_red_zone(code);
        code.put(&[0x50 | spare]); // push spare
        code.set_stack_depth(RED_ZONE + 8);
    }
    compare_by(spare, code);
    if precedes_call {
        code.put(&[REX_W, 0x8b, 0x44 | spare << 3, 0x24, 0xf8]); // mov spare, [rsp - 8]
    } else {
        code.put(&[0x58 | spare]); // pop spare
        code.set_stack_depth(RED_ZONE);
        return_to_red_zone(code);
    }
    true
}

/// Appends a 64-bit operation on the operand of `transfer`, up to the `immediate` bytes that are to follow.
fn with_operand(opcode: u8, reg: u8, transfer: &Encoded, immediate: u8, code: &mut Code) {
    const REX_X_AND_B: u8 = 0b11;
    let (prefixes, operation) = transfer.bytes().split_at(opcode_index(transfer.bytes()));
    let rex = prefixes.last().filter(|&&prefix| prefix != NOTRACK).map_or(0, |rex| rex & REX_X_AND_B);
    code.put(&[REX_W | rex | reg >> 3 << 2, opcode, operation[1] & !REG_FIELD | (reg & 7) << 3]);
    match transfer.insn.reference {
        Reference::Access => code.put_field(4, Field(immediate), Target::Fixed(transfer.insn.target)),
        _ => code.put(&operation[2..]),
    }
}

/// The displacement of the operand of `transfer`, if that is in memory and counts from the stack pointer.
fn stack_offset(transfer: &Encoded) -> Option<i32> {
    let (prefixes, operation) = transfer.bytes().split_at(opcode_index(transfer.bytes()));
    let is_extended = prefixes.last().is_some_and(|rex| rex & 0xf0 == 0x40 && rex & REX_B != 0);
    match *operation {
        [_, modrm, sib, ref displacement @ ..] if modrm & 7 == 4 && sib & 7 == 4 && !is_extended => match *displacement
        {
            [near] => Some((near as i8).into()),
            _ => Some(displacement.first_chunk().map_or(0, |far| i32::from_le_bytes(*far))),
        },
        _ => None,
    }
}

/// `push target; push site; call recorder`, below the red zone. The recorder pops the two.
fn record_target(transfer: &Encoded, site: u32, code: &mut Code) -> bool {
    const PUSH: u8 = 6;
    let (prefixes, operation) = transfer.bytes().split_at(opcode_index(transfer.bytes()));
    let offset = stack_offset(transfer).map(|offset| offset.checked_add_unsigned(counters::SKIPPED));
    // Other prefixes may mean something else on a push.
    if !matches!(prefixes, [] | [0x40..=0x4f]) || offset == Some(None) || transfer.bytes()[1..] == [0xd4] {
        return false;
    }
    counters::skip(code);
    match offset.flatten() {
        Some(offset) => {
            code.put(prefixes);
            code.put(&[0xff, 0x84 | PUSH << 3, operation[2]]);
            code.put(&offset.to_le_bytes());
        }
        None => with_operation(PUSH, transfer, code),
    }
    code.set_stack_depth(counters::SKIPPED + 8);
    code.put(&[0x68]);
    code.put(&site.to_le_bytes());
    code.set_stack_depth(counters::SKIPPED + 16);
    with_rel32(&[0xe8], Target::Recorder, code);
    code.set_stack_depth(counters::SKIPPED);
    counters::unskip(code);
    true
}
