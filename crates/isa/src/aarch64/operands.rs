//! Encodes register and memory operands: for renaming, and for the moves that make up for deferred work.

use super::assemble::{ADD_IMMEDIATE, LDR, STACK_ALIGN, STR, three, two};
use super::word::{SP, Word, ZR};
use crate::{Reg, Source, StackAccess};

/// The lowest bit of each field that may name a register.
const FIELDS: [u32; 4] = [0, 5, 10, 16];
const WIDE: u32 = 1 << 31;

/// The bits of `choice` select among [`FIELDS`]. None if a selected field would stay as it is.
pub(super) fn rename_fields(word: Word, choice: u8, rename: &dyn Fn(Reg) -> Reg) -> Option<u32> {
    let mut chosen = FIELDS.into_iter().enumerate().filter(|(bit, _)| choice >> bit & 1 == 1);
    chosen.try_fold(word.0, |renamed, (_, lowest)| {
        let old = word.bits(lowest, 5);
        let change = old ^ u32::from(rename(Reg(old as u8)).0);
        (change != 0).then_some(renamed ^ change << lowest)
    })
}

pub(super) fn assign(Reg(to): Reg, source: Source) -> Option<u32> {
    const ORR: u32 = 0x2a00_0000;
    const MOVN: u32 = 0x1280_0000;
    const MOVZ: u32 = 0x5280_0000;
    const SUBTRACT: u32 = 1 << 30;
    match source {
        Source::Register(from) => Some(three(WIDE | ORR, to, ZR, from.0)),
        Source::LowHalf(from) => Some(three(ORR, to, ZR, from.0)),
        Source::Constant(number) => {
            let forms = [(MOVZ, number), (WIDE | MOVN, !number), (MOVN, number ^ i64::from(u32::MAX))];
            let fitting = |(opcode, bits): (u32, i64)| Some(opcode | u32::from(u16::try_from(bits).ok()?) << 5);
            forms.into_iter().find_map(fitting).map(|word| word | u32::from(to))
        }
        Source::Stack(offset) => {
            let (opcode, distance) = (ADD_IMMEDIATE | if offset < 0 { SUBTRACT } else { 0 }, offset.unsigned_abs());
            (distance < 1 << 12).then(|| two(opcode | distance << 10, to, SP))
        }
    }
}

pub(super) fn access_stack(StackAccess { is_store, offset, first, second, step }: StackAccess) -> Option<u32> {
    const LOAD: u32 = 1 << 22;
    const PAIR: u32 = 0xa800_0000;
    const INDEXED: u32 = 0xf800_0000;
    // Post-indexed, with an offset, or pre-indexed.
    let (mode, distance) = match (offset, step) {
        _ if step % STACK_ALIGN as i32 != 0 || offset % StackAccess::WORD != 0 => return None,
        (_, 0) => (2, offset),
        (0, _) => (1, step),
        _ => (3, Some(step).filter(|&step| step == offset)?),
    };
    let signed = |number: i32, width: u32| {
        (-(1 << (width - 1))..1 << (width - 1)).contains(&number).then(|| number as u32 & ((1 << width) - 1))
    };
    let (words, load) = (distance / StackAccess::WORD, if is_store { 0 } else { LOAD });
    let opcode = match second {
        Some(second) => PAIR | load | mode << 23 | signed(words, 7)? << 15 | u32::from(second.0) << 10,
        None if step == 0 => {
            (if is_store { STR } else { LDR }) | u32::try_from(words).ok().filter(|&words| words < 1 << 12)? << 10
        }
        None => INDEXED | load | signed(distance, 9)? << 12 | mode << 10,
    };
    Some(two(opcode, first.0, SP))
}
