//! The few encodings that new code is made of, and their fields.

use hotfold_base::Addr;

use super::word::{PAGE, SP, ZR};
use crate::{Code, Field, OutOfReach, Target};

pub(super) const NOP: u32 = 0xd503_201f;
pub(super) const B: u32 = 0x1400_0000;
pub(super) const BL: u32 = 0x9400_0000;
pub(super) const BR: u32 = 0xd61f_0000;
pub(super) const BLR: u32 = 0xd63f_0000;
pub(super) const ADD_IMMEDIATE: u32 = 0x9100_0000;
pub(super) const LDR: u32 = 0xf940_0000;
pub(super) const STR: u32 = 0xf900_0000;
pub(super) const ADRP: u32 = 0x9000_0000;

/// The field of a branch is named by its width in bits. It counts instructions.
pub(super) const JUMP_FIELD: Field = Field(26);
pub(super) const CONDITIONAL_FIELD: Field = Field(19);
pub(super) const PAGE_FIELD: Field = Field(0);
const PAGE_OFFSET_FIELD: Field = Field(1);

/// The stack pointer must stay a multiple of this.
pub(super) const STACK_ALIGN: u32 = 16;

pub(super) fn put(word: u32, code: &mut Code) {
    code.put(&word.to_le_bytes());
}

/// Appends `word`, whose `field` is zero so far.
pub(super) fn with_field(word: u32, field: Field, target: Target, code: &mut Code) {
    code.put_field(0, field, target);
    put(word, code);
}

pub(super) fn two(opcode: u32, rd: u8, rn: u8) -> u32 {
    opcode | u32::from(rn) << 5 | u32::from(rd)
}

pub(super) fn three(opcode: u32, rd: u8, rn: u8, rm: u8) -> u32 {
    two(opcode, rd, rn) | u32::from(rm) << 16
}

pub(super) fn add_immediate(to: u8, from: u8, number: u32, code: &mut Code) {
    put(two(ADD_IMMEDIATE | number << 10, to, from), code);
}

pub(super) fn copy_register(to: u8, from: u8, code: &mut Code) {
    put(three(0xaa00_0000, to, ZR, from), code);
}

pub(super) fn set_number(to: u8, number: u64, code: &mut Code) {
    for part in 0..4 {
        let (opcode, bits) = (if part == 0 { 0xd280_0000 } else { 0xf280_0000 }, (number >> (part * 16)) as u16);
        if part == 0 || bits != 0 {
            put(opcode | part << 21 | u32::from(bits) << 5 | u32::from(to), code); // movz, then movk
        }
    }
}

/// `adrp` and `add`, which reach 4 GiB. Since no load follows the `adrp` at once, erratum 843419 cannot strike.
pub(super) fn set_address(to: u8, target: Target, code: &mut Code) {
    with_field(ADRP | u32::from(to), PAGE_FIELD, target, code);
    with_field(two(ADD_IMMEDIATE, to, to), PAGE_OFFSET_FIELD, target, code);
}

/// Appends `body`, with `pairs` of registers saved around it. Linux keeps nothing below the stack pointer.
pub(super) fn with_saved(pairs: &[[u8; 2]], code: &mut Code, body: impl FnOnce(&mut Code)) {
    let pair = |opcode: u32, [first, second]: [u8; 2]| two(opcode, first, SP) | u32::from(second) << 10;
    for (&saved, count) in pairs.iter().zip(1..) {
        put(pair(0xa9bf_0000, saved), code); // stp first, second, [sp, #-16]!
        code.set_stack_depth(count * STACK_ALIGN);
    }
    body(code);
    for (left, &saved) in pairs.iter().enumerate().rev() {
        put(pair(0xa8c1_0000, saved), code); // ldp first, second, [sp], #16
        code.set_stack_depth(left as u32 * STACK_ALIGN);
    }
}

/// Adds one to the word that `address` points to. An atomic increment needs a `status` register.
pub(super) fn increment(address: u8, value: u8, status: Option<u8>, code: &mut Code) {
    put(two(if status.is_some() { 0xc85f_7c00 } else { LDR }, value, address), code); // ldxr or ldr
    add_immediate(value, value, 1, code);
    let Some(status) = status else { return put(two(STR, value, address), code) };
    put(three(0xc800_7c00, value, address, status), code); // stxr
    put(0x35ff_ffa0 | u32::from(status), code); // cbnz status, back to the ldxr
}

pub(super) fn patch(field: Field, bytes: &mut [u8], at: Addr, target: Addr) -> Result<(), OutOfReach> {
    let (lowest, width, number) = match field {
        PAGE_OFFSET_FIELD => (10, 12, (target.0 % PAGE) as u32),
        PAGE_FIELD => {
            let pages = signed_field((target.0 / PAGE) as i64 - (at.0 / PAGE) as i64, 21)?;
            set_bits(bytes, 29, 2, pages & 3);
            (5, 19, pages >> 2)
        }
        _ if !(target - at).is_multiple_of(4) => return Err(OutOfReach),
        Field(width) => {
            (if field == JUMP_FIELD { 0 } else { 5 }, width, signed_field(target.relative_to(at) / 4, width)?)
        }
    };
    set_bits(bytes, lowest, width, number);
    Ok(())
}

fn signed_field(number: i64, width: u8) -> Result<u32, OutOfReach> {
    let limit = 1 << (width - 1);
    if (-limit..limit).contains(&number) { Ok(number as u32 & ((1 << width) - 1)) } else { Err(OutOfReach) }
}

fn set_bits(bytes: &mut [u8], lowest: u8, width: u8, number: u32) {
    let kept = super::word::Word::read(bytes).0 & !(((1 << width) - 1) << lowest);
    bytes[..4].copy_from_slice(&(kept | number << lowest).to_le_bytes());
}
