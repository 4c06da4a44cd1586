//! The original's symbols: each name goes back from the copy to the old body, and the names that were added go.

use std::collections::{HashMap, HashSet};

use hotfold_base::{Addr, Span};
use hotfold_elf::{Image, Symbol, abi};
use hotfold_records::AddressMap;

use crate::record::Record;
use crate::sections::Sections;

/// With the local ones first. None if the original was stripped.
pub(crate) fn original<'a>(
    record: &Record,
    map: &AddressMap,
    sections: &Sections,
    output: &Image<'a>,
) -> Vec<Symbol<'a>> {
    if !record.has_symbols {
        return Vec::new();
    }
    let mut symbols = output.symbols();
    if let Some(separator) = symbols.iter().rposition(|symbol| symbol.kind == abi::STT_FILE && symbol.name.is_empty()) {
        symbols.remove(separator);
    }
    if symbols.is_empty() {
        symbols.push(Symbol::default());
        // Those that the output has beyond the original's name the copies.
        let table = record.sections.iter().find(|section| section.kind == abi::SHT_DYNSYM);
        let count = table.map_or(0, |table| table.size / Symbol::SIZE) as usize;
        symbols.extend(output.dynamic_symbols().into_iter().take(count).filter(Symbol::is_located));
    }
    let labels_a_shared_copy =
        |symbol: &Symbol| symbol.size == 0 && Span::find(&map.fragments, symbol.addr, |it| it.span).is_some();
    symbols.retain(|symbol| !symbol.is_function() || !labels_a_shared_copy(symbol));
    let mut symbols = move_back(&symbols, record, map, sections);

    let named: HashSet<_> = symbols.iter().map(|symbol| (symbol.addr, symbol.is_function())).collect();
    let stripped = record.outlines.iter().filter(|outline| !named.contains(&(outline.span.start, outline.is_function)));
    symbols.extend(stripped.filter_map(|outline| {
        let kind = if outline.is_function { abi::STT_FUNC } else { abi::STT_OBJECT };
        let (addr, size) = (outline.span.start, outline.span.len());
        Some(Symbol { addr, size, kind, section: sections.code_at(addr)?, ..Symbol::default() })
    }));
    symbols.sort_by_key(|symbol| !symbol.is_local());
    symbols
}

fn move_back<'a>(symbols: &[Symbol<'a>], record: &Record, map: &AddressMap, sections: &Sections) -> Vec<Symbol<'a>> {
    let functions = || symbols.iter().filter(|symbol| symbol.is_function());
    let copied = |addr| {
        let fragment = Span::sized(addr, 1).select(&map.fragments, |fragment| fragment.span.start).first()?;
        Some(fragment.function).filter(|&function| function != Addr(0))
    };
    let at: HashMap<_, _> = functions().map(|symbol| (symbol.addr, symbol)).collect();
    // A copy has taken a function's names if the old body is named after it. Other parts have names that were added.
    let names_a_main_copy = |symbol: &Symbol, function| {
        let suffix = at.get(&function).and_then(|body| body.name.strip_prefix(symbol.name));
        !symbol.is_local() || suffix.is_some_and(|suffix| suffix.is_empty() || suffix.starts_with(b".cold"))
    };
    let mains: HashMap<Addr, Addr> = functions()
        .filter_map(|symbol| Some((symbol.addr, copied(symbol.addr).filter(|&old| names_a_main_copy(symbol, old))?)))
        .collect();
    let mut bodies: HashMap<_, _> =
        mains.values().map(|&old| (old, (at.get(&old).map_or(0, |body| body.size), false))).collect();

    // Backwards, since the old body has the size of the last of a function's names.
    let taken_back = symbols.iter().rev().filter_map(|&symbol| match mains.get(&symbol.addr) {
        Some(&addr) if symbol.is_function() => {
            let (size, is_alias) = bodies.get_mut(&addr)?;
            let outline = Span::sized(addr, 1).select(&record.outlines, |outline| outline.span.start).last();
            let outline = outline.filter(|_| std::mem::replace(is_alias, true) || !at.contains_key(&addr));
            let size = outline.map_or(*size, |outline| outline.span.len());
            Some(Symbol { addr, size, section: sections.code_at(addr)?, ..symbol })
        }
        _ if symbol.is_function() && bodies.contains_key(&symbol.addr) => None,
        _ => sections.take_back(symbol),
    });
    let mut restored: Vec<_> = taken_back.collect();
    restored.reverse();
    restored
}
