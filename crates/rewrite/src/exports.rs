//! Carries the names that `dladdr` gives to old code over to its copies.

use hotfold_base::{Addr, Span};
use hotfold_elf::{Exports, Named};
use hotfold_program::Program;
use hotfold_records::{Fragment, RunKind};

/// A run of new code, and the index of the dynamic symbol that names it.
type NamedRun = (Span, Option<u32>);

/// The named parts of `fragments`, which ascend. Each comes with the starts of the functions that are folded into it.
pub(crate) fn names<'a>(program: &Program, fragments: impl Iterator<Item = (Fragment<'a>, &'a [Addr])>) -> Vec<Named> {
    let exports = Exports::of(program.image);
    let name_at = |addr| exports.within(Span::sized(addr, 1)).next().map(|named| named.symbol);
    let mut runs: Vec<NamedRun> = Vec::new();
    let mut add = |(span, symbol): NamedRun| match runs.last_mut() {
        _ if span.is_empty() => {}
        Some(last) if last.1 == symbol => last.0.end = span.end,
        _ => runs.push((span, symbol)),
    };
    for (fragment, folded) in fragments {
        let function = program.function_starting_at(fragment.function).map(|id| program.functions[id].span);
        let function = function.unwrap_or_default();
        match exports.within(function).next() {
            None => add((fragment.span, folded.iter().find_map(|&folded| name_at(folded)))),
            Some(named) if named.span == function => add((fragment.span, Some(named.symbol))),
            Some(_) => by_runs(&exports, &fragment, function, &mut add),
        }
    }
    runs.into_iter().filter_map(|(span, symbol)| Some(Named { span, symbol: symbol? })).collect()
}

/// For a function whose parts have different names. Inlined code has the name of its call.
fn by_runs(exports: &Exports, fragment: &Fragment, function: Span, add: &mut impl FnMut(NamedRun)) {
    let mut symbol = None;
    for run in fragment.cursor().map_while(Result::ok) {
        let of = run.inlined_at.unwrap_or(run.of);
        if run.kind == RunKind::Copy && run.inlined_at.is_none() {
            let (mut covered, copy_of) = (run.span.start, |addr| run.span.start + (addr - of));
            for named in exports.within(Span::sized(of, run.span.len())) {
                add((Span::new(covered, copy_of(named.span.start)), None));
                covered = copy_of(named.span.end);
                add((Span::new(copy_of(named.span.start), covered), Some(named.symbol)));
            }
            add((Span::new(covered, run.span.end), None));
        }
        // A jump stands for its target, but may be where a call returns to.
        if function.contains(of) && (run.kind != RunKind::Jump || run.span.start == fragment.span.start) {
            let last = run.inlined_at.unwrap_or(run.original(run.span.end.offset(-1)));
            symbol = exports.within(Span::sized(last, 1)).next().map(|named| named.symbol);
        }
        if run.kind != RunKind::Copy || run.inlined_at.is_some() {
            add((run.span, symbol));
        }
    }
}
