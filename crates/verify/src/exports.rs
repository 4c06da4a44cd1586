//! The dynamic symbols of an output: the input's, and duplicates of them that name the copies for `dladdr`.
//!
//! No look-up by name may end at a duplicate. That holds if the duplicate differs from an export only in its place and
//! in being weak and of a hidden version, and no hash chain leads to it but past that export.

use std::collections::{HashMap, HashSet};

use hotfold_base::{Addr, Span};
use hotfold_elf::{Image, Libc, Symbol, abi};
use hotfold_records::{Fragment, RunKind};

use crate::{Error, Require, Rule, require};

const HIDDEN_VERSION: u16 = 0x8000;

/// The tables of one file, as its loader finds them.
struct Tables<'a> {
    symbols: Vec<Symbol<'a>>,
    entries: &'a [u8],
    versions: &'a [u8],
    gnu_hash: Vec<u32>,
    hash: Vec<u32>,
}

impl<'a> Tables<'a> {
    fn read(image: &Image<'a>) -> Self {
        let table = |tag, kind| {
            let section = image.sections.iter().find(|section| section.kind == kind);
            let section = section.filter(|section| image.dynamic.address(tag) == Some(section.addr));
            section.and_then(|section| image.read(section.span())).unwrap_or_default()
        };
        let words = |bytes: &[u8]| bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
        Self {
            symbols: image.dynamic_symbols(),
            entries: table(abi::DT_SYMTAB, abi::SHT_DYNSYM),
            versions: table(abi::DT_VERSYM, abi::SHT_GNU_VERSYM),
            gnu_hash: words(table(abi::DT_GNU_HASH, abi::SHT_GNU_HASH)),
            hash: words(table(abi::DT_HASH, abi::SHT_HASH)),
        }
    }

    fn version(&self, index: usize) -> u16 {
        self.versions.as_chunks().0.get(index).map_or(0, |&version| u16::from_le_bytes(version))
    }

    /// Without the bit that ends a chain. The hashes end the table.
    fn gnu_hash_of(&self, index: usize) -> Option<u32> {
        Some(self.gnu_hash[(self.gnu_hash.len() + index).checked_sub(self.symbols.len())?] & !1)
    }

    /// All that a look-up asks of a symbol, but whether its version is hidden.
    fn key(&self, index: usize) -> (&'a [u8], u8, u8, u16, Option<u32>) {
        let symbol = &self.symbols[index];
        (symbol.name, symbol.kind.0, symbol.other, self.version(index) & !HIDDEN_VERSION, self.gnu_hash_of(index))
    }
}

/// Checks an output whose tables of dynamic symbols have grown.
pub(crate) fn check(input: &Image, output: &Image, code: Span, fragments: &[Fragment]) -> Result<(), Error> {
    let (old, new) = (Tables::read(input), Tables::read(output));
    let (at, count) = (output.dynamic.address(abi::DT_SYMTAB).unwrap_or_default(), old.symbols.len());
    let added = new.symbols.len().checked_sub(count).filter(|&added| added > 0).or_break(at, Rule::Exports)?;
    let has_grown = |old: usize, new: usize, each| new == if old == 0 { 0 } else { old + added * each };
    let all_have_grown = has_grown(old.entries.len(), new.entries.len(), Symbol::SIZE as usize)
        && has_grown(old.versions.len(), new.versions.len(), 2)
        && has_grown(old.gnu_hash.len(), new.gnu_hash.len(), 1)
        && has_grown(old.hash.len(), new.hash.len(), 1);
    let are_kept = new.entries.starts_with(old.entries) && new.versions.starts_with(old.versions);
    require(all_have_grown && are_kept && extends_the_last_chain(&old.gnu_hash, &new.gnu_hash), at, Rule::Exports)?;
    follows_its_export(&old, &new).or_break(at, Rule::Exports)?;

    let hashed = (input.first_hashed_symbol() as usize..count).filter(|&index| is_export(&old.symbols[index]));
    let keys: HashSet<_> = hashed.map(|index| old.key(index)).collect();
    for (index, duplicate) in new.symbols.iter().enumerate().skip(count) {
        let is_placed = match output.sections.get(usize::from(duplicate.section)) {
            Some(section) => section.span() == code && code.covers(duplicate.span()),
            None => {
                duplicate.section == abi::SHN_ABS.0 && duplicate.span() == Span::new(code.start.offset(-1), code.start)
            }
        };
        let is_hidden = new.version(index) <= 1 || new.version(index) & HIDDEN_VERSION != 0;
        let yields = duplicate.binding == abi::STB_WEAK && is_hidden && keys.contains(&new.key(index));
        require(is_placed && duplicate.size > 0 && yields, duplicate.addr, Rule::Exports)?;
    }
    check_names(input, &old.symbols, &new.symbols[count..], fragments)
}

