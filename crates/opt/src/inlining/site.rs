//! The blocks that replace one call or tail call, and whether they are worth their size.

use hotfold_base::Addr;
use hotfold_ir::{Block, BlockId, Destination, Edge, FrameState, Instruction, Origin, Region, SLOT, Terminator};
use hotfold_isa::{Encoded, Flow, Insn, Synthetic};

use super::callees::InlinableBlock;
use crate::context::Context;
use crate::tuning::{Limit, TUNING};

/// The size of the call that is replaced, and a guess at the jump back from a side exit.
pub(super) const CALL_SIZE: f64 = 5.0;
pub(super) const JUMP_SIZE: f64 = 2.0;
/// Ends a chain of functions that only jump on, which takes no bytes.
const MOST_BLOCKS: usize = 64;

/// Offers each call of this flow to `replace`, with its count. Where that builds something better and returns its first
/// block, the call's block is split around it.
pub(crate) fn replace_calls(
    region: &mut Region,
    context: &Context,
    flow: Flow,
    replace: impl Fn(&mut Site, &Encoded, u64) -> Option<BlockId>,
) {
    for id in region.block_ids() {
        // From the last to the first, so that no instruction is moved twice.
        for index in (0..region.blocks[id].instructions.len()).rev() {
            let (count, instruction) = (region.blocks[id].count, &region.blocks[id].instructions[index]);
            let call = instruction.original().filter(|call| call.insn.flow == flow && !instruction.is_fixed);
            let Some(call) = call.filter(|call| context.allows(call.insn.addr)).copied() else { continue };
            let is_unique = instruction.is_unique;
            let rest =
                region.add(Block { count, ..Block::new(Origin::at(call.insn.end()), Vec::new(), Terminator::Leave) });
            let caller = Some(Caller { call: call.insn, is_unique, rest });
            match replace(&mut Site { caller, ..Site::of_tail_call(region, context) }, &call, count) {
                Some(first) => split(region, (id, index), first, rest),
                None => region.blocks.truncate(rest.index()),
            }
        }
    }
}

/// Takes the call at `index` out of its block, which then leads to `first`. What followed the call goes to `rest`.
fn split(region: &mut Region, (id, index): (BlockId, usize), first: BlockId, rest: BlockId) {
    let block = &mut region.blocks[id];
    let instructions = block.instructions.split_off(index + 1);
    let call = block.instructions.remove(index).origin;
    let terminator = std::mem::replace(&mut block.terminator, Terminator::Jump(Edge::to_block(first, block.count)));
    let end = std::mem::replace(&mut block.end, call);
    let rest = &mut region.blocks[rest];
    (rest.instructions, rest.terminator, rest.end) = (instructions, terminator, end);
}

/// What some new code costs in bytes, and what it saves in jumps, calls and returns.
#[derive(Clone, Copy, Default)]
pub(super) struct Account {
    pub size: f64,
    pub saved: f64,
    /// Whether a block was left out that another [`Limit`] might let in.
    is_limited: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub call: Insn,
    pub is_unique: bool,
    /// The block that follows the call.
    rest: BlockId,
}

pub(crate) struct Site<'a> {
    pub(super) region: &'a mut Region,
    pub(super) context: &'a Context<'a>,
    /// None for a tail call, which has no caller to be inlined in.
    pub(super) caller: Option<Caller>,
    pub(super) account: Account,
    /// How many promotions the code in hand lies behind. Functions can tail-call each other in a ring.
    pub(super) nesting: u8,
    /// The blocks that stand for addresses of the callee.
    inlined: Vec<BlockId>,
    limit: Limit,
}

impl<'a> Site<'a> {
    pub fn of_tail_call(region: &'a mut Region, context: &'a Context<'a>) -> Self {
        let (inlined, limit, account) = Default::default();
        Self { region, context, caller: None, account, nesting: 0, inlined, limit }
    }

