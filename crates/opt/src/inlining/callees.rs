//! The blocks that can be inlined: those that a function runs before it first makes a call.

use hotfold_base::{Addr, Span};
use hotfold_ir::{
    Block, BlockId, Condition, Destination, Edge, FrameState, Instruction, Op, Origin, Region, SLOT, Terminator,
};
use hotfold_isa::effects::Effects;
use hotfold_isa::{Encoded, Flow, Insn, Isa, Role, Synthetic};
use rustc_hash::FxHashMap;

use crate::facts::Facts;
use crate::stack::{StackUse, stack_use};
use crate::tuning::TUNING;

/// More blocks of one function than this are never worth it.
const MOST_BLOCKS: usize = 48;
/// Nor is a frame of more bytes.
const DEEPEST: u32 = 0x1000;
/// Nor is a block that runs on fewer than one in this many calls.
pub const RAREST_INLINED: u64 = 32;

/// The inlinable blocks of all functions, by address.
pub type Callees = FxHashMap<Addr, InlinableBlock>;

/// A block that makes no call, and does not depend on its return address.
pub struct InlinableBlock {
    /// Its origins have their depths, and are not inlined at any call yet. Every edge is a [`Destination::Code`].
    pub(super) block: Block,
    /// Its return, or its jump through a pointer, which `block` lacks.
    pub(super) leaves_by: Option<Encoded>,
    pub(super) function: Span,
}

impl InlinableBlock {
    pub(super) fn has_frame(&self) -> bool {
        self.block.origin.frame.depth > 0 || self.block.instructions.iter().any(|it| it.origin.frame.depth > 0)
    }
}

/// Whether a function whose `code` starts with `opening` may have inlinable blocks. Most have none, unless frames count.
pub fn may_be_inlined(isa: &dyn Isa, opening: &[Insn], code: &[u8], with_frame: bool) -> bool {
    let (mut effects, start) = (Effects::default(), opening.first().map_or(Addr(0), |first| first.addr));
    // A tracer patches the no-ops at an entry, so every call must pass through those.
    let has_patch_site =
        opening.iter().find(|insn| insn.role != Role::Marker).is_some_and(|first| first.role == Role::Nop);
    let mut qualifies = |insn: &Insn| match with_frame {
        true => !insn.is_call(),
        false => {
            stack_use(isa, &Encoded::new(*insn, &code[(insn.addr - start) as usize..]), &mut effects) == StackUse::None
        }
    };
    !has_patch_site
        && opening.iter().take_while(|insn| matches!(insn.flow, Flow::Next | Flow::Call)).all(&mut qualifies)
}

/// The blocks of `callee` from which it can return, or hand over to another function, without leaving them. They have
/// frames only where the region gives the frame's size.
pub fn inlinable_blocks(callee: &Region, facts: &Facts) -> Vec<(Addr, InlinableBlock)> {
    let Some(entry) = callee.blocks.first().filter(|first| first.origin.addr == callee.function.start) else {
        return Vec::new();
    };
    let mut finder = Finder { callee, facts, effects: Effects::default() };
    let (mut found, mut pending, mut seen) = (Vec::new(), vec![(BlockId(0), 0)], vec![BlockId(0)]);
    while let Some((id, depth)) = pending.pop().filter(|_| found.len() < MOST_BLOCKS) {
        let block = Some(&callee.blocks[id])
            .filter(|it| it.count > entry.count / RAREST_INLINED && it.size() <= TUNING.largest_inlined());
        let Some(inlinable) = block.and_then(|block| finder.inlinable(block, depth)) else { continue };
        for next in callee.blocks[id].terminator.edges().filter_map(Edge::block) {
            if !seen.contains(&next) {
                seen.push(next);
                pending.push((next, inlinable.block.end.frame.depth));
            }
        }
        found.push(inlinable);
    }
    useful(callee.function, found).into_iter().map(|it| (it.block.origin.addr, it)).collect()
}

/// Those of `blocks` that lead to a return or a tail call.
fn useful(function: Span, mut blocks: Vec<InlinableBlock>) -> Vec<InlinableBlock> {
    let mut useful: Vec<InlinableBlock> = Vec::new();
    loop {
        let is_useful = |InlinableBlock { block, leaves_by, .. }: &InlinableBlock| {
            let is_tail_call = |to| !function.contains(to) && block.end.frame.depth == 0;
            let leads_on = |to| is_tail_call(to) || useful.iter().any(|next| next.block.origin.addr == to);
            leaves_by.is_some() || block.direct_exits().any(|(to, count)| count > 0 && leads_on(to))
        };
        match blocks.iter().position(is_useful) {
            Some(index) => useful.push(blocks.swap_remove(index)),
            None => return useful,
        }
    }
}

struct Finder<'a> {
    callee: &'a Region,
    facts: &'a Facts,
    effects: Effects,
}

