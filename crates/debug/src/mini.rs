//! MiniDebugInfo: the compressed symbol table that Fedora and Android leave in a stripped file.
//!
//! Its names follow the code as those of `.symtab` do: a function's goes to its copy, and the old body is `NAME.cold`.

use std::borrow::Cow;
use std::io::{Read, Write};

use hotfold_base::{Malformed, Span};
use hotfold_elf::write::{CODE_SECTION, Unloaded, debug_file, symbol_sections, symbols_in};
use hotfold_elf::{Image, Section, Symbol, abi};
use hotfold_records::AddressMap;
use lzma_rust2::{XzOptions, XzReader, XzWriter};
use rustc_hash::FxHashMap;

use crate::changes::Output;
use crate::error::{Error, Result};
use crate::moves::Moves;

pub const MINI_SECTION: &str = ".gnu_debugdata";
/// No real table is this many times as large as it is when compressed.
const MOST_GROWTH: u64 = 1000;
const DAMAGED: Malformed = Malformed("its .gnu_debugdata is no ELF file in the xz format");

/// The section for `output`; none if `input` has none. It has the symbols of the output's `.symtab` too.
///
/// `earlier` is the address map of `input`, if that is an output of `original` too.
pub fn mini_debug_info(
    (input, earlier): (&Image, Option<&AddressMap>),
    original: &Image,
    output: Output,
) -> Result<Option<Unloaded<'static>>> {
    let Some(packed) = input.section(MINI_SECTION).map(|section| input.contents(section)) else { return Ok(None) };
    let mut file = Vec::new();
    XzReader::new(packed, true).take(packed.len() as u64 * MOST_GROWTH).read_to_end(&mut file).map_err(|_| DAMAGED)?;
    let sections = Unloaded::all(&file).map_err(|_| DAMAGED)?;
    let mut old = symbols_in(input, &sections);
    earlier.into_iter().for_each(|earlier| move_back(&mut old, earlier));
    let index =
        |old: &Section| output.image.sections.iter().position(|new| new.is_loaded() && new.span() == old.span());
    old.retain_mut(|symbol| {
        let found = input.sections.get(usize::from(symbol.section)).filter(|_| symbol.is_located()).and_then(index);
        found.map(|index| symbol.section = index as u16).is_some()
    });

    let code = output.image.sections.iter().position(|section| section.name == CODE_SECTION.as_bytes());
    let moves = Moves::new(original, output);
    let moved: Vec<_> = old.into_iter().flat_map(|symbol| moved(symbol, &moves, code.unwrap_or(0) as u16)).collect();
    let mut symbols: Vec<_> = moved.iter().map(|(name, symbol)| Symbol { name, ..*symbol }).collect();
    symbols.extend(output.image.symbols().into_iter().filter(Symbol::is_function));
    symbols.push(Symbol::default());
    symbols.sort_by_key(|symbol| (!symbol.is_local(), symbol.addr, symbol.name));
    symbols.dedup_by_key(|symbol| (symbol.addr, symbol.name));

    let file =
        debug_file(output.image, symbol_sections(&symbols)).map_err(|_| Error::Unsupported("too many sections"))?;
    let pack = || {
        let mut writer = XzWriter::new(Vec::new(), XzOptions::with_preset(2))?;
        writer.write_all(&file)?;
        writer.finish()
    };
    Ok(Some(Unloaded::new(MINI_SECTION, pack().expect("writing to memory cannot fail"))))
}

/// What becomes of `symbol`, each with its name. The new code is in the section `code`.
fn moved<'s>(symbol: Symbol<'s>, moves: &Moves, code: u16) -> Vec<(Cow<'s, [u8]>, Symbol<'s>)> {
    let (start, local) =
        (Span::sized(symbol.addr, symbol.is_function().into()), Symbol { binding: abi::STB_LOCAL, ..symbol });
    let part = |suffix: &str| Cow::Owned([symbol.name, suffix.as_bytes()].concat());
    let at = |symbol, span: Span| Symbol { addr: span.start, size: span.len(), section: code, ..symbol };
    let fragments = moves.fragments_of(start);
    let copies = fragments.iter().map(|fragment| match moves.opens(fragment) {
        true => (symbol.name.into(), at(symbol, fragment.span)),
        false => (part(".warm"), at(local, fragment.span)),
    });
    let leaders = moves.folded_in(start).iter().flat_map(|folded| moves.fragments_of(Span::sized(folded.1, 1)));
    let labels =
        leaders.filter(|it| moves.opens(it)).map(|it| (symbol.name.into(), at(local, Span::sized(it.span.start, 0))));
    let old = match fragments.iter().any(|it| moves.opens(it)) {
        true if moves.entry_jump(symbol.addr).is_some() => (part(".cold"), local),
        true => (symbol.name.into(), local),
        false => (symbol.name.into(), symbol),
    };
    copies.chain(labels).chain([old]).collect()
}

/// Makes the symbols of an output those of its original.
fn move_back(symbols: &mut Vec<Symbol>, map: &AddressMap) {
    let fragment = |symbol: &Symbol| Span::find(&map.fragments, symbol.addr, |it| it.span).map(|at| &map.fragments[at]);
    let mut old_bodies = FxHashMap::default();
    symbols.retain(|symbol| match fragment(symbol) {
        Some(fragment) if symbol.size > 0 => {
            old_bodies.insert((fragment.function, symbol.name), symbol.binding);
            false
        }
        found => found.is_none(),
    });
    for symbol in symbols {
        for name in symbol.name.strip_suffix(b".cold").into_iter().chain([symbol.name]) {
            if let Some(&binding) = old_bodies.get(&(symbol.addr, name)) {
                (symbol.name, symbol.binding) = (name, binding);
            }
        }
    }
}
