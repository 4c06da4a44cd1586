//! Counts for a function that has changed or is new.
//!
//! Paired blocks should keep their counts, and paired edges their shares. Those wishes contradict each other wherever
//! the code has changed, and say nothing of new blocks, so the flow is fitted to them as it would be to samples. A
//! minimum-cost flow would take one way through new code and leave the others cold; this gives each its likely share.

use hotfold_layout::{Estimate, LikelyEdge, SampledBlock, expected_flow, fit_samples};
use hotfold_records::Tally;

use super::blocks::matching_edge;
use super::branch_statistics::BranchStatistics;
use super::graph::Graph;

/// How many samples a paired block's count is worth.
const COUNT_TRUST: f32 = 4.0;
/// A paired block that never ran may be given this share of the function's calls before that counts against the fit.
const TOLERATED_SHARE: f32 = 0.02;
/// How much a guess still counts beside the share of a paired edge.
const GUESS_TRUST: f32 = 0.01;
/// An unpaired block counts as having run only if an edge at least this likely, and this frequent, leads to it.
const MIN_LIKELIHOOD: f64 = 0.02;
const MIN_RUNS: f64 = 0.5;
/// No block is taken to run more than this many times as often as the function's hottest one did, or for each call of a
/// new function. A walk never leaves a loop that only a signal or a throw ends.
const MOST_GROWTH: f64 = 16.0;

/// The old version of a function, with the old block for each new one.
pub(super) struct OldVersion<'a> {
    pub graph: &'a Graph<'a>,
    pub tally: &'a Tally,
    pub origins: &'a [Option<u32>],
}

impl OldVersion<'_> {
    fn runs(&self, block: u32) -> Option<u64> {
        Some(self.tally.blocks[self.origins[block as usize]? as usize])
    }

    /// How often the old block was entered other than along an edge.
    fn arrivals(&self) -> Vec<u64> {
        let mut arrivals = self.tally.blocks.clone();
        for (edge, &count) in self.graph.shape.edges.iter().zip(&self.tally.edges) {
            arrivals[edge.to as usize] = arrivals[edge.to as usize].saturating_sub(count);
        }
        arrivals
    }

    /// The share of the old block's executions that went along the counterpart of each edge, where there is one.
    fn shares(&self, new: &Graph, block: u32) -> Vec<Option<f32>> {
        let successors = &new.node(block).successors;
        let Some((origin, runs)) = self.origins[block as usize].zip(self.runs(block)).filter(|&(_, runs)| runs > 0)
        else {
            return vec![None; successors.len()];
        };
        let old = self.graph.node(origin);
        let by_target = |next: u32| old.successors.iter().position(|&old| Some(old) == self.origins[next as usize]);
        let mut counterparts: Vec<_> = successors.iter().map(|&next| by_target(next)).collect();
        match counterparts[..] {
            [Some(known), None] if old.successors.len() == 2 => counterparts[1] = Some(1 - known),
            [None, Some(known)] if old.successors.len() == 2 => counterparts[0] = Some(1 - known),
            [None] | [None, None] => {
                (0..counterparts.len())
                    .for_each(|way| counterparts[way] = matching_edge(self.graph, origin, new, block, way));
            }
            _ => {}
        }
        // An old block with one way out says nothing about a new block that branches.
        let had_a_choice = old.successors.len() > 1 || old.branches_out;
        let share = |counterpart: usize| (self.tally.edges[old.first_edge + counterpart] as f32 / runs as f32).min(1.0);
        counterparts.into_iter().map(|counterpart| counterpart.filter(|_| had_a_choice).map(share)).collect()
    }
}

/// Counts on the blocks and edges of `new`, from the counts of its old version.
pub(super) fn carry_over(new: &Graph, old_version: &OldVersion, statistics: &BranchStatistics) -> Tally {
    let (mut blocks, edges) = walk(new, statistics, |block| old_version.shares(new, block));
    let (arrivals, calls) = (old_version.arrivals(), old_version.tally.blocks[0].max(1) as f32);
    for (block, index) in blocks.iter_mut().zip(0..) {
        let Some((origin, runs)) = old_version.origins[index as usize].zip(old_version.runs(index)) else { continue };
        block.samples = (runs as f32).min(COUNT_TRUST);
        block.cost = if runs > 0 { block.samples / runs as f32 } else { (TOLERATED_SHARE * calls).max(1.0).recip() };
        if new.block(index).is_entry && (index > 0 || arrivals[0] > 0) {
            block.entry_likelihood = arrivals[origin as usize] as f32 / calls;
        }
    }
    let hottest = old_version.tally.blocks.iter().copied().max().unwrap_or(0);
    to_counts(new, &limited(new, fit_samples(&blocks, &edges), hottest), |block| old_version.runs(block))
}

