//! The code that replaces one call or tail call, and whether it is worth its size.

use hotfold_base::Addr;
use hotfold_isa::{Flow, Insn};

use super::Inliner;
use super::leaves::Leaf;
use crate::draft::{Callee, Destination, Draft, End, Link, Node, NodeId, Step};
use crate::emit::bytes_of;
use crate::tuning::{Limit, TUNING};

/// The size of the call that is replaced, and a guess at the jump that follows one which was put off.
const CALL_SIZE: f64 = 5.0;
const JUMP_SIZE: f64 = 2.0;
/// The most targets that are tested for.
const MOST_GUARDS: usize = 3;
const MOST_NESTING: u8 = 2;
/// Ends a chain of functions that only jump on, which takes no bytes.
const MOST_NODES: usize = 64;

/// Says whether a frame can be inlined at a call.
pub(super) type HasRoom<'h> = &'h dyn Fn(&Insn) -> bool;

/// What some new code costs in bytes, and what it saves in jumps, calls and returns.
#[derive(Clone, Copy, Default)]
struct Account {
    size: f64,
    saved: f64,
    /// Whether a block was left out that another [`Limit`] might let in.
    is_limited: bool,
}

pub(super) struct Site<'s, 'b> {
    inliner: &'s Inliner<'s>,
    draft: &'s mut Draft<'b>,
    /// The call, and the node that follows it. None for a tail call, which has no caller to be inlined in.
    call: Option<(Insn, NodeId)>,
    has_room: HasRoom<'s>,
    /// The nodes that stand for addresses of the callee.
    inlined: Vec<NodeId>,
    limit: Limit,
    account: Account,
    /// How many guards the code in hand lies behind. Functions can tail-call each other in a ring.
    nesting: u8,
}

impl<'s, 'b> Site<'s, 'b> {
    pub fn new(
        inliner: &'s Inliner<'s>,
        draft: &'s mut Draft<'b>,
        call: Option<(Insn, NodeId)>,
        has_room: HasRoom<'s>,
    ) -> Self {
        let (inlined, limit, account) = Default::default();
        Self { inliner, draft, call, has_room, inlined, limit, account, nesting: 0 }
    }

    /// The first node of something better than `call`, if there is anything.
    pub fn call(&mut self, call: &Insn, count: u64) -> Option<NodeId> {
        match call.flow {
            Flow::Call if self.inliner.slot_of(call.target).is_some() => {
                self.if_worthwhile(|site| site.put_off(call.target, count))
            }
            Flow::Call => self.inline(call.target, count),
            _ => self.guards(call, count),
        }
    }

    /// Builds something on an account of its own.
    fn apart(&mut self, build: impl FnOnce(&mut Self) -> NodeId) -> (NodeId, Account) {
        // What was inlined for another target may be taken back, and so is not shared.
        let outer = (std::mem::take(&mut self.inlined), std::mem::take(&mut self.account), self.limit);
        let built = (build(self), self.account);
        (self.inlined, self.account, self.limit) = outer;
        built
    }

    /// None if it does not pay for itself.
    fn profit(&self, Account { size, saved, .. }: Account) -> Option<f64> {
        Some(saved - self.inliner.price * (size - CALL_SIZE)).filter(|&profit| saved > 0.0 && profit >= 0.0)
    }

    /// Builds something, and takes it back unless it pays for itself.
    fn if_worthwhile(&mut self, build: impl FnOnce(&mut Self) -> NodeId) -> Option<NodeId> {
        let nodes = self.draft.nodes.len();
        let (first, account) = self.apart(build);
        if self.profit(account).is_none() {
            self.draft.nodes.truncate(nodes);
            return None;
        }
        self.charge(account);
        Some(first)
    }

    fn charge(&mut self, account: Account) {
        self.account.size += account.size;
        self.account.saved += account.saved;
    }