fn is_export(symbol: &Symbol) -> bool {
    symbol.is_located() && !symbol.is_local()
}

/// Whether only the end of the last chain has moved, to the new end of the table.
fn extends_the_last_chain(old: &[u32], new: &[u32]) -> bool {
    let Some((&old_last, front)) = old.split_last() else { return true };
    let Some([first, middle @ .., last]) = new.strip_prefix(front) else { return false };
    *first == old_last ^ 1 && first & 1 == 0 && middle.iter().all(|hash| hash & 1 == 0) && last & 1 == 1
}

/// Holds if the chains of `.hash` are the old ones, but for duplicates right after their exports.
fn follows_its_export(old: &Tables, new: &Tables) -> Option<()> {
    let Some(&buckets) = old.hash.first() else { return Some(()) };
    let (links, count) = (2 + buckets as usize, old.symbols.len());
    let mut duplicates = count..new.symbols.len();
    for export in 0..count {
        let mut next = *new.hash.get(links + export)? as usize;
        while next >= count {
            duplicates.next()?;
            (next < new.symbols.len() && new.key(next) == old.key(export)).then_some(())?;
            next = *new.hash.get(links + next)? as usize;
        }
        (next as u32 == *old.hash.get(links + export)?).then_some(())?;
    }
    let header = [buckets, new.symbols.len() as u32];
    (new.hash.starts_with(&header) && new.hash.get(2..links) == old.hash.get(2..links)).then_some(())
}

/// Compares the names where a fragment copies the very address of an export. Folded functions go by
/// one name, so only the function that a fragment was made from is asked for.
fn check_names(input: &Image, old: &[Symbol], duplicates: &[Symbol], fragments: &[Fragment]) -> Result<(), Error> {
    let is_ascending = duplicates.is_sorted_by(|lower, higher| lower.span().end <= higher.addr);
    require(is_ascending, duplicates[0].addr, Rule::Exports)?;
    let is_musl = input.libc() == Some(Libc::Musl);
    let is_seen = |symbol: &&Symbol| is_export(symbol) && !(is_musl && symbol.kind == abi::STT_GNU_IFUNC);
    // Backwards, so that the first of several aliases wins.
    let hashed = old.iter().skip(input.first_hashed_symbol() as usize).filter(is_seen).rev();
    let names: HashMap<Addr, _> = hashed.map(|symbol| (symbol.addr, symbol.name)).collect();
    for fragment in fragments {
        let Some(&name) = names.get(&fragment.function) else { continue };
        let mut runs = fragment.cursor().map_while(Result::ok).filter(|run| run.inlined_at.is_none());
        if let Some(entry) = runs.find(|run| run.kind == RunKind::Copy && run.of == fragment.function) {
            let found = Span::find(duplicates, entry.span.start, Symbol::span).map(|index| duplicates[index].name);
            require(found == Some(name), entry.span.start, Rule::Nameless)?;
        }
    }
    Ok(())
}
