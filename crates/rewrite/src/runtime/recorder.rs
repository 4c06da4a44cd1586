//! The hash table of indirect calls, and the routine that fills it.

use hotfold_base::{Addr, Span};
use hotfold_isa::routine::Condition::{Below, Equal};
use hotfold_isa::routine::{Step, Var};
use hotfold_records::counts::{ELSEWHERE, SLOT_SIZE};

use super::script::Script;

/// A call that finds this many slots taken by others goes unrecorded, which costs the function order a hint.
const PROBES: u64 = 8;
/// Once a pair of site and target has this many calls, the routine asks for a pause after each.
const ENOUGH: i64 = 256;

pub(super) struct CallTable {
    hash_bits: u8,
    image: Span,
    atomic: bool,
}

impl CallTable {
    pub fn new(call_sites: usize, image: Span, atomic: bool) -> Self {
        // Few sites ever run, but one that does may have hundreds of targets.
        let hash_bits = (call_sites.max(1).ilog2() as u8 + 3).clamp(11, 17);
        Self { hash_bits, image, atomic }
    }

    pub fn slots(&self) -> u64 {
        (1 << self.hash_bits) + PROBES
    }

    /// Its last comparison finds its operands equal if the site should pause.
    pub fn recorder(&self, table: Addr) -> Vec<Step> {
        const GOLDEN_RATIO: i64 = 0x9e37_79b9_7f4a_7c15_u64 as i64;
        let [key, slot, seen, ..] = Var::ARGS;
        let mut script = Script::default();
        let [inside, claim, hit, pause, done] = std::array::from_fn(|_| script.label());
        // `key` comes in as the site and `slot` as the target. A target in another file has no lasting address.
        script.subtract(slot, self.image.start);
        script.goto_if(slot, Below, self.image.len().min(ELSEWHERE.into()) as i64, inside);
        script.set(slot, i64::from(ELSEWHERE));
        script.mark(inside);
        script.steps.push(Step::ShiftLeft(slot, 32));
        script.add(key, slot);
        script.set(slot, key);
        script.steps.push(Step::Multiply(slot, GOLDEN_RATIO.into()));
        script
            .steps
            .extend([Step::ShiftRight(slot, 64 - self.hash_bits), Step::ShiftLeft(slot, SLOT_SIZE.ilog2() as u8)]);
        script.add(slot, table);
        for _ in 0..PROBES {
            script.load(seen, slot, 0);
            script.goto_if(seen, Equal, key, hit);
            script.goto_if(seen, Equal, 0, claim);
            script.add(slot, SLOT_SIZE as i64);
        }
        script.goto(pause);
        script.mark(claim);
        script.store(key, slot, 0);
        script.mark(hit);
        script.steps.push(Step::Increment { base: slot, offset: 8, atomic: self.atomic });
        script.load(seen, slot, 8);
        script.goto_if(seen, Below, ENOUGH, done);
        script.mark(pause);
        script.set(seen, ENOUGH);
        script.mark(done);
        script.steps.push(Step::Compare(seen, ENOUGH.into()));
        script.steps
    }
}
