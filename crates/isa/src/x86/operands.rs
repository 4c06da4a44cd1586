//! Encodes register and memory operands: for renaming, and for the moves that make up for deferred work.

use super::emit::opcode_index;
use crate::code::Bytes;
use crate::{Reg, Source, StackAccess};

const RSP: Reg = Reg(4);
const REX: u8 = 0x40;
const REX_W: u8 = 0x48;
/// In the low bits of a ModR/M byte, a SIB byte follows. As an index, there is none.
const ESCAPE: u8 = 4;
/// As a base without a displacement, there is no base.
const NO_BASE: u8 = 5;
const REGISTER_MODE: u8 = 3;

/// The bits of `choice` select the register field, the base and the index, and then ask for a REX prefix in any case.
/// None if a selected field is missing or would stay as it is.
pub(super) fn rename_fields(bytes: &[u8], choice: u8, rename: &dyn Fn(Reg) -> Reg) -> Option<Bytes> {
    let (prefixes, operation) = bytes.split_at(opcode_index(bytes));
    let (legacy, rex) = match *prefixes {
        [ref legacy @ .., rex @ 0x40..=0x4f] => (legacy, Some(rex)),
        _ => (prefixes, None),
    };
    let widened = |low: u8, bit: u8| low & 7 | (rex.unwrap_or(0) >> bit & 1) << 3;
    let field = |number: Option<u8>, bit: u8| match choice >> bit & 1 {
        0 => Some(number),
        _ => Some(rename(Reg(number?)).0).filter(|&new| Some(new) != number).map(Some),
    };
    let mut out = Bytes::from_slice(legacy);
    let mut put_rex = |[reg, index, base]: [u8; 3]| {
        let wanted = REX | rex.unwrap_or(0) & REX_W | reg >> 3 << 2 | index >> 3 << 1 | base >> 3;
        out.extend((wanted != REX || choice & 8 != 0).then_some(wanted));
    };
    if let [opcode @ 0x50..=0x57] = *operation {
        let pushed = field(Some(widened(opcode, 0)), 1)??;
        put_rex([0, 0, pushed]);
        out.push(opcode & !7 | pushed & 7);
        return Some(out);
    }

    let (opcode, rest) = operation.split_at_checked(match operation {
        [0x0f, 0x38 | 0x3a, ..] => 3,
        [0x0f, ..] => 2,
        _ => 1,
    })?;
    let (&modrm, mut rest) = rest.split_first()?;
    let mode = modrm >> 6;
    let sib = if mode != REGISTER_MODE && modrm & 7 == ESCAPE { Some(*rest.split_off_first()?) } else { None };
    let base = Some(widened(sib.unwrap_or(modrm), 0)).filter(|base| mode != 0 || base & 7 != NO_BASE);
    let index = sib.map(|sib| widened(sib >> 3, 1)).filter(|&index| index != ESCAPE);
    let (reg, base, index) = (field(Some(widened(modrm >> 3, 2)), 0)??, field(base, 1)?, field(index, 2)?);

    let needs_displacement = mode == 0 && base.is_some_and(|base| base & 7 == NO_BASE);
    let needs_sib = mode != REGISTER_MODE && (index.is_some() || base.map_or(sib.is_some(), |base| base & 7 == ESCAPE));
    let (base, index) = (base.unwrap_or(NO_BASE), index.unwrap_or(ESCAPE));
    put_rex([reg, index, base]);
    out.extend_from_slice(opcode);
    out.push((mode + u8::from(needs_displacement)) << 6 | (reg & 7) << 3 | if needs_sib { ESCAPE } else { base & 7 });
    out.extend(needs_sib.then(|| sib.unwrap_or(0) & 0xc0 | (index & 7) << 3 | base & 7));
    out.extend(needs_displacement.then_some(0));
    out.extend_from_slice(rest);
    Some(out)
}

pub(super) fn assign(to: Reg, source: Source) -> Option<Bytes> {
    let rex = |wide: u8, reg: Reg| Some(wide | reg.0 >> 3 << 2 | to.0 >> 3).filter(|&rex| rex != REX).into_iter();
    let between = |wide, from: Reg| rex(wide, from).chain([0x89, 0xc0 | (from.0 & 7) << 3 | to.0 & 7]).collect();
    Some(match source {
        Source::Register(from) => between(REX_W, from),
        Source::LowHalf(from) => between(REX, from),
        Source::Constant(number) => match u32::try_from(number) {
            Ok(number) => rex(REX, Reg(0)).chain([0xb8 | to.0 & 7]).chain(number.to_le_bytes()).collect(),
            Err(_) => rex(REX_W, Reg(0))
                .chain([0xc7, 0xc0 | to.0 & 7])
                .chain(i32::try_from(number).ok()?.to_le_bytes())
                .collect(),
        },
        Source::Stack(0) => between(REX_W, RSP),
        Source::Stack(offset) => on_the_stack(0x8d, to, offset), // lea
    })
}

pub(super) fn access_stack(StackAccess { is_store, offset, first, second, step }: StackAccess) -> Option<Bytes> {
    let short = |opcode: u8| (first.0 >= 8).then_some(REX | 1).into_iter().chain([opcode | first.0 & 7]).collect();
    match (is_store, offset, step) {
        _ if second.is_some() => None,
        (true, -8, -8) => Some(short(0x50)), // push
        (false, 0, 8) => Some(short(0x58)),  // pop
        (_, _, 0) => Some(on_the_stack(if is_store { 0x89 } else { 0x8b }, first, offset)),
        _ => None,
    }
}

/// A 64-bit operation on `reg` and `[rsp + offset]`.
fn on_the_stack(opcode: u8, reg: Reg, offset: i32) -> Bytes {
    let (mode, size) = match i8::try_from(offset) {
        Ok(0) => (0, 0),
        Ok(_) => (1, 1),
        Err(_) => (2, 4),
    };
    let operation = [REX_W | reg.0 >> 3 << 2, opcode, mode << 6 | (reg.0 & 7) << 3 | ESCAPE, ESCAPE << 3 | RSP.0];
    operation.into_iter().chain(offset.to_le_bytes().into_iter().take(size)).collect()
}
