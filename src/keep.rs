//! The code that the user asks hotfold to leave alone.

use std::ops::Range;

use anyhow::{Result, ensure};
use hotfold_base::{Addr, Span};
use hotfold_program::{Pin, Program};
use regex::bytes::Regex;

use crate::Progress;

/// Code to leave exactly as it is, and whether the rest of the file must go on working.
#[derive(Clone, Debug, Default)]
pub struct Keep {
    /// Functions whose mangled name matches any of these.
    pub names: Vec<Regex>,
    /// Functions that overlap any of these ranges of link-time addresses.
    pub ranges: Vec<Range<u64>>,
    /// Writes an output even if it cannot keep the input's stored hash, payload or privileges, and warns instead.
    pub force: bool,
}

impl Keep {
    pub(crate) fn apply(&self, program: &mut Program, progress: &dyn Progress) -> Result<()> {
        for range in &self.ranges {
            let span = Span::new(Addr(range.start), Addr(range.end));
            let holds_code = program.image.code().iter().any(|code| code.overlaps(span));
            ensure!(holds_code, "there is no code in --keep {span}; give addresses as nm and objdump print them");
            program.pin(span, Pin::Skipped);
        }
        if self.names.is_empty() {
            return Ok(());
        }
        let symbols = [program.image.symbols(), program.image.dynamic_symbols()].concat();
        for pattern in &self.names {
            let matching = symbols.iter().filter(|symbol| symbol.is_located() && pattern.is_match(symbol.name));
            let pinned: usize = matching.map(|symbol| program.pin(Span::sized(symbol.addr, 1), Pin::Skipped)).sum();
            if pinned == 0 {
                progress.warn(&format!("--skip {pattern} matches no function"));
            }
        }
        Ok(())
    }
}
