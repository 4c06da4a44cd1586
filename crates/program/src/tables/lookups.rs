//! The switches whose copies may read a table of their own, because the old entries are too narrow to reach them.
//!
//! The copy still runs the old lookup, and so leaves the same values in its registers. Beside that it reads its own
//! table, in the veneer registers. So the old table and its length must be proven, and those registers dead.

use hotfold_base::{Addr, Span};
use hotfold_isa::{Encoded, Extend, Operation, Place, Synthetic};
use rustc_hash::FxHashSet;

use super::graph::Graph;
use super::slice::Dispatch;
use crate::{Lookup, Program, Table, XrefKind};

/// How many copies of a table's address are followed.
const DEPTH: u8 = 5;

impl Program<'_> {
    /// The lookups whose load lies in `span`, in order.
    pub fn lookups_in(&self, span: Span) -> &[Lookup] {
        span.select(&self.lookups, |lookup| lookup.load)
    }
}

/// `dispatches` are those of each table.
pub(super) fn find(graph: &Graph, tables: &[Table], dispatches: &[Vec<Dispatch>]) -> Vec<Lookup> {
    let uses = tables.iter().zip(dispatches).flat_map(|(table, all)| all.iter().map(move |dispatch| (table, dispatch)));
    let mut lookups: Vec<_> = uses.filter_map(|(table, dispatch)| prove(graph, table, dispatch)).collect();
    lookups.sort_by_key(|lookup| lookup.load);
    lookups.dedup();
    lookups
}

fn prove(graph: &Graph, table: &Table, dispatch: &Dispatch) -> Option<Lookup> {
    let (program, insns) = (graph.program, &graph.body.insns);
    let targets = table.targets.get(..dispatch.bound.filter(|&bound| bound <= table.proven)?)?;
    let &[jump, _sum, load] = &dispatch.steps[..] else { return None };
    let Operation::Load { from, .. } = graph.effect(load).operation else { return None };
    let block = graph.insns(graph.block_of(jump).0);
    let is_apart = |at: usize| {
        let effect = graph.effect(at);
        !insns[at].is_call() && !effect.reads.with(effect.writes).overlaps(program.isa.conventions().veneer_registers)
    };
    let look_up = Synthetic::LookUp(Encoded::new(insns[load], graph.body.bytes_of(&insns[load])).into());
    let is_sound = block.contains(&load)
        && program.isa.can_build(&look_up)
        && (load..=jump).all(is_apart)
        && insns[block].iter().any(|insn| Some(insn.target) == table.format.base)
        && program.image.is_constant(table.format.addr)
        && always_holds(graph, Place::Reg(from.base?), load, table.format.addr, DEPTH);
    let (load, jump) = (insns[load].addr, insns[jump].addr);
    is_sound.then(|| Lookup { load, jump, table: table.format.addr, targets: targets.to_vec() })
}

/// Whether `place` has `value` before the instruction at `index`, on every path.
///
/// Memory counts only as a compiler uses it to spill: a slot at a fixed distance from a register, which nothing writes
/// under another name.
fn always_holds(graph: &Graph, place: Place, index: usize, value: Addr, depth: u8) -> bool {
    let changes = |reg, at: usize| {
        let is_scratch = graph.program.isa.conventions().scratch.contains(reg);
        graph.effect(at).writes.contains(reg) || is_scratch && graph.body.insns[at].is_call()
    };
    let defines = |&at: &usize| match (place, graph.effect(at).operation) {
        (Place::Reg(reg), _) => changes(reg, at),
        (Place::Memory(slot), Operation::Store { to, .. }) if to == slot => true,
        (Place::Memory(slot), _) => slot.base.is_none_or(|base| changes(base, at)),
    };
    let holds = |place, at, value| depth > 0 && always_holds(graph, place, at, value, depth - 1);
    let gives_value = |at: usize| match (place, graph.effect(at).operation) {
        (Place::Memory(_), Operation::Store { from, .. }) => holds(Place::Reg(from), at, value),
        (Place::Memory(_), _) => false,
        (_, Operation::Constant { value: constant, .. }) => constant == value,
        (_, Operation::Move { from, extend: Extend::NONE, .. }) => holds(Place::Reg(from), at, value),
        (_, Operation::Offset { from, by, .. }) => holds(Place::Reg(from), at, value.offset(by.wrapping_neg())),
        (_, Operation::Load { from, extend: Extend::NONE, .. }) if from.index.is_none() => {
            holds(Place::Memory(from), at, value)
        }
        _ => false,
    };
    let first = graph.block_of(index).0;
    let (mut pending, mut seen) = (vec![(first, graph.insns(first).start..index)], FxHashSet::default());
    while let Some((node, insns)) = pending.pop() {
        let holds = graph.can_visit(insns.len() + 1)
            && insns.rev().find(defines).map(gives_value).unwrap_or_else(|| {
                let unseen = graph.predecessors[node as usize].iter().filter(|&&from| seen.insert(from));
                pending.extend(unseen.map(|&from| (from, graph.insns(from))));
                !has_unseen_predecessors(graph, node)
            });
        if !holds {
            return false;
        }
    }
    true
}

fn has_unseen_predecessors(graph: &Graph, node: u32) -> bool {
    let Some(block) = graph.body.blocks.get(node as usize) else { return false };
    let xrefs = graph.body.xrefs_in(Span::sized(block.span.start, 1));
    let from_elsewhere =
        xrefs.iter().any(|xref| xref.kind.is_arrival() || matches!(xref.kind, XrefKind::Pointer | XrefKind::Word));
    node == 0 || from_elsewhere || graph.predecessors[node as usize].is_empty()
}