    fn inline(&mut self, callee: Addr, count: u64) -> Option<NodeId> {
        let (entry, (call, _)) = self.inliner.leaves.get(&callee).filter(|leaf| leaf.node.depth == 0).zip(self.call)?;
        let under = |limit| {
            move |site: &mut Self| {
                site.limit = limit;
                site.copy(entry, count as f64 / entry.node.count.max(1) as f64)
            }
        };
        let may_have_frame = self.inliner.may_afford_a_frame(count) && (self.has_room)(&call);
        let is_allowed = |limit: &Limit| (may_have_frame || !limit.with_frame) && fits(entry, *limit, 0.0);
        let (mut limits, mut best) = (TUNING.inline_limits.into_iter().filter(is_allowed).peekable(), None);
        while let Some(limit) = limits.next() {
            let nodes = self.draft.nodes.len();
            let (first, account) = self.apart(under(limit));
            let better = self.profit(account).filter(|&profit| best.is_none_or(|(most, _)| profit > most));
            let is_last = !account.is_limited || limits.peek().is_none();
            if is_last && better.is_some() {
                self.charge(account);
                return Some(first);
            }
            self.draft.nodes.truncate(nodes);
            best = better.map(|profit| (profit, limit)).or(best);
            if is_last {
                break;
            }
        }
        self.if_worthwhile(under(best?.1))
    }

    fn add(&mut self, node: Node<'b>) -> NodeId {
        self.account.size += f64::from(node.size());
        self.draft.add(node)
    }

    fn call_addr(&self) -> Option<Addr> {
        self.call.map(|(call, _)| call.addr)
    }

    /// Goes on after the call. `from` stands for that in the node that ends so.
    fn back(&self, from: Addr, count: u64) -> End {
        self.call.map_or(End::Leaves, |(_, rest)| End::onward(Destination::Node(rest), from, count))
    }

    /// A node that makes the call after all, with the callee at `at`.
    fn put_off(&mut self, at: Addr, count: u64) -> NodeId {
        let slot = self.inliner.slot_of(at);
        if slot.is_some() {
            self.account.saved += count as f64;
            self.account.size += f64::from(self.inliner.program.isa.shortcuts().slot_growth());
        }
        self.calling(at, slot.map_or(Callee::Direct, Callee::Slot), count)
    }

    fn calling(&mut self, at: Addr, callee: Callee, count: u64) -> NodeId {
        let end = self.back(self.call.map_or(at, |(call, _)| call.end()), count);
        let depth = if let Callee::Framed(depth) = callee { depth } else { 0 };
        self.add(Node { count, inlined_at: self.call_addr(), depth, ..Node::new(at, [Step::Call(callee)], end) })
    }

    /// Copies a leaf and those that it leads to. `scale` turns the callee's counts into this site's.
    fn copy(&mut self, leaf: &Leaf, scale: f64) -> NodeId {
        let scaled = |count: u64| (count as f64 * scale) as u64;
        let count = scaled(leaf.node.count);
        let id = self.add(Node { count, inlined_at: self.call_addr(), ..leaf.node.clone() });
        self.inlined.push(id);
        let mut end = leaf.node.end;
        match leaf.leaves_by {
            Some(last) if last.flow == Flow::Return => {
                self.account.saved += 2.0 * count as f64;
                end = self.back(last.addr, count);
            }
            Some(jump) => {
                self.account.saved += count as f64;
                let next =
                    self.guards(&jump, count).unwrap_or_else(|| self.calling(jump.addr, Callee::Pointer(jump), count));
                end = End::onward(Destination::Node(next), jump.addr, count);
            }
            None => {
                let mut links: Vec<_> = end.links_mut().collect();
                links.sort_by_key(|link| std::cmp::Reverse(link.count));
                for link in links {
                    let Destination::Code(to) = link.to else { continue };
                    let count = scaled(link.count);
                    *link = Link { to: Destination::Node(self.follow(leaf, to, count, scale)), count };
                }
            }
        }
        self.draft.nodes[id].end = end;
        id
    }

