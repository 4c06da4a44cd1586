//! Shortens calls: inlines the start of a callee, skips import stubs, and tests for the likely target of a pointer.
//!
//! Until a callee makes a call itself, all that sets it apart from its caller is a stored return address. So its first
//! blocks can run in the caller's copy, and the call can be *put off*: a path that returns never makes it, and any other
//! path calls into the middle of the callee, at the block where it stops being inlined. That is the way home which every
//! copy needs. No frame is ever missing from the stack at a call, and returns stay paired with calls.
//!
//! A callee that uses the stack gets an empty *slot* where its return address would be, and a call that was put off
//! fills that in.

mod frames;
mod leaves;
mod site;

use std::borrow::Cow;
use std::cell::LazyCell;

use hotfold_base::{Addr, Span};
use hotfold_isa::{Flow, Insn, Role};
use hotfold_program::{BlockId, Body, FunctionId, Program};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use self::leaves::Leaf;
use self::site::{HasRoom, Site};
use crate::draft::{Destination, Draft, End, Link, Node, NodeId, Step};
use crate::emit::OldFrame;

/// The targets of an indirect call or jump, the likeliest first, each with its share of the whole.
pub(crate) type Targets = Vec<(Addr, f64)>;

pub(crate) struct Inliner<'p> {
    program: &'p Program<'p>,
    leaves: FxHashMap<Addr, Leaf>,
    /// By the address of the call or jump. Empty if a comparison might change flags that are live.
    targets: FxHashMap<Addr, Targets>,
    /// How many jumps, calls and returns a byte of new code must save.
    price: f64,
}

impl<'p> Inliner<'p> {
    pub fn new(program: &'p Program<'p>, mut targets: FxHashMap<Addr, Targets>, price: f64) -> Self {
        if !program.liveness().through_pointers().flags.is_empty() {
            targets.clear();
        }
        Self { program, leaves: FxHashMap::default(), targets, price }
    }

    /// Whether a callee that is called this often might pay for inlining a frame.
    pub fn may_afford_a_frame(&self, calls: u64) -> bool {
        const SMALLEST: f64 = 16.0;
        2.0 * calls as f64 >= self.price * SMALLEST
    }

