//! The new code of one function, as a graph with no order and no addresses yet.

use std::borrow::Cow;

use hotfold_base::{Addr, id};
use hotfold_isa::{CounterStyle, Insn, Role};
use hotfold_program::{BlockId, Body, Exit};

id!(pub(crate) NodeId indexes Node<'a>);

/// The size of the place that is kept on the stack for the return address of an inlined callee with a frame.
pub(crate) const SLOT: u32 = 8;

pub(crate) struct Draft<'b> {
    pub body: &'b Body<'b>,
    pub nodes: Vec<Node<'b>>,
}

/// Straight-line code.
#[derive(Clone, Debug)]
pub(crate) struct Node<'b> {
    /// The address in the original whose state the machine has at the node's start.
    pub at: Addr,
    /// Whether control that is bound for `at` from elsewhere comes here. At most one node of the program stands so for
    /// an address.
    pub is_entry: bool,
    /// The call that it is part of the inlined callee of.
    pub inlined_at: Option<Addr>,
    /// How many bytes that callee has on the stack, its slot included, before the steps and after them.
    pub depth: u32,
    pub end_depth: u32,
    pub steps: Vec<Step<'b>>,
    pub end: End,
    /// How often it runs.
    pub count: u64,
    /// Its start is padded to this boundary, a power of two.
    pub align: u8,
}

#[derive(Clone, Debug)]
pub(crate) enum Step<'b> {
    /// Consecutive instructions, none of them a direct jump or branch.
    Copy(Cow<'b, [Insn]>),
    Count {
        index: u32,
        style: CounterStyle,
    },
    /// Records the target of this indirect call.
    Probe(Insn),
    /// One no-op, which stands for this address.
    Space(Addr),
    /// One no-op, at which a debugger can stop for the call that was here.
    Landmark(Addr),
    /// Compares the target of an indirect call or jump, for an [`End::Guard`].
    Compare {
        insn: Insn,
        expected: Addr,
    },
    /// Pushes the slot, before the instruction at this address.
    Reserve(Addr),
    /// Takes the slot off, before the instruction at this address.
    Release(Addr),
    /// Ends an inlined callee by making the call after all. What follows is the caller's code again.
    Call(Callee),
    /// Does what the jump at `from` to an import stub, and then the stub, would do.
    JumpThrough {
        from: Addr,
        slot: Addr,
    },
}

