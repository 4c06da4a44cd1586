//! What the readers of a kernel's tables have in common.

use std::collections::{HashMap, HashSet};

use hotfold_base::{Addr, Span};
use hotfold_elf::{Image, Symbol};

/// One file's symbols.
pub(super) struct Names<'a> {
    pub all: Vec<Symbol<'a>>,
    /// Of those that are no functions.
    addresses: HashMap<&'a [u8], Addr>,
}

impl<'a> Names<'a> {
    pub fn new(image: &Image<'a>) -> Self {
        let all = image.symbols();
        let named = all.iter().filter(|symbol| symbol.is_located() && !symbol.is_function());
        Self { addresses: named.map(|symbol| (symbol.name, symbol.addr)).collect(), all }
    }

    pub fn addr(&self, name: &str) -> Option<Addr> {
        self.addresses.get(name.as_bytes()).copied()
    }

    /// How many bytes belong before a function, by that function. A symbol with its name and a mark is at their start.
    pub fn prefixes(&self) -> HashMap<Addr, u64> {
        const LONGEST_PREFIX: u64 = 64;
        let functions = || self.all.iter().filter(|symbol| symbol.is_function());
        let starts: HashSet<_> = functions().map(|symbol| (symbol.addr, symbol.name)).collect();
        let mut prefixes = HashMap::new();
        for symbol in functions() {
            let size = match symbol.name.split_at_checked(6) {
                Some((b"__pfx_", _)) => Some(symbol.size),
                Some((b"__cfi_", name)) => {
                    (1..=LONGEST_PREFIX).find(|&size| starts.contains(&(symbol.addr + size, name)))
                }
                _ => None,
            };
            if let Some(size) = size {
                let longest = prefixes.entry(symbol.addr + size).or_default();
                *longest = size.max(*longest);
            }
        }
        prefixes
    }

    /// Empty if either is missing.
    pub fn span(&self, start: &str, end: &str) -> Span {
        self.addr(start).zip(self.addr(end)).map(|(start, end)| Span::new(start, end)).unwrap_or_default()
    }
}

/// Sorted, with those that overlap made one.
pub(super) fn merged(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort_unstable();
    spans.dedup_by(|later, earlier| {
        let overlaps = later.start < earlier.end;
        earlier.end = earlier.end.max(if overlaps { later.end } else { earlier.end });
        overlaps
    });
    spans
}

/// Where the signed 32-bit distance at the start of `bytes` leads from `at`.
pub(super) fn relative(bytes: &[u8], at: Addr) -> Addr {
    at.offset(bytes.first_chunk().map_or(0, |&distance| i32::from_le_bytes(distance)).into())
}
