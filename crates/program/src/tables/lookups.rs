//! The switches whose copies may read a table of their own, because the old entries are too narrow to reach them.
//!
//! The old table stays as it is, so nothing that reads it matters. But the copy ignores the old table's address and
//! leaves other values in the lookup's registers. So the table and its length must be proven, and the registers dead.

use hotfold_base::{Addr, Span};
use hotfold_isa::{Extend, Flow, Operation, Place};
use rustc_hash::FxHashSet;

use super::Table;
use super::graph::Graph;
use super::slice::Dispatch;
use crate::registers::Blind;
use crate::{MentionKind, Program};

/// How many copies of a table's address are followed.
const DEPTH: u8 = 5;

/// The instructions that turn an index into the target of a jump.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lookup {
    pub span: Span,
    pub table: Addr,
    /// For every index that the range check allows.
    pub targets: Vec<Addr>,
}

impl Program<'_> {
    /// The lookups that start in `span`, in order.
    pub fn lookups_in(&self, span: Span) -> &[Lookup] {
        span.select(&self.lookups, |lookup| lookup.span.start)
    }
}

/// `dispatches` are those of each table.
pub(super) fn find(graph: &Graph, tables: &[Table], dispatches: &[Vec<Dispatch>]) -> Vec<Lookup> {
    let uses = tables.iter().zip(dispatches).flat_map(|(table, all)| all.iter().map(move |dispatch| (table, dispatch)));
    let mut lookups: Vec<_> = uses.filter_map(|(table, dispatch)| prove(graph, table, dispatch)).collect();
    lookups.sort_by_key(|lookup| lookup.span);
    lookups.dedup();
    lookups
}

fn prove(graph: &Graph, table: &Table, dispatch: &Dispatch) -> Option<Lookup> {
    let (program, body, reach) = (graph.program, graph.body, graph.program.isa.short_reach()?);
    let targets = table.targets.get(..dispatch.bound.filter(|&bound| bound <= table.proven)?)?;
    let &[jump, sum, _load] = &dispatch.steps[..] else { return None };
    let first = graph.insns(graph.block_of(jump).0).start;
    let (start, lookup) = (first..sum).find_map(|at| {
        let lookup = reach.lookup(program.image.bytes_from(body.insns[at].addr))?;
        (at + lookup.length == sum + 1).then_some((at, lookup))
    })?;

    let is_apart = |at: usize| {
        let effect = graph.effect(at);
        body.insns[at].flow == Flow::Next && !effect.reads.with(effect.writes).overlaps(lookup.writes)
    };
    let is_sound = (first..jump).contains(&sum)
        && (sum + 1..jump).all(is_apart)
        && program.image.is_constant(table.format.addr)
        && always_holds(graph, Place::Reg(lookup.table), start, table.format.addr, DEPTH)
        && program.may_read(targets.iter().copied(), lookup.writes, Blind::Trust).is_empty();
    let span = Span::new(body.insns[start].addr, body.insns[sum].end());
    is_sound.then(|| Lookup { span, table: table.format.addr, targets: targets.to_vec() })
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
    let mentions = graph.body.mentions_in(Span::sized(block.span.start, 1));
    let from_elsewhere = mentions
        .iter()
        .any(|mention| mention.kind.is_arrival() || matches!(mention.kind, MentionKind::Pointer | MentionKind::Word));
    node == 0 || from_elsewhere || graph.predecessors[node as usize].is_empty()
}
