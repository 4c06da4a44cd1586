//! What instructions do to the general registers. A register that may or may not be written counts as read too.

use hotfold_base::Addr;

use super::word::{LINK, Word, ZR, is};
use crate::{Effect, Extend, Flow, Insn, Memory, Operation, Place, Reg, RegSet};

const UNSIGNED_WORD: Extend = Extend { size: 4, signed: false };

pub(super) fn effect(insn: &Insn, bytes: &[u8]) -> Effect {
    let word = Word::read(bytes);
    let (operation, reads, writes) = match word.bits(25, 4) {
        0b1000 | 0b1001 => with_immediate(word, insn),
        0b0101 | 0b1101 => with_registers(word),
        0b1010 | 0b1011 => control(word, insn),
        0b0100 | 0b0110 | 0b1100 | 0b1110 => transfer(word, insn),
        0b0111 | 0b1111 => floating(word),
        // SVE and SME, which also index by w8 to w15.
        _ => (Operation::Other, or_sp(word.rd()) | or_sp(word.rn()) | or_sp(word.rm()) | 0xff00, or_sp(word.rd())),
    };
    Effect { operation, reads: RegSet(reads), writes: RegSet(writes) }
}

/// The operation, the registers that are read, and those that are written.
type Parts = (Operation, u32, u32);

/// An operand in which 31 is the stack pointer.
fn or_sp(register: u8) -> u32 {
    1 << register
}

/// An operand in which 31 is zero.
fn or_zero(register: u8) -> u32 {
    if register == ZR { 0 } else { 1 << register }
}

fn general(register: u8) -> Option<Reg> {
    (register != ZR).then_some(Reg(register))
}

fn width(word: Word) -> Extend {
    if word.bit(31) { Extend::NONE } else { UNSIGNED_WORD }
}

/// `operation` of the destination, unless that is the zero register.
fn into(word: Word, operation: impl FnOnce(Reg) -> Option<Operation>) -> Operation {
    general(word.rd()).map_or(Operation::Other, |to| operation(to).unwrap_or(Operation::Arithmetic))
}

fn with_immediate(word: Word, insn: &Insn) -> Parts {
    let (rd, rn) = (word.rd(), word.rn());
    match word.bits(23, 3) {
        0b000 | 0b001 => (into(word, |to| Some(Operation::Constant { to, value: insn.target })), 0, or_zero(rd)),
        0b010 => (add_immediate(word), or_sp(rn), if word.bit(29) { or_zero(rd) } else { or_sp(rd) }),
        0b100 => (into(word, |_| None), or_zero(rn), if word.bits(29, 2) == 0b11 { or_zero(rd) } else { or_sp(rd) }),
        0b101 => {
            let value = Addr(u64::from(word.bits(5, 16)) << (word.bits(21, 2) * 16));
            let operation = into(word, |to| (word.bits(29, 2) == 0b10).then_some(Operation::Constant { to, value }));
            (operation, if word.bits(29, 2) == 0b11 { or_zero(rd) } else { 0 }, or_zero(rd))
        }
        0b110 => {
            let kept = if word.bits(29, 2) == 0b01 { or_zero(rd) } else { 0 };
            (into(word, |to| bit_field(word, to)), or_zero(rn) | kept, or_zero(rd))
        }
        0b111 => (Operation::Arithmetic, or_zero(rn) | or_zero(word.rm()), or_zero(rd)),
        _ => (Operation::Arithmetic, or_sp(rn) | or_sp(rd), or_sp(rd)),
    }
}

fn add_immediate(word: Word) -> Operation {
    let number = u64::from(word.bits(10, 12)) << (word.bits(22, 1) * 12);
    let (subtracts, sets_flags) = (word.bit(30), word.bit(29));
    match (sets_flags, word.rd()) {
        (true, ZR) if subtracts => {
            Operation::Compare { value: Place::Reg(Reg(word.rn())), size: width(word).size, with: number }
        }
        (true, ZR) => Operation::Other,
        (_, to) if word.bit(31) => {
            let by = if subtracts { -(number as i64) } else { number as i64 };
            Operation::Offset { to: Reg(to), from: Reg(word.rn()), by }
        }
        _ => Operation::Arithmetic,
    }
}

/// `uxtb`, `sxtw` and their kin.
fn bit_field(word: Word, to: Reg) -> Option<Operation> {
    let (kind, lowest, highest) = (word.bits(29, 2), word.bits(16, 6), word.bits(10, 6));
    let extends = (kind == 0b10 || kind == 0b00 && word.bit(31)) && lowest == 0 && matches!(highest, 7 | 15 | 31);
    let extend = Extend { size: highest as u8 / 8 + 1, signed: kind == 0b00 };
    general(word.rn()).filter(|_| extends).map(|from| Operation::Move { to, from, extend })
}

