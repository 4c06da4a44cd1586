//! Which flags an instruction reads, and which it is sure to overwrite.

use super::word::{Word, is};
use crate::Flag::{Carry, Overflow, Sign, Zero};
use crate::{FlagUse, Flags};

pub(super) const NZCV: Flags = Flags::of(&[Sign, Zero, Carry, Overflow]);

#[inline]
pub(super) fn flag_use(word: Word) -> FlagUse {
    let (carry, none) = (Flags::of(&[Carry]), Flags::NONE);
    let (reads, overwrites) = match () {
        // adds and subs, ands and bics, then fcmp.
        () if is!(word, "..11 0001 0" | "..10 1011" | ".111 0010 0" | ".110 1010" | "0001 1110 ..1. .... 0010 00") => {
            (none, NZCV)
        }
        () if is!(word, "0101 0100") => (read_by(word.bits(0, 4)), none),
        // csel and its kin, then fcsel.
        () if is!(word, "...1 1010 100" | "0001 1110 ..1. .... .... 11") => (read_by(word.bits(12, 4)), none),
        // ccmp and ccmn, then fccmp.
        () if is!(word, "...1 1010 010" | "0001 1110 ..1. .... .... 01") => (read_by(word.bits(12, 4)), NZCV),
        // adc and sbc, with or without flags. The rest of their group sets some flags from a register.
        () if is!(word, "...1 1010 000. .... 0000 00") => (carry, if word.bit(29) { NZCV } else { none }),
        // fjcvtzs, subps, and the move to nzcv.
        () if is!(word, "0001 1110 0111 1110 0000 00" | "1011 1010 110" | "1101 0101 0001 1011 0100 0010 000") => {
            (none, NZCV)
        }
        // The move from nzcv; then cfinv, xaflag and axflag.
        () if is!(word, "1101 0101 0011 1011 0100 0010 000" | "1101 0101 0000 0000 0100 0000 0..1 1111") => {
            (NZCV, none)
        }
        () if is!(word, "..01 1.01 ..0. .... .... 01") => memory_operation(word),
        // SVE: ctermeq and ctermne; then the `while` family, ptest, and the comparisons of integers.
        () if is!(word, "0010 0101 1.1. .... 0010 00.. .... 0000") => (carry, Flags::of(&[Sign, Overflow])),
        () if is!(
            word,
            "0010 0101 ..1. .... 000" | "0010 0101 0101 0000 11" | "0010 0100" | "0010 0101 ..0. .... .0"
        ) =>
        {
            (none, NZCV)
        }
        () => (none, none),
    };
    FlagUse { reads, overwrites }
}

/// A copy or fill of memory takes three instructions. The first leaves in the flags how the others are to go on.
fn memory_operation(word: Word) -> (Flags, Flags) {
    let stage = if word.bits(22, 2) == 0b11 { word.bits(14, 2) } else { word.bits(22, 2) };
    if stage == 0 { (Flags::NONE, NZCV) } else { (NZCV, Flags::NONE) }
}

/// The flags on which the condition with this code depends.
pub(super) fn read_by(condition: u32) -> Flags {
    const BY_PAIR: [Flags; 8] = [
        Flags::of(&[Zero]),
        Flags::of(&[Carry]),
        Flags::of(&[Sign]),
        Flags::of(&[Overflow]),
        Flags::of(&[Carry, Zero]),
        Flags::of(&[Sign, Overflow]),
        Flags::of(&[Sign, Overflow, Zero]),
        Flags::NONE,
    ];
    BY_PAIR[condition as usize / 2]
}