    /// The first of the inlined blocks of `callee`, under the most profitable limit, if any pays.
    pub fn inline(&mut self, callee: Addr, count: u64) -> Option<BlockId> {
        let entry = self.context.callees.get(&callee).filter(|entry| entry.block.origin.frame.depth == 0)?;
        let call = self.caller.filter(|_| self.context.controls.is_enabled("inline-calls"))?.call;
        let under = |limit| {
            move |site: &mut Self| {
                site.limit = limit;
                site.copy(entry, count as f64 / entry.block.count.max(1) as f64)
            }
        };
        let may_have_frame = self.context.goal.may_afford_a_frame(count) && self.has_room_for_a_frame(&call);
        let is_allowed = |limit: &Limit| (may_have_frame || !limit.with_frame) && fits(entry, *limit, 0.0);
        let (mut limits, mut best) = (TUNING.inline_limits.into_iter().filter(is_allowed).peekable(), None);
        while let Some(limit) = limits.next() {
            let blocks = self.region.blocks.len();
            let (first, account) = self.apart(under(limit));
            let better = self.profit(account).filter(|&profit| best.is_none_or(|(most, _)| profit > most));
            let is_last = !account.is_limited || limits.peek().is_none();
            if is_last && better.is_some() {
                self.charge(account);
                return Some(first);
            }
            self.region.blocks.truncate(blocks);
            best = better.map(|profit| (profit, limit)).or(best);
            if is_last {
                break;
            }
        }
        self.if_worthwhile(under(best?.1))
    }

    /// A landing pad would need the callee's frame to be unwound first.
    fn has_room_for_a_frame(&self, call: &Insn) -> bool {
        let catches = |addr| self.region.catches_at(addr);
        self.region.frame_size_at(call.addr).is_some() && !catches(call.addr) && !catches(call.end().offset(-1))
    }

    /// Builds something on an account of its own.
    fn apart(&mut self, build: impl FnOnce(&mut Self) -> BlockId) -> (BlockId, Account) {
        // What was inlined for another target may be taken back, and so is not shared.
        let outer = (std::mem::take(&mut self.inlined), std::mem::take(&mut self.account), self.limit);
        let built = (build(self), self.account);
        (self.inlined, self.account, self.limit) = outer;
        built
    }

    /// None if it does not pay for itself.
    fn profit(&self, Account { size, saved, .. }: Account) -> Option<f64> {
        let price = self.context.goal.inline_price();
        Some(saved - price * (size - CALL_SIZE)).filter(|&profit| saved > 0.0 && profit >= 0.0)
    }

    /// Builds something, and takes it back unless it pays for itself.
    pub(super) fn if_worthwhile(&mut self, build: impl FnOnce(&mut Self) -> BlockId) -> Option<BlockId> {
        let blocks = self.region.blocks.len();
        let (first, account) = self.apart(build);
        if self.profit(account).is_none() {
            self.region.blocks.truncate(blocks);
            return None;
        }
        self.charge(account);
        Some(first)
    }

    fn charge(&mut self, account: Account) {
        self.account.size += account.size;
        self.account.saved += account.saved;
    }

    pub(super) fn add(&mut self, block: Block) -> BlockId {
        self.account.size += f64::from(block.size());
        self.region.add(block)
    }

    /// The state at the callee's `addr`, while the call is yet to be made.
    pub(super) fn in_callee(&self, addr: Addr, depth: u32) -> Origin {
        Origin {
            addr,
            frame: FrameState { inlined_at: self.caller.map(|caller| caller.call.addr), depth, deferred: None },
        }
    }

    /// Goes on after the call.
    fn back(&self, count: u64) -> Terminator {
        self.caller.map_or(Terminator::Leave, |caller| Terminator::Jump(Edge::to_block(caller.rest, count)))
    }

    /// A block with one instruction that makes the call after all.
    pub(super) fn calling(&mut self, call: Instruction, count: u64) -> BlockId {
        let (origin, end) = (call.origin, self.caller.map_or(call.origin, |caller| Origin::at(caller.call.end())));
        self.add(Block { count, end, ..Block::new(origin, vec![call], self.back(count)) })
    }

    /// A block that calls the callee's code at `target`.
    pub(super) fn side_exit(&mut self, target: Addr, depth: u32, count: u64) -> BlockId {
        if self.skips_a_stub(target, count) {
            self.account.saved += count as f64;
        }
        let call =
            if depth == 0 { Synthetic::Call(target) } else { Synthetic::CallIntoFrame { target, slot: depth - SLOT } };
        self.calling(Instruction::synthetic(call, self.in_callee(target, depth)), count)
    }

