//! The symbol table of an output: a function's name goes to its copy, and the old body becomes `NAME.cold`.

use std::collections::{HashMap, HashSet};

use hotfold_base::Span;

use super::output::Output;
use crate::{Symbol, abi};

/// A string table.
pub struct Strings(pub Vec<u8>);

impl Default for Strings {
    fn default() -> Self {
        Self::new()
    }
}

impl Strings {
    pub fn new() -> Self {
        Self(vec![0])
    }

    pub fn add(&mut self, text: &[u8]) -> u32 {
        if text.is_empty() {
            return 0;
        }
        let offset = self.0.len() as u32;
        self.0.extend_from_slice(text);
        self.0.push(0);
        offset
    }
}

pub(super) struct SymbolTable {
    pub symbols: Vec<u8>,
    pub names: Vec<u8>,
    pub locals: u32,
}

/// `new_index` maps the input's section indices to the output's, with zero for a section that is gone.
pub(super) fn table(output: &Output, new_index: &[u32], code_index: u16) -> Option<SymbolTable> {
    let mut symbols = carried_over(output, new_index);
    let mut extra = Extra::new(&symbols);
    let copies = &output.additions.copies;
    // A function that is folded into another keeps its symbols. It gets one more, which has no size, so that a breakpoint
    // finds the copy and a backtrace still calls that by one name.
    let leaders = copies.iter().flat_map(|copy| copy.folded.iter().filter_map(|&start| Some((start, copy.main?))));
    let leaders: HashMap<_, _> = leaders.collect();
    for symbol in symbols.iter().filter(|symbol| symbol.is_function() && !leaders.is_empty()) {
        let label = leaders.get(&symbol.addr).map(|main| Span::sized(main.start, 0));
        label.into_iter().for_each(|label| extra.add(symbol.name.to_vec(), label, code_index));
    }
    let mut named = vec![false; copies.len()];
    // Backwards, so that of several names for one function a global one names its other parts.
    for symbol in symbols.iter_mut().rev().filter(|symbol| symbol.is_function()) {
        let Ok(index) = copies.binary_search_by_key(&symbol.addr, |copy| copy.original.start) else { continue };
        let copy = &copies[index];
        if !std::mem::replace(&mut named[index], true) {
            copy.others.iter().for_each(|&span| extra.add_part(symbol.name, ".warm", span, code_index));
            match copy.main {
                Some(_) if copy.redirected => extra.add_part(symbol.name, ".cold", symbol.span(), symbol.section),
                Some(_) => extra.add(symbol.name.to_vec(), symbol.span(), symbol.section),
                None => {}
            }
        }
        if let Some(main) = copy.main {
            (symbol.addr, symbol.size, symbol.section) = (main.start, main.len(), code_index);
        }
    }
    if symbols.len() <= 1 {
        return None;
    }
    output.additions.routines.iter().for_each(|&(name, span)| extra.add(name.into(), span, code_index));

    // A nameless file symbol keeps the new locals from being taken for those of the last source file.
    let separator = Symbol { kind: abi::STT_FILE, section: abi::SHN_ABS.0, ..Symbol::default() };
    let added = extra.symbols.iter().rev().map(|(name, symbol)| Symbol { name, ..*symbol });
    let mut ordered: Vec<_> =
        symbols.iter().copied().filter(Symbol::is_local).chain([separator]).chain(added).collect();
    let locals = ordered.len() as u32;
    ordered.extend(symbols.iter().filter(|symbol| !symbol.is_local()));

    let (mut bytes, mut names) = (Vec::with_capacity(ordered.len() * Symbol::SIZE as usize), Strings::new());
    ordered.iter().for_each(|symbol| symbol.write(names.add(symbol.name), &mut bytes));
    Some(SymbolTable { symbols: bytes, names: names.0, locals })
}

/// The input's symbols; its dynamic ones if it is stripped, since tools that find a `.symtab` read no other.
fn carried_over<'a>(output: &Output<'a>, new_index: &[u32]) -> Vec<Symbol<'a>> {
    let mut symbols = output.image.symbols();
    if symbols.is_empty() {
        symbols.push(Symbol::default());
        symbols.extend(output.image.dynamic_symbols().into_iter().filter(Symbol::is_located));
    }
    symbols.retain_mut(|symbol| {
        if !(1..abi::SHN_LORESERVE).contains(&symbol.section) {
            return true;
        }
        let Some(section) = output.image.sections.get(usize::from(symbol.section)) else { return false };
        if symbol.is_located() && section.is_loaded() {
            let moved_dynamic = output.extension.dynamic.filter(|_| section.kind == abi::SHT_DYNAMIC);
            symbol.addr += moved_dynamic.map_or(output.moved(section.addr), |span| span.start) - section.addr;
        }
        symbol.section = new_index[usize::from(symbol.section)] as u16;
        symbol.section != 0
    });
    symbols
}

/// The local function symbols that an output adds.
struct Extra {
    symbols: Vec<(Vec<u8>, Symbol<'static>)>,
    /// The names that a part's could collide with.
    taken: HashSet<Vec<u8>>,
}

impl Extra {
    fn new(existing: &[Symbol]) -> Self {
        let dotted = existing.iter().filter(|symbol| symbol.is_function() && symbol.name.contains(&b'.'));
        Self { symbols: Vec::new(), taken: dotted.map(|symbol| symbol.name.to_vec()).collect() }
    }

    fn add(&mut self, name: Vec<u8>, span: Span, section: u16) {
        let symbol = Symbol { addr: span.start, size: span.len(), kind: abi::STT_FUNC, section, ..Symbol::default() };
        self.symbols.push((name, symbol));
    }

    /// Local functions may share a name, and then so do their parts: only a name of the input counts as a collision.
    fn add_part(&mut self, function: &[u8], suffix: &str, span: Span, section: u16) {
        let mut name = [function, suffix.as_bytes()].concat();
        let mut number = 0;
        while self.taken.contains(&name) {
            number += 1;
            name = [function, format!("{suffix}.{number}").as_bytes()].concat();
        }
        self.add(name, span, section);
    }
}
