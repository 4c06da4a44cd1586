//! How long a table is.

use hotfold_base::{Addr, Span};
use rustc_hash::FxHashSet;

use super::graph::Graph;
use super::slice::Dispatch;
use crate::groups::{Groups, is_fragment};
use crate::{Format, Program, Table, XrefKind};

/// Reads the table that all of `dispatches` use. `None` if it leads nowhere inside this function or its fragments.
pub(super) fn read(graph: &Graph, groups: &Groups, dispatches: &[Dispatch]) -> Option<Table> {
    let (program, body, format) = (graph.program, graph.body, dispatches[0].format);
    let is_related = |target: Addr| {
        program.function_at(target).is_some_and(|id| groups.of(id) == groups.of(body.id) || is_fragment(program, id))
    };
    // A compiler points the entries that it knows to be unused at the end of the function.
    let leads_to_code = |target: &Addr| program.starts.contains(*target) || *target == body.span.end;

    let bound = dispatches
        .iter()
        .map(|dispatch| dispatch.bound)
        .collect::<Option<Vec<_>>>()
        .and_then(|all| all.into_iter().max());
    let bounded =
        bound.and_then(|bound| (0..bound).map(|index| target(program, format, index).filter(leads_to_code)).collect());
    let (targets, proven): (Vec<_>, _) = match bounded {
        Some(targets) => (targets, bound.unwrap_or(0)),
        // Nearly any byte or halfword would pass for an entry, unless they count from a label of this function.
        None if format.entry.size < 4 && !format.base.is_some_and(|base| body.span.contains(base)) => return None,
        None => {
            let entries = (0..).take_while(|&index| index == 0 || !starts_an_object(program, format.entry_addr(index)));
            let is_case = |target: &Addr| leads_to_code(target) && (*target == body.span.end || is_related(*target));
            let targets: Vec<_> = entries.map_while(|index| target(program, format, index).filter(is_case)).collect();
            let proven = witnessed(graph, &targets);
            (targets, proven)
        }
    };
    let is_inner = |&target: &Addr| is_related(target) && (target != body.span.start && target != body.span.end);
    targets.iter().any(is_inner).then_some(Table {
        format,
        targets,
        proven,
        is_private: false,
        jumps: dispatches.len(),
    })
}

fn target(program: &Program, format: Format, index: usize) -> Option<Addr> {
    let addr = format.entry_addr(index);
    match format.base {
        Some(base) => {
            Some(base + (format.entry.apply(program.image.integer(addr, format.entry.size)?) << format.shift))
        }
        None => program.pointer_at(addr),
    }
}

fn starts_an_object(program: &Program, addr: Addr) -> bool {
    program.xrefs_in(Span::sized(addr, 1)).iter().any(|xref| xref.kind != XrefKind::Access)
}

/// The length that a table without a range check must at least have. A block that no direct jump leads to is there
/// because the table leads to it, so the first entry which names it, and every entry before that, is real.
fn witnessed(graph: &Graph, targets: &[Addr]) -> usize {
    let (body, mut seen) = (graph.body, FxHashSet::default());
    let is_witness = |target: Addr| {
        let Some(block) = body.block_starting_at(target).filter(|_| target != body.span.start) else { return false };
        graph.predecessors[block.index()].first().is_none_or(|&from| from as usize >= body.blocks.len())
            && !body.xrefs_in(Span::sized(target, 1)).iter().any(|xref| xref.kind.is_arrival())
    };
    let firsts = targets.iter().zip(1..).filter(|&(&target, _)| seen.insert(target));
    firsts.filter(|&(&target, _)| is_witness(target)).map(|(_, length)| length).last().unwrap_or(0)
}
