//! Ranges of code that the program knows by both ends: to hash them, copy them, or ask whether an address is inside.

use std::collections::BTreeMap;

use hotfold_base::{Addr, Span};
use hotfold_elf::Symbol;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::{FunctionId, Mention, MentionKind, Pin, Program};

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

/// An address just past a function, where nothing starts, can only be the end of a range. The range starts at the
/// nearest function below it whose address the same code forms.
pub(super) fn between_addresses(program: &Program) -> Vec<(Span, Pin)> {
    let is_formed = |mention: &&Mention| matches!(mention.kind, MentionKind::Address | MentionKind::Constant);
    let formed =
        || program.mentions.par_iter().filter(is_formed).filter(|mention| program.is_code(mention.target.offset(-1)));
    let ends = formed().filter(|mention| is_an_end(program, mention.target));
    let ends: Vec<_> =
        ends.filter_map(|mention| Some((program.function_at(mention.source)?, mention.target))).collect();
    if ends.is_empty() {
        return Vec::new();
    }
    let mut starts: BTreeMap<FunctionId, Vec<Addr>> = ends.iter().map(|end| (end.0, Vec::new())).collect();
    for mention in program.mentions.iter().filter(is_formed) {
        if program.function_starting_at(mention.target).is_some()
            && let Some(starts) = program.function_at(mention.source).and_then(|user| starts.get_mut(&user))
        {
            starts.push(mention.target);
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
