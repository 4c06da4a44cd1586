//! Remembers the [`Effect`] of recent encodings. The analyses ask for that of most instructions, some of them several
//! times, and most encodings of a program are repeats.

use std::cell::RefCell;

use hotfold_base::Machine;

use crate::Effect;

const SLOT_BITS: u32 = 13;

/// The bytes of an instruction that decide its effect.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Key {
    machine: Machine,
    len: u8,
    bytes: u64,
}

thread_local! {
    static RECENT: RefCell<Vec<Option<(Key, Effect)>>> = RefCell::new(vec![None; 1 << SLOT_BITS]);
}

/// What `compute` gives, or has given for the same `bytes`. Those must decide the effect at any address.
pub(crate) fn effect(machine: Machine, bytes: &[u8], compute: impl FnOnce() -> Effect) -> Effect {
    if bytes.len() > size_of::<u64>() {
        return compute();
    }
    let key = Key { machine, len: bytes.len() as u8, bytes: bytes.iter().fold(0, |all, &it| all << 8 | u64::from(it)) };
    let slot = key.bytes.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SLOT_BITS);
    RECENT.with_borrow_mut(|recent| match &mut recent[slot as usize] {
        Some((known, effect)) if *known == key => *effect,
        slot => slot.insert((key, compute())).1,
    })
}

#[cfg(test)]
mod tests {
    use hotfold_base::{Addr, Random};

    use super::*;
    use crate::summary;

    #[test]
    fn a_remembered_effect_holds_at_another_address() {
        let mut random = Random::new(1);
        for (index, bytes) in (0..60_000).map(|index| (index, random.bits().to_le_bytes())) {
            let isa = crate::for_machine([Machine::X86_64, Machine::Aarch64][index % 2]);
            for addr in [Addr(0x1_0000_0000), Addr(0x2_0000_0004)] {
                let expected = summary::effect(|out| isa.lift(&bytes, addr, out), isa.conventions());
                assert_eq!(isa.effect(&isa.decode_one(&bytes, addr).unwrap(), &bytes), expected, "{bytes:02x?}");
            }
        }
    }
}
