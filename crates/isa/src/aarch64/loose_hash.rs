//! What an instruction does, whichever registers and stack slots the compiler chose for it.

use xxhash_rust::xxh3::xxh3_64;

use super::decode::opcode;
use super::word::{SP, Word, is};
use crate::{Flow, Insn, Reference};

const FRAME_POINTER: u8 = 29;
const RD: u32 = 0x1f;
const RN: u32 = 0x1f << 5;
const RA: u32 = 0x1f << 10;
const RM: u32 = 0x1f << 16;

pub(super) fn loose_hash(insn: &Insn, bytes: &[u8]) -> Option<u64> {
    let word = Word::read(bytes);
    let on_the_stack = word.rn() == SP || word.rn() == FRAME_POINTER;
    let registers = match () {
        () if insn.flow == Flow::Branch => return condition(word),
        // Copies of a register; and the page of an address, whose other half says what is done with it.
        () if is!(word, ".010 1010 000. .... 0000 0011 111") || insn.reference == Reference::Page => return None,
        () if insn.flow != Flow::Next || insn.reference != Reference::None => return Some(opcode(word).into()),
        () if is!(word, ".... 1.0" | "1.01 0001 0") && on_the_stack => return None,
        () if is!(word, "...1 0010 1") => RD,
        () if is!(word, "..10 1.0") => RD | RN | RA,
        () if is!(word, "...1 00" | "..11 1.01" | "..11 1.00 ..0") => RD | RN,
        () if is!(word, "...1 1.11") => RD | RN | RA | RM,
        () => RD | RN | RM,
    };
    Some(xxh3_64(&(word.0 & !registers).to_le_bytes()))
}

/// The conditions on flags; then zero, which counts as equality; then each bit that can be tested.
fn condition(word: Word) -> Option<u64> {
    let code = match () {
        () if is!(word, "0101 0100") => word.bits(0, 4),
        () if is!(word, ".011 010") => word.bits(24, 1),
        () if is!(word, ".011 011") => 16 + (word.bits(31, 1) << 6 | word.bits(19, 5) << 1 | word.bits(24, 1)),
        () => return None,
    };
    Some(u64::from(code) + 2)
}
