//! Two errata of the Cortex-A53. Compilers and linkers keep them out of the old code, and this keeps them out of the new.
//!
//! - 843419: after an `adrp` in one of the last two words of a page and any load or store, a load or store that is based
//!   on the `adrp`'s result may use a wrong address.
//! - 835769: a 64-bit multiply-accumulate right after a load, store or prefetch may give a wrong result.

use hotfold_base::Addr;

use super::word::{PAGE, Word, ZR, is};

/// Whether `code` is free of erratum 843419 when it is loaded at `addr`.
pub(super) fn is_safe_at(code: &[u8], addr: Addr) -> bool {
    let page_ends = (PAGE - addr.0 % PAGE..code.len() as u64 + 8).step_by(PAGE as usize);
    let mut starts = page_ends.flat_map(|end| [end.checked_sub(8), end.checked_sub(4)]).flatten();
    !starts.any(|start| code.get(start as usize..).is_some_and(starts_the_sequence))
}

fn starts_the_sequence(code: &[u8]) -> bool {
    let mut words = Word::all(code);
    let [adrp, second, third, fourth] = std::array::from_fn(|_| words.next().unwrap_or(Word(0)));
    let uses_the_page = |word: Word| is!(word, "..11 1.01") && word.rn() == adrp.rd();
    let branches = is!(third, ".001 01" | ".011 01" | "0101 0100" | "1101 011");
    is!(adrp, "1..1 0000") && is!(second, ".... 1.0") && (uses_the_page(third) || !branches && uses_the_page(fourth))
}

/// The offsets of the multiply-accumulates that erratum 835769 may strike.
pub(super) fn hazards(code: &[u8]) -> Vec<u32> {
    let pairs = Word::all(code).zip(Word::all(code).skip(1)).zip((4..).step_by(4));
    pairs.filter(|&((first, second), _)| is_hazard(first, second)).map(|(_, offset)| offset).collect()
}

fn is_hazard(first: Word, second: Word) -> bool {
    // madd, msub, and their signed and unsigned long forms. With the zero register they only multiply.
    let accumulates = is!(second, "1001 1011 000" | "1001 1011 .01") && second.ra() != ZR;
    // A multiplication that waits for the loaded value is safe.
    let is_operand = |register| register != ZR && [second.rn(), second.rm(), second.ra()].contains(&register);
    let loads_one =
        is!(first, "..11 100. 01" | "0.11 100. 1" | "1011 100. 10") && !is!(first, "..11 1000 ..1. .... .... 00");
    let loads_two = is!(first, "..10 100. .1");
    let waits = (loads_one || loads_two) && is_operand(first.rd()) || loads_two && is_operand(first.ra());
    accumulates && is!(first, ".... 1.0") && !waits
}
