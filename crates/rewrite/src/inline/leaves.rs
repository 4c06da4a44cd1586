//! The blocks that can be inlined: those that a function runs before it first makes a call.

use std::borrow::Cow;

use hotfold_base::{Addr, Span};
use hotfold_isa::{Flow, Insn, Role};
use hotfold_program::{BlockId, Body, Exit, Function, Program};

use super::frames::{self, CalleeRows};
use crate::draft::{Destination, Node, SLOT, Step};
use crate::tuning::TUNING;

/// More blocks than this are never worth it.
const MOST_LEAVES: usize = 48;
/// Nor is a frame of more bytes.
const DEEPEST: u32 = 0x1000;

/// A block that makes no call, and does not depend on its return address.
pub(super) struct Leaf {
    /// Without its return, or its jump through a pointer. Every way on is a [`Destination::Code`].
    pub node: Node<'static>,
    pub leaves_by: Option<Insn>,
    pub function: Span,
}

impl Leaf {
    pub fn has_frame(&self) -> bool {
        self.node.depth > 0 || self.node.steps.iter().any(|step| matches!(step, Step::Reserve(_)))
    }
}

/// Whether `function` starts with a leaf, as far as its first few instructions show. Most do not, unless frames count.
pub(super) fn may_have_leaves(program: &Program, function: &Function, with_frames: bool) -> bool {
    const GLANCE: u64 = 16;
    let insns = program.decode(Span::sized(function.span.start, GLANCE.min(function.span.len())));
    let mut straight = insns.iter().take_while(|insn| matches!(insn.flow, Flow::Next | Flow::Call));
    let has_patch_site =
        insns.iter().find(|insn| insn.role != Role::Marker).is_some_and(|first| first.role == Role::Nop);
    function.pin.is_none()
        && !has_patch_site
        && !function.opaque
        && program.fde(function).is_none_or(|fde| fde.lsda().is_none())
        && straight.all(|insn| if with_frames { !insn.is_call() } else { is_frameless(program, insn) })
}

fn is_frameless(program: &Program, insn: &Insn) -> bool {
    let effect = program.isa.effect(insn, crate::emit::bytes_of(program, insn));
    !insn.is_call() && !effect.reads.with(effect.writes).overlaps(program.isa.conventions().linkage)
}

/// The leaves of a function from which it can return, or hand over to another, without leaving them.
/// `weighed` gives a block's node with its counts, if the block is worth inlining.
pub(super) fn find<'b>(
    program: &Program,
    body: &'b Body,
    with_frames: bool,
    weighed: impl Fn(BlockId) -> Option<Node<'b>>,
) -> Vec<Leaf> {
    let finder = Finder { program, body, rows: with_frames.then(|| CalleeRows::read(program, body)).flatten() };
    let (mut leaves, mut pending, mut seen) = (Vec::new(), vec![(BlockId(0), 0)], vec![BlockId(0)]);
    while let Some((block, depth)) = pending.pop().filter(|_| leaves.len() < MOST_LEAVES) {
        let node = weighed(block).filter(|node| node.size() <= TUNING.largest_inlined());
        let Some(leaf) = node.and_then(|node| finder.leaf(block, &node, depth)) else { continue };
        for next in body.successors(block) {
            if !seen.contains(&next) {
                seen.push(next);
                pending.push((next, leaf.node.end_depth));
            }
        }
        leaves.push(leaf);
    }
    let leaves = useful(body, leaves);
    match leaves.iter().any(Leaf::has_frame) && frames::uses_the_red_zone(program, body) {
        true => find(program, body, false, weighed),
        false => leaves,
    }
}

fn useful(body: &Body, mut leaves: Vec<Leaf>) -> Vec<Leaf> {
    let mut useful: Vec<Leaf> = Vec::new();
    loop {
        let is_useful = |leaf: &Leaf| {
            let is_tail_call = |to| !body.span.contains(to) && leaf.node.end_depth == 0;
            let leads_on = |to| is_tail_call(to) || useful.iter().any(|next| next.node.at == to);
            let mut links = leaf.node.end.links().filter(|link| link.count > 0);
            leaf.leaves_by.is_some() || links.any(|link| matches!(link.to, Destination::Code(to) if leads_on(to)))
        };
        match leaves.iter().position(is_useful) {
            Some(index) => useful.push(leaves.swap_remove(index)),
            None => return useful,
        }
    }
}

