//! Remembers the [`Effect`] of recent words. Liveness asks for that of every instruction, several times, and most words
//! of a program are repeats.

use std::cell::RefCell;

use super::word::{Word, is};
use crate::{Effect, Insn};

const SLOT_BITS: u32 = 13;

thread_local! {
    static RECENT: RefCell<Vec<Option<(Word, Effect)>>> = RefCell::new(vec![None; 1 << SLOT_BITS]);
}

/// What `compute` gives for `insn`, or has given for the same word.
pub(super) fn effect(insn: &Insn, bytes: &[u8], compute: impl FnOnce() -> Effect) -> Effect {
    let word = Word::read(bytes);
    // The effect of `adr`, `adrp` and a literal load holds an address.
    if is!(word, "...1 0000" | "..01 1.00") || bytes.len() < 4 || !insn.addr.0.is_multiple_of(4) {
        return compute();
    }
    // All direct jumps have one effect, and so have all direct calls.
    let key = if is!(word, ".001 01") { Word(word.0 & 0xfc00_0000) } else { word };
    RECENT.with_borrow_mut(|recent| match &mut recent[(key.0.wrapping_mul(0x9e37_79b1) >> (32 - SLOT_BITS)) as usize] {
        Some((known, effect)) if *known == key => *effect,
        slot => slot.insert((key, compute())).1,
    })
}

#[cfg(test)]
mod tests {
    use hotfold_base::{Addr, Random};

    use super::*;
    use crate::aarch64::Aarch64;
    use crate::aarch64::decode::instruction;
    use crate::{Isa, summary};

    #[test]
    fn a_remembered_effect_holds_at_another_address() {
        let mut random = Random::new(1);
        for bytes in (0..20_000).map(|_| (random.bits() as u32).to_le_bytes()) {
            for addr in [Addr(0x1_0000_0000), Addr(0x2_0000_0004)] {
                let compute = || summary::effect(|out| Aarch64.lift(&bytes, addr, out), Aarch64.conventions());
                assert_eq!(effect(&instruction(&bytes, addr), &bytes, compute), compute());
            }
        }
    }
}