/// What the `option` field does to a register.
fn extension(word: Word) -> Extend {
    let size = 1 << word.bits(13, 2);
    Extend { size, signed: word.bit(15) && size < 8 }
}

fn with_registers(word: Word) -> Parts {
    let (rd, rn, rm) = (word.rd(), word.rn(), word.rm());
    let add = |extend, shift: u32| {
        into(word, |to| {
            Some(Operation::Add { to, left: general(rn)?, right: general(rm)?, extend, shift: shift as u8 })
        })
    };
    let operation = match () {
        () if is!(word, ".010 1010 000. .... 0000 0011 111") => into(word, |to| {
            Some(general(rm).map_or(Operation::Other, |from| Operation::Move { to, from, extend: width(word) }))
        }),
        () if is!(word, "1000 1011 000") => add(Extend::NONE, word.bits(10, 6)),
        () if is!(word, "1000 1011 001") => add(extension(word), word.bits(10, 3)),
        // Comparisons with a condition, and selections.
        () if is!(word, "...1 1010 010" | "...1 1010 100") => Operation::Other,
        () => into(word, |_| None),
    };
    let (reads, writes) = match () {
        () if is!(word, "...0 1011 ..1") => {
            (or_sp(rn) | or_zero(rm), if word.bit(29) { or_zero(rd) } else { or_sp(rd) })
        }
        () if is!(word, "...1 1010 010") => (or_zero(rn) | if word.bit(11) { 0 } else { or_zero(rm) }, 0),
        () if is!(word, "...1 1011") => (or_zero(rn) | or_zero(rm) | or_zero(word.ra()), or_zero(rd)),
        // Counting and reversing bits.
        () if is!(word, ".101 1010 1100 0000") => (or_zero(rn), or_zero(rd)),
        // Division, shifts and additions with carry.
        () if is!(word, ".001 1010 110. .... 00.0 1" | ".001 1010 110. .... 0010" | "...1 1010 000. .... 0000 00") => {
            (or_zero(rn) | or_zero(rm), or_zero(rd))
        }
        // Among the rest are signing, tagging, and operations on the flags alone.
        () if is!(word, "...1 1010 110" | "...1 1010 000") => (or_sp(rn) | or_sp(rm) | or_sp(rd), or_zero(rd)),
        () => (or_zero(rn) | or_zero(rm), or_zero(rd)),
    };
    (operation, reads, writes)
}

fn control(word: Word, insn: &Insn) -> Parts {
    let modifier = if word.bit(24) { or_sp(word.rd()) } else { 0 };
    match insn.flow {
        Flow::Jump => (Operation::Other, 0, 0),
        Flow::Call => (Operation::Other, 0, or_sp(LINK)),
        Flow::Branch if is!(word, "0101 0100") => (range_check(word), 0, 0),
        Flow::Branch if is!(word, ".111 0100") => (Operation::Other, or_zero(word.rd()) | or_zero(word.rm()), 0),
        Flow::Branch => (Operation::Other, or_zero(word.rd()), 0),
        Flow::IndirectJump if !word.bit(11) => (Operation::JumpTo(Reg(word.rn())), or_zero(word.rn()), 0),
        Flow::IndirectJump => (Operation::Other, or_zero(word.rn()) | modifier, 0),
        Flow::IndirectCall => (Operation::Other, or_zero(word.rn()) | modifier, or_sp(LINK)),
        Flow::Return => (Operation::Other, or_sp(if word.rn() == ZR { LINK } else { word.rn() }), 0),
        _ if is!(word, "1101 0101 0000 0011 0010") => hint(word),
        // Moves from a system register, then to one.
        _ if is!(word, "1101 0101 001") => (Operation::Other, 0, or_zero(word.rd())),
        _ if is!(word, "1101 0101 000") => (Operation::Other, or_zero(word.rd()), 0),
        // A system call takes x0 to x8.
        _ if is!(word, "1101 0100 000. .... .... .... ...0 0001") => (Operation::Other, 0x1ff, or_sp(0)),
        // Other traps show every register to a signal handler or a hypervisor.
        _ => (Operation::Other, u32::MAX, or_sp(0) | or_sp(1) | or_zero(word.rd())),
    }
}

fn hint(word: Word) -> Parts {
    let changed = match word.bits(5, 7) {
        7 | 24..=31 => or_sp(LINK),
        8..=14 | 40 => or_sp(16) | or_sp(17),
        _ => 0,
    };
    (Operation::Other, changed, changed)
}

