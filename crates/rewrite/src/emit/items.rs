//! Puts nodes in a row, and decides which jumps that order needs.

use std::borrow::Cow;
use std::collections::BTreeMap;

use hotfold_base::{Addr, Span};
use hotfold_isa::Role;
use hotfold_program::Program;
use hotfold_records::ClaimKind;
use rustc_hash::FxHashMap;

use super::{OldFrame, bytes_of};
use crate::draft::{Destination, Draft, End, Link, Node, NodeId, Step};

/// Something whose size is fixed, or that relaxation chooses.
pub(super) enum Item<'d> {
    /// `at` is the state in which its node starts.
    Step {
        step: Cow<'d, Step<'d>>,
        at: Addr,
    },
    /// No-ops up to a multiple of `align`, and at least `least` bytes of them.
    Pad {
        align: u8,
        least: u8,
        at: Addr,
    },
    Jump(Jump),
    /// `other` is the old address of the side that falls through.
    Branch {
        test: Test<'d>,
        inverted: bool,
        to: Jump,
        other: Addr,
    },
}

/// What a branch tests.
#[derive(Clone, Copy)]
pub(super) struct Test<'d> {
    /// Of a branch with the same condition.
    pub bytes: &'d [u8],
    pub kind: ClaimKind,
    pub of: Addr,
}

#[derive(Clone, Copy)]
pub(super) struct Jump {
    pub to: Place,
    /// The old address that the jump stands for.
    pub of: Addr,
    pub branch: Option<Addr>,
}

#[derive(Clone, Copy)]
pub(super) enum Place {
    Item(usize),
    Code(Addr),
}

impl Item<'_> {
    /// The branch that this is a side of. Its unwind row holds on the way to another function.
    pub fn branch(&self) -> Option<Addr> {
        if let Self::Jump(jump) | Self::Branch { to: jump, .. } = self { jump.branch } else { None }
    }
}

pub(super) struct Items<'d> {
    pub list: Vec<Item<'d>>,
    /// For each item, up to the last node's, the call that it is inlined at and the depth at which it starts.
    pub inlining: Vec<(Option<Addr>, u32)>,
    /// Old addresses, each with the index of the item where control enters for it.
    pub entries: Vec<(Addr, usize)>,
    pub landing_pads: BTreeMap<Addr, usize>,
    pub taken: u128,
    pub jumps: u128,
}

impl<'d> Items<'d> {
    pub fn new(program: &Program<'d>, draft: &'d Draft<'d>, frame: Option<&OldFrame>, order: &[NodeId]) -> Self {
        let list = Vec::with_capacity(order.len() * 2);
        let mut items =
            Self { list, inlining: Vec::new(), entries: Vec::new(), landing_pads: BTreeMap::new(), taken: 0, jumps: 0 };
        let nodes = order.iter().map(|&id| &draft.nodes[id]);
        if let Some(frame) = frame {
            items.landing_pads.extend(nodes.clone().flat_map(|node| frame.landing_pads(node)).map(|pad| (pad, 0)));
        }
        if let Some(first) = nodes.clone().next().filter(|_| !items.landing_pads.is_empty()) {
            // In an exception table, a landing pad at offset zero means that there is none.
            let mut at_zero = nodes.clone().take(1 + nodes.clone().take_while(|node| node.steps.is_empty()).count());
            if at_zero.any(|node| items.landing_pads.contains_key(&node.at)) {
                items.list.push(Item::Pad {
                    align: 1,
                    least: program.isa.conventions().instruction_align as u8,
                    at: first.at,
                });
                items.inlining.push((first.inlined_at, first.depth));
            }
        }

        // Until every node has its items, a `Place::Item` holds the node's position in `order`.
        let mut positions = vec![None; draft.nodes.len()];
        order.iter().enumerate().for_each(|(position, id)| positions[id.index()] = Some(position));
        let place = |to: Destination| match to {
            Destination::Node(id) => positions[id.index()].map_or(Place::Code(draft.nodes[id].at), Place::Item),
            Destination::Code(addr) => Place::Code(addr),
        };
        let firsts: Vec<_> =
            nodes.enumerate().map(|(position, node)| items.add(program, node, position + 1, &place)).collect();
        for item in &mut items.list {
            if let Item::Jump(jump) | Item::Branch { to: jump, .. } = item
                && let Place::Item(position) = &mut jump.to
            {
                *position = firsts[*position];
            }
        }
        items.settle_landing_pads(program);
        items
    }

