//! Where the counters of one function go.
//!
//! Every arrival has a counter, and so has every edge whose count does not follow from its source's. A block's count is
//! then the sum of what leads to it. That takes more counters than a spanning tree would, but no lost increment, throw
//! or kill can give a count to a block that never ran.

use hotfold_isa::{CounterStyle, Flow, Insn};
use hotfold_program::{BlockId, Body, Exit, Program};
use hotfold_records::counts::Counter;
use hotfold_records::{EdgeKind, Shape};

use crate::draft::{Destination, Draft, End, Node, NodeId, Step};
use crate::redirect::Fate;

pub(super) struct Counted<'b> {
    pub draft: Draft<'b>,
    pub order: Vec<NodeId>,
    pub counters: Vec<Counter>,
    flags_are_live: Vec<bool>,
    /// The blocks that start between an exclusive load and its store. Nothing that leads to them is counted.
    is_reserved: Vec<bool>,
    atomic: bool,
}

/// Which indirect transfers have their targets recorded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Probes {
    None,
    Calls,
    TailCallsToo,
}

impl Probes {
    /// A probe changes the flags. It makes a call, which at a tail call would take the link register while the
    /// return address is in it.
    pub fn choose(program: &Program) -> Self {
        match program.isa.conventions().link_register {
            _ if !program.liveness().through_pointers().flags.is_empty() => Self::None,
            None => Self::TailCallsToo,
            Some(_) => Self::Calls,
        }
    }
}

/// The nodes of one block.
#[derive(Clone, Copy)]
struct Copied {
    /// Where direct edges lead: the markers, if it has any.
    first: NodeId,
    /// What follows the markers.
    rest: NodeId,
}

impl<'b> Counted<'b> {
    pub fn new(body: &'b Body, shape: &Shape, fates: &[Fate], program: &Program, probes: Probes, atomic: bool) -> Self {
        let (draft, live) = (Draft::new(body), program.liveness().in_body(program, body));
        let flags_are_live =
            body.blocks.iter().map(|block| !live[block.insns.start as usize].flags.is_empty()).collect();
        let mut counted = Self {
            draft,
            order: Vec::new(),
            counters: Vec::new(),
            flags_are_live,
            is_reserved: body.starts_reserved(),
            atomic,
        };
        counted.draft.nodes.reserve(body.blocks.len() + shape.edges.len());
        let copies: Vec<_> =
            body.block_ids().map(|id| body.blocks[id].is_certain.then(|| counted.copy(id, probes))).collect();
        let mut predecessors = vec![0u32; body.blocks.len()];
        let certain = body.block_ids().filter(|&id| body.blocks[id].is_certain);
        certain.flat_map(|id| body.successors(id)).for_each(|to| predecessors[to.index()] += 1);

        // The counter of the only edge into a later block waits here, to sit in front of that block.
        let mut in_front = vec![None; body.blocks.len()];
        for (id, copy) in body.block_ids().filter_map(|id| Some((id, copies[id.index()]?))) {
            if body.blocks[id].is_arrival || fates[id.index()].ramp.is_some() {
                counted.count_arrivals(id, copy.rest);
            }
            counted.order.extend(in_front[id.index()]);
            counted.order.extend((copy.first != copy.rest && predecessors[id.index()] > 0).then_some(copy.first));
            counted.order.push(copy.rest);
            // The taken edge comes first, so that the other can fall into the next block.
            for index in shape.edges_from(id.0).rev() {
                let (edge, to) = (shape.edges[index], BlockId(shape.edges[index].to));
                let Some(target) = copies[to.index()].filter(|_| edge.kind != EdgeKind::Table) else { continue };
                let counter = (needs_a_counter(body, id, to) && !counted.is_reserved[to.index()])
                    .then(|| counted.count(Counter::Edge(index as u32), to, target.first));
                counted.link(copy.rest, edge.kind, counter.unwrap_or(target.first));
                match edge.kind == EdgeKind::Taken && to > id && predecessors[to.index()] == 1 {
                    true => in_front[to.index()] = counter,
                    false => counted.order.extend(counter),
                }
            }
        }
        counted
    }

    fn copy(&mut self, id: BlockId, probes: Probes) -> Copied {
        let body = self.draft.body;
        let mut node = Node::copy(body, id, body.markers(id));
        let is_probed = |insn: &Insn| {
            insn.flow == Flow::IndirectCall
                || insn.flow == Flow::IndirectJump && probes == Probes::TailCallsToo && body.is_tail_call(id)
        };
        if probes != Probes::None && node.copied().any(is_probed) {
            let insns = &body.insns_of(id)[body.markers(id)..][..node.copied().count()];
            let runs = insns.chunk_by(|_, next| !is_probed(next));
            node.steps = runs
                .flat_map(|run| is_probed(&run[0]).then_some(Step::Probe(run[0])).into_iter().chain(Step::copy(run)))
                .collect();
        }
        let rest = self.draft.add(node);
        Copied { first: Node::markers(body, id, rest).map_or(rest, |markers| self.draft.add(markers)), rest }
    }

    /// A node that counts, and then goes on to `next`, which is part of `block`.
    fn count(&mut self, counter: Counter, block: BlockId, next: NodeId) -> NodeId {
        let style = CounterStyle { keep_flags: self.flags_are_live[block.index()], atomic: self.atomic };
        let (step, at) = (Step::Count { index: self.counters.len() as u32, style }, self.draft.nodes[next].at);
        self.counters.push(counter);
        self.draft.add(Node::new(at, [step], End::onward(Destination::Node(next), at, 0)))
    }

    /// The counter follows the markers, since an indirect branch must land on those.
    fn count_arrivals(&mut self, id: BlockId, rest: NodeId) {
        let (body, is_counted) = (self.draft.body, !self.is_reserved[id.index()]);
        let counter = if is_counted { self.count(Counter::Arrival(id.0), id, rest) } else { rest };
        self.draft.nodes[counter].is_entry = body.markers(id) < body.insns_of(id).len();
        let markers =
            Node::markers(body, id, counter).map(|markers| self.draft.add(Node { is_entry: true, ..markers }));
        self.order.extend(markers.into_iter().chain(is_counted.then_some(counter)));
    }

    fn link(&mut self, from: NodeId, kind: EdgeKind, to: NodeId) {
        match (&mut self.draft.nodes[from].end, kind) {
            (End::Goto { link, .. }, _)
            | (End::Branch { taken: link, .. }, EdgeKind::Taken)
            | (End::Branch { next: link, .. }, _) => {
                link.to = Destination::Node(to);
            }
            (End::Leaves | End::Guard { .. }, _) => {}
        }
    }
}

/// Whether all that enters a block leaves it along one edge. A call may never come back, or come back twice.
fn passes_all_on(body: &Body, id: BlockId) -> bool {
    matches!(body.blocks[id].exit, Exit::Fall | Exit::Jump(_)) && !body.insns_of(id).iter().any(Insn::is_call)
}

/// A loop made of blocks that pass all on needs one counter too, and has a backward edge.
fn needs_a_counter(body: &Body, from: BlockId, to: BlockId) -> bool {
    !passes_all_on(body, from) || to <= from && passes_all_on(body, to)
}
