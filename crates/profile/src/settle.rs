//! The last step: from tallies of different kinds to one set of execution counts.

use std::collections::BTreeMap;

use hotfold_layout::{FlowBlock, FlowEdge, infer_flow};
use hotfold_program::Program;
use hotfold_records::{CallKind, EdgeKind, Shape, Tallied, Tally};
use rayon::prelude::*;

use crate::estimate::estimate;
use crate::model::counts_mut;
use crate::{FunctionProfile, Kind, Matched};

/// How much each kind counts for when there are several. One that is not listed counts once.
pub type Emphasis = BTreeMap<Kind, u64>;

impl Matched {
    /// The kinds that it has any of.
    pub fn kinds(&self) -> Vec<Kind> {
        Kind::among(|| self.functions.iter())
    }

    /// Execution counts, sorted by address. Each kind is scaled up to as many instructions as the largest has.
    pub fn settle(self, program: &Program, emphasis: &Emphasis) -> Vec<Tallied> {
        let [counts, mut branches, samples] = self.by_kind();
        branches.par_iter_mut().for_each(reconcile);
        let mut flows: Vec<_> = Kind::ALL.into_iter().zip([counts, branches, estimate(program, samples)]).collect();
        flows.retain(|(_, functions)| !functions.is_empty());

        let weight = |functions: &[Tallied]| functions.iter().map(|f| f.tally.weight(&f.shape) as f64).sum::<f64>();
        let share = |kind| emphasis.get(&kind).map_or(1.0, |&emphasis| emphasis as f64);
        let unit = flows.iter().map(|(kind, functions)| weight(functions) / share(*kind)).fold(0.0, f64::max);
        let is_mixed = flows.len() > 1;
        let mut all = Vec::new();
        for (kind, mut functions) in flows {
            if is_mixed {
                let factor = unit * share(kind) / weight(&functions).max(1.0);
                let counts = functions.iter_mut().flat_map(|function| counts_mut(&mut function.tally));
                counts.for_each(|count| *count = (*count as f64 * factor).round() as u64);
            }
            all.append(&mut functions);
        }
        all.sort_by_key(|function| function.shape.addr);
        all.dedup_by(|other, sum| (other.shape.addr == sum.shape.addr).then(|| sum.tally.add(&other.tally)).is_some());
        all
    }

    /// The raw tallies, in the order of [`Kind::ALL`].
    pub fn by_kind(self) -> [Vec<Tallied>; 3] {
        let mut lists: [Vec<_>; 3] = Default::default();
        for FunctionProfile { shape, tallies } in self.functions {
            let shapes = std::iter::repeat_n(shape, tallies.len());
            for ((kind, tally), shape) in tallies.into_iter().zip(shapes) {
                lists[kind as usize].push(Tallied { shape, tally });
            }
        }
        lists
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
}

/// For each block, the most executions that any one record proves.
fn executions_seen(shape: &Shape, tally: &Tally) -> Vec<u64> {
    let mut seen = tally.blocks.clone();
    let calls = tally.calls.iter().filter_map(|(&(offset, _), &count)| Some((shape.block_at(offset)?, count)));
    let edges = shape.edges.iter().zip(&tally.edges).map(|(edge, &count)| (edge.from as usize, count));
    calls.chain(edges).for_each(|(block, count)| seen[block] = seen[block].max(count));
    seen
}
