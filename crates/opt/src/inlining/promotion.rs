//! The tests for the likely targets of one indirect call or jump. A test often pays only by what is inlined behind it.

use hotfold_base::Addr;
use hotfold_ir::{Block, BlockId, Condition, Destination, Edge, Instruction, Origin, Terminator};
use hotfold_isa::{Comparison, Encoded, Synthetic, Target};

use super::site::{CALL_SIZE, JUMP_SIZE, Site};
use crate::tuning::TUNING;

/// The most targets that one call is tested for.
const MOST_TARGETS: usize = 3;
const MOST_NESTING: u8 = 2;

impl Site<'_> {
    /// The first of the tests, which end with `transfer` itself for any other target. None if no test pays.
    pub fn promote(&mut self, transfer: &Encoded, count: u64) -> Option<BlockId> {
        let facts = self.context.facts;
        let is_allowed = !facts.flags_cross_pointers
            && self.nesting < MOST_NESTING
            && self.context.controls.is_enabled("promote-calls");
        let targets = facts.call_targets.get(&transfer.insn.addr).filter(|_| is_allowed)?;
        let (mut tests, mut left) = (Vec::new(), count);
        for &(target, share) in targets.iter().take(MOST_TARGETS) {
            let (hits, compare) = (((count as f64 * share) as u64).min(left), self.comparison(transfer, target));
            if (hits as f64) < left as f64 * TUNING.promotion_share || !self.context.isa().can_build(&compare) {
                break;
            }
            let compare = Instruction::synthetic(compare, self.origin_of(transfer));
            let Some(test) = self.if_worthwhile(|site| site.test(compare, target, hits, left - hits)) else { break };
            tests.push(test);
            left -= hits;
        }
        let first = *tests.first()?;
        let otherwise = self.unpromoted(transfer, left);
        for (&test, miss) in tests.iter().zip(tests[1..].iter().copied().chain([otherwise])) {
            if let Terminator::Branch { next, .. } = &mut self.region.blocks[test].terminator {
                next.to = Destination::Block(miss);
            }
        }
        Some(first)
    }

    /// A block that does what `transfer` does. The jump that ends an inlined callee becomes the call that was not made.
    pub(super) fn unpromoted(&mut self, transfer: &Encoded, count: u64) -> BlockId {
        let instruction = match self.caller {
            Some(_) if !transfer.insn.is_call() => {
                Instruction::synthetic(Synthetic::CallInstead((*transfer).into()), self.origin_of(transfer))
            }
            caller => Instruction { is_unique: caller.is_some_and(|it| it.is_unique), ..Instruction::copy(*transfer) },
        };
        self.calling(instruction, count)
    }

    fn origin_of(&self, transfer: &Encoded) -> Origin {
        if transfer.insn.is_call() { Origin::at(transfer.insn.addr) } else { self.in_callee(transfer.insn.addr, 0) }
    }

    fn comparison(&self, transfer: &Encoded, target: Addr) -> Synthetic {
        let facts = self.context.facts;
        Synthetic::Compare(Box::new(Comparison {
            transfer: *transfer,
            expected: if facts.moved_pointers.contains(&target) { Target::Code(target) } else { Target::Fixed(target) },
            is_loaded_as_linked: facts.is_loaded_as_linked,
            precedes_call: self.caller.is_some(),
            spare: None,
        }))
    }

    /// Where the block goes on a miss is left for the caller to set.
    fn test(&mut self, compare: Instruction, target: Addr, hits: u64, misses: u64) -> BlockId {
        let origin = compare.origin;
        let id = self.add(Block { count: hits + misses, ..Block::new(origin, vec![compare], Terminator::Leave) });
        // A pointer leads to the old entry, and so over one more jump.
        self.account.saved += hits as f64 - misses as f64;
        self.account.size += CALL_SIZE + JUMP_SIZE;
        self.nesting += 1;
        let taken = match self.caller {
            Some(_) => {
                Edge::to_block(self.inline(target, hits).unwrap_or_else(|| self.side_exit(target, 0, hits)), hits)
            }
            None => Edge::to_code(target, hits),
        };
        self.nesting -= 1;
        let next = Edge::to_code(origin.addr, misses);
        self.region.blocks[id].terminator = Terminator::Branch { condition: Condition::Equal, taken, next };
        id
    }
}
