//! How BOLT spells the names of functions.

use hotfold_base::Addr;
use hotfold_elf::{Symbol, abi};
use hotfold_program::Program;
use rustc_hash::FxHashMap;

/// Precedes the address of a function that has only an unwind entry.
const NAMELESS: &str = "__BOLT_FDE_FUNCat";
const IMPORT_SUFFIX: &str = "@PLT";

pub struct Names<'a> {
    pub(super) program: &'a Program<'a>,
    globals: FxHashMap<&'a [u8], Addr>,
    /// The local symbols of each name in address order, each with the name of its source file.
    locals: FxHashMap<&'a [u8], Vec<(Addr, &'a [u8])>>,
}

impl<'a> Names<'a> {
    pub fn new(program: &'a Program<'a>) -> Self {
        let mut names = Self { program, globals: FxHashMap::default(), locals: FxHashMap::default() };
        let mut file = &[][..];
        for symbol @ Symbol { name, addr, .. } in program.image.symbols() {
            match symbol.kind {
                abi::STT_FILE => file = name,
                _ if !symbol.is_located() || name.is_empty() => {}
                _ if symbol.is_local() => names.locals.entry(name).or_default().push((addr, file)),
                _ => _ = names.globals.insert(name, addr),
            }
        }
        for symbol in program.image.dynamic_symbols().iter().filter(|symbol| symbol.is_function()) {
            names.globals.entry(symbol.name).or_insert(symbol.addr);
        }
        names.locals.values_mut().for_each(|locals| locals.sort_unstable());
        names
    }

    pub fn address(&self, name: &str) -> Option<Addr> {
        if let Some(&addr) = self.globals.get(name.as_bytes()) {
            return Some(addr);
        }
        if let Some(import) = name.strip_suffix(IMPORT_SUFFIX) {
            return self.program.imports.iter().find(|known| known.name == import.as_bytes()).map(|known| known.stub);
        }
        if let Some(digits) = name.strip_prefix(NAMELESS) {
            return u64::from_str_radix(digits, 16).ok().map(Addr);
        }
        // `name/N` is the Nth local of that name, and `name/file/N` the Nth in that file.
        let (name, number) = name.rsplit_once('/').unwrap_or((name, "1"));
        let (name, file) = name.split_once('/').map_or((name, None), |(name, file)| (name, Some(file.as_bytes())));
        let mut locals =
            self.locals.get(name.as_bytes())?.iter().filter(|local| file.is_none_or(|file| local.1 == file));
        locals.nth(number.parse::<usize>().ok()?.checked_sub(1)?).map(|local| local.0)
    }

    /// The address `offset` bytes after `start`, unless that lies beyond the function there.
    pub(super) fn within(&self, start: Addr, offset: u64) -> Option<Addr> {
        let function = self.program.function_at(start).map(|id| &self.program.functions[id]);
        Some(start + offset).filter(|&addr| function.is_none_or(|function| function.span.contains(addr)))
    }

    /// The start of the function or the named import stub that holds `addr`.
    pub(super) fn start_of(&self, addr: Addr) -> Option<Addr> {
        let import = || self.program.import_at(addr).filter(|import| !import.name.is_empty()).map(|import| import.stub);
        self.program.function_at(addr).map(|id| self.program.functions[id].span.start).or_else(import)
    }

    /// The name of the function or import stub at `start`.
    pub fn name(&self, start: Addr) -> String {
        spell(start, &String::from_utf8_lossy(self.symbol(start)), &self.suffix(start).unwrap_or_default())
    }

    /// What [`spell`] needs besides the symbols, for every function and import stub that has a suffix.
    pub fn suffixes(&self) -> Vec<(Addr, String)> {
        let functions = self.program.functions.iter().map(|function| function.span.start);
        let starts = functions.chain(self.program.imports.iter().map(|import| import.stub));
        starts.filter_map(|start| Some((start, self.suffix(start)?))).collect()
    }

    fn symbol(&self, start: Addr) -> &'a [u8] {
        let function = || self.program.function_at(start).map(|id| self.program.functions[id].name);
        self.program.import_at(start).map(|import| import.name).or_else(function).unwrap_or_default()
    }

    fn suffix(&self, start: Addr) -> Option<String> {
        if self.program.import_at(start).is_some() {
            return Some(IMPORT_SUFFIX.into());
        }
        let rank = self.locals.get(self.symbol(start))?.iter().position(|local| local.0 == start)?;
        Some(format!("/{}", rank + 1))
    }
}

pub(super) fn spell(start: Addr, symbol: &str, suffix: &str) -> String {
    if symbol.is_empty() { format!("{NAMELESS}{:x}", start.0) } else { format!("{symbol}{suffix}") }
}
