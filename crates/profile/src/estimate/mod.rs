//! Execution counts, estimated from plain samples.
//!
//! 1. Each sampled function's flow is fitted to its samples, with static guesses at its branches as the prior.
//! 2. What those fits show is shared: between branches that look alike, and from each callee to its callers. Then
//!    the fits are made again.
//! 3. A function without samples is not cold if others call it. It gets their calls, and the flow of its prior.
//!
//! Flows are in samples per unit of cost until the end, where they become counts.
//!
//! Cost: two fits for each sampled function, in parallel. A wrong estimate costs speed, never correctness.

mod graph;
mod idioms;
mod likelihood;
mod loops;
mod thinness;

use std::collections::BTreeMap;

use hotfold_layout::{Estimate, expected_flow, fit_samples};
use hotfold_program::{FunctionId, Program};
use hotfold_records::Tallied;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use graph::Graph;
pub use thinness::Thinness;

/// The share of an unsampled callee's cost that counts against the block which calls it, and the most cost that does.
const UNSAMPLED_CALLEE_SHARE: f32 = 0.3;
const MAX_CALLEE_COST: f32 = 100.0;
/// As evidence about its callers, a callee's samples are worth at most this many.
const CALLEE_TRUST: f32 = 2.0;
/// A block or function with less flow than this is left where it is.
const MIN_FLOW: f64 = 3e-4;
/// About the number of plain instructions between two samples. It gives the counts their usual order of magnitude.
const COUNTS_PER_FLOW: f64 = 2e5;

struct Fitted {
    graph: Graph,
    flow: Estimate,
}

/// Takes tallies of samples, with the shapes that `program` gives. The result is in no particular order.
pub(crate) fn estimate(program: &Program, sampled: Vec<Tallied>) -> Vec<Tallied> {
    let mut graphs: Vec<_> = sampled.into_par_iter().filter_map(|function| Graph::sampled(program, function)).collect();
    charge_for_unsampled_callees(program, &mut graphs);
    let fit = |graph: Graph| Fitted { flow: fit_samples(&graph.blocks, &graph.edges), graph };
    let mut functions: Vec<_> = graphs.into_par_iter().map(fit).collect();

    let evidence = functions.iter().flat_map(|function| function.graph.evidence(&function.flow));
    let mut changes = idioms::learn(evidence.collect()).into_iter();
    functions.iter_mut().for_each(|function| function.graph.revise(&mut changes));
    observe_callees(&mut functions);
    let mut functions: Vec<_> = functions.into_par_iter().map(|function| fit(function.graph)).collect();

    functions.iter_mut().for_each(|function| function.flow.scale(function.graph.damping));
    add_unsampled_callees(program, &mut functions);
    let count = |flow: f64| if flow < MIN_FLOW { 0 } else { (flow * COUNTS_PER_FLOW) as u64 };
    functions.into_par_iter().map(|Fitted { graph, flow }| graph.into_counts(&flow, count)).collect()
}

/// Lowers the estimate for blocks that call unsampled functions: had they run often, the callees would have samples.
fn charge_for_unsampled_callees(program: &Program, graphs: &mut [Graph]) {
    let sampled: FxHashSet<_> = graphs.iter().map(|graph| graph.id).collect();
    let callees = graphs.iter().flat_map(|graph| &graph.calls).map(|call| call.callee);
    let unsampled: FxHashSet<_> = callees.filter(|callee| !sampled.contains(callee)).collect();
    let costs: FxHashMap<_, _> = unsampled.into_par_iter().map(|id| (id, once(program, id).cost() as f32)).collect();
    for graph in graphs {
        for (call, cost) in graph
            .calls
            .iter()
            .filter(|call| call.branch.is_none())
            .filter_map(|call| Some((call, costs.get(&call.callee)?)))
        {
            graph.blocks[call.block].cost += UNSAMPLED_CALLEE_SHARE * cost.min(MAX_CALLEE_COST);
        }
    }
}

/// The flow of one call of a function, by its prior.
fn once(program: &Program, id: FunctionId) -> Fitted {
    let graph = Graph::new(program, id);
    Fitted { flow: expected_flow(&graph.blocks, &graph.edges), graph }
}

impl Fitted {
    fn cost(&self) -> f64 {
        self.flow.blocks.iter().zip(&self.graph.blocks).map(|(flow, block)| flow * f64::from(block.cost)).sum()
    }
}

fn calls_received(callers: &[Fitted]) -> BTreeMap<FunctionId, f64> {
    let mut received = BTreeMap::new();
    for Fitted { graph, flow } in callers {
        graph.calls.iter().for_each(|call| *received.entry(call.callee).or_default() += call.count(flow));
    }
    received
}

/// A callee's samples tell how often it ran, and so how often its call sites did: the more so the fewer there are.
/// Each site is given the samples and the cost that would imply its share of those runs.
fn observe_callees(functions: &mut [Fitted]) {
    let received = calls_received(functions);
    let trust = |graph: &Graph| graph.blocks.iter().map(|block| block.samples).sum::<f32>().min(CALLEE_TRUST);
    let callees: FxHashMap<_, _> =
        functions.iter().map(|f| (f.graph.id, (f.flow.invocations, f64::from(trust(&f.graph))))).collect();
    functions.par_iter_mut().for_each(|Fitted { graph, flow }| {
        for call in graph.calls.iter().filter(|call| call.callee != graph.id && call.branch.is_none()) {
            let share = call.count(flow) / received[&call.callee];
            if let Some(&(invocations, trust)) =
                callees.get(&call.callee).filter(|callee| callee.0 > 0.0 && share > 0.0)
            {
                graph.blocks[call.block].samples += (trust * share * share) as f32;
                graph.blocks[call.block].cost += ((trust * share / invocations) as f32).min(10.0 * MAX_CALLEE_COST);
            }
        }
    });
}

fn add_unsampled_callees(program: &Program, functions: &mut Vec<Fitted>) {
    let mut known: FxHashSet<_> = functions.iter().map(|function| function.graph.id).collect();
    let mut callers = 0..functions.len();
    while !callers.is_empty() {
        let mut received = calls_received(&functions[callers.clone()]);
        received.retain(|&callee, calls| *calls >= MIN_FLOW && known.insert(callee));
        functions.par_extend(received.into_par_iter().map(|(id, calls)| {
            let mut function = once(program, id);
            // The callee's lack of samples is evidence too.
            function.flow.scale(calls / (1.0 + calls * function.cost()));
            function
        }));
        callers = callers.end..functions.len();
    }
}
