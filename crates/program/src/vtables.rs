//! The slots of C++ virtual tables, which are only ever called and so may lead straight to the copies.
//!
//! A table is told by its run-time type information. A function's slots are taken only if nothing else holds its
//! address, in this file or another, so that any two pointers to it stay equal.

use hotfold_base::{Addr, Span};
use hotfold_elf::{Relocation, RelocationKind, Symbol};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Pin, Program, XrefKind};

const WORD: u64 = 8;
/// The most that a copy is padded for, to keep the alignment of its original.
const LARGEST_ALIGNMENT: u64 = 64;

/// New kinds for the xrefs with these indices.
pub(crate) fn classify(program: &Program, dynamic_symbols: &[Symbol]) -> Vec<(usize, XrefKind)> {
    let slots = slots(program, dynamic_symbols);
    let exported: FxHashSet<_> =
        dynamic_symbols.iter().filter(|symbol| symbol.is_located()).map(|symbol| symbol.addr).collect();
    let (mut kinds, mut first) = (Vec::new(), 0);
    for same in program.xrefs.chunk_by(|left, right| left.target == right.target) {
        let is_only_called = same.iter().all(|xref| match xref.kind {
            XrefKind::Pointer => slots.contains_key(&xref.source),
            kind => matches!(kind, XrefKind::Jump | XrefKind::Call | XrefKind::Export),
        });
        if is_only_called && !exported.contains(&same[0].target) {
            for (xref, index) in same.iter().zip(first..).filter(|(xref, _)| xref.kind == XrefKind::Pointer) {
                kinds.push((index, XrefKind::Virtual { stored_at: slots[&xref.source] }));
            }
        }
        first += same.len();
    }
    kinds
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
            is_a_function && (*index == 0 || program.xrefs_in(Span::sized(word.at, WORD)).is_empty())
        };
        let words = run[1..].iter().enumerate().take_while(is_a_slot).map(|(_, word)| word);
        let can_move =
            |word: &&Relocation| word.kind == RelocationKind::Relative && can_move(program, Addr(word.addend));
        slots.extend(words.filter(can_move).map(|word| (word.at, word.addend_at)));
    }
    slots
}

/// Whether the address of a copy can stand in for `entry`. Code may read data that lies before an entry, such as the
/// hash of the function's type.
fn can_move(program: &Program, entry: Addr) -> bool {
    let last_byte = entry.offset(-1);
    let has_data_before = match program.function_at(last_byte) {
        Some(before) => program.functions[before].pin == Some(Pin::DataInCode),
        None => {
            let before = program.functions.partition_point(|function| function.span.start < entry).checked_sub(1);
            let section = program.image.section_at(entry).map_or(entry, |section| section.addr);
            let gap =
                Span::new(before.map_or(section, |before| program.functions[before].span.end.max(section)), entry);
            !program.is_filler(gap) || program.xrefs_in(gap).iter().any(|xref| xref.kind != XrefKind::Suspect)
        }
    };
    !has_data_before && program.alignment_of(entry) <= LARGEST_ALIGNMENT
}

impl Program<'_> {
    /// The alignment that the program may count on for the code at `addr`. No function asks for more than its section has.
    pub fn alignment_of(&self, addr: Addr) -> u64 {
        let section = self.image.section_at(addr).map_or(1, |section| section.align.max(1));
        1 << addr.0.trailing_zeros().min(section.ilog2())
    }

    /// Whether every pointer to the function at `addr` is the slot of a virtual table.
    pub fn is_only_virtual(&self, addr: Addr) -> bool {
        self.xrefs_in(Span::sized(addr, 1)).iter().any(|xref| matches!(xref.kind, XrefKind::Virtual { .. }))
    }
}
