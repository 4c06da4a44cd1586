//! The symbols of `vmlinux`, by which everything else in it is found.

use hotfold_base::{Addr, Span};
use hotfold_elf::{Image, Symbol, abi};
use rustc_hash::{FxHashMap, FxHashSet};

/// Names the no-ops before a function, which the kernel may fill with code that tracks the depth of calls.
const PADDING: &[u8] = b"__pfx_";
/// Names the hash of its type and those no-ops, in a kernel with kCFI. A driver's function may have such a name too.
const PREAMBLE: &[u8] = b"__cfi_";
const LONGEST_PREAMBLE: u64 = 64;
/// Bounds that only tell where a compiler's profile has put the code.
const UNUSED_MARKERS: [&[u8]; 3] = [b"__hot_text_start", b"__split_text_start", b"__unlikely_text_start"];
/// What becomes of a function's name at its old address.
pub(crate) const RETIRED_SUFFIX: &[u8] = b".entry";
/// The bounds of the room that a linker script has left for a rewriter.
pub(crate) const RESERVED: [&str; 2] = ["__bolt_reserved_start", "__bolt_reserved_end"];
/// The code that alternatives are replaced with, and the code that they run until then.
pub(crate) const REPLACEMENTS: &str = ".altinstr_replacement";
const INTERIM_CODE: &str = ".altinstr_aux";

pub(crate) struct Symbols<'a> {
    /// As relocations number them.
    pub all: Vec<Symbol<'a>>,
    /// Sorted.
    addresses: Vec<Addr>,
    /// Of those that are no functions.
    by_name: FxHashMap<&'a [u8], Addr>,
    /// Sorted.
    variables: Vec<(Span, &'a [u8])>,
    /// Sorted. Each ends where its function starts.
    prefixes: Vec<Span>,
}

impl<'a> Symbols<'a> {
    pub fn new(image: &Image<'a>) -> Self {
        let all = image.symbols();
        let located = || all.iter().filter(|symbol| symbol.is_located() && !symbol.name.is_empty());
        let mut addresses: Vec<_> = located().map(|symbol| symbol.addr).collect();
        addresses.sort_unstable();
        let by_name = located().filter(|symbol| !symbol.is_function()).map(|symbol| (symbol.name, symbol.addr));
        let functions: FxHashSet<_> = located().filter(|it| it.is_function()).map(|it| (it.addr, it.name)).collect();
        let prefixes = located().filter_map(|symbol| match symbol.name.strip_prefix(PREAMBLE) {
            Some(name) => (1..=LONGEST_PREAMBLE)
                .map(|size| Span::sized(symbol.addr, size))
                .find(|preamble| functions.contains(&(preamble.end, name))),
            None => symbol.name.starts_with(PADDING).then(|| symbol.span()),
        });
        let mut prefixes: Vec<_> = prefixes.filter(|&prefix| image.read(prefix).is_some()).collect();
        prefixes.sort_unstable();
        prefixes.dedup_by_key(|prefix| prefix.end);
        let by_name = by_name.collect();
        let variables = located().filter(|symbol| symbol.kind == abi::STT_OBJECT && symbol.size > 0);
        let mut variables: Vec<_> = variables.map(|variable| (variable.span(), variable.name)).collect();
        variables.sort_unstable();
        Self { all, addresses, by_name, variables, prefixes }
    }

    pub fn addr(&self, name: &str) -> Option<Addr> {
        self.by_name.get(name.as_bytes()).copied()
    }

    pub fn between(&self, start: &str, end: &str) -> Option<Span> {
        Some(Span::new(self.addr(start)?, self.addr(end)?))
    }

    pub fn any_in(&self, span: Span) -> bool {
        !span.select(&self.addresses, |&addr| addr).is_empty()
    }

    /// The name of the C variable that holds `addr`.
    pub fn variable_at(&self, addr: Addr) -> Option<&'a [u8]> {
        Span::find(&self.variables, addr, |variable| variable.0).map(|index| self.variables[index].1)
    }

    /// The bytes that must come right before the function at `start`, wherever that is.
    pub fn prefix(&self, start: Addr) -> Span {
        self.prefix_at(start.offset(-1)).filter(|prefix| prefix.end == start).unwrap_or(Span::sized(start, 0))
    }

    fn prefix_at(&self, addr: Addr) -> Option<Span> {
        Span::find(&self.prefixes, addr, |&prefix| prefix).map(|index| self.prefixes[index])
    }

    /// The code of alternatives counts too: it jumps into the functions that it belongs to.
    pub fn functions(&self, image: &Image<'a>) -> Vec<Symbol<'a>> {
        let is_prefix = |symbol: &Symbol| {
            symbol.name.starts_with(PADDING)
                || symbol.name.starts_with(PREAMBLE) && self.prefix_at(symbol.addr).is_some()
        };
        let named = self.all.iter().copied().filter(|symbol| symbol.is_function() && !is_prefix(symbol));
        let sections = [REPLACEMENTS, INTERIM_CODE].into_iter().filter_map(|name| image.section(name));
        named
            .chain(sections.map(|code| Symbol {
                name: code.name,
                addr: code.addr,
                size: code.size,
                ..Symbol::default()
            }))
            .collect()
    }

    /// The parts of `text` between two markers, such as the entry code and the scheduler's. The kernel asks whether an
    /// address lies in those.
    pub fn marked_ranges(&self, text: Span) -> Vec<Span> {
        let markers = self.all.iter().filter(|symbol| symbol.kind == abi::STT_NOTYPE && text.contains(symbol.addr));
        let ranges = markers
            .filter(|symbol| symbol.name != RESERVED[0].as_bytes() && !UNUSED_MARKERS.contains(&symbol.name))
            .filter_map(|start| {
                let end = [start.name.strip_suffix(b"_start")?, b"_end"].concat();
                Some(Span::new(start.addr, *self.by_name.get(&end[..])?))
            });
        ranges.collect()
    }

    /// The huge pages that page-table isolation leaves mapped in user space. Their padding is there to keep all but the
    /// entry code out. None if the kernel has no such isolation.
    pub fn entry_pages(&self) -> Option<Span> {
        const HUGE_PAGE: u64 = 2 << 20;
        let entry = self.between("__entry_text_start", "__entry_text_end")?;
        let pages = Span::new(Addr(entry.start.0 & !(HUGE_PAGE - 1)), entry.end.align_up(HUGE_PAGE));
        self.all.iter().any(|symbol| symbol.name == b"pti_init").then_some(pages)
    }

    /// The tables between a `__start_` and a `__stop_` whose names go on with `stem`.
    pub fn families(&self, stem: &str) -> Vec<Span> {
        let tables = self.all.iter().filter_map(|start| {
            let name = start.name.strip_prefix(b"__start_").filter(|name| name.starts_with(stem.as_bytes()))?;
            Some(Span::new(start.addr, *self.by_name.get(&[b"__stop_", name].concat()[..])?))
        });
        tables.collect()
    }
}