/// How a call that was put off goes on from the address of its node.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Callee {
    Direct,
    /// The same, with a frame of this depth.
    Framed(u32),
    /// It is at an import stub that jumps through this slot.
    Slot(Addr),
    /// It is at this indirect jump.
    Pointer(Insn),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum End {
    /// Its last instruction returns or jumps through a register.
    Leaves,
    /// Needs a jump unless the target comes next. `from` is the original jump, or else where the node ends.
    Goto {
        link: Link,
        from: Addr,
    },
    Branch {
        insn: Insn,
        taken: Link,
        next: Link,
    },
    /// Follows a [`Step::Compare`].
    Guard {
        hit: Link,
        miss: Link,
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Link {
    pub to: Destination,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Destination {
    Node(NodeId),
    /// The entry node for this address, wherever it is; the old code if there is none.
    Code(Addr),
}

impl Destination {
    pub fn node(self) -> Option<NodeId> {
        if let Self::Node(id) = self { Some(id) } else { None }
    }
}

impl End {
    /// Goes on to `to`, which stands for `at`.
    pub fn onward(to: Destination, at: Addr, count: u64) -> Self {
        Self::Goto { link: Link { to, count }, from: at }
    }

    pub fn links(&self) -> impl Iterator<Item = Link> + use<> {
        match *self {
            Self::Leaves => [None, None],
            Self::Goto { link, .. } => [Some(link), None],
            Self::Branch { taken, next, .. } | Self::Guard { hit: taken, miss: next } => [Some(next), Some(taken)],
        }
        .into_iter()
        .flatten()
    }

    pub fn links_mut(&mut self) -> impl Iterator<Item = &mut Link> {
        match self {
            Self::Leaves => [None, None],
            Self::Goto { link, .. } => [Some(link), None],
            Self::Branch { taken, next, .. } | Self::Guard { hit: taken, miss: next } => [Some(next), Some(taken)],
        }
        .into_iter()
        .flatten()
    }
}

impl<'b> Node<'b> {
    pub fn new(at: Addr, steps: impl IntoIterator<Item = Step<'b>>, end: End) -> Self {
        let steps = steps.into_iter().collect();
        Self { at, is_entry: false, inlined_at: None, depth: 0, end_depth: 0, steps, end, count: 0, align: 1 }
    }

    /// A copy of `block` without its first `skipped` instructions. Every way on is a [`Destination::Code`].
    pub fn copy(body: &'b Body, block: BlockId, skipped: usize) -> Self {
        let (insns, last, span) = (body.insns_of(block), *body.last_insn(block), body.blocks[block].span);
        let link = |to| Link { to: Destination::Code(to), count: 0 };
        let (kept, end) = match body.blocks[block].exit {
            // The no-ops aligned the next block in its old place.
            Exit::Fall => {
                let kept = insns.iter().rposition(|insn| insn.role != Role::Nop).map_or(0, |last| last + 1);
                (kept, End::Goto { link: link(span.end), from: span.end })
            }
            Exit::Stop => (insns.len(), End::Goto { link: link(span.end), from: span.end }),
            Exit::Jump(to) => (insns.len() - 1, End::Goto { link: link(to), from: last.addr }),
            Exit::Branch(to) => (insns.len() - 1, End::Branch { insn: last, taken: link(to), next: link(span.end) }),
            Exit::Indirect | Exit::Return => (insns.len(), End::Leaves),
        };
        let at = insns.get(skipped).map_or(span.end, |first| first.addr);
        Self::new(at, Step::copy(&insns[skipped..kept.max(skipped)]), end)
    }

    /// A copy of the markers that open `block`, which goes on to `rest`.
    pub fn markers(body: &'b Body, block: BlockId, rest: NodeId) -> Option<Self> {
        let markers = &body.insns_of(block)[..body.markers(block)];
        let end = End::onward(Destination::Node(rest), markers.last()?.end(), 0);
        Some(Self::new(markers[0].addr, Step::copy(markers), end))
    }

    /// About how many bytes it takes, but for a jump at its end.
    pub fn size(&self) -> u32 {
        const BRANCH: u32 = 2;
        const CALL: u32 = 5;
        const COMPARISON: u32 = 18;
        const FRAMED_CALL: u32 = 16;
        let step_size = |step: &Step| match step {
            Step::Copy(insns) => insns.iter().map(|insn| u32::from(insn.len)).sum(),
            Step::Compare { .. } => COMPARISON,
            Step::Landmark(_) | Step::Reserve(_) | Step::Release(_) => 3,
            Step::Call(Callee::Framed(_)) => FRAMED_CALL,
            Step::Call(_) | Step::JumpThrough { .. } | Step::Count { .. } | Step::Probe(_) | Step::Space(_) => CALL,
        };
        self.steps.iter().map(step_size).sum::<u32>() + if self.end.links().count() > 1 { BRANCH } else { 0 }
    }

    /// Changes its count, and those of its links in proportion.
    pub fn scale_to(&mut self, count: u64) {
        let old = std::mem::replace(&mut self.count, count).max(1);
        let scaled =
            |part: u64| (u128::from(part) * u128::from(count) / u128::from(old)).try_into().unwrap_or(u64::MAX);
        self.end.links_mut().for_each(|link| link.count = scaled(link.count));
    }

    /// The old addresses that its direct calls and its links out of the draft are bound for, with their counts.
    pub fn direct_exits(&self) -> impl Iterator<Item = (Addr, u64)> {
        let put_off = matches!(self.steps[..], [Step::Call(Callee::Direct | Callee::Framed(_))]).then_some(self.at);
        let calls = self.copied().filter_map(Insn::destination).chain(put_off).map(|to| (to, self.count));
        calls.chain(
            self.end
                .links()
                .filter_map(|link| if let Destination::Code(to) = link.to { Some((to, link.count)) } else { None }),
        )
    }

    /// The call that its end is part of the inlined callee of.
    pub fn end_inlined_at(&self) -> Option<Addr> {
        self.inlined_at.filter(|_| !matches!(self.steps.last(), Some(Step::Call(_))))
    }

    /// Its steps, each with the depth at which it starts.
    pub fn steps_at_depth(&self) -> impl Iterator<Item = (&Step<'b>, u32)> {
        self.steps.iter().scan(self.depth, |depth, step| match step {
            Step::Reserve(_) => Some((step, std::mem::replace(depth, SLOT))),
            Step::Release(_) => Some((step, SLOT)),
            _ => Some((step, *depth)),
        })
    }

    pub fn copied(&self) -> impl Iterator<Item = &Insn> {
        self.steps.iter().flat_map(|step| if let Step::Copy(insns) = step { &insns[..] } else { &[] })
    }
}

impl<'b> Step<'b> {
    pub fn copy(insns: &'b [Insn]) -> Option<Self> {
        (!insns.is_empty()).then_some(Self::Copy(insns.into()))
    }
}

/// The nodes that hold the start and the end of a block's copy. They differ if the block opens with markers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockNodes {
    pub first: NodeId,
    pub last: NodeId,
}

impl<'b> Draft<'b> {
    pub fn new(body: &'b Body<'b>) -> Self {
        Self { body, nodes: Vec::new() }
    }

    pub fn add(&mut self, node: Node<'b>) -> NodeId {
        self.nodes.push(node);
        NodeId::new(self.nodes.len() - 1)
    }

    pub fn node_ids(&self) -> impl Iterator<Item = NodeId> + use<> {
        (0..self.nodes.len()).map(NodeId::new)
    }

    /// A plain copy of the chosen blocks, in address order, and the nodes of each block.
    pub fn of_blocks(body: &'b Body<'b>, is_copied: &[bool]) -> (Self, Vec<Option<BlockNodes>>) {
        let (mut draft, mut nodes) = (Self::new(body), vec![None; body.blocks.len()]);
        draft.nodes.reserve_exact(is_copied.iter().filter(|&&is_copied| is_copied).count());
        for block in body.block_ids().filter(|block| is_copied[block.index()]) {
            // A redirect lies after the markers, and so needs a node that starts there.
            let skipped =
                Some(body.markers(block)).filter(|&markers| markers < body.insns_of(block).len()).unwrap_or(0);
            let first = NodeId::new(draft.nodes.len());
            let markers = Node::markers(body, block, NodeId(first.0 + 1)).filter(|_| skipped > 0);
            let parts = markers.into_iter().chain([Node::copy(body, block, skipped)]);
            // A tracer patches the no-ops at the old entry, so every call must still pass through those.
            let is_patch_site = |node: &Node| {
                node.at == body.span.start && node.copied().any(|insn| insn.role == Role::Nop) && skipped > 0
            };
            draft.nodes.extend(parts.map(|node| Node { is_entry: !is_patch_site(&node), ..node }));
            nodes[block.index()] = Some(BlockNodes { first, last: NodeId::new(draft.nodes.len() - 1) });
        }
        for link in draft.nodes.iter_mut().flat_map(|node| node.end.links_mut()) {
            if let Destination::Code(addr) = link.to
                && let Some(copy) = body.block_starting_at(addr).and_then(|block| nodes[block.index()])
            {
                link.to = Destination::Node(copy.first);
            }
        }
        (draft, nodes)
    }
}
