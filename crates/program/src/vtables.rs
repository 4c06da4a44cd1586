//! The slots of C++ virtual tables, which are only ever called and so may lead straight to the copies.
//!
//! A table is told by its run-time type information. A function's slots are taken only if nothing else holds its
//! address, in this file or another, so that any two pointers to it stay equal.

use hotfold_base::{Addr, Span};
use hotfold_elf::{Relocation, RelocationKind, Symbol};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{MentionKind, Program};

const WORD: u64 = 8;

pub(crate) fn classify(program: &mut Program, dynamic_symbols: &[Symbol]) {
    let slots = slots(program, dynamic_symbols);
    let exported: FxHashSet<_> =
        dynamic_symbols.iter().filter(|symbol| symbol.is_located()).map(|symbol| symbol.addr).collect();
    for same in program.mentions.chunk_by_mut(|left, right| left.target == right.target) {
        let is_only_called = same.iter().all(|mention| match mention.kind {
            MentionKind::Pointer => slots.contains_key(&mention.source),
            kind => matches!(kind, MentionKind::Jump | MentionKind::Call | MentionKind::Export),
        });
        if is_only_called && !exported.contains(&same[0].target) {
            for mention in same.iter_mut().filter(|mention| mention.kind == MentionKind::Pointer) {
                mention.kind = MentionKind::Virtual { stored_at: slots[&mention.source] };
            }
        }
    }
}

/// Each slot that holds a function of this file, and where the file keeps its value.
fn slots(program: &Program, symbols: &[Symbol]) -> FxHashMap<Addr, Addr> {
    let names = |relocation: &Relocation, prefix: &[u8]| matches!(relocation.kind, RelocationKind::Symbol(index) if symbols.get(index as usize).is_some_and(|symbol| symbol.name.starts_with(prefix)));
    let type_infos = program.relocations.iter().filter(|relocation| names(relocation, b"_ZTVN10__cxxabiv1"));
    let type_infos: FxHashSet<_> = type_infos.map(|relocation| relocation.at).collect();
    let is_type = |word: &Relocation| {
        names(word, b"_ZTI") || word.kind == RelocationKind::Relative && type_infos.contains(&Addr(word.addend))
    };

    let mut slots = FxHashMap::default();
    // The offset to the top of the object is not relocated, so a table's type opens a run of relocated words.
    for run in program.relocations.chunk_by(|left, right| left.at + WORD == right.at) {
        let offset_to_top =
            program.image.integer(run[0].at.offset(-(WORD as i64)), WORD as u8).map(|offset| offset as i64);
        if !is_type(&run[0])
            || !program.image.is_constant(run[0].at)
            || !offset_to_top.is_some_and(|offset| (i32::MIN.into()..=0).contains(&offset))
        {
            continue;
        }
        let is_a_slot = |(index, word): &(usize, &Relocation)| {
            let is_a_function =
                word.kind != RelocationKind::Relative || program.function_starting_at(Addr(word.addend)).is_some();
            is_a_function && (*index == 0 || program.mentions_in(Span::sized(word.at, WORD)).is_empty())
        };
        let words = run[1..].iter().enumerate().take_while(is_a_slot).map(|(_, word)| word);
        slots.extend(words.filter(|word| word.kind == RelocationKind::Relative).map(|word| (word.at, word.addend_at)));
    }
    slots
}

impl Program<'_> {
    /// Whether every pointer to the function at `addr` is the slot of a virtual table.
    pub fn is_only_virtual(&self, addr: Addr) -> bool {
        self.mentions_in(Span::sized(addr, 1)).iter().any(|mention| matches!(mention.kind, MentionKind::Virtual { .. }))
    }
}
