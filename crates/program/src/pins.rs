//! Reasons to pin a function that show only once the whole file is known.

use hotfold_base::Span;
use rayon::prelude::*;

use crate::{FunctionId, Pin, Program, XrefKind};

/// The pin of each function: the one that it has already, if any.
pub(crate) fn find(program: &Program) -> Vec<Option<Pin>> {
    program.function_ids().map(|id| program.functions[id].pin.or_else(|| reason(program, id))).collect()
}

fn reason(program: &Program, id: FunctionId) -> Option<Pin> {
    let span = program.functions[id].span;
    let from_xrefs = program.xrefs_in(span).iter().find_map(|xref| match xref.kind {
        XrefKind::Access => Some(Pin::DataInCode),
        kind if kind.is_arrival() && !program.starts.contains(xref.target) => Some(Pin::OverlappingInstructions),
        _ => None,
    });
    let holds_a_table = !span.select(&program.table_spans, |table| table.0.start).is_empty();
    let is_relocated =
        !Span::new(span.start.offset(-7), span.end).select(&program.relocations, |word| word.at).is_empty();
    from_xrefs.or(holds_a_table.then_some(Pin::DataInCode)).or(is_relocated.then_some(Pin::TextRelocation))
}