/// Counts for a function that has no old version, and is called `calls` times.
pub(super) fn guess(new: &Graph, calls: u64, statistics: &BranchStatistics) -> Tally {
    let (blocks, edges) = walk(new, statistics, |block| vec![None; new.node(block).successors.len()]);
    let mut flow = expected_flow(&blocks, &edges);
    flow.scale(calls as f64);
    to_counts(new, &limited(new, flow, calls), |_| None)
}

/// Scales down each part of a flow that exceeds [`MOST_GROWTH`] times the count `before`.
fn limited(new: &Graph, mut flow: Estimate, before: u64) -> Estimate {
    let most = MOST_GROWTH * before as f64;
    let factor = most / flow.blocks.iter().copied().fold(most, f64::max);
    for (count, edge) in flow.edges.iter_mut().zip(&new.shape.edges) {
        *count *= if flow.blocks[edge.from as usize] > most { factor } else { 1.0 };
    }
    flow.blocks.iter_mut().filter(|count| **count > most).for_each(|count| *count *= factor);
    flow
}

/// The function as a random walk from its entry, with the known `shares` of each block's edges and guesses elsewhere.
fn walk(
    new: &Graph,
    statistics: &BranchStatistics,
    shares: impl Fn(u32) -> Vec<Option<f32>>,
) -> (Vec<SampledBlock>, Vec<LikelyEdge>) {
    let (mut blocks, mut edges) = (Vec::new(), Vec::new());
    for block in new.blocks() {
        let (node, shares) = (new.node(block), shares(block));
        let likelihoods = shares.iter().enumerate().map(|(position, share)| {
            let guess = statistics.likelihood(new, block, position);
            share.map_or(guess, |share| share + GUESS_TRUST * (guess - share))
        });
        let first = edges.len();
        for (edge, likelihood) in new.shape.edges[node.first_edge..].iter().zip(likelihoods) {
            edges.push(LikelyEdge { from: edge.from, to: edge.to, likelihood, cost: 0.0 });
        }
        let exit_likelihood = match edges.get(first) {
            None => 1.0,
            Some(stays) if node.branches_out => 1.0 - stays.likelihood,
            Some(_) => 0.0,
        };
        blocks.push(SampledBlock {
            entry_likelihood: f32::from(block == 0),
            exit_likelihood,
            ..SampledBlock::default()
        });
    }
    (blocks, edges)
}

/// A random walk gives every block some flow. Counts go only to blocks known to have run, and to their likely successors.
fn to_counts(new: &Graph, flow: &Estimate, known_runs: impl Fn(u32) -> Option<u64>) -> Tally {
    let mut tally = Tally::zero(new.shape);
    let mut pending: Vec<_> =
        new.blocks().filter(|&block| known_runs(block).unwrap_or(u64::from(block == 0)) > 0).collect();
    while let Some(block) = pending.pop() {
        let runs = flow.blocks[block as usize];
        if std::mem::replace(&mut tally.blocks[block as usize], (runs.round() as u64).max(1)) > 0 {
            continue;
        }
        for edge in new.shape.edges_from(block) {
            let (to, count) = (new.shape.edges[edge].to, flow.edges[edge]);
            if known_runs(to).is_some_and(|runs| runs > 0) || count >= MIN_RUNS.max(MIN_LIKELIHOOD * runs) {
                tally.edges[edge] = count.round() as u64;
                pending.push(to);
            }
        }
    }
    tally
}

/// Samples stay with their blocks. Those of a block that is gone go to whatever stands in its place.
pub(super) fn carry_samples(new: &Graph, old_version: &OldVersion) -> Tally {
    let mut images = vec![None; old_version.graph.nodes.len()];
    for (origin, block) in old_version.origins.iter().zip(new.blocks()) {
        origin.iter().for_each(|&origin| images[origin as usize] = Some(block));
    }
    let mut tally = Tally::zero(new.shape);
    let mut latest = 0;
    for (block, &samples) in old_version.graph.blocks().zip(&old_version.tally.blocks) {
        let stand_in = |before: u32| {
            let mut after = new.node(before).successors.iter().copied();
            after.find(|&next| old_version.origins[next as usize].is_none()).unwrap_or(before)
        };
        let before = old_version.graph.node(block).predecessors.iter().find_map(|&before| images[before as usize]);
        latest = images[block as usize].unwrap_or_else(|| stand_in(before.unwrap_or(latest)));
        tally.blocks[latest as usize] = tally.blocks[latest as usize].saturating_add(samples);
    }
    tally
}

#[cfg(test)]
mod tests {
    use hotfold_records::{BlockShape, Edge, EdgeKind, Shape};

    use super::*;

    #[test]
    fn a_loop_without_an_exit_does_not_drown_the_profile() {
        let edges =
            vec![Edge { from: 0, to: 1, kind: EdgeKind::FallThrough }, Edge { from: 1, to: 1, kind: EdgeKind::Taken }];
        let shape = Shape { blocks: vec![BlockShape::default(); 2], edges, ..Shape::default() };
        assert_eq!(guess(&Graph::new(&shape, Some), 10, &BranchStatistics::default()).blocks, [10, 160]);
    }
}
