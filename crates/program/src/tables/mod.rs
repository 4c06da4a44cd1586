//! Switch tables and computed gotos.
//!
//! Two questions are kept apart, because their errors cost differently:
//!
//! - *Where may a jump lead?* Too many answers cost a few blocks; too few would let an edit cover a case. So the tables
//!   that [`slice`] recognises are backed by [`suspects`], which needs no data flow at all. Those that a programmer
//!   has filled are not trusted ([`label_sums`]).
//! - *Which entries may change?* Only those that are proven to belong to the table ([`entries`]), and whose values go
//!   nowhere but into the jump ([`escape`]). The other cases get on-ramps.

mod entries;
mod escape;
mod graph;
mod label_sums;
mod lookups;
mod slice;

use std::collections::BTreeMap;

use hotfold_base::{Addr, Span};
use hotfold_isa::Extend;
use rayon::prelude::*;

use self::graph::Graph;
use self::slice::{Dispatch, Jump};
use crate::groups::Groups;
use crate::{Body, Exit, Format, FunctionId, Lookup, Program, Switches, Table, Xref, XrefKind};

#[derive(Default)]
pub(crate) struct Recovered {
    pub switches: Switches,
    pub has_pointer_jump: bool,
    pub opaque: bool,
    pub lookups: Vec<Lookup>,
}

/// The tables of a whole program.
pub(crate) struct Tables {
    /// Of the functions that have an indirect jump, in order.
    pub by_function: Vec<(FunctionId, Recovered)>,
    /// The entries of each table, and a jump that uses them. Sorted.
    pub spans: Vec<(Span, Addr)>,
    pub cases: Vec<Xref>,
}

pub(crate) fn recover_all(program: &Program) -> Tables {
    let groups = Groups::find(program);
    let with_jumps = program.function_ids().filter(|&id| program.functions[id].traits.has_indirect_jump);
    let by_function: Vec<_> = with_jumps.map(|id| (id, recover(program, &groups, id))).collect();

    let (mut spans, mut xrefs) = (Vec::new(), Vec::new());
    for (_, Recovered { switches, .. }) in &by_function {
        xrefs.extend(switches.tables.iter().flat_map(|table| cases(program, table)));
        spans.extend(switches.uses.iter().map(|&(jump, index)| (switches.tables[index].span(), jump)));
    }
    spans.sort_unstable();
    spans.dedup_by_key(|table| table.0);
    Tables { by_function, spans, cases: xrefs }
}

/// A table's cases split blocks and add edges, which can reveal or disprove other tables: repeat until nothing changes.
fn recover(program: &Program, groups: &Groups, id: FunctionId) -> Recovered {
    const ROUNDS: usize = 8;
    let (mut insns, mut known) = (program.decode(program.functions[id].span), Switches::default());
    let effects = graph::effect_cache(&insns);
    for _ in 0..ROUNDS {
        let body = Body::new(program, id, insns, &known);
        let graph = Graph::new(program, &body, &effects);
        let (mut found, dispatches) = recover_once(&graph, groups);
        if found.switches == known {
            for (table, dispatches) in found.switches.tables.iter_mut().zip(&dispatches) {
                table.is_private = table.format.base.is_some()
                    && !dispatches.iter().any(|dispatch| label_sums::is_by_differences(&graph, dispatch))
                    && !escape::escapes(&graph, table, dispatches);
            }
            found.opaque |= found.has_pointer_jump && label_sums::adds_to_a_label(&graph, &found.switches.tables);
            if !found.opaque {
                found.lookups = lookups::find(&graph, &found.switches.tables, &dispatches);
            }
            return found;
        }
        (insns, known) = (body.insns, found.switches);
    }
    Recovered { opaque: true, ..Recovered::default() }
}

/// Also returns the dispatches of each table.
fn recover_once(graph: &Graph, groups: &Groups) -> (Recovered, Vec<Vec<Dispatch>>) {
    let (mut recovered, mut by_table) = (Recovered::default(), BTreeMap::<_, Vec<_>>::new());
    for block in graph.body.block_ids().filter(|&block| graph.body.blocks[block].exit == Exit::Indirect) {
        let Jump { dispatches, is_pointer, is_opaque } = slice::jump(graph, block);
        recovered.opaque |= is_opaque;
        recovered.has_pointer_jump |= is_pointer;
        for dispatch in dispatches {
            recovered.opaque |= label_sums::is_by_differences(graph, &dispatch);
            by_table.entry((dispatch.format.addr, dispatch.format.base)).or_default().push(dispatch);
        }
    }
    let mut used = Vec::new();
    let computed: Vec<_> =
        by_table.values().flatten().filter(|use_| use_.format.base.is_some()).map(|use_| use_.jump).collect();
    for dispatches in by_table.into_values() {
        let Some(table) = entries::read(graph, groups, &dispatches) else { continue };
        let Switches { tables, uses } = &mut recovered.switches;
        uses.extend(dispatches.iter().map(|dispatch| (dispatch.jump, tables.len())));
        tables.push(table);
        used.push(dispatches);
    }
    recovered.switches.uses.sort_unstable();
    recovered.switches.uses.dedup();
    recovered.opaque |= computed.iter().any(|&jump| recovered.switches.used_by(jump).next().is_none());
    (recovered, used)
}

fn cases(program: &Program, table: &Table) -> impl Iterator<Item = Xref> {
    let Format { entry, shift, .. } = table.format;
    let can_reach_a_copy = entry == Extend { size: 4, signed: true } && shift == 0;
    let is_editable = table.is_private && can_reach_a_copy && program.image.is_constant(table.format.addr);
    table.targets.iter().enumerate().filter_map(move |(index, &target)| {
        // A function's entry in a table is a function pointer, whatever else it may be.
        let editable = is_editable && index < table.proven && program.function_starting_at(target).is_none();
        let kind =
            table.format.base.map_or(XrefKind::Label { stored_at: None }, |base| XrefKind::Case { base, editable });
        program.starts.contains(target).then(|| Xref { target, source: table.format.entry_addr(index), kind })
    })
}

/// Reads every address that code forms as a table of offsets from itself, in both directions, for as long as it is one.
pub(crate) fn suspects(program: &Program) -> Vec<Xref> {
    let is_formed = |xref: &Xref| matches!(xref.kind, XrefKind::Address | XrefKind::Constant);
    let by_target = program.xrefs.par_chunk_by(|left, right| left.target == right.target);
    let tables = by_target.filter(|same| same.iter().any(is_formed)).map(|same| same[0].target);
    let suspects = tables.flat_map_iter(|table| {
        let own = Span::find(&program.table_spans, table, |known| known.0).map(|index| program.table_spans[index].0);
        let after = own.filter(|own| own.start == table).map_or(table, |own| own.end);
        let run = move |first: Addr, step: i64| {
            (0..).map(move |index| first.offset(index * step)).map_while(move |source| {
                let target = table.offset((program.image.integer(source, 4)? as i32).into());
                let is_case = program.starts.contains(target)
                    || program
                        .function_at(target.offset(-1))
                        .is_some_and(|id| program.functions[id].span.end == target);
                (is_case && target != table && program.table_owner(source).is_none()).then_some(Xref {
                    target,
                    source,
                    kind: XrefKind::Suspect,
                })
            })
        };
        run(after, 4).chain(run(table.offset(-4), -4))
    });
    suspects.collect()
}