    /// The node for the address that a link of `from` leads to.
    fn follow(&mut self, from: &Leaf, to: Addr, count: u64, scale: f64) -> NodeId {
        let depth = from.node.end_depth;
        let is_tail_call = !from.function.contains(to) && depth == 0;
        let is_the_same = |node: &Node| (node.at, node.depth) == (to, depth);
        let known = self.inlined.iter().copied().find(|&id| is_the_same(&self.draft.nodes[id]));
        let is_wanted = |leaf: &&Leaf| known.is_none() && count > 0 && is_the_same(&leaf.node);
        let wanted = self.inliner.leaves.get(&to).filter(is_wanted).filter(|_| self.inlined.len() < MOST_NODES);
        let fitting = wanted.filter(|leaf| fits(leaf, self.limit, self.account.size));
        self.account.is_limited |= wanted.is_some() && fitting.is_none();
        let id = match (known, fitting) {
            (Some(id), _) => id,
            (None, Some(leaf)) if is_tail_call => self.copy(leaf, count as f64 / leaf.node.count.max(1) as f64),
            (None, Some(leaf)) => self.copy(leaf, scale),
            (None, None) => {
                let id = if depth > 0 { self.calling(to, Callee::Framed(depth), 0) } else { self.put_off(to, 0) };
                self.account.size += JUMP_SIZE;
                self.inlined.push(id);
                id
            }
        };
        let node = &mut self.draft.nodes[id];
        if let [Step::Call(callee)] = node.steps[..] {
            node.count = node.count.saturating_add(count);
            node.end.links_mut().for_each(|link| link.count = link.count.saturating_add(count));
            // The way back from a call that is off the main path takes a jump.
            let jumps = match callee {
                Callee::Slot(_) => -1.0,
                Callee::Framed(_) => 3.0,
                _ if is_tail_call => 0.0,
                _ => 1.0,
            };
            self.account.saved -= count as f64 * jumps;
        }
        self.account.saved += if is_tail_call { count as f64 } else { 0.0 };
        id
    }

    /// Tests for the likely targets of an indirect call or jump, and ends with that call or jump for the others.
    pub fn guards(&mut self, insn: &Insn, count: u64) -> Option<NodeId> {
        let program = self.inliner.program;
        let can_compare = program.isa.shortcuts().can_compare(bytes_of(program, insn), self.call.is_some());
        let targets = self.inliner.targets.get(&insn.addr).filter(|_| can_compare && self.nesting < MOST_NESTING)?;
        let (mut guards, mut left) = (Vec::new(), count);
        for &(expected, share) in targets.iter().take(MOST_GUARDS) {
            let hits = ((count as f64 * share) as u64).min(left);
            if (hits as f64) < left as f64 * TUNING.guard_share {
                break;
            }
            let Some(guard) = self.if_worthwhile(|site| site.guard(insn, expected, hits, left - hits)) else { break };
            guards.push(guard);
            left -= hits;
        }
        let first = *guards.first()?;
        let otherwise = self.unguarded(insn, left);
        for (&guard, next) in guards.iter().zip(guards[1..].iter().copied().chain([otherwise])) {
            if let End::Guard { miss, .. } = &mut self.draft.nodes[guard].end {
                miss.to = Destination::Node(next);
            }
        }
        Some(first)
    }

    /// Where it goes on a miss is left for the caller to set.
    fn guard(&mut self, insn: &Insn, expected: Addr, hits: u64, misses: u64) -> NodeId {
        let miss = Link { to: Destination::Code(insn.addr), count: misses };
        let node = Node::new(insn.addr, [Step::Compare { insn: *insn, expected }], End::Leaves);
        let inlined_at = self.call_addr().filter(|_| !insn.is_call());
        let id = self.add(Node { count: hits + misses, inlined_at, ..node });
        // A pointer leads to the old entry, and so over one more jump.
        self.account.saved += hits as f64 - misses as f64;
        self.account.size += CALL_SIZE + JUMP_SIZE;
        self.nesting += 1;
        let to = match self.call {
            Some(_) => Destination::Node(self.inline(expected, hits).unwrap_or_else(|| self.put_off(expected, hits))),
            None => Destination::Code(expected),
        };
        self.nesting -= 1;
        self.draft.nodes[id].end = End::Guard { hit: Link { to, count: hits }, miss };
        id
    }

    fn unguarded(&mut self, insn: &Insn, count: u64) -> NodeId {
        if self.call.is_some() && !insn.is_call() {
            return self.calling(insn.addr, Callee::Pointer(*insn), count);
        }
        let end = self.back(insn.end(), count);
        self.add(Node { count, ..Node::new(insn.addr, [Step::Copy(vec![*insn].into())], end) })
    }
}

/// Whether `leaf` is within `limit`, after code of this size.
fn fits(leaf: &Leaf, limit: Limit, size: f64) -> bool {
    (limit.with_frame || !leaf.has_frame()) && size + f64::from(leaf.node.size()) <= f64::from(limit.size)
}
