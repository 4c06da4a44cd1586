//! Loads and stores.
//!
//! An ordered, exclusive or atomic access passes its values through a function, so that no plain access equals it.

use super::{Lifter, RA, RD, RM, RN, or_sp, or_zero};
use crate::Flags;
use crate::aarch64::flags::NZCV;
use crate::aarch64::word::{SP, ZR, is};
use crate::builder::Results;
use crate::effects::{Location, Op, Value};

// The names of functions that all addressing modes share. The number of a vector register is added to each.
const READ_VECTOR: u64 = 1 << 32;
const WRITE_VECTOR: u64 = 2 << 32;

/// What a load or store does with one register.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Store,
    Load,
    /// To a register of this size.
    LoadSigned(u8),
}

impl Lifter<'_> {
    pub(super) fn memory(&mut self) {
        let word = self.word;
        let lifted = match () {
            // Prefetches.
            () if is!(word, "1101 1000" | "1111 1001 10" | "1111 1000 100. .... .... 00") => Some(()),
            () if is!(word, "1111 1000 101. .... .1.. 10") => Some(()),
            () if is!(word, "..01 1.00") => self.literal(),
            () if is!(word, "..10 1.0") => self.pair(),
            () if is!(word, "..11 1.01" | "..11 1.00 ..0. .... .... .1" | "..11 1.00 ..0. .... .... 00") => {
                self.single()
            }
            () if is!(word, "..11 1.00 ..1. .... .1.. 10") => self.single(),
            () if is!(word, "0.00 110. 1" | "0.00 110. 0..0 0000") => self.structures(),
            () if is!(word, "..00 1000") => self.exclusive_or_ordered(),
            // ldapr
            () if is!(word, "..11 1000 1011 1111 1100 00") => self.ordered_load(),
            // ldadd and its kin, then swp.
            () if is!(word, "..11 1000 ..1. .... 0... 00" | "..11 1000 ..1. .... 1000 00") => {
                self.atomic(&[word.rm()], word.rd())
            }
            () => None,
        };
        if lifted.is_none() {
            self.unknown_access();
        }
    }

    /// Copies of memory, tags, and rarer atomic accesses. Some take a pair, or eight registers in a row.
    fn unknown_access(&mut self) {
        let (word, base) = (self.word, or_sp(self.word.rn()));
        let run = if is!(word, "1111 1000 001. .... 1.01 00" | "1111 1000 001. .... 1.1. 00") { 0xff } else { 0b11 };
        let named = (run << word.rd() | 0b11 << word.rm() | or_zero(word.ra())) & !or_sp(ZR);
        let keeps_base = is!(word, "..00 100" | "..11 1.00 .... .... .... .0" | "..01 1.01 ..0. .... .... 00");
        // Tags are stored from the stack pointer too.
        let tagged = if is!(word, "1101 1001 ..1") { or_sp(word.rd()) } else { 0 };
        let flags = if is!(word, "..01 1.01" | "..11 1000 ..1. .... 1... 00") { NZCV } else { Flags::NONE };
        self.unknown(named | base | tagged, named | if keeps_base { 0 } else { base }, flags);
    }

    fn transfer(&mut self, access: Access, register: u8, address: Value, size: u8) {
        let (is_vector, bytes) = (self.word.bit(26), size.into());
        if access == Access::Store {
            let value = if is_vector {
                let rest = self.b.rest();
                self.b.function(READ_VECTOR + u64::from(register), &[rest])
            } else {
                self.get(register, size)
            };
            return self.b.store(address, bytes, value);
        }
        let loaded = self.b.load(address, bytes);
        match access {
            _ if is_vector => {
                let rest = self.b.latest(Location::Rest);
                let rest = self.b.function(WRITE_VECTOR + u64::from(register), &[rest, loaded]);
                self.b.write(Location::Rest, rest);
            }
            Access::LoadSigned(to) => {
                let value = self.b.signed(size, loaded);
                self.set(register, to, value);
            }
            _ => self.set(register, 8, loaded),
        }
    }

    fn literal(&mut self) -> Option<()> {
        let (access, size) = match (self.word.bit(26), self.word.bits(30, 2)) {
            (false, 0b10) => (Access::LoadSigned(8), 4),
            (_, scale) => (Access::Load, 4 << scale),
        };
        let address = self.b.op(Op::Address(self.target));
        self.transfer(access, self.word.rd(), address, size);
        Some(())
    }

    /// The address, given the two bits that choose between an offset, a post-index (1) and a pre-index (3).
    fn indexed(&mut self, mode: u32, offset: i64) -> Value {
        let base = self.get_or_sp(self.word.rn(), 8);
        let moved = self.b.offset(base, offset);
        if mode & 1 == 1 {
            self.set_or_sp(self.word.rn(), 8, moved);
        }
        if mode == 1 { base } else { moved }
    }

    /// The architecture does not say what happens if the base is updated and also transferred.
    fn clashes(&self, mode: u32, register: u8) -> bool {
        mode & 1 == 1 && !self.word.bit(26) && register == self.word.rn() && register != SP
    }

    fn pair(&mut self) -> Option<()> {
        let (word, mode) = (self.word, self.word.bits(23, 2));
        let plain = if word.bit(22) { Access::Load } else { Access::Store };
        let (access, size) = match (word.bit(26), word.bits(30, 2)) {
            (true, scale @ ..3) => (plain, 4 << scale),
            (false, 0b00) => (plain, 4),
            (false, 0b10) => (plain, 8),
            (false, 0b01) if word.bit(22) && mode != 0 => (Access::LoadSigned(8), 4),
            _ => return None,
        };
        if self.clashes(mode, word.rd()) || self.clashes(mode, word.ra()) || word.bit(22) && word.rd() == word.ra() {
            return None;
        }
        let first = self.indexed(mode, word.signed(15, 7) * i64::from(size));
        let second = self.b.offset(first, size.into());
        self.transfer(access, word.rd(), first, size);
        self.transfer(access, word.ra(), second, size);
        Some(())
    }

    fn single(&mut self) -> Option<()> {
        let word = self.word;
        let (access, scale) = match (word.bit(26), word.bits(22, 2), word.bits(30, 2)) {
            (_, 0b00, scale) => (Access::Store, scale),
            (_, 0b01, scale) => (Access::Load, scale),
            (true, 0b10, 0) => (Access::Store, 4),
            (true, 0b11, 0) => (Access::Load, 4),
            (false, 0b10, scale @ ..3) => (Access::LoadSigned(8), scale),
            (false, 0b11, scale @ ..2) => (Access::LoadSigned(4), scale),
            _ => return None,
        };
        let address = match () {
            () if word.bit(24) => self.indexed(0, i64::from(word.bits(10, 12)) << scale),
            () if word.bit(21) => {
                let (base, index) = (self.get_or_sp(word.rn(), 8), self.extended(word.bits(12, 1) * scale));
                self.b.add(base, index)
            }
            () if self.clashes(word.bits(10, 2), word.rd()) => return None,
            () => self.indexed(word.bits(10, 2), word.signed(12, 9)),
        };
        self.transfer(access, word.rd(), address, 1 << scale);
        Some(())
    }

    /// `ld1` to `ld4` and their stores, of whole registers or of one element.
    fn structures(&mut self) -> Option<()> {
        let word = self.word;
        let size = if word.bit(24) {
            let scale = match word.bits(14, 2) {
                0b11 => word.bits(10, 2),
                0b10 => 2 + word.bits(10, 1),
                scale => scale,
            };
            ((word.bits(13, 1) << 1 | word.bits(21, 1)) + 1) << scale
        } else {
            let registers = match word.bits(12, 4) {
                _ if word.bit(21) => return None,
                0b0111 => 1,
                0b1000 | 0b1010 => 2,
                0b0100 | 0b0110 => 3,
                0b0000 | 0b0010 => 4,
                _ => return None,
            };
            registers * (8 << word.bits(30, 1))
        };
        let (address, rest) = (self.get_or_sp(word.rn(), 8), self.b.rest());
        if word.bit(22) {
            let loaded = self.b.load(address, size as u16);
            let rest = self.function(RN | RM, &[rest, loaded]);
            self.b.write(Location::Rest, rest);
        } else {
            let value = self.function(RN | RM, &[rest]);
            self.b.store(address, size as u16, value);
        }
        if word.bit(23) {
            let step = if word.rm() == ZR { self.b.constant(size.into()) } else { self.get(word.rm(), 8) };
            let moved = self.b.add(address, step);
            self.set_or_sp(word.rn(), 8, moved);
        }
        Some(())
    }

    fn access_size(&self) -> u8 {
        1 << self.word.bits(30, 2)
    }

    fn exclusive_or_ordered(&mut self) -> Option<()> {
        let (word, size) = (self.word, self.access_size());
        let (is_exclusive, is_pair) = (!word.bit(23), word.bit(21));
        match () {
            // cas, then casp.
            () if is_pair && !is_exclusive => return self.atomic(&[word.rm(), word.rd()], word.rm()),
            () if is_pair && !word.bit(31) => return None,
            () if word.bit(22) && !is_pair => return self.ordered_load(),
            () if word.bit(22) && word.rd() == word.ra() => return None,
            () => {}
        }
        let (address, fields) = (self.get_or_sp(word.rn(), 8), RD | RN | RA | RM);
        let (registers, bytes) =
            (&[word.rd(), word.ra()][..1 + usize::from(is_pair)], u16::from(size) << u8::from(is_pair));
        if word.bit(22) {
            let loaded = self.b.load(address, bytes);
            let mut results = Results::of(self.function(fields, &[loaded]));
            for &register in registers {
                let value = self.b.draw(&mut results, None);
                self.set(register, size, value);
            }
            return Some(());
        }
        let mut results = Results::of(self.applied(fields, address, registers));
        let value = self.b.draw(&mut results, None);
        self.b.store(address, bytes, value);
        if is_exclusive {
            let status = self.b.draw(&mut results, None);
            self.set(word.rm(), 4, status);
        }
        Some(())
    }

    /// The instruction's function of `first` and the values of `registers`.
    fn applied(&mut self, fields: u32, first: Value, registers: &[u8]) -> Value {
        registers.iter().fold(self.function(fields, &[first]), |function, &register| {
            let value = self.get(register, self.access_size());
            self.b.apply(function, value)
        })
    }

    fn ordered_load(&mut self) -> Option<()> {
        let (address, size) = (self.get_or_sp(self.word.rn(), 8), self.access_size());
        let loaded = self.b.load(address, size.into());
        let value = self.function(RD | RN, &[loaded]);
        self.set(self.word.rd(), size, value);
        Some(())
    }

    /// Stores a function of the old value and of `operands`, and leaves the old value in `result`.
    fn atomic(&mut self, operands: &[u8], result: u8) -> Option<()> {
        let (address, size) = (self.get_or_sp(self.word.rn(), 8), self.access_size());
        let old = self.b.load(address, size.into());
        let new = self.applied(RD | RN | RM, old, operands);
        self.b.store(address, size.into(), new);
        self.set(result, 8, old);
        Some(())
    }
}