    /// Makes functions available for inlining, each with its frame or only up to that. `weighed` gives a block's node with
    /// its counts, if the block is worth it.
    pub fn learn<T: Sync>(
        &mut self,
        callees: impl ParallelIterator<Item = (FunctionId, T)>,
        with_frame: impl Fn(&Self, FunctionId, &T) -> bool + Sync,
        weighed: impl for<'b> Fn(&'b Body, BlockId, &T) -> Option<Node<'b>> + Sync,
    ) {
        let program = self.program;
        let leaves = callees.flat_map_iter(|(id, counts)| {
            let with_frame = with_frame(self, id, &counts);
            if !leaves::may_have_leaves(program, &program.functions[id], with_frame) {
                return Vec::new();
            }
            let body = program.body(id);
            leaves::find(program, &body, with_frame, |block| weighed(&body, block, &counts))
        });
        self.leaves = leaves.map(|leaf| (leaf.node.at, leaf)).collect();
    }

    /// Shortens the calls of a draft where that is worth its price. Returns, for each node, the one that it came from.
    /// Only those of one origin may have links to each other that no entry node could stand in for.
    pub fn shorten_calls(&self, draft: &mut Draft) -> Vec<NodeId> {
        let (mut origins, id): (Vec<_>, _) = (draft.node_ids().collect(), draft.body.id);
        let frame = LazyCell::new(|| OldFrame::read(self.program, id).ok().flatten());
        let has_room = |call: &Insn| frame.as_ref().is_some_and(|frame| frames::has_room(self.program, frame, call));
        for origin in draft.node_ids() {
            let (mut node, mut searched) = (origin, 0);
            while let Some((index, call)) = next_call(&draft.nodes[node], searched) {
                (node, searched) = self
                    .shorten_call(draft, node, (index, &call), &has_room)
                    .map_or((node, index + 1), |rest| (rest, 0));
            }
            self.shorten_tail_call(draft, node);
            origins.resize(draft.nodes.len(), origin);
        }
        origins
    }

    /// Splits a node at the call with this index among its instructions, and returns the part after it.
    fn shorten_call(
        &self,
        draft: &mut Draft,
        node: NodeId,
        (index, call): (usize, &Insn),
        has_room: HasRoom,
    ) -> Option<NodeId> {
        // `longjmp` comes back by an indirect jump, so the landing pad after `setjmp` must stay right after the call.
        let after = Span::sized(call.end(), 1).select(&draft.body.insns, |insn| insn.addr);
        if after.iter().any(|insn| insn.role == Role::Marker) {
            return None;
        }
        let Node { count, end, .. } = draft.nodes[node];
        let rest = draft.add(Node { count, ..Node::new(call.end(), None, end) });
        let Some(start) = Site::new(self, draft, Some((*call, rest)), has_room).call(call, count) else {
            draft.nodes.truncate(rest.index());
            return None;
        };
        draft.nodes[rest].steps = Vec::from_iter(split_off(&mut draft.nodes[node], index));
        // Only there is the call's line in the caller's scope, and passed exactly once.
        let is_still_a_call = matches!(draft.nodes[start].steps[..], [Step::Call(_)]);
        if self.program.debugged.contains(call.addr) && !is_still_a_call {
            draft.nodes[node].steps.push(Step::Landmark(call.addr));
        }
        draft.nodes[node].end = End::onward(Destination::Node(start), call.addr, count);
        Some(rest)
    }

    fn shorten_tail_call(&self, draft: &mut Draft, id: NodeId) {
        let (node, body) = (&draft.nodes[id], draft.body);
        match (node.end, node.copied().last().copied()) {
            (End::Goto { link: Link { to: Destination::Code(to), count: 1.. }, from }, _) if from != to => {
                if let Some(slot) = self.slot_of(to) {
                    draft.nodes[id].steps.push(Step::JumpThrough { from, slot });
                    draft.nodes[id].end = End::Leaves;
                }
            }
            (End::Leaves, Some(jump))
                if jump.flow == Flow::IndirectJump
                    && body.block_at(jump.addr).is_some_and(|block| body.is_tail_call(block)) =>
            {
                let (count, index) = (node.count, node.copied().count() - 1);
                if let Some(start) = Site::new(self, draft, None, &|_| false).guards(&jump, count) {
                    split_off(&mut draft.nodes[id], index);
                    draft.nodes[id].end = End::onward(Destination::Node(start), jump.addr, count);
                }
            }
            _ => {}
        }
    }

    /// The slot of the import stub at `addr`, if the stub does nothing but jump through it.
    fn slot_of(&self, addr: Addr) -> Option<Addr> {
        const MARKER_AND_MORE: u64 = 16;
        let (program, slot) = (self.program, self.program.import_at(addr)?.slot);
        let insns = program.decode(Span::sized(addr, MARKER_AND_MORE));
        let first = insns.iter().find(|insn| insn.role != Role::Marker)?;
        program.isa.shortcuts().is_plain_stub(first, program.image.bytes_from(first.addr)).then_some(slot)
    }
}

/// Cuts a node of one step before the instruction with this index, and returns what comes after that instruction.
fn split_off<'b>(node: &mut Node<'b>, index: usize) -> Option<Step<'b>> {
    let Some(Step::Copy(Cow::Borrowed(insns))) = node.steps.pop() else { return None };
    node.steps.extend(Step::copy(&insns[..index]));
    Step::copy(&insns[index + 1..])
}

/// The first call from this index on in a node of one step, with its index.
fn next_call(node: &Node, from: usize) -> Option<(usize, Insn)> {
    let [Step::Copy(insns)] = &node.steps[..] else { return None };
    insns[from..].iter().position(Insn::is_call).map(|skipped| (from + skipped, insns[from + skipped]))
}
