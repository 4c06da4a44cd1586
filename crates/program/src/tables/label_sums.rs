//! Jumps by the differences of labels, as in `goto *(&&first + offsets[op])`.
//!
//! Those offsets are a programmer's data. They may be fields of a structure, be indexed with a bias, or lie in any of
//! several arrays, and no reference marks where they lead. So a table of them only suggests cases: its function is
//! opaque, and its entries never change. That goes for any function that jumps through pointers and adds to a label.

use hotfold_base::Addr;
use hotfold_isa::{Operation, RegSet};
use rustc_hash::FxHashMap;

use super::graph::Graph;
use super::slice::Dispatch;
use crate::{Table, XrefKind};

/// Whether `dispatch` counts from a label, and is no switch as a compiler writes one.
pub(super) fn is_by_differences(graph: &Graph, dispatch: &Dispatch) -> bool {
    let (program, format) = (graph.program, dispatch.format);
    let is_a_switch =
        program.isa.conventions().switches_count_from_labels && (format.shift > 0 || dispatch.bound.is_some());
    !is_a_switch && format.base.is_some_and(|base| base != format.addr && program.is_code(base))
}

/// Whether the function computes with a label that it forms, other than the base of one of its `tables`.
pub(super) fn adds_to_a_label(graph: &Graph, tables: &[Table]) -> bool {
    let mut bases: Vec<Addr> = tables.iter().filter_map(|table| table.format.base).collect();
    bases.sort_unstable();
    let mut pending = Vec::new();
    for xref in graph.labels().filter(|xref| bases.binary_search(&xref.target).is_err()) {
        let Ok(at) = graph.body.insns.binary_search_by_key(&xref.source, |insn| insn.addr) else { continue };
        if xref.kind == XrefKind::Constant && computes(graph, at) {
            return true;
        }
        pending.push((graph.block_of(at).0, at + 1, graph.effect(at).writes));
    }
    // A node comes up again only when another register holds a label there, so the time is linear.
    let mut on_entry = FxHashMap::<u32, RegSet>::default();
    while let Some((node, first, mut held)) = pending.pop() {
        for at in first..graph.insns(node).end {
            let (effect, kept) = (graph.effect(at), held.without(graph.clobbered_by(at)));
            held = match effect.operation {
                _ if !effect.operands.overlaps(held) => kept,
                _ if computes(graph, at) => return true,
                Operation::Load { .. } | Operation::Store { .. } => kept,
                _ => kept.with(effect.writes),
            };
        }
        for &next in &graph.successors[node as usize] {
            let known = on_entry.entry(next).or_default();
            let joined = known.with(held);
            if std::mem::replace(known, joined) != joined {
                pending.push((next, graph.insns(next).start, joined));
            }
        }
    }
    false
}

fn computes(graph: &Graph, at: usize) -> bool {
    let effect = graph.effect(at);
    matches!(effect.operation, Operation::Add { .. } | Operation::Offset { .. } | Operation::Arithmetic)
        && !effect.writes.is_empty()
}