fn range_check(word: Word) -> Operation {
    let (in_range_if_taken, inclusive) = match word.bits(0, 4) {
        0b1000 => (false, true),  // hi
        0b0010 => (false, false), // hs
        0b1001 => (true, true),   // ls
        0b0011 => (true, false),  // lo
        _ => return Operation::Other,
    };
    Operation::RangeCheck { in_range_if_taken, inclusive }
}

fn transfer(word: Word, insn: &Insn) -> Parts {
    let (base, is_general) = (or_sp(word.rn()), !word.bit(26));
    let data = |register| if is_general { or_zero(register) } else { 0 };
    match () {
        () if is!(word, "1101 1000") => (Operation::Other, 0, 0),
        () if is!(word, "..01 1.00") => {
            let from = Memory { base: None, index: None, scale: 1, offset: insn.target.0 as i64 };
            let extend = if word.bit(30) { Extend::NONE } else { Extend { size: 4, signed: word.bit(31) } };
            let load = general(word.rd()).filter(|_| is_general).map(|to| Operation::Load { to, from, extend });
            (load.unwrap_or(Operation::Other), 0, data(word.rd()))
        }
        // Pairs.
        () if is!(word, "..10 1.0") => {
            let (pair, updated) = (data(word.rd()) | data(word.ra()), if word.bit(23) { base } else { 0 });
            if word.bit(22) {
                (Operation::Other, base, pair | updated)
            } else {
                (Operation::Other, base | pair, updated)
            }
        }
        () if is!(word, "..11 1.01" | "..11 1.00 ..0" | "..11 1.00 ..1. .... .... 10") => single(word),
        // Structures of vectors.
        () if is!(word, "0.00 110") => {
            (Operation::Other, base | or_zero(word.rm()), if word.bit(23) { base } else { 0 })
        }
        // Exclusive and atomic accesses, memory copies and tags. Some take a pair, or eight registers in a row.
        () => {
            let run =
                if is!(word, "1111 1000 001. .... 1.01 00" | "1111 1000 001. .... 1.1. 00") { 0xff } else { 0b11 };
            let named = (run << word.rd() | 0b11 << word.rm() | or_zero(word.ra())) & !or_sp(ZR);
            let updated = if is!(word, "..01 1.01" | "1111 1000 ..1. .... .... 11") { base } else { 0 };
            (Operation::Other, named | base, named | updated)
        }
    }
}

/// A load or store of one register.
fn single(word: Word) -> Parts {
    let (size, kind, is_general) = (1u8 << word.bits(30, 2), word.bits(22, 2), !word.bit(26));
    let (indexed, updates) = (!word.bit(24) && word.bit(21), !word.bit(24) && word.bit(10));
    let memory = Memory {
        base: Some(Reg(word.rn())),
        index: general(word.rm()).filter(|_| indexed),
        scale: if indexed && word.bit(12) { size } else { 1 },
        offset: match (word.bit(24), indexed) {
            (true, _) => i64::from(word.bits(10, 12)) * i64::from(size),
            (false, true) => 0,
            (false, false) => word.signed(12, 9),
        },
    };
    let is_prefetch = size == 8 && kind == 0b10;
    let data = general(word.rd()).filter(|_| is_general && !is_prefetch);
    let operation = match (data, kind) {
        _ if updates => Operation::Other,
        (Some(from), 0b00) if size == 8 => Operation::Store { from, to: memory },
        (Some(to), 0b01 | 0b10) => Operation::Load { to, from: memory, extend: Extend { size, signed: kind == 0b10 } },
        _ => Operation::Other,
    };
    let set = |register: Option<Reg>| register.map_or(0, |register| or_sp(register.0));
    let (reads, updated) = (set(memory.base) | set(memory.index), if updates { set(memory.base) } else { 0 });
    if kind == 0b00 { (operation, reads | set(data), updated) } else { (operation, reads, updated | set(data)) }
}

/// Only conversions and moves cross between the two kinds of register.
fn floating(word: Word) -> Parts {
    let (from_general, to_general) = match () {
        () if is!(word, ".001 1110 ..1. .... 0000 00" | ".001 1110 ..0") => {
            let from_general = matches!(word.bits(16, 3), 0b010 | 0b011 | 0b111);
            (from_general, !from_general)
        }
        // dup and ins; then smov and umov.
        () if is!(word, "0.00 1110 000. .... 000. 11") => (true, false),
        () if is!(word, "0.00 1110 000. .... 001. 11") => (false, true),
        () => (false, false),
    };
    let operand = |is_general, register| if is_general { or_zero(register) } else { 0 };
    (Operation::Other, operand(from_general, word.rn()), operand(to_general, word.rd()))
}
