//! Floating-point and Advanced SIMD arithmetic. Only conversions and moves cross between the two kinds of register.

use super::{Lifter, RD, RN, or_zero};
use crate::aarch64::flags::flag_use;
use crate::aarch64::word::is;
use crate::builder::Results;
use crate::effects::Location;
use crate::{Flags, RegSet};

impl Lifter<'_> {
    pub(super) fn vector(&mut self) {
        let (word, usage) = (self.word, flag_use(self.word));
        let general = match () {
            () if is!(word, ".001 1110 ..1. .... 0000 00" | ".001 1110 ..0") => {
                match (word.bits(19, 2), word.bits(16, 3)) {
                    (0, 0b010 | 0b011) | (_, 0b111) => RN,
                    (0, _) | (_, 0b000 | 0b001 | 0b110) => RD,
                    // Armv9.6 has conversions within the vector registers here.
                    _ => {
                        self.unknown(or_zero(word.rn()), or_zero(word.rd()), Flags::NONE);
                        return;
                    }
                }
            }
            // dup and ins; then smov and umov.
            () if is!(word, "0.00 1110 000. .... 000. 11") => RN,
            () if is!(word, "0.00 1110 000. .... 001. 11") => RD,
            () => 0,
        };
        let mut function = self.function(general, &[]);
        if general == RN {
            let value = self.get(word.rn(), 8);
            function = self.b.apply(function, value);
        }
        let function = self.b.apply_to_all(function, RegSet(0), usage.reads);
        let mut results = Results::of(self.b.apply_to(function, Location::Rest));
        self.b.overwrite(&mut results, Location::Rest);
        if general == RD {
            let value = self.b.draw(&mut results, None);
            self.set(word.rd(), 8, value);
        }
        self.b.draw_flags(&mut results, usage.overwrites, usage);
    }
}
