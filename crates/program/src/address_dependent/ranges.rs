//! Ranges of code that the program knows by both ends: to hash them, copy them, or ask whether an address is inside.

use std::collections::BTreeMap;

use hotfold_base::{Addr, Span};
use hotfold_elf::{Section, Symbol};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::uses;
use crate::{FunctionId, Pin, Program, Xref, XrefKind};

/// How the names of the two ends finish. What comes before must be equal.
const MARKERS: [(&str, &str, Pin); 6] = [
    ("__code_begin", "__code_end", Pin::Ocaml),
    ("BORINGSSL_bcm_text_start", "BORINGSSL_bcm_text_end", Pin::MarkedRange),
    ("FIPS_text_start", "FIPS_text_end", Pin::MarkedRange),
    ("wolfCrypt_FIPS_first", "wolfCrypt_FIPS_last", Pin::MarkedRange),
    ("__cp_begin", "__cp_end", Pin::MarkedRange),
    ("__syscall_cancel_arch_start", "__syscall_cancel_arch_end", Pin::MarkedRange),
];

pub(super) fn between_symbols(symbols: &[&Symbol]) -> Vec<(Span, Pin)> {
    let ranges = MARKERS.par_iter().flat_map_iter(|&(first, last, pin)| {
        let named = |end: &'static str| {
            symbols.iter().filter_map(move |symbol| Some((symbol.name.strip_suffix(end.as_bytes())?, symbol)))
        };
        let starts: FxHashMap<_, _> = named(first).collect();
        let ends = named(last).take(if starts.is_empty() { 0 } else { usize::MAX });
        ends.filter_map(move |(stem, end)| Some((Span::new(starts.get(stem)?.addr, end.span().end), pin)))
    });
    ranges.collect()
}

/// Linkers give a section whose name is an identifier the symbols `__start_NAME` and `__stop_NAME`. A stripped file
/// shows their use by a reference to the section's end.
pub(super) fn named_sections(program: &Program, symbols: &[&Symbol]) -> Vec<(Span, Pin)> {
    let is_identifier = |name: &[u8]| name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let is_known_by_its_end = |section: &&Section| {
        program.xrefs_in(Span::sized(section.span().end, 1)).iter().any(|xref| xref.kind.is_value())
            || symbols.iter().any(|symbol| symbol.name.strip_prefix(b"__stop_") == Some(section.name))
    };
    let sections = program.image.sections.iter().filter(|section| section.is_code() && is_identifier(section.name));
    sections.filter(is_known_by_its_end).map(|section| (section.span(), Pin::MarkedRange)).collect()
}

/// The functions whose bytes are used as data, and those from the lowest to the highest address that one function uses
/// as bounds. A lone bound opens a range whose length is a number, and pins its own function.
pub(super) fn by_use(program: &Program) -> Vec<(Span, Pin)> {
    let (start, end) = (program.image.span().start, program.image.code().last().map_or(Addr(0), |last| last.end));
    let may_be_used = |addr: Addr| {
        let ends_a_function =
            program.function_at(addr.offset(-1)).is_some_and(|id| program.functions[id].span.end == addr);
        program.function_starting_at(addr).is_some() || ends_a_function || addr == start || addr == end
    };
    let formed = program.xrefs.par_iter().filter(|xref| matches!(xref.kind, XrefKind::Address | XrefKind::Constant));
    let used = formed.filter(|xref| may_be_used(xref.target)).filter_map(|xref| {
        Some((program.function_at(xref.source)?, xref.target, uses::of(program, xref.target, xref.source)))
    });
    let (mut found, mut bounds) = (Vec::new(), BTreeMap::<FunctionId, Vec<Addr>>::new());
    for (user, target, uses) in used.filter(|used| used.2 != Default::default()).collect::<Vec<_>>() {
        found.push((Span::sized(target, 1), if uses.is_data { Pin::DataInCode } else { Pin::MarkedRange }));
        bounds.entry(user).or_default().extend(uses.is_bound.then_some(target));
    }
    for mut bounds in bounds.into_values() {
        // The start of the file bounds code only together with the end of all code. The lists are sorted.
        if bounds.last() != Some(&end) {
            bounds.retain(|&bound| bound != start);
        }
        found.extend(bounds.first().zip(bounds.last()).map(|(&low, &high)| (Span::new(low, high), Pin::MarkedRange)));
    }
    found
}

/// An address just past a function, where nothing starts, can only be the end of a range. The range starts at the
/// nearest function below it whose address the same code forms.
pub(super) fn between_addresses(program: &Program) -> Vec<(Span, Pin)> {
    let is_formed = |xref: &&Xref| matches!(xref.kind, XrefKind::Address | XrefKind::Constant);
    let formed = || program.xrefs.par_iter().filter(is_formed).filter(|xref| program.is_code(xref.target.offset(-1)));
    let ends = formed().filter(|xref| is_an_end(program, xref.target));
    let ends: Vec<_> = ends.filter_map(|xref| Some((program.function_at(xref.source)?, xref.target))).collect();
    if ends.is_empty() {
        return Vec::new();
    }
    let mut starts: BTreeMap<FunctionId, Vec<Addr>> = ends.iter().map(|end| (end.0, Vec::new())).collect();
    for xref in program.xrefs.iter().filter(is_formed) {
        if program.function_starting_at(xref.target).is_some()
            && let Some(starts) = program.function_at(xref.source).and_then(|user| starts.get_mut(&user))
        {
            starts.push(xref.target);
        }
    }
    let range = |&(user, end): &(FunctionId, Addr)| {
        let starts = &starts[&user];
        let start = starts[..starts.partition_point(|&start| start < end)].last()?;
        Some((Span::new(*start, end), Pin::MarkedRange))
    };
    ends.iter().filter_map(range).collect()
}

fn is_an_end(program: &Program, addr: Addr) -> bool {
    let ends_here = |id: FunctionId| program.functions[id].span.end == addr;
    let next = program.functions.partition_point(|function| function.span.start < addr);
    let only_filler_follows = || {
        let region = Span::find(&program.code, addr, |&region| region).map(|index| program.code[index].end);
        let end = program.functions.get(next).map(|function| function.span.start).into_iter().chain(region).min();
        match region {
            Some(_) => end.is_some_and(|end| end > addr && program.is_filler(Span::new(addr, end))),
            // The end of all code is `etext`, which programs take only to hand to a profiler or a collector.
            None => program.image.section_at(addr).is_none() && program.code.last().is_some_and(|last| addr < last.end),
        }
    };
    program.function_at(addr.offset(-1)).is_some_and(ends_here) && only_filler_follows()
}
