use hotfold_base::Addr;

use crate::{Code, Field, Flow, Form, Insn, OutOfReach, Reference, Target};

/// A 32-bit distance from the end of the instruction. The number is how many bytes of it follow the field.
pub(super) const REL32: Field = Field(0);
/// The field of the ModR/M byte that holds a register, or the rest of the opcode.
pub(super) const REG_FIELD: u8 = 0b0011_1000;
const REL8: Field = Field(u8::MAX);

const fn short(size: u8) -> Form {
    Form { size, reach: i8::MIN as i64 + size as i64..=i8::MAX as i64 + size as i64 }
}

const fn near(size: u8) -> Form {
    Form { size, reach: i32::MIN as i64 + size as i64..=i32::MAX as i64 + size as i64 }
}

pub(super) static JUMPS: [Form; 2] = [short(2), near(5)];

pub(super) fn copy(insn: &Insn, bytes: &[u8], code: &mut Code) {
    let target = match insn.reference {
        Reference::Access | Reference::Address => Target::Fixed(insn.target),
        _ if insn.flow == Flow::Call => Target::Code(insn.target),
        _ => return code.put(bytes),
    };
    let (before, after) = (&bytes[..insn.field.into()], &bytes[usize::from(insn.field) + 4..]);
    code.put(before);
    code.put_field(4, Field(after.len() as u8), target);
    code.put(after);
}

pub(super) fn jump(form: usize, target: Target, code: &mut Code) {
    match form {
        0 => with_rel8(&[0xeb], target, code),
        _ => with_rel32(&[0xe9], target, code),
    }
}

fn with_rel8(opcode: &[u8], target: Target, code: &mut Code) {
    code.put(opcode);
    code.put_field(1, REL8, target);
}

pub(super) fn with_rel32(opcode: &[u8], target: Target, code: &mut Code) {
    code.put(opcode);
    code.put_field(4, REL32, target);
}

/// The index of the opcode, which follows the legacy and REX prefixes.
pub(super) fn opcode_index(bytes: &[u8]) -> usize {
    let is_prefix =
        |byte: &&u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3);
    bytes.iter().take_while(is_prefix).count()
}

/// The condition of a `jcc`; `None` for `jrcxz`, the `loop` family and `xbegin`, which have one form and no opposite,
/// and for a toggle.
pub(super) fn condition(bytes: &[u8]) -> Option<u8> {
    match bytes[opcode_index(bytes)..] {
        [opcode @ 0x70..=0x7f, ..] | [0x0f, opcode @ 0x80..=0x8f, ..] => Some(opcode & 0x0f),
        _ => None,
    }
}

/// A no-op or a jump can stand for a branch, if the kernel turns one into the other to decide which way it goes.
enum Toggle {
    Off,
    On,
}

fn toggle(bytes: &[u8]) -> Option<Toggle> {
    match bytes {
        [0x66, 0x90] | [0x0f, 0x1f, _, _, _] => Some(Toggle::Off),
        [0xeb, _] | [0xe9, _, _, _, _] => Some(Toggle::On),
        _ => None,
    }
}

pub(super) fn branch_forms(bytes: &[u8]) -> &'static [Form] {
    // Only a kernel that has short toggles can patch them.
    if toggle(bytes).is_some() {
        return &JUMPS[usize::from(bytes.len() > 2)..];
    }
    match (condition(bytes), bytes.len()) {
        (Some(_), _) => const { &[short(2), near(6)] },
        (None, 2) => const { &[short(2)] },
        (None, 3) => const { &[short(3)] },
        (None, _) => const { &[near(6)] },
    }
}

pub(super) fn branch(bytes: &[u8], form: usize, inverted: bool, target: Target, code: &mut Code) {
    let is_long = form > 0 || bytes.len() > 2;
    match toggle(bytes) {
        Some(Toggle::Off) => return pad(JUMPS[usize::from(is_long)].size.into(), code),
        Some(Toggle::On) => return jump(is_long.into(), target, code),
        None => {}
    }
    match (condition(bytes).map(|condition| condition ^ u8::from(inverted)), form) {
        (Some(condition), 0) => with_rel8(&[0x70 | condition], target, code),
        (Some(condition), _) => with_rel32(&[0x0f, 0x80 | condition], target, code),
        (None, _) if bytes.len() <= 3 => with_rel8(&bytes[..bytes.len() - 1], target, code),
        (None, _) => with_rel32(&bytes[..bytes.len() - 4], target, code),
    }
}

pub(super) fn pad(size: u32, code: &mut Code) {
    const NOPS: [&[u8]; 10] = [
        &[0x90],
        &[0x66, 0x90],
        &[0x0f, 0x1f, 0x00],
        &[0x0f, 0x1f, 0x40, 0],
        &[0x0f, 0x1f, 0x44, 0, 0],
        &[0x66, 0x0f, 0x1f, 0x44, 0, 0],
        &[0x0f, 0x1f, 0x80, 0, 0, 0, 0],
        &[0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0],
        &[0x66, 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0],
        &[0x66, 0x2e, 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0],
    ];
    let mut left = size as usize;
    while left > 0 {
        let nop = NOPS[left.min(NOPS.len()) - 1];
        code.put(nop);
        left -= nop.len();
    }
}

pub(super) fn patch(field: Field, bytes: &mut [u8], at: Addr, target: Addr) -> Result<(), OutOfReach> {
    if field == REL8 {
        bytes[0] = i8::try_from(target.relative_to(at + 1)).map_err(|_| OutOfReach)? as u8;
    } else {
        let distance = i32::try_from(target.relative_to(at + 4 + u64::from(field.0))).map_err(|_| OutOfReach)?;
        bytes[..4].copy_from_slice(&distance.to_le_bytes());
    }
    Ok(())
}
