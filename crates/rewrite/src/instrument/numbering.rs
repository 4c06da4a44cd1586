//! The indices of the counters that are needed before their functions are assembled, and which of those are hot.

use std::cmp::Reverse;

use hotfold_isa::CounterStyle;
use hotfold_program::FunctionId;
use hotfold_records::counts::COUNTER_SIZE;
use rustc_hash::{FxHashMap, FxHashSet};

const MOST_SHARDED: usize = 1 << 15;

/// The counters of these functions come first. Those of any other are numbered from zero, until it is placed.
#[derive(Default)]
pub(super) struct Numbering {
    pub functions: Vec<FunctionId>,
    first: FxHashMap<FunctionId, u32>,
    /// In the order in which they will lie.
    pub hot: Vec<u32>,
    sharded: FxHashSet<u32>,
    pub is_sharded: bool,
}

impl Numbering {
    /// What the shards take at most.
    pub const MOST_BYTES: u64 = MOST_SHARDED as u64 * CounterStyle::SHARDS * COUNTER_SIZE;

    /// `weights` say how often each counter of some functions is expected to run.
    pub fn new(mut weights: Vec<(FunctionId, Vec<u64>)>, is_sharded: bool) -> Self {
        weights.sort_unstable_by_key(|function| function.0);
        let (mut first, mut all) = (FxHashMap::default(), Vec::<u64>::new());
        for (id, own) in &weights {
            first.insert(*id, all.len() as u32);
            all.extend(own);
        }
        let weight = |index: u32| all[index as usize];
        let mut hot: Vec<_> = (0..all.len() as u32).filter(|&index| weight(index) > 0).collect();
        if is_sharded {
            hot.sort_by_key(|&index| Reverse(weight(index)));
            hot.truncate(MOST_SHARDED);
        }
        // Counters of like weight share cache lines, and among those a function's stay together.
        hot.sort_unstable_by_key(|&index| (Reverse(weight(index).ilog(16)), index));
        let sharded = hot.iter().copied().filter(|_| is_sharded).collect();
        let functions = weights.into_iter().map(|function| function.0).collect();
        Self { functions, first, is_sharded: is_sharded && !hot.is_empty(), hot, sharded }
    }

    pub fn first(&self, function: FunctionId) -> Option<u32> {
        self.first.get(&function).copied()
    }

    pub fn shards(&self, index: u32) -> bool {
        self.sharded.contains(&index)
    }
}
