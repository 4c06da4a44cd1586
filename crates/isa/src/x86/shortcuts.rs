use hotfold_base::Addr;

use super::X86;
use super::emit::{REG_FIELD, copy, opcode_index, with_rel32};
use crate::{Code, Field, Flow, Framing, Insn, Reference, Shortcuts, Target};

const REX_W: u8 = 0x48;
const NOTRACK: u8 = 0x3e;

impl Shortcuts for X86 {
    fn is_plain_stub(&self, first: &Insn, _bytes: &[u8]) -> bool {
        first.flow == Flow::IndirectJump
    }

    fn through_slot(&self, slot: Addr, is_call: bool, code: &mut Code) {
        with_rel32(if is_call { &[0xff, 0x15] } else { &[0xff, 0x25] }, Target::Fixed(slot), code);
    }

    fn slot_growth(&self) -> u32 {
        0
    }

    fn can_call_instead(&self, _bytes: &[u8]) -> bool {
        true
    }

    fn call_instead(&self, insn: &Insn, bytes: &[u8], code: &mut Code) {
        let modrm = code.bytes.len() + opcode_index(bytes) + 1;
        copy(insn, bytes, code);
        code.bytes[modrm] = code.bytes[modrm] & !REG_FIELD | 2 << 3;
    }

    fn can_compare(&self, bytes: &[u8], _will_call: bool) -> bool {
        let (prefixes, operation) = bytes.split_at(opcode_index(bytes));
        // The comparison borrows the word at `[rsp - 8]`.
        matches!(prefixes, [] | [0x40..=0x4f] | [NOTRACK] | [NOTRACK, 0x40..=0x4f])
            && !operation.ends_with(&[0x24, 0xf8])
    }

    fn compare(&self, insn: &Insn, bytes: &[u8], expected: Target, is_loaded_as_linked: bool, code: &mut Code) {
        if let Target::Fixed(Addr(address @ ..0x8000_0000)) = expected
            && is_loaded_as_linked
        {
            with_operand(0x81, 7, insn, bytes, 4, code); // cmp operand, address
            return code.put(&(address as u32).to_le_bytes());
        }
        // No register is known to be free. The operand names at most two of rcx, rsi and rdi, so another is borrowed.
        let operand = &bytes[opcode_index(bytes) + 1..];
        let sib = operand.get(1).copied().filter(|_| operand[0] & 7 == 4).unwrap_or(operand[0]);
        let spare = [1, 6, 7].into_iter().find(|&spare| sib & 7 != spare && sib >> 3 & 7 != spare).unwrap_or(7);
        code.put(&[REX_W, 0x89, 0x44 | spare << 3, 0x24, 0xf8]); // mov [rsp - 8], spare
        with_rel32(&[REX_W, 0x8d, 0x05 | spare << 3], expected, code); // lea spare, [expected]
        with_operand(0x39, spare, insn, bytes, 0, code); // cmp operand, spare
        code.put(&[REX_W, 0x8b, 0x44 | spare << 3, 0x24, 0xf8]); // mov spare, [rsp - 8]
    }

    fn if_equal(&self) -> &'static [u8] {
        &[0x74, 0]
    }

    fn framing(&self) -> Option<&'static dyn Framing> {
        Some(&Self)
    }
}

/// Appends a 64-bit operation on the operand of `insn`, up to the `immediate` bytes that are to follow.
fn with_operand(opcode: u8, reg: u8, insn: &Insn, bytes: &[u8], immediate: u8, code: &mut Code) {
    const REX_X_AND_B: u8 = 0b11;
    let (prefixes, operand) = (&bytes[..opcode_index(bytes)], &bytes[opcode_index(bytes) + 1..]);
    let rex = prefixes.last().filter(|&&prefix| prefix != NOTRACK).map_or(0, |rex| rex & REX_X_AND_B);
    code.put(&[REX_W | rex, opcode, operand[0] & !REG_FIELD | reg << 3]);
    match insn.reference {
        Reference::Access => code.put_field(4, Field(immediate), Target::Fixed(insn.target)),
        _ => code.put(&operand[1..]),
    }
}