struct Finder<'f> {
    program: &'f Program<'f>,
    body: &'f Body<'f>,
    /// None if no leaf may have a frame.
    rows: Option<CalleeRows<'f>>,
}

impl Finder<'_> {
    fn leaf(&self, block: BlockId, node: &Node, depth: u32) -> Option<Leaf> {
        let Self { program, body, .. } = *self;
        let (last, mut insns): (_, Vec<_>) = (body.last_insn(block), node.copied().copied().collect());
        let leaves_by = match body.blocks[block].exit {
            Exit::Return if program.isa.is_plain_return(body.bytes_of(last)) => insns.pop(),
            Exit::Indirect
                if program.isa.shortcuts().can_call_instead(body.bytes_of(last))
                    && body.is_tail_call(block)
                    && is_frameless(program, last) =>
            {
                insns.pop()
            }
            Exit::Return | Exit::Indirect | Exit::Stop => return None,
            Exit::Branch(_) if !is_frameless(program, last) => return None,
            Exit::Fall | Exit::Jump(_) | Exit::Branch(_) => None,
        };
        let is_plain = |insn: &Insn| !matches!(insn.role, Role::Reserves | Role::Commits) && !insn.is_call();
        insns.iter().all(is_plain).then_some(())?;
        let (steps, end_depth) = self.steps(&insns, depth)?;

        let (jumps, falls) = (body.blocks[block].jumps_to(), body.blocks[block].falls_to());
        let mut ways_on = [jumps.map(|_| last.addr), jumps, falls].into_iter().flatten();
        let is_described = end_depth == 0 || leaves_by.is_none() && ways_on.all(|addr| self.agrees(addr, end_depth));
        let node = Node { count: node.count, depth, end_depth, ..Node::new(node.at, steps, node.end) };
        is_described.then_some(Leaf { node, leaves_by, function: body.span })
    }

    /// The steps for `insns`, which start at this depth, and the depth after them. There is a slot only while it is needed.
    fn steps(&self, insns: &[Insn], mut depth: u32) -> Option<(Vec<Step<'static>>, u32)> {
        let copy = |insns: &[Insn]| (!insns.is_empty()).then(|| Step::Copy(Cow::Owned(insns.to_vec())));
        let frameless = insns.iter().take_while(|insn| depth == 0 && is_frameless(self.program, insn)).count();
        let (before, inside) = insns.split_at(frameless);
        let mut steps = Vec::from_iter(copy(before));
        let Some((first, last)) = inside.first().zip(inside.last()) else { return Some((steps, depth)) };
        if depth == 0 {
            steps.push(Step::Reserve(first.addr));
            depth = SLOT;
        }
        depth = inside.iter().try_fold(depth, |depth, insn| self.depth_after(insn, depth))?;
        steps.extend(copy(inside));
        if depth == SLOT {
            steps.push(self.agrees(last.end(), SLOT).then_some(Step::Release(last.end()))?);
            depth = 0;
        }
        Some((steps, depth))
    }

    /// None if the instruction may see that the slot is empty.
    fn depth_after(&self, insn: &Insn, depth: u32) -> Option<u32> {
        self.agrees(insn.addr, depth).then_some(())?;
        if is_frameless(self.program, insn) {
            return Some(depth);
        }
        let used = self.program.isa.shortcuts().framing()?.stack_use(self.body.bytes_of(insn))?;
        let avoids_the_slot = used.accessed.end <= (depth - SLOT).into() || used.accessed.start >= depth.into();
        depth.checked_add_signed(used.grows).filter(|depth| avoids_the_slot && (SLOT..=DEEPEST).contains(depth))
    }

    fn agrees(&self, addr: Addr, depth: u32) -> bool {
        self.rows.as_ref().is_some_and(|rows| rows.agree(addr, depth))
    }
}
