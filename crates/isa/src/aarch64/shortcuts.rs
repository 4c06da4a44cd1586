use hotfold_base::Addr;

use super::Aarch64;
use super::assemble::{BLR, BR, LDR, put, set_address, three, two};
use super::word::{LINK, Word, ZR, is};
use crate::{Code, Framing, Insn, Shortcuts, Target};

/// An import stub leaves the address of its slot in the first, for the lazy binder, and jumps through the second.
const SLOT: u8 = 16;
const POINTER: u8 = 17;

impl Shortcuts for Aarch64 {
    /// `adrp x16`, `ldr x17, [x16, #low]`, `add x16, x16, #low` and `br x17`.
    fn is_plain_stub(&self, _first: &Insn, bytes: &[u8]) -> bool {
        let [page, load, add, jump] = [0, 4, 8, 12].map(|offset| Word::read(bytes.get(offset..).unwrap_or_default()));
        let low = load.bits(10, 12);
        (is!(page, "1..1 0000") && page.rd() == SLOT)
            && load.0 == two(LDR | low << 10, POINTER, SLOT)
            && (is!(add, "1001 0001 00") && (add.rd(), add.rn(), add.bits(10, 12)) == (SLOT, SLOT, low * 8))
            && jump.0 == two(BR, 0, POINTER)
    }

    fn through_slot(&self, slot: Addr, is_call: bool, code: &mut Code) {
        set_address(SLOT, Target::Fixed(slot), code);
        put(two(LDR, POINTER, SLOT), code);
        put(two(if is_call { BLR } else { BR }, 0, POINTER), code);
    }

    fn slot_growth(&self) -> u32 {
        12
    }

    /// Only a jump through x16 or x17 needs the same landing pad as a call.
    fn can_call_instead(&self, bytes: &[u8]) -> bool {
        [SLOT, POINTER].iter().any(|&register| Word::read(bytes).0 == two(BR, 0, register))
    }

    fn call_instead(&self, _insn: &Insn, bytes: &[u8], code: &mut Code) {
        put(two(BLR, 0, Word::read(bytes).rn()), code);
    }

    /// The comparison works in the link register. A signed pointer is not an address.
    fn can_compare(&self, bytes: &[u8], will_call: bool) -> bool {
        let word = Word::read(bytes);
        will_call && word.rn() < LINK && [BR, BLR].iter().any(|&opcode| word.0 == two(opcode, 0, word.rn()))
    }

    fn compare(&self, _insn: &Insn, bytes: &[u8], expected: Target, _is_loaded_as_linked: bool, code: &mut Code) {
        set_address(LINK, expected, code);
        put(three(0xeb00_0000, ZR, Word::read(bytes).rn(), LINK), code); // cmp
    }

    fn if_equal(&self) -> &'static [u8] {
        const { &0x5400_0000_u32.to_le_bytes() }
    }

    fn framing(&self) -> Option<&'static dyn Framing> {
        None
    }
}