impl Finder<'_> {
    /// `block` as it is inlined, if it is entered at this depth.
    fn inlinable(&mut self, block: &Block, depth: u32) -> Option<InlinableBlock> {
        let mut body = &block.instructions[..];
        let leaves_by = match &block.terminator {
            Terminator::Leave => Some(
                *body
                    .split_off_last()
                    .filter(|last| !last.is_fixed)?
                    .original()
                    .filter(|last| self.can_leave_by(last))?,
            ),
            Terminator::Switch(_) => return None,
            Terminator::Branch { condition: Condition::Of(branch), .. } if self.stack_use(branch) != StackUse::None => {
                return None;
            }
            Terminator::Jump(_) | Terminator::Branch { .. } => None,
        };
        let (instructions, end_depth) = self.with_depths(body, depth)?;
        let mut terminator = block.terminator.clone();
        for edge in terminator.edges_mut() {
            edge.to = edge.block().map_or(edge.to, |id| Destination::Code(self.callee.blocks[id].origin.addr));
        }
        let (origin, end) = (
            at_depth(block.origin.addr, depth),
            at_depth(leaves_by.map_or(block.end.addr, |it| it.insn.addr), end_depth),
        );
        let block = Block { count: block.count, end, ..Block::new(origin, instructions, terminator) };
        let ways_on = || block.direct_exits().map(|exit| exit.0).chain([end.addr]);
        let is_described =
            end_depth == 0 || leaves_by.is_none() && ways_on().all(|addr| self.is_described(addr, end_depth));
        is_described.then_some(InlinableBlock { block, leaves_by, function: self.callee.function })
    }

    fn can_leave_by(&mut self, last: &Encoded) -> bool {
        let isa = self.facts.isa();
        match last.insn.flow {
            Flow::Return => isa.is_plain_return(last.bytes()),
            _ => {
                !self.facts.has_jump_only_targets
                    && isa.can_build(&Synthetic::CallInstead((*last).into()))
                    && self.stack_use(last) == StackUse::None
            }
        }
    }

    /// The instructions with their depths, and the depth after them. There is a slot only while it is needed.
    fn with_depths(&mut self, body: &[Instruction], mut depth: u32) -> Option<(Vec<Instruction>, u32)> {
        let mut instructions = Vec::with_capacity(body.len());
        for instruction in body {
            if let Op::Synthetic(Synthetic::Count { .. }) = instruction.op {
                instructions
                    .push(Instruction { origin: at_depth(instruction.origin.addr, depth), ..instruction.clone() });
                continue;
            }
            let is_plain =
                |it: &&Encoded| it.insn.flow == Flow::Next && !matches!(it.insn.role, Role::Reserves | Role::Commits);
            let (used, addr) = (self.stack_use(instruction.original().filter(is_plain)?), instruction.origin.addr);
            if depth == 0 && used != StackUse::None {
                self.facts.isa().can_build(&Synthetic::ReserveSlot).then_some(())?;
                instructions.push(Instruction::synthetic(Synthetic::ReserveSlot, Origin::at(addr)));
                depth = SLOT;
            }
            (depth == 0 || self.is_described(addr, depth)).then_some(())?;
            instructions.push(Instruction { origin: at_depth(addr, depth), ..instruction.clone() });
            depth = self.depth_after(used, depth)?;
        }
        if let Some(end) = body.last().and_then(Instruction::insn).map(Insn::end).filter(|_| depth == SLOT) {
            self.is_described(end, SLOT).then_some(())?;
            instructions.push(Instruction::synthetic(Synthetic::ReleaseSlot, at_depth(end, SLOT)));
            depth = 0;
        }
        Some((instructions, depth))
    }

    /// None if the instruction may see that the slot is empty. Once the slot is released, the red zone ends that much
    /// higher, so the callee must keep nothing in its last word.
    fn depth_after(&self, used: StackUse, depth: u32) -> Option<u32> {
        let StackUse::Plain { grows, accessed } = used else { return (used == StackUse::None).then_some(depth) };
        let avoids_the_slot =
            accessed.is_empty() || accessed.end <= (depth - SLOT).into() || accessed.start >= depth.into();
        let is_protected = accessed.start >= i64::from(SLOT) - i64::from(self.facts.isa().conventions().red_zone);
        let depth = u32::try_from(i64::from(depth).checked_add(grows)?).ok()?;
        (avoids_the_slot && is_protected && (SLOT..=DEEPEST).contains(&depth)).then_some(depth)
    }

    /// Whether the unwind rows at `addr` describe a frame of this depth. Compilers may leave them wrong between calls.
    fn is_described(&self, addr: Addr, depth: u32) -> bool {
        self.callee.frame_size_at(addr) == Some(depth)
    }

    fn stack_use(&mut self, encoded: &Encoded) -> StackUse {
        stack_use(self.facts.isa(), encoded, &mut self.effects)
    }
}

fn at_depth(addr: Addr, depth: u32) -> Origin {
    Origin { addr, frame: FrameState { depth, ..FrameState::default() } }
}
