//! Carries the names that `dladdr` gives to old code over to its copies.

use hotfold_base::{Addr, Span};
use hotfold_elf::{Exports, Named};
use hotfold_program::Program;
use hotfold_records::{ClaimKind, Fragment};

/// A run of new code, and the index of the dynamic symbol that names it.
type Run = (Span, Option<u32>);

/// The named parts of `fragments`, which ascend. Each comes with the starts of the other functions that share it.
pub(crate) fn names<'a>(program: &Program, fragments: impl Iterator<Item = (Fragment<'a>, &'a [Addr])>) -> Vec<Named> {
    let exports = Exports::of(program.image);
    let name_at = |addr| exports.within(Span::sized(addr, 1)).next().map(|named| named.symbol);
    let mut runs: Vec<Run> = Vec::new();
    let mut add = |(span, symbol): Run| match runs.last_mut() {
        _ if span.is_empty() => {}
        Some(last) if last.1 == symbol => last.0.end = span.end,
        _ => runs.push((span, symbol)),
    };
    for (fragment, sharers) in fragments {
        let function = program.function_starting_at(fragment.function).map(|id| program.functions[id].span);
        let function = function.unwrap_or_default();
        match exports.within(function).next() {
            None => add((fragment.span, sharers.iter().find_map(|&sharer| name_at(sharer)))),
            Some(named) if named.span == function => add((fragment.span, Some(named.symbol))),
            Some(_) => by_claims(&exports, &fragment, function, &mut add),
        }
    }
    runs.into_iter().filter_map(|(span, symbol)| Some(Named { span, symbol: symbol? })).collect()
}

/// For a function whose parts have different names. Inlined code has the name of its call.
fn by_claims(exports: &Exports, fragment: &Fragment, function: Span, add: &mut impl FnMut(Run)) {
    let mut symbol = None;
    for claim in fragment.cursor().map_while(Result::ok) {
        let of = claim.inlined_at.unwrap_or(claim.of);
        if claim.kind == ClaimKind::Copy && claim.inlined_at.is_none() {
            let (mut covered, copy_of) = (claim.span.start, |addr| claim.span.start + (addr - of));
            for named in exports.within(Span::sized(of, claim.span.len())) {
                add((Span::new(covered, copy_of(named.span.start)), None));
                covered = copy_of(named.span.end);
                add((Span::new(copy_of(named.span.start), covered), Some(named.symbol)));
            }
            add((Span::new(covered, claim.span.end), None));
        }
        // A jump stands for its target, but may be where a call returns to.
        if function.contains(of) && (claim.kind != ClaimKind::Jump || claim.span.start == fragment.span.start) {
            let last = claim.inlined_at.unwrap_or(claim.original(claim.span.end.offset(-1)));
            symbol = exports.within(Span::sized(last, 1)).next().map(|named| named.symbol);
        }
        if claim.kind != ClaimKind::Copy || claim.inlined_at.is_some() {
            add((claim.span, symbol));
        }
    }
}
