//! The symbols and the relocations of the output.
//!
//! The kernel's build turns the relocations into the list by which the boot code slides it to a random address. So each
//! one goes where its field has gone, and keeps its type, and its symbol's section. Its addend is worked out from what the
//! field now holds, which also mends those that the build left stale when it sorted a table.

use hotfold_base::{Addr, Span};
use hotfold_elf::{StaticRelocation, Symbol, abi};
use rustc_hash::FxHashMap;

use crate::Kernel;
use crate::kallsyms::MovedArray;
use crate::layout::MovedCode;
use crate::loaded::Loaded;
use crate::symbols::RETIRED_SUFFIX;

/// The addend of a call counts from the end of its field, and so leads this far below its target.
const FIELD_SIZE: i64 = 4;

/// The input's symbols at their new addresses, and one more for each old entry.
pub(crate) struct NewSymbols<'a> {
    moved: Vec<Symbol<'a>>,
    entries: Vec<(Vec<u8>, Symbol<'a>)>,
    /// The index of each old entry's symbol, by its address.
    entry_indices: FxHashMap<Addr, usize>,
}

impl<'a> NewSymbols<'a> {
    pub fn new(kernel: &Kernel<'a>, layout: &MovedCode, arrays: &[MovedArray]) -> Self {
        let mut symbols =
            Self { moved: kernel.symbols.all.clone(), entries: Vec::new(), entry_indices: FxHashMap::default() };
        let (count, sections) = (symbols.moved.len(), &kernel.image.sections);
        let move_to = |symbol: &mut Symbol, addr| {
            let section = sections.iter().position(|section| section.is_loaded() && section.span().contains(addr));
            (symbol.addr, symbol.section) = (addr, section.map_or(symbol.section, |index| index as u16));
        };
        // Backwards, so that of several names for one function a global one names its old entry.
        for symbol in symbols.moved.iter_mut().rev() {
            if let Some(function) = layout.function_at(symbol.addr).filter(|_| symbol.is_function()) {
                symbols.entry_indices.entry(symbol.addr).or_insert_with(|| {
                    let entry = Symbol { binding: abi::STB_LOCAL, other: 0, ..*symbol };
                    symbols.entries.push(([symbol.name, RETIRED_SUFFIX].concat(), entry));
                    count + symbols.entries.len() - 1
                });
                move_to(symbol, function.fragment.span.start);
                symbol.size = function.fragment.span.len();
            } else if let Some(array) = arrays.iter().find(|array| array.symbol.as_bytes() == symbol.name) {
                move_to(symbol, array.new);
            }
        }
        symbols
    }

    pub fn all(&self) -> Vec<Symbol<'_>> {
        self.moved.iter().copied().chain(self.entries.iter().map(|(name, symbol)| Symbol { name, ..*symbol })).collect()
    }

    /// The relocations of the section with this index. One of a jump that was written anew is dropped: the jump stays
    /// within the text, so no later step needs to know of it.
    pub fn relocations(
        &self,
        kernel: &Kernel,
        layout: &MovedCode,
        out: &Loaded,
        section: usize,
    ) -> Vec<StaticRelocation> {
        if !kernel.image.sections[section].is_loaded() {
            return Vec::new();
        }
        let moved = kernel.image.static_relocations(section).into_iter().filter_map(|relocation| {
            let at = layout.byte(relocation.at).ok()?;
            let Some(old) = kernel.symbols.all.get(relocation.symbol as usize) else { return Some(relocation) };
            let held = relocation.encoding().and_then(|encoding| out.address(at, encoding));
            let value = held.unwrap_or(old.addr.offset(relocation.addend));

            let is_old_code = Span::new(old.addr.offset(-FIELD_SIZE), old.span().end + 1).contains(value);
            let (symbol, base) = match self.entry_indices.get(&old.addr).filter(|_| old.is_function() && is_old_code) {
                Some(&entry) => (entry as u32, old.addr),
                None => (relocation.symbol, self.moved[relocation.symbol as usize].addr),
            };
            Some(StaticRelocation { at, symbol, addend: value.relative_to(base), ..relocation })
        });
        moved.collect()
    }
}
