//! The counts that a sampled output was laid out for, as the first guess at what its samples mean.
//!
//! Samples alone give a worse layout than counts do, and an output remembers its counts. So those stand, in each
//! function, as far as the samples do not contradict them. What has become hot or cold since follows the samples.

use std::collections::BTreeMap;

use hotfold_base::{Addr, Span};
use hotfold_layout::{FlowBlock, FlowEdge, infer_flow};
use hotfold_program::Program;
use hotfold_records::{AddressMap, BlockCounts, CallKind, RunKind, Shape, Tallied, Tally};
use rayon::prelude::*;

use crate::estimate::estimate;
use crate::model::counts_mut;
use crate::{FunctionProfile, Kind, Profile};

/// An instruction may take this many times as long as the average one, or as short, without contradicting its count.
const COST_RANGE: f64 = 24.0;
/// This many samples on code that is known to run, or missing from it, may be chance.
const CHANCE: f64 = 3.0;
/// The share of its calls that a target is taken to have had, if the output tests for it.
const GUARDED_SHARE: f64 = 0.85;

/// What an output shows of the profile that it was made for.
pub struct Prior {
    counts: BlockCounts,
    /// Sorted by the indirect call or jump, and then in the order in which its targets are tested for. With whether
    /// the target is inlined, so that its first instructions may be left out.
    promotions: Vec<(Addr, Addr, bool)>,
}

impl Prior {
    pub fn new(counts: BlockCounts, map: &AddressMap) -> Self {
        // The likely side of a promotion test follows it, and stands for the target.
        let promotions = map.fragments.par_iter().flat_map_iter(|fragment| {
            let runs = fragment.runs().unwrap_or_default();
            let hits =
                runs.array_windows().filter(|[test, next]| test.kind == RunKind::PromotionTest && next.of != test.of);
            Vec::from_iter(hits.map(|[test, next]| (test.of, next.of, next.inlined_at.is_some())))
        });
        let mut promotions: Vec<_> = promotions.collect();
        promotions.sort_by_key(|test| test.0);
        Self { counts, promotions }
    }

    fn add_targets(&self, program: &Program, shape: &Shape, tally: &mut Tally) {
        for site in shape.calls.iter().filter(|site| site.callee.is_none()) {
            let mut left = tally.blocks[site.block as usize];
            for &(_, first, is_inlined) in
                Span::sized(shape.addr + site.offset.into(), 1).select(&self.promotions, |test| test.0)
            {
                let callee = program.function_at(first).map(|id| program.functions[id].span.start);
                if let Some(target) = callee.filter(|&start| start == first || is_inlined)
                    && !tally.calls.contains_key(&(site.offset, target))
                {
                    let hits = scaled(left, GUARDED_SHARE).min(left);
                    tally.add_call(site.offset, target, hits);
                    left -= hits;
                }
            }
        }
    }
}

impl Profile {
    /// Adds the counts that an output of `program` was laid out for.
    pub fn add_prior(&mut self, program: &Program, prior: &Prior) {
        self.add_stored(program, prior, Kind::Prior);
    }

    /// The same counts as a profile in their own right, which no samples are to revise.
    pub fn from_prior(program: &Program, prior: &Prior) -> Self {
        let mut profile = Self::default();
        profile.add_stored(program, prior, Kind::Counts);
        profile
    }

    fn add_stored(&mut self, program: &Program, prior: &Prior, kind: Kind) {
        let ran = program.function_ids().filter(|&id| prior.counts.has_any_in(program.functions[id].span));
        let functions = ran.map(|id| {
            let shape = program.shape(&program.body(id));
            let mut tally = tally_of(&shape, &prior.counts);
            prior.add_targets(program, &shape, &mut tally);
            FunctionProfile::new(shape, kind, tally)
        });
        let functions: Vec<_> = functions.collect();
        let build = self.builds.entry(program.image.identity().into_owned()).or_default();
        functions.into_iter().for_each(|function| build.add_named(program, function));
    }
}

/// An output stores the counts of blocks. Those of the edges follow, all but a few.
fn tally_of(shape: &Shape, counts: &BlockCounts) -> Tally {
    let count = |offset: u32| counts.block_at(shape.addr + offset.into()).map_or(0, |(_, count)| count);
    let known: Vec<_> = shape.blocks.iter().map(|block| count(block.offset)).collect();
    let block = |(&count, is_entry)| FlowBlock { count: Some(count), is_entry, is_exit: false };
    let mut blocks: Vec<_> = known.iter().zip(shape.blocks.iter().map(|block| block.is_entry)).map(block).collect();
    for site in shape.calls.iter().filter(|site| site.kind == CallKind::Branch) {
        blocks[site.block as usize].is_exit = true;
    }
    let edges = shape.edges.iter().map(|edge| FlowEdge { from: edge.from, to: edge.to, count: None, likelihood: 0.5 });
    let edges = infer_flow(&blocks, &edges.collect::<Vec<_>>()).edges;
    let mut tally = Tally { blocks: known, edges, ..Tally::default() };
    tally.derive_direct_calls(shape);
    tally
}

