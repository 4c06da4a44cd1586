//! Carries the profile of one build over to another, without the old binary.
//!
//! 1. [`functions`] finds each old function in the new build.
//! 2. One whose flow graph is the same keeps its tallies. In any other, [`blocks`] pairs the blocks, and [`counts`]
//!    fits a flow to the pairs, with the guesses of [`branch_statistics`] for the rest.
//! 3. [`new_callees`] gives counts to the functions that are called now and were not before.
//!
//! Nothing here can make an output wrong: any counts at all give a correct program. A wrong pair only costs speed.

mod blocks;
mod branch_statistics;
mod counts;
mod functions;
mod graph;
mod names;
mod new_callees;
mod shapes;
mod staleness;
mod summary;
mod yaml;

use std::collections::BTreeMap;

use hotfold_program::Program;
use hotfold_records::{CallSite, Shape, Tally};
use rayon::prelude::*;

use self::branch_statistics::BranchStatistics;
use self::counts::OldVersion;
use self::functions::Counterparts;
use self::graph::{Graph, callee_token, set};
use self::shapes::{has_same_graph, paired_calls, shape_of};
pub use self::staleness::{Split, Staleness};
use self::summary::Summary;
use crate::{Build, FunctionProfile, Kind};

/// Two functions that are this alike are versions of the same function, whatever their names.
const RELATED_LIKENESS: f32 = 0.3;
/// A build is of the same program if this share of its weight is in such functions,
const RELATED_WEIGHT: f64 = 0.2;
/// or if most of its names are still there, and those are more than any two programs have in common.
const RELATED_NAMES: usize = 24;

/// What one unit of each kind of tally is, as a share of the whole profile.
pub(crate) struct Scale(pub BTreeMap<Kind, f64>);

impl Scale {
    fn of(&self, function: &FunctionProfile) -> f64 {
        self.0.iter().map(|(&kind, unit)| unit * function.weight(kind) as f64).sum()
    }

    fn of_block(&self, function: &FunctionProfile, block: usize) -> f64 {
        let size = |kind| if kind == Kind::Samples { 1 } else { function.shape.blocks[block].instructions };
        function
            .tallies
            .iter()
            .map(|(&kind, tally)| {
                self.0.get(&kind).unwrap_or(&0.0) * tally.blocks[block] as f64 * f64::from(size(kind))
            })
            .sum()
    }
}

pub(crate) struct Carried {
    /// With the shapes that the program gives. One function may be listed several times.
    pub functions: Vec<FunctionProfile>,
    pub staleness: Staleness,
}

type Tallies = BTreeMap<Kind, Tally>;

/// An old function, and what it has become.
struct Version<'a> {
    old: &'a FunctionProfile,
    new: Option<Shape>,
}

/// None if the build is of another program. Tallies that need no change are taken out of `build`.
pub(crate) fn carry_over(build: &mut Build, is_same_build: bool, program: &Program, scale: &Scale) -> Option<Carried> {
    let counterparts = Counterparts::find(build, program, is_same_build);
    let versions = build.functions.par_iter().map(|(&addr, old)| {
        let id = counterparts.of(addr).and_then(|addr| program.function_starting_at(addr));
        let shape =
            |id| if is_same_build { program.shape_like(&program.body(id), &old.shape) } else { shape_of(program, id) };
        Version { old, new: id.map(shape) }
    });
    let versions: Vec<_> = versions.collect();
    if !is_same_build && !is_related(&versions, &counterparts, scale) {
        return None;
    }

    let mut carrier =
        Carrier { counterparts: &counterparts, is_same_build, scale, statistics: BranchStatistics::default() };
    let has_changed =
        |version: &Version| version.new.as_ref().is_some_and(|new| !has_same_graph(&version.old.shape, new));
    if !is_same_build || versions.par_iter().any(has_changed) {
        carrier.learn(build);
    }
    let carried: Vec<_> = versions.into_par_iter().map(|version| carrier.carry(version)).collect();
    let (mut functions, mut staleness) = (Vec::new(), Staleness::default());
    let statistics = carrier.statistics;
    for ((function, own), old) in carried.into_iter().zip(build.functions.values_mut()) {
        functions.extend(function.map(|(shape, changed)| FunctionProfile {
            shape,
            tallies: changed.unwrap_or_else(|| std::mem::take(&mut old.tallies)),
        }));
        staleness.add(own);
    }
    // Samples miss many callees anyway, and get theirs when they become counts.
    let matched = functions.len();
    for kind in [Kind::Counts, Kind::Branches, Kind::Prior].into_iter().filter(|_| !is_same_build) {
        new_callees::add(program, kind, &statistics, &mut functions);
    }
    staleness.new_functions = (functions.len() - matched) as u64;
    Some(Carried { functions, staleness })
}

fn is_related(versions: &[Version], counterparts: &Counterparts, scale: &Scale) -> bool {
    let is_similar = |Version { old, new }: &Version| {
        new.as_ref().is_some_and(|new| {
            let (old, new) = (Summary::new(&old.shape), Summary::new(new));
            let callees = set(old.callees.iter().filter_map(|&callee| counterparts.of(callee)).map(callee_token));
            let new_callees = set(new.callees.iter().copied().map(callee_token));
            old.hash == new.hash || old.likeness(&callees, &new, &new_callees) >= RELATED_LIKENESS
        })
    };
    let named: Vec<_> = versions.iter().filter(|version| !version.old.shape.name.is_empty()).collect();
    let kept = named.iter().filter(|Version { old, new }| new.as_ref().is_some_and(|new| new.name == old.shape.name));
    if kept.count() >= RELATED_NAMES.max(named.len() / 2) {
        return true;
    }
    let weights: Vec<_> = versions.par_iter().map(|version| (scale.of(version.old), is_similar(version))).collect();
    let total: f64 = weights.iter().map(|(weight, _)| weight).sum();
    weights.iter().filter(|(_, is_similar)| *is_similar).map(|(weight, _)| weight).sum::<f64>() > RELATED_WEIGHT * total
}

