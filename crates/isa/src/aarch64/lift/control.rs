//! Conditions, branches, jumps, calls, returns, hints and system instructions.

use super::{Lifter, RD, RM, RN, or_sp, or_zero};
use crate::aarch64::flags::NZCV;
use crate::aarch64::word::{LINK, SP, is};
use crate::effects::{Binary, Control, Landing, Location, Op, Transfer, Value};
use crate::{Flag, Flags, Flow, Insn, Reg, RegSet};

impl Lifter<'_> {
    /// A value that is zero or one, and whether the condition with this code is its opposite.
    pub(super) fn condition(&mut self, code: u32) -> (Value, bool) {
        let is_odd = code % 2 == 1;
        match code / 2 {
            0 => (self.b.flag(Flag::Zero), is_odd),
            1 => (self.b.flag(Flag::Carry), is_odd),
            2 => (self.b.flag(Flag::Sign), is_odd),
            3 => (self.b.flag(Flag::Overflow), is_odd),
            4 => {
                let carry = self.b.flag(Flag::Carry);
                let lower = self.b.with(Binary::Xor, carry, 1);
                (self.b.or_equal(lower), !is_odd)
            }
            5 => (self.b.less(), !is_odd),
            6 => {
                let less = self.b.less();
                (self.b.or_equal(less), !is_odd)
            }
            _ => (self.b.constant(1), false),
        }
    }

    pub(super) fn control(&mut self, insn: &Insn) -> Control {
        if insn.is_call() {
            let next = self.b.op(Op::ReturnAddress(insn.end()));
            self.b.set_reg(Reg(LINK), next);
        }
        let (kind, landing) = match insn.flow {
            Flow::Jump => return self.b.direct(Transfer::Jump, insn.target),
            Flow::Call => return self.b.direct(Transfer::Call, insn.target),
            Flow::Branch => return self.branch(),
            Flow::IndirectJump if matches!(self.word.rn(), 16 | 17) => (Transfer::Jump, Landing::AnyMarker),
            Flow::IndirectJump => (Transfer::Jump, Landing::JumpMarker),
            Flow::IndirectCall => (Transfer::Call, Landing::CallMarker),
            Flow::Return => (Transfer::Return, Landing::Unchecked),
            _ => {
                // A signal handler or a debugger sees every register.
                self.unknown(u32::MAX, 0, Flags::NONE);
                return Control::Trap;
            }
        };
        Control::Transfer { kind, target: self.indirect_target(), landing }
    }

    fn branch(&mut self) -> Control {
        let word = self.word;
        let (condition, negated) = match () {
            () if is!(word, "0101 0100") => self.condition(word.bits(0, 4)),
            () if is!(word, ".011 010") => (self.get(word.rd(), self.size()), !word.bit(24)),
            () if is!(word, ".011 011") => {
                let value = self.get(word.rd(), 8);
                (self.b.bit(value, word.bits(31, 1) << 5 | word.bits(19, 5)), !word.bit(24))
            }
            // `cb<condition>`, with a constant or a second register.
            () => {
                const DISTANCE: u32 = 0x1ff << 5;
                let left = self.get(word.rd(), 8);
                if word.bit(24) {
                    (self.function(RD | DISTANCE, &[left]), false)
                } else {
                    let right = self.get(word.rm(), 8);
                    (self.function(RD | RM | DISTANCE, &[left, right]), false)
                }
            }
        };
        Control::Branch { condition, negated, target: self.target }
    }

    fn indirect_target(&mut self) -> Value {
        let word = self.word;
        let (fields, pointer, modifier) = match () {
            () if is!(word, "1101 0110 0... .... .... 00.. ...0 0000") => return self.get(word.rn(), 8),
            // eret
            () if word.bit(23) => {
                let mut results = self.unknown(u32::MAX, or_sp(SP), NZCV);
                return self.b.draw(&mut results, None);
            }
            () if word.bit(22) => (0, self.get(LINK, 8), self.get_or_sp(SP, 8)),
            () if word.bit(24) => (RN | RD, self.get(word.rn(), 8), self.get_or_sp(word.rd(), 8)),
            () => (RN, self.get(word.rn(), 8), self.b.constant(0)),
        };
        let keys = self.b.rest();
        self.function(fields, &[pointer, modifier, keys])
    }

    pub(super) fn system(&mut self) {
        let (word, rt) = (self.word, self.word.rd());
        let (reads, writes, flags) = match () {
            () if is!(word, "1101 0101 0000 0011 0010 .... ...1 1111") => return self.hint(),
            () if is!(word, "1101 0101 0011 1011 0100 0010 000") => {
                let flags = self.b.op(Op::SaveFlags);
                return self.set(rt, 8, flags);
            }
            () if is!(word, "1101 0101 0001 1011 0100 0010 000") => {
                let flags = self.get(rt, 8);
                self.b.op(Op::RestoreFlags(flags));
                return;
            }
            // The thread pointer.
            () if is!(word, "1101 0101 0011 1011 1101 0000 010") => {
                let rest = self.b.rest();
                let pointer = self.function(RD, &[rest]);
                return self.set(rt, 8, pointer);
            }
            // Other moves from a system register. Those of random numbers set the flags.
            () if is!(word, "1101 0101 001") => {
                let is_random = is!(word, "1101 0101 0011 1011 0010 0100 00");
                let mut results = self.unknown(0, 0, if is_random { NZCV } else { Flags::NONE });
                let value = self.b.draw(&mut results, None);
                return self.set(rt, 8, value);
            }
            // cfinv, xaflag and axflag.
            () if is!(word, "1101 0101 0000 0000 0100 0000 0..1 1111") => (0, 0, NZCV),
            // Barriers, operations on caches, and moves to a system register.
            () if is!(word, "1101 0101 000") => (or_zero(rt), 0, Flags::NONE),
            // The same with a pair of registers.
            () if is!(word, "1101 0101") => (0b11 << rt & !or_sp(SP), 0b11 << rt & !or_sp(SP), Flags::NONE),
            // A system call takes x0 to x8, and the stack pointer since `clone` comes back on another stack.
            () if is!(word, "1101 0100 000. .... .... .... ...0 0001") => (0x1ff | or_sp(SP), or_sp(0), Flags::NONE),
            // A hypervisor or a monitor may answer in x0 to x17.
            () => (u32::MAX, 0x3_ffff, Flags::NONE),
        };
        self.unknown(reads, writes, flags);
    }

    fn hint(&mut self) {
        let number = self.word.bits(5, 7);
        let (changed, modifier) = match number {
            // nop and bti
            0 | 32 | 34 | 36 | 38 => return,
            // Signing, authentication and stripping.
            7 | 24 | 26 | 28 | 30 => (LINK, 0),
            25 | 27 | 29 | 31 => (LINK, or_sp(SP)),
            8 | 10 | 12 | 14 => (17, or_sp(16)),
            // chkfeat
            40 => (16, 0),
            _ => {
                self.unknown(0, 0, Flags::NONE);
                return;
            }
        };
        let reads = or_sp(changed) | modifier;
        // A failed authentication may trap.
        if matches!(number, 12 | 14 | 28..=31) {
            self.unknown(reads, or_sp(changed), Flags::NONE);
        } else {
            let function = self.function(0, &[]);
            let function = self.b.apply_to_all(function, RegSet(reads), Flags::NONE);
            let value = self.b.apply_to(function, Location::Rest);
            self.set(changed, 8, value);
        }
    }
}
