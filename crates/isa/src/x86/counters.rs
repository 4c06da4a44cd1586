//! The forms of a counter.
//!
//! ```text
//! plain                  with live flags              sharded
//! inc [counter]          mov rcx, [counter]           imul ecx, esp, 125
//!                        lea rcx, [rcx + 1]           add  ecx, [salt]
//!                        mov [counter], rcx           shr  ecx, 24
//!                                                     shl  ecx, 12
//!                                                     lea  rdx, [counter]
//!                                                     inc  [rdx + rcx]
//! ```

use crate::{Code, CounterAction, CounterStyle, Field, Target};

/// The red zone and one word: that of an inlined callee lies lower by the return address that was not pushed.
pub(super) const SKIPPED: u32 = 136;
const REX: u8 = 0x40;
const WIDE: u8 = 8;
const RSP: u8 = 4;

#[derive(Clone, Copy)]
enum Operand {
    Register(u8),
    At(Target),
    /// The base is never rbp or r13, which would need a displacement.
    Sum {
        base: u8,
        index: u8,
    },
}

pub(super) fn skip(code: &mut Code) {
    code.put(&[0x48, 0x8d, 0xa4, 0x24]); // lea rsp, [rsp - SKIPPED]
    code.put(&SKIPPED.wrapping_neg().to_le_bytes());
    code.set_stack_depth(SKIPPED);
}

pub(super) fn unskip(code: &mut Code) {
    code.put(&[0x48, 0x8d, 0xa4, 0x24]); // lea rsp, [rsp + SKIPPED]
    code.put(&SKIPPED.to_le_bytes());
    code.set_stack_depth(0);
}

pub(super) fn count(counter: Target, style: CounterStyle, code: &mut Code) {
    // Several times faster than saving the flags.
    let avoids_flags = style.keep_flags && style.action == CounterAction::Increment && !style.atomic && !style.sharded;
    let (registers, free) = style.registers([1, 2]);
    let needed = if style.sharded { 2 } else { usize::from(avoids_flags) };
    let saved = &registers[free.min(needed)..needed];
    with_saved(saved, style.keep_flags && !avoids_flags, code, |code| match registers {
        [value, _] if avoids_flags => {
            put(WIDE, 0x8b, value, Operand::At(counter), &[], code); // mov
            code.put(&[REX | WIDE | value >> 3 << 2 | value >> 3, 0x8d, 0x44 | (value & 7) << 3, 0x20 | value & 7, 1]); // lea
            put(WIDE, 0x89, value, Operand::At(counter), &[], code); // mov
        }
        [base, index] | [index, base] if style.sharded && base & 7 != 5 => {
            put(0, 0x6b, index, Operand::Register(RSP), &[CounterStyle::SHARD_FACTOR], code); // imul
            put(0, 0x03, index, Operand::At(Target::Salt(0)), &[], code); // add
            put(0, 0xc1, 5, Operand::Register(index), &[32 - CounterStyle::SHARDS.ilog2() as u8], code); // shr
            put(0, 0xc1, 4, Operand::Register(index), &[CounterStyle::SHARD_STRIDE.ilog2() as u8], code); // shl
            put(WIDE, 0x8d, base, Operand::At(counter), &[], code); // lea
            act(Operand::Sum { base, index }, style, code);
        }
        _ => act(Operand::At(counter), style, code),
    });
}

pub(super) fn change_shard(code: &mut Code) {
    code.put(&[0x83, 0xf8, 1]); // cmp eax, 1
    put(0, 0x80, 3, Operand::At(Target::Salt(3)), &[3u8.wrapping_neg()], code); // sbb
}

fn act(word: Operand, style: CounterStyle, code: &mut Code) {
    code.put(if style.atomic { &[0xf0] } else { &[] });
    match style.action {
        CounterAction::Increment => put(WIDE, 0xff, 0, word, &[], code), // inc
        CounterAction::Tick => put(WIDE, 0xd1, 4, word, &[], code),      // shl
        CounterAction::Pause => put(WIDE, 0x83, 1, word, &[CounterStyle::PAUSE_BIT], code), // or
    }
}

/// Appends `body`, with `registers` saved around it, and the flags if asked. The registers are among the first eight.
fn with_saved(registers: &[u8], flags: bool, code: &mut Code, body: impl FnOnce(&mut Code)) {
    if registers.is_empty() && !flags {
        return body(code);
    }
    let pushes_and_pops = registers.iter().map(|reg| (0x50 | reg, 0x58 | reg)).chain(flags.then_some((0x9c, 0x9d)));
    let mut depth = SKIPPED;
    skip(code);
    for (push, _) in pushes_and_pops.clone() {
        depth += 8;
        code.put(&[push]);
        code.set_stack_depth(depth);
    }
    body(code);
    for (_, pop) in pushes_and_pops.rev() {
        depth -= 8;
        code.put(&[pop]);
        code.set_stack_depth(depth);
    }
    unskip(code);
}

fn put(width: u8, opcode: u8, reg: u8, operand: Operand, immediate: &[u8], code: &mut Code) {
    let (high, modrm) = match operand {
        Operand::Register(rm) => (rm >> 3, 0xc0 | rm & 7),
        Operand::At(_) => (0, 5),
        Operand::Sum { base, index } => (index >> 3 << 1 | base >> 3, 4),
    };
    let rex = REX | width | reg >> 3 << 2 | high;
    code.put(&[rex, opcode, modrm | (reg & 7) << 3][usize::from(rex == REX)..]);
    match operand {
        Operand::Register(_) => {}
        Operand::At(target) => code.put_field(4, Field(immediate.len() as u8), target),
        Operand::Sum { base, index } => code.put(&[(index & 7) << 3 | base & 7]),
    }
    code.put(immediate);
}