    /// Returns the index of the node's first item. `next` is the position of the node that follows it.
    fn add(
        &mut self,
        program: &Program<'d>,
        node: &'d Node<'d>,
        next: usize,
        place: &impl Fn(Destination) -> Place,
    ) -> usize {
        if node.align > 1 {
            self.list.push(Item::Pad { align: node.align, least: 0, at: node.at });
            self.inlining.push((node.inlined_at, node.depth));
        }
        let first = self.list.len();
        self.entries.extend(node.is_entry.then_some((node.at, first)));
        self.list.extend(node.steps.iter().map(|step| Item::Step { step: Cow::Borrowed(step), at: node.at }));
        self.inlining.extend(node.steps_at_depth().map(|(_, depth)| (node.inlined_at, depth)));
        self.add_end(program, node, next, place);
        self.inlining.resize(self.list.len(), (node.end_inlined_at(), node.end_depth));
        first
    }

    fn add_end(&mut self, program: &Program<'d>, node: &Node, next: usize, place: &impl Fn(Destination) -> Place) {
        let falls_into = |link: Link| matches!(place(link.to), Place::Item(position) if position == next);
        let side = |link: Link, of, branch| (link, Jump { to: place(link.to), of, branch });
        let (link, jump) = match node.end {
            End::Leaves => return,
            End::Goto { link, from } => side(link, from, None),
            End::Branch { insn, taken, next } => {
                let test = Test { bytes: bytes_of(program, &insn), kind: ClaimKind::Branch, of: insn.addr };
                // If neither side comes next, the branch takes the likelier one and saves it the jump.
                let prefers_inverted = !falls_into(next) && (falls_into(taken) || next.count > taken.count);
                let sides = [side(taken, insn.target, Some(insn.addr)), side(next, insn.end(), Some(insn.addr))];
                self.add_branch(test, prefers_inverted && program.isa.can_invert(test.bytes), sides)
            }
            End::Guard { hit, miss } => {
                let bytes = program.isa.shortcuts().if_equal();
                let test = Test { bytes, kind: ClaimKind::Guard, of: node.at };
                self.add_branch(test, falls_into(hit), [side(hit, node.at, None), side(miss, node.at, None)])
            }
        };
        if !falls_into(link) {
            self.list.push(Item::Jump(jump));
            self.taken += u128::from(link.count);
            self.jumps += u128::from(link.count);
        }
    }

    /// Takes the taken side and then the other, and returns the one that the branch does not lead to.
    fn add_branch(&mut self, test: Test<'d>, inverted: bool, sides: [(Link, Jump); 2]) -> (Link, Jump) {
        let ((link, to), other) = (sides[usize::from(inverted)], sides[usize::from(!inverted)]);
        self.list.push(Item::Branch { test, inverted, to, other: other.1.of });
        self.taken += u128::from(link.count);
        other
    }

    /// A landing pad outside the piece gets a stub inside it: one personality routine ignores the table's base for pads.
    fn settle_landing_pads(&mut self, program: &Program) {
        if self.landing_pads.is_empty() {
            return;
        }
        let entries: FxHashMap<_, _> = self.entries.iter().copied().collect();
        for (&pad, item) in &mut self.landing_pads {
            *item = entries.get(&pad).copied().unwrap_or(self.list.len());
            if !entries.contains_key(&pad) {
                const ROOM_FOR_A_MARKER: u64 = 4;
                let marker = program
                    .decode(Span::sized(pad, ROOM_FOR_A_MARKER))
                    .first()
                    .copied()
                    .filter(|insn| insn.role == Role::Marker);
                let step = marker.map(|marker| Cow::Owned(Step::Copy(vec![marker].into())));
                self.list.extend(step.map(|step| Item::Step { step, at: pad }));
                let rest = marker.map_or(pad, |marker| marker.end());
                self.list.push(Item::Jump(Jump { to: Place::Code(rest), of: rest, branch: None }));
            }
        }
    }
}
