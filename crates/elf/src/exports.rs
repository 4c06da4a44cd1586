//! The dynamic symbol that `dladdr` names an address after.
//!
//! The C libraries differ. glibc takes the highest symbol whose size covers the address. musl takes the highest symbol
//! at or below the address, lets one without a size cover everything, and skips indirect functions. Of aliases, both
//! take the first.

use hotfold_base::{Addr, Span};

use crate::headers::string_at;
use crate::{Image, Symbol, abi};

/// Addresses that are named after the dynamic symbol with this index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Named {
    pub span: Span,
    pub symbol: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Libc {
    Glibc,
    Musl,
}

/// The names of an image's addresses, by the rule of its C library; by glibc's, if it names none.
pub struct Exports {
    /// Ascending and disjoint.
    runs: Vec<Named>,
}

impl Exports {
    pub fn of(image: &Image) -> Self {
        let symbols = image.dynamic_symbols();
        let runs = match image.libc() {
            Some(Libc::Musl) => musl_runs(&symbols),
            _ => glibc_runs(&symbols, image.first_hashed_symbol()),
        };
        // A program's stub for an imported function has an undefined symbol, and a second entry would define it.
        let is_export = |run: &Named| is_export(image, &symbols[run.symbol as usize], run.symbol);
        Self { runs: runs.into_iter().filter(is_export).collect() }
    }

    /// The named parts of `span`.
    pub fn within(&self, span: Span) -> impl Iterator<Item = Named> {
        let first = self.runs.partition_point(|run| run.span.end <= span.start);
        let overlapping = self.runs[first..].iter().take_while(move |run| run.span.start < span.end);
        overlapping.map(move |&run| Named {
            span: Span::new(run.span.start.max(span.start), run.span.end.min(span.end)),
            ..run
        })
    }
}

fn is_export(image: &Image, symbol: &Symbol, index: u32) -> bool {
    symbol.is_located() && !symbol.is_local() && index >= image.first_hashed_symbol()
}

/// The export without a size that musl would name all added code after, such as `_end`.
pub(crate) fn open_ended_symbol(image: &Image) -> Option<u32> {
    let symbols = image.dynamic_symbols();
    let last = musl_runs(&symbols).pop().filter(|last| last.span.end == Addr(u64::MAX))?.symbol;
    (image.libc() != Some(Libc::Glibc) && is_export(image, &symbols[last as usize], last)).then_some(last)
}

fn musl_runs(symbols: &[Symbol]) -> Vec<Named> {
    let kinds = [abi::STT_NOTYPE, abi::STT_OBJECT, abi::STT_FUNC, abi::STT_COMMON];
    let mut seen: Vec<_> = symbols.iter().zip(0..).collect();
    seen.retain(|(symbol, _)| symbol.addr != Addr(0) && kinds.contains(&symbol.kind) && !symbol.is_local());
    seen.sort_by_key(|(symbol, _)| symbol.addr);
    seen.dedup_by_key(|(symbol, _)| symbol.addr);
    let limits = seen.iter().skip(1).map(|(next, _)| next.addr).chain([Addr(u64::MAX)]);
    let runs = seen.iter().zip(limits).map(|(&(symbol, index), limit)| {
        let end = if symbol.size == 0 { limit } else { symbol.span().end.min(limit) };
        Named { span: Span::new(symbol.addr, end), symbol: index }
    });
    runs.collect()
}

fn glibc_runs(symbols: &[Symbol], first_hashed: u32) -> Vec<Named> {
    let seen = symbols.iter().zip(0..).skip(first_hashed as usize);
    let seen = seen.filter(|(symbol, _)| symbol.is_located() && !symbol.is_local());
    let mut waiting: Vec<_> =
        seen.map(|(it, symbol)| Named { span: Span::sized(it.addr, it.size.max(1)), symbol }).collect();
    waiting.sort_by_key(|named| (std::cmp::Reverse(named.span.start), named.symbol));
    let mut bounds: Vec<_> = waiting.iter().flat_map(|named| [named.span.start, named.span.end]).collect();
    bounds.sort_unstable();
    bounds.dedup();

    // The symbols that have begun, with the one that wins on top.
    let (mut open, mut runs) = (Vec::new(), Vec::new());
    for span in bounds.windows(2).map(|pair| Span::new(pair[0], pair[1])) {
        open.extend(std::iter::from_fn(|| waiting.pop_if(|named| named.span.start == span.start)));
        while open.pop_if(|named| named.span.end <= span.start).is_some() {}
        runs.extend(open.last().map(|&named| Named { span, ..named }));
    }
    runs
}

impl Image<'_> {
    /// The C library that the file was linked for, if it shows.
    pub fn libc(&self) -> Option<Libc> {
        let strings = self.dynamic.address(abi::DT_STRTAB).map_or(&[][..], |table| self.bytes_from(table));
        let tags = self.dynamic.entries.iter().filter(|entry| [abi::DT_NEEDED, abi::DT_SONAME].contains(&entry.0));
        let interpreter = self.segment(abi::PT_INTERP).map(|segment| string_at(self.bytes_from(segment.addr), 0));
        let paths = interpreter.into_iter().chain(tags.map(|entry| string_at(strings, entry.1 as u32)));
        paths.filter_map(|path| path.rsplit(|&byte| byte == b'/').next()).find_map(|name| match name {
            b"libc.so" => Some(Libc::Musl),
            b"libc.so.6" => Some(Libc::Glibc),
            _ if name.starts_with(b"ld-musl-") || name.starts_with(b"libc.musl-") => Some(Libc::Musl),
            _ => name.starts_with(b"ld-linux-").then_some(Libc::Glibc),
        })
    }

    /// The index of the first dynamic symbol that every hash table of the file may hold.
    pub fn first_hashed_symbol(&self) -> u32 {
        self.dynamic.address(abi::DT_GNU_HASH).and_then(|table| self.integer(table + 4, 4)).unwrap_or(0) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(runs: &[Named]) -> String {
        let name = |addr| Span::find(runs, Addr(addr), |run| run.span).map(|index| runs[index].symbol);
        (1..16).map(|addr| name(addr).map_or('.', |index| char::from_digit(index, 10).unwrap())).collect()
    }

    #[test]
    fn each_library_has_its_own_rule() {
        let (kind, binding) = (abi::STT_FUNC, abi::STB_GLOBAL);
        let function = |(addr, size)| Symbol { addr: Addr(addr), size, kind, binding, section: 1, ..Symbol::default() };
        // A function, a longer alias of it, a function inside both, and a symbol without a size.
        let symbols = [(2, 5), (2, 7), (3, 2), (11, 0)].map(function);
        assert_eq!(names(&glibc_runs(&symbols, 0)), ".0220011..3....");
        assert_eq!(names(&musl_runs(&symbols)), ".022......33333");
    }
}
