//! The last step: from tallies of different kinds to one set of execution counts.

use std::collections::BTreeMap;

use hotfold_layout::{FlowBlock, FlowEdge, infer_flow};
use hotfold_program::Program;
use hotfold_records::{CallKind, EdgeKind, Shape, Tallied, Tally};
use rayon::prelude::*;

use crate::model::counts_mut;
use crate::prior::revise;
use crate::{FunctionProfile, Kind, Matched};

/// How much each kind counts for when there are several. A kind that is not listed counts once.
pub type Emphasis = BTreeMap<Kind, u64>;

/// Executions from two sources that are within this factor of each other are simply added.
const COMPARABLE: f64 = 4.0;

impl Matched {
    /// The kinds of tally that are present.
    pub fn kinds(&self) -> Vec<Kind> {
        Kind::among(|| self.functions.iter())
    }

    /// Whether no execution was counted, not even for a prior.
    pub fn has_only_samples(&self) -> bool {
        self.functions.iter().flat_map(|function| function.tallies.keys()).all(|&kind| kind == Kind::Samples)
    }

    /// Execution counts, sorted by address.
    pub fn settle(self, program: &Program, emphasis: &Emphasis) -> Vec<Tallied> {
        let [counts, mut branches, samples, priors] = self.by_kind();
        branches.par_iter_mut().for_each(reconcile);
        let mut flows: Vec<_> =
            Kind::ALL.into_iter().zip([counts, branches, revise(program, priors, samples)]).collect();
        flows.retain(|(_, functions)| !functions.is_empty());
        if flows.len() > 1 {
            equalize(&mut flows, emphasis);
        }

        let mut all: Vec<_> = flows.into_iter().flat_map(|(_, functions)| functions).collect();
        all.sort_by_key(|function| function.shape.addr);
        all.dedup_by(|other, sum| (other.shape.addr == sum.shape.addr).then(|| sum.tally.add(&other.tally)).is_some());
        all
    }

    /// The raw tallies, in the order of [`Kind::ALL`].
    pub fn by_kind(self) -> [Vec<Tallied>; 4] {
        let mut lists: [Vec<_>; 4] = Default::default();
        for FunctionProfile { shape, tallies } in self.functions {
            let shapes = std::iter::repeat_n(shape, tallies.len());
            for ((kind, tally), shape) in tallies.into_iter().zip(shapes) {
                lists[kind as usize].push(Tallied { shape, tally });
            }
        }
        lists
    }
}

/// Scales each kind up to as many instructions as the largest has, so that none drowns another.
fn equalize(flows: &mut [(Kind, Vec<Tallied>)], emphasis: &Emphasis) {
    let size = |(kind, functions): &(Kind, Vec<Tallied>)| {
        let instructions: f64 = functions.iter().map(|function| function.tally.weight(&function.shape) as f64).sum();
        instructions.max(1.0) / emphasis.get(kind).map_or(1.0, |&emphasis| emphasis as f64)
    };
    let largest = flows.iter().map(size).fold(0.0, f64::max);
    let tolerance = if flows.iter().any(|flow| flow.0 == Kind::Samples) { 1.0 } else { COMPARABLE };
    for flow in flows {
        let factor = largest / size(flow);
        if factor > tolerance {
            let counts = flow.1.iter_mut().flat_map(|function| counts_mut(&mut function.tally));
            counts.for_each(|count| *count = (*count as f64 * factor).round() as u64);
        }
    }
}

/// Makes branch records add up. They lack an edge wherever a stack of them ends, and BOLT leaves some out altogether.
fn reconcile(Tallied { shape, tally }: &mut Tallied) {
    let mut arrivals = tally.blocks.clone();
    for (edge, &count) in shape.edges.iter().zip(&tally.edges) {
        arrivals[edge.to as usize] = arrivals[edge.to as usize].saturating_sub(count);
    }
    let mut blocks: Vec<_> = (shape.blocks.iter().zip(arrivals))
        .map(|(block, arrivals)| FlowBlock { count: None, is_entry: block.is_entry || arrivals > 0, is_exit: false })
        .collect();
    for site in shape.calls.iter().filter(|site| site.kind == CallKind::Branch) {
        blocks[site.block as usize].is_exit = true;
    }
    let edges = shape.edges.iter().zip(&tally.edges).map(|(edge, &count)| {
        let is_recorded = count > 0 || edge.kind != EdgeKind::FallThrough || !blocks[edge.from as usize].is_exit;
        FlowEdge { from: edge.from, to: edge.to, count: is_recorded.then_some(count), likelihood: 0.5 }
    });
    let flow = infer_flow(&blocks, &edges.collect::<Vec<_>>());
    // Whatever was seen to run did run, even if the cheapest flow goes round it.
    let seen = executions_seen(shape, tally);
    tally.blocks = flow.blocks.into_iter().zip(seen).map(|(flow, seen)| flow.max(seen)).collect();
    tally.edges = flow.edges;
    // BOLT's YAML does not say where a call to an import goes.
    let recorded = std::mem::take(&mut tally.calls);
    tally.derive_direct_calls(shape);
    tally.calls.extend(recorded);
}

/// For each block, the most executions that any one record proves.
fn executions_seen(shape: &Shape, tally: &Tally) -> Vec<u64> {
    let mut seen = tally.blocks.clone();
    let calls = tally.calls.iter().filter_map(|(&(offset, _), &count)| Some((shape.block_at(offset)?, count)));
    let edges = shape.edges.iter().zip(&tally.edges).map(|(edge, &count)| (edge.from as usize, count));
    calls.chain(edges).for_each(|(block, count)| seen[block] = seen[block].max(count));
    seen
}
