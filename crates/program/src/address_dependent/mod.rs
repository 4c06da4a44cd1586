//! Code that depends on the address at which it runs.
//!
//! A copy computes the same values as its original, but it runs at another address, and so leaves other return addresses
//! and takes signals elsewhere. Code that looks those up, or reads its own bytes, has to stay. No test for that can be
//! complete: each module here recognises one family, by evidence that survives `strip`.

mod ranges;
mod returns;
mod runtimes;
mod side_tables;
mod uses;

use hotfold_base::Span;
use hotfold_elf::Symbol;

pub(crate) use self::returns::{calls_for_more_stack, takes_its_return_address};
pub(crate) use self::runtimes::Runtime;
use crate::{Pin, Program};

/// The code that must stay, the most telling reasons first. They say more than any that decoding found.
pub(crate) fn find(program: &Program, runtimes: &[Runtime], symbols: &[&Symbol]) -> Vec<(Span, Pin)> {
    let mut found: Vec<_> = runtimes.iter().flat_map(|runtime| runtime.code(program)).collect();
    found.extend(ranges::between_symbols(symbols));
    found.extend(side_tables::find(program));
    found.extend(ranges::named_sections(program, symbols));
    found.extend(ranges::between_addresses(program));
    found.extend(ranges::by_use(program));
    found.extend(returns::callers(program));
    found.extend(returns::tabulated(program));
    found.extend(returns::under_gprof(program));
    found
}
