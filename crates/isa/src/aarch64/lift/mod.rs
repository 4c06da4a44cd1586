//! Lifts AArch64, by the classes of the architecture manual.
//!
//! The name of an uninterpreted function is the instruction's word without its general registers. Where the class
//! does not say which fields those are, the name is the whole word, and the function reads and may write each register
//! that a field could name.

mod control;
mod integer;
mod memory;
mod vector;

use hotfold_base::Addr;

use super::decode::instruction;
use super::flags::{NZCV, flag_use};
use super::word::{Word, ZR, is};
use crate::builder::{Builder, Results};
use crate::effects::{Control, Effects, Location, Value};
use crate::{Flags, Flow, Reg, RegSet};

// The fields that hold registers.
const RD: u32 = 0x1f;
const RN: u32 = 0x1f << 5;
const RA: u32 = 0x1f << 10;
const RM: u32 = 0x1f << 16;

struct Lifter<'a> {
    word: Word,
    /// What the instruction refers to, relative to the program counter.
    target: Addr,
    b: Builder<'a>,
}

pub(super) fn lift(bytes: &[u8], addr: Addr, out: &mut Effects) -> bool {
    let (insn, word) = (instruction(bytes, addr), Word::read(bytes));
    let mut lifter = Lifter { word, target: insn.target, b: Builder::new(out) };
    let control = match insn.flow {
        Flow::Invalid => return false,
        Flow::Next => {
            lifter.plain();
            Control::Next
        }
        _ => lifter.control(&insn),
    };
    lifter.b.finish(insn.len, control);
    true
}

/// An operand in which 31 is the stack pointer.
fn or_sp(register: u8) -> u32 {
    1 << register
}

/// An operand in which 31 is zero.
fn or_zero(register: u8) -> u32 {
    if register == ZR { 0 } else { 1 << register }
}

impl Lifter<'_> {
    fn plain(&mut self) {
        let word = self.word;
        match word.bits(25, 4) {
            0b1000 | 0b1001 => self.with_immediate(),
            0b0101 | 0b1101 => self.with_registers(),
            0b1010 | 0b1011 => self.system(),
            0b0100 | 0b0110 | 0b1100 | 0b1110 => self.memory(),
            0b0111 | 0b1111 => self.vector(),
            // SVE and SME, which also index by w8 to w15. Only `addvl` and its kin write the stack pointer.
            _ => {
                let written = if is!(word, "0000 0100 0.1. .... 0101") { or_sp(word.rd()) } else { or_zero(word.rd()) };
                self.unknown(or_zero(word.rd()) | or_sp(word.rn()) | or_zero(word.rm()) | 0xff00, written, NZCV);
            }
        }
    }

    /// The size of the operands of arithmetic.
    fn size(&self) -> u8 {
        if self.word.bit(31) { 8 } else { 4 }
    }

    fn get(&mut self, register: u8, size: u8) -> Value {
        if register == ZR { self.b.constant(0) } else { self.get_or_sp(register, size) }
    }

    fn get_or_sp(&mut self, register: u8, size: u8) -> Value {
        let value = self.b.reg(Reg(register));
        self.b.low(size, value)
    }

    fn set(&mut self, register: u8, size: u8, value: Value) {
        if register != ZR {
            self.set_or_sp(register, size, value);
        }
    }

    fn set_or_sp(&mut self, register: u8, size: u8, value: Value) {
        let value = self.b.low(size, value);
        self.b.set_reg(Reg(register), value);
    }

    /// The instruction's function of `arguments`, which stand for the registers in `fields`.
    fn function(&mut self, fields: u32, arguments: &[Value]) -> Value {
        self.b.function((self.word.0 & !fields).into(), arguments)
    }

    /// Performs an instruction that may write the registers in `writes`, and `flags`.
    fn unknown(&mut self, reads: u32, writes: u32, flags: Flags) -> Results {
        let (function, usage) = (self.function(0, &[]), flag_use(self.word));
        let function = self.b.apply_to_all(function, RegSet(reads), usage.reads);
        let mut results = self.b.perform(function);
        RegSet(writes).iter().for_each(|reg| self.b.maybe_write(&mut results, Location::Reg(reg)));
        self.b.draw_flags(&mut results, flags, usage);
        results
    }

    /// An encoding of arithmetic that a later extension has given a meaning, or none has yet.
    fn unknown_arithmetic(&mut self) {
        let word = self.word;
        self.unknown(
            or_sp(word.rd()) | or_sp(word.rn()) | or_sp(word.rm()) | or_zero(word.ra()),
            or_sp(word.rd()),
            NZCV,
        );
    }
}
