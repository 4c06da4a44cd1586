//! Erratum 843419 of the Cortex-A53. After an `adrp` in one of the last two words of a page and any load or store, a
//! load or store that is based on the `adrp`'s result may use a wrong address. Linkers keep the sequence out of the
//! old code, and this keeps it out of the new.

use hotfold_base::Addr;

use super::word::{PAGE, Word, is};

/// Whether `code` is free of the sequence when it is loaded at `addr`.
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