/// Execution counts from `samples`, and from the `priors` of any outputs that they were taken on.
pub(crate) fn revise(program: &Program, priors: Vec<Tallied>, samples: Vec<Tallied>) -> Vec<Tallied> {
    if priors.is_empty() || samples.is_empty() {
        return estimate(program, samples);
    }
    let sampled: BTreeMap<_, _> = samples.iter().map(|it| (it.shape.addr, it.tally.blocks.clone())).collect();
    let estimates = estimate(program, samples);
    let size =
        |functions: &[Tallied]| functions.iter().map(|it| it.tally.weight(&it.shape) as f64).sum::<f64>().max(1.0);
    let rate = sampled.values().flatten().map(|&count| count as f64).sum::<f64>() / size(&priors);
    let scale = size(&priors) / size(&estimates);
    let mut estimates: BTreeMap<_, _> = estimates.into_iter().map(|it| (it.shape.addr, it)).collect();

    let mut revised = Vec::new();
    for mut prior in priors {
        let samples = sampled.get(&prior.shape.addr).map_or(&[][..], Vec::as_slice);
        let (surprise, warmth) = (surprise(&prior, samples, rate), warmth(&prior, samples, rate));
        counts_mut(&mut prior.tally)
            .for_each(|count| *count = scaled(*count, (1.0 - surprise) * warmth).max(1).min(*count));
        if let Some(mut estimate) = estimates.remove(&prior.shape.addr).filter(|_| surprise > 0.0) {
            counts_mut(&mut estimate.tally).for_each(|count| *count = scaled(*count, scale * surprise));
            prior.tally.add(&estimate.tally);
        }
        revised.push(prior);
    }
    // Of the functions that had not run, only those count that have samples or are still called.
    let callees = |function: &Tallied| {
        Vec::from_iter(function.tally.calls.iter().filter(|call| *call.1 > 0).map(|call| call.0.1))
    };
    let mut pending: Vec<Addr> = sampled.keys().copied().chain(revised.iter().flat_map(callees)).collect();
    while let Some(addr) = pending.pop() {
        if let Some(mut estimate) = estimates.remove(&addr) {
            counts_mut(&mut estimate.tally).for_each(|count| *count = scaled(*count, scale).max((*count).min(1)));
            pending.extend(callees(&estimate));
            revised.push(estimate);
        }
    }
    revised
}

fn scaled(count: u64, factor: f64) -> u64 {
    (count as f64 * factor).round() as u64
}

/// The share of a function's samples that its prior cannot explain, at `rate` samples for each instruction.
fn surprise(Tallied { shape, tally }: &Tallied, samples: &[u64], rate: f64) -> f64 {
    let excess = samples.iter().zip(&tally.blocks).zip(&shape.blocks).map(|((&samples, &count), block)| {
        let most =
            COST_RANGE * rate * count as f64 * f64::from(block.instructions) + if count > 0 { CHANCE } else { 0.0 };
        (samples as f64 - most).max(0.0)
    });
    excess.sum::<f64>() / samples.iter().map(|&samples| samples as f64).sum::<f64>().max(1.0)
}

/// The share of a function's prior that its samples leave room for.
fn warmth(prior: &Tallied, samples: &[u64], rate: f64) -> f64 {
    let most = COST_RANGE * (samples.iter().map(|&samples| samples as f64).sum::<f64>() + CHANCE);
    (most / (rate * prior.tally.weight(&prior.shape) as f64)).min(1.0)
}

#[cfg(test)]
mod tests {
    use hotfold_records::BlockShape;

    use super::*;

    #[test]
    fn only_samples_that_no_cost_explains_overrule_a_prior() {
        let shape =
            Shape { blocks: vec![BlockShape { instructions: 10, ..BlockShape::default() }; 2], ..Shape::default() };
        let prior = Tallied { shape, tally: Tally { blocks: vec![1000, 0], ..Tally::default() } };
        let judged = |samples: &[u64], rate| (surprise(&prior, samples, rate), warmth(&prior, samples, rate));
        assert_eq!(judged(&[500, 0], 0.01), (0.0, 1.0));
        assert_eq!(judged(&[100, 300], 0.01), (0.75, 1.0));
        assert_eq!(judged(&[], 0.72), (0.0, 0.01));
    }
}
