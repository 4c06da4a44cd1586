//! The blocks that can be inlined: those that a function runs before it first touches the stack.

use std::borrow::Cow;

use hotfold_base::Span;
use hotfold_isa::{Flow, Insn, Role};
use hotfold_program::{BlockId, Body, Exit, FunctionId, Program};

use crate::draft::{Destination, End, Node, Step};
use crate::tuning::TUNING;

/// A block that uses neither the stack pointer nor a link register, and makes no call.
pub(super) struct Leaf {
    /// Without its return, or its jump through a pointer. Every way on is a [`Destination::Code`].
    pub node: Node<'static>,
    pub leaves_by: Option<Insn>,
    pub function: Span,
}

/// Whether `id` starts with a leaf, as far as its first few instructions show. Most functions do not.
pub(super) fn may_have_leaves(program: &Program, id: FunctionId) -> bool {
    const GLANCE: u64 = 16;
    let function = &program.functions[id];
    let insns = program.decode(Span::sized(function.span.start, GLANCE.min(function.span.len())));
    let mut straight = insns.iter().take_while(|insn| matches!(insn.flow, Flow::Next | Flow::Call));
    let has_patch_site =
        insns.iter().find(|insn| insn.role != Role::Marker).is_some_and(|first| first.role == Role::Nop);
    function.pin.is_none()
        && !has_patch_site
        && !function.opaque
        && program.fde(function).is_none_or(|fde| fde.lsda().is_none())
        && straight.all(|insn| is_frameless(program, insn))
}

fn is_frameless(program: &Program, insn: &Insn) -> bool {
    let effect = program.isa.effect(insn, crate::emit::bytes_of(program, insn));
    !insn.is_call() && !effect.reads.with(effect.writes).overlaps(program.isa.conventions().linkage)
}

/// The leaves of a function from which it can return, or hand over to another, without leaving them.
/// `weighed` gives a block's node with its counts, if the block is worth inlining.
pub(super) fn find<'b>(program: &Program, body: &'b Body, weighed: impl Fn(BlockId) -> Option<Node<'b>>) -> Vec<Leaf> {
    /// More blocks than this are never worth it.
    const MOST: usize = 48;
    let (mut leaves, mut pending, mut seen) = (Vec::new(), vec![BlockId(0)], vec![BlockId(0)]);
    while let Some(block) = pending.pop().filter(|_| leaves.len() < MOST) {
        let Some(leaf) = weighed(block)
            .filter(|node| f64::from(node.size()) <= TUNING.inline_size)
            .and_then(|node| leaf(program, body, block, node))
        else {
            continue;
        };
        leaves.push(leaf);
        for next in body.successors(block) {
            if !seen.contains(&next) {
                seen.push(next);
                pending.push(next);
            }
        }
    }
    let mut useful: Vec<Leaf> = Vec::new();
    loop {
        let leads_on = |to| matches!(to, Destination::Code(to) if !body.span.contains(to) || useful.iter().any(|leaf| leaf.node.at == to));
        let is_useful = |leaf: &Leaf| {
            leaf.leaves_by.is_some() || leaf.node.end.links().any(|link| link.count > 0 && leads_on(link.to))
        };
        match leaves.iter().position(is_useful) {
            Some(index) => useful.push(leaves.swap_remove(index)),
            None => return useful,
        }
    }
}

fn leaf(program: &Program, body: &Body, block: BlockId, node: Node) -> Option<Leaf> {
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
    let is_plain = |insn: &Insn| !matches!(insn.role, Role::Reserves | Role::Commits) && is_frameless(program, insn);
    insns.iter().all(is_plain).then_some(())?;
    let (steps, end): (_, End) = ((!insns.is_empty()).then_some(Step::Copy(Cow::Owned(insns))), node.end);
    Some(Leaf { node: Node { count: node.count, ..Node::new(node.at, steps, end) }, leaves_by, function: body.span })
}