    /// Whether a later pass will save these calls to `addr` the jump of an import stub.
    fn skips_a_stub(&self, addr: Addr, count: u64) -> bool {
        !self.context.facts.has_jump_only_targets && self.context.bypassed_slot(addr, count).is_some()
    }

    /// Copies a block of a callee and those that it leads to. `scale` turns the callee's counts into this site's.
    fn copy(&mut self, source: &InlinableBlock, scale: f64) -> BlockId {
        let scaled = |count: u64| (count as f64 * scale) as u64;
        let (count, mut block) = (scaled(source.block.count), source.block.clone());
        let origins = block.instructions.iter_mut().map(|it| &mut it.origin).chain([&mut block.origin, &mut block.end]);
        origins.for_each(|origin| *origin = self.in_callee(origin.addr, origin.frame.depth));
        let id = self.add(Block { count, ..block });
        self.inlined.push(id);

        self.region.blocks[id].terminator = match source.leaves_by {
            Some(last) if last.insn.flow == Flow::Return => {
                self.account.saved += 2.0 * count as f64;
                self.back(count)
            }
            Some(jump) => {
                self.account.saved += count as f64;
                let next = self.promote(&jump, count).unwrap_or_else(|| self.unpromoted(&jump, count));
                Terminator::Jump(Edge::to_block(next, count))
            }
            None => {
                let mut terminator = source.block.terminator.clone();
                let mut edges: Vec<_> = terminator.edges_mut().collect();
                edges.sort_by_key(|edge| std::cmp::Reverse(edge.count));
                for edge in edges {
                    let (Destination::Code(to), count) = (edge.to, scaled(edge.count)) else { continue };
                    *edge = Edge::to_block(self.follow(source, to, count, scale), count);
                }
                terminator
            }
        };
        id
    }

    /// The block for the address that an edge of `from` leads to.
    fn follow(&mut self, from: &InlinableBlock, to: Addr, count: u64, scale: f64) -> BlockId {
        let depth = from.block.end.frame.depth;
        let is_tail_call = !from.function.contains(to) && depth == 0;
        let is_the_same = |block: &Block| (block.origin.addr, block.origin.frame.depth) == (to, depth);
        let known = self.inlined.iter().copied().find(|&id| is_the_same(&self.region.blocks[id]));
        let is_wanted = |it: &&InlinableBlock| known.is_none() && count > 0 && is_the_same(&it.block);
        let wanted = self.context.callees.get(&to).filter(is_wanted).filter(|_| self.inlined.len() < MOST_BLOCKS);
        let fitting = wanted.filter(|it| fits(it, self.limit, self.account.size));
        self.account.is_limited |= wanted.is_some() && fitting.is_none();
        let id = match (known, fitting) {
            (Some(id), _) => id,
            (None, Some(next)) if is_tail_call => self.copy(next, count as f64 / next.block.count.max(1) as f64),
            (None, Some(next)) => self.copy(next, scale),
            (None, None) => {
                let id = self.side_exit(to, depth, 0);
                self.account.size += JUMP_SIZE;
                self.inlined.push(id);
                id
            }
        };
        if self.region.blocks[id].instructions.first().is_some_and(|first| first.callee().is_some()) {
            // The way back from a call that is off the main path takes a jump, and a call into a frame two more.
            let jumps = match depth {
                0 if self.skips_a_stub(to, count) => -1.0,
                0 if is_tail_call => 0.0,
                0 => 1.0,
                _ => 3.0,
            };
            self.account.saved -= count as f64 * jumps;
            let exit = &mut self.region.blocks[id];
            exit.count = exit.count.saturating_add(count);
            exit.terminator.edges_mut().for_each(|edge| edge.count = edge.count.saturating_add(count));
        }
        self.account.saved += if is_tail_call { count as f64 } else { 0.0 };
        id
    }
}

/// Whether `block` is within `limit`, after code of this size.
fn fits(block: &InlinableBlock, limit: Limit, size: f64) -> bool {
    (limit.with_frame || !block.has_frame()) && size + f64::from(block.block.size()) <= f64::from(limit.size)
}
