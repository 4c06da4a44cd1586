//! Whether a table's entries can be seen by anything but its jumps.

use hotfold_base::Span;
use hotfold_isa::{Extend, Operation, RegSet};
use rustc_hash::{FxHashMap, FxHashSet};

use super::graph::Graph;
use super::slice::Dispatch;
use crate::Table;

/// The registers that hold the table's address, and those that hold an entry or the target made from one.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Held {
    address: RegSet,
    entry: RegSet,
}

struct Escaped;

/// How many blocks a walk visits before it asks which registers are live, which takes a look at the whole function.
const NEARBY: usize = 64;

pub(super) fn escapes(graph: &Graph, table: &Table, dispatches: &[Dispatch]) -> bool {
    let sources: FxHashSet<_> = dispatches.iter().flat_map(|dispatch| &dispatch.sources).copied().collect();
    let steps = dispatches.iter().flat_map(|dispatch| &dispatch.steps).copied().collect();
    let is_a_source =
        |addr| graph.body.insns.binary_search_by_key(&addr, |insn| insn.addr).is_ok_and(|at| sources.contains(&at));
    let xrefs = graph.program.xrefs_in(Span::new(table.format.addr, table.span().end));
    xrefs.iter().any(|xref| !is_a_source(xref.source)) || follow(graph, &sources, &steps).is_err()
}

/// Follows the address forwards from each source, for as long as any register holds it or something made from it.
fn follow(graph: &Graph, sources: &FxHashSet<usize>, steps: &FxHashSet<usize>) -> Result<(), Escaped> {
    let start = |&source: &usize| {
        let block = graph.block_of(source).0;
        (block, source + 1, Held { address: graph.effect(source).writes, ..Held::default() })
    };
    let mut pending: Vec<_> = sources.iter().map(start).collect();
    let mut on_entry = FxHashMap::<u32, Held>::default();
    'paths: while let Some((node, first, mut held)) = pending.pop() {
        for at in first..graph.insns(node).end {
            held = after(graph, at, held, steps.contains(&at))?;
            if held == Held::default() {
                continue 'paths;
            }
        }
        // Where every switch can be skipped, a stale value may stay in its register to the function's end.
        let is_far = on_entry.len() > NEARBY;
        for &next in graph.follow(&graph.successors, node) {
            let live = if is_far { graph.live_in(next) } else { RegSet(u32::MAX) };
            let held = Held { address: held.address.within(live), entry: held.entry.within(live) };
            let known = on_entry.entry(next).or_default();
            let joined = Held { address: known.address.with(held.address), entry: known.entry.with(held.entry) };
            if std::mem::replace(known, joined) != joined {
                pending.push((next, graph.insns(next).start, joined));
            }
        }
    }
    Ok(())
}

fn after(graph: &Graph, at: usize, held: Held, is_step: bool) -> Result<Held, Escaped> {
    let (effect, clobbered) = (graph.effect(at), graph.clobbered_by(at));
    let mut next = Held { address: held.address.without(clobbered), entry: held.entry.without(clobbered) };
    match effect.operation {
        _ if !graph.can_visit(1) => return Err(Escaped),
        _ if !effect.operands.overlaps(held.address.with(held.entry)) => {}
        _ if is_step => next.entry = next.entry.with(effect.writes),
        Operation::Move { from, extend: Extend::NONE, .. } if !held.entry.contains(from) => {
            next.address = next.address.with(effect.writes)
        }
        _ => return Err(Escaped),
    }
    Ok(next)
}
