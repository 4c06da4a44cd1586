//! The code that the user asks hotfold to leave alone.

use std::ops::Range;

use anyhow::{Result, ensure};
use hotfold_base::{Addr, Span};
use hotfold_elf::Image;
use hotfold_program::Program;
use regex::bytes::Regex;

use crate::Progress;

/// Code to leave exactly as it is, and whether the rest of the file must go on working.
#[derive(Clone, Debug, Default)]
pub struct Keep {
    /// Functions whose mangled name matches any of these.
    pub names: Vec<Regex>,
    /// Functions that overlap any of these ranges of link-time addresses.
    pub ranges: Vec<Range<u64>>,
    /// Writes an output even if it cannot keep the input's stored hash, payload or privileges, and warns instead. Lets
    /// a kernel's copies lie in the pages that page-table isolation leaves mapped in user space.
    pub force: bool,
}

/// What a [`Keep`] names in one file.
pub(crate) struct Kept<'k> {
    ranges: Vec<Span>,
    /// Each pattern, with the addresses of the symbols that it matches.
    named: Vec<(&'k Regex, Vec<Addr>)>,
}

impl Keep {
    pub(crate) fn find(&self, image: &Image) -> Result<Kept<'_>> {
        let ranges: Vec<_> = self.ranges.iter().map(|range| Span::new(Addr(range.start), Addr(range.end))).collect();
        for &span in &ranges {
            let holds_code = image.code().iter().any(|code| code.overlaps(span));
            ensure!(holds_code, "there is no code in --keep {span}; give addresses as nm and objdump print them");
        }
        let symbols =
            if self.names.is_empty() { Vec::new() } else { [image.symbols(), image.dynamic_symbols()].concat() };
        let named = self.names.iter().map(|pattern| {
            let matching = symbols.iter().filter(|symbol| symbol.is_located() && pattern.is_match(symbol.name));
            (pattern, matching.map(|symbol| symbol.addr).collect())
        });
        Ok(Kept { ranges, named: named.collect() })
    }
}

impl Kept<'_> {
    pub fn spans(&self) -> Vec<Span> {
        let named = self.named.iter().flat_map(|(_, addrs)| addrs).map(|&addr| Span::sized(addr, 1));
        self.ranges.iter().copied().chain(named).collect()
    }

    pub fn warn_of_unmatched(&self, program: &Program, progress: &dyn Progress) {
        for (pattern, addrs) in &self.named {
            if addrs.iter().all(|&addr| program.function_at(addr).is_none()) {
                progress.warn(&format!("--skip {pattern} matches no function"));
            }
        }
    }
}
