//! Function order, by cache-directed sort.
//!
//! Two chains of functions are joined when that shortens the calls between them by more than it dilutes the denser
//! chain, whose cache lines and pages then hold colder code.

use crate::chains::{Chain, Chains};
use crate::greedy::{Objective, merge_chains};
use crate::{Call, Node};

/// The modelled cache: its number of entries (a power of two), and their size in bytes.
const CACHE_ENTRIES: i32 = 16;
const CACHE_ENTRY_SIZE: f64 = 2048.0;
/// What a saved miss is worth, against a gain in call distance.
const MISS_WEIGHT: f64 = 0.25;
/// Stands in for a distance of zero bytes.
const MIN_DISTANCE: f64 = 0.1;
const MAX_CHAIN_FUNCTIONS: usize = 128;

/// Returns the indices of `nodes`, in the order in which to lay the functions out. Cold ones come last.
///
/// # Panics
/// If a call names a node that does not exist.
pub fn order_functions(nodes: &[Node], calls: &[Call]) -> Vec<u32> {
    let useful = || (0..).zip(calls).filter(|(_, call)| call.count > 0 && call.caller != call.callee);
    let counts = raised_counts(nodes, useful().map(|(_, call)| call));
    let hot_sizes = nodes.iter().zip(&counts).filter(|&(_, &count)| count > 0.0).map(|(node, _)| f64::from(node.size));
    let mut model = CacheModel {
        calls,
        chains: Chains::new(nodes, &counts),
        total_count: counts.iter().sum(),
        unordered_closeness: closeness(hot_sizes.sum()),
    };
    merge_chains(&mut model, nodes.len(), useful().map(|(index, call)| (index, [call.caller, call.callee])));
    model.chains.by_density().iter().flat_map(|chain| &chain.nodes).copied().collect()
}

/// Each function's count, raised to the calls that it makes and to those that it receives.
fn raised_counts<'a>(nodes: &[Node], calls: impl Iterator<Item = &'a Call>) -> Vec<f64> {
    let mut totals = vec![(0.0, 0.0); nodes.len()];
    for call in calls {
        totals[call.caller as usize].0 += call.count as f64;
        totals[call.callee as usize].1 += call.count as f64;
    }
    nodes.iter().zip(totals).map(|(node, (made, received))| (node.count as f64).max(made).max(received)).collect()
}

/// The distance to the power of -1/4. Square roots are exactly rounded on every host, as `powf` is not.
fn closeness(distance: f64) -> f64 {
    distance.max(MIN_DISTANCE).sqrt().sqrt().recip()
}

struct CacheModel<'a> {
    calls: &'a [Call],
    chains: Chains,
    total_count: f64,
    /// The closeness of a call across all hot code.
    unordered_closeness: f64,
}

impl CacheModel<'_> {
    /// How many of `count` executions, spread over `size` bytes, find their cache entry evicted.
    fn misses(&self, count: f64, size: i64) -> f64 {
        let other_entry = (1.0 - count / size as f64 * CACHE_ENTRY_SIZE / self.total_count).max(0.0);
        (0..CACHE_ENTRIES.ilog2()).fold(other_entry, |chance, _| chance * chance) * count
    }

    fn misses_saved(&self, a: &Chain, b: &Chain) -> f64 {
        self.misses(a.count, a.size) + self.misses(b.count, b.size) - self.misses(a.count + b.count, a.size + b.size)
    }

    /// What the calls between two chains gain when the chain `front` comes right before the other.
    fn distance_gain(&self, front: u32, arcs: &[u32]) -> f64 {
        let front_size = self.chains.get(front).size;
        let address = |node, offset: u32| {
            let place = self.chains.place(node);
            (place.start + i64::from(offset)).min(place.end) + if place.chain == front { 0 } else { front_size }
        };
        let gain = |call: &Call| {
            let distance = address(call.caller, call.offset).abs_diff(address(call.callee, 0));
            call.count as f64 * (closeness(distance as f64) - self.unordered_closeness)
        };
        arcs.iter().map(|&arc| gain(&self.calls[arc as usize])).sum()
    }
}

impl Objective for CacheModel<'_> {
    /// The front chain, then the back one.
    type Merge = [u32; 2];

    fn best_merge(&mut self, a: u32, b: u32, arcs: &[u32]) -> Option<(f64, [u32; 2])> {
        let (first, second) = (self.chains.get(a), self.chains.get(b));
        if first.nodes.len() + second.nodes.len() > MAX_CHAIN_FUNCTIONS {
            return None;
        }
        let (forward, backward) = (self.distance_gain(a, arcs), self.distance_gain(b, arcs));
        let gain = forward.max(backward) + MISS_WEIGHT * self.misses_saved(first, second);
        // Short chains go first, while they can still get next to their partners.
        Some((gain / first.size.min(second.size) as f64, if forward >= backward { [a, b] } else { [b, a] }))
    }

    fn merge(&mut self, pair: [u32; 2], kept: u32, _arcs: &[u32]) {
        let order = pair.map(|chain| &self.chains.get(chain).nodes[..]).concat();
        self.chains.rearrange(pair, kept, &order);
    }
}
