//! Arithmetic on the general registers.

use super::{Lifter, RD, RM, RN, or_sp, or_zero};
use crate::aarch64::flags::{NZCV, flag_use};
use crate::aarch64::word::{ZR, is};
use crate::builder::Results;
use crate::effects::{Arithmetic, Binary, Op, Value};
use crate::{Extend, Flag, Flags};

/// In the order of their bits in the `nzcv` field.
const FLAGS: [Flag; 4] = [Flag::Overflow, Flag::Carry, Flag::Zero, Flag::Sign];
const SHIFTS: [Binary; 3] = [Binary::ShiftLeft, Binary::ShiftRight, Binary::ShiftRightSigned];

fn ones(count: u32) -> u64 {
    u64::MAX >> (64 - count)
}

impl Lifter<'_> {
    pub(super) fn with_immediate(&mut self) {
        let (word, size) = (self.word, self.size());
        let fits = word.bit(22) == word.bit(31) && (word.bit(31) || !word.bit(15));
        match word.bits(23, 3) {
            0b000 | 0b001 => {
                let address = self.b.op(Op::Address(self.target));
                self.set(word.rd(), 8, address);
            }
            0b010 => {
                let left = self.get_or_sp(word.rn(), size);
                let right = self.b.constant(u64::from(word.bits(10, 12)) << (word.bits(22, 1) * 12));
                self.add(left, right, true);
            }
            0b100 => match self.bit_mask() {
                Some(mask) => {
                    let right = self.b.constant(mask);
                    self.logic(right, true);
                }
                None => self.unknown_arithmetic(),
            },
            0b101 if word.bits(29, 2) != 0b01 && (word.bit(31) || !word.bit(22)) => self.move_wide(),
            0b110 if fits && word.bits(29, 2) != 0b11 && (word.bit(31) || !word.bit(21)) => self.bit_field(),
            0b111 if fits && is!(word, ".00. .... ..0") => {
                let (high, low) = (self.get(word.rn(), size), self.get(word.rm(), size));
                let value = self.extract(high, low, word.bits(10, 6));
                self.set(word.rd(), size, value);
            }
            _ => self.unknown_arithmetic(),
        }
    }

    pub(super) fn with_registers(&mut self) {
        let (word, size) = (self.word, self.size());
        let count_fits = word.bit(31) || !word.bit(15);
        match () {
            () if is!(word, "...0 1010") && count_fits => {
                let right = self.shifted();
                let right = self.b.with(Binary::Xor, right, if word.bit(21) { u64::MAX } else { 0 });
                self.logic(right, false);
            }
            () if is!(word, "...0 1011 0.0" | "...0 1011 100") && count_fits => {
                let (left, right) = (self.get(word.rn(), size), self.shifted());
                self.add(left, right, false);
            }
            () if is!(word, "...0 1011 001") && word.bits(10, 3) <= 4 => {
                let (left, right) = (self.get_or_sp(word.rn(), size), self.extended(word.bits(10, 3)));
                self.add(left, right, true);
            }
            () if is!(word, "...1 1010 000. .... 0000 00") => self.add_with_carry(),
            () if is!(word, "..11 1010 010. .... .... .0.. ...0") => self.conditional_compare(),
            () if is!(word, "..01 1010 100. .... .... 0") => self.conditional_select(),
            () if is!(word, ".001 1011 000" | "1001 1011 .01") => self.multiply(),
            // lslv, lsrv and asrv.
            () if is!(word, ".001 1010 110. .... 0010") && word.bits(10, 2) != 0b11 => {
                let (value, count) = (self.get(word.rn(), size), self.get(word.rm(), size));
                let value = if word.bit(11) { self.b.signed(size, value) } else { value };
                let count = self.b.with(Binary::And, count, u64::from(size) * 8 - 1);
                let value = self.b.binary(SHIFTS[word.bits(10, 2) as usize], value, count);
                self.set(word.rd(), size, value);
            }
            // Division, which never traps; rorv; checksums; minima and maxima; smulh and umulh.
            () if is!(
                word,
                ".001 1010 110. .... 0000 1"
                    | ".001 1010 110. .... 0010 11"
                    | ".001 1010 110. .... 010"
                    | ".001 1010 110. .... 0110"
                    | "1001 1011 .10. .... 0"
            ) =>
            {
                let arguments = [self.get(word.rn(), size), self.get(word.rm(), size)];
                let value = self.function(RD | RN | RM, &arguments);
                self.set(word.rd(), size, value);
            }
            // Counting and reversing bits.
            () if is!(word, ".101 1010 1100 0000 00") => {
                let argument = self.get(word.rn(), size);
                let value = self.function(RD | RN, &[argument]);
                self.set(word.rd(), size, value);
            }
            // Signing and authentication.
            () if is!(word, "1101 1010 1100 0001 0") => {
                let modifier = if word.bits(13, 2) == 0 { or_sp(word.rn()) } else { 0 };
                self.unknown(or_zero(word.rd()) | modifier, or_zero(word.rd()), Flags::NONE);
            }
            () => self.unknown_arithmetic(),
        }
    }

    /// The constant of a logical operation: a run of ones, rotated within an element that repeats.
    fn bit_mask(&self) -> Option<u64> {
        let (word, length) = (self.word, self.word.bits(10, 6));
        let element = 1 << (word.bits(22, 1) << 6 | !length & 0x3f).checked_ilog2()?;
        let (count, rotation) = (length % element + 1, word.bits(16, 6) % element);
        let repeated = (u64::MAX / ones(element)).wrapping_mul(ones(count));
        let bits = u32::from(self.size()) * 8;
        (count < element && element <= bits).then(|| repeated.rotate_right(rotation) & ones(bits))
    }

    /// The low bits of the pair `high:low`, once that is shifted right.
    fn extract(&mut self, high: Value, low: Value, count: u32) -> Value {
        if count == 0 {
            return low;
        }
        let high = self.b.with(Binary::ShiftLeft, high, u64::from(self.size()) * 8 - u64::from(count));
        let low = self.b.with(Binary::ShiftRight, low, count.into());
        self.b.binary(Binary::Or, high, low)
    }

    fn shifted(&mut self) -> Value {
        let (word, size) = (self.word, self.size());
        let (value, count) = (self.get(word.rm(), size), word.bits(10, 6));
        match word.bits(22, 2) {
            0b11 => self.extract(value, value, count),
            kind => {
                let value = if kind == 0b10 { self.b.signed(size, value) } else { value };
                self.b.with(SHIFTS[kind as usize], value, count.into())
            }
        }
    }

    /// The second source as the `option` field widens it, shifted left.
    pub(super) fn extended(&mut self, count: u32) -> Value {
        let value = self.get(self.word.rm(), 8);
        let value = self.b.extend(Extend { size: 1 << self.word.bits(13, 2), signed: self.word.bit(15) }, value);
        self.b.with(Binary::ShiftLeft, value, count.into())
    }

    /// The values of [`FLAGS`].
    fn flags_of(&mut self, of: Arithmetic, left: Value, right: Value) -> [Value; 4] {
        FLAGS.map(|flag| {
            let value = self.b.op(Op::Flag { flag, of, size: self.size(), left, right });
            self.b.with(Binary::Xor, value, (flag == Flag::Carry && of == Arithmetic::Subtract).into())
        })
    }

    /// Register 31 is the stack pointer if `may_be_sp`, unless flags are set.
    fn set_result(&mut self, value: Value, flags: Option<[Value; 4]>, may_be_sp: bool) {
        FLAGS.into_iter().zip(flags.into_iter().flatten()).for_each(|(flag, value)| self.b.set_flag(flag, value));
        if self.word.rd() != ZR || may_be_sp && flags.is_none() {
            self.set_or_sp(self.word.rd(), self.size(), value);
        }
    }

    fn arithmetic(&self) -> Arithmetic {
        if self.word.bit(30) { Arithmetic::Subtract } else { Arithmetic::Add }
    }

    fn add(&mut self, left: Value, right: Value, may_be_sp: bool) {
        let value = if self.word.bit(30) { self.b.subtract(left, right) } else { self.b.add(left, right) };
        let flags = self.word.bit(29).then(|| self.flags_of(self.arithmetic(), left, right));
        self.set_result(value, flags, may_be_sp);
    }

    fn logic(&mut self, right: Value, may_be_sp: bool) {
        let kind = self.word.bits(29, 2);
        if kind == 0b01 && self.word.rn() == ZR {
            return self.set_result(right, None, may_be_sp);
        }
        let left = self.get(self.word.rn(), self.size());
        let value = self.b.binary([Binary::And, Binary::Or, Binary::Xor, Binary::And][kind as usize], left, right);
        let flags = (kind == 0b11).then(|| self.flags_of(Arithmetic::And, left, right));
        self.set_result(value, flags, may_be_sp);
    }

    fn move_wide(&mut self) {
        let (word, size, shift) = (self.word, self.size(), self.word.bits(21, 2) * 16);
        let number = u64::from(word.bits(5, 16)) << shift;
        let value = match word.bits(29, 2) {
            0b00 => self.b.constant(!number),
            0b10 => self.b.constant(number),
            _ => {
                let old = self.get(word.rd(), size);
                let kept = self.b.with(Binary::And, old, !(0xffff << shift));
                self.b.with(Binary::Or, kept, number)
            }
        };
        self.set(word.rd(), size, value);
    }

    /// `sbfm`, `bfm` and `ubfm`, of which shifts by constants and extensions are cases.
    fn bit_field(&mut self) {
        let (word, size) = (self.word, self.size());
        let (rotation, highest, bits) = (word.bits(16, 6), word.bits(10, 6), u32::from(size) * 8);
        let (lowest, position) = if highest >= rotation { (rotation, 0) } else { (0, bits - rotation) };
        let (source, signed) = (self.get(word.rn(), 8), word.bits(29, 2) == 0b00);
        let field = if matches!(highest, 7 | 15 | 31 | 63) {
            let source = self.b.extend(Extend { size: highest as u8 / 8 + 1, signed }, source);
            self.b.with(SHIFTS[1 + usize::from(signed)], source, lowest.into())
        } else {
            let raised = self.b.with(Binary::ShiftLeft, source, (63 - highest).into());
            self.b.with(SHIFTS[1 + usize::from(signed)], raised, (63 - highest + lowest).into())
        };
        let mut value = self.b.with(Binary::ShiftLeft, field, position.into());
        if word.bit(29) {
            let old = self.get(word.rd(), size);
            let kept = self.b.with(Binary::And, old, !(ones(highest - lowest + 1) << position));
            value = self.b.binary(Binary::Or, kept, value);
        }
        self.set(word.rd(), size, value);
    }

    fn add_with_carry(&mut self) {
        let (word, size) = (self.word, self.size());
        let (left, right, carry) = (self.get(word.rn(), size), self.get(word.rm(), size), self.b.flag(Flag::Carry));
        if word.bit(29) {
            let mut results = Results::of(self.function(RD | RN | RM, &[left, right, carry]));
            self.b.draw_flags(&mut results, NZCV, flag_use(word));
        }
        let right = self.b.with(Binary::Xor, right, if word.bit(30) { u64::MAX } else { 0 });
        let sum = self.b.binary(Binary::Add, left, right);
        let sum = self.b.binary(Binary::Add, sum, carry);
        self.set(word.rd(), size, sum);
    }

    fn conditional_compare(&mut self) {
        let (word, size) = (self.word, self.size());
        let (condition, left) = (self.condition(word.bits(12, 4)), self.get(word.rn(), size));
        let right = if word.bit(11) { self.b.constant(word.rm().into()) } else { self.get(word.rm(), size) };
        let compared = self.flags_of(self.arithmetic(), left, right);
        for (index, flag) in FLAGS.into_iter().enumerate() {
            let otherwise = self.b.constant(word.bits(index as u32, 1).into());
            let value = self.b.select(condition, compared[index], otherwise);
            self.b.set_flag(flag, value);
        }
    }

    fn conditional_select(&mut self) {
        let (word, size) = (self.word, self.size());
        let condition = self.condition(word.bits(12, 4));
        let (chosen, other) = (self.get(word.rn(), size), self.get(word.rm(), size));
        let other = self.b.with(Binary::Xor, other, if word.bit(30) { u64::MAX } else { 0 });
        let other = self.b.offset(other, word.bit(10).into());
        let value = self.b.select(condition, chosen, other);
        self.set(word.rd(), size, value);
    }

    fn multiply(&mut self) {
        let (word, size) = (self.word, self.size());
        let extend =
            if word.bit(21) { Extend { size: 4, signed: !word.bit(23) } } else { Extend { size, signed: false } };
        let [left, right] = [word.rn(), word.rm()].map(|register| {
            let value = self.get(register, 8);
            self.b.extend(extend, value)
        });
        let (product, start) = (self.b.binary(Binary::Multiply, left, right), self.get(word.ra(), size));
        let value = if word.bit(15) { self.b.subtract(start, product) } else { self.b.add(product, start) };
        self.set(word.rd(), size, value);
    }
}
