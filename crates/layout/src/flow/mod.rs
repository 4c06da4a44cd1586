//! Flow inference: counts for every block and edge of a function, from counts that are partial or do not add up.
//!
//! The result is the flow that is cheapest to reach from the measured counts. Changing a measured count is dear;
//! giving flow to an edge of unknown count is cheap, and the cheaper the likelier that edge is.

mod network;

use network::{Arc, Network};

/// The cost of changing a measured count by one. Profiles miss executions more often than they invent them.
const RAISE_COST: i64 = 1000;
const LOWER_COST: i64 = 2000;
/// Something that was seen never to run is a little more credible than any other count.
const RAISE_ZERO_COST: i64 = 1100;
/// The cost of one execution of an unknown edge, for each halving of its likelihood, and at most.
const COST_PER_HALVING: f32 = 8.0;
const MAX_UNKNOWN_COST: f32 = 200.0;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FlowBlock {
    /// `None` where nothing was measured.
    pub count: Option<u64>,
    /// Control may come from outside the graph, as at a function's entry or a landing pad.
    pub is_entry: bool,
    /// Control may leave the graph. A block without successors is an exit anyway.
    pub is_exit: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FlowEdge {
    pub from: u32,
    pub to: u32,
    /// `None` where nothing was measured.
    pub count: Option<u64>,
    /// The share of its source's executions that this edge is expected to take, from 0 to 1.
    pub likelihood: f32,
}

/// Counts in the order of the input. At each block, what flows in flows out, entries and exits aside.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flow {
    pub blocks: Vec<u64>,
    pub edges: Vec<u64>,
}

/// Completes and reconciles the counts. Those that already form a flow come back unchanged.
///
/// # Panics
/// If an edge names a block that does not exist.
pub fn infer_flow(blocks: &[FlowBlock], edges: &[FlowEdge]) -> Flow {
    // Each block is an arc, from a node where its predecessors arrive to one from which its successors leave.
    let (arrival, departure) = (|block: u32| 2 * block, |block: u32| 2 * block + 1);
    let outside = arrival(blocks.len() as u32);
    let mut arcs: Vec<_> = (0..).zip(blocks).map(|(i, block)| arc(arrival(i), departure(i), block.count, 0)).collect();
    let mut has_successor = vec![false; blocks.len()];
    for edge in edges {
        has_successor[edge.from as usize] = true;
        arcs.push(arc(departure(edge.from), arrival(edge.to), edge.count, unknown_cost(edge.likelihood)));
    }
    for ((index, block), has_successor) in (0..).zip(blocks).zip(has_successor) {
        arcs.extend(block.is_entry.then(|| arc(outside, arrival(index), None, 1)));
        arcs.extend((block.is_exit || !has_successor).then(|| arc(departure(index), outside, None, 1)));
    }

    let mut network = Network::new(outside as usize + 1, arcs);
    network.balance();
    network.join_islands(outside);
    let mut flows = network.flows();
    Flow { blocks: flows.by_ref().take(blocks.len()).collect(), edges: flows.take(edges.len()).collect() }
}

fn arc(from: u32, to: u32, count: Option<u64>, unknown_cost: i64) -> Arc {
    let raise = match count {
        None => unknown_cost,
        Some(0) => RAISE_ZERO_COST,
        Some(_) => RAISE_COST,
    };
    Arc { from, to, measured: count.unwrap_or(0), raise, lower: LOWER_COST }
}

fn unknown_cost(likelihood: f32) -> i64 {
    1 + (-likelihood.min(1.0).log2() * COST_PER_HALVING).min(MAX_UNKNOWN_COST) as i64
}
