use super::assemble::{B, BL, JUMP_FIELD, NOP, PAGE_FIELD, put, set_address, two, with_field, with_saved};
use super::word::{Word, ZR, is};
use crate::{Code, Field, Flow, Form, Insn, Target};

/// The registers that stubs work in. Any would do, since they are saved.
const SPILLED: [u8; 2] = [16, 17];

const fn form(width: u8) -> Form {
    Form { size: 4, reach: -(4 << (width - 1))..=(4 << (width - 1)) - 4 }
}

pub(super) const JUMPS: [Form; 1] = [form(JUMP_FIELD.0)];

/// `adr` and literal loads reach 1 MiB, so their copies take the long way.
pub(super) fn copy(insn: &Insn, bytes: &[u8], code: &mut Code) {
    let (word, target) = (Word::read(bytes), Target::Fixed(insn.target));
    match () {
        () if insn.flow == Flow::Call => with_field(BL, JUMP_FIELD, Target::Code(insn.target), code),
        () if is!(word, "1..1 0000") => with_field(word.0, PAGE_FIELD, target, code),
        () if is!(word, "0..1 0000") => set_address(word.rd(), target, code),
        () if is!(word, "..01 1.00") => load_literal(word, target, code),
        () => code.put(bytes),
    }
}

fn load_literal(word: Word, literal: Target, code: &mut Code) {
    // By the two bits that give the size: w, x, sw and prfm; then s, d and q.
    const GENERAL: [u32; 4] = [0xb940_0000, 0xf940_0000, 0xb980_0000, 0xf980_0000];
    const VECTOR: [u32; 4] = [0xbd40_0000, 0xfd40_0000, 0x3dc0_0000, 0];
    let (size, is_vector) = (word.bits(30, 2) as usize, word.bit(26));
    let load = |base, code: &mut Code| {
        set_address(base, literal, code);
        put(two(if is_vector { VECTOR[size] } else { GENERAL[size] }, word.rd(), base), code);
    };
    if is_vector || size == 3 || word.rd() == ZR {
        with_saved(&[SPILLED], code, |code| load(SPILLED[0], code));
    } else {
        load(word.rd(), code);
    }
}

pub(super) fn jump(target: Target, code: &mut Code) {
    with_field(B, JUMP_FIELD, target, code);
}

pub(super) fn branch_forms(bytes: &[u8]) -> &'static [Form] {
    match branch_field(Word::read(bytes)) {
        Field(9) => const { &[form(9)] },
        Field(14) => const { &[form(14)] },
        _ => const { &[form(19)] },
    }
}

fn branch_field(word: Word) -> Field {
    match word.bits(25, 6) {
        0b11_1010 => Field(9),
        0b01_1011 => Field(14),
        _ => Field(19),
    }
}

/// The bit that turns a branch into its opposite. Most of the `cb<condition>` family have none.
pub(super) fn inverting_bit(word: Word) -> Option<u32> {
    match word.bits(25, 6) {
        0b10_1010 => Some(1),
        0b01_1010 | 0b01_1011 => Some(1 << 24),
        _ => None,
    }
}

pub(super) fn branch(bytes: &[u8], inverted: bool, target: Target, code: &mut Code) {
    let word = Word::read(bytes);
    with_field(word.0 ^ inverting_bit(word).filter(|_| inverted).unwrap_or(0), branch_field(word), target, code);
}

pub(super) fn pad(size: u32, code: &mut Code) {
    (0..size / 4).for_each(|_| put(NOP, code));
}