struct Carrier<'a> {
    counterparts: &'a Counterparts,
    is_same_build: bool,
    scale: &'a Scale,
    statistics: BranchStatistics,
}

impl Carrier<'_> {
    fn old_graph<'s>(&self, shape: &'s Shape) -> Graph<'s> {
        Graph::new(shape, |callee| self.counterparts.of(callee))
    }

    fn learn(&mut self, build: &Build) {
        let observations = build.functions.par_iter().filter_map(|(_, old)| {
            let (_, tally) = old.tallies.iter().find(|(kind, _)| **kind != Kind::Samples)?;
            Some(BranchStatistics::observations(&self.old_graph(&old.shape), tally))
        });
        observations.collect::<Vec<_>>().into_iter().for_each(|observations| self.statistics.learn(observations));
    }

    /// The new shape, with its tallies unless they are the old ones.
    fn carry(&self, Version { old, new }: Version) -> (Option<(Shape, Option<Tallies>)>, Staleness) {
        let ran = |site: &&CallSite| old.tallies.values().any(|tally| tally.blocks[site.block as usize] > 0);
        let (weight, sites) = (self.scale.of(old), old.shape.calls.iter().filter(ran).count() as u64);
        let mut staleness = Staleness::default();
        let Some(shape) = new else {
            (staleness.weight.lost, staleness.functions.lost, staleness.call_sites.lost) = (weight, 1, sites);
            let name = if old.shape.name.is_empty() { old.shape.addr.to_string() } else { old.shape.name.clone() };
            staleness.unmatched.push((name, weight));
            return (None, staleness);
        };
        let tallies = if has_same_graph(&old.shape, &shape) {
            let edited = (0..shape.blocks.len())
                .filter(|&block| old.shape.blocks[block].strict_hash != shape.blocks[block].strict_hash);
            staleness.weight.inferred =
                edited.map(|block| self.scale.of_block(old, block)).fold(0.0, |sum, weight| sum + weight);
            staleness.weight.exact = (weight - staleness.weight.inferred).max(0.0);
            *if old.shape.hash == shape.hash {
                &mut staleness.functions.exact
            } else {
                &mut staleness.functions.inferred
            } = 1;
            staleness.call_sites.exact = sites;
            (!self.is_same_build).then(|| self.keep(old, &shape))
        } else {
            let (tallies, paired) = self.fit(old, &shape);
            let found = paired.iter().map(|(site, _)| site).copied().filter(ran).count() as u64;
            (staleness.weight.inferred, staleness.functions.inferred) = (weight, 1);
            staleness.call_sites = Split { exact: 0, inferred: found, lost: sites - found };
            Some(tallies)
        };
        (Some((shape, tallies)), staleness)
    }

    fn keep(&self, old: &FunctionProfile, shape: &Shape) -> Tallies {
        let sites: Vec<_> = old.shape.calls.iter().zip(&shape.calls).collect();
        let tallies = old.tallies.iter().map(|(&kind, before)| {
            let tally = Tally { blocks: before.blocks.clone(), edges: before.edges.clone(), ..Tally::default() };
            (kind, self.with_calls(kind, tally, shape, before, &sites))
        });
        tallies.collect()
    }

    /// Returns the paired call sites too.
    fn fit<'s>(&self, old: &'s FunctionProfile, shape: &'s Shape) -> (Tallies, Vec<(&'s CallSite, &'s CallSite)>) {
        let (graph, new) = (self.old_graph(&old.shape), Graph::new(shape, Some));
        let origins = blocks::pair(&graph, &new);
        let sites = paired_calls(&old.shape, shape, &origins);
        let tallies = old.tallies.iter().map(|(&kind, before)| {
            let old_version = OldVersion { graph: &graph, tally: before, origins: &origins };
            let tally = match kind {
                Kind::Samples => counts::carry_samples(&new, &old_version),
                Kind::Counts | Kind::Branches | Kind::Prior => counts::carry_over(&new, &old_version, &self.statistics),
            };
            (kind, self.with_calls(kind, tally, shape, before, &sites))
        });
        (tallies.collect(), sites)
    }

    /// Direct calls follow from the counts. The targets of indirect ones, and the frames of samples, are carried over.
    fn with_calls(
        &self,
        kind: Kind,
        mut tally: Tally,
        shape: &Shape,
        before: &Tally,
        sites: &[(&CallSite, &CallSite)],
    ) -> Tally {
        if kind != Kind::Samples {
            tally.derive_direct_calls(shape);
        }
        for (old, new) in sites.iter().filter(|(old, _)| kind == Kind::Samples || old.callee.is_none()) {
            for (callee, count) in before.callees(old.offset) {
                let callee = new.callee.or_else(|| self.counterparts.of(callee));
                callee.into_iter().for_each(|callee| tally.add_call(new.offset, callee, count));
            }
        }
        tally
    }
}
